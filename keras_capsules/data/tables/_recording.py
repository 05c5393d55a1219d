"""A text file that holds one sample: a row for each step, and a column for each channel."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from keras_capsules.data._names import group_rank
from keras_capsules.data.tables import _headings, _value_rows
from keras_capsules.data.tables._text import Table, is_value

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
    last = table.head[-1].cells if table.head else []
    numeric = [c for c, cell in enumerate(last) if is_value(cell)]
    rows = [r for r in table.head if numeric and all(is_value(r.cell(c)) for c in numeric)]
    if not rows:
        raise ValueError("it holds no numbers")
    if rows[0].cells[-len(numeric) :] == [str(k) for k in range(len(numeric))] and rows[1:]:
        whole = all(rows[1].cell(c).lstrip("-").isdigit() for c in numeric)
        rows = rows if whole else rows[1:]  # pandas heads its columns 0, 1, 2
    above = [row for row in table.head if row < rows[0] and len(row.cells) == len(last)]
    titles = _headings.titles(above[0], rows) if above else []
    frame = pd.concat(table.body(rows[0], 0)).dropna(how="all")
    if table.separator == "," and not titles and _has_parted_decimals(frame):
        frame, numeric = (frame[0] + "." + frame[1].fillna("0")).to_frame(), [0]
    commas = _value_rows.has_decimal_commas([row.cell(c) for row in rows for c in numeric])

    step, columns = 0.0, [c for c in numeric if not (titles and _is_remark(titles[c]))]
    if as_signal and len(columns) > 1:
        ruler = pd.to_numeric(_value_rows.plain(frame[columns[0]], commas), errors="coerce")
        step = step_of(ruler.to_numpy())
        if step or (titles and _RULER.fullmatch(titles[columns[0]])):
            columns = columns[1:]
    values = _value_rows.numbers(path, frame[columns], commas, gaps=False).astype("float32")
    lying = as_signal and values.shape[1] > 4 * len(values)
    return values.T if lying else values, step


def _is_remark(title: str) -> bool:
    """A label among the values would give the class away. `y` is a channel here."""
    label = len(title) > 1 and _headings.LABEL_HEADING.fullmatch(title)
    return bool(label or _headings.INDEX_HEADING.fullmatch(title) or group_rank(title) is not None)


def _has_parted_decimals(frame: pd.DataFrame) -> bool:
    """`3,05` and `-0,5` are no pairs of numbers."""
    if frame.shape[1] != 2 or not frame[1].dropna().str.fullmatch(r"\d+([eE][-+]?\d+)?").all():
        return False
    return bool(frame[1].str.match(r"0\d").any() or frame[0].str.fullmatch(r"\D0").any())
