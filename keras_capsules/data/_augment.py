"""Random changes to a batch of uint8 images `(batch, height, width, channels)`.

Each has two halves. NumPy draws a few numbers for each image, so that a seed gives the same batches
on any backend and device. `keras.ops` then changes the whole batch, on the accelerator if there is
one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor, compiled

Rng = np.random.Generator


def crop(images: np.ndarray, size: tuple[int, ...], rng: Rng) -> np.ndarray:
    views = np.lib.stride_tricks.sliding_window_view(images, (*size, images.shape[3]), (1, 2, 3))
    rows, columns = (rng.integers(places, size=len(images)) for places in views.shape[1:3])
    return views[np.arange(len(images)), rows, columns, 0]


def _places(images: Tensor, axis: int) -> Tensor:
    """Each pixel's row (axis 1) or column (axis 2), to broadcast over `(batch, height, width)`."""
    places = ops.arange(images.shape[axis], dtype="float32")
    return places[None, :, None] if axis == 1 else places[None, None, :]


def _pixels_at(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """For whole-number places. Beyond the border, its pixels repeat."""
    _, height, width, channels = images.shape
    rows = ops.cast(ops.clip(rows, 0, height - 1), "int32")
    columns = ops.cast(ops.clip(columns, 0, width - 1), "int32")
    first = ops.arange(ops.shape(images)[0], dtype="int32")[:, None, None] * (height * width)
    return ops.take(ops.reshape(images, (-1, channels)), first + rows * width + columns, axis=0)


def _each(drawn: Tensor) -> list[Tensor]:
    """The numbers of `(batch, count)`, each to broadcast over `(batch, height, width)`."""
    return [number[:, None, None] for number in ops.unstack(drawn, axis=1)]


def _draw_shift(rng: Rng, count: int, size: Sequence[int]) -> list[np.ndarray]:
    reaches = (max(side // 10, 1) for side in size)
    return [rng.integers(2 * reach + 1, size=count) - reach for reach in reaches]


def _shift(images: Tensor, down: Tensor, right: Tensor) -> Tensor:
    return _pixels_at(images, _places(images, 1) + down, _places(images, 2) + right)


def _draw_flip(rng: Rng, count: int, size: Sequence[int]) -> list[np.ndarray]:
    return [rng.random(count) < 0.5]


def _flip(images: Tensor, mirrored: Tensor) -> Tensor:
    return ops.where(mirrored[..., None] > 0, ops.flip(images, axis=2), images)


def _draw_warp(rng: Rng, count: int, size: Sequence[int]) -> list[np.ndarray]:
    degrees, tall, wide = rng.uniform((-12, 0.9, 0.9), (12, 1.1, 1.1), (count, 3)).T
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return [cos / tall, -sin / wide, sin / tall, cos / wide]


def _warp(images: Tensor, *matrix: Tensor) -> Tensor:
    """Read each pixel, bilinearly, from where a 2x2 matrix takes it about the centre."""
    middle_row, middle_column = ((side - 1) / 2 for side in images.shape[1:3])
    down, right = _places(images, 1) - middle_row, _places(images, 2) - middle_column
    rows = matrix[0] * down + matrix[1] * right + middle_row
    columns = matrix[2] * down + matrix[3] * right + middle_column
    top, left = ops.floor(rows), ops.floor(columns)

    def between(first: Tensor, second: Tensor, share: Tensor) -> Tensor:
        first, second = ops.cast(first, "float32"), ops.cast(second, "float32")
        return first + (second - first) * share[..., None]

    upper, lower = (
        between(_pixels_at(images, row, left), _pixels_at(images, row, left + 1), columns - left)
        for row in (top, top + 1)
    )
    return ops.round(between(upper, lower, rows - top))


def _draw_light(rng: Rng, count: int, size: Sequence[int]) -> list[np.ndarray]:
    return [rng.uniform(0.5, 1.5, count), rng.uniform(-32, 32, count)]


def _light(images: Tensor, contrast: Tensor, brightness: Tensor) -> Tensor:
    images = ops.cast(images, "float32")
    mean, contrast = ops.mean(images, axis=(1, 2, 3), keepdims=True), contrast[..., None]
    offset = mean * (1 - contrast) + brightness[..., None]
    return ops.round(ops.clip(images * contrast + offset, 0, 255))


def _draw_cutout(rng: Rng, count: int, size: Sequence[int]) -> list[np.ndarray]:
    return [rng.uniform(0, side, count) for side in size]


def _cutout(images: Tensor, row: Tensor, column: Tensor) -> Tensor:
    _, height, width, _ = images.shape
    inside = ops.logical_and(
        ops.abs(_places(images, 1) - row) < height / 6,
        ops.abs(_places(images, 2) - column) < width / 6,
    )
    columns = ops.sum(ops.cast(images, "int32"), axis=1, keepdims=True)
    mean = ops.sum(columns, axis=2, keepdims=True) // (height * width)
    return ops.where(inside[..., None], ops.cast(mean, "uint8"), images)


class Augmentation(NamedTuple):
    draw: Callable[[Rng, int, Sequence[int]], list[np.ndarray]]
    apply: Callable[..., Tensor]


AUGMENTATIONS = {
    "shift": Augmentation(_draw_shift, _shift),
    "flip": Augmentation(_draw_flip, _flip),
    "warp": Augmentation(_draw_warp, _warp),
    "light": Augmentation(_draw_light, _light),
    "cutout": Augmentation(_draw_cutout, _cutout),
}


@functools.cache
def _chain(names: tuple[str, ...]) -> Callable[..., Tensor]:
    def apply(images: Tensor, *drawn: Tensor) -> Tensor:
        for name, numbers in zip(names, drawn, strict=True):
            images = ops.cast(AUGMENTATIONS[name].apply(images, *_each(numbers)), "uint8")
        return images

    return compiled(apply)


def augmented(images: np.ndarray, names: Sequence[str], rng: Rng) -> Any:
    """uint8 images after each change in turn, as a tensor of the backend's if there is a change."""
    if not names:
        return images
    drawn = (AUGMENTATIONS[name].draw(rng, len(images), images.shape[1:3]) for name in names)
    numbers = [np.stack(columns, axis=1).astype("float32") for columns in drawn]
    return _chain(tuple(names))(images, *numbers)
