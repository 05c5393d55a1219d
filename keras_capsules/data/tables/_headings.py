"""What a table's heading and its last row say, and finding a column by its name."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from keras_capsules.data._contract import Options
from keras_capsules.data._names import class_name, listing, option
from keras_capsules.data.tables._text import Row

if TYPE_CHECKING:
    import pandas as pd

LABEL_HEADING = re.compile(
    r"(label|class|classe|categor(y|ie)|target|tag)s?[ _]?(\d*|name|id)|y", re.I
)
# Not sure enough to be taken for the labels, but enough to doubt that anything else holds them.
LIKELY_LABELS = ("dx", "diagnosis", "finding", "species", "breed", "grade", "level", "emotion")
INDEX_HEADING = re.compile(r"|#|id|idx|index|no\.?|row|unnamed: \d+(\.\d+)?", re.I)

_TOTALS = re.compile(r"((grand )?totals?|sum|mean|average):?", re.I)


class UnlabelledError(ValueError):
    """As a competition's test table is."""


def find(path: Path, heading: Sequence[str] | None, argument: str, name: str) -> int:
    if heading is None:
        raise ValueError(
            f"{path} has no heading row, so {option(argument)} cannot name {name!r}. Add one."
        )
    places = [c for c, title in enumerate(heading) if title == name] or [
        c for c, title in enumerate(heading) if title.casefold() == name.strip().casefold()
    ]
    if len(places) != 1:
        error = UnlabelledError if argument == "label_column" and not places else ValueError
        raise error(
            f"{path} has {'several columns' if places else 'no column'} {name!r}, for "
            f"{option(argument)}. Its header: {listing(heading)}"
        )
    return places[0]


def stated_labels(
    path: Path, heading: Sequence[str] | None, width: int, options: Options
) -> list[int]:
    names = options.label_column
    if names is None:
        return []
    titles = [title.casefold() for title in heading or ()]
    if isinstance(names, str) and names.strip().casefold() not in titles:
        if names in ("first", "last"):
            return [0 if names == "first" else width - 1]
        names = names.split(",")
    names = [names] if isinstance(names, str) else names
    return [find(path, heading, "label_column", name) for name in names]


def is_counting(values: Iterable[object]) -> bool:
    """Whether a column numbers the rows, from 0 or 1."""
    cells = [class_name(value) for value in values]
    return len(cells) > 3 and any(
        cells == [str(n + start) for n in range(len(cells))] for start in (0, 1)
    )


def titles(heading: Row, below: Sequence[Row]) -> list[str]:
    """NumPy starts a heading with #, and R gives its column of row numbers none."""
    wider = all(len(row.cells) > len(heading.cells) for row in below)
    numbered = wider and is_counting([row.cells[0] for row in below])
    return [""] * numbered + [heading.cells[0].removeprefix("#").strip(), *heading.cells[1:]]


def ends_in_totals(path: Path, frame: pd.DataFrame) -> bool:
    """Whether the last row is a spreadsheet's summary."""
    for _, cells in frame.items():
        if (
            len(cells)
            and _TOTALS.fullmatch(cells.iloc[-1])
            and (cells == cells.iloc[-1]).sum() == 1
        ):
            warnings.warn(
                f"Not used, as it holds totals: {path}, line {frame.index[-1]}", stacklevel=2
            )
            return True
    return False
