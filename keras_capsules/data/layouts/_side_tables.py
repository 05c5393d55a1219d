"""What tables add to class folders: a split that has no folders, and the samples' groups."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_capsules.data._contract import Contents, Options, Part
from keras_capsules.data._names import option
from keras_capsules.data.layouts import _choosing, _file_table
from keras_capsules.data.tables import _columns, _headings
from keras_capsules.data.tables._named_files import NamedFiles


class Listed(NamedTuple):
    split: str
    table: Path
    part: Part
    note: str


def _lists_at(path: Path) -> Iterator[NamedFiles]:
    tables = (_file_table.readable_list(table, Options()) for table in _choosing.tables_at(path))
    return filter(None, tables)


def listed_splits(path: Path, wanted: set[str]) -> Iterator[Listed]:
    for files in _lists_at(path):
        if (split := _choosing.split_of(files.table.path, path)) and split in wanted:
            with contextlib.suppress(_headings.UnlabelledError):
                rows = _file_table.rows_in(files, split, Options(), set())
                yield Listed(
                    split, files.table.path, _file_table.merged(rows.part, path), rows.note
                )


def add_groups(contents: Contents, path: Path, options: Options) -> bool:
    """Give the parts those that a table states for their files. Returns whether one does."""
    known: dict[str | None, str] = {}
    stated = options.group_column
    for files in _lists_at(path):
        if stated and stated.casefold() not in map(str.casefold, files.heading or ()):
            continue
        columns = _columns.Columns(files.table.path, files.heading, files.frame(), options)
        columns.take("files", [files.column])
        groups, heading = (columns.groups(), None) if stated else columns.likely_groups()
        if groups is not None:
            split = _choosing.split_of(files.table.path, path) or "train"
            rows = zip(columns.frame[files.column], columns.frame.to_numpy(), strict=True)
            found = (files.finder.find(cell, split, row) for cell, row in rows)
            known |= dict(zip(found, groups.tolist(), strict=True))
            contents.group_heading = heading
    if stated and not known:
        raise ValueError(
            f"{option('group_column')} does not apply, as no table in {path} has file names and a "
            f"column {stated!r}. Correct it, or use {option('group_pattern')}."
        )
    for part in contents.parts.values():
        part.groups = np.array([known.get(file, "") for file in part.samples]) if known else None
    return bool(known)
