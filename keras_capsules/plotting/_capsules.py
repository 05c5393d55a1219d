"""Pictures of what the capsules see. Images are in the model's pixel range, as for `predict`."""

from typing import Any

import keras
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from scipy import ndimage

from keras_capsules import models
from keras_capsules._backend import Tensor
from keras_capsules.layers import RoutedLayer, SAttention, SharedCapsule
from keras_capsules.models import CapsuleClassifier
from keras_capsules.plotting._panels import caption, grid, middle_slice, new_figure, overlay, show
from keras_capsules.routing import reports_couplings
from keras_capsules.task import Samples, task_of

_MAX_IMAGES = 64
_PERTURBATIONS = np.linspace(-0.25, 0.25, 11, dtype="float32")
_ARROW = {"arrowstyle": "-|>", "color": "tab:red", "linewidth": 2, "shrinkA": 0, "shrinkB": 0}
_SHORTEST_ARROW = 0.4  # of the longest, so that its direction still shows
_DECODER = "a capsule classifier with a `reconstruction_weight` above 0"


def has_decoder(model: keras.Model) -> bool:
    return isinstance(model, CapsuleClassifier) and model.decoder is not None


def has_couplings(model: keras.Model) -> bool:
    call = models.last_call(model, RoutedLayer)
    return call is not None and reports_couplings(call.layer.routing)


def has_attention(model: keras.Model) -> bool:
    call = models.last_call(model, SAttention)
    return call is not None and len(call.inputs.shape) == len(task_of(model).image_shape) + 1


def region_numbers(model: keras.Model) -> np.ndarray | None:
    """Return the `regions` of the model's last `SharedCapsule`, if its input lies on a grid."""
    call = models.last_call(model, SharedCapsule)
    rank = len(task_of(model).image_shape) + 2
    return call.layer.regions if call is not None and len(call.inputs.shape) == rank else None


def reconstruction_detail(model: CapsuleClassifier, images: np.ndarray) -> float:
    """Return the share of the differences between neighbouring pixels that the decoder recovers."""
    decoded, target = model.reconstruct(images).astype("float64"), images.astype("float64")
    axes = range(1, images.ndim - 1)
    for axis in axes:  # shrink the images to the decoder's size
        blocks = np.arange(0, target.shape[axis], -(-target.shape[axis] // decoded.shape[axis]))
        sums, counts = (np.add.reduceat(x, blocks, axis) for x in (target, np.ones_like(target)))
        target = sums / counts
    missed, total = (
        sum(np.square(np.diff(x, axis=axis)).sum() for axis in axes)
        for x in (target - decoded, target)
    )
    return float(1 - missed / total) if total else 0.0


def reconstructions(model: CapsuleClassifier, images: Samples) -> Figure:
    """Draw each image above its reconstruction from the predicted class's capsule.

    Args:
        model: A `CapsuleClassifier` with a decoder.
        images: Up to 64 samples, in the model's pixel range.
    """
    _require(has_decoder(model), "decoder", _DECODER)
    images, classes = _classify(model, images)
    figure, panels = _draw_inputs(model, images, classes, "decoded")
    for panel, image in zip(panels, model.reconstruct(images), strict=True):
        show(panel, image, model.pixel_range)
    return figure


def pose_perturbations(model: CapsuleClassifier, image: np.ndarray) -> Figure:
    """Decode one image's predicted capsule, with each dimension in turn moved by up to 0.25.

    Args:
        model: A `CapsuleClassifier` with a decoder.
        image: One sample, without a batch axis.
    """
    _require(has_decoder(model), "decoder", _DECODER)
    if np.shape(image) not in (model.image_shape, model.image_shape[:-1]):
        raise ValueError(
            f"`image` must be one image of shape {model.image_shape}, as in `images[0]`. "
            f"Received shape: {np.shape(image)}"
        )
    images, (predicted,) = _classify(model, np.asarray(image)[None])
    pose = model.poses(images)[0]
    steps, dim = len(_PERTURBATIONS), pose.shape[-1]
    poses = np.tile(pose, (steps, dim, 1, 1))
    poses[:, :, predicted] += _PERTURBATIONS[:, None, None] * np.eye(dim, dtype="float32")
    decoded = model.decode(poses.reshape(-1, *pose.shape), labels=np.full(steps * dim, predicted))
    if decoded.ndim == 3:
        return _draw_perturbed_signals(decoded.reshape(steps, dim, *decoded.shape[1:]))
    decoded = np.stack([middle_slice(sample) for sample in decoded])
    _, height, width, channels = decoded.shape
    tiles = decoded.reshape(steps, dim, height, width, channels).swapaxes(1, 2)

    figure = new_figure(0.55 * dim + 1, 6.1 * height / width + 0.6)
    panel = figure.add_subplot(xlabel="pose dimension", ylabel="change")
    show(panel, tiles.reshape(-1, dim * width, channels), model.pixel_range)
    panel.set_xticks((np.arange(dim) + 0.5) * width, map(str, range(dim)))
    panel.set_yticks((np.arange(steps) + 0.5) * height, [f"{x:+.2f}" for x in _PERTURBATIONS])
    return figure


def _draw_perturbed_signals(decoded: np.ndarray) -> Figure:
    """Draw the first channel in a panel for each dimension, from blue (lowered) to red (raised)."""
    dim = decoded.shape[1]
    figure, panels = grid(-(-dim // 8), min(dim, 8))
    colours = colormaps["coolwarm"](np.linspace(0, 1, len(decoded)))
    for number, panel in enumerate(panels.flat[:dim]):
        panel.set_prop_cycle(color=colours)
        panel.plot(decoded[:, number, :, 0].T, linewidth=0.6)
        panel.set_title(f"dimension {number}", size=8)
    return figure


def couplings(model: keras.Model, images: Samples) -> Figure:
    """Draw the share that the last layer's children at each position send to the predicted class.

    Children that lie on no grid are drawn as rows, with a column for each parent.

    Args:
        model: A classifier whose last routing has `couplings`.
        images: Up to 64 samples, in the model's pixel range.
    """
    _require(has_couplings(model), "couplings", "a routed layer whose routing has `couplings`")
    images, classes = _classify(model, images)
    shares = models.couplings_of(model, images, len(images))
    parents = shares.shape[-1]
    if getattr(model, "has_angles", False):  # the orientations count as further types
        shares = shares.reshape(*shares.shape[:3], -1, parents)
    if on_grid := shares.ndim == images.ndim + 1 and parents == task_of(model).num_classes:
        maps = shares.mean(axis=-2)[np.arange(len(images)), ..., classes]
    else:
        maps = shares.reshape(len(images), -1, parents)
    label = "coupling" if on_grid else "children"
    return _draw_heat_maps(model, images, classes, maps, label, 1 / parents, on_grid)


def attention(model: keras.Model, images: Samples) -> Figure:
    """Draw S-Attention's gate at each position, averaged over the channels.

    Args:
        model: A classifier with a `layers.SAttention`.
        images: Up to 64 samples, in the model's pixel range.
    """
    _require(has_attention(model), "attention", "an SAttention layer, as in STMCapsNet")
    images, classes = _classify(model, images)

    def gate(x: np.ndarray) -> Tensor:
        call: Any = models.last_call(model, SAttention, x)
        return call.layer.gate(call.inputs)

    gates = models.in_batches(model, gate, images, len(images))
    return _draw_heat_maps(model, images, classes, gates.mean(axis=-1), "gate")


def shared_regions(model: keras.Model) -> Figure:
    """Draw the grid of primary capsules, numbered by the region whose matrices each position uses.

    A volume's slices lie side by side.

    Args:
        model: A classifier with a `layers.SharedCapsule` on a grid.
    """
    regions: Any = region_numbers(model)
    _require(regions is not None, "shared matrices", "a SharedCapsule on a grid, as in STMCapsNet")
    regions = np.concatenate(list(regions), axis=1) if regions.ndim == 3 else np.atleast_2d(regions)
    rows, columns = regions.shape
    figure, ((panel,),) = grid(1, 1)
    aspect = min(max(columns / rows, 1), 2.5)
    figure.set_size_inches(3.2 * aspect, 3.2 if aspect < 2.5 else 0.4 + 8 * rows / columns)
    panel.imshow(regions % 12, cmap="Set3", vmin=-0.5, vmax=11.5, interpolation="none")
    for (row, column), region in np.ndenumerate(regions):
        panel.text(column, row, str(region), ha="center", va="center", size=8)
    return figure


def angles(model: CapsuleClassifier, images: Samples) -> Figure:
    """Draw an arrow on each image at its predicted class's angle, above the image rotated to 0°.

    A longer arrow is more certain.

    Args:
        model: A classifier with `angles`, such as an `EquivariantCapsNet`.
        images: Up to 64 images, in the model's pixel range.
    """
    _require(getattr(model, "has_angles", False), "angles", "an EquivariantCapsNet")
    images, classes = _classify(model, images)
    all_degrees, certainties = model.angles(images, return_certainty=True)
    figure, panels = _draw_inputs(model, images, classes, "turned back")
    centre = (np.array(images.shape[2:0:-1]) - 1) / 2
    for k, image in enumerate(images.astype("float32")):
        degrees, certainty = all_degrees[k, classes[k]], certainties[k, classes[k]]
        length = centre.min() * (_SHORTEST_ARROW + (1 - _SHORTEST_ARROW) * certainty)
        direction = np.array([np.cos(np.radians(degrees)), -np.sin(np.radians(degrees))])
        figure.axes[k].annotate("", centre + length * direction, centre, arrowprops=_ARROW)
        upright = ndimage.rotate(image, -degrees, reshape=False, order=1, mode="nearest")
        show(panels[k], upright, model.pixel_range)
        panels[k].set_xlabel(f"{round(degrees) % 360}°, certainty {certainty:.2f}", size=8)
    return figure


def _require(present: bool, part: str, remedy: str) -> None:
    if not present:
        raise ValueError(f"This model has no {part}. That needs {remedy}.")


def _classify(model: keras.Model, images: Samples) -> tuple[np.ndarray, np.ndarray]:
    """Return `images` as a checked array that is small enough to draw, and each one's class."""
    if not hasattr(images, "shape"):
        raise ValueError(f"`images` must be an array, not {type(images).__name__}.")
    models.checked_input(task := task_of(model), images)
    if len(images) > _MAX_IMAGES:
        raise ValueError(
            f"{len(images)} images are too many to draw. Pass at most {_MAX_IMAGES}, "
            "as in `images[:8]`."
        )
    array = np.reshape(images[:], (-1, *task.image_shape))
    return array, model.predict(array, verbose=0).argmax(axis=1)


def _draw_inputs(
    model: keras.Model, images: np.ndarray, classes: np.ndarray, label: str
) -> tuple[Figure, np.ndarray]:
    """Return a figure with the images under their classes' names, and the empty panels below."""
    task = task_of(model)
    figure, (above, below) = grid(2, len(images), height=1.4)
    for panel, image, k in zip(above, images, classes, strict=True):
        show(panel, image, task.pixel_range)
        panel.set_title(f"predicted:\n{caption(task.class_names[k])}", size=9)
    above[0].set_ylabel("input")
    below[0].set_ylabel(label)
    return figure, below


def _draw_heat_maps(
    model: keras.Model,
    images: np.ndarray,
    classes: np.ndarray,
    maps: np.ndarray,
    label: str,
    uniform: float | None = None,
    on_grid: bool = True,
) -> Figure:
    """Draw a map below each image. `uniform` is the coupling that there is without routing.

    The colour scale starts at 0, so that a small difference looks small.
    """
    figure, panels = _draw_inputs(model, images, classes, label)
    top = max(2 * uniform, maps.max()) if uniform else 1
    style = {"cmap": "inferno", "vmin": 0, "vmax": top}
    for panel, image, values in zip(panels, images, maps, strict=True):
        if on_grid:
            heat_map = overlay(panel, image, task_of(model).pixel_range, values, **style)
        else:
            heat_map = panel.imshow(values, interpolation="none", aspect="auto", **style)
            panel.set_xlabel("parents", size=9)
    bar = figure.colorbar(heat_map, ax=list(panels), pad=0.01, aspect=10)
    if uniform:
        bar.set_ticks([0, uniform, top], labels=["0", f"{uniform:.2g} even", f"{top:.2g}"], size=8)
    return figure
