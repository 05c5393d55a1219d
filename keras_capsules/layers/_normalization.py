"""The normalisation that lets routed layers be stacked."""

from typing import Any

import keras
from keras import ops

from keras_capsules import _compat
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.layers._base import Layer
from keras_capsules.layers._matrix import ConvMatrixCapsule, PrimaryMatrixCapsule
from keras_capsules.ops import normalize_samples


@register
class CapsuleNormalization(Layer):
    """Scale each sample's vector capsules together, to a root-mean-square length of 1.

        u_i / sqrt(mean over i of |u_i|²)

    A squash squares a short capsule's length, so after two routed layers the scores and their
    gradients vanish. Routed layers in a stack prevent that by doing this to their own input. It
    keeps the capsules' directions and the ratios of their lengths, has no weights, and does not
    look at other samples.

    Input and output: `(batch, *grid, types, dim)` or `(batch, steps, dim)`. Masked capsules do
    not count, and become zero.

    >>> CapsuleNormalization()(keras.ops.array([[[0.0, 0.25], [0.25, 0.0]]])).numpy()
    array([[[0., 1.],
            [1., 0.]]], dtype=float32)
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_masking = True

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) < 3:
            raise self._shape_error(
                "takes capsules (batch, *grid, types, dim) or (batch, steps, dim)", input_shape
            )
        return input_shape

    def compute_output_spec(self, inputs: Tensor, *args: object, **kwargs: Any) -> Tensor:
        if isinstance(_compat.source_of(inputs), PrimaryMatrixCapsule | ConvMatrixCapsule):
            raise self._shape_error(
                "is for vector capsules. Matrix capsules do not shrink: leave it out", inputs.shape
            )
        _compat.keep_recurrent_mask(inputs)
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), self.compute_dtype)

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)

    def call(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        return ops.cast(normalize_samples(inputs, mask), self.compute_dtype)
