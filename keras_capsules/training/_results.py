"""The end of a run: its score, its export, and a word if it has not learnt."""

import collections
import importlib
import math
import platform
import warnings
from typing import Any

import keras
import numpy as np

import keras_capsules
from keras_capsules._backend import tensorflow
from keras_capsules._files import shell_word
from keras_capsules.data import ImageData
from keras_capsules.evaluation import _calibration
from keras_capsules.evaluation._predictions import Predictions
from keras_capsules.export import _predictor, _serving, export_saved_model
from keras_capsules.models import _storage
from keras_capsules.models._effect import routing_effect
from keras_capsules.training._run_folder import Progress, RunFolder


def calibrated(folder: RunFolder, data: ImageData) -> Any:
    """The best model, with a calibration from the validation data, which its file gains too."""
    best, held_out = _storage.load_model(folder.model, compile=True), data.validation
    scores = _predictor.from_keras(best).scores(held_out.images)
    _storage.set_calibration(best, _calibration.fit(scores, held_out.labels, data.multi_label))
    folder.save(best, folder.progress(folder.model), folder.model)
    return best


def test_predictions(folder: RunFolder, data: ImageData) -> Predictions:
    """Those that the run stored. Release 0.1 stored none."""
    if folder.predictions.is_file():
        return Predictions.load(folder.predictions)
    return Predictions.of(_predictor.load_predictor(folder.path), data.test)


def scored(folder: RunFolder, data: ImageData, progress: Progress, seed: int) -> dict[str, Any]:
    best, backend = calibrated(folder, data), keras.config.backend()
    predictions = Predictions.of(_predictor.from_keras(best), data.test)
    folder.write_predictions(predictions)
    summary, watched = predictions.summary(seed), f"val_{progress.monitor}"
    effect = routing_effect(best, data.validation.images, data.validation.labels)
    return {
        "versions": {
            "keras_capsules": keras_capsules.__version__,
            "keras": keras.__version__,
            backend: str(importlib.import_module(backend).__version__),
            "python": platform.python_version(),
        },
        "class_names": list(best.class_names),
        "parameters": best.count_params(),
        "epochs_run": len(progress.history),
        "best_epoch": progress.best()["epoch"],
        "training_seconds": round(progress.seconds, 1),
        "validation_accuracy": progress.best()["val_accuracy"],
        f"validation_{progress.monitor}": progress.best()[watched],
        "test_accuracy": _serving.accuracy(predictions.scores, data.test.labels, data.multi_label),
        **{f"test_{key}": part for key, part in summary.items()},
        "calibration": list(best.calibration),
        **({"routing": effect} if effect else {}),
    }


def export(folder: RunFolder, verbose: bool) -> None:
    """Write the run's SavedModel if it has none, or say how to."""
    if folder.saved_model.exists():
        return
    if tensorflow():
        export_saved_model(_storage.load_keras(folder.model), folder.saved_model, verbose=verbose)
    elif verbose:
        print(
            "Exports need TensorFlow. Where it is installed, run: keras-capsules export "
            f"{shell_word(folder.model)} {shell_word(folder.saved_model)}"
        )


def warn_of_collapse(history: list[dict[str, float]], labels: np.ndarray) -> None:
    """Compare validation accuracy with that of always giving the most common answer."""
    answers = collections.Counter(row.tobytes() for row in labels)
    chance = max(answers.values()) / len(labels)
    luck = min(2 * math.sqrt(chance * (1 - chance) / len(labels)), (1 - chance) / 4)
    best, last = max(row["val_accuracy"] for row in history), history[-1]["val_accuracy"]
    if len(answers) == 1 or last > chance + luck:
        return
    constant = f"always giving the most common answer scores {chance:.2%}"
    if best > chance + luck:
        found = (
            f"Training collapsed: validation accuracy fell from {best:.2%} to {last:.2%}, and "
            f"{constant}. The best epoch was kept. Try a lower learning rate."
        )
    else:
        found = (
            f"The model is at chance: its best validation accuracy is {best:.2%}, and {constant}. "
            "Try a lower learning rate or more epochs, and check the labels."
        )
    warnings.warn(found, RuntimeWarning, stacklevel=4)
