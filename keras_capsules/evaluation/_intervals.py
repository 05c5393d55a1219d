"""The 95% interval of a metric, and of the difference between two models.

A resample is a random weight for each sample or group, as in Rubin's Bayesian bootstrap.

Resamples alone cannot show a mistake that the test data happened to lack, so 20 right answers of 20
would prove perfection. Each end of an interval therefore allows for one more sample or group: the
worst possible for the lower end, and the best for the upper. For the accuracy of independent
samples, that is exactly the interval of Clopper and Pearson.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse, stats

from keras_capsules.evaluation._metrics import (
    MACRO_METRICS,
    RANKING_METRICS,
    Answers,
    Metrics,
    combine_metrics,
    unweighted_metrics,
    weighted_metrics,
)

RESAMPLES = 1000
_MAX_WEIGHTS_IN_MEMORY = 2**22
_MIN_FOLDS = 3  # fewer say nothing about the spread


def bootstrap(answers: Answers, groups: ArrayLike | None, seed: int) -> tuple[Metrics, Metrics]:
    """Return the metrics of each resample. Equal seeds and groups draw the same resamples."""
    group_of, rng = _group_numbers(answers, groups), np.random.default_rng(seed)
    step, chunks = max(_MAX_WEIGHTS_IN_MEMORY // len(group_of), 1), []
    for start in range(0, RESAMPLES, step):
        weights = rng.exponential(size=(min(step, RESAMPLES - start), group_of.max() + 1))
        chunks.append(weighted_metrics(answers, weights.T[group_of]))
    return combine_metrics(chunks, lambda arrays: np.concatenate(arrays, axis=-1))


def interval(value: float, resamples: np.ndarray, size: float, worst: float = 0.0) -> list[float]:
    """Return the interval of a value from `worst` to 1, given its effective sample size."""
    # The extra sample's share of the weight follows Beta(1, size), whatever the resample.
    quantiles = (np.arange(RESAMPLES) + 0.5) / RESAMPLES
    share = np.random.default_rng(0).permutation(1 - quantiles ** (1 / max(size, 1)))
    low = np.percentile(resamples + share * (worst - resamples), 2.5)
    high = np.percentile(resamples + share * (1 - resamples), 97.5)
    return [round(float(min(low, value)), 6), round(float(max(high, value)), 6)]


def effective_sample_sizes(answers: Answers, groups: ArrayLike | None) -> tuple[Metrics, Metrics]:
    """Return how many independent samples or groups each overall and per-class metric rests on.

    A mean over classes is as easily moved as if each class were as rare as the rarest.
    """
    truth, predicted, group_of = answers.truth, answers.predicted, _group_numbers(answers, groups)
    members = sparse.csr_array((np.ones(len(truth)), (group_of, np.arange(len(truth)))))

    def count(rows: np.ndarray) -> np.ndarray:  # Kish's, as a large group outweighs a small one
        sizes = members @ rows
        return sizes.sum(axis=0) ** 2 / np.maximum((sizes**2).sum(axis=0), 1)

    positives, negatives, total = count(truth), count(~truth), count(np.ones(len(truth)))
    per_class = {
        "precision": count(predicted),
        "recall": positives,
        "specificity": negatives,
        "f1": count(truth | predicted),
        "auc": np.minimum(positives, negatives),
        "average_precision": positives,
    }
    occurs = positives > 0

    def size_of_mean(sizes: np.ndarray, classes_per_mistake: int = 1) -> np.ndarray:
        rarest = sizes.min(initial=float(total), where=occurs & (sizes > 0))
        return np.minimum(max(occurs.sum() / classes_per_mistake, 1) * rarest, total)

    overall = {
        "accuracy": total,
        "balanced_accuracy": size_of_mean(per_class["auc"] if answers.multi_label else positives),
        **{macro: size_of_mean(per_class[name]) for macro, name in MACRO_METRICS.items()},
        **{name: size_of_mean(per_class[name], 2) for name in RANKING_METRICS},
    }
    return overall, per_class


def _group_numbers(answers: Answers, groups: ArrayLike | None) -> np.ndarray:
    if groups is None:
        return np.arange(len(answers.truth))
    return np.unique(groups, return_inverse=True)[1]


def paired_difference(
    first: Sequence[Answers], second: Sequence[Answers], groups: np.ndarray | None, metric: str
) -> tuple[float, list[float]]:
    """Return the first model's metric minus the second's, and its interval.

    Each is a mean over its seeds, and all get the same resamples. Shared folds also show how much
    training varies, and widen the interval to Student's over the folds where that is wider. The
    variation between the seeds is added to that.
    """
    if len(first) == len(second) and all(map(_are_identical, first, second)):
        return 0.0, [0.0, 0.0]

    def measure(answers: Answers) -> np.ndarray:
        return unweighted_metrics(answers)[0][metric]

    def difference(function: Callable[[Answers], ArrayLike]) -> np.ndarray:
        means = [np.array([function(x) for x in seeds]).mean(axis=0) for seeds in (first, second)]
        return means[0] - means[1]

    values = [np.array([measure(x) for x in seeds]) for seeds in (first, second)]
    value = float(values[0].mean() - values[1].mean())
    resamples = difference(lambda x: bootstrap(x, groups, 0)[0][metric])
    size = min(float(effective_sample_sizes(x, groups)[0][metric]) for x in (*first, *second))
    margins = np.abs(np.subtract(interval(value, resamples, size, worst=-1.0), value))
    if (folds := first[0].folds) is not None and (folds == second[0].folds).all():
        by_fold = difference(lambda x: [measure(x.select(folds == k)) for k in np.unique(folds)])
        if len(by_fold := by_fold[np.isfinite(by_fold)]) >= _MIN_FOLDS:
            margins = np.maximum(margins, stats.t.ppf(0.975, len(by_fold) - 1) * stats.sem(by_fold))
    below, above = np.hypot(margins, _margin_for_seeds(*values)).tolist()
    return value, [max(value - below, -1.0), min(value + above, 1.0)]


def _are_identical(first: Answers, second: Answers) -> bool:
    same_classes = np.array_equal(first.predicted, second.predicted)
    return same_classes and np.array_equal(first.probabilities, second.probabilities)


def _margin_for_seeds(first: np.ndarray, second: np.ndarray) -> float:
    """Return half of Student's two-sample interval. A single seed gets the other side's spread."""
    if not (degrees_of_freedom := len(first) + len(second) - 2):
        return 0.0
    variance = sum(len(x) * x.var() for x in (first, second)) / degrees_of_freedom
    error = np.sqrt(variance * (1 / len(first) + 1 / len(second)))
    return float(stats.t.ppf(0.975, degrees_of_freedom) * error)
