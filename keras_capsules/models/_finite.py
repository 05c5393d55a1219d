"""Refusing NaN and infinity in every batch, as one such number would ruin the weights."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import numpy as np

T = TypeVar("T")


def complaint(place: int) -> str:
    """About a part of a batch, which starts with its images."""
    if place:
        return "The labels or sample weights hold NaN or infinity. Remove or correct those samples."
    return (
        "The images hold NaN or infinite pixels. Remove those images, or fill the gaps, "
        "for example with numpy.nan_to_num."
    )


def as_numpy(x: object) -> np.ndarray:
    return keras.ops.convert_to_numpy(x) if keras.ops.is_tensor(x) else np.asarray(x)


def required(batch: T) -> T:
    for place, part in enumerate(keras.tree.flatten(batch)):
        floating = isinstance(part, float) or "float" in str(getattr(part, "dtype", ""))
        if floating and not np.isfinite(as_numpy(part)).all():
            raise ValueError(complaint(place))
    return batch


class Batches(keras.utils.PyDataset):
    """Another `PyDataset`'s batches."""

    def __init__(self, source: keras.utils.PyDataset) -> None:
        super().__init__(source.workers, source.use_multiprocessing, source.max_queue_size)
        self._source = source

    @property
    def num_batches(self) -> int | None:
        return self._source.num_batches

    def __getitem__(self, index: int) -> object:
        return required(self._source[index])

    def on_epoch_begin(self) -> None:
        self._source.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._source.on_epoch_end()


def loader(source: Any) -> Any:
    """A PyTorch `DataLoader` like `source`."""
    twin = copy.copy(source)
    twin.collate_fn = functools.partial(_collated, source.collate_fn)
    return twin


def _collated(collate: Callable[[list[object]], T], samples: list[object]) -> T:
    return required(collate(samples))
