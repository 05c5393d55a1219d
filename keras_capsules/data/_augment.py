"""Random changes to a batch `(batch, *sides, channels)` of uint8 pixels or float32 values.

Each has two halves. NumPy draws a few numbers for each image, so that a seed gives the same batches
on any backend and device. `keras.ops` then changes the whole batch, on the accelerator if there is
one.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_capsules._backend import Tensor, compile_function

Rng = np.random.Generator


def crop(images: np.ndarray, size: tuple[int, ...], rng: Rng) -> np.ndarray:
    views = np.lib.stride_tricks.sliding_window_view(images, (*size, images.shape[3]), (1, 2, 3))
    rows, columns = (rng.integers(count, size=len(images)) for count in views.shape[1:3])
    return views[np.arange(len(images)), rows, columns, 0]


def _coordinates(samples: Tensor) -> list[Tensor]:
    """Return the indices along each side, to broadcast over `(batch, *sides)`."""
    sides = samples.shape[1:-1]
    shapes = np.where(np.eye(len(sides), dtype=bool), -1, 1).tolist()
    return [
        ops.reshape(ops.arange(side, dtype="float32"), (1, *shape))
        for side, shape in zip(sides, shapes, strict=True)
    ]


def _values_at(samples: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    """Read the values at whole-number coordinates. Beyond the border, its values repeat."""
    index = ops.arange(ops.shape(samples)[0], dtype="int32")
    index = ops.reshape(index, (-1, *[1] * len(coordinates)))
    for coordinate, side in zip(coordinates, samples.shape[1:-1], strict=True):
        index = index * side + ops.cast(ops.clip(coordinate, 0, side - 1), "int32")
    return ops.take(ops.reshape(samples, (-1, samples.shape[-1])), index, axis=0)


def _interpolate(samples: Tensor, whole: list[Tensor], fractional: list[Tensor]) -> Tensor:
    """Interpolate linearly. The first sides have whole coordinates, and the others any."""
    if not fractional:
        return ops.cast(_values_at(samples, whole), "float32")
    below = ops.floor(fractional[0])
    first = _interpolate(samples, [*whole, below], fractional[1:])
    second = _interpolate(samples, [*whole, below + 1], fractional[1:])
    return first + (second - first) * (fractional[0] - below)[..., None]


def _has_pixels(samples: Tensor) -> bool:
    return keras.backend.standardize_dtype(samples.dtype) == "uint8"


def _spatial_axes(samples: Tensor) -> tuple[int, ...]:
    return tuple(range(1, len(samples.shape) - 1))


def _draw_shift(rng: Rng, count: int, size: Sequence[int]) -> list[np.ndarray]:
    reaches = (max(side // 10, 1) for side in size)
    return [rng.integers(2 * reach + 1, size=count) - reach for reach in reaches]


def _shift(samples: Tensor, *steps: Tensor) -> Tensor:
    shifted = [at + step for at, step in zip(_coordinates(samples), steps, strict=True)]
    return _values_at(samples, shifted)


def _draw_flip(rng: Rng, count: int, size: Sequence[int]) -> list[np.ndarray]:
    return [rng.random(count) < 0.5]


def _draw_mirror(rng: Rng, count: int, size: Sequence[int]) -> list[np.ndarray]:
    return [rng.random(count) < 0.5 for _ in size]


def _flip(samples: Tensor, *mirrored: Tensor) -> Tensor:
    """Reverse the last sides, of which each has one tensor in `mirrored`."""
    for axis, chosen in zip(reversed(_spatial_axes(samples)), mirrored, strict=False):
        samples = ops.where(chosen[..., None] > 0, ops.flip(samples, axis=axis), samples)
    return samples


def _flip_first_side(samples: Tensor, mirrored: Tensor) -> Tensor:
    return ops.where(mirrored[..., None] > 0, ops.flip(samples, axis=1), samples)


def _draw_warp(rng: Rng, count: int, size: Sequence[int]) -> list[np.ndarray]:
    if len(size) == 1:
        return [1 / rng.uniform(0.9, 1.1, count)]
    degrees, tall, wide = rng.uniform((-12, 0.9, 0.9), (12, 1.1, 1.1), (count, 3)).T
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return [cos / tall, -sin / wide, sin / tall, cos / wide]


def _draw_rotation(
    max_degrees: float, rng: Rng, count: int, size: Sequence[int]
) -> list[np.ndarray]:
    angles = np.radians(rng.uniform(-max_degrees, max_degrees, count))
    return [np.cos(angles), -np.sin(angles), np.sin(angles), np.cos(angles)]


def _reflected(coordinate: Tensor, centre: float) -> Tensor:
    """Move a coordinate back into the sample, as if its borders were mirrors."""
    return ops.abs(ops.mod(coordinate + 2 * centre, max(4 * centre, 1)) - 2 * centre)


def _warp(samples: Tensor, *matrix: Tensor, reflect: bool = False) -> Tensor:
    """Read each value from where a matrix takes it about the centre, within each slice."""
    coordinates = _coordinates(samples)
    centres = [(side - 1) / 2 for side in samples.shape[1:-1]][-2:]
    offsets = [at - centre for at, centre in zip(coordinates[-2:], centres, strict=True)]
    if len(offsets) == 1:
        sources = [matrix[0] * offsets[0] + centres[0]]
    else:
        sources = [
            matrix[2 * k] * offsets[0] + matrix[2 * k + 1] * offsets[1] + centres[k] for k in (0, 1)
        ]
    if reflect:  # a rotation empties whole corners, which repeated borders would fill with streaks
        sources = list(map(_reflected, sources, centres))
    warped = _interpolate(samples, coordinates[:-2], sources)
    return ops.round(warped) if _has_pixels(samples) else warped


def _draw_light(rng: Rng, count: int, size: Sequence[int]) -> list[np.ndarray]:
    return [rng.uniform(0.5, 1.5, count), rng.uniform(-32, 32, count)]


def _light(samples: Tensor, contrast: Tensor, brightness: Tensor) -> Tensor:
    """Change contrast and brightness. Other values than pixels change by their range, unclipped."""
    x, axes = ops.cast(samples, "float32"), _spatial_axes(samples)
    contrast, brightness = contrast[..., None], brightness[..., None]
    if _has_pixels(samples):
        offset = ops.mean(x, axis=(*axes, -1), keepdims=True) * (1 - contrast) + brightness
        return ops.round(ops.clip(x * contrast + offset, 0, 255))
    mean = ops.mean(x, axis=axes, keepdims=True)
    span = ops.max(x, axis=axes, keepdims=True) - ops.min(x, axis=axes, keepdims=True)
    return mean + (x - mean) * contrast + brightness / 255 * span


def _draw_cutout(rng: Rng, count: int, size: Sequence[int]) -> list[np.ndarray]:
    return [rng.uniform(0, side, count) for side in size]


def _cutout(samples: Tensor, *centres: Tensor) -> Tensor:
    sides = samples.shape[1:-1]
    near = (
        ops.abs(at - centre) < side / 6
        for at, centre, side in zip(_coordinates(samples), centres, sides, strict=True)
    )
    inside = functools.reduce(ops.logical_and, near)
    if _has_pixels(samples):
        total = ops.cast(samples, "int32" if math.prod(sides) < 2**23 else "float32")
        for axis in _spatial_axes(samples):
            total = ops.sum(total, axis=axis, keepdims=True)
        mean = ops.cast(total // math.prod(sides), "uint8")
    else:
        mean = ops.mean(samples, axis=_spatial_axes(samples), keepdims=True)
    return ops.where(inside[..., None], mean, samples)


class Augmentation(NamedTuple):
    draw: Callable[[Rng, int, Sequence[int]], list[np.ndarray]]
    apply: Callable[..., Tensor]


_rotate = functools.partial(_warp, reflect=True)
ROTATIONS = {"turn": 180.0, "jitter": 22.5}  # in degrees, either way
AUGMENTATIONS = {
    "shift": Augmentation(_draw_shift, _shift),
    "flip": Augmentation(_draw_flip, _flip),
    "mirror": Augmentation(_draw_mirror, _flip),
    "warp": Augmentation(_draw_warp, _warp),
    **{
        k: Augmentation(functools.partial(_draw_rotation, max_degrees), _rotate)
        for k, max_degrees in ROTATIONS.items()
    },
    "light": Augmentation(_draw_light, _light),
    "cutout": Augmentation(_draw_cutout, _cutout),
}
# The others change an amplitude, a rate, a size or a handedness, any of which may be the class.
DEFAULT_AUGMENTATIONS = ("shift",)


@functools.cache
def _chain(changes: tuple[Callable[..., Tensor], ...]) -> Callable[..., Tensor]:
    def apply(samples: Tensor, *drawn: Tensor) -> Tensor:
        dtype, each = samples.dtype, (-1, *[1] * len(_spatial_axes(samples)))
        for change, numbers in zip(changes, drawn, strict=True):
            columns = (ops.reshape(column, each) for column in ops.unstack(numbers, axis=1))
            samples = ops.cast(change(samples, *columns), dtype)
        return samples

    return compile_function(apply)


def augmented(
    samples: np.ndarray, names: Sequence[str], rng: Rng, transposed: bool = False
) -> Tensor:
    """Apply each augmentation in order. If there is any, return a tensor of the backend's.

    With `transposed`, the first side and not the last runs from left to right.
    """
    if not names:
        return samples
    drawn = (AUGMENTATIONS[name].draw(rng, len(samples), samples.shape[1:-1]) for name in names)
    numbers = [np.stack(columns, axis=1).astype("float32") for columns in drawn]
    special = {"flip": _flip_first_side} if transposed else {}
    changes = tuple(special.get(name, AUGMENTATIONS[name].apply) for name in names)
    return _chain(changes)(samples, *numbers)
