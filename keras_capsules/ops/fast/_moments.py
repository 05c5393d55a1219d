"""The two products of EM routing that touch every vote, and their combined gradient."""

from keras import ops

from keras_capsules._backend import Tensor, custom_gradient


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(a, ops.swapaxes(b, -1, -2))


def _sums(weights: Tensor, votes: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
    return ops.matmul(weights, votes), ops.matmul(weights, squares)


def _quadratic(linear: Tensor, square: Tensor, votes: Tensor, squares: Tensor) -> Tensor:
    return _dot(linear, votes) + _dot(square, squares)


class Moments:
    """Products with votes `V` of shape `(..., children, dim)` and with their squares."""

    def __init__(self, votes: Tensor) -> None:
        self._tensors = (votes, ops.square(votes))

    def sums(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Σ_i w_i V_i and Σ_i w_i V_i², each `(..., 1, dim)`, for weights `(..., 1, children)`."""
        return _sums(weights, *self._tensors)

    def quadratic(self, linear: Tensor, square: Tensor) -> Tensor:
        """Σ_h (linear_h V_ih + square_h V_ih²), as `(..., 1, children)`."""
        return _quadratic(linear, square, *self._tensors)


class MomentsWithJointGradient(Moments):
    """The same values, with a gradient that writes the vote tensor once for all `uses`.

    Every use adds an outer product of two thin factors to the votes' gradient, and automatic
    differentiation would write and add each at full size. Here a use instead takes a *ticket*,
    three zero tensors, and returns its factors as the ticket's gradient. The operation that
    issued the tickets thus receives all factors together, and multiplies them out in one go.
    Only first derivatives in reverse mode are right.
    """

    def __init__(self, votes: Tensor, uses: int) -> None:
        super().__init__(ops.stop_gradient(votes))
        *batch, children, dim = ops.shape(votes)

        def issue(votes: Tensor) -> tuple[Tensor, ...]:
            sizes = (children, dim, dim) * uses
            return tuple(ops.zeros((*batch, 1, size), votes.dtype) for size in sizes)

        def redeem(inputs: tuple[Tensor], factors: list[Tensor]) -> Tensor:
            weights, linear, square = (ops.concatenate(factors[i::3], axis=-2) for i in range(3))
            weights = ops.swapaxes(weights, -1, -2)
            return ops.matmul(weights, linear) + inputs[0] * ops.matmul(weights, 2 * square)

        tickets = custom_gradient(issue, redeem)(votes)
        self._tickets = [tickets[i : i + 3] for i in range(0, 3 * uses, 3)]

    def sums(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        def backward(inputs: tuple[Tensor, ...], upstream: list[Tensor]) -> tuple[Tensor, ...]:
            gradient = _quadratic(upstream[0], upstream[1], *inputs[1:3])
            return gradient, None, None, inputs[0], *upstream

        product = custom_gradient(lambda *inputs: _sums(*inputs[:3]), backward)
        return product(weights, *self._tensors, *self._tickets.pop())

    def quadratic(self, linear: Tensor, square: Tensor) -> Tensor:
        def backward(inputs: tuple[Tensor, ...], upstream: list[Tensor]) -> tuple[Tensor, ...]:
            return *_sums(upstream[0], *inputs[2:4]), None, None, upstream[0], *inputs[:2]

        product = custom_gradient(lambda *inputs: _quadratic(*inputs[:4]), backward)
        return product(linear, square, *self._tensors, *self._tickets.pop())
