"""What stored numbers mean: whether they are pixels, and which axes they have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from keras_capsules.data._names import option, warn
from keras_capsules.data._store import in_chunks
from keras_capsules.task import AXES, Samples, format_shape, rank_of

_NUM_PROBED, _STUCK = 32, 20  # samples, and how many times their usual range a stuck pixel lies off
_LARGEST = 1e18  # whose square float32 still holds


@dataclass(frozen=True)
class ValueRange:
    """The lowest and the highest of some samples' values, and whether all are whole numbers."""

    dtype: np.dtype
    low: float
    high: float
    integral: bool
    extremes: np.ndarray = field(repr=False)  # of each sample, `(2, samples)`
    probe: Samples = field(repr=False)

    def without_outliers(self, min_ratio: float = 1.0) -> Self:
        """Return the range of the typical values, if the full one is `min_ratio` times as wide.

        That leaves out the few most extreme samples, and a stuck pixel that all samples have.
        """
        lows, highs = np.sort(self.extremes)
        few = (1 + len(lows) // 200) * (len(lows) >= 10)
        low, high = lows[few], highs[-1 - few]
        probed = self.probe[np.unique(np.linspace(0, len(self.probe) - 1, _NUM_PROBED, dtype=int))]
        step = 1 + math.prod(probed.shape[1:]) // 2**16
        probed = probed.reshape(len(probed), -1)[:, ::step].astype("float64")
        inner = np.quantile(probed, [0.01, 0.99], axis=1, method="nearest")
        bottom, top = np.quantile(inner[0], 0.1), np.quantile(inner[1], 0.9)
        if high - low > _STUCK * (width := top - bottom) > 0:
            low, high = max(low, bottom - width), min(high, top + width)
        narrower = 0 < min_ratio * (high - low) < self.high - self.low
        return replace(self, low=float(low), high=float(high)) if narrower else self

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}"

    @property
    def white(self) -> int | None:
        """The value of white on the common scale of pixels that the values fit, if there is one."""
        if self.low < 0 or self.high > (65535 if self.dtype == np.uint16 else 255):
            return None
        if self.high > 255:
            return 65535
        return 1 if self.high <= 1 and self.dtype.kind in "bf" else 255

    def require_white(self, name: str) -> int:
        if self.white is None:
            raise ValueError(
                f"{name} holds values from {self}, where 8-bit pixels are needed. Scale them to "
                "0..255 or 0..1."
            )
        return self.white

    @property
    def is_eight_bit(self) -> bool:
        """Whether rounding to 8 bits leaves the picture its contrast."""
        if self.white is None:
            return False
        return (self.integral and self.white < 65535) or self.high - self.low > self.white / 4

    @property
    def can_be_pixels(self) -> bool:
        return self.is_eight_bit or self.white in (1, 65535)


def value_range(samples: Samples, name: str) -> ValueRange:
    """Measure the samples, and refuse values that are not finite numbers."""
    if samples.dtype.kind not in "biuf":
        raise ValueError(f"{name} holds {samples.dtype} values, not numbers. Save it as numbers.")
    extremes, integral = [], True
    for chunk in in_chunks(samples):
        rows = chunk.reshape(len(chunk), -1)
        extremes.append(bounds := np.array([rows.min(axis=1), rows.max(axis=1)], "float64"))
        if not (np.abs(bounds) < _LARGEST).all():
            raise ValueError(f"{name} holds NaN, infinite or huge values. Remove or fill them.")
        integral = integral and (chunk.dtype.kind != "f" or bool((chunk == np.rint(chunk)).all()))
    both, dtype = np.hstack(extremes), samples.dtype.newbyteorder("=")
    return ValueRange(dtype, float(both.min()), float(both.max()), integral, both, samples)


def joint_range(ranges: Sequence[ValueRange]) -> ValueRange:
    both = np.hstack([x.extremes for x in ranges])
    dtype, integral = np.result_type(*(x.dtype for x in ranges)), all(x.integral for x in ranges)
    return ValueRange(dtype, float(both.min()), float(both.max()), integral, both, ranges[0].probe)


def convert(values: np.ndarray, white: int | None) -> np.ndarray:
    """Return uint8 pixels, or if `white` is None, float32 values."""
    if white is None:
        return values.astype("float32", copy=False)
    if values.dtype == np.uint8:
        return values
    if white == 65535:
        return np.rint(values / np.float32(257)).astype("uint8")
    return np.rint(values * np.float32(255 / white)).astype("uint8")


# What the axes of a stored array mean: signals, images or volumes.

_MAX_COLOURS = 4
_MAX_BANDS = 16
_KIND = option("sample_kind")


def with_channels(shape: Sequence[int], kind: str, name: str) -> tuple[int, ...]:
    """Return one sample's shape as that kind, with the channel axis that it may lack."""
    if len(shape) - rank_of(kind) not in (-1, 0):
        raise ValueError(
            f"{name} holds samples of shape {tuple(shape)}, but a {kind} is ({AXES[kind]}), with "
            "or without the channels. Reshape them, or state another kind."
        )
    return (*shape, 1)[: rank_of(kind)]


def kind_of_array(shape: tuple[int, ...], values: ValueRange, name: str) -> str:
    """Tell signals, images and volumes apart, for samples of two or more axes."""
    if len(shape) == 2:
        return _signal_or_image(shape, values, name)
    if len(shape) > 4:
        raise ValueError(
            f"{name} holds samples of shape {shape}. Reshape them to at most ({AXES['volume']})."
        )
    if shape[0] in (1, 3) and shape[-1] > _MAX_COLOURS:
        raise ValueError(
            f"{name} seems to hold channels first, {shape} for each sample. Save "
            f"array.transpose{(0, *range(2, len(shape) + 1), 1)} instead, or keep the order by "
            f"stating {_KIND}."
        )
    return "volume" if len(shape) == 4 else image_or_volume(shape, name)


def _signal_or_image(shape: tuple[int, ...], values: ValueRange, name: str) -> str:
    first, second = shape
    if values.can_be_pixels and (second > 1 or values.integral):
        if not values.integral and max(shape) > 8 * min(shape):
            _warn_of_guess(name, shape, "grey images, as their values can be pixels", "signal")
        return "image"
    if second > 4 * first:
        raise ValueError(
            f"{name} seems to hold signals with the channels first, {shape} for each. Save "
            f"array.transpose(0, 2, 1) instead, or keep the order by stating {_KIND}."
        )
    if first == second:
        _warn_of_guess(name, shape, f"signals, as values from {values} are no pixels", "image")
    return "signal"


def image_or_volume(shape: tuple[int, ...], name: str) -> str:
    if shape[2] <= _MAX_COLOURS:
        return "image"
    if shape[0] == shape[1] == shape[2]:
        return "volume"
    if shape[1] == shape[2]:
        raise ValueError(
            f"{name} holds samples of {format_shape(shape)}, which may be volumes of "
            f"{shape[0]} slices or images of many bands. Say which with {_KIND}."
        )
    if shape[2] > _MAX_BANDS:
        _warn_of_guess(name, shape, f"images of {shape[2]} bands", "volume")
    return "image"


def _warn_of_guess(name: str, shape: tuple[int, ...], reading: str, other: str) -> None:
    warn(
        f"The samples of {format_shape(shape)} in {name} are read as {reading}. If they are "
        f"{other}s, or to silence this, state {_KIND}."
    )


def shape_of_row(
    count: int, values: ValueRange, kind: str | None, size: Sequence[int] | None, name: str
) -> tuple[int, ...]:
    """Return the shape of a sample that is stored as one row of `count` values."""
    if size and len(size) > 1 and kind != "signal":
        for channels in (1, 3):
            if count == channels * math.prod(size):
                return (*size, channels)
    if kind == "signal" or (kind is None and not values.can_be_pixels):
        return (count, 1)
    axes = 3 if kind == "volume" else 2
    for channels in (1, 3):
        side = round((count / channels) ** (1 / axes))
        if side**axes * channels == count:
            if kind is None and not values.integral:
                _warn_of_guess(name, (count,), f"images of {side}x{side}", "signal")
            return (*[side] * axes, channels)
    if kind is None and not values.integral:
        return (count, 1)
    raise ValueError(
        f"{name} has {count} pixels in each row, which is no {'cube' if axes == 3 else 'square'}. "
        f"Give the sides with {option('image_size')}, or remove other columns. For signals, state "
        f"{_KIND}."
    )
