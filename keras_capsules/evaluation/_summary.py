"""All that is reported of one set of predictions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_capsules import _checks
from keras_capsules.evaluation import _bootstrap, _calibration, _metrics
from keras_capsules.evaluation._labels import as_rows
from keras_capsules.models._task import numbered


def summarize(
    labels: Any,
    probabilities: Any,
    *,
    groups: Any = None,
    class_names: Sequence[str] | None = None,
    multi_label: bool = False,
    seed: int = 0,
) -> dict[str, Any]:
    """Metrics with 95% bootstrap intervals, overall and for each class.

    Args:
        labels: Class numbers, or one-hot or multi-hot rows.
        probabilities: `(samples, classes)`, as from `model.probabilities`.
        groups: Each sample's patient or the like. The bootstrap then draws whole groups.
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
        _checks.flag("multi_label", multi_label),
    )
    truth = as_rows(labels, values)
    names = numbered(truth.shape[1]) if class_names is None else list(class_names)
    _check(truth, values, groups, names, multi_label)
    overall, each = _metrics.measure(truth, values, multi_label)
    drawn, each_drawn = _bootstrap.resampled(truth, values, multi_label, groups, seed)
    summary = _with_intervals(overall, drawn)
    summary["metrics"]["calibration_error"] = _calibration.error(values, truth, multi_label)
    summary["classes"] = []
    for k, (name, count) in enumerate(zip(names, truth.sum(axis=0).tolist(), strict=True)):
        own = {metric: each[metric][k] for metric in each if count or metric == "specificity"}
        rest = _with_intervals(own, {metric: each_drawn[metric][k] for metric in own})
        summary["classes"].append({"name": name, "count": count, **rest})
    return summary


def _check(truth: Any, values: Any, groups: Any, names: list[str], multi_label: bool) -> None:
    if values.min() < 0 or values.max() > 1:
        raise ValueError("`probabilities` must lie from 0 to 1. Use `model.probabilities`.")
    if not multi_label and (truth.sum(axis=1) != 1).any():
        raise ValueError("Some samples have no label or several. Pass multi_label=True.")
    if groups is not None and np.shape(groups) != (len(truth),):
        raise ValueError(f"`groups` must name one group for each of the {len(truth)} samples.")
    if len(names) != truth.shape[1]:
        raise ValueError(f"`class_names` must hold {truth.shape[1]} names, one for each column.")


def _with_intervals(found: Mapping[str, Any], drawn: Mapping[str, Any]) -> dict[str, Any]:
    metrics = {name: float(value) for name, value in found.items() if np.isfinite(value)}
    intervals = {name: _bootstrap.interval(drawn[name]) for name in metrics}
    return {"metrics": metrics, "intervals": {k: v for k, v in intervals.items() if v}}
