"""Fit the map from scores to probabilities, and measure how well it holds."""

from typing import TYPE_CHECKING

import keras
import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from keras_capsules.evaluation._metrics import is_unbalanced, label_rows
from keras_capsules.models import are_logits, score_features, set_calibration
from keras_capsules.task import task_of

if TYPE_CHECKING:
    import tensorflow as tf

_BINS = 15
_SLOPE_BOUNDS = (0.01, 1e3)  # positive, so that a higher score is always a higher probability
_OFFSET_STDDEV = 2.0  # of the offsets' normal prior


def calibrate(model: keras.Model, images: "ArrayLike | tf.data.Dataset", labels: ArrayLike) -> None:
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
    """Return the two slopes with the least cross-entropy, and perhaps an offset for each class.

    Offsets are fitted if the classes are unbalanced, or if they pass the Bayesian information
    criterion. Otherwise they would only add noise.
    """
    scores = np.asarray(scores, "float64")
    truth = label_rows(labels, scores)
    count, classes = truth.shape
    # After Platt: n right answers prove a rate of (n + 1) / (n + 2), and not certainty.
    smoothing = 1 / (count + 2)
    if multi_label:
        targets = np.where(truth, 1 - smoothing, smoothing)
    else:
        targets = np.where(truth, 1 - smoothing, smoothing / (classes - 1))
        targets /= targets.sum(axis=1, keepdims=True)
    features = np.stack(score_features(scores, multi_label), axis=-1)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        offsets = weights[2:]
        logits = features @ weights[:2] + (offsets if len(offsets) else 0)
        if multi_label:
            loss, predicted = np.logaddexp(0, logits).sum(), special.expit(logits)
        else:
            loss, predicted = special.logsumexp(logits, 1).sum(), special.softmax(logits, 1)
        loss += np.square(offsets / _OFFSET_STDDEV).sum() / 2 - (targets * logits).sum()
        errors = predicted - targets
        offset_gradient = errors.sum(axis=0)[: len(offsets)] + offsets / _OFFSET_STDDEV**2
        gradient = np.r_[np.einsum("nk,nkf->f", errors, features), offset_gradient]
        return loss / count, gradient / count

    bounds = [_SLOPE_BOUNDS, (0, 0) if are_logits(scores) else _SLOPE_BOUNDS]
    plain = optimize.minimize(loss_and_gradient, [1.0, bounds[1][0]], jac=True, bounds=bounds)
    start, unbounded = np.r_[plain.x, np.zeros(classes)], [(None, None)] * classes
    with_offsets = optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds + unbounded)
    offsets_help = count * (plain.fun - with_offsets.fun) > classes * np.log(count) / 2
    best = with_offsets if offsets_help or is_unbalanced(truth) else plain
    return tuple(round(float(weight), 6) for weight in best.x)


def reliability_bins(
    confidence: np.ndarray, truth: np.ndarray, multi_label: bool
) -> tuple[np.ndarray, ...]:
    """Return the count, the mean confidence and the accuracy of each bin that is not empty.

    A sample counts with its most probable class. In multi-label data, it counts with every class.
    """
    if not multi_label:
        best = np.arange(len(truth)), confidence.argmax(axis=1)
        confidence, truth = confidence[best], truth[best]
    bins = np.clip((confidence * _BINS).astype(int), 0, _BINS - 1).ravel()
    counts = np.bincount(bins)
    sums = (np.bincount(bins, values.ravel())[counts > 0] for values in (confidence, truth))
    return counts[counts > 0], *(total / counts[counts > 0] for total in sums)


def calibration_error(probabilities: np.ndarray, truth: np.ndarray, multi_label: bool) -> float:
    """Return the expected calibration error."""
    counts, confidence, accuracy = reliability_bins(probabilities, truth, multi_label)
    return float(np.average(np.abs(confidence - accuracy), weights=counts))
