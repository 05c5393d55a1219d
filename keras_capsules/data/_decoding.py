"""From chosen rows of a source to samples of one shape and one scale."""

import collections
import functools
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules.data import _images, _kinds, _sample_files, _store, _values
from keras_capsules.data._contract import Contents, Part
from keras_capsules.data._dividing import Selection
from keras_capsules.data._images import Encoded, UnreadableImageError
from keras_capsules.data._names import option
from keras_capsules.data._split import Split
from keras_capsules.task import Samples, kind_of, spelled

_LARGEST_INFERRED_SIDE = {"signal": math.inf, "image": 128, "volume": 64}
_MOST_LISTED = 200
_PROBED = 32  # deep files that are read to see how much of their range they use


@dataclass(frozen=True)
class Form:
    """What every sample is brought to."""

    shape: tuple[int, ...]
    raw: bool  # float32 values as they are stored, and not uint8 pixels


def is_array(samples: Any) -> bool:
    return hasattr(samples, "shape") and samples.dtype.kind not in "OU"


def _files(part: Part, indices: np.ndarray) -> Iterator[tuple[str, Encoded]]:
    if callable(part.samples):
        return iter(part.samples(indices))
    return ((str(part.samples[i]), part.samples[i]) for i in indices)


def settle(
    selection: Selection,
    kind: str | None,
    size: tuple[int, ...] | None,
    channels: int | None,
    origin: str,
    large_size: Sequence[int] | None = None,
) -> Form:
    """The form that the data suggests, as far as the user has not stated it."""
    if is_array(selection["train"][0].samples):
        shape, raw = _of_arrays(selection, kind, size, origin)
    else:
        shape, raw = _of_files(selection, kind, large_size)
    found = kind_of(shape)
    if (size and len(size) != len(shape) - 1) or kind not in (None, found):
        stated = f"a size of {spelled(size)}" if size else f"the kind {kind!r}"
        raise ValueError(f"{origin} holds {found}s of {spelled(shape)}, so {stated} cannot apply.")
    if channels not in (None, shape[-1]) and (found == "signal" or shape[-1] not in (1, 3, 4)):
        raise ValueError(
            f"{origin} holds {found}s of {shape[-1]} channel(s), which cannot be converted to "
            f"{channels}. Leave out {option('channels')}."
        )
    return Form((*(size or shape[:-1]), channels or shape[-1]), raw or found == "signal")


def _of_arrays(
    selection: Selection, kind: str | None, size: tuple[int, ...] | None, origin: str
) -> tuple[tuple[int, ...], bool]:
    """Arrays keep their shape."""
    arrays = {id(part): part.samples for part, _ in selection.values()}.values()
    spans = [_values.span_of(array, origin) for array in arrays]
    span, stored = _values.joint(spans), selection["train"][0].samples.shape[1:]
    if size and not kind and (len(stored) <= 2 or len(size) == 3):
        kind = kind_of((*size, 1))
    if len(stored) <= 1:
        shape = _kinds.unflattened(math.prod(stored), span, kind, size, origin)
    else:
        kind = kind or _kinds.kind_of_array(stored, span, origin)
        shape = _kinds.with_channels(stored, kind, origin)
    pixels = span.is_eight_bit and (kind_of(shape) == "image" or (span.whole and span.top == 255))
    return shape, not pixels


def _of_files(
    selection: Selection, kind: str | None, large_size: Sequence[int] | None
) -> tuple[tuple[int, ...], bool]:
    """Files get their median size, and colour if any has colour."""
    shapes, deep, shallow = [], [], 0
    for name, (part, indices) in selection.items():
        for _, file in _files(part, indices):
            try:
                header = _sample_files.header(file, kind)
            except UnreadableImageError:
                continue  # `decode` reports it
            if name == "train":
                shapes.append(header.shape)
            if header.deep:
                deep.append((file, header))
            shallow += not header.deep
    ranks = collections.Counter(map(len, shapes or [(1, 1, 1)]))
    rank = ranks.most_common(1)[0][0]
    found = np.array([shape for shape in shapes if len(shape) == rank] or [(1, 1, 1)])
    median = np.median(found[:, :-1], axis=0)
    largest = _LARGEST_INFERRED_SIDE[kind_of(found[0])]
    sides = np.maximum(np.rint(median * min(largest / median.max(), 1)), 1).astype(int).tolist()
    if large_size and len(large_size) == len(sides) == 2 and median.max() > largest:
        sides = list(large_size)
    bands = found[:, -1]
    channels = bands.max() if set(bands) <= {1, 3} else np.bincount(bands).argmax()
    return (*sides, int(channels)), _needs_raw(deep, shallow)


def _needs_raw(deep: list[tuple[Encoded, _sample_files.Header]], shallow: int) -> bool:
    """Measurements keep their values. So do other deep files, unless they use their whole range."""
    if not deep:
        return False
    if not shallow and any(header.measured for _, header in deep):
        return True
    spans = []
    for file, header in deep[:: -(-len(deep) // _PROBED)]:
        try:
            values = _sample_files.read_image(file, header.shape, raw_values=True)
        except UnreadableImageError:
            continue
        spans.append(_values.span_of(values, "it"))
    if not spans:
        return False
    span = _values.joint(spans)
    top = 65535 if span.whole else span.top
    if top and span.low >= 0 and span.high <= top < 4 * (span.high - span.low):
        return False
    if shallow:
        warnings.warn(
            f"{shallow} file(s) have 8 bits and {len(deep)} have more, with values from {span}. "
            "All keep their values, so they differ in brightness. Save them with one depth.",
            stacklevel=2,
        )
    return True


def fitted_rows(
    array: Samples, indices: np.ndarray, form: Form, origin: str, stretch: bool
) -> Samples:
    """Rows of an array in this form. `stretch` lets signals change their length."""
    kind, stored = kind_of(form.shape), array.shape[1:]
    span = _values.span_of(array, origin)
    if len(stored) > 1:
        own = _kinds.with_channels(stored, kind, origin)
    elif math.prod(stored) == math.prod(form.shape):
        own = form.shape
    else:
        own = _kinds.unflattened(math.prod(stored), span, kind, form.shape[:-1], origin)
    if kind == "signal" and own != form.shape and not (stretch and own[1] == form.shape[1]):
        raise ValueError(
            f"{origin} holds signals of {own}, but {form.shape} are needed. Cut, pad or resample "
            "them to that."
        )
    white = None if form.raw else _values.white_of(span, origin)
    rows = _store.Rows(array, indices, lambda x: _values.converted(x.reshape(-1, *own), white))
    if own == form.shape:
        large = math.prod(array.shape) >= _store.MAPPING_FROM
        return rows if large and type(array) is not np.ndarray else _store.in_memory(rows)
    samples = (row for block in _store.blocks(rows) for row in block)
    fitted = map(functools.partial(_images.fit_array, shape=form.shape), samples)
    try:
        return _store.store(fitted, len(indices), form.shape, rows.dtype.name)
    except ValueError as error:
        raise ValueError(f"{origin}: {error}. Convert the samples first.") from None


def decode(
    contents: Contents,
    selection: Selection,
    form: Form,
    origin: str,
    *,
    skip_unreadable: bool,
    stretch: bool,
    as_read: str | None = None,
) -> dict[str, Split]:
    """`as_read` is the source as the layout was given it, if that differs from `origin`."""
    problems: list[str] = []
    source = Path(as_read or origin)
    home = os.path.join(source if source.is_dir() else source.parent, "")

    def rows(part: Part, indices: np.ndarray, kept: dict[int, str]) -> Iterator[np.ndarray]:
        for index, (name, file) in zip(indices, _files(part, indices), strict=True):
            try:
                yield _sample_files.read_image(file, form.shape, raw_values=form.raw)
                kept[index] = name.removeprefix(home)
            except UnreadableImageError as error:
                problems.append(f"  {name}: {error.reason}")

    splits = {}
    for name, (part, indices) in selection.items():
        files: dict[int, str] = {}
        if contents.crop:
            images = part.samples[indices]
            if name != "train":
                start = (images.shape[1] - contents.crop) // 2
                images = images[:, start : start + contents.crop, start : start + contents.crop]
        elif is_array(part.samples):
            images = fitted_rows(part.samples, indices, form, origin, stretch)
        else:
            dtype = "float32" if form.raw else "uint8"
            images = _store.store(rows(part, indices, files), len(indices), form.shape, dtype)
        kept, names = np.array(list(files), int), list(files.values())
        if is_array(part.samples):
            array = next(key for key, other in contents.parts.items() if other is part)
            kept, names = indices, [f"{array}:{row + 1}" for row in indices.tolist()]
        groups = None if part.groups is None else np.asarray(part.groups)[kept]
        splits[name] = Split(images, part.labels[kept], contents, groups, names=names)

    _report(problems, skip_unreadable)
    for name, split in splits.items():
        if not len(split):
            raise ValueError(f"No readable image is left for the {name} split. Add more images.")
    return splits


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
