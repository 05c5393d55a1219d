"""TFLite files that are wholly in int8."""

import keras
import numpy as np
import pytest
from helpers import ROOT, assert_close, least_model, needs_tensorflow, normal, run_without
from PIL import Image

import keras_capsules as kc
from keras_capsules import _backend, ops
from keras_capsules.export import load_predictor

pytestmark = needs_tensorflow


@pytest.mark.parametrize("function", [ops.squash, ops.e_squash, ops.length, ops.softmax])
def test_the_forms_for_integers_are_the_same_functions(function):
    x = keras.ops.convert_to_tensor(normal(3, 4, 5) * np.logspace(-2, 1.5, 4, dtype="f")[:, None])
    with _backend.quantizing_to_int8():
        found = function(x)
    assert_close(found, function(x).numpy())


@pytest.mark.slow
def test_a_trained_model_keeps_its_accuracy_with_no_float_in_the_file(tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    model, data = (
        kc.models.load_model(ROOT / "exported_models/fashion_mnist_stm/model.keras"),
        kc.data.load(),
    )
    samples = {"representative_images": data.train.images[:64]}
    samples["validation_data"] = data.validation.images[:200], data.validation.labels[:200]
    report = kc.export_tflite(
        model, file := tmp_path / "m.tflite", quantization="integer", **samples
    )
    assert report["agreement"] >= 0.98
    types = {x["dtype"] for x in Interpreter(str(file)).get_tensor_details()}
    assert types <= {np.int8, np.int32}

    Image.fromarray(data.test.images[0, :, :, 0]).save(tmp_path / "x.png")
    scores = load_predictor(file).scores(data.test.images[:1])[0]
    script, absent = ROOT / "examples/predict_tflite.py", ["keras_capsules", "tensorflow"]
    shown = run_without(absent, script, file, tmp_path / "x.png")
    assert f"{model.class_names[scores.argmax()]} {scores.max():.4f}" in shown


@pytest.mark.slow
def test_a_threshold_is_kept_and_matrix_capsules_are_refused(tmp_path):
    x = np.random.default_rng(0).uniform(0, 255, (40, 6, 5, 1)).astype("float32")
    options = {"quantization": "integer", "representative_images": x, "max_accuracy_loss": 100}
    model = least_model("vector", x.shape[1:], 2, routing={"routing_iterations": 2})
    model.calibration, model.thresholds = (1, 1), (None, 0.02)
    kc.export_tflite(model, tmp_path / "m.tflite", **options)
    assert (load_predictor(tmp_path / "m.tflite").outputs(x)["predicted"].round() == [0, 1]).all()
    with pytest.raises(ValueError, match=r"no int8 form of [A-Z].*is for vector capsules"):
        kc.export_tflite(least_model("matrix", x.shape[1:]), tmp_path / "n.tflite", **options)
