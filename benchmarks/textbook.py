"""The networks written plainly and competently, as the baseline for the benchmarks.

Each has the same layers, sizes and loss as its twin in the library, and trains through Keras's
own `fit`, on any backend. Nothing here imports the library.
"""

from typing import Any

import keras
import numpy as np
from keras import ops


def squash(s: Any) -> Any:
    squared = ops.sum(ops.square(s), -1, keepdims=True)
    return s * (squared / (1 + squared) * ops.rsqrt(squared + 1e-9))


class Routing(keras.layers.Layer):
    """One einsum for the votes, then broadcast routing. `matrix_of` shares matrices."""

    def __init__(self, parents: int, dim: int, matrix_of: np.ndarray | None = None) -> None:
        super().__init__()
        self.parents, self.dim, self.matrix_of = parents, dim, matrix_of

    def build(self, shape: Any) -> None:
        count = shape[1] if self.matrix_of is None else int(self.matrix_of.max()) + 1
        self.kernel = self.add_weight(shape=(count, self.parents, shape[2], self.dim))

    def call(self, children: Any) -> Any:
        kernel = self.kernel if self.matrix_of is None else ops.take(self.kernel, self.matrix_of, 0)
        votes = ops.einsum("bid,ijde->bije", children, kernel)
        logits = ops.zeros(ops.shape(votes)[:3])
        for step in range(3):
            parents = squash(ops.sum(ops.softmax(logits)[..., None] * votes, 1))
            if step < 2:
                logits = logits + ops.sum(votes * parents[:, None], -1)
        return parents


class CapsNet(keras.Model):
    """Takes `(images, one_hot_labels)` in training, and images alone otherwise."""

    def __init__(self, filters: int = 256, types: int = 32) -> None:
        super().__init__()
        self.child_count = 36 * types
        self.conv = keras.layers.Conv2D(filters, 9, activation="relu")
        self.primary = keras.layers.Conv2D(8 * types, 9, strides=2)
        self.routing = Routing(10, 16)
        sizes = ((512, "relu"), (1024, "relu"), (784, "sigmoid"))
        self.decoder = keras.Sequential(
            [keras.Input((160,)), *(keras.layers.Dense(*size) for size in sizes)]
        )

    def call(self, inputs: Any) -> Any:
        images, labels = inputs if isinstance(inputs, tuple | list) else (inputs, None)
        x = ops.cast(images, "float32") / 255
        children = ops.reshape(self.primary(self.conv(x)), (-1, self.child_count, 8))
        poses = self.routing(squash(children))
        if labels is not None:
            decoded = self.decoder(ops.reshape(poses * labels[..., None], (-1, 160)))
            errors = ops.sum(ops.square(decoded - ops.reshape(x, (-1, 784))), -1)
            self.add_loss(0.0005 * ops.mean(errors))
        return ops.sqrt(ops.sum(ops.square(poses), -1) + 1e-9)


def margin_loss(targets: Any, lengths: Any) -> Any:
    present, absent = ops.square(ops.relu(0.9 - lengths)), ops.square(ops.relu(lengths - 0.1))
    return ops.sum(targets * present + 0.5 * (1 - targets) * absent, -1)


class EMRouting(keras.layers.Layer):
    """Window gather, einsum votes, broadcast EM steps. Without a kernel size: the class layer."""

    def __init__(self, parents: int, size: int | None = None, stride: int = 1) -> None:
        super().__init__()
        self.parents, self.size, self.stride = parents, size, stride

    def build(self, shape: Any) -> None:
        _, side, _, types, _ = shape
        size = self.size or side
        children = np.arange(side * side * types).reshape(side, side, types)
        starts = range(0, side - size + 1, self.stride)
        self.side = len(starts)
        self.slots = np.array(
            [children[r : r + size, c : c + size].ravel() for r in starts for c in starts]
        )
        matrices = self.slots.shape[1] if self.size else types
        self.kernel = self.add_weight(
            shape=(matrices, self.parents, 4, 4), initializer=keras.initializers.RandomNormal(0, 1)
        )
        self.beta_u = self.add_weight(shape=(self.parents, 1), initializer="zeros")
        self.beta_a = self.add_weight(shape=(self.parents, 1), initializer="zeros")

    def call(self, capsules: Any) -> Any:
        _, side, _, types, _ = capsules.shape
        windows, slots = self.slots.shape
        seen = ops.take(ops.reshape(capsules, (-1, side * side * types, 17)), self.slots, axis=1)
        poses, present = (
            ops.reshape(seen[..., :16], (-1, windows, slots, 4, 4)),
            seen[..., 16:, None],
        )
        kernel = self.kernel if self.size else ops.tile(self.kernel, (side * side, 1, 1, 1))
        votes = ops.einsum("nwiab,ijbc->nwijac", poses, kernel)
        votes = ops.reshape(votes, (-1, windows, slots, self.parents, 16))
        if not self.size:
            places = (np.indices((side, side, types))[:2].reshape(2, -1).T + 0.5) / side
            votes = ops.add(votes, np.pad(places, [(0, 0), (0, 14)])[:, None].astype("float32"))

        rivals = np.bincount(self.slots.ravel())[self.slots] * self.parents
        assignments = uniform = ops.convert_to_tensor((1 / rivals)[..., None, None], "float32")
        for step in range(3):
            weights = assignments * present
            mass = ops.sum(weights, 2, keepdims=True) + 1e-9
            mean = ops.sum(weights * votes, 2, keepdims=True) / mass
            squares = ops.square(votes - mean)
            variance = ops.sum(weights * squares, 2, keepdims=True) / mass + 5e-4
            log_deviation = 0.5 * ops.sum(ops.log(variance), -1, keepdims=True)
            cost = mass / ops.sum(uniform, 1, keepdims=True) * (self.beta_u + log_deviation / 16)
            logit = (step + 1) / 3 * (self.beta_a - cost)
            if step < 2:
                distance = ops.sum(squares / (2 * variance), -1, keepdims=True)
                logits = (ops.log_sigmoid(logit) - log_deviation - distance) / 16
                assignments = self.softmax(logits, side * side * types)
        parents = ops.concatenate([mean, ops.sigmoid(logit)], -1)
        return ops.reshape(parents, (-1, self.side, self.side, self.parents, 17))

    def softmax(self, logits: Any, children: int) -> Any:
        """Over every window and type that sees a child."""

        def over_child(values: Any, reduce: Any) -> Any:
            seen = ops.transpose(ops.reshape(values, (-1, self.slots.size)))
            by_child = ops.transpose(reduce(seen, self.slots.ravel(), children))
            return ops.take(by_child, self.slots, axis=1)[..., None, None]

        peak = ops.stop_gradient(ops.max(logits, 3, keepdims=True))
        weights = ops.exp(logits - over_child(peak, ops.segment_max))
        total = ops.sum(weights, 3, keepdims=True)
        return weights / over_child(total, ops.segment_sum)


class MatrixCapsNet(keras.Model):
    def __init__(self, filters: int, types: tuple[int, int, int], classes: int) -> None:
        super().__init__()
        self.types = types[0]
        self.conv = keras.layers.Conv2D(filters, 5, strides=2, activation="relu")
        self.primary = keras.layers.Dense(types[0] * 17)
        self.routing = [EMRouting(types[1], 3, 2), EMRouting(types[2], 3), EMRouting(classes)]

    def call(self, images: Any) -> Any:
        x = self.primary(self.conv(ops.cast(images, "float32") / 255))
        x = ops.reshape(x, (-1, *x.shape[1:3], self.types, 17))
        x = ops.concatenate([x[..., :16], ops.sigmoid(x[..., 16:])], -1)
        for layer in self.routing:
            x = layer(x)
        return x[:, 0, 0, :, 16]


def spread_loss(targets: Any, scores: Any) -> Any:
    gaps = ops.sum(targets * scores, -1, keepdims=True) - scores
    return ops.sum((1 - targets) * ops.square(ops.relu(0.2 - gaps)), -1)
