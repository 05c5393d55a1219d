"""A model's answers on named samples: what is scored, stored, compared and drawn."""

import dataclasses
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from keras_capsules._files import staged, write_csv
from keras_capsules.evaluation import _calibration, _difference, _metrics
from keras_capsules.evaluation._labels import as_rows, chosen
from keras_capsules.evaluation._summary import Summary, summarize
from keras_capsules.models import are_logits, to_probabilities
from keras_capsules.task import Samples


class Scorer(Protocol):
    """What is needed of an `export.Predictor`, whose package lies above this one."""

    class_names: list[str]
    multi_label: bool
    calibration: list[float] | None

    def scores(self, images: Samples) -> np.ndarray: ...


class Labelled(Protocol):
    """What is needed of a `data.Split`, likewise."""

    images: Samples
    labels: np.ndarray
    names: np.ndarray

    @property
    def units(self) -> np.ndarray | None: ...


@dataclasses.dataclass(frozen=True)
class Predictions:
    """All but the first two have a row for each sample."""

    class_names: np.ndarray
    multi_label: bool
    samples: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    probabilities: np.ndarray
    groups: np.ndarray | None = None
    folds: np.ndarray | None = None

    @classmethod
    def of(cls, model: Scorer, split: Labelled) -> Self:
        """Run a predictor on a split of the data."""
        scores = model.scores(split.images)
        return cls(
            np.array(model.class_names),
            model.multi_label,
            np.array(split.names, str),
            split.labels,
            scores,
            to_probabilities(scores, model.calibration, model.multi_label),
            None if (units := split.units) is None else units.astype(str),
        )

    @classmethod
    def out_of_fold(cls, folds: Sequence[Self]) -> Self:
        grouped = any(fold.groups is not None for fold in folds)  # some folds may have no copies
        parts = [({"groups": fold.samples} if grouped else {}) | fold._rows() for fold in folds]
        rows: dict[str, Any] = {
            name: np.concatenate([part[name] for part in parts]) for name in parts[0]
        }
        numbers = np.repeat(np.arange(len(folds)) + 1, [len(x.labels) for x in folds])
        return dataclasses.replace(folds[0], **rows, folds=numbers)

    def _rows(self) -> dict[str, Any]:
        return {k: v for k, v in list(vars(self).items())[2:] if v is not None}

    @property
    def truth(self) -> np.ndarray:
        return as_rows(self.labels, self.scores)

    @property
    def answers(self) -> _metrics.Answers:
        said = chosen(self.scores, self.multi_label)
        return _metrics.Answers(self.truth, said, self.probabilities, self.multi_label, self.folds)

    @property
    def uncalibrated(self) -> np.ndarray:
        """The scores as someone would read them who took them for probabilities."""
        if are_logits(self.scores):
            return to_probabilities(self.scores, None, self.multi_label)
        return self.scores.astype("float64")

    def summary(self, seed: int = 0) -> Summary:
        found = summarize(
            self.labels,
            self.probabilities,
            scores=self.scores,
            groups=self.groups,
            folds=self.folds,
            class_names=self.class_names.tolist(),
            multi_label=self.multi_label,
            seed=seed,
        )
        before = _calibration.calibration_error(self.uncalibrated, self.truth, self.multi_label)
        found["metrics"]["calibration_error_before"] = before
        return found

    def difference(self, other: Self, metric: str) -> tuple[float, list[float]] | None:
        """This less `other`, with a paired interval. None unless the samples are the same."""
        pair = [x._sorted() for x in (self, other)]
        same = ("class_names", "samples", "labels")
        if not all(np.array_equal(*(getattr(x, name) for x in pair)) for name in same):
            return None
        groups = pair[1].groups if pair[0].groups is None else pair[0].groups
        return _difference.paired(pair[0].answers, pair[1].answers, groups, metric)

    def _sorted(self) -> Self:
        """By name, without the folders that all names begin with, as those depend on the run."""
        shared = os.path.commonprefix(self.samples.tolist())  # noqa: RUF071 (cut at a folder)
        start = max(shared.rfind("/"), shared.rfind("\\")) + 1
        rows = {**self._rows(), "samples": np.array([name[start:] for name in self.samples])}
        order = np.argsort(rows["samples"], kind="stable")
        return dataclasses.replace(self, **{k: v[order] for k, v in rows.items()})

    def save(self, path: Path) -> None:
        with staged(path) as draft:
            np.savez_compressed(draft, **{k: v for k, v in vars(self).items() if v is not None})

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with np.load(path) as stored:
                return cls(**{**stored, "multi_label": bool(stored["multi_label"])})
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(
                f"{path} is damaged ({error}). Copy it again, or remove it to have the model's "
                "answers worked out anew."
            ) from None

    def write_table(self, path: Path) -> None:
        def names(rows: np.ndarray) -> list[str]:
            return ["|".join(self.class_names[row]) for row in rows]

        optional = {"group": self.groups, "fold": self.folds}
        each = zip(self.class_names, self.probabilities.T.tolist(), strict=True)
        columns = {
            "sample": self.samples.tolist(),
            **{name: values.tolist() for name, values in optional.items() if values is not None},
            "label": names(self.truth),
            "predicted": names(self.answers.said),
            **{f"probability_{name}": values for name, values in each},
        }
        rows = zip(*columns.values(), strict=True)
        write_csv(path, [dict(zip(columns, row, strict=True)) for row in rows])
