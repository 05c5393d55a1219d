"""STM-CapsNet's attention over convolutional features."""

import math
from typing import Any

from keras import ops

from keras_capsules import _checks, kernels
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.layers._base import KernelLayer
from keras_capsules.ops import upcast


@register
class SAttention(KernelLayer):
    """S-Attention, as this project reads Wen, Xue and Ji (2023).

        y = x + x · sigmoid(excite(relu(squeeze(mean over the grid of x))) + conv1x1(x))

    The first term of the gate weighs channels and the second weighs positions.

    Input and output: `(batch, *grid, channels)`.

    Args:
        reduction: The squeeze step keeps one channel in this many.
        algorithm: `"auto"` takes a CPU kernel where one applies, and `"direct"` ordinary ops.
        kernel_initializer, kernel_regularizer: As in Keras, for all three kernels.

    >>> SAttention()(keras.ops.ones((1, 6, 5, 32))).shape
    TensorShape([1, 6, 5, 32])
    """

    def __init__(self, *, reduction: int = 8, algorithm: str = "auto", **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.reduction = _checks.integer("reduction", reduction)
        self.algorithm = _checks.one_of("algorithm", algorithm, ("auto", "direct"))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) < 3 or input_shape[-1] is None:
            raise self._shape_error("takes features (batch, *grid, channels)", input_shape)
        channels = input_shape[-1]
        hidden = max(channels // self.reduction, 1)
        self.squeeze_kernel = self._add_kernel((channels, hidden), channels**-0.5, "squeeze_kernel")
        self.squeeze_bias = self._add_bias(hidden, "squeeze_bias")
        self.excite_kernel = self._add_kernel((hidden, channels), hidden**-0.5, "excite_kernel")
        self.excite_bias = self._add_bias(channels, "excite_bias")
        self.spatial_kernel = self._add_kernel((channels, 1), channels**-0.5, "spatial_kernel")

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        self._record(inputs)
        x = self._flatten_grid(inputs)
        if self.algorithm == "auto" and kernels.can_gate(x, training):
            y = kernels.gated(
                x, self._channel_logits(x), ops.convert_to_tensor(self.spatial_kernel)
            )
        else:
            y = x * (1 + self._gate(x))
        y = ops.reshape(y, ops.shape(inputs))
        if self.compute_dtype == "float16":
            y = ops.clip(y, -65504.0, 65504.0)
        return ops.cast(y, self.compute_dtype)

    def gate(self, inputs: Tensor) -> Tensor:
        """Return the sigmoid in the formula, in the input's shape.

        Args:
            inputs: Features, as the layer takes them.
        """
        return ops.reshape(self._gate(self._flatten_grid(inputs)), ops.shape(inputs))

    def _flatten_grid(self, inputs: Tensor) -> Tensor:
        shape = ops.shape(inputs)
        x = ops.cast(upcast(inputs), self.variable_dtype)
        return ops.reshape(x, (-1, math.prod(shape[1:-1]), shape[-1]))

    def _channel_logits(self, x: Tensor) -> Tensor:
        hidden = ops.relu(ops.matmul(ops.mean(x, axis=1), self.squeeze_kernel) + self.squeeze_bias)
        return ops.matmul(hidden, self.excite_kernel) + self.excite_bias

    def _gate(self, x: Tensor) -> Tensor:
        by_channel = ops.expand_dims(self._channel_logits(x), 1)
        return ops.sigmoid(by_channel + ops.matmul(x, self.spatial_kernel))
