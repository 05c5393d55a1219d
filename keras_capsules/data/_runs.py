"""What runs and searches need of loaded data, beyond its public attributes."""

import contextlib
import copy
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras_capsules.data import _release_0_1, _sample_files
from keras_capsules.data._augment import USUAL
from keras_capsules.data._folds import fold_of
from keras_capsules.data._load import assemble, load
from keras_capsules.data._split import ImageData, Split
from keras_capsules.data._store import store

_SMALLEST_PHOTO = 96
_AT_ONCE = 32


class Preparation(NamedTuple):
    """What suits the source, where a recipe does not say."""

    augment: tuple[str, ...]
    standardize: bool


def preparation(data: ImageData) -> Preparation:
    own = data._source.augment
    return Preparation(USUAL[data.sample_kind] if own is None else own, data._source.standardize)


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
