"""Ordinary image files, which Pillow decodes by itself."""

import contextlib
import struct
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from keras_capsules.data import _values
from keras_capsules.data._resizing import on_white

MAX_PIXELS = 80_000_000

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF", "JPEG2000", "AVIF")
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError, struct.error)
_TOO_LARGE = f"more than {MAX_PIXELS:,} pixels; scale it down"


def opened(stream: BinaryIO) -> Image.Image:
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
    """A damaged EXIF block says nothing."""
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
    """An upright image's height, width and channels (1 or 3)."""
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


def in_eight_bits(image: Image.Image) -> Image.Image:
    """Grey or RGB, and opaque."""
    mode = "L" if _is_grey(image) else "RGB"
    if is_deep(image):
        values = np.asarray(image)
        values = values if image.mode == "F" else values / 257
        white = _values.white_of(_values.span_of(values, "it"), "it")
        image = Image.fromarray(_values.converted(values, white if image.mode == "F" else 255))
    image = on_white(image)
    return image if image.mode == mode else image.convert(mode)
