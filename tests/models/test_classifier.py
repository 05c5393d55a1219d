"""What `CapsuleClassifier` gives any encoder. The built-in models pass the same test."""

import json

import keras
import numpy as np
import own_code
import pytest
from helpers import assert_close, compute, numpy, separable, tiny_model
from own_code import Mean, Weighted

import keras_capsules as kc
from keras_capsules import layers

SHAPE = (18, 17, 2)
X, Y = separable(6, SHAPE, 3)


def matrix_encoder():
    return keras.Sequential(
        [
            keras.layers.Conv2D(4, 5, 4),
            layers.PrimaryMatrixCapsule(2),
            layers.ClassMatrixCapsule(3, return_poses=True, routing_iterations=2),
        ]
    )


def function_encoder(pixels):
    capsules = layers.PrimaryCapsule(2, 4, 5, strides=4)(pixels)
    return layers.SharedCapsule(3, 5, num_shared_matrices=2, routing=Weighted())(capsules)


@own_code.register
class SubclassedEncoder(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.primary = layers.PrimaryCapsule(2, 4, 5, strides=4)
        self.classes = layers.DenseCapsule(3, 5, routing_iterations=2)

    def call(self, pixels):
        return self.classes(self.primary(pixels))


@own_code.register
class Network(kc.CapsuleClassifier):
    def __init__(self, input_shape, num_classes, *, width=6, **kwargs):
        encoder = own_code.encoder(num_classes, width)
        super().__init__(input_shape, num_classes, encoder=encoder, l2_weight=width / 100, **kwargs)


def classifier(encoder, **options):
    return kc.CapsuleClassifier(SHAPE, 3, encoder=encoder, **options)


MODELS = {
    "sequential": lambda **k: classifier(own_code.encoder(3), l2_weight=0.01, **k),
    "function": lambda **k: classifier(function_encoder, **k),
    "subclassed encoder": lambda **k: classifier(SubclassedEncoder(), **k),
    "activations": lambda **k: classifier(matrix_encoder(), margin_end=0.7, **k),
    "subclass": lambda **k: Network(SHAPE, 3, width=4, **k),
    "capsnet": lambda **k: tiny_model("capsnet", SHAPE, 3, stem="compact", **k),
    "stm": lambda **k: tiny_model("stm", SHAPE, 3, **k),
    "matrix": lambda **k: tiny_model("matrix", SHAPE, 3, routing_iterations=1, **k),
}


def loss_terms(model, scores):
    """Each term of the loss outside training, from its definition."""
    if model.margin_schedule is None:
        terms = {"margin_loss": float(kc.losses.MarginLoss()(Y, scores))}
    else:
        terms = {"spread_loss": float(kc.losses.SpreadLoss(margin=model.margin_end)(Y, scores))}
    if model.reconstruction_weight:
        errors = ((model.reconstruct(X, labels=Y) - X) / model.pixel_range[1]) ** 2
        terms["reconstruction_loss"] = model.reconstruction_weight * errors.sum() / len(X)
    if model.l2_weight:
        kernels = [w for layer in model.layers for w in layer.weights if "kernel" in w.name]
        terms["l2_loss"] = model.l2_weight * sum((numpy(w) ** 2).sum() for w in kernels)
    return terms


@pytest.mark.parametrize("kind", MODELS)
def test_the_contract(kind, tmp_path):
    model = MODELS[kind](class_names=["a", "b", "c"], pixel_range=(0, 300))
    assert isinstance(model, kc.CapsuleClassifier)
    model.compile(run_eagerly=keras.config.backend() != "jax")
    with pytest.raises(ValueError, match="Resize"):
        model.fit(X[:, :9], Y)
    before = model.get_weights()
    logs = model.train_on_batch(X, Y, return_dict=True)
    kernels = [i for i, w in enumerate(model.weights) if w.name == "kernel"]
    assert all((model.get_weights()[i] != before[i]).any() for i in kernels)

    scores, poses = compute(model, X), model.poses(X)
    terms = loss_terms(model, scores)
    assert ("reconstruction_loss" in terms) == (kind != "matrix")
    expected = {**(terms if kind != "matrix" else {}), "loss": sum(terms.values())}
    assert logs.keys() == {*expected, "accuracy"}
    model.reset_metrics()
    logs = model.test_on_batch(X, Y, return_dict=True)
    assert {name: logs[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert (scores.shape, poses.shape[:2]) == ((6, 3), (6, 3))
    if model.margin_schedule is None:
        assert_close(np.linalg.norm(poses, axis=-1), scores)
    np.testing.assert_allclose(model.couplings(X[:2]).sum(axis=-1), 1, rtol=1e-5)
    if model.decoder is not None:
        assert_close(model.reconstruct(X), model.decode(poses, labels=scores.argmax(axis=1)))

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    twin = type(model).from_config(json.loads(json.dumps(model.get_config())))
    twin.set_weights(model.get_weights())
    for copy in (loaded, twin):
        assert (type(copy), copy.class_names) == (type(model), ["a", "b", "c"])
        assert (copy.l2_weight, copy.margin_end) == (model.l2_weight, model.margin_end)
        assert_close(compute(copy, X), scores)


def test_the_encoder_gets_unit_pixels():
    encoder = own_code.encoder(3)
    assert_close(classifier(encoder).poses(X), numpy(encoder(X / 255)), 1e-4)
    assert_close(classifier(encoder, pixel_scale=255).poses(X), numpy(encoder(1.0 * X)), 1e-4)


def test_l2_and_muon_leave_pretrained_parts_and_own_regularisers_alone():
    backbone = keras.Sequential([keras.layers.Conv2D(3, 3), keras.layers.Conv2D(3, 3)])
    inner = keras.layers.Conv2D(4, 3, 2, kernel_regularizer=keras.regularizers.L1(0.5))
    primary, head = layers.PrimaryCapsule(2, 4, 3), layers.DenseCapsule(3, 4)
    encoder = keras.Sequential([backbone, inner, primary, head])
    model = classifier(encoder, l2_weight=0.1, pretrained=[backbone])
    squares = sum((numpy(layer.kernel) ** 2).sum() for layer in (primary, head))
    expected = 0.1 * squares + 0.5 * np.abs(numpy(inner.kernel)).sum()
    for each in (model, type(model).from_config(model.get_config())):
        each.set_weights(model.get_weights())
        assert float(sum(each.losses)) == pytest.approx(expected, rel=1e-5)
    model.compile(muon=True)
    model.optimizer.build(model.trainable_variables)
    chosen = [id(model.trainable_variables[i]) for i in model.optimizer.selected]
    assert chosen == [id(inner.kernel), id(primary.kernel)]


def test_frozen_layers_with_automatic_names_stay_frozen():
    model = Network(SHAPE, 3)
    model.encoder.layers[0].trainable = False
    twin = Network.from_config(json.loads(json.dumps(model.get_config())))
    assert [w.trainable for w in twin.weights] == [w.trainable for w in model.weights]
    assert len(twin.non_trainable_weights) == 2


def vectors(*tail):
    return keras.Sequential([layers.PrimaryCapsule(2, 4, 5, strides=4), *tail])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: classifier([layers.DenseCapsule(3, 4)]), r"keras.Sequential\(layers\)"),
        (lambda: classifier(vectors()), r"must return poses \(batch, 3, dim\).*DenseCapsule\(3"),
        (lambda: classifier(vectors(layers.DenseCapsule(4, 5))), r"returns \(None, 4, 5\)"),
        (
            lambda: classifier(vectors(layers.DenseCapsule(3, 5), layers.CapsuleLength())),
            "Leave out a final CapsuleLength",
        ),
        (
            lambda: classifier(SubclassedEncoder(), pretrained=[SubclassedEncoder()]),
            "not in the encoder",
        ),
        (lambda: classifier(SubclassedEncoder(), l2=1), "no argument `l2`"),
    ],
)
def test_bad_encoders_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_missing_couplings_are_named():
    with pytest.raises(NotImplementedError, match=r"Mean does not tell.*`couplings\(votes\)`"):
        classifier(vectors(layers.DenseCapsule(3, 5, routing=Mean()))).couplings(X)
    unrouted = keras.Sequential([keras.layers.Reshape((3, -1))])
    with pytest.raises(ValueError, match="needs a routed layer"):
        classifier(unrouted).couplings(X)
