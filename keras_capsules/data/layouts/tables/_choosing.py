"""Which of a folder's tables hold the data, and joining what they hold."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from keras_capsules.data._contract import Contents, Options, Part
from keras_capsules.data._names import listing, split_in_name, splits_in_name
from keras_capsules.data._sample_files import subfolders
from keras_capsules.data.layouts import _opening
from keras_capsules.data.layouts.tables._finding import holds_only_tables
from keras_capsules.data.layouts.tables._headings import UnlabelledError

_TABLES = r"\.(csv|tsv)$"


def names_columns(options: Options) -> bool:
    columns = options.file_column, options.label_column, options.split_column, options.group_column
    return any(name is not None for name in (*columns, options.label_separator))


def tables_at(path: Path) -> list[Path]:
    """A file; a folder's tables; or those in its folders for splits or for annotations."""
    if path.is_file():
        return _opening.named(path, r"\.(csv|tsv|txt|tab)$")
    root = _opening.unwrapped(path)
    inner = (f for f in subfolders(root) if split_in_name(f.name) or holds_only_tables(f))
    found = _opening.named(root, _TABLES) or [t for f in inner for t in _opening.named(f, _TABLES)]
    return [table for table in found if "submission" not in table.name.lower()]


def split_of(table: Path, root: Path) -> str | None:
    named = set(splits_in_name(table.stem))
    if not named and table.parent != _opening.unwrapped(root):
        return split_in_name(table.parent.name)
    return None if named >= {"train", "test"} else split_in_name(table.stem)


def leading(path: Path) -> list[Path]:
    """The tables that could hold the training data."""
    tables = tables_at(path)
    return [t for t in tables if split_of(t, path) == "train"] or tables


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


def joined(
    tables: dict[str, Path], read: Callable[[Path, str], tuple[Part, np.ndarray | None, str]]
) -> Contents:
    """`read` gives a table's rows, each one's split if it has a column for that, and a note."""
    pieces: dict[str, list[Part]] = {}
    notes = []
    for own, table in tables.items():
        try:
            part, splits, note = read(table, own)
        except UnlabelledError:
            if own == "train":
                raise
            warnings.warn(f"Not used, as it has no labels: {table}", stacklevel=2)
            continue
        notes.append(note)
        if splits is None:
            pieces.setdefault(own, []).append(part)
            continue
        for split in dict.fromkeys(splits.tolist()):
            pieces.setdefault(split, []).append(rows_of(part, np.flatnonzero(splits == split)))
    return Contents({split: _concatenated(parts) for split, parts in pieces.items()}, notes=notes)


def rows_of(part: Part, rows: np.ndarray) -> Part:
    groups = None if part.groups is None else part.groups[rows]
    return Part(part.samples[rows], [part.labels[row] for row in rows], groups)


def _concatenated(parts: list[Part]) -> Part:
    def join(arrays: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate(list(arrays))

    if len(parts) == 1:
        return parts[0]
    groups = None if parts[0].groups is None else join(part.groups for part in parts)
    labels = [row for part in parts for row in part.labels]
    return Part(join(part.samples for part in parts), labels, groups)
