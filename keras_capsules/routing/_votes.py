"""A layer's votes before they are multiplied out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from keras import ops

from keras_capsules import kernels
from keras_capsules._backend import Tensor, shapes_match
from keras_capsules.ops import Sharing, Windows, apply_mask, matrix_votes, vector_votes
from keras_capsules.ops.fast import block_matrix_votes

Parents: TypeAlias = Tensor | tuple[Tensor, Tensor]
"""What a routing returns: poses, or for matrix capsules `(poses, activations)`."""


@dataclass(frozen=True, kw_only=True)
class Votes:
    """The parts of a layer's votes, as `Routing.fast_call` receives them.

    In a convolutional layer, each window is a sample: `batch` stands for `batch · windows`.

    Attributes:
        children: The children's poses, `(batch, children, in)`.
        kernel: `(matrices, parents, in, dim)`; for matrix capsules, `(matrices, parents, 4, 4)`.
        activations: For matrix capsules, `(batch, children)`. Otherwise None.
        mask: None, or `(batch, children)` and false for padding, whose poses and activations
            become zero.
        offsets: None, or `(children, dim)` to add to each parent's votes (coordinate addition).
        algorithm: The layer's, or `"export"` while it is exported. A fast form must then keep to
            ops that convert, and make no transformed copy of the weights.
        sharing: None if each child has its own matrix. Otherwise `groups` applies.
        windows: None unless the layer is convolutional.
    """

    children: Tensor
    kernel: Tensor
    activations: Tensor = None
    mask: Tensor = None
    offsets: Tensor = None
    algorithm: str = "auto"
    sharing: Sharing | None = None
    windows: Windows | None = None
    # Poses and activations before the windows repeat them. `dataclasses.replace` drops them.
    _sources: tuple[Tensor, Tensor] | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        children, kernel = tuple(self.children.shape), tuple(self.kernel.shape)
        if (len(children), len(kernel)) != (3, 4):
            raise ValueError(
                "`children` must be (batch, children, in) and `kernel` (matrices, parents, in, "
                f"dim). Received: {children} and {kernel}"
            )
        batch, count, _ = children
        matrices = count if self.sharing is None else self.sharing.num_matrices
        rows = 1 if self.activations is None else kernel[2]
        expected = {
            "children": (batch, self.windows.size if self.windows else count, rows * kernel[2]),
            "kernel": (matrices, *kernel[1:]),
            "activations": (batch, count),
            "mask": (batch, count),
            "offsets": (count, rows * kernel[3]),
        }
        for name, shape in expected.items():
            part = getattr(self, name)
            if part is not None and not shapes_match(tuple(part.shape), shape):
                raise ValueError(
                    f"With children {children} and a kernel {kernel}, `{name}` must have shape "
                    f"{shape}. Received: {tuple(part.shape)}"
                )
        for name in ("children", "activations"):
            if (part := getattr(self, name)) is not None:
                object.__setattr__(self, name, apply_mask(part, self.mask))

    def compute(self) -> Tensor:
        """Return the votes as `Routing.call` takes them, `(batch, children, parents, dim)`."""
        votes = self._multiply(children_axis=1)
        return votes if self.offsets is None else ops.add(votes, self.offsets[:, None])

    def by_parent(self) -> Tensor:
        """Return the votes as `(batch, parents, children, dim)`, without an extra transpose."""
        votes = self._multiply(children_axis=2)
        return votes if self.offsets is None else ops.add(votes, self.offsets)

    def groups(self) -> Tensor:
        """Return the children by matrix, `(batch, matrices, members, in)`, padded with zeros."""
        if self.sharing is None:
            return ops.expand_dims(self.children, 2)
        return self.sharing.groups(self.children)

    def _multiply(self, children_axis: int) -> Tensor:
        multiply = vector_votes
        if self.activations is not None:
            multiply = block_matrix_votes if self.algorithm == "auto" else matrix_votes
        children_first = children_axis == 1
        if self.sharing is None:
            votes = multiply(self.children, self.kernel)
            return ops.transpose(votes, (1, 0, 2, 3) if children_first else (1, 2, 0, 3))

        rows = self.sharing.rows(self.children)
        _, members, matrices, size = ops.shape(rows)
        votes = multiply(ops.reshape(rows, (-1, matrices, size)), self.kernel)
        parents, dim = votes.shape[2:]
        if children_first:  # with five axes, of which two are open, tf2onnx gets this wrong
            votes = ops.swapaxes(votes, 0, 1)
        else:
            votes = ops.reshape(votes, (matrices, -1, members, parents, dim))
            votes = ops.transpose(votes, (1, 3, 2, 0, 4))
        axes = (members * matrices, parents) if children_first else (parents, members * matrices)
        return self.sharing.from_rows(ops.reshape(votes, (-1, *axes, dim)), children_axis)


def layer_votes(children: Tensor, activations: Tensor = None, **fields: Any) -> Votes:
    """Return a layer's `Votes`. With windows, it takes capsules on their grid, and gathers them."""
    windows = fields["windows"]
    if windows is None:
        return Votes(children=children, activations=activations, **fields)
    children, gathered = windows.padded(children), None
    if activations is not None:
        activations = windows.padded(ops.expand_dims(activations, -1))
        gathered, activations = (
            ops.squeeze(x, -1) for x in (windows.gather(activations), activations)
        )
    votes = Votes(children=windows.gather(children), activations=gathered, **fields)
    object.__setattr__(votes, "_sources", (children, activations))
    return votes


def route_by_kernel_or(
    fused: Callable[[kernels.Children], Parents],
    ordinary: Callable[[], Parents],
    votes: Votes,
    training: bool,
) -> Parents:
    """Return `fused(children)` where the CPU kernels apply, and otherwise `ordinary()`."""
    sources = (votes.children, votes.activations) if votes.windows is None else votes._sources
    if votes.algorithm != "auto" or sources is None:
        return ordinary()
    children = kernels.Children(*sources, votes.kernel, votes.offsets, votes.sharing, votes.windows)
    return kernels.route_where_faster(fused, ordinary, children, training)
