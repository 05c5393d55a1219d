"""The shape, the scale and the reading that suit the training samples."""

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_capsules.data import _kinds, _values, formats
from keras_capsules.data._names import option
from keras_capsules.data._resizing import Form
from keras_capsules.data._values import Span
from keras_capsules.data.formats import Encoded, Header, UnreadableImageError
from keras_capsules.task import Reading, kind_of, spelled

_LARGEST_INFERRED_SIDE = {"signal": math.inf, "image": 128, "volume": 64}
_LONGEST = 2  # times the median: a signal or a volume that is larger still is cropped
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

    def granted(
        self, shape: Sequence[int], raw: bool, extent: np.ndarray, usual: np.ndarray | None = None
    ) -> Form:
        """`extent` is what `shape` is to hold of a sample of the `usual` spacing, in its values."""
        found, size, channels = kind_of(shape), self.size, self.channels
        if (size and len(size) != len(shape) - 1) or self.kind not in (None, found):
            stated = f"a size of {spelled(size)}" if size else f"the kind {self.kind!r}"
            raise ValueError(
                f"{self.origin} holds {found}s of {spelled(shape)}, so {stated} cannot apply."
            )
        if channels not in (None, shape[-1]) and (found == "signal" or shape[-1] not in (1, 3, 4)):
            raise ValueError(
                f"{self.origin} holds {found}s of {shape[-1]} channel(s), which cannot be "
                f"converted to {channels}. Leave out {option('channels')}."
            )
        sides, reading = size or shape[:-1], Reading(self.resize or "pad")
        if self.resize != "stretch" and found != "image":
            zoom = sides / extent
            spacing = () if usual is None else tuple((usual / zoom).tolist())
            reading = Reading("pad", spacing, tuple(zoom.tolist()))
        return Form.of((*sides, channels or shape[-1]), raw, reading)


def of_arrays(stored: tuple[int, ...], span: Span, wishes: Wishes) -> Form:
    """Arrays keep their shape. `stored` is that of a row."""
    kind, size, origin = wishes.kind, wishes.size, wishes.origin
    if size and not kind and (len(stored) <= 2 or len(size) == 3):
        kind = kind_of((*size, 1))
    if len(stored) <= 1:
        shape = _kinds.unflattened(math.prod(stored), span, kind, size, origin)
    else:
        kind = kind or _kinds.kind_of_array(stored, span, origin)
        shape = _kinds.with_channels(stored, kind, origin)
    pixels = span.is_eight_bit and (kind_of(shape) == "image" or (span.whole and span.top == 255))
    return wishes.granted(shape, not pixels, np.array(shape[:-1]))


def of_files(
    training: Sequence[Header], files: Sequence[tuple[Encoded, Header]], wishes: Wishes
) -> Form:
    """Images get their median size, and colour if any has colour. Of other `files`, the largest
    is to fit, at the median spacing."""
    training = training or [Header((1, 1, 1), False)]
    rank = collections.Counter(len(header.shape) for header in training).most_common(1)[0][0]
    training = [header for header in training if len(header.shape) == rank]
    shapes, usual = np.array([header.shape for header in training]), None
    kind, sizes = kind_of(shapes[0]), shapes[:, :-1]
    extent = np.median(sizes, axis=0)
    if wishes.resize != "stretch" and (spacings := [x.spacing for x in training if x.spacing]):
        usual = np.median(spacings, axis=0)
        sizes = sizes * np.array([header.spacing or usual for header in training]) / usual
        if kind == "image":  # its pixels become square
            extent = np.median(sizes, axis=0) * usual / usual.min()
    if wishes.resize != "stretch" and kind != "image":
        extent = np.rint(np.minimum(sizes.max(axis=0), _LONGEST * np.median(sizes, axis=0)))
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
    return wishes.granted((*sides, channels), _needs_raw(files), np.maximum(extent, 1), usual)


def _are_photos(training: Sequence[Header], frame: Sequence[int]) -> bool:
    """In colour, and nearly all of ordinary proportions. A pretrained network knows such images
    without a border, and scored two points less on padded ones."""
    ratios = np.array([x.shape[0] / x.shape[1] for x in training]) / (frame[0] / frame[1])
    colour = np.array([x.shape[2] == 3 and not (x.measured or x.alpha) for x in training])
    return bool((colour & (np.maximum(ratios, 1 / ratios) <= _WIDEST_PHOTO)).mean() >= 0.9)


def _probed(files: Sequence[tuple[Encoded, Header]], channels: int = 0) -> Iterator[np.ndarray]:
    for file, header in files[:: -(-len(files) // _PROBED)]:
        form = Form.of((*header.shape[:-1], channels or header.shape[-1]), True, None)
        with contextlib.suppress(UnreadableImageError):
            yield formats.read_sample(file, form)[0]


def _alpha_is_a_band(files: Sequence[tuple[Encoded, Header]]) -> bool:
    """Programs mark any fourth channel as transparency, but the true kind is mostly all or none."""
    if not files or not all(header.alpha for _, header in files):
        return False
    fourth = (values[..., 3] for values in _probed(files, 4))
    partial = [((x > 0) & (x < 255)).mean() if np.ptp(x) else 0 for x in fourth]
    return bool(np.median(partial or [0]) > 0.5)


def _needs_raw(files: Sequence[tuple[Encoded, Header]]) -> bool:
    """Measurements keep their values. So do other deep files, unless they use their whole range."""
    deep, shallow = ([pair for pair in files if pair[1].deep == side] for side in (True, False))
    if not deep or (shallow and all(header.windowed for _, header in deep)):
        return False
    if all(header.measured for _, header in shallow) and any(x.measured for _, x in deep):
        return True
    if not (spans := [_values.span_of(values, "it") for values in _probed(deep)]):
        return False
    span = _values.joint(spans)
    top = 65535 if span.whole else span.top
    if top and span.low >= 0 and span.high <= top < 4 * (span.high - span.low):
        return False
    if shallow and span.top != 255:
        raise ValueError(
            f"{len(shallow)} file(s), such as {shallow[0][0]!s:.200}, have 8 bits. {len(deep)} "
            f"have more, with values from {span}, such as {deep[0][0]!s:.200}. A model would tell "
            "them apart by that alone. Save them all with one depth."
        )
    return True
