"""The end of a run: its calibration, its score and its export."""

import dataclasses
import importlib
import platform

import keras
import numpy as np

import keras_capsules
from keras_capsules import _compat
from keras_capsules._backend import tensorflow
from keras_capsules._files import shell_quote
from keras_capsules.data import ImageData, in_chunks, typical_samples
from keras_capsules.evaluation import Findings, Predictions, fit_calibration
from keras_capsules.export import accuracy_of, export_saved_model, predictor_of
from keras_capsules.models import (
    CapsuleClassifier,
    load_model,
    read_model,
    routing_effect,
    set_calibration,
    to_probabilities,
)
from keras_capsules.task import measured_scale, min_max_per_sample, rescale
from keras_capsules.training import _sensitivity
from keras_capsules.training._run_folder import Progress, Results, RunFolder
from keras_capsules.training._settings import Settings
from keras_capsules.training._validation import truth_of

# How far rounding may move a score, as a share of the largest: on a GPU, and in half precision.
_ROUNDING = {False: 5e-3, True: 5e-2}


def calibrate(
    best: keras.Model, scores: np.ndarray | None, data: ImageData, settings: Settings
) -> None:
    """Give the model what is measured on it. `scores` are those of any validation data."""
    calibration = thresholds = None
    if scores is not None:
        calibration = fit_calibration(scores, data.validation.labels, data.multi_label)
        if settings.sensitivity:
            probabilities = to_probabilities(scores, calibration, data.multi_label)
            thresholds = _sensitivity.thresholds(probabilities, data, settings)
    set_calibration(best, calibration, thresholds)
    samples = (rescale(block, best.pixel_range) for block in in_chunks(data.train.images))
    best.value_scale = measured_scale(min_max_per_sample(samples))
    if isinstance(best, CapsuleClassifier):
        best.schedule_steps = None  # a later `fit` is a run of its own


def _check_validation_score(
    folder: RunFolder, saved: keras.Model, scores: np.ndarray, data: ImageData, reported: float
) -> None:
    """Refuse a saved model that is not the one that was validated. Near ties may go either way."""
    truth = truth_of(data.validation, data)
    half = any("16" in layer.compute_dtype for layer in _compat.all_layers(saved))
    nudge = np.where(truth, 1, -1) * _ROUNDING[half] * np.abs(scores).max()
    least, most, found = (
        accuracy_of(scores + k * nudge, data.validation.labels, data.multi_label)
        for k in (-1, 1, 0)
    )
    if not least - 1e-5 <= reported <= most + 1e-5:
        raise RuntimeError(
            f"{folder.model} scores {found:.2%} on the validation data, but training reported "
            f"{reported:.2%}. So the saved model is not the one that was validated, and the run "
            "gives no results. Check for a layer that keeps state outside its weights, and for a "
            "callback that changes the weights around validation."
        )


def scored(folder: RunFolder, data: ImageData, progress: Progress, settings: Settings) -> Results:
    best, backend = read_model(folder.model, compile=True), keras.config.backend()
    uncalibrated, held_out = predictor_of(best), data.validation
    scores = uncalibrated.scores(held_out.images) if len(held_out) else None
    if scores is not None:
        _check_validation_score(folder, best, scores, data, progress.best()["val_accuracy"])
    calibrate(best, scores, data, settings)
    folder.save(best, folder.progress(folder.model), folder.model)
    folder.keep_samples(rescale(typical_samples(data), best.pixel_range))
    predictor = dataclasses.replace(predictor_of(best), run=uncalibrated.run)  # traced already
    predictions = Predictions.of(predictor, data.test)
    folder.write_predictions(predictions)
    figures, watched = Findings([predictions], settings.seed).stored(), f"val_{progress.monitor}"
    if best.calibration is None:  # there is no before and after
        for key in figures.keys() & {"test_metrics", "group_metrics"}:
            del figures[key]["calibration_error_before"]
    effect = routing_effect(best, held_out.images, held_out.labels, scores)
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
        "validation_accuracy": progress.best().get("val_accuracy"),
        f"validation_{progress.monitor}": progress.best().get(watched),
        **figures,
        "calibration": best.calibration and list(best.calibration),
        **({"routing": effect} if effect else {}),
    }


def export(folder: RunFolder, verbose: bool) -> None:
    """Write the run's SavedModel if it has none, or say how to."""
    if folder.saved_model.exists():
        return
    if tensorflow():
        export_saved_model(load_model(folder.model), folder.saved_model, verbose=verbose)
    elif verbose:
        print(
            "Exports need TensorFlow. Where it is installed, run: keras-capsules export "
            f"{shell_quote(folder.model)} {shell_quote(folder.saved_model)}"
        )
