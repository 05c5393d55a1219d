"""The transform convolution as kernels: each transform is one pass over memory.

Between the transforms, arrays are *points*: `(row points, column points, tiles, channels)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor
from keras_capsules.kernels._bridge import OutputsAndBackward, call_kernels, differentiable, may_run
from keras_capsules.kernels._runtime import Parallel, Stage, kernel, lanes, thread_count
from keras_capsules.ops.fast import Axis, plan_axes, transform_conv

if TYPE_CHECKING:
    from keras_capsules.kernels._language import Array, Code, Operand, Pointer, Position, Value

_Matrix = tuple[tuple[float, ...], ...]
_BUFFER = 4096  # vectors on a thread's stack
_CACHED_FLOATS = 2**17
_LARGEST_PRIVATE_WEIGHTS = 2**20
_LONGEST_RUN = 8  # vectors along the channels in one task

# In multiply-adds of a large matrix product.
_MOVING_COST = 20  # of one transformed input or output
_CALL_COST = 500_000  # of calling the kernels, for each image of a typical batch


class _Transform(NamedTuple):
    """The transform of one axis of a grid into points."""

    matrix: np.ndarray  # (points, positions in a tile)
    tiles: int = 1
    step: int = 0
    start: int = 0


def _can_convolve(x: Tensor, weights: Tensor, training: bool) -> bool:
    return may_run(training, x, weights) and not any(n % lanes() for n in weights.shape[2:])


def is_convolution_faster(
    x: Tensor, weights: Tensor, strides: tuple[int, ...], padding: str
) -> bool:
    """Return whether the kernels can train this convolution, and faster than `ops.conv`."""
    grid, (*taps, inputs, filters) = tuple(x.shape)[1:-1], weights.shape
    if len(grid) != 2 or None in grid or not _can_convolve(x, weights, training=True):
        return False
    axes = plan_axes(grid, tuple(taps), strides, padding)
    products = math.prod(len(axis.form.input) * axis.tiles for axis in axes)
    direct = math.prod(axis.outputs for axis in axes) * math.prod(weights.shape)
    return products * (inputs * filters + _MOVING_COST * (inputs + filters)) + _CALL_COST < direct


def convolve(
    x: Tensor, weights: Tensor, strides: tuple[int, ...], padding: str, training: bool
) -> Tensor:
    """Compute `ops.fast.transform_conv`, through the kernels where they may run."""
    if not _can_convolve(x, weights, training):
        return transform_conv(x, weights, strides, padding)

    def plain(x: Tensor, weights: Tensor) -> list[Tensor]:
        return [ops.conv(x, weights, strides, padding, "channels_last")]

    axes = plan_axes(tuple(x.shape[1:3]), tuple(weights.shape[:2]), strides, padding)
    return differentiable(_Convolution(axes, *weights.shape[2:]).forward, plain, [x, weights])[0]


class _Convolution:
    """The order of the kernels. It holds no tensor, as it outlives the trace.

    Each thread takes a few samples at a time through all stages, which keeps their points in its
    cache. Where the weights would not fit there, the threads share the stages of larger parts.
    """

    def __init__(self, axes: list[Axis], channels: int, filters: int) -> None:
        self.inputs = [_Transform(a.form.input, a.tiles, a.step, -a.pad[0]) for a in axes]
        self.outputs = [_Transform(a.form.output, a.tiles, a.form.output.shape[1]) for a in axes]
        self.taps = [_Transform(a.form.kernel) for a in axes]
        self.kernel_shape = (*(a.form.kernel.shape[1] for a in axes), channels, filters)
        self.y_shape = (None, *(a.outputs for a in axes), filters)

        self.points, tiles = [len(a.form.input) for a in axes], axes[0].tiles * axes[1].tiles
        large = math.prod(self.points) * channels * filters > _LARGEST_PRIVATE_WEIGHTS
        self.chains = 1 if large else thread_count()
        sample_floats = math.prod(self.points) * tiles * (channels + filters)
        self.part_size = max(_CACHED_FLOATS // sample_floats, filters // (2 * tiles), 1)
        leading = (self.chains, *self.points, self.part_size, tiles)
        self.scratch = [(*leading, channels), (*leading, filters)]

    def forward(self, x: Tensor, weights: Tensor) -> OutputsAndBackward:
        *window, channels, filters = self.kernel_shape
        x_shape = (None, *x.shape[1:3], channels)
        w_points = (*self.points, channels, 1, filters)

        def backward(d_y: Tensor) -> list[Tensor]:
            inputs = {
                "features": (x, x_shape),
                "gradients": (d_y, self.y_shape),
                "a kernel": (ops.swapaxes(weights, 2, 3), (*window, filters, channels)),
            }
            shapes = [x_shape, (self.chains, *self.kernel_shape)]
            shapes += [
                (*self.points, filters, 1, channels),
                (self.chains, *w_points),
                *self.scratch,
            ]
            d_x, d_weights, *_ = call_kernels(self._backward_stages, inputs, shapes, zeros=2)
            return [d_x, ops.sum(d_weights, axis=0)]

        inputs = {"features": (x, x_shape), "a kernel": (weights, self.kernel_shape)}
        shapes = [self.y_shape, w_points, *self.scratch]
        return call_kernels(self._forward_stages, inputs, shapes)[:1], backward

    def _forward_stages(self, *arrays: np.ndarray) -> list[Stage | Parallel]:
        xs, weights, ys, w_points, *scratch = arrays

        def chain(number: int) -> Iterator[Stage]:
            for x, y, x_points, y_points in self._parts(number, [xs, ys], scratch):
                yield _transform_stage(self.inputs, x, x_points)
                yield _product_stage(x_points, w_points, y_points)
                yield _transform_stage(self.outputs, y, y_points, back=True)

        first = _transform_stage(self.taps, np.moveaxis(weights, 2, 0), w_points)
        return [first, *self._split_among_threads(chain, len(xs))]

    def _backward_stages(self, *arrays: np.ndarray) -> list[Stage | Parallel]:
        xs, d_ys, swapped, d_xs, d_weights, w_points, d_w_points, *scratch = arrays

        def chain(number: int) -> Iterator[Stage]:
            d_w, parts = d_w_points[number], self._parts(number, [xs, d_ys, d_xs], scratch)
            for index, (x, d_y, d_x, x_points, d_y_points) in enumerate(parts):
                yield _transform_stage(self.inputs, x, x_points)
                yield _transform_stage(self.outputs, d_y, d_y_points)
                yield _product_stage(x_points, d_y_points, d_w, transpose=True, add=index > 0)
                yield _product_stage(d_y_points, w_points, x_points)
                yield _transform_stage(self.inputs, d_x, x_points, back=True, add=True)
            yield _transform_stage(self.taps, np.moveaxis(d_weights[number], 2, 0), d_w, back=True)

        first = _transform_stage(self.taps, np.moveaxis(swapped, 2, 0), w_points)
        return [first, *self._split_among_threads(chain, len(xs))]

    def _samples(self, chain: int, batch: int) -> range:
        return range(*(-(-batch * n // self.chains) for n in (chain, chain + 1)))

    def _parts(
        self, chain: int, grids: list[np.ndarray], scratch: list[np.ndarray]
    ) -> Iterator[list[np.ndarray]]:
        """Yield a few of a chain's samples at a time, from each grid, and room for their points."""
        samples = self._samples(chain, len(grids[0]))
        for start in samples[:: self.part_size]:
            part = [grid[start : min(start + self.part_size, samples.stop)] for grid in grids]
            yield part + [points[chain, :, :, : len(part[0])] for points in scratch]

    def _split_among_threads(
        self, chain: Callable[[int], Iterator[Stage]], batch: int
    ) -> list[Stage | Parallel]:
        chains = [chain(number) for number in range(self.chains) if self._samples(number, batch)]
        return list(chains[0]) if len(chains) == 1 else [Parallel([*chains])]


def _largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, max(most, 1) + 1) if number % n == 0)


def _transform_stage(
    axes: list[_Transform],
    grid: np.ndarray,
    points: np.ndarray,
    back: bool = False,
    add: bool = False,
) -> Stage:
    """Transform `(batch, height, width, channels)` to points, or `back` by the transposes."""
    left, right = (np.where(abs(axis.matrix) < 1e-12, 0, axis.matrix) for axis in axes)
    longest = max(*left.shape, *right.shape)
    run = _largest_divisor(grid.shape[-1] // lanes(), min(_LONGEST_RUN, _BUFFER // longest**2))
    runs = (grid.shape[-1] // (run * lanes()), run, lanes())
    tiling = np.array([axis[1:] for axis in axes], "int64")
    grid, points = (array.reshape(*array.shape[:-1], *runs) for array in (grid, points))
    constants = (tuple(map(tuple, matrix.T if back else matrix)) for matrix in (left, right))
    return _transform(*constants, run, back, add, tiling, grid, points)


@kernel
def _transform(
    code: Code, left: _Matrix, right: _Matrix, run: int, back: bool, add: bool, *arrays: Array
) -> None:
    tiling, grid, points = arrays

    def product(matrix: _Matrix, values: list[Value]) -> Iterator[Operand]:
        for row in matrix:
            used = [value for value, entry in zip(values, row, strict=True) if entry]
            yield code.dot(used, filter(None, row)) if used else 0.0

    height, width = len(left[0]), len(right[0])
    row = height * run + 1  # odd, so that a column's entries do not share one set of the cache
    half, outside = code.buffer(len(right) * row), code.buffer(1)
    outside.store(0.0)
    (down, *rows), (across, *columns) = ([tiling[a, k].index() for k in range(3)] for a in (0, 1))
    for sample, block in code.tasks(grid.shape[0], grid.shape[3]):
        for tile in code.range(down * across):
            corner = (tile // across * rows[0] + rows[1], tile % across * columns[0] + columns[1])

            def pointer(
                in_grid: bool,
                h: Value | int,
                w: Value | int,
                v: Value,
                at: Position = (sample, block, tile, *corner),
            ) -> Pointer:
                sample, block, tile, top, first = at
                if not in_grid:
                    return points[h, w, sample, tile, block, v]
                bounds = [(top + h, grid.shape[1]), (first + w, grid.shape[2])]
                return grid[sample, top + h, first + w, block, v].within(bounds, outside)

            for h in code.range(height):
                for v in code.range(run):
                    values = [pointer(not back, h, w, v).vector() for w in range(width)]
                    for q, value in enumerate(product(right, values)):
                        half.shifted(v * height + h).store(value, q * row)
            for column in code.range(len(right)):
                for v in code.range(run):
                    values = half.shifted(column * row + v * height).vectors(height)
                    for p, value in enumerate(product(left, values)):
                        target = pointer(back, p, column, v)
                        target.store(target.vector() + value if add else value)


def _product_stage(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, transpose: bool = False, add: bool = False
) -> Stage:
    """Store or add `a @ b` at each point, in blocks that fill three quarters of the registers."""
    a, b, out = (x.reshape(x.shape[0] * x.shape[1], -1, x.shape[-1]) for x in (a, b, out))
    a = a.swapaxes(1, 2) if transpose else a
    width = _largest_divisor(b.shape[2] // lanes(), lanes() // 4)
    runs = (b.shape[2] // (width * lanes()), width * lanes())
    b, out = (array.reshape(*array.shape[:2], *runs) for array in (b, out))
    return _multiply(min(3 * lanes() // 2 // width, 8), width, add, a, b, out)


@kernel
def _multiply(
    code: Code, height: int, width: int, add: bool, a: Array, b: Array, out: Array
) -> None:
    count = a.shape[1]
    for point, run in code.tasks(a.shape[0], b.shape[2]):
        for block in code.range((count + height - 1) // height):
            rows = [code.integer_minimum(block * height + r, count - 1) for r in range(height)]
            starts = (out[point, row, run].vectors(width) if add else [0.0] * width for row in rows)
            totals = [code.variables(start) for start in starts]
            for k in code.range(a.shape[2]):
                values = b[point, k, run].vectors(width)
                for row, total in zip(rows, totals, strict=True):
                    factor = a[point, row, k].scalar()
                    for v, value in enumerate(values):
                        total[v] += factor * value
            for row, total in zip(rows, totals, strict=True):
                for v, value in enumerate(total):
                    out[point, row, run].store(value, v)
