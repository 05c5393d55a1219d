"""Self-attention routing between vector capsules."""

import math
from collections.abc import Callable

from keras import ops

from keras_capsules._backend import Tensor
from keras_capsules.ops import _softmax
from keras_capsules.ops._squash import ACTIVATIONS, Activation, activation_name, bound_votes
from keras_capsules.ops._votes import agreement, apply_mask, checked_votes, weighted_sum


def self_attention_routing(
    votes: Tensor,
    *,
    bias: Tensor = None,
    activation: str | Activation | None = "e_squash",
    mask: Tensor = None,
    softmax: Callable[..., Tensor] = _softmax.softmax,
    return_couplings: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """One pass, in which each vote attends to all others (Mazzia, Salvetti and Chiaberge, 2021).

        R_i = softmax over parents of V_ij · (Σ_k V_kj) / √dim
        v_j = squash(Σ_i (R_ij + b_ij) V_ij)

    Summing the other votes first spares the authors' matrix of children by children.

    Args:
        votes: `(batch, children, parents, dim)`.
        bias: b, `(children, parents)`, which is added after the softmax. Zero by default.
        activation: `"e_squash"`, `"squash"` or None.
        mask: `(batch, children)`, false for padding, which then has no effect.
        softmax: Normalises logits `(batch, children, parents)` over each child's parents.
        return_couplings: Also return R, `(batch, children, parents)`.

    Returns:
        The parents, `(batch, parents, dim)`, in at least float32.
    """
    votes = checked_votes(bound_votes(apply_mask(votes, mask)))
    by_parent = ops.swapaxes(votes, 1, 2)
    couplings = softmax(agreement(by_parent, ops.sum(votes, axis=1) / math.sqrt(votes.shape[3])))
    weights = couplings if bias is None else couplings + ops.cast(bias, votes.dtype)
    parents = ACTIVATIONS[activation_name(activation)](weighted_sum(weights, by_parent))
    return (parents, apply_mask(couplings, mask)) if return_couplings else parents
