"""With a validation fraction of 0, a run trains on everything and keeps its last epoch."""

import json

import numpy as np
import pytest
from formats import write_smallnorb
from helpers import TINY, TINY_OPTIONS, needs_tensorflow, save_npz

import keras_capsules as kc
from keras_capsules import training, tuning

pytestmark = [pytest.mark.eager, pytest.mark.usefixtures("no_export")]


@needs_tensorflow
def test_the_commands(tmp_path, cli):
    source, run = save_npz(tmp_path / "d.npz", 40), tmp_path / "run"
    options = [*TINY_OPTIONS, "--validation-fraction", 0, "--monitor", "auc", "--output-dir", run]
    assert "the last epoch is kept" in cli("train", source, *options, "--epochs", 1)
    cli("train", "--resume", "--epochs", 2, "--output-dir", run)
    results, model = json.loads((run / "results.json").read_text()), kc.models.load_model(run)
    assert (results["best_epoch"], results["validation_accuracy"]) == (2, None)
    assert results["calibration"] is model.calibration is None
    assert "calibration_error_before" not in results["test_metrics"]
    last = kc.models.load_model(run / "checkpoint.keras")
    assert all(map(np.array_equal, model.get_weights(), last.get_weights()))
    assert (run / "samples.csv").read_text().count(",train,") == 37
    assert "no calibration" in cli("evaluate", run)
    assert "without validation" in cli("evaluate", run, "--split", "validation", status=1)
    cli("report", run)
    assert "not calibrated" in (run / "report.html").read_text("utf-8")
    assert "classes agree" in cli(
        "export", run, tmp_path / "m.tflite", "--quantization", "int8", "--max-accuracy-loss", 100
    )


def test_the_datas_own_validation_split_is_trained_on(tmp_path):
    write_smallnorb(tmp_path)
    default, whole = (kc.data.load(tmp_path, validation_fraction=share) for share in (0.1, 0))
    assert (len(whole.train), len(whole.validation)) == (
        len(default.train) + len(default.validation),
        0,
    )
    recipe = training.Recipe(arguments=TINY, epochs=1)
    assert training.train(whole, tmp_path / "run", recipe=recipe)["best_epoch"] == 1


def test_folds_work_and_what_needs_validation_data_is_refused(tmp_path):
    images = kc.data.load(save_npz(tmp_path / "d.npz", 30), validation_fraction=0)
    with pytest.raises(ValueError, match="`patience` needs validation data"):
        training.train(images, tmp_path / "run", recipe=training.Recipe(patience=2))
    with pytest.raises(ValueError, match="search needs validation data"):
        tuning.search(images, tmp_path / "search")
    recipe = training.Recipe(model="cnn", arguments={"stem_filters": 2}, epochs=1, folds=2)
    assert training.train(images, tmp_path / "run", recipe=recipe)["validation_accuracy"] is None
