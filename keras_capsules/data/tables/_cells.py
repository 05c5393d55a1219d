"""One label or several in a cell."""

import collections
import re
from pathlib import Path

from keras_capsules.data._names import option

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
