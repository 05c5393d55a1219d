"""The routings between matrix capsules, as they were published."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Tensor
from keras_capsules.ops._squash import HEADROOM, upcast
from keras_capsules.ops._votes import apply_mask, check_votes, softmax

INVERSE_TEMPERATURE = 1.0
TEMPERATURE = 16.0
VARIANCE_FLOOR = 5e-4

LARGEST_POSE = 1e4  # far above any trained pose
LARGEST_VOTE = LARGEST_POSE * HEADROOM  # its fourth power is still finite
LEAST_MASS = 1e-6
RESOLUTION = 1e-5  # float32 cannot resolve a variance below this share of the squared mean
LOG_2_PI_E = math.log(2 * math.pi * math.e)


@dataclass(frozen=True)
class EMSettings:
    """The settings of EM routing; see `em_routing`."""

    iterations: int
    inverse_temperature: float | Sequence[float]
    temperature: float
    variance_floor: float
    normalize_cost: bool

    def __post_init__(self) -> None:
        _checks.integer("iterations", self.iterations)
        _checks.positive("temperature", self.temperature)
        _checks.positive("variance_floor", self.variance_floor)
        if len(self.schedule()) != self.iterations:
            raise ValueError(
                "`inverse_temperature` must be one number, or one for each of the "
                f"{self.iterations} iterations. Received: {self.inverse_temperature!r}"
            )

    def schedule(self) -> list[float]:
        """Return λ for each iteration."""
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
    mask: Tensor = None,
    softmax: Callable[..., Tensor] = softmax,
    return_assignments: bool = False,
) -> tuple[Tensor, ...]:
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
        mask: `(batch, children)`, false for padding, which then has no effect.
        softmax: Normalises logits `(batch, children, parents)` over each child's parents.
        return_assignments: Also return the last R, `(batch, children, parents)`.

    Returns:
        Poses `(batch, parents, dim)` and activations `(batch, parents)`, in at least float32.
    """
    votes, activations = apply_mask(upcast(votes), mask), apply_mask(upcast(activations), mask)
    check_votes(votes, activations)
    settings = EMSettings(
        iterations, inverse_temperature, temperature, variance_floor, normalize_cost
    )
    votes = ops.clip(votes, -LARGEST_VOTE, LARGEST_VOTE)
    children_active = ops.expand_dims(ops.cast(activations, votes.dtype), 2)
    beta_u, beta_a = ops.cast(beta_u, votes.dtype), ops.cast(beta_a, votes.dtype)
    dim = votes.shape[3]

    assignments = softmax(ops.zeros_like(votes[:, :, :, 0]))
    uniform_mass = ops.maximum(ops.sum(apply_mask(assignments, mask), axis=1), LEAST_MASS)
    cost_scale = 1 / uniform_mass if normalize_cost else dim
    for step, rate in enumerate(settings.schedule(), start=1):
        # M-step
        weights = ops.expand_dims(assignments * children_active, 3)
        mass = ops.sum(weights, axis=1)
        safe_mass = ops.maximum(mass, LEAST_MASS)
        mean = ops.sum(weights * votes, axis=1) / safe_mass
        errors = ops.square(votes - ops.expand_dims(mean, 1))
        spread = ops.sum(weights * errors, axis=1) / safe_mass
        variance = ops.maximum(spread, RESOLUTION * ops.square(mean)) + variance_floor
        log_deviation = 0.5 * ops.mean(ops.log(variance), axis=2)
        cost = ops.squeeze(mass, 2) * (log_deviation + beta_u) * cost_scale
        logit = rate * (-cost + beta_a)
        if step == iterations:
            break

        # E-step. The density's constant ½ ln 2π cancels in the softmax.
        distance = ops.sum(errors / ops.expand_dims(2 * variance, 1), axis=3)
        evidence = ops.expand_dims(log_sigmoid(logit) - dim * log_deviation, 1) - distance
        assignments = softmax(evidence / temperature)

    parents = (mean, ops.sigmoid(logit))
    return (*parents, apply_mask(assignments, mask)) if return_assignments else parents


def log_sigmoid(x: Tensor) -> Tensor:
    """Replace `ops.log_sigmoid`, which TFLite expands into a form that overflows."""
    low = ops.minimum(x, 0.0)
    return low - ops.log(ops.exp(low) + ops.exp(low - x))


def variational_bayes_routing(
    votes: Tensor,
    activations: Tensor,
    *,
    iterations: int = 3,
    mask: Tensor = None,
    softmax: Callable[..., Tensor] = softmax,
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
        mask, softmax: As in `ops.em_routing`.
        return_assignments: Also return the last R, `(batch, children, parents)`.

    Returns:
        μ, `(batch, parents, dim)`, and the cost ½ exp(π_j) (H ln 2πe - L_j), `(batch, parents)`, in
        at least float32. `routing.VariationalBayes` normalises them into poses and activations.
    """
    votes, activations = apply_mask(upcast(votes), mask), apply_mask(upcast(activations), mask)
    votes = ops.clip(check_votes(votes, activations), -LARGEST_VOTE, LARGEST_VOTE)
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
        log_share = digamma(count) - digamma(ops.sum(count, axis=1, keepdims=True))
        terms = digamma((degrees - ops.cast(ops.arange(dim), votes.dtype)) / 2)
        log_precision = dim * math.log(2) + ops.sum(terms - ops.log(scatter), 2, keepdims=True)
        if remaining:
            start = ops.swapaxes(log_share + 0.5 * log_precision - 0.5 * dim / count, 1, 2)
            distance = ops.sum(errors * ops.expand_dims(degrees / scatter, 1), axis=3)
            assignments = softmax(start - 0.5 * distance)
    cost = ops.squeeze(0.5 * ops.exp(log_share) * (dim * LOG_2_PI_E - log_precision), 2)
    return (mean, cost, apply_mask(assignments, mask)) if return_assignments else (mean, cost)


def digamma(x: Tensor, log: Callable[[Tensor], Tensor] = ops.log) -> Tensor:
    """Return ψ(x) for x of at least 1, as the asymptotic series at x + 4, less four steps.

    It is as precise as float32. A CPU kernel passes its own `log`.
    """
    inverse = 1 / (x + 4)
    square = inverse * inverse
    series = square * (1 / 12 - square * (1 / 120 - square / 252))
    steps = (2 * x + 1) / (x * (x + 1)) + (2 * x + 5) / ((x + 2) * (x + 3))
    return log(x + 4) - 0.5 * inverse - series - steps
