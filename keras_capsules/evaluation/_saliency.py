"""Saliency maps by occlusion, which hides each part of a sample in turn (Zeiler and Fergus, 2014).

That needs no gradients, which a saturated squash flattens. It also works alike on every backend, on
exports, and on the mean of several models.
"""

import functools
import itertools
from collections.abc import Callable
from typing import TypeAlias

import keras
import numpy as np
from numpy.typing import ArrayLike

from keras_capsules.evaluation._metrics import label_rows
from keras_capsules.models import checked_input, decision_values, float_array, to_probabilities
from keras_capsules.task import sample_kind_of, task_of

ScoreFunction: TypeAlias = Callable[[np.ndarray], np.ndarray]
"""A function from a batch in a model's pixel range to its probabilities."""

_WINDOWS = {"signal": 40, "image": 10, "volume": 6}  # along each axis
_BATCH_SIZE = 32
_EPSILON = 1e-30


def saliency(model: keras.Model, images: ArrayLike, labels: ArrayLike | None = None) -> np.ndarray:
    """Return how much each position counts for a class, as `(batch, *sides)`.

    Overlapping parts of a sample are replaced by its median, one at a time. A value is the mean
    drop in the log-odds of the class while that position is hidden. It is negative where the
    position counts against the class. The model scores 100 copies of an image, 40 of a signal, and
    216 of a volume.

    Args:
        model: A `CapsuleClassifier` or a plain Keras classifier.
        images: An array of images, signals or volumes, as for `predict`.
        labels: One class for each sample, as a number or a one-hot row. By default the predicted.
    """
    task = task_of(model)
    checked_input(task, images := np.asarray(images))
    samples = images.astype("float32").reshape(-1, *task.image_shape)
    scores = model.predict(samples, verbose=0)
    if labels is None:
        probabilities = to_probabilities(scores, task.calibration, task.multi_label)
        classes = decision_values(scores, probabilities, task.thresholds).argmax(axis=1)
    elif ((rows := label_rows(labels, scores)).sum(axis=1) == 1).all():
        classes = rows.argmax(axis=1)
    else:
        raise ValueError("`labels` must name one class for each sample. Pass class numbers.")
    pairs = zip(samples, classes, strict=True)
    return np.stack([occlusion(score_function(model), *pair, task.multi_label) for pair in pairs])


def score_function(model: keras.Model) -> ScoreFunction:
    task = task_of(model)
    return lambda batch: to_probabilities(
        float_array(model.predict_on_batch(batch)), task.calibration, task.multi_label
    )


def occlusion(
    probabilities: ScoreFunction, sample: np.ndarray, label: int, multi_label: bool
) -> np.ndarray:
    """Return the saliency map of one sample, which is in the range that the function takes."""
    sides, sample = sample.shape[:-1], sample.astype("float32")
    axes = [_windows(side, _WINDOWS[sample_kind_of(sample.shape)]) for side in sides]
    change = np.median(sample.reshape(-1, sample.shape[-1]), axis=0) - sample
    masks = (functools.reduce(np.multiply.outer, windows) for windows in itertools.product(*axes))
    copies = itertools.chain([sample], (sample + mask[..., None] * change for mask in masks))
    batches = []
    while batch := list(itertools.islice(copies, _BATCH_SIZE)):
        batches.append(probabilities(np.stack(batch)))
    values = np.concatenate(batches)
    # Among several classes, 1 - p would round to 0 long before the sum of the others does.
    rest = 1 - values[:, label] if multi_label else np.delete(values, label, axis=1).sum(axis=1)
    log_odds = np.log(values[:, label] + _EPSILON) - np.log(rest + _EPSILON)
    drops = (log_odds[0] - log_odds[1:]).reshape([len(windows) for windows in axes])
    for windows in axes:  # each round replaces the first axis by a last one
        drops = np.tensordot(drops, windows / windows.sum(axis=0), (0, 0))
    return np.asarray(drops, "float32")


def _windows(side: int, count: int) -> np.ndarray:
    """Return masks `(count, side)` that hide each position wholly, and fade out to add no edge."""
    count = min(count, side)
    steps = np.abs((np.arange(side) + 0.5) * count / side - np.arange(count)[:, None] - 0.5)
    return np.clip(2.5 - 2 * steps, 0, 1).astype("float32")
