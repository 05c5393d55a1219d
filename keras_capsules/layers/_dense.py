"""Layers in which every child may route to every parent."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.layers._base import RoutingLayer
from keras_capsules.ops._regions import region_cells, split_grid
from keras_capsules.ops._routing import Routed, Routing, route_direct, route_factored, route_shared
from keras_capsules.ops._squash import bound_samples

_TYPICAL_LENGTH = 32  # stands in for an unknown axis when the initial scale is chosen
_FACTORED_FROM_BATCH = 8


def _grid_and_types(shape: Shape) -> tuple[Shape, int]:
    return (tuple(shape[1:2]), 1) if len(shape) == 3 else (tuple(shape[1:-2]), shape[-2])


class _FullRouting(RoutingLayer):
    def __init__(self, num_capsules: int, capsule_dim: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_capsules = _checks.whole("num_capsules", num_capsules)
        self.capsule_dim = _checks.whole("capsule_dim", capsule_dim)
        self.supports_masking = True

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) < 3 or input_shape[-1] is None:
            raise self._shape_error(
                "takes capsules (batch, *grid, types, dim) or (batch, steps, dim): put a "
                "PrimaryCapsule, or a recurrent layer with return_sequences=True, before it",
                input_shape,
            )
        return (input_shape[0], self.num_capsules, self.capsule_dim)

    def compute_output_spec(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Keras 3.16's recurrent layers work out their output's mask, but do not hand it on.
        source = getattr(getattr(inputs, "_keras_history", None), "operation", None)
        if isinstance(source, keras.layers.RNN | keras.layers.Bidirectional):
            source.supports_masking = True
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), self.compute_dtype)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor = None) -> None:
        return None

    def call(self, inputs: Tensor, mask: Tensor = None, training: bool = False) -> Tensor:
        poses, _ = self._route(self._children(inputs, mask), self._routing(training))
        return ops.cast(poses, self.compute_dtype)

    def couplings(self, inputs: Tensor, *, mask: Tensor = None) -> Tensor:
        """The last iteration's couplings: the input's shape with `num_capsules` for `dim`."""
        inputs = ops.convert_to_tensor(inputs)
        if not self.built:
            self.build(tuple(inputs.shape))
        couplings = self._route(self._children(inputs, mask), self._routing(False))[1]()
        return _masked(ops.reshape(couplings, (*ops.shape(inputs)[:-1], self.num_capsules)), mask)

    def _children(self, inputs: Tensor, mask: Tensor) -> Tensor:
        """`(batch, children, dim)`. A masked child becomes zero, and so adds to no parent."""
        inputs = ops.cast(bound_samples(_masked(inputs, mask)), self.variable_dtype)
        shape = ops.shape(inputs)
        return ops.reshape(inputs, (-1, math.prod(shape[1:-1]), shape[-1]))

    def _route(self, children: Tensor, routing: Routing) -> Routed:
        raise NotImplementedError


def _masked(x: Tensor, mask: Tensor) -> Tensor:
    if mask is None:
        return x
    mask = ops.cast(mask, "bool")
    while len(mask.shape) < len(x.shape):
        mask = ops.expand_dims(mask, -1)
    return ops.where(mask, x, ops.zeros_like(x))


@register
class DenseCapsule(_FullRouting):
    """Capsules with one matrix for each child and parent (Sabour, Frosst and Hinton, 2017).

        v = dynamic_routing(û),   û_ij = u_i · kernel[i, j]

    Input: `(batch, *grid, types, dim)` or `(batch, steps, dim)`, of fixed size. Masks are honoured.
    Output: `(batch, num_capsules, capsule_dim)`.

    Args:
        num_capsules: The number of parents.
        capsule_dim: Numbers in each parent.
        algorithm: `"direct"` builds the votes, `"factored"` computes the same function without
            them, and `"auto"` chooses from shape and batch size.
        routing_iterations, activation, leaky: As in `ops.dynamic_routing`.
        learn_prior: Learn the routing logits' start.
        vote_scale: A constant factor on the kernel, whose initial values make up for it. Below 1
            it slows the kernel's learning, which keeps a sum of many children from saturating.
        kernel_initializer, kernel_regularizer: As in Keras.

    >>> DenseCapsule(10, 16)(keras.ops.ones((1, 6, 6, 4, 8))).shape
    TensorShape([1, 10, 16])
    """

    def __init__(
        self, num_capsules: int, capsule_dim: int, *, algorithm: str = "auto", **kwargs: Any
    ) -> None:
        super().__init__(num_capsules, capsule_dim, **kwargs)
        self.algorithm = _checks.choice("algorithm", algorithm, ("auto", "direct", "factored"))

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
        self._add_routing_weights(shape, children, self.num_capsules)

    def _route(self, children: Tensor, routing: Routing) -> Routed:
        batch, _, dim = children.shape
        factored = self.algorithm == "factored"
        if self.algorithm == "auto":
            few = isinstance(batch, int) and batch < _FACTORED_FROM_BATCH
            factored = dim <= min(self.capsule_dim, 16) and not few
        route = route_factored if factored else route_direct
        return route(children, self._matrices(), routing)


@register
class SharedCapsule(_FullRouting):
    """Capsules whose neighbouring children share matrices (Wen, Xue and Ji, 2023).

        v = dynamic_routing(û),   û_ij = u_i · kernel[region(i), j]

    The grid is split into compact, connected regions of nearly equal size. No votes are built.

    Input: `(batch, *grid, types, dim)` or `(batch, steps, dim)`. Masks are honoured. With one
    shared matrix the grid may have any size, and may vary from batch to batch.
    Output: `(batch, num_capsules, capsule_dim)`.

    Args:
        num_capsules: The number of parents.
        capsule_dim: Numbers in each parent.
        num_shared_matrices: The number of regions.
        per_type: Give each child type its own matrix in each region.
        routing_iterations, activation, leaky: As in `ops.dynamic_routing`.
        learn_prior: Learn the routing logits' start, one for each matrix.
        vote_scale: A constant factor on the kernel, whose initial values make up for it. Below 1
            it slows the kernel's learning, which keeps a sum of many children from saturating.
        kernel_initializer, kernel_regularizer: As in Keras.

    >>> SharedCapsule(10, 16)(keras.ops.ones((1, 6, 6, 4, 8))).shape
    TensorShape([1, 10, 16])
    """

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
        self.num_shared_matrices = _checks.whole("num_shared_matrices", num_shared_matrices)
        self.per_type = bool(per_type)

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)
        self._grid, self._types = _grid_and_types(input_shape)
        regions = self.num_shared_matrices
        if regions > 1 and (None in self._grid or math.prod(self._grid) < regions):
            raise self._shape_error(
                f"needs a fixed grid of at least {regions} positions for {regions} shared "
                "matrices: use a larger input or a lower `num_shared_matrices` (1 takes any size)",
                input_shape,
            )
        positions = math.prod(size or _TYPICAL_LENGTH for size in self._grid)
        matrices = regions * self._types if self.per_type else regions
        # Neighbours are alike and share a matrix, so their votes add up almost in step.
        terms = positions * self._types * (positions / regions) ** 0.75
        shape = (matrices, self.num_capsules, input_shape[-1], self.capsule_dim)
        self._add_routing_weights(shape, terms, self.num_capsules)

    @property
    def regions(self) -> np.ndarray:
        """The region of each grid position, for a layer built on a fixed grid."""
        if not self.built or None in self._grid:
            raise ValueError("`regions` needs a layer that was built on a grid of fixed size.")
        return split_grid(tuple(self._grid), self.num_shared_matrices).copy()

    def _route(self, children: Tensor, routing: Routing) -> Routed:
        batch, count, dim = ops.shape(children)
        types, regions = self._types, self.num_shared_matrices
        cells = ops.reshape(children, (batch, count // types, types * dim))
        if regions > 1:
            if count != math.prod(self._grid) * types:
                raise self._shape_error(
                    f"was built for the grid {self._grid}: only num_shared_matrices=1 takes any",
                    tuple(children.shape),
                )
            members = region_cells(tuple(self._grid), regions)
            cells = ops.pad(cells, [(0, 0), (0, 1), (0, 0)])  # a zero capsule changes no sum
            cells = ops.take(cells, members.ravel(), axis=1)
        size = ops.shape(cells)[1] // regions
        groups = ops.reshape(cells, (batch, regions, size * types, dim))
        if self.per_type:
            groups = ops.swapaxes(ops.reshape(cells, (batch, regions, size, types, dim)), 2, 3)
            groups = ops.reshape(groups, (batch, regions * types, size, dim))
        poses, couplings = route_shared(groups, self._matrices(), routing)

        def by_child() -> Tensor:
            result = couplings()
            if self.per_type:
                result = ops.swapaxes(ops.reshape(result, (batch, regions, types, size, -1)), 2, 3)
            result = ops.reshape(result, (batch, regions * size, -1))
            if regions == 1:
                return result
            return ops.take(result, np.argsort(members.ravel())[: count // types], axis=1)

        return poses, by_child
