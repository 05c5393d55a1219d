"""The passes of `_route` in ordinary ops, from which TensorFlow takes second derivatives."""

from collections.abc import Callable, Sequence

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor, tensorflow
from keras_capsules.kernels._graph import Graph
from keras_capsules.kernels._updates import LEAST_DIVISOR, Formula, Parent


def passes(
    graph: Graph,
    formulas: Sequence[Formula],
    constants: np.ndarray,
    offsets: np.ndarray | None,
    *inputs: Tensor,
) -> list[Tensor]:
    """Tensors within are `(windows, slots or 1, tiles, parents, lanes)`, after any axis for h."""
    tf, (poses, matrices, weights, *activations) = tensorflow(), inputs
    matrices = tf.gather(matrices, graph.numbers)
    _, count, size, lanes = poses.shape
    poses = tf.reshape(poses, (-1, count, size // matrices.shape[2], matrices.shape[2], lanes))
    votes = tf.einsum("twsrml,sjmc->rcwstjl", tf.gather(poses, graph.children, axis=1), matrices)
    votes = tf.concat(tf.unstack(votes), 0)
    if offsets is not None:
        votes += np.moveaxis(offsets[graph.children], -1, 0)[..., None, None, None]
    active = 1.0
    if activations:
        active = tf.gather(tf.transpose(activations[0], (1, 0, 2)), graph.children)[..., None, :]

    given: list[Tensor] = []
    for formula, settings in zip(formulas, constants, strict=True):
        shares = graph.shares[..., None, None, None] * tf.ones_like(votes[0])
        if given and formula.gaussian:
            centre, square = tf.split(tf.stack(given[1:]), 2)
            shares = _softmax(graph, given[0] + tf.reduce_sum(square * (votes - centre) ** 2, 0))
        elif given:
            shares = _softmax(graph, tf.reduce_sum(tf.stack(given) * votes, 0))
        r = shares * active
        total, mass = tf.reduce_sum(r * votes, 2, True), tf.reduce_sum(r, 1, True)
        found = tf.unstack(total)
        if formula.gaussian:
            mean = total / tf.maximum(mass, LEAST_DIVISOR)
            errors = tf.reduce_sum(r * tf.square(votes - mean), 2, True)
            found = [mass, *tf.unstack(mean), *tf.unstack(errors)]
        own = tf.unstack(weights[..., None], axis=1)
        fixed = tf.unstack(settings.T[..., None, None, None, None])
        given = formula(ops, Parent(found, given, own, fixed, tf.reduce_sum(mass, 3, True)))
    return [tf.transpose(tf.concat(given, 1), (2, 0, 3, 1, 4))]


def _softmax(graph: Graph, logits: Tensor) -> Tensor:
    tf = tensorflow()

    def by_group(reduce: Callable[..., Tensor], x: Tensor) -> Tensor:
        return tf.gather(reduce(x, graph.group_of, graph.group_of.max() + 1), graph.group_of)

    peak = by_group(tf.math.unsorted_segment_max, tf.reduce_max(logits, 3, True))
    peak = tf.stop_gradient(tf.maximum(peak, 0) if graph.leaky else peak)
    weights = tf.exp(logits - peak)
    total = by_group(tf.math.unsorted_segment_sum, tf.reduce_sum(weights, 3, True))
    return weights / (total + tf.exp(-peak) if graph.leaky else total)
