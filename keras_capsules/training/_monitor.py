"""The validation metric that picks the best epoch, and a word if it shows no learning."""

import math
import warnings
from typing import Any

import keras
import numpy as np

from keras_capsules.data import ImageData, Split
from keras_capsules.evaluation import _bootstrap, _calibration, _labels, _metrics, _tables
from keras_capsules.export import _predictor
from keras_capsules.models import _probabilities
from keras_capsules.training._run_folder import Progress


class Monitor(keras.callbacks.Callback):
    """Adds `val_NAME` to the logs, as it would be if the run ended with this epoch.

    Accuracy needs none, as Keras logs it.
    """

    def __init__(self, name: str, validation: Split) -> None:
        super().__init__()
        self._name, self._validation = name, validation
        self._predictor: _predictor.Predictor | None = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._predictor = predictor = self._predictor or _predictor.from_keras(self.model)
        scores, labels = predictor.scores(self._validation.images), self._validation.labels
        value, several = 0.0, predictor.multi_label
        if abs(scores).max() < float("inf"):  # otherwise the run is about to be stopped
            ranks = self._name in _metrics.RANKING  # the other metrics need no probabilities
            calibration = _calibration.fit(scores, labels, several) if ranks else None
            probabilities = _probabilities.from_scores(scores, calibration, several)
            rows = _labels.as_rows(labels, scores), _labels.chosen(scores, several)
            value = _value(self._name, _metrics.Answers(*rows, probabilities, several))
        logs[f"val_{self._name}"] = value


def check(name: str, validation: Split) -> None:
    labels = validation.labels
    if name in ("auc", "average_precision", "macro_specificity") and (labels == labels[0]).all():
        raise ValueError(
            f"The validation samples all have the same label, so {name} is not defined on them. "
            "Raise the validation fraction, or monitor accuracy."
        )


def _value(name: str, answers: _metrics.Answers) -> float:
    return float(_bootstrap.weighted(answers, np.ones((len(answers.truth), 1)))[0][name][0])


def truth_of(split: Split, data: ImageData) -> np.ndarray:
    labels = split.labels
    return labels > 0 if data.multi_label else labels[:, None] == np.arange(len(data.class_names))


def warn_of_collapse(progress: Progress, data: ImageData) -> None:
    """Compare the monitored metric with what a model scores that does not look at the samples."""
    name, truth = progress.monitor, truth_of(data.validation, data)
    kinds, counts = np.unique(truth, axis=0, return_counts=True)
    if len(kinds) == 1:
        return
    flat = np.full(truth.shape, 0.5)
    constant = np.broadcast_to(kinds[counts.argmax()], truth.shape)
    chance = _value(name, _metrics.Answers(truth, constant, flat, data.multi_label))
    if name in ("macro_precision", "macro_f1"):  # guessing by the classes' shares does better
        chance = max(chance, float(truth.mean()))
    perfect = _metrics.Answers(truth, truth, flat, data.multi_label)
    units = float(_bootstrap.units(perfect, None)[0][name])
    luck = min(2 * math.sqrt(chance * (1 - chance) / units), (1 - chance) / 4)
    best, last = (row[f"val_{name}"] for row in (progress.best(), progress.history[-1]))
    if last > chance + luck:
        return
    metric = f"validation {_tables.label(name)}"
    blind = f"a model that ignores the samples scores {chance:.2%}"
    if best > chance + luck:
        found = (
            f"Training collapsed: {metric} fell from {best:.2%} to {last:.2%}, and {blind}. "
            "The best epoch was kept. Try a lower learning rate."
        )
    else:
        weights = " With rare classes, try --class-weights." * _labels.is_unbalanced(truth)
        found = (
            f"The model is at chance: its best {metric} is {best:.2%}, and {blind}. "
            f"Try a lower learning rate or more epochs, and check the labels.{weights}"
        )
    warnings.warn(found, RuntimeWarning, stacklevel=4)
