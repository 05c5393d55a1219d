"""All that is reported of a model's predictions, or of the mean over several seeds'."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from keras_capsules.evaluation import _calibration, _difference
from keras_capsules.evaluation._predictions import Predictions
from keras_capsules.evaluation._summary import Summary, mean_summary

_RATES = {"sensitivity": "recall", "specificity": "specificity"}


@dataclasses.dataclass(frozen=True)
class Findings:
    """
    Attributes:
        seeds: The predictions of each, on the same samples in the same order.
        seed: For the resamples.
    """

    seeds: Sequence[Predictions]
    seed: int = 0

    @functools.cached_property
    def summary(self) -> Summary:
        first = self.seeds[0]
        answers, names = [x.answers for x in self.seeds], first.class_names.tolist()
        found = mean_summary(answers, first.groups, names, self.seed)
        before = [
            _calibration.calibration_error(x.uncalibrated, x.truth, x.multi_label)
            for x in self.seeds
        ]
        found["metrics"]["calibration_error_before"] = float(np.mean(before))
        return found

    @functools.cached_property
    def spread(self) -> dict[str, float]:
        """Each metric's standard deviation over the seeds."""
        each = [type(self)([x]).summary["metrics"] for x in self.seeds]
        return {name: float(np.std([x[name] for x in each], ddof=1)) for name in each[0]}

    @functools.cached_property
    def by_group(self) -> Self | None:
        found = [groups for x in self.seeds if (groups := x.by_group())]
        return type(self)(found, self.seed) if found else None

    @property
    def group_count(self) -> int:
        return 0 if (groups := self.seeds[0].groups) is None else len(set(groups))

    @property
    def together(self) -> Predictions:
        """The predictions of all seeds, with a fold number for each model."""
        return Predictions.joined(self.seeds) if len(self.seeds) > 1 else self.seeds[0]

    @property
    def confusion_matrix(self) -> np.ndarray:
        """Labels down and answers across, summed over the seeds. Multi-label: one for each."""
        truth, said = (rows.astype(int) for rows in self.together.answers[:2])
        if not self.seeds[0].multi_label:
            return np.asarray(truth.astype(float).T @ said, int)
        return np.asarray(np.einsum("ank,bnk->kab", [1 - truth, truth], [1 - said, said]))

    @property
    def operating_point(self) -> dict[str, Any] | None:
        """Of the positive class. With several labels, each key holds a list."""
        if (thresholds := self.together.thresholds) is None:
            return None
        points = [
            {
                "class": x["name"],
                "threshold": float(own[0] if (own == own[0]).all() else own.mean()),
                **{key: x["metrics"].get(name) for key, name in _RATES.items()},
                "intervals": {key: x["intervals"].get(name) for key, name in _RATES.items()},
            }
            for x, own in zip(self.summary["classes"], thresholds.T, strict=True)
            if not np.isnan(own[0])
        ]
        if not self.seeds[0].multi_label:
            return points[0]
        return {key: [point[key] for point in points] for key in points[0]}

    def stored(self) -> dict[str, Any]:
        """Its part of `results.json`."""
        found = {
            "test_accuracy": round(self.summary["metrics"]["accuracy"], 6),
            **{f"test_{key}": part for key, part in self.summary.items()},
            "confusion_matrix": self.confusion_matrix.tolist(),
        }
        if self.by_group:
            found |= {f"group_{key}": part for key, part in self.by_group.summary.items()}
        return found | ({"operating_point": point} if (point := self.operating_point) else {})

    def difference(self, other: Self, metric: str) -> tuple[float, list[float]] | None:
        """This less `other`, with a paired interval. None unless the samples are the same."""
        ours, theirs = ([x.sorted() for x in findings.seeds] for findings in (self, other))
        same = ("class_names", "samples", "labels")
        if not all(np.array_equal(getattr(ours[0], x), getattr(theirs[0], x)) for x in same):
            return None
        groups = theirs[0].groups if ours[0].groups is None else ours[0].groups
        return _difference.paired(
            [x.answers for x in ours], [x.answers for x in theirs], groups, metric
        )
