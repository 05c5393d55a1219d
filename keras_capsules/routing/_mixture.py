"""The routings that fit a mixture of Gaussians to the votes of matrix capsules."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_capsules import _checks, kernels
from keras_capsules._backend import Shape, Tensor, on_cpu, register
from keras_capsules.ops import (
    INVERSE_TEMPERATURE,
    TEMPERATURE,
    VARIANCE_FLOOR,
    EMSettings,
    em_routing,
    fast,
    variational_bayes_routing,
)
from keras_capsules.routing._base import RoutingWithConfig, plain_call
from keras_capsules.routing._votes import Parents, Votes, route_by_kernel_or

_BLOCKS = 4
_BLOCKS_FROM_VALUES = 2**20  # in the votes of one sample


class _MixtureRouting(RoutingWithConfig):
    """A routing that returns poses and activations, and learns two costs for each parent."""

    def compute_output_shape(self, votes_shape: Shape) -> tuple[Shape, Shape]:
        batch, _, parents, dim = votes_shape
        return (batch, parents, dim), (batch, parents)

    def build(self, votes_shape: Shape) -> None:
        self.beta_u = self.add_weight(name="beta_u", shape=votes_shape[2:3], initializer="zeros")
        self.beta_a = self.add_weight(name="beta_a", shape=votes_shape[2:3], initializer="zeros")


@register
class EM(_MixtureRouting):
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
        self._settings()  # checks them

    def _settings(self) -> EMSettings:
        return EMSettings(*(getattr(self, f.name) for f in dataclasses.fields(EMSettings)))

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
            inputs = (votes.by_parent(), votes.activations, *betas, settings)
            return fast.route_by_moments(*inputs, windows=votes.windows, training=training)

        return route_by_kernel_or(
            lambda children: kernels.em(children, *betas, settings),
            lambda: _route_in_blocks(route, votes, betas, training),
            votes,
            training,
        )


@register
class VariationalBayes(_MixtureRouting):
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

    def build(self, votes_shape: Shape) -> None:
        super().build(votes_shape)
        options = {"axis": 1, "momentum": 0.9, "epsilon": 1e-5, "center": False, "scale": False}
        self.pose_norm, self.activation_norm = (
            keras.layers.BatchNormalization(**options, dtype=self.variable_dtype, name=name)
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
        mean, cost = route_by_kernel_or(
            lambda children: kernels.variational_bayes(children, self.iterations),
            lambda: self._route(votes.compute(), votes.activations, votes.mask)[:2],
            votes,
            training,
        )
        return self._normalized(mean, cost, training)


def _route_in_blocks(
    route: Callable[..., Parents], votes: Votes, weights: Sequence[Tensor], training: bool
) -> tuple[Tensor, ...]:
    """Return `route(votes, *weights)`, which must read no other weights.

    If the votes are too many to keep in training on a CPU, it takes a part of the batch at a time,
    and computes that part again for the gradient.
    """
    windows = 1 if votes.windows is None else votes.windows.count
    values = windows * math.prod(votes.children.shape[1:]) * votes.kernel.shape[1]
    if not training or values < _BLOCKS_FROM_VALUES or not on_cpu():
        return route(votes, *weights)
    rows = ops.shape(votes.children)[0]
    missing = -rows % (_BLOCKS * windows)

    def blocks(x: Tensor) -> Tensor:
        padded = ops.concatenate([x, ops.zeros((missing, *x.shape[1:]), x.dtype)])
        return ops.reshape(padded, (_BLOCKS, -1, *x.shape[1:]))

    @keras.remat
    def route_block(
        children: Tensor, activations: Tensor, kernel: Tensor, *weights: Tensor
    ) -> list[Tensor]:
        part = dataclasses.replace(votes, children=children, activations=activations, kernel=kernel)
        return list(route(part, *weights))

    shared = [ops.copy(ops.convert_to_tensor(x)) for x in (votes.kernel, *weights)]
    inputs = [blocks(votes.children), blocks(votes.activations)]
    results = ops.map(lambda block: route_block(*block, *shared), inputs)
    return tuple(ops.reshape(x, (-1, *x.shape[2:]))[:rows] for x in results)
