"""The kernels of a routing pass, and those of its gradients. No vote is ever stored.

The lanes of a vector hold different samples, a *tile* of them, so any number of types fills them.
With T tiles, W windows, J parents, S slots, H numbers in a vote and L lanes, the arrays are:

    poses (T, children, pose, L)    activations (T, children, L)    matrices (M, J, inner, columns)
    on edges (T, W, J, S, L)        for parents (T, W, J, H or 1 + 2 H, L)

A vote is a pose of `rows` by `inner` numbers, times a matrix. A vector capsule has one row.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from keras_capsules.kernels._autodiff import LEAST_DIVISOR
from keras_capsules.kernels._runtime import kernel

if TYPE_CHECKING:
    from keras_capsules.kernels._language import Array, Code, Operand, Pointer, Position, Value

AnyArray: TypeAlias = Any  # a NumPy array, which is an `Array` within a kernel


class VoteShape(NamedTuple):
    rows: int
    inner: int
    columns: int

    @property
    def pose(self) -> int:
        return self.rows * self.inner

    @property
    def vote(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class Layer:
    """The arrays that the kernels read of a layer. The last three are tables of its `Graph`."""

    shape: VoteShape
    poses: AnyArray
    activations: AnyArray  # or None
    matrices: AnyArray
    offsets: AnyArray  # or None
    children: AnyArray
    numbers: AnyArray
    runs: AnyArray

    @property
    def code(self) -> Code:
        return self.poses.code

    @property
    def parents(self) -> Position:
        return self.poses.shape[0], self.children.shape[0], self.matrices.shape[1]

    def each_matrix(self, *bounds: Value) -> Iterator[tuple[Value, Iterator[Value]]]:
        """Yield each matrix's number, and the loop over its slots."""
        for run in self.code.range(*(bounds or [self.runs.shape[0]])):
            number, start, stop = (self.runs[run, field].index() for field in range(3))
            yield number, self.code.range(start, stop)

    def each_vote(
        self, parent: Position, rows: range | None = None
    ) -> Iterator[tuple[Value, Value, list[Value]]]:
        """Yield the slot, the child and the vote, or some of its rows, for a parent's children."""
        tile, window, j = parent
        bounds = self.runs[0, 1].index(), self.runs[self.runs.shape[0] - 1, 2].index()
        for slot in self.code.range(*bounds):
            child, matrix = self.children[window, slot].index(), self.numbers[slot].index()
            yield slot, child, self.votes(tile, child, self.matrices[matrix, j], rows)

    def weight(self, shares: Array, parent: Position, slot: Value, child: Value) -> Value:
        share = shares[*parent, slot].vector()
        if self.activations is None:
            return share
        return share * self.activations[parent[0], child].vector()

    def times(
        self,
        rows: Sequence[Value],
        matrix: Pointer,
        start: Sequence[Value] = (),
        transposed: bool = False,
    ) -> list[Value]:
        """Multiply the entries of some rows by a matrix or its transpose, and add `start`."""
        indices = np.arange(self.shape.inner * self.shape.columns).reshape(self.shape[1:])
        indices = indices.T if transposed else indices
        inner, columns = indices.shape
        result: list[Any] = list(start) or [None] * (len(rows) // inner * columns)
        for (m, column), index in np.ndenumerate(indices):
            entry = matrix.scalar(int(index))
            for row, value in enumerate(rows[m::inner]):
                at = row * columns + column
                result[at] = self.code.dot([value], [entry], result[at])
        return result

    def votes(
        self, tile: Value, child: Value, matrix: Pointer, rows: range | None = None
    ) -> list[Value]:
        _, inner, columns = self.shape
        rows, pose = rows or range(self.shape.rows), self.poses[tile, child]
        entries = range(rows.start * inner, rows.stop * inner)
        votes = self.times([pose.vector(entry) for entry in entries], matrix)
        if self.offsets is None:
            return votes
        offset = self.offsets[child]
        return [vote + offset.scalar(h) for h, vote in enumerate(votes, rows.start * columns)]

    def row_blocks(self) -> Iterator[tuple[range, range]]:
        """Yield rows and their vote entries, so few that two sums for each fit in registers."""
        step = max(self.code.lanes // (2 * self.shape.columns), 1)
        for row in range(0, self.shape.rows, step):
            rows = range(self.shape.rows)[row : row + step]
            yield rows, range(rows.start * self.shape.columns, rows.stop * self.shape.columns)


@kernel
def agreements(code: Code, layer: Layer, coefficients: Array, out: Array) -> None:
    """Compute Σ_h A_h V_h, as the pose times (A times the transposed matrix)."""
    for parent in code.tasks(*layer.parents):
        tile, window, j = parent
        values = coefficients[parent].vectors(layer.shape.vote)
        for number, slots in layer.each_matrix():
            projected = layer.times(values, layer.matrices[number, j], transposed=True)
            for slot in slots:
                pose = layer.poses[tile, layer.children[window, slot].index()]
                out[*parent, slot].store(code.dot(pose.vectors(len(projected)), projected))


@kernel
def sums(code: Code, layer: Layer, shares: Array, out: Array, add: bool) -> None:
    """Compute Σ_i r V. The children of one matrix are summed before it is applied."""
    size = layer.shape.vote
    for parent in code.tasks(*layer.parents):
        tile, window, j = parent
        total = code.variables(out[parent].vectors(size) if add else [0.0] * size)
        for number, slots in layer.each_matrix():
            pooled = code.variables([0.0] * layer.shape.pose)
            for slot in slots:
                child = layer.children[window, slot].index()
                weight = layer.weight(shares, parent, slot, child)
                for entry, value in enumerate(layer.poses[tile, child].vectors(layer.shape.pose)):
                    pooled[entry] += weight * value
            votes = layer.times(list(pooled), layer.matrices[number, j], list(total))
            for h, value in enumerate(votes):
                total[h] = value
        for h, value in enumerate(total):
            out[parent].store(value, h)


@kernel
def distances(code: Code, layer: Layer, coefficients: Array, out: Array) -> None:
    """Compute c + Σ_h B_h (V_h - μ_h)²."""
    size = layer.shape.vote
    for parent in code.tasks(*layer.parents):
        values = coefficients[parent]
        for slot, _, votes in layer.each_vote(parent):
            gaps = [vote - values.vector(1 + h) for h, vote in enumerate(votes)]
            slopes = [gap * values.vector(1 + size + h) for h, gap in enumerate(gaps)]
            out[*parent, slot].store(code.dot(slopes, gaps, values.vector(), chains=4))


@kernel
def moments(code: Code, layer: Layer, shares: Array, out: Array, add: bool) -> None:
    """Compute Σ r, the votes' mean and their summed squared error, in West's running form.

    Unlike Σ r V² - (Σ r) mean², it is accurate where the votes nearly agree.
    """
    for parent in code.tasks(*layer.parents):
        for rows, entries in layer.row_blocks():
            fields = [[0], *([start + h for h in entries] for start in (1, 1 + layer.shape.vote))]
            # All blocks go on from the same mass, which only the last one stores.
            starts = ([out[parent].vector(k) if add else 0.0 for k in field] for field in fields)
            total, means, errors = map(code.variables, starts)
            for slot, child, votes in layer.each_vote(parent, rows):
                weight, before = layer.weight(shares, parent, slot, child), total[0]
                total[0] = before + weight
                step = weight / code.maximum(LEAST_DIVISOR, total[0])
                scale = step * before
                for h, vote in enumerate(votes):
                    gap = vote - means[h]
                    means[h] += step * gap
                    errors[h] += scale * gap * gap
            if rows.stop == layer.shape.rows:
                out[parent].store(total[0])
            for h, entry in enumerate(entries):
                out[parent].store(means[h], 1 + entry)
                out[parent].store(errors[h], 1 + layer.shape.vote + entry)


def _softmax_edges(
    code: Code, groups: Array, edges: Array, group: Value, parents: Value
) -> Iterator[tuple[Value, ...]]:
    """Yield the window, the parent and the slot of all logits in one softmax."""
    for edge in code.range(groups[group].index(), groups[group + 1].index()):
        window, slot = edges[edge, 0].index(), edges[edge, 1].index()
        for j in code.range(parents):
            yield window, j, slot


@kernel
def softmax(code: Code, leaky: bool, groups: Array, edges: Array, logits: Array) -> None:
    """Replace the logits with their softmax."""
    for tile, group in code.tasks(logits.shape[0], groups.shape[0] - 1):
        span = (code, groups, edges, group, logits.shape[2])
        peak = code.variables([0.0 if leaky else float("-inf")])
        for edge in _softmax_edges(*span):
            peak[0] = code.maximum(peak[0], logits[tile, *edge].vector())
        total = code.variables([code.exp(0 - peak[0]) if leaky else 0.0])
        for edge in _softmax_edges(*span):
            weight = code.exp(logits[tile, *edge].vector() - peak[0])
            logits[tile, *edge].store(weight)
            total[0] += weight
        scale = 1 / total[0]
        for edge in _softmax_edges(*span):
            logits[tile, *edge].store(logits[tile, *edge].vector() * scale)


# Gradients. That of the votes is formed once for all passes, from their *uses*. A sum is the use
# `[shares, slopes, statistics]`, and a logit the use `[its gradient, coefficients, None]`.


@kernel
def quadratics(code: Code, layer: Layer, slopes: Array, statistics: Array, out: Array) -> None:
    """Compute r's gradient in `moments`: c + Σ_h (A_h d_h + B_h d_h²), where d = V - mean."""
    size = layer.shape.vote
    for parent in code.tasks(*layer.parents):
        line, means = slopes[parent], statistics[parent]
        for slot, _, votes in layer.each_vote(parent):
            gaps = [vote - means.vector(1 + h) for h, vote in enumerate(votes)]
            factors = [
                d * line.vector(1 + size + h) + line.vector(1 + h) for h, d in enumerate(gaps)
            ]
            out[*parent, slot].store(code.dot(factors, gaps, line.vector(), chains=4))


@kernel
def softmax_gradients(
    code: Code, tables: list[Array], shares: Array, active: list[Array], uniform: bool, d: Array
) -> None:
    """Turn r's gradient into the logits' in place, unless they are `uniform` and need none.

    `active` is empty, or the activations and their gradient, which this adds to. One thread takes
    all softmaxes of a child, as they add to the same address.
    """
    groups, edges, children, groups_of_child = tables
    for tile, owner in code.tasks(d.shape[0], groups_of_child.shape[0] - 1):
        for group in code.range(groups_of_child[owner].index(), groups_of_child[owner + 1].index()):
            span, first = (code, groups, edges, group, d.shape[2]), groups[group].index()
            mean = code.variables([0.0])
            for edge in _softmax_edges(*span):
                mean[0] += shares[tile, *edge].vector() * d[tile, *edge].vector()
            scale: Operand = 1.0
            if active:
                child = children[edges[first, 0].index(), edges[first, 1].index()].index()
                scale = active[0][tile, child].vector()
                active[1][tile, child].add(mean[0])
            for edge in () if uniform else _softmax_edges(*span):
                gradient = d[tile, *edge]
                gradient.store(shares[tile, *edge].vector() * scale * (gradient.vector() - mean[0]))


@kernel
def distance_gradients(
    code: Code, layer: Layer, d_logits: Array, coefficients: Array, out: Array
) -> None:
    """Add the gradients of c, μ and B."""
    size = layer.shape.vote
    for parent in code.tasks(*layer.parents):
        values = coefficients[parent]
        for rows, entries in layer.row_blocks():
            total, first, second = (code.variables([0.0] * n) for n in (1, *[len(entries)] * 2))
            for slot, _, votes in layer.each_vote(parent, rows):
                weight = d_logits[*parent, slot].vector()
                total[0] += weight
                for h, vote in enumerate(votes):
                    gap = vote - values.vector(1 + entries[h])
                    weighted = weight * gap
                    first[h] += weighted
                    second[h] += weighted * gap
            if not rows.start:
                out[parent].add(total[0])
            for h, entry in enumerate(entries):
                out[parent].add(first[h] * values.vector(1 + size + entry) * -2, 1 + entry)
                out[parent].add(second[h], 1 + size + entry)


def _parents_of_thread(
    layer: Layer, parts: Array
) -> Iterator[tuple[Position, tuple[Value, Value]]]:
    """Yield every parent, with the bounds of the matrices that only this thread works on."""
    code, (tiles, windows, types) = layer.code, layer.parents
    for (part,) in code.tasks(parts.shape[0] - 1):
        for tile in code.range(tiles):
            for window in code.range(windows):
                for j in code.range(types):
                    yield (tile, window, j), (parts[part].index(), parts[part + 1].index())


def _use_weights(
    layer: Layer, uses: Sequence[Any], parent: Position, slot: Value, child: Value
) -> list[Value]:
    return [
        weights[*parent, slot].vector()
        if statistics is None
        else layer.weight(weights, parent, slot, child)
        for weights, _, statistics in uses
    ]


def _gradient_lines(layer: Layer, uses: Sequence[Any], parent: Position) -> Pointer:
    """Return a constant and a slope in V for each use's term A + 2 B (V - centre)."""
    size = layer.shape.vote
    lines = layer.code.buffer(2 * size * len(uses))
    for number, (_, factors, statistics) in enumerate(uses):
        values = factors[parent]
        for h in range(size):
            slope, middle = values.vector(1 + size + h) * 2, values.vector(1 + h)
            if statistics is None:
                constant = 0 - slope * middle
            else:
                constant = middle - slope * statistics[parent].vector(1 + h)
            lines.store(constant, 2 * h * len(uses) + number)
            lines.store(slope, (2 * h + 1) * len(uses) + number)
    return lines


@kernel
def matrix_vote_gradients(
    code: Code, layer: Layer, parts: Array, uses: list[Any], d_poses: Array, d_matrices: Array
) -> None:
    """Add the gradients of poses and matrices."""
    count = len(uses)
    rows, inner, columns = layer.shape
    for parent, bounds in _parents_of_thread(layer, parts):
        tile, window, j = parent
        lines = None if layer.activations is None else _gradient_lines(layer, uses, parent)
        for number, slots in layer.each_matrix(*bounds):
            matrix = layer.matrices[number, j]
            for slot in slots:
                child = layer.children[window, slot].index()
                weights = _use_weights(layer, uses, parent, slot, child)
                d_matrix: dict[int, Value] = {}
                for row in range(rows):
                    entries = range(row * columns, (row + 1) * columns)
                    if lines is None:
                        d_votes = [
                            code.dot(weights, (use[1][parent].vector(h) for use in uses))
                            for h in entries
                        ]
                    else:
                        d_votes, votes = [], layer.votes(tile, child, matrix, range(row, row + 1))
                        for h, vote in zip(entries, votes, strict=True):
                            line = [lines.vector(2 * h * count + k) for k in range(2 * count)]
                            slope = code.dot(weights, line[count:])
                            d_votes.append(code.dot(weights, line[:count]) + vote * slope)
                    for m, value in enumerate(layer.times(d_votes, matrix, transposed=True)):
                        pose = layer.poses[tile, child].vector(row * inner + m)
                        for at, d_vote in enumerate(d_votes, m * columns):
                            d_matrix[at] = code.dot([pose], [d_vote], d_matrix.get(at))
                        d_poses[tile, child].add(value, row * inner + m)
                d_matrices[number, j].add_totals(d_matrix.values())


@kernel
def vector_vote_gradients(
    code: Code, layer: Layer, parts: Array, uses: list[Any], d_poses: Array, d_matrices: Array
) -> None:
    """Do as `matrix_vote_gradients`, for vector capsules in linear passes."""
    _, inner, columns = layer.shape
    for parent, bounds in _parents_of_thread(layer, parts):
        tile, window, j = parent
        slopes = [use[1][parent] for use in uses]
        for number, slots in layer.each_matrix(*bounds):
            for slot in slots:
                child = layer.children[window, slot].index()
                weights = _use_weights(layer, uses, parent, slot, child)
                d_votes = [code.dot(weights, (a.vector(c) for a in slopes)) for c in range(columns)]
                d_pose = layer.times(d_votes, layer.matrices[number, j], transposed=True)
                for m, value in enumerate(d_pose):
                    d_poses[tile, child].add(value, m)
                # With the columns in the lanes, the sum over samples needs no sum within a vector.
                for start in range(0, columns, code.lanes):
                    part = d_votes[start : start + code.lanes]
                    by_sample = code.transposed(part)
                    for entry in code.range(inner):
                        pose = layer.poses[tile, child].shifted(entry)
                        row = code.dot(map(pose.scalar, range(code.lanes)), by_sample, chains=2)
                        d_matrices[number, j, entry].add_floats(row, start, len(part))


@kernel
def pooled_vote_gradients(
    code: Code, layer: Layer, parts: Array, uses: list[Any], d_poses: Array, d_matrices: Array
) -> None:
    """Do as `vector_vote_gradients`, where many children share each matrix."""
    _, inner, columns = layer.shape
    for parent, bounds in _parents_of_thread(layer, parts):
        tile, window, j = parent
        slopes = [use[1][parent] for use in uses]
        for run in code.range(*bounds):
            number, *slots = (layer.runs[run, field].index() for field in range(3))
            for m in code.range(inner):
                projected: list[Any] = [None] * len(uses)
                for c in range(columns):
                    entry = layer.matrices[number, j, m].scalar(c)
                    projected = [
                        code.dot([entry], [a.vector(c)], b)
                        for a, b in zip(slopes, projected, strict=True)
                    ]
                pooled = code.variables([0.0] * len(uses))
                for slot in code.range(*slots):
                    child = layer.children[window, slot].index()
                    weights = _use_weights(layer, uses, parent, slot, child)
                    value = layer.poses[tile, child].shifted(m).vector()
                    for index, weight in enumerate(weights):
                        pooled[index] += weight * value
                    d_poses[tile, child].shifted(m).add(code.dot(weights, projected))
                row = (code.dot(pooled, (a.vector(c) for a in slopes)) for c in range(columns))
                d_matrices[number, j, m].add_totals(row)
