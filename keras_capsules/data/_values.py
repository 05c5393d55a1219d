"""What stored numbers mean: whether they are pixels, and which axes they have."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from keras_capsules.data._names import option
from keras_capsules.data._store import in_chunks
from keras_capsules.task import AXES, Samples, format_shape, rank_of

_PROBED, _STUCK = 32, 20  # samples, and how many times their usual range a stuck pixel lies off
_LARGEST = 1e18  # whose square float32 still holds


@dataclass(frozen=True)
class Span:
    dtype: np.dtype
    low: float
    high: float
    whole: bool
    extremes: np.ndarray = field(repr=False)  # of each sample, `(2, samples)`
    probe: Samples = field(repr=False)

    def without_strays(self, least: float = 1.0) -> Self:
        """Return the span of the usual values, if the whole one is `least` times as wide.

        That leaves out the few most extreme samples, and a stuck pixel that all samples have.
        """
        lows, highs = np.sort(self.extremes)
        few = (1 + len(lows) // 200) * (len(lows) >= 10)
        low, high = lows[few], highs[-1 - few]
        some = self.probe[np.unique(np.linspace(0, len(self.probe) - 1, _PROBED, dtype=int))]
        some = some.reshape(len(some), -1)[:, :: 1 + math.prod(some.shape[1:]) // 2**16].astype(
            "float64"
        )
        inner = np.quantile(some, [0.01, 0.99], axis=1, method="nearest")
        bottom, top = np.quantile(inner[0], 0.1), np.quantile(inner[1], 0.9)
        if high - low > _STUCK * (width := top - bottom) > 0:
            low, high = max(low, bottom - width), min(high, top + width)
        narrower = 0 < least * (high - low) < self.high - self.low
        return replace(self, low=float(low), high=float(high)) if narrower else self

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}"

    @property
    def top(self) -> int | None:
        """White, on the usual scale of pixels that the values fit."""
        if self.low < 0 or self.high > (65535 if self.dtype == np.uint16 else 255):
            return None
        if self.high > 255:
            return 65535
        return 1 if self.high <= 1 and self.dtype.kind in "bf" else 255

    @property
    def is_eight_bit(self) -> bool:
        """Whether rounding to 8 bits leaves the picture its contrast."""
        if self.top is None:
            return False
        return (self.whole and self.top < 65535) or self.high - self.low > self.top / 4

    @property
    def can_be_pixels(self) -> bool:
        return self.is_eight_bit or self.top in (1, 65535)


def span_of(samples: Samples, name: str) -> Span:
    if samples.dtype.kind not in "biuf":
        raise ValueError(f"{name} holds {samples.dtype} values, not numbers. Save it as numbers.")
    extremes, whole = [], True
    for block in in_chunks(samples):
        rows = block.reshape(len(block), -1)
        extremes.append(bounds := np.array([rows.min(axis=1), rows.max(axis=1)], "float64"))
        if not (np.abs(bounds) < _LARGEST).all():
            raise ValueError(f"{name} holds NaN, infinite or huge values. Remove or fill them.")
        whole = whole and (block.dtype.kind != "f" or bool((block == np.rint(block)).all()))
    both = np.hstack(extremes)
    return Span(
        samples.dtype.newbyteorder("="), float(both.min()), float(both.max()), whole, both, samples
    )


def joint(spans: Sequence[Span]) -> Span:
    both = np.hstack([span.extremes for span in spans])
    dtype, whole = np.result_type(*(x.dtype for x in spans)), all(x.whole for x in spans)
    return Span(dtype, float(both.min()), float(both.max()), whole, both, spans[0].probe)


def white_of(span: Span, name: str) -> int:
    """For values that have to become 8-bit pixels."""
    if span.top is None:
        raise ValueError(
            f"{name} holds values from {span}, where 8-bit pixels are needed. Scale them to "
            "0..255 or 0..1."
        )
    return span.top


def converted(values: np.ndarray, white: int | None) -> np.ndarray:
    """uint8 pixels, or without a white, float32 values."""
    if white is None:
        return values.astype("float32", copy=False)
    if values.dtype == np.uint8:
        return values
    if white == 65535:
        return np.rint(values / np.float32(257)).astype("uint8")
    return np.rint(values * np.float32(255 / white)).astype("uint8")


# What the axes of a stored array mean: signals, images or volumes.

_COLOURS = 4
_MOST_BANDS = 16
_KIND = option("sample_kind")


def with_channels(shape: Sequence[int], kind: str, name: str) -> tuple[int, ...]:
    """One sample's shape as that kind, with the channel axis that it may lack."""
    if len(shape) - rank_of(kind) not in (-1, 0):
        raise ValueError(
            f"{name} holds samples of shape {tuple(shape)}, but a {kind} is ({AXES[kind]}), with "
            "or without the channels. Reshape them, or state another kind."
        )
    return (*shape, 1)[: rank_of(kind)]


def kind_of_array(shape: tuple[int, ...], span: Span, name: str) -> str:
    """For samples of two or more axes."""
    if len(shape) == 2:
        return _signal_or_image(shape, span, name)
    if len(shape) > 4:
        raise ValueError(
            f"{name} holds samples of shape {shape}. Reshape them to at most ({AXES['volume']})."
        )
    if shape[0] in (1, 3) and shape[-1] > _COLOURS:
        raise ValueError(
            f"{name} seems to hold channels first, {shape} for each sample. Save "
            f"array.transpose{(0, *range(2, len(shape) + 1), 1)} instead, or keep the order by "
            f"stating {_KIND}."
        )
    return "volume" if len(shape) == 4 else image_or_volume(shape, name)


def _signal_or_image(shape: tuple[int, ...], span: Span, name: str) -> str:
    first, second = shape
    if span.can_be_pixels and (second > 1 or span.whole):
        if not span.whole and max(shape) > 8 * min(shape):
            _doubt(name, shape, "grey images, as their values can be pixels", "signal")
        return "image"
    if second > 4 * first:
        raise ValueError(
            f"{name} seems to hold signals with the channels first, {shape} for each. Save "
            f"array.transpose(0, 2, 1) instead, or keep the order by stating {_KIND}."
        )
    if first == second:
        _doubt(name, shape, f"signals, as values from {span} are no pixels", "image")
    return "signal"


def image_or_volume(shape: tuple[int, ...], name: str) -> str:
    if shape[2] <= _COLOURS:
        return "image"
    if shape[0] == shape[1] == shape[2]:
        return "volume"
    if shape[1] == shape[2]:
        raise ValueError(
            f"{name} holds samples of {format_shape(shape)}, which may be volumes of "
            f"{shape[0]} slices "
            f"or images of many bands. Say which with {_KIND}."
        )
    if shape[2] > _MOST_BANDS:
        _doubt(name, shape, f"images of {shape[2]} bands", "volume")
    return "image"


def _doubt(name: str, shape: tuple[int, ...], reading: str, other: str) -> None:
    warnings.warn(
        f"The samples of {format_shape(shape)} in {name} are read as {reading}. If they are "
        f"{other}s, "
        f"or to silence this, state {_KIND}.",
        stacklevel=2,
    )


def unflattened(
    count: int, span: Span, kind: str | None, size: Sequence[int] | None, name: str
) -> tuple[int, ...]:
    """The shape of a sample that is stored as one row of `count` values."""
    if size and len(size) > 1 and kind != "signal":
        for channels in (1, 3):
            if count == channels * math.prod(size):
                return (*size, channels)
    if kind == "signal" or (kind is None and not span.can_be_pixels):
        return (count, 1)
    axes = 3 if kind == "volume" else 2
    for channels in (1, 3):
        side = round((count / channels) ** (1 / axes))
        if side**axes * channels == count:
            if kind is None and not span.whole:
                _doubt(name, (count,), f"images of {side}x{side}", "signal")
            return (*[side] * axes, channels)
    if kind is None and not span.whole:
        return (count, 1)
    raise ValueError(
        f"{name} has {count} pixels in each row, which is no {'cube' if axes == 3 else 'square'}. "
        f"Give the sides with {option('image_size')}, or remove other columns. For signals, state "
        f"{_KIND}."
    )
