"""Scoring a run's model: the monitored metric, the calibration, the test results and the export."""

import dataclasses
import importlib
import math
import platform
import shutil
import warnings

import keras
import numpy as np

import keras_capsules
from keras_capsules import _compat, evaluation, models
from keras_capsules._backend import tensorflow
from keras_capsules._files import shell_quote
from keras_capsules.data import ImageData, in_chunks, typical_samples
from keras_capsules.evaluation import Answers, Findings, Predictions
from keras_capsules.export import accuracy_of, export_saved_model, predictor_of
from keras_capsules.models import CapsuleClassifier
from keras_capsules.task import measured_scale, min_max_per_sample, rescale
from keras_capsules.training import _devices
from keras_capsules.training._batches import label_matrix
from keras_capsules.training._run import Run
from keras_capsules.training._run_folder import Progress, Results, RunFolder, plan_of

# How far rounding may move a score, as a share of the largest score.
_ROUNDING_ON_A_GPU, _ROUNDING_IN_HALF_PRECISION = 5e-3, 5e-2


def score_best_epoch(run: Run, progress: Progress) -> Results:
    """Calibrate the best epoch's model, score it on the test split, and write the results."""
    folder, data, validation, best = run.folder, run.data, run.data.validation, progress.best()
    model, backend = models.read_model(folder.model, compile=True), keras.config.backend()
    uncalibrated = predictor_of(model)
    scores = uncalibrated.scores(validation.images) if len(validation) else None
    if scores is not None:
        _check_validation_score(run, model, scores, best["val_accuracy"])
    _calibrate(run, model, scores)
    if reason := models.why_no_familiarity(model, len(validation)):
        run.print(f"The model gets no familiarity: {reason}.")
    else:
        models.measure_familiarity(
            model, validation.images, lambda x: rescale(x, model.pixel_range)
        )
    folder.write_model(model, folder.progress(folder.model), folder.model)
    folder.write_check_samples(rescale(typical_samples(data), model.pixel_range))

    predictor = dataclasses.replace(predictor_of(model), run=uncalibrated.run)  # traced already
    predictions = Predictions.of(predictor, data.test)
    folder.write_predictions(predictions)
    metrics = Findings([predictions], run.settings.seed).stored()
    if model.calibration is None:  # there is no before and after
        for key in metrics.keys() & {"test_metrics", "group_metrics"}:
            del metrics[key]["calibration_error_before"]
    effect = models.routing_effect(model, validation.images, validation.labels, scores)
    results = {
        **plan_of(run.settings, data),
        "seed": run.settings.seed,
        "device": _devices.describe(run.strategy),
        "versions": {
            "keras_capsules": keras_capsules.__version__,
            "keras": keras.__version__,
            backend: str(importlib.import_module(backend).__version__),
            "python": platform.python_version(),
        },
        "class_names": list(model.class_names),
        "parameters": model.count_params(),
        "epochs_run": len(progress.history),
        "best_epoch": best["epoch"],
        "training_seconds": round(progress.seconds, 1),
        "validation_accuracy": best.get("val_accuracy"),
        f"validation_{progress.monitor}": best.get(f"val_{progress.monitor}"),
        **metrics,
        "calibration": model.calibration and list(model.calibration),
        **({"routing": effect} if effect else {}),
    }
    if folder.saved_model.exists():  # it is the export of a shorter run
        shutil.rmtree(folder.saved_model)
    folder.write_results(results)
    return results


def _check_validation_score(
    run: Run, model: keras.Model, scores: np.ndarray, reported: float
) -> None:
    """Refuse a saved model that is not the one that was validated. Near ties may go either way."""
    data, half = run.data, any("16" in layer.compute_dtype for layer in _compat.all_layers(model))
    rounding = _ROUNDING_IN_HALF_PRECISION if half else _ROUNDING_ON_A_GPU
    nudge = np.where(label_matrix(data.validation, data), 1, -1) * rounding * np.abs(scores).max()
    least, most, actual = (
        accuracy_of(scores + k * nudge, data.validation.labels, data.multi_label)
        for k in (-1, 1, 0)
    )
    if not least - 1e-5 <= reported <= most + 1e-5:
        raise RuntimeError(
            f"{run.folder.model} scores {actual:.2%} on the validation data, but training reported "
            f"{reported:.2%}. So the saved model is not the one that was validated, and the run "
            "gives no results. Check for a layer that keeps state outside its weights, and for a "
            "callback that changes the weights around validation."
        )


def _calibrate(run: Run, model: keras.Model, scores: np.ndarray | None) -> None:
    """Set the model's calibration and thresholds from validation scores, and its value scale."""
    data, settings = run.data, run.settings
    calibration = thresholds = None
    if scores is not None:
        calibration = evaluation.fit_calibration(scores, data.validation.labels, data.multi_label)
        if settings.sensitivity:
            probabilities = models.to_probabilities(scores, calibration, data.multi_label)
            truth = label_matrix(data.validation, data)
            thresholds = [
                threshold_for(settings.sensitivity, probabilities[:, k], truth[:, k])
                if settings.positive_class in (None, name)
                else None
                for k, name in enumerate(data.class_names)
            ]
    models.set_calibration(model, calibration, thresholds)
    samples = (rescale(block, model.pixel_range) for block in in_chunks(data.train.images))
    model.value_scale = measured_scale(min_max_per_sample(samples))
    if isinstance(model, CapsuleClassifier):
        model.schedule_steps = None  # a later `fit` plans its own schedules


def threshold_for(sensitivity: float, probabilities: np.ndarray, truth: np.ndarray) -> float:
    """Return the most specific threshold that reaches `sensitivity`.

    Of equally specific ones, it is the most sensitive. It lies halfway between two samples, so that
    rounding moves neither to its other side.
    """
    positives = np.sort(probabilities[truth])[::-1]
    needed = positives[max(math.ceil(round(sensitivity * len(positives), 9)), 1) - 1]
    below = probabilities[~truth & (probabilities < needed)].max(initial=0.0)
    return float((below + positives[positives > below].min(initial=needed)) / 2)


def export(folder: RunFolder, verbose: bool) -> None:
    """Write the run's SavedModel if it has none, or say how to."""
    if folder.saved_model.exists():
        return
    if tensorflow():
        export_saved_model(models.load_model(folder.model), folder.saved_model, verbose=verbose)
    elif verbose:
        print(
            "Exports need TensorFlow. Where it is installed, run: keras-capsules export "
            f"{shell_quote(folder.model)} {shell_quote(folder.saved_model)}"
        )


def monitored_value(name: str, scores: np.ndarray, labels: np.ndarray, multi_label: bool) -> float:
    """Return the metric as it would be if the run ended with the model that gave these scores."""
    if not np.isfinite(scores).all():  # the run is about to be stopped
        return 0.0
    ranks = name in evaluation.RANKING_METRICS  # the other metrics need no probabilities
    calibration = evaluation.fit_calibration(scores, labels, multi_label) if ranks else None
    probabilities = models.to_probabilities(scores, calibration, multi_label)
    rows = evaluation.label_rows(labels, scores), evaluation.predicted_rows(scores, multi_label)
    answers = Answers(*rows, probabilities, multi_label)
    value = _compute_metric(name, answers)  # a mean over classes needs two classes
    return _compute_metric("accuracy", answers) if math.isnan(value) else value


def _compute_metric(name: str, answers: Answers) -> float:
    return float(evaluation.weighted_metrics(answers, np.ones((len(answers.truth), 1)))[0][name][0])


def validation_size(name: str, data: ImageData) -> int:
    """Return how many independent samples the metric rests on. A rare class makes them fewer."""
    if not len(truth := label_matrix(data.validation, data)):
        return 0
    perfect = Answers(truth, truth, np.full(truth.shape, 0.5), data.multi_label)
    return max(round(float(evaluation.effective_sample_sizes(perfect, None)[0][name])), 1)


def warn_if_at_chance(progress: Progress, data: ImageData) -> None:
    """Warn if the monitored metric ends near that of a model that ignores the samples."""
    name, truth = progress.monitor, label_matrix(data.validation, data)
    labels, counts = np.unique(truth, axis=0, return_counts=True)
    if len(labels) < 2:
        return
    flat = np.full(truth.shape, 0.5)
    constant = np.broadcast_to(labels[counts.argmax()], truth.shape)
    chance = _compute_metric(name, Answers(truth, constant, flat, data.multi_label))
    if name in ("macro_precision", "macro_f1"):  # guessing by the classes' shares does better
        chance = max(chance, float(truth.mean()))
    sample_size = validation_size(name, data)
    luck = min(2 * math.sqrt(chance * (1 - chance) / sample_size), (1 - chance) / 4)
    best, last = (row[f"val_{name}"] for row in (progress.best(), progress.history[-1]))
    if last > chance + luck:
        return
    metric = f"validation {evaluation.metric_label(name)}"
    baseline = f"a model that ignores the samples scores {chance:.2%}"
    if best > chance + luck:
        message = (
            f"Training collapsed: {metric} fell from {best:.2%} to {last:.2%}, and {baseline}. "
            "The best epoch was kept. Try a lower learning rate."
        )
    else:
        weights = " With rare classes, try --class-weights." * evaluation.is_unbalanced(truth)
        message = (
            f"The model is at chance: its best {metric} is {best:.2%}, and {baseline}. "
            f"Try a lower learning rate or more epochs, and check the labels.{weights}"
        )
    warnings.warn(message, RuntimeWarning, stacklevel=3)
