"""Deep stacks: the normalisation that lets them learn, and the warning where it is off."""

import warnings

import keras
import numpy as np
import pytest
from helpers import assert_close, build, compute, needs_tensorflow, normal, numpy, separable

import keras_capsules as kc
from keras_capsules import layers, losses

X, Y = separable(32, (6, 5, 1), 3)


def stack(depth, normalised, **options):
    parts = [layers.PrimaryCapsule(2, 4, 3)]
    for index in range(depth):
        parts += [layers.CapsuleNormalization()] if normalised else []
        parts.append(layers.DenseCapsule(3 if index == depth - 1 else 6, 4, **options))
    return parts


def sequential(routed, shape=X.shape[1:]):
    scaling = keras.layers.Rescaling(1 / 255)
    model = keras.Sequential([keras.Input(shape), scaling, *routed, layers.CapsuleLength()])
    model.compile("adam", losses.MarginLoss(), metrics=["accuracy"])
    return model


@pytest.mark.parametrize("scale", [1e-4, 1, 1e30])
def test_normalisation_matches_the_loop(scale):
    x = normal(2, 3, 5, 4, 6) * np.float32(scale)
    x[1] /= 7
    for sample, result in zip(x, compute(layers.CapsuleNormalization(), x), strict=True):
        squares = [np.sum(sample[i].astype("float64") ** 2) for i in np.ndindex(3, 5, 4)]
        assert_close(result, sample / np.sqrt(np.mean(squares)))


def test_normalisation_counts_no_padding():
    x, layer = normal(2, 5, 3, 4), layers.CapsuleNormalization()
    expected = np.pad(numpy(layer(x[:, :2])), [(0, 0), (0, 3), (0, 0), (0, 0)])
    x[:, 2:] = np.nan
    assert_close(layer(x, mask=np.array([[1, 1, 0, 0, 0]] * 2, bool)), expected)


def test_normalisation_refuses_matrix_capsules():
    with pytest.raises(ValueError, match="is for vector capsules"):
        layers.CapsuleNormalization()(layers.PrimaryMatrixCapsule(2)(keras.Input((3, 4, 5))))


def test_only_a_layer_after_a_normalisation_starts_with_smaller_matrices():
    x, (default, after) = keras.Input((40, 8)), (layers.DenseCapsule(10, 16) for _ in range(2))
    default(x), after(layers.CapsuleNormalization()(x))
    assert numpy(default.kernel).std() == pytest.approx(0.4 * 10 / (40 * 16) ** 0.5, rel=0.02)
    assert numpy(after.kernel).std() == pytest.approx(0.3 * numpy(default.kernel).std(), rel=0.02)


PARTS = {
    "d": lambda: layers.DenseCapsule(3, 4),
    "s": lambda: layers.SharedCapsule(3, 4, num_shared_matrices=1),
    "c": lambda: layers.ConvCapsule(3, 4, 2),
    "i": lambda: layers.DenseCapsule(3, 4, routing=kc.routing.InvertedAttention()),
    "n": layers.CapsuleNormalization,
    "-": lambda: keras.layers.Dropout(0.1),
}


class Subclassed(keras.Model):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts

    def call(self, x):
        for part in self.parts:
            x = part(x)
        return x


@pytest.mark.parametrize("kind", [keras.Sequential, Subclassed])
@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("d", [False]),
        ("d-sd", [False, True, True]),
        ("cd", [False, False]),
        ("idd", [False, False, True]),
        ("ccd", [False, False, True]),
        ("ndn-d", [False, False]),
    ],
)
def test_a_layer_normalises_children_that_earlier_layers_have_shrunk(kind, letters, expected):
    parts = [PARTS[letter]() for letter in letters]
    kind(parts)(normal(2, 5, 4, 3, 6))
    assert [part.normalize for part in parts if hasattr(part, "routing")] == expected


def test_the_normalize_argument_equals_the_normalisation_layer_also_under_a_mask():
    x, mask = normal(2, 5, 3, 4), np.array([[1, 1, 0, 0, 0], [1, 1, 1, 1, 0]], bool)
    built_in, plain = layers.DenseCapsule(6, 7, normalize=True), layers.DenseCapsule(6, 7)
    build(x, built_in, plain)
    plain.kernel.assign(built_in.kernel)
    expected = plain(layers.CapsuleNormalization()(x, mask=mask), mask=mask)
    assert_close(built_in(x, mask=mask), numpy(expected))


@pytest.mark.eager
def test_a_stack_survives_saving(tmp_path):
    model = sequential(stack(3, False))
    model.fit(X, Y, verbose=0)
    model.save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    rebuilt = sequential(stack(3, False))
    rebuilt.optimizer.build(rebuilt.trainable_variables)
    rebuilt.load_weights(tmp_path / "m.weights.h5")
    assert compute(model, X).mean() > 1e-3
    for copy in (rebuilt, keras.saving.load_model(tmp_path / "m.keras")):
        assert_close(compute(copy, X), compute(model, X))


def test_a_vanished_stack_warns_once_and_a_normalised_one_does_not():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for normalised in (True, False):
            model = sequential(stack(4, normalised, routing_iterations=1, normalize=False))
            model.run_eagerly = normalised and keras.config.backend() != "jax"
            model.fit(X, Y, batch_size=16, verbose=0)
            messages = [str(w.message) for w in caught if "CapsuleNormalization" in str(w.message)]
            assert len(messages) == (not normalised)
    assert model.layers[-2].name in messages[0]


@needs_tensorflow
def test_a_classifier_warns_under_xla_too():
    encoder = keras.Sequential(stack(4, False, routing_iterations=1, normalize=False))
    model = kc.CapsuleClassifier(X.shape[1:], 3, encoder=encoder, reconstruction_weight=0)
    model.compile(jit_compile=True)
    with pytest.warns(UserWarning, match="vanished.*CapsuleNormalization"):
        assert np.isfinite(model.fit(X, Y, verbose=0).history["loss"]).all()


@needs_tensorflow  # for `Split.dataset`
@pytest.mark.slow
def test_six_routed_layers_learn_fashion_mnist():
    sample = kc.data.load()
    routed = [
        keras.layers.Conv2D(32, 5, 2, activation="relu"),
        layers.PrimaryCapsule(6, 8, 5, strides=2),
    ]
    for size in [(16, 8)] * 5 + [(10, 12)]:
        routed.append(layers.DenseCapsule(*size))
    model = sequential(routed, sample.image_shape)
    model.fit(sample.train.dataset(batch_size=32, shuffle=True), epochs=3, shuffle=False, verbose=0)
    assert model.evaluate(sample.validation.dataset(), verbose=0)[1] > 0.78


class Towers(keras.Model):
    def __init__(self, normalize=None):
        super().__init__()
        self.left, self.top = layers.DenseCapsule(3, 4), layers.DenseCapsule(3, 4)
        self.right = layers.DenseCapsule(3, 4, normalize=normalize)
        self.scale = layers.CapsuleNormalization()

    def call(self, x):
        left, right = self.left(x), self.right(x)
        return self.scale(right), self.top(left)


def test_only_the_layers_before_a_layer_decide_whether_it_normalises():
    (model := Towers())(normal(2, 6, 5))
    assert [x.normalize for x in (model.left, model.right, model.top)] == [False, False, True]


def test_weights_that_were_trained_with_the_normalisation_turn_it_on(tmp_path):
    x, trained, rebuilt = 0.1 * normal(2, 6, 5), Towers(normalize=True), Towers()
    trained(x), rebuilt(x)
    trained.save_weights(tmp_path / "m.weights.h5")
    rebuilt.load_weights(tmp_path / "m.weights.h5")
    assert_close(rebuilt.right(x), numpy(trained.right(x)))


@pytest.mark.parametrize("normalised", [False, True])
def test_a_stack_of_primary_capsules_warns_unless_it_is_normalised(normalised, recwarn):
    parts = []
    for _ in range(6):
        parts += [layers.PrimaryCapsule(2, 4, 3, padding="same")]
        parts += [layers.CapsuleNormalization()] * normalised + [keras.layers.Reshape((6, 5, 8))]
    scores = sequential([*parts, layers.DenseCapsule(3, 4)])(X.astype("float32"), training=True)
    assert sum("CapsuleNormalization" in str(w.message) for w in recwarn) == (not normalised)
    assert (numpy(scores).max() > 1e-3) == normalised
