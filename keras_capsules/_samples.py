"""The three kinds of sample, told apart by their axes."""

import math
from collections.abc import Sequence
from typing import Any

AXES = {
    "signal": "steps, channels",
    "image": "height, width, channels",
    "volume": "depth, height, width, channels",
}
SHAPES = "(steps, channels), (height, width, channels) or (depth, height, width, channels)"
RANKS = (2, 3, 4)
EIGHT_BITS = (0.0, 255.0)


def kind_of(shape: Sequence[Any]) -> str:
    """For one sample's shape, with its channel axis."""
    return list(AXES)[RANKS.index(len(shape))]


def rank_of(kind: str) -> int:
    return RANKS[list(AXES).index(kind)]


def few_dozen(shape: Sequence[int]) -> int:
    """How many samples of this shape are kept to check an export on: 48, or fewer large ones."""
    return min(max(2**23 // math.prod(shape), 8), 48)


def spelled(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
