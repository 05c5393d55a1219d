"""Picture files, through Pillow or tifffile."""

import contextlib
import struct
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from keras_capsules.data import _values
from keras_capsules.data._resizing import on_white
from keras_capsules.data.formats._scan import Scan, unclear_kind, valid_spacing

MAX_PIXELS = 80_000_000

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF", "JPEG2000", "AVIF")
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError, struct.error)
_TOO_LARGE = f"more than {MAX_PIXELS:,} pixels; scale it down"


def open_image(stream: BinaryIO) -> Image.Image:
    try:
        image = Image.open(stream, formats=_FORMATS)
    except Image.DecompressionBombError:
        raise ValueError(_TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        kinds = "JPEG, PNG, BMP, WebP, TIFF, PPM, GIF, JPEG 2000 or AVIF"
        raise ValueError(f"not a {kinds} image") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(_TOO_LARGE)
    return image


def _lies_on_its_side(image: Image.Image) -> bool:
    """Return whether EXIF data swaps the sides. A damaged block says nothing."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    except _DAMAGE:
        return False


def is_deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def _is_grey(image: Image.Image) -> bool:
    if image.mode == "P":
        colours = np.reshape(image.getpalette() or [], (-1, 3))
        return bool((colours == colours[:, :1]).all())
    return Image.getmodebase(image.mode) == "L"


def shape_of(image: Image.Image) -> tuple[int, int, int]:
    """Return an upright image's height, width and channels (1 or 3)."""
    width, height = image.size
    # Pillow turns TIFF sizes itself, and would decode a PNG to look for more metadata.
    if image.format != "TIFF" and "exif" in image.info and _lies_on_its_side(image):
        width, height = height, width
    return height, width, 1 if _is_grey(image) else 3


def turn_upright(image: Image.Image) -> None:
    image.load()  # damaged pixels must raise here, where they are not taken for damaged EXIF
    # Pillow turns the image first, and may then fail to write a damaged EXIF block anew.
    with contextlib.suppress(*_DAMAGE, AttributeError):
        ImageOps.exif_transpose(image, in_place=True)


def to_eight_bits(image: Image.Image) -> Image.Image:
    """Return the image in opaque grey or RGB."""
    mode = "L" if _is_grey(image) else "RGB"
    if is_deep(image):
        values = np.asarray(image) if image.mode == "F" else np.asarray(image) / 257
        white = _values.value_range(values, "it").require_white("it")
        image = Image.fromarray(_values.convert(values, white if image.mode == "F" else 255))
    image = on_white(image)
    return image if image.mode == mode else image.convert(mode)


# TIFF and PNG files with more bits, bands or pages than Pillow keeps.

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _CMYK = 0, 1, 5
_ALPHA = ((1,), (2,))


def open_tiff(stream: BinaryIO, kind: str | None, name: str) -> Scan | None:
    """Open a TIFF file, or return None if it is an ordinary image for Pillow."""
    import tifffile

    file: Any = tifffile.TiffFile(stream)
    series = file.series[0]
    page, axes, stored = series.keyframe, series.axes, series.shape
    pages = [other for other in file.series if (other.shape, other.axes) == (stored, axes)]
    if stacked := len(pages) > 1 and axes == "YX":  # pages that were appended one by one
        axes, stored = "IYX", (len(pages), *stored)
    if series.dtype in (np.uint8, bool) and not axes.strip("YXS") and _has_only_colours(page):
        return None
    order = sorted(range(len(axes)), key=lambda axis: axes[axis] in "SC")
    if len(axes) == 3 and axes[0] not in "SCY":  # pages: slices, bands, or an array as it was saved
        with unclear_kind():
            kind = kind or ("volume" if axes[0] == "Z" else _values.image_or_volume(stored, name))
        bands_first = axes[0] != "Q" or stored[0] < min(stored[1:]) or stored[1] == stored[2]
        if kind == "image" and bands_first:
            order = [1, 2, 0]
    else:
        kind = "image" if len(axes.strip("SC")) == 2 else "volume"
    shape = _values.with_channels([stored[axis] for axis in order], kind, "it")
    orientation = int(page.tags.valueof("Orientation", 1)) if kind == "image" else 1

    def values() -> np.ndarray:
        x = np.stack([one.asarray() for one in pages]) if stacked else series.asarray()
        x = x.transpose(order).reshape(shape)
        if page.photometric == _WHITE_IS_ZERO and x.dtype.kind == "u":
            x = 2**page.bitspersample - 1 - x
        x = x.swapaxes(0, 1) if orientation > 4 else x
        x = x[::-1] if orientation in (3, 4, 7, 8) else x
        return x[:, ::-1] if orientation in (2, 3, 6, 7) else x

    upright = (shape[1], shape[0], shape[2]) if orientation > 4 else shape
    spacing: tuple[float, ...] = ()
    if kind == "volume" and (depth := (file.imagej_metadata or {}).get("spacing")):
        spacing = valid_spacing(depth, *(1 / dots for dots in reversed(page.resolution)))
    return Scan(upright, series.dtype != np.uint8, values, series.dtype.itemsize, spacing)


def _has_only_colours(page: Any) -> bool:
    """Return whether a page has colours and perhaps transparency, but no band such as infrared."""
    if page.photometric == _CMYK or page.samplesperpixel == 1:
        return True
    colours = 1 if page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO) else 3
    return bool(page.samplesperpixel == colours + (page.extrasamples in _ALPHA))


def is_deep_colour_png(start: bytes, version: int) -> bool:
    """Return whether a file starts as a PNG of 16 bits, with colours or transparency."""
    kinds = (2,) if version == 1 else (2, 4, 6)
    return start[:4] == b"\x89PNG" and start[24:26] in [bytes([16, kind]) for kind in kinds]


def open_deep_png(stream: BinaryIO, start: bytes) -> Scan:
    """Open a PNG whose upper 8 bits, which Pillow keeps, would show 12-bit values as black."""
    import imagecodecs

    colours = 1 if start[25] == 4 else 3

    def values() -> np.ndarray:
        x = imagecodecs.png_decode(stream.read())
        if start[25] == 2:
            return np.asarray(x[..., :3])
        opaque, x = x[..., -1:] / np.float32(max(x[..., -1].max(), 1)), x[..., :colours]
        return np.asarray(np.rint(x * opaque + x.max() * (1 - opaque)), "uint16")

    width, height = struct.unpack(">II", start[16:24])
    return Scan((height, width, colours), True, values, 2)
