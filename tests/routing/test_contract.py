"""What every routing gets in every layer whose capsules it can read."""

import json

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
    value_and_gradients,
)
from own_code import Mean, Weighted

from keras_capsules import layers, ops, routing

VECTOR = {
    "dense": lambda **k: layers.DenseCapsule(3, 7, **k),
    "shared": lambda **k: layers.SharedCapsule(3, 7, num_shared_matrices=4, **k),
    "per_type": lambda **k: layers.SharedCapsule(3, 7, num_shared_matrices=4, per_type=True, **k),
    "conv": lambda **k: layers.ConvCapsule(3, 7, 3, strides=(2, 1), **k),
    # Its default matrices are so long here that attention turns the input's last bit into 1e-4.
    "transposed": lambda **k: layers.ConvCapsuleTranspose(
        3, 7, (4, 3), strides=(2, 1), kernel_initializer="he_normal", **k
    ),
}
MATRIX = {
    "conv_matrix": lambda **k: layers.ConvMatrixCapsule(3, 3, strides=(2, 1), **k),
    "class_matrix": lambda **k: layers.ClassMatrixCapsule(3, **k),
}
LAYERS = VECTOR | MATRIX
ROUTINGS = {
    "Dynamic": (
        lambda: routing.Dynamic(
            iterations=2, leaky=True, learn_prior=True, sharpness=90, use_bias=True
        ),
        VECTOR,
    ),
    "EM": (lambda: routing.EM(iterations=2, temperature=8), MATRIX),
    "SelfAttention": (lambda: routing.SelfAttention(activation="squash"), VECTOR),
    "InvertedAttention": (
        lambda: routing.InvertedAttention(iterations=3),
        [*VECTOR, "conv_matrix"],
    ),
    "VariationalBayes": (lambda: routing.VariationalBayes(iterations=2), MATRIX),
    "Mean": (Mean, VECTOR),
    "Weighted": (lambda: Weighted(gain=0.5), LAYERS),
}
PAIRS = [(name, layer) for name, (_, suited) in ROUTINGS.items() for layer in suited]


def capsules(layer):
    if layer in VECTOR:
        return normal(8, 5, 6, 2, 4)
    x = normal(8, 5, 6, 2, 17)
    x[..., 16] = 1 / (1 + np.exp(-x[..., 16]))
    return x


def test_every_built_in_routing_has_a_case():
    assert set(routing.__all__) - {"Routing", "Votes"} == set(ROUTINGS) - {"Mean", "Weighted"}


@pytest.mark.parametrize(("name", "kind"), PAIRS)
def test_the_fast_form_equals_the_plain_one_and_the_config_rebuilds_it(name, kind):
    x, fast = capsules(kind), LAYERS[kind](routing=ROUTINGS[name][0]())
    config = json.loads(json.dumps(fast.get_config()))
    plain = type(fast).from_config({**config, "algorithm": "direct"})
    build(x, fast, plain)
    randomize(fast)
    plain.set_weights(fast.get_weights())
    training = name != "VariationalBayes"  # whose batch statistics would cancel two gradients
    results = [value_and_gradients(layer, x, training=training) for layer in (fast, plain)]
    assert len(results[0]) == 3 + len(fast.routing.trainable_weights)
    for actual, expected in zip(*results, strict=True):
        assert np.abs(expected).max() > 0
        assert_close(actual, expected, 5e-5)


@pytest.mark.parametrize(
    ("name", "kind"), [pair for pair in PAIRS if pair[0] not in ("Dynamic", "EM", "Mean")]
)
def test_routings_compute_in_float32_under_mixed_precision(name, kind):
    x, exact = capsules(kind), LAYERS[kind](routing=ROUTINGS[name][0]())
    keras.config.set_dtype_policy("mixed_bfloat16")
    mixed = LAYERS[kind](routing=ROUTINGS[name][0]())
    build(x, exact, mixed)
    mixed.set_weights(exact.get_weights())
    assert_close(compute(mixed.couplings, x), compute(exact.couplings, x))
    assert_close(compute(mixed, x), compute(exact, x), 2**-8)


@pytest.mark.parametrize(
    ("name", "kind"), [(n, k) for n in ROUTINGS for k in LAYERS if (n, k) not in PAIRS]
)
def test_other_pairings_are_refused_when_the_layer_is_built(name, kind):
    layer = LAYERS[kind](routing=ROUTINGS[name][0]())
    with pytest.raises(ValueError, match=f"{name} cannot route in {type(layer).__name__}"):
        build(capsules(kind), layer)


def pairs_of(layer, kind):
    """Return each child with its parent and their matrix."""
    if kind == "conv":
        return list(reference.window_pairs((5, 6), 2, (3, 3), (2, 1), 3))
    if kind == "dense":
        matrices = np.arange(60).reshape(5, 6, 2)
    else:
        regions = layer.regions[..., None]
        matrices = regions * 2 + np.arange(2) if layer.per_type else regions.repeat(2, -1)
    return [(i, (j,), (matrices[i], j)) for i in np.ndindex(5, 6, 2) for j in range(3)]


@pytest.mark.parametrize("kind", [kind for kind in VECTOR if kind != "transposed"])
def test_custom_routings_match_the_loop(kind):
    x = capsules(kind)
    mean, weighted = (LAYERS[kind](routing=r) for r in (Mean(), Weighted(gain=0.5)))
    build(x, mean, weighted)
    randomize(weighted)
    mean.kernel.assign(weighted.kernel)
    kernel, preference = weighted.get_weights()
    pairs = pairs_of(weighted, kind)
    votes = {(child, parent): x[1][child] @ kernel[matrix] for child, parent, matrix in pairs}
    shares = reference.softmax_over_parents(
        {(c, p): 0.5 * votes[c, p][0] + preference[matrix] for c, p, matrix in pairs}
    )
    means, sums = {}, {}
    for parent in {parent for _, parent in votes}:
        pairs_of_parent = [pair for pair in votes if pair[1] == parent]
        means[parent] = reference.squash(np.mean([votes[pair] for pair in pairs_of_parent], axis=0))
        sums[parent] = reference.squash(sum(shares[pair] * votes[pair] for pair in pairs_of_parent))
    assert_close(compute(mean, x)[1], reference.as_array(means))
    assert_close(compute(weighted, x)[1], reference.as_array(sums))
    couplings = compute(weighted.couplings, x)[1]
    for child, parent, matrix in pairs:
        index = (*parent[:-1], *matrix) if kind == "conv" else (*child, *parent)
        assert couplings[index] == pytest.approx(shares[child, parent], abs=1e-5)


def test_the_shorthand_arguments_are_the_default_routings():
    dense = layers.DenseCapsule(3, 4, routing_iterations=2, activation="e_squash", leaky=True)
    assert isinstance(dense.routing, routing.Dynamic)
    assert (dense.routing.iterations, dense.routing.activation) == (2, "e_squash")
    dense.routing.iterations = 1
    assert dense.routing.iterations == dense.get_config()["routing_iterations"] == 1
    matrix = layers.ClassMatrixCapsule(3, temperature=4)
    build(capsules("class_matrix"), matrix)
    assert (type(matrix.routing), matrix.routing.temperature) == (routing.EM, 4)
    assert [w.name for w in matrix.weights] == ["kernel", "beta_u", "beta_a"]


def test_layers_do_not_share_a_routing():
    shared = Weighted(gain=0.5)
    first, second = (layers.DenseCapsule(n, 4, routing=shared) for n in (3, 5))
    build(normal(2, 6, 4), first, second)
    assert first.routing is shared
    assert (second.routing.gain, tuple(second.routing.preference.shape)) == (0.5, (6, 5))


def test_a_frozen_layer_freezes_its_routing():
    layer = layers.DenseCapsule(3, 4, learn_prior=True, trainable=False)
    assert not keras.Sequential([keras.Input((6, 4)), layer]).trainable_weights


def test_a_subclass_that_changes_the_maths_is_not_bypassed_by_the_fast_form():
    class Doubled(routing.Dynamic):
        def __init__(self, *, factor, **kwargs):
            super().__init__(**kwargs)
            self.factor = factor

        def call(self, votes):
            return super().call(self.factor * votes)

    x, default = capsules("dense"), layers.DenseCapsule(3, 7)
    doubled = layers.DenseCapsule(3, 7, routing=Doubled(factor=2.0))
    build(x, default, doubled)
    doubled.set_weights(default.get_weights())
    assert_close(compute(doubled, x), compute(default, 2 * x))
    assert Doubled.from_config(doubled.routing.get_config()).factor == 2
    with pytest.raises(NotImplementedError, match="Doubled does not tell its couplings"):
        doubled.couplings(x)


def test_a_custom_fast_form_gets_the_groups():
    class Sum(routing.Routing):
        def call(self, votes):
            return keras.ops.sum(votes, axis=1)

        def fast_call(self, votes, training=False):
            self.used = True
            return keras.ops.einsum("bgmi,gjid->bjd", votes.groups(), votes.kernel)

    for kind in ("dense", "shared", "per_type"):
        x = capsules(kind)
        fast, plain = (LAYERS[kind](routing=Sum(), algorithm=a) for a in ("auto", "direct"))
        build(x, fast, plain)
        plain.set_weights(fast.get_weights())
        assert_close(fast(x), numpy(plain(x)))
        assert [hasattr(layer.routing, "used") for layer in (fast, plain)] == [True, False]


def test_a_routing_gets_the_mask_and_the_training_flag_on_any_length():
    class MaskedMean(routing.Routing):
        def call(self, votes, mask=None, training=False):
            count = 1.0 if mask is None else keras.ops.sum(keras.ops.cast(mask, "float32"), 1)
            mean = keras.ops.sum(votes, axis=1) / keras.ops.reshape(count, (-1, 1, 1))
            return -mean if training else mean

    layer = layers.SharedCapsule(3, 5, num_shared_matrices=1, routing=MaskedMean())
    layer(keras.Input((None, 4)))
    x, mask = normal(2, 6, 4), np.arange(6) < np.array([[2], [6]])
    expected = np.einsum("d,jde->je", x[0, :2].mean(axis=0), numpy(layer.kernel)[0])
    assert_close(layer(x, mask=mask)[0], expected)
    assert_close(layer(x[:, :4], mask=mask[:, :4], training=True)[0], -expected)


def test_routings_work_alone_on_votes(tmp_path):
    votes = keras.Input((7, 3, 5))
    model = keras.Model(votes, routing.Dynamic(learn_prior=True)(votes))
    randomize(model)
    model.save(tmp_path / "model.keras")
    x = normal(2, 7, 3, 5)
    expected = numpy(ops.dynamic_routing(x, prior=model.get_weights()[0]))
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(x), expected)


class WrongAxis(routing.Routing):
    def call(self, votes):
        return keras.ops.mean(votes, axis=2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: layers.DenseCapsule(3, 4, routing=Mean), r"such as Mean\(\)"),
        (lambda: layers.DenseCapsule(3, 4, routing="em"), "must be a routing object"),
        (
            lambda: layers.DenseCapsule(3, 4, routing=Mean(), routing_iterations=2),
            r"`routing_iterations` is shorthand.*Dynamic\(iterations=",
        ),
        (
            lambda: layers.ClassMatrixCapsule(3, routing=routing.EM(), temperature=2),
            "`temperature` is shorthand",
        ),
        (
            lambda: layers.DenseCapsule(3, 4, routing=WrongAxis())(keras.Input((6, 5))),
            r"must return \(None, 3, 4\).*returned \(None, 6, 4\)",
        ),
        (lambda: routing.Dynamic(routing_iterations=2), "Did you mean `iterations`"),
        (lambda: routing.EM(iterations=0), "`iterations` must be"),
    ],
)
def test_errors_name_the_mistake(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
