"""What a classifier takes and what its outputs mean, for ours and for a plain Keras one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_capsules import _checks
from keras_capsules._samples import EIGHT_BITS, RANKS, SHAPES

_MOST_CHANNELS = 4

MEASURED = ("calibration", "value_scale")
"""A model's attributes that hold for its present weights alone."""


@dataclass(frozen=True)
class Task:
    image_shape: tuple[int, ...]
    class_names: list[str]
    pixel_range: tuple[float, float]
    multi_label: bool
    raw_values: bool = False  # trained on values as they were stored, and not on 8-bit pixels
    calibration: Sequence[float] | None = None
    value_scale: Sequence[float] | None = None  # of its training samples: see `_value_scale`

    @property
    def num_classes(self) -> int:
        return len(self.class_names)


def numbered(classes: int) -> list[str]:
    return [str(number) for number in range(classes)]


def checked_task(
    input_shape: Any, num_classes: int, class_names: Any, pixel_range: Any, multi_label: Any
) -> Task:
    """From a model's arguments."""
    if not isinstance(input_shape, Sequence) or len(input_shape) not in RANKS:
        raise ValueError(
            f"`input_shape` must be {SHAPES}, without the batch axis; grey "
            f"images have 1 channel, as in (28, 28, 1). Received: {input_shape!r}"
        )
    shape = _checks.wholes("input_shape", input_shape)
    if len(shape) == 2 and shape[0] == shape[1] > _MOST_CHANNELS:
        _checks.doubt(
            f"`input_shape` {shape} is read as signals of {shape[1]} channels. Grey images have "
            f"1 channel, as in {(*shape, 1)}."
        )
    if len(shape) == 3 and shape[0] <= _MOST_CHANNELS < min(shape[1:]):  # such rows do exist
        _checks.doubt(
            f"`input_shape` {shape} looks channels-first, but is read as {shape[0]} row(s) of "
            f"{shape[2]} channels. For images, put the channels last: {(*shape[1:], shape[0])}."
        )
    num_classes = _checks.whole("num_classes", num_classes, minimum=2)
    names = numbered(num_classes) if class_names is None else [str(n) for n in class_names]
    if len(names) != num_classes:
        raise ValueError(
            f"`class_names` must hold {num_classes} names, one for each class. "
            f"Received: {len(names)}"
        )
    bounds = [_checks.number("pixel_range", value, low=-math.inf) for value in pixel_range]
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise ValueError(f"`pixel_range` must be (lowest, highest). Received: {pixel_range!r}")
    return Task(shape, names, (bounds[0], bounds[1]), _checks.flag("multi_label", multi_label))


def describe(model: Any) -> Task:
    """From the model's attributes of these names. A plain Keras classifier may lack any."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected a Keras model. Received: {type(model).__name__}")
    shape = getattr(model, "image_shape", None) or _input_shape(model)
    names = getattr(model, "class_names", None) or numbered(count_classes(model, shape))
    low, high = getattr(model, "pixel_range", EIGHT_BITS)
    multi_label, raw = (getattr(model, name, False) for name in ("multi_label", "raw_values"))
    measured = {name: tuple(getattr(model, name, None) or ()) or None for name in MEASURED}
    return Task(tuple(shape), list(names), (low, high), multi_label, raw, **measured)


def forget_measurements(model: Any) -> None:
    for name in MEASURED:
        setattr(model, name, None)


def _input_shape(model: keras.Model) -> tuple[int, ...]:
    shape = getattr(model, "input_shape", None)
    if not isinstance(shape, tuple) or len(shape) - 1 not in RANKS or None in shape[1:]:
        raise ValueError(
            f"`{model.name}` must take one batch of images of a fixed size, but its input is "
            f"{shape or 'unknown'}. Start it with keras.Input((height, width, channels)), or set "
            "`model.image_shape`."
        )
    return shape[1:]


def count_classes(model: keras.Model, image_shape: Sequence[int]) -> int:
    """This also builds a model that is not built."""
    scores = model.output if hasattr(model, "output") else model(keras.Input(tuple(image_shape)))
    found = [tuple(x.shape) for x in keras.tree.flatten(scores)]
    if isinstance(scores, dict) or [len(s) for s in found] != [2] or (found[0][1] or 0) < 2:
        raise ValueError(
            f"`{model.name}` must return one score for each class, (batch, classes), even for "
            f"two classes. It returns {keras.tree.map_structure(lambda x: str(x.shape), scores)}."
        )
    return int(found[0][1])


def rescale(images: Any, pixel_range: Sequence[float]) -> Any:
    """8-bit pixels in a model's range. Other values go in as they are."""
    low, high = pixel_range
    if (low, high) == EIGHT_BITS or keras.backend.standardize_dtype(images.dtype) != "uint8":
        return images
    pixels = images[:]
    if keras.ops.is_tensor(pixels):
        pixels = keras.ops.cast(pixels, "float32")
    return low + pixels * np.float32((high - low) / 255)
