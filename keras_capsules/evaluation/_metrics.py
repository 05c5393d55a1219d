"""The metrics, from scikit-learn. One that the labels leave undefined is NaN."""

import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

Table: TypeAlias = dict[str, np.ndarray]

RANKING_METRICS = ("auc", "average_precision")
OF_A_CLASS = ("precision", "recall", "specificity", "f1", *RANKING_METRICS)
OVERALL_METRICS = (
    "accuracy",
    "balanced_accuracy",
    "macro_precision",
    "macro_recall",
    "macro_specificity",
    "macro_f1",
    "auc",
    "average_precision",
)


class Answers(NamedTuple):
    """A model's answers. The first three are `(samples, classes)`."""

    truth: np.ndarray
    said: np.ndarray
    probabilities: np.ndarray
    multi_label: bool
    folds: np.ndarray | None = None

    def mean_over_folds(self, function: Callable[[np.ndarray | slice], np.ndarray]) -> np.ndarray:
        """Of `function(rows)`, where it is defined.

        Each fold has a model of its own, so ranking one fold's samples against another's would
        measure how the models' scales differ.
        """
        if self.folds is None:
            return function(slice(None))
        each = [function(self.folds == fold) for fold in np.unique(self.folds)]
        with warnings.catch_warnings(action="ignore"):  # of a mean of nothing
            return np.asarray(np.nanmean(each, axis=0))


def measure(answers: Answers) -> tuple[Table, Table]:
    """The overall metrics, and each class's."""
    from sklearn import metrics

    truth, said, multi_label = answers.truth, answers.said, answers.multi_label
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(truth, said, zero_division=0)
    each = {
        "precision": precision,
        "recall": recall,
        "specificity": metrics.recall_score(~truth, ~said, average=None, zero_division=np.nan),
        "f1": f1,
    }

    def ranked(rows: np.ndarray | slice) -> np.ndarray:
        columns = list(zip(truth[rows].T, answers.probabilities[rows].T, strict=True))
        return np.array(
            [
                [score(t, p) if 0 < t.mean() < 1 else np.nan for t, p in columns]
                for score in (metrics.roc_auc_score, metrics.average_precision_score)
            ]
        )

    each |= zip(RANKING_METRICS, answers.mean_over_folds(ranked), strict=True)
    accuracy = np.asarray(metrics.accuracy_score(truth, said))
    occurs, is_said = (rows.sum(axis=0) > 0 for rows in (truth, said))
    return averaged(each, accuracy, occurs, is_said, multi_label), each


def mean_tables(pairs: Iterable[tuple[Table, Table]]) -> tuple[Table, Table]:
    """Of several results of `measure`, or of its kin."""
    overall, each = (
        {name: np.mean([table[name] for table in tables], axis=0) for name in tables[0]}
        for tables in zip(*pairs, strict=True)
    )
    return overall, each


def averaged(
    each: Table, accuracy: np.ndarray, occurs: np.ndarray, is_said: np.ndarray, multi_label: bool
) -> Table:
    """Means over the classes, on the first axis, that scikit-learn counts by default.

    If only one class occurs, they are undefined: a model that always answers it would be perfect.
    """
    occurs = occurs & (multi_label | (occurs.sum(axis=0) > 1))
    counted = (occurs | is_said | multi_label) & (multi_label | occurs.any(axis=0))

    def mean(values: np.ndarray, where: np.ndarray = counted) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # of a mean of nothing
            return np.asarray(np.nanmean(np.where(where, values, np.nan), axis=0))

    balanced = (each["recall"] + each["specificity"]) / 2 if multi_label else each["recall"]
    return {
        "accuracy": accuracy,
        "balanced_accuracy": mean(balanced, occurs),
        **{f"macro_{name}": mean(each[name]) for name in OF_A_CLASS[:4]},
        **{name: mean(each[name]) for name in RANKING_METRICS},
    }
