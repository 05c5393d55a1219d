"""What is classified: a sample's shape and scale, the classes, and the forms of labels."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Shape, Tensor, runtime_assert

# The three kinds of sample, told apart by their axes.


AXES = {
    "signal": "steps, channels",
    "image": "height, width, channels",
    "volume": "depth, height, width, channels",
}
SHAPES = "(steps, channels), (height, width, channels) or (depth, height, width, channels)"
RANKS = (2, 3, 4)
UINT8_RANGE = (0.0, 255.0)
DECODER_VERSION = 2  # the `Reading.version` of new data and new models


class Samples(Protocol):
    """An array with a row for each sample, or an object on disk that is indexed like one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice | np.ndarray, /) -> np.ndarray: ...


def sample_kind_of(shape: Sequence[int | None]) -> str:
    """Return `"signal"`, `"image"` or `"volume"` for a sample's shape, with its channel axis."""
    return list(AXES)[RANKS.index(len(shape))]


def rank_of(kind: str) -> int:
    return RANKS[list(AXES).index(kind)]


def num_check_samples(shape: Sequence[int]) -> int:
    """Return how many samples are kept to check an export on: 48, or fewer large ones."""
    return min(max(2**23 // math.prod(shape), 8), 48)


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


# Integer, one-hot and multi-hot labels, brought to one form.


def label_rule_message(classes: int) -> str:
    return (
        f"Labels must be whole numbers from 0 to {classes - 1}, or rows of {classes} values from "
        "0 to 1. Renumber the labels from 0, or build the model with more classes."
    )


def is_sparse(labels: Tensor, scores_shape: Shape) -> bool:
    """Return whether the labels are class numbers, with or without a last axis of 1."""
    return len(labels.shape) < len(scores_shape) or labels.shape[-1] == 1 != scores_shape[-1]


def rank_within_class(labels: np.ndarray) -> np.ndarray:
    """Return how many samples with the same label come before each."""
    classes = np.unique(labels, axis=0, return_inverse=True)[1].ravel()
    by_class = np.argsort(classes, kind="stable")
    ranks = np.arange(len(classes)) - np.searchsorted(classes[by_class], classes[by_class])
    return np.asarray(ranks[np.argsort(by_class)])


def stratified_order(labels: np.ndarray, seed: int) -> np.ndarray:
    """Return a random order that is stratified throughout, with every class at the start."""
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    of_row = labels[by_class]
    rank = np.arange(len(labels)) - (np.cumsum(counts) - counts)[of_row]
    position = np.where(rank == 0, 0, (rank + 0.5) / counts[of_row])
    return by_class[np.lexsort((rng.random(len(labels)), position))]


def to_targets(labels: Tensor, scores_shape: Shape, dtype: str = "float32") -> Tensor:
    """Return labels in the scores' shape. One out of range raises, or else gives NaN."""
    labels, classes = ops.cast(labels, dtype), scores_shape[-1]
    sparse = classes > 1 and is_sparse(labels, scores_shape)
    if len(labels.shape) == len(scores_shape) - 1:
        labels = ops.expand_dims(labels, -1)
    expected = (*scores_shape[1:-1], 1 if sparse else classes)
    sizes = zip(labels.shape[1:], expected, strict=False)
    differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    if differ or len(labels.shape) != len(scores_shape):
        raise ValueError(
            f"{label_rule_message(classes)} Received shape {tuple(labels.shape)} for scores "
            f"of shape "
            f"{tuple(scores_shape)}."
        )
    if not sparse:
        return labels
    targets = ops.cast(ops.equal(labels, ops.arange(classes, dtype=dtype)), dtype)
    matches = ops.sum(targets, axis=-1, keepdims=True)
    runtime_assert(ops.all(matches > 0), label_rule_message(classes))
    return ops.where(matches > 0, targets, ops.full_like(targets, math.nan))


# What a classifier takes and what its outputs mean, for ours and for a plain Keras one.


_MOST_CHANNELS = 4

_MEASURED_NUMBERS = ("calibration", "value_scale", "thresholds")
MEASURED = (*_MEASURED_NUMBERS, "familiarity_statistics")
"""A model's attributes that hold for its present weights alone."""


@dataclass(frozen=True)
class Preprocessing:
    """How a sample of another size is brought to a model's shape.

    Attributes:
        resize: `"stretch"` fills the shape, and `"crop"` fills it with an image's middle. `"pad"`
            fits an image into it, and resamples a signal or a volume before it is padded or cut.
            `"patch"` cuts a patch around each pixel of a scene.
        spacing: For each side, the seconds or millimetres from one value to the next.
        zoom: For each side, the factor for a sample whose file states no spacing.
        version: Of the decoders. A model goes on reading files as it did in training.
    """

    resize: str = "stretch"
    spacing: tuple[float, ...] = ()
    zoom: tuple[float, ...] = ()
    version: int = 1

    @classmethod
    def usual(cls, shape: Sequence[int]) -> Self:
        """Return the default of `data.load` for this shape, as far as the data does not decide it.

        A volume's zoom follows from the data. Without it, only stretching keeps all of a volume.
        """
        return cls(
            "stretch" if sample_kind_of(shape) == "volume" else "pad", version=DECODER_VERSION
        )


def preprocessing_config(reading: Preprocessing | None) -> dict[str, Any]:
    """Return the entry `reading` of a config or a description, which may be absent."""
    if reading is None:
        return {}
    fields = vars(reading).items()
    return {"reading": {k: list(v) if isinstance(v, tuple) else v for k, v in fields if v}}


def preprocessing_from_config(stored: Mapping[str, Any] | None) -> Preprocessing | None:
    """Return the preprocessing that the entry `reading` holds."""
    fields: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in (stored or {}).items()
    }
    return Preprocessing(**fields) if fields else None


@dataclass(frozen=True, repr=False)
class FamiliarityStatistics:
    """What `models._familiarity` has measured on validation data, as JSON values.

    Attributes:
        gaussians: For each group of features, the `scale`, `axes` and `centres` of its Gaussians.
        from_logits: Whether the model's scores are logits.
        signals: The mean and the standard deviation of each signal of strangeness.
        quantiles: Evenly spaced quantiles of the combined strangeness.
    """

    gaussians: dict[str, dict[str, list[Any]]]
    from_logits: bool
    signals: dict[str, list[float]]
    quantiles: list[float]


@dataclass(frozen=True)
class Task:
    """What a classifier takes, what its scores mean, and what was measured on its weights."""

    image_shape: tuple[int, ...]
    class_names: list[str]
    pixel_range: tuple[float, float]
    multi_label: bool
    raw_values: bool = False  # trained on values as they were stored, and not on 8-bit pixels
    calibration: Sequence[float] | None = None
    value_scale: Sequence[float] | None = None  # of its training samples: see below
    reading: Preprocessing | None = None  # without one, samples are stretched
    thresholds: Sequence[float | None] | None = None  # see `models.decision_values`
    familiarity_statistics: FamiliarityStatistics | None = None

    @property
    def num_classes(self) -> int:
        return len(self.class_names)


def learned_config(holder: Task | keras.Model) -> dict[str, Any]:
    """Return the preprocessing and the `MEASURED` attributes that are set, as JSON values."""
    config: dict[str, Any] = {
        name: list(value) for name in _MEASURED_NUMBERS if (value := getattr(holder, name))
    }
    if holder.familiarity_statistics:
        config["familiarity_statistics"] = vars(holder.familiarity_statistics)
    return config | preprocessing_config(holder.reading)


def pop_learned_config(config: dict[str, Any]) -> dict[str, Any]:
    """Remove what `learned_config` put into a config, and return it as attributes."""
    attributes: dict[str, Any] = {
        name: tuple(config.pop(name, None) or ()) or None for name in _MEASURED_NUMBERS
    }
    statistics = config.pop("familiarity_statistics", None)
    attributes["familiarity_statistics"] = statistics and FamiliarityStatistics(**statistics)
    return attributes | {"reading": preprocessing_from_config(config.pop("reading", None))}


def task_config(task: Task) -> dict[str, Any]:
    return {
        "image_shape": list(task.image_shape),
        "class_names": list(task.class_names),
        "pixel_range": list(task.pixel_range),
        "multi_label": task.multi_label,
        **({"raw_values": True} if task.raw_values else {}),
        **learned_config(task),
    }


def task_from_config(config: Mapping[str, Any]) -> Task:
    """Return the task of a `task_config`. Any other entries are ignored."""
    return Task(
        tuple(config["image_shape"]),
        config["class_names"],
        tuple(config["pixel_range"]),
        config["multi_label"],
        config.get("raw_values", False),
        **pop_learned_config(dict(config)),
    )


def numbered_classes(classes: int) -> list[str]:
    return [str(number) for number in range(classes)]


def checked_task(
    input_shape: Sequence[int],
    num_classes: int,
    class_names: Sequence[str] | None,
    pixel_range: Sequence[float],
    multi_label: bool,
) -> Task:
    """Check a model's arguments, and return the task that they describe."""
    if not isinstance(input_shape, Sequence) or len(input_shape) not in RANKS:
        raise ValueError(
            f"`input_shape` must be {SHAPES}, without the batch axis; grey "
            f"images have 1 channel, as in (28, 28, 1). Received: {input_shape!r}"
        )
    shape = _checks.positive_integers("input_shape", input_shape)
    if len(shape) == 2 and shape[0] == shape[1] > _MOST_CHANNELS:
        _checks.warn(
            f"`input_shape` {shape} is read as signals of {shape[1]} channels. Grey images have "
            f"1 channel, as in {(*shape, 1)}."
        )
    if len(shape) == 3 and shape[0] <= _MOST_CHANNELS < min(shape[1:]):  # such rows do exist
        _checks.warn(
            f"`input_shape` {shape} looks channels-first, but is read as {shape[0]} row(s) of "
            f"{shape[2]} channels. For images, put the channels last: {(*shape[1:], shape[0])}."
        )
    num_classes = _checks.integer("num_classes", num_classes, minimum=2)
    names = numbered_classes(num_classes) if class_names is None else [str(n) for n in class_names]
    if len(names) != num_classes:
        raise ValueError(
            f"`class_names` must hold {num_classes} names, one for each class. "
            f"Received: {len(names)}"
        )
    bounds = [_checks.number("pixel_range", value, low=-math.inf) for value in pixel_range]
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise ValueError(f"`pixel_range` must be (lowest, highest). Received: {pixel_range!r}")
    several, reading = _checks.boolean("multi_label", multi_label), Preprocessing.usual(shape)
    return Task(shape, names, (bounds[0], bounds[1]), several, reading=reading)


def task_of(model: keras.Model) -> Task:
    """Return the task from a model's attributes. A plain Keras classifier may lack any."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected a Keras model. Received: {type(model).__name__}")
    shape = getattr(model, "image_shape", None) or _input_shape(model)
    names = getattr(model, "class_names", None) or numbered_classes(count_classes(model, shape))
    low, high = getattr(model, "pixel_range", UINT8_RANGE)
    multi_label, raw = (getattr(model, name, False) for name in ("multi_label", "raw_values"))
    known: dict[str, Any] = {
        **{name: tuple(getattr(model, name, None) or ()) or None for name in _MEASURED_NUMBERS},
        **{name: getattr(model, name, None) for name in ("reading", "familiarity_statistics")},
    }
    return Task(tuple(shape), list(names), (low, high), multi_label, raw, **known)


def forget_measurements(model: keras.Model) -> None:
    for name in MEASURED:
        setattr(model, name, None)


def _input_shape(model: keras.Model) -> tuple[int, ...]:
    shape = getattr(model, "input_shape", None)
    if not isinstance(shape, tuple) or len(shape) - 1 not in RANKS or None in shape[1:]:
        raise ValueError(
            f"`{model.name}` must take one batch of images of a fixed size, but its input is "
            f"{shape or 'unknown'}. Start it with keras.Input((height, width, channels)), or set "
            "`model.image_shape`."
        )
    return shape[1:]


def takes_integers(model: keras.Model) -> bool:
    """Return whether the input is integers, such as token numbers. 8-bit pixels do not count."""
    types = {x.dtype for x in getattr(model, "inputs", None) or ()} - {"uint8"}
    return any("int" in dtype for dtype in types)


def count_classes(model: keras.Model, image_shape: Sequence[int]) -> int:
    """Return the number of scores that a model gives. This builds a model that is not built."""
    scores = model.output if hasattr(model, "output") else model(keras.Input(tuple(image_shape)))
    shapes = [tuple(x.shape) for x in keras.tree.flatten(scores)]
    if isinstance(scores, dict) or [len(s) for s in shapes] != [2] or (shapes[0][1] or 0) < 2:
        raise ValueError(
            f"`{model.name}` must return one score for each class, (batch, classes), even for "
            f"two classes. It returns {keras.tree.map_structure(lambda x: str(x.shape), scores)}."
        )
    return int(shapes[0][1])


def rescale(images: Tensor, pixel_range: Sequence[float]) -> Tensor:
    """Bring 8-bit pixels to a model's range. Other values are returned as they are."""
    low, high = pixel_range
    if (low, high) == UINT8_RANGE or keras.backend.standardize_dtype(images.dtype) != "uint8":
        return images
    pixels = images[:]
    if keras.ops.is_tensor(pixels):
        pixels = keras.ops.cast(pixels, "float32")
    return low + pixels * np.float32((high - low) / 255)


# The *scale* of the values that a model was trained on is three numbers: the lowest value, the
# highest, and the least peak. A sample's *peak* is its largest absolute value. Constant samples say
# nothing of their scale.


_RANGES_OUTSIDE = 2  # how far beyond the training values a typical sample may reach
_TIMES_FAINTER = 3  # than the faintest training sample
_DARKEST_SHARE = 1 / 12  # of the range: 12-bit values that were taken for 16-bit ones fill a 16th


def min_max_per_sample(batches: Iterable[np.ndarray]) -> np.ndarray:
    """Return each sample's lowest and highest value, `(2, samples)`."""
    axes = ((x, tuple(range(1, x.ndim))) for x in batches)
    return np.concatenate([[x.min(axis), x.max(axis)] for x, axis in axes], 1, dtype="float64")


def _peaks(extremes: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(extremes).max(axis=0)[extremes[1] > extremes[0]])


def measured_scale(
    extremes: np.ndarray, earlier: Sequence[float] | None = None
) -> tuple[float, ...] | None:
    """Return the scale of samples with these extremes and of `earlier` ones, if it is known."""
    if not len(peaks := _peaks(extremes)):
        return tuple(earlier) if earlier else None
    low, high, least = float(extremes.min()), float(extremes.max()), float(peaks.min())
    before = earlier or (low, high, least)
    return min(low, before[0]), max(high, before[1]), min(least, before[2])


def assumed_scale(pixel_range: Sequence[float]) -> tuple[float, ...]:
    """Return the scale of a model that has none stored. It allows very faint samples."""
    low, high = pixel_range
    return low, high, max(abs(low), abs(high)) / 20


def is_eight_bit(scale: Sequence[float]) -> bool:
    return scale[0] >= 0 and 100 <= scale[1] <= 255


def scale_mismatch(scale: Sequence[float], extremes: np.ndarray) -> str | None:
    """Describe how samples with these extremes differ from a model's scale, if they do."""
    (low, high, least), (lows, highs), peaks = scale, extremes, _peaks(extremes)
    if not len(lows):
        return None
    margin = _RANGES_OUTSIDE * (high - low)
    outside = np.median(lows) < low - margin or np.median(highs) > high + margin
    floor = min(least, _DARKEST_SHARE * max(abs(low), abs(high)))
    if not is_eight_bit(scale):  # a photo may well be darker than any in training
        floor = max(floor, least / _TIMES_FAINTER)
    if not outside and not (len(peaks) and np.median(peaks) < floor):
        return None
    return (
        f"values run from {lows.min():.6g} to {highs.max():.6g}, but the model was trained on "
        f"values from {low:.6g} to {high:.6g}. Bring them to the model's scale or units."
    )
