"""The models of a study, or any one model, as one predictor."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_capsules.data import SeenSamples, Unlabelled, read_sample_table
from keras_capsules.evaluation import AVERAGED
from keras_capsules.export import Outputs, load_predictor
from keras_capsules.task import Samples
from keras_capsules.training._run_folder import RunFolder
from keras_capsules.training._stored_runs import load_seen_samples

_BATCH_SIZE = 256


class Ensemble:
    """The models at a path, whose outputs are averaged.

    Attributes:
        model: The first member, with the value scale of all. It describes the inputs and outputs.
    """

    def __init__(self, path: Path, source: str | None = None) -> None:
        """`source` is as for `load_seen_samples`."""
        self._folder, self._source = RunFolder(path), source
        self.is_study = bool(self._folder.parts())
        if self.is_study and not self._folder.results.is_file():
            raise ValueError(self._folder.how_to_resume(f"The study in {path} is not finished."))
        self._paths = [run.path for run in self._folder.plain_runs()]
        self.members = [load_predictor(path) for path in self._paths]
        self.model = self.members[0]
        if scales := [x.value_scale for x in self.members if x.value_scale]:
            low, high, least = zip(*scales, strict=True)
            scale = [min(low), max(high), min(least)]
            self.model = dataclasses.replace(self.model, value_scale=scale)

    @functools.cached_property
    def seen(self) -> list[SeenSamples]:
        return [load_seen_samples(path, self._source) for path in self._paths]

    @functools.cached_property
    def _groups(self) -> dict[str, str]:
        if not self._folder.record.is_file():
            return {}
        record = read_sample_table(self._folder.record)
        return dict(zip(record["hash"], record["group"], strict=True))

    def allowed(self, samples: Sequence[Unlabelled]) -> np.ndarray:
        """Return `(samples, members)` flags. A study's member may predict only unseen samples."""
        if not self.is_study:
            return np.ones((len(samples), 1), bool)
        return ~np.stack([seen.knows(samples, self._groups) for seen in self.seen], axis=1)

    def answers(self, images: Samples, allowed: np.ndarray) -> Outputs:
        """Return the mean of the allowed members' outputs, which is 0 for a sample that has none.

        Each model has angles of its own, so a study gives none.
        """
        if not self.is_study:
            return self.model.answers(images)
        names = [name for name in AVERAGED if name != "thresholds" or self.model.thresholds]
        sums: Outputs = {
            name: np.zeros((len(images), len(self.model.class_names))) for name in names
        }
        if all(member.familiarity_statistics for member in self.members):
            sums["familiarity"] = np.zeros(len(images))
        for member, unseen in zip(self.members, map(np.flatnonzero, allowed.T), strict=True):
            for start in range(0, len(unseen), _BATCH_SIZE):
                rows = unseen[start : start + _BATCH_SIZE]
                outputs = member.answers(images[rows])
                for name, total in sums.items():
                    total[rows] += outputs[name]
        counts = np.maximum(allowed.sum(axis=1), 1)
        return {name: (total.T / counts).T for name, total in sums.items()}

    def probabilities(self, copies: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """Return the probabilities of changed copies of one sample, given its row of `allowed`."""
        return self.answers(copies, np.tile(allowed, (len(copies), 1)))["probabilities"]
