"""Turn a classifier's scores into probabilities and decisions."""

import warnings
from collections.abc import Sequence
from types import ModuleType

import keras
import numpy as np
from keras import ops

from keras_capsules._backend import Tensor
from keras_capsules.models._inputs import Input
from keras_capsules.task import task_of

# Keeps logarithms finite. Next to 1, float32 is coarse, and its rounding must not be magnified.
_TINY, _NEAR_ONE = 1e-7, 1e-3


def score_features(scores: Tensor, multi_label: bool, xp: ModuleType = np) -> list[Tensor]:
    """Return two rising functions of a score, which a calibration weighs to make logits.

    The second alone is temperature scaling, for scores that are probabilities of a sort already.
    The first suits lengths, which a margin loss pushes no further than 0.1 and 0.9, and logits.
    """
    unit = xp.clip(scores, 0.0, 1.0)
    if multi_label:  # both are 0 at a score of 0.5
        return [scores - 0.5, xp.log(unit + _NEAR_ONE) - xp.log(1 - unit + _NEAR_ONE)]
    return [scores, xp.log(unit + _TINY)]


def _logits(
    scores: Tensor, calibration: Sequence[float], multi_label: bool, xp: ModuleType = np
) -> Tensor:
    """Apply a calibration: a weight for each of `score_features`, then any offset per class."""
    linear, logarithmic, *offsets = calibration
    first, second = score_features(scores, multi_label, xp)
    logits = linear * first + logarithmic * second
    return logits + np.array(offsets, "float32") if offsets else logits


def are_logits(scores: np.ndarray) -> bool:
    return bool(scores.min() < 0 or scores.max() > 1.01)  # half precision rounds past 1


def to_probabilities(
    scores: np.ndarray, calibration: Sequence[float] | None, multi_label: bool
) -> np.ndarray:
    """Calibrate scores, or without a calibration only normalise them.

    The result is float64, so that close scores keep their order.
    """
    scores = np.asarray(scores, "float64")
    logits = _logits(scores, calibration or ((1, 0) if are_logits(scores) else (0, 1)), multi_label)
    if multi_label:
        return np.exp(-np.logaddexp(0, -logits))
    return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


def probabilities_in_graph(
    scores: Tensor, calibration: Sequence[float], multi_label: bool
) -> Tensor:
    """Do what `to_probabilities` does, in ops that can be exported."""
    logits = _logits(scores, calibration, multi_label, ops)
    return ops.sigmoid(logits) if multi_label else ops.softmax(logits)


def decision_values(
    scores: Tensor,
    probabilities: Tensor,
    thresholds: Sequence[float | None] | np.ndarray | None,
    xp: ModuleType = np,
) -> Tensor:
    """Return values of which the largest, or with several labels all above 0.5, are predicted.

    They are the scores, unless there are `thresholds` on the probabilities: one for each class, or
    a row of them for each sample. Of two classes only the positive has one, and the other None.
    """
    if thresholds is None:
        return scores
    limits = np.array(thresholds, "float64")
    shifts = 0.5 - np.where(np.isnan(limits), 1 - limits[..., ::-1], limits)
    return probabilities + (shifts if xp is np else shifts.astype("float32"))


def predict_probabilities(model: keras.Model, images: Input, *, batch_size: int = 32) -> np.ndarray:
    task = task_of(model)
    if task.calibration is None:
        warnings.warn(
            "This model has no calibration, so these are only its normalised scores. "
            "`training.train` fits one, and so does `evaluation.calibrate(model, images, labels)`.",
            stacklevel=3,
        )
    scores = model.predict(images, batch_size=batch_size, verbose=0)
    return to_probabilities(scores, task.calibration, task.multi_label)
