"""The networks of the later routings get what the contracts promise."""

import keras
import numpy as np
import pytest
from helpers import assert_close, compute, needs_tensorflow, normal, numpy, separable

import keras_capsules as kc
from keras_capsules import losses, models

TINY = {
    "deepcaps": (models.DeepCaps, {"num_types": 2, "class_dim": 6}),
    "efficient": (models.EfficientCapsNet, {"stem_filters": 4, "class_dim": 6}),
    "inverted": (models.InvertedCapsNet, {"stem_filters": 2, "capsule_types": (2, 3, 2)}),
    "variational": (
        models.VariationalCapsNet,
        {"conv_filters": 5, "capsule_types": (2, 3, 2), "routing_iterations": 2},
    ),
}
X, Y = separable(48, (20, 19, 3), 4)


def tiny(name, **options):
    kind, sizes = TINY[name]
    return kind(X.shape[1:], 4, **sizes, **options)


@pytest.mark.parametrize("name", TINY)
def test_they_learn_and_survive_saving(name, tmp_path):
    """A stem alone could learn these patterns, so each of the other kernels must take part."""
    model = tiny(name, **({"stem": "compact"} if name == "inverted" else {}))
    x, y = separable(40, X.shape[1:], 4, seed=1)
    model.compile(learning_rate=2 * model.default_learning_rate)
    kernels = [weight for weight in model.trainable_weights if weight.name == "kernel"]
    before = [numpy(kernel) for kernel in kernels]
    model.fit(X, Y, batch_size=16, epochs=30, verbose=0)
    assert [k.path for k, old in zip(kernels, before, strict=True) if (numpy(k) == old).all()] == []
    scores = compute(model, x)
    assert min((scores[y == k].argmax(axis=1) == k).mean() for k in range(4)) >= 0.9
    assert 0 <= scores.min() <= scores.max() <= 1
    np.testing.assert_allclose(model.couplings(X[:2]).sum(axis=-1), 1, rtol=1e-5)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(compute(loaded, x[:2]), scores[:2], 1e-4)
    assert loaded.loss.get_config() == model.loss.get_config()


@pytest.mark.slow
@needs_tensorflow
@pytest.mark.parametrize("name", TINY)
@pytest.mark.eager
def test_they_train_in_half_precision_on_several_labels_and_export(name, tmp_path):
    """Each export compares its own answers with the model's."""
    model = tiny(name, dtype="mixed_float16", multi_label=True)
    model.compile()
    history = model.fit(X[:8], np.eye(4)[Y[:8]] + np.eye(4)[Y[:8] - 1], epochs=2, verbose=0).history
    assert np.isfinite(history["loss"]).all()
    kc.export_saved_model(model, tmp_path / "saved")
    kc.export_tflite(model, tmp_path / "model.tflite")
    kc.export_onnx(model, tmp_path / "model.onnx")
    assert {"saved", "model.tflite", "model.onnx"} <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize("from_logits", [False, True])
def test_cross_entropy_on_every_form_of_label(from_logits):
    logits, labels = normal(5, 3), np.array([0, 2, 1, 1, 0])
    targets = np.eye(3, dtype="float32")[labels]
    single, each = np.exp(logits) / np.exp(logits).sum(1, keepdims=True), 1 / (1 + np.exp(-logits))
    loss = losses.CrossEntropyLoss(from_logits=from_logits)
    for given in (labels, targets):
        found = numpy(loss(given, logits if from_logits else single))
        assert found == pytest.approx(-np.log(single[np.arange(5), labels]).mean(), rel=1e-5)
    scaled = losses.CrossEntropyLoss(from_logits=True, scale=10)
    assert numpy(scaled(labels, logits / 10)) == pytest.approx(found, rel=1e-5)
    loss = losses.CrossEntropyLoss(multi_label=True, from_logits=from_logits)
    expected = -np.log(np.where(targets, each, 1 - each)).sum(1).mean()
    assert numpy(loss(targets, logits if from_logits else each)) == pytest.approx(
        expected, rel=1e-5
    )
