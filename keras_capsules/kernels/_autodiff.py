"""Short formulas within a kernel, and their gradients by automatic differentiation.

A formula takes a namespace as its first argument. Given `keras.ops` it runs on tensors, and given a
`Tape` it emits instructions and records how to differentiate them. The two kernels at the end apply
a routing's formula to each parent after a pass.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from keras_capsules._backend import Tensor
from keras_capsules.kernels._runtime import kernel

if TYPE_CHECKING:
    from keras_capsules.kernels._language import Array, Code, Operand, Position, Value

LEAST_DIVISOR = 1e-30


class Traced:
    """A vector that can have a gradient."""

    def __init__(self, tape: Tape, value: Value) -> None:
        self.tape, self.value = tape, value
        self.gradient: Value | None = None

    def __add__(self, other: Traced | float) -> Traced:
        total = self.value + _value(other)
        return self.tape.record(total, (self, lambda d: d), (other, lambda d: d))

    def __mul__(self, other: Traced | float) -> Traced:
        a, b = self.value, _value(other)
        return self.tape.record(a * b, (self, lambda d: d * b), (other, lambda d: d * a))

    def __sub__(self, other: Traced | float) -> Traced:
        return self + other * -1.0

    def __rsub__(self, other: Traced | float) -> Traced:
        return self * -1.0 + other

    def __rtruediv__(self, other: Traced | float) -> Traced:
        y = 1 / self.value
        return self.tape.record(y, (self, lambda d: d * y * y * -1.0)) * other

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

    def record(self, value: Value, *sources: _Source) -> Traced:
        """Record a result, and for each operand how its gradient follows from the result's."""
        self._steps.append((Traced(self, value), sources))
        return self._steps[-1][0]

    def backpropagate(self, outputs: Iterable[Traced], gradients: Iterable[Value]) -> None:
        """Give every vector that led to `outputs` its `gradient`."""

        def add(x: Traced, gradient: Value) -> None:
            x.gradient = gradient if x.gradient is None else x.gradient + gradient

        for output, gradient in zip(outputs, gradients, strict=True):
            add(output, gradient)
        for result, sources in reversed(self._steps):
            for source, chain_rule in sources:
                if isinstance(source, Traced) and result.gradient is not None:
                    add(source, chain_rule(result.gradient))

    def stop_gradient(self, x: Traced) -> Traced:
        return Traced(self, x.value)

    def maximum(self, a: Traced, b: Traced | float) -> Traced:
        x, y, pick = a.value, _value(b), self._code.where_greater
        sources = (a, lambda d: pick(y, x, 0.0, d)), (b, lambda d: pick(y, x, d, 0.0))
        return self.record(pick(y, x, y, x), *sources)

    def minimum(self, a: Traced, b: Traced | float) -> Traced:
        return self.maximum(a * -1.0, b * -1.0) * -1.0

    def exp(self, x: Traced) -> Traced:
        y = self._code.exp(x.value)
        return self.record(y, (x, lambda d: d * y))

    def log(self, x: Traced) -> Traced:
        return self.record(self._code.log(x.value), (x, lambda d: d / x.value))

    def sqrt(self, x: Traced) -> Traced:
        y = self._code.sqrt(x.value)
        return self.record(y, (x, lambda d: d * 0.5 / y))

    def tanh(self, x: Traced) -> Traced:
        """Compute tanh x, for x of at least 0."""
        z, small = self._code.exp(x.value * -2.0), x.value * x.value
        near_zero = x.value * (1 + small * (-1 / 3 + small * (2 / 15 - small * (17 / 315))))
        y = self._code.where_greater(0.15, x.value, near_zero, (1 - z) / (1 + z))
        return self.record(y, (x, lambda d: d * 4 * z / ((1 + z) * (1 + z))))


Ops: TypeAlias = Tape | ModuleType  # the module is `keras.ops`
Number: TypeAlias = Traced | Tensor  # what a formula computes with, under the one or the other


class Parent(NamedTuple):
    """The inputs of a routing's formula. Each entry of a list is one number.

    Attributes:
        statistics: The sums over the votes that the last pass computed.
        coefficients: Those of that pass's logits. The first pass has none.
        weights: The routing's weights for this parent's type.
        constants: The routing's settings for this step and window.
        window_mass: After a Gaussian pass, the mass of all parents in the window.
    """

    statistics: list[Number]
    coefficients: list[Number]
    weights: list[Number]
    constants: list[Number]
    window_mass: Number


class Formula(NamedTuple):
    """A routing's step after one pass. `sizes` are the lengths of the parent's four lists.

    `function(ops, parent, last, *options)` returns the next coefficients, or at last the parent.
    """

    function: Callable[..., list[Number]]
    options: tuple[Hashable, ...]
    last: bool
    gaussian: bool
    sizes: tuple[int, ...]

    def __call__(self, ops: Ops, parent: Parent) -> list[Number]:
        return self.function(ops, parent, self.last, *self.options)


def _window_mass(code: Code, formula: Formula, statistics: Array, *window: Value) -> Value:
    total = code.variables([0.0])
    for j in code.range(statistics.shape[2]) if formula.gaussian else ():
        total[0] += statistics[*window, j].vector()
    return total[0]


def _inputs(tape: Tape, formula: Formula, arrays: list[Array], at: Position, mass: Value) -> Parent:
    (statistics, coefficients, weights, constants), sizes = arrays, formula.sizes
    return Parent(
        tape.watch(statistics[at].vectors(sizes[0])),
        tape.watch(coefficients[at].vector(k) for k in range(sizes[1])),
        tape.watch(weights[at[2]].scalar(k) for k in range(sizes[2])),
        tape.watch(constants[at[1]].scalar(k) for k in range(sizes[3])),
        *tape.watch([mass]),
    )


@kernel
def update(code: Code, formula: Formula, arrays: list[Array], out: Array) -> None:
    """Apply the formula to each parent. `arrays` are the first four fields of `Parent`."""
    for window in code.tasks(*out.shape[:2]):
        mass = _window_mass(code, formula, arrays[0], *window)
        for j in code.range(out.shape[2]):
            tape, at = Tape(code), (*window, j)
            for k, x in enumerate(formula(tape, _inputs(tape, formula, arrays, at, mass))):
                out[at].store(x.value, k)


@kernel
def update_gradients(code: Code, formula: Formula, arrays: list[Array], *d: Array) -> None:
    """Compute `slopes`, and the gradients of the coefficients and the weights, from `d_out`.

    `slopes` are the coefficients of r's gradient: A of `agreements`, or c, A and B of `quadratics`.
    """
    d_out, slopes, d_coefficients, d_weights = d
    for window in code.tasks(*d_out.shape[:2]):
        mass, d_mass = _window_mass(code, formula, arrays[0], *window), code.variables([0.0])
        for j in code.range(d_out.shape[2]):
            tape, at = Tape(code), (*window, j)
            parent = _inputs(tape, formula, arrays, at, mass)
            outputs = formula(tape, parent)
            tape.backpropagate(outputs, d_out[at].vectors(len(outputs)))
            gradients = [x.gradient or 0.0 for x in parent.statistics]
            if formula.gaussian:
                size = len(gradients) // 2
                per_mass = 1 / code.maximum(LEAST_DIVISOR, parent.statistics[0].value)
                gradients[1 : 1 + size] = [per_mass * x for x in gradients[1 : 1 + size]]
            for k, value in enumerate(gradients):
                slopes[at].store(value, k)
            for k, x in enumerate(parent.coefficients):
                d_coefficients[at].store(x.gradient or 0.0, k)
            for k, x in enumerate(parent.weights):
                d_weights[at].add(x.gradient or 0.0, k)
            d_mass[0] += parent.window_mass.gradient or 0.0
        for j in code.range(d_out.shape[2]) if formula.gaussian else ():
            slopes[*window, j].add(d_mass[0])
