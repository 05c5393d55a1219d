"""What runs and searches need of loaded data, beyond its public attributes."""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras_capsules.data import _release_0_1, _sample_files
from keras_capsules.data._load import assemble, load
from keras_capsules.data._split import ImageData


class Preparation(NamedTuple):
    """What suits the source, where a recipe does not say."""

    augment: tuple[str, ...]
    standardize: bool


def preparation(data: ImageData) -> Preparation:
    return Preparation(data._augment, data._standardize)


def load_arguments(data: ImageData) -> dict[str, Any]:
    """The arguments with which `load` gives this data again."""
    return data._arguments


def fingerprint(data: ImageData) -> str:
    return data._fingerprint


def reload(arguments: dict[str, Any], stored: str | None) -> ImageData:
    """`load`, for a run or a search that has `stored` a fingerprint."""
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
