"""What users pass to `fit`, `evaluate` and `predict`: checked, counted and batched."""

import dataclasses
import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Generator, Sequence, Sized
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_capsules import _checks
from keras_capsules._backend import Shape, Tensor, dataset_options, tensorflow
from keras_capsules.models import _finite
from keras_capsules.models._finite import as_numpy
from keras_capsules.task import (
    Task,
    extremes,
    few_dozen,
    is_eight_bit,
    is_sparse,
    kind_of,
    label_rule,
    measured_scale,
    scale_mismatch,
)

Input: TypeAlias = Any
"""Whatever Keras takes as `x` or `y`: an array, a tensor, a dataset, a generator or a loader."""

Arguments: TypeAlias = dict[str, Any]
"""Those of a call to one of Keras's methods, by name."""

_KERAS_BATCH_SIZE = 32


def by_name(
    method: Callable[..., object], args: tuple[object, ...], kwargs: Arguments
) -> Arguments:
    """A call's arguments, defaults included."""
    call = inspect.signature(method).bind(*args, **kwargs)
    call.apply_defaults()
    given = dict(call.arguments)
    extra = given.pop("kwargs", {})
    return {**given, **extra}


def checked_for_fit(task: Task, given: Arguments) -> tuple[Arguments, tuple[float, ...] | None]:
    """`fit`'s arguments with their data checked, and the `value_scale` after training on it."""
    unmeasured = dataclasses.replace(task, value_scale=None)  # training may change the scale
    x = checked_input(unmeasured, given["x"], given["y"], given["sample_weight"])
    check_class_weight(task.multi_label, given["class_weight"])
    scale = None  # only arrays show theirs
    if _is_array(x):
        scale = measured_scale(extremes([as_numpy(x)]), task.value_scale)
    task, held_out = dataclasses.replace(task, value_scale=scale), given["validation_data"]
    if isinstance(held_out, tuple | list):
        checked_input(task, *held_out[:3])
        batches = _as_dataset(held_out, given["validation_batch_size"] or given["batch_size"])
        held_out = held_out if batches is None else batches
    else:
        held_out = checked_input(task, held_out)
    return {**given, "x": x, "validation_data": held_out}, scale


def check_class_weight(multi_label: bool, weights: dict[int, float] | None) -> None:
    _finite.required((None, weights))
    if weights is not None and multi_label:
        raise ValueError(
            "Keras applies `class_weight` to a sample's first label alone, so it does not suit a "
            "multi-label model. Pass `sample_weight`, such as the mean of the weights of each "
            "sample's labels."
        )


def _is_array(x: object) -> bool:
    return isinstance(x, np.ndarray) or keras.ops.is_tensor(x)


def _is_a(x: object, class_name: str) -> bool:
    """`isinstance`, without importing the class's library."""
    return any(cls.__name__ == class_name for cls in type(x).__mro__)


def _is_dataset(x: object) -> bool:
    return _is_a(x, "DatasetV2")


def checked_input(task: Task, x: Input, y: Input = None, sample_weight: Input = None) -> Input:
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


def _check_images(task: Task, x: Input) -> None:
    _check_shape(task.image_shape, tuple(x.shape))
    images = as_numpy(x)
    if not images.size:
        raise ValueError("There are no images: the array is empty.")
    low, high = float(images.min()), float(images.max())
    if not np.isfinite([low, high]).all():
        raise ValueError(_finite.complaint(0))
    if task.value_scale:
        if not (images.dtype == np.uint8 and is_eight_bit(task.value_scale)):
            _check_scale(task, extremes([images]))
    elif _has_pixels(task) and _looks_unscaled(task.pixel_range, low, high):
        _warn_of_range(task.pixel_range, low, high)


def _check_scale(task: Task, found: np.ndarray) -> bool:
    if task.value_scale and (words := scale_mismatch(task.value_scale, found)):
        raise ValueError(
            f"The samples' {words} If they are meant to differ, set `model.value_scale = None`."
        )
    return True


def few_of(task: Task, x: Input) -> np.ndarray | None:
    """A few dozen samples from all over an array."""
    if not _is_array(x):
        return None
    rows = np.unique(np.linspace(0, len(x) - 1, few_dozen(task.image_shape), dtype=int))
    return as_numpy(x)[rows].reshape(-1, *task.image_shape)


def _check_batch(task: Task, batch: Input) -> None:
    images = keras.tree.flatten(batch)[0]
    if hasattr(images, "shape"):
        _check_images(task, images)


def _check_shape(expected: tuple[int, ...], shape: Shape) -> None:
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


def _looks_unscaled(pixel_range: tuple[float, float], low: Tensor, high: Tensor) -> Tensor:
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


def _checked_dataset(task: Task, dataset: Input) -> Input:
    spec = keras.tree.flatten(dataset.element_spec)[0]
    if spec.shape.rank is not None:
        _check_shape(task.image_shape, tuple(spec.shape))
    scale = task.value_scale
    may_differ = scale and not (spec.dtype.name == "uint8" and is_eight_bit(scale))
    floats = any(part.dtype.is_floating for part in keras.tree.flatten(dataset.element_spec))
    if not (floats or may_differ):
        return dataset
    import tensorflow as tf

    if tensorflow() is None and (spec.dtype.is_floating or may_differ):
        for batch in dataset.take(1):
            _check_batch(task, batch)
    pixel_range = task.pixel_range

    def warn(low: float, high: float) -> bool:
        _warn_of_range(pixel_range, low, high)
        return True

    def range_check(images: Tensor) -> Tensor:
        low, high = tf.reduce_min(images), tf.reduce_max(images)
        return tf.cond(
            _looks_unscaled(pixel_range, low, high),
            lambda: tf.numpy_function(warn, [low, high], tf.bool),
            lambda: tf.constant(False),
        )

    @tf.autograph.experimental.do_not_convert
    def check(*batch: Tensor) -> Tensor:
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


def steps_per_epoch(arguments: Arguments) -> int | None:
    """The batches in one epoch of a call to `fit` with these arguments, if that can be known."""
    stated, available = arguments["steps_per_epoch"], _batches_in(arguments)
    return int(min(stated, available) if stated and available else stated or available or 0) or None


def _batches_in(arguments: Arguments) -> int | None:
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
        return -(-count // (arguments["batch_size"] or _KERAS_BATCH_SIZE))
    if isinstance(x, keras.utils.PyDataset):
        return x.num_batches
    return len(x) if isinstance(x, Sized) and not isinstance(x, list | tuple | dict) else None


def batched(given: Arguments) -> Arguments:
    """The arguments of `fit`, `evaluate` or `predict`, with any arrays made into batches."""
    if given.get("validation_split"):  # Keras cuts only arrays
        return given
    names = [name for name in ("x", "y", "sample_weight") if name in given]
    batches = _as_dataset(
        [given[name] for name in names], given["batch_size"], given.get("shuffle", False)
    )
    if batches is None:
        return given
    shuffled = {"shuffle": False} if "shuffle" in given else {}
    return {**given, **dict.fromkeys(names), "x": batches, **shuffled}


def _is_plain(x: object) -> bool:
    return isinstance(x, np.ndarray) and x.ndim > 0 and x.dtype.kind in "biuf" and x.dtype.isnative


def _as_dataset(arrays: Sequence[object], batch_size: int | None, shuffle: object = False) -> Input:
    """Images, labels and weights as a dataset; None for input that is left to Keras.

    Keras's own would be autotuned: see `dataset_options`.
    """
    tf, parts = tensorflow(), list[Any](arrays)
    while parts and parts[-1] is None:
        parts.pop()
    plain = all(map(_is_plain, parts))
    if not (tf and plain and isinstance(shuffle, bool) and len({len(p) for p in parts}) == 1):
        return None
    count = len(parts[0])
    size = _KERAS_BATCH_SIZE if batch_size is None else _checks.whole("batch_size", batch_size)
    with tf.device("CPU"):
        tensors = tuple(
            tf.constant(p.astype("float32", copy=False) if p.dtype.kind in "bf" else p)
            for p in parts
        )

    @tf.autograph.experimental.do_not_convert
    def rows(indices: Tensor) -> Tensor:
        batch = tuple(tf.gather(tensor, indices) for tensor in tensors)
        return batch if len(batch) > 1 else batch[0]

    order = tf.data.Dataset.range(count)
    if shuffle:
        order = order.shuffle(count)
    options = dataset_options()
    options.experimental_optimization.apply_default_optimizations = False
    batches = order.batch(size, drop_remainder=count % size == 0)  # a fixed size where it can be
    return batches.map(rows).prefetch(1).with_options(options)
