"""The routings on the fused pass. Each gives the result of its function in `ops`."""

from typing import Any

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor
from keras_capsules.ops import _em
from keras_capsules.ops.fast.fused._route import Children, Method, route
from keras_capsules.ops.fast.fused._squash import squashed
from keras_capsules.ops.fast.fused._updates import Parent


def dynamic(children: Children, iterations: int, activation: str | None, leaky: bool) -> Tensor:
    constants = np.ones((iterations, 1, 1))
    method = Method(formula=_dynamic, options=(activation,), constants=constants, leaky=leaky)
    return route(children, method)


def _dynamic(ops: Any, parent: Parent, last: bool, activation: str | None) -> list[Any]:
    pose = squashed(ops, parent.found, activation)
    if last:
        return pose
    pose = [parent.constants[0] * x for x in pose]
    return [a + b for a, b in zip(pose, parent.given, strict=True)] if parent.given else pose


def em(
    children: Children, beta_u: Tensor, beta_a: Tensor, settings: _em.Settings
) -> tuple[Tensor, Tensor]:
    (_, count, dim), windows = children.poses.shape, children.windows
    seen = np.array([count]) if windows is None else windows.share.sum(axis=(1, 2))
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


def _em_step(ops: Any, parent: Parent, last: bool) -> list[Any]:
    (mass, *rest), (beta_u, beta_a) = parent.found, parent.weights
    inverse_temperature, cost_scale, softness, floor = parent.constants
    dim, per_mass = len(rest) // 2, 1 / ops.maximum(mass, _em.LEAST_MASS)
    kept = ops.minimum(mass / _em.LEAST_MASS, 1.0)  # a lesser mass draws the mean towards 0
    means, variances = [], []
    for centre, errors in zip(rest[:dim], rest[dim:], strict=True):
        mean, lost = centre * kept, centre * (1 - kept)
        spread = errors * per_mass + kept * lost * lost
        means.append(mean)
        variances.append(ops.maximum(spread, _em.RESOLUTION * mean * mean) + floor)
    log_deviation = sum(map(ops.log, variances)) * (0.5 / dim)
    logit = inverse_temperature * (beta_a - mass * (log_deviation + beta_u) * cost_scale)
    low = ops.minimum(logit, 0.0)
    log_activation = low - ops.log(ops.exp(low) + ops.exp(low - logit))
    if last:
        return [*means, ops.exp(log_activation)]
    start = (log_activation - dim * log_deviation) * softness
    return [start, *means, *(-0.5 * softness / variance for variance in variances)]
