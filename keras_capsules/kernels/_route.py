"""Routing as passes over the votes, each of which is one of two forms of the same primitive:

    r_ij = a_i softmax_j(logit_ij)

    linear:    logit_ij = Σ_h A_jh V_ijh                    finds Σ_i r V
    Gaussian:  logit_ij = c_j + Σ_h B_jh (V_ijh - μ_jh)²    finds Σ_i r, V's mean m, Σ_i r (V - m)²

The first pass has no logits. A routing adds only a formula for one parent, from what a pass found
to the next coefficients, `A` or `c, μ, B`. All passes run in one call, and so do their gradients.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_capsules._backend import Shape, Tensor, tensorflow
from keras_capsules.kernels import _bridge, _pass_gradients, _passes, _unfused, _updates
from keras_capsules.kernels._bridge import Buffer, Tensors
from keras_capsules.kernels._graph import Graph
from keras_capsules.kernels._permission import may_run
from keras_capsules.kernels._running import Apart, Stage, lanes, thread_count
from keras_capsules.kernels._tracing import Number
from keras_capsules.ops import Sharing, Windows

_LARGEST_MATRIX = 512  # entries, as a product with one is unrolled
_FROM_BATCH = 4  # it computes a whole vector of samples, however few there are
_POOLED_FROM = 4  # children for each matrix
_CACHED_POSE_FLOATS = 80_000  # in a core's own cache
_CACHED_MATRIX_FLOATS = 1_000_000  # in the shared one

_graph = functools.lru_cache(maxsize=32)(Graph)


@dataclasses.dataclass(frozen=True)
class Children:
    """A layer's input as `routing.Votes` has it, but with each child once, whatever the windows."""

    poses: Tensor
    activations: Tensor
    kernel: Tensor
    offsets: np.ndarray | None
    sharing: Sharing | None
    windows: Windows | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    """A routing on the fused pass.

    Attributes:
        formula, options: As in `_updates.Formula`. Each distinct pair is compiled once.
        constants: For the formula: `(passes, windows or 1, any number)`.
        weights: For the formula: `(parents, any number)`, or None.
        gaussian: That form reads activations and offsets, and its parents have one number more.
        across_windows: Whether a softmax spans every window that sees a child, or one.
        leaky: Whether it has a further logit of 0.
        first_share: The first pass's couplings, if they are not those of a uniform softmax.
    """

    formula: Callable[..., list[Number]]
    options: tuple[Hashable, ...] = ()
    constants: ArrayLike
    weights: Tensor = None
    gaussian: bool = False
    across_windows: bool = True
    leaky: bool = False
    first_share: float | None = None


def route_or(
    fused: Callable[[Children], Tensor],
    ordinary: Callable[[], Tensor],
    children: Children,
    training: bool,
) -> Tensor:
    """`fused(children)` where the pass may run and pays, and otherwise `ordinary()`."""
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


def route(children: Children, method: Method) -> Tensor:
    """The parents, `(batch · windows, parents, numbers)`."""
    tf, parents = tensorflow(), children.kernel.shape[1]
    passes = _Passes(children, method)
    weights = ops.zeros((parents, 1)) if method.weights is None else method.weights
    inputs = [_to_tiles(children.poses), children.kernel, weights]
    inputs += [_to_tiles(children.activations)] if method.gaussian else []
    plain = functools.partial(
        _unfused.passes, passes.graph, passes.formulas, passes.constants, children.offsets
    )
    (result,) = _bridge.differentiable(passes.forward, plain, inputs)
    size = math.prod(result.shape[1:-1])
    by_sample = ops.reshape(
        ops.swapaxes(ops.reshape(result, (-1, size, lanes())), 1, 2), (-1, size)
    )
    real = tf.split(by_sample, [ops.shape(children.poses)[0], -1])[0]
    return ops.reshape(real, (-1, parents, result.shape[-2]))


def _to_tiles(x: Tensor) -> Tensor:
    """`(batch, ...)` to `(tiles, ..., lanes)`, filled up with zeros."""
    rest, missing = tuple(x.shape[1:]), -ops.shape(x)[0] % lanes()
    x = tensorflow().pad(ops.reshape(x, (-1, math.prod(rest))), [(0, missing), (0, 0)])
    x = ops.swapaxes(ops.reshape(x, (-1, lanes(), math.prod(rest))), 1, 2)
    return ops.reshape(x, (-1, *rest, lanes()))


class _Passes:
    """The order of the kernels. It holds no tensor, as it outlives the trace."""

    def __init__(self, children: Children, method: Method) -> None:
        (_, count, pose), (_, parents, inner, columns) = children.poses.shape, children.kernel.shape
        self.form, self.offsets = _passes.Form(pose // inner, inner, columns), children.offsets
        self.gaussian = method.gaussian
        self._matrix_floats = math.prod(children.kernel.shape)
        slots = count if children.windows is None else children.windows.size
        block = min(
            _CACHED_POSE_FLOATS // (pose * lanes()),
            slots * _CACHED_MATRIX_FLOATS // self._matrix_floats,
        )
        self.graph = _graph(
            count,
            parents,
            children.sharing,
            children.windows,
            across_windows=method.across_windows,
            leaky=method.leaky,
            first_share=method.first_share,
            block=max(block, 1),
        )
        windows, slots = self.graph.children.shape
        constants = np.array(method.constants, "float32")
        self.count = len(constants)
        self.constants = np.broadcast_to(constants, (self.count, windows, constants.shape[-1]))
        size = 2 * self.form.vote + 1 if self.gaussian else self.form.vote
        weights = 0 if method.weights is None else method.weights.shape[1]
        self.formulas = [
            _updates.Formula(
                method.formula,
                method.options,
                last=step == self.count - 1,
                gaussian=self.gaussian,
                sizes=(size, size if step else 0, weights, constants.shape[-1]),
            )
            for step in range(self.count)
        ]
        self._parents, self._size = (None, windows, parents), size
        self._inputs = self._input_shapes(count, children.kernel.shape[0], max(weights, 1))
        self._slots = slots | 1  # odd, so that a child's edges do not share one set of the cache

    def _input_shapes(self, children: int, matrices: int, weights: int) -> dict[str, Shape]:
        """What the graph's tables and the form reach into, however much the tensors hold."""
        form, parents = self.form, self._parents[2]
        children = max(children, int(self.graph.children.max()) + 1)
        matrices = max(matrices, int(self.graph.numbers.max()) + 1)
        if self.offsets is not None and self.offsets.shape != (children, form.vote):
            raise ValueError(
                f"The CPU kernel needs offsets of shape {(children, form.vote)}. "
                f"Received: {self.offsets.shape}"
            )
        return {
            "poses": (None, children, form.pose, lanes()),
            "a kernel": (matrices, parents, form.inner, form.columns),
            "routing weights": (parents, weights),
            "activations": (None, children, lanes()),
        }

    def _shape(self, *leading: int, each: int) -> Shape:
        return (*leading, *self._parents, each, lanes())

    def forward(self, *inputs: Tensor) -> _bridge.Differentiated:
        for_parents = self._shape(2, self.count, each=self._size)
        shapes = [self._shape(each=self.form.vote + self.gaussian), for_parents]
        shapes.append(self._shape(self.count - 1, each=self._slots))
        named = zip(self._inputs.items(), inputs, strict=False)
        given = [Buffer(name, tensor, shape) for (name, shape), tensor in named]
        result, *saved = _bridge.call(self._forward, given, shapes)
        given += map(Buffer, ("parents", "couplings"), saved, shapes[1:])
        of_result = shapes[0]

        def backward(upstream: Tensor) -> Tensors:
            shapes = [(None, *inputs[0].shape[1:]), tuple(inputs[1].shape)]
            shapes += [self._shape(each=inputs[2].shape[1])]
            shapes += [(None, *x.shape[1:]) for x in inputs[3:]]
            scratch = [for_parents, self._shape(self.count - 1 + self.gaussian, each=self._slots)]
            known = [*given, Buffer("gradients", upstream, of_result)]
            d = _bridge.call(self._backward, known, shapes + scratch, zeros=len(shapes))
            return [*d[:2], ops.sum(d[2], axis=(0, 1, 4)), *d[3 : len(shapes)]]

        return [result], backward

    def _unpack(
        self, arrays: Sequence[np.ndarray]
    ) -> tuple[list[Any], np.ndarray, list[np.ndarray]]:
        """The kernels' view of the layer, the routing's weights, and the remaining arrays."""
        poses, matrices, weights, *rest = arrays
        activations = rest.pop(0) if self.gaussian else None
        tables = [self.offsets, self.graph.children, self.graph.numbers, self.graph.runs]
        return [self.form, poses, activations, matrices, *tables], weights, rest

    def _with_uniform(self, shares: np.ndarray) -> list[np.ndarray]:
        uniform = np.repeat(self.graph.shares[:, None, :, None], lanes(), axis=3)
        return [np.broadcast_to(uniform, (*shares.shape[1:4], *uniform.shape[2:])), *shares]

    def _forward(self, *arrays: np.ndarray) -> list[Stage | Apart]:
        layer, weights, (result, (found, given), later) = self._unpack(arrays)
        shares, graph = self._with_uniform(later), self.graph

        def chain(own: slice) -> Iterator[Stage]:
            blocks = self._blocks(layer, own)
            for step, formula in enumerate(self.formulas):
                edges, start, sums = shares[step][own], given[step, own], found[step, own]
                if step:
                    logits = _passes.distances if self.gaussian else _passes.agreements
                    yield from (logits(block, start, edges) for block in blocks)
                    yield _passes.softmax(graph.leaky, graph.groups, graph.edges, edges)
                gather = _passes.moments if self.gaussian else _passes.sums
                yield from (gather(block, edges, sums, n > 0) for n, block in enumerate(blocks))
                out = result[own] if formula.last else given[step + 1, own]
                yield _updates.update(formula, [sums, start, weights, self.constants[step]], out)

        return self._by_tiles(chain, len(result))

    def _backward(self, *arrays: np.ndarray) -> list[Stage | Apart]:
        layer, weights, ((found, given), later, upstream, *rest) = self._unpack(arrays)
        d_poses, d_matrices, d_weights, *d_active, (slopes, d_given), d_edges = rest
        shares, graph, back = self._with_uniform(later), self.graph, _pass_gradients
        tables = [graph.groups, graph.edges, graph.children, graph.groups_of_child]

        def chain(own: slice) -> Iterator[Stage]:
            blocks = self._blocks(layer, own)
            active = [layer[2][own], d_active[0][own]] if self.gaussian else []
            for step, formula in reversed(list(enumerate(self.formulas))):
                sums, start, slope, d_start = (
                    x[step, own] for x in (found, given, slopes, d_given)
                )
                d_out = upstream[own] if formula.last else d_given[step + 1, own]
                known = [sums, start, weights, self.constants[step]]
                yield _updates.update_gradients(
                    formula, known, d_out, slope, d_start, d_weights[own]
                )
                if not step and not self.gaussian:
                    return
                d = d_edges[step - 1, own]
                if self.gaussian:
                    yield from (back.quadratics(block, slope, sums, d) for block in blocks)
                else:
                    yield from (_passes.agreements(block, slope, d) for block in blocks)
                yield back.softmax(tables, shares[step][own], active, not step, d)
                if step and self.gaussian:
                    yield from (back.distances(block, d, start, d_start) for block in blocks)
                elif step:
                    yield from (_passes.sums(block, d, d_start, True) for block in blocks)

        uses = [[shares[step], slopes[step], found[step]] for step in range(self.count)]
        uses += [[d_edges[step - 1], given[step], None] for step in range(1, self.count)]
        add = back.matrix_votes
        if self.form.rows == 1 and not self.gaussian:
            shared = self._slots >= _POOLED_FROM * len(graph.runs)
            add = back.pooled_votes if shared else back.vector_votes
        last = add(layer, graph.parts(thread_count()), uses, d_poses, d_matrices)
        return [*self._by_tiles(chain, len(upstream)), last]

    def _blocks(self, layer: list[Any], own: slice) -> list[list[Any]]:
        """The layer for some tiles, in pieces that stay in the cache for all parents."""
        form, poses, activations, *tables, _ = layer
        active = None if activations is None else activations[own]
        return [[form, poses[own], active, *tables, runs] for runs in self.graph.blocks]

    def _by_tiles(
        self, chain: Callable[[slice], Iterator[Stage]], tiles: int
    ) -> list[Stage | Apart]:
        """Whole tiles for each thread, if they divide evenly and the matrices stay in the cache.

        Otherwise the threads share each stage, which reads a block's matrices for all tiles.
        """
        if tiles % thread_count() or self._matrix_floats > 2 * _CACHED_MATRIX_FLOATS:
            return list(chain(slice(None)))
        return [Apart([chain(slice(tile, tile + 1)) for tile in range(tiles)])]
