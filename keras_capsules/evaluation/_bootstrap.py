"""The metrics of many resamples at once, and the intervals that they give.

A resample is a random weight for each sample or group, as in Rubin's Bayesian bootstrap. Each
metric is then a few sums. Calling scikit-learn for each resample would take minutes; the tests hold
these sums against it.

Resamples alone cannot show a mistake that the test data happened to lack, so 20 right answers of 20
would prove perfection. Each end of an interval therefore allows for one more sample or group: the
worst possible for the lower end, and the best for the upper. For the accuracy of independent
samples, that is exactly the interval of Clopper and Pearson.
"""

import warnings
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from keras_capsules.evaluation import _metrics
from keras_capsules.evaluation._metrics import Answers, Table

RESAMPLES = 1000
_VALUES_AT_ONCE = 2**22
_EVEN_STEPS = (np.arange(RESAMPLES) + 0.5) / RESAMPLES


def resampled(answers: Answers, groups: ArrayLike | None, seed: int) -> tuple[Table, Table]:
    """As `measure`, with a last axis of resamples. Equal seeds and groups draw the same ones."""
    parts = [
        weighted_metrics(answers, weights) for weights in _weights(len(answers.truth), groups, seed)
    ]
    overall, each = (
        {name: np.concatenate([table[name] for table in tables], axis=-1) for name in tables[0]}
        for tables in zip(*parts, strict=True)
    )
    return overall, each


def interval(value: float, drawn: np.ndarray, units: float, worst: float = 0.0) -> list[float]:
    """The 95% interval of a value from `worst` to 1, which rests on so many `units`."""
    # The share of the further unit's weight follows Beta(1, units), whatever the resample.
    share = np.random.default_rng(0).permutation(1 - _EVEN_STEPS ** (1 / max(units, 1)))
    low = np.percentile(drawn + share * (worst - drawn), 2.5)
    high = np.percentile(drawn + share * (1 - drawn), 97.5)
    return [round(float(min(low, value)), 6), round(float(max(high, value)), 6)]


def effective_sample_sizes(answers: Answers, groups: ArrayLike | None) -> tuple[Table, Table]:
    """How many independent samples or groups each metric of `measure` rests on.

    A mean over classes is as easily moved as if each class were as rare as the rarest.
    """
    truth, said = answers.truth, answers.said
    unit = _unit_of_each(len(truth), groups)
    members = sparse.csr_array((np.ones(len(unit)), (unit, np.arange(len(unit)))))

    def count(rows: np.ndarray) -> np.ndarray:  # Kish's, as a large group outweighs a small one
        sizes = members @ rows
        return np.asarray(sizes.sum(axis=0) ** 2 / np.maximum((sizes**2).sum(axis=0), 1))

    present, absent, everything = count(truth), count(~truth), count(np.ones(len(truth)))
    each = {
        "precision": count(said),
        "recall": present,
        "specificity": absent,
        "f1": count(truth | said),
        "auc": np.minimum(present, absent),
        "average_precision": present,
    }
    occurs = present > 0

    def of_mean(counts: np.ndarray, classes_in_a_mistake: int) -> np.ndarray:
        rarest = counts.min(initial=float(everything), where=occurs & (counts > 0))
        return np.minimum(max(occurs.sum() / classes_in_a_mistake, 1) * rarest, everything)

    overall = {
        "accuracy": everything,
        "balanced_accuracy": of_mean(each["auc"] if answers.multi_label else present, 1),
        **{f"macro_{name}": of_mean(each[name], 1) for name in _metrics.OF_A_CLASS[:4]},
        **{name: of_mean(each[name], 2) for name in _metrics.RANKING_METRICS},
    }
    return overall, each


def _unit_of_each(count: int, groups: ArrayLike | None) -> np.ndarray:
    return np.arange(count) if groups is None else np.unique(groups, return_inverse=True)[1]


def _weights(count: int, groups: ArrayLike | None, seed: int) -> Iterator[np.ndarray]:
    """`(samples, resamples)`. The samples of a group share their weight."""
    unit, rng = _unit_of_each(count, groups), np.random.default_rng(seed)
    step = max(_VALUES_AT_ONCE // count, 1)
    for start in range(0, RESAMPLES, step):
        yield rng.exponential(size=(min(step, RESAMPLES - start), unit.max() + 1)).T[unit]


def weighted_metrics(answers: Answers, weights: np.ndarray) -> tuple[Table, Table]:
    truth, said, total = answers.truth, answers.said, weights.sum(axis=0)
    hits, present, claimed = (
        sparse.csr_array(rows.T) @ weights for rows in (truth & said, truth, said)
    )

    def ranked(rows: np.ndarray | slice) -> np.ndarray:
        columns, own = zip(truth[rows].T, answers.probabilities[rows].T, strict=True), weights[rows]
        return np.stack([_ranking(t, p, own) for t, p in columns], axis=1)

    with warnings.catch_warnings(action="ignore"):  # 0 / 0 where a class does not occur
        each = {
            "precision": np.nan_to_num(hits / claimed),
            "recall": np.nan_to_num(hits / present),
            "specificity": np.where(
                truth.all(axis=0, keepdims=True).T, np.nan, 1 - (claimed - hits) / (total - present)
            ),
            "f1": np.nan_to_num(2 * hits / (present + claimed)),
            **dict(zip(_metrics.RANKING_METRICS, answers.mean_over_folds(ranked), strict=True)),
        }
    accuracy = (truth == said).all(axis=1) @ weights / total
    return _metrics.averaged(each, accuracy, present > 0, claimed > 0, answers.multi_label), each


def _ranking(
    truth: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One class's AUC and average precision. Both need only the counts at its members' scores."""
    levels = np.unique(-scores[truth])
    # From the top: even places lie between two levels, and odd ones on a level.
    places = np.searchsorted(levels, -scores, "left") + np.searchsorted(levels, -scores, "right")

    def counts(members: np.ndarray) -> np.ndarray:
        rows, shape = np.flatnonzero(members), (2 * len(levels) + 1, len(scores))
        return sparse.csr_array((np.ones(len(rows)), (places[rows], rows)), shape) @ weights

    own, others = counts(truth)[1::2], counts(~truth)
    own_above, others_above = own.cumsum(axis=0), others.cumsum(axis=0)[1::2]
    present, absent = own.sum(axis=0), others.sum(axis=0)
    auc = (own * (absent - others_above + others[1::2] / 2)).sum(axis=0) / (present * absent)
    precision = np.nansum(own * own_above / (own_above + others_above), axis=0) / present
    return auc, np.where(absent > 0, precision, np.nan)
