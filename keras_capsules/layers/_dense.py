"""Layers in which every child may route to every parent."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks, _compat
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.layers._routed import fixed_shape, spread
from keras_capsules.layers._vector import VectorRoutedLayer
from keras_capsules.ops import Sharing, split_grid

_TYPICAL_LENGTH = 32  # stands in for an unknown axis when the initial scale is chosen


def _grid_and_types(shape: Shape) -> tuple[Shape, int]:
    return (tuple(shape[1:2]), 1) if len(shape) == 3 else (tuple(shape[1:-2]), shape[-2])


class FullRouting(VectorRoutedLayer):
    def __init__(self, num_capsules: int, capsule_dim: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_capsules = _checks.integer("num_capsules", num_capsules)
        self.capsule_dim = _checks.integer("capsule_dim", capsule_dim)
        self.supports_masking = True

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) < 3 or input_shape[-1] is None:
            raise self._shape_error(
                "takes capsules (batch, *grid, types, dim) or (batch, steps, dim): put a "
                "PrimaryCapsule, or a recurrent layer with return_sequences=True, before it",
                input_shape,
            )
        return (input_shape[0], self.num_capsules, self.capsule_dim)

    def compute_output_spec(
        self, inputs: Tensor, *args: object, **kwargs: Any
    ) -> keras.KerasTensor:
        _compat.keep_recurrent_mask(inputs)
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), self.compute_dtype)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor = None) -> None:
        return None

    def call(self, inputs: Tensor, mask: Tensor = None, training: bool = False) -> Tensor:
        return ops.cast(self._route(inputs, mask, training), self.compute_dtype)

    def _parts(self, inputs: Tensor, mask: Tensor, training: bool) -> dict[str, Tensor]:
        children = self._children(inputs, mask)
        shape = ops.shape(children)
        count = math.prod(shape[1:-1])
        return {
            "children": ops.reshape(children, (-1, count, shape[-1])),
            "kernel": self._matrices(),
            "mask": None if mask is None else ops.reshape(spread(mask, inputs), (-1, count)),
        }


@register
class DenseCapsule(FullRouting):
    """Capsules with one matrix for each child and parent (Sabour, Frosst and Hinton, 2017).

        v = routing(û),   û_ij = u_i · kernel[i, j]

    Input: `(batch, *grid, types, dim)` or `(batch, steps, dim)`, of fixed size. Masks are honoured.
    Output: `(batch, num_capsules, capsule_dim)`.

    Args:
        num_capsules: The number of parents.
        capsule_dim: Numbers in each parent.
        routing: A `routing.Routing` object. By default `routing.Dynamic`.
        routing_iterations, activation, leaky, learn_prior, sharpness, anneal:
            Shorthand for `routing.Dynamic`'s.
        algorithm: `"direct"` is the routing's plain `call`, and `"auto"` its fast form.
            `"factored"` has `routing.Dynamic` do without votes whatever the shape and batch size.
        vote_scale: A constant factor on the kernel, whose initial values make up for it. Below 1
            it slows the kernel's learning, which keeps a sum of many children from saturating.
        normalize: Scale the children as `CapsuleNormalization` does. By default a layer does so
            if the routed layers before it would leave them too short to learn from.
        kernel_initializer, kernel_regularizer: As in Keras.

    >>> DenseCapsule(10, 16)(keras.ops.ones((1, 6, 6, 4, 8))).shape
    TensorShape([1, 10, 16])
    """

    _algorithms = ("auto", "direct", "factored")

    def __init__(
        self, num_capsules: int, capsule_dim: int, *, algorithm: str = "auto", **kwargs: Any
    ) -> None:
        super().__init__(num_capsules, capsule_dim, algorithm=algorithm, **kwargs)

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)
        if None in input_shape[1:]:
            raise self._shape_error(
                "needs a fixed number of children: fix the input's size, or use "
                "SharedCapsule(num_shared_matrices=1), which takes any",
                input_shape,
            )
        children = math.prod(input_shape[1:-1])
        shape = (children, self.num_capsules, input_shape[-1], self.capsule_dim)
        self.input_spec = fixed_shape(input_shape)
        self._add_scaled_matrices(shape, children, self.num_capsules)
        self._build_routing((children, self.num_capsules, self.capsule_dim))


@register
class SharedCapsule(FullRouting):
    """Capsules whose neighbouring children share matrices (Wen, Xue and Ji, 2023).

        v = routing(û),   û_ij = u_i · kernel[region(i), j]

    The grid is split into compact, connected regions of nearly equal size. `routing.Dynamic`
    then needs no votes.

    Input: `(batch, *grid, types, dim)` or `(batch, steps, dim)`. Masks are honoured. With one
    shared matrix the grid may have any size, and may vary from batch to batch.
    Output: `(batch, num_capsules, capsule_dim)`.

    Args:
        num_capsules: The number of parents.
        capsule_dim: Numbers in each parent.
        num_shared_matrices: The number of regions.
        per_type: Give each child type its own matrix in each region.
        routing: A `routing.Routing` object. By default `routing.Dynamic`.
        routing_iterations, activation, leaky, learn_prior, sharpness, anneal:
            Shorthand for `routing.Dynamic`'s.
        algorithm: `"auto"` takes the routing's fast form, and `"direct"` its plain `call`.
        vote_scale: A constant factor on the kernel, whose initial values make up for it. Below 1
            it slows the kernel's learning, which keeps a sum of many children from saturating.
        normalize: Scale the children as `CapsuleNormalization` does. By default a layer does so
            if the routed layers before it would leave them too short to learn from.
        kernel_initializer, kernel_regularizer: As in Keras.

    >>> SharedCapsule(10, 16)(keras.ops.ones((1, 6, 6, 4, 8))).shape
    TensorShape([1, 10, 16])
    """

    _sharing: Sharing

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        *,
        num_shared_matrices: int = 5,
        per_type: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_capsules, capsule_dim, **kwargs)
        self.num_shared_matrices = _checks.integer("num_shared_matrices", num_shared_matrices)
        self.per_type = _checks.boolean("per_type", per_type)

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)
        grid, types = _grid_and_types(input_shape)
        regions = self.num_shared_matrices
        if regions > 1 and (None in grid or math.prod(grid) < regions):
            raise self._shape_error(
                f"needs a fixed grid of at least {regions} positions for {regions} shared "
                "matrices: use a larger input or a lower `num_shared_matrices` (1 takes any size)",
                input_shape,
            )
        any_grid = -2 if self.per_type and len(input_shape) > 3 else -1
        self.input_spec = fixed_shape(input_shape, 1 if regions > 1 else any_grid)
        sharing = Sharing(
            grid, types if self.per_type or regions > 1 else 1, regions, self.per_type
        )
        positions = math.prod(size or _TYPICAL_LENGTH for size in grid)
        # Neighbours are alike and share a matrix, so their votes add up almost in step.
        terms = positions * types * (positions / regions) ** 0.75
        shape = (sharing.num_matrices, self.num_capsules, input_shape[-1], self.capsule_dim)
        self._add_scaled_matrices(shape, terms, self.num_capsules)
        children = None if None in grid else positions * types
        self._build_routing((children, self.num_capsules, self.capsule_dim), sharing=sharing)

    @property
    def regions(self) -> np.ndarray:
        """The region of each grid position, for a layer built on a fixed grid."""
        if not self.built or None in self._sharing.grid:
            raise ValueError("`regions` needs a layer that was built on a grid of fixed size.")
        return split_grid(self._sharing.grid, self.num_shared_matrices).copy()
