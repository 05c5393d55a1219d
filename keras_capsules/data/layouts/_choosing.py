"""Which of a folder's tables hold the data, and joining what they hold."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_capsules.data._contract import Contents, Options, Part
from keras_capsules.data._names import listing, split_in_name, splits_in_name
from keras_capsules.data._sample_files import subfolders
from keras_capsules.data.layouts import _opening
from keras_capsules.data.tables._finding import holds_only_tables
from keras_capsules.data.tables._headings import UnlabelledError

_LISTS = r"(train|val|test|label|list|annot|truth).*\.txt$"
_TABLES = (r"\.(csv|tsv)$", r"\.xlsx$", _LISTS)


def names_columns(options: Options) -> bool:
    columns = options.file_column, options.label_column, options.split_column, options.group_column
    return any(name is not None for name in (*columns, options.label_separator))


def tables_at(path: Path) -> list[Path]:
    """A file; a folder's tables; or those in its folders for splits or for annotations."""
    if path.is_file():
        return _opening.named(path, r"\.(csv|tsv|txt|tab|xlsx)$")
    root = _opening.unwrapped(path)
    inner = [f for f in subfolders(root) if split_in_name(f.name) or holds_only_tables(f)]
    found: list[Path] = []
    for kind in _TABLES:  # a later kind counts only for a split that has no table yet
        own = _opening.named(root, kind)
        own += [t for f in inner if not own or kind == _LISTS for t in _opening.named(f, kind)]
        covered = {None, *(split_of(table, path) for table in found)} if found else set()
        if not found or any(covered):
            own = [table for table in own if "submission" not in table.name.lower()]
            found += [table for table in own if split_of(table, path) not in covered]
    return found


def split_of(table: Path, root: Path) -> str | None:
    named = set(splits_in_name(table.stem))
    if not named and table.parent != _opening.unwrapped(root):
        return split_in_name(table.parent.name)
    return None if named >= {"train", "test"} else split_in_name(table.stem)


def leading(path: Path) -> list[Path]:
    """The tables that could hold the training data."""
    tables = tables_at(path)
    train = [table for table in tables if split_of(table, path) == "train"]
    return [table for table in train if "trainval" not in table.name.lower()] or train or tables


def by_split(path: Path, suits: Callable[[Path], bool], kind: str) -> dict[str, Path]:
    first = [table for table in leading(path) if suits(table)]
    if not first:
        raise ValueError(f"{path} holds no table of {kind}. Check the path.")
    if len(first) > 1:
        raise ValueError(
            f"{path} holds the tables {listing([t.name for t in first])}, and each could be the "
            "training data. Name the file to use."
        )
    chosen, own = {"train": first[0]}, split_of(first[0], path)
    for table in tables_at(path) if own == "train" else ():
        if (split := split_of(table, path)) in ("validation", "test"):
            if not suits(table):
                warnings.warn(f"Not used, as it has no labels or no {kind}: {table}", stacklevel=2)
            elif split in chosen:
                raise ValueError(f"{chosen[split]} and {table} are both {split} data. Keep one.")
            else:
                chosen[split] = table
    return chosen


class Rows(NamedTuple):
    """What one table holds."""

    part: Part
    splits: np.ndarray | None  # each row's, if it has a column for that
    note: str
    group_heading: str | None  # if the user did not name it


def joined(tables: dict[str, Path], read: Callable[[Path, str], Rows]) -> Contents:
    pieces: dict[str, list[Part]] = {}
    contents = Contents({})
    for own, table in tables.items():
        try:
            part, splits, note, heading = read(table, own)
        except UnlabelledError:
            if own == "train":
                raise
            warnings.warn(f"Not used, as it has no labels: {table}", stacklevel=2)
            continue
        contents.notes.append(note)
        contents.group_heading = contents.group_heading or heading
        if splits is None:
            pieces.setdefault(own, []).append(part)
            continue
        for split in dict.fromkeys(splits.tolist()):
            pieces.setdefault(split, []).append(rows_of(part, np.flatnonzero(splits == split)))
    contents.parts = {split: _concatenated(parts) for split, parts in pieces.items()}
    return contents


def rows_of(part: Part, rows: np.ndarray) -> Part:
    groups = None if part.groups is None else part.groups[rows]
    return Part(part.samples[rows], [part.labels[row] for row in rows], groups)


def _concatenated(parts: list[Part]) -> Part:
    def join(arrays: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate(list(arrays))

    if len(parts) == 1:
        return parts[0]
    groups = None
    if any(part.groups is not None for part in parts):
        groups = join(np.full(len(p.labels), "") if p.groups is None else p.groups for p in parts)
    labels = [row for part in parts for row in part.labels]
    return Part(join(part.samples for part in parts), labels, groups)
