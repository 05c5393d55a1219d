"""What runs and searches need of loaded data, beyond its public attributes."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras_capsules.data import _images
from keras_capsules.data._load import load
from keras_capsules.data._split import ImageData


class Preparation(NamedTuple):
    """What suits the source, where a recipe does not say."""

    augment: tuple[str, ...]
    standardize: bool


def preparation(data: ImageData) -> Preparation:
    return Preparation(data._augment, data._standardize)


def load_arguments(data: ImageData) -> dict[str, Any]:
    """The arguments with which `load` gives this data again."""
    return data._arguments


def fingerprint(data: ImageData) -> str:
    return data._fingerprint


def as_stored(data: ImageData, stored: str) -> ImageData:
    """`data`, or the same files as release 0.1 ordered them on Windows if they have `stored`."""
    if sys.platform != "win32" or fingerprint(data) == stored:
        return data
    token = _images.name_order.set(str.lower)
    try:
        earlier = load(**load_arguments(data))
    finally:
        _images.name_order.reset(token)
    return earlier if fingerprint(earlier) == stored else data


def batches_by_step(
    data: ImageData, size: int, augment: Sequence[str], seed: int, balance: bool
) -> Callable[[int], tuple[Any, ...]]:
    return data.train._by_step(size, augment, seed, balance)
