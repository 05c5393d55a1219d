"""Check and batch what users pass to `fit`, `evaluate` and `predict`."""

import dataclasses
import functools
import inspect
import itertools
import os
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence, Sized
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np

from keras_capsules import _checks, _compat
from keras_capsules._backend import Mixin, Shape, Tensor, dataset_options, tensorflow
from keras_capsules.models import _batch_checks
from keras_capsules.models._batch_checks import as_numpy
from keras_capsules.task import (
    Task,
    is_eight_bit,
    is_sparse,
    label_rule_message,
    measured_scale,
    min_max_per_sample,
    num_check_samples,
    sample_kind_of,
    scale_mismatch,
    task_of,
)

Input: TypeAlias = Any
"""Whatever Keras takes as `x` or `y`: an array, a tensor, a dataset, a generator or a loader."""

Arguments: TypeAlias = dict[str, Any]
"""The arguments of a call to one of Keras's methods, by name."""

_KERAS_BATCH_SIZE = 32
_OPTIONAL_COUNTS = ("batch_size", "validation_batch_size", "steps_per_epoch", "validation_steps")
_LEFT_TO_KERAS = ("keras.", "tensorflow.", "grain.")  # such as distributed datasets
_FALSE_ALARM_RATE = 1e-4  # how often shuffled data may be taken for sorted


class InputChecksMixin(Mixin):
    """Keras's methods that score data, each of which first checks that data as `fit` does."""

    _traced_ranks: dict[str, tuple[int | None, ...]]

    def evaluate(self, *args: Any, **kwargs: Any) -> float | list[float] | dict[str, float]:
        if _compat.is_validating(kwargs):  # `fit` has checked its validation data
            return super().evaluate(*args, **kwargs)
        arguments = bind_arguments(super().evaluate, args, kwargs)
        arrays = arguments["x"], arguments["y"], arguments["sample_weight"]
        x, ranks = checked(task_of(self), *arrays, labelled=True)
        self._retrace_if_ranks_change("test", ranks)
        return super().evaluate(**batched({**arguments, "x": x}))

    def predict(self, x: Input, *args: Any, **kwargs: Any) -> np.ndarray:
        """Return class scores `(batch, classes)`, each from 0 to 1. They need not sum to 1."""
        x, ranks = checked(task_of(self), x)
        self._retrace_if_ranks_change("predict", ranks)
        return super().predict(**batched(bind_arguments(super().predict, (x, *args), kwargs)))

    def test_on_batch(self, *args: Any, **kwargs: Any) -> float | list[float] | dict[str, float]:
        arguments = bind_arguments(super().test_on_batch, args, kwargs)
        self._prepare_batch("test", arguments["x"], arguments["y"], arguments["sample_weight"])
        return super().test_on_batch(**arguments)

    def predict_on_batch(self, x: Input) -> np.ndarray:
        self._prepare_batch("predict", x)
        return super().predict_on_batch(x)

    def _prepare_batch(self, step: str, *batch: Input) -> None:
        self._retrace_if_ranks_change(
            step, ranks_of(_batch_checks.checked(self.num_classes, batch))
        )

    def _retrace_if_ranks_change(self, step: str, ranks: tuple[int | None, ...]) -> None:
        """Drop a traced step, which cannot take other ranks, as of grey images or of labels."""
        if self._traced_ranks.setdefault(step, ranks) != ranks:
            self._traced_ranks[step] = ranks
            setattr(self, f"{step}_function", None)


def bind_arguments(
    method: Callable[..., object], args: tuple[object, ...], kwargs: Arguments
) -> Arguments:
    """Return a call's arguments by name, defaults included."""
    call = inspect.signature(method).bind(*args, **kwargs)
    call.apply_defaults()
    arguments = dict(call.arguments)
    extra = arguments.pop("kwargs", {})
    return {**arguments, **extra}


class CheckedData(NamedTuple):
    """Data that has been checked, and the number of axes of each part of its batches."""

    x: Input
    ranks: tuple[int | None, ...]


def check_fit_data(
    task: Task, arguments: Arguments
) -> tuple[CheckedData, CheckedData | None, tuple[float, ...] | None]:
    """Return the training data, any validation data, and the `value_scale` after training."""
    unmeasured = dataclasses.replace(task, value_scale=None)  # training may change the scale
    training = checked(
        unmeasured, arguments["x"], arguments["y"], arguments["sample_weight"], labelled=True
    )
    check_class_weight(arguments["class_weight"], task.num_classes, task.multi_label)
    scale = None  # only arrays show theirs
    if _is_array(training.x):
        scale = measured_scale(min_max_per_sample([as_numpy(training.x)]), task.value_scale)
    task, held_out = dataclasses.replace(task, value_scale=scale), arguments["validation_data"]
    if held_out is None:
        if arguments["validation_split"] and arguments["y"] is not None:
            _check_validation_split(task, arguments["y"], arguments["validation_split"])
        return training, None, scale
    if not isinstance(held_out, tuple | list):
        held_out = (held_out,)
    try:
        if not 1 <= len(held_out) <= 3:
            raise ValueError("It must be (x, y), (x, y, sample_weight) or a dataset.")
        validation = checked(task, *held_out, labelled=True)
    except ValueError as error:
        raise ValueError(f"In `validation_data`: {error}") from None
    if len(held_out) > 1:
        batches = _as_dataset(
            held_out, arguments["validation_batch_size"] or arguments["batch_size"]
        )
        validation = validation._replace(x=held_out if batches is None else batches)
    return training, validation, scale


def _check_validation_split(task: Task, y: Input, share: float) -> None:
    """Refuse sorted data, of which the last rows that Keras takes would hold whole classes."""
    labels, classes = as_numpy(y), task.num_classes
    if not labels.ndim:  # a dict, which Keras matches with the output
        return
    present = (
        labels.reshape(-1, 1) == np.arange(classes)
        if is_sparse(labels, (None, classes))
        else labels > 0.5
    )
    counts, held_out = present.sum(axis=0), present[int(len(labels) * (1 - share)) :].sum(axis=0)
    remedy = "Shuffle the arrays first, or pass `validation_data`."
    for name, count, held in zip(task.class_names, counts, held_out, strict=True):
        if held == count and share**count < _FALSE_ALARM_RATE / classes:
            raise ValueError(
                f"`validation_split` takes the last rows, which hold all {count} samples of class "
                f"{name}, so the model could not learn it. {remedy}"
            )
    for name, count, held in zip(task.class_names, counts, held_out, strict=True):
        if not held and (1 - share) ** count < _FALSE_ALARM_RATE / classes:
            raise ValueError(
                f"`validation_split` takes the last rows, which hold none of the {count} samples "
                f"of class {name}, so the validation score would ignore it. {remedy}"
            )


def _is_array(x: object) -> bool:
    return isinstance(x, np.ndarray) or keras.ops.is_tensor(x)


def _is_a(x: object, class_name: str) -> bool:
    """Do what `isinstance` does, without importing the class's library."""
    return any(cls.__name__ == class_name for cls in type(x).__mro__)


def _is_dataset(x: object) -> bool:
    return _is_a(x, "DatasetV2")


def checked_input(task: Task, x: Input, y: Input = None) -> Input:
    return checked(task, x, y).x


def checked(
    task: Task, x: Input, y: Input = None, sample_weight: Input = None, *, labelled: bool = False
) -> CheckedData:
    """Check arrays now. Of other data, check the first batch now and the others as they come."""
    classes = task.num_classes if labelled else None
    if _is_dataset(x):
        first, x = x.element_spec, _checked_dataset(task, x, classes)
    elif isinstance(x, keras.utils.PyDataset):
        first, x = x[0] if x.num_batches != 0 else None, _batch_checks.CheckedPyDataset(x, classes)
        _check_batch(task, first)
    elif isinstance(x, Generator):
        start, rest = list(itertools.islice(x, 1)), x
        _check_batch(task, first := next(iter(start), None))
        x = (_batch_checks.checked(classes, batch) for batch in itertools.chain(start, rest))
    elif _is_a(x, "DataLoader"):  # PyTorch's
        x = _batch_checks.checked_data_loader(x, classes)
        _check_batch(task, first := next(iter(x), None))
    elif type(x).__module__.startswith(_LEFT_TO_KERAS) and not _is_array(x):
        return CheckedData(x, ())
    else:
        _check_arrays(task, *(first := (x, y, sample_weight)))
    if first is not None and y is None and len(parts := _flatten(first)) < 2 and classes and parts:
        raise ValueError(
            "There are no labels. Pass arrays as (images, labels), or a dataset that yields both."
        )
    return CheckedData(x, ranks_of(first))


def _flatten(batch: Input) -> list[Input]:
    return [part for part in keras.tree.flatten(batch) if part is not None]


def ranks_of(batch: Input) -> tuple[int | None, ...]:
    """Return the number of axes of each part of a batch."""
    shapes = (getattr(part, "shape", ()) for part in _flatten(batch))
    return tuple(shape.rank if hasattr(shape, "rank") else len(shape) for shape in shapes)


def _check_arrays(task: Task, x: Input, y: Input, sample_weight: Input) -> None:
    images = _one_array("x", x, "one array of samples, a dataset, a PyDataset or a generator")
    if _is_array(images):
        _check_images(task, images)
    else:  # on disk, or a data frame
        _check_shape(task.image_shape, tuple(images.shape))
        _batch_checks.check_finite(images)
    for name, array in (("y", y), ("sample_weight", sample_weight)):
        if array is None:
            continue
        values = as_numpy(_one_array(name, array, "an array with a row for each sample"))
        if len(values) != images.shape[0]:
            raise ValueError(
                f"`x` holds {images.shape[0]} samples, but `{name}` holds {len(values)}. Give "
                "one row for each sample."
            )
        if name == "y":
            _check_labels(task, values)
        elif values.dtype.kind not in "biuf" or values.size != len(values):
            raise ValueError(
                f"`sample_weight` must hold one number for each sample. Received {values.dtype} "
                f"values of shape {values.shape}."
            )
        _batch_checks.check_finite((None, values))


def _one_array(name: str, value: Input, rule: str) -> Input:
    """Return the only array of an input or output, which Keras also takes in a list or a dict."""
    if isinstance(value, list | tuple | dict) and len(value) == 1:
        value = keras.tree.flatten(value)[0]
    if getattr(value, "shape", None) is not None and len(value.shape):
        return value
    remedy = ""
    if isinstance(value, list | tuple):
        remedy = " Make one array with `numpy.array`, and pass the samples and the labels apart."
    elif _is_a(value, "ImageData") or _is_a(value, "Split"):
        remedy = " Pass `data.train.dataset()`, or use `training.train`."
    elif isinstance(value, str | os.PathLike):
        remedy = " Read files with `data.load`."
    raise ValueError(f"`{name}` must be {rule}. Received: {type(value).__name__}.{remedy}")


def _check_images(task: Task, x: Input) -> None:
    _check_shape(task.image_shape, tuple(x.shape))
    images = as_numpy(x)
    if not (images.dtype.kind in "biuf" or images.dtype.name == "bfloat16"):
        raise ValueError(f"The samples must be real numbers, not {images.dtype}. Convert them.")
    if not images.size:
        raise ValueError("There are no images: the array is empty.")
    low, high = float(images.min()), float(images.max())
    if not np.isfinite([low, high]).all():
        raise ValueError(_batch_checks.not_finite_message(0))
    if task.value_scale:
        if not (images.dtype == np.uint8 and is_eight_bit(task.value_scale)):
            _check_scale(task, min_max_per_sample([images]))
    elif _has_pixels(task) and _looks_unscaled(task.pixel_range, low, high):
        _warn_of_range(task.pixel_range, low, high)


def _check_scale(task: Task, extremes: np.ndarray) -> bool:
    if task.value_scale and (mismatch := scale_mismatch(task.value_scale, extremes)):
        raise ValueError(
            f"The samples' {mismatch} If they are meant to differ, set `model.value_scale = None`."
        )
    return True


def spread_samples(task: Task, x: Input) -> np.ndarray | None:
    """Return a few dozen samples from all over an array, or None for other data."""
    if not _is_array(x):
        return None
    rows = np.unique(np.linspace(0, len(x) - 1, num_check_samples(task.image_shape), dtype=int))
    return as_numpy(x)[rows].reshape(-1, *task.image_shape)


def _check_batch(task: Task, batch: Input) -> None:
    images = keras.tree.flatten(batch)[0]
    if hasattr(images, "shape"):
        _check_images(task, images)


def _check_shape(expected: tuple[int, ...], shape: Shape) -> None:
    rank = len(expected)
    actual = (*shape[1:], 1) if len(shape) == rank and expected[-1] == 1 else shape[1:]
    if len(actual) == rank and all(a in (None, b) for a, b in zip(actual, expected, strict=True)):
        return
    if shape in (expected, expected[:-1]):
        remedy = "Add a batch axis: images[None] for one image, .batch(n) for a dataset."
    elif actual == (expected[-1], *expected[:-1]):
        remedy = f"Put the channels last: images.transpose{(0, *range(2, rank + 1), 1)}."
    elif actual[:-1] == expected[:-1]:
        remedy = f"Convert them to {expected[-1]} channel(s), or change the model's `input_shape`."
    else:
        remedy = "Resize or reshape them, or change the model's `input_shape`."
    wanted = ", ".join(map(str, expected))
    raise ValueError(
        f"The model takes {sample_kind_of(expected)}s of shape (batch, {wanted}), not "
        f"{shape}. {remedy}"
    )


def _has_pixels(task: Task) -> bool:
    """Return whether the input has a fixed range. A signal's scale is learned."""
    return sample_kind_of(task.image_shape) != "signal"


def _looks_unscaled(pixel_range: tuple[float, float], low: Tensor, high: Tensor) -> Tensor:
    """Return whether pixels seem to be on another scale. It takes numbers or tensors."""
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
        problem = f"{labels.dtype} labels of shape {labels.shape}"
    elif is_sparse(labels, (None, classes)):
        return _batch_checks.check_class_numbers(labels, classes)
    elif labels.shape[1] != classes:
        problem = f"labels of shape {labels.shape}"
    elif not 0 <= labels.min() <= labels.max() <= 1:
        problem = f"values from {labels.min()} to {labels.max()}"
    elif not task.multi_label and labels.sum(axis=1).max() >= 2:
        raise ValueError(
            "Some images have several labels. Build the model with multi_label=True, "
            "so that `accuracy` scores the whole set."
        )
    else:
        return None
    raise ValueError(f"Received {problem}. {label_rule_message(classes)}")


def _checked_dataset(task: Task, dataset: Input, classes: int | None) -> Input:
    spec = keras.tree.flatten(dataset.element_spec)[0]
    if spec.shape.rank is not None:
        _check_shape(task.image_shape, tuple(spec.shape))
    scale = task.value_scale
    may_differ = scale and not (spec.dtype.name == "uint8" and is_eight_bit(scale))
    floats = any(part.dtype.is_floating for part in keras.tree.flatten(dataset.element_spec))
    labels = keras.tree.flatten(dataset.element_spec)[1:2] if classes else []
    sparse_labels = any(x.shape.rank and is_sparse(x, (None, classes)) for x in labels)
    if not (floats or may_differ or sparse_labels):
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
            tf.debugging.Assert(
                tf.reduce_all(tf.math.is_finite(part)), [_batch_checks.not_finite_message(position)]
            )
            for position, part in enumerate(parts)
            if part.dtype.is_floating
        ]
        if sparse_labels:
            numbers = tf.cast(parts[1], "float32")
            known = tf.equal(numbers, tf.clip_by_value(tf.round(numbers), 0, task.num_classes - 1))
            checks.append(
                tf.debugging.Assert(tf.reduce_all(known), [label_rule_message(task.num_classes)])
            )
        if tensorflow() and may_differ and spec.shape.rank:
            axes = list(range(1, spec.shape.rank))
            values = tf.cast(parts[0], "float64")
            extremes = tf.stack([tf.reduce_min(values, axes), tf.reduce_max(values, axes)])
            refuse = functools.partial(_check_scale, task)
            checks.append(tf.numpy_function(refuse, [extremes], tf.bool))
        elif tensorflow() and spec.dtype.is_floating and _has_pixels(task):
            checks.append(range_check(parts[0]))
        with tf.control_dependencies(checks):
            return tf.nest.map_structure(tf.identity, batch if len(batch) > 1 else batch[0])

    return dataset.map(check).prefetch(1)


def steps_per_epoch(arguments: Arguments) -> int | None:
    """Return the batches in one epoch of a `fit` with these arguments, if that is known."""
    requested, available = arguments["steps_per_epoch"], _batches_in(arguments)
    return (
        int(min(requested, available) if requested and available else requested or available or 0)
        or None
    )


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


def batched(arguments: Arguments) -> Arguments:
    """Return the arguments of `fit`, `evaluate` or `predict`, with any arrays in batches."""
    if arguments.get("validation_split"):  # Keras cuts only arrays
        return arguments
    names = [name for name in ("x", "y", "sample_weight") if name in arguments]
    batches = _as_dataset(
        [arguments[name] for name in names],
        arguments["batch_size"],
        arguments.get("shuffle", False),
    )
    if batches is None:
        return arguments
    shuffled = {"shuffle": False} if "shuffle" in arguments else {}
    return {**arguments, **dict.fromkeys(names), "x": batches, **shuffled}


def _is_numeric_array(x: object) -> bool:
    return isinstance(x, np.ndarray) and x.ndim > 0 and x.dtype.kind in "biuf" and x.dtype.isnative


def _as_dataset(arrays: Sequence[object], batch_size: int | None, shuffle: object = False) -> Input:
    """Return images, labels and weights as a dataset, or None for input that Keras handles.

    Keras's own would be autotuned: see `dataset_options`.
    """
    tf, parts = tensorflow(), list[Any](arrays)
    while parts and parts[-1] is None:
        parts.pop()
    plain = all(map(_is_numeric_array, parts))
    if not (tf and plain and isinstance(shuffle, bool) and len({len(p) for p in parts}) == 1):
        return None
    count = len(parts[0])
    size = _KERAS_BATCH_SIZE if batch_size is None else _checks.integer("batch_size", batch_size)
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


def check_fit_arguments(arguments: Mapping[str, Any]) -> None:
    """Raise a `ValueError` for the first of `fit`'s arguments that has a wrong type or value."""
    for name in ("epochs", "initial_epoch"):
        _checks.integer(name, arguments[name], minimum=0)
    for name in _OPTIONAL_COUNTS:
        if arguments[name] is not None:
            _checks.integer(name, arguments[name])
    if isinstance(frequency := arguments["validation_freq"], list):
        _checks.positive_integers("validation_freq", frequency)
    else:
        _checks.integer("validation_freq", frequency)
    if (share := arguments["validation_split"]) and _checks.number(
        "validation_split", share, high=1
    ) == 1:
        raise ValueError("`validation_split` must be below 1, or nothing is left to train on.")
    _checks.one_of("shuffle", arguments["shuffle"], (True, False, None, "batch"))
    if not isinstance(arguments["verbose"], Integral):
        _checks.one_of("verbose", arguments["verbose"], ("auto", None, 0, 1, 2))


def listed_callbacks(callbacks: object) -> list[keras.callbacks.Callback]:
    """Return one callback, a list of them or a `CallbackList` as a list."""
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return list(callbacks.callbacks)
    listed = keras.tree.flatten([] if callbacks is None else callbacks)
    if not all(isinstance(callback, keras.callbacks.Callback) for callback in listed):
        raise ValueError(f"`callbacks` must hold Keras callback objects. Received: {callbacks!r}")
    return listed


def check_class_weight(weights: object, classes: int, multi_label: bool) -> None:
    if weights is None:
        return
    if multi_label:
        raise ValueError(
            "Keras applies `class_weight` to a sample's first label alone, so it does not suit a "
            "multi-label model. Pass `sample_weight`, such as the mean of the weights of each "
            "sample's labels."
        )
    if not isinstance(weights, dict) or any(key not in range(classes) for key in weights):
        raise ValueError(
            f"`class_weight` must be a dict from class numbers, 0 to {classes - 1}, to weights, "
            f"such as {{0: 1.0, 1: 5.0}}. Received: {weights!r:.200}"
        )
    for key, weight in weights.items():
        _checks.number(f"class_weight[{key}]", weight)
