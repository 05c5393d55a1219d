"""Models that are no classifiers of samples, exported with an `example`."""

import json
import sys

import keras
import numpy as np
import pytest
import segmentation
from helpers import needs_tensorflow, normal, run

import keras_capsules as kc
from keras_capsules import layers, training

pytestmark = [needs_tensorflow, pytest.mark.filterwarnings("ignore:.*does not support masking")]

WRITERS = {"saved": kc.export_saved_model, "m.tflite": kc.export_tflite, "m.onnx": kc.export_onnx}
TOKENS = np.array([[3, 1, 4, 0, 0], [5, 9, 2, 6, 5], [8, 0, 0, 0, 0]])

# It runs each file on the stored inputs, at two batch sizes, and prints what is off.
WITHOUT_US = """
import json, pathlib, sys
sys.modules["keras_capsules"] = None
import numpy as np, onnxruntime, tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

found = {}
for folder in pathlib.Path(sys.argv[1]).iterdir():
    saved = tf.saved_model.load(folder / "saved")
    session = onnxruntime.InferenceSession(folder / "m.onnx")
    names = [x.name for x in session.get_outputs()]
    forms = {
        "saved": saved.signatures["serving_default"],
        "tflite": Interpreter(str(folder / "m.tflite")).get_signature_runner(),
        "onnx": lambda **x: dict(zip(names, session.run(names, x))),
    }
    inputs, expected = (dict(np.load(folder / name)) for name in ("in.npz", "out.npz"))
    for (form, call), count in ((pair, count) for pair in forms.items() for count in (1, 2)):
        outputs = call(**{k: x[:count] for k, x in inputs.items()})
        outputs = {k: np.asarray(x) for k, x in outputs.items()}
        assert {k: x.dtype for k, x in outputs.items()} == {k: x.dtype for k, x in expected.items()}
        errors = [float(np.abs(outputs[k] - x[:count]).max()) for k, x in expected.items()]
        found[f"{folder.name} {form} {count}"] = max(errors)
print(json.dumps(found))
"""


def text():
    stack = [
        keras.Input((None,), dtype="int32", name="tokens"),
        keras.layers.Embedding(10, 4, mask_zero=True),
        keras.layers.GRU(6, return_sequences=True),
        layers.SharedCapsule(2, 7, num_shared_matrices=1),
        layers.CapsuleLength(name="scores"),
    ]
    return keras.Sequential(stack), {"tokens": TOKENS.astype("int32")}, ["scores"]


def regression():
    signal = keras.Input((9, 2), name="Signal")
    poses = layers.DenseCapsule(3, 5)(layers.PrimaryCapsule(2, 4, 3)(signal))
    angle = keras.layers.Dense(1, name="angle")(keras.layers.Flatten()(poses))
    return keras.Model(signal, angle), {"Signal": normal(3, 9, 2)}, ["angle"]


def two_inputs():
    image, age = keras.Input((6, 5, 1), name="scan"), keras.Input((1,), dtype="int64", name="age")
    poses = layers.DenseCapsule(3, 4)(layers.PrimaryCapsule(2, 4, 3)(image))
    risk = layers.CapsuleLength()(poses) * keras.ops.cast(age, "float32")
    outputs = {"high": keras.ops.cast(risk > 0.1, "int32"), "risk": risk}
    example = {"scan": normal(3, 6, 5, 1), "age": np.array([[3], [1], [2]])}
    return keras.Model([image, age], outputs), example, list(outputs)


def u_net():
    images = np.random.default_rng(0).uniform(0, 255, (3, 32, 32, 1)).astype("float32")
    return segmentation.u_net(32, capsules=True), {"image": images}, ["mask"]


@pytest.mark.slow
def test_each_kind_runs_from_each_export_without_this_package(tmp_path):
    for make in (text, regression, two_inputs, u_net):
        (model, example, names), folder = make(), tmp_path / make.__name__
        for name, write in WRITERS.items():
            write(model, folder / name, example=example, verbose=False)
        others = {name: x[::-1] for name, x in example.items()}
        given = list(others.values()) if len(others) > 1 else next(iter(others.values()))
        outputs = map(np.asarray, keras.tree.flatten(model(given)))
        np.savez(folder / "in.npz", **others)
        np.savez(folder / "out.npz", **dict(zip(names, outputs, strict=True)))
    errors = json.loads(run(sys.executable, "-c", WITHOUT_US, tmp_path).stdout.splitlines()[-1])
    assert len(errors) == 4 * 3 * 2
    assert max(errors.values()) < 1e-4


def test_only_tflite_fixes_the_length_and_the_model_is_left_alone(tmp_path, capsys):
    import tensorflow as tf

    model = text()[0]
    kc.export_tflite(model, tmp_path / "m.tflite", example=TOKENS)
    assert "take only these sizes: tokens (5,)" in capsys.readouterr().out
    assert not model.layers[1].unroll
    kc.export_saved_model(model, tmp_path / "saved", example=TOKENS[:1])
    saved = tf.saved_model.load(str(tmp_path / "saved"))
    found = saved.signatures["serving_default"](tokens=tf.constant(TOKENS[:1, :3], "int32"))
    np.testing.assert_allclose(found["scores"], model(TOKENS[:1]), atol=1e-5)  # the mask holds


@pytest.mark.parametrize("kind", [keras.layers.GRU, keras.layers.LSTM])
def test_a_masked_layer_that_reads_backwards_is_unrolled_rightly(kind, tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    tokens = keras.Input((None,), dtype="int32", name="tokens")
    reader = keras.layers.Bidirectional(kind(3, return_sequences=True), name="states")
    model = keras.Model(tokens, reader(keras.layers.Embedding(10, 4, mask_zero=True)(tokens)))
    expected = model(TOKENS)
    kc.export_tflite(model, tmp_path / "m.tflite", example=TOKENS, verbose=False)
    runner = Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()
    np.testing.assert_allclose(runner(tokens=TOKENS.astype("int32"))["states"], expected, atol=1e-6)
    np.testing.assert_array_equal(model(TOKENS), expected)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__(dtype="mixed_bfloat16")
        self.dense = keras.layers.Dense(2, dtype="mixed_bfloat16")

    def call(self, inputs):
        return self.dense(inputs["a"]), inputs["b"] + 1

    @classmethod
    def from_config(cls, config):
        twin = cls()
        twin.dtype_policy = twin.dense.dtype_policy = config["dtype"]
        return twin

    def get_config(self):
        return {"dtype": self.dtype_policy.name}


def test_a_subclass_is_described_by_its_example(tmp_path):
    import onnxruntime

    example = {"a": np.ones((2, 3)), "b": np.arange(2, dtype="int32")}
    kc.export_onnx(Subclassed(), tmp_path / "m.onnx", example=example)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    found = [(x.name, x.type[7:-1]) for x in (*session.get_inputs(), *session.get_outputs())]
    assert found == [("a", "float"), ("b", "int32"), ("output_0", "float"), ("output_1", "int32")]


@pytest.mark.parametrize("name", WRITERS)
def test_what_cannot_be_converted_is_refused_by_its_layer(tmp_path, name):
    import tensorflow as tf

    def in_python(x):
        return tf.ensure_shape(tf.numpy_function(np.cbrt, [x], "float32"), x.shape)

    for function in (in_python, tf.math.special.dawsn)[: 1 if name == "saved" else 2]:
        odd = keras.layers.Lambda(function, output_shape=(3,), name="my_step")
        model = keras.Sequential([keras.Input((3,)), odd, keras.layers.Dense(2)])
        with pytest.raises(ValueError, match=r"as used in `my_step`\. Write that step with other"):
            WRITERS[name](model, tmp_path / name, example=np.ones((2, 3)))
    assert not list(tmp_path.iterdir())


def test_a_wrong_or_missing_example_is_explained(tmp_path):
    model, example, _ = two_inputs()
    scan, age = example.values()
    for wrong in (scan, [age, scan], [scan, age[:1]], {"scan": scan}, [scan[:0], age[:0]], "x"):
        with pytest.raises(ValueError, match=r"one batch.*`scan` \(None, 6, 5, 1\), `age`"):
            kc.export_onnx(model, tmp_path / "m.onnx", example=wrong)
    with pytest.raises(ValueError, match="example="):
        kc.export_tflite(text()[0], tmp_path / "m.tflite")
    with pytest.raises(ValueError, match="for classifiers"):
        kc.export_tflite(model, tmp_path / "m.tflite", example=example, quantization="integer")
    with pytest.raises(ValueError, match="whole numbers"):
        kc.export_onnx(text()[0], tmp_path / "m.onnx", example=TOKENS / 2)


def test_a_file_that_disagrees_is_not_kept(tmp_path):
    import tensorflow as tf

    noise = keras.layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)))
    model = keras.Sequential([keras.Input((3,)), noise])
    with pytest.raises(RuntimeError, match="differs from Keras's"):
        kc.export_saved_model(model, tmp_path / "saved", example=np.ones((2, 3)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_a_run_refuses_token_numbers(tmp_path, dtype):
    tokens = np.random.default_rng(0).integers(900, size=(60, 11))
    np.savez(tmp_path / "d.npz", x=tokens, y=np.arange(60) % 2)
    stack = [keras.layers.Embedding(900, 4), keras.layers.Flatten(), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((11, 1), dtype=dtype), *stack])
    with pytest.raises(ValueError, match=r"token numbers.*`model\.fit`"):
        training.train(kc.data.load(tmp_path / "d.npz"), tmp_path / "run", model=model)
    assert not (tmp_path / "run").exists()
