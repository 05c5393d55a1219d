"""Refuse NaN, infinity and unknown classes in every batch, as one would ruin the weights.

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


def not_finite_message(position: int) -> str:
    """Return the error for a part of a batch. The part at position 0 holds the images."""
    if position:
        return "The labels or sample weights hold NaN or infinity. Remove or correct those samples."
    return (
        "The images hold NaN or infinite pixels. Remove those images, or fill the gaps, "
        "for example with numpy.nan_to_num."
    )


def as_numpy(x: object) -> np.ndarray:
    return keras.ops.convert_to_numpy(x) if keras.ops.is_tensor(x) else np.asarray(x)


def check_finite(batch: T) -> T:
    for position, part in enumerate(keras.tree.flatten(batch)):
        floating = isinstance(part, float) or "float" in str(getattr(part, "dtype", ""))
        if floating and not np.isfinite(as_numpy(part)).all():
            raise ValueError(not_finite_message(position))
    return batch


def checked(classes: int | None, batch: T) -> T:
    """Return the batch if it is finite, and its class numbers are below `classes`."""
    parts = keras.tree.flatten(check_finite(batch))
    if classes and len(parts) > 1 and hasattr(parts[1], "shape"):
        check_class_numbers(as_numpy(parts[1]), classes)
    return batch


def check_class_numbers(labels: np.ndarray, classes: int) -> None:
    """Refuse a class number that the model lacks. One-hot and multi-hot rows are not checked."""
    if (
        is_sparse(labels, (None, classes))
        and (wrong := labels[~np.isin(labels, range(classes))]).size
    ):
        raise ValueError(f"Received the label {wrong[0]}. {label_rule_message(classes)}")


class CheckedPyDataset(keras.utils.PyDataset):
    """A `PyDataset` that checks each batch of another one."""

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


def checked_data_loader(source: Any, classes: int | None) -> Any:
    """Return a copy of a PyTorch `DataLoader` that checks each batch."""
    loader = copy.copy(source)
    loader.collate_fn = functools.partial(_collated, source.collate_fn, classes)
    return loader


def _collated(
    collate: Callable[[list[object]], T], classes: int | None, samples: list[object]
) -> T:
    return checked(classes, collate(samples))
