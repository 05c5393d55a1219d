"""A layer's votes before they are multiplied out."""

from dataclasses import dataclass

from keras import ops

from keras_capsules._backend import Tensor
from keras_capsules.ops._sharing import Sharing
from keras_capsules.ops._votes import matrix_votes, vector_votes
from keras_capsules.ops._windows import Windows
from keras_capsules.ops.fast._votes import block_votes


@dataclass(frozen=True, kw_only=True)
class Votes:
    """What a routed layer hands to `Routing.fast_call`: all that its votes are made of.

    In a convolutional layer, each window is a sample: `batch` stands for `batch · windows`.

    Attributes:
        children: The children's poses, `(batch, children, in)`.
        kernel: `(matrices, parents, in, dim)`; for matrix capsules, `(matrices, parents, 4, 4)`.
        activations: For matrix capsules, `(batch, children)`. Otherwise None.
        mask: None, or `(batch, children)` and false for padding, whose poses are zero.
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

    def compute(self) -> Tensor:
        """The votes as `Routing.call` takes them, `(batch, children, parents, dim)`."""
        votes = self._multiply(children_axis=1)
        return votes if self.offsets is None else ops.add(votes, self.offsets[:, None])

    def by_parent(self) -> Tensor:
        """The votes as `(batch, parents, children, dim)`, with one copy less than a transpose."""
        votes = self._multiply(children_axis=2)
        return votes if self.offsets is None else ops.add(votes, self.offsets)

    def groups(self) -> Tensor:
        """The children by matrix, `(batch, matrices, members, in)`, filled up with zeros."""
        if self.sharing is None:
            return ops.expand_dims(self.children, 2)
        return self.sharing.groups(self.children)

    def _multiply(self, children_axis: int) -> Tensor:
        multiply = vector_votes
        if self.activations is not None:
            multiply = block_votes if self.algorithm == "auto" else matrix_votes
        first = children_axis == 1
        if self.sharing is None:
            votes = multiply(self.children, self.kernel)
            return ops.transpose(votes, (1, 0, 2, 3) if first else (1, 2, 0, 3))

        rows = self.sharing.rows(self.children)
        _, members, matrices, size = ops.shape(rows)
        votes = multiply(ops.reshape(rows, (-1, matrices, size)), self.kernel)
        parents, dim = votes.shape[2:]
        votes = ops.reshape(votes, (matrices, -1, members, parents, dim))
        votes = ops.transpose(votes, (1, 2, 0, 3, 4) if first else (1, 3, 2, 0, 4))
        axes = (members * matrices, parents) if first else (parents, members * matrices)
        return self.sharing.from_rows(ops.reshape(votes, (-1, *axes, dim)), children_axis)
