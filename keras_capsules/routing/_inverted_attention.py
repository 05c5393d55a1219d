"""Routing by inverted dot-product attention."""

import functools
from typing import Any

from keras import ops

from keras_capsules import _checks, kernels
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.ops import inverted_attention_routing
from keras_capsules.routing._lazy_votes import Parents, Votes, fused_or
from keras_capsules.routing._routing import StoredByName, plain_call


@register
class InvertedAttention(StoredByName):
    """Inverted dot-product attention routing (Tsai, Srivastava, Goh and Salakhutdinov, 2020).

    It follows `ops.inverted_attention_routing`, and learns the normalisation's `gain` and `offset`.
    In a convolutional layer, the softmax stays within each window.

    It routes vector and matrix capsules, but uses no activations: it ignores the children's, and
    gives every parent an activation of 1. Nor does a parent's length say much, as it is normalised.
    Read class scores from the poses with a dense layer.

    Input: votes `(batch, children, parents, dim)`. Output: `(batch, parents, dim)`.

    Args:
        iterations: How often the parents are computed. 1 has no attention.

    >>> InvertedAttention()(keras.ops.ones((1, 7, 3, 5))).shape
    TensorShape([1, 3, 5])
    """

    gives_activations = False

    def __init__(self, *, iterations: int = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.iterations = _checks.integer("iterations", iterations)

    def build(self, votes_shape: Shape) -> None:
        self.gain = self.add_weight(name="gain", shape=votes_shape[3:], initializer="ones")
        self.offset = self.add_weight(name="offset", shape=votes_shape[3:], initializer="zeros")

    def call(self, votes: Tensor, activations: Tensor = None, mask: Tensor = None) -> Parents:
        return _with_ones(self._route(votes, mask)[0], activations)

    def couplings(self, votes: Tensor, mask: Tensor = None) -> Tensor:
        return self._route(votes, mask)[1]

    def _route(self, votes: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return inverted_attention_routing(
            votes,
            self.gain,
            self.offset,
            iterations=self.iterations,
            mask=mask,
            softmax=functools.partial(self.softmax, across_windows=False),
            return_couplings=True,
        )

    def fast_call(self, votes: Votes, training: bool = False) -> Parents:
        if votes.offsets is not None:
            return plain_call(self, votes, training)
        settings = (self.gain, self.offset, self.iterations)
        return fused_or(
            lambda children: _with_ones(kernels.inverted(children, *settings), votes.activations),
            lambda: plain_call(self, votes, training),
            votes,
            training,
        )


def _with_ones(poses: Tensor, activations: Tensor) -> Parents:
    return poses if activations is None else (poses, ops.ones_like(poses[:, :, 0]))
