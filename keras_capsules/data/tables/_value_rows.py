"""Tables of numbers, which hold a sample in each row or one recording in all."""

import collections
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from keras_capsules.data import tables
from keras_capsules.data._contract import Options
from keras_capsules.data._names import class_name, group_rank, option, warn
from keras_capsules.data._values import value_range
from keras_capsules.data.tables import MINUS_SIGNS, Row, Table, _columns, is_number, is_value
from keras_capsules.data.tables._columns import LABEL_HEADING, is_label_heading

_MIN_VALUES = 9
_FEW_CLASSES = 50


@dataclass
class ValueRows:
    """A table with a sample in each row."""

    path: Path
    heading: list[str] | None
    value_columns: list[int]
    values: np.ndarray  # (rows, values), or (rows, values, channels)
    text: pd.DataFrame  # the other columns
    label_columns: list[int]  # as far as they are known

    @property
    def holds_pixels(self) -> bool:
        title = self.heading[self.value_columns[0]] if self.heading else ""
        return title.lower().startswith(("pixel", "px"))

    def end_with_labels(self) -> int:
        """Return 0 or -1, for the end of the values that looks more like classes."""
        values, first, last = self.values, 0, 0
        if values.ndim == 2 and not self.holds_pixels and len(self.value_columns) > 1:
            inner = value_range(values[:, 1:-1], str(self.path))
            first = _class_score(values[:, 0], values[:, 1], inner.low, inner.high)
            last = _class_score(values[:, -1], values[:, -2], inner.low, inner.high)
        remedy = f"state {option('label_column')} as first or last, or add a heading `label`."
        if not (first or last):
            raise _columns.UnlabelledError(
                f"{self.path} has no label column: neither end holds a few whole numbers. Add one, "
                f"{remedy}"
            )
        if first == last:
            problem = f"Both end columns of {self.path} look like classes."
            count = values.shape[1] - 1
            if count not in (c * math.isqrt(count // c) ** 2 for c in (1, 3)):
                raise ValueError(f"{problem} To choose, {remedy}")
            warn(f"{problem} The first is used, as is usual for images. Else {remedy}")
        return 0 if first >= last else -1


def _class_score(column: np.ndarray, neighbour: np.ndarray, low: float, high: float) -> int:
    """Count the signs that a column holds classes, or return 0 if it cannot."""
    values, counts = np.unique(column.astype("float64"), return_counts=True)
    if (values != np.round(values)).any() or not 2 <= len(values) <= max(len(column) * 0.7, 2):
        return 0
    signs = (
        len(values) <= _FEW_CLASSES,
        values[-1] - values[0] == len(values) - 1,
        max(low - values[0], values[-1] - high) > (high - low) / 10,
        counts.max() < 0.9 * len(column),
        not 0.5 <= len(np.unique(neighbour)) / len(values) <= 2,
    )
    return 1 + sum(map(bool, signs))


def _numbers_in_cell(cell: str) -> list[str]:
    """Return the numbers of a cell that holds a whole sample, and otherwise none."""
    if len(cell) < 2 * _MIN_VALUES - 1:
        return []
    text = cell if cell.isascii() else cell.translate(MINUS_SIGNS)
    pieces = re.sub(r"[\[\],;]", " ", text).split()
    return pieces if sum(map(is_number, pieces[:_MIN_VALUES])) == _MIN_VALUES else []


def _holds_sample(row: Row) -> bool:
    count = sum(map(is_value, row.cells))
    return count >= _MIN_VALUES or any(map(_numbers_in_cell, row.cells[:20]))


def _could_be_value(cell: str) -> bool:
    return is_value(cell) or bool(_columns.MISSING.fullmatch(cell))


def _is_metadata(title: str) -> bool:
    """Return whether a title heads labels, row numbers or groups. `y` may be a channel."""
    is_index = bool(_columns.INDEX_HEADING.fullmatch(title))
    return is_label_heading(title) or is_index or group_rank(title) is not None


def sample_rows(table: Table, options: Options) -> list[Row]:
    """Return the rows of the table's head that hold samples. A heading may be numbers too."""
    rows = [row for row in table.head if _holds_sample(row)]
    below = [row for row in rows if row.cells != rows[0].cells]
    return rows[1:] if below and _is_heading(rows[0], below, options) else rows


def _is_heading(row: Row, below: Sequence[Row], options: Options) -> bool:
    def rises(cells: Sequence[str]) -> bool:
        numbers = [float(cell.replace(",", ".")) for cell in cells[1:-1] if is_number(cell)]
        return len(numbers) >= _MIN_VALUES - 2 and bool((np.diff(numbers) > 0).all())

    def is_title(column: int, cell: str) -> bool:
        is_label = is_label_heading(cell) and not cell[-1].isdigit()
        is_unique = all(other.cell(column) != cell for other in below)
        return is_unique and (is_label or cell == options.label_column)

    has_title = any(is_title(c, cell) for c, cell in enumerate(row.cells) if not is_number(cell))
    return has_title or (rises(row.cells) and not any(rises(other.cells) for other in below))


def _find_heading(table: Table, first: Row) -> list[str] | None:
    """Return the titles of the full row above the values that has the most distinct cells."""

    def score(row: Row) -> tuple[int, ...]:
        return len(set(row.cells)), any(map(LABEL_HEADING.fullmatch, row.cells)), -row.line

    width, start = len(first.cells) - (len(first.cells) > _MIN_VALUES), table.head.index(first)
    above = [row for row in table.head[:start] if len(row.cells) >= width]
    return _columns.column_titles(max(above, key=score), table.head[start:]) if above else None


def _channel_columns(
    heading: list[str] | None, rows: list[Row], width: int, taken: set[int]
) -> list[list[int]]:
    """Return the columns of values for each channel. The columns in `taken` have other roles."""
    columns, top = [c for c in range(width) if c not in taken], rows[:20]
    if heading is not None:
        columns = [c for c in columns if not _is_metadata(heading[c]) and heading[c].lower() != "y"]
    numeric = [c for c in columns if 2 * sum(_could_be_value(r.cell(c)) for r in top) > len(top)]
    if heading is None:
        if 0 in numeric and _columns.are_row_numbers([row.cell(0) for row in rows]):
            numeric.remove(0)
        if len(numeric) < _MIN_VALUES:
            return [numeric]
        # A column amid the values is one of them, whatever its first cells hold.
        inner = range(numeric[_MIN_VALUES // 2], numeric[-_MIN_VALUES // 2])
        return [sorted({*numeric, *inner} - taken)]
    patterns = [re.sub(r"-?\d+([.,]\d+)?(e[-+]\d+)?", "#", title.lower()) for title in heading]
    known, families = {patterns[c] for c in numeric}, collections.defaultdict(list)
    for column in columns:  # odd cells are named later, and must not cost their column
        if patterns[column] in known:
            families[patterns[column]].append(column)
    channels = [family for family in families.values() if len(family) >= _MIN_VALUES]
    if not channels or 2 * sum(map(len, channels)) < len(numeric):
        return [numeric]
    for channel in channels:  # pixel2 comes before pixel10, wherever it stands
        if all(re.fullmatch(r"[^\d.-]*\d+\D*", heading[c]) for c in channel):
            channel.sort(key=lambda c: int(re.sub(r"\D", "", heading[c])))
    if len(set(map(len, channels))) == 1:
        return channels
    return [sorted(column for channel in channels for column in channel)]


def read_value_rows(table: Table, options: Options, *, allow_nan: bool = False) -> ValueRows:
    path, rows = table.path, sample_rows(table, options)
    if not rows:
        raise ValueError(
            f"{path} holds neither image file names with labels, nor rows of a label and at "
            f"least {_MIN_VALUES} values. If it names files, put it beside or above them."
        )
    heading = _find_heading(table, first := rows[0])
    width = len(heading or ()) or statistics.mode(len(row.cells) for row in rows)
    label_columns = _columns.named_label_columns(path, heading, width, options)
    taken = set(label_columns) | {
        _columns.find_column(path, heading, argument, name)
        for argument in ("split_column", "group_column")
        if (name := getattr(options, argument)) not in (None, "none")
    }
    packed = [c for c, cell in enumerate(first.cells[:20]) if _numbers_in_cell(cell)][:1]
    channels = [packed] if packed else _channel_columns(heading, rows, width, taken)
    columns = [column for channel in channels for column in channel]
    if not packed and len(columns) < _MIN_VALUES - 1:
        raise ValueError(f"{path} has fewer than {_MIN_VALUES} columns of values. Check its rows.")
    others = sorted(set(range(width)) - set(columns))
    commas = _has_decimal_commas(rows, columns[:200])

    arrays, texts = [], []
    for chunk in table.body(first, 1, others + packed):
        frame = _data_rows(chunk, heading, columns[-1])
        too_long = frame.iloc[:, width:].notna().any(axis=1)
        tables.refuse_rows(path, too_long, f"it has more than {width} cells. Remove the others.")
        if packed:
            count = len(_numbers_in_cell(first.cell(packed[0])))
            arrays.append(_compact(_unpack_cells(path, frame[packed[0]], count)))
        else:
            arrays.append(_compact(_parse_numbers(path, frame[columns], commas, allow_nan)))
        texts.append(tables.as_trimmed_text(frame[others]))
    text = tables.without_totals(path, pd.concat(texts))
    values = np.concatenate(arrays)[: len(text)]
    if len(channels) > 1:
        values = values.reshape(len(values), len(channels), -1).swapaxes(1, 2)
    return ValueRows(path, heading, columns, values, text, label_columns)


def _has_decimal_commas(rows: Sequence[Row], columns: Sequence[int]) -> bool:
    """Return whether commas mark decimals, and could not as well mark thousands."""
    cells = [row.cell(column) for row in rows for column in columns]
    thousands = all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in cells if "," in cell)
    return not thousands and not any(cell.rfind(".") > cell.rfind(",") for cell in cells)


def _data_rows(frame: pd.DataFrame, heading: list[str] | None, last: int) -> pd.DataFrame:
    """Drop blank rows, comments and repeated headings."""
    start = frame[0].astype(str).str.strip()
    filled = frame.notna().sum(axis=1)
    skipped = (filled == 0) | ((filled == 1) & (start.str.startswith("#") | (start == "")))
    if heading and heading[0]:
        ends_in_title = frame[last].astype(str).map(class_name) == class_name(heading[last])
        skipped |= (start == heading[0]) & ends_in_title
    return frame[~skipped] if skipped.any() else frame


def _parse_numbers(path: Path, frame: pd.DataFrame, commas: bool, allow_nan: bool) -> np.ndarray:
    problem = "a value is missing. The file may be truncated; complete or remove the row."
    tables.refuse_rows(path, frame.isna().any(axis=1), problem)
    parsed = np.array([dtype.kind in "iuf" for dtype in frame.dtypes], bool)
    values = np.empty(frame.shape, "float32")
    values[:, parsed] = frame.loc[:, parsed].to_numpy("float32")
    if not parsed.all():
        cells = pd.Series(frame.loc[:, ~parsed].to_numpy().ravel()).astype(str).str.strip()
        numbers = _to_numeric(cells, commas)
        if (wrong := numbers.isna() & ~(cells.str.lower().eq("nan") & allow_nan)).any():
            line = frame.index[wrong.idxmax() // (~parsed).sum()]
            raise ValueError(
                f"{path}, line {line}: the value {cells[wrong.idxmax()]!r} is no plain number. "
                "Write it as in 1234.5, or remove the row."
            )
        values[:, ~parsed] = numbers.to_numpy("float32").reshape(len(frame), -1)
    return values


def _to_numeric(cells: pd.Series, commas: bool) -> pd.Series:
    """Return numbers, or NaN. Marks between thousands need a decimal mark to show what they are."""
    cells = cells.str.translate(MINUS_SIGNS).str.normalize("NFKC")
    marks, point = (" '.", ",") if commas else (" ',", ".")
    grouped = cells.str.fullmatch(rf"-?\d{{1,3}}([{marks}]\d{{3}})+[{point}]\d+")
    cells = cells.mask(grouped, cells.str.replace(f"[{marks}]", "", regex=True))
    return pd.to_numeric(cells.str.replace(point, "."), errors="coerce")


def _unpack_cells(path: Path, cells: pd.Series, count: int) -> np.ndarray:
    values = np.empty((len(cells), count), "float32")
    for row, (line, cell) in enumerate(cells.items()):
        try:
            values[row] = np.array(_numbers_in_cell(str(cell)), "float32").reshape(count)
        except ValueError:
            raise ValueError(
                f"{path}, line {line}: the cell of values does not hold {count} numbers, as the "
                "first does. The file may be truncated; complete or remove the row."
            ) from None
    return values


def _compact(values: np.ndarray) -> np.ndarray:
    """Return the values as uint8 if that loses nothing."""
    with np.errstate(invalid="ignore"):
        small = values.astype("uint8")
    return small if np.array_equal(small, values) else values


# A text file that holds one sample: a row for each step, and a column for each channel.

_TIME = re.compile(r"(t|n|s|ms|time\w*|date\w*|sec(ond)?s?|steps?|samples?|frames?)\b.*", re.I)
_JITTER = 0.5  # of a step


def even_step(times: np.ndarray) -> float:
    """Return the step of values that rise or fall evenly, and otherwise 0."""
    steps = np.diff(times.astype("float64"))
    median = float(np.median(steps)) if len(steps) > 2 else 0.0
    return abs(median) if (np.abs(steps - median) < _JITTER * abs(median)).all() else 0.0


def read_recording(path: Path, as_signal: bool) -> tuple[np.ndarray, float]:
    """Return a file's values, and the time between its steps if a column gives it, or else 0."""
    table = Table(path)
    first, numeric, titles = _start_of_recording(table)
    frame = pd.concat(table.body(first, 0)).dropna(how="all")
    if table.separator == "," and not any(titles) and _are_split_at_decimal_commas(frame):
        frame, numeric = (frame[0] + "." + frame[1].fillna("0")).to_frame(), [0]
    commas = _has_decimal_commas([row for row in table.head if row >= first], numeric)

    # A label among the values would give the class away.
    step, columns = 0.0, [c for c in numeric if not (any(titles) and _is_metadata(titles[c]))]
    for column in [c for c in columns if c == columns[0] or _TIME.fullmatch(titles[c])]:
        if as_signal and len(columns) > 1:
            times = _to_numeric(frame[column].fillna(""), commas).dropna().to_numpy()
            if even_step(times) or (_TIME.fullmatch(titles[column]) and all(np.diff(times) >= 0)):
                mean_step = even_step(times) or np.ptp(times) / max(len(times) - 1, 1)
                step = step if mean_step == 1 else float(mean_step)  # row numbers have the step 1
                columns.remove(column)
    values = _parse_numbers(path, frame[columns], commas, allow_nan=False)
    is_transposed = as_signal and values.shape[1] > 4 * len(values)
    return values.T if is_transposed else values, step


def _start_of_recording(table: Table) -> tuple[Row, list[int], list[str]]:
    """Return the first row of values, the columns that hold them, and each column's title."""
    rows = [row for row in table.head if any(map(_could_be_value, row.cells))]
    width = max(statistics.multimode(len(row.cells) for row in rows), default=0)
    rows = [row for row in rows if len(row.cells) == width or all(map(is_value, row.cells))]
    numeric = [c for c in range(width) if 2 * sum(is_value(r.cell(c)) for r in rows) > len(rows)]
    if not numeric:
        raise ValueError("it holds no numbers")
    top = [cell for cell in rows[0].cells if cell]
    is_numbered = top == [str(k) for k in range(len(top))] and rows[1:]
    if is_numbered and not all(rows[1].cell(c).lstrip("-").isdigit() for c in numeric):
        rows = rows[1:]  # pandas heads its columns 0, 1, 2
    above = [row for row in table.head if row < rows[0] and len(row.cells) == width]
    return rows[0], numeric, _columns.column_titles(above[0], rows) if above else [""] * width


def _are_split_at_decimal_commas(frame: pd.DataFrame) -> bool:
    """Return whether two columns are one, as `3,05` and `-0,5` are no pairs of numbers."""
    if frame.shape[1] != 2 or not frame[1].dropna().str.fullmatch(r"\d+([eE][-+]?\d+)?").all():
        return False
    return bool(frame[1].str.match(r"0\d").any() or frame[0].str.fullmatch(r"\D0").any())
