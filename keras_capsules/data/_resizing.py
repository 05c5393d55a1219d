"""Bringing a sample to a model's shape, with its proportions, its rate or its spacing kept."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from keras_capsules.task import Preprocessing, sample_kind_of

GREY = np.array([[0.299], [0.587], [0.114]], "float32")
_ROUNDING = 1e-6


@dataclass(frozen=True)
class SampleSpec:
    """The shape, the type and the preprocessing that every sample is brought to."""

    shape: tuple[int, ...]
    raw: bool  # float32 values as they are stored, and not uint8 pixels
    reading: Preprocessing

    @classmethod
    def of(cls, shape: Sequence[int], raw: bool, reading: Preprocessing | None) -> Self:
        """Make a spec. Signals keep their values, and a model without a reading stretches."""
        raw = raw or sample_kind_of(shape) == "signal"
        return cls(tuple(shape), raw, reading or Preprocessing())


def fit_to_spec(sample: np.ndarray, spec: SampleSpec, spacing: Sequence[float] = ()) -> np.ndarray:
    """Resize, crop and pad uint8 pixels or float32 values, whose file may give their `spacing`."""
    *frame, channels = spec.shape
    if spec.reading.resize == "patch" and sample.shape != spec.shape:
        raise ValueError(f"the model takes patches of a scene, of {spec.shape}, not {sample.shape}")
    if spec.reading.resize == "stretch":
        return _stretch(sample, spec.shape)
    if spec.reading.resize == "crop":
        kept = _size_within(np.divide(frame, spacing or 1).tolist(), sample.shape[:2])
        return _stretch(sample[_centre_slices(sample.shape[:2], kept)], spec.shape)
    if len(frame) == 2:
        size = _size_within(np.multiply(sample.shape[:2], spacing or 1).tolist(), frame)
    else:
        factors = zoom_of(spec, spacing)
        kept = [math.ceil(side / by - _ROUNDING) for side, by in zip(frame, factors, strict=True)]
        sample = sample[_centre_slices(sample.shape[:-1], kept)]
        zoomed = (round(side * by) for side, by in zip(sample.shape, factors, strict=False))
        size = [min(max(side, 1), limit) for side, limit in zip(zoomed, frame, strict=True)]
    return pad(_stretch(sample, (*size, channels)), spec.shape)


def scale_image(image: Image.Image, spec: SampleSpec) -> np.ndarray:
    """Do what `fit_to_spec` does before it pads, but without a detour through NumPy."""
    *size, channels = spec.shape
    if spec.reading.resize == "pad":
        size = _size_within((image.height, image.width), size)
    if spec.reading.resize == "crop":
        sides = (image.height, image.width)
        rows, columns = _centre_slices(sides, _size_within(size, sides))
        image = image.crop((columns.start, rows.start, columns.stop, rows.stop))
    return _resize_image(image, (*size, channels))


def zoom_of(spec: SampleSpec, spacing: Sequence[float]) -> Sequence[float]:
    """Return the factor by which each side of a signal or a volume is resampled."""
    if spacing and spec.reading.spacing:
        return [given / wanted for given, wanted in zip(spacing, spec.reading.spacing, strict=True)]
    return spec.reading.zoom or [1.0] * (len(spec.shape) - 1)


def _size_within(sides: Sequence[float], frame: Sequence[int]) -> list[int]:
    """Return the largest size of these proportions. A frame that differs by rounding is filled."""
    scales = sorted(limit / side for limit, side in zip(frame, sides, strict=True))
    smaller, larger = ([max(round(side * scale), 1) for side in sides] for scale in scales)
    return larger if larger == list(frame) else smaller


def _centre_slices(sides: Sequence[int], kept: Sequence[int]) -> tuple[slice, ...]:
    """Select a sample's centre, or a signal's start, as the time since then may be the class."""
    starts = (max(a - b, 0) // 2 * (len(sides) > 1) for a, b in zip(sides, kept, strict=True))
    return tuple(slice(start, start + size) for start, size in zip(starts, kept, strict=True))


def pad(sample: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Pad with each channel's median: over a whole signal, and otherwise over the border."""
    if sample.shape == shape:
        return sample
    sides, channels, border = range(sample.ndim - 1), shape[-1], sample
    if len(sides) > 1:
        border = np.concatenate([sample.take((0, -1), k).reshape(-1, channels) for k in sides])
    result = np.empty(shape, sample.dtype)
    row = np.sort(border, axis=0, kind="stable")[len(border) // 2]
    result.reshape(-1, shape[-2] * channels)[:] = np.tile(row, shape[-2])
    result[_centre_slices(shape[:-1], sample.shape[:-1])] = sample
    return result


def on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _resize_image(image: Image.Image, shape: Sequence[int]) -> np.ndarray:
    height, width, channels = shape
    if image.mode != (mode := "L" if channels == 1 else "RGB"):
        image = on_white(image).convert(mode)
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(shape)


def _stretch(sample: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Stretch a uint8 or float32 sample to `shape`. Pixels are treated as a file's would be."""
    channels = sample.shape[-1]
    if sample.shape == tuple(shape):
        return sample
    if sample.dtype == np.uint8 and len(shape) == 3:
        if channels == shape[2]:
            planes = map(Image.fromarray, np.moveaxis(sample, 2, 0))
            return np.concatenate([_resize_image(plane, (*shape[:2], 1)) for plane in planes], 2)
        if channels in (1, 3, 4) and shape[2] in (1, 3):
            image = Image.fromarray(sample[..., 0] if channels == 1 else sample)
            return _resize_image(image, shape)
    return resize_linearly(sample, shape)


def resize_linearly(sample: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Stretch each axis linearly, averaging where it shrinks, and change grey to RGB or back."""
    x, channels = sample.astype("float32", copy=False), sample.shape[-1]
    if channels != shape[-1]:
        if len(shape) == 2 or {channels, shape[-1]} != {1, 3}:
            raise ValueError(f"{channels} channel(s) cannot be converted to {shape[-1]}")
        x = np.repeat(x, 3, -1) if channels == 1 else x @ GREY
    for axis, size in enumerate(shape[:-1]):
        if x.shape[axis] != size:
            x = np.moveaxis(x, axis, 0)
            sheet = Image.fromarray(np.ascontiguousarray(x).reshape(len(x), -1))
            sheet = sheet.resize((sheet.width, size), Image.Resampling.BILINEAR)
            x = np.moveaxis(np.asarray(sheet).reshape(size, *x.shape[1:]), 0, axis)
    return np.rint(x).astype("uint8") if sample.dtype == np.uint8 else x
