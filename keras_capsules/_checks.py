"""Argument checks. Each message names the argument, its rule and the value received."""

import math
import warnings
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import TypeVar

T = TypeVar("T")


class ArgumentWarning(UserWarning):
    """An argument that is probably not what was meant. Loading a stored model does not give it."""


def warn(message: str) -> None:
    warnings.warn(message, ArgumentWarning, stacklevel=4)


def boolean(name: str, value: object) -> bool:
    """Check a switch. Python would take the word "no" for True."""
    if isinstance(value, str):
        raise ValueError(f"`{name}` must be true or false. Received: {value!r}")
    return bool(value)


def integer(name: str, value: object, *, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(
            f"`{name}` must be a whole number of at least {minimum}. Received: {value!r}"
        )
    return int(value)


def positive_integers(name: str, value: object, *, length: int | None = None) -> tuple[int, ...]:
    items = value if isinstance(value, Sequence) and not isinstance(value, str) else ()
    if len(items) == 0 or length not in (None, len(items)):
        raise ValueError(
            f"`{name}` must hold {length or 'one or more'} whole numbers. Received: {value!r}"
        )
    return tuple(integer(f"{name}[{i}]", item) for i, item in enumerate(items))


def integer_or_tuple(name: str, value: object) -> int | tuple[int, ...]:
    """Check a kernel size or stride: one number for all axes, or a number for each."""
    return positive_integers(name, value) if isinstance(value, Sequence) else integer(name, value)


def per_axis(name: str, value: int | Sequence[int], rank: int) -> tuple[int, ...]:
    return (
        (value,) * rank if isinstance(value, int) else positive_integers(name, value, length=rank)
    )


def number(name: str, value: object, *, low: float = 0.0, high: float = math.inf) -> float:
    checked = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not math.isfinite(checked) or not low <= checked <= high:
        rule = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"`{name}` must be a finite number {rule}. Received: {value!r}")
    return checked


def positive(name: str, value: object) -> float:
    if (checked := number(name, value)) == 0:
        raise ValueError(f"`{name}` must be above 0. Received: {value!r}")
    return checked


def one_of(name: str, value: T, options: Collection[object]) -> T:
    if value not in list(options):
        listed = ", ".join(map(repr, options))
        raise ValueError(f"`{name}` must be one of {listed}. Received: {value!r}")
    return value
