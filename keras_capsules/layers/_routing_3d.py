"""The layer in which DeepCaps routes."""

import math
from typing import Any

from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.layers._base import KernelLayer, SlidingWindowLayer
from keras_capsules.ops import (
    Activation,
    checked_activation,
    clip_sample_norms,
    direct_conv,
    dynamic_routing,
)


@register
class ConvCapsule3D(SlidingWindowLayer, KernelLayer):
    """The 3-D routing of DeepCaps (Rajasegaran and others, 2019).

        û_i = conv(u_i);   c_i = softmax over positions and parent types of b_i
        v = squash(Σ_i c_i û_i + bias);   b_i += û_i · v

    Here i is a child type, and all types share one convolution. A whole window casts one vote, so
    there are far fewer votes than in `ConvCapsule`. The name counts the softmax's axes on an image.

    Input: `(batch, *grid, types, dim)`, with 1 to 3 grid axes, whose size may be None.
    Output: `(batch, *new_grid, num_types, capsule_dim)`.

    Args:
        num_types: Parents at each position.
        capsule_dim: Numbers in each parent.
        kernel_size, strides, padding, dilation_rate: As in a Keras convolution.
        routing_iterations, activation: As in `ops.dynamic_routing`.
        kernel_initializer, kernel_regularizer: As in Keras.

    >>> ConvCapsule3D(6, 12, 3, strides=2)(keras.ops.ones((1, 7, 9, 4, 8))).shape
    TensorShape([1, 3, 4, 6, 12])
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
        routing_iterations: int = 3,
        activation: str | Activation | None = "squash",
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.num_types = _checks.integer("num_types", num_types)
        self.capsule_dim = _checks.integer("capsule_dim", capsule_dim)
        self._set_window(kernel_size, strides, padding, dilation_rate)
        self.routing_iterations = _checks.integer("routing_iterations", routing_iterations)
        self.activation = checked_activation(activation)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._check_grid(input_shape)
        grid = self._output_grid(input_shape[1:-2])
        return (input_shape[0], *grid, self.num_types, self.capsule_dim)

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)
        rank = len(input_shape) - 3
        (taps, self._steps), self._rates = self._window(rank), self._dilation(rank)
        window, filters = (*taps, input_shape[-1]), self.num_types * self.capsule_dim
        self.kernel = self._add_kernel((*window, filters), math.sqrt(2 / math.prod(window)))
        self.bias = self._add_bias(filters)

    def call(self, inputs: Tensor) -> Tensor:
        children = ops.cast(clip_sample_norms(inputs), self.variable_dtype)
        *grid, types, dim = ops.shape(children)[1:]
        children = ops.swapaxes(ops.reshape(children, (-1, math.prod(grid), types, dim)), 1, 2)
        votes = direct_conv(
            ops.reshape(children, (-1, *grid, dim)),
            ops.convert_to_tensor(self.kernel),
            self._steps,
            self.padding,
            self._rates,
        )
        grid = self._output_grid(grid)
        positions = math.prod(grid)
        bias = ops.tile(ops.reshape(self.bias, (self.num_types, self.capsule_dim)), (positions, 1))
        parents = dynamic_routing(
            ops.reshape(votes, (-1, types, positions * self.num_types, self.capsule_dim)),
            iterations=self.routing_iterations,
            activation=self.activation,
            bias=bias,
        )
        shape = (-1, *grid, self.num_types, self.capsule_dim)
        return ops.cast(ops.reshape(parents, shape), self.compute_dtype)
