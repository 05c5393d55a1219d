"""Where a table of file names starts, which column holds them, and the files that they name."""

from __future__ import annotations

import functools
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from keras_capsules.data._contract import Options
from keras_capsules.data._names import (
    MEDIA,
    PICTURES,
    SUFFIXES,
    class_name,
    is_storage,
    is_stray,
    listing,
    option,
    split_in_name,
    words,
)
from keras_capsules.data._sample_files import subfolders, suffix_of
from keras_capsules.data.formats import is_dicom
from keras_capsules.data.tables import _columns
from keras_capsules.data.tables._text import Row, Table, is_file_name, is_number, table_at

if TYPE_CHECKING:
    import pandas as pd

_SPARE_CELLS = 32  # a later row may list more labels
_MOST_FACTS = 8  # a row with more numbers than this holds a sample's values


@dataclass
class NamedFiles:
    table: Table
    finder: Finder
    column: int
    heading: list[str] | None
    units: list[Row]
    first: Row

    @property
    def width(self) -> int:
        return len(self.heading or self.first.cells)

    def fits(self, options: Options) -> bool:
        """Whether it has the labels that the user has named."""
        try:
            _columns.stated_labels(self.table.path, self.heading, self.width, options)
        except ValueError:
            return False
        return True

    @functools.cached_property
    def frame(self) -> pd.DataFrame:
        """The rows as trimmed text, without blank ones, comments and repeated headings."""
        import pandas as pd

        frames = (f.dropna(axis=1, how="all") for f in self.table.body(self.first, _SPARE_CELLS))
        frame = pd.concat(frames)
        frame = frame.reindex(columns=range(max(self.width, frame.columns.max() + 1)))
        frame = frame.astype(object).fillna("").map(str.strip).astype(object)
        filled = (frame != "").sum(axis=1)
        skipped = (filled == 0) | ((filled == 1) & frame[0].str.startswith("#"))
        if self.heading:
            skipped |= (frame.iloc[:, : self.width] == self.heading).all(axis=1)
        frame = frame[~skipped]
        frame = frame[:-1] if _columns.ends_in_totals(self.table.path, frame) else frame
        beyond = (frame.iloc[:, self.width :] != "").any(axis=1)
        if self.heading and beyond.any():
            warnings.warn(
                f"{self.table.path}, line {beyond.idxmax()}: the row has more cells than the "
                "heading, and they are not used. Put quotation marks around a cell that holds the "
                "separator.",
                stacklevel=2,
            )
        return frame


def found_in(path: Path, options: Options) -> NamedFiles | None:
    """None if the table names no files."""
    names = options.file_column, options.label_column, options.split_column, options.group_column
    stated = tuple(name.casefold() for name in names if isinstance(name, str))
    return named_files(path, options.file_column, stated, options.layout is None)


@functools.cache  # which `layouts.read` empties
def named_files(
    path: Path, file_column: str | None, stated: tuple[str, ...], strict: bool
) -> NamedFiles | None:
    table = table_at(path)
    rows = [row for row in table.head if len(row.cells) > 1]
    if not rows:
        return None
    cells = _candidates(path, rows, file_column)
    finder, hits = _best_finder(path, cells, rows, strict)
    if not _holds_values(rows[-1]):  # beside values, a file that is gone is only a remark
        hits = {c: hits[c] | set(filter(is_file_name, cells[c])) for c in cells}
    if not (most := max(map(len, hits.values()), default=0)):
        if not _holds_values(rows[-1]):
            finder.check_depth()
        if file_column is not None:
            raise ValueError(
                f"No cell in the column {file_column!r} of {path} names a file beside or "
                "below it. Check the column, or move the table to the files."
            )
        return None
    tried = [
        NamedFiles(table, finder, c, *laid_out(rows, c, hits[c], stated))
        for c in hits
        if 2 * len(hits[c]) > most
    ]
    return _likeliest(tried, hits)


def _best_finder(
    path: Path, cells: dict[int, set[str]], rows: list[Row], strict: bool
) -> tuple[Finder, dict[int, set[str]]]:
    """With the cells that it knows. The folder around a table may be a large one, so the usual
    places come first. Text and MATLAB files are samples only where there are no others, and
    after those any file that a cell names exactly."""
    tried = []
    kinds = [
        MEDIA,
        tuple(s for s in SUFFIXES if s not in MEDIA),
        *[()] * (not _holds_values(rows[-1])),
    ]
    for finder in (Finder(path, suffixes, strict) for suffixes in kinds):
        for deep in (False, True):
            hits = {c: {cell for cell in cells[c] if finder.knows(cell, deep)} for c in cells}
            if 2 * max(map(len, hits.values()), default=0) >= len(rows):
                return finder, hits
        tried.append((finder, hits))
        if any(hits.values()):
            break
    return tried[0]


def _holds_values(row: Row) -> bool:
    pieces = [piece for cell in row.cells for piece in cell.split()]
    return sum(is_number(p) and class_name(p) not in ("0", "1") for p in pieces) > _MOST_FACTS


def _candidates(path: Path, rows: list[Row], stated: str | None) -> dict[int, set[str]]:
    """By column, the cells that could name files."""
    if stated is not None:
        top = next((r for r in rows if stated.casefold() in map(str.casefold, r.cells)), rows[0])
        column = _columns.find(path, top.cells, "file_column", stated)
        return {column: {row.cell(column) for row in rows if row.line > top.line}}
    columns = range(max(len(row.cells) for row in rows))
    cells = {c: {row.cell(c) for row in rows} for c in columns}
    if _holds_values(rows[-1]):  # a pixel of 5 is not 5.png
        cells = {c: {cell for cell in cells[c] if not is_number(cell)} for c in columns}
    varied = (
        c for c in columns if 8 * len(cells[c]) > len(rows) or any(map(is_file_name, cells[c]))
    )
    return {c: cells[c] for c in varied}


def _likeliest(tried: list[NamedFiles], hits: dict[int, set[str]]) -> NamedFiles:
    """Row numbers and labels can match files such as 5.png by accident."""

    def evidence(files: NamedFiles) -> tuple[int, ...]:
        title = dict(enumerate(files.heading or ())).get(files.column)
        rows = [row for row in files.table.head if row.line >= files.first.line]
        named = hits[files.column]
        return (
            title is None or not re.fullmatch(r"|unnamed.*|.*mask.*", title, re.I),
            not _columns.LABEL_HEADING.fullmatch(title or ""),
            any(map(is_file_name, named)),
            not FILE_WORDS.isdisjoint(words(title or "")),
            not _columns.is_counting([row.cell(files.column) for row in rows]),
            len(named),
        )

    best, *others = sorted(tried, key=evidence, reverse=True)
    if others and evidence(best) == evidence(others[0]):
        cells = [best.first.cell(best.column), best.first.cell(others[0].column)]
        if len({best.finder.knows(c, False) and best.finder.find(c) for c in cells} - {False}) > 1:
            doubt = f"Two columns of {best.table.path} name files, as in {listing(cells)}."
            if not is_file_name(cells[0]):
                raise ValueError(f"{doubt} Choose with {option('file_column')}.")
            warnings.warn(f"{doubt} The first is used: see {option('file_column')}.", stacklevel=2)
    return best


# Above the first file that exists may be titles, a heading, units, and files that are gone.

FILE_WORDS = {"file", "files", "filename", "filenames", "filepath", "filepaths", "path", "fname"}
FILE_WORDS |= {"image", "images", "img", "imageid", "photo", "picture", "scan"}


class Top(NamedTuple):
    heading: list[str] | None
    units: list[Row]
    first: Row  # of the data


def laid_out(rows: list[Row], column: int, named: set[str], stated: Sequence[str]) -> Top:
    """`named` are the cells of `column` that name files, and `stated` the user's headings."""
    found = next(k for k, row in enumerate(rows) if row.cell(column) in named)
    above, below, patterns = rows[:found], rows[found:], set(map(_pattern, named))

    def recurring(row: Row) -> list[str]:
        others = [other for other in below if other.cells != row.cells]
        return [cell for c, cell in enumerate(row.cells) if any(o.cell(c) == cell for o in others)]

    def is_data(row: Row) -> bool:
        name = row.cell(column)
        return bool(name) and (_pattern(name) in patterns or any(recurring(row)))

    def signs_of_heading(row: Row) -> tuple[bool, ...]:
        titles, name = set(row.cells) - set(recurring(row)), words(row.cell(column))
        filelike = _pattern(row.cell(column)) in patterns or len(name) > 3
        return (
            any(title.casefold() in stated for title in titles),
            not filelike and not {"id", "name", *FILE_WORDS}.isdisjoint(name),
            any(len(title) > 1 and _columns.LABEL_HEADING.fullmatch(title) for title in titles),
            not is_data(row),
        )

    wide = [row for row in above if 2 * len(row.cells) > len(below[0].cells) and not _is_units(row)]
    heading = max(reversed(wide), key=signs_of_heading, default=None)
    if heading is None or not any(signs_of_heading(heading)):
        return Top(None, [], next(filter(is_data, above), below[0]))
    rest = rows[rows.index(heading) + 1 :]
    units = rest[:1] if rest[0] in above and (_is_units(rest[0]) or not is_data(rest[0])) else []
    return Top(_columns.titles(heading, rest[len(units) :]), units, rest[len(units)])


def _pattern(cell: str) -> str:
    return re.sub(r"[0-9a-f]{8,}|\d+", "#", cell.lower())


def _is_units(row: Row) -> bool:
    return all(re.fullmatch(r"|-+|[(\[].*[)\]]", cell) for cell in row.cells)


# From a cell to the file that it names.

_DEEPEST = 6
_ANNOTATIONS = {"annotations", "annotation", "labels", "meta", "metadata", "csv", "csvs", "splits"}


def holds_only_tables(folder: Path) -> bool:
    return not _ANNOTATIONS.isdisjoint(words(folder.name))


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _keys(folder: str, name: str, suffixes: tuple[str, ...]) -> Iterator[str]:
    """The ways to write a file's name, if it is a sample's. Without `suffixes`, any is."""
    folded = _fold(name)
    if not suffixes:
        yield folded
    elif folded.endswith(suffixes):
        yield folded
        yield (stem := folded.removesuffix(".gz").rpartition(".")[0])
        if stem.isascii() and stem.isdigit():  # spreadsheets drop leading zeros
            yield f"/{int(stem)}"
    elif not suffix_of(name)[1:2].isalpha() and is_dicom(os.path.join(folder, name)):
        yield folded


class Finder:
    def __init__(self, table: Path, suffixes: tuple[str, ...], strict: bool) -> None:
        """Unless `strict`, a name that fits pictures of several formats takes the usual one."""
        self._strict = strict
        self._table, self._root, self._suffixes = table, table.parent, suffixes
        self._is_cut_short = False
        self._usual = ["", table.stem, "images"]
        if holds_only_tables(table.parent.resolve()):
            self._root = Path(os.path.normpath(table.parent / os.pardir))
            self._usual += [os.pardir, os.path.join(os.pardir, "images")]
        self._usual = [folder for folder in self._usual if os.path.isdir(table.parent / folder)]
        self._listings: dict[str, dict[str, list[str]]] = {}

    def check_depth(self) -> None:
        """For when files were not found."""
        if self._is_cut_short:
            raise ValueError(
                f"Files that {self._table} names were not found. They are looked for at most six "
                "folder levels below it, and some folders lie deeper. Move the table nearer to the "
                "files, or put the folders before each name."
            )

    def knows(self, cell: str, deep: bool) -> bool:
        """Whether a cell names a file in a usual place, or with `deep` anywhere below the table."""
        try:
            return (
                len(cell) < 1024 and "\0" not in cell and bool(self.find(cell, "train", (), deep))
            )
        except AmbiguousFileError:
            return True

    def find(
        self, cell: str, split: str = "train", row: Sequence[str] = (), deep: bool = True
    ) -> str | None:
        """The split and the row's other cells settle between files of one name."""
        path = re.sub(r"^(\d+)\.0$", r"\1", cell.replace("\\", "/"))
        if not os.path.basename(path):
            return None
        for folder in self._usual + self._split_folders.get(split, []):
            if found := self._in(os.path.join(self._table.parent, folder, path)):
                return found
        parts = [part for part in path.split("/") if part not in ("", ".")]
        if re.match(r"/|[A-Za-z]:/|\.\./", path) or parts[:1] == [self._root.resolve().name]:
            for start in range(1, len(parts)):  # written somewhere else
                if found := self._in(os.path.join(self._root, *parts[start:])):
                    return found
        return self._anywhere(parts, split, row) if parts and deep else None

    def _in(self, path: str) -> str | None:
        folder, name = os.path.split(os.path.normpath(path))
        if folder not in self._listings:
            known = self._listings[folder] = {}
            for entry in os.scandir(folder or ".") if os.path.isdir(folder or ".") else ():
                for key in _keys(folder, entry.name, self._suffixes) if not entry.is_dir() else ():
                    known.setdefault(key, []).append(os.path.join(folder, entry.name))
        found = self._lookup(self._listings[folder], name)
        return self._best(found, name) if found else None

    def _best(self, paths: list[str], name: str) -> str:
        """Of files in one folder: the one in the same letter case, and then the usual format."""

        def rank(path: str) -> tuple[bool, int]:
            own = unicodedata.normalize("NFC", os.path.basename(path))
            endings = (k for k, suffix in enumerate(SUFFIXES) if own.lower().endswith(suffix))
            return not own.startswith(unicodedata.normalize("NFC", name)), next(endings, 0)

        if len(paths) == 1:
            return paths[0]
        if self._strict and len({suffix_of(path) for path in paths} & set(PICTURES)) > 1:
            raise AmbiguousFileError(
                f"{self._table} names {name!r}, which may be {listing(sorted(paths), 3)}. One may "
                "be a mask. Write each name with its suffix, or move the other files away."
            )
        return min(sorted(paths), key=rank)

    @staticmethod
    def _lookup(known: dict[str, list[str]], name: str, above: str = "") -> list[str]:
        number = f"/{int(name)}" if name.isascii() and name.isdigit() and len(name) < 20 else "/"
        return known.get(above + _fold(name)) or known.get(above + number, [])

    @functools.cached_property
    def _split_folders(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for folder in subfolders(self._root):
            rest = [word for word in words(folder.name) if not split_in_name(word)]
            plain = all(is_storage(word) and "mask" not in word for word in rest)
            if (split := split_in_name(folder.name)) and plain:
                found.setdefault(split, []).append(os.path.relpath(folder, self._table.parent))
        return found

    @functools.cached_property
    def _everything(self) -> dict[str, list[str]]:
        """Each file by its name, after none, one or more of its folders' names."""
        known: dict[str, list[str]] = {}
        seen = set()
        for folder, inner, files in os.walk(self._root, followlinks=True):
            above = [_fold(name) + "/" for name in Path(folder).relative_to(self._root).parts]
            again = (real := os.path.realpath(folder)) in seen
            seen.add(real)
            self._is_cut_short |= len(above) == _DEEPEST and bool(inner)
            inner[:] = (
                []
                if again or len(above) == _DEEPEST
                else sorted(n for n in inner if not is_stray(n))
            )
            ways = ["".join(above[start:]) for start in range(len(above) + 1)]
            for name in () if again else (n for n in files if not is_stray(n)):
                for key in _keys(folder, name, self._suffixes):
                    for way in ways:
                        known.setdefault(way + key, []).append(os.path.join(folder, name))
        return known

    def _anywhere(self, parts: list[str], split: str, row: Sequence[str]) -> str | None:
        above = "".join(_fold(part) + "/" for part in parts[:-1])
        hinted = (
            self._lookup(self._everything, parts[-1], f"{_fold(c)}/{above}") for c in row if c
        )
        found = next(filter(None, hinted), None) or self._lookup(self._everything, parts[-1], above)

        def folders(path: str) -> tuple[str, ...]:
            return Path(path).relative_to(self._root).parts[:-1]

        for keep in (
            lambda names: split in map(split_in_name, names),
            lambda names: not any("mask" in name.lower() for name in names),
        ):
            if len(found) > 1:
                found = [path for path in found if keep(folders(path))] or found
        if len({os.path.dirname(path) for path in found}) > 1:
            raise AmbiguousFileError(
                f"{self._table} names {'/'.join(parts)!r}, which may be {listing(found, 3)}. Put "
                "the folder before each name, or remove the copies."
            )
        return os.path.normpath(self._best(found, parts[-1])) if found else None


class AmbiguousFileError(ValueError):
    pass
