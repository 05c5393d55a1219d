"""A run and its report state only what is true."""

import csv

import keras
import numpy as np
import pytest
from helpers import TINY, linear, needs_tensorflow, save_npz, separable
from layouts import pictures

import keras_capsules as kc
from keras_capsules import data, training
from keras_capsules.cli import _methods
from keras_capsules.training import RunFolder, finished_run

pytestmark = [pytest.mark.eager, pytest.mark.usefixtures("no_export")]
ONE_EPOCH = training.Recipe(epochs=1, arguments=TINY)
PLAIN = {"model": linear, "recipe": training.Recipe(epochs=1)}


@pytest.fixture
def images(tmp_path):
    return data.load(save_npz(tmp_path / "data.npz"))


def methods(folder):
    return _methods.describe_run(RunFolder(folder), finished_run(RunFolder(folder))[1])


def test_a_built_in_model_too_must_survive_saving_before_it_trains(images, tmp_path, monkeypatch):
    config_of = kc.STMCapsNet.get_config
    monkeypatch.setattr(
        kc.STMCapsNet, "get_config", lambda self: {**config_of(self), "standardize": True}
    )
    with pytest.raises(ValueError, match="other answers after it is saved"):
        training.train(images, tmp_path / "run", recipe=ONE_EPOCH)
    assert not (tmp_path / "run/run.json").exists()


@needs_tensorflow
def test_the_saved_model_must_give_the_reported_validation_score(images, tmp_path):
    def spoil(logs):
        kernel = spoiling.model.trainable_weights[0]
        kernel.assign(-kernel)

    spoiling = keras.callbacks.LambdaCallback(on_test_end=spoil)
    recipe = training.Recipe(epochs=1, passes=10, learning_rate=0.1)
    with pytest.raises(RuntimeError, match=r"scores 0\.00% .* reported 100\.00%"):
        training.train(images, tmp_path / "run", model=linear, recipe=recipe, callbacks=[spoiling])
    assert not (tmp_path / "run/results.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["stm", "capsnet", "cnn"])
def test_a_run_of_eight_steps_learns(model, tmp_path):
    recipe = training.Recipe(model=model, epochs=1)
    assert (
        training.train(data.load(limit=500), tmp_path, recipe=recipe)["validation_accuracy"] > 0.5
    )


def test_means_over_classes_need_two_classes():
    scores = np.tile([0.8, 0.1, 0.1], (6, 1))
    metrics = kc.evaluation.summarize([0] * 6, scores)["metrics"]
    assert metrics["accuracy"] == 1
    assert not {"balanced_accuracy", "macro_f1", "macro_recall", "auc"} & metrics.keys()
    assert kc.evaluation.summarize([0] * 5 + [1], scores)["metrics"]["balanced_accuracy"] == 0.5


@pytest.mark.parametrize("tested", [1, 2])
def test_classes_that_the_test_split_lacks_are_named_or_refused(tested, tmp_path, capsys):
    x, y = separable(90, (6, 5, 1), 3)
    test = 60 + np.flatnonzero(y[60:] < tested)
    np.savez(tmp_path / "a.npz", x_train=x[:60], y_train=y[:60], x_test=x[test], y_test=y[test])
    if tested == 1:
        with pytest.raises(ValueError, match="--folds"):
            training.train(data.load(tmp_path / "a.npz"), tmp_path / "run", **PLAIN)
        return
    training.train(data.load(tmp_path / "a.npz"), tmp_path / "run", **PLAIN)
    for text in (capsys.readouterr().out, methods(tmp_path / "run")):
        assert "No scored sample belongs to '2'. The balanced accuracy" in text


def test_the_methods_claim_only_what_the_run_shows(images, tmp_path):
    constant = keras.callbacks.LearningRateScheduler(lambda epoch: 1e-3)
    training.train(images, run := tmp_path / "run", recipe=ONE_EPOCH, callbacks=[constant])
    text = methods(run)
    assert "variant of STM-CapsNet" in text
    assert "replaced by the library's own 'whitened' stem" in text
    assert "found no identical samples" in text
    assert "altered copies may have been in different splits" in text
    assert ("callback set" in text, "cosine" in text) == (True, False)
    rows = list(csv.DictReader((run / "samples.csv").read_text().splitlines()))
    first, tested = (next(x["hash"] for x in rows if x["split"] == k) for k in ("train", "test"))
    (run / "samples.csv").write_text((run / "samples.csv").read_text().replace(tested, first))
    assert "1 sample(s) had an identical copy in another split" in methods(run)


def test_a_report_goes_with_the_results_that_it_shows(images, tmp_path):
    run, longer = tmp_path / "run", training.Recipe(epochs=2)
    training.train(images, run, **PLAIN)
    (report := run / "report.html").write_text("of one epoch")
    training.train(images, run, resume=True, **PLAIN)
    assert report.exists()

    def meanwhile(epoch, logs):
        assert not report.exists()
        assert not (run / "predictions.csv").exists()
        report.write_text("of an unfinished run")

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=meanwhile)]
    training.train(images, run, model=linear, recipe=longer, resume=True, callbacks=callbacks)
    assert not report.exists()


@pytest.mark.parametrize("mark", ";,|")
def test_a_run_reads_its_own_table_whatever_the_names_hold(mark, tmp_path):
    x = separable(30, (6, 5, 1), 2)[0]
    pictures(
        tmp_path / "data", lambda i: f"{mark.join('abcdefg')}{i % 2}/{mark.join('mnopq')}{i}.png", x
    )
    loaded = data.load(tmp_path / "data")
    data.write_sample_table(loaded, tmp_path / "samples.csv")
    record = data.read_sample_table(tmp_path / "samples.csv")
    assert record["name"][record["split"] == "test"].tolist() == list(loaded.test.names)


@pytest.mark.parametrize("name", ["fashion_mnist", "mnist", "svhn"])
def test_the_name_of_a_file_does_not_change_the_training(name, tmp_path):
    x, y = separable(120, (12, 10, 1), 10)
    for file in ("plain.npz", f"{name}.npz"):
        np.savez(tmp_path / file, x=x, y=y)
    plain, named = (data.load(tmp_path / file) for file in ("plain.npz", f"{name}.npz"))
    assert data.default_augmentations(named) == data.default_augmentations(plain) != ("flip",)
    assert data.batches_by_step(named, 4, ["flip"], 0, False)(0)[0].shape[0] == 4
