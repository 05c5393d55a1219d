"""A text file that holds one sample: a row for each step, and a column for each channel."""

from __future__ import annotations

import re
import statistics
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from keras_capsules.data._names import group_rank
from keras_capsules.data.tables import _headings, _value_rows
from keras_capsules.data.tables._cells import MISSING
from keras_capsules.data.tables._text import Row, Table, is_value

if TYPE_CHECKING:
    import pandas as pd

_RULER = re.compile(r"(t|n|s|ms|time\w*|date\w*|sec(ond)?s?|steps?|samples?|frames?)\b.*", re.I)
_JITTER = 0.5  # of a step


def step_of(ruler: np.ndarray) -> float:
    """The step of values that rise or fall evenly, and otherwise 0."""
    steps = np.diff(ruler.astype("float64"))
    usual = float(np.median(steps)) if len(steps) > 2 else 0.0
    return abs(usual) if (np.abs(steps - usual) < _JITTER * abs(usual)).all() else 0.0


def read(path: Path, as_signal: bool) -> tuple[np.ndarray, float]:
    """Its values, and the time from one step to the next if a column states that, or else 0."""
    import pandas as pd

    table = Table(path)
    first, numeric, titles = _top(table)
    frame = pd.concat(table.body(first, 0)).dropna(how="all")
    if table.separator == "," and not any(titles) and _has_parted_decimals(frame):
        frame, numeric = (frame[0] + "." + frame[1].fillna("0")).to_frame(), [0]
    rows = [row for row in table.head if row >= first]
    commas = _value_rows.has_decimal_commas([row.cell(c) for row in rows for c in numeric])

    step, columns = 0.0, [c for c in numeric if not (any(titles) and _is_remark(titles[c]))]
    for column in [c for c in columns if c == columns[0] or _RULER.fullmatch(titles[c])]:
        if as_signal and len(columns) > 1:
            cells = _value_rows.plain(frame[column].fillna(""), commas)
            ruler = pd.to_numeric(cells, errors="coerce").dropna().to_numpy()
            timed = _RULER.fullmatch(titles[column]) and (np.diff(ruler) >= 0).all()
            if timed or step_of(ruler):
                own = step_of(ruler) or np.ptp(ruler) / max(len(ruler) - 1, 1)
                step = step if own == 1 else float(own)  # 1 is the step of a row's number
                columns.remove(column)
    values = _value_rows.numbers(path, frame[columns], commas, gaps=False).astype("float32")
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
    return rows[0], numeric, _headings.titles(above[0], rows) if above else [""] * width


def _is_remark(title: str) -> bool:
    """A label among the values would give the class away. `y` is a channel here."""
    label = len(title) > 1 and _headings.LABEL_HEADING.fullmatch(title)
    return bool(label or _headings.INDEX_HEADING.fullmatch(title) or group_rank(title) is not None)


def _has_parted_decimals(frame: pd.DataFrame) -> bool:
    """`3,05` and `-0,5` are no pairs of numbers."""
    if frame.shape[1] != 2 or not frame[1].dropna().str.fullmatch(r"\d+([eE][-+]?\d+)?").all():
        return False
    return bool(frame[1].str.match(r"0\d").any() or frame[0].str.fullmatch(r"\D0").any())
