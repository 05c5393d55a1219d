"""A model's outputs on named samples, which are what is scored, stored, compared and drawn."""

import dataclasses
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from scipy import sparse

from keras_capsules._files import atomic_path, write_rows
from keras_capsules.evaluation._metrics import Answers, label_rows, predicted_rows
from keras_capsules.models import are_logits, decision_values, to_probabilities
from keras_capsules.task import Samples

AVERAGED = ("scores", "probabilities", "thresholds")
"""The outputs that are averaged over several models, or over the samples of a group."""


class PredictorLike(Protocol):
    """The part of `export.Predictor` that is used here. This package may not import that one."""

    @property
    def class_names(self) -> list[str]: ...

    @property
    def multi_label(self) -> bool: ...

    def answers(self, images: Samples) -> Mapping[str, np.ndarray]: ...


class SplitLike(Protocol):
    """The part of `data.Split` that is used here, for the same reason."""

    images: Samples
    labels: np.ndarray
    names: np.ndarray

    @property
    def units(self) -> np.ndarray | None: ...


@dataclasses.dataclass(frozen=True)
class Predictions:
    """The content of `predictions.npz`. All fields but the first two have a row for each sample."""

    class_names: np.ndarray
    multi_label: bool
    samples: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    probabilities: np.ndarray
    groups: np.ndarray | None = None  # what the intervals resample as one: see `has_groups`
    folds: np.ndarray | None = None
    thresholds: np.ndarray | None = None

    @classmethod
    def of(
        cls, model: PredictorLike, split: SplitLike, outputs: Mapping[str, np.ndarray] | None = None
    ) -> Self:
        """Run a predictor on a split of the data, unless its `outputs` are given."""
        outputs = outputs or model.answers(split.images)
        return cls(
            np.array(model.class_names),
            model.multi_label,
            np.array(split.names, str),
            split.labels,
            outputs["scores"],
            outputs["probabilities"],
            None if (units := split.units) is None else units.astype(str),
            thresholds=outputs.get("thresholds"),
        )

    @classmethod
    def joined(cls, folds: Sequence[Self]) -> Self:
        """Concatenate several models' predictions, with a fold number for each model."""
        grouped = any(fold.groups is not None for fold in folds)  # some folds may have no copies
        parts, last = [], 0
        for fold in folds:
            numbers = last + (np.ones(len(fold.labels), int) if fold.folds is None else fold.folds)
            defaults = {"groups": fold.samples} if grouped else {}
            parts.append(defaults | fold._columns() | {"folds": numbers})
            last = numbers.max()
        columns: dict[str, Any] = {k: np.concatenate([part[k] for part in parts]) for k in parts[0]}
        return dataclasses.replace(folds[0], **columns)

    @classmethod
    def averaged(cls, seeds: Sequence[Self]) -> Self:
        """Average several models' predictions on the same samples."""
        parts = [seed._columns() for seed in seeds]
        means = {k: np.mean([part[k] for part in parts], axis=0) for k in AVERAGED if k in parts[0]}
        return dataclasses.replace(seeds[0], **means)

    @property
    def has_groups(self) -> bool:
        """Whether `groups` holds real groups, such as patients.

        Otherwise it may join copies, or a tile of overlapping samples, under one sample's name.
        """
        return self.groups is not None and not np.isin(self.groups, self.samples).all()

    def by_group(self) -> Self | None:
        """Return one prediction for each group, the mean of its samples', or None without groups.

        In multi-label data, a group has all of its samples' labels. Otherwise a group whose samples
        differ has a row for each of their labels, so its one prediction is wrong at least once. If
        most groups differ, the label is not a property of a group, and the result is None.
        """
        if not self.has_groups:
            return None
        columns = self._columns()
        names, first, group_of = np.unique(
            columns["groups"], return_index=True, return_inverse=True
        )
        members = sparse.csr_array((np.ones(len(group_of)), (group_of, np.arange(len(group_of)))))
        truth, sizes = members @ self.truth > 0, np.bincount(group_of)[:, None]
        if not self.multi_label and np.mean(truth.sum(axis=1) > 1) > 0.5:
            return None
        rows, labels = (np.arange(len(names)), truth) if self.multi_label else np.nonzero(truth)
        means = {k: (members @ columns[k] / sizes)[rows] for k in AVERAGED if k in columns}
        kept = {k: columns[k][first[rows]] for k in ("groups", "folds") if k in columns}
        return dataclasses.replace(self, samples=names[rows], labels=labels, **means, **kept)

    def _columns(self) -> dict[str, Any]:
        """Return the fields that have a row for each sample."""
        return {name: array for name, array in list(vars(self).items())[2:] if array is not None}

    @property
    def truth(self) -> np.ndarray:
        return label_rows(self.labels, self.scores)

    @property
    def decision_values(self) -> np.ndarray:
        return decision_values(self.scores, self.probabilities, self.thresholds)

    @property
    def predicted(self) -> np.ndarray:
        return predicted_rows(self.decision_values, self.multi_label)

    @property
    def answers(self) -> Answers:
        return Answers(self.truth, self.predicted, self.probabilities, self.multi_label, self.folds)

    @property
    def uncalibrated(self) -> np.ndarray:
        """The scores, read as if they were probabilities."""
        if are_logits(self.scores):
            return to_probabilities(self.scores, None, self.multi_label)
        return self.scores.astype("float64")

    @property
    def confusion_matrix(self) -> np.ndarray:
        """The counts, with a row for each label. Multi-label data has a matrix for each class."""
        truth, predicted = self.truth.astype(int), self.predicted.astype(int)
        if self.multi_label:
            return np.einsum("ank,bnk->kab", [1 - truth, truth], [1 - predicted, predicted])
        return (truth.astype(float).T @ predicted).astype(int)

    def sorted(self) -> Self:
        """Sort by name, without the folders that all names begin with, which depend on the run."""
        prefix = os.path.commonprefix(self.samples.tolist())  # noqa: RUF071 (cut at a folder)
        start = max(prefix.rfind("/"), prefix.rfind("\\")) + 1
        columns = {**self._columns(), "samples": np.array([name[start:] for name in self.samples])}
        order = np.argsort(columns["samples"], kind="stable")
        return dataclasses.replace(self, **{name: array[order] for name, array in columns.items()})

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
                "predictions computed again."
            ) from None

    def write_table(self, path: Path) -> None:
        """Write `predictions.csv`."""
        optional = {"group": self.groups, "fold": self.folds}
        probabilities = zip(self.class_names, self.probabilities.T.tolist(), strict=True)
        columns = {
            "sample": self.samples.tolist(),
            **{name: values.tolist() for name, values in optional.items() if values is not None},
            "label": ["|".join(self.class_names[row]) for row in self.truth],
            "predicted": ["|".join(self.class_names[row]) for row in self.predicted],
            **{f"probability_{name}": values for name, values in probabilities},
        }
        write_rows(path, [columns.keys(), *zip(*columns.values(), strict=True)])
