"""Vector capsules that route within sliding windows."""

from typing import Any

from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.layers._routed import fixed_shape
from keras_capsules.layers._vector import VectorRoutedLayer
from keras_capsules.ops import Windows


@register
class ConvCapsule(VectorRoutedLayer):
    """Routing within sliding windows, with matrices shared over positions.

    Under `routing.Dynamic`, a child's couplings sum to 1 over every window and type that sees it.
    Implementations that normalise inside each window count a child once for each window.

    Input: `(batch, *grid, types, dim)`, with 1 to 3 grid axes of fixed size.
    Output: `(batch, *new_grid, num_types, capsule_dim)`.

    Args:
        num_types: Parents at each position.
        capsule_dim: Numbers in each parent.
        kernel_size, strides, padding: As in a Keras convolution.
        routing: A `routing.Routing` object. By default `routing.Dynamic`.
        routing_iterations, activation, leaky, learn_prior, sharpness, anneal:
            Shorthand for `routing.Dynamic`'s.
        algorithm: `"auto"` takes the routing's fast form, and `"direct"` its plain `call`.
        vote_scale: A constant factor on the kernel, whose initial values make up for it. Below 1
            it slows the kernel's learning, which keeps a sum of many children from saturating.
        normalize: Scale the children as `CapsuleNormalization` does. By default a layer does so
            if the routed layers before it would leave them too short to learn from.
        kernel_initializer, kernel_regularizer: As in Keras.

    >>> ConvCapsule(6, 12, 3, strides=2)(keras.ops.ones((1, 7, 9, 4, 8))).shape
    TensorShape([1, 3, 4, 6, 12])
    """

    _starts_long = True

    _windows: Windows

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
        self.num_types = _checks.integer("num_types", num_types)
        self.capsule_dim = _checks.integer("capsule_dim", capsule_dim)
        self.kernel_size = _checks.integer_or_tuple("kernel_size", kernel_size)
        self.strides = _checks.integer_or_tuple("strides", strides)
        self.padding = _checks.one_of("padding", padding, ("valid", "same"))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        grid = self._output_grid(input_shape[1:-2], self.kernel_size, self.strides, self.padding)
        return (input_shape[0], *grid, self.num_types, self.capsule_dim)

    def build(self, input_shape: Shape) -> None:
        windows = self._make_windows(input_shape, self.kernel_size, self.strides, self.padding)
        self.input_spec = fixed_shape(input_shape)
        shape = (windows.size, self.num_types, input_shape[-1], self.capsule_dim)
        rivals = self.num_types / float((windows.share**2).mean()) ** 0.5
        # Longer than usual: these capsules are the next layer's input, and must not fade.
        self._add_scaled_matrices(shape, windows.size, rivals, length=2.5)
        self._build_routing((windows.size, self.num_types, self.capsule_dim), windows=windows)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        shape = (-1, *self._windows.grid, self.num_types, self.capsule_dim)
        return ops.cast(ops.reshape(self._route(inputs, None, training), shape), self.compute_dtype)

    def _parts(self, inputs: Tensor, mask: Tensor, training: bool) -> dict[str, Tensor]:
        children = self._windows.padded(self._children(inputs, None))
        return {"children": children, "kernel": self._matrices()}
