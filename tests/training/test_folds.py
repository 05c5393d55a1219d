"""Cross-validation, and the metrics that runs store."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import linear, save_npz, separable
from sklearn import metrics

import keras_capsules as kc
from keras_capsules import training
from keras_capsules.data import _runs, fold_of
from keras_capsules.training import Recipe, _callbacks

pytestmark = pytest.mark.usefixtures("no_export")


def patient_data(path, count=90):
    """Noisy enough for mistakes. A patient has three scans."""
    x, y = separable(count, (4, 4, 1), 3)
    y[::5] = 0
    np.savez(path, x=x, y=y, patient=np.arange(count) // 3, class_names=["ant", "bee", "=cow"])
    return kc.data.load(path, group_column="patient")


@pytest.mark.parametrize("grouped", [False, True])
def test_folds_cover_all_samples_in_proportion_and_keep_groups_whole(tmp_path, grouped):
    data = patient_data(tmp_path / "d.npz", 240)
    data = data if grouped else kc.data.load(tmp_path / "d.npz", group_column="none")
    with np.load(tmp_path / "d.npz") as stored:
        x, y = stored["x"], stored["y"]
    folds = [fold_of(data, k + 1, 4, 0) for k in range(4)]
    everything = sorted(f"train:{row + 1}" for row in range(240))
    assert sorted(name for fold in folds for name in fold.test.names) == everything
    for fold in folds:
        splits = (fold.train, fold.validation, fold.test)
        assert sorted(name for split in splits for name in split.names) == everything
        assert np.abs(np.bincount(fold.test.labels) - np.bincount(y) / 4).max() <= 1 + 2 * grouped
        for split in splits:
            rows = np.array([int(name[6:]) - 1 for name in split.names])
            assert np.array_equal(split.images[:], x[rows])
            assert np.array_equal(split.labels, y[rows])
            assert not grouped or np.array_equal(split.groups.astype(int), rows // 3)
        assert not grouped or sum(len(set(split.groups)) for split in splits) == 80
    again = _runs.reload(json.loads(json.dumps(_runs.load_arguments(folds[2]))))
    assert _runs.fingerprint(again) == _runs.fingerprint(folds[2])


def test_a_cross_validation_resumes_and_is_summarized(tmp_path, monkeypatch, cli):
    data, run = patient_data(tmp_path / "d.npz"), tmp_path / "run"
    recipe = Recipe(folds=2, epochs=2, batch_size=8, learning_rate=0.1, augment=(), monitor="auc")
    model, save, saves = linear((4, 4, 1), 3), _callbacks.Checkpointer._save, []
    before = model.get_weights()

    def stop_in_the_second_fold(checkpointer):
        save(checkpointer)
        saves.append(1)
        if len(saves) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(_callbacks.Checkpointer, "_save", stop_in_the_second_fold)
    with pytest.raises(KeyboardInterrupt, match=r"Fold 2.*--resume --output-dir \S*run'?$"):
        training.train(data, run, model=model, recipe=recipe)
    assert "is not a finished run" in cli("compare", run, status=1)
    results = training.train(data, run, model=model, resume=True)
    assert len(saves) == 4
    assert all(map(np.array_equal, before, model.get_weights()))

    table = pd.read_csv(run / "predictions.csv", float_precision="round_trip")
    assert len(table) == table["sample"].nunique() == 90
    assert (table.groupby("group")["fold"].nunique() == 1).all()

    def check(stored, rows):
        labels = rows["label"].map({"ant": 0, "bee": 1, "'=cow": 2})
        p = rows.filter(like="probability_").to_numpy()
        f1 = metrics.f1_score(rows["label"], rows["predicted"], average="macro")
        folds = (rows["fold"] == fold for fold in rows["fold"].unique())
        each = [metrics.roc_auc_score(labels[fold], p[fold], multi_class="ovr") for fold in folds]
        assert stored["auc"] == pytest.approx(np.mean(each))
        assert stored["macro_f1"] == pytest.approx(f1)
        assert 0.4 < f1 < 1

    check(results["out_of_fold"]["metrics"], table)
    for number, fold in enumerate(results["folds"], start=1):
        check(fold["test_metrics"], table[table["fold"] == number])
        history = pd.read_csv(run / f"fold-{number}/history.csv")
        assert fold["validation_auc"] == history["val_auc"].max()
    first, second = (fold["test_metrics"]["auc"] for fold in results["folds"])
    assert results["test_metrics"]["auc"] == pytest.approx((first + second) / 2)
    assert results["test_spread"]["auc"] == pytest.approx(abs(first - second) / 2**0.5)

    assert "mean of 2 folds" in cli("evaluate", run)
    assert f"{results['folds'][1]['test_accuracy']:.2%}" in cli("evaluate", run / "fold-2")
    assert "fold-1" in cli("export", run, tmp_path / "m.tflite", status=1)
    cli("report", run)
    page = (run / "report.html").read_text()
    assert "resampling whole groups" in page
    assert page.count(">balanced accuracy<") == 1
    shown = cli("compare", run, run, run / "fold-1", "--output", tmp_path / "c.png").splitlines()
    assert "+0.000 (+0.000 to +0.000)" in shown[2]
    assert "other test samples" in shown[3]
    assert (tmp_path / "c.png").exists()

    (run / "fold-2/notes.txt").write_text("mine")
    monkeypatch.setattr(_callbacks.Checkpointer, "on_train_begin", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        training.train(data, run, model=model, recipe=recipe, overwrite=True)
    left = {p.name for p in run.rglob("*") if p.is_file()}
    assert left == {"run.json", "samples.csv", "seen.npz", "notes.txt"}
    assert (run / "fold-2/run.json").exists()  # so that it is still taken for a run folder


def test_the_monitor_picks_the_epoch():
    scores = [(0.9, 0.6), (0.8, 0.7), (0.8, 0.65)]
    history = [{"epoch": k + 1, "val_accuracy": a, "val_auc": b} for k, (a, b) in enumerate(scores)]
    by_accuracy, by_auc = (
        training.Progress(history=history, monitor=m) for m in ("accuracy", "auc")
    )
    assert (by_accuracy.best()["epoch"], by_accuracy.is_out_of_patience(2)) == (1, True)
    assert (by_auc.best()["epoch"], by_auc.is_out_of_patience(2)) == (2, False)


def test_impossible_folds_are_refused_before_anything_is_written(tmp_path):
    data, shared = kc.data.load(save_npz(tmp_path / "d.npz", 30)), linear((12, 10, 1), 3)
    grouped = patient_data(tmp_path / "g.npz")
    for source, options, folds, words in (
        (data, {}, 11, "samples of each class are too few for 11 folds"),
        (grouped, {}, 31, "groups are too few for 31"),
        (data, {"model": lambda input_shape, num_classes: shared}, 2, "each fold would continue"),
    ):
        with pytest.raises(ValueError, match=words):
            training.train(source, tmp_path / "run", recipe=Recipe(folds=folds), **options)
    assert not (tmp_path / "run").exists()
