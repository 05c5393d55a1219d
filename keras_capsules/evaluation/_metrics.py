"""The metrics, for many weightings of the samples at once. An undefined metric is NaN.

Each metric is a few weighted sums. Calling scikit-learn for each resample of a bootstrap would take
minutes, so the tests compare these sums with it instead.
"""

import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from keras_capsules.task import label_rule_message

Metrics: TypeAlias = dict[str, np.ndarray]

COUNTING_METRICS = ("precision", "recall", "specificity", "f1")
RANKING_METRICS = ("auc", "average_precision")
CLASS_METRICS = (*COUNTING_METRICS, *RANKING_METRICS)
MACRO_METRICS = {f"macro_{name}": name for name in COUNTING_METRICS}
OVERALL_METRICS = ("accuracy", "balanced_accuracy", *MACRO_METRICS, *RANKING_METRICS)


class Answers(NamedTuple):
    """What the metrics are computed from. The first three arrays are `(samples, classes)`."""

    truth: np.ndarray
    predicted: np.ndarray
    probabilities: np.ndarray
    multi_label: bool
    folds: np.ndarray | None = None

    def select(self, rows: np.ndarray) -> "Answers":
        """Return the answers on some samples of one fold."""
        arrays = self.truth[rows], self.predicted[rows], self.probabilities[rows]
        return Answers(*arrays, self.multi_label)


def label_rows(labels: ArrayLike, scores: np.ndarray) -> np.ndarray:
    """Return class numbers, or one-hot or multi-hot rows, as booleans in the scores' shape."""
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
    return labels.reshape(-1, 1) == np.arange(classes)


def predicted_rows(values: np.ndarray, multi_label: bool) -> np.ndarray:
    """Return a mask of each row's largest value, or for multi-label data of those above 0.5."""
    if multi_label:
        return values > 0.5
    return values.argmax(axis=1)[:, None] == np.arange(values.shape[1])


def is_unbalanced(truth: np.ndarray) -> bool:
    """Return whether a class is 1.5 times as common as another. "No label" counts as a class."""
    counts = truth.sum(axis=0)
    commonest = max(counts.max(), (~truth.any(axis=1)).sum())
    return bool(commonest > 1.5 * counts.min(initial=commonest, where=counts > 0) + 1)


def unweighted_metrics(answers: Answers) -> tuple[Metrics, Metrics]:
    """Return the overall metrics as scalars, and the metrics of each class as `(classes,)`."""
    metrics = weighted_metrics(answers, np.ones((len(answers.truth), 1)))
    return combine_metrics([metrics], lambda arrays: arrays[0][..., 0])


def combine_metrics(
    results: Iterable[tuple[Metrics, Metrics]], combine: Callable[[list[np.ndarray]], np.ndarray]
) -> tuple[Metrics, Metrics]:
    """Reduce several pairs of overall and per-class metrics to one pair, name by name."""
    overall, per_class = (
        {name: combine([metrics[name] for metrics in side]) for name in side[0]}
        for side in zip(*results, strict=True)
    )
    return overall, per_class


def weighted_metrics(answers: Answers, weights: np.ndarray) -> tuple[Metrics, Metrics]:
    """Return the overall and the per-class metrics for weights of shape `(samples, resamples)`.

    The resamples are the last axis of each metric.
    """
    truth, predicted, multi_label = answers.truth, answers.predicted, answers.multi_label
    hits, positives, predicted_positives = (
        sparse.csr_array(rows.T) @ weights for rows in (truth & predicted, truth, predicted)
    )
    total = weights.sum(axis=0)
    # A mean covers the classes that scikit-learn counts by default. It is undefined if only one
    # class occurs, as a model that always predicts that class would be perfect.
    occurs = (positives > 0) & (multi_label | ((positives > 0).sum(axis=0) > 1))
    counted = multi_label | ((occurs | (predicted_positives > 0)) & occurs.any(axis=0))

    def mean(values: np.ndarray, classes: np.ndarray = counted) -> np.ndarray:
        return np.nanmean(np.where(classes, values, np.nan), axis=0)

    with warnings.catch_warnings(action="ignore"):  # 0 / 0 where a class does not occur
        recall = np.nan_to_num(hits / positives)
        specificity = 1 - (predicted_positives - hits) / (total - positives)
        specificity[truth.all(axis=0)] = np.nan
        per_class = {
            "precision": np.nan_to_num(hits / predicted_positives),
            "recall": recall,
            "specificity": specificity,
            "f1": np.nan_to_num(2 * hits / (positives + predicted_positives)),
            **dict(zip(RANKING_METRICS, _ranking_metrics(answers, weights), strict=True)),
        }
        overall = {
            "accuracy": (truth == predicted).all(axis=1) @ weights / total,
            "balanced_accuracy": mean(
                (recall + specificity) / 2 if multi_label else recall, occurs
            ),
            **{macro: mean(per_class[name]) for macro, name in MACRO_METRICS.items()},
            **{name: mean(per_class[name]) for name in RANKING_METRICS},
        }
    return overall, per_class


def _ranking_metrics(answers: Answers, weights: np.ndarray) -> np.ndarray:
    """Return the AUC and the average precision as `(2, classes, resamples)`.

    They are means over any folds. Each fold has its own model, so ranking one fold's samples
    against another's would measure how the models' scales differ.
    """
    if answers.folds is not None:
        folds = (answers.folds == fold for fold in np.unique(answers.folds))
        per_fold = [_ranking_metrics(answers.select(rows), weights[rows]) for rows in folds]
        return np.nanmean(per_fold, axis=0)
    columns = zip(answers.truth.T, answers.probabilities.T, strict=True)
    return np.stack([_auc_and_average_precision(*column, weights) for column in columns], axis=1)


def _auc_and_average_precision(
    truth: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return both for one class. They need only the counts at and between its positives' scores."""
    levels = np.unique(-scores[truth])
    # From the highest score down, an even bin lies between two levels, and an odd bin on a level.
    bins = np.searchsorted(levels, -scores, "left") + np.searchsorted(levels, -scores, "right")

    def histogram(mask: np.ndarray) -> np.ndarray:
        rows, shape = np.flatnonzero(mask), (2 * len(levels) + 1, len(scores))
        return sparse.csr_array((np.ones(len(rows)), (bins[rows], rows)), shape) @ weights

    positives, negatives = histogram(truth)[1::2], histogram(~truth)
    true_positives, false_positives = positives.cumsum(axis=0), negatives.cumsum(axis=0)[1::2]
    num_positives, num_negatives = positives.sum(axis=0), negatives.sum(axis=0)
    negatives_below = num_negatives - false_positives + negatives[1::2] / 2  # a tie counts half
    auc = (positives * negatives_below).sum(axis=0) / (num_positives * num_negatives)
    precisions = np.nansum(positives * true_positives / (true_positives + false_positives), axis=0)
    return auc, np.where(num_negatives > 0, precisions / num_positives, np.nan)
