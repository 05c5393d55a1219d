"""DeepCaps and its 3-D routing. What it shares with other networks is in `test_later_models.py`."""

import numpy as np
import pytest
import reference
from helpers import assert_close, build, compute, normal, numpy, randomize

import keras_capsules as kc
from keras_capsules import layers


def routing_3d(children, kernel, bias, strides, iterations):
    """Routing over all parents of the grid at once, for one sample and without padding."""
    taps, types, dim = kernel.shape[:-2], *bias.shape
    grid = [(n - k) // s + 1 for n, k, s in zip(children.shape, taps, strides, strict=False)]
    votes = np.zeros((children.shape[-2], *grid, types, dim))
    for child, *position in np.ndindex(votes.shape[:-2]):
        for tap in np.ndindex(taps):
            cell = tuple(p * s + t for p, s, t in zip(position, strides, tap, strict=True))
            votes[child, *position] += (children[cell][child] @ kernel[tap]).reshape(types, dim)
    logits, parents = np.zeros(votes.shape[:-1]), np.zeros(votes.shape[1:])
    for _ in range(iterations):
        couplings = np.array([np.exp(x) / np.exp(x).sum() for x in logits])
        for parent in np.ndindex(parents.shape[:-1]):
            total = couplings[:, *parent] @ votes[:, *parent] + bias[parent[-1]]
            parents[parent] = reference.squash(total)
            logits[:, *parent] += votes[:, *parent] @ parents[parent]
    return parents


@pytest.mark.parametrize(
    ("grid", "taps", "strides"), [((9, 8), (3, 2), (2, 1)), ((9,), (3,), (1,))]
)
def test_3d_routing_matches_the_loop(grid, taps, strides):
    x, layer = normal(2, *grid, 5, 6), layers.ConvCapsule3D(3, 10, taps, strides=strides)
    build(x, layer)
    randomize(layer)
    weights = numpy(layer.kernel), numpy(layer.bias).reshape(3, 10)
    expected, unrouted = (routing_3d(x[1], *weights, strides, count) for count in (3, 1))
    assert np.abs(expected - unrouted).max() > 0.1
    assert_close(compute(layer, x)[1], expected, 1e-4)


def test_the_bias_of_dynamic_routing_is_added_before_the_squash():
    votes, bias = normal(2, 7, 3, 5), normal(3, 5)
    parents = numpy(kc.ops.dynamic_routing(votes, iterations=1, bias=bias))
    for j in range(3):
        assert_close(parents[1, j], reference.squash(votes[1, :, j].sum(0) / 3 + bias[j]))


def test_capsules_neither_vanish_nor_saturate_in_a_new_network():
    model = kc.DeepCaps((32, 32, 3), 10, num_types=8, reconstruction_weight=0)
    images = np.random.default_rng(0).uniform(0, 255, (8, 32, 32, 3)).astype("float32")
    assert 0.02 < numpy(model(images, training=True)).mean() < 0.5


@pytest.mark.parametrize("shape", [(9, 14, 3), (21, 2), (5, 9, 6, 1)])
def test_the_decoder_does_not_know_the_class(shape):
    model = kc.DeepCaps(shape, 3, num_types=1, class_dim=4)
    first, last = np.zeros((2, 1, 3, 4), "float32")
    first[0, 0] = last[0, 2] = [0.5, -0.2, 0.1, 0.7]
    image = numpy(model.decode(first))
    assert image.shape == (1, *shape)
    assert image.std() > 0
    np.testing.assert_array_equal(numpy(model.decode(last)), image)
