"""The sliding windows of a convolutional capsule layer, and the children that each one sees."""

import math
from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor, max_keepdims
from keras_capsules.ops._votes import exponentials


def output_size(size: int, kernel: int, stride: int, padding: str) -> int:
    return -(-size // stride) if padding == "same" else (size - kernel) // stride + 1


def margins(size: int, kernel: int, stride: int, padding: str) -> tuple[int, int]:
    """Return how many zeros a Keras convolution puts before and after one axis."""
    total = max((output_size(size, kernel, stride, padding) - 1) * stride + kernel - size, 0)
    return total // 2, total - total // 2


def subsample(x: Tensor, strides: Sequence[int]) -> Tensor:
    """Keep the positions that a strided 1 by 1 convolution reads, which then needs no strides.

    With few channels, oneDNN 3.14 overruns a buffer in the gradient of the strided form.
    """
    return x[(slice(None), *(slice(None, None, step) for step in strides))]


class Windows:
    """Sliding windows over a grid of capsules.

    A *slot* is one child as seen from one window. Windows overlap, so a child may fill several
    slots, or none. Padding adds children whose values are all zero.
    """

    def __init__(
        self,
        grid: Sequence[int],
        types: int,
        kernel: Sequence[int],
        strides: Sequence[int],
        padding: str,
    ) -> None:
        axes = [(*axis, padding) for axis in zip(grid, kernel, strides, strict=True)]
        self.grid = tuple(output_size(*axis) for axis in axes)
        self.count = math.prod(self.grid)
        self.size = math.prod(kernel) * types
        self.types = types
        self._margins = [margins(*axis) for axis in axes]
        padded = [size + sum(extra) for size, extra in zip(grid, self._margins, strict=True)]
        self._cell_count = math.prod(padded)
        views = np.lib.stride_tricks.sliding_window_view(
            np.arange(self._cell_count, dtype="int32").reshape(padded), tuple(kernel)
        )
        self._cells = views[tuple(slice(None, None, step) for step in strides)].ravel()

        # A slot's *peers* are the slots that hold the same cell. Short lists repeat their last one.
        order = np.argsort(self._cells, kind="stable")
        first = np.searchsorted(self._cells[order], self._cells)[:, None]
        cover = np.bincount(self._cells)[self._cells][:, None]
        rank = np.arange(cover.max())
        self._peers = order[first + np.minimum(rank, cover - 1)].astype("int32")
        self._is_peer = (rank < cover).astype("float32")[:, :, None]
        self.share = np.repeat(1 / cover, types).reshape(self.count, 1, -1).astype("float32")
        """One over the number of windows that see each slot's child: `(windows, 1, slots)`."""

    @property
    def children(self) -> np.ndarray:
        """Return the child in each slot, `(windows, slots)`, as `padded` numbers them."""
        return (self._cells[:, None] * self.types + np.arange(self.types)).reshape(self.count, -1)

    def padded(self, capsules: Tensor) -> Tensor:
        """Pad the grid of `(batch, *grid, types, dim)`, and return `(batch, children, dim)`."""
        dim = capsules.shape[-1]
        if any(map(any, self._margins)):
            capsules = ops.reshape(capsules, (-1, *capsules.shape[1:-2], self.types * dim))
            capsules = ops.pad(capsules, [(0, 0), *self._margins, (0, 0)])
        return ops.reshape(capsules, (-1, self._cell_count * self.types, dim))

    def gather(self, children: Tensor) -> Tensor:
        """Arrange the result of `padded` as `(batch · windows, slots, dim)`."""
        dim = children.shape[-1]
        cells = ops.reshape(children, (-1, self._cell_count, self.types * dim))
        return ops.reshape(ops.take(cells, self._cells, axis=1), (-1, self.size, dim))

    def softmax(self, logits: Tensor, leaky: bool = False) -> Tensor:
        """Normalise `(batch · windows, types, slots)` over every window and type of each child."""
        types = logits.shape[1]
        logits = ops.reshape(logits, (-1, self.count, types, self.size))
        weights, peak = exponentials(logits, 2, leaky)
        total = ops.sum(weights, axis=2, keepdims=True)

        by_slot = (-1, len(self._cells), 1, self.types)
        peak = ops.reshape(peak, by_slot)
        peer_peaks = self._gather_peers(peak)
        top = max_keepdims(peer_peaks, 2)
        peer_totals = self._gather_peers(total) * ops.multiply(
            ops.exp(peer_peaks - top), self._is_peer
        )
        child_total = ops.sum(peer_totals, axis=2, keepdims=True)
        if leaky:
            child_total = child_total + ops.exp(-top)
        factor = ops.exp(peak - top) / child_total
        shares = weights * ops.reshape(factor, (-1, self.count, 1, self.size))
        return ops.reshape(shares, (-1, types, self.size))

    def _gather_peers(self, values: Tensor) -> Tensor:
        values = ops.reshape(values, (-1, len(self._cells), self.types))
        peers = ops.take(values, self._peers.ravel(), axis=1)
        return ops.reshape(peers, (-1, *self._peers.shape, self.types))


def children_per_window(count: int, windows: Windows | None) -> np.ndarray:
    """Count each window's children. A child that n windows see counts as 1 / n in each."""
    return np.array([count], "float32") if windows is None else windows.share.sum(axis=(1, 2))
