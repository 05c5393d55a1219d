import keras
import numpy as np
import pytest
import reference
from helpers import (
    assert_close,
    build,
    compute,
    normal,
    numpy,
    randomize,
    tensorflow_only,
    value_and_gradients,
)

from keras_capsules import layers

# JAX compiles each case anew, which is slow, so it leaves some to the other backends.
skip_on_jax = pytest.mark.skipif(keras.config.backend() == "jax", reason="slow to compile")

LAMBDAS = [0.01 * (1 - 0.95 ** (t + 1)) for t in range(3)]
PUBLISHED = {"temperature": 1, "normalize_cost": False, "inverse_temperature": LAMBDAS}


def capsules(*shape, seed=0):
    x = normal(*shape, 17, seed=seed)
    x[..., 16] = 1 / (1 + np.exp(-x[..., 16]))
    return x


def expected_routing(layer, sample, pairs, shift=lambda child: 0):
    kernel, beta_u, beta_a = layer.get_weights()
    votes = {
        (child, parent): (sample[child][:16].reshape(4, 4) @ kernel[matrix]).ravel() + shift(child)
        for child, parent, matrix in pairs
    }
    published = not layer.routing.normalize_cost
    lambdas = LAMBDAS if published else [1 / 3, 2 / 3, 1]
    settings = (lambdas, 5e-4, 1 if published else 16, not published)
    return reference.em_routing(votes, sample[..., 16], beta_u, beta_a, *settings)


@pytest.mark.parametrize("algorithm", ["auto", "direct"])
@pytest.mark.parametrize("options", [PUBLISHED, {}])
def test_overlapping_windows_match_the_loop(options, algorithm):
    x = capsules(2, 8, 7, 5)  # the last row is in no window
    layer = layers.ConvMatrixCapsule(3, (3, 4), strides=(2, 1), algorithm=algorithm, **options)
    build(x, layer)
    randomize(layer)
    pairs = list(reference.window_pairs((8, 7), 5, (3, 4), (2, 1), 3))
    poses, present, expected = expected_routing(layer, x[1], pairs)
    assert_close(compute(layer, x)[1, ..., :16], reference.as_array(poses), 1e-4)
    assert_close(compute(layer, x)[1, ..., 16], reference.as_array(present))

    assignments, totals = compute(layer.couplings, x)[1], np.zeros((8, 7, 5))
    for child, parent, matrix in pairs:
        share = assignments[(*parent[:2], *matrix)]
        assert share == pytest.approx(expected[child, parent], abs=2e-4)
        totals[child] += share
    np.testing.assert_allclose(totals[:7], 1, rtol=1e-5)
    assert not totals[7].any()


@pytest.mark.parametrize("coordinates", [True, False])
def test_class_layer_matches_the_loop(coordinates):
    x = capsules(2, 3, 5, 6)
    layer = layers.ClassMatrixCapsule(7, coordinate_addition=coordinates, return_poses=True)
    build(x, layer)
    randomize(layer)

    def shift(child):
        return coordinates * np.array([(child[0] + 0.5) / 3, (child[1] + 0.5) / 5] + [0] * 14)

    pairs = [(i, (j,), (i[2], j)) for i in np.ndindex(3, 5, 6) for j in range(7)]
    poses, present, assignments = expected_routing(layer, x[1], pairs, shift)
    assert_close(compute(layer, x)[0][1], reference.as_array(present))
    assert_close(compute(layer, x)[1][1], reference.as_array(poses))
    assert_close(
        compute(layer.couplings, x)[1],
        np.reshape([assignments[p[:2]] for p in pairs], (3, 5, 6, 7)),
    )


def test_primary_layer_has_a_linear_pose_and_a_sigmoid_activation():
    x, layer = normal(2, 3, 5, 6), layers.PrimaryMatrixCapsule(4)
    build(x, layer)
    randomize(layer)
    kernel, bias = layer.get_weights()
    expected = (x @ kernel + bias).reshape(2, 3, 5, 4, 17)
    expected[..., 16] = 1 / (1 + np.exp(-expected[..., 16]))
    assert_close(compute(layer, x), expected)


@pytest.mark.parametrize(
    ("iterations", "convolutional"),
    [
        (1, True),
        (2, False),
        (3, True),
        pytest.param(4, False, marks=skip_on_jax),
        pytest.param(2, True, marks=skip_on_jax),
    ],
)
def test_hand_written_gradient_equals_the_automatic_one(iterations, convolutional):
    x = capsules(2, 6, 7, 3, seed=iterations)
    fast, plain = (
        layers.ConvMatrixCapsule(5, 3, strides=2, padding="same", **options)
        if convolutional
        else layers.ClassMatrixCapsule(5, **options)
        for options in (
            {"routing_iterations": iterations, "algorithm": a} for a in ("auto", "direct")
        )
    )
    build(x, fast, plain)
    randomize(fast)
    plain.set_weights(fast.get_weights())
    results = (value_and_gradients(layer, x, training=True) for layer in (fast, plain))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 5e-5)


@pytest.mark.parametrize(
    ("dtype", "iterations", "published"),
    [
        ("float32", 3, False),
        ("mixed_float16", 3, True),
        ("mixed_bfloat16", 3, False),
        pytest.param("float32", 3, True, marks=skip_on_jax),
        pytest.param("float32", 1, False, marks=skip_on_jax),
        pytest.param("float32", 5, True, marks=skip_on_jax),
        pytest.param("mixed_float16", 5, False, marks=skip_on_jax),
        pytest.param("mixed_float16", 2, False, marks=skip_on_jax),
        pytest.param("mixed_bfloat16", 4, True, marks=skip_on_jax),
    ],
)
def test_degenerate_input_stays_finite(dtype, iterations, published):
    ordinary = capsules(5, 4, 2)
    silent, huge = ordinary * ([1] * 16 + [0]), ordinary * ([1e30] * 16 + [1])
    x = np.stack([np.ones_like(ordinary), silent, 0 * ordinary, huge, np.abs(huge)]).astype(
        "float32"
    )
    options = {**PUBLISHED, "inverse_temperature": 0.01} if published else {}
    layer = layers.ConvMatrixCapsule(3, 3, routing_iterations=iterations, dtype=dtype, **options)
    build(x, layer)
    for kernel in (numpy(layer.kernel), np.ones(layer.kernel.shape)):  # the second: identical votes
        layer.kernel.assign(kernel)
        assert all(np.isfinite(a).all() for a in value_and_gradients(layer, x, training=True))


@pytest.mark.parametrize("xla", [False, tensorflow_only(True)])
@pytest.mark.parametrize("convolutional", [True, False])
def test_training_in_blocks_changes_no_value_or_gradient(convolutional, xla, monkeypatch):
    monkeypatch.setattr("keras_capsules.kernels._bridge.on_cpu", lambda: False)
    x = capsules(7, 5, 4, 3)
    kind, sizes = (
        (layers.ConvMatrixCapsule, (3,)) if convolutional else (layers.ClassMatrixCapsule, ())
    )
    layer = kind(5, *sizes, routing_iterations=2 if xla else 3)
    build(x, layer)
    randomize(layer)
    whole = value_and_gradients(layer, x, training=True)
    monkeypatch.setattr("keras_capsules.routing._mixture._BLOCKS_FROM_VALUES", 0)
    blocked = value_and_gradients(layer, x, xla=xla, training=True)
    for actual, expected in zip(blocked, whole, strict=True):
        assert_close(actual, expected, 5e-5)
