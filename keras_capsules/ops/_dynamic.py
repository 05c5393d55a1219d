"""Dynamic routing between vector capsules."""

from collections.abc import Callable
from typing import Any

from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Tensor
from keras_capsules.ops import _softmax
from keras_capsules.ops._squash import ACTIVATIONS, activation_name, bound_samples


def dynamic_routing(
    votes: Tensor,
    *,
    iterations: int = 3,
    activation: Any = "squash",
    leaky: bool = False,
    prior: Tensor = None,
    softmax: Callable[..., Tensor] = _softmax.softmax,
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
        softmax: Normalises logits `(batch, children, parents)` over each child's parents. It is
            also given `leaky`.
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
    squash = ACTIVATIONS[activation_name(activation)]
    leaky = _checks.flag("leaky", leaky)
    by_parent = ops.swapaxes(votes, 1, 2)

    logits = ops.zeros_like(votes[:, :, :, 0])
    if prior is not None:
        logits = logits + ops.cast(prior, votes.dtype)
    for remaining in reversed(range(_checks.whole("iterations", iterations))):
        couplings = softmax(logits, leaky=leaky)
        parents = squash(_weighted_sum(couplings, by_parent))
        if remaining:
            logits = logits + _agreement(by_parent, parents)
    return (parents, couplings) if return_couplings else parents


def _weighted_sum(couplings: Tensor, by_parent: Tensor) -> Tensor:
    """Σ_i c_ij û_ij"""
    rows = ops.expand_dims(ops.swapaxes(couplings, 1, 2), 2)
    return ops.squeeze(ops.matmul(rows, by_parent), 2)


def _agreement(by_parent: Tensor, parents: Tensor) -> Tensor:
    """û_ij · v_j"""
    return ops.swapaxes(ops.squeeze(ops.matmul(by_parent, ops.expand_dims(parents, 3)), 3), 1, 2)
