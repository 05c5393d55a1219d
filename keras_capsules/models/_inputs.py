"""What users pass to `fit`, `evaluate` and `predict`: checked, counted and batched."""

import dataclasses
import functools
import inspect
import itertools
import os
import warnings
from collections.abc import Callable, Generator, Sequence, Sized
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np

from keras_capsules import _checks
from keras_capsules._backend import Shape, Tensor, dataset_options, tensorflow
from keras_capsules.models import _batch_checks, _fit_arguments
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
)

Input: TypeAlias = Any
"""Whatever Keras takes as `x` or `y`: an array, a tensor, a dataset, a generator or a loader."""

Arguments: TypeAlias = dict[str, Any]
"""Those of a call to one of Keras's methods, by name."""

_KERAS_BATCH_SIZE = 32
_LEFT_TO_KERAS = ("keras.", "tensorflow.", "grain.")  # such as distributed datasets
_BY_CHANCE = 1e-4  # how often shuffled data may be taken for sorted


def by_name(
    method: Callable[..., object], args: tuple[object, ...], kwargs: Arguments
) -> Arguments:
    """A call's arguments, defaults included."""
    call = inspect.signature(method).bind(*args, **kwargs)
    call.apply_defaults()
    given = dict(call.arguments)
    extra = given.pop("kwargs", {})
    return {**given, **extra}


class Checked(NamedTuple):
    """Data that has been checked, and the number of axes of each part of its batches."""

    x: Input
    ranks: tuple[int | None, ...]


def checked_for_fit(
    task: Task, given: Arguments
) -> tuple[Checked, Checked | None, tuple[float, ...] | None]:
    """Return the training data, any validation data, and the `value_scale` after training."""
    unmeasured = dataclasses.replace(task, value_scale=None)  # training may change the scale
    training = checked(unmeasured, given["x"], given["y"], given["sample_weight"], labelled=True)
    _fit_arguments.check_class_weight(given["class_weight"], task.num_classes, task.multi_label)
    scale = None  # only arrays show theirs
    if _is_array(training.x):
        scale = measured_scale(min_max_per_sample([as_numpy(training.x)]), task.value_scale)
    task, held_out = dataclasses.replace(task, value_scale=scale), given["validation_data"]
    if held_out is None:
        if given["validation_split"] and given["y"] is not None:
            _check_validation_split(task, given["y"], given["validation_split"])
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
        batches = _as_dataset(held_out, given["validation_batch_size"] or given["batch_size"])
        validation = validation._replace(x=held_out if batches is None else batches)
    return training, validation, scale


def _check_validation_split(task: Task, y: Input, share: float) -> None:
    """Keras takes the last rows, before it shuffles. Sorted data then loses whole classes."""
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
        if held == count and share**count < _BY_CHANCE / classes:
            raise ValueError(
                f"`validation_split` takes the last rows, which hold all {count} samples of class "
                f"{name}, so the model could not learn it. {remedy}"
            )
    for name, count, held in zip(task.class_names, counts, held_out, strict=True):
        if not held and (1 - share) ** count < _BY_CHANCE / classes:
            raise ValueError(
                f"`validation_split` takes the last rows, which hold none of the {count} samples "
                f"of class {name}, so the validation score would ignore it. {remedy}"
            )


def _is_array(x: object) -> bool:
    return isinstance(x, np.ndarray) or keras.ops.is_tensor(x)


def _is_a(x: object, class_name: str) -> bool:
    """`isinstance`, without importing the class's library."""
    return any(cls.__name__ == class_name for cls in type(x).__mro__)


def _is_dataset(x: object) -> bool:
    return _is_a(x, "DatasetV2")


def checked_input(task: Task, x: Input, y: Input = None) -> Input:
    return checked(task, x, y).x


def checked(
    task: Task, x: Input, y: Input = None, sample_weight: Input = None, *, labelled: bool = False
) -> Checked:
    """Check arrays now. Of other data, check the first batch now and the others as they come."""
    classes = task.num_classes if labelled else None
    if _is_dataset(x):
        first, x = x.element_spec, _checked_dataset(task, x, classes)
    elif isinstance(x, keras.utils.PyDataset):
        first, x = x[0] if x.num_batches != 0 else None, _batch_checks.Batches(x, classes)
        _check_batch(task, first)
    elif isinstance(x, Generator):
        start, rest = list(itertools.islice(x, 1)), x
        _check_batch(task, first := next(iter(start), None))
        x = (_batch_checks.checked(classes, batch) for batch in itertools.chain(start, rest))
    elif _is_a(x, "DataLoader"):  # PyTorch's
        x = _batch_checks.loader(x, classes)
        _check_batch(task, first := next(iter(x), None))
    elif type(x).__module__.startswith(_LEFT_TO_KERAS) and not _is_array(x):
        return Checked(x, ())
    else:
        _check_arrays(task, *(first := (x, y, sample_weight)))
    if first is not None and y is None and len(parts := _parts(first)) < 2 and classes and parts:
        raise ValueError(
            "There are no labels. Pass arrays as (images, labels), or a dataset that yields both."
        )
    return Checked(x, ranks_of(first))


def _parts(batch: Input) -> list[Input]:
    return [part for part in keras.tree.flatten(batch) if part is not None]


def ranks_of(batch: Input) -> tuple[int | None, ...]:
    shapes = (getattr(part, "shape", ()) for part in _parts(batch))
    return tuple(shape.rank if hasattr(shape, "rank") else len(shape) for shape in shapes)


def _check_arrays(task: Task, x: Input, y: Input, sample_weight: Input) -> None:
    images = _one_array("x", x, "one array of samples, a dataset, a PyDataset or a generator")
    if _is_array(images):
        _check_images(task, images)
    else:  # on disk, or a data frame
        _check_shape(task.image_shape, tuple(images.shape))
        _batch_checks.finite(images)
    for name, given in (("y", y), ("sample_weight", sample_weight)):
        if given is None:
            continue
        values = as_numpy(_one_array(name, given, "an array with a row for each sample"))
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
        _batch_checks.finite((None, values))


def _one_array(name: str, given: Input, rule: str) -> Input:
    """Keras also takes a model's only input or output in a list or a dict."""
    if isinstance(given, list | tuple | dict) and len(given) == 1:
        given = keras.tree.flatten(given)[0]
    if getattr(given, "shape", None) is not None and len(given.shape):
        return given
    remedy = ""
    if isinstance(given, list | tuple):
        remedy = " Make one array with `numpy.array`, and pass the samples and the labels apart."
    elif _is_a(given, "ImageData") or _is_a(given, "Split"):
        remedy = " Pass `data.train.dataset()`, or use `training.train`."
    elif isinstance(given, str | os.PathLike):
        remedy = " Read files with `data.load`."
    raise ValueError(f"`{name}` must be {rule}. Received: {type(given).__name__}.{remedy}")


def _check_images(task: Task, x: Input) -> None:
    _check_shape(task.image_shape, tuple(x.shape))
    images = as_numpy(x)
    if not (images.dtype.kind in "biuf" or images.dtype.name == "bfloat16"):
        raise ValueError(f"The samples must be real numbers, not {images.dtype}. Convert them.")
    if not images.size:
        raise ValueError("There are no images: the array is empty.")
    low, high = float(images.min()), float(images.max())
    if not np.isfinite([low, high]).all():
        raise ValueError(_batch_checks.complaint(0))
    if task.value_scale:
        if not (images.dtype == np.uint8 and is_eight_bit(task.value_scale)):
            _check_scale(task, min_max_per_sample([images]))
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
    rows = np.unique(np.linspace(0, len(x) - 1, num_check_samples(task.image_shape), dtype=int))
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
        f"The model takes {sample_kind_of(expected)}s of shape (batch, {wanted}), not "
        f"{shape}. {remedy}"
    )


def _has_pixels(task: Task) -> bool:
    """Whether the input has a range to keep to. A signal's scale is learnt."""
    return sample_kind_of(task.image_shape) != "signal"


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
        return _batch_checks.check_class_numbers(labels, classes)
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
        raise ValueError(f"Received {found}. {label_rule_message(classes)}")


def _checked_dataset(task: Task, dataset: Input, classes: int | None) -> Input:
    spec = keras.tree.flatten(dataset.element_spec)[0]
    if spec.shape.rank is not None:
        _check_shape(task.image_shape, tuple(spec.shape))
    scale = task.value_scale
    may_differ = scale and not (spec.dtype.name == "uint8" and is_eight_bit(scale))
    floats = any(part.dtype.is_floating for part in keras.tree.flatten(dataset.element_spec))
    labels = keras.tree.flatten(dataset.element_spec)[1:2] if classes else []
    numbered = any(x.shape.rank and is_sparse(x, (None, classes)) for x in labels)
    if not (floats or may_differ or numbered):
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
                tf.reduce_all(tf.math.is_finite(part)), [_batch_checks.complaint(place)]
            )
            for place, part in enumerate(parts)
            if part.dtype.is_floating
        ]
        if numbered:
            numbers = tf.cast(parts[1], "float32")
            known = tf.equal(numbers, tf.clip_by_value(tf.round(numbers), 0, task.num_classes - 1))
            checks.append(
                tf.debugging.Assert(tf.reduce_all(known), [label_rule_message(task.num_classes)])
            )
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
