"""Signals, volumes and deep images, from their files to the exports."""

import csv
import json
import re
import shutil

import keras
import layouts
import numpy as np
import pytest
from helpers import TINY_OPTIONS, assert_close, needs_tensorflow, numpy, tiny_model
from layouts import SIGNALS, X, Y, table
from PIL import Image

import keras_capsules as kc
from keras_capsules import data, training
from keras_capsules.export._predictor import load_predictor

pytestmark = needs_tensorflow
QUICK = ["--epochs", 1, "--passes", 1]


def scores_in(output):
    heading, *rows = csv.reader(output.splitlines())
    first = 3 + len({"probability", "familiarity", "unfamiliar"} & set(heading))
    return [row[0] for row in rows], np.array([row[first:] for row in rows], float)


def test_inspect(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = layouts.table_over_storage_folders(tmp_path / "lesions").source
    options = ["--label-column", "dx", "--group-column", "lesion_id", "--skip-unreadable"]
    (source / "SKIN_images_part_1/IMG_0000.png").write_text("damaged")
    shown = cli("inspect", source, *options)
    for words in (
        *("Layout: file-table", "6x6x1 images, 3 classes", "Values: 0 to 255", "Groups: "),
        *("files 'image_id'; groups 'lesion_id'; labels 'dx'", "Warning: Skipped 1"),
    ):
        assert words in shown
    assert np.ptp(Image.open("contact-sheet.png")) > 0

    first = (tmp_path / "contact-sheet.png").read_bytes()
    assert "23x1 signals" in cli("inspect", layouts.ucr_folder(tmp_path / "ucr").source)
    assert "--overwrite" in cli("inspect", "--output", "contact-sheet.png", status=1)
    assert (tmp_path / "contact-sheet.png").read_bytes() == first
    assert (tmp_path / "contact-sheet-2.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ucr_folder", [*TINY_OPTIONS, "--augment", "shift,warp,light"]),
        ("npz_of_cubes", [*TINY_OPTIONS, "--augment", "mirror"]),
        (
            "npz_of_cubes",
            ["--model", "matrix", "--set", "capsule_types=2,2,2", "--set", "routing_iterations=2"],
        ),
    ],
)
@pytest.mark.eager
def test_from_training_to_tflite(cli, tmp_path, name, options, with_blobs):
    case, run = layouts.WRITERS[name](tmp_path), tmp_path / ".run"
    cli("train", case.source, "--output-dir", run, *QUICK, *options)
    cli("export", run, run / "model.tflite", "--data", case.source)
    cli("report", run)
    assert (run / "report.html").read_text().count("<img") == (7 if "matrix" in options else 11)
    expected = numpy(keras.saving.load_model(run / "model.keras")(np.float32(case.samples)))
    np.save(file := tmp_path / ".new.npy", case.samples[..., 0])
    for form in ("saved_model", "model.tflite"):
        names, scores = scores_in(cli("predict", run / form, file, "--scores"))
        assert names[2] == f"{file}:3"
        assert_close(scores, expected, 2e-3)
    accuracy = json.loads((run / "results.json").read_text())["test_accuracy"]
    assert f"{accuracy:.2%}" in cli("evaluate", run / "model.tflite")


@pytest.mark.slow
@pytest.mark.eager
def test_signals_are_tuned(cli, tmp_path, no_export):
    source, folder = layouts.npy_files(tmp_path).source, tmp_path / ".search"
    cli("tune", source, "--output-dir", folder, "--max-trials", 1, *QUICK, *TINY_OPTIONS)
    assert keras.saving.load_model(folder / "best/model.keras").image_shape == (23, 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cnn", "own"])
@pytest.mark.eager
def test_deep_images_carry_their_scale_into_the_exports(cli, tmp_path, kind):
    case, run = layouts.twelve_bit_tiffs(tmp_path / "scans"), tmp_path / "run"
    loaded = data.load(case.source)
    model = tiny_model("stm", (6, 6, 1), 3) if kind == "own" else kind
    training.train(loaded, run, model=model, recipe=training.Recipe(epochs=1), verbose=False)
    stored = keras.saving.load_model(run / "model.keras")
    unit = numpy(stored.layers[1](np.float32(case.samples)))
    assert_close(unit, (case.samples - 3) / 4080)
    exported = load_predictor(run / "saved_model")
    assert (exported.pixel_range, exported.raw_values) == ((3, 4083), True)
    file = case.source / layouts.name(5) / "5.tif"
    for form in (run, run / "saved_model"):
        scores = scores_in(cli("predict", form, file, "--scores"))[1]
        assert_close(scores, numpy(stored(np.float32(case.samples[5:6]))), 2e-3)


def test_a_model_with_another_range_is_refused_deep_images(tmp_path):
    loaded = data.load(layouts.twelve_bit_tiffs(tmp_path / "scans").source)
    model = tiny_model("stm", (6, 6, 1), 3, pixel_range=(0, 1))
    with pytest.raises(ValueError, match=r"pixel_range=data\.pixel_range"):
        training.train(loaded, tmp_path / "run", model=model)


@pytest.mark.eager
def test_predict_takes_tables_and_arrays(cli, tmp_path):
    model = kc.models.plain_cnn((6, 6, 1), 3, stem_filters=2)
    model.save(file := tmp_path / "model.keras")
    np.savez(tmp_path / "a.npz", images=X[..., 0] / 255)
    np.save(tmp_path / "flat.npy", X.reshape(len(X), -1))
    pixels = [f"pixel{n}" for n in range(36)]
    for source in (
        table(tmp_path / "a.csv", ("id", *pixels), lambda i: (i, *X[i].ravel())),
        table(tmp_path / "b.csv", None, lambda i: X[i].ravel()),
        table(tmp_path / "c.csv", None, lambda i: (*X[i].ravel(), Y[i])),
        layouts.pixels_in_one_cell(tmp_path).source,
        tmp_path / "a.npz",
        tmp_path / "flat.npy",
    ):
        names, scores = scores_in(cli("predict", file, source, "--scores"))
        assert names[-1] == f"{source}:48"
        assert_close(scores, numpy(model(np.float32(X))), 5e-4)
    np.save(tmp_path / "signals.npy", SIGNALS)
    assert "Scale them" in cli("predict", file, tmp_path / "signals.npy", status=1)


def test_a_scene_is_trained_on_and_mapped(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = np.repeat([3, 8], 30 * 17).reshape(34, 30)
    cube = np.random.default_rng(0).normal(size=(34, 30, 11)) + labels[..., None] * np.arange(11)
    (tmp_path / "field").mkdir()
    np.save("field/cube.npy", cube)
    np.save("field/map.npy", labels * (np.arange(30) > 3))
    cli("train", "field", "--output-dir", "run", "--patch-size", 3, "--model", "cnn", *QUICK)
    assert "3x3x11" in cli("inspect", "field", "--patch-size", 3)
    cli("predict", "run", "field/cube.npy")
    assert (np.load("cube-classes.npy") == labels).mean() > 0.9
    assert np.ptp(Image.open("cube-classes.png")) > 0
    shutil.copytree("field", "again")
    np.save("again/map.npy", labels)
    clear = np.ones(labels.shape, bool)
    for name in data.load("field", patch_size=3).samples.query("split in ('train', 'validation')")[
        "name"
    ]:
        row, column = map(int, name.split()[1::2])
        clear[max(row - 2, 0) : row + 3, max(column - 2, 0) : column + 3] = False
    assert f"on {clear.sum()} " in cli("evaluate", "run", "again")
    cli("report", "run")
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert page.count("sets of overlapping or copied samples") == 2  # the methods and the metrics
    assert "Each set of overlapping or copied samples shows only its worst" in page
    assert not re.search("(whole|of the) groups|Each group", page)
