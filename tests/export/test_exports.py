import functools
import json
import sys
import types

import keras
import numpy as np
import own_code
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from helpers import (
    ROOT,
    assert_close,
    least_model,
    needs_linux,
    numpy,
    run,
    run_without,
    separable,
    tiny_model,
)
from PIL import Image

import keras_capsules as kc
from keras_capsules.export import _saved_model, _serving, _tflite, _tflite_conversion
from keras_capsules.export._predictor import load_predictor
from keras_capsules.task import Preprocessing

X, Y = separable(64, (20, 19, 3), 4)
IMAGES = X.astype("float32")
MODELS = {
    "capsnet": {"algorithm": "transform", "leaky": True},
    "stm": {"dtype": "mixed_bfloat16", "standardize": True, "stem": "pooled"},
    "matrix": {},
}


@functools.cache
def trained(kind):
    """A trained model, and its twin in float32."""
    keras.utils.set_random_seed(0)
    options = {**MODELS[kind], "class_names": ["a", "b", "ç", "d"]}
    model, twin = (tiny_model(kind, **o) for o in (options, {**options, "dtype": "float32"}))
    model.compile(learning_rate=0.01)
    model.fit(X, Y, batch_size=16, epochs=12, verbose=0)
    twin.set_weights(model.get_weights())
    return model, twin


SERVE = """
import sys
sys.modules["keras_capsules"] = None
import numpy as np, tensorflow as tf
for folder in sys.argv[1:]:
    model, stored = tf.saved_model.load(folder), np.load(f"{folder}.npz")
    for batch in (1, 7):
        result = model.signatures["serving_default"](image=stored["x"][:batch])
        assert sorted(result) == ["class_id", "class_name", "poses", "scores"]
        for name in ("scores", "poses"):
            np.testing.assert_allclose(result[name], stored[name][:batch], atol=1e-4)
        best = stored["scores"][:batch].argmax(axis=1).tolist()
        assert result["class_id"].numpy().tolist() == best
        assert [n.decode() for n in result["class_name"].numpy()] == ["abçd"[k] for k in best]
    print(sum(np.prod(v.shape) for v in model.weights))
"""


@pytest.mark.slow
def test_saved_model_matches_keras_without_the_package(tmp_path):
    sizes = []
    for kind in MODELS:
        model, twin = trained(kind)
        before = model.get_config(), numpy(model(X))
        kc.export_saved_model(model, tmp_path / kind)
        np.savez(tmp_path / f"{kind}.npz", x=IMAGES, scores=numpy(twin(X)), poses=twin.poses(X))
        np.testing.assert_equal((model.get_config(), numpy(model(X))), before)
        sizes.append(sum(layer.count_params() for layer in model.layers))
    result = run(sys.executable, "-c", SERVE, *MODELS, cwd=tmp_path)
    assert list(map(int, result.stdout.split())) == sizes


def custom_ops(content):
    """Read from the file itself: an interpreter would not open one with Flex ops."""
    codes = schema.ModelT.InitFromPackedBuf(content, 0).operatorCodes
    return [code.customCode for code in codes if code.customCode]


def test_an_op_outside_tflite_is_refused_by_name(tmp_path):
    import tensorflow as tf

    class Special(kc.routing.Routing):
        def call(self, votes):
            return tf.math.bessel_i0e(tf.reduce_sum(votes, axis=1))

    encoder = keras.Sequential([kc.layers.DenseCapsule(4, 2, routing=Special())])
    model = kc.CapsuleClassifier((2, 3, 4), 4, encoder=encoder, reconstruction_weight=0)
    with pytest.raises(ValueError, match=r"TFLite has no builtin.*BesselI0e"):
        kc.export_tflite(model, tmp_path / "model.tflite")
    assert not list(tmp_path.iterdir())

    kc.export_saved_model(model, tmp_path / "saved")
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved"))
    converter.allow_custom_ops = True
    assert custom_ops(converter.convert()) == [b"BesselI0e"]


def test_own_parts_export_in_float32_and_the_live_model_is_left_alone(tmp_path, monkeypatch):
    def make():
        stack = [
            keras.layers.Conv2D(4, 5, 4),
            keras.layers.Lambda(lambda x: keras.ops.tanh(x)),
            kc.layers.PrimaryCapsule(2, 4, 2, algorithm="transform"),
            kc.layers.ConvCapsule(2, 4, 2, routing=own_code.Weighted()),
            kc.layers.CapsuleNormalization(),
            kc.layers.SharedCapsule(4, 5, num_shared_matrices=2, routing=own_code.Weighted()),
        ]
        return kc.CapsuleClassifier(X.shape[1:], 4, encoder=keras.Sequential(stack))

    twin = make()
    keras.config.set_dtype_policy("mixed_bfloat16")
    model = make()
    model.set_weights(twin.get_weights())
    states, save = [], _saved_model.save_signature

    def state():
        found = model.encoder.layers
        return [(x.dtype_policy.name, getattr(x, "algorithm", None)) for x in found]

    before = state()
    monkeypatch.setattr(
        _tflite_conversion, "save_signature", lambda *a: states.append(state()) or save(*a)
    )
    kc.export_tflite(model, tmp_path / "model.tflite")
    assert states == [before]
    runner = Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()
    assert_close(runner(image=IMAGES[:3])["scores"], numpy(twin(X[:3])), 1e-4)


@pytest.mark.parametrize(
    ("kind", "quantization"),
    [
        *((kind, quantization) for kind in MODELS for quantization in (None, "int8")),
        *(("capsnet", "float16"), ("stm", "float16"), ("capsnet", "dynamic"), ("stm", "dynamic")),
    ],
)
@pytest.mark.slow
def test_tflite_matches_keras(kind, quantization, tmp_path):
    model, twin = trained(kind)
    tolerance = {None: 1e-4, "float16": 1e-2, "dynamic": 0.1, "int8": 0.1}[quantization]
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
    assert not custom_ops(path.read_bytes())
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
    monkeypatch.setattr(_tflite, "convert_to_tflite", lambda *arguments: before[path])
    save = _saved_model.save_signature
    monkeypatch.setattr(
        _saved_model,
        "save_signature",
        lambda _, *rest: save(_serving.ServedClassifier(other, for_export=True), *rest),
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


@pytest.mark.slow
@pytest.mark.parametrize("reading", [None, Preprocessing("pad"), Preprocessing("crop")])
def test_the_prediction_examples_need_nothing_else(tmp_path, reading):
    model = least_model("vector", X.shape[1:], pixel_range=(0, 1))
    model.reading = reading
    kc.export_tflite(model, tmp_path / "model.tflite")
    kc.export_saved_model(model, tmp_path / "saved")
    Image.fromarray(X[0]).resize((45, 33)).save(file := tmp_path / "photo.png")
    scores = numpy(model(kc.data.read_image(file, model)[None] / 255))[0]
    for script, path, absent in [
        ("predict_tflite.py", "model.tflite", ["keras_capsules", "keras", "tensorflow"]),
        ("predict_saved_model.py", "saved", ["keras_capsules", "PIL"]),
    ]:
        *_, name, score = run_without(
            absent, ROOT / "examples" / script, tmp_path / path, file
        ).split()
        assert name == str(scores.argmax())
        assert float(score) == pytest.approx(scores.max(), abs=2e-3)


@pytest.mark.parametrize("name", ["saved", "model.tflite"])
def test_exports_are_compared_in_true_float32_and_as_strictly_as_ever(name, tmp_path, monkeypatch):
    import tensorflow as tf

    rounds = tf.config.experimental.tensor_float_32_execution_enabled
    in_batches, rng, faults = _serving.in_batches, np.random.default_rng(0), []

    def as_on_a_card(run, images):
        outputs = in_batches(run, images)
        interpreted = name != "saved" and isinstance(run, types.FunctionType)
        error = 2e-3 * (rounds() and not interpreted) * rng.normal(size=outputs["scores"].shape)
        return {"scores": outputs["scores"] + error + (faults.pop() if faults else 0)}

    monkeypatch.setattr(_serving, "in_batches", as_on_a_card)
    export = kc.export_saved_model if name == "saved" else kc.export_tflite
    model = own_code.build_plain((6, 5, 1), 3)
    assert export(model, tmp_path / name)["max_difference"] < 1e-5
    assert rounds()
    faults.append(2e-4)
    with pytest.raises(RuntimeError, match="differ from Keras's"):
        export(model, tmp_path / name, overwrite=True)


@pytest.mark.parametrize("name", ["try [2]", pytest.param("caf\udce9", marks=needs_linux)])
def test_any_folder_name_serves(name, tmp_path):
    model, folder = own_code.build_plain(X.shape[1:], 4), tmp_path / name
    kc.export_saved_model(model, folder / "saved")
    kc.export_tflite(model, folder / "model.tflite")
    for export in ("saved", "model.tflite"):
        assert_close(load_predictor(folder / export).scores(X), numpy(model(X)), 1e-4)
