"""The rows and cells of a text file or a spreadsheet."""

from __future__ import annotations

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
from typing import TYPE_CHECKING, NamedTuple, TextIO

from keras_capsules.data._names import MEDIA, SUFFIXES, listing, split_in_name

if TYPE_CHECKING:
    import pandas as pd

MAX_LINE = 2**24  # characters
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.I)
_FORMATTED = re.compile(r"[-+(]?\d{1,3}([\s.,']\d{3})*([.,]\d+)?[-)%]?")
MINUS_SIGNS = str.maketrans(dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\uff0d", "-"))
_LISTED = re.compile(rf"([^\t,;|]*?(?:{'|'.join(map(re.escape, SUFFIXES))})) +(\w[^\t]*?)\s*", re.I)
_MOST_LISTED = 8  # words in a row that spaces part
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
    """A number, also as a spreadsheet may show it."""
    return is_number(cell) or (len(cell) < 17 and bool(_FORMATTED.fullmatch(cell)))


def is_file_name(cell: str) -> bool:
    return cell.lower().endswith(MEDIA)


class Table:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = as_text(path) if path.suffix.lower() == ".xlsx" else None
        lines = self._first_lines()
        if 10 * sum(bool(_LISTED.fullmatch(line[:512])) for line in lines) > 8 * len(
            [line for line in lines if line.strip()]
        ):
            with self._opened() as file:
                self._text = "".join(map(_with_tabs, file))
            lines = self._first_lines()
        with self._opened():
            parsed = {mark: list(self._records(lines, mark)) for mark in _SEPARATORS}
        heads = {mark: _rows(records) for mark, records in parsed.items()}
        self.separator = max(_SEPARATORS, key=lambda mark: _fit(mark, heads[mark]))
        self.head = heads[self.separator]
        self._widest = max(map(len, parsed[self.separator]), default=0)

    def _first_lines(self) -> list[str]:
        lines: list[str] = []
        with self._opened() as file:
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
    def _opened(self) -> Iterator[TextIO]:
        limit = csv.field_size_limit(MAX_LINE)
        try:
            held = None if self._text is None else io.StringIO(self._text)
            with held or self.path.open(encoding="utf-8-sig") as file:
                yield file
        except (UnicodeDecodeError, csv.Error) as error:
            raise ValueError(
                f'{self.path} is not CSV in UTF-8 ({error}). Save it as "CSV UTF-8".'
            ) from None
        finally:
            csv.field_size_limit(limit)

    @staticmethod
    def _records(lines: Iterable[str], mark: str) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=mark, skipinitialspace=True)

    def body(
        self, first: Row, spare: int, text: Sequence[int] | None = None
    ) -> Iterator[pd.DataFrame]:
        """Data frames from `first` on, indexed by line, with NaN in empty cells.

        Args:
            first: A row of `head`.
            spare: How many more cells than the head's a row may have.
            text: The columns to keep as text. By default all.
        """
        import pandas as pd

        width = self._widest + spare
        with self._opened() as file:
            for _ in itertools.islice(self._records(file, self.separator), first.line - 1):
                pass
            try:
                frames = pd.read_csv(
                    file,
                    sep=r"\s+" if self.separator == " " else self.separator,
                    names=range(width),
                    dtype=object if text is None else dict.fromkeys(text, object),
                    keep_default_na=False,
                    na_values=[""],
                    skip_blank_lines=False,
                    skipinitialspace=True,
                    chunksize=max(_CELLS_AT_ONCE // width, 64),
                    low_memory=False,
                )
                for frame in frames:
                    yield frame.set_axis(frame.index + first.line)
            except pd.errors.ParserError as error:
                words = re.sub(
                    r"(line|row) (\d+)",
                    lambda m: f"line {int(m[2]) + first.line - (m[1] == 'line')}",
                    str(error).rpartition("error: ")[2].strip(),
                )
                raise ValueError(
                    f"{self.path} is not a table throughout ({words}). Check that row's "
                    "separators and quotation marks."
                ) from None


@functools.cache
def table_at(path: Path) -> Table:
    """Each layout asks for it in turn. `layouts.read` empties the cache when it is done."""
    return Table(path)


def _with_tabs(line: str) -> str:
    """In a list, spaces part a file's name from its class, but may also lie within either."""
    if (found := _LISTED.fullmatch(line) if len(line) <= 512 else None) is None:
        return line if line.startswith("#") else "\t".join(line.split()) + "\n"
    rest = found[2].split()
    return "\t".join([found[1], *(rest if any(map(is_number, rest)) else [found[2]])]) + "\n"


def _trimmed(cell: str) -> str:
    cell = cell.strip()
    return plain if not cell.isascii() and is_value(plain := cell.translate(MINUS_SIGNS)) else cell


def _rows(records: list[list[str]]) -> list[Row]:
    rows = []
    for line, record in enumerate(records, start=1):
        cells = list(map(_trimmed, record))
        while cells and not cells[-1]:
            cells.pop()
        if cells and not (len(cells) == 1 and cells[0].startswith("#")):
            rows.append(Row(line, cells))
    return rows


def _fit(mark: str, rows: list[Row]) -> tuple[bool, ...]:
    """A good separator splits most rows, frees numbers or file names, and gives equal rows."""

    def is_free(cell: str) -> bool:
        return is_value(cell) or (is_file_name(cell) and not set(cell) & set("\t;|"))

    split = [row.cells for row in rows if len(row.cells) > 1]
    if 2 * len(split) < len(rows) or not split:
        return (False, mark == ",")
    freeing = 2 * sum(any(map(is_free, cells[:4] + cells[-2:])) for cells in split) >= len(split)
    equal = max(collections.Counter(map(len, split)).values())
    listed = equal == len(rows) and len(split[-1]) <= _MOST_LISTED
    wordy = sum(not is_number(cell) for cell in split[-1]) > 1 and not listed
    padded = any(set(cell) & set("\t;|") or cell.strip(",") != cell for cell in split[-1])
    if mark == " " and (wordy or padded):
        return (False, False)
    return (True, mark != " ", freeing, 10 * equal >= 9 * len(rows))


# Excel workbooks, as the CSV text that they would be saved as.

MAX_BYTES = 2**28  # unpacked


def as_text(path: Path) -> str:
    """Return the sheet with the most rows. Each row of a merged cell gets its value."""
    import openpyxl
    import pandas as pd

    try:
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to over {MAX_BYTES >> 20} MiB")
            merges = any(
                b"mergeCell" in archive.read(x) for x in archive.namelist() if "sheets/" in x
            )
            book = openpyxl.load_workbook(path, read_only=not merges, data_only=True)
            for sheet in book.worksheets if merges else ():
                for merged in list(sheet.merged_cells.ranges):
                    sheet.unmerge_cells(str(merged))
                    first, *below = (sheet.cell(*place) for place in merged.left)
                    for cell in below:
                        cell.value = first.value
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
        warnings.warn(f"Not used: the sheet(s) {listing(filled[1:])} of {path}", stacklevel=1)
    return sheets[filled[0]].to_csv(sep="\t", header=False, index=False) if filled else ""
