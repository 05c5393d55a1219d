"""The rows and cells of a text file or a spreadsheet. The modules here find out what they mean."""

import collections
import contextlib
import csv
import functools
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

import pandas as pd

from keras_capsules.data._names import MEDIA_SUFFIXES, SUFFIXES, listing, split_in_name, warn

MAX_LINE = 2**24  # characters
MINUS_SIGNS = str.maketrans(dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\uff0d", "-"))

_MAX_WORKBOOK_BYTES = 2**28  # unpacked
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.I)
_FORMATTED_NUMBER = re.compile(r"[-+(]?\d{1,3}([\s.,']\d{3})*([.,]\d+)?[-)%]?")
_SUFFIX = "|".join(map(re.escape, SUFFIXES))
_FILE_AND_CLASS = re.compile(rf"([^\t,;|]*?(?:{_SUFFIX})) +(\w[^\t]*?)\s*", re.I)
_TOTALS = re.compile(r"((grand )?totals?|sum|mean|average):?", re.I)
_MAX_WORDS = 8  # in a row whose cells are separated by spaces
_SEPARATORS = "\t;,| "  # among equals, the first is taken
_HEAD_LINES = 60
_CELLS_AT_ONCE = 2**22


class Row(NamedTuple):
    line: int
    cells: list[str]  # trimmed, and without empty ones at the end

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def is_value(cell: str) -> bool:
    """Return whether a cell is a number, also as a spreadsheet may show it."""
    return is_number(cell) or (len(cell) < 17 and bool(_FORMATTED_NUMBER.fullmatch(cell)))


def is_file_name(cell: str) -> bool:
    return cell.lower().endswith(MEDIA_SUFFIXES)


class Table:
    """A table whose first rows, its `head`, are read at once. `body` parses all of it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = _workbook_as_text(path) if path.suffix.lower() == ".xlsx" else None
        lines = self._first_lines()
        listed = sum(bool(_FILE_AND_CLASS.fullmatch(line[:512])) for line in lines)
        if 10 * listed > 8 * sum(bool(line.strip()) for line in lines):
            with self._open() as file:
                self._text = "".join(map(_with_tabs, file))
            lines = self._first_lines()
        with self._open():
            parsed = {mark: list(_records(lines, mark)) for mark in _SEPARATORS}
        heads = {mark: _filled_rows(records) for mark, records in parsed.items()}
        self.separator = max(_SEPARATORS, key=lambda mark: _separator_score(mark, heads[mark]))
        self.head = heads[self.separator]
        self._max_width = max(map(len, parsed[self.separator]), default=0)

    def _first_lines(self) -> list[str]:
        lines: list[str] = []
        with self._open() as file:
            filled = size = 0
            while filled < _HEAD_LINES and size < MAX_LINE and (line := file.readline(MAX_LINE)):
                if len(line) == MAX_LINE:
                    raise ValueError(
                        f"{self.path} has a line of over {MAX_LINE:,} characters. Store such "
                        "samples as arrays or as files of their own."
                    )
                lines.append(line)
                filled, size = filled + bool(re.search(r"\w", line)), size + len(line)
        return lines

    @contextlib.contextmanager
    def _open(self) -> Iterator[TextIO]:
        limit = csv.field_size_limit(MAX_LINE)
        try:
            text = None if self._text is None else io.StringIO(self._text)
            with text or self.path.open(encoding="utf-8-sig") as file:
                yield file
        except (UnicodeDecodeError, csv.Error) as error:
            raise ValueError(
                f'{self.path} is not CSV in UTF-8 ({error}). Save it as "CSV UTF-8".'
            ) from None
        finally:
            csv.field_size_limit(limit)

    def body(
        self, first: Row, extra_cells: int, text_columns: Sequence[int] | None = None
    ) -> Iterator[pd.DataFrame]:
        """Yield the rows in chunks, indexed by line, with NaN in empty cells.

        Args:
            first: The row of `head` to start at.
            extra_cells: How many more cells than the head's a row may have.
            text_columns: The columns to keep as text. By default all.
        """
        width = self._max_width + extra_cells
        with self._open() as file:
            for _ in itertools.islice(_records(file, self.separator), first.line - 1):
                pass
            try:
                chunks = pd.read_csv(
                    file,
                    sep=r"\s+" if self.separator == " " else self.separator,
                    names=range(width),
                    dtype=object if text_columns is None else dict.fromkeys(text_columns, object),
                    keep_default_na=False,
                    na_values=[""],
                    skip_blank_lines=False,
                    skipinitialspace=True,
                    chunksize=max(_CELLS_AT_ONCE // width, 64),
                    low_memory=False,
                )
                yield from (chunk.set_axis(chunk.index + first.line) for chunk in chunks)
            except pd.errors.ParserError as error:
                reason = re.sub(
                    r"(line|row) (\d+)",
                    lambda m: f"line {int(m[2]) + first.line - (m[1] == 'line')}",
                    str(error).rpartition("error: ")[2].strip(),
                )
                raise ValueError(
                    f"{self.path} is not a table throughout ({reason}). Check that row's "
                    "separators and quotation marks."
                ) from None


# Each layout looks at a table in turn. `layouts.read` empties this cache when it is done.
cached_table = functools.cache(Table)


def as_trimmed_text(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.astype(object).fillna("").map(str.strip).astype(object)


def without_totals(path: Path, frame: pd.DataFrame) -> pd.DataFrame:
    """Drop the last row of a frame of text if it is a spreadsheet's summary."""
    for _, cells in frame.items() if len(frame) else ():
        if _TOTALS.fullmatch(last := cells.iloc[-1]) and (cells == last).sum() == 1:
            warn(f"Not used, as it holds totals: {path}, line {frame.index[-1]}")
            return frame[:-1]
    return frame


def refuse_rows(path: Path, is_wrong: pd.Series, problem: str) -> None:
    """Raise an error that names the first wrong row. `is_wrong` is indexed by line."""
    if is_wrong.any():
        raise ValueError(f"{path}, line {is_wrong.idxmax()}: {problem}")


def _records(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _with_tabs(line: str) -> str:
    """Put tabs between the cells of a list, in which a file's name and a class may hold spaces."""
    if len(line) > 512 or not (match := _FILE_AND_CLASS.fullmatch(line)):
        return line if line.startswith("#") else "\t".join(line.split()) + "\n"
    rest = match[2].split()
    return "\t".join([match[1], *(rest if any(map(is_number, rest)) else [match[2]])]) + "\n"


def _trimmed(cell: str) -> str:
    cell = cell.strip()
    return plain if not cell.isascii() and is_value(plain := cell.translate(MINUS_SIGNS)) else cell


def _filled_rows(records: list[list[str]]) -> list[Row]:
    rows = []
    for line, record in enumerate(records, start=1):
        cells = list(map(_trimmed, record))
        while cells and not cells[-1]:
            cells.pop()
        if cells and not (len(cells) == 1 and cells[0].startswith("#")):
            rows.append(Row(line, cells))
    return rows


def _separator_score(mark: str, rows: list[Row]) -> tuple[bool, ...]:
    """Score a separator. A good one splits most rows, into equally many cells that make sense."""

    def makes_sense(cell: str) -> bool:
        return is_value(cell) or (is_file_name(cell) and not set(cell) & set("\t;|"))

    split = [row.cells for row in rows if len(row.cells) > 1]
    if 2 * len(split) < len(rows) or not split:
        return (False, mark == ",")
    sensible = sum(any(map(makes_sense, cells[:4] + cells[-2:])) for cells in split)
    equal = max(collections.Counter(map(len, split)).values())
    is_list = equal == len(rows) and len(split[-1]) <= _MAX_WORDS
    is_prose = sum(not is_number(cell) for cell in split[-1]) > 1 and not is_list
    is_padding = any(set(cell) & set("\t;|") or cell.strip(",") != cell for cell in split[-1])
    if mark == " " and (is_prose or is_padding):
        return (False, False)
    return (True, mark != " ", 2 * sensible >= len(split), 10 * equal >= 9 * len(rows))


def _workbook_as_text(path: Path) -> str:
    """Return the sheet with the most rows. Each row of a merged cell gets its value."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
            if sum(member.file_size for member in archive.infolist()) > _MAX_WORKBOOK_BYTES:
                raise ValueError(f"it unpacks to over {_MAX_WORKBOOK_BYTES >> 20} MiB")
            sources = (archive.read(name) for name in archive.namelist() if "sheets/" in name)
            has_merges = any(b"mergeCell" in source for source in sources)
            book = openpyxl.load_workbook(path, read_only=not has_merges, data_only=True)
            for sheet in book.worksheets if has_merges else ():
                for merged in list(sheet.merged_cells.ranges):
                    sheet.unmerge_cells(str(merged))
                    for row, column in merged.left[1:]:
                        sheet.cell(row, column).value = sheet.cell(*merged.left[0]).value
            with contextlib.closing(book):
                sheets = pd.read_excel(
                    book, None, header=None, dtype=object, na_filter=False, engine="openpyxl"
                )
    except Exception as error:  # the library raises whatever its parser meets
        raise ValueError(f'{path} cannot be read ({error}). Save it as "CSV UTF-8".') from None
    filled = sorted((name for name in sheets if len(sheets[name])), key=lambda n: -len(sheets[n]))
    if len(filled) > 1 and any(map(split_in_name, filled)):
        raise ValueError(
            f"{path} has the sheets {listing(filled)}. Save each split's as a file of its own."
        )
    if filled[1:]:
        warn(f"Not used: the sheet(s) {listing(filled[1:])} of {path}")
    return sheets[filled[0]].to_csv(sep="\t", header=False, index=False) if filled else ""
