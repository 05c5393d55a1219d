"""The metrics, from scikit-learn. One that the labels leave undefined is NaN."""

import warnings
from typing import Any, TypeAlias

import numpy as np

from keras_capsules.evaluation._labels import chosen

Table: TypeAlias = dict[str, np.ndarray]

OF_A_CLASS = ("precision", "recall", "specificity", "f1", "auc", "average_precision")
OVERALL = (
    "accuracy",
    "balanced_accuracy",
    "macro_precision",
    "macro_recall",
    "macro_specificity",
    "macro_f1",
    "auc",
    "average_precision",
)


def measure(truth: np.ndarray, probabilities: np.ndarray, multi_label: bool) -> tuple[Table, Table]:
    """The overall metrics, and each class's."""
    from sklearn import metrics

    said = chosen(probabilities, multi_label)
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(truth, said, zero_division=0)
    each = {
        "precision": precision,
        "recall": recall,
        "specificity": metrics.recall_score(~truth, ~said, average=None, zero_division=np.nan),
        "f1": f1,
    }
    ranking = {"auc": metrics.roc_auc_score, "average_precision": metrics.average_precision_score}
    for name, score in ranking.items():
        columns = zip(truth.T, probabilities.T, strict=True)
        each[name] = np.array([score(t, p) if 0 < t.mean() < 1 else np.nan for t, p in columns])
    accuracy = np.asarray(metrics.accuracy_score(truth, said))
    return averaged(each, accuracy, truth.any(axis=0), said.any(axis=0), multi_label), each


def averaged(
    each: Table, accuracy: np.ndarray, occurs: Any, is_said: Any, multi_label: bool
) -> Table:
    """Means over the classes, on the first axis, that scikit-learn counts by default."""
    counted = occurs | is_said | multi_label

    def mean(values: np.ndarray, where: np.ndarray = counted) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # of a mean of nothing
            return np.asarray(np.nanmean(np.where(where, values, np.nan), axis=0))

    balanced = (each["recall"] + each["specificity"]) / 2 if multi_label else each["recall"]
    return {
        "accuracy": accuracy,
        "balanced_accuracy": mean(balanced, occurs),
        **{f"macro_{name}": mean(each[name]) for name in OF_A_CLASS[:4]},
        **{name: mean(each[name]) for name in OF_A_CLASS[4:]},
    }
