"""Signals and volumes in the models."""

import keras
import numpy as np
import pytest
from helpers import assert_close, compute, needs_tensorflow, normal, numpy, tiny_model

import keras_capsules as kc
from keras_capsules.models import _stems
from keras_capsules.models._scaling import SignalScaling

SIGNAL, VOLUME = (41, 3), (9, 10, 11, 2)


@pytest.mark.parametrize("shape", [SIGNAL, (9, 1), VOLUME, (2, 20, 18, 1)])
@pytest.mark.parametrize("kind", ["capsnet", "stm", "matrix", "cnn"])
def test_every_model_takes_them(kind, shape):
    if kind == "cnn":
        model = kc.models.plain_cnn(shape, 4, stem="pooled", stem_filters=2)
    else:
        model = tiny_model(kind, shape, stem="compact")
    assert (model.input_shape, model.output_shape) == ((None, *shape), (None, 4))


@pytest.mark.parametrize("shape", [(5, 7, 3), (2, 4, 5, 7, 3)])
def test_fused_normalisation_is_the_plain_one(shape):
    x, pair = normal(*shape), (_stems.FusedBatchNormalization(), keras.layers.BatchNormalization())
    fused, plain = (numpy([layer(x, training=True), *layer.weights]) for layer in pair)
    for found, expected in zip(fused, plain, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_each_channel_of_a_signal_gets_its_own_scale_from_the_first_batch_on():
    x = normal(2, 6, 50, 4) * np.float32([1e-6, 1e6, 0.1, 0]) + np.float32([0, 0, 37, 5.1])
    layer = SignalScaling(pixel_range=(0, 255))
    first = numpy(layer(x[0], training=True))
    expected = (x[0] - x[0].mean(axis=(0, 1), dtype=float)) / (x[0].std(axis=(0, 1)) + np.eye(4)[3])
    np.testing.assert_allclose(first, expected, atol=1e-3)
    np.testing.assert_allclose(numpy(layer(x[0])), first, atol=1e-6)

    layer(x[1], training=True)
    assert_close(layer.mean[2], x[..., 2].mean(dtype=float))
    np.testing.assert_allclose(numpy(layer.variance)[:3], x.var(axis=(0, 1, 2))[:3], rtol=0.02)
    assert_close(layer.from_unit(layer.to_unit(x[1]))[..., 0], x[1, ..., 0])
    assert numpy(layer(x[0] * 1e4))[..., 0].max() > 1e4  # nothing is clipped

    before, layer.trainable = numpy(layer.weights), False
    layer(x[0] + 1, training=True)
    np.testing.assert_equal(numpy(layer.weights), before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "shape", "policy"),
    [
        ("stm", SIGNAL, "mixed_float16"),
        pytest.param("matrix", SIGNAL, "float32", marks=needs_tensorflow),
        pytest.param("capsnet", VOLUME, "float32", marks=needs_tensorflow),
    ],
)
def test_they_are_learnt_and_saved(kind, shape, policy, tmp_path):
    y = np.arange(32) % 2
    x = normal(32, *shape) + 2 * normal(2, *shape, seed=1)[y]
    x = x * 1e6 if shape == SIGNAL else np.clip(30 * x + 128, 0, 255)
    model = tiny_model(kind, shape, 2, stem="compact", routing_iterations=2, dtype=policy)
    model.compile()
    model.fit(x, y, batch_size=8, epochs=15, verbose=0)
    scores = compute(model, x)
    assert (scores.argmax(axis=1) == y).mean() > 0.9
    model.save(tmp_path / "a.keras")
    assert_close(compute(keras.saving.load_model(tmp_path / "a.keras"), x), scores, 2e-2)


def test_the_shape_errors_speak_of_the_kind():
    model = tiny_model("stm", SIGNAL)
    with pytest.raises(ValueError, match=r"takes signals.*transpose\(0, 2, 1\)"):
        model.predict(np.zeros((2, 3, 41)))
    with pytest.warns(UserWarning, match=r"read as signals.*\(28, 28, 1\)"):
        tiny_model("stm", (28, 28))
    with pytest.raises(ValueError, match="Volumes of 9x10x11 are too small"):
        tiny_model("capsnet", VOLUME)


def test_deep_pixels_get_a_warning_that_names_their_range():
    model = tiny_model("stm", (6, 6, 1))
    with pytest.warns(UserWarning, match=r"pixel_range=\(0, 4095\)"):
        model.poses(np.linspace(0, 4095, 72).reshape(2, 6, 6, 1))
