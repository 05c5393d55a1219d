"""Routing as passes over the votes, each of which is one of two forms of the same primitive:

    r_ij = a_i softmax_j(logit_ij)

    linear:    logit_ij = Σ_h A_jh V_ijh                    gives Σ_i r V
    Gaussian:  logit_ij = c_j + Σ_h B_jh (V_ijh - μ_jh)²    gives Σ_i r, V's mean m, Σ_i r (V - m)²

The first pass has no logits. A routing adds only a formula for one parent, from those statistics
to the next coefficients, `A` or `c, μ, B`. All passes run in one call, and so do their gradients.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_capsules._backend import Shape, Tensor, tensorflow
from keras_capsules.kernels import _routing_passes as passes
from keras_capsules.kernels._autodiff import (
    LEAST_DIVISOR,
    Formula,
    Number,
    Parent,
    update,
    update_gradients,
)
from keras_capsules.kernels._bridge import (
    OutputsAndBackward,
    Tensors,
    call_kernels,
    differentiable,
    may_run,
)
from keras_capsules.kernels._routing_passes import Layer, VoteShape
from keras_capsules.kernels._runtime import Parallel, Stage, lanes, thread_count
from keras_capsules.ops import Sharing, Windows

_LARGEST_MATRIX = 512  # entries, as a product with one is unrolled
_FROM_BATCH = 4  # it computes a whole vector of samples, however few there are
_POOLED_FROM = 4  # children for each matrix
_CACHED_POSE_FLOATS = 80_000  # in a core's own cache
_CACHED_MATRIX_FLOATS = 1_000_000  # in the shared one
_SLOTS_IN_A_PART = 64  # whose poses and gradients then stay in the second-level cache


@dataclasses.dataclass(frozen=True)
class Children:
    """A layer's input as `routing.Votes` has it, but with each child once, whatever the windows."""

    poses: Tensor
    activations: Tensor
    kernel: Tensor
    offsets: np.ndarray | None
    sharing: Sharing | None
    windows: Windows | None


def route_where_faster(
    fused: Callable[[Children], Tensor],
    ordinary: Callable[[], Tensor],
    children: Children,
    training: bool,
) -> Tensor:
    """Return `fused(children)` where the kernels may run and are faster, or else `ordinary()`."""
    tensors = [x for x in (children.poses, children.activations, children.kernel) if x is not None]
    if (
        not may_run(training, *tensors)
        or None in tuple(children.poses.shape)[1:]
        or not isinstance(children.offsets, np.ndarray | None)
        or math.prod(children.kernel.shape[2:]) > _LARGEST_MATRIX
    ):
        return ordinary()
    if children.offsets is not None:
        offsets = np.ascontiguousarray(children.offsets, "float32")
        children = dataclasses.replace(children, offsets=offsets)
    if training:  # Batches are seldom tiny, and a branch would slow the backward pass.
        return fused(children)
    batch = ops.shape(children.poses)[0]
    if isinstance(batch, int):
        return fused(children) if batch >= _FROM_BATCH else ordinary()
    return ops.cond(batch >= _FROM_BATCH, lambda: fused(children), ordinary)


def route(
    children: Children,
    formula: Callable[..., list[Number]],
    constants: ArrayLike,
    weights: Tensor = None,
    *,
    options: tuple[Hashable, ...] = (),
    gaussian: bool = False,
    across_windows: bool = True,
    leaky: bool = False,
    first_share: float | None = None,
) -> Tensor:
    """Run all passes of a routing, and return the parents, `(batch · windows, parents, numbers)`.

    Args:
        children: The layer's input.
        formula, options: As in `Formula`. Each distinct pair is compiled once.
        constants: The formula's constants, `(passes, windows or 1, any number)`.
        weights: The formula's weights, `(parents, any number)`, or None.
        gaussian: That form reads activations and offsets, and its parents have one number more.
        across_windows: Whether a softmax spans every window that sees a child, or only one.
        leaky: Whether a softmax has a further logit of 0.
        first_share: The first pass's couplings, if they are not those of a uniform softmax.
    """
    (_, count, pose), (_, parents, inner, columns) = children.poses.shape, children.kernel.shape
    shape = VoteShape(pose // inner, inner, columns)
    slots = count if children.windows is None else children.windows.size
    cached_poses = _CACHED_POSE_FLOATS // (pose * lanes())
    cached_matrices = slots * _CACHED_MATRIX_FLOATS // math.prod(children.kernel.shape)
    block = max(min(cached_poses, cached_matrices), 1)
    layout = (count, parents, children.sharing, children.windows, block)
    graph = _graph(*layout, across_windows, leaky, first_share)

    constants = np.array(constants, "float32")
    steps, _, num_constants = constants.shape
    constants = np.broadcast_to(constants, (steps, len(graph.children), num_constants))
    size = 2 * shape.vote + 1 if gaussian else shape.vote
    num_weights = 0 if weights is None else weights.shape[1]
    formulas = []
    for step in range(steps):
        sizes = (size, size if step else 0, num_weights, num_constants)
        formulas.append(Formula(formula, options, step == steps - 1, gaussian, sizes))
    program = _Passes(children, shape, graph, formulas, constants)

    weights = ops.zeros((parents, 1)) if weights is None else weights
    inputs = [_to_tiles(children.poses), children.kernel, weights]
    inputs += [_to_tiles(children.activations)] if gaussian else []
    (tiles,) = differentiable(program.forward, program.in_ordinary_ops, inputs)
    numbers = math.prod(tiles.shape[1:-1])
    samples = ops.swapaxes(ops.reshape(tiles, (-1, numbers, lanes())), 1, 2)
    samples = ops.reshape(samples, (-1, numbers))
    unpadded = tensorflow().split(samples, [ops.shape(children.poses)[0], -1])[0]
    return ops.reshape(unpadded, (-1, parents, tiles.shape[-2]))


def _to_tiles(x: Tensor) -> Tensor:
    """Arrange `(batch, ...)` as `(tiles, ..., lanes)`, padded with zeros."""
    rest, missing = tuple(x.shape[1:]), -ops.shape(x)[0] % lanes()
    x = tensorflow().pad(ops.reshape(x, (-1, math.prod(rest))), [(0, missing), (0, 0)])
    x = ops.swapaxes(ops.reshape(x, (-1, lanes(), math.prod(rest))), 1, 2)
    return ops.reshape(x, (-1, *rest, lanes()))


class Graph:
    """The tables that tell the kernels which child votes in which window through which matrix.

    An *edge* is one slot of one window. A layer without windows has one window, with every child.
    Slots are ordered by their matrix, and matrices by *family*: two families have no child in
    common, so threads that work on different ones never write to the same address.

    Attributes:
        children: The child on each edge, `(windows, slots)`.
        numbers: The matrix of each slot.
        runs: For neighbouring slots with one matrix: its number, the first slot, and the end.
        blocks: `runs`, in pieces of `block` slots.
        edges: Window and slot of every edge, child by child, which keeps a softmax's together.
        groups: Where each softmax starts in `edges`, and where the last one ends.
        groups_of_child: Where each child starts in `groups`, and where the last one ends.
        shares: The first pass's couplings, `(windows, slots)`.
    """

    def __init__(
        self,
        count: int,
        parents: int,
        sharing: Sharing | None,
        windows: Windows | None,
        block: int,
        across_windows: bool,
        leaky: bool,
        first_share: float | None,
    ) -> None:
        self.leaky = leaky
        children, matrices = np.arange(count)[None], np.arange(count)
        families = matrices = matrices if sharing is None else sharing.matrix_indices(count)
        if windows is not None:
            children, matrices = windows.children, np.arange(windows.size)
            families = matrices % windows.types
        order = np.lexsort((matrices, families))
        self.children = np.ascontiguousarray(children[:, order], "int64")
        self.numbers = matrices[order].astype("int64")
        changes = _run_bounds(matrices[order])
        cuts = np.arange(0, len(order), block)
        starts = np.union1d(changes, cuts)
        self.runs = np.stack([matrices[order][starts[:-1]], starts[:-1], starts[1:]], 1, dtype="i8")
        self.blocks = np.split(self.runs, np.searchsorted(starts, cuts[1:]))
        self._families = _run_bounds(families[order][starts[:-1]])

        group = self.children.ravel() if across_windows else np.arange(self.children.size)
        by_group = np.argsort(self.children.ravel(), kind="stable")
        self.edges = np.stack(np.divmod(by_group, len(order)), 1, dtype="int64")
        self.groups = _run_bounds(group[by_group])
        owners = self.children.ravel()[by_group][self.groups[:-1]]
        self.groups_of_child = _run_bounds(owners)
        self.group_of = group.reshape(self.children.shape)
        softmax_sizes = np.bincount(group)[self.group_of] * parents + leaky
        self.shares = np.full(softmax_sizes.shape, first_share or 1 / softmax_sizes, "float32")

    def parts(self, least: int) -> np.ndarray:
        """Split `runs` into at least `least` sets of whole families, if there are enough."""
        families = len(self._families) - 1
        count = min(families, least * -(-self.children.shape[1] // (least * _SLOTS_IN_A_PART)))
        return self._families[np.arange(count + 1) * families // count].astype("int64")


def _run_bounds(values: np.ndarray) -> np.ndarray:
    """Return where each run of equal values starts, and where the last one ends."""
    return np.flatnonzero(np.diff(values, prepend=-1, append=-1)).astype("int64")


_graph = functools.lru_cache(maxsize=32)(Graph)


class _Passes:
    """The order of the kernels. It holds no tensor, as it outlives the trace."""

    def __init__(
        self,
        children: Children,
        shape: VoteShape,
        graph: Graph,
        formulas: list[Formula],
        constants: np.ndarray,
    ) -> None:
        self.shape, self.graph, self.formulas, self.constants = shape, graph, formulas, constants
        self.offsets, self.gaussian = children.offsets, formulas[0].gaussian
        self._matrix_floats = math.prod(children.kernel.shape)
        (windows, slots), parents = graph.children.shape, children.kernel.shape[1]
        self._parents = (None, windows, parents)
        self._slots = slots | 1  # odd, so that a child's edges do not share one set of the cache

        # The inputs must hold all that the graph's tables point to.
        count = max(children.poses.shape[1], int(graph.children.max()) + 1)
        matrices = max(children.kernel.shape[0], int(graph.numbers.max()) + 1)
        if self.offsets is not None and self.offsets.shape != (count, shape.vote):
            raise ValueError(
                f"The CPU kernel needs offsets of shape {(count, shape.vote)}. "
                f"Received: {self.offsets.shape}"
            )
        self._input_shapes = {
            "poses": (None, count, shape.pose, lanes()),
            "a kernel": (matrices, parents, shape.inner, shape.columns),
            "routing weights": (parents, max(formulas[0].sizes[2], 1)),
            "activations": (None, count, lanes()),
        }

    def _per_parent(self, *leading: int, each: int) -> Shape:
        return (*leading, *self._parents, each, lanes())

    def forward(self, *inputs: Tensor) -> OutputsAndBackward:
        steps = len(self.formulas)
        result_shape = self._per_parent(each=self.shape.vote + self.gaussian)
        state_shape = self._per_parent(2, steps, each=self.formulas[0].sizes[0])
        edge_shape = self._per_parent(steps - 1, each=self._slots)
        named = zip(self._input_shapes.items(), inputs, strict=False)  # may lack activations
        buffers = {name: (tensor, shape) for (name, shape), tensor in named}
        shapes = [result_shape, state_shape, edge_shape]
        result, state, couplings = call_kernels(self._forward_stages, buffers, shapes)
        buffers |= {"parents": (state, state_shape), "couplings": (couplings, edge_shape)}

        def backward(upstream: Tensor) -> Tensors:
            shapes = [(None, *inputs[0].shape[1:]), tuple(inputs[1].shape)]
            shapes += [self._per_parent(each=inputs[2].shape[1])]
            shapes += [(None, *x.shape[1:]) for x in inputs[3:]]
            scratch = [state_shape, self._per_parent(steps - 1 + self.gaussian, each=self._slots)]
            known = {**buffers, "gradients": (upstream, result_shape)}
            d = call_kernels(self._backward_stages, known, shapes + scratch, zeros=len(shapes))
            return [*d[:2], ops.sum(d[2], axis=(0, 1, 4)), *d[3 : len(shapes)]]

        return [result], backward

    def _unpack(self, arrays: Sequence[np.ndarray]) -> tuple[Layer, np.ndarray, list[np.ndarray]]:
        """Return the layer's arrays, the routing's weights, and the remaining arrays."""
        poses, matrices, weights, *rest = arrays
        activations = rest.pop(0) if self.gaussian else None
        tables = (self.graph.children, self.graph.numbers, self.graph.runs)
        return Layer(self.shape, poses, activations, matrices, self.offsets, *tables), weights, rest

    def _with_first_shares(self, shares: np.ndarray) -> list[np.ndarray]:
        first = np.repeat(self.graph.shares[:, None, :, None], lanes(), axis=3)
        return [np.broadcast_to(first, (*shares.shape[1:4], *first.shape[2:])), *shares]

    def _forward_stages(self, *arrays: np.ndarray) -> list[Stage | Parallel]:
        layer, weights, (result, (statistics, coefficients), later) = self._unpack(arrays)
        shares, graph = self._with_first_shares(later), self.graph

        def chain(tiles: slice) -> Iterator[Stage]:
            blocks = self._blocks(layer, tiles)
            for step, formula in enumerate(self.formulas):
                edges = shares[step][tiles]
                start, sums = coefficients[step, tiles], statistics[step, tiles]
                if step:
                    logits = passes.distances if self.gaussian else passes.agreements
                    yield from (logits(block, start, edges) for block in blocks)
                    yield passes.softmax(graph.leaky, graph.groups, graph.edges, edges)
                gather = passes.moments if self.gaussian else passes.sums
                yield from (gather(block, edges, sums, n > 0) for n, block in enumerate(blocks))
                out = result[tiles] if formula.last else coefficients[step + 1, tiles]
                yield update(formula, [sums, start, weights, self.constants[step]], out)

        return self._split_among_threads(chain, len(result))

    def _backward_stages(self, *arrays: np.ndarray) -> list[Stage | Parallel]:
        layer, weights, ((statistics, coefficients), later, upstream, *rest) = self._unpack(arrays)
        d_poses, d_matrices, d_weights, *d_active, (slopes, d_coefficients), d_edges = rest
        shares, graph, steps = self._with_first_shares(later), self.graph, len(self.formulas)
        tables = [graph.groups, graph.edges, graph.children, graph.groups_of_child]

        def chain(tiles: slice) -> Iterator[Stage]:
            blocks = self._blocks(layer, tiles)
            active = [layer.activations[tiles], d_active[0][tiles]] if self.gaussian else []
            for step, formula in reversed(list(enumerate(self.formulas))):
                start, sums = coefficients[step, tiles], statistics[step, tiles]
                d_start, slope = d_coefficients[step, tiles], slopes[step, tiles]
                d_out = upstream[tiles] if formula.last else d_coefficients[step + 1, tiles]
                known = [sums, start, weights, self.constants[step]]
                yield update_gradients(formula, known, d_out, slope, d_start, d_weights[tiles])
                if not step and not self.gaussian:
                    return
                d = d_edges[step - 1, tiles]
                if self.gaussian:
                    yield from (passes.quadratics(block, slope, sums, d) for block in blocks)
                else:
                    yield from (passes.agreements(block, slope, d) for block in blocks)
                yield passes.softmax_gradients(tables, shares[step][tiles], active, not step, d)
                if step and self.gaussian:
                    yield from (passes.distance_gradients(b, d, start, d_start) for b in blocks)
                elif step:
                    yield from (passes.sums(block, d, d_start, True) for block in blocks)

        uses = [[shares[step], slopes[step], statistics[step]] for step in range(steps)]
        uses += [[d_edges[step - 1], coefficients[step], None] for step in range(1, steps)]
        add = passes.matrix_vote_gradients
        if self.shape.rows == 1 and not self.gaussian:
            shared = self._slots >= _POOLED_FROM * len(graph.runs)
            add = passes.pooled_vote_gradients if shared else passes.vector_vote_gradients
        last = add(layer, graph.parts(thread_count()), uses, d_poses, d_matrices)
        return [*self._split_among_threads(chain, len(upstream)), last]

    def _blocks(self, layer: Layer, tiles: slice) -> list[Layer]:
        """Return some tiles of the layer, in pieces that stay in the cache for all parents."""
        activations = None if layer.activations is None else layer.activations[tiles]
        layer = dataclasses.replace(layer, poses=layer.poses[tiles], activations=activations)
        return [dataclasses.replace(layer, runs=runs) for runs in self.graph.blocks]

    def _split_among_threads(
        self, chain: Callable[[slice], Iterator[Stage]], tiles: int
    ) -> list[Stage | Parallel]:
        """Give each thread whole tiles, if they divide evenly and the matrices stay in the cache.

        Otherwise the threads share each stage, which reads a block's matrices for all tiles.
        """
        if tiles % thread_count() or self._matrix_floats > 2 * _CACHED_MATRIX_FLOATS:
            return list(chain(slice(None)))
        return [Parallel([chain(slice(tile, tile + 1)) for tile in range(tiles)])]

    def in_ordinary_ops(self, *inputs: Tensor) -> list[Tensor]:
        """Compute the same as `forward`, for TensorFlow to take second derivatives.

        Tensors here are `(windows, slots or 1, tiles, parents, lanes)`, after any axis for h.
        """
        tf, graph, (poses, matrices, weights, *activations) = tensorflow(), self.graph, inputs
        matrices = tf.gather(matrices, graph.numbers)
        poses = tf.reshape(poses, (-1, poses.shape[1], self.shape.rows, self.shape.inner, lanes()))
        poses = tf.gather(poses, graph.children, axis=1)
        votes = tf.concat(tf.unstack(tf.einsum("twsrml,sjmc->rcwstjl", poses, matrices)), 0)
        if self.offsets is not None:
            votes += np.moveaxis(self.offsets[graph.children], -1, 0)[..., None, None, None]
        active = 1.0
        if activations:
            by_child = tf.transpose(activations[0], (1, 0, 2))
            active = tf.gather(by_child, graph.children)[..., None, :]

        coefficients: list[Tensor] = []
        for formula, settings in zip(self.formulas, self.constants, strict=True):
            shares = graph.shares[..., None, None, None] * tf.ones_like(votes[0])
            if coefficients and self.gaussian:
                centre, square = tf.split(tf.stack(coefficients[1:]), 2)
                distances = tf.reduce_sum(square * (votes - centre) ** 2, 0)
                shares = _softmax(graph, coefficients[0] + distances)
            elif coefficients:
                shares = _softmax(graph, tf.reduce_sum(tf.stack(coefficients) * votes, 0))
            r = shares * active
            total, mass = tf.reduce_sum(r * votes, 2, True), tf.reduce_sum(r, 1, True)
            statistics = tf.unstack(total)
            if self.gaussian:
                mean = total / tf.maximum(mass, LEAST_DIVISOR)
                errors = tf.reduce_sum(r * tf.square(votes - mean), 2, True)
                statistics = [mass, *tf.unstack(mean), *tf.unstack(errors)]
            learned = tf.unstack(weights[..., None], axis=1)
            fixed = tf.unstack(settings.T[..., None, None, None, None])
            parent = Parent(statistics, coefficients, learned, fixed, tf.reduce_sum(mass, 3, True))
            coefficients = formula(ops, parent)
        return [tf.transpose(tf.concat(coefficients, 1), (2, 0, 3, 1, 4))]


def _softmax(graph: Graph, logits: Tensor) -> Tensor:
    tf = tensorflow()

    def by_group(reduce: Callable[..., Tensor], x: Tensor) -> Tensor:
        return tf.gather(reduce(x, graph.group_of, graph.group_of.max() + 1), graph.group_of)

    peak = by_group(tf.math.unsorted_segment_max, tf.reduce_max(logits, 3, True))
    peak = tf.stop_gradient(tf.maximum(peak, 0) if graph.leaky else peak)
    weights = tf.exp(logits - peak)
    total = by_group(tf.math.unsorted_segment_sum, tf.reduce_sum(weights, 3, True))
    return weights / (total + tf.exp(-peak) if graph.leaky else total)
