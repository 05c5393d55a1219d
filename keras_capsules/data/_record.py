"""`samples.csv`: a run's samples, and the split that each was in."""

from __future__ import annotations

import collections
import dataclasses
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from keras_capsules._files import printable, write_rows
from keras_capsules.data import _classes
from keras_capsules.data._names import listing
from keras_capsules.data._pool import SPLITS, Division, Pool
from keras_capsules.data._split import ImageData, Split

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ("name", "hash", "label", "group", "split")
# The heading tells the separator, which a spreadsheet may have changed. The names could mislead.
_HEADING = re.compile(r"(?=.*hash.*split)\W*?\w+[\" ]*([,;\t|])", re.I)
_DROPPED, _BEYOND_THE_LIMIT = "dropped", "beyond the limit"


def write_record(data: ImageData, file: Path) -> None:
    """The rows of each split are in the order in which the run uses them."""
    roster, division = data._pool.roster, data._division
    splits = {row: name for name in SPLITS for row in division.rows[name].tolist()}
    labels = [_classes.spelled(label, data.class_names) for label in roster.labels]
    groups = [""] * len(roster) if roster.groups is None else roster.groups.tolist()
    hashes, copies = roster.hashes.tolist(), roster.copies.tolist()

    def cells(row: int) -> tuple[object, ...]:
        note = "" if row in splits else division.dropped.get(row, _BEYOND_THE_LIMIT)
        if not note and (first := copies[row]) != row:
            note = f"a copy of {roster.names[first]}"
            note += ", with a different label" * (labels[first] != labels[row])
        split = splits.get(row, _DROPPED)
        return roster.names[row], hashes[row], labels[row], groups[row], split, note

    rows = [*splits, *(row for row in range(len(roster)) if row not in splits)]
    write_rows(file, [(*_COLUMNS, "note"), *map(cells, rows)])


def write_test_record(split: Split, class_names: Sequence[str], file: Path) -> None:
    """Of samples that were only scored."""
    groups = [""] * len(split) if split.groups is None else split.groups.tolist()
    labels = [_classes.spelled(label, class_names) for label in split.labels]
    rows = zip(split.names, split._roster.hashes.tolist(), labels, groups, strict=True)
    write_rows(file, [_COLUMNS, *((*row, "test") for row in rows)])


def read_record(file: Path) -> pd.DataFrame:
    import pandas as pd

    try:
        lines = file.read_text("utf-8-sig").splitlines(keepends=True)
        top, heading = next(
            (k, match) for k, line in enumerate(lines) if (match := _HEADING.match(line))
        )
        text = io.StringIO("".join(lines[top:]))
        frame = pd.read_csv(text, sep=heading[1], dtype=str, keep_default_na=False, index_col=False)
        frame = frame.rename(columns=lambda title: title.strip().lower()).fillna("")
        frame = frame[frame["split"].str.strip() != ""].astype(object).reset_index(drop=True)
        frame = frame[[*_COLUMNS, *{"note"} & set(frame)]]
    except (StopIteration, KeyError, ValueError):
        raise ValueError(
            f"{file} is no table in UTF-8 with the columns {listing(_COLUMNS)}. Restore it."
        ) from None
    frame = frame.map(str.strip).replace(r"^'(?=[=+\-@])", "", regex=True)
    return frame.assign(split=frame["split"].str.lower(), hash=frame["hash"].str.lower())


def as_recorded(pool: Pool, file: Path) -> tuple[Pool, Division]:
    """A sample is found by its hash, and among copies by its name. New ones are not used."""
    record, roster = read_record(file), pool.roster
    free = collections.defaultdict(dict)  # type: ignore[var-annotated]
    for row, (name, key) in enumerate(zip(roster.names, roster.hashes.tolist(), strict=True)):
        free[key][printable(name)] = row
    named = list(zip(record["name"], record["hash"], strict=True))
    found = [free[key].pop(name, None) for name, key in named]
    for k, (_, key) in enumerate(named):
        if found[k] is None and free[key]:  # it was renamed
            found[k] = free[key].pop(next(iter(free[key])))
    places = np.array([-1 if row is None else row for row in found])
    splits = record["split"].to_numpy(str)
    if lost := record["name"][(places < 0) & np.isin(splits, SPLITS)].tolist():
        raise ValueError(
            f"{pool.arguments['source']} has changed since this run, or is other data: "
            f"{len(lost):,} of the samples in {file} are missing, such as {listing(lost, 3)}."
        )
    if lacking := [name for name in ("train", "test") if name not in splits]:
        raise ValueError(f"{file} lists no {lacking[0]} sample. Restore it.")

    groups, known = None, places >= 0
    if (record["group"] != "").any():
        groups = roster.names.copy()
        groups[places[known]] = record["group"][known]
        groups = groups.astype(str)
    notes = record["note"] if "note" in record else record["split"]
    left = known & (splits == _DROPPED) & (notes != _BEYOND_THE_LIMIT).to_numpy()
    source = pool.source
    if new := sum(map(len, free.values())):
        note = f"{new:,} sample(s) are new since the run began, and are not used."
        source = dataclasses.replace(source, notes=[*source.notes, note])
    return (
        dataclasses.replace(pool, roster=dataclasses.replace(roster, groups=groups), source=source),
        Division(
            {name: places[splits == name] for name in SPLITS},
            dict(zip(places[left].tolist(), notes[left], strict=True)),
        ),
    )
