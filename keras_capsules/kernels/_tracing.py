"""Short formulas within a kernel, with their gradients.

A formula takes a namespace as its first argument. Given `keras.ops` it runs on tensors, and given a
`Tape` it emits instructions and notes how to differentiate them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias

from keras_capsules._backend import Tensor

if TYPE_CHECKING:
    from keras_capsules.kernels._code import Code, Operand, Value


class Traced:
    """A vector that can have a gradient."""

    def __init__(self, tape: Tape, value: Value) -> None:
        self.tape, self.value = tape, value
        self.gradient: Value | None = None

    def __add__(self, other: Traced | float) -> Traced:
        return self.tape.note(self.value + _value(other), (self, lambda d: d), (other, lambda d: d))

    def __mul__(self, other: Traced | float) -> Traced:
        a, b = self.value, _value(other)
        return self.tape.note(a * b, (self, lambda d: d * b), (other, lambda d: d * a))

    def __sub__(self, other: Traced | float) -> Traced:
        return self + other * -1.0

    def __rsub__(self, other: Traced | float) -> Traced:
        return self * -1.0 + other

    def __rtruediv__(self, other: Traced | float) -> Traced:
        y = 1 / self.value
        return self.tape.note(y, (self, lambda d: d * y * y * -1.0)) * other

    def __truediv__(self, other: Traced | float) -> Traced:
        return self * (1 / other)

    __radd__, __rmul__ = __add__, __mul__


_Source: TypeAlias = "tuple[Traced | float, Callable[[Value], Value]]"


def _value(x: Traced | float) -> Operand:
    return x.value if isinstance(x, Traced) else x


class Tape:
    """The functions of `keras.ops` that formulas may use."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._steps: list[tuple[Traced, tuple[_Source, ...]]] = []

    def watch(self, values: Iterable[Value]) -> list[Traced]:
        return [Traced(self, value) for value in values]

    def note(self, value: Value, *sources: _Source) -> Traced:
        """A result, and for each operand the way from the result's gradient to its own."""
        self._steps.append((Traced(self, value), sources))
        return self._steps[-1][0]

    def pull_back(self, outputs: Iterable[Traced], gradients: Iterable[Value]) -> None:
        """Give every vector that led to `outputs` its `gradient`."""

        def add(x: Traced, gradient: Value) -> None:
            x.gradient = gradient if x.gradient is None else x.gradient + gradient

        for output, gradient in zip(outputs, gradients, strict=True):
            add(output, gradient)
        for result, sources in reversed(self._steps):
            for source, way in sources:
                if isinstance(source, Traced) and result.gradient is not None:
                    add(source, way(result.gradient))

    def stop_gradient(self, x: Traced) -> Traced:
        return Traced(self, x.value)

    def maximum(self, a: Traced, b: Traced | float) -> Traced:
        x, y, pick = a.value, _value(b), self._code.where_greater
        ways = (a, lambda d: pick(y, x, 0.0, d)), (b, lambda d: pick(y, x, d, 0.0))
        return self.note(pick(y, x, y, x), *ways)

    def minimum(self, a: Traced, b: Traced | float) -> Traced:
        return self.maximum(a * -1.0, b * -1.0) * -1.0

    def exp(self, x: Traced) -> Traced:
        y = self._code.exp(x.value)
        return self.note(y, (x, lambda d: d * y))

    def log(self, x: Traced) -> Traced:
        return self.note(self._code.log(x.value), (x, lambda d: d / x.value))

    def sqrt(self, x: Traced) -> Traced:
        y = self._code.sqrt(x.value)
        return self.note(y, (x, lambda d: d * 0.5 / y))

    def tanh(self, x: Traced) -> Traced:
        """For x of at least 0."""
        z, small = self._code.exp(x.value * -2.0), x.value * x.value
        near_zero = x.value * (1 + small * (-1 / 3 + small * (2 / 15 - small * (17 / 315))))
        y = self._code.where_greater(0.15, x.value, near_zero, (1 - z) / (1 + z))
        return self.note(y, (x, lambda d: d * 4 * z / ((1 + z) * (1 + z))))


Ops: TypeAlias = Tape | ModuleType  # the module is `keras.ops`
Number: TypeAlias = Traced | Tensor  # what a formula computes with, under the one or the other
