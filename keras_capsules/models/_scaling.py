"""A model's first layer, which brings its input to a scale that a network can learn from."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_capsules import _compat
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.layers import Layer
from keras_capsules.task import sample_kind_of

_PIXEL_LIMIT = 32.0  # in pixel ranges: no image lies beyond, and float16 cannot overflow
_DECODED_DEVIATIONS = 8.0  # what a decoder's 0..1 spans of a signal
_REMEMBERED_BATCHES = 100.0


@register
class PixelScaling(Layer):
    """Bring pixels from `pixel_range` to 0..`scale`, or standardise each image.

    Every use of a classifier's layers passes through here, so this is also where a classifier
    learns that it is trained as part of another model.
    """

    def __init__(
        self,
        *,
        pixel_range: tuple[float, float],
        standardize: bool = False,
        scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.pixel_range = pixel_range
        self.standardize = standardize
        self.scale = scale
        self.warning_if_wrapped: str | None = None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        learning = training and self.trainable
        if learning and self.warning_if_wrapped:
            outermost = _compat.outermost_layer()
            if self not in (outermost, getattr(outermost, "_scaling", None)):
                warnings.warn(self.warning_if_wrapped, stacklevel=1)
        x = self._scaled(ops.cast(inputs, "float32"), learning)
        if self.standardize:
            axes = tuple(range(1, len(x.shape)))
            x = x - ops.mean(x, axis=axes, keepdims=True)
            x = x * ops.rsqrt(ops.mean(ops.square(x), axis=axes, keepdims=True) + 1e-4)
        return x if self.scale == 1 else x * self.scale

    def _scaled(self, x: Tensor, learning: bool) -> Tensor:
        return self.to_unit(x)

    def to_unit(self, x: Tensor) -> Tensor:
        """Return the input as a decoder should give it, in about 0..1."""
        low, high = self.pixel_range
        return ops.clip((x - low) * (1 / (high - low)), -_PIXEL_LIMIT, _PIXEL_LIMIT)

    def from_unit(self, x: Tensor) -> Tensor:
        low, high = self.pixel_range
        return low + (high - low) * x


@register
class SignalScaling(PixelScaling):
    """Give each channel zero mean and unit variance over the batches that training has seen.

    Sensors differ in their units by many orders of magnitude, so no one range would do. Unlike
    batch normalisation, this is right from the first batch on, and the same in inference.
    """

    def build(self, input_shape: Shape) -> None:
        def statistic(name: str, shape: Shape, initializer: str) -> keras.Variable:
            return self.add_weight(
                name=name, shape=shape, initializer=initializer, trainable=False, aggregation="mean"
            )

        self.mean = statistic("mean", (input_shape[-1],), "zeros")
        self.variance = statistic("variance", (input_shape[-1],), "ones")
        self.batches = statistic("batches", (), "zeros")

    def _scaled(self, x: Tensor, learning: bool) -> Tensor:
        mean, variance = ops.convert_to_tensor(self.mean), ops.convert_to_tensor(self.variance)
        if learning:
            batches = ops.minimum(self.batches + 1, _REMEMBERED_BATCHES)
            new, old = 1 / batches, 1 - 1 / batches
            mean = ops.stop_gradient(old * mean + new * ops.mean(x, axis=(0, 1)))
            seen = ops.mean(ops.square(x - mean), axis=(0, 1))
            variance = ops.stop_gradient(old * variance + new * seen)
            self.mean.assign(mean)
            self.variance.assign(variance)
            self.batches.assign(batches)
        return (x - mean) / _deviation(mean, variance)

    def to_unit(self, x: Tensor) -> Tensor:
        return 0.5 + self._scaled(x, False) / _DECODED_DEVIATIONS

    def from_unit(self, x: Tensor) -> Tensor:
        return self.mean + (x - 0.5) * _DECODED_DEVIATIONS * _deviation(self.mean, self.variance)


def _deviation(mean: Tensor, variance: Tensor) -> Tensor:
    """Return the standard deviation. A channel that varies by rounding alone keeps its scale."""
    deviation = ops.sqrt(variance)
    return ops.where(deviation > 1e-5 * ops.abs(mean), deviation, ops.maximum(ops.abs(mean), 1.0))


def scaling_for(
    shape: Sequence[int], pixel_range: tuple[float, float], standardize: bool, scale: float
) -> PixelScaling:
    kind = SignalScaling if sample_kind_of(shape) == "signal" else PixelScaling
    return kind(pixel_range=pixel_range, standardize=standardize, scale=scale, name="pixel_scaling")
