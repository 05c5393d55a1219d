"""The scale of the values that a model was trained on, and the refusal of samples on another.

A *scale* is three numbers: the lowest value, the highest, and the least peak. A sample's *peak* is
its largest absolute value. Constant samples say nothing of their scale.
"""

from collections.abc import Iterable, Sequence

import numpy as np

_RANGES_OUTSIDE = 2  # how far beyond the training values a typical sample may reach
_TIMES_FAINTER = 3  # than the faintest training sample
_DARKEST_SHARE = 1 / 12  # of the range: 12-bit values that were taken for 16-bit ones fill a 16th


def extremes(batches: Iterable[np.ndarray]) -> np.ndarray:
    """Each sample's lowest and highest value, `(2, samples)`."""
    axes = ((x, tuple(range(1, x.ndim))) for x in batches)
    return np.concatenate([[x.min(axis), x.max(axis)] for x, axis in axes], 1, dtype="float64")


def _peaks(found: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(found).max(axis=0)[found[1] > found[0]])


def measured(found: np.ndarray, earlier: Sequence[float] | None = None) -> tuple[float, ...] | None:
    """The scale of samples with these `extremes` and of any `earlier` ones, if that is known."""
    if not len(peaks := _peaks(found)):
        return tuple(earlier) if earlier else None
    low, high, least = float(found.min()), float(found.max()), float(peaks.min())
    before = earlier or (low, high, least)
    return min(low, before[0]), max(high, before[1]), min(least, before[2])


def assumed(pixel_range: Sequence[float]) -> tuple[float, ...]:
    """For a model that has no record of its own. Its faintest sample may have been very faint."""
    low, high = pixel_range
    return low, high, max(abs(low), abs(high)) / 20


def is_eight_bit(scale: Sequence[float]) -> bool:
    return scale[0] >= 0 and 100 <= scale[1] <= 255


def mismatch(scale: Sequence[float], found: np.ndarray) -> str | None:
    """Words for how samples with these `extremes` differ from a model's scale, if they do."""
    (low, high, least), (lows, highs), peaks = scale, found, _peaks(found)
    if not len(lows):
        return None
    margin = _RANGES_OUTSIDE * (high - low)
    outside = np.median(lows) < low - margin or np.median(highs) > high + margin
    floor = min(least, _DARKEST_SHARE * max(abs(low), abs(high)))
    if not is_eight_bit(scale):  # a photo may well be darker than any in training
        floor = max(floor, least / _TIMES_FAINTER)
    if not outside and not (len(peaks) and np.median(peaks) < floor):
        return None
    return (
        f"values run from {lows.min():.6g} to {highs.max():.6g}, but the model was trained on "
        f"values from {low:.6g} to {high:.6g}. Bring them to the model's scale or units."
    )
