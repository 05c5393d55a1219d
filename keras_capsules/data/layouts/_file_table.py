"""Tables of file names and labels."""

import collections
import functools
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import option, split_in_name
from keras_capsules.data.layouts import _opening
from keras_capsules.data.layouts.tables import _choosing, _columns, _headings, _named_files
from keras_capsules.data.layouts.tables._named_files import NamedFiles

# Not sure enough to be taken for the labels, but enough to doubt that the folders are.
_LIKELY_LABELS = ("dx", "diagnosis", "finding", "species", "breed", "grade", "level", "emotion")


class FileTable(Layout):
    name = "file-table"
    options = ("file_column", "label_column", "split_column", "group_column", "label_separator")

    def claims(self, path: Path, options: Options) -> bool:
        tables = _choosing.leading(path)
        if options.file_column is not None:
            return bool(tables)
        noted = path.is_dir() and _opening.has_class_folders(_opening.unwrapped(path), tables)
        if not noted:
            return any(_named_files.found_in(table, options) for table in tables)
        tables = [table for table in tables if _is_readable_list(table, options)]
        if tables and _choosing.names_columns(options):
            return True
        for table in tables:
            _refuse_if_at_odds(table, _opening.unwrapped(path))
        return False

    def read(self, path: Path, options: Options) -> Contents:
        found: Any = functools.cache(lambda table: _named_files.found_in(table, options))

        def suits(table: Path) -> bool:
            names = found(table)
            return names is not None and (len(_choosing.leading(path)) == 1 or names.fits(options))

        tables = _choosing.by_split(path, suits, "file names with labels")
        titles = set(found(tables["train"]).heading or ())

        def rows(table: Path, split: str) -> tuple[Part, np.ndarray | None, str]:
            own = found(table).heading
            if own and set(own) < titles and set(own).isdisjoint(labelled):
                raise _headings.UnlabelledError  # its other columns are not the labels
            return _rows(found(table), split, options, labelled)

        labelled: set[str] = set()
        contents = _choosing.joined(tables, rows)
        _check_apart(contents, path)
        contents.parts = {split: _merged(part, path) for split, part in contents.parts.items()}
        return contents


def _rows(
    files: NamedFiles, own: str, options: Options, labelled: set[str]
) -> tuple[Part, np.ndarray | None, str]:
    """Adds the label columns' headings to `labelled`."""
    table = files.table.path
    columns = _columns.Columns(table, files.heading, files.frame(), options)
    columns.take("files", [files.column])
    stated = _headings.stated_labels(table, files.heading, files.width, options)
    if files.column in stated:
        raise ValueError(f"{table} has its file names in that column. Name another as the labels.")
    groups, splits = columns.groups(), columns.splits(stated)
    labels, cells = columns.labels(stated), columns.frame[files.column]
    labelled.update(map(columns.title, columns.used["labels"]))
    columns.complain(cells == "", "the row needs a file name and a label. Complete or remove it.")
    hints = columns.frame.to_numpy() if files.width < 10 else labels
    paths = [
        files.finder.find(cell, split, row) or str(table.parent / cell.replace("\\", "/"))
        for cell, split, row in zip(
            cells, [own] * len(cells) if splits is None else splits, hints, strict=True
        )
    ]
    note = " ".join(
        [columns.note(), *(f"Line {row.line} is taken for units." for row in files.units)]
    )
    return Part(np.array(paths, object), labels, groups), splits, note


def _check_apart(contents: Contents, path: Path) -> None:
    seen: dict[str, str] = {}
    for split, part in contents.parts.items():
        for file in part.samples:
            if seen.setdefault(file, split) != split:
                raise ValueError(
                    f"{path}: {file} is in both the {seen[file]} and the {split} split. Keep it in "
                    "one."
                )


def _merged(part: Part, path: Path) -> Part:
    """A file with several rows has all their labels."""
    first: dict[str, int] = {}
    labels = collections.defaultdict(set)
    for row, (file, names) in enumerate(zip(part.samples, part.labels, strict=True)):
        first.setdefault(file, row)
        labels[file].update(names)
    files = list(first)
    if path.is_dir() and all(labels[file] == {Path(file).parent.name} for file in files):
        files.sort(key=lambda file: Path(file).parts)  # the same splits as from the folders alone
    groups = None if part.groups is None else part.groups[[first[file] for file in files]]
    return Part(files, [sorted(labels[file]) for file in files], groups)


def _is_readable_list(table: Path, options: Options) -> bool:
    """Beside class folders, a table may be anything."""
    try:
        return _named_files.found_in(table, options) is not None
    except ValueError:
        return False


def _refuse_if_at_odds(table: Path, root: Path) -> None:
    """Folders and labels may name the classes differently, but must sort the files alike."""
    files = _named_files.found_in(table, Options())
    titles = files.heading or [] if files else []
    sure = [title for title in titles if _headings.LABEL_HEADING.fullmatch(title)]
    likely = sure or [title for title in titles if title.lower() in _LIKELY_LABELS]
    if files is None or not likely:
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            part = _rows(files, "train", Options(label_column=likely[:1]), set())[0]
    except ValueError:
        return
    pairs = set()
    for file, names in zip(part.samples, part.labels, strict=True):
        above = Path(file).parent.parts[len(root.parts) :]
        if (folders := [f for f in above if not split_in_name(f)]) and Path(file).exists():
            pairs.add((folders[0], tuple(names)))
    if any(len(set(side)) != len(pairs) for side in zip(*pairs, strict=True)):
        raise ValueError(
            f"The classes in {root} may be its folders or the column {likely[0]!r} of "
            f"{table.name}, and the two disagree. Name the column with {option('label_column')}, "
            f"or state {option('layout')} as folders."
        )
