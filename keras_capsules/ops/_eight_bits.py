"""Lengths and squashes for TFLite's int8 ops, with no division and no stored square.

Each is built on the unit vector, for which TFLite has one op that computes in 32 bits inside.
"""

import math

from keras import ops

from keras_capsules._backend import Tensor, tensorflow


def _unit(x: Tensor) -> Tensor:
    """In the form that the converter knows."""
    return tensorflow().math.l2_normalize(x, axis=-1)


def _polar(x: Tensor) -> tuple[Tensor, Tensor]:
    direction = _unit(x)
    return direction, ops.sum(x * direction, axis=-1, keepdims=True)


def length(x: Tensor) -> Tensor:
    return ops.squeeze(_polar(x)[1], -1)


def squash(x: Tensor) -> Tensor:
    """The unit vector of (n, 1) begins with n / √(1 + n²)."""
    direction, size = _polar(x)
    root = _unit(ops.concatenate([size, size * 0 + 1], axis=-1))[..., :1]
    return direction * (root * root)


def e_squash(x: Tensor) -> Tensor:
    """TFLite negates only in floats, but subtracts in int8."""
    direction, size = _polar(x)
    return direction * (1 - ops.exp(1 - size) * (1 / math.e))
