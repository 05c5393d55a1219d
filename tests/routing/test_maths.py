"""Sharpness, attention and variational Bayes against plain loops, with overlapping windows."""

import keras
import numpy as np
import pytest
import reference
from helpers import assert_close, build, compute, normal, numpy, randomize, value_and_gradients

from keras_capsules import layers, ops, routing

GRID, TYPES, PARENTS, WINDOW = (5, 3), 2, 3, {"kernel_size": (3, 2), "strides": (2, 1)}
PAIRS = list(reference.window_pairs(GRID, TYPES, *WINDOW.values(), PARENTS))


def vector_votes(sample, kernel):
    return {(child, parent): sample[child] @ kernel[matrix] for child, parent, matrix in PAIRS}


def matrix_votes(sample, kernel):
    return {(c, p): (sample[c][:16].reshape(4, 4) @ kernel[m]).ravel() for c, p, m in PAIRS}


def self_attention(x, kernel, bias):
    by_pair = {(child, parent): bias[matrix] for child, parent, matrix in PAIRS}
    results = [reference.self_attention_routing(vector_votes(s, kernel), by_pair) for s in x]
    return np.stack([reference.as_array(poses) for poses, _ in results]), results[-1][1]


def sharp(x, kernel):
    results = [reference.dynamic_routing(vector_votes(s, kernel), sharpness=0.7) for s in x]
    return np.stack([reference.as_array(poses) for poses, _ in results]), results[-1][1]


def inverted(x, kernel, gain, offset):
    votes = matrix_votes if x.shape[-1] == 17 else vector_votes
    results = [reference.inverted_attention_routing(votes(s, kernel), gain, offset, 3) for s in x]
    poses = np.stack([reference.as_array(poses) for poses, _ in results])
    ones = np.ones_like(poses[..., : x.shape[-1] == 17])
    return np.concatenate([poses, ones], -1), results[-1][1]


def variational(x, kernel, beta_u, beta_a):
    results = [
        reference.variational_bayes_routing(matrix_votes(s, kernel), s[..., 16], 3) for s in x
    ]
    means, costs = (np.stack([reference.as_array(each[k]) for each in results]) for k in (0, 1))

    def normalized(values):  # for each type
        axes = (0, 1, 2, 4)
        centred = values - values.mean(axes, keepdims=True)
        return centred / np.sqrt(values.var(axes, keepdims=True) + 1e-5)

    active = 1 / (1 + np.exp(-normalized((beta_a - beta_u - costs)[..., None])))
    return np.concatenate([normalized(means), active], -1), results[-1][2]


CASES = {
    "sharp": (lambda: routing.Dynamic(sharpness=0.7, anneal=False), False, sharp),
    "self-attention": (routing.SelfAttention, False, self_attention),
    "inverted vectors": (lambda: routing.InvertedAttention(iterations=3), False, inverted),
    "inverted matrices": (lambda: routing.InvertedAttention(iterations=3), True, inverted),
    "variational": (routing.VariationalBayes, True, variational),
}


def layer_and_input(name, **options):
    make, matrices, _ = CASES[name]
    x = 0.5 * normal(4, *GRID, TYPES, 17 if matrices else 6)
    if matrices:
        x[..., 16] = 1 / (1 + np.exp(-4 * x[..., 16]))
    kind, sizes = (layers.ConvMatrixCapsule, ()) if matrices else (layers.ConvCapsule, (7,))
    layer = kind(PARENTS, *sizes, **WINDOW, routing=make(), **options)
    build(x, layer)
    randomize(layer)
    return layer, x


@pytest.mark.parametrize("algorithm", ["auto", "direct"])
@pytest.mark.parametrize("name", CASES)
def test_values_couplings_and_gradients_match_the_loop(name, algorithm):
    (layer, x), loop = layer_and_input(name, algorithm=algorithm), CASES[name][2]
    point = [np.asarray(a, "float64") for a in (x, *layer.trainable_weights)]
    y, *gradients = value_and_gradients(layer, x, training=True)
    expected, shares = loop(*point)
    assert_close(y, expected, 1e-4)
    couplings = compute(layer.couplings, x)[-1]
    assert couplings.max() > 1.5 / PARENTS
    for child, parent, matrix in PAIRS:
        assert couplings[(*parent[:-1], *matrix)] == pytest.approx(shares[child, parent], abs=1e-4)

    projection = normal(*y.shape, seed=9)  # that of `value_and_gradients`
    for index, gradient in enumerate(gradients):
        step = 1e-6 * normal(*gradient.shape, seed=index).astype("float64")
        moved = ([*point[:index], point[index] + s, *point[index + 1 :]] for s in (step, -step))
        up, down = (np.sum(loop(*each)[0] * projection) for each in moved)
        slope = np.sum(gradient * step) * 1e6
        assert slope == pytest.approx((up - down) * 5e5, rel=2e-3, abs=1e-3)


@pytest.mark.parametrize("algorithm", ["auto", "direct"])
@pytest.mark.parametrize("name", CASES)
def test_degenerate_input_stays_finite(name, algorithm):
    layer, x = layer_and_input(name, algorithm=algorithm)
    last = np.arange(x.shape[-1]) == 16
    x = np.stack([np.ones_like(x[0]), x[1] * ~last, 0 * x[2], x[3] * np.where(last, 1, 1e30)])
    for batch in (x, x[[2] * 4], x[[3] * 4]):
        results = value_and_gradients(layer, batch.astype("float32"), training=True)
        assert all(np.isfinite(result).all() for result in results)


def test_with_a_sharpness_the_couplings_do_not_depend_on_the_number_of_children():
    few = 0.2 * normal(2, 6, 3, 5)
    many = np.repeat(few, 50, axis=1) / 50  # the same sums

    def couplings(votes, sharpness):
        return numpy(ops.dynamic_routing(votes, sharpness=sharpness, return_couplings=True)[1])

    assert_close(couplings(many, 2)[:, ::50], couplings(few, 2))
    assert np.ptp(couplings(many, None)) < np.ptp(couplings(few, None)) / 30


def test_a_sharpness_does_not_count_padding():
    layer, x = (
        layers.SharedCapsule(3, 5, num_shared_matrices=1, sharpness=2, anneal=False),
        normal(4, 9, 4),
    )
    layer(keras.Input((None, 4)))
    mask = np.tile(np.arange(9) < 5, (4, 1))
    assert_close(layer(x, mask=mask), numpy(layer(x[:, :5])))


def test_bayes_uses_the_statistics_of_training_in_inference():
    layer, x = layer_and_input("variational")
    for weight, start in zip(layer.non_trainable_weights, (0, 1, 0, 1), strict=True):
        weight.assign(np.full(weight.shape, start, "float32"))
    means = np.stack(
        [
            reference.as_array(reference.variational_bayes_routing(votes, s[..., 16], 3)[0])
            for s in x
            for votes in [matrix_votes(s, layer.get_weights()[0])]
        ]
    )
    assert_close(compute(layer, x)[..., :16], means, 1e-4)
    layer(x, training=True)
    assert_close(layer.routing.pose_norm.moving_mean, 0.1 * means.mean((0, 1, 2, 4)), 1e-3)


@pytest.mark.parametrize(
    "call",
    [
        lambda votes: ops.self_attention_routing(votes),
        lambda votes: ops.inverted_attention_routing(votes, np.ones(5), np.zeros(5)),
        lambda votes: ops.variational_bayes_routing(votes, np.ones((2, 7))),
    ],
)
def test_votes_of_another_rank_are_refused(call):
    with pytest.raises(ValueError, match=r"\(batch, children, parents, dim\)"):
        call(keras.ops.ones((2, 7, 5)))
