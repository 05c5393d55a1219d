"""Steps around the routing that ordinary ops take in many passes over memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor, tensorflow
from keras_capsules.kernels import _bridge
from keras_capsules.kernels._bridge import Buffer
from keras_capsules.kernels._permission import may_run
from keras_capsules.kernels._running import Stage, kernel, lanes

if TYPE_CHECKING:
    from keras_capsules.kernels._code import Array, Code, Place, Value


def clip(x: Tensor, bound: float, training: bool) -> Tensor:
    """`ops.clip(x, -bound, bound)`, whose own gradient in TensorFlow is several times slower."""
    if not training or not may_run(training, x):
        return ops.clip(x, -bound, bound)

    def with_gradient(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        y = ops.clip(x, -bound, bound)
        return y, lambda upstream: upstream * ops.cast(ops.equal(x, y), x.dtype)

    return tensorflow().custom_gradient(with_gradient)(x)


def can_gate(x: Tensor, training: bool) -> bool:
    fixed = None not in tuple(x.shape)[1:]
    return training and fixed and may_run(training, x) and x.shape[-1] % lanes() == 0


def gated(x: Tensor, by_channel: Tensor, weights: Tensor) -> Tensor:
    """x (1 + sigmoid(by_channel + x · weights)).

    The shapes are `(batch, positions, channels)`, `(batch, channels)` and `(channels, 1)`.
    """
    vectors = x.shape[-1] // lanes()
    shape = (None, x.shape[1], vectors * lanes())

    def plain(x: Tensor, by_channel: Tensor, weights: Tensor) -> list[Tensor]:
        return [x * (1 + ops.sigmoid(by_channel[:, None] + ops.matmul(x, weights)))]

    def stage(function: Callable[..., Stage], *arrays: np.ndarray) -> list[Stage]:
        return [function(vectors, *arrays)]

    def forward(x: Tensor, by_channel: Tensor, weights: Tensor) -> _bridge.Differentiated:
        inputs = [
            Buffer("features", x, shape),
            Buffer("channel logits", by_channel, (None, shape[2])),
            Buffer("spatial weights", weights, (shape[2], 1)),
        ]

        def backward(upstream: Tensor) -> list[Tensor]:
            shapes = [(None, shape[2]), (None, shape[2]), shape]
            stages = functools.partial(stage, _gate_back)
            given = [*inputs, Buffer("gradients", upstream, shape)]
            d_channel, d_weights, d_x = _bridge.call(stages, given, shapes, zeros=2)
            return [d_x, d_channel, ops.sum(d_weights, axis=0)[:, None]]

        return _bridge.call(functools.partial(stage, _gate), inputs, [shape]), backward

    return _bridge.differentiable(forward, plain, [x, by_channel, weights])[0]


def _gates(
    code: Code, vectors: int, x: Place, by_channel: Place, weights: Place
) -> Iterator[tuple[Value, Value, Value]]:
    """For the places of one position: each vector's offset, its values and its gate."""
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
def _gate_back(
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
