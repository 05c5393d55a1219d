"""Checks on what users pass to `fit`, `evaluate` and `predict`."""

import functools
import itertools
import warnings
from collections.abc import Generator, Sized
from typing import Any

import keras
import numpy as np

from keras_capsules._backend import tensorflow
from keras_capsules._labels import is_sparse, label_rule
from keras_capsules._samples import few_dozen, kind_of
from keras_capsules.models import _finite, _value_scale
from keras_capsules.models._finite import as_numpy
from keras_capsules.models._task import Task


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) or keras.ops.is_tensor(x)


def _is_a(x: Any, class_name: str) -> bool:
    """`isinstance`, without importing the class's library."""
    return any(cls.__name__ == class_name for cls in type(x).__mro__)


def _is_dataset(x: Any) -> bool:
    return _is_a(x, "DatasetV2")


def checked(task: Task, x: Any, y: Any = None, sample_weight: Any = None) -> Any:
    """`x`, checked now if it is an array or by its first batch. Later ones must be finite."""
    if _is_dataset(x):
        return _checked_dataset(task, x)
    if _is_array(x):
        _check_images(task, x)
    elif isinstance(x, keras.utils.PyDataset):
        if x.num_batches != 0:
            _check_batch(task, x[0])
        return _finite.Batches(x)
    elif isinstance(x, Generator):
        first = list(itertools.islice(x, 1))
        for batch in first:
            _check_batch(task, batch)
        return (_finite.required(batch) for batch in itertools.chain(first, x))
    elif _is_a(x, "DataLoader"):  # PyTorch's
        x = _finite.loader(x)
        for batch in itertools.islice(x, 1):
            _check_batch(task, batch)
    else:
        _finite.required(x)
    if y is not None and (_is_array(y) or isinstance(y, list)):
        _check_labels(task, as_numpy(y))
    _finite.required((None, sample_weight))
    return x


def _check_images(task: Task, x: Any) -> None:
    _check_shape(task.image_shape, tuple(x.shape))
    images = as_numpy(x)
    if not images.size:
        raise ValueError("There are no images: the array is empty.")
    low, high = float(images.min()), float(images.max())
    if not np.isfinite([low, high]).all():
        raise ValueError(_finite.complaint(0))
    if task.value_scale:
        if not (images.dtype == np.uint8 and _value_scale.is_eight_bit(task.value_scale)):
            _check_scale(task, _value_scale.extremes([images]))
    elif _has_pixels(task) and _looks_unscaled(task.pixel_range, low, high):
        _warn_of_range(task.pixel_range, low, high)


def _check_scale(task: Task, extremes: np.ndarray) -> bool:
    if task.value_scale and (words := _value_scale.mismatch(task.value_scale, extremes)):
        raise ValueError(
            f"The samples' {words} If they are meant to differ, set `model.value_scale = None`."
        )
    return True


def scale_after(task: Task, x: Any) -> tuple[float, ...] | None:
    """The model's `value_scale` once it has been trained on `x`. Only arrays show theirs."""
    if not _is_array(x):
        return None
    return _value_scale.measured(_value_scale.extremes([as_numpy(x)]), task.value_scale)


def few_of(task: Task, x: Any) -> np.ndarray | None:
    """A few dozen samples from all over an array."""
    if not _is_array(x):
        return None
    rows = np.unique(np.linspace(0, len(x) - 1, few_dozen(task.image_shape), dtype=int))
    return as_numpy(x)[rows].reshape(-1, *task.image_shape)


def _check_batch(task: Task, batch: Any) -> None:
    images = keras.tree.flatten(batch)[0]
    if hasattr(images, "shape"):
        _check_images(task, images)


def _check_shape(expected: tuple[int, ...], shape: tuple[Any, ...]) -> None:
    rank = len(expected)
    found = (*shape[1:], 1) if len(shape) == rank and expected[-1] == 1 else shape[1:]
    if len(found) == rank and all(a in (None, b) for a, b in zip(found, expected, strict=True)):
        return
    if shape in (expected, expected[:-1]):
        remedy = "Add a batch axis: images[None] for one image, .batch(n) for a dataset."
    elif found == (expected[-1], *expected[:-1]):
        remedy = f"Put the channels last: images.transpose{(0, *range(2, rank + 1), 1)}."
    elif found[:-1] == expected[:-1]:
        remedy = f"Convert them to {expected[-1]} channel(s), or change the model's `input_shape`."
    else:
        remedy = "Resize or reshape them, or change the model's `input_shape`."
    wanted = ", ".join(map(str, expected))
    raise ValueError(
        f"The model takes {kind_of(expected)}s of shape (batch, {wanted}), not {shape}. {remedy}"
    )


def _has_pixels(task: Task) -> bool:
    """Whether the input has a range to keep to. A signal's scale is learnt."""
    return kind_of(task.image_shape) != "signal"


def _looks_unscaled(pixel_range: tuple[float, float], low: Any, high: Any) -> Any:
    """Whether pixels seem to be on another scale. Works on numbers and on tensors."""
    if pixel_range[1] >= 100:
        small = (high <= 1.0) & (high > low)
        return small | (high > pixel_range[1] + 3.0 * (pixel_range[1] - pixel_range[0]))
    return high > pixel_range[1] + 20.0 * (pixel_range[1] - pixel_range[0])


def _warn_of_range(pixel_range: tuple[float, float], low: float, high: float) -> None:
    seen = "0..1" if high <= 1 else "0..255" if high <= 255 else f"{low:g}..{high:g}"
    warnings.warn(
        f"The pixels look like {seen}, but the model expects {pixel_range[0]:g}.."
        f"{pixel_range[1]:g}. Rescale them, or build the model with "
        f"pixel_range=({seen.replace('..', ', ')}).",
        stacklevel=4,
    )


def _check_labels(task: Task, labels: np.ndarray) -> None:
    classes = task.num_classes
    if labels.dtype.kind not in "biuf" or labels.ndim not in (1, 2) or not labels.size:
        found = f"{labels.dtype} labels of shape {labels.shape}"
    elif is_sparse(labels, (None, classes)):
        wrong = labels[~np.isin(labels, np.arange(classes))]
        found = f"the label {wrong[0]}" if wrong.size else ""
    elif labels.shape[1] != classes:
        found = f"labels of shape {labels.shape}"
    elif not 0 <= labels.min() <= labels.max() <= 1:
        found = f"values from {labels.min()} to {labels.max()}"
    else:
        found = ""
        if not task.multi_label and labels.sum(axis=1).max() >= 2:
            raise ValueError(
                "Some images have several labels. Build the model with multi_label=True, "
                "so that `accuracy` scores the whole set."
            )
    if found:
        raise ValueError(f"Received {found}. {label_rule(classes)}")


def _checked_dataset(task: Task, dataset: Any) -> Any:
    spec = keras.tree.flatten(dataset.element_spec)[0]
    if spec.shape.rank is not None:
        _check_shape(task.image_shape, tuple(spec.shape))
    scale = task.value_scale
    may_differ = scale and not (spec.dtype.name == "uint8" and _value_scale.is_eight_bit(scale))
    floats = any(part.dtype.is_floating for part in keras.tree.flatten(dataset.element_spec))
    if not (floats or may_differ):
        return dataset
    import tensorflow as tf

    if tensorflow() is None and (spec.dtype.is_floating or may_differ):
        for batch in dataset.take(1):
            _check_batch(task, batch)
    pixel_range = task.pixel_range

    def warn(low: Any, high: Any) -> bool:
        _warn_of_range(pixel_range, low, high)
        return True

    def range_check(images: Any) -> Any:
        low, high = tf.reduce_min(images), tf.reduce_max(images)
        return tf.cond(
            _looks_unscaled(pixel_range, low, high),
            lambda: tf.numpy_function(warn, [low, high], tf.bool),
            lambda: tf.constant(False),
        )

    @tf.autograph.experimental.do_not_convert
    def check(*batch: Any) -> Any:
        parts = tf.nest.flatten(batch)
        checks = [
            tf.debugging.Assert(tf.reduce_all(tf.math.is_finite(part)), [_finite.complaint(place)])
            for place, part in enumerate(parts)
            if part.dtype.is_floating
        ]
        if tensorflow() and may_differ and spec.shape.rank:
            axes = list(range(1, spec.shape.rank))
            values = tf.cast(parts[0], "float64")
            found = tf.stack([tf.reduce_min(values, axes), tf.reduce_max(values, axes)])
            refuse = functools.partial(_check_scale, task)
            checks.append(tf.numpy_function(refuse, [found], tf.bool))
        elif tensorflow() and spec.dtype.is_floating and _has_pixels(task):
            checks.append(range_check(parts[0]))
        with tf.control_dependencies(checks):
            return tf.nest.map_structure(tf.identity, batch if len(batch) > 1 else batch[0])

    return dataset.map(check).prefetch(1)


def steps_per_epoch(arguments: dict[str, Any]) -> int | None:
    """The batches in one epoch of a call to `fit` with these arguments, if that can be known."""
    stated, available = arguments["steps_per_epoch"], _batches_in(arguments)
    return int(min(stated, available) if stated and available else stated or available or 0) or None


def _batches_in(arguments: dict[str, Any]) -> int | None:
    x = arguments["x"]
    if isinstance(x, list | tuple | dict) and len(parts := keras.tree.flatten(x)) == 1:
        x = parts[0]
    if _is_dataset(x):
        count = int(x.cardinality())
        return count if count > 0 else None
    if hasattr(x, "shape"):  # also a data frame, or an array in an HDF5 file
        count = x.shape[0]
        if arguments["validation_data"] is None:
            count = int(count * (1.0 - arguments["validation_split"]))
        return -(-count // (arguments["batch_size"] or 32))
    if isinstance(x, keras.utils.PyDataset):
        return x.num_batches
    return len(x) if isinstance(x, Sized) and not isinstance(x, list | tuple | dict) else None
