"""Files of measured values: deep or many-band TIFF, DICOM, NIfTI and `.npy`."""

import contextlib
import importlib
import io
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from keras_capsules.data import _kinds
from keras_capsules.data._images import Encoded, UnreadableImageError
from keras_capsules.data._values import span_of

MAX_BYTES = 3 * 2**30  # to decode one file
_WORKING_BYTES = 12  # for each value: three copies in float32, as it is converted and resized

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

T = TypeVar("T")


class Scan(NamedTuple):
    shape: tuple[int, ...]  # with the channel axis
    deep: bool
    values: Callable[[], np.ndarray]
    value_bytes: int  # as they are decoded

    @property
    def most_values(self) -> int:
        return MAX_BYTES // (self.value_bytes + _WORKING_BYTES)


class UnclearKindError(ValueError):
    """A question about the whole data set, which skipping the file would not answer."""


@contextlib.contextmanager
def opened(file: Encoded, kind: str | None) -> Iterator[Scan | None]:
    """The file's header, or None for an ordinary image. `kind` is what the user has stated."""
    try:
        with contextlib.ExitStack() as stack:
            stream = io.BytesIO(file) if isinstance(file, bytes) else Path(file).open("rb")  # noqa: SIM115
            start = stack.enter_context(stream).read(132)
            stream.seek(0)
            name, scan = "" if isinstance(file, bytes) else str(file), None
            if start[128:] == b"DICM":
                scan = _dicom(stack.enter_context(_quietly(stream)))
            elif start[:4] in _TIFF_STARTS:
                scan = _tiff(stack.enter_context(_quietly(stream)), kind, name)
            elif name.lower().endswith((".nii", ".nii.gz")):
                scan = _nifti(stack.enter_context(_quietly(name)))
            elif name.lower().endswith(".npy"):
                scan = _npy(name, kind)
            elif name.lower().endswith((".dcm", ".dicom")):
                raise ValueError("not a DICOM file")
            if scan and math.prod(scan.shape) > scan.most_values:
                raise ValueError(
                    f"more than {scan.most_values:,} values, which would take over "
                    f"{MAX_BYTES / 2**30:g} GiB to decode; scale it down"
                )
            yield scan
    except (UnreadableImageError, UnclearKindError, MemoryError):
        raise
    except Exception as error:  # the libraries raise whatever their parsers meet
        raise UnreadableImageError(file, getattr(error, "strerror", None) or str(error)) from None


@contextlib.contextmanager
def _quietly(source: T) -> Iterator[T]:
    """Without the libraries' remarks on odd metadata."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield source
    finally:
        logging.disable(before)


@contextlib.contextmanager
def _asking() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UnclearKindError(str(error)) from None


def _medical(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UnclearKindError(
            f"DICOM and NIfTI files need {module}. Install the medical extra: "
            'pip install "keras-capsules[medical]"'
        ) from None


def _tiff(stream: BinaryIO, kind: str | None, name: str) -> Scan | None:
    import tifffile

    series: Any = tifffile.TiffFile(stream).series[0]
    page, axes, stored = series.keyframe, series.axes, series.shape
    bands = dict(zip(axes, stored, strict=True)).get("S", 1)
    grey = page.photometric in (0, 1)
    if series.dtype in (np.uint8, bool) and not axes.strip("YXS"):
        alpha = bands == 2 and page.extrasamples in ((1,), (2,))
        if bands == 1 or alpha or not grey:
            return None
    order = sorted(range(len(axes)), key=lambda axis: axes[axis] in "SC")
    if len(axes) == 3 and axes[0] not in "SCY":  # pages: slices, bands, or an array as it was saved
        with _asking():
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
        x = series.asarray().transpose(order).reshape(shape)
        if page.photometric == 0 and x.dtype.kind == "u":  # white is zero
            x = 2**page.bitspersample - 1 - x
        x = x.swapaxes(0, 1) if turn > 4 else x
        return x[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1]

    upright = (shape[1], shape[0], shape[2]) if turn > 4 else shape
    return Scan(upright, series.dtype != np.uint8, values, series.dtype.itemsize)


def _dicom(stream: BinaryIO) -> Scan:
    pydicom = _medical("pydicom")
    tags = pydicom.dcmread(stream, stop_before_pixels=True)
    if "Rows" not in tags:
        raise ValueError("a DICOM file without a picture")
    frames, meaning = int(tags.get("NumberOfFrames") or 1), tags.PhotometricInterpretation
    palette = meaning == "PALETTE COLOR"
    shape = (frames, tags.Rows, tags.Columns, 3 if palette else tags.SamplesPerPixel)[frames == 1 :]
    line = float(tags.get("RescaleSlope") or 1), float(tags.get("RescaleIntercept") or 0)
    mapped = line != (1, 0) or "ModalityLUTSequence" in tags

    def values() -> np.ndarray:
        stream.seek(0)
        x = pydicom.dcmread(stream).pixel_array
        if palette:
            x = pydicom.pixels.apply_color_lut(x, tags)[..., :3]
            return (x >> 8 * (x.itemsize - 1)).astype("uint8").reshape(shape)
        if meaning == "MONOCHROME1":  # white is the lowest value
            x = (-1 if tags.PixelRepresentation else 2**tags.BitsStored - 1) - x
        return (pydicom.pixels.apply_modality_lut(x, tags) if mapped else x).reshape(shape)

    deep = tags.BitsAllocated > 8 or mapped or bool(tags.PixelRepresentation)
    return Scan(shape, deep and not palette, values, 8 if mapped else -(-tags.BitsAllocated // 8))


def _nifti(name: str) -> Scan:
    """The axes run to the right, the front and the top, however they are stored."""
    nibabel = _medical("nibabel")
    image = nibabel.load(name, mmap=False)
    if not 2 <= len(image.shape) <= 4:
        raise ValueError(f"its shape is {image.shape}; keep 2 to 4 axes")
    stored = (*image.shape, 1, 1)[:4]
    turns = nibabel.io_orientation(image.affine)
    sides = [stored[axis] for axis in np.argsort(turns[:, 0])]
    if 1 in sides:  # one slice
        sides.remove(1)
    shape, data = (*sides, stored[3]), image.dataobj

    def values() -> np.ndarray:
        return nibabel.apply_orientation(np.asarray(data).reshape(stored), turns).reshape(shape)

    scaled = (data.slope, data.inter) != (1, 0)
    return Scan(
        shape, data.dtype != np.uint8 or scaled, values, 8 if scaled else data.dtype.itemsize
    )


def _npy(name: str, kind: str | None) -> Scan:
    array = np.lib.format.open_memmap(name, "r")
    whole = Scan(array.shape, True, array.copy, array.itemsize)
    if array.size > whole.most_values:
        return whole
    if kind is None:
        span = span_of(array, "it")
        with _asking():
            kind = "signal" if array.ndim == 1 else _kinds.kind_of_array(array.shape, span, name)
    shape = _kinds.with_channels(array.shape, kind, "it")
    return Scan(
        shape, array.dtype != np.uint8, lambda: np.array(array).reshape(shape), array.itemsize
    )
