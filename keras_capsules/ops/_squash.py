"""Capsule lengths and the non-linearities that bound them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import keras
from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Tensor, is_quantizing_to_int8, max_keepdims, register
from keras_capsules.ops import _eight_bits

Activation: TypeAlias = Callable[[Tensor], Tensor]

# Past this size both non-linearities equal the unit vector in float32. The constant and the
# shortest length below also survive being stored as float16 in an export.
SATURATED = 2.0**15
SHORTEST = 1e-6  # a shorter capsule counts as this long, and its length has no gradient
# A layer bounds its children, and the fast forms rely on that alone. The plain forms also bound the
# votes, at this many times as much, so that the votes of a layer stay as they are.
HEADROOM = 2.0**12


def _tensor(x: Tensor) -> Tensor:
    return x if isinstance(x, keras.KerasTensor) else ops.convert_to_tensor(x)


def upcast(x: Tensor) -> Tensor:
    """`x` in at least float32, with any float16 overflow brought back to the largest value."""
    x = _tensor(x)
    dtype = keras.backend.standardize_dtype(x.dtype)
    if dtype == "float16":
        return ops.clip(ops.cast(x, "float32"), -65504.0, 65504.0)
    return x if dtype in ("float32", "float64") else ops.cast(x, "float32")


def _saturation_scale(x: Tensor, axis: int | tuple[int, ...]) -> Tensor:
    return SATURATED / ops.maximum(max_keepdims(ops.abs(ops.stop_gradient(x)), axis), SATURATED)


def clip_sample_norms(x: Tensor) -> Tensor:
    """Scale down any sample with enormous values, whose routing gradients could overflow."""
    x = upcast(x)
    if is_quantizing_to_int8():  # which are bounded already
        return x
    return x * _saturation_scale(x, tuple(range(1, len(x.shape))))


def bound_votes(votes: Tensor) -> Tensor:
    """`clip_sample_norms` with `HEADROOM`, for votes that may come from anywhere."""
    votes = upcast(votes)
    return votes * _saturation_scale(votes / HEADROOM, tuple(range(1, len(votes.shape))))


def _shrink(x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """`x` scaled down so that its square cannot overflow, that vector's length, and the scale."""
    x = upcast(x)
    scale = _saturation_scale(x, axis)
    x = x * scale
    squared = ops.sum(ops.square(x), axis=axis, keepdims=True)
    return x, ops.maximum(ops.sqrt(squared + 1e-20), SHORTEST), scale


def length(x: Tensor) -> Tensor:
    """Euclidean length over the last axis, with a finite gradient at zero."""
    if is_quantizing_to_int8():
        return _eight_bits.length(x)
    _, size, scale = _shrink(x, -1)
    return ops.squeeze(size * ops.reciprocal(scale), -1)


def normalize_samples(capsules: Tensor, present: Tensor = None) -> Tensor:
    """Scale each sample's capsules together, to a root-mean-square length of 1.

    `present` is 1 for the capsules that count and 0 for those that are zero padding.
    """
    capsules = clip_sample_norms(capsules)
    axes = tuple(range(1, len(capsules.shape)))
    squared = ops.sum(ops.square(capsules), axis=-1, keepdims=True)
    mean = ops.mean(squared, axis=axes, keepdims=True)
    if present is not None:
        mean = mean / ops.maximum(ops.mean(present, axis=axes, keepdims=True), SHORTEST)
    return capsules / ops.maximum(ops.sqrt(mean + 1e-20), SHORTEST)


def _like(result: Tensor, x: Tensor) -> Tensor:
    dtype = keras.backend.standardize_dtype(x.dtype)
    return ops.cast(result, dtype) if "float" in dtype else result


@register
def squash(x: Tensor, *, axis: int = -1) -> Tensor:
    """Shrink vectors to a length below 1 (Sabour, Frosst and Hinton, 2017).

        squash(s) = |s|² / (1 + |s|²) · s / |s|

    Computed in float32 and returned in the input's shape and type.

    Args:
        x: The vectors s.
        axis: The axis that they lie along.
    """
    x = _tensor(x)
    if is_quantizing_to_int8() and axis == -1:
        return _eight_bits.squash(x)
    s, size, _ = _shrink(x, axis)
    return _like(s * (size / (1 + ops.square(size))), x)


@register
def e_squash(x: Tensor, *, axis: int = -1) -> Tensor:
    """A squash that is steeper near zero, as this project reads Wen, Xue and Ji (2023).

        e_squash(s) = (1 - exp(-|s|)) · s / |s|

    Computed in float32 and returned in the input's shape and type.

    Args:
        x: The vectors s.
        axis: The axis that they lie along.
    """
    x = _tensor(x)
    if is_quantizing_to_int8() and axis == -1:
        return _eight_bits.e_squash(x)
    s, size, _ = _shrink(x, axis)
    # 1 - exp(-n) = 2t / (1 + t) with t = tanh(n / 2): exact near zero, and TFLite has no expm1.
    half = ops.tanh(size / 2)
    return _like(s * (2 * half / ((1 + half) * size)), x)


ACTIVATIONS: dict[str | None, Activation] = {
    "squash": squash,
    "e_squash": e_squash,
    None: lambda x: x,
}


def activation_name(activation: Any) -> str | None:
    """The key in `ACTIVATIONS` for a name, None, or one of the two functions."""
    name = activation.__name__ if activation in (squash, e_squash) else activation
    return _checks.one_of("activation", name, ACTIVATIONS)
