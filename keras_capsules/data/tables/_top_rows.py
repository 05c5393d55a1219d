"""Above the first file that exists may be titles, a heading, units, and files that are gone."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from keras_capsules.data._names import words
from keras_capsules.data.tables import _headings
from keras_capsules.data.tables._text import Row

FILE_WORDS = {"file", "files", "filename", "filenames", "filepath", "filepaths", "path", "fname"}
FILE_WORDS |= {"image", "images", "img", "imageid", "photo", "picture", "scan"}


class Top(NamedTuple):
    heading: list[str] | None
    units: list[Row]
    first: Row  # of the data


def laid_out(rows: list[Row], column: int, named: set[str], stated: Sequence[str]) -> Top:
    """`named` are the cells of `column` that name files, and `stated` the user's headings."""
    found = next(k for k, row in enumerate(rows) if row.cell(column) in named)
    above, below, patterns = rows[:found], rows[found:], set(map(_pattern, named))

    def recurring(row: Row) -> list[str]:
        others = [other for other in below if other.cells != row.cells]
        return [cell for c, cell in enumerate(row.cells) if any(o.cell(c) == cell for o in others)]

    def is_data(row: Row) -> bool:
        name = row.cell(column)
        return bool(name) and (_pattern(name) in patterns or any(recurring(row)))

    def signs_of_heading(row: Row) -> tuple[bool, ...]:
        titles, name = set(row.cells) - set(recurring(row)), words(row.cell(column))
        filelike = _pattern(row.cell(column)) in patterns or len(name) > 3
        return (
            any(title.casefold() in stated for title in titles),
            not filelike and not {"id", "name", *FILE_WORDS}.isdisjoint(name),
            any(len(title) > 1 and _headings.LABEL_HEADING.fullmatch(title) for title in titles),
            not is_data(row),
        )

    wide = [row for row in above if 2 * len(row.cells) > len(below[0].cells) and not _is_units(row)]
    heading = max(reversed(wide), key=signs_of_heading, default=None)
    if heading is None or not any(signs_of_heading(heading)):
        return Top(None, [], next(filter(is_data, above), below[0]))
    rest = rows[rows.index(heading) + 1 :]
    units = rest[:1] if rest[0] in above and (_is_units(rest[0]) or not is_data(rest[0])) else []
    return Top(_headings.titles(heading, rest[len(units) :]), units, rest[len(units)])


def _pattern(cell: str) -> str:
    return re.sub(r"[0-9a-f]{8,}|\d+", "#", cell.lower())


def _is_units(row: Row) -> bool:
    return all(re.fullmatch(r"|-+|[(\[].*[)\]]", cell) for cell in row.cells)
