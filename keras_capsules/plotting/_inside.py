"""What the capsules see. Images are in the model's pixel range, as for `predict`."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from keras_capsules._backend import Tensor
from keras_capsules.layers import RoutedLayer, SAttention, SharedCapsule
from keras_capsules.models import CapsuleClassifier, couplings_of, in_batches, last_call
from keras_capsules.plotting._panels import (
    below_inputs,
    few_images,
    grid,
    middle_slice,
    overlay,
    show,
)
from keras_capsules.routing import reports_couplings
from keras_capsules.task import Samples, task_of

_NUDGES = np.linspace(-0.25, 0.25, 11, dtype="float32")


def has_decoder(model: keras.Model) -> bool:
    return isinstance(model, CapsuleClassifier) and model.decoder is not None


def has_couplings(model: keras.Model) -> bool:
    call = last_call(model, RoutedLayer)
    return call is not None and reports_couplings(call.layer.routing)


def has_attention(model: keras.Model) -> bool:
    call = last_call(model, SAttention)
    return call is not None and len(call.inputs.shape) == len(task_of(model).image_shape) + 1


def has_regions(model: keras.Model) -> bool:
    return _shared_on_a_grid(model) is not None


def _shared_on_a_grid(model: keras.Model) -> SharedCapsule | None:
    call = last_call(model, SharedCapsule)
    rank = len(task_of(model).image_shape) + 2
    return call.layer if call is not None and len(call.inputs.shape) == rank else None


def _require(present: bool, part: str, remedy: str) -> None:
    if not present:
        raise ValueError(f"This model has no {part}. That needs {remedy}.")


def _require_decoder(model: keras.Model) -> None:
    remedy = "a capsule classifier with a `reconstruction_weight` above 0"
    _require(has_decoder(model), "decoder", remedy)


def detail(model: CapsuleClassifier, images: np.ndarray) -> float:
    """The share of the differences between neighbours that the decoder gets right. Blobs get 0."""
    decoded, target = model.reconstruct(images).astype("float64"), images.astype("float64")
    sides = range(1, images.ndim - 1)
    for axis in sides:  # to the decoder's size
        blocks = np.arange(0, target.shape[axis], -(-target.shape[axis] // decoded.shape[axis]))
        sums, counts = (np.add.reduceat(x, blocks, axis) for x in (target, np.ones_like(target)))
        target = sums / counts
    missed, whole = (
        sum(np.square(np.diff(x, axis=axis)).sum() for axis in sides)
        for x in (target - decoded, target)
    )
    return float(1 - missed / whole) if whole else 0.0


def reconstructions(model: CapsuleClassifier, images: Samples) -> Figure:
    """Each image above the decoding of its predicted class.

    Args:
        model: A `CapsuleClassifier` with a decoder.
        images: Up to 64 samples, in the model's pixel range.
    """
    _require_decoder(model)
    images = few_images(task_of(model), images)
    figure, panels = below_inputs(task_of(model), images, _predicted(model, images), "decoded")
    for panel, image in zip(panels, model.reconstruct(images), strict=True):
        show(panel, image, model.pixel_range)
    return figure


def pose_perturbations(model: CapsuleClassifier, image: np.ndarray) -> Figure:
    """One image's predicted capsule, decoded with each dimension in turn moved by up to 0.25.

    Args:
        model: A `CapsuleClassifier` with a decoder.
        image: One sample, without a batch axis.
    """
    _require_decoder(model)
    if np.shape(image) not in (model.image_shape, model.image_shape[:-1]):
        raise ValueError(
            f"`image` must be one image of shape {model.image_shape}, as in `images[0]`. "
            f"Received shape: {np.shape(image)}"
        )
    images = few_images(task_of(model), np.asarray(image)[None])
    pose = model.poses(images)[0]
    chosen, dim = _predicted(model, images)[0], pose.shape[-1]
    poses = np.tile(pose, (len(_NUDGES), dim, 1, 1))
    poses[:, :, chosen] += _NUDGES[:, None, None] * np.eye(dim, dtype="float32")
    poses = poses.reshape(-1, *pose.shape)
    decoded = model.decode(poses, labels=np.full(len(poses), chosen))
    if decoded.ndim == 3:
        return _perturbed_traces(decoded.reshape(len(_NUDGES), dim, *decoded.shape[1:]))
    decoded = np.stack([middle_slice(sample) for sample in decoded])
    _, height, width, channels = decoded.shape
    tiles = decoded.reshape(len(_NUDGES), dim, height, width, channels).swapaxes(1, 2)

    figure = Figure(figsize=(0.55 * dim + 1, 6.1 * height / width + 0.6), layout="constrained")
    panel = figure.add_subplot(xlabel="pose dimension", ylabel="change")
    show(panel, tiles.reshape(-1, dim * width, channels), model.pixel_range)
    panel.set_xticks((np.arange(dim) + 0.5) * width, map(str, range(dim)))
    panel.set_yticks((np.arange(len(_NUDGES)) + 0.5) * height, [f"{n:+.2f}" for n in _NUDGES])
    return figure


def _perturbed_traces(decoded: np.ndarray) -> Figure:
    """A panel for each dimension, with the first channel from blue (lowered) to red (raised)."""
    dim = decoded.shape[1]
    figure, panels = grid(-(-dim // 8), min(dim, 8))
    colours = colormaps["coolwarm"](np.linspace(0, 1, len(decoded)))
    for number, panel in zip(range(dim), panels.flat, strict=False):
        panel.set_prop_cycle(color=colours)
        panel.plot(decoded[:, number, :, 0].T, linewidth=0.6)
        panel.set_title(f"dimension {number}", size=8)
    return figure


def couplings(model: keras.Model, images: Samples) -> Figure:
    """The share that the last layer's children at each position send to the predicted class.

    Children that lie on no grid are drawn as rows, with a column for each parent.

    Args:
        model: A classifier whose last routing has `couplings`.
        images: Up to 64 samples, in the model's pixel range.
    """
    _require(has_couplings(model), "couplings", "a routed layer whose routing has `couplings`")
    task = task_of(model)
    images = few_images(task, images)
    chosen, shares = _predicted(model, images), couplings_of(model, images, len(images))
    if getattr(model, "has_angles", False):  # the orientations count as further types
        shares = shares.reshape(*shares.shape[:3], -1, shares.shape[-1])
    if shares.ndim == len(task.image_shape) + 2 and shares.shape[-1] == task.num_classes:
        maps = shares.mean(axis=-2)[np.arange(len(images)), ..., chosen]
        return _heat_maps(model, images, chosen, maps, "coupling", 1 / task.num_classes)
    figure, panels = below_inputs(task, images, chosen, "children")
    even = 1 / shares.shape[-1]
    style = {**_scale(shares, even), "aspect": "auto"}
    for panel, values in zip(
        panels, shares.reshape(len(images), -1, shares.shape[-1]), strict=True
    ):
        drawn = panel.imshow(values, interpolation="none", **style)
        panel.set_xlabel("parents", size=9)
    _add_scale(figure, drawn, panels, even)
    return figure


def attention(model: keras.Model, images: Samples) -> Figure:
    """S-Attention's gate at each position, averaged over the channels.

    Args:
        model: A classifier with a `layers.SAttention`.
        images: Up to 64 samples, in the model's pixel range.
    """
    _require(has_attention(model), "attention", "an SAttention layer, as in STMCapsNet")
    images = few_images(task_of(model), images)

    def gate(x: np.ndarray) -> Tensor:
        call: Any = last_call(model, SAttention, x)
        return call.layer.gate(call.inputs)

    gates = in_batches(model, gate, images, len(images))
    return _heat_maps(model, images, _predicted(model, images), gates.mean(axis=-1), "gate")


def shared_regions(model: keras.Model) -> Figure:
    """The grid of primary capsules, numbered by the region whose matrices each position uses.

    A volume's slices lie side by side.

    Args:
        model: A classifier with a `layers.SharedCapsule` on a grid.
    """
    layer: Any = _shared_on_a_grid(model)
    _require(layer is not None, "shared matrices", "a SharedCapsule on a grid, as in STMCapsNet")
    regions = np.atleast_2d(layer.regions)
    regions = np.concatenate(list(regions), axis=1) if regions.ndim == 3 else regions
    figure, panels = grid(1, 1)
    wide = min(max(regions.shape[1] / regions.shape[0], 1), 2.5)
    figure.set_size_inches(
        3.2 * wide, 3.2 if wide < 2.5 else 0.4 + 8 * len(regions) / len(regions.T)
    )
    panels[0, 0].imshow(regions % 12, cmap="Set3", vmin=-0.5, vmax=11.5, interpolation="none")
    for (row, column), region in np.ndenumerate(regions):
        panels[0, 0].text(column, row, str(region), ha="center", va="center", size=8)
    return figure


def _predicted(model: keras.Model, images: np.ndarray) -> np.ndarray:
    return model.predict(images, verbose=0).argmax(axis=1)


def _heat_maps(
    model: keras.Model,
    images: np.ndarray,
    chosen: np.ndarray,
    maps: np.ndarray,
    label: str,
    even: float | None = None,
) -> Figure:
    figure, panels = below_inputs(task_of(model), images, chosen, label)
    style = _scale(maps, even)
    for panel, image, values in zip(panels, images, maps, strict=True):
        drawn = overlay(panel, image, task_of(model).pixel_range, values, **style)
    _add_scale(figure, drawn, panels, even)
    return figure


def _scale(values: np.ndarray, even: float | None) -> dict[str, Any]:
    """From 0, so that a small difference looks small. `even` is the share without routing."""
    return {"cmap": "inferno", "vmin": 0, "vmax": max(2 * even, values.max()) if even else 1}


def _add_scale(
    figure: Figure, drawn: AxesImage, panels: Iterable[Axes], even: float | None
) -> None:
    bar = figure.colorbar(drawn, ax=list(panels), pad=0.01, aspect=10)
    if even:
        top = drawn.get_clim()[1]
        bar.set_ticks([0, even, top], labels=["0", f"{even:.2g} even", f"{top:.2g}"], size=8)
