"""The one way in which a sample's file is read, for training and for prediction."""

import contextlib
import io
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple, Protocol, runtime_checkable

import keras
import numpy as np
from PIL import Image

from keras_capsules._files import PathLike
from keras_capsules.data import _copies, _resizing, _values
from keras_capsules.data._copies import Identity
from keras_capsules.data._resizing import SampleSpec
from keras_capsules.data.formats import _images, _medical, _numbers
from keras_capsules.data.formats._medical import group_into_series as group_into_series
from keras_capsules.data.formats._medical import is_dicom as is_dicom
from keras_capsules.data.formats._scan import (
    MAX_BYTES,
    SampleFile,
    Scan,
    UnclearKindError,
    UnreadableImageError,
    silence_libraries,
)
from keras_capsules.task import DECODER_VERSION, Preprocessing, sample_kind_of, task_of


class Header(NamedTuple):
    """What a file says about its sample before it is decoded."""

    shape: tuple[int, ...]
    deep: bool  # it has more than 8 bits
    measured: bool = False  # its format is one for measurements
    alpha: bool = False  # it is RGB with a fourth channel, which is not in `shape`
    windowed: bool = False  # it says how it is shown in 8 bits
    spacing: tuple[float, ...] = ()
    patient: str = ""
    series: str = ""


@contextlib.contextmanager
def _open(file: SampleFile, kind: str | None, version: int) -> Iterator[Scan | Image.Image]:
    """Open a file of the `kind` that the user gave. Errors within the block get its name too."""
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(file, _medical.Series):
                stack.enter_context(silence_libraries())
                opened: Scan | Image.Image = _medical.open_series(file, version)
            elif isinstance(file, bytes):
                opened = _open_by_format(io.BytesIO(file), "", kind, version, stack)
            else:
                stream = stack.enter_context(open(file, "rb"))
                opened = _open_by_format(stream, os.fspath(file), kind, version, stack)
            if isinstance(opened, Scan) and math.prod(opened.shape) > opened.max_values:
                raise ValueError(
                    f"more than {opened.max_values:,} values, which would take over "
                    f"{MAX_BYTES / 2**30:g} GiB to decode; scale it down"
                )
            yield opened
    except (UnclearKindError, MemoryError):
        raise
    except Exception as error:  # the libraries raise whatever their parsers meet
        raise UnreadableImageError(file, getattr(error, "strerror", None) or str(error)) from None


def _open_by_format(
    stream: BinaryIO, name: str, kind: str | None, version: int, stack: contextlib.ExitStack
) -> Scan | Image.Image:
    start, ending = stream.read(132), name.lower()
    stream.seek(0)
    dicom, tiff = _medical.has_dicom_signature(start), start[:4] in _images.TIFF_SIGNATURES
    if dicom or tiff or ending.endswith(_medical.NIFTI_SUFFIXES):
        stack.enter_context(silence_libraries())
    elif not ending.endswith(".npy"):  # whose only warnings are ours, on the kind of sample
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # on odd metadata
    if dicom:
        return _medical.open_dicom(stream, version)
    if tiff:
        return _images.open_tiff(stream, kind, name) or _images.open_image(stream)
    if _images.is_deep_colour_png(start, version):
        return _images.open_deep_png(stream, start)
    if ending.endswith(_medical.DICOM_SUFFIXES):
        raise ValueError("not a DICOM file")
    if ending.endswith(_medical.NIFTI_SUFFIXES):
        return _medical.open_nifti(name, version)
    if ending.endswith(".npy") or start.startswith(b"\x93NUMPY"):
        return _numbers.open_npy(name, kind)
    if ending.endswith(".mat") or start.startswith(b"MATLAB"):
        return _numbers.open_mat(name, kind)
    if ending.endswith(".wav") or start[8:12] == b"WAVE":
        return _numbers.open_wav(name)
    if ending.endswith(_numbers.TEXT_SUFFIXES):
        return _numbers.open_text(name, kind)
    return _images.open_image(stream)


def read_header(
    file: SampleFile, kind: str | None = None, version: int = DECODER_VERSION
) -> Header:
    with _open(file, kind, version) as opened:
        if isinstance(opened, Image.Image):
            shape, alpha = _images.shape_of(opened), opened.mode == "RGBA"
            return Header(shape, _images.is_deep(opened), alpha=alpha)
        measured = isinstance(file, bytes) or not os.fspath(file).lower().endswith(".png")
        tags = opened.spacing, opened.patient, opened.series
        return Header(opened.shape, opened.deep, measured, False, bool(opened.as_pixels), *tags)


def read_sample(
    file: SampleFile, spec: SampleSpec, *, identify: bool = False
) -> tuple[np.ndarray, Identity]:
    """Return the sample as the spec asks, and with `identify` its hash and its sketch."""
    kind = sample_kind_of(spec.shape)
    with _open(file, kind, spec.reading.version) as opened:
        if isinstance(opened, Image.Image):
            return _read_picture(opened, spec, identify)
        if len(opened.shape) != len(spec.shape):
            raise ValueError(f"its shape is {opened.shape}, but {kind}s are needed")
        channels = {opened.shape[-1], spec.shape[-1]}
        if len(channels) > 1 and channels != ({1, 2} if opened.is_sound else {1, 3}):
            raise ValueError(
                f"it has {opened.shape[-1]} channel(s), but {spec.shape[-1]} are needed"
            )
        stored = opened.values()
        extremes = _values.value_range(stored, "it")
        if spec.raw:
            values = _values.convert(stored, None)
        elif opened.as_pixels:
            values = opened.as_pixels(stored)
        else:
            white = extremes.require_white("it")
            values = _values.convert(stored, 65535 if extremes.dtype == np.uint16 else white)
        if opened.is_sound and len(channels) > 1:  # mono beside stereo
            values = values.mean(axis=1, keepdims=True).repeat(spec.shape[-1], axis=1)
        identity = _copies.identify_sample(stored) if identify else _copies.NO_IDENTITY
        return _resizing.fit_to_spec(values, spec, opened.spacing), identity


def _read_picture(
    image: Image.Image, spec: SampleSpec, identify: bool
) -> tuple[np.ndarray, Identity]:
    with_alpha = spec.shape[2:] == (4,) and image.mode == "RGBA"
    if not with_alpha and spec.shape[2:] not in ((1,), (3,)):
        raise ValueError(f"an image of 1 or 3 channels, but samples of {spec.shape} are needed")
    _images.turn_upright(image)
    if with_alpha or (spec.raw and _images.is_deep(image)):
        stored = np.atleast_3d(np.asarray(image))
        _values.value_range(stored, "it")
        values = _values.convert(stored, None if spec.raw else 255)
        identity = _copies.identify_sample(stored) if identify else _copies.NO_IDENTITY
        return _resizing.fit_to_spec(values, spec), identity
    plain = _images.to_eight_bits(image)
    pixels = _resizing.pad(scaled := _resizing.scale_image(plain, spec), spec.shape)
    scaled = scaled[:0] if spec.reading.resize == "crop" else scaled  # a part will not do
    source = image if _images.is_deep(image) else plain
    identity = _copies.identify_image(source, scaled) if identify else _copies.NO_IDENTITY
    return pixels.astype("float32") if spec.raw else pixels, identity


@runtime_checkable
class _Loaded(Protocol):
    """What `data.load` returns."""

    image_shape: tuple[int, ...]
    reading: Preprocessing


def read_image(
    file: PathLike | bytes,
    image_shape: keras.Model | _Loaded | Sequence[int],
    *,
    raw_values: bool = False,
) -> np.ndarray:
    """Prepare one image, signal or volume file exactly as a model's training did.

    It is turned upright, laid over white if transparent, converted to grey or RGB, and brought to
    size.

    Args:
        file: A path, the bytes of an image or DICOM file, or the folder of one DICOM series.
        image_shape: The model or the loaded data, which know how their samples were read. Or a
            shape with the channel axis, to which an image or a signal is padded and a volume is
            stretched.
        raw_values: Without a model, keep the stored values. Otherwise they are brought to 8 bits. A
            signal always keeps them.

    Returns:
        uint8 pixels of that shape, or float32 values.
    """
    if isinstance(image_shape, keras.Model):
        task = task_of(image_shape)
        spec = SampleSpec.of(task.image_shape, raw_values or task.raw_values, task.reading)
    elif isinstance(image_shape, _Loaded):
        spec = SampleSpec.of(image_shape.image_shape, raw_values, image_shape.reading)
    else:
        spec = SampleSpec.of(image_shape, raw_values, Preprocessing.usual(image_shape))
    if not isinstance(file, bytes) and os.path.isdir(file):
        slices = filter(_medical.is_dicom, sorted(entry.path for entry in os.scandir(file)))
        if len(series := _medical.group_into_series(list(slices))) != 1:
            raise ValueError(f"{file} holds {len(series)} DICOM series. Name a file or one series.")
        (file,) = series
    return read_sample(file, spec)[0]
