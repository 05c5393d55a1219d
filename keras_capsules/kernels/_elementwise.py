"""Clipping, attention and the squashes, for which ordinary ops take many passes over memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor, tensorflow
from keras_capsules.kernels._autodiff import Number, Ops, Tape
from keras_capsules.kernels._bridge import OutputsAndBackward, call_kernels, differentiable, may_run
from keras_capsules.kernels._runtime import Stage, kernel, lanes
from keras_capsules.ops import SATURATED, SHORTEST, Activation, activation_function

if TYPE_CHECKING:
    from keras_capsules.kernels._language import Array, Code, Pointer, Value

_SMALLEST_SAMPLE = 2048  # numbers; below it, calling a kernel costs more than it saves
_LARGEST_CAPSULE = 16


def clip(x: Tensor, bound: float, training: bool) -> Tensor:
    """Compute `ops.clip(x, -bound, bound)`, with a gradient several times faster than its own."""
    if not training or not may_run(training, x):
        return ops.clip(x, -bound, bound)

    def with_gradient(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        y = ops.clip(x, -bound, bound)
        return y, lambda upstream: upstream * ops.cast(ops.equal(x, y), x.dtype)

    return tensorflow().custom_gradient(with_gradient)(x)


def can_gate(x: Tensor, training: bool) -> bool:
    """Return whether `gated` may run, and is written for this shape."""
    fixed = None not in tuple(x.shape)[1:]
    return training and fixed and may_run(training, x) and x.shape[-1] % lanes() == 0


def gated(x: Tensor, by_channel: Tensor, weights: Tensor) -> Tensor:
    """Compute x (1 + sigmoid(by_channel + x · weights)).

    The shapes are `(batch, positions, channels)`, `(batch, channels)` and `(channels, 1)`.
    """
    vectors = x.shape[-1] // lanes()
    shape = (None, x.shape[1], vectors * lanes())

    def plain(x: Tensor, by_channel: Tensor, weights: Tensor) -> list[Tensor]:
        return [x * (1 + ops.sigmoid(by_channel[:, None] + ops.matmul(x, weights)))]

    def forward(x: Tensor, by_channel: Tensor, weights: Tensor) -> OutputsAndBackward:
        inputs = {
            "features": (x, shape),
            "channel logits": (by_channel, (None, shape[2])),
            "spatial weights": (weights, (shape[2], 1)),
        }

        def backward(upstream: Tensor) -> list[Tensor]:
            d_channel, d_weights, d_x = call_kernels(
                lambda *arrays: [_gate_gradients(vectors, *arrays)],
                {**inputs, "gradients": (upstream, shape)},
                [(None, shape[2]), (None, shape[2]), shape],
                zeros=2,
            )
            return [d_x, d_channel, ops.sum(d_weights, axis=0)[:, None]]

        return call_kernels(lambda *arrays: [_gate(vectors, *arrays)], inputs, [shape]), backward

    return differentiable(forward, plain, [x, by_channel, weights])[0]


def _gates(
    code: Code, vectors: int, x: Pointer, by_channel: Pointer, weights: Pointer
) -> Iterator[tuple[Value, Value, Value]]:
    """Yield the offset, the values and the gate of each vector at one position."""
    total = code.variables([0.0])
    for number in code.range(vectors):
        total[0] += x.shifted(number).vector() * weights.shifted(number).vector()
    spatial = code.total(total[0])
    for number in code.range(vectors):
        logit = code.maximum(-60.0, by_channel.shifted(number).vector() + spatial)
        yield number, x.shifted(number).vector(), 1 / (1 + code.exp(0 - logit))


@kernel
def _gate(
    code: Code, vectors: int, x: Array, by_channel: Array, weights: Array, out: Array
) -> None:
    for at in code.tasks(*x.shape[:2]):
        for number, value, gate in _gates(code, vectors, x[at], by_channel[at[0]], weights[0]):
            out[at].shifted(number).store(value + value * gate)


@kernel
def _gate_gradients(
    code: Code, vectors: int, x: Array, by_channel: Array, weights: Array, *d: Array
) -> None:
    upstream, d_channel, d_weights, d_x = d
    for (sample,) in code.tasks(x.shape[0]):
        for position in code.range(x.shape[1]):
            at, total = (sample, position), code.variables([0.0])
            for number, value, gate in _gates(code, vectors, x[at], by_channel[sample], weights[0]):
                d_y = upstream[at].shifted(number).vector()
                d_logit = d_y * value * gate * (1 - gate)
                d_channel[sample].shifted(number).add(d_logit)
                d_x[at].shifted(number).store(d_y + d_y * gate)
                total[0] += d_logit
            d_spatial = code.total(total[0])
            for number in code.range(vectors):
                d_x[at].shifted(number).add(d_spatial * weights[0].shifted(number).vector())
                d_weights[sample].shifted(number).add(d_spatial * x[at].shifted(number).vector())


def squash_formula(ops: Ops, vector: list[Number], activation: str | None) -> list[Number]:
    """Compute `activation_function(activation)` of one capsule, as a formula for a kernel."""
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


def squash(x: Tensor, activation: str | Activation | None, training: bool) -> Tensor:
    """Apply `activation_function(activation)`, through a kernel where that is faster."""
    plain, sample = activation_function(activation), tuple(x.shape)[1:]
    if not isinstance(activation, str) or not (training and may_run(training, x)) or None in sample:
        return plain(x)
    size, dim = math.prod(sample), sample[-1]
    if size < _SMALLEST_SAMPLE or size % (dim * lanes()) or dim > _LARGEST_CAPSULE:
        return plain(x)

    def stages(*arrays: np.ndarray) -> list[Stage]:
        return [_squash(activation, dim, [a.reshape(-1, dim * lanes()) for a in arrays])]

    def forward(x: Tensor) -> OutputsAndBackward:
        shape = (None, *sample)
        inputs = {"capsules": (x, shape)}

        def backward(upstream: Tensor) -> list[Tensor]:
            return call_kernels(stages, {**inputs, "gradients": (upstream, shape)}, [shape])

        return call_kernels(stages, inputs, [shape]), backward

    return differentiable(forward, lambda x: [plain(x)], [x])[0]


@kernel
def _squash(code: Code, activation: str, dim: int, arrays: list[Array]) -> None:
    """Squash x. With an upstream gradient between x and the output, compute x's gradient."""
    x, *upstream, out = arrays
    for (row,) in code.tasks(x.shape[0]):
        tape = Tape(code)
        capsule = tape.watch(x[row].interleaved(dim))
        result = squash_formula(tape, capsule, activation)
        if upstream:
            tape.backpropagate(result, upstream[0][row].interleaved(dim))
            out[row].store_interleaved([v.gradient or v.value * 0.0 for v in capsule])
        else:
            out[row].store_interleaved([v.value for v in result])
