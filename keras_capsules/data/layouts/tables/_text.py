"""A table's first rows, which show how it is laid out, and its body, which pandas reads."""

from __future__ import annotations

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TextIO

from keras_capsules.data._sample_files import SUFFIXES

if TYPE_CHECKING:
    import pandas as pd

MAX_LINE = 2**24  # characters
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.I)
_FORMATTED = re.compile(r"[-+\N{MINUS SIGN}(]?\d{1,3}([\s.,']\d{3})*([.,]\d+)?[-)%]?")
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
    return cell.lower().endswith(SUFFIXES)


class Table:
    def __init__(self, path: Path) -> None:
        self.path = path
        lines: list[str] = []
        with self._opened() as file:
            filled = size = 0
            while filled < _HEAD_LINES and size < MAX_LINE and (line := file.readline(MAX_LINE)):
                if len(line) == MAX_LINE:
                    raise ValueError(
                        f"{path} has a line of over {MAX_LINE:,} characters. Store such samples "
                        "as arrays or as files of their own."
                    )
                lines.append(line)
                filled, size = filled + bool(re.search(r"\w", line)), size + len(line)
            parsed = {mark: list(self._records(lines, mark)) for mark in _SEPARATORS}
        heads = {mark: _rows(records) for mark, records in parsed.items()}
        self.separator = max(_SEPARATORS, key=lambda mark: _fit(mark, heads[mark]))
        self.head = heads[self.separator]
        self._widest = max(map(len, parsed[self.separator]), default=0)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[TextIO]:
        limit = csv.field_size_limit(MAX_LINE)
        try:
            with self.path.open(encoding="utf-8-sig") as file:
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


def _rows(records: list[list[str]]) -> list[Row]:
    rows = []
    for line, record in enumerate(records, start=1):
        cells = [cell.strip() for cell in record]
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
    wordy = sum(not is_number(cell) for cell in split[-1]) > 1  # spaces part only numbers
    padded = any(set(cell) & set("\t;|") or cell.strip(",") != cell for cell in split[-1])
    if mark == " " and (wordy or padded):
        return (False, False)
    return (True, mark != " ", freeing, 10 * equal >= 9 * len(rows))
