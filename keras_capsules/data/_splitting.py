"""Dividing rows by their labels, with groups and copies kept whole. Nothing here sees a sample."""

import warnings
from collections.abc import Mapping

import numpy as np

from keras_capsules.data._copies import components
from keras_capsules.data._names import option

_ATTEMPTS, _GROUPS_IN_ALL_ATTEMPTS = 50, 50_000
_MANY_COPIES = 0.05  # of the rows
_UNEVEN = 3  # times its share


def strata_of(labels: np.ndarray) -> np.ndarray:
    """Each sample's class, or the rarest of its classes."""
    if labels.ndim == 1:
        return labels
    return np.argmax(labels / np.maximum(labels.sum(axis=0), 1), axis=1)


def _numbers(keys: np.ndarray) -> np.ndarray:
    return np.asarray(np.unique(keys, return_inverse=True)[1])


def joined(groups: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Numbers for the groups that remain when those that share one of the `others` are one."""
    own, (_, first, other) = _numbers(groups), np.unique(others, True, True)
    pairs = np.stack([own, own[first[other]]], 1)
    return np.asarray(components(own.max() + 1, pairs[pairs[:, 0] != pairs[:, 1]])[own])


def _units(groups: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """A blank slice that most patients have must not make them all one."""
    units = joined(groups, copies)
    return units if 2 * len(np.unique(units)) > len(np.unique(groups)) else _numbers(groups)


def split_off(
    labels: np.ndarray,
    groups: np.ndarray | None,
    copies: np.ndarray,
    fractions: Mapping[str, float],
    *,
    classes: int,
    seed: int,
    order: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """The rows of each split in `fractions`, and the others as `"train"`, in a stratified order.

    With an `order`, in which neighbours overlap, each split is one piece from its end.
    """
    strata, total = strata_of(labels), len(labels)
    unit, units = "groups", None if groups is None else _units(groups, copies)
    if order is None:
        order = _spread_order(strata, seed)
        _, first, which = np.unique(copies[order], True, True)
        if units is None and len(first) < (1 - _MANY_COPIES) * total:
            unit, units = "different samples", copies
        order = order[np.argsort(first[which], kind="stable")]  # copies follow the first of them
    found = {}
    if units is not None:
        for name, rows in _whole_groups(strata, units, fractions, seed, unit).items():
            order, found[name] = order[~rows[order]], np.flatnonzero(rows)
        return {**found, "train": order}
    for name, fraction in fractions.items():
        keep = len(order) - max(round(total * fraction), 1)
        while keep > 0 and copies[order[keep - 1]] == copies[order[keep]]:
            keep -= 1
        if keep < (classes if labels.ndim == 1 else 1):
            raise ValueError(
                f"{total} samples are too few to set {name} data aside and keep one of each of "
                f"{classes} classes for training. Add samples, check the labels, or lower the "
                "fraction."
            )
        order, found[name] = order[:keep], np.sort(order[keep:])
    return {**found, "train": order}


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
    strata: np.ndarray, groups: np.ndarray, fractions: Mapping[str, float], seed: int, unit: str
) -> dict[str, np.ndarray]:
    """Which rows go to each split. Where groups mix classes or differ much in size, a draw may
    leave a split without a class, or with far too much. The best of several is then taken."""
    group_of, rng, classes = _numbers(groups), np.random.default_rng(seed), len(np.unique(strata))
    count = group_of.max() + 1

    def faults(chosen: dict[str, np.ndarray]) -> tuple[int, ...]:
        rest = ~np.any([*chosen.values(), np.zeros(len(strata), bool)], axis=0)
        lacking = [classes - len(np.unique(strata[rows])) for rows in (rest, *chosen.values())]
        large = sum(rows.mean() > _UNEVEN * fractions[name] for name, rows in chosen.items())
        return lacking[0], *lacking[1:2], large, *lacking[2:]

    best = _drawn(strata, group_of, fractions, rng)
    for _ in range(min(_ATTEMPTS, _GROUPS_IN_ALL_ATTEMPTS // count)):
        if not any(faults(best)):
            break
        best = min(best, _drawn(strata, group_of, fractions, rng), key=faults)
    for name, rows in best.items():
        if not rows.any():
            remedy = f"Add groups, or choose others or none with {option('group_pattern')}."
            raise ValueError(
                f"{count} {unit} are too few to set {name} data aside and keep each class for "
                f"training. {remedy if unit == 'groups' else 'The rest are copies. Add samples.'}"
            )
    return best


def _drawn(
    strata: np.ndarray,
    group_of: np.ndarray,
    fractions: Mapping[str, float],
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """A group counts as its rarest class, and that class's groups fill each split as near to its
    share as they can."""
    sizes = np.bincount(group_of)
    rarity = np.argsort(np.argsort(np.bincount(strata), kind="stable"))
    kinds = np.full(len(sizes), len(rarity))
    np.minimum.at(kinds, group_of, rarity[strata])
    shuffled = rng.permutation(len(sizes))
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
    return {name: taken[group_of] for name, taken in chosen.items()}


def fold_numbers(
    labels: np.ndarray, groups: np.ndarray | None, copies: np.ndarray, count: int, seed: int
) -> np.ndarray:
    """Each row's fold, from 0. The folds are stratified."""
    from sklearn import model_selection

    if groups is None:  # only the first of each set of copies is dealt out
        _, first, which = np.unique(copies, True, True)
        dealt, units, kind = np.sort(first), None, model_selection.StratifiedKFold
        follows = first[which]
    else:
        dealt = follows = np.arange(len(labels))
        units, kind = _units(groups, copies), model_selection.StratifiedGroupKFold
    strata = strata_of(labels)[dealt]
    most = np.bincount(strata).max()
    if (fewest := most if units is None else min(most, len(np.unique(units)))) < count:
        what = "samples in the largest class" if fewest == most else "groups"
        raise ValueError(f"{fewest} {what} are too few for {count} folds. Use fewer folds.")
    numbers = np.zeros(len(labels), int)
    with warnings.catch_warnings(action="ignore"):  # that a rare class is missing from a fold
        folds = kind(count, shuffle=True, random_state=seed).split(strata, strata, units)
        for number, (_, own) in enumerate(folds):
            numbers[dealt[own]] = number
    if len(np.unique(numbers[dealt])) < count:
        raise ValueError(f"The groups are too few or uneven for {count} folds. Use fewer folds.")
    return np.asarray(numbers[follows])
