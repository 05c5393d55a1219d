"""What a routing computes for each parent after a pass, as kernels made from its formula."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple

from keras_capsules.kernels._running import kernel
from keras_capsules.kernels._tracing import Number, Ops, Tape

if TYPE_CHECKING:
    from keras_capsules.kernels._code import Array, Code, Position, Value

LEAST_DIVISOR = 1e-30


class Parent(NamedTuple):
    """What a formula knows. Each entry of a list is one number.

    Attributes:
        found: The last pass's result.
        given: That pass's coefficients, or nothing for the first.
        weights: The routing's own, for this parent's type.
        constants: The routing's settings for this step and window.
        window_mass: After a Gaussian pass, the mass of all parents in the window.
    """

    found: list[Number]
    given: list[Number]
    weights: list[Number]
    constants: list[Number]
    window_mass: Number


class Formula(NamedTuple):
    """`function(ops, parent, last, *options)`: the next coefficients, or after the last pass the
    parent itself. `sizes` are the lengths of the parent's four lists."""

    function: Callable[..., list[Number]]
    options: tuple[Hashable, ...]
    last: bool
    gaussian: bool
    sizes: tuple[int, ...]

    def __call__(self, ops: Ops, parent: Parent) -> list[Number]:
        return self.function(ops, parent, self.last, *self.options)


def _window_mass(code: Code, formula: Formula, found: Array, *window: Value) -> Value:
    total = code.variables([0.0])
    for j in code.range(found.shape[2]) if formula.gaussian else ():
        total[0] += found[(*window, j)].vector()
    return total[0]


def _parent(tape: Tape, formula: Formula, arrays: list[Array], at: Position, mass: Value) -> Parent:
    (found, given, weights, constants), sizes = arrays, formula.sizes
    return Parent(
        tape.watch(found[at].vectors(sizes[0])),
        tape.watch(given[at].vector(k) for k in range(sizes[1])),
        tape.watch(weights[at[2]].scalar(k) for k in range(sizes[2])),
        tape.watch(constants[at[1]].scalar(k) for k in range(sizes[3])),
        *tape.watch([mass]),
    )


@kernel
def update(code: Code, formula: Formula, arrays: list[Array], out: Array) -> None:
    for window in code.tasks(*out.shape[:2]):
        mass = _window_mass(code, formula, arrays[0], *window)
        for j in code.range(out.shape[2]):
            tape, at = Tape(code), (*window, j)
            for k, x in enumerate(formula(tape, _parent(tape, formula, arrays, at, mass))):
                out[at].store(x.value, k)


@kernel
def update_gradients(code: Code, formula: Formula, arrays: list[Array], *d: Array) -> None:
    """From `d_out` to the gradients of `given` and the weights, and to `slopes`.

    Those are the coefficients of r's gradient: A of `agreements`, or c, A and B of `quadratics`.
    """
    d_out, slopes, d_given, d_weights = d
    for window in code.tasks(*d_out.shape[:2]):
        mass, d_mass = _window_mass(code, formula, arrays[0], *window), code.variables([0.0])
        for j in code.range(d_out.shape[2]):
            tape, at = Tape(code), (*window, j)
            parent = _parent(tape, formula, arrays, at, mass)
            outputs = formula(tape, parent)
            tape.pull_back(outputs, d_out[at].vectors(len(outputs)))
            found = [x.gradient or 0.0 for x in parent.found]
            if formula.gaussian:
                size = len(found) // 2
                per_mass = 1 / code.maximum(LEAST_DIVISOR, parent.found[0].value)
                found[1 : 1 + size] = [per_mass * x for x in found[1 : 1 + size]]
            for k, value in enumerate(found):
                slopes[at].store(value, k)
            for k, x in enumerate(parent.given):
                d_given[at].store(x.gradient or 0.0, k)
            for k, x in enumerate(parent.weights):
                d_weights[at].add(x.gradient or 0.0, k)
            d_mass[0] += parent.window_mass.gradient or 0.0
        for j in code.range(d_out.shape[2]) if formula.gaussian else ():
            slopes[(*window, j)].add(d_mass[0])
