"""The layouts of tables: of file names and labels, or with a whole sample in each row.

Each table becomes a DataFrame with the columns `sample`, `label` and `split`, perhaps `group`, and
its unused columns under prefixed headings. The frames are joined, and then divided by split.
"""

import collections
import contextlib
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_capsules.data import _paths, _values
from keras_capsules.data._contract import COLUMN_PREFIX, Contents, Layout, Options, Part
from keras_capsules.data._names import (
    class_name,
    group_rank,
    is_storage,
    listing,
    option,
    split_in_name,
    splits_in_name,
    warn,
)
from keras_capsules.data.tables import cached_table, refuse_rows
from keras_capsules.data.tables._columns import (
    LABEL_HEADING,
    LIKELY_LABELS,
    Columns,
    UnlabelledError,
)
from keras_capsules.data.tables._file_list import FileList, is_annotation_folder, read_file_list
from keras_capsules.data.tables._value_rows import ValueRows, read_value_rows, sample_rows

_TEXT_LISTS = r"(train|val|test|label|list|annot|truth).*\.txt$"
_UCR_FILES = r"_(?-i:TRAIN|TEST)\.(tsv|txt)$"


def tables_at(path: Path) -> list[Path]:
    """Return a table itself, a folder's tables, or those in its split or annotation folders."""
    if path.is_file():
        return _paths.matching_files(path, r"\.(csv|tsv|txt|tab|xlsx)$")
    root = _paths.data_root(path)
    inner = [f for f in _paths.subfolders(root) if split_in_name(f.name) or is_annotation_folder(f)]
    tables: list[Path] = []
    for pattern in (r"\.(csv|tsv)$", r"\.xlsx$", _TEXT_LISTS):
        files = _paths.matching_files(root, pattern)
        if not files or pattern == _TEXT_LISTS:
            files += [file for folder in inner for file in _paths.matching_files(folder, pattern)]
        files = [file for file in files if "submission" not in file.name.lower()]
        if not tables:
            tables = files
        elif any(covered := {None, *(_split_of(table, path) for table in tables)}):
            # A later kind of file counts only for a split that has no table yet.
            tables += [file for file in files if _split_of(file, path) not in covered]
    return tables


def _split_of(table: Path, path: Path) -> str | None:
    splits = set(splits_in_name(table.stem))
    if not splits and table.parent != _paths.data_root(path):
        return split_in_name(table.parent.name)
    return None if splits >= {"train", "test"} else split_in_name(table.stem)


def _training_tables(path: Path) -> list[Path]:
    """Return the tables that could hold the training data."""
    tables = tables_at(path)
    train = [table for table in tables if _split_of(table, path) == "train"]
    return [table for table in train if "trainval" not in table.name.lower()] or train or tables


def _tables_by_split(path: Path, is_usable: Callable[[Path], bool], what: str) -> dict[str, Path]:
    if not (train := list(filter(is_usable, _training_tables(path)))):
        raise ValueError(f"{path} holds no table of {what}. Check the path.")
    if len(train) > 1:
        raise ValueError(
            f"{path} holds the tables {listing([table.name for table in train])}, and each could "
            "be the training data. Name the file to use."
        )
    chosen = {"train": train[0]}
    for table in tables_at(path) if _split_of(train[0], path) == "train" else ():
        if (split := _split_of(table, path)) in ("validation", "test"):
            if not is_usable(table):
                warn(f"Not used, as it has no labels or no {what}: {table}")
            elif chosen.setdefault(split, table) != table:
                raise ValueError(f"{chosen[split]} and {table} are both {split} data. Keep one.")
    return chosen


@contextlib.contextmanager
def _skip_if_unlabelled(split: str, table: Path) -> Iterator[None]:
    try:
        yield
    except UnlabelledError:
        if split == "train":
            raise
        warn(f"Not used, as it has no labels: {table}")


def _as_part(rows: pd.DataFrame) -> Part:
    titles = (title for title in rows if title.startswith(COLUMN_PREFIX))
    columns = {title.removeprefix(COLUMN_PREFIX): rows[title].to_numpy() for title in titles}
    return Part(list(rows["sample"]), list(rows["label"]), rows.get("group"), columns=columns)


def _rows_by_split(frames: Sequence[pd.DataFrame]) -> dict[str, pd.DataFrame]:
    return dict(list(pd.concat(frames).fillna("").groupby("split", sort=False)))


def _file_parts(frames: Sequence[pd.DataFrame], source: Path | str) -> dict[str, Part]:
    """Return each split's files. A file with several rows has all their labels."""
    parts, splits, labels = {}, dict[str, str](), collections.defaultdict(set)
    for split, rows in _rows_by_split(frames).items():
        for file, names in zip(rows["sample"], rows["label"], strict=True):
            labels[file].update(names)
            if splits.setdefault(file, split) != split:
                raise ValueError(
                    f"{source}: {file} is in both the {splits[file]} and the {split} split. Keep "
                    "it in one."
                )
        rows = rows[~rows["sample"].duplicated()]
        match_folders = (labels[file] == {Path(file).parent.name} for file in rows["sample"])
        if os.path.isdir(source) and all(match_folders):
            # This order gives the same splits as the class folders alone.
            rows = rows.sort_values("sample", key=lambda files: files.map(lambda f: Path(f).parts))
        parts[split] = _as_part(rows.assign(label=[sorted(labels[f]) for f in rows["sample"]]))
    return parts


class FileTable(Layout):
    name = "file-table"
    options = ("file_column", "label_column", "split_column", "group_column", "label_separator")

    def claims(self, path: Path, options: Options) -> bool:
        tables = _training_tables(path)
        if options.file_column is not None:
            return bool(tables)
        main = [table for table in tables if _split_of(table, path) in (None, "train")]
        if not _paths.has_class_folders(path, main):
            return any(read_file_list(table, options) for table in tables)
        lists = list(_readable_lists(tables, options))
        if lists and any(getattr(options, name) is not None for name in self.options):
            return not all(_lacks_labels(files, options) for files in lists)
        for files in lists:
            _refuse_if_folders_disagree(files, _paths.data_root(path))
        return False

    def read(self, path: Path, options: Options) -> Contents:
        def is_usable(table: Path) -> bool:
            if (files := read_file_list(table, options)) and len(_training_tables(path)) > 1:
                try:
                    files.label_columns(options)
                except ValueError:
                    return False
            return files is not None

        frames, notes, training_titles, label_titles = [], [], set[str](), set[str]()
        for split, table in _tables_by_split(path, is_usable, "file names with labels").items():
            files = read_file_list(table, options)
            assert files is not None
            titles, columns = set(files.heading or ()), files.columns(options)
            with _skip_if_unlabelled(split, table):
                if titles and titles < training_titles and titles.isdisjoint(label_titles):
                    raise UnlabelledError  # its other columns are not the labels
                frames.append(_file_rows(files, columns, split))
                notes.append(_describe(files, columns))
            if split == "train":
                training_titles = titles
            label_titles.update(map(columns.title, columns.roles.get("labels", ())))
        return Contents(_file_parts(frames, path), notes=notes)


def _file_rows(files: FileList, columns: Columns, split: str) -> pd.DataFrame:
    if files.column in (label_columns := files.label_columns(columns.options)):
        raise ValueError(
            f"{files.path} has its file names in that column. Name another as the labels."
        )
    groups, splits = columns.take_groups(), columns.take_splits(label_columns, split)
    labels, cells = columns.take_labels(label_columns), files.frame[files.column]
    problem = "the row needs a file name and a label. Complete or remove it."
    refuse_rows(files.path, cells == "", problem)
    paths = files.find_files(splits, files.frame.to_numpy() if files.width < 10 else labels)
    if None in paths:
        files.finder.check_depth()
    samples = [
        path or str(files.path.parent / cell.replace("\\", "/"))
        for path, cell in zip(paths, cells, strict=True)
    ]
    rows = {"sample": samples, "label": labels, "split": splits}
    return pd.DataFrame(rows | groups | columns.other_columns(), dtype=object)


def _describe(files: FileList, columns: Columns) -> str:
    units = (f" Line {row.line} is taken for units." for row in files.units)
    return columns.describe() + "".join(units)


def read_data_frame(frame: pd.DataFrame, options: Options) -> Contents:
    """Read a DataFrame of paths and labels. Unlike in a file, no column's role is guessed."""
    frame = frame.rename(columns=str).astype(object)
    unused = {title.strip().casefold(): title for title in frame}
    if len(unused) < len(frame.columns):
        raise ValueError(f"The DataFrame has a column twice: {listing(list(frame))}. Rename one.")

    def take(default: str, name: Any) -> Any:
        title = unused.pop(str(name or default).casefold(), None)
        if title is None and (default in ("path", "label") or name not in (None, "none")):
            raise ValueError(
                f"The DataFrame has no column {name or default!r}, only {listing(list(frame))}. It "
                "needs the columns path and label, or `file_column` and `label_column`."
            )
        if title and default != "group" and (missing := frame[title].isna()).any():
            raise ValueError(
                f"The DataFrame's row {missing.idxmax()!r} has no {title}. Complete or remove it."
            )
        return frame.get(title)

    def as_text(column: pd.Series) -> list[str]:
        return ["" if pd.isna(value) is True else class_name(value) for value in column]

    def names_in(cell: Any) -> list[str]:
        if isinstance(cell, str) and options.label_separator not in (None, "none"):
            cell = cell.split(options.label_separator)
        return [class_name(x) for x in (cell if pd.api.types.is_list_like(cell) else [cell])]

    paths, labels = take("path", options.file_column), take("label", options.label_column)
    groups, splits = take("group", options.group_column), take("split", options.split_column)
    if not len(frame) or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise ValueError(
            "The DataFrame must have a row for each sample, with the path of its file. Pass "
            "samples that are in memory as (x, y)."
        )
    splits = ["train"] * len(frame) if splits is None else splits
    meanings = {cell: split_in_name(str(cell)) for cell in dict.fromkeys(splits)}
    if unknown := [cell for cell, meaning in meanings.items() if not meaning]:
        raise ValueError(
            f"The DataFrame's splits must be train, validation or test, not {listing(unknown)}."
        )
    rows = {
        "sample": list(map(os.path.abspath, paths)),
        "label": list(map(names_in, labels)),
        "split": [meanings[cell] for cell in splits],
        **({} if groups is None else {"group": as_text(groups)}),
        **{COLUMN_PREFIX + title: as_text(frame[title]) for title in unused.values()},
    }
    note = f"Columns of the DataFrame: files {paths.name!r}; labels {labels.name!r}."
    return Contents(_file_parts([pd.DataFrame(rows, dtype=object)], "The DataFrame"), notes=[note])


# Tables beside class folders. They may contradict the folders, list a split, or give the groups.


def _readable_lists(tables: Sequence[Path], options: Options) -> Iterator[FileList]:
    for table in tables:
        with contextlib.suppress(ValueError):  # beside class folders, a table may be anything
            if files := read_file_list(table, options):
                yield files


def _lacks_labels(files: FileList, options: Options) -> bool:
    """Return whether a table has no labels, like one that only names the patients."""
    try:
        with warnings.catch_warnings(action="ignore"):
            _file_rows(files, files.columns(options), "train")
    except ValueError as error:
        return isinstance(error, UnlabelledError) and options.label_column is None
    return False


def _refuse_if_folders_disagree(files: FileList, root: Path) -> None:
    """Folders and labels may name the classes differently, but must sort the files alike."""
    titles = files.heading or []
    likely = [title for title in titles if title.lower() in LIKELY_LABELS]
    likely = list(filter(LABEL_HEADING.fullmatch, titles)) or likely
    if titles and not likely:
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            options = Options(label_column=likely[:1] or None)
            rows = _file_rows(files, files.columns(options), "train")
    except ValueError:
        return
    pairs = set()
    for file, names in zip(map(Path, rows["sample"]), rows["label"], strict=True):
        above = file.parent.parts[len(root.parts) :]
        folders = [name for name in above if not (split_in_name(name) or is_storage(name))]
        if folders and file.exists():
            pairs.add((folders[0], tuple(names)))
    if any(len(set(side)) != len(pairs) for side in zip(*pairs, strict=True)):
        column = f"the column {likely[0]!r} of" if likely else "the labels in"
        raise ValueError(
            f"The classes in {root} may be its folders or {column} {files.path.name}, and the two "
            f"disagree. Give the table's path or name its column with {option('label_column')}, "
            f"or state {option('layout')} as folders."
        )


def listed_splits(
    path: Path, wanted: set[str], options: Options
) -> Iterator[tuple[str, Path, Part, str]]:
    """Yield each `wanted` split that a table lists, with the table, its files and a note."""
    for files in _readable_lists(tables_at(path), options):
        if (split := _split_of(files.path, path)) and split in wanted:
            with contextlib.suppress(UnlabelledError):
                rows = _file_rows(files, columns := files.columns(Options()), split)
                part = _file_parts([rows.assign(split=split)], path)[split]
                yield split, files.path, part, _describe(files, columns)


def add_table_columns(contents: Contents, path: Path, options: Options) -> bool:
    """Give the parts what tables say about their files. Return whether that includes groups."""
    by_file: dict[str, dict[str | None, str]] = collections.defaultdict(dict)
    name = options.group_column
    for files in _readable_lists(tables_at(path), options):
        if name and name.casefold() not in map(str.casefold, files.heading or ()):
            continue
        columns = files.columns(options)
        if extras := columns.take_groups() or columns.other_columns():
            splits = [_split_of(files.path, path) or "train"] * len(files.frame)
            paths = files.find_files(splits, files.frame.to_numpy())
            for title, values in extras.items():
                by_file[title].update(zip(paths, values, strict=True))
    if name and not by_file:
        raise ValueError(
            f"{option('group_column')} does not apply, as no table in {path} has file names and a "
            f"column {name!r}. Correct it, or use {option('group_pattern')}."
        )
    for part in contents.parts.values():
        rows = {title: [x.get(file, "") for file in part.samples] for title, x in by_file.items()}
        part.groups = rows.pop("group", None)
        part.columns = {title.removeprefix(COLUMN_PREFIX): x for title, x in rows.items()}
    return any(group_rank(title.removeprefix(COLUMN_PREFIX)) is not None for title in by_file)


# Tables with a label and all the values of one image or signal in each row.


class ValueTable(Layout):
    name = "value-table"
    options = ("label_column", "split_column", "group_column", "label_separator")

    def claims(self, path: Path, options: Options) -> bool:
        if _paths.has_class_folders(path, tables := _training_tables(path)):
            return False
        has_arrays = path.is_dir() and _paths.holds_data_files(path, r"\.npy$")
        if any(t == path or (not has_arrays and t.suffix.lower() != ".txt") for t in tables):
            return True
        return any(sample_rows(cached_table(table), options) for table in tables)

    def read(self, path: Path, options: Options) -> Contents:
        def is_usable(table: Path) -> bool:
            is_only_one = [table] == _training_tables(path)
            return is_only_one or bool(sample_rows(cached_table(table), options))

        frames, notes, train = [], [], None
        for split, table in _tables_by_split(path, is_usable, "values").items():
            with _skip_if_unlabelled(split, table):
                rows = read_value_rows(cached_table(table), options)
                columns = Columns(table, rows.heading, rows.text, options)
                frames.append(_value_rows(rows, columns, split, train))
                notes.append(columns.describe())
                train = train or rows
        assert train is not None
        parts = {split: _as_part(rows) for split, rows in _rows_by_split(frames).items()}
        for part in parts.values():
            part.samples = np.stack(part.samples)
        kind = options.sample_kind or ("image" if train.holds_pixels else None)
        if train.values.ndim == 3:
            kind = _reshape_with_channels(list(parts.values()), kind, options, str(train.path))
        return Contents(parts, notes=notes, sample_kind=kind)


def _value_rows(
    rows: ValueRows, columns: Columns, split: str, train: ValueRows | None
) -> pd.DataFrame:
    """Return one table's frame. `train` is the training table, if this is another."""
    groups, splits = columns.take_groups(), columns.take_splits(rows.label_columns, split)
    if not rows.label_columns and (label := _label_column(rows, columns, train)) is not None:
        rows.label_columns = [label]
        if label in rows.value_columns:  # it is one of their ends
            end = 0 if label == rows.value_columns[0] else -1
            columns.frame[label] = [class_name(value) for value in rows.values[:, end].tolist()]
            rows.values = rows.values[:, :-1] if end else rows.values[:, 1:]
            rows.value_columns.remove(label)
    labels = columns.take_labels(rows.label_columns)
    columns.take("values", rows.value_columns)
    if train and rows.values.shape[1:] != train.values.shape[1:]:
        raise ValueError(
            f"The rows of {rows.path} are not as long as those of {train.path}. Make them so."
        )
    frame = {"sample": list(rows.values), "label": labels, "split": splits}
    return pd.DataFrame(frame | groups | columns.other_columns(), dtype=object)


def _label_column(rows: ValueRows, columns: Columns, train: ValueRows | None) -> int | None:
    """Return the column that looks like labels, or None where the headings must decide."""
    candidates = columns.label_candidates()
    if any(LABEL_HEADING.fullmatch(columns.title(c)) for c in candidates):
        return None
    if train and not candidates and len(rows.value_columns) == len(train.value_columns):
        raise UnlabelledError
    if train and train.label_columns and train.heading == rows.heading:
        return train.label_columns[0]
    if len(likely := list(filter(columns.looks_like_classes, candidates))) > 1:
        if likely[0] != 0 or rows.values.dtype != np.uint8:
            return None
        warn(
            f"The labels of {rows.path} are taken from its first column, and not from "
            f"{listing([columns.title(c) or c + 1 for c in likely[1:]])}. To choose, state "
            f"{option('label_column')}."
        )
    repeating = [c for c in candidates if columns.frame[c].duplicated().any()]
    if likely or len(repeating) == 1:
        return (likely or repeating)[0]
    return rows.value_columns[rows.end_with_labels()]


def _reshape_with_channels(parts: list[Part], kind: str | None, options: Options, name: str) -> str:
    """Give rows whose headings name channels their axes, and return their kind of sample."""
    values = _values.joint_range([_values.value_range(part.samples, name) for part in parts])
    count, channels = parts[0].samples.shape[1:]
    is_square = math.isqrt(count) ** 2 == count and channels == 3 and values.can_be_pixels
    kind = kind or ("image" if is_square or len(options.image_size or ()) == 2 else "signal")
    sides = _values.shape_of_row(count, values, kind, options.image_size, name)[:-1]
    for part in parts:
        part.samples = part.samples.reshape(len(part.samples), *sides, -1)
    return kind


class Ucr(Layout):
    """The UCR archive's NAME_TRAIN.tsv and NAME_TEST.tsv, with a class and a signal in each row."""

    name = "ucr"

    def claims(self, path: Path, options: Options) -> bool:
        if options.label_column or options.group_column:
            return False
        if not _paths.holds_data_files(path, _UCR_FILES):
            return False
        table = cached_table(_paths.data_files(path, _UCR_FILES)[0])
        first = next(iter(sample_rows(table, options)), None)
        if first is None or any(len(r.cells) >= len(first.cells) for r in table.head if r < first):
            return False  # it has no samples, or a heading
        are_pixels = all(re.fullmatch(r"1?\d?\d|2[0-5]\d", cell) for cell in first.cells[1:])
        return not are_pixels

    def read(self, path: Path, options: Options) -> Contents:
        files = _paths.data_files(path, _UCR_FILES)
        if len({file.stem.rpartition("_")[0] for file in files}) != 1:
            raise ValueError(f"{path} holds no UCR data set, or several. Give each its own folder.")
        by_split = {split_in_name(file.stem): file for file in reversed(files)}  # .tsv before .txt
        contents, label_first = Contents({}, sample_kind="signal"), Options(label_column="first")
        for split, file in ({"train": path} if path.is_file() else by_split).items():
            rows = read_value_rows(cached_table(file), label_first, allow_nan=True)
            labels = Columns(file, None, rows.text, Options()).take_labels(rows.label_columns)
            contents.parts[str(split)] = Part(_fill_gaps(rows.values, file), labels)
            contents.notes.append(f"Rows for {split}: {file.name}, with the labels first.")
        return contents


def _fill_gaps(values: np.ndarray, file: Path) -> np.ndarray:
    """Replace the NaN with which the archive pads short signals and marks gaps."""
    gaps = np.isnan(values)
    rows = np.flatnonzero(gaps.any(axis=1) & ~gaps.all(axis=1))
    for row in rows:
        known = np.flatnonzero(~gaps[row])
        values[row] = np.interp(np.arange(values.shape[1]), known, values[row, known])
    if rows.size:
        warn(
            f"{rows.size} signal(s) in {file} hold NaN. Gaps are bridged by a line, and an end "
            "keeps its last value."
        )
    return values
