"""Where a table of file names starts, and which of its columns holds them."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from keras_capsules.data._contract import Options
from keras_capsules.data._names import MEDIA, SUFFIXES, class_name, listing, option, words
from keras_capsules.data.tables import _headings, _top_rows
from keras_capsules.data.tables._finding import Finder
from keras_capsules.data.tables._text import Row, Table, is_file_name, is_number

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
            _headings.stated_labels(self.table.path, self.heading, self.width, options)
        except ValueError:
            return False
        return True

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
        frame = frame[:-1] if _headings.ends_in_totals(self.table.path, frame) else frame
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
    table = Table(path)
    rows = [row for row in table.head if len(row.cells) > 1]
    if not rows:
        return None
    cells = _candidates(path, rows, options.file_column)
    finder, hits = _best_finder(path, cells, len(rows))
    if not _holds_values(rows[-1]):  # beside values, a file that is gone is only a remark
        hits = {c: hits[c] | set(filter(is_file_name, cells[c])) for c in cells}
    if not (most := max(map(len, hits.values()), default=0)):
        if not _holds_values(rows[-1]):
            finder.check_depth()
        if options.file_column is not None:
            raise ValueError(
                f"No cell in the column {options.file_column!r} of {path} names a file beside or "
                "below it. Check the column, or move the table to the files."
            )
        return None
    names = options.file_column, options.label_column, options.split_column, options.group_column
    stated = [name.casefold() for name in names if isinstance(name, str)]
    tried = [
        NamedFiles(table, finder, c, *_top_rows.laid_out(rows, c, hits[c], stated))
        for c in hits
        if 2 * len(hits[c]) > most
    ]
    return _likeliest(tried, hits)


def _best_finder(
    path: Path, cells: dict[int, set[str]], rows: int
) -> tuple[Finder, dict[int, set[str]]]:
    """With the cells that it knows. The folder around a table may be a large one, so the usual
    places come first. Text and MATLAB files are samples only where there are no others."""
    tried = []
    for finder in (Finder(path), Finder(path, tuple(s for s in SUFFIXES if s not in MEDIA))):
        for deep in (False, True):
            hits = {c: {cell for cell in cells[c] if finder.knows(cell, deep)} for c in cells}
            if 2 * max(map(len, hits.values()), default=0) >= rows:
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
        column = _headings.find(path, top.cells, "file_column", stated)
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
            not _headings.LABEL_HEADING.fullmatch(title or ""),
            any(map(is_file_name, named)),
            not _top_rows.FILE_WORDS.isdisjoint(words(title or "")),
            not _headings.is_counting([row.cell(files.column) for row in rows]),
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
