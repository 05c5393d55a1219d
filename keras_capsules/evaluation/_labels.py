"""Labels and answers as rows of True and False."""

import numpy as np
from numpy.typing import ArrayLike

from keras_capsules.task import label_rule_message


def label_rows(labels: ArrayLike, scores: np.ndarray) -> np.ndarray:
    """From class numbers, or from one-hot or multi-hot rows."""
    if scores.ndim != 2 or not len(scores) or scores.shape[1] < 2 or not np.isfinite(scores).all():
        raise ValueError(
            "There must be a row of finite numbers for each sample, with a column for each class, "
            f"even for two classes. Received shape {scores.shape}."
        )
    labels, classes = np.asarray(labels), scores.shape[1]
    if len(labels) != len(scores):
        raise ValueError(f"There are {len(labels)} labels for {len(scores)} samples.")
    if labels.shape == scores.shape and np.isin(labels, (0, 1)).all():
        return labels.astype(bool)
    if labels.size != len(scores) or not np.isin(labels, np.arange(classes)).all():
        raise ValueError(label_rule_message(classes))
    return np.asarray(labels.reshape(-1, 1) == np.arange(classes))


def predicted_rows(values: np.ndarray, multi_label: bool) -> np.ndarray:
    if multi_label:
        return values > 0.5
    return np.asarray(values.argmax(axis=1)[:, None] == np.arange(values.shape[1]))


def is_unbalanced(truth: np.ndarray) -> bool:
    """Whether a class is half as common again as another. Having no label counts as a class."""
    counts = truth.sum(axis=0)
    commonest = max(counts.max(), (~truth.any(axis=1)).sum())
    return bool(commonest > 1.5 * counts.min(initial=commonest, where=counts > 0) + 1)
