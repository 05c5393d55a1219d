"""The sliding windows of a convolutional capsule layer, and the children that each one sees."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor, max_keepdims
from keras_capsules.ops._votes import exponentials


def output_size(size: Any, kernel: int, stride: int, padding: str) -> Any:
    """Return how many windows fit along an axis, whose `size` is a number or a tensor."""
    # Nothing negative is divided, which an ONNX file would round the other way.
    return (size - (1 if padding == "same" else kernel)) // stride + 1


def margins(size: int, kernel: int, stride: int, padding: str) -> tuple[int, int]:
    """Return how many zeros a Keras convolution puts before and after one axis."""
    total = max((output_size(size, kernel, stride, padding) - 1) * stride + kernel - size, 0)
    return total // 2, total - total // 2


def subsample(x: Tensor, strides: Sequence[int]) -> Tensor:
    """Keep the positions that a strided 1 by 1 convolution reads, which then needs no strides.

    With few channels, oneDNN 3.14 overruns a buffer in the gradient of the strided form.
    """
    return x[(slice(None), *(slice(None, None, step) for step in strides))]


def direct_conv(
    x: Tensor, kernel: Tensor, strides: Sequence[int], padding: str, dilation: Sequence[int]
) -> Tensor:
    """Apply the backend's convolution, in a form that oneDNN 3.14 handles well."""
    taps, grid = kernel.shape[:-2], x.shape[1:-1]
    spans = [(size - 1) * rate + 1 for size, rate in zip(taps, dilation, strict=True)]
    if max(taps) == 1 < max(strides):
        x, strides = subsample(x, strides), (1,) * len(strides)
    elif all(isinstance(side, int) for side in grid) and any(map(operator.lt, grid, spans)):
        # On a grid smaller than the kernel, its own padding makes the gradient far slower.
        zeros = (margins(*axis, padding) for axis in zip(grid, spans, strides, strict=True))
        x, padding = ops.pad(x, [(0, 0), *zeros, (0, 0)]), "valid"
    return ops.conv(x, kernel, tuple(strides), padding, "channels_last", tuple(dilation))


class Windows:
    """Sliding windows over a grid of capsules.

    A *slot* is one child as seen from one window. Windows overlap, so a child may fill several
    slots, or none. Padding adds children whose values are all zero.

    If a side of the grid is None, they are *open*: they lie over a grid of a typical size, which
    serves to build a layer, and `over` gives those for an input.
    """

    def __init__(
        self,
        grid: Sequence[int | None],
        types: int,
        kernel: Sequence[int],
        strides: Sequence[int],
        padding: str,
        dilation: Sequence[int] | None = None,
    ) -> None:
        dilation = dilation or [1] * len(kernel)
        spans = tuple((taps - 1) * rate + 1 for taps, rate in zip(kernel, dilation, strict=True))
        self.is_open, self._window = None in grid, (kernel, strides, padding, dilation)
        sides = [side or 3 * span for side, span in zip(grid, spans, strict=True)]
        axes = [(*axis, padding) for axis in zip(sides, spans, strides, strict=True)]
        self.grid = tuple(output_size(*axis) for axis in axes)
        self.count = math.prod(self.grid)
        self.size = math.prod(kernel) * types
        self.types = types
        self._margins = [margins(*axis) for axis in axes]
        padded = [size + sum(extra) for size, extra in zip(sides, self._margins, strict=True)]
        self._cell_count = math.prod(padded)
        views = np.lib.stride_tricks.sliding_window_view(
            np.arange(self._cell_count, dtype="int32").reshape(padded), spans
        )
        self._cells = views[
            tuple(slice(None, None, step) for step in (*strides, *dilation))
        ].ravel()

        # A slot's *peers* are the slots that hold the same cell. Short lists repeat their last one.
        order = np.argsort(self._cells, kind="stable")
        first = np.searchsorted(self._cells[order], self._cells)[:, None]
        cover = np.bincount(self._cells)[self._cells][:, None]
        rank = np.arange(cover.max())
        peers = order[first + np.minimum(rank, cover - 1)].astype("int32")
        self._peers, self._peers_shape = peers.ravel(), peers.shape
        self._is_peer = (rank < cover).astype("float32")[:, :, None]
        self.share = np.repeat(1 / cover, types).reshape(self.count, 1, -1).astype("float32")
        """One over the number of windows that see each slot's child: `(windows, 1, slots)`."""

    def over(self, capsules: Tensor) -> "Windows":
        """Return the windows for these capsules, `(batch, *grid, types, dim)`."""
        return _TracedWindows(self, ops.shape(capsules)[1:-2]) if self.is_open else self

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

        by_slot = (-1, self._peers_shape[0], 1, self.types)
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
        values = ops.reshape(values, (-1, self._peers_shape[0], self.types))
        peers = ops.take(values, self._peers, axis=1)
        return ops.reshape(peers, (-1, *self._peers_shape, self.types))


class _TracedWindows(Windows):
    """Windows whose indices are tensors, for a grid whose size only the running graph may know.

    They lack `share` and `children`, and so serve only the plain form of a routing.
    """

    def __init__(self, windows: Windows, grid: Sequence[Tensor]) -> None:
        kernel, strides, padding, dilation = windows._window
        self.is_open, self.size, self.types = True, windows.size, windows.types
        spans = [(taps - 1) * rate + 1 for taps, rate in zip(kernel, dilation, strict=True)]
        self.grid = tuple(
            output_size(*axis, padding) for axis in zip(grid, spans, strides, strict=True)
        )
        self.count, self._cell_count = math.prod(self.grid), math.prod(grid) + 1
        taps = np.indices(kernel, "int32").reshape(len(kernel), -1)
        slots = taps.shape[1]
        numbers = ops.arange(self.count, dtype="int32")[:, None]

        # Along each axis in turn: a slot's cell, and the window that has that cell at each tap.
        cells: Tensor = 0
        others: Tensor = 0
        inside: Tensor = True
        is_peer: Tensor = True
        for axis, (side, count, step) in enumerate(zip(grid, self.grid, strides, strict=True)):
            position = numbers // math.prod(self.grid[axis + 1 :]) % count
            offsets = taps[axis] * dilation[axis]
            before = ops.maximum((count - 1) * step + spans[axis] - side, 0) // 2
            cell = position * step - before + ops.convert_to_tensor(offsets)
            shift, rest = np.divmod(offsets[:, None] - offsets, step)
            other = position[:, :, None] + ops.convert_to_tensor(shift)
            cells, others = cells * side + cell, others * count + other
            inside = ops.logical_and(inside, (cell >= 0) & (cell < side))
            is_peer = ops.logical_and(ops.logical_and(is_peer, rest == 0), other >= 0)
            is_peer = is_peer & (other < count)

        tap = ops.arange(slots, dtype="int32")
        own = (numbers * slots + tap)[:, :, None]
        self._cells = ops.reshape(ops.where(inside, cells, self._cell_count - 1), (-1,))
        self._peers = ops.reshape(ops.where(is_peer, others * slots + tap, own), (-1,))
        self._peers_shape = (self.count * slots, slots)
        self._is_peer = ops.reshape(ops.cast(is_peer, "float32"), (-1, slots, 1))

    def padded(self, capsules: Tensor) -> Tensor:
        """Add one cell of zeros, which stands for all the padding."""
        shape = (-1, (self._cell_count - 1) * self.types, capsules.shape[-1])
        return ops.pad(ops.reshape(capsules, shape), [(0, 0), (0, self.types), (0, 0)])


def children_per_window(count: int, windows: Windows | None) -> np.ndarray:
    """Count each window's children. A child that n windows see counts as 1 / n in each."""
    return np.array([count], "float32") if windows is None else windows.share.sum(axis=(1, 2))
