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

from keras_capsules._files import printable, write_rows
from keras_capsules.data import _copies
from keras_capsules.data._names import listing

SPLITS = ("train", "validation", "test")
BEYOND_THE_LIMIT = "beyond the limit"
_NEEDED, _OPTIONAL = ("name", "hash", "label", "group", "split"), ("note", "order", "gap")
# The heading tells the separator, which a spreadsheet may have changed. The names could mislead.
_HEADING = re.compile(r"(?=.*hash.*split)\W*?\w+[\" ]*([,;\t|])", re.I)
_COPY = r"^a copy of (?:the \w+ sample )?(.*?)(?:, with a different label)?$"


def any_names() -> contextlib.ContextDecorator:
    """A decorator for what adds text to the table. Arrow cannot hold a name that is not UTF-8."""
    return cast(contextlib.ContextDecorator, pd.option_context("mode.string_storage", "python"))


def rows_in(table: pd.DataFrame, split: str) -> np.ndarray:
    return np.asarray(table.index[table["split"] == split])


def groups_in(table: pd.DataFrame) -> np.ndarray | None:
    return np.array(table["group"].tolist()) if (table["group"] != "").any() else None


@any_names()
def arranged(
    table: pd.DataFrame, rows: Mapping[str, np.ndarray], notes: Mapping[int, str]
) -> pd.DataFrame:
    """Return the table with these splits first, and the other samples dropped with their notes."""
    table = table.sort_index()
    names, labels, first = (table[column].to_numpy() for column in ("name", "label", "copy"))
    splits, texts = (
        np.full(len(table), "dropped", object),
        table["note"].to_numpy(object, copy=True),
    )
    for name, own in rows.items():
        splits[own], texts[own] = name, ""
    for row in np.flatnonzero((first != table.index) & (splits != "dropped")):
        differs = labels[first[row]] != labels[row]
        texts[row] = f"a copy of {names[first[row]]}" + ", with a different label" * differs
    texts[list(notes)] = list(notes.values())
    order = [*(rows[name] for name in SPLITS if name in rows), np.flatnonzero(splits == "dropped")]
    return table.assign(split=splits, note=texts).iloc[np.concatenate(order)]


def public(table: pd.DataFrame) -> pd.DataFrame:
    return table[[column for column in (*_NEEDED, *_OPTIONAL) if column in table]]


def write_sample_table(table: pd.DataFrame, file: Path) -> None:
    table = public(table)
    write_rows(file, [table.columns, *table.itertuples(index=False)])


def read_sample_table(file: Path) -> pd.DataFrame:
    """Return the table as text, also if it has been through a spreadsheet."""
    try:
        lines = file.read_text("utf-8-sig").splitlines(keepends=True)
        top, heading = next((k, match) for k, x in enumerate(lines) if (match := _HEADING.match(x)))
        text = io.StringIO("".join(lines[top:]))
        table = pd.read_csv(text, sep=heading[1], dtype=str, keep_default_na=False, index_col=False)
        table = table.rename(columns=lambda title: title.strip().lower()).fillna("")
        table = table[table["split"].str.strip() != ""].astype(object).reset_index(drop=True)
        table = table[[*_NEEDED, *(column for column in _OPTIONAL if column in table)]]
    except (StopIteration, KeyError, ValueError):
        raise ValueError(
            f"{file} is no table in UTF-8 with the columns {listing(_NEEDED)}. Restore it."
        ) from None
    table = table.map(str.strip).replace(r"^'(?=[=+\-@])", "", regex=True)
    return table.assign(split=table["split"].str.lower(), hash=table["hash"].str.lower())


def restored(table: pd.DataFrame, file: Path, source: str) -> tuple[pd.DataFrame, list[str]]:
    """Return the table with a stored run's groups and splits, and a note on any new samples.

    A sample is found by its hash, and among copies by its name.
    """
    record, table = read_sample_table(file), table.sort_index()
    free: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for row, (name, key) in enumerate(zip(table["name"], table["hash"], strict=True)):
        free[key][printable(name)] = row
    rows = [
        free[key].pop(name, -1) for name, key in zip(record["name"], record["hash"], strict=True)
    ]
    for k, key in enumerate(record["hash"]):
        if rows[k] < 0 and free[key]:  # it was renamed
            rows[k] = free[key].pop(next(iter(free[key])))
    record = record.set_axis(rows)
    if lost := record["name"][(record.index < 0) & record["split"].isin(SPLITS)].tolist():
        raise ValueError(
            f"{source} has changed since this run, or is other data: "
            f"{len(lost):,} of the samples in {file} are missing, such as {listing(lost, 3)}."
        )
    if lacking := [name for name in ("train", "test") if name not in set(record["split"])]:
        raise ValueError(f"{file} lists no {lacking[0]} sample. Restore it.")

    record = record[record.index >= 0]
    stored = record.reindex(table.index)
    notes = stored.get("note", stored["split"]).fillna(BEYOND_THE_LIMIT)
    columns = {
        "group": stored["group"].fillna(table["name"]) if (record["group"] != "").any() else "",
        "note": notes,
        "copy": _copies_as_noted(
            table["hash"], notes, dict(zip(record["name"], record.index, strict=True))
        ),
        **{
            k: pd.to_numeric(stored[k], "coerce").fillna(0).astype(int)
            for k in _OPTIONAL[1:]
            if k in stored
        },
    }
    table = table[["name", "hash", "label"]].assign(**columns)
    new = len(table) - len(record)
    remarks = [f"{new:,} sample(s) are new since the run began, and are not used."] * (new > 0)
    return arranged(table, {name: rows_in(record, name) for name in SPLITS}, {}), remarks


def _copies_as_noted(hashes: pd.Series, notes: pd.Series, rows: Mapping[str, int]) -> np.ndarray:
    """A later release may find other copies, but the run's folds and intervals rest on these."""
    originals = notes.astype(str).str.extract(_COPY)[0].map(rows).dropna().astype(int)
    exact = pd.Series(_copies.first_of(pd.factorize(hashes)[0]))[hashes != ""]
    pairs = np.concatenate([np.stack([x.index, x], 1) for x in (originals, exact)]).astype(int)
    return _copies.first_of(_copies.components(len(hashes), pairs))
