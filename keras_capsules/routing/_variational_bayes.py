"""Routing by variational Bayes."""

from typing import Any

import keras
from keras import ops

from keras_capsules import _checks, kernels
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.ops import variational_bayes_routing
from keras_capsules.routing._lazy_votes import Votes, fused_or
from keras_capsules.routing._routing import StoredByName


@register
class VariationalBayes(StoredByName):
    """Variational Bayes routing (De Sousa Ribeiro, Leontidis and Kollias, 2020).

        pose_j = BN(μ_j);   a_j = sigmoid(BN(β_a - β_u - cost_j))

    μ and the cost are those of `ops.variational_bayes_routing`. Each batch normalisation is per
    type, without gain or offset, so in training a sample's result depends on its batch. It cancels
    `beta_a` and `beta_u`, which are kept because the authors count them.

    Input: votes `(batch, children, parents, dim)` and activations `(batch, children)`.
    Output: poses `(batch, parents, dim)` and activations `(batch, parents)`.

    Args:
        iterations: The number of updates.

    >>> VariationalBayes()(keras.ops.ones((1, 7, 3, 16)), keras.ops.ones((1, 7)))[1].shape
    TensorShape([1, 3])
    """

    def __init__(self, *, iterations: int = 3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.iterations = _checks.integer("iterations", iterations)

    def compute_output_shape(self, votes_shape: Shape) -> tuple[Shape, Shape]:
        batch, _, parents, dim = votes_shape
        return (batch, parents, dim), (batch, parents)

    def build(self, votes_shape: Shape) -> None:
        self.beta_u, self.beta_a = (
            self.add_weight(name=name, shape=(votes_shape[2],), initializer="zeros")
            for name in ("beta_u", "beta_a")
        )
        bare = {"axis": 1, "momentum": 0.9, "epsilon": 1e-5, "center": False, "scale": False}
        self.pose_norm, self.activation_norm = (
            keras.layers.BatchNormalization(**bare, dtype=self.variable_dtype, name=name)
            for name in ("pose_norm", "activation_norm")
        )
        self.pose_norm.build((None, *votes_shape[2:]))
        self.activation_norm.build((None, votes_shape[2]))

    def call(
        self, votes: Tensor, activations: Tensor, training: bool = False, mask: Tensor = None
    ) -> tuple[Tensor, Tensor]:
        mean, cost, _ = self._route(votes, activations, mask)
        return self._normalized(mean, cost, training)

    def couplings(  # type: ignore[override]
        self, votes: Tensor, activations: Tensor, mask: Tensor = None
    ) -> Tensor:
        return self._route(votes, activations, mask)[2]

    def _route(self, votes: Tensor, activations: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        return variational_bayes_routing(
            votes,
            activations,
            iterations=self.iterations,
            mask=mask,
            softmax=self.softmax,
            return_assignments=True,
        )

    def _normalized(self, mean: Tensor, cost: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        training = training and self.trainable
        logit = self.activation_norm(-cost + self.beta_a - self.beta_u, training=training)
        return self.pose_norm(mean, training=training), ops.sigmoid(logit)

    def fast_call(self, votes: Votes, training: bool = False) -> tuple[Tensor, Tensor]:
        mean, cost = fused_or(
            lambda children: kernels.variational(children, self.iterations),
            lambda: self._route(votes.compute(), votes.activations, votes.mask)[:2],
            votes,
            training,
        )
        return self._normalized(mean, cost, training)
