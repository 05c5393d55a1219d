"""The step `split`: setting validation and test data aside, or cutting folds. It sees no sample.

Groups and copies stay whole. Beyond that, each class gives a split a few stretches of neighbours,
because samples that lie side by side are often related in ways that no column shows.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from keras_capsules import _migrate
from keras_capsules.data import _classes
from keras_capsules.data._copies import Overlaps
from keras_capsules.data._decode import Decoded
from keras_capsules.data._groups import joined
from keras_capsules.data._names import option
from keras_capsules.data._record import BEYOND_THE_LIMIT, SPLITS, arranged, groups_in, rows_in
from keras_capsules.task import stratified_order

_STRETCH, _MOST_STRETCHES = 25, 5  # the least samples in a stretch, if a split has several
_SLACK = 0.4  # of a stretch, by which its end may move to a place where neighbours differ
_ATTEMPTS, _WORK_IN_ALL_ATTEMPTS, _UNEVEN = 100, 200_000, 0.3

Rows = dict[str, np.ndarray]


def split(table: pd.DataFrame, decoded: Decoded) -> pd.DataFrame:
    """Take the splits that the data lacks from its training rows, and drop what would leak."""
    arguments = decoded.arguments
    rows = {name: rows_in(table, name) for name in SPLITS}
    if not arguments["validation_fraction"]:
        rows["train"], rows["validation"] = (
            np.union1d(rows["train"], rows["validation"]),
            rows["train"][:0],
        )
    return _completed(table.sort_index(), decoded, rows, arguments, decoded.order)


def fold(table: pd.DataFrame, decoded: Decoded, number: int, folds: int, seed: int) -> pd.DataFrame:
    """Make fold `number`, from 1, the test split, and take validation data from the rest."""
    # What gave way to the data's own test split has a place in a fold.
    spare = (
        (table["split"] == "dropped") & (table["hash"] != "") & (decoded.arguments["limit"] is None)
    )
    rows = np.concatenate([*(rows_in(table, name) for name in SPLITS), np.sort(table.index[spare])])
    table = table.sort_index().assign(note=lambda x: x["note"].mask(x.index.isin(rows), ""))
    strata = _classes.strata_of(decoded.labels[rows])
    in_blocks = decoded.order is not None and groups_in(table) is None and "order" in table
    overlaps = decoded.overlaps if _overlap_across_groups(table, decoded.overlaps) else None
    if "order" not in table:
        table, numbers = _migrate.random_folds(table, rows, strata, decoded, folds, seed, _units)
    else:
        shares = dict.fromkeys(map(str, range(folds)), 1 / folds)
        own, most = table.loc[rows], _MOST_STRETCHES
        if overlaps:  # each fold is one area of each class
            own, most = own.assign(order=overlaps.orders[0][rows], gap=0), 1
        elif in_blocks:
            own, most, strata = own.assign(order=rows, gap=0), 1, 0 * strata
        dealt = _dealt(own, strata, shares, seed, most)
        numbers = np.select([np.isin(rows, part) for part in dealt.values()], range(folds))
    if len(set(numbers.tolist())) < folds:
        what = "samples of each class" if groups_in(table) is None else "groups"
        raise ValueError(f"The {what} are too few for {folds} folds. Use fewer folds.")
    tested = numbers == number - 1
    if overlaps:  # a class that lies wholly beside the test samples is only trained on
        clear = ~overlaps.near(np.isin(table.index, rows[tested]))[rows]
        small = rows[~np.isin(strata, strata[clear])]
        tested &= ~overlaps.near(np.isin(table.index, small))[rows]
    given = {"train": rows[~tested], "test": rows[tested]}
    arguments = {**decoded.arguments, "seed": seed, "limit": None}
    return _completed(table, decoded, given, arguments, given["train"] if in_blocks else None)


def _completed(
    table: pd.DataFrame,
    decoded: Decoded,
    given: Rows,
    arguments: Mapping[str, Any],
    end: np.ndarray | None,
) -> pd.DataFrame:
    """`table` is in the source's order. With `end`, splits are cut from the end of that order."""
    at_random, notes, labels = "order" not in table, dict[int, str](), decoded.labels
    minded = _migrate.without_ignored_copies(table, arguments)
    readable = (table["hash"] != "").to_numpy()
    rows = {
        name: own if at_random else own[readable[own]] for name, own in given.items() if len(own)
    }
    rows = kept_apart(minded, rows, decoded.overlaps, notes)
    _require_training(table, labels, given["train"], rows["train"], notes)

    own, seed = rows["train"], arguments["seed"]
    wanted = (name for name in ("test", "validation") if not len(rows.get(name, ())))
    shares = {name: x for name in wanted if (x := arguments[f"{name}_fraction"])}
    strata, end = _classes.strata_of(labels[own]), None if end is None else end[np.isin(end, own)]
    rest = {"train": max(1 - sum(shares.values()), 0.01)}
    if end is not None and groups_in(table) is None:
        rows |= _from_the_end(end, minded["copy"].to_numpy(), shares)
    elif at_random:
        rows |= _migrate.random_splits(minded.loc[own], strata, shares, seed, _units)
    elif _overlap_across_groups(table, decoded.overlaps):
        rows |= _areas(table, decoded, own, shares, seed, notes)
    else:
        rows |= _dealt(table.loc[own], strata, shares | rest, seed)
    rows = kept_apart(minded, rows, decoded.overlaps, notes)

    if (limit := arguments["limit"]) and not at_random and end is None:
        rows["train"] = rows["train"][
            stratified_order(_classes.strata_of(labels[rows["train"]]), seed)
        ]
    notes |= dict.fromkeys(rows["train"][limit or len(table) :].tolist(), BEYOND_THE_LIMIT)
    notes |= dict.fromkeys(np.flatnonzero(~readable).tolist(), "unreadable")
    rows["train"] = rows["train"][:limit]
    rows = {name: part[readable[part]] for name, part in rows.items()}
    for name in ("train", *shares):
        classes = np.count_nonzero(_classes.class_counts(labels[rows[name]], 0))
        if not len(rows[name]) or (name == "test" and classes < 2 and not at_random):
            _refuse_too_few(table.loc[own], name)
    return arranged(table, {name: _in_order_of(given, part) for name, part in rows.items()}, notes)


def _in_order_of(given: Rows, rows: np.ndarray) -> np.ndarray:
    every = np.concatenate(list(given.values()))
    return every[np.isin(every, rows)]


def _refuse_too_few(table: pd.DataFrame, name: str) -> None:
    what, remedy = f"{table['copy'].nunique()} different samples", "Add samples"
    if groups_in(table) is not None:
        what = f"{table['group'].nunique()} groups"
        remedy = f"Add groups, or choose others or none with {option('group_pattern')}"
    raise ValueError(
        f"{what} are too few to keep each class for training, and to set {name} data of two "
        f"classes aside. {remedy}. With two for each class, --folds 2 --validation-fraction 0 "
        "tests on each in turn."
    )


def _units(groups: np.ndarray | None, copies: np.ndarray) -> np.ndarray:
    """Number what must stay whole. A blank slice that most patients have does not join them all."""
    if groups is None:
        return np.asarray(np.unique(copies, return_inverse=True)[1])
    units, own = joined(groups, copies), np.unique(groups, return_inverse=True)[1]
    return units if 2 * (units.max() + 1) > own.max() + 1 else own


def _from_the_end(order: np.ndarray, copies: np.ndarray, shares: Mapping[str, float]) -> Rows:
    _, first, which = np.unique(copies[order], return_index=True, return_inverse=True)
    order, rows, total = order[np.argsort(first[which], kind="stable")], {}, len(order)
    for name, share in shares.items():
        keep = max(len(order) - max(round(total * share), 1), 0)
        while 0 < keep < len(order) and copies[order[keep - 1]] == copies[order[keep]]:
            keep -= 1
        order, rows[name] = order[:keep], order[keep:]
    return {**rows, "train": order}


# Stretches of neighbours.


def _dealt(
    table: pd.DataFrame,
    strata: np.ndarray,
    shares: Mapping[str, float],
    seed: int,
    most: int = _MOST_STRETCHES,
) -> Rows:
    """Deal out whole units, so that each part has its share of each class.

    The last part is served first where a class has too few units. If units mix classes or differ
    much in size, a deal may leave a part without a class, so the best of several is taken.
    """
    groups, rng = groups_in(table), np.random.default_rng(seed)
    frame = table[["order", "gap"]].assign(
        unit=_units(groups, table["copy"].to_numpy()), kind=strata
    )
    if groups is not None and 2 * frame["unit"].max() < len(frame):
        frame["gap"] = 0  # the groups mark the gaps, so the parts can be as even as they allow
    members = frame.sort_values("order").groupby(["kind", "unit"], sort=False)
    members = members.agg(size=("gap", "size"), gap=("gap", "first")).reset_index()
    classes = [x[["unit", "size", "gap"]].to_numpy() for _, x in members.groupby("kind")]
    classes.sort(key=len)
    wanted, count = np.array(list(shares.values())), frame["unit"].max() + 1
    stretches = min(_count_of_stretches(classes, wanted.min()), most)

    def deal(mixed: bool) -> np.ndarray:
        parts, start = np.full(count, -1), rng.random()  # one start keeps neighbours across classes
        places = rng.permutation(count)
        for own in classes:
            _deal_class(
                own[np.argsort(places[own[:, 0]])] if mixed else own,
                parts,
                wanted,
                start,
                stretches,
            )
        return parts

    def faults(parts: np.ndarray) -> tuple[float, ...]:
        sizes = np.array([np.bincount(parts[x[:, 0]], x[:, 1], len(wanted)) for x in classes])
        lacking = (sizes == 0) & (
            np.array([len(x) for x in classes])[:, None] > np.roll(range(len(wanted)), -1)
        )
        error = np.abs(sizes - sizes.sum(axis=1, keepdims=True) * wanted).sum(axis=0) / (
            wanted * len(table)
        )
        return *np.roll(lacking.sum(axis=0), 1), max(error.max() - _UNEVEN, 0)

    best = deal(False)
    attempts = min(_ATTEMPTS, _WORK_IN_ALL_ATTEMPTS // (count + 100 * len(classes))) * (
        count < len(table)
    )
    for attempt in range(attempts):
        if not any(faults(best)):
            break
        best = min(best, deal(groups is not None and attempt >= attempts // 4), key=faults)
    return {name: table.index.to_numpy()[best[frame["unit"]] == k] for k, name in enumerate(shares)}


def _count_of_stretches(classes: list[np.ndarray], share: float) -> int:
    """Several give a split more variety, but each must be able to reach from gap to gap.

    That matters for runs of about one length, as one source each gives. Runs of all lengths are
    rather kinds of their class, such as breeds.
    """
    count = np.median([own[:, 1].sum() for own in classes]) * share / _STRETCH
    for _, sizes, gaps in (own.T for own in classes):
        runs = np.bincount(np.cumsum(gaps > 0), sizes)
        fitting = 2 * _SLACK * share * sizes.sum() / runs.max()
        if fitting >= 1 and runs.max() <= 2 * np.median(runs):
            count = min(count, fitting)
    return max(int(count), 1)


def _deal_class(
    own: np.ndarray, parts: np.ndarray, shares: np.ndarray, start: float, stretches: int
) -> None:
    """Give a part to each of a class's units that has none. `own` holds unit, size and gap."""
    dealt = parts[own[:, 0]] >= 0
    has = np.bincount(parts[own[dealt, 0]], own[dealt, 1], len(shares)).astype(float)
    free, total, last = own[~dealt], own[:, 1].sum(), len(shares) - 1
    if not len(free):
        return
    slack = _SLACK * total * shares.min() / stretches
    first = _cut(
        np.r_[0, np.cumsum(free[:, 1])],
        free[:, 2],
        start * free[:, 1].sum(),
        slack,
        0,
        len(free) - 1,
    )
    units, sizes, gaps = np.roll(free, -first, axis=0).T
    ends, at = np.r_[0, np.cumsum(sizes)], 0
    for left in range(stretches, 0, -1):
        stop = _cut(
            ends, gaps, ends[at] + (ends[-1] - ends[at]) / left, slack * (left > 1), at, len(units)
        )
        for part in range(last + 1):
            lacking = np.maximum(shares * total - has, 1e-9)
            wanted = ends[at] + (ends[stop] - ends[at]) * lacking[part] / lacking[part:].sum()
            # Each part that has nothing gets a unit: first the last part, and then the others.
            spare = len(units) - at - (part < last and not has[last])
            least = at + (not has[part] and spare > 0)
            most = max(min(stop, at + spare - int((has[part + 1 : last] == 0).sum())), least)
            end = max(stop, least) if part == last else _cut(ends, gaps, wanted, slack, least, most)
            parts[units[at:end]], has[part] = part, has[part] + ends[end] - ends[at]
            at, stop = end, max(stop, end)


def _cut(
    ends: np.ndarray, gaps: np.ndarray, wanted: float, slack: float, least: int, most: int
) -> int:
    """Return the place of the largest gap within `slack` of the size, or else the nearest."""
    low, high = np.clip(
        np.searchsorted(ends, [wanted - slack, wanted + slack]) - np.array([1, 0]), least, most
    )
    places = np.arange(low, high + 1)
    off = np.abs(ends[places] - wanted)
    return int(places[np.lexsort((off, -np.where(off <= slack, gaps[places % len(gaps)], 0)))[0]])


# Areas, for samples that overlap.


def _overlap_across_groups(table: pd.DataFrame, overlaps: Overlaps | None) -> bool:
    """Whether overlapping samples need more than their groups to stay together."""
    if overlaps is None or (groups := groups_in(table)) is None:
        return overlaps is not None
    half = pd.factorize(groups)[0] % 2 == 0
    return bool((overlaps.near(half) & ~half).mean() > 0.01)


def _areas(
    table: pd.DataFrame,
    decoded: Decoded,
    rows: np.ndarray,
    shares: Mapping[str, float],
    seed: int,
    notes: dict[int, str],
) -> Rows:
    """Give each class's two ends to the splits in `shares`, and what overlaps neither to training.

    The rarest class comes first. A class that is too small for that gives up splits.
    """
    assert decoded.overlaps is not None
    overlaps, rng, count = decoded.overlaps, np.random.default_rng(seed), len(table)
    orders, units = overlaps.orders, _units(groups_in(table), table["copy"].to_numpy())
    strata = _classes.strata_of(decoded.labels[rows])
    classes = sorted((rows[strata == kind] for kind in np.unique(strata)), key=len)
    taken = {name: np.zeros(count, bool) for name in (*shares, "train")}
    for own in classes:  # so that no other class's areas can leave it without training samples
        taken["train"][own[np.argsort(orders[0][own])[len(own) // 2]]] = True

    def near(chosen: np.ndarray) -> np.ndarray:
        return overlaps.near(chosen) | np.isin(units, units[chosen])

    def cut(own: np.ndarray, names: list[str], reach: Rows) -> Rows:
        parts, reach = {}, dict(reach)
        for name, ordered in zip((*names, "train"), (own, own[::-1], own), strict=False):
            barred = np.any([x for other, x in reach.items() if other != name], axis=0)
            size = len(own) if name == "train" else max(round(shares[name] * len(own)), 1)
            parts[name] = ordered[~barred[ordered]][:size]
            if name != "train":
                reach[name] = reach[name] | near(np.isin(np.arange(count), parts[name]))
        return parts

    def worth(parts: Rows, size: int) -> tuple[bool, int, float]:
        kept = sum(map(len, parts.values())) / size
        return (
            len(parts["train"]) >= size / 4,
            sum(len(x) > 0 for x in parts.values()),
            round(kept, 1),
        )

    for own in classes if shares else ():
        reach = {name: near(chosen) for name, chosen in taken.items()}
        ways = [own[np.argsort(sign * order[own])] for order in orders for sign in (1, -1)]
        options = [
            cut(ways[k], [*shares][:n], reach)
            for k in rng.permutation(len(ways))
            for n in range(len(shares) + 1)
        ]
        for name, part in max(options, key=lambda parts: worth(parts, len(own))).items():
            taken[name][part] = True
    if not shares:
        return {"train": rows}
    left = rows[~np.any(list(taken.values()), axis=0)[rows]]
    notes |= dict.fromkeys(left.tolist(), "between two splits, whose samples it overlaps")
    return {name: np.flatnonzero(chosen) for name, chosen in taken.items()}


# Dropping what would leak.


def kept_apart(
    table: pd.DataFrame, rows: Rows, overlaps: Overlaps | None, notes: dict[int, str]
) -> Rows:
    """Keep the test split whole, and have training give way to both others. Adds to `notes`."""
    kept = dict(rows)
    for lower, higher in (("validation", "test"), ("train", "test"), ("train", "validation")):
        if lower in kept and higher in kept:
            shared = shared_with(table, kept[lower], kept[higher], higher)
            if overlaps is not None:
                near = overlaps.near(np.isin(np.arange(len(table)), kept[higher]))[kept[lower]]
                shared = (
                    dict.fromkeys(kept[lower][near].tolist(), f"overlapping a {higher} sample")
                    | shared
                )
            notes |= shared
            kept[lower] = kept[lower][~np.isin(kept[lower], list(shared))]
    return kept


def shared_with(
    table: pd.DataFrame, rows: np.ndarray, others: np.ndarray, split: str
) -> dict[int, str]:
    """Return those of the `rows` that share a group with one of `others` or copy it, and which."""
    shared = {}
    for column, relation in (("group", "in the group of"), ("copy", "a copy of")):
        keys, theirs = table[column].loc[rows], table[[column, "name"]].loc[others]
        names = dict(zip(theirs[column], theirs["name"], strict=True))
        for row, key in keys[keys.isin(list(names.keys() - {""}))].items():
            shared[row] = f"{relation} the {split} sample {names[key]}"
    return shared


def _require_training(
    table: pd.DataFrame,
    labels: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    notes: Mapping[int, str],
) -> None:
    had, has = (np.count_nonzero(_classes.class_counts(labels[x], 0)) for x in (before, after))
    if (
        has < had
        and (row := next((row for row in before.tolist() if row in notes), None)) is not None
    ):
        raise ValueError(
            f"The data's own splits overlap so much that a class has no training sample of its "
            f"own. For example, {table['name'][row]} is {notes[row]}. Give the data without its "
            "splits (for a column of splits, pass --split-column none). If these are no true "
            f"groups, state {option('group_pattern')} as none."
        )
