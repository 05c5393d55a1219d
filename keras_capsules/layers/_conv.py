"""Vector capsules that route within sliding windows."""

from typing import Any

from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.layers._base import RoutingLayer
from keras_capsules.ops._routing import Routed, cast_votes, route_votes
from keras_capsules.ops._squash import bound_samples


@register
class ConvCapsule(RoutingLayer):
    """Dynamic routing within sliding windows, with matrices shared over positions.

    A child's couplings sum to 1 over every window and type that sees it. Implementations that
    normalise inside each window count a child once for each window.

    Input: `(batch, *grid, types, dim)`, with 1 to 3 grid axes of fixed size.
    Output: `(batch, *new_grid, num_types, capsule_dim)`.

    Args:
        num_types: Parents at each position.
        capsule_dim: Numbers in each parent.
        kernel_size, strides, padding: As in a Keras convolution.
        routing_iterations, activation, leaky: As in `ops.dynamic_routing`.
        learn_prior: Learn the routing logits' start, one for each matrix.
        vote_scale: A constant factor on the kernel, whose initial values make up for it. Below 1
            it slows the kernel's learning, which keeps a sum of many children from saturating.
        kernel_initializer, kernel_regularizer: As in Keras.

    >>> ConvCapsule(6, 12, 3, strides=2)(keras.ops.ones((1, 7, 9, 4, 8))).shape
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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_types = _checks.whole("num_types", num_types)
        self.capsule_dim = _checks.whole("capsule_dim", capsule_dim)
        self.kernel_size = _checks.extent("kernel_size", kernel_size)
        self.strides = _checks.extent("strides", strides)
        self.padding = _checks.choice("padding", padding, ("valid", "same"))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        grid = self._output_grid(input_shape[1:-2], self.kernel_size, self.strides, self.padding)
        return (input_shape[0], *grid, self.num_types, self.capsule_dim)

    def build(self, input_shape: Shape) -> None:
        self._windows = self._make_windows(
            input_shape, self.kernel_size, self.strides, self.padding
        )
        shape = (self._windows.size, self.num_types, input_shape[-1], self.capsule_dim)
        rivals = self.num_types / float((self._windows.share**2).mean()) ** 0.5
        # Longer than usual: these capsules are the next layer's input, and must not fade.
        self._add_routing_weights(shape, self._windows.size, rivals, length=2.5)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        shape = (-1, *self._windows.grid, self.num_types, self.capsule_dim)
        return ops.cast(ops.reshape(self._route(inputs, training)[0], shape), self.compute_dtype)

    def couplings(self, inputs: Tensor) -> Tensor:
        """The last couplings, `(batch, *new_grid, window positions · types, num_types)`."""
        inputs = ops.convert_to_tensor(inputs)
        if not self.built:
            self.build(tuple(inputs.shape))
        couplings = ops.swapaxes(self._route(inputs, False)[1](), 2, 3)
        return ops.reshape(couplings, (-1, *self._windows.grid, *self.kernel.shape[:2]))

    def _route(self, inputs: Tensor, training: bool) -> Routed:
        windows = self._windows
        children = windows.gather(ops.cast(bound_samples(inputs), self.variable_dtype))
        children = ops.reshape(children, (-1, windows.size, inputs.shape[-1]))
        votes = cast_votes(children, self._matrices())
        shape = (-1, windows.count, self.num_types, windows.size, self.capsule_dim)
        return route_votes(ops.reshape(votes, shape), self._routing(training), windows)
