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
from keras_capsules.data.formats._medical import is_dicom as is_dicom
from keras_capsules.data.formats._medical import series_among as series_among
from keras_capsules.data.formats._scan import (
    MAX_BYTES,
    Encoded,
    Scan,
    UnclearKindError,
    UnreadableImageError,
    quietly,
)
from keras_capsules.task import DECODER_VERSION, Preprocessing, sample_kind_of, task_of


class Header(NamedTuple):
    shape: tuple[int, ...]
    deep: bool  # it has more than 8 bits
    measured: bool = False  # its format is one for measurements
    alpha: bool = False  # it is RGB with a fourth channel, which is not in `shape`
    windowed: bool = False  # it says how it is shown in 8 bits
    spacing: tuple[float, ...] = ()
    patient: str = ""
    series: str = ""
    version: int = DECODER_VERSION  # of the decoder that read it


@contextlib.contextmanager
def _opened(file: Encoded, kind: str | None, version: int) -> Iterator[Scan | Image.Image]:
    """`kind` is what the user has stated. Errors within the block get the file's name too."""
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(file, _medical.Series):
                stack.enter_context(quietly())
                found: Scan | Image.Image = _medical.opened_series(file, version)
            elif isinstance(file, bytes):
                found = _by_format(io.BytesIO(file), "", kind, version, stack)
            else:
                stream = stack.enter_context(open(file, "rb"))
                found = _by_format(stream, os.fspath(file), kind, version, stack)
            if isinstance(found, Scan) and math.prod(found.shape) > found.most_values:
                raise ValueError(
                    f"more than {found.most_values:,} values, which would take over "
                    f"{MAX_BYTES / 2**30:g} GiB to decode; scale it down"
                )
            yield found
    except (UnclearKindError, MemoryError):
        raise
    except Exception as error:  # the libraries raise whatever their parsers meet
        raise UnreadableImageError(file, getattr(error, "strerror", None) or str(error)) from None


def _by_format(
    stream: BinaryIO, name: str, kind: str | None, version: int, stack: contextlib.ExitStack
) -> Scan | Image.Image:
    start, ending = stream.read(132), name.lower()
    stream.seek(0)
    dicom, tiff = _medical.has_signature(start), start[:4] in _images.STARTS
    if dicom or tiff or ending.endswith(_medical.NIFTI_SUFFIXES):
        stack.enter_context(quietly())
    elif not ending.endswith(".npy"):  # whose only warnings are ours, on the kind of sample
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # on odd metadata
    if dicom:
        return _medical.opened_dicom(stream, version)
    if tiff:
        return _images.opened_tiff(stream, kind, name) or _images.opened(stream)
    if _images.is_deep_colour_png(start, version):
        return _images.opened_png(stream, start)
    if ending.endswith(_medical.DICOM_SUFFIXES):
        raise ValueError("not a DICOM file")
    if ending.endswith(_medical.NIFTI_SUFFIXES):
        return _medical.opened_nifti(name, version)
    if ending.endswith(".npy") or start.startswith(b"\x93NUMPY"):
        return _numbers.opened_npy(name, kind)
    if ending.endswith(".mat") or start.startswith(b"MATLAB"):
        return _numbers.opened_mat(name, kind)
    if ending.endswith(".wav") or start[8:12] == b"WAVE":
        return _numbers.opened_wav(name)
    if ending.endswith(_numbers.TEXT_SUFFIXES):
        return _numbers.opened_text(name, kind)
    return _images.opened(stream)


def header(file: Encoded, kind: str | None = None, version: int = DECODER_VERSION) -> Header:
    with _opened(file, kind, version) as found:
        if isinstance(found, Image.Image):
            shape, alpha = _images.shape_of(found), found.mode == "RGBA"
            return Header(shape, _images.is_deep(found), alpha=alpha, version=version)
        measured = isinstance(file, bytes) or not os.fspath(file).lower().endswith(".png")
        facts = found.spacing, found.patient, found.series, version
        return Header(found.shape, found.deep, measured, False, bool(found.as_pixels), *facts)


def read_sample(
    file: Encoded, form: SampleSpec, *, identify: bool = False
) -> tuple[np.ndarray, Identity]:
    """Return the sample in this form, and with `identify` what tells it from others in any."""
    kind = sample_kind_of(form.shape)
    with _opened(file, kind, form.reading.version) as found:
        if isinstance(found, Image.Image):
            return _of_image(found, form, identify)
        if len(found.shape) != len(form.shape):
            raise ValueError(f"its shape is {found.shape}, but {kind}s are needed")
        channels = {found.shape[-1], form.shape[-1]}
        if len(channels) > 1 and channels != ({1, 2} if found.is_sound else {1, 3}):
            raise ValueError(
                f"it has {found.shape[-1]} channel(s), but {form.shape[-1]} are needed"
            )
        stored = found.values()
        span = _values.span_of(stored, "it")
        if form.raw:
            values = _values.converted(stored, None)
        elif found.as_pixels:
            values = found.as_pixels(stored)
        else:
            white = _values.white_of(span, "it")
            values = _values.converted(stored, 65535 if span.dtype == np.uint16 else white)
        if found.is_sound and len(channels) > 1:  # mono beside stereo
            values = values.mean(axis=1, keepdims=True).repeat(form.shape[-1], axis=1)
        identity = _copies.of_sample(stored) if identify else _copies.UNREAD
        return _resizing.fitted(values, form, found.spacing), identity


def _of_image(image: Image.Image, form: SampleSpec, identify: bool) -> tuple[np.ndarray, Identity]:
    with_alpha = form.shape[2:] == (4,) and image.mode == "RGBA"
    if not with_alpha and form.shape[2:] not in ((1,), (3,)):
        raise ValueError(f"an image of 1 or 3 channels, but samples of {form.shape} are needed")
    _images.turn_upright(image)
    if with_alpha or (form.raw and _images.is_deep(image)):
        stored = np.atleast_3d(np.asarray(image))
        _values.span_of(stored, "it")
        values = _values.converted(stored, None if form.raw else 255)
        return _resizing.fitted(values, form), _copies.of_sample(
            stored
        ) if identify else _copies.UNREAD
    plain = _images.in_eight_bits(image)
    pixels = _resizing.padded(scaled := _resizing.scaled_image(plain, form), form.shape)
    scaled = scaled[:0] if form.reading.resize == "crop" else scaled  # a part will not do
    source = image if _images.is_deep(image) else plain
    identity = _copies.of_image(source, scaled) if identify else _copies.UNREAD
    return pixels.astype("float32") if form.raw else pixels, identity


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
        form = SampleSpec.of(task.image_shape, raw_values or task.raw_values, task.reading)
    elif isinstance(image_shape, _Loaded):
        form = SampleSpec.of(image_shape.image_shape, raw_values, image_shape.reading)
    else:
        form = SampleSpec.of(image_shape, raw_values, Preprocessing.usual(image_shape))
    if not isinstance(file, bytes) and os.path.isdir(file):
        slices = filter(_medical.is_dicom, sorted(entry.path for entry in os.scandir(file)))
        if len(found := _medical.series_among(list(slices))) != 1:
            raise ValueError(f"{file} holds {len(found)} DICOM series. Name a file or one series.")
        (file,) = found
    return read_sample(file, form)[0]
