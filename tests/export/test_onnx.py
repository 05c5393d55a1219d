"""ONNX files, and the probabilities that every export carries."""

import sys

import keras
import numpy as np
import pytest
from helpers import needs_tensorflow, separable, tiny_model

import keras_capsules as kc
from keras_capsules.export import _predictor

pytestmark = needs_tensorflow

X, Y = separable(7, (9, 8, 3), 4)


def test_every_export_gives_the_models_probabilities(tmp_path):
    names = ["a", "b", "ç", "d"]
    options = {"routing_iterations": 2, "multi_label": True, "class_names": names}
    model = tiny_model("stm", X.shape[1:], **options)
    kc.evaluation.calibrate(model, X, np.eye(4)[Y])
    exports = {"m.onnx": kc.export_onnx, "m.tflite": kc.export_tflite, "m": kc.export_saved_model}
    for name, export in exports.items():
        export(model, tmp_path / name)
        stored = _predictor.load_predictor(tmp_path / name)
        assert (stored.class_names, stored.calibration) == (names, tuple(model.calibration))
        found = stored.run(X.astype("float32"))
        np.testing.assert_allclose(found["probabilities"], model.probabilities(X), atol=1e-4)
        np.testing.assert_allclose(found["poses"], model.poses(X), atol=1e-5)
    with pytest.raises(FileExistsError, match="--overwrite"):
        kc.export_onnx(model, tmp_path / "m.onnx")


def test_what_onnx_cannot_do_is_named_and_leaves_no_file(tmp_path, monkeypatch):
    import tensorflow as tf

    odd = keras.layers.Lambda(tf.math.digamma)
    stack = [keras.Input(X.shape[1:]), odd, keras.layers.Flatten(), keras.layers.Dense(2)]
    with pytest.raises(ValueError, match="ONNX has no form of Digamma"):
        kc.export_onnx(keras.Sequential(stack), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
    (tmp_path / "bad.onnx").write_text("junk")
    with pytest.raises(ValueError, match=r"cannot open bad\.onnx"):
        _predictor.load_predictor(tmp_path / "bad.onnx")
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(RuntimeError, match="onnx extra"):
        kc.export_onnx(keras.Sequential(stack), tmp_path / "m.onnx")
