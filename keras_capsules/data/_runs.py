"""What runs and searches need of loaded data, beyond its public attributes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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


def endless_batches(
    data: ImageData, size: int, augment: Sequence[str], seed: int, first_step: int, balance: bool
) -> Any:
    return data.train._endless(size, augment, seed, first_step, balance)
