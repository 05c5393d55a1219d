"""Dynamic routing between vector capsules."""

from collections.abc import Callable

from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Tensor
from keras_capsules.ops import _softmax
from keras_capsules.ops._squash import ACTIVATIONS, Activation, activation_name, bound_votes
from keras_capsules.ops._votes import agreement, apply_mask, checked_votes, weighted_sum


def dynamic_routing(
    votes: Tensor,
    *,
    iterations: int = 3,
    activation: str | Activation | None = "squash",
    leaky: bool = False,
    prior: Tensor = None,
    sharpness: float | Tensor | None = None,
    mask: Tensor = None,
    softmax: Callable[..., Tensor] = _softmax.softmax,
    return_couplings: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Routing by agreement (Sabour, Frosst and Hinton, 2017).

        c_i = softmax over parents of b_i;   v_j = squash(Σ_i c_ij û_ij);   b_ij += g û_ij · v_j

    The published g is 1. But the more children a parent has, the smaller each vote is beside their
    sum, and with hundreds the couplings hardly leave uniform. With a `sharpness`, g is that times
    the sum of a parent's couplings under uniform routing, which is children / parents. A vote then
    counts as if all children had cast it, however many there are.

    Gradients flow through every iteration. Some implementations take the softmax over
    children, which is another algorithm.

    Args:
        votes: `(batch, children, parents, dim)`.
        iterations: How often the parents are computed.
        activation: `"squash"`, `"e_squash"` or None.
        leaky: Add a logit fixed at 0 to each softmax, and drop its share.
        prior: The logits' start, `(children, parents)`. Zero by default.
        sharpness: A number or a scalar tensor. None is the published form.
        mask: `(batch, children)`, false for padding, which then has no effect.
        softmax: Normalises logits `(batch, children, parents)` over each child's parents. It is
            also given `leaky`.
        return_couplings: Also return the last couplings, `(batch, children, parents)`.

    Returns:
        The parents, `(batch, parents, dim)`, in at least float32.
    """
    votes = checked_votes(bound_votes(apply_mask(votes, mask)))
    squash = ACTIVATIONS[activation_name(activation)]
    leaky = _checks.boolean("leaky", leaky)
    by_parent = ops.swapaxes(votes, 1, 2)

    logits = ops.zeros_like(votes[:, :, :, 0])
    gain = 1.0
    if sharpness is not None:
        uniform = apply_mask(softmax(logits, leaky=False), mask)
        if not ops.is_tensor(sharpness):
            sharpness = _checks.number("sharpness", sharpness)
        gain = ops.expand_dims(ops.sum(uniform, axis=1), 2) * ops.cast(sharpness, votes.dtype)
    if prior is not None:
        logits = logits + ops.cast(prior, votes.dtype)
    for remaining in reversed(range(_checks.integer("iterations", iterations))):
        couplings = softmax(logits, leaky=leaky)
        parents = squash(weighted_sum(couplings, by_parent))
        if remaining:
            logits = logits + agreement(by_parent, parents if sharpness is None else gain * parents)
    return (parents, apply_mask(couplings, mask)) if return_couplings else parents
