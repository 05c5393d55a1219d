"""Tables of file names and labels."""

import collections
import functools
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import is_storage, option, split_in_name
from keras_capsules.data.layouts import _choosing, _opening
from keras_capsules.data.tables import _columns, _headings, _named_files
from keras_capsules.data.tables._named_files import NamedFiles


class FileTable(Layout):
    name = "file-table"
    options = ("file_column", "label_column", "split_column", "group_column", "label_separator")

    def claims(self, path: Path, options: Options) -> bool:
        tables = _choosing.leading(path)
        if options.file_column is not None:
            return bool(tables)
        whole = [t for t in tables if _choosing.split_of(t, path) in (None, "train")]
        noted = path.is_dir() and _opening.has_class_folders(_opening.unwrapped(path), whole)
        if not noted:
            return any(_named_files.found_in(table, options) for table in tables)
        lists = list(filter(None, (readable_list(table, options) for table in tables)))
        if lists and _choosing.names_columns(options):
            return not all(_lacks_labels(files, options) for files in lists)
        for files in lists:
            _refuse_if_at_odds(files, _opening.unwrapped(path))
        return False

    def read(self, path: Path, options: Options) -> Contents:
        found: Any = functools.cache(lambda table: _named_files.found_in(table, options))

        def suits(table: Path) -> bool:
            names = found(table)
            return names is not None and (len(_choosing.leading(path)) == 1 or names.fits(options))

        tables = _choosing.by_split(path, suits, "file names with labels")
        titles = set(found(tables["train"]).heading or ())

        def rows(table: Path, split: str) -> _choosing.Rows:
            own = found(table).heading
            if own and set(own) < titles and set(own).isdisjoint(labelled):
                raise _headings.UnlabelledError  # its other columns are not the labels
            return rows_in(found(table), split, options, labelled)

        labelled: set[str] = set()
        contents = _choosing.joined(tables, rows)
        _check_apart(contents, path)
        contents.parts = {split: merged(part, path) for split, part in contents.parts.items()}
        return contents


def rows_in(files: NamedFiles, own: str, options: Options, labelled: set[str]) -> _choosing.Rows:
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
    groups, heading = columns.likely_groups() if groups is None else (groups, None)
    return _choosing.Rows(Part(np.array(paths, object), labels, groups), splits, note, heading)


def _check_apart(contents: Contents, path: Path) -> None:
    seen: dict[str, str] = {}
    for split, part in contents.parts.items():
        for file in part.samples:
            if seen.setdefault(file, split) != split:
                raise ValueError(
                    f"{path}: {file} is in both the {seen[file]} and the {split} split. Keep it in "
                    "one."
                )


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
    groups = None if part.groups is None else part.groups[[first[file] for file in files]]
    return Part(files, [sorted(labels[file]) for file in files], groups)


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
        return isinstance(error, _headings.UnlabelledError) and options.label_column is None
    return False


def _refuse_if_at_odds(files: NamedFiles, root: Path) -> None:
    """Folders and labels may name the classes differently, but must sort the files alike."""
    table, titles = files.table.path, files.heading or []
    sure = [title for title in titles if _headings.LABEL_HEADING.fullmatch(title)]
    likely = sure or [title for title in titles if title.lower() in _headings.LIKELY_LABELS]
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
