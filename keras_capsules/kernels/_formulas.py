"""The routings on the fused pass. Each gives the result of its function in `ops`."""

import math

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor
from keras_capsules.kernels._route import Children, Method, route
from keras_capsules.kernels._squashing import squashed
from keras_capsules.kernels._tracing import Number, Ops
from keras_capsules.kernels._updates import Parent
from keras_capsules.ops import (
    LEAST_MASS,
    LOG_2_PI_E,
    NORMALIZATION_EPSILON,
    RESOLUTION,
    EMSettings,
    digamma,
    window_child_weights,
)
from keras_capsules.ops.fast import Gains


def dynamic(
    children: Children, iterations: int, activation: str | None, leaky: bool, gains: Gains
) -> Tensor:
    by_window, sharpness = gains or (np.ones(1), 1.0)
    method = Method(
        formula=_dynamic,
        options=(activation,),
        constants=np.tile(by_window[:, None], (iterations, 1, 1)),
        weights=ops.ones((children.kernel.shape[1], 1), "float32") * sharpness,
        leaky=leaky,
    )
    return route(children, method)


def _dynamic(ops: Ops, parent: Parent, last: bool, activation: str | None) -> list[Number]:
    pose = squashed(ops, parent.found, activation)
    if last:
        return pose
    pose = [parent.constants[0] * parent.weights[0] * x for x in pose]
    return [a + b for a, b in zip(pose, parent.given, strict=True)] if parent.given else pose


def em(
    children: Children, beta_u: Tensor, beta_a: Tensor, settings: EMSettings
) -> tuple[Tensor, Tensor]:
    _, count, dim = children.poses.shape
    seen = window_child_weights(count, children.windows)
    scales = children.kernel.shape[1] / seen if settings.normalize_cost else [dim]
    fixed = (1 / settings.temperature, settings.variance_floor)
    method = Method(
        formula=_em_step,
        constants=[[(rate, scale, *fixed) for scale in scales] for rate in settings.schedule()],
        weights=ops.stack([beta_u, beta_a], axis=1),
        gaussian=True,
    )
    poses, activations = ops.split(route(children, method), [dim], axis=2)
    return poses, ops.squeeze(activations, 2)


def _em_step(ops: Ops, parent: Parent, last: bool) -> list[Number]:
    (mass, *rest), (beta_u, beta_a) = parent.found, parent.weights
    inverse_temperature, cost_scale, softness, floor = parent.constants
    dim, per_mass = len(rest) // 2, 1 / ops.maximum(mass, LEAST_MASS)
    kept = ops.minimum(mass / LEAST_MASS, 1.0)  # a lesser mass draws the mean towards 0
    means, variances = [], []
    for centre, errors in zip(rest[:dim], rest[dim:], strict=True):
        mean, lost = centre * kept, centre * (1 - kept)
        spread = errors * per_mass + kept * lost * lost
        means.append(mean)
        variances.append(ops.maximum(spread, RESOLUTION * mean * mean) + floor)
    log_deviation = sum(map(ops.log, variances)) * (0.5 / dim)
    logit = inverse_temperature * (beta_a - mass * (log_deviation + beta_u) * cost_scale)
    low = ops.minimum(logit, 0.0)
    log_activation = low - ops.log(ops.exp(low) + ops.exp(low - logit))
    if last:
        return [*means, ops.exp(log_activation)]
    start = (log_activation - dim * log_deviation) * softness
    return [start, *means, *(-0.5 * softness / variance for variance in variances)]


def self_attention(children: Children) -> Tensor:
    """Σ_i R_ij V_ij, before the bias and the squash."""
    return route(children, Method(formula=_attend, constants=np.ones((2, 1, 1)), first_share=1.0))


def _attend(ops: Ops, parent: Parent, last: bool) -> list[Number]:
    return parent.found if last else [x / math.sqrt(len(parent.found)) for x in parent.found]


def inverted(children: Children, gain: Tensor, offset: Tensor, iterations: int) -> Tensor:
    weights = ops.tile(ops.concatenate([gain, offset])[None], (children.kernel.shape[1], 1))
    constants = np.ones((iterations, 1, 1))
    method = Method(formula=_normalize, constants=constants, weights=weights, across_windows=False)
    return route(children, method)


def _normalize(ops: Ops, parent: Parent, last: bool) -> list[Number]:
    dim = len(parent.found)
    mean = sum(parent.found) / dim
    centred = [x - mean for x in parent.found]
    variance: Number = sum(x * x for x in centred) / dim
    scale = 1 / ops.sqrt(variance + NORMALIZATION_EPSILON)
    terms = zip(centred, parent.weights[:dim], parent.weights[dim:], strict=True)
    pose = [x * scale * gain + offset for x, gain, offset in terms]
    return pose if last else [x / math.sqrt(dim) for x in pose]


def variational(children: Children, iterations: int) -> tuple[Tensor, Tensor]:
    parents = children.kernel.shape[1]
    method = Method(
        formula=_bayes_step,
        constants=np.full((iterations, 1, 1), parents),
        gaussian=True,
        first_share=1 / parents,
    )
    mean, cost = ops.split(route(children, method), [children.poses.shape[2]], axis=2)
    return mean, ops.squeeze(cost, 2)


def _bayes_step(ops: Ops, parent: Parent, last: bool) -> list[Number]:
    (mass, *rest), (parents,) = parent.found, parent.constants
    dim, count = len(rest) // 2, mass + 1
    kept, degrees = mass / count, count + dim
    means = [centre * kept for centre in rest[:dim]]
    terms = zip(rest[:dim], means, rest[dim:], strict=True)
    scatters = [1 + errors + centre * mean for centre, mean, errors in terms]
    log_share = digamma(ops, count) - digamma(ops, parent.window_mass + parents)
    log_precision = dim * math.log(2) + sum(
        digamma(ops, (degrees - h) / 2) - ops.log(scatter) for h, scatter in enumerate(scatters)
    )
    if last:
        return [*means, 0.5 * ops.exp(log_share) * (dim * LOG_2_PI_E - log_precision)]
    start = log_share + 0.5 * log_precision - 0.5 * dim / count
    return [start, *means, *(-0.5 * degrees / scatter for scatter in scatters)]
