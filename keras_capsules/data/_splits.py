"""The step `split`: setting validation and test data aside, or cutting folds. It sees no sample.

Groups and copies stay whole, and together they form *units*. Beyond that, each class gives a split
a few stretches of neighbours, because samples that lie side by side are often related in ways that
no column shows.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from keras_capsules import _migrate
from keras_capsules.data._classes import num_classes_in, strata_of
from keras_capsules.data._copies import Overlaps, first_of
from keras_capsules.data._decode import Decoded
from keras_capsules.data._groups import connect
from keras_capsules.data._names import option
from keras_capsules.data._record import BEYOND_THE_LIMIT, SPLITS, groups_in, rows_in, with_splits
from keras_capsules.task import stratified_order

_MIN_STRETCH, _MAX_STRETCHES = 25, 5  # samples in a stretch, if a split has several, and stretches
_SLACK = 0.4  # of a stretch, by which its end may move to a gap between neighbours
_MAX_ATTEMPTS, _WORK_IN_ALL_ATTEMPTS, _SIZE_TOLERANCE = 100, 200_000, 0.3

Rows = dict[str, np.ndarray]  # for each split


def split(
    table: pd.DataFrame,
    labels: np.ndarray,
    arguments: Mapping[str, Any],
    order: np.ndarray | None = None,
    overlaps: Overlaps | None = None,
    given: Rows | None = None,
) -> pd.DataFrame:
    """Take the splits that the data lacks from its training rows, and drop what would leak.

    Args:
        table: The samples, in the source's order.
        labels: Their labels as numbers.
        arguments: Those of `load`.
        order: The training rows, if the new splits must be cut from the end of this order.
        overlaps: Which samples overlap, if any do.
        given: The splits to start from, in place of those in the table.
    """
    if given is None:
        given = {name: rows_in(table, name) for name in SPLITS}
        if not arguments["validation_fraction"]:
            given["train"] = np.union1d(given["train"], given.pop("validation"))
    at_random = "order" not in table  # as the table of an old run is
    relations = _migrate.without_ignored_copies(table, arguments)
    readable, notes = (table["hash"] != "").to_numpy(), dict[int, str]()
    rows = {name: x if at_random else x[readable[x]] for name, x in given.items() if len(x)}
    rows = _drop_leaks(relations, rows, overlaps, notes)
    _require_training_samples(table, labels, given["train"], rows["train"], notes)

    pool, seed = rows["train"], arguments["seed"]
    missing = (name for name in ("test", "validation") if not len(rows.get(name, ())))
    shares = {name: share for name in missing if (share := arguments[f"{name}_fraction"])}
    strata = strata_of(labels[pool])
    if order is not None and groups_in(table) is None:
        rows |= _split_from_end(order[np.isin(order, pool)], relations["copy"].to_numpy(), shares)
    elif at_random:
        units = _with_units(relations.loc[pool])
        rows |= _migrate.random_splits(units, strata, shares, seed, _split_from_end)
    elif overlaps and _overlap_across_groups(table, overlaps):
        rows |= _split_into_areas(table, overlaps, pool, strata, shares, seed, notes)
    else:
        rest = max(1 - sum(shares.values()), 0.01)
        rows |= _split_into_stretches(table.loc[pool], strata, shares | {"train": rest}, seed)
    rows = _drop_leaks(relations, rows, overlaps, notes)

    if limit := arguments["limit"]:
        if not at_random and order is None:
            rows["train"] = rows["train"][stratified_order(strata_of(labels[rows["train"]]), seed)]
        notes |= dict.fromkeys(rows["train"][limit:].tolist(), BEYOND_THE_LIMIT)
        rows["train"] = rows["train"][:limit]
    notes |= dict.fromkeys(np.flatnonzero(~readable).tolist(), "unreadable")
    listed = np.concatenate(list(given.values()))
    rows = {name: listed[np.isin(listed, x[readable[x]])] for name, x in rows.items()}
    for name in ("train", *shares):
        needs_two = name == "test" and not at_random
        if not len(rows[name]) or (needs_two and num_classes_in(labels[rows[name]]) < 2):
            _refuse_too_few(table.loc[pool], name)
    return with_splits(table, rows, notes)


def fold(table: pd.DataFrame, decoded: Decoded, number: int, folds: int, seed: int) -> pd.DataFrame:
    """Make fold `number`, from 1, the test split, and take validation data from the rest."""
    rows = np.concatenate([rows_in(table, name) for name in SPLITS])
    if decoded.arguments["limit"] is None:  # what gave way to the data's own splits is used too
        rows = np.r_[rows, np.sort(rows_in(table[table["hash"] != ""], "dropped"))]
    table = table.sort_index().assign(note=lambda x: x["note"].mask(x.index.isin(rows), ""))
    strata = strata_of(decoded.labels[rows])
    in_blocks = decoded.order is not None and groups_in(table) is None
    overlaps = decoded.overlaps
    overlaps = overlaps if overlaps and _overlap_across_groups(table, overlaps) else None
    if "order" not in table:
        if in_blocks:
            table, in_blocks = _migrate.with_blocks_as_groups(table, rows, folds), False
        units = _with_units(_migrate.without_ignored_copies(table, decoded.arguments).loc[rows])
        numbers = _migrate.random_folds(units, strata, folds, seed)
    else:
        pool, shares = table.loc[rows], dict.fromkeys(map(str, range(folds)), 1 / folds)
        if overlaps:  # each fold is one area of each class
            pool = pool.assign(order=overlaps.orders[0][rows], gap=0)
        elif in_blocks:
            pool, strata = pool.assign(order=rows, gap=0), 0 * strata
        most = 1 if overlaps or in_blocks else _MAX_STRETCHES
        parts = _split_into_stretches(pool, strata, shares, seed, most)
        numbers = np.select([np.isin(rows, part) for part in parts.values()], range(folds))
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
    order = given["train"] if in_blocks else None
    return split(table, decoded.labels, arguments, order, decoded.overlaps, given)


def _refuse_too_few(table: pd.DataFrame, name: str) -> NoReturn:
    what, remedy = f"{table['copy'].nunique()} different samples", "Add samples"
    if groups_in(table) is not None:
        what = f"{table['group'].nunique()} groups"
        remedy = f"Add groups, or choose others or none with {option('group_pattern')}"
    raise ValueError(
        f"{what} are too few to keep each class for training, and to set {name} data of two "
        f"classes aside. {remedy}. With two for each class, --folds 2 --validation-fraction 0 "
        "tests on each in turn."
    )


def _with_units(table: pd.DataFrame) -> pd.DataFrame:
    """Add the column `unit`, which numbers what must stay whole."""
    groups, copies = groups_in(table), table["copy"].to_numpy()
    numbers = np.unique(copies if groups is None else groups, return_inverse=True)[1]
    units = numbers if groups is None else connect(groups, copies)
    # A blank slice that most patients have must not join them all.
    return table.assign(unit=units if 2 * (units.max() + 1) > numbers.max() + 1 else numbers)


def _split_from_end(order: np.ndarray, copies: np.ndarray, shares: Mapping[str, float]) -> Rows:
    """Cut each split from the end of an order, after moving each copy next to its original."""
    order, rows, total = order[np.argsort(first_of(copies[order]), kind="stable")], {}, len(order)
    for name, share in shares.items():
        keep = max(len(order) - max(round(total * share), 1), 0)
        while 0 < keep < len(order) and copies[order[keep - 1]] == copies[order[keep]]:
            keep -= 1
        order, rows[name] = order[:keep], order[keep:]
    return {**rows, "train": order}


# Stretches of neighbours. A class is an array with a row of `(unit, size, gap)` for each unit.


def _split_into_stretches(
    table: pd.DataFrame,
    strata: np.ndarray,
    shares: Mapping[str, float],
    seed: int,
    max_stretches: int = _MAX_STRETCHES,
) -> Rows:
    """Assign whole units to parts, so that each part has its share of each class.

    The last part is served first where a class has too few units. If units mix classes or differ
    much in size, an attempt may leave a part without a class, so the best of several is taken.
    """
    has_groups, rng = groups_in(table) is not None, np.random.default_rng(seed)
    frame = _with_units(table)[["order", "gap", "unit"]].assign(stratum=strata)
    if has_groups and 2 * frame["unit"].max() < len(frame):
        frame["gap"] = 0  # the groups mark the gaps, so the parts can be as even as they allow
    units = frame.sort_values("order").groupby(["stratum", "unit"], sort=False)
    units = units.agg(size=("gap", "size"), gap=("gap", "first")).reset_index()
    classes = [x[["unit", "size", "gap"]].to_numpy() for _, x in units.groupby("stratum")]
    classes.sort(key=len)
    wanted, count = np.array(list(shares.values())), frame["unit"].max() + 1
    stretches = min(_num_stretches(classes, wanted.min()), max_stretches)

    def attempt(shuffle: bool) -> np.ndarray:
        parts, start = np.full(count, -1), rng.random()  # one start keeps neighbours across classes
        ranks = rng.permutation(count)
        for members in classes:
            members = members[np.argsort(ranks[members[:, 0]])] if shuffle else members
            _assign_class(members, parts, wanted, start, stretches)
        return parts

    def faults(parts: np.ndarray) -> tuple[float, ...]:
        sizes = np.array([np.bincount(parts[x[:, 0]], x[:, 1], len(wanted)) for x in classes])
        could_have = np.array([len(x) for x in classes])[:, None] > np.roll(range(len(wanted)), -1)
        missing = ((sizes == 0) & could_have).sum(axis=0)
        errors = np.abs(sizes - sizes.sum(axis=1, keepdims=True) * wanted).sum(axis=0)
        worst = (errors / (wanted * len(table))).max()
        return *np.roll(missing, 1), max(worst - _SIZE_TOLERANCE, 0)

    best = attempt(shuffle=False)
    attempts = min(_MAX_ATTEMPTS, _WORK_IN_ALL_ATTEMPTS // (count + 100 * len(classes)))
    for number in range(attempts if count < len(table) else 0):
        if not any(faults(best)):
            break
        best = min(best, attempt(shuffle=has_groups and number >= attempts // 4), key=faults)
    return {name: table.index.to_numpy()[best[frame["unit"]] == k] for k, name in enumerate(shares)}


def _num_stretches(classes: list[np.ndarray], share: float) -> int:
    """Choose how many stretches a split gets. Several give it more variety.

    Each must be able to reach from gap to gap if the runs between gaps have about one length, as
    those of one source each do. Runs of all lengths are rather subclasses, such as breeds.
    """
    count = np.median([members[:, 1].sum() for members in classes]) * share / _MIN_STRETCH
    for _, sizes, gaps in (members.T for members in classes):
        runs = np.bincount(np.cumsum(gaps > 0), sizes)
        fitting = 2 * _SLACK * share * sizes.sum() / runs.max()
        if fitting >= 1 and runs.max() <= 2 * np.median(runs):
            count = min(count, fitting)
    return max(int(count), 1)


def _assign_class(
    members: np.ndarray, parts: np.ndarray, shares: np.ndarray, start: float, stretches: int
) -> None:
    """Write a part into `parts` for each of a class's units that has none yet."""
    assigned = parts[members[:, 0]] >= 0
    has = np.bincount(parts[members[assigned, 0]], members[assigned, 1], len(shares)).astype(float)
    free, total, last = members[~assigned], members[:, 1].sum(), len(shares) - 1
    if not len(free):
        return
    slack, ends = _SLACK * total * shares.min() / stretches, np.r_[0, np.cumsum(free[:, 1])]
    first = _best_cut(ends, free[:, 2], start * ends[-1], slack, 0, len(free) - 1)
    units, sizes, gaps = np.roll(free, -first, axis=0).T
    ends, at = np.r_[0, np.cumsum(sizes)], 0
    for left in range(stretches, 0, -1):
        target = ends[at] + (ends[-1] - ends[at]) / left
        stop = _best_cut(ends, gaps, target, slack * (left > 1), at, len(units))
        for part in range(last + 1):
            lacking = np.maximum(shares * total - has, 1e-9)
            target = ends[at] + (ends[stop] - ends[at]) * lacking[part] / lacking[part:].sum()
            # Each part that has nothing gets a unit: first the last part, and then the others.
            spare = len(units) - at - (part < last and not has[last])
            low = at + (not has[part] and spare > 0)
            high = max(min(stop, at + spare - int((has[part + 1 : last] == 0).sum())), low)
            end = _best_cut(ends, gaps, target, slack, low, high) if part < last else max(stop, low)
            parts[units[at:end]], has[part] = part, has[part] + ends[end] - ends[at]
            at, stop = end, max(stop, end)


def _best_cut(
    ends: np.ndarray, gaps: np.ndarray, target: float, slack: float, low: int, high: int
) -> int:
    """Return the index of the largest gap within `slack` of the target, or else the nearest."""
    first, last = np.searchsorted(ends, [target - slack, target + slack])
    cuts = np.arange(np.clip(first - 1, low, high), np.clip(last, low, high) + 1)
    errors = np.abs(ends[cuts] - target)
    return int(cuts[np.lexsort((errors, -np.where(errors <= slack, gaps[cuts % len(gaps)], 0)))[0]])


# Areas, for samples that overlap.


def _overlap_across_groups(table: pd.DataFrame, overlaps: Overlaps) -> bool:
    """Return whether overlapping samples need more than their groups to stay together."""
    if (groups := groups_in(table)) is None:
        return True
    half = pd.factorize(groups)[0] % 2 == 0
    return bool((overlaps.near(half) & ~half).mean() > 0.01)


def _split_into_areas(
    table: pd.DataFrame,
    overlaps: Overlaps,
    rows: np.ndarray,
    strata: np.ndarray,
    shares: Mapping[str, float],
    seed: int,
    notes: dict[int, str],
) -> Rows:
    """Give each class's two ends to the splits in `shares`, and what overlaps neither to training.

    The rarest class comes first. A class that is too small for that gives up splits.
    """
    if not shares:
        return {"train": rows}
    rng, count = np.random.default_rng(seed), len(table)
    orders, units = overlaps.orders, _with_units(table)["unit"].to_numpy()
    classes = sorted((rows[strata == stratum] for stratum in np.unique(strata)), key=len)
    taken = {name: np.zeros(count, bool) for name in (*shares, "train")}
    for members in classes:  # so that no other class's areas can leave it without training samples
        taken["train"][members[np.argsort(orders[0][members])[len(members) // 2]]] = True

    def near(chosen: np.ndarray) -> np.ndarray:
        return overlaps.near(chosen) | np.isin(units, units[chosen])

    def cut(members: np.ndarray, names: list[str], reach: Rows) -> Rows:
        parts, reach = {}, dict(reach)
        for k, name in enumerate((*names, "train")):
            ordered = members[::-1] if k == 1 else members
            barred = np.any([mask for other, mask in reach.items() if other != name], axis=0)
            parts[name] = ordered[~barred[ordered]]
            if name != "train":
                parts[name] = parts[name][: max(round(shares[name] * len(members)), 1)]
                reach[name] = reach[name] | near(np.isin(np.arange(count), parts[name]))
        return parts

    def score(parts: Rows, size: int) -> tuple[bool, int, float]:
        sizes = list(map(len, parts.values()))
        return len(parts["train"]) >= size / 4, sum(map(bool, sizes)), round(sum(sizes) / size, 1)

    for members in classes:
        reach = {name: near(chosen) for name, chosen in taken.items()}
        ways = [members[np.argsort(sign * order[members])] for order in orders for sign in (1, -1)]
        options = [
            cut(ways[k], [*shares][:n], reach)
            for k in rng.permutation(len(ways))
            for n in range(len(shares) + 1)
        ]
        for name, part in max(options, key=lambda parts: score(parts, len(members))).items():
            taken[name][part] = True
    left = rows[~np.any(list(taken.values()), axis=0)[rows]]
    notes |= dict.fromkeys(left.tolist(), "between two splits, whose samples it overlaps")
    return {name: np.flatnonzero(chosen) for name, chosen in taken.items()}


# Dropping what would leak.


def _drop_leaks(
    table: pd.DataFrame, rows: Rows, overlaps: Overlaps | None, notes: dict[int, str]
) -> Rows:
    """Keep the test split whole, and have training give way to both others. Add to `notes`."""
    kept = dict(rows)
    for lower, higher in (("validation", "test"), ("train", "test"), ("train", "validation")):
        if lower in kept and higher in kept:
            leaks = {}
            if overlaps is not None:
                near = overlaps.near(np.isin(table.index, kept[higher]))[kept[lower]]
                leaks = dict.fromkeys(kept[lower][near].tolist(), f"overlapping a {higher} sample")
            leaks |= related_rows(table, kept[lower], kept[higher], higher)
            notes |= leaks
            kept[lower] = kept[lower][~np.isin(kept[lower], list(leaks))]
    return kept


def related_rows(
    table: pd.DataFrame, rows: np.ndarray, others: np.ndarray, split: str
) -> dict[int, str]:
    """Return a note for each of the `rows` that copies one of `others`, or shares its group."""
    notes = {}
    for column, relation in (("group", "in the group of"), ("copy", "a copy of")):
        keys, theirs = table[column].loc[rows], table[[column, "name"]].loc[others]
        names = dict(zip(theirs[column], theirs["name"], strict=True))
        for row, key in keys[keys.isin(list(names.keys() - {""}))].items():
            notes[row] = f"{relation} the {split} sample {names[key]}"
    return notes


def _require_training_samples(
    table: pd.DataFrame,
    labels: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    notes: Mapping[int, str],
) -> None:
    row = next((row for row in before.tolist() if row in notes), None)
    if row is not None and num_classes_in(labels[after]) < num_classes_in(labels[before]):
        raise ValueError(
            f"The data's own splits overlap so much that a class has no training sample of its "
            f"own. For example, {table['name'][row]} is {notes[row]}. Give the data without its "
            "splits (for a column of splits, pass --split-column none). If these are no true "
            f"groups, state {option('group_pattern')} as none."
        )
