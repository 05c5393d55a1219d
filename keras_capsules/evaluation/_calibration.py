"""Fitting the map from scores to probabilities, and measuring how well it holds."""

from __future__ import annotations

from typing import TYPE_CHECKING

import keras
import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from keras_capsules.evaluation._labels import is_unbalanced, label_rows
from keras_capsules.models import are_logits, score_features, set_calibration
from keras_capsules.task import task_of

if TYPE_CHECKING:
    import tensorflow as tf

_BINS = 15
_LEAST_SLOPE = 0.01  # so that a higher score is always a higher probability
_USUAL_OFFSET = 2.0  # the deviation of the offsets' normal prior


def calibrate(model: keras.Model, images: ArrayLike | tf.data.Dataset, labels: ArrayLike) -> None:
    """Fit `model.probabilities` on data that the model was not trained on. A run does this itself.

    The probabilities hold for data with the class shares of these `labels`.

    Args:
        model: A `CapsuleClassifier` or a plain Keras classifier. It gets the attribute
            `calibration`, which its exports use.
        images: As for `predict`.
        labels: Class numbers, or one-hot or multi-hot rows.
    """
    scores = model.predict(images, verbose=0)
    set_calibration(model, fit_calibration(scores, labels, task_of(model).multi_label))


def fit_calibration(scores: np.ndarray, labels: ArrayLike, multi_label: bool) -> tuple[float, ...]:
    """The two weights with the least cross-entropy, and perhaps an offset for each class.

    Offsets are fitted if the classes are unbalanced, or if they pass the Bayesian information
    criterion. Otherwise they would only add noise.
    """
    scores = np.asarray(scores, "float64")
    truth = label_rows(labels, scores)
    (count, classes), logits = truth.shape, are_logits(scores)
    # After Platt: n right answers prove a rate of (n + 1) / (n + 2), and not certainty.
    doubt = 1 / (count + 2)
    if multi_label:
        targets = np.where(truth, 1 - doubt, doubt)
    else:
        targets = np.where(truth, 1 - doubt, doubt / (classes - 1))
        targets /= targets.sum(axis=1, keepdims=True)
    features = np.stack(score_features(scores, multi_label), axis=-1)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        offsets = weights[2:]
        logits = features @ weights[:2] + (offsets if len(offsets) else 0)
        if multi_label:
            total, predicted = np.logaddexp(0, logits).sum(), special.expit(logits)
        else:
            total, predicted = special.logsumexp(logits, 1).sum(), special.softmax(logits, 1)
        total += np.square(offsets / _USUAL_OFFSET).sum() / 2 - (targets * logits).sum()
        errors = predicted - targets
        of_offsets = errors.sum(axis=0)[: len(offsets)] + offsets / _USUAL_OFFSET**2
        return total / count, np.r_[np.einsum("nk,nkf->f", errors, features), of_offsets] / count

    bounds = [(_LEAST_SLOPE, 1e3), (0, 0) if logits else (_LEAST_SLOPE, 1e3)]
    shared = optimize.minimize(loss, [1.0, bounds[1][0]], jac=True, bounds=bounds)
    start, free = np.r_[shared.x, np.zeros(classes)], [(None, None)] * classes
    each = optimize.minimize(loss, start, jac=True, bounds=bounds + free)
    pays = count * (shared.fun - each.fun) > classes * np.log(count) / 2
    return tuple(round(float(x), 6) for x in (each if pays or is_unbalanced(truth) else shared).x)


def confidence_and_correctness(
    values: np.ndarray, truth: np.ndarray, multi_label: bool
) -> tuple[np.ndarray, np.ndarray]:
    """How sure each answer was, and whether it was right. Multi-label: a claim for each class."""
    if multi_label:
        return values, truth
    best = values.argmax(axis=1)[:, None]
    return np.take_along_axis(values, best, 1), np.take_along_axis(truth, best, 1)


def bin_of(confidence: np.ndarray) -> np.ndarray:
    return np.clip((confidence * _BINS).astype(int), 0, _BINS - 1)


def reliability_bins(confidence: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, ...]:
    """The count, mean confidence and share of right answers in each bin that is not empty."""
    bins = bin_of(confidence).ravel()
    counts = np.bincount(bins)
    sums = (np.bincount(bins, x.ravel())[counts > 0] for x in (confidence, right))
    return counts[counts > 0], *(total / counts[counts > 0] for total in sums)


def calibration_error(values: np.ndarray, truth: np.ndarray, multi_label: bool) -> float:
    """The expected calibration error."""
    counts, confidence, accuracy = reliability_bins(
        *confidence_and_correctness(values, truth, multi_label)
    )
    return float(np.average(np.abs(confidence - accuracy), weights=counts))
