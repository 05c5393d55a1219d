"""What runs and searches need of loaded data, beyond its public attributes."""

import contextlib
import copy
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_capsules._samples import few_dozen
from keras_capsules.data import _erasing, _release_0_1, _sample_files
from keras_capsules.data._augment import USUAL
from keras_capsules.data._folds import fold_of
from keras_capsules.data._load import assemble, load
from keras_capsules.data._split import ImageData, Split, is_sideways
from keras_capsules.data._store import blocks, store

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
    data: ImageData, function: Callable[[Any], Any], shape: tuple[int, ...]
) -> ImageData:
    """With `function` of the training and validation samples, as float32, in their place."""
    result = copy.copy(data)
    for name in ("train", "validation"):
        split = getattr(data, name)
        batches = (split.images[at : at + _AT_ONCE] for at in range(0, len(split), _AT_ONCE))
        rows = (row for batch in batches for row in function(batch))
        samples = store(rows, len(split), shape, "float32")
        setattr(result, name, Split(samples, split.labels, data._source))
    return result


def training_blocks(data: ImageData) -> Iterator[np.ndarray]:
    return blocks(data.train.images)


def typical_samples(data: ImageData) -> np.ndarray:
    """A few dozen, of each class in turn. Validation samples come first, as they are unseen."""
    wanted, found = few_dozen(data.image_shape), []
    for split in (data.validation, data.train):
        if split.images.shape[1:] == data.image_shape and wanted:
            kinds = np.unique(split.labels, axis=0, return_inverse=True)[1].ravel()
            by_kind = np.argsort(kinds, kind="stable")
            turns = np.arange(len(kinds)) - np.searchsorted(kinds[by_kind], kinds[by_kind])
            found.append(split.images[np.sort(by_kind[np.argsort(turns, kind="stable")[:wanted]])])
            wanted -= len(found[-1])
    return np.concatenate(found)


def load_arguments(data: ImageData) -> dict[str, Any]:
    """The arguments with which `reload` gives this data again."""
    return data._arguments


def fingerprint(data: ImageData) -> str:
    return data._fingerprint


def reload(arguments: dict[str, Any], stored: str | None) -> ImageData:
    """`load`, for a run or a search that has `stored` a fingerprint."""
    if "fold" in arguments:
        whole = {name: value for name, value in arguments.items() if name != "fold"}
        return fold_of(load(**whole), *arguments["fold"])
    try:
        data = load(**arguments)
    except ValueError:
        if stored and (earlier := _as_release_0_1_read(arguments, stored)):
            return earlier
        raise
    return as_stored(data, stored)


def as_stored(data: ImageData, stored: str | None) -> ImageData:
    """`data`, or the same source as release 0.1 read it if that has the `stored` fingerprint."""
    if stored is None or fingerprint(data) == stored:
        return data
    return _as_release_0_1_read(load_arguments(data), stored) or data


def _as_release_0_1_read(given: dict[str, Any], stored: str) -> ImageData | None:
    defaults = {name: p.default for name, p in inspect.signature(load).parameters.items()}
    arguments = {name: given.get(name, defaults[name]) for name in _release_0_1.ARGUMENTS}
    if given.keys() - arguments.keys() or arguments["source"] is None:
        return None
    for order in (str, str.lower) if sys.platform == "win32" else (str,):
        token, data = _sample_files.name_order.set(order), None
        # Those readers check nothing, and fail in any way on what they did not read before.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
            data = assemble(_release_0_1.read(arguments), "0.1", arguments, eight_bits=True)
        _sample_files.name_order.reset(token)
        if data and fingerprint(data) == stored:
            warnings.warn(
                f"{arguments['source']} is read as release 0.1 read it for this run, which differs "
                "from today's reading. Check that with `keras-capsules inspect`, and start a new "
                "run to use it.",
                RuntimeWarning,
                stacklevel=3,
            )
            return data
    return None


def batches_by_step(
    data: ImageData, size: int, augment: Sequence[str], seed: int, balance: bool
) -> Callable[[int], tuple[Any, ...]]:
    return data.train._by_step(size, augment, seed, balance)
