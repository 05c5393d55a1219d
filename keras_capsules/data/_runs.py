"""What runs and searches need of loaded data, beyond its public attributes."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules._backend import Tensor
from keras_capsules.data import _erasing
from keras_capsules.data._augment import USUAL
from keras_capsules.data._folds import fold_of
from keras_capsules.data._load import divided, read
from keras_capsules.data._record import as_recorded
from keras_capsules.data._resizing import Form
from keras_capsules.data._split import ImageData, Split, is_sideways, split_of
from keras_capsules.data._store import blocks, store
from keras_capsules.task import Samples, few_dozen, turns

_SMALLEST_PHOTO = 96
_AT_ONCE = 32


def usual_augment(data: ImageData, candidates: Sequence[str] | None = None) -> tuple[str, ...]:
    """The source's own, or those of the `candidates` that leave its classes apart."""
    if data._source.augment is not None:
        return data._source.augment
    if candidates is None:
        level = data.sample_kind == "signal" and _erasing.are_standardized(data.train)
        return (*_erasing.harmless(data.train, USUAL), *["light"] * level)
    return _erasing.harmless(data.train, candidates)


def has_harmless_shifts(data: ImageData) -> bool:
    return bool(_erasing.harmless(data.train, ["shift"]))


def has_upright_last_side(data: ImageData) -> bool:
    return is_sideways(data.train)


def wants_standardizing(data: ImageData) -> bool:
    return data._source.standardize


def looks_like_photos(data: ImageData) -> bool:
    """Large colour images, from a source that has no augmentation of its own."""
    *sides, channels = data.image_shape
    plain = data._source.augment is None and not data._source.digits
    pixels = data.sample_kind == "image" and data.train.images.dtype == "uint8"
    return plain and pixels and channels == 3 and max(sides) >= _SMALLEST_PHOTO


def transformed(
    data: ImageData, function: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...]
) -> ImageData:
    """With `function` of the training and validation samples, as float32, in their place."""
    result = copy.copy(data)
    for name in ("train", "validation"):
        split = getattr(data, name)
        batches = (split.images[at : at + _AT_ONCE] for at in range(0, len(split), _AT_ONCE))
        rows = (row for batch in batches for row in function(batch))
        samples = store(rows, len(split), shape, "float32")
        setattr(result, name, Split(samples, split._roster, data._source))
    return result


def training_blocks(data: ImageData) -> Iterator[np.ndarray]:
    return blocks(data.train.images)


def typical_samples(data: ImageData) -> np.ndarray:
    """A few dozen, of each class in turn. Validation samples come first, as they are unseen."""
    wanted, found = few_dozen(data.image_shape), []
    for name in ("validation", "train"):
        if wanted and len(rows := data._division.rows[name]):
            split = split_of(data._pool, rows)
            kinds = np.unique(split.labels, axis=0, return_inverse=True)[1].ravel()
            found.append(split.images[np.sort(np.lexsort((kinds, turns(kinds)))[:wanted])])
            wanted -= len(found[-1])
    return np.concatenate(found)


def samples_named(data: ImageData, names: np.ndarray) -> Samples:
    """From whichever split they are in."""
    rows = {name: row for row, name in enumerate(data._pool.roster.names)}
    return split_of(data._pool, np.array([rows[name] for name in names])).images


def load_arguments(data: ImageData) -> dict[str, Any]:
    """The arguments with which `reload` gives this data again."""
    return data._arguments


def fingerprint(data: ImageData) -> str:
    return data._fingerprint


def form_of(data: ImageData) -> Form:
    return data._pool.form


def reload(
    arguments: Mapping[str, Any], form: Form | None = None, record: Path | None = None
) -> ImageData:
    """`load`, for arguments that may also name a fold, or with a stored run's form and splits."""
    pool = read(arguments, form)
    if record is not None:
        return divided(*as_recorded(pool, record))
    whole = divided(pool)
    return fold_of(whole, *arguments["fold"]) if "fold" in arguments else whole


def batches_by_step(
    data: ImageData, size: int, augment: Sequence[str], seed: int, balance: bool
) -> Callable[[int], tuple[Tensor, ...]]:
    return data.train._by_step(size, augment, seed, balance)
