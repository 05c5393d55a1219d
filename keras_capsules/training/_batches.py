"""A run's batches, in the form that its model, its loss, its devices and the backend take."""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_capsules._backend import Tensor, tensorflow
from keras_capsules.data import ImageData, as_dataset, batches_by_step
from keras_capsules.models import CapsuleClassifier, label_form
from keras_capsules.task import Task, rescale, task_of
from keras_capsules.training import _memory
from keras_capsules.training._settings import Settings

Batch = tuple[Tensor, ...]


def task_for_data(data: ImageData) -> Task:
    names, raw = list(data.class_names), data.train.images.dtype != np.uint8
    return Task(
        data.image_shape, names, data.pixel_range, data.multi_label, raw, reading=data.reading
    )


def check_data(settings: Settings, data: ImageData) -> None:
    """Refuse settings or data that would fail later, before anything is written."""
    _memory.check_classes(len(data.class_names), len(data.validation))
    if settings.patience and not len(data.validation):
        raise ValueError("`patience` needs validation data. Leave it out, or set some aside.")
    batches_by_step(data, settings.batch_size, settings.augment, settings.seed, balance=False)
    for name in data.class_names:
        if name != name.encode(errors="replace").decode():
            raise ValueError(
                f"The class name {name!a} is not valid UTF-8, so no export or report could hold "
                "it. Rename its folder."
            )


def fit_arguments(
    model: keras.Model, settings: Settings, data: ImageData, first_step: int = 0, replicas: int = 1
) -> dict[str, object]:
    """The arguments of `model.fit` that hold the data. Refuses a model that cannot take it."""
    at_step = batches_by_step(
        data, settings.batch_size, settings.augment, settings.seed, settings.class_weights
    )
    adapt, size = _adapter(model), settings.batch_size
    share = -(-size // replicas)
    # A classifier weighs TensorFlow's unequal shares itself. For an empty one, filler is better.
    unequal = (
        tensorflow() and isinstance(model, CapsuleClassifier) and share * (replicas - 1) < size
    )
    filled, held_out = size if unequal else share * replicas, data.validation

    def training(index: int) -> Batch:
        return _filled_up(adapt(*at_step(first_step + index)), filled)

    # A lone last sample joins the batch before it: see `kernels._lone`.
    step = max(share * replicas, 2)
    bounds = [*range(0, max(len(held_out) - 1, 1), step), len(held_out)]

    def validation(index: int) -> Batch:
        rows = slice(bounds[index], bounds[index + 1])
        return adapt(held_out.images[rows], held_out.labels[rows].astype("int32"))

    return {
        "x": _Batches(training, None),
        "validation_data": _for_backend(validation, len(bounds) - 1) if len(held_out) else None,
        "shuffle": False,
    }


def _adapter(model: keras.Model) -> Callable[..., Batch]:
    """To the model's pixel range, and its loss's form of labels."""
    task, loss = task_of(model), keras.tree.flatten(model.loss)[0]
    adaptive = loss in ("crossentropy", "ce")  # Keras picks by the labels
    form = None if adaptive else label_form(keras.losses.get(loss))
    if form == "numbers" and task.multi_label:
        raise ValueError("A sparse loss cannot take several labels for an image. Use another.")
    one_hot = form == "rows" and not task.multi_label

    def adapt(images: Tensor, labels: np.ndarray, *weights: np.ndarray) -> Batch:
        if one_hot:
            labels = (labels[:, None] == np.arange(task.num_classes)).astype("float32")
        return rescale(images, task.pixel_range), labels, *weights

    return adapt


def _filled_up(batch: Batch, size: int) -> Batch:
    """Repeat images, without weight, up to `size`. The loss stays what it was."""
    images, labels, *given = batch
    count = len(labels)
    if count == size:
        return batch
    rows, weights = np.arange(size, dtype="int32") % count, np.zeros(size, "float32")
    weights[:count] = (given[0] if given else 1) * (size / count)
    return ops.take(images, rows, axis=0), labels[rows], weights


class _Batches(keras.utils.PyDataset):
    """`count` batches, or without it equal ones for ever."""

    def __init__(self, batch: Callable[[int], Batch], count: int | None) -> None:
        super().__init__()
        self._at, self._count = batch, count

    @property
    def num_batches(self) -> int | None:
        return self._count

    def __getitem__(self, index: int) -> Batch:
        return self._at(index)


def _for_backend(batch: Callable[[int], Batch], count: int) -> object:
    if tensorflow() is None:
        return _Batches(batch, count)
    parts = [((None, *x.shape[1:]), keras.backend.standardize_dtype(x.dtype)) for x in batch(0)]
    return as_dataset(lambda: map(batch, range(count)), parts, count)
