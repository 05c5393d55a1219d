"""EM routing through first and second moments, which are matrix products over the votes."""

import keras
import numpy as np
from keras import ops

from keras_capsules._backend import Tensor
from keras_capsules.ops._em_routing import LEAST_MASS, RESOLUTION, EMSettings, log_sigmoid
from keras_capsules.ops._softmax import softmax
from keras_capsules.ops._windows import Windows
from keras_capsules.ops.fast._moments import Moments, MomentsWithJointGradient


def from_moments(
    votes: Tensor,
    activations: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    settings: EMSettings,
    *,
    windows: Windows | None = None,
    training: bool = False,
) -> tuple[Tensor, Tensor]:
    """Route `(batch, parents, children, dim)`; with windows, `batch` is `batch · windows`.

    Returns the poses and activations of `ops.em_routing`.
    """
    _, parents, children, dim = votes.shape
    # PyTorch's custom gradients in Keras allow a single output only.
    by_hand = training and keras.config.backend() != "torch"
    uses = 2 * settings.iterations - 1
    moments = MomentsWithJointGradient(votes, uses) if by_hand else Moments(votes)
    activations = ops.reshape(activations, (-1, 1, children))
    share = np.ones((1, 1, children), "float32") if windows is None else windows.share
    cost_scale = parents / share.sum(-1, keepdims=True) if settings.normalize_cost else dim

    ones = ops.reshape(ops.ones_like(activations), (-1, len(share), 1, children))
    assignments = ops.tile(ops.multiply(ones, share / parents), (1, 1, parents, 1))
    for step, inverse_temperature in enumerate(settings.schedule(), start=1):
        assignments = ops.reshape(assignments, (-1, parents, children))
        weights = ops.expand_dims(assignments * activations, 2)
        mass = ops.sum(weights, axis=-1, keepdims=True)
        total, total_squares = moments.sums(weights)
        per_mass = ops.reciprocal(ops.maximum(mass, LEAST_MASS))
        mean = total * per_mass
        squared = ops.square(mean)
        spread = ops.maximum(total_squares * per_mass - squared, RESOLUTION * squared)
        variance = spread + settings.variance_floor
        log_deviation = 0.5 * ops.mean(ops.log(variance), axis=-1, keepdims=True)

        cost = mass * (ops.reshape(beta_u, (-1, 1, 1)) + log_deviation)
        cost = ops.multiply(ops.reshape(cost, (-1, len(share), parents, 1)), cost_scale)
        cost = ops.reshape(cost, (-1, parents, 1, 1))
        logit = inverse_temperature * (ops.reshape(beta_a, (-1, 1, 1)) - cost)
        if step == settings.iterations:
            break

        # ln p is a quadratic in the vote. Its constant ½ ln 2π cancels in the softmax.
        precision = ops.reciprocal(variance * settings.temperature)
        offset = (log_sigmoid(logit) - dim * log_deviation) / settings.temperature
        offset = offset - 0.5 * ops.sum(squared * precision, axis=-1, keepdims=True)
        logits = ops.squeeze(moments.quadratic(mean * precision, -0.5 * precision) + offset, 2)
        assignments = softmax(logits, axis=1) if windows is None else windows.softmax(logits)

    return ops.squeeze(mean, 2), ops.sigmoid(ops.reshape(logit, (-1, parents)))
