"""The samples that `predict` and `explain` are given, in batches that the models can take."""

import itertools
import warnings
from argparse import Namespace
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_capsules.cli._use import check_scale, form_for
from keras_capsules.data import Unlabelled, UnreadableImageError, find_sample_files, read_unlabelled
from keras_capsules.export import SCORING_BATCH
from keras_capsules.task import rescale
from keras_capsules.training import Ensemble

_CHECKED_TOGETHER = 256


class Batch(NamedTuple):
    names: list[str]
    values: np.ndarray  # in the model's range
    allowed: np.ndarray  # as from `Ensemble.allowed`


class GivenSamples:
    """Go through its batches, and then call `finish`."""

    def __init__(self, args: Namespace, models: Ensemble) -> None:
        self._args, self._models, self._model = args, models, models.model
        self._form = form_for(models.model)
        self._files = [file for path in args.images for file in find_sample_files(path, self._form)]
        self._unreadable: list[str] = []
        self._known = 0

    def __iter__(self) -> Iterator[Batch]:
        remaining, is_first, bounds = self._samples(), True, self._model.pixel_range
        size = _CHECKED_TOGETHER if self._models.is_study else SCORING_BATCH
        while some := list(itertools.islice(remaining, size)):
            names = [x.name for x in some]
            values = np.stack([rescale(x.values, bounds).astype("float32") for x in some])
            if is_first or len(some) >= SCORING_BATCH:  # a few last photos may all be dark
                source = names[0] + " and what follows" * (len(names) > 1)
                check_scale(self._args, self._model, values, source)
            allowed, is_first = self._models.allowed(some), False
            self._known += int((~allowed.any(axis=1)).sum())
            yield Batch(names, values, allowed)

    def _samples(self) -> Iterator[Unlabelled]:
        for file in self._files:
            try:
                found = read_unlabelled(
                    file, self._form, self._model.pixel_range, self._models.is_study
                )
                while some := list(itertools.islice(found, _CHECKED_TOGETHER)):
                    if some[0].values.dtype != np.uint8:  # one dark photo is no mistake
                        values = np.stack([x.values for x in some])
                        check_scale(self._args, self._model, values, str(file))
                    yield from some
            except UnreadableImageError as error:
                self._unreadable.append(f"  {error}")

    def finish(self) -> None:
        """Tell of the samples that got no answer."""
        if self._known:
            warnings.warn(
                f"{self._known:,} sample(s) got no answer, as each of the study's models has "
                "learned from them. For an answer that is no test, name one of its runs.",
                stacklevel=1,
            )
        if self._unreadable:
            lines = [f"{len(self._unreadable)} image(s) cannot be read:", *self._unreadable]
            if not self._args.skip_unreadable:
                raise ValueError(
                    "\n".join([*lines, "Mend or remove them, or pass --skip-unreadable."])
                )
            warnings.warn("\n".join(lines), stacklevel=1)
