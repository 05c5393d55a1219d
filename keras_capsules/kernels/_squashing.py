"""The squashes as formulas, and as one pass over memory for primary capsules."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import numpy as np

from keras_capsules._backend import Tensor
from keras_capsules.kernels import _bridge
from keras_capsules.kernels._permission import may_run
from keras_capsules.kernels._running import Stage, kernel, lanes
from keras_capsules.kernels._tracing import Number, Ops, Tape
from keras_capsules.ops import ACTIVATIONS, SATURATED, SHORTEST

if TYPE_CHECKING:
    from keras_capsules.kernels._code import Array, Code

_SMALLEST_SAMPLE = 2048  # numbers; below it, calling a kernel costs more than it saves
_LARGEST_CAPSULE = 16


def squashed(ops: Ops, vector: list[Number], activation: str | None) -> list[Number]:
    if activation is None:
        return vector
    sizes = [ops.stop_gradient(x) * sign for x in vector for sign in (1.0, -1.0)]
    scale = SATURATED / ops.maximum(functools.reduce(ops.maximum, sizes), SATURATED)
    vector = [x * scale for x in vector]
    square: Number = sum(x * x for x in vector)
    size = ops.maximum(ops.sqrt(square + 1e-20), SHORTEST)
    if activation == "squash":
        factor = size / (1 + size * size)
    else:
        half = ops.tanh(size / 2)
        factor = 2 * half / ((1 + half) * size)
    return [x * factor for x in vector]


def squash(x: Tensor, activation: str | None, training: bool) -> Tensor:
    """`ACTIVATIONS[activation](x)`, through a kernel where that pays."""
    plain, sample = ACTIVATIONS[activation], tuple(x.shape)[1:]
    if not (activation and training and may_run(training, x)) or None in sample:
        return plain(x)
    size, dim = math.prod(sample), sample[-1]
    if size < _SMALLEST_SAMPLE or size % (dim * lanes()) or dim > _LARGEST_CAPSULE:
        return plain(x)

    def stages(*arrays: np.ndarray) -> list[Stage]:
        return [_squash(activation, dim, [a.reshape(-1, dim * lanes()) for a in arrays])]

    def forward(x: Tensor) -> _bridge.Differentiated:
        def run(*upstream: Tensor) -> list[Tensor]:
            shape = (None, *sample)
            gradients = [_bridge.Buffer("gradients", d, shape) for d in upstream]
            return _bridge.call(stages, [_bridge.Buffer("capsules", x, shape), *gradients], [shape])

        return run(), run

    return _bridge.differentiable(forward, lambda x: [plain(x)], [x])[0]


@kernel
def _squash(code: Code, activation: str, dim: int, arrays: list[Array]) -> None:
    """With the result's gradient between input and output, it gives the input's."""
    x, *upstream, out = arrays
    for (row,) in code.tasks(x.shape[0]):
        tape = Tape(code)
        capsule = tape.watch(x[row].interleaved(dim))
        result = squashed(tape, capsule, activation)
        if upstream:
            tape.pull_back(result, upstream[0][row].interleaved(dim))
        values = (
            [v.gradient or v.value * 0.0 for v in capsule]
            if upstream
            else [v.value for v in result]
        )
        out[row].store_interleaved(values)
