"""The stages of a routing pass. No vote is ever stored.

The lanes of a vector hold different samples, a *tile* of them, so any number of types fills them.
With T tiles, W windows, J parents, S slots, H numbers in a vote and L lanes, the arrays are:

    poses (T, children, pose, L)    activations (T, children, L)    matrices (M, J, inner, columns)
    on edges (T, W, J, S, L)        for parents (T, W, J, H or 1 + 2 H, L)

A vote is a pose of `rows` by `inner` numbers, times a matrix. A vector capsule has one row.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from keras_capsules.kernels._running import kernel
from keras_capsules.kernels._updates import LEAST_DIVISOR

if TYPE_CHECKING:
    from keras_capsules.kernels._code import Array, Code, Place, Position, Value


class Form(NamedTuple):
    rows: int
    inner: int
    columns: int

    @property
    def pose(self) -> int:
        return self.rows * self.inner

    @property
    def vote(self) -> int:
        return self.rows * self.columns


class Layer:
    """What the stages read of a layer, given as a list in the order of this constructor."""

    def __init__(
        self,
        code: Code,
        form: Form,
        poses: Array,
        activations: Array | None,
        matrices: Array,
        offsets: Array | None,
        *tables: Array,
    ) -> None:
        self.code, self.form = code, form
        self.poses, self.activations = poses, activations
        self.matrices, self.offsets = matrices, offsets
        self.children, self.numbers, self.runs = tables
        self.parents = (self.poses.shape[0], self.children.shape[0], self.matrices.shape[1])

    def each_matrix(self, *bounds: Value) -> Iterator[tuple[Value, Iterator[Value]]]:
        """A matrix's number, and the loop over its slots."""
        for run in self.code.range(*(bounds or [self.runs.shape[0]])):
            number, start, stop = (self.runs[run, field].index() for field in range(3))
            yield number, self.code.range(start, stop)

    def each_vote(
        self, parent: Position, rows: range | None = None
    ) -> Iterator[tuple[Value, Value, list[Value]]]:
        """Slot, child and vote, or some rows of it, for all that vote for a parent."""
        tile, window, j = parent
        bounds = self.runs[0, 1].index(), self.runs[self.runs.shape[0] - 1, 2].index()
        for slot in self.code.range(*bounds):
            child, matrix = self.children[window, slot].index(), self.numbers[slot].index()
            yield slot, child, self.votes(tile, child, self.matrices[matrix, j], rows)

    def weight(self, shares: Array, parent: Position, slot: Value, child: Value) -> Value:
        share = shares[(*parent, slot)].vector()
        if self.activations is None:
            return share
        return share * self.activations[parent[0], child].vector()

    def times(
        self, pose: Sequence[Value], matrix: Place, start: list[Value] | None = None
    ) -> list[Value]:
        """A pose's rows, or some of them, times a matrix, added to `start`."""
        _, inner, columns = self.form
        result: list[Any] = start or [None] * (len(pose) // inner * columns)
        for m in range(inner):
            for column in range(columns):
                entry = matrix.scalar(m * columns + column)
                for row, value in enumerate(pose[m::inner]):
                    at = row * columns + column
                    result[at] = self.code.dot([value], [entry], result[at])
        return result

    def times_transposed(self, vote: Sequence[Value], matrix: Place) -> list[Value]:
        _, inner, columns = self.form
        result: list[Any] = [None] * (len(vote) // columns * inner)
        for column in range(columns):
            for m in range(inner):
                entry = matrix.scalar(m * columns + column)
                for row, value in enumerate(vote[column::columns]):
                    at = row * inner + m
                    result[at] = self.code.dot([value], [entry], result[at])
        return result

    def votes(
        self, tile: Value, child: Value, matrix: Place, rows: range | None = None
    ) -> list[Value]:
        _, inner, columns = self.form
        rows, pose = rows or range(self.form.rows), self.poses[tile, child]
        entries = range(rows.start * inner, rows.stop * inner)
        votes = self.times([pose.vector(entry) for entry in entries], matrix)
        if self.offsets is None:
            return votes
        offset = self.offsets[child]
        return [vote + offset.scalar(h) for h, vote in enumerate(votes, rows.start * columns)]

    def halves(self) -> Iterator[tuple[range, range]]:
        """Rows and their vote entries, so few at a time that two sums for each fit in registers."""
        step = max(self.code.lanes // (2 * self.form.columns), 1)
        for row in range(0, self.form.rows, step):
            rows = range(self.form.rows)[row : row + step]
            yield rows, range(rows.start * self.form.columns, rows.stop * self.form.columns)


@kernel
def agreements(code: Code, arguments: list[Any], wanted: Array, out: Array) -> None:
    """out = Σ_h A_h V_h, as the pose times A brought back through the matrix."""
    layer = Layer(code, *arguments)
    for parent in code.tasks(*layer.parents):
        tile, window, j = parent
        own = wanted[parent].vectors(layer.form.vote)
        for number, slots in layer.each_matrix():
            back = layer.times_transposed(own, layer.matrices[number, j])
            for slot in slots:
                pose = layer.poses[tile, layer.children[window, slot].index()]
                out[(*parent, slot)].store(code.dot(pose.vectors(len(back)), back))


@kernel
def sums(code: Code, arguments: list[Any], shares: Array, out: Array, add: bool) -> None:
    """out = Σ_i r V, with the children of one matrix pooled before it applies."""
    layer = Layer(code, *arguments)
    for parent in code.tasks(*layer.parents):
        tile, window, j = parent
        total = code.variables(
            out[parent].vectors(layer.form.vote) if add else [0.0] * layer.form.vote
        )
        for number, slots in layer.each_matrix():
            pooled = code.variables([0.0] * layer.form.pose)
            for slot in slots:
                child = layer.children[window, slot].index()
                weight = layer.weight(shares, parent, slot, child)
                for entry, value in enumerate(layer.poses[tile, child].vectors(layer.form.pose)):
                    pooled[entry] += weight * value
            for h, value in enumerate(
                layer.times(list(pooled), layer.matrices[number, j], list(total))
            ):
                total[h] = value
        for h, value in enumerate(total):
            out[parent].store(value, h)


@kernel
def distances(code: Code, arguments: list[Any], given: Array, out: Array) -> None:
    """out = c + Σ_h B_h (V_h - μ_h)²"""
    layer = Layer(code, *arguments)
    size = layer.form.vote
    for parent in code.tasks(*layer.parents):
        own = given[parent]
        for slot, _, votes in layer.each_vote(parent):
            gaps = [vote - own.vector(1 + h) for h, vote in enumerate(votes)]
            slopes = [gap * own.vector(1 + size + h) for h, gap in enumerate(gaps)]
            out[(*parent, slot)].store(code.dot(slopes, gaps, own.vector(), chains=4))


@kernel
def moments(code: Code, arguments: list[Any], shares: Array, out: Array, add: bool) -> None:
    """Σ r, the votes' mean and their summed squared error, in West's running form.

    Unlike Σ r V² - (Σ r) mean², it is accurate where the votes nearly agree.
    """
    layer = Layer(code, *arguments)
    for parent in code.tasks(*layer.parents):
        for rows, entries in layer.halves():
            places = [[0], *([start + h for h in entries] for start in (1, 1 + layer.form.vote))]
            # Both halves go on from the same mass, which only the last one stores.
            total, means, errors = (
                code.variables([out[parent].vector(k) if add else 0.0 for k in own])
                for own in places
            )
            for slot, child, votes in layer.each_vote(parent, rows):
                weight, before = layer.weight(shares, parent, slot, child), total[0]
                total[0] = before + weight
                step = weight / code.maximum(LEAST_DIVISOR, total[0])
                scale = step * before
                for h, vote in enumerate(votes):
                    gap = vote - means[h]
                    means[h] += step * gap
                    errors[h] += scale * gap * gap
            if rows.stop == layer.form.rows:
                out[parent].store(total[0])
            for h, entry in enumerate(entries):
                out[parent].store(means[h], 1 + entry)
                out[parent].store(errors[h], 1 + layer.form.vote + entry)


def rivals(
    code: Code, groups: Array, edges: Array, group: Value, parents: Value
) -> Iterator[tuple[Value, ...]]:
    """Window, parent and slot of all that one softmax spans."""
    for edge in code.range(groups[group].index(), groups[group + 1].index()):
        window, slot = edges[edge, 0].index(), edges[edge, 1].index()
        for j in code.range(parents):
            yield window, j, slot


@kernel
def softmax(code: Code, leaky: bool, groups: Array, edges: Array, logits: Array) -> None:
    """In place."""
    for tile, group in code.tasks(logits.shape[0], groups.shape[0] - 1):
        span = (code, groups, edges, group, logits.shape[2])
        peak = code.variables([0.0 if leaky else float("-inf")])
        for edge in rivals(*span):
            peak[0] = code.maximum(peak[0], logits[(tile, *edge)].vector())
        total = code.variables([code.exp(0 - peak[0]) if leaky else 0.0])
        for edge in rivals(*span):
            weight = code.exp(logits[(tile, *edge)].vector() - peak[0])
            logits[(tile, *edge)].store(weight)
            total[0] += weight
        scale = 1 / total[0]
        for edge in rivals(*span):
            logits[(tile, *edge)].store(logits[(tile, *edge)].vector() * scale)
