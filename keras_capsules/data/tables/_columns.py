"""The columns of a table that hold labels, splits and groups."""

from __future__ import annotations

import collections
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from keras_capsules.data._contract import Options
from keras_capsules.data._names import (
    class_name,
    is_surely_group,
    listing,
    option,
    split_in_name,
    words,
)
from keras_capsules.data.tables._text import Row, is_number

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


# One label or several in a cell.

MISSING = re.compile(r"nan|#?n/a|null|-?inf(inity)?|#[a-z/0]+[!?]", re.I)


def parted(cells: set[str], separator: str | None, path: Path) -> dict[str, list[str]]:
    """The class names in each of a column's distinct cells."""
    if separator == "none":
        return {cell: [cell] if cell else [] for cell in cells}
    if separator is not None:
        if not separator or not any(separator in cell for cell in cells):
            raise ValueError(
                f"No label in {path} holds {separator!r}. Correct {option('label_separator')}, or "
                "leave it out."
            )
        return {cell: _split(cell, re.escape(separator)) for cell in cells}
    if all(re.fullmatch(r"\[.*\]", cell) for cell in cells):  # lists as Python prints them
        return {cell: [name.strip("'\"") for name in _split(cell[1:-1], ",")] for cell in cells}
    if all(re.fullmatch(r"-?\d+,0+", cell) for cell in cells):  # whole numbers with decimal commas
        return {cell: [cell.partition(",")[0]] for cell in cells}
    names = {name for cell in cells for name in _split(cell, "[|;]")}
    marks = "[|;,]" if _commas_part_labels(names, path) else "[|;]"
    return {cell: _split(cell, marks) for cell in cells}


def _split(cell: str, marks: str) -> list[str]:
    return [name.strip() for name in re.split(marks, cell) if name.strip()]


def _commas_part_labels(names: set[str], path: Path) -> bool:
    """`cat, dog` beside `dog` is a list. `Smith, John` beside `Lee, Ann` is a name."""
    lists = [_split(name, ",") for name in names if "," in name]
    uses = collections.Counter(piece for pieces in lists for piece in set(pieces))
    shared = [piece for piece, count in uses.items() if count > 1]
    if names & uses.keys() or not shared:
        return bool(names & uses.keys())
    if len(shared) > 1 or not any(", " in name for name in names):
        return True
    raise ValueError(
        f"{path} has labels such as {min(name for name in names if ',' in name)!r}, which may be "
        f"one class or several. State {option('label_separator')} as none or as a comma."
    )


# The columns of a table that hold labels, splits and groups.

_SPLIT_HEADINGS = ("split", "set", "subset", "usage")
_REMARKS = re.compile(
    r"(is[ _]?)?(verified|checked|reviewed|valid|test|train|flag(ged)?|augmented|duplicate)", re.I
)
_MOST_OTHERS = 64
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class Columns:
    """Columns of text. Each question that is answered takes its columns out of `free`."""

    def __init__(
        self, path: Path, heading: list[str] | None, frame: pd.DataFrame, options: Options
    ) -> None:
        self.path, self.heading, self.frame, self.options = path, heading, frame, options
        self.free: list[int] = list(frame.columns)
        self.used: dict[str, list[int]] = {}

    def title(self, column: int) -> str:
        return self.heading[column] if self.heading and column < len(self.heading) else ""

    def take(self, role: str, columns: Sequence[int]) -> None:
        self.free = [c for c in self.free if c not in columns]
        self.used[role] = list(columns)

    def note(self) -> str:
        def listed(columns: list[int]) -> str:
            names = [repr(self.title(c)) if self.title(c) else f"no. {c + 1}" for c in columns]
            many = f"{names[0]} to {names[-1]} ({len(names):,} columns)"
            return ", ".join(names) if len(names) <= 8 else many

        roles = "; ".join(f"{role} {listed(columns)}" for role, columns in self.used.items())
        return f"Columns of {self.path.name}: {roles}."

    def complain(self, rows: ArrayLike, problem: str) -> None:
        if (rows := np.asarray(rows)).any():
            raise ValueError(f"{self.path}, line {self.frame.index[rows.argmax()]}: {problem}")

    def groups(self) -> np.ndarray | None:
        """Those that the user named."""
        if self.options.group_column is None:
            return None
        column = find(self.path, self.heading, "group_column", self.options.group_column)
        self.take("groups", [column])
        groups = self._as_groups(column)
        self.complain(groups == "", "the row has no group. Give it one, or remove it.")
        return groups

    def others(self) -> dict[str, np.ndarray]:
        """Return the columns that are left over and could hold groups, by their headings."""
        columns = {}
        for column in self.free[:_MOST_OTHERS]:
            values = self._as_groups(column)
            filled = values != ""
            # Merged cells that were saved as text leave each value in its first row alone.
            if filled[0] and len(set(values[filled])) == filled.sum() <= 0.6 * len(values):
                values = values[np.maximum.accumulate(filled * np.arange(len(values)))]
            columns[self.title(column) or f"column {column + 1}"] = values
        return columns

    def _as_groups(self, column: int) -> np.ndarray:
        cells = self.frame[column]
        spelled = {c: "" if MISSING.fullmatch(c) else class_name(c) for c in set(cells)}
        return np.array([spelled[cell] for cell in cells])

    def splits(self, reserved: Sequence[int]) -> np.ndarray | None:
        """`reserved` are the stated labels, which may be trains."""
        stated = self.options.split_column
        free = [c for c in self.free if c not in reserved]
        if stated == "none" and "none" not in (self.heading or ()):
            self.free = [c for c in self.free if c not in free or not self._holds_splits(c)]
            return None
        if stated is not None:
            column = find(self.path, self.heading, "split_column", stated)
        elif (column := next(filter(self._holds_splits, free), -1)) < 0:
            return None
        self.take("splits", [column])
        cells = self.frame[column]
        meanings = {cell: split_in_name(cell) for cell in set(cells)}
        splits = np.array([meanings[cell] or "" for cell in cells])
        self.complain(
            splits == "",
            f"the split {cells.iloc[(splits == '').argmax()]!r} must be train, validation or test. "
            f"Correct it, or state {option('split_column')} as none.",
        )
        return splits

    def _holds_splits(self, column: int) -> bool:
        if self.title(column).lower() in _SPLIT_HEADINGS:
            return True
        values = set(self.frame[column])
        if LABEL_HEADING.fullmatch(self.title(column)) or len(self.free) < 2 or len(values) > 6:
            return False
        splits = {split_in_name(value) if len(words(value)) < 3 else None for value in values}
        return None not in splits and (len(splits) > 1 or self.heading is None)

    def labels(self, stated: Sequence[int]) -> list[list[str]]:
        """Each row's class names."""
        chosen = list(stated) or self._label_columns()
        self.take("labels", chosen)
        if len(chosen) > 1 and self.heading and all(map(self._is_flag, chosen)):
            if self.options.label_separator is not None:
                raise ValueError(
                    f"{self.path} has a 0/1 column for each class, so "
                    f"{option('label_separator')} does not apply. Leave it out."
                )
            names = np.array([self.title(c) for c in chosen])
            return [names[row].tolist() for row in self._flags(chosen)]
        cells = self.frame[chosen].to_numpy()
        numeric = len(stated) > 1 and all(is_number(c) or not c for c in set(cells.ravel()))
        if numeric and not all(LABEL_HEADING.fullmatch(self.title(c)) for c in chosen):
            raise ValueError(
                f"The columns {listing([self.title(c) for c in chosen])} of {self.path} must each "
                "hold 0 or 1, for a class. Fill their gaps, and replace other numbers."
            )
        parts = parted(set(cells.ravel()), self.options.label_separator, self.path)
        rows = [[name for cell in row for name in parts[cell]] for row in cells]
        self.complain(
            [not row for row in rows],
            "the row needs a file name and a label, or values and a label. Complete or remove it.",
        )
        gaps = {name for names in parts.values() for name in names if MISSING.fullmatch(name)}
        self.complain(
            [bool(gaps.intersection(row)) for row in rows],
            f"the label is {min(gaps, default='')!r}, which marks a missing value. Label or remove "
            "such rows, or give the class another name.",
        )
        return rows

    def _is_flag(self, column: int) -> bool:
        """0 and 1, -1 and 1, or 1 and nothing."""
        values = {class_name(value).lower() for value in set(self.frame[column])}
        return values <= _FLAGS.keys() or values <= {"", "1", "x"} or values <= {"-1", "1"}

    def _flags(self, columns: Sequence[int]) -> np.ndarray:
        cells = self.frame[list(columns)]
        values = set(cells.to_numpy().ravel())
        true = [v for v in values if _FLAGS.get(class_name(v).lower(), v.lower() == "x")]
        return np.asarray(cells.isin(true))

    def candidates(self) -> list[int]:
        """The free columns that could hold labels."""
        filled = [c for c in self.free if (self.frame[c] != "").any()]
        if self.heading is None:
            return [c for c in filled if len(filled) == 1 or not is_counting(self.frame[c])]
        titled = [c for c in self.free if self._is_labelled(c)]
        if titled and not set(titled) & set(filled):
            raise UnlabelledError(
                f"The label column {self.title(titled[0])!r} of {self.path} is empty. Fill it, or "
                f"name another with {option('label_column')}."
            )
        named = [c for c in filled if not INDEX_HEADING.fullmatch(self.title(c))]
        others = [c for c in named if not is_surely_group(self.title(c))]
        return others or [c for c in named if "patient" not in self.title(c).lower()]

    def _is_labelled(self, column: int) -> bool:
        title = self.title(column)
        return (
            bool(len(title) > 1 and LABEL_HEADING.fullmatch(title))
            or title.lower() in LIKELY_LABELS
        )

    def is_class_like(self, column: int) -> bool:
        values = set(self.frame[column])
        fractions = any(is_number(v) and not class_name(v).lstrip("-").isdigit() for v in values)
        return not fractions and 2 <= len(values) <= max(len(self.frame) // 2, 2)

    def _label_columns(self) -> list[int]:
        columns = self.candidates()
        if not columns:
            raise UnlabelledError(f"{self.path} has no label column. Add one named `label`.")
        if len(columns) == 1:
            return columns
        if self.heading is None:
            if any(all(map(is_number, set(self.frame[c]))) for c in columns):
                is_list = self.path.suffix.lower() == ".txt" and self.is_class_like(columns[0])
                if is_list and not all(map(self._is_flag, columns)):
                    return columns[:1]  # name, class, and then other facts
                raise ValueError(
                    f"{self.path} has several columns of which some hold numbers, and no header "
                    "to say which are labels. Add a header row, such as: file,label"
                )
            return columns
        if chosen := self._headed(columns) or self._flag_columns(columns):
            return chosen
        raise ValueError(
            f"{self.path} has the columns {listing([self.title(c) for c in columns])}, and it is "
            f"unclear which holds the labels. Name it with {option('label_column')}."
        )

    def _headed(self, columns: list[int]) -> list[int]:
        """Those whose heading says that they hold labels."""
        chosen = [c for c in columns if LABEL_HEADING.fullmatch(self.title(c))]
        letters = all(len(self.title(c)) == 1 for c in chosen)
        if letters and all(map(self._is_flag, columns)):  # the classes x, y and z
            return []
        if len({self.title(c).rstrip("0123456789").lower() for c in chosen}) == 1:
            return chosen
        pairs = len(self.frame[chosen].drop_duplicates()) if chosen else 0
        if chosen and all(len(set(self.frame[c])) == pairs for c in chosen):  # numbers and names
            return [min(chosen, key=lambda c: is_number(self.frame[c].iloc[0]))]
        return []

    def _flag_columns(self, columns: list[int]) -> list[int]:
        """A 0/1 column for each class, perhaps beside other facts."""
        facts = [c for c in columns if not self._is_flag(c)]
        for column in facts:  # one bad cell must not make a class disappear
            odd = ~self.frame[column].map(lambda cell: class_name(cell).lower() in _FLAGS)
            if odd.mean() < 0.1 and len(columns) > len(facts):
                problem = f"{self.title(column)!r} must be 0 or 1, as it is in the other rows."
                self.complain(odd, f"{problem} Correct it, or state {option('label_column')}.")
        flags = [c for c in columns if c not in facts and not _REMARKS.fullmatch(self.title(c))]
        if len(flags) < 2:
            return [] if facts else flags
        sums = self._flags(flags).cumsum(axis=1)
        if (sums[:, -1] == 1).all():
            return flags
        texts = (c for c in facts if not all(map(is_number, set(self.frame[c]) - {""})))
        if any(map(self.is_class_like, texts)) or (facts and len(flags) < 3):
            return []
        if (exact := np.flatnonzero((sums[:, 1:] == 1).all(axis=0))).size:
            titles = [self.title(c) for c in flags]
            warnings.warn(
                f"{self.path} is read as multi-label, in {listing(titles)}. Each row has exactly "
                f"one of {listing(titles[: exact[0] + 2])}: if only those are classes, name them "
                f"with {option('label_column')}.",
                stacklevel=2,
            )
        return flags
