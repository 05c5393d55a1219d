"""The features of a trained classifier, to start another on other classes."""

from typing import Any

import keras

from keras_capsules import _compat
from keras_capsules._backend import Tensor
from keras_capsules.layers import Layer
from keras_capsules.models._scaling import PixelScaling
from keras_capsules.task import task_of


def without_head(model: keras.Model) -> tuple[keras.Model, float, float]:
    """The layers up to the last feature map before any capsules, with their scale and offset."""
    task = task_of(model)
    pixels = keras.Input(task.image_shape)
    features = _last_map(model, pixels)
    if not (network := keras.Model(pixels, features, name="features")).trainable_weights:
        raise ValueError(
            f"`{model.name}` has no ordinary convolution before its head, so it cannot be a "
            "backbone."
        )
    scales_itself = any(isinstance(layer, PixelScaling) for layer in model.layers)
    low, high = (0, 1) if scales_itself else task.pixel_range
    return network, (high - low) / 255, low


def _last_map(model: keras.Model, x: Tensor) -> Tensor:
    calls = []

    def record(step: keras.Operation, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(step, PixelScaling):  # the new classifier measures its own data
            step = PixelScaling(pixel_range=(0, 1), standardize=step.standardize, scale=step.scale)
        calls.append((step, args, result := step(*args, **kwargs)))
        return result

    if isinstance(model, keras.Sequential):
        result = x
        for layer in model.layers:
            result = record(layer, result)
    else:
        graph = keras.Model(model.input, model.output)  # a classifier refuses to be cloned
        keras.models.clone_model(graph, x, clone_function=lambda step: step, call_function=record)
    for step, args, result in calls:
        is_map = len(getattr(result, "shape", ())) == len(x.shape)
        if isinstance(step, keras.Model) and (_has_capsules(step) or not is_map):
            return _last_map(step, args[0])
        if _has_capsules(step):
            break
        x = result if is_map else x
    return x


def _has_capsules(step: keras.Operation) -> bool:
    inner = _compat.all_layers(step) if isinstance(step, keras.layers.Layer) else []
    return any(isinstance(x, Layer) and not isinstance(x, PixelScaling) for x in inner)
