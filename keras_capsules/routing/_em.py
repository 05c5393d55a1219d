"""Routing by expectation and maximisation."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from keras_capsules import _checks, kernels
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.ops import (
    INVERSE_TEMPERATURE,
    TEMPERATURE,
    VARIANCE_FLOOR,
    EMSettings,
    em_routing,
    fast,
)
from keras_capsules.routing._blocks import in_blocks
from keras_capsules.routing._lazy_votes import Votes, fused_or
from keras_capsules.routing._routing import StoredByName, plain_call


@register
class EM(StoredByName):
    """EM routing between matrix capsules (Hinton, Sabour and Frosst, 2018).

    It fits a Gaussian to each parent's votes, as `ops.em_routing` sets out, and learns the costs
    `beta_u` and `beta_a`.

    Input: votes `(batch, children, parents, dim)` and activations `(batch, children)`.
    Output: poses `(batch, parents, dim)` and activations `(batch, parents)`.

    Args:
        iterations, inverse_temperature, temperature, variance_floor, normalize_cost:
            As in `ops.em_routing`.

    >>> poses, activations = EM()(keras.ops.ones((1, 7, 3, 16)), keras.ops.ones((1, 7)))
    >>> poses.shape, activations.shape
    (TensorShape([1, 3, 16]), TensorShape([1, 3]))
    """

    def __init__(
        self,
        *,
        iterations: int = 3,
        inverse_temperature: float | Sequence[float] = INVERSE_TEMPERATURE,
        temperature: float = TEMPERATURE,
        variance_floor: float = VARIANCE_FLOOR,
        normalize_cost: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.iterations = iterations
        self.inverse_temperature = inverse_temperature
        self.temperature = temperature
        self.variance_floor = variance_floor
        self.normalize_cost = _checks.boolean("normalize_cost", normalize_cost)
        self._settings()

    def _settings(self) -> EMSettings:
        return EMSettings(*(getattr(self, f.name) for f in dataclasses.fields(EMSettings)))

    def compute_output_shape(self, votes_shape: Shape) -> tuple[Shape, Shape]:
        batch, _, parents, dim = votes_shape
        return (batch, parents, dim), (batch, parents)

    def build(self, votes_shape: Shape) -> None:
        self.beta_u, self.beta_a = (
            self.add_weight(name=name, shape=(votes_shape[2],), initializer="zeros")
            for name in ("beta_u", "beta_a")
        )

    def call(self, votes: Tensor, activations: Tensor, mask: Tensor = None) -> tuple[Tensor, ...]:
        return self._route(votes, activations, mask)[:2]

    def couplings(  # type: ignore[override]
        self, votes: Tensor, activations: Tensor, mask: Tensor = None
    ) -> Tensor:
        return self._route(votes, activations, mask)[2]

    def _route(self, votes: Tensor, activations: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        return em_routing(
            votes,
            activations,
            self.beta_u,
            self.beta_a,
            **vars(self._settings()),
            mask=mask,
            softmax=self.softmax,
            return_assignments=True,
        )

    def fast_call(self, votes: Votes, training: bool = False) -> tuple[Tensor, Tensor]:
        if votes.mask is not None:  # the cost depends on the number of children
            return plain_call(self, votes, training)
        betas, settings = (self.beta_u, self.beta_a), self._settings()

        def route(votes: Votes, *betas: Tensor) -> tuple[Tensor, Tensor]:
            known = (votes.by_parent(), votes.activations, *betas, settings)
            return fast.from_moments(*known, windows=votes.windows, training=training)

        return fused_or(
            lambda children: kernels.em(children, *betas, settings),
            lambda: in_blocks(route, votes, betas, training),
            votes,
            training,
        )
