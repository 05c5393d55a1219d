"""From a source's arrays or files to samples of one form, each with its identity."""

import functools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_capsules.data import _identity, _kinds, _resizing, _store, _values, formats
from keras_capsules.data._contract import Part
from keras_capsules.data._resizing import Form
from keras_capsules.data._values import Span
from keras_capsules.data.formats import Encoded, Header, UnreadableImageError
from keras_capsules.task import Samples, kind_of

_MOST_LISTED = 200


class Decoded(NamedTuple):
    images: Samples
    hashes: list[str]
    sketches: np.ndarray
    resident: bool  # whether the samples fit in memory


def is_array(samples: Any) -> bool:
    return hasattr(samples, "shape") and samples.dtype.kind not in "OU"


def files_in(parts: Sequence[Part]) -> Iterator[tuple[str, Encoded]]:
    for part in parts:
        if callable(part.samples):
            yield from part.samples(np.arange(len(part.labels)))
        else:
            yield from ((str(file), file) for file in part.samples)


def header_of(file: Encoded, kind: str | None) -> Header | None:
    try:
        return formats.header(file, kind)
    except UnreadableImageError:
        return None  # decoding reports it


def of_files(parts: Sequence[Part], form: Form, skip_unreadable: bool) -> Decoded:
    """An unreadable file gets a blank sample, and no hash."""
    problems, identities, dtype = [], [], "float32" if form.raw else "uint8"

    def rows() -> Iterator[np.ndarray]:
        for name, file in files_in(parts):
            try:
                sample, identity = formats.read_sample(file, form)
            except UnreadableImageError as error:
                problems.append(f"  {name}: {error.reason}")
                sample, identity = np.zeros(form.shape, dtype), _identity.UNREAD
            identities.append(identity)
            yield sample

    images = _store.store(rows(), sum(len(part.labels) for part in parts), form.shape, dtype)
    _report(problems, skip_unreadable)
    hashes, sketches = zip(*identities, strict=True)
    return Decoded(
        images,
        list(hashes),
        _identity.joined([x[None] for x in sketches]),
        isinstance(images, np.ndarray),
    )


def _report(problems: list[str], skip_unreadable: bool) -> None:
    if not problems:
        return
    more = [f"  and {len(problems) - _MOST_LISTED} more"] * (len(problems) > _MOST_LISTED)
    listed = "\n".join(problems[:_MOST_LISTED] + more)
    if not skip_unreadable:
        raise ValueError(
            f"{len(problems)} image(s) cannot be read:\n{listed}\nMend or remove them, or "
            "pass --skip-unreadable (in Python, skip_unreadable=True)."
        )
    warnings.warn(f"Skipped {len(problems)} unreadable image(s):\n{listed}", stacklevel=5)


def of_arrays(
    arrays: Sequence[Samples], spans: Sequence[Span], form: Form, origin: str, any_length: bool
) -> Decoded:
    """`any_length` lets signals change their length, although the reading does not foresee it."""
    fitted, hashes, sketches, resident = [], [], [], True
    for array, span in zip(arrays, spans, strict=True):
        rows = _as_stored(array, span, form, origin, any_length)
        for block in _store.blocks(rows):
            hashes += _identity.hashes(block)
            sketches.append(_identity.sketches(block))
        fitted.append(_fitted(rows, form, origin))
        mapped = type(array) is not np.ndarray and math.prod(array.shape) >= _store.MAPPING_FROM
        resident &= not mapped if fitted[-1] is rows else isinstance(fitted[-1], np.ndarray)
    return Decoded(_store.Joined(fitted), hashes, _identity.joined(sketches), resident)


def _as_stored(array: Samples, span: Span, form: Form, origin: str, any_length: bool) -> Samples:
    """The rows with their axes, as pixels or as values, but at their own size."""
    kind, stored = kind_of(form.shape), array.shape[1:]
    if len(stored) > 1:
        own = _kinds.with_channels(stored, kind, origin)
    elif math.prod(stored) == math.prod(form.shape):
        own = form.shape
    else:
        own = _kinds.unflattened(math.prod(stored), span, kind, form.shape[:-1], origin)
    if kind == "signal" and own != form.shape:
        foreseen = round(own[0] * _resizing.zoom_of(form, ())[0]) == form.shape[0]
        if own[1] != form.shape[1] or not (any_length or foreseen):
            raise ValueError(
                f"{origin} holds signals of {own}, but {form.shape} are needed. Cut, pad or "
                "resample them to that."
            )
    white = None if form.raw else _values.white_of(span, origin)
    everything = np.arange(len(array))
    return _store.Rows(array, everything, lambda x: _values.converted(x.reshape(-1, *own), white))


def _fitted(rows: Samples, form: Form, origin: str) -> Samples:
    """An array that has the form's shape is taken as it is."""
    if rows.shape[1:] == form.shape:
        return rows
    samples = (row for block in _store.blocks(rows) for row in block)
    fitted = map(functools.partial(_resizing.fitted, form=form), samples)
    try:
        return _store.store(fitted, len(rows), form.shape, rows.dtype.name)
    except ValueError as error:
        raise ValueError(f"{origin}: {error}. Convert the samples first.") from None
