"""Routing by self-attention."""

from typing import Any

from keras import ops

from keras_capsules import kernels
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.ops import ACTIVATIONS, Activation, activation_name, self_attention_routing
from keras_capsules.routing._lazy_votes import Votes, fused_or
from keras_capsules.routing._routing import StoredByName, plain_call


@register
class SelfAttention(StoredByName):
    """Self-attention routing between vector capsules (Mazzia, Salvetti and Chiaberge, 2021).

    It takes one pass, as `ops.self_attention_routing` sets out, and learns a `bias` on the
    couplings for each of the layer's matrices.

    Input: votes `(batch, children, parents, dim)`. Output: `(batch, parents, dim)`.

    Args:
        activation: `"e_squash"`, `"squash"` or None.

    >>> SelfAttention()(keras.ops.ones((1, 7, 3, 5))).shape
    TensorShape([1, 3, 5])
    """

    def __init__(self, *, activation: str | Activation | None = "e_squash", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = activation_name(activation)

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
        def with_bias(attended: Tensor) -> Tensor:
            matrices, parents, inner, dim = votes.kernel.shape
            pooled = ops.reshape(ops.sum(votes.groups(), axis=2), (-1, matrices * inner))
            bias = self.per_matrix(self.bias)
            biased = ops.swapaxes(votes.kernel * bias[:, :, None, None], 1, 2)
            extra = ops.matmul(pooled, ops.reshape(biased, (matrices * inner, parents * dim)))
            return ACTIVATIONS[self.activation](attended + ops.reshape(extra, (-1, parents, dim)))

        return fused_or(
            lambda children: with_bias(kernels.self_attention(children)),
            lambda: plain_call(self, votes, training),
            votes,
            training,
        )
