"""The validation metric that picks the best epoch, and a word if it shows no learning."""

import math
import warnings

import numpy as np

from keras_capsules.data import ImageData, Split, load_arguments
from keras_capsules.evaluation import (
    RANKING_METRICS,
    Answers,
    effective_sample_sizes,
    fit_calibration,
    is_unbalanced,
    label_rows,
    metric_label,
    predicted_rows,
    weighted_metrics,
)
from keras_capsules.models import to_probabilities
from keras_capsules.training._run_folder import Progress
from keras_capsules.training._settings import Settings


def monitored_value(name: str, scores: np.ndarray, labels: np.ndarray, multi_label: bool) -> float:
    """As it would be if the run ended with the model that gave these scores."""
    if not np.isfinite(scores).all():  # the run is about to be stopped
        return 0.0
    ranks = name in RANKING_METRICS  # the other metrics need no probabilities
    calibration = fit_calibration(scores, labels, multi_label) if ranks else None
    probabilities = to_probabilities(scores, calibration, multi_label)
    rows = label_rows(labels, scores), predicted_rows(scores, multi_label)
    answers = Answers(*rows, probabilities, multi_label)
    value = _value(name, answers)  # of a single class, a mean over classes is undefined
    return _value("accuracy", answers) if math.isnan(value) else value


def check_validation(settings: Settings, data: ImageData) -> None:
    """Refuse validation data on which the best epoch or the thresholds cannot be chosen."""
    name, labels = settings.monitor, data.validation.labels
    needs_two = name in ("auc", "average_precision", "macro_specificity")
    if needs_two and len(labels) and (labels == labels[0]).all():
        raise ValueError(
            f"The validation samples all have the same label, so {name} is not defined on them. "
            "Raise the validation fraction, or monitor accuracy."
        )
    counts = truth_of(data.validation, data).sum(axis=0)
    for label, count in zip(data.class_names, counts, strict=True):
        if settings.sensitivity and not count and settings.positive_class in (None, label):
            raise ValueError(
                f"No validation sample is {label!r}, so no threshold can be chosen for it. Raise "
                "the validation fraction, or leave out --sensitivity."
            )


def check_test(data: ImageData) -> None:
    """Refuse a test split on which a model that always gives one answer would be perfect."""
    labels = data.test.labels
    if data.multi_label or "fold" in load_arguments(data) or (labels != labels[0]).any():
        return
    raise ValueError(
        f"All {len(labels)} test sample(s) are of the class {data.class_names[labels[0]]!r}, so a "
        "score on them would say nothing. Add samples of the other classes, or test on every "
        "sample in turn with --folds 5 (in Python, `Recipe(folds=5)`)."
    )


def _value(name: str, answers: Answers) -> float:
    return float(weighted_metrics(answers, np.ones((len(answers.truth), 1)))[0][name][0])


def truth_of(split: Split, data: ImageData) -> np.ndarray:
    labels = split.labels
    return labels > 0 if data.multi_label else labels[:, None] == np.arange(len(data.class_names))


def warn_of_collapse(progress: Progress, data: ImageData) -> None:
    """Compare the monitored metric with what a model scores that does not look at the samples."""
    name, truth = progress.monitor, truth_of(data.validation, data)
    kinds, counts = np.unique(truth, axis=0, return_counts=True)
    if len(kinds) < 2:
        return
    flat = np.full(truth.shape, 0.5)
    constant = np.broadcast_to(kinds[counts.argmax()], truth.shape)
    chance = _value(name, Answers(truth, constant, flat, data.multi_label))
    if name in ("macro_precision", "macro_f1"):  # guessing by the classes' shares does better
        chance = max(chance, float(truth.mean()))
    perfect = Answers(truth, truth, flat, data.multi_label)
    units = float(effective_sample_sizes(perfect, None)[0][name])
    luck = min(2 * math.sqrt(chance * (1 - chance) / units), (1 - chance) / 4)
    best, last = (row[f"val_{name}"] for row in (progress.best(), progress.history[-1]))
    if last > chance + luck:
        return
    metric = f"validation {metric_label(name)}"
    blind = f"a model that ignores the samples scores {chance:.2%}"
    if best > chance + luck:
        found = (
            f"Training collapsed: {metric} fell from {best:.2%} to {last:.2%}, and {blind}. "
            "The best epoch was kept. Try a lower learning rate."
        )
    else:
        weights = " With rare classes, try --class-weights." * is_unbalanced(truth)
        found = (
            f"The model is at chance: its best {metric} is {best:.2%}, and {blind}. "
            f"Try a lower learning rate or more epochs, and check the labels.{weights}"
        )
    warnings.warn(found, RuntimeWarning, stacklevel=4)
