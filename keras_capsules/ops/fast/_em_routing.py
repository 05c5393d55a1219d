"""EM routing through first and second moments, which are matrix products over the votes."""

import keras
import numpy as np
from keras import ops

from keras_capsules._backend import Tensor, custom_gradient
from keras_capsules.ops._matrix_routing import LEAST_MASS, RESOLUTION, EMSettings, log_sigmoid
from keras_capsules.ops._votes import softmax
from keras_capsules.ops._windows import Windows


def route_by_moments(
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
    joint_gradient = training and keras.config.backend() != "torch"
    uses = 2 * settings.iterations - 1
    moments = MomentsWithJointGradient(votes, uses) if joint_gradient else Moments(votes)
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


def _sums(weights: Tensor, votes: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
    return ops.matmul(weights, votes), ops.matmul(weights, squares)


def _quadratic(linear: Tensor, square: Tensor, votes: Tensor, squares: Tensor) -> Tensor:
    first = ops.matmul(linear, ops.swapaxes(votes, -1, -2))
    return first + ops.matmul(square, ops.swapaxes(squares, -1, -2))


class Moments:
    """Products with votes `V` of shape `(..., children, dim)` and with their squares."""

    def __init__(self, votes: Tensor) -> None:
        self._tensors = (votes, ops.square(votes))

    def sums(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return Σ_i w_i V_i and Σ_i w_i V_i², each `(..., 1, dim)`. w is `(..., 1, children)`."""
        return _sums(weights, *self._tensors)

    def quadratic(self, linear: Tensor, square: Tensor) -> Tensor:
        """Return Σ_h (linear_h V_ih + square_h V_ih²), of shape `(..., 1, children)`."""
        return _quadratic(linear, square, *self._tensors)


class MomentsWithJointGradient(Moments):
    """The same products, with a gradient that writes the vote tensor once for all `uses`.

    Every use adds an outer product of two thin factors to the votes' gradient, and automatic
    differentiation would write and add each at full size. Here a use instead takes three
    placeholders of zeros, and returns its factors as their gradients. The operation that made the
    placeholders thus receives all factors together, and multiplies them out once.
    Only first derivatives in reverse mode are right.
    """

    def __init__(self, votes: Tensor, uses: int) -> None:
        super().__init__(ops.stop_gradient(votes))
        *batch, children, dim = ops.shape(votes)

        def make_placeholders(votes: Tensor) -> tuple[Tensor, ...]:
            sizes = (children, dim, dim) * uses
            return tuple(ops.zeros((*batch, 1, size), votes.dtype) for size in sizes)

        def combine_factors(inputs: tuple[Tensor], factors: list[Tensor]) -> Tensor:
            weights, linear, square = (ops.concatenate(factors[i::3], axis=-2) for i in range(3))
            weights = ops.swapaxes(weights, -1, -2)
            return ops.matmul(weights, linear) + inputs[0] * ops.matmul(weights, 2 * square)

        placeholders = custom_gradient(make_placeholders, combine_factors)(votes)
        self._placeholders = [placeholders[i : i + 3] for i in range(0, 3 * uses, 3)]

    def sums(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        def backward(inputs: tuple[Tensor, ...], upstream: list[Tensor]) -> tuple[Tensor, ...]:
            gradient = _quadratic(upstream[0], upstream[1], *inputs[1:3])
            return gradient, None, None, inputs[0], *upstream

        product = custom_gradient(lambda *inputs: _sums(*inputs[:3]), backward)
        return product(weights, *self._tensors, *self._placeholders.pop())

    def quadratic(self, linear: Tensor, square: Tensor) -> Tensor:
        def backward(inputs: tuple[Tensor, ...], upstream: list[Tensor]) -> tuple[Tensor, ...]:
            return *_sums(upstream[0], *inputs[2:4]), None, None, upstream[0], *inputs[:2]

        product = custom_gradient(lambda *inputs: _quadratic(*inputs[:4]), backward)
        return product(linear, square, *self._tensors, *self._placeholders.pop())


def block_matrix_votes(poses: Tensor, kernel: Tensor) -> Tensor:
    """Compute `matrix_votes` as one large product, with block-diagonal 16 by 16 matrices.

    That is four times the arithmetic but much less time, as the votes come out in order.
    """
    children, parents = kernel.shape[:2]
    layout = np.einsum("bf,cg,ae->bcafeg", *[np.eye(4, dtype="float32")] * 3).reshape(16, 256)
    blocks = ops.matmul(ops.reshape(kernel, (-1, 16)), ops.cast(layout, kernel.dtype))
    blocks = ops.transpose(ops.reshape(blocks, (children, parents, 16, 16)), (0, 2, 1, 3))
    poses = ops.transpose(poses, (1, 0, 2))
    votes = ops.matmul(poses, ops.reshape(blocks, (children, 16, parents * 16)))
    return ops.reshape(votes, (children, -1, parents, 16))
