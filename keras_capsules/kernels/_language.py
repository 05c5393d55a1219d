"""The language of the kernels: Python that emits LLVM instructions as it runs.

A float is always a whole vector of `lanes` numbers, and an integer is a scalar. Python's own loops
are unrolled. `Code.range` and `Code.tasks` are the loops that happen at run time.

This file needs llvmlite, so it is imported only when the first kernel is compiled.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from llvmlite import ir

INTEGER, _INT32, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()

_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
_CHUNKS = 64  # a thread takes this share of the tasks at a time
_LEAST_EXPONENT = -60.0  # keeps later products from being subnormal, which is slow
_ROOT_HALF = 0x3F3504F3  # the bits of √½
_ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to a whole number, held in its last bits


def _operator(
    for_floats: str, for_integers: str, swapped: bool = False
) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        code, floating = self.code, self.raw.type != INTEGER
        operands = (self.raw, code.raw(other, floating))[:: -1 if swapped else 1]
        if floating:
            return Value(code, getattr(code.builder, for_floats)(*operands, flags=("contract",)))
        return Value(code, getattr(code.builder, for_integers)(*operands))

    return apply


class Value:
    """A vector of floats, or an integer."""

    def __init__(self, code: Code, raw: ir.Value) -> None:
        self.code, self.raw = code, raw

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", swapped=True)
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("", "urem")


Operand: TypeAlias = Value | float  # a Python number becomes a constant
Position: TypeAlias = tuple[Value, ...]  # indices along an array's leading axes


class Pointer:
    """An address within an array."""

    def __init__(self, code: Code, raw: ir.Value) -> None:
        self.code, self.raw = code, raw

    def _at(self, offset: int, kind: ir.Type) -> ir.Value:
        builder = self.code.builder
        return builder.bitcast(builder.gep(self.raw, [INTEGER(offset)]), kind.as_pointer())

    def shifted(self, vectors: Value) -> Pointer:
        return Pointer(
            self.code, self.code.builder.gep(self.raw, [(vectors * self.code.lanes).raw])
        )

    def within(self, bounds: Iterable[tuple[Value, Value]], otherwise: Pointer) -> Pointer:
        """Return this pointer if each index is at least 0 and below its size."""
        builder = self.code.builder
        tests = (builder.icmp_unsigned("<", index.raw, size.raw) for index, size in bounds)
        inside = functools.reduce(builder.and_, tests)
        return Pointer(self.code, builder.select(inside, self.raw, otherwise.raw))

    def index(self) -> Value:
        return Value(self.code, self.code.builder.load(self._at(0, INTEGER)))

    def vector(self, number: int = 0) -> Value:
        """Load one of the vectors that start here."""
        address = self._at(number * self.code.lanes, self.code.vector)
        return Value(self.code, self.code.builder.load(address, align=4))

    def vectors(self, count: int) -> list[Value]:
        return [self.vector(number) for number in range(count)]

    def scalar(self, number: int = 0) -> Value:
        """Load one of the floats that start here into every lane."""
        return self.code.splat(self.code.builder.load(self._at(number, _FLOAT)))

    def store(self, value: Operand, number: int = 0) -> None:
        address = self._at(number * self.code.lanes, self.code.vector)
        self.code.builder.store(self.code.raw(value), address, align=4)

    def add(self, value: Operand, number: int = 0) -> None:
        self.store(self.vector(number) + value, number)

    def interleaved(self, count: int) -> list[Value]:
        """Load `lanes` groups of `count` floats. Vector k holds entry k of each group."""
        size = count * self.code.lanes
        raw = self.code.builder.load(self._at(0, ir.VectorType(_FLOAT, size)), align=4)
        whole = Value(self.code, raw)
        return [self.code.shuffle(whole, whole, range(k, size, count)) for k in range(count)]

    def store_interleaved(self, values: Sequence[Value]) -> None:
        code, parts = self.code, list(values)
        while len(parts) > 1:
            parts += parts[-1:] * (len(parts) % 2)
            both = range(2 * parts[0].raw.type.count)
            parts = [code.shuffle(a, b, both) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        picks = (k * code.lanes + lane for lane in range(code.lanes) for k in range(len(values)))
        whole = code.shuffle(parts[0], parts[0], picks).raw
        code.builder.store(whole, self._at(0, whole.type), align=4)

    def add_floats(self, value: Value, offset: int, count: int) -> None:
        """Add the first `count` lanes to the floats from `offset` on."""
        builder, part = self.code.builder, self.code.shuffle(value, 0.0, range(count)).raw
        address = self._at(offset, part.type)
        builder.store(builder.fadd(builder.load(address, align=4), part), address, align=4)

    def add_totals(self, values: Iterable[Value]) -> None:
        """Add the sum of each vector's lanes to one of the floats that start here."""
        values, lanes = list(values), self.code.lanes
        for start in range(0, len(values), lanes):
            part = values[start : start + lanes]
            self.add_floats(self.code.totals(part), start, len(part))


class Array:
    """An argument of a kernel. Its shape and strides are known only at run time."""

    def __init__(self, code: Code, words: Iterator[Value], rank: int, floating: bool) -> None:
        kind = _FLOAT if floating else INTEGER
        self.code, self._start = code, code.builder.inttoptr(next(words).raw, kind.as_pointer())
        self.shape = [next(words) for _ in range(rank)]
        self._strides = [next(words) for _ in range(rank)]

    def __getitem__(self, index: Value | int | tuple[Value | int, ...]) -> Pointer:
        """Return a pointer to these indices of the leading axes."""
        indices = index if isinstance(index, tuple) else (index,)
        offset = self.code.raw(sum(map(operator.mul, self._strides, indices)), floating=False)
        return Pointer(self.code, self.code.builder.gep(self._start, [offset]))


class Variables:
    """Vectors that a run-time loop can change."""

    def __init__(self, code: Code, values: Sequence[Operand]) -> None:
        self.code = code
        with code.builder.goto_entry_block():
            self._slots = [code.builder.alloca(code.vector) for _ in values]
        for index, value in enumerate(values):
            self[index] = value

    def __getitem__(self, index: int) -> Value:
        return Value(self.code, self.code.builder.load(self._slots[index]))

    def __setitem__(self, index: int, value: Operand) -> None:
        self.code.builder.store(self.code.raw(value), self._slots[index])

    def __iter__(self) -> Iterator[Value]:
        return (self[index] for index in range(len(self._slots)))


class Code:
    """One function, `kernel(words)`. Two words count the tasks begun and done; arguments follow."""

    def __init__(self, lanes: int) -> None:
        self.lanes, self.vector = lanes, ir.VectorType(_FLOAT, lanes)
        self.module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [INTEGER.as_pointer()])
        function = ir.Function(self.module, signature, "kernel")
        function.attributes.add("nounwind")  # llvmlite writes the next one only beside another
        function.attributes.alignstack = 64  # or a spilled vector straddles two cache lines
        entry, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(body)
        self.builder, self._words = ir.IRBuilder(body), function.args[0]

    def words(self) -> Iterator[Value]:
        for number in range(2, 2**31):
            yield Value(self, self.builder.load(self.builder.gep(self._words, [INTEGER(number)])))

    def call_each(self, as_tasks: bool) -> None:
        """Read the arguments as a count, then pairs of a kernel and where its words start."""
        builder, count = self.builder, next(self.words())
        signature = builder.function.function_type.as_pointer()
        for (stage,) in self.tasks(count) if as_tasks else ((n,) for n in self.range(count)):
            address, start = (
                builder.load(builder.gep(self._words, [(2 * stage + n).raw])) for n in (3, 4)
            )
            builder.call(builder.inttoptr(address, signature), [builder.gep(self._words, [start])])

    def finish(self) -> str:
        self.builder.ret_void()
        return str(self.module)

    def raw(self, value: Operand, floating: bool = True) -> ir.Value:
        if isinstance(value, Value):
            return value.raw
        return self.vector([float(value)] * self.lanes) if floating else INTEGER(int(value))

    def variables(self, values: Sequence[Operand]) -> Variables:
        return Variables(self, values)

    def buffer(self, vectors: int) -> Pointer:
        """Reserve working space on each thread's stack."""
        with self.builder.goto_entry_block():
            space = self.builder.alloca(self.vector, vectors)
            return Pointer(self, self.builder.bitcast(space, _FLOAT.as_pointer()))

    # Loops. Each body is emitted once, and must not be left early.

    def range(self, *bounds: Value | int) -> Iterator[Value]:
        builder = self.builder
        start, stop = (self.raw(bound, floating=False) for bound in (0, *bounds)[-2:])
        before, (body, after) = builder.block, (builder.append_basic_block() for _ in range(2))
        builder.cbranch(builder.icmp_signed("<", start, stop), body, after)
        builder.position_at_end(body)
        index = builder.phi(INTEGER)
        index.add_incoming(start, before)
        yield Value(self, index)
        following = builder.add(index, INTEGER(1))
        index.add_incoming(following, builder.block)
        builder.cbranch(builder.icmp_signed("<", following, stop), body, after)
        builder.position_at_end(after)

    def tasks(self, *sizes: Value) -> Iterator[tuple[Value, ...]]:
        """Loop over all combinations of indices. Whichever thread comes first takes each.

        A kernel is one such loop, which no thread leaves before all tasks are done.
        """
        builder, total = self.builder, functools.reduce(operator.mul, sizes)
        chunk = total // _CHUNKS + 1
        take_chunk, wait, yield_core, after = (builder.append_basic_block() for _ in range(4))
        done = builder.gep(self._words, [INTEGER(1)])
        builder.branch(take_chunk)
        builder.position_at_end(take_chunk)
        start = Value(self, builder.atomic_rmw("add", self._words, chunk.raw, "monotonic"))
        more = builder.icmp_signed("<", (start + chunk).raw, total.raw)
        stop = self.integer_minimum(start + chunk, total)
        for task in self.range(start, stop):
            indices = []
            for size in reversed(sizes):
                task, index = task // size, task % size
                indices.append(index)
            yield tuple(reversed(indices))
        has_tasks = builder.icmp_signed("<", start.raw, total.raw)
        count = builder.select(has_tasks, (stop - start).raw, INTEGER(0))
        builder.atomic_rmw("add", done, count, "release")
        builder.cbranch(more, take_chunk, wait)
        builder.position_at_end(wait)
        finished = builder.load_atomic(done, "acquire", 8)
        builder.cbranch(builder.icmp_signed("<", finished, total.raw), yield_core, after)
        builder.position_at_end(yield_core)  # the thread that is awaited may need this very core
        builder.call(ir.Function(self.module, ir.FunctionType(_INT32, []), _YIELD), [])
        builder.branch(wait)
        builder.position_at_end(after)

    # Arithmetic.

    def dot(
        self,
        first: Iterable[Value],
        second: Iterable[Operand],
        start: Value | None = None,
        chains: int = 1,
    ) -> Value:
        """Return start + Σ a b. With several `chains` of additions, none waits for the last."""
        totals = [start, *[None] * (chains - 1)]
        for index, (a, b) in enumerate(zip(first, second, strict=True)):
            total = totals[index % chains]
            totals[index % chains] = a * b if total is None else total + a * b
        return functools.reduce(operator.add, (total for total in totals if total is not None))

    def integer_minimum(self, a: Value, b: Value) -> Value:
        less = self.builder.icmp_signed("<", a.raw, b.raw)
        return Value(self, self.builder.select(less, a.raw, b.raw))

    def where_greater(self, a: Operand, b: Operand, then: Operand, otherwise: Operand) -> Value:
        greater = self.builder.fcmp_ordered(">", self.raw(a), self.raw(b))
        return Value(self, self.builder.select(greater, self.raw(then), self.raw(otherwise)))

    def maximum(self, a: Operand, b: Operand) -> Value:
        """Return the larger value, or NaN if `b` is NaN."""
        return self.where_greater(a, b, a, b)

    def exp(self, x: Value) -> Value:
        """Compute e^x for x below 88, as 2^n e^r with a small r. It stops falling at e^-60."""
        x = self.maximum(_LEAST_EXPONENT, x)
        shifted = x * math.log2(math.e) + _ROUNDER
        whole = shifted - _ROUNDER
        rest = x - whole * 0.6875 - whole * (math.log(2) - 0.6875)  # the first product is exact
        series: Operand = 1 / math.factorial(7)
        for order in reversed(range(7)):
            series = rest * series + 1 / math.factorial(order)
        builder, bits = self.builder, ir.VectorType(_INT32, self.lanes)
        exponent = builder.add(builder.bitcast(shifted.raw, bits), bits([127] * self.lanes))
        power = builder.bitcast(builder.shl(exponent, bits([23] * self.lanes)), self.vector)
        return series * Value(self, power)

    def log(self, x: Value) -> Value:
        """Compute ln x for normal x > 0, as n ln 2 + 2 artanh((r - 1) / (r + 1)) with r near 1."""
        builder, bits = self.builder, ir.VectorType(_INT32, self.lanes)
        whole, shift = builder.bitcast(x.raw, bits), bits([23] * self.lanes)
        exponent = builder.ashr(builder.sub(whole, bits([_ROOT_HALF] * self.lanes)), shift)
        rest = builder.bitcast(builder.sub(whole, builder.shl(exponent, shift)), self.vector)
        ratio = (Value(self, rest) - 1) / (Value(self, rest) + 1)
        series: Operand = 2 / 9
        for order in (7, 5, 3, 1):
            series = ratio * ratio * series + 2 / order
        power = Value(self, builder.sitofp(exponent, self.vector))
        return power * math.log(2) + ratio * series + x * 0.0  # the last term keeps a NaN

    def sqrt(self, x: Value) -> Value:
        name, kind = f"llvm.sqrt.v{self.lanes}f32", ir.FunctionType(self.vector, [self.vector])
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return Value(self, self.builder.call(function, [x.raw]))

    # Moving values between lanes.

    def shuffle(self, a: Operand, b: Operand, picks: Iterable[int]) -> Value:
        lanes = list(picks)
        mask = ir.VectorType(_INT32, len(lanes))(lanes)
        return Value(self, self.builder.shuffle_vector(self.raw(a), self.raw(b), mask))

    def splat(self, scalar: ir.Value) -> Value:
        first = self.builder.insert_element(self.vector(ir.Undefined), scalar, _INT32(0))
        return self.shuffle(Value(self, first), 0.0, [0] * self.lanes)

    def total(self, x: Value) -> Value:
        """Return the sum of the lanes, in every lane."""
        for bit in range(self.lanes.bit_length() - 1):
            x = x + self.shuffle(x, x, (lane ^ 2**bit for lane in range(self.lanes)))
        return x

    def totals(self, values: Sequence[Value]) -> Value:
        """Return a vector whose lane k is the sum of the lanes of `values[k]`."""
        values, width, lanes = list(values), 1, self.lanes
        while width < lanes:
            if len(values) % 2:
                values.append(values[-1])
            # A lane gathers from `a` where its bit of `width` is 0, and otherwise from `b`.
            kept = [lane + lanes * bool(lane & width) for lane in range(lanes)]
            moved = [pick ^ width for pick in kept]
            values = [
                self.shuffle(a, b, kept) + self.shuffle(a, b, moved)
                for a, b in zip(values[::2], values[1::2], strict=True)
            ]
            width *= 2
        return values[0]

    def transposed(self, values: Sequence[Value]) -> list[Value]:
        """Lane k of result n is lane n of `values[k]`. There may be fewer values than lanes."""
        rows, lanes = [*values, *[values[-1]] * (self.lanes - len(values))], range(self.lanes)
        for bit in (2**n for n in range(self.lanes.bit_length() - 1)):
            low = [self.lanes + (lane ^ bit) if lane & bit else lane for lane in lanes]
            for k in (k for k in lanes if not k & bit):
                a, b = rows[k], rows[k | bit]
                rows[k] = self.shuffle(a, b, low)
                rows[k | bit] = self.shuffle(a, b, (pick | bit for pick in low))
        return rows
