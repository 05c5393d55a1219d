"""An export is the user's own model, and gives no ordinary answer to input that is no sample."""

import keras
import numpy as np
import pytest
from helpers import assert_close, needs_tensorflow, numpy, separable, tiny_model

import keras_capsules as kc
from keras_capsules.export import load_predictor

pytestmark = needs_tensorflow

X = separable(6, (8, 12, 3), 3)[0].astype("float32")
EXPORTS = {"saved": kc.export_saved_model, "m.tflite": kc.export_tflite, "m.onnx": kc.export_onnx}


def classifier(*first):
    head = keras.layers.GlobalMaxPooling2D(), keras.layers.Dense(3, "softmax")
    return keras.Sequential(
        [keras.Input(X.shape[1:]), *first, keras.layers.Conv2D(4, 3, activation="relu"), *head]
    )


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_each_precision_keeps_an_adapted_normalisation(name, policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    (scale := keras.layers.Normalization()).adapt(X)
    model = classifier(scale)
    before = numpy(model(X))
    report = EXPORTS[name](model, tmp_path / name)
    assert (report["max_difference"] > 1e-5) == (policy != "float32")
    assert_close(load_predictor(tmp_path / name).scores(X), before, 0.03)
    np.testing.assert_array_equal(numpy(model(X)), before)


def test_so_does_state_that_is_neither_a_weight_nor_in_the_config(tmp_path):
    class Shift(keras.layers.Layer):
        def call(self, x):
            return (x - self.mean) / 64

    keras.config.set_dtype_policy("mixed_float16")
    (shift := Shift()).mean = 128.0
    kc.export_saved_model(model := classifier(shift), tmp_path / "saved")
    assert_close(load_predictor(tmp_path / "saved").scores(X), numpy(model(X)), 0.01)


@pytest.mark.parametrize("example", [None, X])
def test_a_model_that_answers_otherwise_in_its_own_precision_is_refused(example, tmp_path):
    keras.config.set_dtype_policy("mixed_bfloat16")
    lossy = keras.layers.Rescaling(1, 1e6), keras.layers.Rescaling(1, -1e6)
    with pytest.raises(RuntimeError, match="differs from the model's own"):
        kc.export_saved_model(classifier(*lossy), tmp_path / "saved", example=example)
    assert not (tmp_path / "saved").exists()


@pytest.mark.as_installed
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in EXPORTS),
        *(("m.tflite", {"quantization": q}) for q in ("float16", "dynamic", "int8")),
    ],
)
def test_nan_and_swapped_sides_get_no_ordinary_answer(name, options, tmp_path):
    model = classifier(keras.layers.Rescaling(1 / 255))
    checks = {"representative_images": X} if options else {}
    EXPORTS[name](model, tmp_path / name, **options, **checks)
    run, spoilt = load_predictor(tmp_path / name).run, X.copy()
    spoilt[1, 2, 3, 1], spoilt[2, 0, 0, 0], spoilt[4, 7, 11, 2] = np.nan, np.inf, -np.inf
    scores = np.asarray(run(spoilt)["scores"])
    assert np.isnan(scores[[1, 2, 4]]).all()
    assert_close(scores[[0, 3, 5]], numpy(model(X))[[0, 3, 5]], 0.05)
    with pytest.raises(Exception, match=r"(?i)shape|dimension|signature|reshape"):
        run(np.ascontiguousarray(X.swapaxes(1, 2)))


@pytest.mark.as_installed
def test_a_saved_model_names_no_class_for_nan_and_refuses_another_size(tmp_path):
    import tensorflow as tf

    kc.export_saved_model(tiny_model("stm", X.shape[1:], 3, stem="pooled"), tmp_path / "saved")
    saved = tf.saved_model.load(str(tmp_path / "saved"))
    serve = saved.signatures["serving_default"]
    outputs = serve(image=np.stack([X[0], X[1] * np.nan]))
    assert outputs["class_id"][0] >= 0
    assert (outputs["class_id"][1], outputs["class_name"][1]) == (-1, b"")
    assert np.isnan(outputs["poses"][1]).all()
    for wrong in (X.swapaxes(1, 2), X[:, :1]):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?i)shape"):
            serve(image=tf.constant(wrong))
