"""The table of samples, which passes through the steps of `load` and is a run's `samples.csv`.

Its index is each sample's row in the source. Once it is split, the rows of each split are in the
order in which a run uses them. Beside the columns that users see, `copy` holds the row of the first
of a sample's copies.
"""

import collections
import contextlib
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from keras_capsules._files import printable
from keras_capsules.data import _copies
from keras_capsules.data._names import listing

SPLITS = ("train", "validation", "test")
BEYOND_THE_LIMIT = "beyond the limit"
_REQUIRED, _OPTIONAL = ("name", "hash", "label", "group", "split"), ("note", "order", "gap")
# The heading tells the separator, which a spreadsheet may have changed. The names could mislead.
_HEADING = re.compile(r"(?=.*hash.*split)\W*?\w+[\" ]*([,;\t|])", re.I)
_COPY_NOTE = r"^a copy of (?:the \w+ sample )?(.*?)(?:, with a different label)?$"


def allow_any_file_names() -> contextlib.ContextDecorator:
    """Decorate what adds text to the table, as Arrow cannot hold names that are not UTF-8."""
    return cast(contextlib.ContextDecorator, pd.option_context("mode.string_storage", "python"))


def rows_in(table: pd.DataFrame, split: str) -> np.ndarray:
    return np.asarray(table.index[table["split"] == split])


def groups_in(table: pd.DataFrame) -> np.ndarray | None:
    return np.array(table["group"].tolist()) if (table["group"] != "").any() else None


def public_columns(table: pd.DataFrame) -> pd.DataFrame:
    return table.filter([*_REQUIRED, *_OPTIONAL])


@allow_any_file_names()
def with_splits(
    table: pd.DataFrame, rows: Mapping[str, np.ndarray], notes: Mapping[int, str]
) -> pd.DataFrame:
    """Return the table with these splits first, and the other samples dropped with their notes."""
    table = table.sort_index()
    names, labels, first = (table[column].to_numpy() for column in ("name", "label", "copy"))
    splits, texts = np.full(len(table), "dropped", object), np.array(table["note"], object)
    for name, members in rows.items():
        splits[members], texts[members] = name, ""
    for row in np.flatnonzero((first != table.index) & (splits != "dropped")):
        differs = labels[first[row]] != labels[row]
        texts[row] = f"a copy of {names[first[row]]}" + ", with a different label" * differs
    texts[list(notes)] = list(notes.values())
    order = [*(rows[name] for name in SPLITS if name in rows), np.flatnonzero(splits == "dropped")]
    return table.assign(split=splits, note=texts).iloc[np.concatenate(order)]


def read_sample_table(file: Path) -> pd.DataFrame:
    """Return the table as text, also if it has been through a spreadsheet."""
    try:
        lines = file.read_text("utf-8-sig").splitlines(keepends=True)
        top, heading = next((k, match) for k, x in enumerate(lines) if (match := _HEADING.match(x)))
        text = io.StringIO("".join(lines[top:]))
        table = pd.read_csv(text, sep=heading[1], dtype=str, keep_default_na=False, index_col=False)
        table = table.rename(columns=lambda title: title.strip().lower()).fillna("")
        table = table[table["split"].str.strip() != ""].astype(object).reset_index(drop=True)
        table = table[[*_REQUIRED, *(column for column in _OPTIONAL if column in table)]]
    except (StopIteration, KeyError, ValueError):
        raise ValueError(
            f"{file} is no table in UTF-8 with the columns {listing(_REQUIRED)}. Restore it."
        ) from None
    table = table.map(str.strip).replace(r"^'(?=[=+\-@])", "", regex=True)
    return table.assign(split=table["split"].str.lower(), hash=table["hash"].str.lower())


def apply_record(table: pd.DataFrame, file: Path, source: str) -> tuple[pd.DataFrame, list[str]]:
    """Return the table with a stored run's groups and splits, and a note on any new samples.

    A sample is found by its hash, and among copies by its name.
    """
    record, table = read_sample_table(file), table.sort_index()
    free: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for row, name, key in table[["name", "hash"]].itertuples():
        free[key][printable(name)] = row
    rows = [free[key].pop(name, -1) for _, name, key in record[["name", "hash"]].itertuples()]
    for k, key in enumerate(record["hash"]):
        if rows[k] < 0 and free[key]:  # it was renamed
            rows[k] = free[key].pop(next(iter(free[key])))
    record = record.set_axis(rows)
    if lost := record["name"][(record.index < 0) & record["split"].isin(SPLITS)].tolist():
        raise ValueError(
            f"{source} has changed since this run, or is other data: "
            f"{len(lost):,} of the samples in {file} are missing, such as {listing(lost, 3)}."
        )
    if missing := [name for name in ("train", "test") if name not in set(record["split"])]:
        raise ValueError(f"{file} lists no {missing[0]} sample. Restore it.")

    record = record[record.index >= 0]
    stored, table = record.reindex(table.index), table[["name", "hash", "label"]].copy()
    table["group"] = stored["group"].fillna(table["name"]) if (record["group"] != "").any() else ""
    table["note"] = stored.get("note", stored["split"]).fillna(BEYOND_THE_LIMIT)
    table["copy"] = _recorded_copies(table, dict(zip(record["name"], record.index, strict=True)))
    for column in stored.filter(["order", "gap"]):
        table[column] = pd.to_numeric(stored[column], "coerce").fillna(0).astype(int)
    new = len(table) - len(record)
    notes = [f"{new:,} sample(s) are new since the run began, and are not used."] if new else []
    return with_splits(table, {name: rows_in(record, name) for name in SPLITS}, {}), notes


def _recorded_copies(table: pd.DataFrame, rows: Mapping[str, int]) -> np.ndarray:
    """Return the copies that the notes name, on which the run's folds and intervals rest."""
    originals = table["note"].astype(str).str.extract(_COPY_NOTE)[0].map(rows).dropna().astype(int)
    exact = pd.Series(_copies.first_of(pd.factorize(table["hash"])[0]))[table["hash"] != ""]
    pairs = np.concatenate([np.stack([x.index, x], 1) for x in (originals, exact)]).astype(int)
    return _copies.first_of(_copies.components(len(table), pairs))
