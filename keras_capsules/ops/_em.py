"""EM routing between matrix capsules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Tensor
from keras_capsules.ops._moments import Moments, TrainingMoments
from keras_capsules.ops._softmax import softmax
from keras_capsules.ops._squash import widen
from keras_capsules.ops._windows import Windows

INVERSE_TEMPERATURE = 1.0
TEMPERATURE = 16.0
VARIANCE_FLOOR = 5e-4

LARGEST_POSE = 1e4  # Far above any trained pose; clipping here keeps fourth powers finite.
_LEAST_MASS = 1e-6
_RESOLUTION = 1e-5  # float32 cannot resolve a variance below this share of the squared mean


@dataclass(frozen=True)
class EM:
    """The settings of EM routing; see `em_routing`."""

    iterations: int
    inverse_temperature: float | Sequence[float]
    temperature: float
    variance_floor: float
    normalize_cost: bool

    def __post_init__(self) -> None:
        _checks.whole("routing_iterations", self.iterations)
        _checks.positive("temperature", self.temperature)
        _checks.positive("variance_floor", self.variance_floor)
        if len(self.schedule()) != self.iterations:
            raise ValueError(
                "`inverse_temperature` must be one number, or one for each of the "
                f"{self.iterations} iterations. Received: {self.inverse_temperature!r}"
            )

    def schedule(self) -> list[float]:
        """λ for each iteration."""
        if isinstance(self.inverse_temperature, Sequence):
            return [_checks.positive("inverse_temperature", x) for x in self.inverse_temperature]
        last = _checks.positive("inverse_temperature", self.inverse_temperature)
        return [last * (step + 1) / self.iterations for step in range(self.iterations)]


def em_routing(
    votes: Tensor,
    activations: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    *,
    iterations: int = 3,
    inverse_temperature: float | Sequence[float] = INVERSE_TEMPERATURE,
    temperature: float = TEMPERATURE,
    variance_floor: float = VARIANCE_FLOOR,
    normalize_cost: bool = True,
    return_assignments: bool = False,
) -> tuple[Any, ...]:
    """Fit one Gaussian for each parent to the children's votes (Hinton et al., 2018).

        M-step: r_ij = R_ij a_i;  m_j = Σ_i r_ij;  μ_j, σ²_j = mean and variance of V_ij under r
                a_j = sigmoid(λ (β_a - m_j Σ_h (β_u + ½ ln σ²_jh)))
        E-step: R_i = softmax over parents of (ln a_j + ln N(V_ij; μ_j, σ²_j)) / temperature

    `temperature=1, normalize_cost=False` is the published algorithm.

    Args:
        votes: `(batch, children, parents, dim)`.
        activations: The children's activations, `(batch, children)`.
        beta_u, beta_a: The learned costs, `(parents,)` each.
        iterations: The number of M-steps.
        inverse_temperature: λ for each iteration, or the last λ, reached in equal steps.
        temperature: Softens the E-step.
        variance_floor: Added to every variance.
        normalize_cost: Divide m_j by its value for uniform routing of fully active children,
            and average the cost over h, so that one λ suits layers of any size.
        return_assignments: Also return the last R, `(batch, children, parents)`.

    Returns:
        Poses `(batch, parents, dim)` and activations `(batch, parents)`, in at least float32.
    """
    votes, activations = widen(votes), widen(activations)
    if len(votes.shape) != 4 or tuple(activations.shape[1:]) != tuple(votes.shape[1:2]):
        raise ValueError(
            "`votes` must be (batch, children, parents, dim) and `activations` (batch, children). "
            f"Received: {tuple(votes.shape)} and {tuple(activations.shape)}"
        )
    settings = EM(iterations, inverse_temperature, temperature, variance_floor, normalize_cost)
    poses, presence, assignments = route_em(
        ops.transpose(ops.clip(votes, -LARGEST_POSE, LARGEST_POSE), (0, 2, 1, 3)),
        ops.cast(activations, votes.dtype),
        ops.cast(beta_u, votes.dtype),
        ops.cast(beta_a, votes.dtype),
        settings,
    )
    if return_assignments:
        return poses, presence, ops.transpose(assignments, (0, 2, 1))
    return poses, presence


def route_em(
    votes: Tensor,
    activations: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    settings: EM,
    *,
    windows: Windows | None = None,
    training: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Route `(batch, parents, children, dim)`; with windows, `batch` is `batch · windows`.

    Returns poses, activations and the assignments `(batch, parents, children)`.
    """
    _, parents, children, dim = votes.shape
    # PyTorch's custom gradients in Keras allow a single output only.
    by_hand = training and keras.config.backend() != "torch"
    moments = TrainingMoments(votes, 2 * settings.iterations - 1) if by_hand else Moments(votes)
    activations = ops.reshape(activations, (-1, 1, children))
    share = np.ones((1, 1, children), "float32") if windows is None else windows.share
    by_window = (-1, len(share), parents, children)
    cost_scale = parents / share.sum(-1, keepdims=True) if settings.normalize_cost else dim

    ones = ops.reshape(ops.ones_like(activations), (-1, len(share), 1, children))
    assignments = ops.tile(ops.multiply(ones, share / parents), (1, 1, parents, 1))
    for step, inverse_temperature in enumerate(settings.schedule(), start=1):
        assignments = ops.reshape(assignments, (-1, parents, children))
        weights = ops.expand_dims(assignments * activations, 2)
        mass = ops.sum(weights, axis=-1, keepdims=True)
        total, total_squares = moments.sums(weights)
        per_mass = ops.reciprocal(ops.maximum(mass, _LEAST_MASS))
        mean = total * per_mass
        squared = ops.square(mean)
        spread = ops.maximum(total_squares * per_mass - squared, _RESOLUTION * squared)
        variance = spread + settings.variance_floor
        log_deviation = 0.5 * ops.mean(ops.log(variance), axis=-1, keepdims=True)

        cost = mass * (ops.reshape(beta_u, (-1, 1, 1)) + log_deviation)
        cost = ops.multiply(ops.reshape(cost, (*by_window[:3], 1)), cost_scale)
        cost = ops.reshape(cost, (-1, parents, 1, 1))
        logit = inverse_temperature * (ops.reshape(beta_a, (-1, 1, 1)) - cost)
        if step == settings.iterations:
            break

        # ln p is a quadratic in the vote. Its constant ½ ln 2π cancels in the softmax.
        precision = ops.reciprocal(variance * settings.temperature)
        offset = (_log_sigmoid(logit) - dim * log_deviation) / settings.temperature
        offset = offset - 0.5 * ops.sum(squared * precision, axis=-1, keepdims=True)
        logits = ops.reshape(
            moments.quadratic(mean * precision, -0.5 * precision) + offset, by_window
        )
        assignments = softmax(logits, 2) if windows is None else windows.softmax(logits)

    return ops.squeeze(mean, 2), ops.sigmoid(ops.reshape(logit, (-1, parents))), assignments


def _log_sigmoid(x: Tensor) -> Tensor:
    """TFLite expands `ops.log_sigmoid` into a form that overflows."""
    low = ops.minimum(x, 0.0)
    return low - ops.log(ops.exp(low) + ops.exp(low - x))


def matrix_votes(poses: Tensor, kernel: Tensor) -> Tensor:
    """`(batch, children, 16)` by `(children, parents, 4, 4)`: `(children, batch, parents, 16)`."""
    children, parents = kernel.shape[:2]
    rows = ops.reshape(ops.transpose(poses, (1, 0, 2)), (children, -1, 4))
    columns = ops.reshape(ops.transpose(kernel, (0, 2, 1, 3)), (children, 4, parents * 4))
    votes = ops.swapaxes(ops.reshape(ops.matmul(rows, columns), (-1, 4, parents, 4)), 1, 2)
    return ops.reshape(votes, (children, -1, parents, 16))


def block_votes(poses: Tensor, kernel: Tensor) -> Tensor:
    """`matrix_votes` through block-diagonal 16 by 16 matrices.

    That is four times the arithmetic but much less time, as the votes come out in order.
    """
    children, parents = kernel.shape[:2]
    place = np.einsum("bf,cg,ae->bcafeg", *[np.eye(4, dtype="float32")] * 3).reshape(16, 256)
    blocks = ops.matmul(ops.reshape(kernel, (-1, 16)), ops.cast(place, kernel.dtype))
    blocks = ops.transpose(ops.reshape(blocks, (children, parents, 16, 16)), (0, 2, 1, 3))
    poses = ops.transpose(poses, (1, 0, 2))
    votes = ops.matmul(poses, ops.reshape(blocks, (children, 16, parents * 16)))
    return ops.reshape(votes, (children, -1, parents, 16))
