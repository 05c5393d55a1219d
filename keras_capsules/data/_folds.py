"""All the samples, divided anew for each fold of a cross-validation."""

import dataclasses

import numpy as np

from keras_capsules.data import _classes, _dividing, _splitting
from keras_capsules.data._pool import SPLITS, Division
from keras_capsules.data._split import ImageData

_STRETCHES_IN_A_FOLD = 4


def fold_of(data: ImageData, number: int, folds: int, seed: int) -> ImageData:
    """With fold `number`, from 1, as the test split, and validation data taken from the rest."""
    pool, division = data._pool, data._division
    if pool.source.crop:
        raise ValueError("This data's splits are cropped differently, so it cannot have folds.")
    # What gave way to the data's own test split has a place in a fold.
    returning = [row for row in division.dropped if pool.roster.hashes[row]]
    spare = np.array(sorted(returning) if pool.arguments["limit"] is None else [], int)
    rows = np.concatenate([*(division.rows[name] for name in SPLITS), spare])
    roster = _dividing.as_minded(pool.roster[rows], pool.arguments)
    if roster.groups is None and pool.order is not None:
        stretches = np.arange(len(rows)) * _STRETCHES_IN_A_FOLD * folds // len(rows)
        roster = dataclasses.replace(roster, groups=stretches)

    own = _splitting.fold_numbers(roster.labels, roster.groups, roster.copies, folds, seed) + 1
    given = {"train": np.flatnonzero(own != number), "test": np.flatnonzero(own == number)}
    whole = {**pool.arguments, "seed": seed, "limit": None}
    try:
        found = _dividing.divide(roster, given, whole, len(data.class_names))
        _classes.check_classes(data.class_names, roster.labels[found.rows["train"]])
    except ValueError as error:
        kept = " Groups are kept whole." if pool.roster.groups is not None else ""
        raise ValueError(f"In fold {number} of {folds}: {error}{kept}") from None
    return ImageData(
        dataclasses.replace(pool, arguments={**pool.arguments, "fold": [number, folds, seed]}),
        Division(
            {name: rows[at] for name, at in found.rows.items()},
            {int(rows[at]): why for at, why in found.dropped.items()},
        ),
    )
