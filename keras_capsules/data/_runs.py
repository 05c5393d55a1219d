"""What runs and searches need of loaded data, beyond its public attributes."""

import copy
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor
from keras_capsules.data import _record
from keras_capsules.data._augment import USUAL, augmented
from keras_capsules.data._dataset import ImageData, Split
from keras_capsules.data._load import reload, restored
from keras_capsules.data._resizing import SampleSpec, resized
from keras_capsules.data._store import in_chunks, store
from keras_capsules.task import Samples, num_check_samples, rank_within_class, sample_kind_of

_SMALLEST_PHOTO = 96
_AT_ONCE = 32


def default_augmentations(
    data: ImageData, candidates: Sequence[str] | None = None
) -> tuple[str, ...]:
    """The source's own, or those of the `candidates` that leave its classes apart."""
    if data._decoded.source.augment is not None:
        return data._decoded.source.augment
    if candidates is None:
        level = data.sample_kind == "signal" and are_standardized(data.train)
        return (*harmless(data.train, USUAL), *["light"] * level)
    return harmless(data.train, candidates)


def has_harmless_shifts(data: ImageData) -> bool:
    return bool(harmless(data.train, ["shift"]))


def needs_standardizing(data: ImageData) -> bool:
    return data._decoded.source.standardize


def looks_like_photos(data: ImageData) -> bool:
    """Large colour images, from a source that has no augmentation of its own."""
    *sides, channels = data.image_shape
    plain = data._decoded.source.augment is None and not data._decoded.source.digits
    pixels = data.sample_kind == "image" and data.train.images.dtype == "uint8"
    return plain and pixels and channels == 3 and max(sides) >= _SMALLEST_PHOTO


def map_samples(
    data: ImageData, function: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...]
) -> ImageData:
    """With `function` of the training and validation samples, as float32, in their place."""
    result = copy.copy(data)
    for name in ("train", "validation"):
        split = copy.copy(getattr(data, name))
        batches = [slice(at, at + _AT_ONCE) for at in range(0, len(split), _AT_ONCE)]
        rows = (row for batch in batches for row in function(split.images[batch]))
        split.images = store(rows, len(split), shape, "float32")
        setattr(result, name, split)
    return result


def typical_samples(data: ImageData) -> np.ndarray:
    """A few dozen, of each class in turn. Validation samples come first, as they are unseen."""
    wanted, found = num_check_samples(data.image_shape), []
    for name in ("validation", "train"):
        if wanted and len(split := Split(getattr(data, name)._table, data._decoded)):
            kinds = np.unique(split.labels, axis=0, return_inverse=True)[1].ravel()
            found.append(
                split.images[np.sort(np.lexsort((kinds, rank_within_class(kinds)))[:wanted])]
            )
            wanted -= len(found[-1])
    return np.concatenate(found)


def samples_named(data: ImageData, names: np.ndarray) -> Samples:
    """From whichever split they are in."""
    rows = dict(zip(data._table["name"], data._table.index, strict=True))
    return Split(data._table.loc[[rows[name] for name in names]], data._decoded).images


def write_sample_table(samples: ImageData | Split, file: Path) -> None:
    _record.write_sample_table(samples._table, file)


def load_arguments(data: ImageData) -> dict[str, Any]:
    """The arguments with which `reload` gives this data again."""
    return data._decoded.arguments


def fingerprint(data: ImageData) -> str:
    return data._fingerprint


def sample_spec_of(data: ImageData) -> SampleSpec:
    return data._decoded.form


def with_recorded_splits(data: ImageData, form: SampleSpec, record: Path) -> ImageData:
    """Return the same samples in a stored run's form, with its groups and its splits."""
    decoded = data._decoded
    if form == decoded.form:
        return restored(data._table, decoded, record)
    return reload({**decoded.arguments, "source": decoded.given}, form, record)


def batches_by_step(
    data: ImageData, size: int, augment: Sequence[str], seed: int, balance: bool
) -> Callable[[int], tuple[Tensor, ...]]:
    return data.train._by_step(size, augment, seed, balance)


# Whether an augmentation erases what tells the classes apart.
#
# A shift does so if the class is where an event lies, and a flip if it is which way an arrow
# points. Each of a few hundred training samples is given the label of its nearest other sample,
# among plain ones and then among augmented ones too. A harmless change only adds good neighbours.
# One that erases the class adds neighbours that look the same and have another label.

_SAMPLES, _DRAWS = 400, 24
_LARGEST_SIDE = {"signal": 512, "image": 32, "volume": 16}
_ROUNDING = 0.01  # of a standard deviation
_DEVIATIONS = 3  # by which the samples that turn wrong must outnumber those that turn right


def harmless(split: Split, names: Sequence[str]) -> tuple[str, ...]:
    rng, (*sides, channels) = np.random.default_rng(0), split.images.shape[1:]
    rows = np.sort(rng.permutation(len(split))[:_SAMPLES])
    shape = (
        *(min(n, _LARGEST_SIDE[sample_kind_of(split.images.shape[1:])]) for n in sides),
        channels,
    )
    samples = np.stack([resized(split.images[row].astype("float32"), shape) for row in rows])
    axes = tuple(range(samples.ndim - 1))
    samples = (samples - samples.mean(axes)) / np.maximum(samples.std(axes), 1e-12)
    labels = split.labels[rows].reshape(len(rows), -1)
    alike = (labels[:, None] == labels).all(axis=2)
    plain = _distances(samples, samples)

    def erases(name: str) -> bool:
        nearest = plain
        for _ in range(_DRAWS):
            changed = ops.convert_to_numpy(augmented(samples, [name], rng))
            nearest = np.minimum(nearest, _distances(samples, changed))
        before, after = (_have_right_neighbour(x, alike) for x in (plain, nearest))
        lost, gained = np.maximum([before - after, after - before], 0).sum(axis=1)
        return bool(lost - gained > _DEVIATIONS * math.sqrt(lost + gained))

    return tuple(name for name in names if not erases(name))


def are_standardized(split: Split) -> bool:
    """Whether all signals have one level and one amplitude, so that neither can be the class."""
    means, deviations = (
        np.concatenate(
            [measure(block, axis=1, dtype="float64") for block in in_chunks(split.images)]
        )
        for measure in (np.mean, np.std)
    )
    spread = np.maximum(np.ptp(means, axis=0), np.ptp(deviations, axis=0))
    return bool((spread <= _ROUNDING * deviations.mean(axis=0)).all())


def _distances(samples: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Squared, from each sample to each of the others but its own."""
    a, b = (x.reshape(len(x), -1) for x in (samples, others))
    found = np.square(a).sum(axis=1)[:, None] + np.square(b).sum(axis=1) - 2 * a @ b.T
    np.fill_diagonal(found, np.inf)
    return np.asarray(found)


def _have_right_neighbour(distances: np.ndarray, alike: np.ndarray) -> np.ndarray:
    """For each sample, the share of its nearest neighbours, if several tie, that has its label."""
    nearest = distances <= distances.min(axis=1, keepdims=True) + 1e-3
    return np.asarray((nearest & alike).sum(axis=1) / nearest.sum(axis=1))
