import json
import sys

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from helpers import ROOT, assert_close, numpy, run, run_without, separable, tiny_model
from PIL import Image

import keras_capsules as kc
from keras_capsules.export import _serving, _tflite

X, Y = separable(64, (20, 19, 3), 4)
IMAGES = X.astype("float32")
MODELS = {
    "capsnet": {"algorithm": "transform", "leaky": True},
    "stm": {"dtype": "mixed_bfloat16", "standardize": True, "stem": "pooled"},
    "matrix": {},
}


@pytest.fixture(scope="module", params=MODELS)
def trained(request):
    """A trained model, and its twin in float32."""
    keras.utils.set_random_seed(0)
    options = {**MODELS[request.param], "class_names": ["a", "b", "ç", "d"]}
    model, twin = (
        tiny_model(request.param, **o) for o in (options, {**options, "dtype": "float32"})
    )
    model.compile(learning_rate=0.01)
    model.fit(X, Y, batch_size=16, epochs=12, verbose=0)
    twin.set_weights(model.get_weights())
    return model, twin


SERVE = """
import sys
sys.modules["keras_capsules"] = None
import numpy as np, tensorflow as tf
model, stored = tf.saved_model.load(sys.argv[1]), np.load(sys.argv[2])
for batch in (1, 7):
    result = model.signatures["serving_default"](image=stored["x"][:batch])
    assert sorted(result) == ["class_id", "class_name", "poses", "scores"]
    for name in ("scores", "poses"):
        np.testing.assert_allclose(result[name], stored[name][:batch], atol=1e-4)
    best = stored["scores"][:batch].argmax(axis=1).tolist()
    assert result["class_id"].numpy().tolist() == best
    assert [name.decode() for name in result["class_name"].numpy()] == ["abçd"[k] for k in best]
print(sum(np.prod(v.shape) for v in model.weights))
"""


def test_saved_model_matches_keras_without_the_package(trained, tmp_path):
    model, twin = trained
    before = model.get_config(), numpy(model(X))
    kc.export_saved_model(model, tmp_path / "saved")
    np.savez(tmp_path / "arrays.npz", x=IMAGES, scores=numpy(twin(X)), poses=twin.poses(X))
    result = run(sys.executable, "-c", SERVE, tmp_path / "saved", tmp_path / "arrays.npz")
    assert int(result.stdout) == sum(layer.count_params() for layer in model.layers)
    np.testing.assert_equal((model.get_config(), numpy(model(X))), before)


@pytest.mark.parametrize(
    ("quantization", "tolerance"),
    [(None, 1e-4), ("float16", 1e-2), ("dynamic", 0.1), ("int8", 0.1)],
)
def test_tflite_matches_keras(trained, tmp_path, quantization, tolerance):
    model, twin = trained
    path = tmp_path / "model.tflite"
    report = kc.export_tflite(
        model,
        path,
        quantization=quantization,
        representative_images=X,
        validation_data=(X, Y),
        max_accuracy_loss=5,
    )
    assert report["keras_accuracy"] == np.mean(numpy(twin(X)).argmax(axis=1) == Y)
    interpreter = Interpreter(str(path))
    runner = interpreter.get_signature_runner()
    for batch in (1, 3):
        assert_close(runner(image=IMAGES[:batch])["scores"], numpy(twin(X[:batch])), tolerance)
    assert np.isfinite(runner(image=0 * IMAGES[:1])["poses"]).all()
    ops = {op["op_name"] for op in interpreter._get_ops_details()}
    assert not any(name.startswith("Flex") for name in ops)
    assert ("QUANTIZE" in ops) == (quantization == "int8")
    assert json.loads((tmp_path / "model.classes.json").read_text())["class_names"] == list("abçd")


@pytest.mark.parametrize(
    "build",
    [
        lambda: kc.CapsNet(
            (28, 28, 1), 10, stem_filters=64, primary_types=8, algorithm="transform"
        ),
        lambda: kc.STMCapsNet((28, 28, 1), 10, stem="compact"),
        lambda: kc.MatrixCapsNet((20, 20, 1), 10),
    ],
)
def test_exports_stay_the_size_of_their_weights(build, tmp_path):
    model = build()
    weights = 4 * sum(layer.count_params() for layer in model.layers)
    assert kc.export_tflite(model, tmp_path / "model.tflite")["bytes"] < 1.05 * weights + 200_000


def test_a_failed_export_leaves_the_old_files_whole(tmp_path, monkeypatch):
    model, other = (
        tiny_model("capsnet", routing_iterations=1),
        tiny_model("capsnet", routing_iterations=1),
    )
    path, folder = tmp_path / "model.tflite", tmp_path / "saved"
    kc.export_tflite(other, path)
    kc.export_saved_model(other, folder)

    def snapshot():
        return {p: p.is_file() and p.read_bytes() for p in tmp_path.rglob("*")}

    before = snapshot()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        kc.export_tflite(model, path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        kc.export_saved_model(model, folder)
    with pytest.raises(FileExistsError, match="not a SavedModel"):
        kc.export_saved_model(model, tmp_path, overwrite=True)
    with pytest.raises(ValueError, match="representative_images"):
        kc.export_tflite(model, path, quantization="int8", overwrite=True)

    # Converters that go wrong: they write another model.
    monkeypatch.setattr(_tflite, "_convert", lambda *arguments: before[path])
    save = _serving.save_signature
    monkeypatch.setattr(
        _serving, "save_signature", lambda _, *rest: save(_serving.encoder_of(other), *rest)
    )
    with pytest.raises(RuntimeError, match="differ from Keras"):
        kc.export_tflite(model, path, overwrite=True)
    with pytest.raises(RuntimeError, match="differ from Keras"):
        kc.export_saved_model(model, folder, overwrite=True)
    lossy = {"quantization": "dynamic", "validation_data": (X, numpy(model(X)).argmax(axis=1))}
    with pytest.raises(ValueError, match=r"loses \d+\.\d\d points, and 0.5 are allowed"):
        kc.export_tflite(model, path, overwrite=True, **lossy)
    assert snapshot() == before
    assert (
        kc.export_tflite(model, path, overwrite=True, max_accuracy_loss=100, **lossy)["accuracy"]
        < 0.99
    )


def test_the_prediction_examples_need_nothing_else(tmp_path):
    model = tiny_model("stm", pixel_range=(0, 1))
    kc.export_tflite(model, tmp_path / "model.tflite")
    kc.export_saved_model(model, tmp_path / "saved")
    Image.fromarray(X[0]).resize((45, 33)).save(file := tmp_path / "photo.png")
    scores = numpy(model(kc.data.read_image(file, model.image_shape)[None] / 255))[0]
    for script, path, absent in [
        ("predict_tflite.py", "model.tflite", ["keras_capsules", "keras", "tensorflow"]),
        ("predict_saved_model.py", "saved", ["keras_capsules", "PIL"]),
    ]:
        *_, name, score = run_without(
            absent, ROOT / "examples" / script, tmp_path / path, file
        ).split()
        assert name == str(scores.argmax())
        assert float(score) == pytest.approx(scores.max(), abs=2e-3)
