"""The equivariant layers against plain loops, and under rotations."""

import keras
import numpy as np
import pytest
from helpers import assert_close, build, compute, normal, numpy, randomize, value_and_gradients

from keras_capsules import layers, ops, routing

GROUPS = [(4, False), (8, False), (16, False), (4, True)]


def matrix(index, orientations):
    """Return a rotation of (right, up). The later ones first reflect in the horizontal axis."""
    reflected, step = divmod(index, orientations)
    cos, sin = (f(2 * np.pi * step / orientations) for f in (np.cos, np.sin))
    return np.array([[cos, -sin], [sin, cos]]) @ np.diag([1, -1 if reflected else 1])


def functions_at(point, size):
    radius, angle = np.hypot(*point), np.arctan2(point[1], point[0])
    functions = [np.exp(-(radius**2) / 0.72)]
    for ring in range(1, size // 2 + 1):
        bump = np.exp(-((radius - ring) ** 2) / 0.72) * (radius > 1e-9)
        waves = (f(m * angle) for m in range(1, min(ring + 1, 3) + 1) for f in (np.cos, np.sin))
        functions += [bump, *(bump * wave for wave in waves)]
    return functions


def convolved(x, weights, size, orientations, count):
    """Convolve one sample, `(height, width, inputs, channels)`, without padding."""
    rotations, reach = [matrix(k, orientations) for k in range(count)], size // 2
    offsets = [(down, right) for down in range(size) for right in range(size)]
    basis = np.array(
        [[functions_at(t.T @ (r - reach, reach - d), size) for d, r in offsets] for t in rotations]
    )
    basis /= np.sqrt(np.square(basis).sum(axis=1).mean(axis=0))
    y = np.zeros((len(x) - 2 * reach, x.shape[1] - 2 * reach, count, weights.shape[-1]))
    for row, column, k, source in np.ndindex(*y.shape[:3], x.shape[2]):
        seen = (
            n for n in range(count) if np.allclose(rotations[k] @ rotations[n], rotations[source])
        )
        filters = weights[:, next(seen) if x.shape[2] > 1 else 0]
        window = x[row : row + size, column : column + size, source].reshape(size * size, -1)
        y[row, column, k] += np.einsum("pc,pf,fco->o", window, basis[k], filters)
    return y


@pytest.mark.parametrize(("orientations", "mirror"), [(8, False), (4, True)])
@pytest.mark.parametrize("of_image", [True, False])
def test_convolution_matches_the_loop(orientations, mirror, of_image):
    layer = layers.EquivariantConv(2, 5, orientations=orientations, mirror=mirror)
    x = normal(1, 7, 6, *([] if of_image else [8]), 3)
    build(x, layer)
    randomize(layer)
    sample, border = x[0].reshape(7, 6, -1, 3), ((2, 2), (2, 2), (0, 0), (0, 0))
    fill = sample.mean(axis=(0, 1)) if of_image else 0
    padded = np.pad(sample - fill, border) + fill
    expected = convolved(padded, numpy(layer.kernel), 5, orientations, 8) + numpy(layer.bias)
    assert_close(compute(layer, x)[0], expected, 1e-4)


def test_a_stride_averages_features_about_the_same_centre():
    x = normal(2, 5, 6, 4, 3)
    strided, plain = (layers.EquivariantConv(7, 3, orientations=4, strides=n) for n in (2, 1))
    halved, padded = (
        np.zeros((2, 3, 3, 4, 3), "float32"),
        np.pad(x, [(0, 0), (1, 1), *[(0, 0)] * 3]),
    )
    for row, column in np.ndindex(3, 3):
        window = padded[:, 2 * row : 2 * row + 3, 2 * column : 2 * column + 2]
        halved[:, row, column] = window.mean(axis=(1, 2))
    build(x, strided)
    build(halved, plain)
    plain.set_weights(strided.get_weights())
    assert_close(compute(strided, x), compute(plain, halved))


def test_the_convolution_for_training_is_the_plain_one():
    layer, x = layers.EquivariantConv(16, 3, orientations=4), normal(2, 14, 18, 4, 12)
    fast, plain = (value_and_gradients(layer, x, training=whether) for whether in (True, False))
    for actual, expected in zip(fast, plain, strict=True):
        assert_close(actual, expected, 1e-4)


def pose_matrix(index, orientations, frequencies):
    result = np.eye(2 * len(frequencies) + 1)
    reflected, step = divmod(index, orientations)
    for pair, m in enumerate(frequencies):
        rows = slice(2 * pair, 2 * pair + 2)
        if m:
            result[rows, rows] = matrix(
                m * step % orientations + reflected * orientations, orientations
            )
    return result


@pytest.mark.parametrize(("orientations", "mirror"), [(8, False), (4, True)])
def test_votes_are_rotated_by_the_childs_orientation(orientations, mirror):
    layer, x = layers.EquivariantCapsule(6, 7, mirror=mirror), normal(1, 2, 3, 8, 4, 5)
    build(x, layer)
    actual, votes = compute(layer, x), np.zeros((2, 3, 8, 4, 6, 7), "float32")
    for row, column, k, kind, parent in np.ndindex(votes.shape[:-1]):
        vote = x[0, row, column, k, kind] @ numpy(layer.kernel)[kind, parent]
        vote[:2] *= 4  # the angle's head start
        votes[row, column, k, kind, parent] = pose_matrix(k, orientations, (1, 0, 2)) @ vote
    assert_close(actual, numpy(ops.dynamic_routing(votes.reshape(1, -1, 6, 7))))


ROUTINGS = {
    "dynamic": lambda: routing.Dynamic(sharpness=1.0, anneal=False),
    "prior": lambda: routing.Dynamic(learn_prior=True, leaky=True),
    "attention": routing.SelfAttention,
}


@pytest.mark.parametrize("name", ROUTINGS)
def test_the_fast_routing_is_the_plain_one(name):
    x = normal(9, 2, 3, 4, 5, 8)
    fast, plain = (
        layers.EquivariantCapsule(7, 16, routing=ROUTINGS[name](), algorithm=algorithm)
        for algorithm in ("auto", "direct")
    )
    build(x, fast, plain)
    randomize(fast)
    plain.set_weights(fast.get_weights())
    results = (value_and_gradients(layer, x, training=True) for layer in (fast, plain))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-4)


class Mean(routing.Routing):
    def call(self, votes):
        return keras.ops.mean(votes, axis=1)


def network(shape, orientations, mirror, route):
    options = {"orientations": orientations, "mirror": mirror, "strides": 2, "activation": "tanh"}
    stack = [layers.EquivariantConv(2, 5, **options), layers.EquivariantConv(3, 3, **options)]
    head = layers.EquivariantCapsule(5, 6, mirror=mirror, routing=route)
    return keras.Sequential([keras.Input(shape), *stack, head])


@pytest.mark.parametrize(
    ("sides", "group", "route"),
    list(
        zip([(9, 9), (12, 12), (10, 7), (6, 11)], GROUPS, [*ROUTINGS.values(), Mean], strict=True)
    ),
)
def test_poses_rotate_with_the_image(sides, group, route):
    x = normal(2, *sides, 3)
    upright, sideways = (network((*s, 3), *group, route()) for s in (sides, sides[::-1]))
    randomize(upright)
    sideways.set_weights(upright.get_weights())
    poses, rotated = compute(upright, x), compute(sideways, np.rot90(x, 1, (1, 2)).copy())
    assert_close(rotated, poses @ pose_matrix(1, 4, (1, 0, 2))[:6, :6].T, 1e-4)
    mirrored = compute(upright, x[:, ::-1].copy())
    gap = np.abs(mirrored - poses * [1, -1, 1, 1, 1, -1]).max() / np.abs(poses).max()
    assert gap < 1e-4 if group[1] else gap > 1e-2


def test_the_angle_comes_from_the_first_two_numbers_of_a_pose():
    poses = np.array([[0, 3, 4], [-1, -1, 0], [1, -1e-3, 0], [0, 0, 1], [0, 0, 0]], "float32")
    degrees, certainty = numpy(ops.pose_angles(poses))
    np.testing.assert_allclose(degrees, [90, 225, 359.943, 0, 0], atol=1e-3)
    np.testing.assert_allclose(certainty, [0.6, 1, 1, 0, 0], atol=1e-5)


class WithGains(Mean):
    def build(self, votes_shape):
        self.gains = self.add_weight(shape=votes_shape[3:], initializer="ones")

    def call(self, votes):
        return super().call(votes) * self.gains


class ByChild(Mean):
    def build(self, votes_shape):
        self.shares = self.add_weight(shape=(votes_shape[1], 1, 1), initializer="ones")

    def call(self, votes):
        return super().call(votes * self.shares)


@pytest.mark.parametrize(
    "route", [routing.InvertedAttention, routing.EM, routing.VariationalBayes, WithGains, ByChild]
)
def test_a_routing_that_is_not_equivariant_is_refused(route):
    with pytest.raises(ValueError, match=rf"{route.__name__} cannot route .*routing\.Dynamic"):
        layers.EquivariantCapsule(3, 4, routing=route())


def reflected_features():
    return layers.EquivariantConv(2, 3, orientations=4, mirror=True)(keras.Input((5, 5, 1)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: layers.EquivariantConv(2, 4), "must be odd"),
        (lambda: layers.EquivariantConv(2, 3, orientations=6), "one of 4, 8, 16"),
        (lambda: layers.EquivariantConv(2, 1, strides=2), "at least 3"),
        (lambda: layers.EquivariantConv(2, 3)(keras.Input((5, 5, 4, 2))), "same `orientations`"),
        (lambda: layers.EquivariantConv(2, 3)(keras.Input((None, 5, 2))), "fixed size"),
        (lambda: layers.EquivariantConv(2, 3)(reflected_features()), "Give both the same"),
        (lambda: layers.EquivariantCapsule(2, 4)(reflected_features()), "Give both the same"),
        (lambda: layers.EquivariantCapsule(2, 4)(keras.Input((5, 5, 3, 4))), "EquivariantConv"),
        (lambda: layers.EquivariantCapsule(2, 1), "`capsule_dim`.*at least 2"),
    ],
)
def test_errors_name_the_mistake(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
