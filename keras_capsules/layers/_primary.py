"""The layer that turns convolutional features into vector capsules."""

import math
from typing import Any

from keras import ops

from keras_capsules import _checks, kernels
from keras_capsules._backend import Shape, Tensor, is_exporting, on_cpu, register
from keras_capsules.layers._base import KernelLayer, SlidingWindowLayer
from keras_capsules.ops import (
    Activation,
    activation_function,
    checked_activation,
    direct_conv,
    upcast,
)
from keras_capsules.ops.fast import break_even_batch


@register
class PrimaryCapsule(SlidingWindowLayer, KernelLayer):
    """A convolution whose channels are read as capsules (Sabour, Frosst and Hinton, 2017).

        u = squash(reshape(conv(x) + bias))

    Input: `(batch, *grid, channels)`, with 1 to 3 grid axes.
    Output: `(batch, *new_grid, num_types, capsule_dim)`.

    Args:
        num_types: Capsules at each position.
        capsule_dim: Numbers in each capsule.
        kernel_size, strides, padding, dilation_rate: As in a Keras convolution.
        activation: `"squash"`, `"e_squash"`, None, or your own function along the last axis.
        use_bias: As in Keras.
        algorithm: `"direct"` is the backend's convolution. `"transform"` computes the same
            function of the same weights with far fewer multiplications, on a fixed 2-D grid
            without dilation. `"auto"` chooses from shape, batch size and device.
        kernel_initializer, kernel_regularizer: As in Keras.

    >>> PrimaryCapsule(4, 8, 3, strides=2)(keras.ops.ones((1, 9, 7, 5))).shape
    TensorShape([1, 4, 3, 4, 8])
    """

    def __init__(
        self,
        num_types: int,
        capsule_dim: int,
        kernel_size: int | tuple[int, ...],
        *,
        strides: int | tuple[int, ...] = 1,
        padding: str = "valid",
        dilation_rate: int | tuple[int, ...] = 1,
        activation: str | Activation | None = "squash",
        use_bias: bool = True,
        algorithm: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.num_types = _checks.integer("num_types", num_types)
        self.capsule_dim = _checks.integer("capsule_dim", capsule_dim)
        self._set_window(kernel_size, strides, padding, dilation_rate)
        self.activation = checked_activation(activation)
        self.use_bias = _checks.boolean("use_bias", use_bias)
        self.algorithm = _checks.one_of("algorithm", algorithm, ("auto", "direct", "transform"))
        self.supports_masking = self.kernel_size == self.strides == 1

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if not 3 <= len(input_shape) <= 5 or input_shape[-1] is None:
            raise self._shape_error(
                "takes features (batch, *grid, channels) with 1 to 3 grid axes", input_shape
            )
        grid = self._output_grid(input_shape[1:-1])
        return (input_shape[0], *grid, self.num_types, self.capsule_dim)

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)
        rank = len(input_shape) - 2
        self._rates = self._dilation(rank)
        is_plain_2d = self._rates == (1, 1) and None not in input_shape[1:]
        if self.algorithm == "transform" and not is_plain_2d:
            raise self._shape_error(
                'needs a fixed 2-D grid and no dilation for algorithm="transform": use "auto"',
                input_shape,
            )
        taps, self._steps = self._window(rank)
        window, filters = (*taps, input_shape[-1]), self.num_types * self.capsule_dim
        # Features of ordinary size then give capsules of length near 1 before the squash.
        deviation = math.sqrt(4 / (math.prod(window) * self.capsule_dim))
        self.kernel = self._add_kernel((*window, filters), deviation)
        self.bias = self._add_bias(filters) if self.use_bias else None

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        features = self._convolve(inputs, training)
        if self.use_bias:
            features = features + self.bias
        shape = (-1, *ops.shape(features)[1:-1], self.num_types, self.capsule_dim)
        capsules = ops.reshape(features, shape)
        if self.algorithm == "direct":
            capsules = activation_function(self.activation)(capsules)
        else:
            capsules = kernels.squash(capsules, self.activation, training)
        return ops.cast(capsules, self.compute_dtype)

    def _convolve(self, x: Tensor, training: bool) -> Tensor:
        def direct() -> Tensor:
            features = ops.cast(x, self.compute_dtype)
            if self.compute_dtype == "float16":
                features = ops.cast(upcast(features), "float16")
            kernel = ops.cast(self.kernel, self.compute_dtype)
            settings = (kernel, self._steps, self.padding, self._rates)
            return upcast(
                kernels.convolve_padding_batch(
                    lambda x: direct_conv(x, *settings), features, training
                )
            )

        def transform() -> Tensor:  # in float32: half precision would not survive the transforms
            features = ops.cast(upcast(x), self.variable_dtype)
            kernel = ops.convert_to_tensor(self.kernel)
            return kernels.convolve(features, kernel, self._steps, self.padding, training)

        if self.algorithm == "direct" or is_exporting() or max(self._rates) > 1:
            return direct()
        if self.algorithm == "transform":
            return transform()
        grid = tuple(x.shape[1:-1])
        if len(grid) != 2 or not all(isinstance(size, int) for size in grid) or not on_cpu():
            return direct()
        weights = ops.convert_to_tensor(self.kernel)
        if training and kernels.is_convolution_faster(x, weights, self._steps, self.padding):
            return transform()
        # Without the kernels, the transform runs in ordinary ops and pays only for larger batches.
        break_even = break_even_batch(grid, tuple(self.kernel.shape), self._steps, self.padding)
        if break_even == math.inf:
            return direct()
        if isinstance(x.shape[0], int):
            return transform() if x.shape[0] >= break_even else direct()
        if training:  # Batches are seldom tiny, and a branch would slow the backward pass.
            return transform()
        is_faster = ops.shape(x)[0] >= math.ceil(break_even)
        if kernels.single_sample_is_slow(training):
            is_faster = ops.logical_or(is_faster, ops.equal(ops.shape(x)[0], 1))
        return ops.cond(is_faster, transform, direct)
