"""All that is reported of one set of predictions."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike

from keras_capsules import _checks
from keras_capsules.evaluation import _bootstrap, _calibration, _metrics
from keras_capsules.evaluation._labels import label_rows, predicted_rows
from keras_capsules.evaluation._metrics import Table
from keras_capsules.task import numbered_classes


class Measured(TypedDict):
    metrics: dict[str, float]
    intervals: dict[str, list[float]]


class ClassSummary(Measured):
    name: str
    count: int


class Summary(Measured):
    classes: list[ClassSummary]


def summarize(
    labels: ArrayLike,
    probabilities: ArrayLike,
    *,
    scores: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    folds: ArrayLike | None = None,
    class_names: Sequence[str] | None = None,
    multi_label: bool = False,
    seed: int = 0,
) -> Summary:
    """Metrics with 95% intervals, overall and for each class.

    Args:
        labels: Class numbers, or one-hot or multi-hot rows.
        probabilities: `(samples, classes)`, as from `model.probabilities`.
        scores: As from `model.predict`, which decide the predicted classes. By default the
            probabilities do.
        groups: Each sample's patient or the like. The intervals then count groups and not samples.
        folds: Each sample's fold, if several models gave the answers. The AUC and the average
            precision are then the means of the folds'.
        class_names: By default the classes' numbers.
        multi_label: Whether the answer is every class above 0.5, and not the best one.
        seed: For the 1,000 resamples.

    Returns:
        `metrics` (floats by name), `intervals` (`[low, high]` by name), and `classes`, a list with
        each class's `name`, `count`, `metrics` and `intervals`. What the labels leave undefined,
        such as the AUC of a class that does not occur, is left out.
    """
    values, multi_label = (
        np.asarray(probabilities, "float64"),
        _checks.boolean("multi_label", multi_label),
    )
    truth = label_rows(labels, values)
    names = numbered_classes(truth.shape[1]) if class_names is None else list(class_names)
    scores = values if scores is None else np.asarray(scores)
    _check(truth, values, names, multi_label)
    if scores.shape != values.shape:
        raise ValueError(f"`scores` must have the probabilities' shape, {values.shape}.")
    for name, given in (("group", groups), ("fold", folds)):
        if given is not None and np.shape(given) != (len(truth),):
            raise ValueError(
                f"`{name}s` must name one {name} for each of the {len(truth)} samples."
            )
    folds = None if folds is None else np.asarray(folds)
    answers = _metrics.Answers(
        truth, predicted_rows(scores, multi_label), values, multi_label, folds
    )
    return mean_summary([answers], groups, names, seed)


def mean_summary(
    seeds: Sequence[_metrics.Answers], groups: ArrayLike | None, names: list[str], seed: int
) -> Summary:
    """Of the mean over several models' answers on the same samples, which share each resample."""
    truth, multi_label = seeds[0].truth, seeds[0].multi_label
    overall, each = _metrics.mean_tables(map(_metrics.measure, seeds))
    drawn, each_drawn = _metrics.mean_tables(_bootstrap.resampled(x, groups, seed) for x in seeds)
    units, each_units = _metrics.mean_tables(
        _bootstrap.effective_sample_sizes(x, groups) for x in seeds
    )
    summary: Summary = {**_with_intervals(overall, drawn, units), "classes": []}
    errors = [_calibration.calibration_error(x.probabilities, truth, multi_label) for x in seeds]
    summary["metrics"]["calibration_error"] = float(np.mean(errors))
    for k, (name, count) in enumerate(zip(names, truth.sum(axis=0).tolist(), strict=True)):
        defined = _metrics.OF_A_CLASS if count else ["specificity"]
        tables = ({x: table[x][k] for x in defined} for table in (each, each_drawn, each_units))
        rest = _with_intervals(*tables)
        summary["classes"].append({"name": name, "count": count, **rest})
    return summary


def _check(truth: np.ndarray, values: np.ndarray, names: list[str], multi_label: bool) -> None:
    if values.min() < 0 or values.max() > 1:
        raise ValueError("`probabilities` must lie from 0 to 1. Use `model.probabilities`.")
    if not multi_label and (truth.sum(axis=1) != 1).any():
        raise ValueError("Some samples have no label or several. Pass multi_label=True.")
    if len(names) != truth.shape[1]:
        raise ValueError(f"`class_names` must hold {truth.shape[1]} names, one for each column.")


def _with_intervals(found: Table, drawn: Table, units: Table) -> Measured:
    metrics = {name: float(value) for name, value in found.items() if np.isfinite(value)}
    intervals = {
        name: _bootstrap.interval(value, drawn[name], float(units[name]))
        for name, value in metrics.items()
    }
    return {"metrics": metrics, "intervals": intervals}
