"""Tables of numbers, with a sample in each row or one recording in all."""

from __future__ import annotations

import collections
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from keras_capsules.data._contract import Options
from keras_capsules.data._names import class_name, group_rank
from keras_capsules.data.tables import _columns
from keras_capsules.data.tables._columns import MISSING
from keras_capsules.data.tables._text import MINUS_SIGNS, Row, Table, is_number, is_value

if TYPE_CHECKING:
    import pandas as pd

FEWEST_VALUES = 9


@dataclass
class ValueRows:
    heading: list[str] | None
    places: list[int]  # of the columns of values
    values: np.ndarray  # (rows, values), or with a group of columns for each channel, one axis more
    text: pd.DataFrame  # the other columns
    stated: list[int]  # the label columns that the user named

    @property
    def holds_pixels(self) -> bool:
        return bool(self.heading and re.match("pixel|px", self.heading[self.places[0]], re.I))


def _unpacked(cell: str) -> list[str]:
    """The numbers of a cell that holds many."""
    if len(cell) < 2 * FEWEST_VALUES - 1:
        return []
    pieces = re.sub(
        r"[\[\],;]", " ", cell if cell.isascii() else cell.translate(MINUS_SIGNS)
    ).split()
    return pieces if len(pieces) >= FEWEST_VALUES and all(map(is_number, pieces[:9])) else []


def _holds_values(row: Row) -> bool:
    return sum(map(is_value, row.cells)) >= FEWEST_VALUES or any(map(_unpacked, row.cells[:20]))


def first_row(table: Table, options: Options) -> Row | None:
    """The first row of values. A heading may be made of numbers too."""
    rows = [row for row in table.head if _holds_values(row)]
    if len(rows) > 1 and _is_heading(
        rows[0], [r for r in rows if r.cells != rows[0].cells], options
    ):
        return rows[1]
    return next(iter(rows), None)


def _is_heading(row: Row, below: Sequence[Row], options: Options) -> bool:
    def rises(cells: Sequence[str]) -> bool:
        found = [float(cell.replace(",", ".")) for cell in cells[1:-1] if is_number(cell)]
        return len(found) >= FEWEST_VALUES - 2 and bool((np.diff(found) > 0).all())

    def is_title(column: int, cell: str) -> bool:
        usual = len(cell) > 1 and _columns.LABEL_HEADING.fullmatch(cell) and not cell[-1].isdigit()
        alone = all(other.cell(column) != cell for other in below)
        return bool(usual or cell == options.label_column) and alone

    titled = any(is_title(c, cell) for c, cell in enumerate(row.cells) if not is_number(cell))
    ruler = rises(row.cells) and not any(rises(other.cells) for other in below)
    return bool(below) and (titled or ruler)


def _heading(table: Table, first: Row) -> list[str] | None:
    """Of the full rows above the values, the one that names the most columns apart."""
    least = len(first.cells) - (len(first.cells) > FEWEST_VALUES)
    above = [row for row in table.head if row.line < first.line and len(row.cells) >= least]
    if not above:
        return None

    def evidence(row: Row) -> tuple[int, ...]:
        labelled = any(map(_columns.LABEL_HEADING.fullmatch, row.cells))
        return len(set(row.cells)), labelled, -row.line

    return _columns.titles(max(above, key=evidence), table.head[table.head.index(first) :])


def _value_columns(
    heading: list[str] | None, rows: list[Row], width: int, stated: set[int]
) -> list[list[int]]:
    """For each channel, its columns."""

    def is_numeric(column: int) -> bool:
        cells = [row.cell(column) for row in rows[:20]]
        return 2 * sum(is_value(c) or bool(MISSING.fullmatch(c)) for c in cells) > len(cells)

    numeric = [c for c in range(width) if c not in stated and is_numeric(c)]
    if heading is None:
        numeric = [c for c in numeric if c or not _columns.is_counting([r.cells[0] for r in rows])]
        return [_without_gaps(numeric, stated)]
    titles = (_columns.LABEL_HEADING, _columns.INDEX_HEADING)
    facts = {c for c in range(width) if any(rule.fullmatch(heading[c]) for rule in titles)}
    facts |= stated | {c for c in range(width) if group_rank(heading[c]) is not None}
    numeric = [c for c in numeric if c not in facts]
    family = [re.sub(r"-?\d+([.,]\d+)?(e[-+]\d+)?", "#", title.lower()) for title in heading]
    known, families = {family[c] for c in numeric}, collections.defaultdict(list)
    for column in range(width):  # odd cells are named later, and must not cost their column
        if family[column] in known and column not in facts:
            families[family[column]].append(column)
    large = {name: found for name, found in families.items() if len(found) >= FEWEST_VALUES}
    if not large or 2 * sum(map(len, large.values())) < len(numeric):
        return [numeric]
    for found in large.values():  # pixel2 comes before pixel10, wherever it stands
        if all(re.fullmatch(r"[^\d.-]*\d+\D*", heading[c]) for c in found):
            found.sort(key=lambda c: int(re.sub(r"\D", "", heading[c])))
    if len(set(map(len, large.values()))) == 1:
        return list(large.values())
    return [sorted(c for found in large.values() for c in found)]


def _without_gaps(numeric: list[int], stated: set[int]) -> list[int]:
    """A column amid the values is one of them, whatever its first cells hold."""
    if len(numeric) < FEWEST_VALUES:
        return numeric
    inner = range(numeric[FEWEST_VALUES // 2], numeric[-FEWEST_VALUES // 2])
    return sorted({*numeric, *inner} - stated)


def read(path: Path, options: Options, *, gaps: bool = False) -> ValueRows:
    """`gaps` lets a value be NaN."""
    import pandas as pd

    table = Table(path)
    if (first := first_row(table, options)) is None:
        raise ValueError(
            f"{path} holds neither image file names with labels, nor rows of a label and at "
            f"least {FEWEST_VALUES} values. If it names files, put it beside or above them."
        )
    heading = _heading(table, first)
    rows = [row for row in table.head if row.line >= first.line and _holds_values(row)]
    width = (
        len(heading or ()) or collections.Counter(len(r.cells) for r in rows).most_common()[0][0]
    )
    stated = _columns.stated_labels(path, heading, width, options)
    named = [
        _columns.find(path, heading, argument, name)
        for argument in ("split_column", "group_column")
        if (name := getattr(options, argument)) not in (None, "none")
    ]
    packed = [c for c, cell in enumerate(first.cells[:20]) if _unpacked(cell)][:1]
    channels = [packed] if packed else _value_columns(heading, rows, width, {*stated, *named})
    places = [column for channel in channels for column in channel]
    if not packed and len(places) < FEWEST_VALUES - 1:
        raise ValueError(
            f"{path} has fewer than {FEWEST_VALUES} columns of values. Check its rows."
        )
    others = sorted(set(range(width)) - set(places))
    commas = has_decimal_commas([row.cell(c) for row in rows for c in places[:200]])

    arrays, texts, count = [], [], len(_unpacked(first.cell(places[0])))
    for whole in table.body(first, 1, others + packed):
        frame = _data_rows(whole, heading, places[-1])
        beyond = frame.iloc[:, width:].notna().any(axis=1)
        _complain(path, beyond, f"it has more than {width} cells. Remove the others.")
        if packed:
            arrays.append(_from_cells(path, frame[packed[0]], count))
        else:
            arrays.append(numbers(path, frame[places], commas, gaps))
        texts.append(frame[others].astype(object).fillna("").map(str.strip).astype(object))
    values, text = np.concatenate(arrays), pd.concat(texts)
    if _columns.ends_in_totals(path, text):
        values, text = values[:-1], text[:-1]
    if len(channels) > 1:
        values = values.reshape(len(values), len(channels), -1).swapaxes(1, 2)
    return ValueRows(heading, places, values, text, stated)


def has_decimal_commas(cells: list[str]) -> bool:
    """Not if the commas could as well mark thousands."""
    marked = [cell for cell in cells if "," in cell]
    thousands = all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in marked)
    return not thousands and not any(cell.rfind(".") > cell.rfind(",") for cell in cells)


def _data_rows(frame: pd.DataFrame, heading: list[str] | None, last: int) -> pd.DataFrame:
    """Without blank rows, comments and repeated headings."""
    start = frame[0].astype(str).str.strip()
    filled = frame.notna().sum(axis=1)
    skipped = (filled == 0) | ((filled == 1) & (start.str.startswith("#") | (start == "")))
    if heading and heading[0]:
        titled = frame[last].astype(str).map(class_name) == class_name(heading[last])
        skipped |= (start == heading[0]) & titled
    return frame[~skipped] if skipped.any() else frame


def _complain(path: Path, rows: pd.Series, problem: str) -> None:
    if rows.any():
        raise ValueError(f"{path}, line {rows.idxmax()}: {problem}")


def numbers(path: Path, frame: pd.DataFrame, commas: bool, gaps: bool) -> np.ndarray:
    import pandas as pd

    empty = frame.isna().any(axis=1)
    _complain(
        path, empty, "a value is missing. The file may be truncated; complete or remove the row."
    )
    worded = [c for c, dtype in frame.dtypes.items() if dtype.kind not in "iuf"]
    values = np.empty(frame.shape, "float32")
    parsed = ~frame.columns.isin(worded)
    values[:, parsed] = frame.loc[:, parsed].to_numpy("float32")
    if worded:
        cells = pd.Series(frame[worded].to_numpy().ravel()).astype(str).str.strip()
        found = pd.to_numeric(plain(cells, commas), errors="coerce")
        wrong = found.isna() & ~(cells.str.lower().eq("nan") & gaps)
        if wrong.any():
            line = frame.index[wrong.idxmax() // len(worded)]
            raise ValueError(
                f"{path}, line {line}: the value {cells[wrong.idxmax()]!r} is no plain number. "
                "Write it as in 1234.5, or remove the row."
            )
        values[:, ~parsed] = found.to_numpy("float32").reshape(len(frame), -1)
    return _compact(values)


def plain(cells: pd.Series, commas: bool) -> pd.Series:
    """Without the marks between thousands, where a decimal mark shows which they are."""
    cells = cells.str.translate(MINUS_SIGNS).str.normalize("NFKC")
    marks, point = (" '.", ",") if commas else (" ',", ".")
    grouped = cells.str.fullmatch(rf"-?\d{{1,3}}([{marks}]\d{{3}})+[{point}]\d+")
    return cells.mask(grouped, cells.str.replace(f"[{marks}]", "", regex=True)).str.replace(
        point, "."
    )


def _from_cells(path: Path, cells: pd.Series, count: int) -> np.ndarray:
    values = np.empty((len(cells), count), "float32")
    for row, (line, cell) in enumerate(cells.items()):
        try:
            values[row] = np.array(_unpacked(str(cell)), "float32").reshape(count)
        except ValueError:
            raise ValueError(
                f"{path}, line {line}: the cell of values does not hold {count} numbers, as the "
                "first does. The file may be truncated; complete or remove the row."
            ) from None
    return _compact(values)


def _compact(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        small = values.astype("uint8")
    return small if np.array_equal(small, values) else values


# A text file that holds one sample: a row for each step, and a column for each channel.

_RULER = re.compile(r"(t|n|s|ms|time\w*|date\w*|sec(ond)?s?|steps?|samples?|frames?)\b.*", re.I)
_JITTER = 0.5  # of a step


def step_of(ruler: np.ndarray) -> float:
    """The step of values that rise or fall evenly, and otherwise 0."""
    steps = np.diff(ruler.astype("float64"))
    usual = float(np.median(steps)) if len(steps) > 2 else 0.0
    return abs(usual) if (np.abs(steps - usual) < _JITTER * abs(usual)).all() else 0.0


def read_recording(path: Path, as_signal: bool) -> tuple[np.ndarray, float]:
    """Its values, and the time from one step to the next if a column states that, or else 0."""
    import pandas as pd

    table = Table(path)
    first, numeric, titles = _top(table)
    frame = pd.concat(table.body(first, 0)).dropna(how="all")
    if table.separator == "," and not any(titles) and _has_parted_decimals(frame):
        frame, numeric = (frame[0] + "." + frame[1].fillna("0")).to_frame(), [0]
    rows = [row for row in table.head if row >= first]
    commas = has_decimal_commas([row.cell(c) for row in rows for c in numeric])

    step, columns = 0.0, [c for c in numeric if not (any(titles) and _is_remark(titles[c]))]
    for column in [c for c in columns if c == columns[0] or _RULER.fullmatch(titles[c])]:
        if as_signal and len(columns) > 1:
            cells = plain(frame[column].fillna(""), commas)
            ruler = pd.to_numeric(cells, errors="coerce").dropna().to_numpy()
            timed = _RULER.fullmatch(titles[column]) and (np.diff(ruler) >= 0).all()
            if timed or step_of(ruler):
                own = step_of(ruler) or np.ptp(ruler) / max(len(ruler) - 1, 1)
                step = step if own == 1 else float(own)  # 1 is the step of a row's number
                columns.remove(column)
    values = numbers(path, frame[columns], commas, gaps=False).astype("float32")
    lying = as_signal and values.shape[1] > 4 * len(values)
    return values.T if lying else values, step


def _top(table: Table) -> tuple[Row, list[int], list[str]]:
    """The first row of values, the columns that hold them, and each column's title."""

    def could_be_value(cell: str) -> bool:
        return is_value(cell) or bool(MISSING.fullmatch(cell))

    rows = [row for row in table.head if any(map(could_be_value, row.cells))]
    width = max(statistics.multimode(len(row.cells) for row in rows), default=0)
    rows = [row for row in rows if len(row.cells) == width or all(map(is_value, row.cells))]
    numeric = [c for c in range(width) if 2 * sum(is_value(r.cell(c)) for r in rows) > len(rows)]
    if not numeric:
        raise ValueError("it holds no numbers")
    top = [cell for cell in rows[0].cells if cell]
    counted = top == [str(k) for k in range(len(top))] and rows[1:]
    if counted and not all(rows[1].cell(c).lstrip("-").isdigit() for c in numeric):
        rows = rows[1:]  # pandas heads its columns 0, 1, 2
    above = [row for row in table.head if row < rows[0] and len(row.cells) == width]
    return rows[0], numeric, _columns.titles(above[0], rows) if above else [""] * width


def _is_remark(title: str) -> bool:
    """A label among the values would give the class away. `y` is a channel here."""
    label = len(title) > 1 and _columns.LABEL_HEADING.fullmatch(title)
    return bool(label or _columns.INDEX_HEADING.fullmatch(title) or group_rank(title) is not None)


def _has_parted_decimals(frame: pd.DataFrame) -> bool:
    """`3,05` and `-0,5` are no pairs of numbers."""
    if frame.shape[1] != 2 or not frame[1].dropna().str.fullmatch(r"\d+([eE][-+]?\d+)?").all():
        return False
    return bool(frame[1].str.match(r"0\d").any() or frame[0].str.fullmatch(r"\D0").any())
