"""Whether stored numbers are 8-bit pixels in another guise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from keras_capsules.data._store import blocks
from keras_capsules.task import Samples

_LARGEST = 1e18  # whose square float32 still holds


@dataclass(frozen=True)
class Span:
    dtype: np.dtype
    low: float
    high: float
    whole: bool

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
    low, high, whole = math.inf, -math.inf, True
    for block in blocks(samples):
        bounds = float(block.min()), float(block.max())
        if not all(abs(bound) < _LARGEST for bound in bounds):
            raise ValueError(f"{name} holds NaN, infinite or huge values. Remove or fill them.")
        low, high = min(low, bounds[0]), max(high, bounds[1])
        whole = whole and (block.dtype.kind != "f" or bool((block == np.rint(block)).all()))
    return Span(samples.dtype.newbyteorder("="), low, high, whole)


def joint(spans: Sequence[Span]) -> Span:
    return Span(
        np.result_type(*(span.dtype for span in spans)),
        min(span.low for span in spans),
        max(span.high for span in spans),
        all(span.whole for span in spans),
    )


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
