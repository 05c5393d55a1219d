"""The children of a grid that share a matrix, and the split of that grid into regions.

Saved weights belong to these regions, so the split of a given grid must never change.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from keras import ops

from keras_capsules._backend import Shape, Tensor


@dataclass(frozen=True)
class Sharing:
    """One matrix serves each region of a grid, or with `per_type` each region and child type.

    A *group* is the children that share a matrix. With one region the grid may have any size.
    With `copies`, the matrices are that many rotated copies of the first ones.
    """

    grid: Shape
    types: int
    regions: int
    per_type: bool
    copies: int = 1

    @property
    def num_matrices(self) -> int:
        return self.regions * self.types if self.per_type else self.regions

    def matrix_indices(self, children: int) -> np.ndarray:
        """Return the index of each child's matrix."""
        cell, child_type = np.divmod(np.arange(children), self.types)
        region = split_grid(self.grid, self.regions).ravel()[cell] if self.regions > 1 else 0 * cell
        return region * self.types + child_type if self.per_type else region

    def groups(self, children: Tensor) -> Tensor:
        """Arrange `(batch, children, dim)` as `(batch, groups, members, dim)`, zero-padded."""
        batch, count, dim = ops.shape(children)
        types, regions = self.types, self.regions
        cells = ops.reshape(children, (batch, count // types, types * dim))
        if regions > 1:
            cells = ops.pad(cells, [(0, 0), (0, 1), (0, 0)])
            cells = ops.take(cells, _region_cells(self.grid, regions).ravel(), axis=1)
        size = ops.shape(cells)[1] // regions
        if not self.per_type:
            return ops.reshape(cells, (batch, regions, size * types, dim))
        by_type = ops.swapaxes(ops.reshape(cells, (batch, regions, size, types, dim)), 2, 3)
        return ops.reshape(by_type, (batch, regions * types, size, dim))

    def rows(self, children: Tensor) -> Tensor:
        """Arrange the children as `(batch, members, groups, dim)`: a row uses each matrix."""
        if self.regions > 1:
            return ops.swapaxes(self.groups(children), 1, 2)
        batch, count, dim = ops.shape(children)
        return ops.reshape(children, (batch, count // self.num_matrices, self.num_matrices, dim))

    def from_rows(self, values: Tensor, axis: int) -> Tensor:
        """Put an axis of `members · groups`, as `rows` orders them, in the children's order."""
        if self.regions == 1:
            return values
        cells = _region_cells(self.grid, self.regions)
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
            members = _region_cells(self.grid, self.regions).shape[1]
            members *= 1 if self.per_type else self.types
        rows = ops.take(values, ops.arange(members * self.num_matrices) % self.num_matrices, axis=0)
        return self.from_rows(rows, 0)


@functools.cache
def split_grid(grid: tuple[int, ...], count: int) -> np.ndarray:
    """Label each cell with one of `count` connected regions, whose sizes differ by 1 at most."""
    cells = np.indices(grid).reshape(len(grid), -1).T
    sizes = np.diff(np.arange(count + 1) * len(cells) // count)
    ordered = _bisect(cells, sizes)
    if ordered is None:
        ordered = _snake_order(grid)
    labels = np.empty(grid, "int32")
    labels[tuple(ordered.T)] = np.repeat(np.arange(count), sizes)
    labels.flags.writeable = False
    return labels


@functools.cache
def _region_cells(grid: tuple[int, ...], count: int) -> np.ndarray:
    """Return each region's flat cell indices, padded with the index after the last cell."""
    labels = split_grid(grid, count).ravel()
    sizes = np.bincount(labels)
    cells = np.full((count, sizes.max()), len(labels), "int32")
    cells[np.arange(sizes.max()) < sizes[:, None]] = np.argsort(labels, kind="stable")
    return cells


def _bisect(cells: np.ndarray, sizes: np.ndarray) -> np.ndarray | None:
    """Order cells by region, cutting across the longest axis. Return None if one falls apart."""
    if len(sizes) == 1:
        return cells
    half = len(sizes) // 2
    axes = np.argsort(-np.ptp(cells, axis=0), kind="stable")
    for direction in (1, -1):
        keys = [direction * cells[:, axis] for axis in axes[:0:-1]] + [cells[:, axes[0]]]
        near, far = np.split(cells[np.lexsort(keys)], [sizes[:half].sum()])
        if _is_connected(near) and _is_connected(far):
            first, second = _bisect(near, sizes[:half]), _bisect(far, sizes[half:])
            return None if first is None or second is None else np.concatenate([first, second])
    return None


def _is_connected(cells: np.ndarray) -> bool:
    unseen = set(map(tuple, cells.tolist()))
    frontier = [unseen.pop()]
    while frontier:
        cell = frontier.pop()
        neighbours = unseen & {
            (*cell[:axis], index + step, *cell[axis + 1 :])
            for axis, index in enumerate(cell)
            for step in (-1, 1)
        }
        unseen -= neighbours
        frontier.extend(neighbours)
    return not unseen


def _snake_order(grid: tuple[int, ...]) -> np.ndarray:
    """Return a path through all cells in single steps, so that any part of it is connected."""
    if not grid:
        return np.zeros((1, 0), int)
    rest = _snake_order(grid[1:])
    rows = np.concatenate([rest[:: -1 if row % 2 else 1] for row in range(grid[0])])
    return np.column_stack([np.repeat(np.arange(grid[0]), math.prod(grid[1:])), rows])
