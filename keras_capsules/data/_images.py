"""From an image file or an array to uint8 pixels. Training and prediction both come here."""

import contextlib
import contextvars
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from PIL import Image, ImageOps

from keras_capsules._files import PathLike

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff")
MAX_PIXELS = 80_000_000

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF")
_ORIENTATION = 0x0112

Encoded: TypeAlias = PathLike | bytes

# What a file's name sorts by. Only a run that release 0.1 stored on Windows needs another.
name_order = contextvars.ContextVar[Callable[[str], str]]("name_order", default=str)


class UnreadableImageError(ValueError):
    """An image that cannot be decoded. `reason` leaves out its name."""

    def __init__(self, file: Encoded, reason: str) -> None:
        super().__init__(f"{'an image' if isinstance(file, bytes) else file}: {reason}")
        self.reason = reason


def is_stray(name: str) -> bool:
    """Whether a file or folder was left by an operating system or a tool."""
    return name.startswith(".") or name.lower() in ("__macosx", "@eadir", "$recycle.bin")


def in_order(folder: Path) -> list[Path]:
    """A folder's entries by code point. Paths themselves sort without case on Windows."""
    return sorted(folder.iterdir(), key=lambda path: name_order.get()(path.name))


def image_files(folder: Path) -> Iterator[Path]:
    """The images in and below `folder`, in a fixed order."""
    for path in in_order(folder):
        if is_stray(path.name):
            continue
        if path.suffix.lower() in SUFFIXES and not path.is_dir():
            yield path
        elif path.is_dir() and not (
            path.is_symlink() and folder.resolve().is_relative_to(path.resolve())
        ):
            yield from image_files(path)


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
        raise UnreadableImageError(file, "not a JPEG, PNG, BMP, WebP or TIFF image") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadableImageError(file, getattr(error, "strerror", None) or str(error)) from None


def image_shape(file: Encoded) -> tuple[int, int, int]:
    """Height, width and channels (1 or 3) of an upright image, from its header."""
    with _opened(file) as image:
        width, height = image.size
        # Pillow turns TIFF sizes itself, and would decode a PNG to look for more metadata.
        tagged = image.format != "TIFF" and "exif" in image.info
        if tagged and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8):
            width, height = height, width
        if image.mode == "P":
            colours = np.reshape(image.getpalette() or [], (-1, 3))
            return height, width, 1 if (colours == colours[:, :1]).all() else 3
        return height, width, 1 if Image.getmodebase(image.mode) == "L" else 3


def read_image(file: PathLike | bytes, image_shape: Sequence[int]) -> np.ndarray:
    """Prepare one image file exactly as training does.

    It is turned upright by its EXIF tag, brought to 8 bits, laid over white if transparent,
    converted to grey or RGB, and stretched to size.

    Args:
        file: A JPEG, PNG, BMP, WebP or TIFF file's path, or its bytes.
        image_shape: `(height, width, channels)`, such as a model's `image_shape`.

    Returns:
        uint8 pixels of that shape.
    """
    if image_shape[2] not in (1, 3):
        raise ValueError(
            f"Image files give 1 or 3 channels, but {image_shape[2]} are needed. "
            "Pass such images as arrays."
        )
    with _opened(file) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return _fit(image, image_shape)


def _fit(image: Image.Image, shape: Sequence[int]) -> np.ndarray:
    height, width, channels = shape
    if image.mode.startswith("I"):
        image = Image.fromarray(to_uint8(np.asarray(image) / 257, "it", unit_scale=False))
    elif image.mode == "F":
        image = Image.fromarray(to_uint8(np.asarray(image), "it"))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)).reshape(shape)


def fit_array(pixels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """`read_image` for uint8 pixels `(height, width, channels)`."""
    channels = pixels.shape[2]
    if channels == shape[2]:
        planes = [_fit(Image.fromarray(p), (*shape[:2], 1)) for p in np.moveaxis(pixels, 2, 0)]
        return np.concatenate(planes, axis=2)
    if channels not in (1, 3, 4) or shape[2] not in (1, 3):
        raise ValueError(f"Images with {channels} channels cannot be converted to {shape[2]}.")
    return _fit(Image.fromarray(pixels[..., 0] if channels == 1 else pixels), shape)


def to_uint8(pixels: np.ndarray, name: str, *, unit_scale: bool = True) -> np.ndarray:
    """Pixels in 0..255, in 0..1 as floats, or in 0..65535 as uint16."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "biuf":
        raise ValueError(f"{name} holds {pixels.dtype} values, not pixels.")
    low, high = float(pixels.min()), float(pixels.max())
    if not np.isfinite([low, high]).all():
        raise ValueError(f"{name} holds NaN or infinite pixels. Remove or fill them.")
    if pixels.dtype == np.uint16 and high > 255:
        return np.rint(pixels / np.float32(257)).astype("uint8")
    if low < 0 or high > 255:
        raise ValueError(
            f"{name} holds pixels from {low:g} to {high:g}. Scale them to 0..255 or 0..1."
        )
    scale = 255 if unit_scale and high <= 1 and pixels.dtype.kind in "bf" else 1
    return np.rint(pixels * np.float32(scale)).astype("uint8")
