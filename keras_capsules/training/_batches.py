"""A run's data, in the form that its model, its loss, its devices and the backend take."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from keras_capsules._backend import Tensor, tensorflow
from keras_capsules.data import ImageData, Split, as_dataset, batches_by_step
from keras_capsules.models import CapsuleClassifier, label_form
from keras_capsules.task import Task, rescale, task_of

if TYPE_CHECKING:
    from keras_capsules.training._settings import Settings

Batch = tuple[Tensor, ...]


def task_for_data(data: ImageData) -> Task:
    names, raw = list(data.class_names), data.train.images.dtype != np.uint8
    return Task(
        data.image_shape, names, data.pixel_range, data.multi_label, raw, reading=data.reading
    )


def label_matrix(split: Split, data: ImageData) -> np.ndarray:
    """Return a boolean `(samples, classes)` array of the split's labels."""
    labels = split.labels
    return labels > 0 if data.multi_label else labels[:, None] == np.arange(len(data.class_names))


def fit_arguments(
    model: keras.Model,
    settings: "Settings",
    data: ImageData,
    first_step: int = 0,
    replicas: int = 1,
) -> dict[str, Any]:
    """Return the arguments of `model.fit` that hold the data. Refuse a loss that cannot take it."""
    adapt, size, split = _adapter_for(model), settings.batch_size, data.validation
    batch_at = batches_by_step(data, size, settings.augment, settings.seed, settings.class_weights)
    per_replica = math.ceil(size / replicas)
    # On TensorFlow, a classifier weights unequal shares of a batch itself, if none is empty.
    takes_unequal_shares = (
        tensorflow()
        and isinstance(model, CapsuleClassifier)
        and per_replica * (replicas - 1) < size
    )
    padded_size = size if takes_unequal_shares else per_replica * replicas

    def training(index: int) -> Batch:
        return _pad(adapt(*batch_at(first_step + index)), padded_size)

    # A single last sample joins the batch before it, as some CPUs are very slow on a batch of one.
    bounds = [*range(0, max(len(split) - 1, 1), max(per_replica * replicas, 2)), len(split)]

    def validation(index: int) -> Batch:
        rows = slice(bounds[index], bounds[index + 1])
        return adapt(split.images[rows], split.labels[rows].astype("int32"))

    return {
        "x": _Batches(training, None),
        "validation_data": _as_dataset(validation, len(bounds) - 1) if len(split) else None,
        "shuffle": False,
    }


def _adapter_for(model: keras.Model) -> Callable[..., Batch]:
    """Return a function that gives a batch the model's pixel range and its form of labels."""
    task, loss = task_of(model), keras.tree.flatten(model.loss)[0]
    takes_any_form = loss in ("crossentropy", "ce")  # Keras then picks the loss by the labels
    form = None if takes_any_form else label_form(keras.losses.get(loss))
    if form == "numbers" and task.multi_label:
        raise ValueError("A sparse loss cannot take several labels for an image. Use another.")
    one_hot = form == "rows" and not task.multi_label

    def adapt(images: Tensor, labels: np.ndarray, *weights: np.ndarray) -> Batch:
        if one_hot:
            labels = (labels[:, None] == np.arange(task.num_classes)).astype("float32")
        return rescale(images, task.pixel_range), labels, *weights

    return adapt


def _pad(batch: Batch, size: int) -> Batch:
    """Repeat samples with a weight of 0, up to `size`. The loss stays what it was."""
    images, labels, *old_weights = batch
    count = len(labels)
    if count == size:
        return batch
    rows, weights = np.arange(size, dtype="int32") % count, np.zeros(size, "float32")
    weights[:count] = (old_weights[0] if old_weights else 1) * (size / count)
    return ops.take(images, rows, axis=0), labels[rows], weights


class _Batches(keras.utils.PyDataset):
    """A dataset of `count` batches, or without a count an endless one."""

    def __init__(self, batch: Callable[[int], Batch], count: int | None) -> None:
        super().__init__()
        self._batch_at, self._count = batch, count

    @property
    def num_batches(self) -> int | None:
        return self._count

    def __getitem__(self, index: int) -> Batch:
        return self._batch_at(index)


def _as_dataset(batch: Callable[[int], Batch], count: int) -> object:
    if tensorflow() is None:
        return _Batches(batch, count)
    signature = [((None, *x.shape[1:]), keras.backend.standardize_dtype(x.dtype)) for x in batch(0)]
    return as_dataset(lambda: map(batch, range(count)), signature, count)
