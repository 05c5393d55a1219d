"""How far two models differ on the same samples."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

from keras_capsules.evaluation import _bootstrap
from keras_capsules.evaluation._metrics import Answers, measure

_LEAST_FOLDS = 3  # that say anything of a spread


def paired(
    first: Sequence[Answers], second: Sequence[Answers], groups: np.ndarray | None, metric: str
) -> tuple[float, list[float]]:
    """The first's metric less the second's, with its 95% interval. Each is a mean over its seeds.

    All get the same resamples. Shared folds also show the luck of training, and widen the interval
    to Student's over the folds where that is wider. The luck of the seeds is added to that.
    """
    if len(first) == len(second) and all(map(_is_copy, first, second)):
        return 0.0, [0.0, 0.0]

    def less(function: Callable[[Answers], np.ndarray]) -> np.ndarray:
        ours, theirs = (np.mean([*map(function, x)], axis=0) for x in (first, second))
        return np.asarray(ours - theirs)

    values = [np.array([measure(x)[0][metric] for x in seeds]) for seeds in (first, second)]
    value = float(values[0].mean() - values[1].mean())
    drawn = less(lambda x: _bootstrap.resampled(x, groups, 0)[0][metric])
    units = min(
        float(_bootstrap.effective_sample_sizes(x, groups)[0][metric]) for x in (*first, *second)
    )
    reach = np.abs(np.subtract(_bootstrap.interval(value, drawn, units, worst=-1.0), value))
    if (folds := first[0].folds) is not None and (folds == second[0].folds).all():
        each = less(lambda x: np.array([_within(x, folds == k, metric) for k in np.unique(folds)]))
        if len(each := each[np.isfinite(each)]) >= _LEAST_FOLDS:
            reach = np.maximum(reach, stats.t.ppf(0.975, len(each) - 1) * stats.sem(each))
    below, above = np.hypot(reach, _luck_of_seeds(*values)).tolist()
    return value, [max(value - below, -1.0), min(value + above, 1.0)]


def _is_copy(first: Answers, second: Answers) -> bool:
    return all(map(np.array_equal, first[1:3], second[1:3]))


def _luck_of_seeds(first: np.ndarray, second: np.ndarray) -> float:
    """Half of Student's interval for two samples. So a lone seed gets the other side's spread."""
    if not (freedom := len(first) + len(second) - 2):
        return 0.0
    variance = sum(len(x) * x.var() for x in (first, second)) / freedom
    error = np.sqrt(variance * (1 / len(first) + 1 / len(second)))
    return float(stats.t.ppf(0.975, freedom) * error)


def _within(answers: Answers, rows: np.ndarray, metric: str) -> float:
    truth, said, probabilities = (part[rows] for part in answers[:3])
    return float(measure(Answers(truth, said, probabilities, answers.multi_label))[0][metric])
