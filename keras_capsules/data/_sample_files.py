"""Files that hold one sample each: finding them, and the one way in which they are read."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_capsules._files import PathLike
from keras_capsules.data import _images, _scans, _values
from keras_capsules.data._images import Encoded
from keras_capsules.task import kind_of

PICTURES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".gif", ".jp2", ".j2k", ".jpx", ".avif"),
    *(".dcm", ".dicom", ".nii", ".nii.gz"),
)
SUFFIXES = (*PICTURES, ".npy")


def is_stray(name: str) -> bool:
    """Whether a file or folder was left by an operating system or a tool."""
    return name.startswith(".") or name.lower() in ("__macosx", "@eadir", "$recycle.bin")


def in_order(folder: Path) -> list[Path]:
    """A folder's entries by code point. Paths themselves sort without case on Windows."""
    entries = (path for path in folder.iterdir() if not is_stray(path.name))
    return sorted(entries, key=lambda path: path.name)


def subfolders(folder: Path) -> list[Path]:
    return [path for path in in_order(folder) if path.is_dir()]


def sample_files(folder: Path, suffixes: tuple[str, ...] = SUFFIXES) -> Iterator[Path]:
    """Those in and below `folder`, in a fixed order."""
    for path in in_order(folder):
        if not path.is_dir():
            if path.name.lower().endswith(suffixes):
                yield path
        elif not (path.is_symlink() and folder.resolve().is_relative_to(path.resolve())):
            yield from sample_files(path, suffixes)


def suffixes_in(folder: Path) -> tuple[str, ...]:
    """Beside pictures, `.npy` files are someone's notes."""
    return PICTURES if any(sample_files(folder, PICTURES)) else SUFFIXES


class Header(NamedTuple):
    shape: tuple[int, ...]
    deep: bool  # it has more than 8 bits
    measured: bool  # its format is one for measurements


def header(file: Encoded, kind: str | None = None) -> Header:
    with _scans.opened(file, kind) as scan:
        if scan is not None:
            return Header(scan.shape, scan.deep, True)
    return Header(*_images.header(file), False)


def read_image(
    file: PathLike | bytes, image_shape: Sequence[int], *, raw_values: bool = False
) -> np.ndarray:
    """Prepare one image, signal or volume file exactly as training does.

    It is turned upright, laid over white if transparent, converted to grey or RGB, and stretched
    to size.

    Args:
        file: A path, or the bytes of an image or DICOM file.
        image_shape: With the channel axis, such as a model's `image_shape`.
        raw_values: Keep the stored values, as for a model whose `raw_values` is true. Otherwise
            they are brought to 8 bits. A signal always keeps them.

    Returns:
        uint8 pixels of that shape, or float32 values.
    """
    kind = kind_of(image_shape)
    raw = raw_values or kind == "signal"
    with _scans.opened(file, kind) as scan:
        if scan is not None:
            if len(scan.shape) != len(image_shape):
                raise ValueError(f"its shape is {scan.shape}, but {kind}s are needed")
            values = scan.values()
            span = _values.span_of(values, "it")
            white = None if raw else _values.white_of(span, "it")
            white = 65535 if white and span.dtype == np.uint16 else white
            return _images.fit_array(_values.converted(values, white), image_shape)
    return _images.decode(file, image_shape, raw)
