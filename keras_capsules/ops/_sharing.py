"""Which children of a grid share a matrix."""

import math
from dataclasses import dataclass

import numpy as np
from keras import ops

from keras_capsules._backend import Shape, Tensor
from keras_capsules.ops._regions import region_cells, split_grid


@dataclass(frozen=True)
class Sharing:
    """A matrix for each region of a grid, or with `per_type` for each region and child type.

    A *group* is the children that share a matrix. With one region the grid may have any size.
    With `copies`, the matrices are that many turned copies of the first ones.
    """

    grid: Shape
    types: int
    regions: int
    per_type: bool
    copies: int = 1

    @property
    def num_matrices(self) -> int:
        return self.regions * self.types if self.per_type else self.regions

    def matrix_of(self, children: int) -> np.ndarray:
        """The matrix of each child."""
        cell, kind = np.divmod(np.arange(children), self.types)
        region = split_grid(self.grid, self.regions).ravel()[cell] if self.regions > 1 else 0 * cell
        return region * self.types + kind if self.per_type else region

    def groups(self, children: Tensor) -> Tensor:
        """`(batch, children, dim)` to `(batch, groups, members, dim)`, filled up with zeros."""
        batch, count, dim = ops.shape(children)
        types, regions = self.types, self.regions
        cells = ops.reshape(children, (batch, count // types, types * dim))
        if regions > 1:
            cells = ops.pad(cells, [(0, 0), (0, 1), (0, 0)])
            cells = ops.take(cells, region_cells(self.grid, regions).ravel(), axis=1)
        size = ops.shape(cells)[1] // regions
        if not self.per_type:
            return ops.reshape(cells, (batch, regions, size * types, dim))
        by_type = ops.swapaxes(ops.reshape(cells, (batch, regions, size, types, dim)), 2, 3)
        return ops.reshape(by_type, (batch, regions * types, size, dim))

    def rows(self, children: Tensor) -> Tensor:
        """`(batch, children, dim)` to `(batch, members, groups, dim)`: a row uses each matrix."""
        if self.regions > 1:
            return ops.swapaxes(self.groups(children), 1, 2)
        batch, count, dim = ops.shape(children)
        return ops.reshape(children, (batch, count // self.num_matrices, self.num_matrices, dim))

    def from_rows(self, values: Tensor, axis: int) -> Tensor:
        """Put an axis of `members · groups`, as `rows` orders them, in the children's order."""
        if self.regions == 1:
            return values
        cells = region_cells(self.grid, self.regions)
        children = cells[:, :, None] * self.types + np.arange(self.types)
        if self.per_type:
            children = children.swapaxes(1, 2)
        in_rows = children.reshape(self.num_matrices, -1).T.ravel()
        order = np.argsort(in_rows)[: math.prod(self.grid) * self.types]  # padding sorts last
        return ops.take(values, order.astype("int32"), axis=axis)

    def per_child(self, values: Tensor, children: int | Tensor) -> Tensor:
        """Repeat `(groups, ...)` to `(children, ...)`."""
        if self.regions == 1:
            members = children // self.num_matrices
        else:
            members = region_cells(self.grid, self.regions).shape[1]
            members *= 1 if self.per_type else self.types
        rows = ops.take(values, ops.arange(members * self.num_matrices) % self.num_matrices, axis=0)
        return self.from_rows(rows, 0)
