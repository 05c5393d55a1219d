"""The routings by attention."""

import functools
from typing import Any

from keras import ops

from keras_capsules import _checks, kernels
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.ops import (
    Activation,
    activation_function,
    checked_activation,
    inverted_attention_routing,
    self_attention_routing,
)
from keras_capsules.routing._base import RoutingWithConfig, plain_call
from keras_capsules.routing._votes import Parents, Votes, route_by_kernel_or


@register
class SelfAttention(RoutingWithConfig):
    """Self-attention routing between vector capsules (Mazzia, Salvetti and Chiaberge, 2021).

    It takes one pass, as `ops.self_attention_routing` sets out, and learns a `bias` on the
    couplings for each of the layer's matrices.

    Input: votes `(batch, children, parents, dim)`. Output: `(batch, parents, dim)`.

    Args:
        activation: `"e_squash"`, `"squash"`, None, or your own function along the last axis.

    >>> SelfAttention()(keras.ops.ones((1, 7, 3, 5))).shape
    TensorShape([1, 3, 5])
    """

    def __init__(self, *, activation: str | Activation | None = "e_squash", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = checked_activation(activation)

    def compute_output_shape(self, votes_shape: Shape) -> Shape:
        return (votes_shape[0], *votes_shape[2:])

    def build(self, votes_shape: Shape) -> None:
        shape = (self.num_matrices(votes_shape), votes_shape[2])
        self.bias = self.add_weight(name="bias", shape=shape, initializer="zeros")

    def call(self, votes: Tensor, mask: Tensor = None) -> Tensor:
        return self._route(votes, mask)[0]

    def couplings(self, votes: Tensor, mask: Tensor = None) -> Tensor:
        return self._route(votes, mask)[1]

    def _route(self, votes: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return self_attention_routing(
            votes,
            bias=self.per_child(self.bias, votes),
            activation=self.activation,
            mask=mask,
            softmax=self.softmax,
            return_couplings=True,
        )

    def fast_call(self, votes: Votes, training: bool = False) -> Tensor:
        def fused(children: kernels.Children) -> Tensor:
            attended = kernels.self_attention(children)
            matrices, parents, inner, dim = votes.kernel.shape
            pooled = ops.reshape(ops.sum(votes.groups(), axis=2), (-1, matrices * inner))
            bias = self.per_matrix(self.bias)
            biased = ops.swapaxes(votes.kernel * bias[:, :, None, None], 1, 2)
            extra = ops.matmul(pooled, ops.reshape(biased, (matrices * inner, parents * dim)))
            return activation_function(self.activation)(
                attended + ops.reshape(extra, (-1, parents, dim))
            )

        return route_by_kernel_or(fused, lambda: plain_call(self, votes, training), votes, training)


@register
class InvertedAttention(RoutingWithConfig):
    """Inverted dot-product attention routing (Tsai, Srivastava, Goh and Salakhutdinov, 2020).

    It follows `ops.inverted_attention_routing`, and learns the normalisation's `gain` and `offset`.
    In a convolutional layer, the softmax stays within each window.

    It routes vector and matrix capsules, but uses no activations: it ignores the children's, and
    gives every parent an activation of 1. Nor does a parent's length say much, as it is normalised.
    Read class scores from the poses with a dense layer.

    Input: votes `(batch, children, parents, dim)`. Output: `(batch, parents, dim)`.

    Args:
        iterations: How many times the parents are computed. 1 has no attention.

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
        return _with_unit_activations(self._route(votes, mask)[0], activations)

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

        def fused(children: kernels.Children) -> Parents:
            poses = kernels.inverted_attention(children, self.gain, self.offset, self.iterations)
            return _with_unit_activations(poses, votes.activations)

        return route_by_kernel_or(fused, lambda: plain_call(self, votes, training), votes, training)


def _with_unit_activations(poses: Tensor, activations: Tensor) -> Parents:
    return poses if activations is None else (poses, ops.ones_like(poses[:, :, 0]))
