"""Dynamic routing, from votes or straight from the children.

A logit is `û_ij · (sum of the earlier v_j)`, so a form of routing needs only two products:
children weighted by couplings, and children against that sum. Neither needs the votes:

    s_j = Σ_i W_ij (c_ij u_i)          b_ij = u_i · (W_ijᵀ Σ v_j)
"""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Tensor
from keras_capsules.ops._softmax import softmax
from keras_capsules.ops._squash import ACTIVATIONS, Activation, activation_name, bound_samples
from keras_capsules.ops._windows import Windows

Routed: TypeAlias = tuple[Tensor, Callable[[], Tensor]]
"""The parents, and a function that computes the last iteration's couplings if they are wanted."""


@dataclass(frozen=True)
class Routing:
    """The settings that every form shares. `prior` is `(children or matrices, parents)`."""

    iterations: int
    activation: Activation
    leaky: bool = False
    prior: Tensor = None
    training: bool = False

    def softmax(self, logits: Tensor, axis: int) -> Tensor:
        return softmax(logits, axis, self.leaky, self.training)

    def first_couplings(self, kernel: Tensor) -> Tensor:
        """The first couplings, which ignore the input: `(matrices or 1, parents)`."""
        logits = ops.zeros((1, kernel.shape[1]), kernel.dtype) if self.prior is None else self.prior
        return self.softmax(logits, 1)

    def run(
        self,
        first_sum: Tensor,
        couple: Callable[[Tensor], Tensor],
        combine: Callable[[Tensor], Tensor],
    ) -> Routed:
        """Alternate `couple` (summed parents to couplings) and `combine` (couplings to sums)."""
        parents = self.activation(first_sum)
        earlier = None
        for _ in range(self.iterations - 1):
            earlier = parents if earlier is None else earlier + parents
            parents = self.activation(combine(couple(earlier)))
        return parents, lambda: couple(ops.zeros_like(parents) if earlier is None else earlier)


def dynamic_routing(
    votes: Tensor,
    *,
    iterations: int = 3,
    activation: Any = "squash",
    leaky: bool = False,
    prior: Tensor = None,
    return_couplings: bool = False,
) -> Any:
    """Routing by agreement (Sabour, Frosst and Hinton, 2017).

        c_i = softmax over parents of b_i;   v_j = squash(Σ_i c_ij û_ij);   b_ij += û_ij · v_j

    Gradients flow through every iteration. Some implementations take the softmax over
    children, which is another algorithm.

    Args:
        votes: `(batch, children, parents, dim)`.
        iterations: How often the parents are computed.
        activation: `"squash"`, `"e_squash"` or None.
        leaky: Add a logit fixed at 0 to each softmax, and drop its share.
        prior: The logits' start, `(children, parents)`. Zero by default.
        return_couplings: Also return the last couplings, `(batch, children, parents)`.

    Returns:
        The parents, `(batch, parents, dim)`, in at least float32.
    """
    votes = bound_samples(votes)
    if len(votes.shape) != 4:
        raise ValueError(
            "`votes` must have shape (batch, children, parents, dim). "
            f"Received: {tuple(votes.shape)}"
        )
    routing = Routing(
        _checks.whole("iterations", iterations),
        ACTIVATIONS[activation_name(activation)],
        leaky,
        None if prior is None else ops.cast(prior, votes.dtype),
    )
    parents, couplings = route_votes(ops.transpose(votes, (0, 2, 1, 3)), routing)
    return (parents, ops.transpose(couplings(), (0, 2, 1))) if return_couplings else parents


def route_votes(votes: Tensor, routing: Routing, windows: Windows | None = None) -> Routed:
    """Route `(..., parents, children, dim)`. Couplings are `(..., parents, children)`."""

    def normalise(logits: Tensor) -> Tensor:
        if routing.prior is not None:
            logits = logits + ops.transpose(routing.prior)
        if windows is None:
            return routing.softmax(logits, -2)
        return windows.softmax(logits, routing.leaky)

    def couple(parents: Tensor) -> Tensor:
        return normalise(ops.squeeze(ops.matmul(votes, ops.expand_dims(parents, -1)), -1))

    def combine(couplings: Tensor) -> Tensor:
        return ops.squeeze(ops.matmul(ops.expand_dims(couplings, -2), votes), -2)

    logits = ops.zeros(ops.shape(votes)[:-1], votes.dtype)
    return routing.run(combine(normalise(logits)), couple, combine)


def cast_votes(children: Tensor, kernel: Tensor) -> Tensor:
    """`(batch, children, in)` by `(children, parents, in, out)` as `route_votes` takes them."""
    count, parents, in_dim, out_dim = kernel.shape
    matrices = ops.reshape(ops.transpose(kernel, (0, 2, 1, 3)), (count, in_dim, parents * out_dim))
    votes = ops.matmul(ops.transpose(children, (1, 0, 2)), matrices)
    return ops.transpose(ops.reshape(votes, (count, -1, parents, out_dim)), (1, 2, 0, 3))


def route_direct(children: Tensor, kernel: Tensor, routing: Routing) -> Routed:
    """Route `(batch, children, in)` by its votes. Couplings are `(batch, children, parents)`."""
    parents, couplings = route_votes(cast_votes(children, kernel), routing)
    return parents, lambda: ops.transpose(couplings(), (0, 2, 1))


def route_factored(children: Tensor, kernel: Tensor, routing: Routing) -> Routed:
    """`route_direct` without votes. It takes one input dimension at a time, to stay in cache."""
    count, parent_count, in_dim, out_dim = kernel.shape
    values = ops.unstack(ops.transpose(children, (2, 0, 1)))  # each (batch, children)
    matrices = ops.unstack(ops.transpose(kernel, (2, 1, 0, 3)))  # each (parents, children, out)
    pairs = list(zip(values, matrices, strict=True))

    def couple(parents: Tensor) -> Tensor:
        logits = _total(ops.matmul(parents, ops.swapaxes(w, 1, 2)) * u for u, w in pairs)
        if routing.prior is not None:
            logits = logits + ops.transpose(routing.prior)[:, None, :]
        return routing.softmax(logits, 0)

    def combine(couplings: Tensor) -> Tensor:
        return _total(ops.matmul(couplings * u, w) for u, w in pairs)

    coupled = ops.transpose(
        kernel * routing.first_couplings(kernel)[:, :, None, None], (0, 2, 1, 3)
    )
    first = ops.matmul(
        ops.reshape(children, (-1, count * in_dim)), ops.reshape(coupled, (count * in_dim, -1))
    )
    first = ops.transpose(ops.reshape(first, (-1, parent_count, out_dim)), (1, 0, 2))
    parents, couplings = routing.run(first, couple, combine)
    return ops.transpose(parents, (1, 0, 2)), lambda: ops.transpose(couplings(), (1, 2, 0))


def route_shared(groups: Tensor, kernel: Tensor, routing: Routing) -> Routed:
    """Route `(batch, groups, members, in)` through `(groups, parents, in, out)`, without votes.

    Couplings are `(batch, groups, members, parents)`.
    """
    count, parent_count, in_dim, out_dim = kernel.shape
    matrices = ops.reshape(ops.transpose(kernel, (1, 0, 2, 3)), (parent_count, -1, out_dim))

    def couple(parents: Tensor) -> Tensor:
        # Transposing the matrices instead would make an export store them twice.
        wanted = ops.matmul(matrices, ops.swapaxes(parents, 1, 2))
        wanted = ops.reshape(wanted, (parent_count, count, in_dim, -1))
        logits = ops.matmul(ops.transpose(wanted, (3, 1, 0, 2)), ops.swapaxes(groups, 2, 3))
        if routing.prior is not None:
            logits = logits + routing.prior[:, :, None]
        return routing.softmax(logits, 2)  # (batch, groups, parents, members)

    def combine(couplings: Tensor) -> Tensor:
        return transform(ops.transpose(ops.matmul(couplings, groups), (2, 0, 1, 3)))

    def transform(pooled: Tensor) -> Tensor:
        return ops.matmul(ops.reshape(pooled, (parent_count, -1, count * in_dim)), matrices)

    first = ops.transpose(routing.first_couplings(kernel))[:, None, :, None]
    parents, couplings = routing.run(transform(first * ops.sum(groups, axis=2)), couple, combine)
    return ops.transpose(parents, (1, 0, 2)), lambda: ops.swapaxes(couplings(), 2, 3)


def _total(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)
