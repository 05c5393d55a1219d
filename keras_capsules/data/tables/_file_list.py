"""Tables of file names: which column holds them, where the rows start, and where the files lie."""

import functools
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from keras_capsules.data import tables
from keras_capsules.data._contract import Options
from keras_capsules.data._names import (
    IMAGE_SUFFIXES,
    MEDIA_SUFFIXES,
    SUFFIXES,
    class_name,
    is_junk,
    is_storage,
    listing,
    option,
    split_in_name,
    warn,
    words,
    words_without_splits,
)
from keras_capsules.data._paths import subfolders, suffix_of
from keras_capsules.data.formats import is_dicom
from keras_capsules.data.tables import Row, Table, _columns, is_file_name, is_number
from keras_capsules.data.tables._columns import Columns

_EXTRA_CELLS = 32  # a later row may list more labels
_MAX_NUMBERS = 8  # a row with more numbers holds a sample's values
_MAX_DEPTH = 6
_FILE_WORDS = {"file", "files", "filename", "filenames", "filepath", "filepaths", "path", "fname"}
_FILE_WORDS |= {"image", "images", "img", "imageid", "photo", "picture", "scan"}
_ANNOTATIONS = {"annotations", "annotation", "labels", "meta", "metadata", "csv", "csvs", "splits"}


class AmbiguousFileError(ValueError):
    """A cell fits several files."""


def is_annotation_folder(folder: Path) -> bool:
    return not _ANNOTATIONS.isdisjoint(words(folder.name))


def _casefold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _look_up(index: dict[str, list[str]], name: str, folders: str = "") -> list[str]:
    number = f"/{int(name)}" if name.isascii() and name.isdigit() and len(name) < 20 else "/"
    return index.get(folders + _casefold(name)) or index.get(folders + number, [])


class FileFinder:
    """Finds the file that a cell names, among those with these `suffixes`, or with none, any.

    Unless it is `strict`, a name that fits images of several formats takes the most common format.
    """

    def __init__(self, table: Path, suffixes: tuple[str, ...], strict: bool) -> None:
        self._table, self._root = table, table.parent
        self._suffixes, self._strict = suffixes, strict
        nearby = ["", table.stem, "images"]
        if is_annotation_folder(table.parent.resolve()):
            self._root = Path(os.path.normpath(table.parent / os.pardir))
            nearby += [os.pardir, os.path.join(os.pardir, "images")]
        self._nearby = [folder for folder in nearby if os.path.isdir(table.parent / folder)]
        self._folder_indices: dict[str, dict[str, list[str]]] = {}
        self._has_deeper_folders = False

    def check_depth(self) -> None:
        """Raise an error if files that were not found may lie too deep."""
        if self._has_deeper_folders:
            raise ValueError(
                f"Files that {self._table} names were not found. They are looked for at most six "
                "folder levels below it, and some folders lie deeper. Move the table nearer to the "
                "files, or put the folders before each name."
            )

    def exists(self, cell: str, deep: bool) -> bool:
        """Return whether a cell names a file near the table, or with `deep` anywhere below it."""
        try:
            return len(cell) < 1024 and "\0" not in cell and bool(self.find(cell, deep=deep))
        except AmbiguousFileError:
            return True

    def find(
        self, cell: str, split: str = "train", row: Sequence[str] = (), deep: bool = True
    ) -> str | None:
        """Return a cell's file. The split and the row's cells decide between files of one name."""
        path = re.sub(r"^(\d+)\.0$", r"\1", cell.replace("\\", "/"))
        if not os.path.basename(path):
            return None
        for folder in self._nearby + self._split_folders.get(split, []):
            if file := self._find_at(os.path.join(self._table.parent, folder, path)):
                return file
        parts = [part for part in path.split("/") if part not in ("", ".")]
        if re.match(r"/|[A-Za-z]:/|\.\./", path) or parts[:1] == [self._root.resolve().name]:
            for start in range(1, len(parts)):  # the path was written on another machine
                if file := self._find_at(os.path.join(self._root, *parts[start:])):
                    return file
        return self._find_anywhere(parts, split, row) if parts and deep else None

    def _keys(self, folder: str, name: str) -> Iterator[str]:
        """Yield the ways in which a table may name a file, if it is a sample."""
        key = _casefold(name)
        if not self._suffixes:
            yield key
        elif key.endswith(self._suffixes):
            yield key
            yield (stem := key.removesuffix(".gz").rpartition(".")[0])
            if stem.isascii() and stem.isdigit():  # spreadsheets drop leading zeros
                yield f"/{int(stem)}"
        elif not suffix_of(name)[1:2].isalpha() and is_dicom(os.path.join(folder, name)):
            yield key

    def _find_at(self, path: str) -> str | None:
        folder, name = os.path.split(os.path.normpath(path))
        if folder not in self._folder_indices:
            index = self._folder_indices[folder] = {}
            for entry in os.scandir(folder or ".") if os.path.isdir(folder or ".") else ():
                for key in self._keys(folder, entry.name) if not entry.is_dir() else ():
                    index.setdefault(key, []).append(os.path.join(folder, entry.name))
        files = _look_up(self._folder_indices[folder], name)
        return self._choose(files, name) if files else None

    def _choose(self, files: list[str], name: str) -> str:
        """Of files in one folder, prefer the same letter case, and then the most common format."""

        def rank(file: str) -> tuple[bool, int]:
            base = unicodedata.normalize("NFC", os.path.basename(file))
            formats = (k for k, suffix in enumerate(SUFFIXES) if base.lower().endswith(suffix))
            return not base.startswith(unicodedata.normalize("NFC", name)), next(formats, 0)

        if len(files) == 1:
            return files[0]
        if self._strict and len(set(map(suffix_of, files)) & set(IMAGE_SUFFIXES)) > 1:
            raise AmbiguousFileError(
                f"{self._table} names {name!r}, which may be {listing(sorted(files), 3)}. One may "
                "be a mask. Write each name with its suffix, or move the other files away."
            )
        return min(sorted(files), key=rank)

    @functools.cached_property
    def _split_folders(self) -> dict[str, list[str]]:
        folders: dict[str, list[str]] = {}
        for folder in subfolders(self._root):
            rest = words_without_splits(folder.name)
            is_plain = all(is_storage(word) and "mask" not in word for word in rest)
            if (split := split_in_name(folder.name)) and is_plain:
                folders.setdefault(split, []).append(os.path.relpath(folder, self._table.parent))
        return folders

    @functools.cached_property
    def _index(self) -> dict[str, list[str]]:
        """Each file under its name, and also with one or more of its folders before that."""
        index: dict[str, list[str]] = {}
        visited = set()
        for folder, inner, files in os.walk(self._root, followlinks=True):
            if (real := os.path.realpath(folder)) in visited:
                inner.clear()
                continue
            visited.add(real)
            above = [_casefold(name) + "/" for name in Path(folder).relative_to(self._root).parts]
            self._has_deeper_folders |= len(above) == _MAX_DEPTH and bool(inner)
            inner[:] = sorted(n for n in inner if not is_junk(n) and len(above) < _MAX_DEPTH)
            prefixes = ["".join(above[start:]) for start in range(len(above) + 1)]
            for name in (name for name in files if not is_junk(name)):
                for key in self._keys(folder, name):
                    for prefix in prefixes:
                        index.setdefault(prefix + key, []).append(os.path.join(folder, name))
        return index

    def _find_anywhere(self, parts: list[str], split: str, row: Sequence[str]) -> str | None:
        def folders(file: str) -> tuple[str, ...]:
            return Path(file).relative_to(self._root).parts[:-1]

        above = "".join(_casefold(part) + "/" for part in parts[:-1])
        hinted = (_look_up(self._index, parts[-1], f"{_casefold(c)}/{above}") for c in row if c)
        files = next(filter(None, hinted), None) or _look_up(self._index, parts[-1], above)
        if len(files) > 1:
            files = [f for f in files if split in map(split_in_name, folders(f))] or files
            files = [f for f in files if "mask" not in "/".join(folders(f)).lower()] or files
        if len({os.path.dirname(file) for file in files}) > 1:
            raise AmbiguousFileError(
                f"{self._table} names {'/'.join(parts)!r}, which may be {listing(files, 3)}. Put "
                "the folder before each name, or remove the copies."
            )
        return os.path.normpath(self._choose(files, parts[-1])) if files else None


class FileList:
    """A table whose `column` names files, such as the cells `names` in its first rows.

    `wanted` are the headings that the user has named.
    """

    def __init__(
        self, table: Table, finder: FileFinder, column: int, names: set[str], wanted: Sequence[str]
    ) -> None:
        self.table, self.path, self.finder = table, table.path, finder
        self.column, self.names = column, names
        self.heading, self.units, self.first = _find_start(table, column, names, wanted)
        self.width = len(self.heading or self.first.cells)

    def label_columns(self, options: Options) -> list[int]:
        return _columns.named_label_columns(self.path, self.heading, self.width, options)

    def columns(self, options: Options) -> Columns:
        columns = Columns(self.path, self.heading, self.frame, options)
        columns.take("files", [self.column])
        return columns

    def find_files(self, splits: Sequence[str], hints: Sequence[Sequence[str]]) -> list[str | None]:
        """Return each row's file. Its `hints` are cells that may name the file's folder."""
        return list(map(self.finder.find, self.frame[self.column], splits, hints))

    @functools.cached_property
    def frame(self) -> pd.DataFrame:
        """The rows as trimmed text, without blank ones, comments and repeated headings."""
        chunks = self.table.body(self.first, _EXTRA_CELLS)
        frame = pd.concat(chunk.dropna(axis=1, how="all") for chunk in chunks)
        width = max(self.width, frame.columns.max() + 1)
        frame = tables.as_trimmed_text(frame.reindex(columns=range(width)))
        filled = (frame != "").sum(axis=1)
        skipped = (filled == 0) | ((filled == 1) & frame[0].str.startswith("#"))
        if self.heading:
            skipped |= (frame.iloc[:, : self.width] == self.heading).all(axis=1)
        frame = tables.without_totals(self.path, frame[~skipped])
        too_long = (frame.iloc[:, self.width :] != "").any(axis=1)
        if self.heading and too_long.any():
            warn(
                f"{self.path}, line {too_long.idxmax()}: the row has more cells than the heading, "
                "and they are not used. Put quotation marks around a cell that holds the separator."
            )
        return frame

    def score(self) -> tuple[int, ...]:
        """Score the column. Row numbers and labels can match files such as 5.png by accident."""
        title = dict(enumerate(self.heading or ())).get(self.column)
        cells = [row.cell(self.column) for row in self.table.head if row.line >= self.first.line]
        return (
            title is None or not re.fullmatch(r"|unnamed.*|.*mask.*", title, re.I),
            not _columns.LABEL_HEADING.fullmatch(title or ""),
            any(map(is_file_name, self.names)),
            not _FILE_WORDS.isdisjoint(words(title or "")),
            not _columns.are_row_numbers(cells),
            len(self.names),
        )


def read_file_list(path: Path, options: Options) -> FileList | None:
    """Return a table as a list of files, or None if it names no files."""
    names = options.file_column, options.label_column, options.split_column, options.group_column
    wanted = tuple(name.casefold() for name in names if isinstance(name, str))
    return cached_file_list(path, options.file_column, wanted, options.layout is None)


@functools.cache  # which `layouts.read` empties
def cached_file_list(
    path: Path, file_column: str | None, wanted: tuple[str, ...], strict: bool
) -> FileList | None:
    table = tables.cached_table(path)
    if not (rows := [row for row in table.head if len(row.cells) > 1]):
        return None
    pieces = [piece for cell in rows[-1].cells for piece in cell.split()]
    numbers = [p for p in pieces if is_number(p) and class_name(p) not in ("0", "1")]
    has_values = len(numbers) > _MAX_NUMBERS
    cells = _possible_names(path, rows, file_column, has_values)
    finder, names = _best_finder(path, cells, len(rows), has_values, strict)
    if not has_values:  # beside values, the name of a missing file is only a remark
        names = {c: names[c] | set(filter(is_file_name, cells[c])) for c in cells}
    if not (most := max(map(len, names.values()), default=0)):
        if not has_values:
            finder.check_depth()
        if file_column is not None:
            raise ValueError(
                f"No cell in the column {file_column!r} of {path} names a file beside or below it. "
                "Check the column, or move the table to the files."
            )
        return None
    lists = (FileList(table, finder, c, x, wanted) for c, x in names.items() if 2 * len(x) > most)
    best, *others = sorted(lists, key=FileList.score, reverse=True)
    if others and best.score() == others[0].score():
        pair = [best.first.cell(best.column), best.first.cell(others[0].column)]
        if len({finder.find(cell) for cell in pair if finder.exists(cell, False)}) > 1:
            problem = f"Two columns of {path} name files, as in {listing(pair)}."
            if not is_file_name(pair[0]):
                raise ValueError(f"{problem} Choose with {option('file_column')}.")
            warn(f"{problem} The first is used: see {option('file_column')}.")
    return best


def _possible_names(
    path: Path, rows: list[Row], title: str | None, has_values: bool
) -> dict[int, set[str]]:
    """Return for each column the cells that could name files."""
    if title is not None:
        top = next((r for r in rows if title.casefold() in map(str.casefold, r.cells)), rows[0])
        column = _columns.find_column(path, top.cells, "file_column", title)
        return {column: {row.cell(column) for row in rows if row.line > top.line}}
    cells = {c: {row.cell(c) for row in rows} for c in range(max(len(row.cells) for row in rows))}
    if has_values:  # a pixel of 5 is not 5.png
        cells = {c: {cell for cell in cells[c] if not is_number(cell)} for c in cells}
    return {c: x for c, x in cells.items() if 8 * len(x) > len(rows) or any(map(is_file_name, x))}


def _best_finder(
    path: Path, cells: dict[int, set[str]], num_rows: int, has_values: bool, strict: bool
) -> tuple[FileFinder, dict[int, set[str]]]:
    """Return a finder for the table's kind of file, and the cells whose files it finds.

    The folder around a table may be large, so it looks nearby first. Text and MATLAB files are
    samples only where there are no others, and after those any file that a cell names exactly.
    """
    attempts = []
    kinds = [MEDIA_SUFFIXES, tuple(suffix for suffix in SUFFIXES if suffix not in MEDIA_SUFFIXES)]
    for suffixes in kinds if has_values else [*kinds, ()]:
        finder = FileFinder(path, suffixes, strict)
        for deep in (False, True):
            names = {c: {cell for cell in cells[c] if finder.exists(cell, deep)} for c in cells}
            if 2 * max(map(len, names.values()), default=0) >= num_rows:
                return finder, names
        attempts.append((finder, names))
        if any(names.values()):
            break
    return attempts[0]


def _find_start(
    table: Table, column: int, names: set[str], wanted: Sequence[str]
) -> tuple[list[str] | None, list[Row], Row]:
    """Return the heading, any row of units, and the first row of data.

    Above the first file that exists may be titles, a heading, units, and files that are gone.
    """
    rows = [row for row in table.head if len(row.cells) > 1]
    start = next(k for k, row in enumerate(rows) if row.cell(column) in names)
    above, below, patterns = rows[:start], rows[start:], set(map(_name_pattern, names))

    def recurring(row: Row) -> list[str]:
        others = [other for other in below if other.cells != row.cells]
        return [cell for c, cell in enumerate(row.cells) if any(o.cell(c) == cell for o in others)]

    def is_data(row: Row) -> bool:
        name = row.cell(column)
        return bool(name) and (_name_pattern(name) in patterns or any(recurring(row)))

    def signs_of_heading(row: Row) -> tuple[bool, ...]:
        titles, name = set(row.cells) - set(recurring(row)), words(row.cell(column))
        is_file = _name_pattern(row.cell(column)) in patterns or len(name) > 3
        return (
            any(title.casefold() in wanted for title in titles),
            not is_file and not {"id", "name", *_FILE_WORDS}.isdisjoint(name),
            any(map(_columns.is_label_heading, titles)),
            not is_data(row),
        )

    wide = [row for row in above if 2 * len(row.cells) > len(below[0].cells) and not _is_units(row)]
    heading = max(reversed(wide), key=signs_of_heading, default=None)
    if heading is None or not any(signs_of_heading(heading)):
        return None, [], next(filter(is_data, above), below[0])
    rest = rows[rows.index(heading) + 1 :]
    units = rest[:1] if rest[0] in above and (_is_units(rest[0]) or not is_data(rest[0])) else []
    return _columns.column_titles(heading, rest[len(units) :]), units, rest[len(units)]


def _name_pattern(cell: str) -> str:
    return re.sub(r"[0-9a-f]{8,}|\d+", "#", cell.lower())


def _is_units(row: Row) -> bool:
    return all(re.fullmatch(r"|-+|[(\[].*[)\]]", cell) for cell in row.cells)
