"""Setting validation and test data aside, and noticing what leaks between the splits."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np

from keras_capsules.data._contract import Part
from keras_capsules.data._names import option
from keras_capsules.data._split import Split
from keras_capsules.data._store import blocks
from keras_capsules.task import Samples

Selection: TypeAlias = Mapping[str, tuple[Part, np.ndarray]]
"""For each split, the part it comes from and its ascending indices there."""


def select(
    parts: Mapping[str, Part],
    classes: int,
    fractions: Mapping[str, float],
    limit: int | None,
    seed: int,
) -> Selection:
    """Take the test, validation and training rows in turn from one shuffled order."""
    train = parts["train"]
    strata = _strata(train.labels)
    order = _spread_order(strata, seed) if train.order is None else np.asarray(train.order)
    selection = {name: (part, np.arange(len(part.labels))) for name, part in parts.items()}
    total, wanted = len(order), {k: share for k, share in fractions.items() if k not in parts}
    if train.groups is not None:
        for name, rows in _whole_groups(strata, np.asarray(train.groups), wanted, seed).items():
            order, selection[name] = order[~rows[order]], (train, np.flatnonzero(rows))
        wanted = {}
    for name, fraction in wanted.items():
        keep = len(order) - max(round(total * fraction), 1)
        if keep < (classes if train.labels.ndim == 1 else 1):
            raise ValueError(
                f"{total} samples are too few to set {name} data aside and keep one of each of "
                f"{classes} classes for training. Add samples, check the labels, or lower the "
                "fraction."
            )
        order, selection[name] = order[:keep], (train, np.sort(order[keep:]))
    selection["train"] = (train, np.sort(order[:limit]))
    return selection


def folds(
    labels: np.ndarray, groups: np.ndarray | None, count: int, seed: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each fold, the other rows and its own. They are stratified, and keep groups whole."""
    from sklearn import model_selection

    strata = _strata(labels)
    most = np.bincount(strata).max()
    if (units := most if groups is None else min(most, len(np.unique(groups)))) < count:
        what = "samples in the largest class" if units == most else "groups"
        raise ValueError(f"{units} {what} are too few for {count} folds. Use fewer folds.")
    kind = (
        model_selection.StratifiedKFold if groups is None else model_selection.StratifiedGroupKFold
    )
    with warnings.catch_warnings(action="ignore"):  # that a rare class is missing from a fold
        found = list(kind(count, shuffle=True, random_state=seed).split(strata, strata, groups))
    if not all(len(own) for _, own in found):
        raise ValueError(f"The groups are too few or uneven for {count} folds. Use fewer folds.")
    return found


def _strata(labels: np.ndarray) -> np.ndarray:
    """Each sample's class, or the rarest of its classes."""
    if labels.ndim == 1:
        return labels
    return np.argmax(labels / np.maximum(labels.sum(axis=0), 1), axis=1)


def _spread_order(labels: np.ndarray, seed: int) -> np.ndarray:
    """A random order in which every stretch is stratified, and every class comes at the start."""
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    of_row = labels[by_class]
    rank = np.arange(len(labels)) - (np.cumsum(counts) - counts)[of_row]
    place = np.where(rank == 0, 0, (rank + 0.5) / counts[of_row])
    return by_class[np.lexsort((rng.random(len(labels)), place))]


def _whole_groups(
    strata: np.ndarray, groups: np.ndarray, fractions: Mapping[str, float], seed: int
) -> dict[str, np.ndarray]:
    """Which rows go to each split. A group counts as its rarest class, and that class's groups
    fill each split as near to its share as they can."""
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    rarity = np.argsort(np.argsort(np.bincount(strata), kind="stable"))
    kinds = np.full(len(sizes), len(rarity))
    np.minimum.at(kinds, group_of, rarity[strata])
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    chosen = {name: np.zeros(len(sizes), bool) for name in fractions}
    for kind in np.unique(kinds):
        members = shuffled[kinds[shuffled] == kind]
        spare = members[1:]  # the first stays, so that training sees the class
        for name, fraction in fractions.items():
            lacking = fraction * sizes[members].sum()
            for place, group in enumerate(spare.tolist()):
                if place == 0 or sizes[group] < 2 * lacking:
                    chosen[name][group], lacking = True, lacking - sizes[group]
            spare = spare[~chosen[name][spare]]
    for name, taken in chosen.items():
        if not taken.any():
            raise ValueError(
                f"{len(sizes)} groups are too few to set {name} data aside and keep each class for "
                f"training. Add groups, or check that {option('group_column')} names the patients."
            )
    return {name: taken[group_of] for name, taken in chosen.items()}


def warn_of_leaks(splits: Mapping[str, Split]) -> None:
    train, validation, test = splits["train"], splits["validation"], splits["test"]
    seen = {*_digests(train.images), *_digests(validation.images)}
    if count := sum(digest in seen for digest in _digests(test.images)):
        warnings.warn(
            f"{count} of the {len(test)} test samples are also in the training or validation "
            "data, so the test score will be too high. Remove the copies.",
            stacklevel=4,
        )
    if train.groups is None:
        return
    a, b, c = (
        set(() if x.groups is None else x.groups.tolist()) for x in (train, validation, test)
    )
    if shared := (a & b) | (a & c) | (b & c):
        warnings.warn(
            f"The data's own splits put {len(shared)} group(s), such as {min(shared)!r}, in more "
            "than one split, so the scores will be too high. Move their samples, or give the data "
            "without its splits (for a column of splits, pass --split-column none).",
            stacklevel=4,
        )


def _digests(samples: Samples) -> Iterator[bytes]:
    return (hashlib.sha1(row.tobytes()).digest() for block in blocks(samples) for row in block)
