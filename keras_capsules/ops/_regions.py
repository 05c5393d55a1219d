"""The split of a grid into regions that share a matrix.

Saved weights belong to these regions, so the result for a given grid must never change.
"""

import functools
import math

import numpy as np


@functools.cache
def split_grid(grid: tuple[int, ...], count: int) -> np.ndarray:
    """Label each cell with one of `count` connected regions, whose sizes differ by 1 at most."""
    cells = np.indices(grid).reshape(len(grid), -1).T
    sizes = np.diff(np.arange(count + 1) * len(cells) // count)
    ordered = _bisect(cells, sizes)
    if ordered is None:
        ordered = _snake(grid)
    labels = np.empty(grid, "int32")
    labels[tuple(ordered.T)] = np.repeat(np.arange(count), sizes)
    labels.flags.writeable = False
    return labels


@functools.cache
def region_cells(grid: tuple[int, ...], count: int) -> np.ndarray:
    """Each region's flat cell indices, padded with the index one past the last cell."""
    labels = split_grid(grid, count).ravel()
    sizes = np.bincount(labels)
    cells = np.full((count, sizes.max()), len(labels), "int32")
    cells[np.arange(sizes.max()) < sizes[:, None]] = np.argsort(labels, kind="stable")
    return cells


def _bisect(cells: np.ndarray, sizes: np.ndarray) -> np.ndarray | None:
    """Order cells by region, cutting across the longest axis; None if a region falls apart."""
    if len(sizes) == 1:
        return cells
    half = len(sizes) // 2
    axes = np.argsort(-np.ptp(cells, axis=0), kind="stable")
    for direction in (1, -1):
        keys = [direction * cells[:, axis] for axis in axes[:0:-1]] + [cells[:, axes[0]]]
        near, far = np.split(cells[np.lexsort(keys)], [sizes[:half].sum()])
        if _connected(near) and _connected(far):
            first, second = _bisect(near, sizes[:half]), _bisect(far, sizes[half:])
            return None if first is None or second is None else np.concatenate([first, second])
    return None


def _connected(cells: np.ndarray) -> bool:
    unseen = set(map(tuple, cells.tolist()))
    frontier = [unseen.pop()]
    while frontier:
        cell = frontier.pop()
        neighbours = unseen & {
            (*cell[:axis], place + step, *cell[axis + 1 :])
            for axis, place in enumerate(cell)
            for step in (-1, 1)
        }
        unseen -= neighbours
        frontier.extend(neighbours)
    return not unseen


def _snake(grid: tuple[int, ...]) -> np.ndarray:
    """A walk through every cell by single steps, so that any stretch of it is connected."""
    if not grid:
        return np.zeros((1, 0), int)
    rest = _snake(grid[1:])
    turns = np.concatenate([rest[:: -1 if row % 2 else 1] for row in range(grid[0])])
    return np.column_stack([np.repeat(np.arange(grid[0]), math.prod(grid[1:])), turns])
