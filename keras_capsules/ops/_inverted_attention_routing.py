"""Inverted dot-product attention routing."""

import math
from collections.abc import Callable

from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Tensor
from keras_capsules.ops import _softmax
from keras_capsules.ops._squash import bound_votes
from keras_capsules.ops._votes import agreement, apply_mask, checked_votes, weighted_sum

NORMALIZATION_EPSILON = 1e-5


def inverted_attention_routing(
    votes: Tensor,
    gain: Tensor,
    offset: Tensor,
    *,
    iterations: int = 2,
    mask: Tensor = None,
    softmax: Callable[..., Tensor] = _softmax.softmax,
    return_couplings: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Parents compete for each child's attention (Tsai, Srivastava, Goh and Salakhutdinov, 2020).

        start P_j = 0;  repeat:  R_i = softmax over parents of V_ij · P_j / √dim
                                 P_j = LayerNorm(Σ_i R_ij V_ij)

    Unlike those of dynamic routing, the logits do not accumulate.

    Args:
        votes: `(batch, children, parents, dim)`.
        gain, offset: The layer normalisation's, `(dim,)` each.
        iterations: How often the parents are computed. The first time has no attention.
        mask: `(batch, children)`, false for padding, which then has no effect.
        softmax: Normalises logits `(batch, children, parents)` over each child's parents.
        return_couplings: Also return the last R, `(batch, children, parents)`.

    Returns:
        The parents, `(batch, parents, dim)`, in at least float32.
    """
    votes = checked_votes(bound_votes(apply_mask(votes, mask)))
    by_parent = ops.swapaxes(votes, 1, 2)
    gain, offset = ops.cast(gain, votes.dtype), ops.cast(offset, votes.dtype)
    logits = ops.zeros_like(votes[:, :, :, 0])
    for remaining in reversed(range(_checks.integer("iterations", iterations))):
        couplings = softmax(logits)
        total = weighted_sum(couplings, by_parent)
        centred = total - ops.mean(total, axis=2, keepdims=True)
        deviation = ops.sqrt(
            ops.mean(ops.square(centred), axis=2, keepdims=True) + NORMALIZATION_EPSILON
        )
        parents = centred / deviation * gain + offset
        if remaining:
            logits = agreement(by_parent, parents / math.sqrt(votes.shape[3]))
    return (parents, apply_mask(couplings, mask)) if return_couplings else parents
