"""Which columns of a table hold the labels, the splits and the groups."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from keras_capsules.data._contract import COLUMN_PREFIX, Options
from keras_capsules.data._names import (
    class_name,
    is_group_heading,
    listing,
    option,
    split_in_name,
    warn,
    words,
)
from keras_capsules.data.tables import Row, is_number, refuse_rows

LABEL_HEADING = re.compile(
    r"(label|class|classe|categor(y|ie)|target|tag)s?[ _]?(\d*|name|id)|y", re.I
)
# These are not taken for the labels, but they cast doubt on any other source of labels.
LIKELY_LABELS = ("dx", "diagnosis", "finding", "species", "breed", "grade", "level", "emotion")
INDEX_HEADING = re.compile(r"|#|id|idx|index|no\.?|row|unnamed: \d+(\.\d+)?", re.I)
MISSING = re.compile(r"nan|#?n/a|null|-?inf(inity)?|#[a-z/0]+[!?]", re.I)

_SPLIT_HEADINGS = ("split", "set", "subset", "usage")
_REMARK_HEADING = re.compile(
    r"(is[ _]?)?(verified|checked|reviewed|valid|test|train|flag(ged)?|augmented|duplicate)", re.I
)
_MAX_OTHER_COLUMNS = 64
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class UnlabelledError(ValueError):
    """A table has no labels, like the test table of a competition."""


def is_label_heading(title: str) -> bool:
    """Return whether a title surely heads labels. `y` may as well be a channel or a class."""
    return len(title) > 1 and bool(LABEL_HEADING.fullmatch(title))


def find_column(path: Path, heading: Sequence[str] | None, argument: str, name: str) -> int:
    """Return the column that the user named with this argument of `load`."""
    if heading is None:
        raise ValueError(
            f"{path} has no heading row, so {option(argument)} cannot name {name!r}. Add one."
        )
    similar = [c for c, title in enumerate(heading) if title.casefold() == name.strip().casefold()]
    columns = [c for c, title in enumerate(heading) if title == name] or similar
    if len(columns) != 1:
        error = UnlabelledError if argument == "label_column" and not columns else ValueError
        raise error(
            f"{path} has {'several columns' if columns else 'no column'} {name!r}, for "
            f"{option(argument)}. Its header: {listing(heading)}"
        )
    return columns[0]


def named_label_columns(
    path: Path, heading: Sequence[str] | None, width: int, options: Options
) -> list[int]:
    """Return the columns that `label_column` names, if it is set."""
    if isinstance(names := options.label_column, str):
        if names.strip().casefold() in map(str.casefold, heading or ()):
            names = [names]
        elif names in ("first", "last"):
            return [0 if names == "first" else width - 1]
        else:
            names = names.split(",")
    return [find_column(path, heading, "label_column", name) for name in names or ()]


def are_row_numbers(cells: Sequence[str]) -> bool:
    names = list(map(class_name, cells))
    counted = ([str(n + start) for n in range(len(names))] for start in (0, 1))
    return len(names) > 3 and names in counted


def column_titles(heading: Row, below: Sequence[Row]) -> list[str]:
    """Return a title for each column. NumPy starts its heading with #, and R omits the first."""
    is_short = all(len(row.cells) > len(heading.cells) for row in below)
    has_index = is_short and are_row_numbers([row.cells[0] for row in below])
    return [""] * has_index + [heading.cells[0].removeprefix("#").strip(), *heading.cells[1:]]


def _labels_in_cells(cells: set[str], separator: str | None, path: Path) -> dict[str, list[str]]:
    """Return the class names in each of a column's distinct cells."""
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
    marks = "[|;,]" if _commas_separate_labels(names, path) else "[|;]"
    return {cell: _split(cell, marks) for cell in cells}


def _split(cell: str, marks: str) -> list[str]:
    return [name.strip() for name in re.split(marks, cell) if name.strip()]


def _commas_separate_labels(names: set[str], path: Path) -> bool:
    """Tell a list, like `cat, dog` beside `dog`, from a name, like `Lee, Ann` beside `Roy, Jo`."""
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


class Columns:
    """A table's columns of text, indexed by line. Each `take_` method gives some of them a role."""

    def __init__(
        self, path: Path, heading: list[str] | None, frame: pd.DataFrame, options: Options
    ) -> None:
        self.path, self.heading, self.frame, self.options = path, heading, frame, options
        self.unused: list[int] = list(frame.columns)
        self.roles: dict[str, list[int]] = {}

    def title(self, column: int) -> str:
        return self.heading[column] if self.heading and column < len(self.heading) else ""

    def take(self, role: str, columns: Sequence[int]) -> None:
        self.unused = [c for c in self.unused if c not in columns]
        self.roles[role] = list(columns)

    def describe(self) -> str:
        def names_of(columns: list[int]) -> str:
            names = [repr(self.title(c)) if self.title(c) else f"no. {c + 1}" for c in columns]
            many = f"{names[0]} to {names[-1]} ({len(names):,} columns)"
            return ", ".join(names) if len(names) <= 8 else many

        roles = "; ".join(f"{role} {names_of(columns)}" for role, columns in self.roles.items())
        return f"Columns of {self.path.name}: {roles}."

    def take_groups(self) -> dict[str, np.ndarray]:
        """Return the column that the user named as `"group"`, or else nothing."""
        if self.options.group_column is None:
            return {}
        column = find_column(self.path, self.heading, "group_column", self.options.group_column)
        self.take("groups", [column])
        groups = self._as_groups(column)
        refuse_rows(self.path, groups == "", "the row has no group. Give it one, or remove it.")
        return {"group": groups.to_numpy()}

    def other_columns(self) -> dict[str, np.ndarray]:
        """Return the unused columns, which could hold groups, under their prefixed headings."""
        columns = {}
        for column in self.unused[:_MAX_OTHER_COLUMNS]:
            values = self._as_groups(column).to_numpy()
            filled = values != ""
            # Merged cells that were saved as text leave each value in its first row alone.
            if filled[0] and len(set(values[filled])) == filled.sum() <= 0.6 * len(values):
                values = values[np.maximum.accumulate(filled * np.arange(len(values)))]
            columns[COLUMN_PREFIX + (self.title(column) or f"column {column + 1}")] = values
        return columns

    def _as_groups(self, column: int) -> pd.Series:
        cells = self.frame[column]
        return cells.map({c: "" if MISSING.fullmatch(c) else class_name(c) for c in set(cells)})

    def take_splits(self, label_columns: Sequence[int], default: str) -> list[str]:
        """Return each row's split. The `label_columns` hold none, though a label may be `train`."""
        name = self.options.split_column
        detected = (c for c in self.unused if c not in label_columns and self._holds_splits(c))
        if name == "none" and "none" not in (self.heading or ()):
            self.unused = sorted(set(self.unused).difference(detected))
            return [default] * len(self.frame)
        if name is not None:
            column = find_column(self.path, self.heading, "split_column", name)
        elif (column := next(detected, -1)) < 0:
            return [default] * len(self.frame)
        self.take("splits", [column])
        cells = self.frame[column]
        splits = cells.map({cell: split_in_name(cell) for cell in set(cells)})
        if (unknown := splits.isna()).any():
            problem = f"the split {cells[unknown.idxmax()]!r} must be train, validation or test."
            remedy = f"Correct it, or state {option('split_column')} as none."
            refuse_rows(self.path, unknown, f"{problem} {remedy}")
        return list(splits)

    def _holds_splits(self, column: int) -> bool:
        if self.title(column).lower() in _SPLIT_HEADINGS:
            return True
        values = set(self.frame[column])
        if LABEL_HEADING.fullmatch(self.title(column)) or len(self.unused) < 2 or len(values) > 6:
            return False
        splits = {split_in_name(value) if len(words(value)) < 3 else None for value in values}
        return None not in splits and (len(splits) > 1 or self.heading is None)

    def take_labels(self, columns: Sequence[int]) -> list[list[str]]:
        """Return each row's class names, from these columns or else from those that it detects."""
        chosen = list(columns) or self._detect_label_columns()
        self.take("labels", chosen)
        titles = [self.title(c) for c in chosen]
        if len(chosen) > 1 and self.heading and all(map(self._is_flag, chosen)):
            if self.options.label_separator is not None:
                raise ValueError(
                    f"{self.path} has a 0/1 column for each class, so "
                    f"{option('label_separator')} does not apply. Leave it out."
                )
            names = np.array(titles)
            return [names[row].tolist() for row in self._flags(chosen)]
        cells = self.frame[chosen].to_numpy()
        distinct = set(cells.ravel())
        are_numbers = len(columns) > 1 and all(map(is_number, distinct - {""}))
        if are_numbers and not all(map(LABEL_HEADING.fullmatch, titles)):
            raise ValueError(
                f"The columns {listing(titles)} of {self.path} must each hold 0 or 1, for a class. "
                "Fill their gaps, and replace other numbers."
            )
        labels = _labels_in_cells(distinct, self.options.label_separator, self.path)
        rows = [[name for cell in row for name in labels[cell]] for row in cells]
        gaps = {name for names in labels.values() for name in names if MISSING.fullmatch(name)}
        for line, row in zip(self.frame.index, rows, strict=True):
            if not row:
                raise ValueError(
                    f"{self.path}, line {line}: the row needs a file name and a label, or values "
                    "and a label. Complete or remove it."
                )
            if missing := gaps.intersection(row):
                raise ValueError(
                    f"{self.path}, line {line}: the label is {min(missing)!r}, which marks a "
                    "missing value. Label or remove such rows, or give the class another name."
                )
        return rows

    def _is_flag(self, column: int) -> bool:
        """Return whether a column holds only 0 and 1, -1 and 1, or 1 and nothing."""
        values = {class_name(value).lower() for value in set(self.frame[column])}
        return values <= _FLAGS.keys() or values <= {"", "1", "x"} or values <= {"-1", "1"}

    def _flags(self, columns: Sequence[int]) -> np.ndarray:
        cells = self.frame[list(columns)]
        values = set(cells.to_numpy().ravel())
        true = [v for v in values if _FLAGS.get(class_name(v).lower(), v.lower() == "x")]
        return np.asarray(cells.isin(true))

    def label_candidates(self) -> list[int]:
        """Return the unused columns that could hold labels."""
        filled = [c for c in self.unused if (self.frame[c] != "").any()]
        if self.heading is None:
            return [c for c in filled if len(filled) == 1 or not are_row_numbers(self.frame[c])]
        titles = {c: self.title(c) for c in self.unused}
        likely = [c for c, t in titles.items() if is_label_heading(t) or t.lower() in LIKELY_LABELS]
        if likely and not set(likely) & set(filled):
            raise UnlabelledError(
                f"The label column {titles[likely[0]]!r} of {self.path} is empty. Fill it, or name "
                f"another with {option('label_column')}."
            )
        named = [c for c in filled if not INDEX_HEADING.fullmatch(titles[c])]
        others = [c for c in named if not is_group_heading(titles[c])]
        return others or [c for c in named if "patient" not in titles[c].lower()]

    def looks_like_classes(self, column: int) -> bool:
        values = set(self.frame[column])
        fractions = any(is_number(v) and not class_name(v).lstrip("-").isdigit() for v in values)
        return not fractions and 2 <= len(values) <= max(len(self.frame) // 2, 2)

    def _detect_label_columns(self) -> list[int]:
        if not (columns := self.label_candidates()):
            raise UnlabelledError(f"{self.path} has no label column. Add one named `label`.")
        if len(columns) == 1:
            return columns
        if self.heading is not None:
            if chosen := self._columns_headed_as_labels(columns) or self._flag_columns(columns):
                return chosen
            raise ValueError(
                f"{self.path} has the columns {listing([self.title(c) for c in columns])}, and it "
                f"is unclear which holds the labels. Name it with {option('label_column')}."
            )
        if not any(all(map(is_number, set(self.frame[c]))) for c in columns):
            return columns
        is_list = self.path.suffix.lower() == ".txt" and self.looks_like_classes(columns[0])
        if is_list and not all(map(self._is_flag, columns)):
            return columns[:1]  # a name, a class, and then other numbers
        raise ValueError(
            f"{self.path} has several columns of which some hold numbers, and no header to say "
            "which are labels. Add a header row, such as: file,label"
        )

    def _columns_headed_as_labels(self, columns: list[int]) -> list[int]:
        chosen = [c for c in columns if LABEL_HEADING.fullmatch(self.title(c))]
        are_letters = all(len(self.title(c)) == 1 for c in chosen)
        if not chosen or (are_letters and all(map(self._is_flag, columns))):  # classes x, y and z
            return []
        if len({self.title(c).rstrip("0123456789").lower() for c in chosen}) == 1:
            return chosen
        cells = self.frame[chosen]
        if (cells.nunique() == len(cells.drop_duplicates())).all():  # class numbers and names
            return [min(chosen, key=lambda c: is_number(cells[c].iloc[0]))]
        return []

    def _flag_columns(self, columns: list[int]) -> list[int]:
        """Return the columns of 0 and 1 that stand for a class each, perhaps beside others."""
        others = [c for c in columns if not self._is_flag(c)]
        for column in others:  # one bad cell must not make a class disappear
            odd = ~self.frame[column].map(lambda cell: class_name(cell).lower() in _FLAGS)
            if odd.mean() < 0.1 and len(columns) > len(others):
                problem = f"{self.title(column)!r} must be 0 or 1, as it is in the other rows."
                remedy = f"Correct it, or state {option('label_column')}."
                refuse_rows(self.path, odd, f"{problem} {remedy}")
        remarks = [c for c in columns if _REMARK_HEADING.fullmatch(self.title(c))]
        if len(flags := [c for c in columns if c not in others + remarks]) < 2:
            return [] if others else flags
        sums = self._flags(flags).cumsum(axis=1)
        if (sums[:, -1] == 1).all():
            return flags
        texts = (c for c in others if not all(map(is_number, set(self.frame[c]) - {""})))
        if any(map(self.looks_like_classes, texts)) or (others and len(flags) < 3):
            return []
        if (exact := np.flatnonzero((sums[:, 1:] == 1).all(axis=0))).size:
            titles = [self.title(c) for c in flags]
            warn(
                f"{self.path} is read as multi-label, in {listing(titles)}. Each row has exactly "
                f"one of {listing(titles[: exact[0] + 2])}: if only those are classes, name them "
                f"with {option('label_column')}."
            )
        return flags
