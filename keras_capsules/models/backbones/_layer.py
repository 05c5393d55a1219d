"""The layer that holds a pretrained network together with its preprocessing."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks, _compat, _config, _migrate
from keras_capsules._backend import Shape, Tensor, register

_PADDING = (keras.layers.ZeroPadding1D, keras.layers.ZeroPadding2D, keras.layers.ZeroPadding3D)
_CONVOLUTIONS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
_MIN_PIXEL_VARIANCE = 50  # normalised images have about 1, and those in 0..255 thousands


@register
class Backbone(keras.layers.Layer):
    """Turns pixels in 0..255 into a network's feature map. Its batch normalisation never trains.

    Args:
        network: A Keras model of a fixed input shape, to which images are resized.
        mixing: `(channels, the network's channels)`. Each pixel is multiplied by this matrix,
            which scales, reorders and repeats channels in one step.
        offset: Added to each of the network's channels.
    """

    def __init__(
        self,
        network: keras.Model,
        mixing: Sequence[Sequence[float]],
        offset: Sequence[float],
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.network = network
        self.mixing = tuple(tuple(map(float, row)) for row in mixing)
        self.offset = tuple(map(float, offset))
        self._set_trainable(self.trainable)  # on TensorFlow, assigning an equal value does nothing
        self.built = True

    @property
    def trainable(self) -> bool:
        return bool(super().trainable)

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self._set_trainable(value)

    def _set_trainable(self, value: bool) -> None:
        for layer in _compat.all_layers(self):
            learns = value and not isinstance(layer, keras.layers.BatchNormalization)
            keras.layers.Layer.trainable.fset(layer, learns)

    def set_weights(self, weights: Sequence[Tensor]) -> None:
        super().set_weights(weights)
        _compat.refresh_normalizations(self)

    def compute_output_spec(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        features = self.network.outputs[0]
        return keras.KerasTensor((inputs.shape[0], *features.shape[1:]), features.dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *self.network.output_shape[1:])

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        x, size = ops.cast(inputs, "float32"), self.network.input_shape[1:-1]
        if tuple(x.shape[1:-1]) != size:
            x = ops.image.resize(x, size, data_format="channels_last")
        mixing, offset = (ops.convert_to_tensor(v, "float32") for v in (self.mixing, self.offset))
        x = ops.matmul(x, mixing) + offset
        return self.network(x, training=bool(training and self.trainable))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "network": _config.serialize(self.network),
            "mixing": [list(row) for row in self.mixing],
            "offset": list(self.offset),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = _migrate.without_samples(config)
        return cls(**{**config, "network": _config.deserialize(config["network"])})


def backbone_of(model: keras.Model) -> Backbone | None:
    return next((x for x in _compat.all_layers(model) if isinstance(x, Backbone)), None)


def warn_if_preprocessing_is_missing(network: keras.layers.Layer) -> None:
    if type(network).__module__.startswith("keras_hub.") or _was_trained_on_small_values(network):
        _checks.warn(
            f"The backbone `{network.name}` gets pixels in 0..255, but probably expects normalised "
            "ones, and would lose much of its accuracy. Get it with `models.load_backbone` or "
            "--backbone by its name, or put its preprocessing in front of it."
        )


def _was_trained_on_small_values(network: keras.layers.Layer) -> bool:
    """Judge by the first batch normalisation, which remembers the scale of the network's input."""
    steps = (
        x
        for x in _flat_operations(network)
        if not isinstance(x, (keras.layers.InputLayer, *_PADDING))
    )
    first, second = next(steps, None), next(steps, None)
    if not isinstance(first, _CONVOLUTIONS) or not first.built:
        return False
    if not isinstance(second, keras.layers.BatchNormalization) or not second.built:
        return False
    kernel, variance = map(ops.convert_to_numpy, (first.kernel, second.moving_variance))
    trained = (variance != 1).any()
    return bool(trained and variance.sum() < _MIN_PIXEL_VARIANCE * np.square(kernel).sum())


def _flat_operations(step: keras.Operation) -> Iterator[keras.Operation]:
    if not isinstance(step, keras.Model):
        yield step
        return
    for inner in getattr(step, "operations", step.layers):
        yield from _flat_operations(inner)
