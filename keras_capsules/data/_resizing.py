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
    """What every sample is brought to."""

    shape: tuple[int, ...]
    raw: bool  # float32 values as they are stored, and not uint8 pixels
    reading: Preprocessing

    @classmethod
    def of(cls, shape: Sequence[int], raw: bool, reading: Preprocessing | None) -> Self:
        """Signals always keep their values, and a model without a reading stretches."""
        return cls(
            tuple(shape), raw or sample_kind_of(shape) == "signal", reading or Preprocessing()
        )


def fitted(sample: np.ndarray, form: SampleSpec, spacing: Sequence[float] = ()) -> np.ndarray:
    """For uint8 pixels or float32 values, and the `spacing` that their file states."""
    *frame, channels = form.shape
    if form.reading.resize == "patch" and sample.shape != form.shape:
        raise ValueError(f"the model takes patches of a scene, of {form.shape}, not {sample.shape}")
    if form.reading.resize == "stretch":
        return stretched(sample, form.shape)
    if form.reading.resize == "crop":
        kept = _within(np.divide(frame, spacing or 1).tolist(), sample.shape[:2])
        return stretched(sample[_middle(sample.shape[:2], kept)], form.shape)
    if len(frame) == 2:
        size = _within(np.multiply(sample.shape[:2], spacing or 1).tolist(), frame)
    else:
        factors = zoom_of(form, spacing)
        kept = [math.ceil(side / by - _ROUNDING) for side, by in zip(frame, factors, strict=True)]
        sample = sample[_middle(sample.shape[:-1], kept)]
        zoomed = (round(side * by) for side, by in zip(sample.shape, factors, strict=False))
        size = [min(max(side, 1), most) for side, most in zip(zoomed, frame, strict=True)]
    return padded(stretched(sample, (*size, channels)), form.shape)


def scaled_image(image: Image.Image, form: SampleSpec) -> np.ndarray:
    """Once it is `padded`, this is `fitted` without a detour through NumPy."""
    *size, channels = form.shape
    if form.reading.resize == "pad":
        size = _within((image.height, image.width), size)
    if form.reading.resize == "crop":
        sides = (image.height, image.width)
        rows, columns = _middle(sides, _within(size, sides))
        image = image.crop((columns.start, rows.start, columns.stop, rows.stop))
    return _scaled(image, (*size, channels))


def zoom_of(form: SampleSpec, spacing: Sequence[float]) -> Sequence[float]:
    """By how much each side of a signal or a volume is resampled."""
    if spacing and form.reading.spacing:
        return [own / wanted for own, wanted in zip(spacing, form.reading.spacing, strict=True)]
    return form.reading.zoom or [1.0] * (len(form.shape) - 1)


def _within(sides: Sequence[float], frame: Sequence[int]) -> list[int]:
    """The largest size of these proportions. A frame that differs only by rounding is filled."""
    scales = sorted(most / side for most, side in zip(frame, sides, strict=True))
    smaller, larger = ([max(round(side * scale), 1) for side in sides] for scale in scales)
    return larger if larger == list(frame) else smaller


def _middle(sides: Sequence[int], kept: Sequence[int]) -> tuple[slice, ...]:
    """Of a signal it is the start, as the time since then may be the class."""
    starts = (max(a - b, 0) // 2 * (len(sides) > 1) for a, b in zip(sides, kept, strict=True))
    return tuple(slice(start, start + size) for start, size in zip(starts, kept, strict=True))


def padded(sample: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """With each channel's median: over a whole signal, and otherwise over the border."""
    if sample.shape == shape:
        return sample
    sides, channels, usual = range(sample.ndim - 1), shape[-1], sample
    if len(sides) > 1:
        usual = np.concatenate([sample.take((0, -1), k).reshape(-1, channels) for k in sides])
    result = np.empty(shape, sample.dtype)
    row = np.sort(usual, axis=0, kind="stable")[len(usual) // 2]
    result.reshape(-1, shape[-2] * channels)[:] = np.tile(row, shape[-2])
    result[_middle(shape[:-1], sample.shape[:-1])] = sample
    return result


def on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _scaled(image: Image.Image, shape: Sequence[int]) -> np.ndarray:
    height, width, channels = shape
    if image.mode != (mode := "L" if channels == 1 else "RGB"):
        image = on_white(image).convert(mode)
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(shape)


def stretched(sample: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """A uint8 or float32 sample in `shape`. Pixels are treated as a file's would be."""
    channels = sample.shape[-1]
    if sample.shape == tuple(shape):
        return sample
    if sample.dtype == np.uint8 and len(shape) == 3:
        if channels == shape[2]:
            planes = map(Image.fromarray, np.moveaxis(sample, 2, 0))
            return np.concatenate([_scaled(plane, (*shape[:2], 1)) for plane in planes], 2)
        if channels in (1, 3, 4) and shape[2] in (1, 3):
            return _scaled(Image.fromarray(sample[..., 0] if channels == 1 else sample), shape)
    return resized(sample, shape)


def resized(sample: np.ndarray, shape: Sequence[int]) -> np.ndarray:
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
