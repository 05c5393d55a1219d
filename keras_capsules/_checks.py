"""Argument checks. Each message names the argument, its rule and the value received."""

import math
import warnings
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

T = TypeVar("T")

_WORDS = {
    **dict.fromkeys(("true", "yes", "on", "y", "t", "1"), True),
    **dict.fromkeys(("false", "no", "off", "n", "f", "0", "none", ""), False),
}


class ArgumentWarning(UserWarning):
    """An argument that is probably not what was meant. Loading a stored model does not give it."""


def doubt(message: str) -> None:
    warnings.warn(message, ArgumentWarning, stacklevel=4)


def flag(name: str, value: Any) -> bool:
    """A switch. Python would take the word "no" for True."""
    if not isinstance(value, str):
        return bool(value)
    if value.strip().lower() not in _WORDS:
        raise ValueError(f"`{name}` must be true or false (or yes or no). Received: {value!r}")
    return _WORDS[value.strip().lower()]


def whole(name: str, value: Any, *, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(
            f"`{name}` must be a whole number of at least {minimum}. Received: {value!r}"
        )
    return int(value)


def wholes(name: str, value: Any, *, length: int | None = None) -> tuple[int, ...]:
    listed = isinstance(value, Sequence) and not isinstance(value, str) and len(value) > 0
    if not listed or length not in (None, len(value)):
        raise ValueError(
            f"`{name}` must hold {length or 'one or more'} whole numbers. Received: {value!r}"
        )
    return tuple(whole(f"{name}[{i}]", item) for i, item in enumerate(value))


def extent(name: str, value: Any) -> int | tuple[int, ...]:
    """A kernel size or stride: one number for all axes, or a number for each."""
    return wholes(name, value) if isinstance(value, Sequence) else whole(name, value)


def per_axis(name: str, value: int | Sequence[int], rank: int) -> tuple[int, ...]:
    return (value,) * rank if isinstance(value, int) else wholes(name, value, length=rank)


def number(name: str, value: Any, *, low: float = 0.0, high: float = math.inf) -> float:
    real = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not real or not low <= value <= high:
        rule = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"`{name}` must be a finite number {rule}. Received: {value!r}")
    return float(value)


def positive(name: str, value: Any) -> float:
    if number(name, value) == 0:
        raise ValueError(f"`{name}` must be above 0. Received: {value!r}")
    return float(value)


def choice(name: str, value: T, options: Collection[Any]) -> T:
    if value not in list(options):
        listed = ", ".join(map(repr, options))
        raise ValueError(f"`{name}` must be one of {listed}. Received: {value!r}")
    return value
