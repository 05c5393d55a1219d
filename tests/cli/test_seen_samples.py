"""A run knows its samples, so none of them is ever passed off as a test."""

import csv
import io
import json
import os
import re
import shutil

import numpy as np
import pytest
from helpers import linear, needs_tensorflow
from PIL import Image

import keras_capsules as kc
from _keras_capsules_cli import main
from keras_capsules import training, tuning
from keras_capsules.training import _scoring

pytestmark = [needs_tensorflow, pytest.mark.eager, pytest.mark.usefixtures("no_export")]

SMALL = ["--model", "cnn", "--set", "head_filters=2", "--epochs", "1"]


def scans(root, patients=range(20), slices=range(3)):
    """Of several proportions."""
    for patient, k in ((patient, k) for patient in patients for k in slices):
        coarse = np.random.default_rng([patient, k]).integers(256, size=(6, 6), dtype="uint8")
        (folder := root / ("=ill", "well")[patient % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(coarse).resize((24 + 8 * k, 32)).save(folder / f"{patient} ({k}).png")
    return root


def listed(run):
    return list(csv.DictReader((run / "samples.csv").read_text().splitlines()))


def names(run, *splits):
    return {row["name"].lstrip("'") for row in listed(run) if row["split"] in splits}


def scored(shown):
    return int(re.search(r"% on (\d+) ", shown)[1])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("known")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_scoring, "export_saved_model", lambda *args, **kwargs: None)
        patch.setattr(os, "environ", dict(os.environ))
        options = [*SMALL, "--set", "stem_filters=2", "--output-dir", str(folder / "run")]
        assert main(["train", str(scans(folder / "scans")), *options]) == 0
    return folder


@pytest.fixture
def run(finished, tmp_path):
    """A copy, with its own data beside it."""
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    plan = json.loads((tmp_path / "run/run.json").read_text())
    plan["data"]["source"] = str(tmp_path / "scans")
    (tmp_path / "run/run.json").write_text(json.dumps(plan))
    return tmp_path / "run"


def test_the_sample_table_lists_every_sample(run):
    rows = listed(run)
    assert list(rows[0]) == ["name", "hash", "label", "group", "split", "note", "order", "gap"]
    assert len({row["hash"] for row in rows}) == len(rows) == 60
    assert {row["label"] for row in rows} == {"'=ill", "well"}
    assert all(f"/{row['group']} (" in row["name"] for row in rows)
    assert len({(row["group"], row["split"]) for row in rows}) == 20
    assert names(run, "test") == set(np.load(run / "predictions.npz")["samples"])


def test_a_moved_copy_is_scored_on_what_is_new(run, tmp_path, cli):
    before, moved = cli("evaluate", run), shutil.move(tmp_path / "scans", tmp_path / "moved")
    shown = cli("evaluate", run, moved)
    assert (shown.split()[1], scored(shown)) == (before.split()[1], 6)
    assert "Left out: 54 sample(s)" in shown
    for file in list(moved.rglob("*.png")):  # under other names, at another size, as JPEG
        smaller = Image.open(file).resize((40, 40))
        smaller.save(file.with_name(f"{file.read_bytes()[-16:-12].hex()}.jpg"), quality=95)
        file.unlink()
    assert scored(cli("evaluate", run, moved)) == 6


@pytest.mark.parametrize("name", ["m.keras", "m.tflite", "m.onnx"])
def test_a_lone_model_knows_its_preprocessing_and_not_its_samples(run, tmp_path, cli, name):
    if name == "m.keras":
        shutil.copy(run / "model.keras", tmp_path / name)
    else:
        cli("export", run, tmp_path / name)
    shown = cli("evaluate", tmp_path / name, tmp_path / "scans")
    assert (scored(shown), "Left out" in shown) == (60, False)
    assert "cannot tell which samples the model has seen" in shown
    stored = np.load(run / "predictions.npz")
    shown = cli(
        "predict", tmp_path / name, *(tmp_path / "scans" / x for x in stored["samples"]), "--scores"
    )
    scores = [row[4:] for row in csv.reader(io.StringIO(shown))][1:]
    np.testing.assert_allclose(np.float32(scores), stored["scores"], atol=2e-4)


def test_a_run_without_its_sketches_and_its_data_still_knows_its_samples(run, tmp_path, cli):
    (run / "seen.npz").unlink()
    moved = shutil.move(tmp_path / "scans", tmp_path / "moved")
    (moved / min(names(run, "train"))).unlink()
    assert scored(cli("evaluate", run, moved)) == 6


def test_new_slices_of_known_patients_are_no_test(run, tmp_path, cli):
    known = sorted({int(row["group"]) for row in listed(run) if row["split"] == "train"})
    outside = scans(tmp_path / "outside", known, slices=(3, 4))
    assert "--group-pattern none" in cli("evaluate", run, outside, status=1)
    assert scored(cli("evaluate", run, outside, "--group-pattern", "none")) == 32
    assert scored(cli("evaluate", run, scans(outside, range(20, 24)))) == 12


def test_a_run_resumes_with_its_own_splits_whatever_was_added_or_renamed(run, tmp_path, cli):
    before, source = listed(run), scans(tmp_path / "scans", range(20, 26))
    (source / "well/1 (0).png").rename(source / "well/0 renamed.png")
    assert scored(cli("evaluate", run)) == 6
    assert "18 sample(s) are new" in cli("train", "--resume", "--epochs", 2, "--output-dir", run)
    assert training.train(kc.data.load(source), run, resume=True)["epochs_run"] == 2
    assert listed(run) == before
    (source / min(names(run, "train"))).unlink()
    assert "1 of the samples" in cli("train", "--resume", "--output-dir", run, status=1)
    assert scored(cli("evaluate", run, source)) == 6 + 18


def test_the_table_may_have_been_through_a_spreadsheet(run, cli):
    before, rows = cli("evaluate", run), csv.reader((run / "samples.csv").read_text().splitlines())
    text = "".join(";".join(row).replace("'", "") + "\r\n" for row in rows)
    (run / "samples.csv").write_text(f"\ufeffMy run\r\n{text};;;;;\r\n", "utf-8")
    assert cli("evaluate", run) == before
    (run / "samples.csv").write_text(text.replace(";train;", ";test;", 3))
    assert "not the data that this run was trained on" in cli("evaluate", run, status=1)


def test_a_run_inherits_what_its_backbone_has_seen(run, tmp_path, cli):
    start = ["train", tmp_path / "scans", *SMALL, "--backbone", run, "--output-dir"]
    for options in (("--seed", 5), ("--folds", 2)):
        assert "has learned from" in cli(*start, tmp_path / "new", *options, status=1)
        assert not (tmp_path / "new/run.json").exists()
    cli(*start, tmp_path / "same")
    assert names(tmp_path / "same", "test") == names(run, "test")

    other = scans(tmp_path / "other/train", range(20, 40)).parent
    scans(other / "test", [*range(40, 44), known := int(listed(run)[0]["group"])])
    cli("train", other, *start[2:], second := tmp_path / "second")
    assert {row["group"] for row in listed(second) if row["split"] == "dropped"} == {str(known)}
    cli("train", "--resume", "--epochs", 2, "--output-dir", second)
    assert scored(cli("evaluate", second)) == 12
    assert scored(cli("evaluate", second, tmp_path / "scans")) == 6


@pytest.mark.parametrize("as_stem", [False, True])
def test_a_run_inherits_what_a_model_passed_in_python_has_seen(run, tmp_path, as_stem):
    images, model = kc.data.load(tmp_path / "scans", seed=5), kc.models.load_model(run)
    if as_stem:
        stem = kc.models.load_backbone(run, images.image_shape)
        model = kc.models.plain_cnn(images.image_shape, 2, stem=stem)
    for folds in (None, 2):
        with pytest.raises(ValueError, match="has learned from"):
            training.train(
                images, tmp_path / "new", model=model, recipe=training.Recipe(folds=folds)
            )
    with pytest.raises(ValueError, match="has learned from"):
        tuning.search(images, tmp_path / "new", model=model)


def test_runs_are_compared_by_their_samples_content(run, tmp_path, cli):
    other = shutil.copytree(run, tmp_path / "other")
    compare = ["compare", run, other, "--output", tmp_path / "c.png", "--overwrite"]
    assert "+0.000" in cli(*compare)
    tested = next(row["hash"] for row in listed(run) if row["split"] == "test")
    (other / "samples.csv").write_text((run / "samples.csv").read_text().replace(tested, "0" * 32))
    assert "other test samples" in cli(*compare)


def test_a_model_outside_its_run_gives_a_warning(run, tmp_path):
    images = kc.data.load(tmp_path / "scans")
    model = kc.models.load_model(shutil.copy(run / "model.keras", tmp_path / "m.keras"))
    with pytest.warns(UserWarning, match="not known which samples"):
        training.train(images, tmp_path / "new", model=model, recipe=training.Recipe(epochs=1))


def test_a_model_that_a_run_trained_in_place_is_not_tested_on_that_data(run, tmp_path):
    images, recipe = kc.data.load(tmp_path / "scans"), training.Recipe(epochs=1)
    model = linear(images.image_shape, 2)
    training.train(images, tmp_path / "first", model=model, recipe=recipe)
    shutil.rmtree(tmp_path / "first")
    with pytest.raises(ValueError, match="has learned from"):
        training.train(kc.data.load(tmp_path / "scans", seed=5), tmp_path / "new", model=model)
