"""How far two models differ on the same samples."""

import numpy as np
from scipy import stats

from keras_capsules.evaluation import _bootstrap
from keras_capsules.evaluation._metrics import Answers, measure

_LEAST_FOLDS = 3  # that say anything of a spread


def paired(
    first: Answers, second: Answers, groups: np.ndarray | None, metric: str
) -> tuple[float, list[float]]:
    """The first's metric less the second's, with its 95% interval.

    Both get the same resamples. Shared folds also show the luck of training, and widen the interval
    to Student's over the folds where that is wider.
    """
    pair = (first, second)
    if all(
        np.array_equal(a, b) for a, b in zip(first[1:3], second[1:3], strict=True)
    ):  # one model, and its copy
        return 0.0, [0.0, 0.0]
    value = float(measure(first)[0][metric] - measure(second)[0][metric])
    ours, theirs = (_bootstrap.resampled(x, groups, 0)[0][metric] for x in pair)
    units = min(float(_bootstrap.effective_units(x, groups)[0][metric]) for x in pair)
    low, high = _bootstrap.interval(value, ours - theirs, units, worst=-1.0)
    if first.folds is not None and second.folds is not None and (first.folds == second.folds).all():
        rows = [first.folds == fold for fold in np.unique(first.folds)]
        each = np.array([_within(first, x, metric) - _within(second, x, metric) for x in rows])
        if len(each := each[np.isfinite(each)]) >= _LEAST_FOLDS:
            reach = float(stats.t.ppf(0.975, len(each) - 1) * stats.sem(each))
            low, high = max(min(low, value - reach), -1.0), min(max(high, value + reach), 1.0)
    return value, [low, high]


def _within(answers: Answers, rows: np.ndarray, metric: str) -> float:
    truth, said, probabilities = (part[rows] for part in answers[:3])
    return float(measure(Answers(truth, said, probabilities, answers.multi_label))[0][metric])
