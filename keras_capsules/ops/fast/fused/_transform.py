"""The constant transforms of the transform convolution, along both axes in one pass over memory."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor
from keras_capsules.ops.fast.fused import _bridge
from keras_capsules.ops.fast.fused._running import Stage, kernel, lanes

if TYPE_CHECKING:
    from keras_capsules.ops.fast.fused._code import Code

_Matrix = tuple[tuple[float, ...], ...]
_AXES = "hwn"
_BUFFER = 4096  # vectors on a thread's stack
_MOST_VECTORS = 8  # along the channels in one task: long runs in memory, and a tile in the cache


def applies(training: bool, x: Tensor, kernel: Tensor) -> bool:
    return _bridge.applies(training, x, kernel) and not any(n % lanes() for n in kernel.shape[2:])


def both_axes(first: np.ndarray, second: np.ndarray, x: Tensor, given: str, wanted: str) -> Tensor:
    """Apply two matrices to the axes h and w of `x`, whose last axis is a multiple of the lanes.

    `given` and `wanted` order the three other axes, h, w and n, of the input and of the result.
    """

    def apply(left: np.ndarray, right: np.ndarray, x: Tensor, given: str, wanted: str) -> Any:
        sizes = {"h": len(left), "w": len(right), "n": x.shape[given.index("n")]}
        vectors = x.shape[-1] // lanes()
        most = max(min(_MOST_VECTORS, _BUFFER // (left.shape[1] * len(right))), 1)
        run = max(n for n in range(1, most + 1) if vectors % n == 0)
        matrices = [tuple(map(tuple, np.where(abs(m) < 1e-12, 0, m))) for m in (left, right)]

        def stages(*arrays: np.ndarray) -> Iterator[Stage]:
            views = (
                array.reshape(*array.shape[:3], vectors // run, run, lanes()).transpose(
                    *map(order.index, _AXES), 3, 4, 5
                )
                for array, order in zip(arrays, (given, wanted), strict=True)
            )
            yield _transform(*matrices, run, *views)

        shape = (*(sizes[axis] for axis in wanted), x.shape[-1])
        return _bridge.call(stages, [x], [shape], length=ops.shape(x)[given.index("n")])

    def forward(x: Tensor) -> Any:
        def backward(upstream: Tensor) -> Any:
            return apply(first.T, second.T, upstream, wanted, given)

        return apply(first, second, x, given, wanted), backward

    def plain(x: Tensor) -> list[Tensor]:
        left, right = (ops.convert_to_tensor(m, x.dtype) for m in (first, second))
        result = wanted.replace("h", "p").replace("w", "q")
        return [ops.einsum(f"ph,qw,{given}c->{result}c", left, right, x)]

    return _bridge.differentiable(forward, plain, [x])[0]


@kernel
def _transform(code: "Code", left: _Matrix, right: _Matrix, run: int, x: Any, out: Any) -> None:
    def product(matrix: _Matrix, values: list[Any]) -> Iterator[Any]:
        for row in matrix:
            used = [(value, entry) for value, entry in zip(values, row, strict=True) if entry]
            yield code.dot(*zip(*used, strict=True)) if used else 0.0

    height, width = len(left[0]), len(right[0])
    # The odd length keeps a column's places from sharing one set of the cache.
    row, half = height * run + 1, code.buffer(len(right) * (height * run + 1))
    for n, block in code.tasks(*x.shape[2:4]):
        for h in code.range(height):
            for v in code.range(run):
                values = [x[h, w, n, block, v].vector() for w in range(width)]
                for q, value in enumerate(product(right, values)):
                    half.shifted(v * height + h).store(value, q * row)
        for column in code.range(len(right)):
            for v in code.range(run):
                values = half.shifted(column * row + v * height).vectors(height)
                for p, value in enumerate(product(left, values)):
                    out[p, column, n, block, v].store(value)
