"""A run's files, its interruptions, and the named recipes."""

import csv
import dataclasses
import errno
import json
import os
import shutil
import signal
import warnings
from unittest import mock

import keras
import numpy as np
import pytest
from helpers import ROOT, TINY, save_npz
from tensorflow_modes import as_in_a_test

from keras_capsules import data, training
from keras_capsules.task import Task, numbered_classes
from keras_capsules.training import _callbacks, _presets, _scoring, build_model, resolve_model
from keras_capsules.training._run_folder import Progress, RunFolder

# An epoch has two steps.
RECIPE = training.Recipe(arguments={**TINY, "routing_iterations": 1}, epochs=3, batch_size=48)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return data.load(save_npz(tmp_path_factory.mktemp("data") / "data.npz"))


@pytest.fixture(scope="module")
def uninterrupted(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    training.train(images, folder, recipe=RECIPE, tensorboard=True)
    return folder


@pytest.fixture(scope="module")
def uninterrupted_eager(images, tmp_path_factory):
    """A graph rounds otherwise than eager ops do, which a ReLU can turn into another gradient."""
    folder = tmp_path_factory.mktemp("eager-run")
    with as_in_a_test(eager=True), mock.patch.object(_scoring, "export_saved_model"):
        training.train(images, folder, recipe=RECIPE)
    return folder


def history(folder):
    return list(csv.DictReader((folder / "history.csv").read_text().splitlines()))


def at_step(monkeypatch, step, action):
    original = _callbacks.Checkpointer.on_train_batch_end

    def hook(self, batch, logs=None):
        if self._progress.step + 1 == step:
            action(self)
        original(self, batch, logs)

    monkeypatch.setattr(_callbacks.Checkpointer, "on_train_batch_end", hook)


def assert_same_run(folder, other):
    assert [row["epoch"] for row in history(folder)] == ["1", "2", "3"]
    for name in ("model.keras", "checkpoint.keras"):
        weights = (keras.saving.load_model(f / name).get_weights() for f in (folder, other))
        for pair in zip(*weights, strict=True):
            np.testing.assert_array_equal(*pair)


def test_the_run_folder(uninterrupted, images):
    results = json.loads((uninterrupted / "results.json").read_text())
    scores = keras.saving.load_model(uninterrupted / "model.keras").predict(
        images.test.images, verbose=0
    )
    assert results["test_accuracy"] == pytest.approx(
        np.mean(scores.argmax(1) == images.test.labels)
    )
    assert results["validation_accuracy"] == max(
        float(r["val_accuracy"]) for r in history(uninterrupted)
    )
    assert (results["format_version"], results["seed"]) == (1, 0)
    assert results["class_names"] == ["ant", "bee", "=cow"]
    assert results["versions"]["keras"] == keras.__version__
    assert (uninterrupted / "saved_model/saved_model.pb").is_file()
    assert list((uninterrupted / "tensorboard").rglob("events.*"))


@pytest.mark.eager
@pytest.mark.parametrize("step", [3, 4])
def test_ctrl_c_saves_and_the_resumed_run_is_the_same(
    images, uninterrupted_eager, tmp_path, monkeypatch, no_export, step
):
    """Within an epoch, and at its end."""
    at_step(monkeypatch, step, lambda _: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt, match=f"Saved at step {step}.*--resume"):
        training.train(images, tmp_path, recipe=RECIPE)
    if step == 4:  # as if the process had died between the checkpoint and what derives from it
        (tmp_path / "history.csv").unlink()
    training.train(images, tmp_path, resume=True)
    assert_same_run(tmp_path, uninterrupted_eager)


@pytest.mark.slow
@pytest.mark.eager
def test_a_full_disk_leaves_the_last_checkpoint_whole(
    images, uninterrupted_eager, tmp_path, monkeypatch, no_export
):
    def fail(model, path):
        path.write_bytes(b"half a file")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        at_step(
            patch, 4, lambda checkpointer: patch.setattr(type(checkpointer.model), "save", fail)
        )
        with pytest.raises(OSError, match=r"No space left.*last one is whole"):
            training.train(images, tmp_path, recipe=RECIPE, checkpoint_minutes=0)
    assert RunFolder(tmp_path).progress().step == 3
    assert keras.saving.load_model(tmp_path / "checkpoint.keras").optimizer.iterations == 3
    training.train(images, tmp_path, resume=True)
    assert_same_run(tmp_path, uninterrupted_eager)


@pytest.mark.eager
def test_nan_stops_the_run_and_keeps_the_last_good_model(images, tmp_path, monkeypatch):
    at_step(monkeypatch, 3, lambda g: g.model.weights[0].assign(g.model.weights[0] * np.nan))
    with pytest.raises(FloatingPointError, match="last good model"):
        training.train(images, tmp_path, recipe=RECIPE, checkpoint_minutes=0)
    for name in ("model.keras", "checkpoint.keras"):
        assert all(
            np.isfinite(w).all() for w in keras.saving.load_model(tmp_path / name).get_weights()
        )


@pytest.mark.eager
def test_folders_are_overwritten_only_on_request(images, uninterrupted, tmp_path, no_export):
    folder = shutil.copytree(uninterrupted, tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    (folder / "report.html").write_text("of the old run")
    before = (folder / "results.json").read_text()
    with pytest.raises(FileExistsError, match="--resume"):
        training.train(images, folder, recipe=RECIPE)
    with pytest.raises(FileExistsError, match="not a run folder"):
        training.train(images, tmp_path, recipe=RECIPE, overwrite=True)
    with pytest.raises(ValueError, match="batch_size=48, not 8"):
        training.train(
            images, folder, recipe=dataclasses.replace(RECIPE, batch_size=8), resume=True
        )
    with pytest.raises(ValueError, match="other data"):
        training.train(data.load(save_npz(tmp_path / "b.npz", seed=1)), folder, resume=True)
    assert (
        training.train(images, folder, resume=True)["best_epoch"]
        == json.loads(before)["best_epoch"]
    )
    assert (folder / "results.json").read_text() == before

    stalled = dataclasses.replace(
        RECIPE, epochs=30, patience=1, learning_rate=1e-9, class_weights=True
    )
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # it may be at chance
        assert training.train(images, folder, recipe=stalled, overwrite=True)["epochs_run"] < 10
    assert not (folder / "report.html").exists()
    assert (folder / "notes.txt").read_text() == "mine"


def test_the_best_epoch_and_patience():
    accuracies = [0.5, 0.7, 0.7, 0.6]
    progress = Progress(
        history=[{"epoch": i + 1, "val_accuracy": a} for i, a in enumerate(accuracies)]
    )
    assert progress.best()["epoch"] == 3
    assert (progress.is_out_of_patience(2), progress.is_out_of_patience(3)) == (True, False)


@pytest.mark.eager
def test_a_run_from_release_0_1_resumes(tmp_path, no_export):
    released = ROOT / "tests/released/0.1"
    folder = shutil.copytree(released / "search/best", tmp_path / "run")
    recipe = dataclasses.replace(training.load_recipe(folder / "results.json"), epochs=2)
    training.train(data.load(released / "data.npz"), folder, recipe=recipe, resume=True)
    assert history(folder)[0] == history(released / "search/best")[0]
    assert len(history(folder)) == 2


@pytest.mark.parametrize("name", _presets.PRESETS)
def test_named_recipes_build_models_of_their_size(name):
    recipe = training.load_recipe(name)
    builder = resolve_model(recipe)[1]
    settings = training.complete_model_settings(recipe, builder, "image", timed=False)
    model = build_model(settings, builder, Task((28, 28, 1), numbered_classes(10), (0, 255), False))
    size = sum(layer.count_params() for layer in model.layers if layer.name != "decoder")
    is_2017 = recipe.arguments.get("stem") == "paper" and recipe.model != "matrix"
    assert (size > 1e6) == (is_2017 or name.startswith(("cifar", "svhn-deepcaps")))
    assert (size > 2e6) == (is_2017 or name == "svhn-deepcaps")
    assert recipe.muon in (None, settings.muon)
    assert type(model.optimizer).__name__ == ("ScheduledMuon" if settings.muon else "ScheduledAdam")


def test_named_recipes_are_not_shared():
    for name in ("paper-stm", "matrix-mnist"):
        before = dataclasses.asdict(training.load_recipe(name))
        training.load_recipe(name).arguments["stem"] = "pooled"
        assert dataclasses.asdict(training.load_recipe(name)) == before
    assert training.load_recipe("paper-capsnet").arguments == {"stem": "paper", "sharpness": None}


def test_a_list_as_the_stem_is_refused_with_the_stems_names(tmp_path):
    recipe = training.Recipe(arguments={"stem": ["paper", "wide"]})
    with pytest.raises(ValueError, match="`stem` must be a Keras model or one of 'paper'"):
        training.train(data.load(limit=64), tmp_path / "run", recipe=recipe)


def test_bad_recipes_are_named():
    with pytest.raises(ValueError, match=r"no setting 'attention'.*routing_iterations"):
        training.Recipe(model="capsnet", arguments={"attention": True})
    with pytest.raises(FileNotFoundError, match="named recipe"):
        training.load_recipe("nothing")
