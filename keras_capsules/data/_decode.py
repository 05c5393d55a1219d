"""The step `decode`: from a source's arrays or files to samples of one form, each with its hash."""

import collections
import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from keras_capsules import _migrate
from keras_capsules.data import _copies, _resizing, _store, _values, formats
from keras_capsules.data._contract import Contents, Part
from keras_capsules.data._names import option
from keras_capsules.data._resizing import SampleSpec, zoom_of
from keras_capsules.data._values import Span
from keras_capsules.data.formats import Encoded, Header, UnreadableImageError
from keras_capsules.task import (
    DECODER_VERSION,
    Preprocessing,
    Samples,
    format_shape,
    sample_kind_of,
)

COLUMN = "column: "
"""What the headings of the data's own columns begin with in the table."""
DICOM_TAGS = {"DICOM's patient": "patient", "DICOM's series": "series"}
_MOST_LISTED = 200
_ROUNDING = 1  # values, by which a sample may be too large without being cropped


@dataclasses.dataclass(frozen=True)
class Decoded:
    """The arrays beside the table, with a row for each sample in the source's order.

    Attributes:
        source: What the layout found, without its parts.
        arguments: Those with which `reload` gives it again.
        order: If the layout says that neighbours overlap, the training rows in their first order.
        resident: Whether the splits may be held in memory.
        given: The source as it was passed, which may be data in memory.
    """

    images: Samples
    labels: np.ndarray
    sketches: np.ndarray
    form: SampleSpec
    source: Contents
    layout: str
    arguments: dict[str, Any]
    order: np.ndarray | None
    overlaps: _copies.Overlaps | None
    has_files: bool
    resident: bool
    given: Any = None


def is_array(samples: Any) -> bool:
    return hasattr(samples, "shape") and samples.dtype.kind not in "OU"


def files_in(parts: Sequence[Part]) -> Iterator[tuple[str, Encoded]]:
    for part in parts:
        if callable(part.samples):
            yield from part.samples(np.arange(len(part.labels)))
        else:
            yield from ((str(file), file) for file in part.samples)


def decode(
    table: pd.DataFrame,
    contents: Contents,
    layout: str,
    arguments: dict[str, Any],
    form: SampleSpec | None,
    choose: Callable[[pd.DataFrame], np.ndarray],
) -> tuple[pd.DataFrame, Decoded]:
    """Add the column `hash` and any of `DICOM_TAGS`.

    Without a `form`, it takes one that suits the rows that `choose` picks from the table.
    """
    parts, origin = list(contents.parts.values()), arguments["source"] or "The sample"
    kind = (
        sample_kind_of(form.shape) if form else arguments.get("sample_kind") or contents.sample_kind
    )
    wishes = Wishes.of(arguments, origin, kind)
    arrays, notes, overlaps = [x.samples for x in parts if is_array(x.samples)], [], None
    if arrays:
        spans = [_values.span_of(array, origin) for array in arrays]
        if contents.crop:
            form = SampleSpec(arrays[0].shape[1:], False, Preprocessing())
        elif hasattr(arrays[0], "near"):  # the patches of a scene know how they overlap
            form, overlaps = (
                form or SampleSpec(arrays[0].shape[1:], True, Preprocessing("patch")),
                arrays[0],
            )
        elif form is None:
            form = form_of_arrays(
                contents.parts["train"].samples.shape[1:], _values.joint(spans), wishes
            )
        images, resident = of_arrays(arrays, spans, form, origin, wishes.size is not None)
        stored = [
            as_stored(x, span, form, origin, True) for x, span in zip(arrays, spans, strict=True)
        ]
        hashes, sketches = identities(stored)
    else:
        version = form.reading.version if form else wishes.version
        headers, readable = [], []
        for name, file in files_in(parts):
            headers.append(header := _header_of(file, kind, version))
            if header:  # the bytes of a file are kept only if it may be probed
                readable.append((file if header.deep or header.alpha else name, header))
        if form is None:
            form = form_of_files(
                [x for row in choose(table) if (x := headers[row])], readable, wishes
            )
        images, hashes, sketches = _of_files(parts, form, bool(arguments.get("skip_unreadable")))
        tags = {k: [getattr(x, tag, "") for x in headers] for k, tag in DICOM_TAGS.items()}
        table = table.assign(**{title: values for title, values in tags.items() if any(values)})
        resident, notes = (
            isinstance(images, np.ndarray),
            _about_reading(form, list(filter(None, headers))),
        )
    table = table.assign(hash=np.array(hashes, object))
    if overlaps is None:
        overlaps = _copies.shared_values(images, ~table["hash"].duplicated().to_numpy())
    order = getattr(contents.parts.get("train"), "order", None)
    order = None if order is None else np.flatnonzero(table["split"] == "train")[np.asarray(order)]
    source = dataclasses.replace(contents, parts={}, notes=[*contents.notes, *notes])
    labels = np.concatenate([part.labels for part in parts])
    facts = layout, arguments, order, overlaps, not arrays, resident
    return table, Decoded(images, labels, sketches, form, source, *facts)


def _header_of(file: Encoded, kind: str | None, version: int) -> Header | None:
    try:
        return formats.header(file, kind, version)
    except UnreadableImageError:
        return None  # decoding reports it


def _of_files(
    parts: Sequence[Part], form: SampleSpec, skip_unreadable: bool
) -> tuple[Samples, list[str], np.ndarray]:
    """Return the samples, hashes and sketches. An unreadable file gets a blank and no hash."""
    problems, hashes, sketches, dtype = [], [], [], "float32" if form.raw else "uint8"

    def rows() -> Iterator[np.ndarray]:
        for name, file in files_in(parts):
            try:
                sample, identity = formats.read_sample(file, form, identify=True)
            except UnreadableImageError as error:
                problems.append(f"  {name}: {error.reason}")
                sample, identity = np.zeros(form.shape, dtype), _copies.UNREAD
            hashes.append(identity.hash)
            sketches.append(identity.sketch[None])
            yield sample

    images = _store.store(rows(), sum(len(part.labels) for part in parts), form.shape, dtype)
    _report(problems, skip_unreadable)
    return images, hashes, _copies.stacked(sketches)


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
    arrays: Sequence[Samples],
    spans: Sequence[Span],
    form: SampleSpec,
    origin: str,
    any_length: bool,
) -> tuple[Samples, bool]:
    """Return the samples, and whether they fit in memory.

    `any_length` lets signals change their length, although the reading does not foresee it.
    """
    fitted, resident = [], True
    for array, span in zip(arrays, spans, strict=True):
        rows = as_stored(array, span, form, origin, any_length)
        fitted.append(_fitted(rows, form, origin))
        mapped = type(array) is not np.ndarray and math.prod(array.shape) >= _store.MAPPING_FROM
        resident &= not mapped if fitted[-1] is rows else isinstance(fitted[-1], np.ndarray)
    return _store.Joined(fitted) if fitted[1:] else fitted[0], resident


def identities(arrays: Sequence[Samples]) -> tuple[list[str], np.ndarray]:
    """Return the hash and the sketch of each of their rows."""
    hashes, sketches = [], []
    for block in (block for array in arrays for block in _store.in_chunks(array)):
        hashes += _copies.hashes(block)
        sketches.append(_copies.sketches(block))
    return hashes, _copies.stacked(sketches)


def as_stored(
    array: Samples, span: Span, form: SampleSpec, origin: str, any_length: bool
) -> Samples:
    """The rows with their axes, as pixels or as values, but at their own size."""
    kind, stored = sample_kind_of(form.shape), array.shape[1:]
    if len(stored) > 1:
        own = _values.with_channels(stored, kind, origin)
    elif math.prod(stored) == math.prod(form.shape):
        own = form.shape
    else:
        own = _values.unflattened(math.prod(stored), span, kind, form.shape[:-1], origin)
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


def _fitted(rows: Samples, form: SampleSpec, origin: str) -> Samples:
    """An array that has the form's shape is taken as it is."""
    if rows.shape[1:] == form.shape:
        return rows
    samples = (row for block in _store.in_chunks(rows) for row in block)
    fitted = map(functools.partial(_resizing.fitted, form=form), samples)
    try:
        return _store.store(fitted, len(rows), form.shape, rows.dtype.name)
    except ValueError as error:
        raise ValueError(f"{origin}: {error}. Convert the samples first.") from None


def _about_reading(form: SampleSpec, headers: Sequence[Header]) -> list[str]:
    kind, sides = sample_kind_of(form.shape), form.shape[:-1]
    headers = [header for header in headers if len(header.shape) == len(form.shape)]
    notes = []
    if form.shape[-1] == 4 and any(header.alpha for header in headers):
        notes.append(
            "The fourth channel is kept, as it is a band and no transparency (--channels)."
        )
    if kind == "image" and len(set(series := [x.series for x in headers if x.series])) < len(
        series
    ):
        notes.append("Each DICOM slice is a sample (--sample-kind volume makes each series one).")
    if form.reading.resize == "crop":
        return [
            *notes,
            "The images keep their proportions, and their edges are cropped (--resize).",
        ]
    if len({(x.shape[:-1], x.spacing * (kind != "image")) for x in headers}) < 2:
        return notes
    if form.reading.resize == "stretch":
        return [*notes, f"The {kind}s are stretched to {format_shape(sides)} (--resize)."]
    if kind == "image":
        return [*notes, "The images keep their proportions, and are padded (--resize)."]
    count = sum(is_cropped(header, form) for header in headers)
    cropped = f". {count:,} are larger, and are cropped" if count else ""
    kept = "rate" if kind == "signal" else "spacing"
    padded = f"The {kind}s keep their {kept}, and are padded to {format_shape(sides)}"
    return [*notes, f"{padded}{cropped} (--resize)."]


def is_cropped(header: Header, form: SampleSpec) -> bool:
    if form.reading.resize == "stretch" or sample_kind_of(form.shape) == "image":
        return False
    zoomed = np.multiply(header.shape[:-1], zoom_of(form, header.spacing))
    return bool((zoomed > np.add(form.shape[:-1], _ROUNDING)).any())


# The shape, the scale and the reading that suit the training samples.

_LARGEST_INFERRED_SIDE = {"signal": math.inf, "image": 128, "volume": 64}
_LONGEST = 2  # times the median: a signal or a volume that is larger still is cropped
_STRAY = 1.25  # times the size that nearly all samples keep to
_WIDEST_PHOTO = 1.8
_PROBED = 32  # files that are read to see how they use their range, or their fourth channel


class Wishes(NamedTuple):
    """What the user has stated about the form."""

    origin: str
    kind: str | None
    size: Sequence[int] | None
    channels: int | None
    resize: str | None
    large_size: Sequence[int] | None
    version: int

    @classmethod
    def of(cls, arguments: Mapping[str, Any], origin: str, kind: str | None) -> Self:
        names = ("image_size", "channels", "resize", "large_image_size")
        size, channels, resize, large = map(arguments.get, names)
        version = 1 if _migrate.splits_at_random(arguments) else DECODER_VERSION
        return cls(origin, kind, size, channels, resize, large, version)

    def granted(
        self, shape: Sequence[int], raw: bool, extent: np.ndarray, usual: np.ndarray | None = None
    ) -> SampleSpec:
        """`extent` is what `shape` is to hold of a sample of the `usual` spacing, in its values."""
        found, size, channels = sample_kind_of(shape), self.size, self.channels
        if (size and len(size) != len(shape) - 1) or self.kind not in (None, found):
            stated = f"a size of {format_shape(size)}" if size else f"the kind {self.kind!r}"
            raise ValueError(
                f"{self.origin} holds {found}s of {format_shape(shape)}, so {stated} cannot apply."
            )
        if channels not in (None, shape[-1]) and (found == "signal" or shape[-1] not in (1, 3, 4)):
            raise ValueError(
                f"{self.origin} holds {found}s of {shape[-1]} channel(s), which cannot be "
                f"converted to {channels}. Leave out {option('channels')}."
            )
        sides, reading = (
            size or shape[:-1],
            Preprocessing(self.resize or "pad", version=self.version),
        )
        if self.resize != "stretch" and found != "image":
            zoom = sides / extent
            spacing = () if usual is None else tuple((usual / zoom).tolist())
            reading = Preprocessing("pad", spacing, tuple(zoom.tolist()), self.version)
        return SampleSpec.of((*sides, channels or shape[-1]), raw, reading)


def form_of_arrays(stored: tuple[int, ...], whole: Span, wishes: Wishes) -> SampleSpec:
    """Arrays keep their shape. `stored` is that of a row."""
    kind, size, origin = wishes.kind, wishes.size, wishes.origin
    span = whole if whole.dtype == np.uint8 or wishes.version == 1 else whole.without_strays()
    if size and not kind and (len(stored) <= 2 or len(size) == 3):
        kind = sample_kind_of((*size, 1))
    if len(stored) <= 1:
        shape = _values.unflattened(math.prod(stored), span, kind, size, origin)
    else:
        kind = kind or _values.kind_of_array(stored, span, origin)
        shape = _values.with_channels(stored, kind, origin)
    pixels = span.is_eight_bit and (
        sample_kind_of(shape) == "image" or (span.whole and span.top == 255)
    )
    pixels &= whole.top == span.top  # or the strays would set the scale
    return wishes.granted(shape, not pixels, np.array(shape[:-1]))


def form_of_files(
    training: Sequence[Header], files: Sequence[tuple[Encoded, Header]], wishes: Wishes
) -> SampleSpec:
    """Images get their median size, and colour if any has colour. Of other `files`, the largest
    is to fit, at the median spacing."""
    training = training or [Header((1, 1, 1), False)]
    rank = collections.Counter(len(header.shape) for header in training).most_common(1)[0][0]
    training = [header for header in training if len(header.shape) == rank]
    shapes, usual = np.array([header.shape for header in training]), None
    kind, sizes = sample_kind_of(shapes[0]), shapes[:, :-1]
    extent = np.median(sizes, axis=0)
    if wishes.resize != "stretch" and (spacings := [x.spacing for x in training if x.spacing]):
        usual = np.median(spacings, axis=0)
        sizes = sizes * np.array([header.spacing or usual for header in training]) / usual
        if kind == "image":  # its pixels become square
            extent = np.median(sizes, axis=0) * usual / usual.min()
    if wishes.resize != "stretch" and kind != "image":
        longest, second = sizes.max(axis=0), np.quantile(sizes, 0.99, axis=0, method="lower")
        longest = np.where((longest > _STRAY * second) & (len(sizes) >= 10), second, longest)
        extent = np.rint(np.minimum(longest, _LONGEST * np.median(sizes, axis=0)))
    largest = _LARGEST_INFERRED_SIDE[kind]
    sides = np.maximum(np.rint(extent * min(largest / extent.max(), 1)), 1).astype(int).tolist()
    if wishes.large_size and kind == "image" and extent.max() > largest:
        sides = list(wishes.large_size)
        if not (wishes.resize or wishes.size) and _are_photos(training, sides):
            wishes = wishes._replace(resize="crop")
    bands = shapes[:, -1]
    channels = int(bands.max() if set(bands) <= {1, 3} else np.bincount(bands).argmax())
    if channels == 3 and not wishes.channels and _alpha_is_a_band(files):
        channels = 4
    return wishes.granted(
        (*sides, channels), _needs_raw(files, wishes.version), np.maximum(extent, 1), usual
    )


def _are_photos(training: Sequence[Header], frame: Sequence[int]) -> bool:
    """In colour, and nearly all of ordinary proportions. A pretrained network knows such images
    without a border, and scored two points less on padded ones."""
    ratios = np.array([x.shape[0] / x.shape[1] for x in training]) / (frame[0] / frame[1])
    colour = np.array([x.shape[2] == 3 and not (x.measured or x.alpha) for x in training])
    return bool((colour & (np.maximum(ratios, 1 / ratios) <= _WIDEST_PHOTO)).mean() >= 0.9)


def _probed(files: Sequence[tuple[Encoded, Header]], channels: int = 0) -> Iterator[np.ndarray]:
    for file, header in files[:: -(-len(files) // _PROBED)]:
        shape = (*header.shape[:-1], channels or header.shape[-1])
        form = SampleSpec.of(shape, True, Preprocessing(version=header.version))
        with contextlib.suppress(UnreadableImageError):
            yield formats.read_sample(file, form)[0]


def _alpha_is_a_band(files: Sequence[tuple[Encoded, Header]]) -> bool:
    """Programs mark any fourth channel as transparency, but the true kind is mostly all or none."""
    if not files or not all(header.alpha for _, header in files):
        return False
    fourth = (values[..., 3] for values in _probed(files, 4))
    partial = [((x > 0) & (x < 255)).mean() if np.ptp(x) else 0 for x in fourth]
    return bool(np.median(partial or [0]) > 0.5)


def _needs_raw(files: Sequence[tuple[Encoded, Header]], version: int) -> bool:
    """Measurements keep their values. So do other deep files, unless they use their whole range."""
    deep, shallow = ([pair for pair in files if pair[1].deep == side] for side in (True, False))
    if not deep or (shallow and all(header.windowed for _, header in deep)):
        return False
    if all(header.measured for _, header in shallow) and any(x.measured for _, x in deep):
        return True
    if not (probed := list(_probed(deep))):
        return False
    span = _values.joint([_values.span_of(values[None], "it") for values in probed])
    usual = span if version == 1 else span.without_strays()
    top = 65535 if span.whole else span.top
    if top and span.low >= 0 and span.high <= top < 4 * (usual.high - usual.low):
        return False
    if shallow and span.top != 255:
        raise ValueError(
            f"{len(shallow)} file(s), such as {shallow[0][0]!s:.200}, have 8 bits. {len(deep)} "
            f"have more, with values from {span}, such as {deep[0][0]!s:.200}. A model would tell "
            "them apart by that alone. Save them all with one depth."
        )
    return True
