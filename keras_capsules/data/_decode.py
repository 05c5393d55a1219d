"""The step `decode`: from a source's arrays or files to samples of one shape, each with a hash."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from keras_capsules.data import _copies, _resizing, _store, _values, formats
from keras_capsules.data._contract import Contents, Part
from keras_capsules.data._names import option, warn
from keras_capsules.data._resizing import SampleSpec
from keras_capsules.data._values import ValueRange
from keras_capsules.data.formats import Header, SampleFile, UnreadableImageError
from keras_capsules.task import Preprocessing, Samples, format_shape, sample_kind_of

DICOM_TAGS = {"DICOM's patient": "patient", "DICOM's series": "series"}

_MAX_LISTED = 200  # unreadable files in a message
_ROUNDING = 1  # values, by which a sample may be too large without counting as cropped


@dataclasses.dataclass(frozen=True)
class Decoded:
    """The arrays beside the table, with a row for each sample in the source's order.

    Attributes:
        contents: What the layout found, without its parts.
        arguments: Those with which `reload` gives this data again.
        order: If the layout says that neighbours overlap, the training rows in their first order.
        copy_to_memory: Whether the splits are small enough to get a copy in memory.
        source: The source as it was passed, which may be data in memory.
    """

    images: Samples
    labels: np.ndarray
    sketches: np.ndarray
    spec: SampleSpec
    contents: Contents
    arguments: dict[str, Any]
    order: np.ndarray | None
    overlaps: _copies.Overlaps | None
    has_files: bool
    copy_to_memory: bool
    layout: str = ""
    source: Any = None


class Request(NamedTuple):
    """What the user and the layout say about the shape. The `training` rows decide the rest."""

    origin: str
    kind: str | None
    training: np.ndarray
    version: int
    size: Sequence[int] | None
    channels: int | None
    resize: str | None
    large_size: Sequence[int] | None

    @classmethod
    def of(
        cls, arguments: Mapping[str, Any], contents: Contents, training: np.ndarray, version: int
    ) -> Self:
        given = [arguments.get(x) for x in ("image_size", "channels", "resize", "large_image_size")]
        return cls(source_name(arguments), contents.sample_kind, training, version, *given)


def source_name(arguments: Mapping[str, Any]) -> str:
    return arguments["source"] or "The sample"


def is_array(samples: Any) -> bool:
    return hasattr(samples, "shape") and samples.dtype.kind not in "OU"


def named_files(parts: Sequence[Part]) -> Iterator[tuple[str, SampleFile]]:
    for part in parts:
        if callable(part.samples):
            yield from part.samples(np.arange(len(part.labels)))
        else:
            yield from ((str(file), file) for file in part.samples)


def decode(
    table: pd.DataFrame,
    labels: np.ndarray,
    contents: Contents,
    arguments: dict[str, Any],
    wanted: SampleSpec | Request,
) -> tuple[pd.DataFrame, Decoded]:
    """Read the samples, and add the column `hash` and any of `DICOM_TAGS` to the table."""
    parts, origin, overlaps = list(contents.parts.values()), source_name(arguments), None
    if arrays := [part.samples for part in parts if is_array(part.samples)]:
        ranges = [_values.value_range(array, origin) for array in arrays]
        if hasattr(arrays[0], "near"):  # the patches of a scene know how they overlap
            overlaps = arrays[0]
        spec = _spec_of_arrays(contents, ranges, wanted)
        any_length = arguments["image_size"] is not None
        pairs = zip(arrays, ranges, strict=True)
        stored = [as_samples(array, values, spec, origin, any_length) for array, values in pairs]
        resized = [resize_rows(rows, spec, origin) for rows in stored]
        images, notes = _store.Joined(resized) if resized[1:] else resized[0], []
        hashes, sketches = _copies.identify_rows(stored)
        in_memory = all(
            _store.fits_in_memory(array) if new is old else isinstance(new, np.ndarray)
            for array, old, new in zip(arrays, stored, resized, strict=True)
        )
    else:
        headers, spec = _read_headers(parts, contents.sample_kind, wanted)
        images, hashes, sketches = _read_files(parts, spec, arguments["skip_unreadable"])
        for title, tag in DICOM_TAGS.items():
            if any(values := [getattr(header, tag, "") for header in headers]):
                table = table.assign(**{title: values})
        notes = list(_notes_on_reading(spec, list(filter(None, headers))))
        in_memory = isinstance(images, np.ndarray)
    table = table.assign(hash=np.array(hashes, object))
    if overlaps is None:
        overlaps = _copies.find_shared_values(images, ~table["hash"].duplicated().to_numpy())
    if (order := getattr(contents.parts.get("train"), "order", None)) is not None:
        order = np.flatnonzero(table["split"] == "train")[np.asarray(order)]
    contents = dataclasses.replace(contents, parts={}, notes=[*contents.notes, *notes])
    return table, Decoded(
        images, labels, sketches, spec, contents, arguments, order, overlaps, not arrays, in_memory
    )


def as_samples(
    array: Samples, values: ValueRange, spec: SampleSpec, origin: str, any_length: bool = False
) -> Samples:
    """Give an array's rows their axes and their type, but keep their size.

    `any_length` accepts signals of another length than the spec expects.
    """
    kind, stored = sample_kind_of(spec.shape), array.shape[1:]
    if len(stored) > 1:
        shape = _values.with_channels(stored, kind, origin)
    elif math.prod(stored) == math.prod(spec.shape):
        shape = spec.shape
    else:
        shape = _values.shape_of_row(math.prod(stored), values, kind, spec.shape[:-1], origin)
    if kind == "signal" and shape != spec.shape:
        is_expected = round(shape[0] * _resizing.zoom_of(spec, ())[0]) == spec.shape[0]
        if shape[1] != spec.shape[1] or not (any_length or is_expected):
            raise ValueError(
                f"{origin} holds signals of {shape}, but {spec.shape} are needed. Cut, pad or "
                "resample them to that."
            )
    white = None if spec.raw else values.require_white(origin)
    rows = np.arange(len(array))
    return _store.Rows(array, rows, lambda x: _values.convert(x.reshape(-1, *shape), white))


def resize_rows(rows: Samples, spec: SampleSpec, origin: str) -> Samples:
    """Return the samples in the spec's shape. If they have that shape, they are not copied."""
    if rows.shape[1:] == spec.shape:
        return rows
    samples = (_resizing.fit_to_spec(x, spec) for chunk in _store.in_chunks(rows) for x in chunk)
    try:
        return _store.store(samples, len(rows), spec.shape, rows.dtype.name)
    except ValueError as error:
        raise ValueError(f"{origin}: {error}. Convert the samples first.") from None


def _read_headers(
    parts: Sequence[Part], kind: str | None, wanted: SampleSpec | Request
) -> tuple[list[Header | None], SampleSpec]:
    """Return each file's header, or None if it is unreadable, and the spec to read the files in."""
    version = wanted.version if isinstance(wanted, Request) else wanted.reading.version
    headers: list[Header | None] = []
    readable = []
    for name, file in named_files(parts):
        try:
            headers.append(header := formats.read_header(file, kind, version))
        except UnreadableImageError:
            headers.append(None)  # decoding reports it
        else:  # the bytes of a file are kept only if it may be probed
            readable.append((file if header.deep or header.alpha else name, header))
    if isinstance(wanted, SampleSpec):
        return headers, wanted
    training = list(filter(None, (headers[row] for row in wanted.training)))
    return headers, _spec_of_files(training, readable, wanted)


def _read_files(
    parts: Sequence[Part], spec: SampleSpec, skip_unreadable: bool
) -> tuple[Samples, list[str], np.ndarray]:
    """Return the samples, hashes and sketches. An unreadable file gets a blank and no hash."""
    problems, hashes, sketches, dtype = [], [], [], "float32" if spec.raw else "uint8"

    def samples() -> Iterator[np.ndarray]:
        for name, file in named_files(parts):
            try:
                sample, identity = formats.read_sample(file, spec, identify=True)
            except UnreadableImageError as error:
                problems.append(f"  {name}: {error.reason}")
                sample, identity = np.zeros(spec.shape, dtype), _copies.NO_IDENTITY
            hashes.append(identity.hash)
            sketches.append(identity.sketch[None])
            yield sample

    images = _store.store(samples(), sum(len(part.labels) for part in parts), spec.shape, dtype)
    if problems:
        more = [f"  and {len(problems) - _MAX_LISTED} more"] * (len(problems) > _MAX_LISTED)
        listed = "\n".join(problems[:_MAX_LISTED] + more)
        if not skip_unreadable:
            raise ValueError(
                f"{len(problems)} image(s) cannot be read:\n{listed}\nMend or remove them, or "
                "pass --skip-unreadable (in Python, skip_unreadable=True)."
            )
        warn(f"Skipped {len(problems)} unreadable image(s):\n{listed}")
    return images, hashes, _copies.stack_sketches(sketches)


def _notes_on_reading(spec: SampleSpec, headers: Sequence[Header]) -> Iterator[str]:
    kind, size = sample_kind_of(spec.shape), format_shape(spec.shape[:-1])
    headers = [header for header in headers if len(header.shape) == len(spec.shape)]
    if spec.shape[-1] == 4 and any(header.alpha for header in headers):
        yield "The fourth channel is kept, as it is a band and no transparency (--channels)."
    series = [header.series for header in headers if header.series]
    if kind == "image" and len(set(series)) < len(series):
        yield "Each DICOM slice is a sample (--sample-kind volume makes each series one)."
    if spec.reading.resize == "crop":
        yield "The images keep their proportions, and their edges are cropped (--resize)."
    elif len({(x.shape[:-1], x.spacing * (kind != "image")) for x in headers}) < 2:
        return
    elif spec.reading.resize == "stretch":
        yield f"The {kind}s are stretched to {size} (--resize)."
    elif kind == "image":
        yield "The images keep their proportions, and are padded (--resize)."
    else:
        count = sum(is_cropped(header, spec) for header in headers)
        cropped = f". {count:,} are larger, and are cropped" if count else ""
        kept = "rate" if kind == "signal" else "spacing"
        yield f"The {kind}s keep their {kept}, and are padded to {size}{cropped} (--resize)."


def is_cropped(header: Header, spec: SampleSpec) -> bool:
    if spec.reading.resize == "stretch" or sample_kind_of(spec.shape) == "image":
        return False
    zoomed = np.multiply(header.shape[:-1], _resizing.zoom_of(spec, header.spacing))
    return bool((zoomed > np.add(spec.shape[:-1], _ROUNDING)).any())


# Choosing the shape, the scale and the resizing that suit the training samples.

_MAX_DEFAULT_SIDE = {"signal": math.inf, "image": 128, "volume": 64}
_MAX_TIMES_MEDIAN = 2  # a signal or a volume that is larger still is cropped
_OUTLIER = 1.25  # times the size that nearly all samples keep to
_MAX_PHOTO_RATIO = 1.8
_NUM_PROBED = 32  # files that are read to see how they use their range, or their fourth channel

_Files = Sequence[tuple[SampleFile, Header]]


def _spec_of_arrays(
    contents: Contents, ranges: Sequence[ValueRange], request: SampleSpec | Request
) -> SampleSpec:
    """Choose the spec of arrays, which keep their shape unless the request says otherwise."""
    array = contents.parts.get("train", next(iter(contents.parts.values()))).samples
    if contents.crop:
        return SampleSpec(array.shape[1:], False, Preprocessing())
    if isinstance(request, SampleSpec):
        return request
    if hasattr(array, "near"):
        return SampleSpec(array.shape[1:], True, Preprocessing("patch"))
    kind, size, origin, stored = request.kind, request.size, request.origin, array.shape[1:]
    full = _values.joint_range(ranges)
    values = full if full.dtype == np.uint8 or request.version == 1 else full.without_outliers()
    if size and not kind and (len(stored) <= 2 or len(size) == 3):
        kind = sample_kind_of((*size, 1))
    if len(stored) <= 1:
        shape = _values.shape_of_row(math.prod(stored), values, kind, size, origin)
    else:
        kind = kind or _values.kind_of_array(stored, values, origin)
        shape = _values.with_channels(stored, kind, origin)
    are_bytes = values.integral and values.white == 255
    are_pixels = values.is_eight_bit and (sample_kind_of(shape) == "image" or are_bytes)
    are_pixels &= full.white == values.white  # or the outliers would set the scale
    return _apply_request(request, shape, not are_pixels, np.array(shape[:-1]))


def _spec_of_files(training: Sequence[Header], files: _Files, request: Request) -> SampleSpec:
    """Choose the spec of files.

    Images get their median size, and colour if any has colour. Of signals and volumes, the largest
    is to fit, at the median spacing.
    """
    training = training or [Header((1, 1, 1), False)]
    rank = statistics.mode(len(header.shape) for header in training)
    training = [header for header in training if len(header.shape) == rank]
    shapes, spacing = np.array([header.shape for header in training]), None
    kind, sizes, bands = sample_kind_of(shapes[0]), shapes[:, :-1], shapes[:, -1]
    extent = np.median(sizes, axis=0)
    if request.resize != "stretch" and (spacings := [x.spacing for x in training if x.spacing]):
        spacing = np.median(spacings, axis=0)
        sizes = sizes * np.array([header.spacing or spacing for header in training]) / spacing
        if kind == "image":  # its pixels become square
            extent = np.median(sizes, axis=0) * spacing / spacing.min()
    if request.resize != "stretch" and kind != "image":
        longest, second = sizes.max(axis=0), np.quantile(sizes, 0.99, axis=0, method="lower")
        longest = np.where((longest > _OUTLIER * second) & (len(sizes) >= 10), second, longest)
        extent = np.rint(np.minimum(longest, _MAX_TIMES_MEDIAN * np.median(sizes, axis=0)))
    limit = _MAX_DEFAULT_SIDE[kind]
    sides = np.maximum(np.rint(extent * min(limit / extent.max(), 1)), 1).astype(int).tolist()
    if request.large_size and kind == "image" and extent.max() > limit:
        sides = list(request.large_size)
        if not (request.resize or request.size) and _are_photos(training, sides):
            request = request._replace(resize="crop")
    channels = int(bands.max() if set(bands) <= {1, 3} else np.bincount(bands).argmax())
    if channels == 3 and not request.channels and _alpha_is_a_band(files, request.version):
        channels = 4
    raw = _needs_raw_values(files, request.version)
    return _apply_request(request, (*sides, channels), raw, np.maximum(extent, 1), spacing)


def _apply_request(
    request: Request,
    shape: Sequence[int],
    raw: bool,
    extent: np.ndarray,
    spacing: np.ndarray | None = None,
) -> SampleSpec:
    """Overrule the default `shape`, which is to hold `extent` values of a sample at `spacing`."""
    kind, size, channels = sample_kind_of(shape), request.size, request.channels
    if (size and len(size) != len(shape) - 1) or request.kind not in (None, kind):
        what = f"a size of {format_shape(size)}" if size else f"the kind {request.kind!r}"
        raise ValueError(
            f"{request.origin} holds {kind}s of {format_shape(shape)}, so {what} cannot apply."
        )
    if channels not in (None, shape[-1]) and (kind == "signal" or shape[-1] not in (1, 3, 4)):
        raise ValueError(
            f"{request.origin} holds {kind}s of {shape[-1]} channel(s), which cannot be converted "
            f"to {channels}. Leave out {option('channels')}."
        )
    sides = size or shape[:-1]
    reading = Preprocessing(request.resize or "pad", version=request.version)
    if request.resize != "stretch" and kind != "image":
        zoom = sides / extent
        new_spacing = () if spacing is None else tuple((spacing / zoom).tolist())
        reading = Preprocessing("pad", new_spacing, tuple(zoom.tolist()), request.version)
    return SampleSpec.of((*sides, channels or shape[-1]), raw, reading)


def _are_photos(training: Sequence[Header], frame: Sequence[int]) -> bool:
    """Return whether nearly all images are in colour, and of ordinary proportions.

    A pretrained network knows such images without a border, and scores lower on padded ones.
    """
    ratios = np.array([x.shape[0] / x.shape[1] for x in training]) / (frame[0] / frame[1])
    colour = np.array([x.shape[2] == 3 and not (x.measured or x.alpha) for x in training])
    return bool((colour & (np.maximum(ratios, 1 / ratios) <= _MAX_PHOTO_RATIO)).mean() >= 0.9)


def _probe(files: _Files, version: int, channels: int = 0) -> Iterator[np.ndarray]:
    """Yield the stored values of a few of the files."""
    for file, header in files[:: -(-len(files) // _NUM_PROBED)]:
        shape = (*header.shape[:-1], channels or header.shape[-1])
        with contextlib.suppress(UnreadableImageError):
            spec = SampleSpec(shape, True, Preprocessing(version=version))
            yield formats.read_sample(file, spec)[0]


def _alpha_is_a_band(files: _Files, version: int) -> bool:
    """Programs mark any fourth channel as transparency, but the true kind is mostly all or none."""
    if not files or not all(header.alpha for _, header in files):
        return False
    fourth = (values[..., 3] for values in _probe(files, version, 4))
    partial = [((x > 0) & (x < 255)).mean() if np.ptp(x) else 0 for x in fourth]
    return bool(np.median(partial or [0]) > 0.5)


def _needs_raw_values(files: _Files, version: int) -> bool:
    """Measurements keep their values. So do other deep files, unless they use their whole range."""
    deep, shallow = ([pair for pair in files if pair[1].deep == side] for side in (True, False))
    if not deep or (shallow and all(header.windowed for _, header in deep)):
        return False
    if all(header.measured for _, header in shallow) and any(x.measured for _, x in deep):
        return True
    if not (ranges := [_values.value_range(x[None], "it") for x in _probe(deep, version)]):
        return False
    full = _values.joint_range(ranges)
    typical = full if version == 1 else full.without_outliers()
    white = 65535 if full.integral else full.white
    if white and full.low >= 0 and full.high <= white < 4 * (typical.high - typical.low):
        return False
    if shallow and full.white != 255:
        raise ValueError(
            f"{len(shallow)} file(s), such as {shallow[0][0]!s:.200}, have 8 bits. {len(deep)} "
            f"have more, with values from {full}, such as {deep[0][0]!s:.200}. A model would tell "
            "them apart by that alone. Save them all with one depth."
        )
    return True
