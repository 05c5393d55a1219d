"""TIFF and PNG files with more bits, bands or pages than Pillow keeps."""

from typing import Any, BinaryIO

import numpy as np

from keras_capsules.data import _kinds
from keras_capsules.data.formats._scan import Scan, asking, stated_spacing

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _CMYK = 0, 1, 5
_ALPHA = ((1,), (2,))


def opened(stream: BinaryIO, kind: str | None, name: str) -> Scan | None:
    """None for an ordinary image."""
    import tifffile

    file: Any = tifffile.TiffFile(stream)
    series = file.series[0]
    page, axes, stored = series.keyframe, series.axes, series.shape
    alike = [other for other in file.series if (other.shape, other.axes) == (stored, axes)]
    if stacked := len(alike) > 1 and axes == "YX":  # pages that were appended one by one
        axes, stored = "IYX", (len(alike), *stored)
    if series.dtype in (np.uint8, bool) and not axes.strip("YXS") and _has_only_colours(page):
        return None
    order = sorted(range(len(axes)), key=lambda axis: axes[axis] in "SC")
    if len(axes) == 3 and axes[0] not in "SCY":  # pages: slices, bands, or an array as it was saved
        with asking():
            kind = kind or ("volume" if axes[0] == "Z" else _kinds.image_or_volume(stored, name))
        if kind == "image" and (
            axes[0] != "Q" or stored[0] < min(stored[1:]) or stored[1] == stored[2]
        ):
            order = [1, 2, 0]
    else:
        kind = "image" if len(axes.strip("SC")) == 2 else "volume"
    shape = _kinds.with_channels([stored[axis] for axis in order], kind, "it")
    turn = int(page.tags.valueof("Orientation", 1)) if kind == "image" else 1

    def values() -> np.ndarray:
        x = np.stack([one.asarray() for one in alike]) if stacked else series.asarray()
        x = x.transpose(order).reshape(shape)
        if page.photometric == _WHITE_IS_ZERO and x.dtype.kind == "u":
            x = 2**page.bitspersample - 1 - x
        x = x.swapaxes(0, 1) if turn > 4 else x
        return x[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1]

    upright = (shape[1], shape[0], shape[2]) if turn > 4 else shape
    spacing: tuple[float, ...] = ()
    if kind == "volume" and (depth := (file.imagej_metadata or {}).get("spacing")):
        spacing = stated_spacing(depth, *(1 / dots for dots in reversed(page.resolution)))
    return Scan(upright, series.dtype != np.uint8, values, series.dtype.itemsize, spacing)


def _has_only_colours(page: Any) -> bool:
    """And perhaps transparency, but no band such as infrared."""
    if page.photometric == _CMYK or page.samplesperpixel == 1:
        return True
    colours = 1 if page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO) else 3
    return bool(page.samplesperpixel == colours + (page.extrasamples in _ALPHA))


def is_deep_colour_png(start: bytes) -> bool:
    return start[:4] == b"\x89PNG" and start[24:26] == b"\x10\x02"


def opened_png(stream: BinaryIO, start: bytes) -> Scan:
    """Of 16-bit colours, Pillow keeps the upper half, in which 12-bit values are nearly black."""
    import imagecodecs

    shape = (int.from_bytes(start[20:24]), int.from_bytes(start[16:20]), 3)
    return Scan(shape, True, lambda: imagecodecs.png_decode(stream.read())[..., :3], 2)
