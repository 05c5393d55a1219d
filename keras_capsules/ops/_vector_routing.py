"""The routings between vector capsules, as they were published."""

import math
from collections.abc import Callable

from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Tensor
from keras_capsules.ops._squash import (
    Activation,
    activation_function,
    clip_votes,
)
from keras_capsules.ops._votes import agreement, apply_mask, check_votes, softmax, weighted_sum

NORMALIZATION_EPSILON = 1e-5


def dynamic_routing(
    votes: Tensor,
    *,
    iterations: int = 3,
    activation: str | Activation | None = "squash",
    leaky: bool = False,
    prior: Tensor = None,
    bias: Tensor = None,
    sharpness: float | Tensor | None = None,
    stop_gradient: bool = False,
    mask: Tensor = None,
    softmax: Callable[..., Tensor] = softmax,
    return_couplings: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Route by agreement (Sabour, Frosst and Hinton, 2017).

        c_i = softmax over parents of b_i;   v_j = squash(Σ_i c_ij û_ij);   b_ij += g û_ij · v_j

    The published g is 1. But the more children a parent has, the smaller each vote is beside their
    sum, and with hundreds the couplings hardly leave uniform. With a `sharpness`, g is that times
    the sum of a parent's couplings under uniform routing, which is children / parents. A vote then
    counts as if all children had cast it, however many there are.

    Some implementations take the softmax over children, which is another algorithm.

    Args:
        votes: `(batch, children, parents, dim)`.
        iterations: How many times the parents are computed.
        activation: `"squash"`, `"e_squash"`, None, or your own function along the last axis.
        leaky: Add a logit fixed at 0 to each softmax, and drop its share.
        prior: The initial logits, `(children, parents)`. Zero by default.
        bias: Added to the sum before the squash, `(parents, dim)`. Zero by default.
        sharpness: A number or a scalar tensor. None is the published form.
        stop_gradient: Treat the agreements as constants, so that gradients flow only through the
            last iteration. By default they flow through all.
        mask: `(batch, children)`, false for padding, which then has no effect.
        softmax: Normalises logits `(batch, children, parents)` over each child's parents. It is
            also given `leaky`.
        return_couplings: Also return the last couplings, `(batch, children, parents)`.

    Returns:
        The parents, `(batch, parents, dim)`, in at least float32.
    """
    votes = check_votes(clip_votes(apply_mask(votes, mask)))
    squash = activation_function(activation)
    leaky = _checks.boolean("leaky", leaky)
    stop_gradient = _checks.boolean("stop_gradient", stop_gradient)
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
        total = weighted_sum(couplings, by_parent)
        parents = squash(total if bias is None else total + ops.cast(bias, votes.dtype))
        if remaining:
            agreed = agreement(by_parent, parents if sharpness is None else gain * parents)
            logits = logits + (ops.stop_gradient(agreed) if stop_gradient else agreed)
    return (parents, apply_mask(couplings, mask)) if return_couplings else parents


def self_attention_routing(
    votes: Tensor,
    *,
    bias: Tensor = None,
    activation: str | Activation | None = "e_squash",
    mask: Tensor = None,
    softmax: Callable[..., Tensor] = softmax,
    return_couplings: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Let each vote attend to all others, in one pass (Mazzia, Salvetti and Chiaberge, 2021).

        R_i = softmax over parents of V_ij · (Σ_k V_kj) / √dim
        v_j = squash(Σ_i (R_ij + b_ij) V_ij)

    The votes are summed first, so the authors' matrix of children by children is not needed.

    Args:
        votes: `(batch, children, parents, dim)`.
        bias: b, `(children, parents)`, which is added after the softmax. Zero by default.
        activation: `"e_squash"`, `"squash"`, None, or your own function along the last axis.
        mask, softmax: As in `ops.dynamic_routing`.
        return_couplings: Also return R, `(batch, children, parents)`.

    Returns:
        The parents, `(batch, parents, dim)`, in at least float32.
    """
    votes = check_votes(clip_votes(apply_mask(votes, mask)))
    by_parent = ops.swapaxes(votes, 1, 2)
    couplings = softmax(agreement(by_parent, ops.sum(votes, axis=1) / math.sqrt(votes.shape[3])))
    weights = couplings if bias is None else couplings + ops.cast(bias, votes.dtype)
    parents = activation_function(activation)(weighted_sum(weights, by_parent))
    return (parents, apply_mask(couplings, mask)) if return_couplings else parents


def inverted_attention_routing(
    votes: Tensor,
    gain: Tensor,
    offset: Tensor,
    *,
    iterations: int = 2,
    mask: Tensor = None,
    softmax: Callable[..., Tensor] = softmax,
    return_couplings: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Let parents compete for each child (Tsai, Srivastava, Goh and Salakhutdinov, 2020).

        start P_j = 0;  repeat:  R_i = softmax over parents of V_ij · P_j / √dim
                                 P_j = LayerNorm(Σ_i R_ij V_ij)

    Unlike those of dynamic routing, the logits do not accumulate.

    Args:
        votes: `(batch, children, parents, dim)`.
        gain, offset: The weights of the layer normalisation, `(dim,)` each.
        iterations: How many times the parents are computed. The first time has no attention.
        mask, softmax: As in `ops.dynamic_routing`.
        return_couplings: Also return the last R, `(batch, children, parents)`.

    Returns:
        The parents, `(batch, parents, dim)`, in at least float32.
    """
    votes = check_votes(clip_votes(apply_mask(votes, mask)))
    by_parent = ops.swapaxes(votes, 1, 2)
    gain, offset = ops.cast(gain, votes.dtype), ops.cast(offset, votes.dtype)
    logits = ops.zeros_like(votes[:, :, :, 0])
    for remaining in reversed(range(_checks.integer("iterations", iterations))):
        couplings = softmax(logits)
        total = weighted_sum(couplings, by_parent)
        centred = total - ops.mean(total, axis=2, keepdims=True)
        variance = ops.mean(ops.square(centred), axis=2, keepdims=True)
        parents = centred / ops.sqrt(variance + NORMALIZATION_EPSILON) * gain + offset
        if remaining:
            logits = agreement(by_parent, parents / math.sqrt(votes.shape[3]))
    return (parents, apply_mask(couplings, mask)) if return_couplings else parents
