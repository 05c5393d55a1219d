"""The end of a run: its calibration, its score and its export."""

import importlib
import platform
from typing import Any

import keras

import keras_capsules
from keras_capsules._backend import tensorflow
from keras_capsules._files import shell_word
from keras_capsules.data import ImageData, _runs
from keras_capsules.evaluation import _calibration
from keras_capsules.evaluation._predictions import Predictions
from keras_capsules.export import _predictor, _serving, export_saved_model
from keras_capsules.models import CapsuleClassifier, _storage, _value_scale
from keras_capsules.models._effect import routing_effect
from keras_capsules.models._task import rescale
from keras_capsules.training._run_folder import Progress, RunFolder


def calibrated(folder: RunFolder, data: ImageData) -> Any:
    """The best model, with a calibration and its data's scale, which its file gains too."""
    best, held_out = _storage.load_model(folder.model, compile=True), data.validation
    scores = _predictor.from_keras(best).scores(held_out.images)
    _storage.set_calibration(best, _calibration.fit(scores, held_out.labels, data.multi_label))
    samples = (rescale(block, best.pixel_range) for block in _runs.training_blocks(data))
    best.value_scale = _value_scale.measured(_value_scale.extremes(samples))
    if isinstance(best, CapsuleClassifier):
        best.schedule_steps = None  # a later `fit` is a run of its own
    folder.save(best, folder.progress(folder.model), folder.model)
    folder.keep_samples(rescale(_runs.typical_samples(data), best.pixel_range))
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
