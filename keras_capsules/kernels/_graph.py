"""Which child votes in which window through which matrix, as the tables that the kernels read."""

import numpy as np

from keras_capsules.ops import Sharing, Windows

_SLOTS_IN_A_PART = 64  # whose poses and gradients then stay in the second-level cache


class Graph:
    """An *edge* is one slot of one window. A layer without windows has one, with every child.

    Slots are ordered by their matrix, and matrices by *family*: two families have no child in
    common, so threads that work on different ones never write to the same place.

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
        *,
        across_windows: bool,
        leaky: bool,
        first_share: float | None,
        block: int,
    ) -> None:
        self.leaky = leaky
        children, matrices = np.arange(count)[None], np.arange(count)
        families = matrices = matrices if sharing is None else sharing.matrix_of(count)
        if windows is not None:
            children, matrices = windows.children, np.arange(windows.size)
            families = matrices % windows.types
        order = np.lexsort((matrices, families))
        self.children = np.ascontiguousarray(children[:, order], "int64")
        self.numbers = matrices[order].astype("int64")
        changes = np.flatnonzero(np.diff(matrices[order], prepend=-1, append=-1))
        cuts = np.arange(0, len(order), block)
        starts = np.union1d(changes, cuts)
        self.runs = np.stack([matrices[order][starts[:-1]], starts[:-1], starts[1:]], 1, dtype="i8")
        self.blocks = np.split(self.runs, np.searchsorted(starts, cuts[1:]))
        self._families = np.flatnonzero(
            np.diff(families[order][starts[:-1]], prepend=-1, append=-1)
        )

        group = self.children.ravel() if across_windows else np.arange(self.children.size)
        by_group = np.argsort(self.children.ravel(), kind="stable")
        self.edges = np.stack(np.divmod(by_group, len(order)), 1, dtype="int64")
        self.groups = np.flatnonzero(np.diff(group[by_group], prepend=-1, append=-1)).astype("i8")
        owners = self.children.ravel()[by_group][self.groups[:-1]]
        self.groups_of_child = np.flatnonzero(np.diff(owners, prepend=-1, append=-1)).astype("i8")
        self.group_of = group.reshape(self.children.shape)
        rivals = np.bincount(group)[self.group_of] * parents + leaky
        self.shares = np.full(rivals.shape, first_share or 1 / rivals, "float32")

    def parts(self, least: int) -> np.ndarray:
        """Bounds within `runs` of at least `least` sets of whole families, if there are enough."""
        families = len(self._families) - 1
        count = min(families, least * -(-self.children.shape[1] // (least * _SLOTS_IN_A_PART)))
        return self._families[np.arange(count + 1) * families // count].astype("int64")
