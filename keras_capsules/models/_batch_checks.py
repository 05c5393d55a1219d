"""Refusing NaN, infinity and unknown classes in every batch, as one would ruin the weights.

These checks run before the step, because XLA drops any check within it.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import numpy as np

from keras_capsules.task import is_sparse, label_rule_message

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


def finite(batch: T) -> T:
    for place, part in enumerate(keras.tree.flatten(batch)):
        floating = isinstance(part, float) or "float" in str(getattr(part, "dtype", ""))
        if floating and not np.isfinite(as_numpy(part)).all():
            raise ValueError(complaint(place))
    return batch


def checked(classes: int | None, batch: T) -> T:
    """Return the batch if it is finite, and its class numbers are below `classes`."""
    parts = keras.tree.flatten(finite(batch))
    if classes and len(parts) > 1 and hasattr(parts[1], "shape"):
        check_class_numbers(as_numpy(parts[1]), classes)
    return batch


def check_class_numbers(labels: np.ndarray, classes: int) -> None:
    """Rows of labels pass."""
    if (
        is_sparse(labels, (None, classes))
        and (wrong := labels[~np.isin(labels, range(classes))]).size
    ):
        raise ValueError(f"Received the label {wrong[0]}. {label_rule_message(classes)}")


class Batches(keras.utils.PyDataset):
    """Another `PyDataset`'s batches."""

    def __init__(self, source: keras.utils.PyDataset, classes: int | None) -> None:
        super().__init__(source.workers, source.use_multiprocessing, source.max_queue_size)
        self._source, self._classes = source, classes

    @property
    def num_batches(self) -> int | None:
        return self._source.num_batches

    def __getitem__(self, index: int) -> object:
        return checked(self._classes, self._source[index])

    def on_epoch_begin(self) -> None:
        self._source.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self._source.on_epoch_end()


def loader(source: Any, classes: int | None) -> Any:
    """A PyTorch `DataLoader` like `source`."""
    twin = copy.copy(source)
    twin.collate_fn = functools.partial(_collated, source.collate_fn, classes)
    return twin


def _collated(
    collate: Callable[[list[object]], T], classes: int | None, samples: list[object]
) -> T:
    return checked(classes, collate(samples))
