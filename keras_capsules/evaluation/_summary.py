"""The figures that are reported for a model's predictions, or for the mean over several seeds."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from keras_capsules import _checks
from keras_capsules.evaluation import _intervals, _metrics
from keras_capsules.evaluation._calibration import calibration_error
from keras_capsules.evaluation._metrics import Answers, Metrics
from keras_capsules.evaluation._predictions import Predictions
from keras_capsules.task import numbered_classes

OPERATING_RATES = {"sensitivity": "recall", "specificity": "specificity"}


class Estimates(TypedDict):
    metrics: dict[str, float]
    intervals: dict[str, list[float]]


class ClassSummary(Estimates):
    name: str
    count: int


class Summary(Estimates):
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
    """Compute metrics with 95% intervals, overall and for each class.

    Args:
        labels: Class numbers, or one-hot or multi-hot rows.
        probabilities: `(samples, classes)`, as from `model.probabilities`.
        scores: As from `model.predict`, which decide the predicted classes. By default the
            probabilities do.
        groups: Each sample's patient or the like. The intervals then count groups and not samples.
        folds: Each sample's fold, if several models made the predictions. The AUC and the average
            precision are then the means over the folds.
        class_names: By default the classes' numbers.
        multi_label: Whether the prediction is every class above 0.5, and not the best one.
        seed: For the 1,000 resamples.

    Returns:
        `metrics` (floats by name), `intervals` (`[low, high]` by name), and `classes`, a list with
        each class's `name`, `count`, `metrics` and `intervals`. What the labels leave undefined,
        such as the AUC of a class that does not occur, is left out.
    """
    multi_label = _checks.boolean("multi_label", multi_label)
    probabilities = np.asarray(probabilities, "float64")
    scores = probabilities if scores is None else np.asarray(scores)
    truth = _metrics.label_rows(labels, probabilities)
    count, classes = truth.shape
    names = numbered_classes(classes) if class_names is None else list(class_names)
    if probabilities.min() < 0 or probabilities.max() > 1:
        raise ValueError("`probabilities` must lie from 0 to 1. Use `model.probabilities`.")
    if not multi_label and (truth.sum(axis=1) != 1).any():
        raise ValueError("Some samples have no label or several. Pass multi_label=True.")
    if len(names) != classes:
        raise ValueError(f"`class_names` must hold {classes} names, one for each column.")
    if scores.shape != truth.shape:
        raise ValueError(f"`scores` must have the probabilities' shape, {truth.shape}.")
    for name, values in (("group", groups), ("fold", folds)):
        if values is not None and np.shape(values) != (count,):
            raise ValueError(f"`{name}s` must name one {name} for each of the {count} samples.")
    folds = None if folds is None else np.asarray(folds)
    predicted = _metrics.predicted_rows(scores, multi_label)
    answers = Answers(truth, predicted, probabilities, multi_label, folds)
    return _mean_summary([answers], groups, names, seed)


def _mean_summary(
    seeds: Sequence[Answers], groups: ArrayLike | None, names: list[str], seed: int
) -> Summary:
    """Summarise the mean over several models on the same samples, which share each resample."""
    truth, multi_label = seeds[0].truth, seeds[0].multi_label
    mean = functools.partial(_metrics.combine_metrics, combine=lambda x: np.mean(x, axis=0))
    overall, per_class = zip(
        mean(_metrics.unweighted_metrics(x) for x in seeds),
        mean(_intervals.bootstrap(x, groups, seed) for x in seeds),
        mean(_intervals.effective_sample_sizes(x, groups) for x in seeds),
        strict=True,
    )
    summary: Summary = {**_with_intervals(*overall), "classes": []}
    errors = [calibration_error(x.probabilities, truth, multi_label) for x in seeds]
    summary["metrics"]["calibration_error"] = float(np.mean(errors))
    for k, (name, count) in enumerate(zip(names, truth.sum(axis=0).tolist(), strict=True)):
        defined = _metrics.CLASS_METRICS if count else ["specificity"]
        estimates = _with_intervals(*({x: metrics[x][k] for x in defined} for metrics in per_class))
        summary["classes"].append({"name": name, "count": count, **estimates})
    return summary


def _with_intervals(values: Metrics, resamples: Metrics, sizes: Metrics) -> Estimates:
    metrics = {name: float(value) for name, value in values.items() if np.isfinite(value)}
    intervals = {
        name: _intervals.interval(value, resamples[name], float(sizes[name]))
        for name, value in metrics.items()
    }
    return {"metrics": metrics, "intervals": intervals}


@dataclasses.dataclass(frozen=True)
class Findings:
    """The test figures of a run or a study, each computed when it is first needed."""

    seeds: Sequence[Predictions]  # one for each training seed, on the same samples in one order
    seed: int = 0  # for the resamples

    @functools.cached_property
    def summary(self) -> Summary:
        first, answers = self.seeds[0], [x.answers for x in self.seeds]
        summary = _mean_summary(answers, first.groups, first.class_names.tolist(), self.seed)
        errors = [calibration_error(x.uncalibrated, x.truth, x.multi_label) for x in self.seeds]
        summary["metrics"]["calibration_error_before"] = float(np.mean(errors))
        return summary

    @functools.cached_property
    def spread(self) -> dict[str, float]:
        """Each metric's standard deviation over the seeds. It is empty for a single seed."""
        if len(self.seeds) == 1:
            return {}
        by_seed = [Findings([x]).summary["metrics"] for x in self.seeds]
        return {name: float(np.std([x[name] for x in by_seed], ddof=1)) for name in by_seed[0]}

    @functools.cached_property
    def by_group(self) -> "Findings | None":
        """The same figures with one prediction for each group, if there are groups."""
        seeds = [grouped for x in self.seeds if (grouped := x.by_group())]
        return Findings(seeds, self.seed) if seeds else None

    @property
    def group_count(self) -> int:
        return 0 if (groups := self.seeds[0].groups) is None else len(set(groups))

    @property
    def pooled(self) -> Predictions:
        """The predictions of all seeds, with a fold number for each model."""
        return Predictions.joined(self.seeds) if len(self.seeds) > 1 else self.seeds[0]

    @property
    def operating_point(self) -> dict[str, Any] | None:
        """The positive class's threshold and rates. In multi-label data, each key holds a list."""
        if (thresholds := self.pooled.thresholds) is None:
            return None
        points = [
            {
                "class": entry["name"],
                "threshold": float(column[0] if (column == column[0]).all() else column.mean()),
                **{key: entry["metrics"].get(x) for key, x in OPERATING_RATES.items()},
                "intervals": {key: entry["intervals"].get(x) for key, x in OPERATING_RATES.items()},
            }
            for entry, column in zip(self.summary["classes"], thresholds.T, strict=True)
            if not np.isnan(column[0])
        ]
        if not self.seeds[0].multi_label:
            return points[0]
        return {key: [point[key] for point in points] for key in points[0]}

    def stored(self) -> dict[str, Any]:
        """Return the entries of `results.json` that hold these figures."""
        results = {
            "test_accuracy": round(self.summary["metrics"]["accuracy"], 6),
            **{f"test_{key}": part for key, part in self.summary.items()},
            "confusion_matrix": self.pooled.confusion_matrix.tolist(),
        }
        if self.by_group:
            results |= {f"group_{key}": part for key, part in self.by_group.summary.items()}
        return results | ({"operating_point": point} if (point := self.operating_point) else {})

    def difference(self, other: Self, metric: str) -> tuple[float, list[float]] | None:
        """Return this metric minus `other`'s with a paired interval, or None for other samples."""
        ours, theirs = ([x.sorted() for x in findings.seeds] for findings in (self, other))
        fields = ("class_names", "samples", "labels")
        if not all(np.array_equal(getattr(ours[0], x), getattr(theirs[0], x)) for x in fields):
            return None
        groups = theirs[0].groups if ours[0].groups is None else ours[0].groups
        return _intervals.paired_difference(
            [x.answers for x in ours], [x.answers for x in theirs], groups, metric
        )
