"""The metrics of many resamples at once.

A resample is a weight for each sample, so each metric is a few sums. Calling scikit-learn for each
of them would take minutes; the tests hold these sums against it.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from keras_capsules.evaluation import _metrics
from keras_capsules.evaluation._labels import chosen
from keras_capsules.evaluation._metrics import Table

RESAMPLES = 1000
_VALUES_AT_ONCE = 2**22


def resampled(
    truth: np.ndarray, probabilities: np.ndarray, multi_label: bool, groups: Any, seed: int
) -> tuple[Table, Table]:
    """As `measure`, with a last axis of resamples. Equal seeds and groups draw the same ones."""
    parts = [
        weighted(truth, probabilities, multi_label, weights)
        for weights in _weights(len(truth), groups, seed)
    ]
    overall, each = (
        {name: np.concatenate([table[name] for table in tables], axis=-1) for name in tables[0]}
        for tables in zip(*parts, strict=True)
    )
    return overall, each


def interval(values: np.ndarray) -> list[float] | None:
    """The middle 95% of the resamples in which the value is defined."""
    defined = values[np.isfinite(values)]
    return (
        [round(float(x), 6) for x in np.percentile(defined, (2.5, 97.5))] if len(defined) else None
    )


def _weights(count: int, groups: Any, seed: int) -> Iterator[np.ndarray]:
    """How often each sample is drawn, `(samples, resamples)`. A group is drawn whole."""
    unit = np.arange(count) if groups is None else np.unique(groups, return_inverse=True)[1]
    units, rng = unit.max() + 1, np.random.default_rng(seed)
    step = max(_VALUES_AT_ONCE // count, 1)
    for start in range(0, RESAMPLES, step):
        draws = rng.integers(units, size=(min(step, RESAMPLES - start), units))
        yield np.stack([np.bincount(row, minlength=units) for row in draws], 1)[unit].astype(float)


def weighted(
    truth: np.ndarray, probabilities: np.ndarray, multi_label: bool, weights: np.ndarray
) -> tuple[Table, Table]:
    said, total = chosen(probabilities, multi_label), weights.sum(axis=0)
    hits, present, claimed = (rows.T @ weights for rows in (truth & said, truth, said))
    with warnings.catch_warnings(action="ignore"):  # 0 / 0 where a resample lacks a class
        ranked = [_ranking(t, p, weights) for t, p in zip(truth.T, probabilities.T, strict=True)]
        each = {
            "precision": np.nan_to_num(hits / claimed),
            "recall": np.nan_to_num(hits / present),
            "specificity": 1 - (claimed - hits) / (total - present),
            "f1": np.nan_to_num(2 * hits / (present + claimed)),
            "auc": np.stack([auc for auc, _ in ranked]),
            "average_precision": np.stack([precision for _, precision in ranked]),
        }
    accuracy = (truth == said).all(axis=1) @ weights / total
    overall = _metrics.averaged(each, accuracy, present > 0, claimed > 0, multi_label)
    # A resample that lacks a class says nothing of its recall.
    return overall, {name: np.where(present > 0, values, np.nan) for name, values in each.items()}


def _ranking(truth: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> tuple[Any, Any]:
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
    precision = (own * own_above / np.maximum(own_above + others_above, 1)).sum(axis=0) / present
    return auc, np.where(absent > 0, precision, np.nan)
