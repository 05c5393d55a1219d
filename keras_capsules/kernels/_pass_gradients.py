"""The stages that take a pass's gradients back. The arrays are those of `_passes`.

The votes' gradient is formed once for all passes, from their *uses*. A sum is the use
`[shares, slopes, found]`, and a logit the use `[its gradient, given, None]`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from keras_capsules.kernels._passes import Layer, rivals
from keras_capsules.kernels._running import kernel

if TYPE_CHECKING:
    from keras_capsules.kernels._code import Array, Code, Operand, Place, Position, Value


@kernel
def quadratics(code: Code, arguments: list[Any], slopes: Array, found: Array, out: Array) -> None:
    """r's gradient in `moments`: c + Σ_h (A_h d_h + B_h d_h²), where d = V - mean."""
    layer = Layer(code, *arguments)
    size = layer.form.vote
    for parent in code.tasks(*layer.parents):
        own, means = slopes[parent], found[parent]
        for slot, _, votes in layer.each_vote(parent):
            gaps = [vote - means.vector(1 + h) for h, vote in enumerate(votes)]
            lines = [d * own.vector(1 + size + h) + own.vector(1 + h) for h, d in enumerate(gaps)]
            out[(*parent, slot)].store(code.dot(lines, gaps, own.vector(), chains=4))


@kernel
def softmax(
    code: Code, tables: list[Array], shares: Array, active: list[Array], uniform: bool, d: Array
) -> None:
    """Turn r's gradient into the logits' in place, unless they are `uniform` and need none.

    `active` is empty, or the activations and their gradient, which this adds to. One thread takes
    all softmaxes of a child, as they add to the same place.
    """
    groups, edges, children, groups_of_child = tables
    for tile, owner in code.tasks(d.shape[0], groups_of_child.shape[0] - 1):
        for group in code.range(groups_of_child[owner].index(), groups_of_child[owner + 1].index()):
            span, first = (code, groups, edges, group, d.shape[2]), groups[group].index()
            mean = code.variables([0.0])
            for edge in rivals(*span):
                mean[0] += shares[(tile, *edge)].vector() * d[(tile, *edge)].vector()
            scale: Operand = 1.0
            if active:
                child = children[edges[first, 0].index(), edges[first, 1].index()].index()
                scale = active[0][tile, child].vector()
                active[1][tile, child].add(mean[0])
            for edge in () if uniform else rivals(*span):
                place = d[(tile, *edge)]
                place.store(shares[(tile, *edge)].vector() * scale * (place.vector() - mean[0]))


@kernel
def distances(code: Code, arguments: list[Any], d_logits: Array, given: Array, out: Array) -> None:
    """Add the gradients of c, μ and B."""
    layer = Layer(code, *arguments)
    size = layer.form.vote
    for parent in code.tasks(*layer.parents):
        own = given[parent]
        for rows, entries in layer.halves():
            total, first, second = (code.variables([0.0] * n) for n in (1, *[len(entries)] * 2))
            for slot, _, votes in layer.each_vote(parent, rows):
                weight = d_logits[(*parent, slot)].vector()
                total[0] += weight
                for h, vote in enumerate(votes):
                    gap = vote - own.vector(1 + entries[h])
                    weighted = weight * gap
                    first[h] += weighted
                    second[h] += weighted * gap
            if not rows.start:
                out[parent].add(total[0])
            for h, entry in enumerate(entries):
                out[parent].add(first[h] * own.vector(1 + size + entry) * -2, 1 + entry)
                out[parent].add(second[h], 1 + size + entry)


def _own_parents(layer: Layer, parts: Array) -> Iterator[tuple[Position, tuple[Value, Value]]]:
    """Every parent, with the bounds of the matrices that this thread alone works on."""
    code, (tiles, windows, types) = layer.code, layer.parents
    for (part,) in code.tasks(parts.shape[0] - 1):
        for tile in code.range(tiles):
            for window in code.range(windows):
                for j in code.range(types):
                    yield (tile, window, j), (parts[part].index(), parts[part + 1].index())


def _weights(
    layer: Layer, uses: Sequence[Any], parent: Position, slot: Value, child: Value
) -> list[Value]:
    return [
        weights[(*parent, slot)].vector()
        if found is None
        else layer.weight(weights, parent, slot, child)
        for weights, _, found in uses
    ]


def _lines(layer: Layer, uses: Sequence[Any], parent: Position) -> Place:
    """Each use adds A + 2 B (V - centre) to a vote's gradient: a constant, and a slope in V."""
    size = layer.form.vote
    lines = layer.code.buffer(2 * size * len(uses))
    for number, (_, values, found) in enumerate(uses):
        own = values[parent]
        for h in range(size):
            slope, middle = own.vector(1 + size + h) * 2, own.vector(1 + h)
            constant = (
                0 - slope * middle
                if found is None
                else middle - slope * found[parent].vector(1 + h)
            )
            lines.store(constant, 2 * h * len(uses) + number)
            lines.store(slope, (2 * h + 1) * len(uses) + number)
    return lines


@kernel
def matrix_votes(
    code: Code, arguments: list[Any], parts: Array, uses: list[Any], *d: Array
) -> None:
    """Add the gradients of poses and matrices."""
    layer, (d_poses, d_matrices), count = Layer(code, *arguments), d, len(uses)
    rows, inner, columns = layer.form
    for parent, bounds in _own_parents(layer, parts):
        tile, window, j = parent
        lines = None if layer.activations is None else _lines(layer, uses, parent)
        for number, slots in layer.each_matrix(*bounds):
            matrix = layer.matrices[number, j]
            for slot in slots:
                child = layer.children[window, slot].index()
                weights = _weights(layer, uses, parent, slot, child)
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
                    for m, value in enumerate(layer.times_transposed(d_votes, matrix)):
                        pose = layer.poses[tile, child].vector(row * inner + m)
                        for at, d_vote in enumerate(d_votes, m * columns):
                            d_matrix[at] = code.dot([pose], [d_vote], d_matrix.get(at))
                        d_poses[tile, child].add(value, row * inner + m)
                d_matrices[number, j].add_totals(d_matrix.values())


@kernel
def vector_votes(
    code: Code, arguments: list[Any], parts: Array, uses: list[Any], *d: Array
) -> None:
    """`matrix_votes` for vector capsules in linear passes."""
    layer, (d_poses, d_matrices) = Layer(code, *arguments), d
    _, inner, columns = layer.form
    for parent, bounds in _own_parents(layer, parts):
        tile, window, j = parent
        linears = [use[1][parent] for use in uses]
        for number, slots in layer.each_matrix(*bounds):
            for slot in slots:
                child = layer.children[window, slot].index()
                weights = _weights(layer, uses, parent, slot, child)
                d_votes = [
                    code.dot(weights, (a.vector(c) for a in linears)) for c in range(columns)
                ]
                for m, value in enumerate(
                    layer.times_transposed(d_votes, layer.matrices[number, j])
                ):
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
def pooled_votes(
    code: Code, arguments: list[Any], parts: Array, uses: list[Any], *d: Array
) -> None:
    """`vector_votes` where many children share each matrix."""
    layer, (d_poses, d_matrices) = Layer(code, *arguments), d
    _, inner, columns = layer.form
    for parent, bounds in _own_parents(layer, parts):
        tile, window, j = parent
        linears = [use[1][parent] for use in uses]
        for run in code.range(*bounds):
            number, *slots = (layer.runs[run, field].index() for field in range(3))
            for m in code.range(inner):
                backs: list[Any] = [None] * len(uses)
                for c in range(columns):
                    entry = layer.matrices[number, j, m].scalar(c)
                    backs = [
                        code.dot([entry], [a.vector(c)], b)
                        for a, b in zip(linears, backs, strict=True)
                    ]
                pooled = code.variables([0.0] * len(uses))
                for slot in code.range(*slots):
                    child = layer.children[window, slot].index()
                    weights = _weights(layer, uses, parent, slot, child)
                    value = layer.poses[tile, child].shifted(m).vector()
                    for index, weight in enumerate(weights):
                        pooled[index] += weight * value
                    d_poses[tile, child].shifted(m).add(code.dot(weights, backs))
                row = (code.dot(pooled, (a.vector(c) for a in linears)) for c in range(columns))
                d_matrices[number, j, m].add_totals(row)
