"""Variational Bayes routing between matrix capsules."""

import math
from collections.abc import Callable
from typing import Protocol

from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Tensor
from keras_capsules.ops import _softmax
from keras_capsules.ops._em_routing import LARGEST_VOTE
from keras_capsules.ops._squash import upcast
from keras_capsules.ops._votes import apply_mask, checked_votes

LOG_2_PI_E = math.log(2 * math.pi * math.e)


def variational_bayes_routing(
    votes: Tensor,
    activations: Tensor,
    *,
    iterations: int = 3,
    mask: Tensor = None,
    softmax: Callable[..., Tensor] = _softmax.softmax,
    return_assignments: bool = False,
) -> tuple[Tensor, ...]:
    """Fit a Bayesian mixture to the votes (De Sousa Ribeiro, Leontidis and Kollias, 2020).

    With diagonal covariances, H numbers in a vote, ψ the digamma function, and R_ij = 1 / parents:

        update: r_ij = a_i R_ij;  κ_j = 1 + Σ_i r_ij;  n_j = H + κ_j;  μ_j = Σ_i r_ij V_ij / κ_j
                S_j = 1 + μ_j² + Σ_i r_ij (V_ij - μ_j)²;  π_j = ψ(κ_j) - ψ(Σ κ)
                L_j = H ln 2 + Σ_h (ψ((n_j - h) / 2) - ln S_jh)
        assign: D_ij = n_j Σ_h (V_ijh - μ_jh)² / S_jh
                R_i = softmax over parents of π_j + ½ L_j - H / 2κ_j - ½ D_ij

    Args:
        votes: `(batch, children, parents, dim)`.
        activations: The children's activations, `(batch, children)`.
        iterations: The number of updates.
        mask: `(batch, children)`, false for padding, which then has no effect.
        softmax: Normalises logits `(batch, children, parents)` over each child's parents.
        return_assignments: Also return the last R, `(batch, children, parents)`.

    Returns:
        μ, `(batch, parents, dim)`, and the cost ½ exp(π_j) (H ln 2πe - L_j), `(batch, parents)`, in
        at least float32. `routing.VariationalBayes` normalises them into poses and activations.
    """
    votes, activations = apply_mask(upcast(votes), mask), apply_mask(upcast(activations), mask)
    votes = ops.clip(checked_votes(votes, activations), -LARGEST_VOTE, LARGEST_VOTE)
    children_active = ops.expand_dims(ops.cast(activations, votes.dtype), 2)
    parents, dim = votes.shape[2:]
    assignments = ops.ones_like(votes[:, :, :, 0]) / parents
    for remaining in reversed(range(_checks.integer("iterations", iterations))):
        weights = ops.expand_dims(assignments * children_active, 3)
        count = 1 + ops.sum(weights, axis=1)
        degrees = count + dim
        mean = ops.sum(weights * votes, axis=1) / count
        errors = ops.square(votes - ops.expand_dims(mean, 1))
        scatter = 1 + ops.square(mean) + ops.sum(weights * errors, axis=1)
        log_share = digamma(ops, count) - digamma(ops, ops.sum(count, axis=1, keepdims=True))
        terms = digamma(ops, (degrees - ops.cast(ops.arange(dim), votes.dtype)) / 2)
        log_precision = dim * math.log(2) + ops.sum(terms - ops.log(scatter), 2, keepdims=True)
        if remaining:
            start = ops.swapaxes(log_share + 0.5 * log_precision - 0.5 * dim / count, 1, 2)
            distance = ops.sum(errors * ops.expand_dims(degrees / scatter, 1), axis=3)
            assignments = softmax(start - 0.5 * distance)
    cost = ops.squeeze(0.5 * ops.exp(log_share) * (dim * LOG_2_PI_E - log_precision), 2)
    return (mean, cost, apply_mask(assignments, mask)) if return_assignments else (mean, cost)


class _HasLog(Protocol):
    """`keras.ops`, or what stands in for it within a kernel."""

    def log(self, x: Tensor, /) -> Tensor: ...


def digamma(ops: _HasLog, x: Tensor) -> Tensor:
    """For x of at least 1, to float32's precision: four steps up, then the asymptotic series."""
    inverse = 1 / (x + 4)
    square = inverse * inverse
    series = square * (1 / 12 - square * (1 / 120 - square / 252))
    steps = (2 * x + 1) / (x * (x + 1)) + (2 * x + 5) / ((x + 2) * (x + 3))
    return ops.log(x + 4) - 0.5 * inverse - series - steps
