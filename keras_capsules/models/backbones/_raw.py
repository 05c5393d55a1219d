"""Noticing a pretrained network that comes without its preprocessing."""

from collections.abc import Iterator

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks

_PADDING = (keras.layers.ZeroPadding1D, keras.layers.ZeroPadding2D, keras.layers.ZeroPadding3D)
_CONVOLUTIONS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
_LEAST_PIXEL_VARIANCE = 50  # normalised images have about 1, and those in 0..255 thousands


def warn_if_unprepared(network: keras.layers.Layer) -> None:
    if type(network).__module__.startswith("keras_hub.") or _was_trained_on_small_values(network):
        _checks.warn(
            f"The backbone `{network.name}` gets pixels in 0..255, but probably expects normalised "
            "ones, and would lose much of its accuracy. Get it with `models.load_backbone` or "
            "--backbone by its name, or put its preprocessing in front of it."
        )


def _was_trained_on_small_values(network: keras.layers.Layer) -> bool:
    """The batch normalisation after the first convolution remembers the scale of its input."""
    steps = (x for x in _steps(network) if not isinstance(x, (keras.layers.InputLayer, *_PADDING)))
    first, second = next(steps, None), next(steps, None)
    if not isinstance(first, _CONVOLUTIONS) or not first.built:
        return False
    if not isinstance(second, keras.layers.BatchNormalization) or not second.built:
        return False
    kernel, variance = map(ops.convert_to_numpy, (first.kernel, second.moving_variance))
    trained = (variance != 1).any()
    return bool(trained and variance.sum() < _LEAST_PIXEL_VARIANCE * np.square(kernel).sum())


def _steps(step: keras.Operation) -> Iterator[keras.Operation]:
    if not isinstance(step, keras.Model):
        yield step
        return
    for inner in getattr(step, "operations", step.layers):
        yield from _steps(inner)
