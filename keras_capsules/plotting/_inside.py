"""What the capsules see. Images are in the model's pixel range, as for `predict`."""

from typing import Any

import numpy as np
from keras import ops
from matplotlib.figure import Figure

from keras_capsules.layers import SAttention, SharedCapsule
from keras_capsules.plotting._panels import caption, few_images, grid, overlay, show

_NUDGES = np.linspace(-0.25, 0.25, 11, dtype="float32")


def has_decoder(model: Any) -> bool:
    return getattr(model, "decoder", None) is not None


def has_attention(model: Any) -> bool:
    return any(isinstance(layer, SAttention) for layer in model.layers)


def has_regions(model: Any) -> bool:
    return isinstance(model.get_layer("class_capsules"), SharedCapsule)


def _require(present: bool, part: str, remedy: str) -> None:
    if not present:
        raise ValueError(f"This model has no {part}. That needs {remedy}.")


def _require_decoder(model: Any) -> None:
    remedy = "a CapsNet or an STMCapsNet with a `reconstruction_weight` above 0"
    _require(has_decoder(model), "decoder", remedy)


def reconstructions(model: Any, images: Any) -> Figure:
    """Each image above the decoding of its predicted class."""
    _require_decoder(model)
    images = few_images(model, images)
    figure, panels = _below_inputs(model, images, _predicted(model, images), "decoded")
    for panel, image in zip(panels, model.reconstruct(images), strict=True):
        show(panel, image, model.pixel_range)
    return figure


def pose_perturbations(model: Any, image: Any) -> Figure:
    """One image's predicted capsule, decoded with each dimension in turn moved by up to 0.25."""
    _require_decoder(model)
    if np.shape(image) not in (model.image_shape, model.image_shape[:2]):
        raise ValueError(
            f"`image` must be one image of shape {model.image_shape}, as in `images[0]`. "
            f"Received shape: {np.shape(image)}"
        )
    pose = model.poses(few_images(model, np.asarray(image)[None]))[0]
    chosen, dim = np.linalg.norm(pose, axis=-1).argmax(), pose.shape[-1]
    poses = np.tile(pose, (len(_NUDGES), dim, 1, 1))
    poses[:, :, chosen] += _NUDGES[:, None, None] * np.eye(dim, dtype="float32")
    poses = poses.reshape(-1, *pose.shape)
    decoded = ops.convert_to_numpy(model._decode(poses, np.full(len(poses), chosen)))
    _, height, width, channels = decoded.shape
    tiles = decoded.reshape(len(_NUDGES), dim, height, width, channels).swapaxes(1, 2)

    figure = Figure(figsize=(0.55 * dim + 1, 6.1 * height / width + 0.6), layout="constrained")
    panel = figure.add_subplot(xlabel="pose dimension", ylabel="change")
    show(panel, tiles.reshape(-1, dim * width, channels), (0, 1))
    panel.set_xticks((np.arange(dim) + 0.5) * width, map(str, range(dim)))
    panel.set_yticks((np.arange(len(_NUDGES)) + 0.5) * height, [f"{n:+.2f}" for n in _NUDGES])
    return figure


def couplings(model: Any, images: Any) -> Figure:
    """The share that the last layer's children at each position send to the predicted class."""
    images = few_images(model, images)
    chosen = _predicted(model, images)
    shares = model.couplings(images).mean(axis=-2)[np.arange(len(images)), :, :, chosen]
    return _heat_maps(model, images, chosen, shares, "coupling")


def attention(model: Any, images: Any) -> Figure:
    """S-Attention's gate at each position, averaged over the channels."""
    _require(has_attention(model), "attention", "an STMCapsNet with attention=True")
    images, layer = few_images(model, images), model.get_layer("attention")
    gates = model._compute(layer.input, layer.gate, images, len(images))
    return _heat_maps(model, images, _predicted(model, images), gates.mean(axis=-1), "gate")


def shared_regions(model: Any) -> Figure:
    """The grid of primary capsules, numbered by the region whose matrices each position uses."""
    _require(has_regions(model), "shared matrices", "an STMCapsNet with `num_shared_matrices`")
    regions = model.get_layer("class_capsules").regions
    figure, panels = grid(1, 1)
    figure.set_size_inches(3.2, 3.2)
    panels[0, 0].imshow(regions % 12, cmap="Set3", vmin=-0.5, vmax=11.5, interpolation="none")
    for (row, column), region in np.ndenumerate(regions):
        panels[0, 0].text(column, row, str(region), ha="center", va="center", size=8)
    return figure


def _predicted(model: Any, images: np.ndarray) -> np.ndarray:
    return model.predict(images, verbose=0).argmax(axis=1)


def _below_inputs(
    model: Any, images: np.ndarray, chosen: np.ndarray, label: str
) -> tuple[Figure, Any]:
    """A row of images titled with their predicted classes, and the empty panels below."""
    figure, (inputs, below) = grid(2, len(images))
    for panel, image, k in zip(inputs, images, chosen, strict=True):
        show(panel, image, model.pixel_range)
        panel.set_title(caption(model.class_names[k]), size=9)
    inputs[0].set_ylabel("input")
    below[0].set_ylabel(label)
    return figure, below


def _heat_maps(
    model: Any, images: np.ndarray, chosen: np.ndarray, maps: np.ndarray, label: str
) -> Figure:
    figure, panels = _below_inputs(model, images, chosen, label)
    style = {"cmap": "inferno", "vmin": maps.min(), "vmax": maps.max()}
    for panel, image, values in zip(panels, images, maps, strict=True):
        drawn = overlay(panel, image, model.pixel_range, values, **style)
    figure.colorbar(drawn, ax=list(panels), pad=0.01, aspect=10)
    return figure
