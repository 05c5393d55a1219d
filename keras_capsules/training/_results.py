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
from keras_capsules.export import _predictor, _serving, export_saved_model
from keras_capsules.training._run_folder import Progress, RunFolder


def scored(best: Any, data: ImageData, progress: Progress) -> dict[str, Any]:
    scores, backend = _predictor.from_keras(best).scores(data.test.images), keras.config.backend()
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
        "test_accuracy": _serving.accuracy(scores, data.test.labels, data.multi_label),
    }


def export(folder: RunFolder, verbose: bool) -> None:
    """Write the run's SavedModel if it has none, or say how to."""
    if folder.saved_model.exists():
        return
    if tensorflow():
        export_saved_model(_predictor.load_keras(folder.model), folder.saved_model, verbose=verbose)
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
