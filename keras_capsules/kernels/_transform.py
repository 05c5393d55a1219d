"""The transform convolution as kernels: each transform is one pass over memory.

Between the transforms, arrays are *points*: `(row points, column points, tiles, channels)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor
from keras_capsules.kernels import _bridge
from keras_capsules.kernels._bridge import Buffer
from keras_capsules.kernels._permission import may_run
from keras_capsules.kernels._running import Apart, Stage, kernel, lanes, thread_count
from keras_capsules.ops.fast import Axis, plan_axes, transform_conv

if TYPE_CHECKING:
    from keras_capsules.kernels._code import Array, Code, Operand, Place, Position, Value

_Matrix = tuple[tuple[float, ...], ...]
_BUFFER = 4096  # vectors on a thread's stack
_CACHED_FLOATS = 2**17
_LARGEST_PRIVATE_WEIGHTS = 2**20
_LONGEST_RUN = 8  # vectors along the channels in one task

# In multiply-adds of a large matrix product.
_MOVING_COST = 20  # of one transformed input or output
_CALL_COST = 500_000  # of calling the kernels, for each image of a usual batch


class _Side(NamedTuple):
    """How one axis of a grid becomes points."""

    matrix: _Matrix  # (points, places in a tile)
    tiles: int
    step: int
    start: int


def _fits(x: Tensor, weights: Tensor, training: bool) -> bool:
    return may_run(training, x, weights) and not any(n % lanes() for n in weights.shape[2:])


def is_convolution_faster(
    x: Tensor, weights: Tensor, strides: tuple[int, ...], padding: str
) -> bool:
    """Whether the kernels can train this convolution, and faster than the direct form."""
    grid, (*taps, inputs, filters) = tuple(x.shape)[1:-1], weights.shape
    if len(grid) != 2 or None in grid or not _fits(x, weights, training=True):
        return False
    axes = plan_axes(grid, tuple(taps), strides, padding)
    products = math.prod(len(axis.form.input) * axis.tiles for axis in axes)
    direct = math.prod(axis.outputs for axis in axes) * math.prod(weights.shape)
    return products * (inputs * filters + _MOVING_COST * (inputs + filters)) + _CALL_COST < direct


def convolve(
    x: Tensor, weights: Tensor, strides: tuple[int, ...], padding: str, training: bool
) -> Tensor:
    """`ops.fast.transform_conv`, through the kernels where they may run."""
    if not _fits(x, weights, training):
        return transform_conv(x, weights, strides, padding)
    axes = plan_axes(tuple(x.shape[1:3]), tuple(weights.shape[:2]), strides, padding)
    return _convolve(
        x, weights, axes, lambda *both: ops.conv(*both, strides, padding, "channels_last")
    )


def _convolve(x: Tensor, weights: Tensor, axes: list[Axis], plain: Callable[..., Tensor]) -> Tensor:
    """`plain(x, weights)`, a convolution that `axes` describe."""

    def side(matrix: np.ndarray, *tiling: int) -> _Side:
        return _Side(tuple(map(tuple, np.where(abs(matrix) < 1e-12, 0, matrix))), *tiling)

    inputs = tuple(side(a.form.input, a.tiles, a.step, -a.pad[0]) for a in axes)
    outputs = tuple(side(a.form.output, a.tiles, a.form.output.shape[1], 0) for a in axes)
    taps = tuple(side(a.form.kernel, 1, 0, 0) for a in axes)
    points, tiles = [len(a.form.input) for a in axes], axes[0].tiles * axes[1].tiles
    channels, filters = weights.shape[2:]
    # Each thread takes a few samples at a time through all stages, which keeps their points in its
    # cache. Where the weights would not fit there, the threads share the stages of larger parts.
    large = math.prod(points) * channels * filters > _LARGEST_PRIVATE_WEIGHTS
    sample, chains = (
        math.prod(points) * tiles * (channels + filters),
        1 if large else thread_count(),
    )
    count = max(_CACHED_FLOATS // sample, filters // (2 * tiles), 1)
    of_x, of_y = ((chains, *points, count, tiles, size) for size in (channels, filters))
    of_w, of_turned = ((*points, a, 1, b) for a, b in ((channels, filters), (filters, channels)))

    def divided(
        chain: Callable[[int, list[list[np.ndarray]]], Iterable[Stage]],
        grids: list[np.ndarray],
        spaces: list[np.ndarray],
    ) -> list[Stage | Apart]:
        """`chain(number, parts)` for each share of the batch that has any samples."""

        def parts(number: int) -> Iterator[list[np.ndarray]]:
            first, last = (-(-len(grids[0]) * n // chains) for n in (number, number + 1))
            for start in range(first, last, count):
                own = [grid[start : min(start + count, last)] for grid in grids]
                yield own + [space[number, :, :, : len(own[0])] for space in spaces]

        shares = {number: list(parts(number)) for number in range(chains)}
        listed = [chain(number, own) for number, own in shares.items() if own]
        return list(listed[0]) if len(listed) == 1 else [Apart(listed)]

    def stages(
        xs: np.ndarray, weights: np.ndarray, ys: np.ndarray, w_at: np.ndarray, *spaces: np.ndarray
    ) -> list[Stage | Apart]:
        def chain(number: int, parts: list[list[np.ndarray]]) -> Iterator[Stage]:
            for x, y, x_at, y_at in parts:
                yield _transformed(inputs, x, x_at)
                yield _product(_flat(x_at), _flat(w_at), _flat(y_at))
                yield _transformed(outputs, y, y_at, back=True)

        return [_transformed(taps, _as_grids(weights), w_at), *divided(chain, [xs, ys], [*spaces])]

    def stages_back(
        xs: np.ndarray, d_ys: np.ndarray, turned: np.ndarray, d_xs: np.ndarray, *rest: np.ndarray
    ) -> list[Stage | Apart]:
        d_weights, w_at, d_w_at, *spaces = rest

        def chain(number: int, parts: list[list[np.ndarray]]) -> Iterator[Stage]:
            for index, (x, d_y, d_x, x_at, d_y_at) in enumerate(parts):
                yield _transformed(inputs, x, x_at)
                yield _transformed(outputs, d_y, d_y_at)
                by_channel = _flat(x_at).swapaxes(1, 2)
                yield _product(by_channel, _flat(d_y_at), _flat(d_w_at[number]), add=index > 0)
                yield _product(_flat(d_y_at), _flat(w_at), _flat(x_at))
                yield _transformed(inputs, d_x, x_at, back=True, add=True)
            yield _transformed(taps, _as_grids(d_weights[number]), d_w_at[number], back=True)

        first = _transformed(taps, _as_grids(turned), w_at)
        return [first, *divided(chain, [xs, d_ys, d_xs], spaces)]

    window, y_shape = [len(side.matrix[0]) for side in taps], (*(a.outputs for a in axes), filters)

    def forward(x: Tensor, weights: Tensor) -> _bridge.Differentiated:
        features = Buffer("features", x, (None, *x.shape[1:3], channels))

        def backward(d_y: Tensor) -> list[Tensor]:
            shapes = [(None, *x.shape[1:]), (chains, *weights.shape)]
            shapes += [of_turned, (chains, *of_w), of_x, of_y]
            turned = Buffer("a kernel", ops.swapaxes(weights, 2, 3), (*window, filters, channels))
            given = [features, Buffer("gradients", d_y, (None, *y_shape)), turned]
            d_x, d_weights = _bridge.call(stages_back, given, shapes, zeros=2)[:2]
            return [d_x, ops.sum(d_weights, axis=0)]

        given = [features, Buffer("a kernel", weights, (*window, channels, filters))]
        return _bridge.call(stages, given, [(None, *y_shape), of_w, of_x, of_y])[:1], backward

    return _bridge.differentiable(forward, lambda *both: [plain(*both)], [x, weights])[0]


def _as_grids(weights: np.ndarray) -> np.ndarray:
    return weights.transpose(2, 0, 1, 3)


def _flat(points: np.ndarray) -> np.ndarray:
    rows, columns, count, tiles, channels = points.shape
    return points.reshape(rows * columns, count * tiles, channels)


def _divisor(number: int, most: int) -> int:
    return max(n for n in range(1, max(most, 1) + 1) if number % n == 0)


def _transformed(
    sides: tuple[_Side, ...],
    grid: np.ndarray,
    points: np.ndarray,
    back: bool = False,
    add: bool = False,
) -> Stage:
    """From `(batch, height, width, channels)` to points, or `back` by the transposed matrices."""
    longest = max(max(len(side.matrix), len(side.matrix[0])) for side in sides)
    run = _divisor(grid.shape[-1] // lanes(), min(_LONGEST_RUN, _BUFFER // longest**2))
    runs = (grid.shape[-1] // (run * lanes()), run, lanes())
    tiling = np.array([side[1:] for side in sides], "int64")
    grid, points = (array.reshape(*array.shape[:-1], *runs) for array in (grid, points))
    return _transform(sides[0].matrix, sides[1].matrix, run, back, add, tiling, grid, points)


@kernel
def _transform(
    code: Code, left: _Matrix, right: _Matrix, run: int, back: bool, add: bool, *arrays: Array
) -> None:
    tiling, grid, points = arrays
    if back:
        left, right = (tuple(zip(*matrix, strict=True)) for matrix in (left, right))

    def product(matrix: _Matrix, values: list[Value]) -> Iterator[Operand]:
        for row in matrix:
            used = [value for value, entry in zip(values, row, strict=True) if entry]
            yield code.dot(used, filter(None, row)) if used else 0.0

    height, width = len(left[0]), len(right[0])
    row = height * run + 1  # odd, so that a column's places do not share one set of the cache
    half, outside = code.buffer(len(right) * row), code.buffer(1)
    outside.store(0.0)
    (down, *rows), (across, *columns) = ([tiling[a, k].index() for k in range(3)] for a in (0, 1))
    for sample, block in code.tasks(grid.shape[0], grid.shape[3]):
        for tile in code.range(down * across):
            corner = (tile // across * rows[0] + rows[1], tile % across * columns[0] + columns[1])

            def place(
                in_grid: bool,
                h: Value | int,
                w: Value | int,
                v: Value,
                at: Position = (sample, block, tile, *corner),
            ) -> Place:
                sample, block, tile, top, first = at
                if not in_grid:
                    return points[h, w, sample, tile, block, v]
                bounds = [(top + h, grid.shape[1]), (first + w, grid.shape[2])]
                return grid[sample, top + h, first + w, block, v].within(bounds, outside)

            for h in code.range(height):
                for v in code.range(run):
                    values = [place(not back, h, w, v).vector() for w in range(width)]
                    for q, value in enumerate(product(right, values)):
                        half.shifted(v * height + h).store(value, q * row)
            for column in code.range(len(right)):
                for v in code.range(run):
                    values = half.shifted(column * row + v * height).vectors(height)
                    for p, value in enumerate(product(left, values)):
                        target = place(back, p, column, v)
                        target.store(target.vector() + value if add else value)


def _product(a: np.ndarray, b: np.ndarray, out: np.ndarray, add: bool = False) -> Stage:
    """`out = a @ b` or `+=`, in blocks whose sums fill three quarters of the registers."""
    width = _divisor(b.shape[2] // lanes(), lanes() // 4)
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
            rows = [code.lesser(block * height + r, count - 1) for r in range(height)]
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
