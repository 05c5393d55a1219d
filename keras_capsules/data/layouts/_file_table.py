"""Tables of file names and labels."""

import collections
import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import group_rank, is_storage, option, split_in_name
from keras_capsules.data.layouts import _opening
from keras_capsules.data.tables import _columns, _named_files
from keras_capsules.data.tables._named_files import NamedFiles


class FileTable(Layout):
    name = "file-table"
    options = ("file_column", "label_column", "split_column", "group_column", "label_separator")

    def claims(self, path: Path, options: Options) -> bool:
        tables = _opening.leading(path)
        if options.file_column is not None:
            return bool(tables)
        whole = [t for t in tables if _opening.split_of(t, path) in (None, "train")]
        noted = path.is_dir() and _opening.has_class_folders(_opening.unwrapped(path), whole)
        if not noted:
            return any(_named_files.found_in(table, options) for table in tables)
        lists = list(filter(None, (readable_list(table, options) for table in tables)))
        if lists and _opening.names_columns(options):
            return not all(_lacks_labels(files, options) for files in lists)
        for files in lists:
            _refuse_if_at_odds(files, _opening.unwrapped(path))
        return False

    def read(self, path: Path, options: Options) -> Contents:
        found: Any = functools.partial(_named_files.found_in, options=options)

        def suits(table: Path) -> bool:
            names = found(table)
            return names is not None and (len(_opening.leading(path)) == 1 or names.fits(options))

        tables = _opening.by_split(path, suits, "file names with labels")
        titles = set(found(tables["train"]).heading or ())

        def rows(table: Path, split: str) -> _opening.Rows:
            own = found(table).heading
            if own and set(own) < titles and set(own).isdisjoint(labelled):
                raise _columns.UnlabelledError  # its other columns are not the labels
            return rows_in(found(table), split, options, labelled)

        labelled: set[str] = set()
        return one_row_for_each_file(_opening.joined(tables, rows), path)


def rows_in(files: NamedFiles, own: str, options: Options, labelled: set[str]) -> _opening.Rows:
    """Adds the label columns' headings to `labelled`."""
    table = files.table.path
    columns = _columns.Columns(table, files.heading, files.frame, options)
    columns.take("files", [files.column])
    stated = _columns.stated_labels(table, files.heading, files.width, options)
    if files.column in stated:
        raise ValueError(f"{table} has its file names in that column. Name another as the labels.")
    groups, splits = columns.groups(), columns.splits(stated)
    labels, cells = columns.labels(stated), columns.frame[files.column]
    labelled.update(map(columns.title, columns.used["labels"]))
    columns.complain(cells == "", "the row needs a file name and a label. Complete or remove it.")
    hints = columns.frame.to_numpy() if files.width < 10 else labels
    found = [
        files.finder.find(cell, split, row)
        for cell, split, row in zip(
            cells, [own] * len(cells) if splits is None else splits, hints, strict=True
        )
    ]
    if None in found:
        files.finder.check_depth()
    paths = [
        path or str(table.parent / cell.replace("\\", "/"))
        for path, cell in zip(found, cells, strict=True)
    ]
    note = " ".join(
        [columns.note(), *(f"Line {row.line} is taken for units." for row in files.units)]
    )
    part = Part(np.array(paths, object), labels, groups, columns=columns.others())
    return _opening.Rows(part, splits, note)


def one_row_for_each_file(contents: Contents, path: Path | str) -> Contents:
    seen: dict[str, str] = {}
    for split, part in contents.parts.items():
        for file in part.samples:
            if seen.setdefault(file, split) != split:
                raise ValueError(
                    f"{path}: {file} is in both the {seen[file]} and the {split} split. Keep it in "
                    "one."
                )
    contents.parts = {split: merged(part, Path(path)) for split, part in contents.parts.items()}
    return contents


def merged(part: Part, path: Path) -> Part:
    """A file with several rows has all their labels."""
    first: dict[str, int] = {}
    labels = collections.defaultdict(set)
    for row, (file, names) in enumerate(zip(part.samples, part.labels, strict=True)):
        first.setdefault(file, row)
        labels[file].update(names)
    files = list(first)
    if path.is_dir() and all(labels[file] == {Path(file).parent.name} for file in files):
        files.sort(key=lambda file: Path(file).parts)  # the same splits as from the folders alone
    kept = _opening.rows_of(part, [first[file] for file in files])
    return dataclasses.replace(kept, samples=files, labels=[sorted(labels[file]) for file in files])


def readable_list(table: Path, options: Options) -> NamedFiles | None:
    """Beside class folders, a table may be anything."""
    try:
        return _named_files.found_in(table, options)
    except ValueError:
        return None


def _lacks_labels(files: NamedFiles, options: Options) -> bool:
    """As one does that only names the patients."""
    try:
        with warnings.catch_warnings(action="ignore"):
            rows_in(files, "train", options, set())
    except ValueError as error:
        return isinstance(error, _columns.UnlabelledError) and options.label_column is None
    return False


def _refuse_if_at_odds(files: NamedFiles, root: Path) -> None:
    """Folders and labels may name the classes differently, but must sort the files alike."""
    table, titles = files.table.path, files.heading or []
    sure = [title for title in titles if _columns.LABEL_HEADING.fullmatch(title)]
    likely = sure or [title for title in titles if title.lower() in _columns.LIKELY_LABELS]
    if titles and not likely:
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            part = rows_in(files, "train", Options(label_column=likely[:1] or None), set()).part
    except ValueError:
        return
    pairs = set()
    for file, names in zip(part.samples, part.labels, strict=True):
        above = Path(file).parent.parts[len(root.parts) :]
        folders = [f for f in above if not (split_in_name(f) or is_storage(f))]
        if folders and Path(file).exists():
            pairs.add((folders[0], tuple(names)))
    column = f"the column {likely[0]!r} of" if likely else "the labels in"
    if any(len(set(side)) != len(pairs) for side in zip(*pairs, strict=True)):
        raise ValueError(
            f"The classes in {root} may be its folders or {column} {table.name}, and the two "
            f"disagree. Give the table's path or name its column with {option('label_column')}, "
            f"or state {option('layout')} as folders."
        )


# What tables add to class folders: a split that has no folders, and the samples' groups.


class Listed(NamedTuple):
    split: str
    table: Path
    part: Part
    note: str


def _lists_at(path: Path, options: Options) -> Iterator[NamedFiles]:
    tables = (readable_list(table, options) for table in _opening.tables_at(path))
    return filter(None, tables)


def listed_splits(path: Path, wanted: set[str], options: Options) -> Iterator[Listed]:
    for files in _lists_at(path, options):
        if (split := _opening.split_of(files.table.path, path)) and split in wanted:
            with contextlib.suppress(_columns.UnlabelledError):
                rows = rows_in(files, split, Options(), set())
                yield Listed(split, files.table.path, merged(rows.part, path), rows.note)


def add_columns(contents: Contents, path: Path, options: Options) -> bool:
    """Give the parts what tables state about their files. Return whether that names groups."""
    known: dict[str | None, dict[str | None, str]] = {}  # the user's groups are under None
    stated = options.group_column
    for files in _lists_at(path, options):
        if stated and stated.casefold() not in map(str.casefold, files.heading or ()):
            continue
        columns = _columns.Columns(files.table.path, files.heading, files.frame, options)
        columns.take("files", [files.column])
        others: Any = {None: columns.groups()} if stated else columns.others()
        if others:
            split = _opening.split_of(files.table.path, path) or "train"
            rows = zip(columns.frame[files.column], columns.frame.to_numpy(), strict=True)
            paths = [files.finder.find(cell, split, row) for cell, row in rows]
            for title, values in others.items():
                known.setdefault(title, {}).update(zip(paths, values, strict=True))
    if stated and not known:
        raise ValueError(
            f"{option('group_column')} does not apply, as no table in {path} has file names and a "
            f"column {stated!r}. Correct it, or use {option('group_pattern')}."
        )
    for part in contents.parts.values():
        own: Any = {
            k: np.array([x.get(file, "") for file in part.samples]) for k, x in known.items()
        }
        part.groups, part.columns = own.pop(None, None), own
    return any(title is None or group_rank(title) is not None for title in known)
