"""Capsule lengths and the non-linearities that bound them."""

import inspect
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
from keras import ops

from keras_capsules import _config
from keras_capsules._backend import (
    Tensor,
    is_quantizing_to_int8,
    max_keepdims,
    register,
    tensorflow,
)
from keras_capsules.ops._votes import apply_mask, mask_per_capsule

Activation: TypeAlias = Callable[[Tensor], Tensor]

# Past this size both non-linearities equal the unit vector in float32. The constant and the
# shortest length below also survive being stored as float16 in an export.
SATURATED = 2.0**15
SHORTEST = 1e-6  # a shorter capsule counts as this long, and its length has no gradient
# A layer bounds its children, and the fast forms rely on that alone. The plain forms also bound the
# votes, at this many times as much, so that the votes of a layer stay as they are.
HEADROOM = 2.0**12


def _as_tensor(x: Tensor) -> Tensor:
    return x if isinstance(x, keras.KerasTensor) else ops.convert_to_tensor(x)


def upcast(x: Tensor) -> Tensor:
    """Return `x` in at least float32. A float16 overflow becomes the largest finite value."""
    x = _as_tensor(x)
    dtype = keras.backend.standardize_dtype(x.dtype)
    if dtype == "float16":
        return ops.clip(ops.cast(x, "float32"), -65504.0, 65504.0)
    return x if dtype in ("float32", "float64") else ops.cast(x, "float32")


def _saturation_scale(x: Tensor, axis: int | tuple[int, ...]) -> Tensor:
    return SATURATED / ops.maximum(max_keepdims(ops.abs(ops.stop_gradient(x)), axis), SATURATED)


def clip_sample_norms(x: Tensor) -> Tensor:
    """Scale down any sample with enormous values, whose routing gradients could overflow."""
    x = upcast(x)
    if is_quantizing_to_int8():  # int8 values are bounded already
        return x
    return x * _saturation_scale(x, tuple(range(1, len(x.shape))))


def clip_votes(votes: Tensor) -> Tensor:
    """Apply `clip_sample_norms` with `HEADROOM`, as these votes may come from anywhere."""
    votes = upcast(votes)
    return votes * _saturation_scale(votes / HEADROOM, tuple(range(1, len(votes.shape))))


def _scaled_length(x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """Scale `x` down so that its square cannot overflow. Return it, its length and the scale."""
    x = upcast(x)
    scale = _saturation_scale(x, axis)
    x = x * scale
    squared = ops.sum(ops.square(x), axis=axis, keepdims=True)
    return x, ops.maximum(ops.sqrt(squared + 1e-20), SHORTEST), scale


def length(x: Tensor) -> Tensor:
    """Return the Euclidean length over the last axis, with a finite gradient at zero."""
    if is_quantizing_to_int8():
        return ops.squeeze(_direction_and_length(x)[1], -1)
    _, size, scale = _scaled_length(x, -1)
    return ops.squeeze(size * ops.reciprocal(scale), -1)


def normalize_samples(capsules: Tensor, mask: Tensor) -> Tensor:
    """Scale each sample's capsules together, to a root-mean-square length of 1.

    Capsules that a mask hides do not count, and become zero.
    """
    present = None if mask is None else ops.cast(mask_per_capsule(mask, capsules), "float32")
    capsules = clip_sample_norms(apply_mask(capsules, mask))
    axes = tuple(range(1, len(capsules.shape)))
    squared = ops.sum(ops.square(capsules), axis=-1, keepdims=True)
    mean = ops.mean(squared, axis=axes, keepdims=True)
    if present is not None:
        mean = mean / ops.maximum(ops.mean(present, axis=axes, keepdims=True), SHORTEST)
    return capsules / ops.maximum(ops.sqrt(mean + 1e-20), SHORTEST)


def _cast_like(result: Tensor, x: Tensor) -> Tensor:
    dtype = keras.backend.standardize_dtype(x.dtype)
    return ops.cast(result, dtype) if "float" in dtype else result


@register
def squash(x: Tensor, *, axis: int = -1) -> Tensor:
    """Shrink vectors to a length below 1 (Sabour, Frosst and Hinton, 2017).

        squash(s) = |s|² / (1 + |s|²) · s / |s|

    It computes in float32, and returns the input's shape and type.

    Args:
        x: The vectors s.
        axis: The axis that they lie along.
    """
    x = _as_tensor(x)
    if is_quantizing_to_int8() and axis == -1:
        direction, size = _direction_and_length(x)
        # The unit vector of (n, 1) begins with n / √(1 + n²).
        root = _unit_vector(ops.concatenate([size, size * 0 + 1], axis=-1))[..., :1]
        return direction * (root * root)
    s, size, _ = _scaled_length(x, axis)
    return _cast_like(s * (size / (1 + ops.square(size))), x)


@register
def e_squash(x: Tensor, *, axis: int = -1) -> Tensor:
    """Squash vectors more steeply near zero, as this project reads Wen, Xue and Ji (2023).

        e_squash(s) = (1 - exp(-|s|)) · s / |s|

    It computes in float32, and returns the input's shape and type.

    Args:
        x: The vectors s.
        axis: The axis that they lie along.
    """
    x = _as_tensor(x)
    if is_quantizing_to_int8() and axis == -1:
        direction, size = _direction_and_length(x)
        # TFLite negates only in floats, but subtracts in int8.
        return direction * (1 - ops.exp(1 - size) * (1 / math.e))
    s, size, _ = _scaled_length(x, axis)
    # 1 - exp(-n) = 2t / (1 + t) with t = tanh(n / 2): exact near zero, and TFLite has no expm1.
    half = ops.tanh(size / 2)
    return _cast_like(s * (2 * half / ((1 + half) * size)), x)


_ACTIVATIONS: dict[str | None, Activation] = {
    "squash": squash,
    "e_squash": e_squash,
    None: lambda x: x,
}


def checked_activation(activation: Any) -> str | Activation | None:
    """Return the name of a built-in activation, or a user's function, from either or a config."""
    activation = _config.deserialize(activation)
    if activation in (squash, e_squash):
        return str(activation.__name__)
    if inspect.isfunction(activation) or activation in list(_ACTIVATIONS):
        return activation
    raise ValueError(
        "`activation` must be one of 'squash', 'e_squash', None, or a function of capsules. "
        f"Received: {activation!r}"
    )


def activation_function(activation: Any) -> Activation:
    checked = checked_activation(activation)
    return checked if callable(checked) else _ACTIVATIONS[checked]


# TFLite's int8 ops can neither divide nor store a square. So the int8 forms build on the unit
# vector, for which TFLite has one op that computes in 32 bits inside.


def _unit_vector(x: Tensor) -> Tensor:
    return tensorflow().math.l2_normalize(x, axis=-1)  # the form that the converter recognises


def _direction_and_length(x: Tensor) -> tuple[Tensor, Tensor]:
    direction = _unit_vector(x)
    return direction, ops.sum(x * direction, axis=-1, keepdims=True)
