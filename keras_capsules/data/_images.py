"""Ordinary image files, which Pillow decodes by itself."""

import contextlib
import io
import struct
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from PIL import ExifTags, Image, ImageOps

from keras_capsules._files import PathLike
from keras_capsules.data import _values

MAX_PIXELS = 80_000_000

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF", "JPEG2000", "AVIF")
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError, struct.error)

Encoded: TypeAlias = PathLike | bytes


class UnreadableImageError(ValueError):
    """A sample's file that cannot be decoded. `reason` leaves out its name."""

    def __init__(self, file: Encoded, reason: str) -> None:
        super().__init__(f"{'an image' if isinstance(file, bytes) else file}: {reason}")
        self.reason = reason


@contextlib.contextmanager
def _opened(file: Encoded) -> Iterator[Image.Image]:
    too_large = f"more than {MAX_PIXELS:,} pixels; scale it down"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's remarks on size and on damaged metadata
            source = io.BytesIO(file) if isinstance(file, bytes) else Path(file)
            with Image.open(source, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(too_large)
                yield image
    except Image.DecompressionBombError:
        raise UnreadableImageError(file, too_large) from None
    except Image.UnidentifiedImageError:
        kinds = "JPEG, PNG, BMP, WebP, TIFF, PPM, GIF, JPEG 2000 or AVIF"
        raise UnreadableImageError(file, f"not a {kinds} image") from None
    except _DAMAGE as error:
        raise UnreadableImageError(file, getattr(error, "strerror", None) or str(error)) from None


def _lies_on_its_side(image: Image.Image) -> bool:
    """A damaged EXIF block says nothing."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    except _DAMAGE:
        return False


def _is_deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def header(file: Encoded) -> tuple[tuple[int, int, int], bool]:
    """An upright image's height, width and channels (1 or 3), and whether it has over 8 bits."""
    with _opened(file) as image:
        width, height = image.size
        # Pillow turns TIFF sizes itself, and would decode a PNG to look for more metadata.
        if image.format != "TIFF" and "exif" in image.info and _lies_on_its_side(image):
            width, height = height, width
        grey = Image.getmodebase(image.mode) == "L"
        if image.mode == "P":
            colours = np.reshape(image.getpalette() or [], (-1, 3))
            grey = bool((colours == colours[:, :1]).all())
        return (height, width, 1 if grey else 3), _is_deep(image)


def decode(file: Encoded, shape: Sequence[int], raw: bool) -> np.ndarray:
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise UnreadableImageError(
            file, f"an image of 1 or 3 channels, but samples of {tuple(shape)} are needed"
        )
    with _opened(file) as image:
        image.load()  # damaged pixels must raise here, where they are not taken for damaged EXIF
        # Pillow turns the image first, and may then fail to write a damaged EXIF block anew.
        with contextlib.suppress(*_DAMAGE, AttributeError):
            ImageOps.exif_transpose(image, in_place=True)
        if raw and _is_deep(image):
            values = np.asarray(image, "float32")[..., None]
            _values.span_of(values, "it")
            return _values.resized(values, shape)
        return _fit(image, shape).astype("float32" if raw else "uint8", copy=False)


def _fit(image: Image.Image, shape: Sequence[int]) -> np.ndarray:
    height, width, channels = shape
    if _is_deep(image):
        values = np.asarray(image)
        values = values if image.mode == "F" else values / 257
        white = _values.white_of(_values.span_of(values, "it"), "it")
        image = Image.fromarray(_values.converted(values, white if image.mode == "F" else 255))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)).reshape(shape)


def fit_array(sample: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Bring a uint8 or float32 sample to `shape`. Pixels are treated as a file's would be."""
    channels = sample.shape[-1]
    if sample.shape == tuple(shape):
        return sample
    if sample.dtype == np.uint8 and len(shape) == 3:
        if channels == shape[2]:
            planes = np.moveaxis(sample, 2, 0)
            return np.concatenate([_fit(Image.fromarray(p), (*shape[:2], 1)) for p in planes], 2)
        if channels in (1, 3, 4) and shape[2] in (1, 3):
            return _fit(Image.fromarray(sample[..., 0] if channels == 1 else sample), shape)
    return _values.resized(sample, shape)
