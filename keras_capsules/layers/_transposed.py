"""Vector capsules that route to a finer grid."""

import math
from typing import Any

import numpy as np
from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.layers._routed import fixed_shape
from keras_capsules.layers._vector import VectorRoutedLayer
from keras_capsules.ops import Windows


@register
class ConvCapsuleTranspose(VectorRoutedLayer):
    """The transpose of `ConvCapsule`, which enlarges the grid (LaLonde and Bagci, 2018).

        v = routing(û),   û = u[p, i] · kernel[t, i, j]  for the parent j at p · strides + t

    Under `routing.Dynamic`, a child's couplings sum to 1 over every parent that it votes for. That
    includes those that `padding="same"` then cuts off. The parents within one stride have the same
    children, so a routing gets them as the types of one window.

    Input: `(batch, *grid, types, dim)`, with 1 to 3 grid axes of fixed size.
    Output: `(batch, *new_grid, num_types, capsule_dim)`.

    Args:
        num_types: Parents at each position.
        capsule_dim: Numbers in each parent.
        kernel_size: Best a multiple of the strides, so that all parents have equally many children.
            Any other is filled up to one with matrices of zeros.
        strides, padding: As in a Keras transposed convolution. With `"same"`, each side is
            multiplied by its stride.
        routing, routing_iterations, activation, leaky, learn_prior, sharpness, anneal, algorithm,
            vote_scale, normalize, kernel_initializer, kernel_regularizer: As in `ConvCapsule`.

    >>> ConvCapsuleTranspose(4, 8, 4, strides=2)(keras.ops.ones((1, 3, 5, 2, 6))).shape
    TensorShape([1, 8, 12, 4, 8])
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

    def _sizes(self, input_shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        """The kernel's size and the stride, along each axis."""
        self._check_grid(input_shape)
        rank = len(input_shape) - 3
        taps = np.array(_checks.per_axis("kernel_size", self.kernel_size, rank))
        steps = np.array(_checks.per_axis("strides", self.strides, rank))
        if (taps < steps).any():
            raise ValueError(
                f"`kernel_size` must be at least the `strides` {self.strides}, or some parents "
                f"would have no children. Received: {self.kernel_size}"
            )
        return taps, steps

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        taps, steps = self._sizes(input_shape)
        grid = steps * input_shape[1:-2] + (taps - steps) * (self.padding == "valid")
        return (input_shape[0], *grid.tolist(), self.num_types, self.capsule_dim)

    def build(self, input_shape: Shape) -> None:
        (taps, steps), (types, dim) = self._sizes(input_shape), input_shape[-2:]
        self.input_spec = fixed_shape(input_shape)
        cells = -(-taps // steps)  # along each side of a window
        self._steps, self._reach = tuple(steps.tolist()), tuple((cells - 1).tolist())
        starts = (taps - steps) // 2 * (self.padding == "same")
        ends = starts + self.compute_output_shape(input_shape)[1:-2]
        self._kept = tuple(map(slice, starts.tolist(), ends.tolist()))
        self._taps = _taps_of_windows(taps, steps, cells)

        padded = (2 * (cells - 1) + input_shape[1:-2]).tolist()
        windows = Windows(padded, types, cells.tolist(), [1] * len(padded), "valid")
        shape = (int(taps.prod()) * types, self.num_types, dim, self.capsule_dim)
        rivals = self._taps.size * self.num_types
        self._add_scaled_matrices(shape, shape[0] / int(steps.prod()), rivals, length=2.5)
        parents = int(steps.prod()) * self.num_types
        self._build_routing((windows.size, parents, self.capsule_dim), windows=windows)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        x, grid, steps = self._route(inputs, None, training), self._windows.grid, self._steps
        depth = self.num_types * self.capsule_dim
        for axis in range(len(grid) - 1):  # one at a time, as TFLite transposes few axes
            later = math.prod(grid[axis + 1 :]), steps[axis], math.prod(steps[axis + 1 :]) * depth
            x = ops.swapaxes(ops.reshape(x, (-1, *later)), 1, 2)
        x = ops.reshape(x, (-1, *np.multiply(grid, steps).tolist(), depth))[:, *self._kept]
        shape = (-1, *x.shape[1:-1], self.num_types, self.capsule_dim)
        return ops.cast(ops.reshape(x, shape), self.compute_dtype)

    def _parts(self, inputs: Tensor, mask: Tensor, training: bool) -> dict[str, Tensor]:
        children = self._children(inputs, None)
        *grid, types, dim = children.shape[1:]
        margins = [(0, 0), *((reach, reach) for reach in self._reach), (0, 0)]
        padded = ops.pad(ops.reshape(children, (-1, *grid, types * dim)), margins)
        by_tap = ops.reshape(self._matrices(), (-1, types, math.prod(self.kernel.shape[1:])))
        matrices = ops.take(ops.pad(by_tap, [(0, 1), (0, 0), (0, 0)]), self._taps, axis=0)
        shape = (self._windows.size, -1, dim, self.capsule_dim)
        return {
            "children": ops.reshape(padded, (-1, math.prod(padded.shape[1:-1]) * types, dim)),
            "kernel": ops.reshape(ops.swapaxes(matrices, 1, 2), shape),
        }


def _taps_of_windows(taps: np.ndarray, steps: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """The kernel's tap for each cell of a window and each place within a stride.

    Where the kernel has none, it is one past the last.
    """
    behind = cells - 1 - np.array(list(np.ndindex(*cells)))
    offsets = behind[:, None] * steps + np.array(list(np.ndindex(*steps)))
    numbers = np.ravel_multi_index(tuple(np.moveaxis(offsets, -1, 0)), taps.tolist(), mode="clip")
    return np.where((offsets < taps).all(axis=-1), numbers, taps.prod()).astype("int32")
