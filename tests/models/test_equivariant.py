"""The equivariant models keep their promise in training, in runs, in files and in exports."""

import csv
import json

import keras
import keras_tuner
import numpy as np
import pytest
from helpers import assert_close, compute, needs_tensorflow, save_npz, separable, tiny_model
from PIL import Image

import keras_capsules as kc
from keras_capsules import plotting, tuning
from keras_capsules.export import load_predictor
from keras_capsules.training import Recipe, complete_settings, resolve_model

TINY = {"stem_filters": 4, "primary_types": 2, "primary_dim": 4, "class_dim": 6}


def quarter_turned(images):
    return np.rot90(images, 1, (1, 2)).astype("float32")


def assert_moved(before, after, degrees):
    np.testing.assert_allclose((after - before - degrees + 180) % 360, 180, atol=0.1)


def assert_equivariant(model, images):
    turned = quarter_turned(images)
    assert_close(compute(model, turned), compute(model, images), 1e-4)
    assert_moved(model.angles(images), model.angles(turned), 90)


@pytest.mark.parametrize(("side", "options"), [(13, {}), (12, {"orientations": 4, "mirror": True})])
def test_it_rotates_with_the_image_before_and_after_training_and_saving(side, options, tmp_path):
    x, y = separable(48, (side, side, 3), 4)
    model = kc.EquivariantCapsNet(x.shape[1:], 4, **TINY, **options)
    assert_equivariant(model, x[:4])
    model.compile(muon=True, learning_rate=2e-2)
    model.fit(x, y, batch_size=16, epochs=30, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_equivariant(loaded, x[:4])
    assert_close(compute(loaded, x[:4]), compute(model, x[:4]))
    assert (compute(loaded, quarter_turned(x)).argmax(axis=1) == y).mean() >= 0.9


@pytest.mark.parametrize("sides", [(1, 1), (3, 8), (45, 22), (100, 100)])
def test_any_size_will_do(sides):
    x = separable(2, (*sides, 1), 2)[0]
    model = kc.EquivariantCapsNet(x.shape[1:], 2, orientations=4, **TINY)
    assert_close(compute(model, x[:, ::-1, ::-1].copy()), compute(model, x), 1e-4)


def test_a_symmetric_image_has_no_certain_angle():
    x = separable(3, (12, 12, 1), 3)[0].astype("float32")
    model = kc.EquivariantCapsNet(x.shape[1:], 3, **TINY)
    plain, symmetric = (
        model.angles(images, return_certainty=True)[1]
        for images in (x, x / 2 + x[:, ::-1, ::-1] / 2)
    )
    assert symmetric.max() < 1e-3 < plain.min()


def test_only_equivariant_capsules_have_angles():
    x = separable(2, (9, 9, 1), 2)[0]
    stack = [kc.layers.EquivariantConv(4, 3), kc.layers.EquivariantCapsule(2, 4)]
    assert_equivariant(kc.CapsuleClassifier((9, 9, 1), 2, encoder=keras.Sequential(stack)), x)
    with pytest.raises(ValueError, match="hold no angle"):
        tiny_model("stm", (9, 9, 1), 2).angles(x)


def test_the_cnn_with_that_stem_does_not_change_under_rotation():
    x = separable(3, (14, 14, 3), 3)[0]
    model = kc.models.plain_cnn(x.shape[1:], 3, stem="equivariant", stem_filters=2)
    scores = compute(model, x)
    assert_close(compute(model, quarter_turned(x)), scores)
    assert np.abs(compute(model, x[:, ::-1].copy()) - scores).max() > 1e-4
    with pytest.raises(ValueError, match='need stem="equivariant"'):
        kc.models.plain_cnn(x.shape[1:], 3, orientations=8)
    with pytest.raises(ValueError, match="images and not signals"):
        kc.EquivariantCapsNet((14, 3), 3)


@pytest.mark.slow
@needs_tensorflow
@pytest.mark.eager
@pytest.mark.parametrize(("side", "dtype"), [(11, None), (44, "mixed_float16")])
def test_every_export_rotates_with_the_image(side, dtype, tmp_path):
    x, y = separable(6, (side, side, 3), 3)
    model = kc.EquivariantCapsNet(x.shape[1:], 3, dtype=dtype, **TINY)
    model.compile()
    model.fit(x, y, epochs=2, verbose=0)
    exports = {"m.onnx": kc.export_onnx, "m.tflite": kc.export_tflite, "m": kc.export_saved_model}
    for name, export in exports.items():
        export(model, tmp_path / name)
        stored = load_predictor(tmp_path / name)
        upright, turned = stored.outputs(x), stored.outputs(quarter_turned(x))
        np.testing.assert_allclose(turned["scores"], upright["scores"], atol=1e-4)
        assert_moved(upright["angles"], turned["angles"], 90)
        assert all(np.isfinite(v).all() for v in stored.outputs(np.zeros_like(x)).values())
        if dtype is None:
            angles, certainty = model.angles(x, return_certainty=True)
            assert_moved(angles, upright["angles"], 0)
            assert_close(upright["angle_certainty"], certainty, 1e-3)
    if dtype is None:  # which works only if the convolutions' kernels are constants in the file
        report = kc.export_tflite(
            model, tmp_path / "q.tflite", quantization="int8", max_accuracy_loss=100
        )
        assert report["max_difference"] < 0.05


@pytest.mark.slow
@needs_tensorflow
def test_its_run_resumes_predicts_angles_and_draws_them(cli, tmp_path, no_export):
    digits, run = save_npz(tmp_path / "x.npz", shape=(12, 12, 1)), tmp_path / "run"
    options = [word for item in TINY.items() for word in ("--set", "{}={}".format(*item))]
    cli("train", digits, "--model=equivariant", *options, "--epochs=1", "--output-dir", run)
    cli("train", "--resume", "--epochs=2", "--output-dir", run)
    assert "jitter" in json.loads((run / "results.json").read_text())["settings"]["augment"]
    image = np.load(digits)["x"][0, :, :, 0]
    for turns in range(2):
        Image.fromarray(np.rot90(image, turns)).save(tmp_path / f"{turns}.png")
    printed = cli("predict", run, tmp_path / "0.png", tmp_path / "1.png", "--scores")
    rows = list(csv.DictReader(printed.splitlines()))
    assert list(rows[0])[2:7] == ["score", "probability", "angle", "angle_certainty", "ant"]
    assert_moved(*(float(row["angle"]) for row in rows), 90)
    cli("report", run)
    assert "<h2>Angles</h2>" in (run / "report.html").read_text("utf-8")


def test_the_picture_rotates_all_samples_to_one_orientation():
    image = separable(1, (13, 13, 1), 2)[0][0]
    images = np.stack([np.rot90(image, turns) for turns in range(4)])
    model = kc.EquivariantCapsNet(image.shape, 2, **TINY)
    panels = plotting.angles(model, images).axes
    first, *others = (panel.images[0].get_array() for panel in panels[4:])
    np.testing.assert_allclose(others, [first] * 3, atol=2e-3)
    right, down = np.subtract(panels[0].texts[0].xy, 6)
    angle = model.angles(images)[0, compute(model, images)[0].argmax()]
    assert_moved(angle, np.degrees(np.arctan2(-down, right)), 0)


@pytest.mark.parametrize(
    ("model", "arguments", "turns"),
    [
        ("equivariant", {}, ["jitter"]),
        ("equivariant", {"orientations": 4}, ["turn"]),
        ("cnn", {"stem": "equivariant"}, ["turn"]),
        ("cnn", {"stem": "equivariant", "orientations": 16}, ["jitter"]),
        ("cnn", {}, []),
    ],
)
def test_the_recipe_adds_rotations_between_orientations(model, arguments, turns, tmp_path):
    data = kc.data.load(save_npz(tmp_path / "x.npz"))

    def augment(**recipe):
        return list(complete_settings(*resolve_model(Recipe(**recipe)), data).augment)

    assert augment(model=model, arguments=arguments) == [*turns, *augment()]
    assert augment(model=model, arguments=arguments, augment=["flip"]) == ["flip"]


def test_it_can_be_tuned():
    hypermodel = tuning.CapsuleHyperModel((12, 12, 1), 3, model="equivariant")
    hp = keras_tuner.HyperParameters()
    hypermodel.declare_hyperparameters(hp)
    hp.values.update(routing_iterations=2, l2_weight=1e-3)
    model = hypermodel.build(hp)
    assert (model.has_angles, model.routing_iterations, model.l2_weight) == (True, 2, 1e-3)
