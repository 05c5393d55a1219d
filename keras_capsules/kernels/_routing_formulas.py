"""The routings' formulas on the fused pass. Each gives the result of its function in `ops`."""

import math

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor
from keras_capsules.kernels._autodiff import Number, Ops, Parent
from keras_capsules.kernels._elementwise import squash_formula
from keras_capsules.kernels._fused_routing import Children, route
from keras_capsules.ops import (
    LEAST_MASS,
    LOG_2_PI_E,
    NORMALIZATION_EPSILON,
    RESOLUTION,
    EMSettings,
    children_per_window,
    digamma,
)
from keras_capsules.ops.fast import Gains


def dynamic(
    children: Children, iterations: int, activation: str | None, leaky: bool, gains: Gains
) -> Tensor:
    by_window, sharpness = gains or (np.ones(1), 1.0)
    constants = np.tile(by_window[:, None], (iterations, 1, 1))
    weights = ops.ones((children.kernel.shape[1], 1), "float32") * sharpness
    return route(children, _dynamic_step, constants, weights, options=(activation,), leaky=leaky)


def _dynamic_step(ops: Ops, parent: Parent, last: bool, activation: str | None) -> list[Number]:
    pose = squash_formula(ops, parent.statistics, activation)
    if last:
        return pose
    pose = [parent.constants[0] * parent.weights[0] * x for x in pose]
    earlier = parent.coefficients
    return [a + b for a, b in zip(pose, earlier, strict=True)] if earlier else pose


def em(
    children: Children, beta_u: Tensor, beta_a: Tensor, settings: EMSettings
) -> tuple[Tensor, Tensor]:
    _, count, dim = children.poses.shape
    counts = children_per_window(count, children.windows)
    scales = children.kernel.shape[1] / counts if settings.normalize_cost else [dim]
    fixed = (1 / settings.temperature, settings.variance_floor)
    constants = [[(rate, scale, *fixed) for scale in scales] for rate in settings.schedule()]
    weights = ops.stack([beta_u, beta_a], axis=1)
    parents = route(children, _em_step, constants, weights, gaussian=True)
    poses, activations = ops.split(parents, [dim], axis=2)
    return poses, ops.squeeze(activations, 2)


def _em_step(ops: Ops, parent: Parent, last: bool) -> list[Number]:
    (mass, *rest), (beta_u, beta_a) = parent.statistics, parent.weights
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
    """Return Σ_i R_ij V_ij, before the bias and the squash."""
    return route(children, _self_attention_step, np.ones((2, 1, 1)), first_share=1.0)


def _self_attention_step(ops: Ops, parent: Parent, last: bool) -> list[Number]:
    total = parent.statistics
    return total if last else [x / math.sqrt(len(total)) for x in total]


def inverted_attention(children: Children, gain: Tensor, offset: Tensor, iterations: int) -> Tensor:
    weights = ops.tile(ops.concatenate([gain, offset])[None], (children.kernel.shape[1], 1))
    constants = np.ones((iterations, 1, 1))
    return route(children, _inverted_attention_step, constants, weights, across_windows=False)


def _inverted_attention_step(ops: Ops, parent: Parent, last: bool) -> list[Number]:
    dim = len(parent.statistics)
    mean = sum(parent.statistics) / dim
    centred = [x - mean for x in parent.statistics]
    variance: Number = sum(x * x for x in centred) / dim
    scale = 1 / ops.sqrt(variance + NORMALIZATION_EPSILON)
    terms = zip(centred, parent.weights[:dim], parent.weights[dim:], strict=True)
    pose = [x * scale * gain + offset for x, gain, offset in terms]
    return pose if last else [x / math.sqrt(dim) for x in pose]


def variational_bayes(children: Children, iterations: int) -> tuple[Tensor, Tensor]:
    parents = children.kernel.shape[1]
    constants = np.full((iterations, 1, 1), parents)
    result = route(children, _bayes_step, constants, gaussian=True, first_share=1 / parents)
    mean, cost = ops.split(result, [children.poses.shape[2]], axis=2)
    return mean, ops.squeeze(cost, 2)


def _bayes_step(ops: Ops, parent: Parent, last: bool) -> list[Number]:
    (mass, *rest), (parents,) = parent.statistics, parent.constants
    dim, count = len(rest) // 2, mass + 1
    kept, degrees = mass / count, count + dim
    means = [centre * kept for centre in rest[:dim]]
    terms = zip(rest[:dim], means, rest[dim:], strict=True)
    scatters = [1 + errors + centre * mean for centre, mean, errors in terms]
    log_share = digamma(count, ops.log) - digamma(parent.window_mass + parents, ops.log)
    log_precision = dim * math.log(2) + sum(
        digamma((degrees - h) / 2, ops.log) - ops.log(scatter) for h, scatter in enumerate(scatters)
    )
    if last:
        return [*means, 0.5 * ops.exp(log_share) * (dim * LOG_2_PI_E - log_precision)]
    start = log_share + 0.5 * log_precision - 0.5 * dim / count
    return [start, *means, *(-0.5 * degrees / scatter for scatter in scatters)]
