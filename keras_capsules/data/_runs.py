"""What runs and searches need of loaded data, beyond its public attributes."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor
from keras_capsules._files import write_rows
from keras_capsules.data._augment import DEFAULT_AUGMENTATIONS, augmented
from keras_capsules.data._classes import class_counts
from keras_capsules.data._dataset import ImageData, Split
from keras_capsules.data._load import reload, restore
from keras_capsules.data._record import public_columns
from keras_capsules.data._resizing import SampleSpec, resize_linearly
from keras_capsules.data._store import in_chunks, store
from keras_capsules.task import Samples, num_check_samples, rank_within_class, sample_kind_of

_MIN_PHOTO_SIDE = 96
_AT_ONCE = 32


def default_augmentations(
    data: ImageData, candidates: Sequence[str] | None = None
) -> tuple[str, ...]:
    """Return the layout's augmentations, or those `candidates` that keep the classes apart."""
    if data._decoded.contents.augment is not None:
        return data._decoded.contents.augment
    if candidates is None:
        level = data.sample_kind == "signal" and _are_standardized(data.train)
        return (*_harmless(data.train, DEFAULT_AUGMENTATIONS), *["light"] * level)
    return _harmless(data.train, candidates)


def has_harmless_shifts(data: ImageData) -> bool:
    return bool(_harmless(data.train, ["shift"]))


def needs_standardizing(data: ImageData) -> bool:
    return data._decoded.contents.standardize


def looks_like_photos(data: ImageData) -> bool:
    """Return whether the data is large colour images, for which the layout has no defaults."""
    *sides, channels = data.image_shape
    plain = data._decoded.contents.augment is None and not data._decoded.contents.digits
    pixels = data.sample_kind == "image" and data.train.images.dtype == "uint8"
    return plain and pixels and channels == 3 and max(sides) >= _MIN_PHOTO_SIDE


def map_samples(
    data: ImageData, function: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...]
) -> ImageData:
    """Replace the training and validation samples by `function` of them, as float32."""
    result = copy.copy(data)
    for name in ("train", "validation"):
        split = copy.copy(getattr(data, name))
        batches = [slice(at, at + _AT_ONCE) for at in range(0, len(split), _AT_ONCE)]
        rows = (row for batch in batches for row in function(split.images[batch]))
        split.images = store(rows, len(split), shape, "float32")
        setattr(result, name, split)
    return result


def typical_samples(data: ImageData) -> np.ndarray:
    """Return a few dozen samples of all classes. Validation samples come first, as they are new."""
    wanted, chosen = num_check_samples(data.image_shape), []
    for name in ("validation", "train"):
        if wanted and len(split := Split(getattr(data, name)._table, data._decoded)):
            classes = np.unique(split.labels, axis=0, return_inverse=True)[1].ravel()
            rows = np.lexsort((classes, rank_within_class(classes)))[:wanted]
            chosen.append(split.images[np.sort(rows)])
            wanted -= len(chosen[-1])
    return np.concatenate(chosen)


def samples_named(data: ImageData, names: np.ndarray) -> Samples:
    """Return the samples with these names, from whichever split they are in."""
    rows = dict(zip(data._table["name"], data._table.index, strict=True))
    return Split(data._table.loc[[rows[name] for name in names]], data._decoded).images


def write_sample_table(samples: ImageData | Split, file: Path) -> None:
    table = public_columns(samples._table)
    write_rows(file, [table.columns, *table.itertuples(index=False)])


def load_arguments(data: ImageData) -> dict[str, Any]:
    """Return the arguments with which `reload` gives this data again."""
    return data._decoded.arguments


def fingerprint(data: ImageData) -> str:
    return data._fingerprint


def sample_spec_of(data: ImageData) -> SampleSpec:
    return data._decoded.spec


def with_recorded_splits(data: ImageData, spec: SampleSpec, record: Path) -> ImageData:
    """Return the same samples with a stored run's spec, its groups and its splits."""
    decoded = data._decoded
    if spec == decoded.spec:
        return restore(data._table, decoded, record)
    return reload({**decoded.arguments, "source": decoded.source}, spec, record)


def batches_by_step(
    data: ImageData, size: int, augment: Sequence[str], seed: int, balance: bool
) -> Callable[[int], tuple[Tensor, ...]]:
    """Return a function that gives a step's training batch from the seed, so that a run can resume.

    An epoch's last batch is filled up from its first samples. `balance` adds sample weights that
    give each class the same total weight.
    """
    split = data.train
    split._check_batching(size, augment)
    steps = -(-len(split) // size)
    weights = _balancing_weights(split.labels) if balance else None

    @functools.lru_cache(maxsize=1)
    def order(epoch: int) -> np.ndarray:
        shuffled = np.random.default_rng([seed, epoch]).permutation(len(split))
        return np.resize(shuffled, (steps, size))

    def at_step(step: int) -> tuple[Tensor, ...]:
        epoch, index = divmod(step, steps)
        rows, rng = order(epoch)[index], np.random.default_rng([seed, epoch, index + 1])
        batch = split._batch(rows, augment, rng)
        return batch if weights is None else (*batch, weights[rows])

    return at_step


def _balancing_weights(labels: np.ndarray) -> np.ndarray:
    rarity = 1 / np.maximum(class_counts(labels), 1)
    if labels.ndim == 1:
        weights = rarity[labels]
    else:  # a sample counts as much as its rarest class
        weights = np.maximum((labels * rarity).max(axis=1), 1 / len(labels))
    return np.asarray(weights / weights.mean(), "float32")


# Whether an augmentation erases what tells the classes apart.
#
# A shift does so if the class is where an event lies, and a flip if it is which way an arrow
# points. Each of a few hundred training samples is given the label of its nearest other sample,
# among plain ones and then among augmented ones too. A harmless change only adds good neighbours.
# One that erases the class adds neighbours that look the same and have another label.

_SAMPLES, _DRAWS = 400, 24
_MAX_SIDE = {"signal": 512, "image": 32, "volume": 16}
_ROUNDING = 0.01  # of a standard deviation
_DEVIATIONS = 3  # by which the samples that become wrong must outnumber those that become right


def _harmless(split: Split, names: Sequence[str]) -> tuple[str, ...]:
    rng, (*sides, channels) = np.random.default_rng(0), split.images.shape[1:]
    rows = np.sort(rng.permutation(len(split))[:_SAMPLES])
    limit = _MAX_SIDE[sample_kind_of(split.images.shape[1:])]
    shape = (*(min(side, limit) for side in sides), channels)
    samples = np.stack([resize_linearly(split.images[k].astype("float32"), shape) for k in rows])
    axes = tuple(range(samples.ndim - 1))
    samples = (samples - samples.mean(axes)) / np.maximum(samples.std(axes), 1e-12)
    labels = split.labels[rows].reshape(len(rows), -1)
    same_label = (labels[:, None] == labels).all(axis=2)
    plain = _distances(samples, samples)

    def erases(name: str) -> bool:
        nearest = plain
        for _ in range(_DRAWS):
            changed = ops.convert_to_numpy(augmented(samples, [name], rng))
            nearest = np.minimum(nearest, _distances(samples, changed))
        before, after = (_have_right_neighbour(x, same_label) for x in (plain, nearest))
        lost, gained = np.maximum([before - after, after - before], 0).sum(axis=1)
        return bool(lost - gained > _DEVIATIONS * math.sqrt(lost + gained))

    return tuple(name for name in names if not erases(name))


def _are_standardized(split: Split) -> bool:
    """Return whether all signals have one level and one amplitude, so that neither is the class."""
    chunks = in_chunks(split.images)
    moments = [(x.mean(axis=1, dtype="float64"), x.std(axis=1, dtype="float64")) for x in chunks]
    means, deviations = np.concatenate(moments, axis=1)
    spread = np.maximum(np.ptp(means, axis=0), np.ptp(deviations, axis=0))
    return bool((spread <= _ROUNDING * deviations.mean(axis=0)).all())


def _distances(samples: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the squared distance from each sample to each of `others` but its own."""
    a, b = (x.reshape(len(x), -1) for x in (samples, others))
    distances = np.square(a).sum(axis=1)[:, None] + np.square(b).sum(axis=1) - 2 * a @ b.T
    np.fill_diagonal(distances, np.inf)
    return np.asarray(distances)


def _have_right_neighbour(distances: np.ndarray, same_label: np.ndarray) -> np.ndarray:
    """Return for each sample the share of its nearest neighbours, with ties, that has its label."""
    nearest = distances <= distances.min(axis=1, keepdims=True) + 1e-3
    return np.asarray((nearest & same_label).sum(axis=1) / nearest.sum(axis=1))
