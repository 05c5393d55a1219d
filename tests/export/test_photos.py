"""Exports that take what an app has: files, images of any size, and MediaPipe's input."""

import io
import json
import sys
import zipfile

import keras
import numpy as np
import pytest
from helpers import needs_tensorflow, run, separable, tiny_model
from PIL import Image

import keras_capsules as kc
from keras_capsules import data
from keras_capsules.export import _image_input, load_predictor
from keras_capsules.export._tflite_conversion import open_tflite
from keras_capsules.task import Preprocessing, Task, rescale

pytestmark = needs_tensorflow
SIZES = [(40, 23), (23, 41), (5, 7), (12, 10), (25, 20), (1, 30), (215, 320)]


def photo(height, width, mode="RGB"):
    rng = np.random.default_rng(height)
    coarse = Image.fromarray(rng.integers(256, size=(6, 5, 4), dtype="uint8"))
    return coarse.resize((width, height), Image.Resampling.NEAREST).convert(mode)


def encoded(image, kind="PNG", orientation=None, endian=None, **options):
    if orientation:
        exif = Image.Exif()
        exif.endian, exif[0x010F], exif[0x0112] = endian, "A maker", orientation
        options["exif"] = exif
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def model_for(resize, channels, pixel_range=(0, 255)):
    """Its scores are the pixels that it gets."""
    model = keras.Sequential([keras.Input((12, 10, channels)), keras.layers.Flatten()])
    model.reading, model.pixel_range = Preprocessing(resize, version=2), pixel_range
    return model


def assert_as_in_training(actual, files, model):
    expected = np.stack([data.read_image(file, model) for file in files])
    errors = np.abs(np.reshape(actual, expected.shape) - rescale(expected, model.pixel_range))
    errors *= 255 / np.ptp(model.pixel_range)
    assert np.flatnonzero(errors.max(axis=(1, 2, 3)) > 1.01).tolist() == []
    assert errors.mean() < 0.06


@pytest.mark.eager
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("resize", ["pad", "crop", "stretch"])
def test_images_are_prepared_as_in_training(resize, channels):
    import tensorflow as tf

    model = model_for(resize, channels, (-1, 1))
    modes = ["RGB", "L", "RGBA", "LA", "RGB", "RGB", "RGB"]
    images = [photo(*size, mode) for size, mode in zip(SIZES, modes, strict=True)]
    arrays = (tf.constant(np.atleast_3d(np.asarray(image))[None]) for image in images)
    prepared = [_image_input.prepare_images(x, kc.task.task_of(model)) for x in arrays]
    assert_as_in_training(prepared, list(map(encoded, images)), model)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    import tensorflow as tf

    model, path = model_for("pad", 3), tmp_path_factory.mktemp("photos") / "saved"
    kc.export_saved_model(model, path, verbose=False)
    return model, tf.saved_model.load(str(path)), path


def test_files_are_decoded_and_rotated_as_in_training(saved):
    import tensorflow as tf

    model, loaded, path = saved
    image = photo(40, 23)
    files = [encoded(image, "JPEG", turn, endian) for turn in range(1, 9) for endian in "<>"]
    files += [
        encoded(image, "JPEG", 6, progressive=True, icc_profile=bytes(99)),
        encoded(image, "PNG", 8),
    ]
    files += [encoded(photo(9, 30, mode)) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")]
    few_colours = image.quantize(4)
    files += [
        encoded(few_colours),
        encoded(few_colours, transparency=1),
        encoded(image.convert("CMYK"), "JPEG"),
    ]
    files += [encoded(photo(9, 30, "L"), "JPEG"), encoded(image.convert("P"), transparency=0)]
    files += [encoded(image, "JPEG", exif=b"Exif\0\0" + x) for x in (b"MM", b"II*\0" + b"\xff" * 9)]
    outputs = loaded.signatures["from_bytes"](data=tf.constant(files))
    assert outputs.keys() == loaded.signatures["serving_default"].structured_outputs.keys()
    assert_as_in_training(outputs["scores"], files, model)
    description = json.loads((path / "assets.extra/classes.json").read_text())
    assert (description["channel_order"], description["filter"]) == ("RGB", "bilinear, antialiased")


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_a_saved_model_takes_images_of_any_size_and_channels(saved, mode):
    import tensorflow as tf

    model, loaded, _ = saved
    images = [photo(31, 50, mode), photo(31, 50, mode).rotate(180)]
    batch = tf.constant(np.stack([np.atleast_3d(np.asarray(x)) for x in images]))
    scores = loaded.signatures["from_image"](image=batch)["scores"]
    assert_as_in_training(scores, list(map(encoded, images)), model)


def test_what_cannot_be_decoded_is_an_error(saved):
    import tensorflow as tf

    png, jpeg = encoded(photo(40, 23)), encoded(photo(215, 320), "JPEG")
    huge = png[:16] + (20_000).to_bytes(4) * 2 + png[24:]
    cases = {b"": "JPEG or PNG", encoded(photo(5, 7), "GIF"): "JPEG or PNG", huge: "Scale it down"}
    cases |= {png[:60]: "PNG", jpeg[:30]: "JPEG", jpeg[: len(jpeg) // 2]: "JPEG"}
    for file, message in cases.items():
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            saved[1].signatures["from_bytes"](data=tf.constant([png, file]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="1 to 4 channels"):
        saved[1].signatures["from_image"](image=tf.zeros((1, 9, 9, 5), "uint8"))


@pytest.mark.parametrize(
    "changes",
    [
        {"image_shape": (9, 3)},
        {"image_shape": (9, 9, 5)},
        {"raw_values": True},
        {"pixel_range": (0, 4095)},
        {"reading": Preprocessing("patch")},
    ],
)
def test_only_models_of_8_bit_images_take_photos(changes):
    fields = {
        "image_shape": (9, 9, 3),
        "class_names": [],
        "pixel_range": (0, 255),
        "multi_label": False,
    }
    assert _image_input.takes_photos(Task(**fields))
    assert not _image_input.takes_photos(Task(**fields | changes))


def test_inputs_that_do_not_apply_are_refused(tmp_path):
    signals = keras.Sequential([keras.Input((9, 3)), keras.layers.Flatten()])
    with pytest.raises(ValueError, match="8-bit grey or RGB"):
        kc.export_onnx(signals, tmp_path / "a.onnx", any_size=True)
    with pytest.raises(ValueError, match="Choose one"):
        kc.export_tflite(
            model_for("pad", 3), tmp_path / "a.tflite", any_size=True, target="mediapipe"
        )
    with pytest.raises(ValueError, match="`target` must be"):
        kc.export_tflite(model_for("pad", 3), tmp_path / "a.tflite", target="android")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "resize", "channels"),
    [("a.tflite", "pad", 3), ("a.tflite", "crop", 1), ("a.onnx", "pad", 1)],
)
def test_tflite_and_onnx_take_any_size(name, resize, channels, tmp_path):
    import onnxruntime

    model, file = model_for(resize, channels, (0, 1)), tmp_path / name
    images = [photo(*size) for size in SIZES[:-1]]
    batches = [np.asarray(image)[None] for image in images]
    if name == "a.onnx":
        kc.export_onnx(model, file, any_size=True, verbose=False)
        session = onnxruntime.InferenceSession(file)
        scores = [session.run(["scores"], {"image": x})[0] for x in batches]
    else:
        kc.export_tflite(model, file, any_size=True, verbose=False)
        runner, _ = open_tflite(file.read_bytes())
        scores = [runner(image=x)["scores"] for x in batches]
    assert_as_in_training(scores, list(map(encoded, images)), model)
    samples = separable(3, (12, 10, channels), 3)[0]  # as the commands pass them
    np.testing.assert_allclose(
        load_predictor(file).scores(samples), samples.reshape(3, -1) / 255, atol=1e-6
    )


CLASSIFY = """
import json, sys
import mediapipe as mp
import numpy as np
from mediapipe.tasks.metadata.metadata_schema_py_generated import ModelMetadataT
from mediapipe.tasks.python import BaseOptions, vision
from ai_edge_litert.schema_py_generated import ModelT

model = ModelT.InitFromPackedBuf(open(sys.argv[3], "rb").read())
(entry,) = (x for x in model.metadata if x.name == b"TFLITE_METADATA")
stored = ModelMetadataT.InitFromPackedBuf(bytes(model.buffers[entry.buffer].data))
(image,) = stored.subgraphMetadata[0].inputTensorMetadata
normalization = image.processUnits[0].options
print(json.dumps([image.name.decode(), float(normalization.mean[0]), float(normalization.std[0])]))
options = vision.ImageClassifierOptions(BaseOptions(model_asset_path=sys.argv[1]))
with vision.ImageClassifier.create_from_options(options) as classifier:
    for pixels in np.load(sys.argv[2]):
        heads = classifier.classify(mp.Image(mp.ImageFormat.SRGB, pixels)).classifications
        best = {x.head_name: x.categories[0] for x in heads}
        print(json.dumps({name: [x.category_name, x.score] for name, x in best.items()}))
"""


@pytest.mark.slow
def test_mediapipe_runs_its_file_and_reads_the_metadata_of_any(tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    names = ["ant", "bée", "two\nlines"]
    model = tiny_model("stm", (12, 10, 1), 3, class_names=names, pixel_range=(-1, 1))
    images, labels = separable(64, (12, 10, 1), 3)
    x = rescale(images, (-1, 1))
    model.compile(learning_rate=0.02)
    model.fit(x, labels, epochs=10, batch_size=16, verbose=0)
    kc.models.fit_familiarity(model, x)
    kc.export_tflite(model, tmp_path / "m.tflite", target="mediapipe", verbose=False)
    kc.export_tflite(model, plain := tmp_path / "plain.tflite", verbose=False)
    np.save(tmp_path / "images.npy", images.repeat(3, axis=-1))
    output = run(
        sys.executable, "-c", CLASSIFY, tmp_path / "m.tflite", tmp_path / "images.npy", plain
    )
    stored, *answers = map(json.loads, output.stdout.splitlines())

    assert stored == ["image", 127.5, 127.5]
    scores, shown = model.predict(x, verbose=0), ["ant", "bée", "two lines"]
    assert len(set(scores.argmax(axis=1))) == 3
    assert list(answers[0]) == ["scores", "familiarity"]
    assert [x["scores"][0] for x in answers] == [shown[k] for k in scores.argmax(axis=1)]
    familiarity = model.familiarity(x)
    np.testing.assert_allclose([x["familiarity"][1] for x in answers], familiarity, atol=0.01)
    for file in (plain, tmp_path / "m.tflite"):
        np.testing.assert_allclose(
            load_predictor(file).outputs(images)["familiarity"], familiarity, atol=0.01
        )
    tensors = Interpreter(str(plain)).get_output_details()
    assert {x["name"] for x in tensors} == {"scores", "poses", "familiarity"}
    assert zipfile.ZipFile(plain).read("labels.txt").decode().splitlines() == shown
