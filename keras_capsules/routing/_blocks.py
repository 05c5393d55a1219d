"""Training on votes that are too many to keep: a part of the batch at a time, recomputed."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import keras
from keras import ops

from keras_capsules._backend import Tensor
from keras_capsules.routing._lazy_votes import Votes

_BLOCKS = 4
_FROM_VALUES = 2**20  # in the votes of one sample


def in_blocks(
    route: Callable[..., tuple[Tensor, ...]],
    votes: Votes,
    weights: Sequence[Tensor],
    training: bool,
) -> tuple[Tensor, ...]:
    """`route(votes, *weights)` for matrix capsules, which must read no other weights."""
    windows = 1 if votes.windows is None else votes.windows.count
    values = windows * math.prod(votes.children.shape[1:]) * votes.kernel.shape[1]
    if not training or values < _FROM_VALUES:
        return route(votes, *weights)
    rows = ops.shape(votes.children)[0]
    missing = -rows % (_BLOCKS * windows)

    def blocks(x: Tensor) -> Tensor:
        filled = ops.concatenate([x, ops.zeros((missing, *x.shape[1:]), x.dtype)])
        return ops.reshape(filled, (_BLOCKS, -1, *x.shape[1:]))

    @keras.remat
    def one(
        children: Tensor, activations: Tensor, kernel: Tensor, *weights: Tensor
    ) -> list[Tensor]:
        own = {"children": children, "activations": activations, "kernel": kernel}
        return list(route(dataclasses.replace(votes, **own), *weights))

    shared = [ops.copy(ops.convert_to_tensor(x)) for x in (votes.kernel, *weights)]
    results = ops.map(
        lambda block: one(*block, *shared), [blocks(votes.children), blocks(votes.activations)]
    )
    return tuple(ops.reshape(x, (-1, *x.shape[2:]))[:rows] for x in results)
