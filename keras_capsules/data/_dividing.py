"""Setting validation and test data aside, so that no group and no copy is in two splits."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_capsules.data._names import option
from keras_capsules.data._pool import Division, Roster
from keras_capsules.data._splitting import split_off

UNREADABLE = "unreadable"


def as_minded(roster: Roster, arguments: Mapping[str, Any]) -> Roster:
    """A stored run may have been divided without regard to copies."""
    return roster.without_copies() if arguments.get("copies") == "ignored" else roster


def divide(
    roster: Roster,
    given: Mapping[str, np.ndarray],
    arguments: Mapping[str, Any],
    classes: int,
    order: np.ndarray | None = None,
) -> Division:
    """`given` are the splits that are settled. The others are taken from its training rows."""
    roster, dropped = as_minded(roster, arguments), dict[int, str]()
    validates = arguments["validation_fraction"] > 0
    if not validates and "validation" in given:
        both = np.sort(np.concatenate([given["train"], given["validation"]]))
        given, order = {**given, "train": both, "validation": both[:0]}, None
    rows = _kept_apart(roster, given, dropped)
    _require_training(roster, given["train"], rows["train"], dropped)
    rows = {name: found for name, found in rows.items() if len(found)}
    train = roster[own := rows["train"]]
    if order is not None:
        order = np.searchsorted(own, order[np.isin(order, own)])
    wanted = ("test", "validation") if validates else ("test",)
    fractions = {name: arguments[f"{name}_fraction"] for name in wanted if name not in rows}
    seed = arguments["seed"]
    found = split_off(
        train.labels, train.groups, train.copies, fractions, classes=classes, seed=seed, order=order
    )
    rows = _kept_apart(roster, rows | {name: own[at] for name, at in found.items()}, dropped)
    rows["train"] = np.sort(rows["train"][: arguments["limit"]])
    dropped |= dict.fromkeys(np.flatnonzero(roster.hashes == "").tolist(), UNREADABLE)
    rows = {name: at[roster.hashes[at] != ""] for name, at in rows.items()}
    for name, at in rows.items():
        if not len(at):
            raise ValueError(f"No readable image is left for the {name} split. Add more images.")
    return Division({"validation": own[:0], **rows}, dropped)


def _kept_apart(
    roster: Roster, rows: Mapping[str, np.ndarray], dropped: dict[int, str]
) -> dict[str, np.ndarray]:
    """The test split stays whole, and training gives way to both others. Adds to `dropped`."""
    kept = dict(rows)
    for lower, higher in (("validation", "test"), ("train", "test"), ("train", "validation")):
        if lower in kept and higher in kept:
            dropped |= (shared := shared_with(roster, kept[lower], kept[higher], higher))
            kept[lower] = kept[lower][~np.isin(kept[lower], list(shared))]
    return kept


def shared_with(roster: Roster, rows: np.ndarray, others: np.ndarray, split: str) -> dict[int, str]:
    """Those of the `rows` that share a group with one of the `others` or copy it, and which."""
    found = {}
    for keys, relation in ((roster.groups, "in the group of"), (roster.copies, "a copy of")):
        if keys is not None and len(shared := rows[np.isin(keys[rows], keys[others])]):
            names = dict(zip(keys[others].tolist(), roster.names[others], strict=True))
            for row, key in zip(shared.tolist(), keys[shared].tolist(), strict=True):
                found[row] = f"{relation} the {split} sample {names[key]}"
    return found


def _require_training(
    roster: Roster, before: np.ndarray, after: np.ndarray, dropped: Mapping[int, str]
) -> None:
    def classes(rows: np.ndarray) -> int:
        labels = roster.labels[rows]
        return len(np.unique(labels)) if labels.ndim == 1 else int(labels.any(axis=0).sum())

    if len(after) < len(before) and classes(after) < classes(before):
        row = next(row for row in before.tolist() if row in dropped)
        raise ValueError(
            f"The data's own splits overlap so much that a class has no training sample of its "
            f"own. For example, {roster.names[row]} is {dropped[row]}. Give the data without its "
            "splits (for a column of splits, pass --split-column none). If these are no true "
            f"groups, state {option('group_pattern')} as none."
        )
