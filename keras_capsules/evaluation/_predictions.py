"""A model's answers on named samples: what is scored, stored, compared and drawn."""

import dataclasses
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from scipy import sparse

from keras_capsules._files import atomic_path, write_csv
from keras_capsules.evaluation import _metrics
from keras_capsules.evaluation._labels import label_rows, predicted_rows
from keras_capsules.models import are_logits, decision_values, to_probabilities
from keras_capsules.task import Samples

AVERAGED = ("scores", "probabilities", "thresholds")
"""What several answers on one sample or group are the mean of."""


class Scorer(Protocol):
    """What is needed of an `export.Predictor`, whose package lies above this one."""

    class_names: list[str]
    multi_label: bool

    def answers(self, images: Samples) -> Mapping[str, np.ndarray]: ...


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
    thresholds: np.ndarray | None = None

    @classmethod
    def of(
        cls, model: Scorer, split: Labelled, answers: Mapping[str, np.ndarray] | None = None
    ) -> Self:
        """Run a predictor on a split of the data, unless its `answers` are known."""
        answers = answers or model.answers(split.images)
        return cls(
            np.array(model.class_names),
            model.multi_label,
            np.array(split.names, str),
            split.labels,
            answers["scores"],
            answers["probabilities"],
            None if (units := split.units) is None else units.astype(str),
            thresholds=answers.get("thresholds"),
        )

    @classmethod
    def joined(cls, folds: Sequence[Self]) -> Self:
        """One after the other, with a fold number for each model."""
        grouped = any(fold.groups is not None for fold in folds)  # some folds may have no copies
        parts, last = [], 0
        for fold in folds:
            numbers = last + (np.ones(len(fold.labels), int) if fold.folds is None else fold.folds)
            alone = {"groups": fold.samples} if grouped else {}
            parts.append(alone | fold._rows() | {"folds": numbers})
            last = numbers.max()
        rows: dict[str, Any] = {k: np.concatenate([part[k] for part in parts]) for k in parts[0]}
        return dataclasses.replace(folds[0], **rows)

    @classmethod
    def averaged(cls, seeds: Sequence[Self]) -> Self:
        """The answers of several models together, on the same samples."""
        parts = [x._rows() for x in seeds]
        rows = {k: np.mean([x[k] for x in parts], axis=0) for k in AVERAGED if k in parts[0]}
        return dataclasses.replace(seeds[0], **rows)

    def by_group(self) -> Self | None:
        """One answer for each group, the mean of its samples'. None without groups.

        With several labels, a group has all of its samples'. Otherwise a group whose samples
        differ has a row for each of their labels, so its one answer is wrong at least once. If
        most groups differ, the label is not a property of a group, and there is no such answer.
        """
        if self.groups is None or np.isin(self.groups, self.samples).all():  # only copies
            return None
        names, first, which = np.unique(self.groups, return_index=True, return_inverse=True)
        members = sparse.csr_array((np.ones(len(which)), (which, np.arange(len(which)))))
        has, own = members @ self.truth > 0, self._rows()
        rows, labels = (np.arange(len(names)), has) if self.multi_label else np.nonzero(has)
        if not self.multi_label and np.mean(has.sum(axis=1) > 1) > 0.5:
            return None
        sizes = np.bincount(which)[:, None]
        means = {k: (members @ own[k] / sizes)[rows] for k in AVERAGED if k in own}
        kept = {k: own[k][first[rows]] for k in ("groups", "folds") if k in own}
        return dataclasses.replace(self, samples=names[rows], labels=labels, **means, **kept)

    def _rows(self) -> dict[str, Any]:
        return {k: v for k, v in list(vars(self).items())[2:] if v is not None}

    @property
    def truth(self) -> np.ndarray:
        return label_rows(self.labels, self.scores)

    @property
    def deciding(self) -> np.ndarray:
        return np.asarray(decision_values(self.scores, self.probabilities, self.thresholds))

    @property
    def answers(self) -> _metrics.Answers:
        said = predicted_rows(self.deciding, self.multi_label)
        return _metrics.Answers(self.truth, said, self.probabilities, self.multi_label, self.folds)

    @property
    def uncalibrated(self) -> np.ndarray:
        """The scores as someone would read them who took them for probabilities."""
        if are_logits(self.scores):
            return to_probabilities(self.scores, None, self.multi_label)
        return self.scores.astype("float64")

    def sorted(self) -> Self:
        """By name, without the folders that all names begin with, as those depend on the run."""
        shared = os.path.commonprefix(self.samples.tolist())  # noqa: RUF071 (cut at a folder)
        start = max(shared.rfind("/"), shared.rfind("\\")) + 1
        rows = {**self._rows(), "samples": np.array([name[start:] for name in self.samples])}
        order = np.argsort(rows["samples"], kind="stable")
        return dataclasses.replace(self, **{k: v[order] for k, v in rows.items()})

    def save(self, path: Path) -> None:
        with atomic_path(path) as draft:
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
