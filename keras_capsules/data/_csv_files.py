"""Tables of image file names and labels."""

import itertools
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from keras_capsules.data._images import SUFFIXES
from keras_capsules.data._source import (
    SPLIT_NAMES,
    Source,
    class_name,
    from_files,
    listing,
    named_source,
)

LABEL_HEADING = re.compile(
    r"(label|class|classe|categor(y|ie)|target|tag)s?[ _]?(\d*|name)|y", re.I
)
_SPLIT_HEADINGS = ("split", "set", "subset", "usage")
_SEVERAL = re.compile(r"[|;,]")


def _find(table: Path, cell: str) -> str | None:
    """The image that a cell names: beside the table, or in a folder of the usual names."""
    name = cell.replace("\\", "/")
    endings = ("",) if name.lower().endswith(SUFFIXES) else SUFFIXES
    for folder, form, ending in itertools.product(
        ("", table.stem, "images", "train"), (None, "NFC", "NFD"), endings
    ):
        spelled = unicodedata.normalize(form, name) if form else name  # type: ignore[arg-type]
        path = os.path.join(table.parent, folder, spelled + ending)
        if os.path.isfile(path):
            return os.path.normpath(path)
    return None


def _file_score(table: Path, cell: str) -> int:
    return (2 * bool(_find(table, cell)) + cell.lower().endswith(SUFFIXES)) if cell else 0


def score(table: Path, rows: Sequence[list[str]]) -> int:
    """How much the rows look like file names beside other cells."""
    # A pixel's value can match a file such as 5.png, so pixel rows are told apart first.
    if any(sum(cell.isdigit() and int(cell) > 1 for cell in row) > 8 for row in rows):
        rows = [[cell for cell in row if not cell.isdigit()] for row in rows]
    return sum(
        max(_file_score(table, cell) for cell in row[:3] + row[-2:]) for row in rows if len(row) > 1
    )


def read(
    tables: Mapping[str, Iterator[tuple[int, list[str]]]],
    paths: Mapping[str, Path],
    label_column: str | None,
) -> Source:
    found: dict[str, tuple[str, set[str]]] = {}
    for default_split, rows in tables.items():
        table = paths[default_split]
        for line, file, split, names in _entries(table, list(rows), label_column):
            split = split or default_split
            first_split, known = found.setdefault(file, (split, set()))
            if first_split != split:
                raise ValueError(
                    f"{table}, line {line}: {file} is in both the {first_split} and the {split} "
                    "split. Keep it in one."
                )
            known.update(names)
    files: dict[str, list[str]] = {}
    labels: dict[str, list[list[str]]] = {}
    for file, (split, known) in found.items():
        files.setdefault(split, []).append(file)
        labels.setdefault(split, []).append(sorted(known))
    return named_source({split: from_files(part) for split, part in files.items()}, labels)


def _entries(
    table: Path, rows: list[tuple[int, list[str]]], label_column: str | None
) -> Iterator[tuple[int, str, str | None, list[str]]]:
    """Each row's line, file, split and class names."""
    width = max(len(cells) for _, cells in rows)
    filled = [len(cells) for _, cells in rows]
    rows = [(line, cells + [""] * (width - len(cells))) for line, cells in rows]
    column = max(range(width), key=lambda c: sum(_file_score(table, r[c]) for _, r in rows[:60]))
    start = next(i for i, (_, cells) in enumerate(rows) if _file_score(table, cells[column]))
    header = rows[start - 1][1] if start and filled[start - 1] > 1 else None
    rows = [(line, cells) for line, cells in rows[start:] if cells != header]

    others = [c for c in range(width) if c != column and (header is None or header[c])]
    split_column = next(
        (c for c in others if header and header[c].lower() in _SPLIT_HEADINGS), None
    )
    if header is None and len(others) > 1:
        split_column = next(
            (c for c in others if all(r[c].lower() in SPLIT_NAMES for _, r in rows)), None
        )
    others = [c for c in others if c != split_column]
    binary = all(class_name(cells[c]) in ("0", "1") for _, cells in rows for c in others)
    flags = header if len(others) > 1 and binary and label_column is None else None
    chosen = others if flags else _label_columns(table, header, others, label_column)
    if (
        header is None
        and len(chosen) > 1
        and any(all(re.fullmatch(r"[-\d.]+", cells[c]) for _, cells in rows) for c in chosen)
    ):
        raise ValueError(
            f"{table} has several columns of which some hold numbers, and no header to say "
            "which are labels. Add a header row, such as: file,label"
        )

    for line, cells in rows:
        if flags:
            names = [class_name(flags[c]) for c in chosen if class_name(cells[c]) == "1"]
        else:
            names = [class_name(n) for c in chosen for n in _SEVERAL.split(cells[c]) if n.strip()]
        if not cells[column] or not (names or flags):
            raise ValueError(
                f"{table}, line {line}: the row needs a file name and a label. "
                "Complete or remove it."
            )
        split = None
        if split_column is not None:
            split = SPLIT_NAMES.get(cells[split_column].lower())
            if split is None:
                raise ValueError(
                    f"{table}, line {line}: the split {cells[split_column]!r} must be "
                    "train, validation or test."
                )
        missing = str(table.parent / cells[column].replace("\\", "/"))
        yield line, _find(table, cells[column]) or missing, split, names


def _label_columns(
    table: Path, header: list[str] | None, others: list[int], wanted: str | None
) -> list[int]:
    if wanted is not None:
        return [named_column(table, header, wanted)]
    if header is None or len(others) == 1:
        return others
    chosen = [c for c in others if LABEL_HEADING.fullmatch(header[c])]
    if len({header[c].rstrip("0123456789").lower() for c in chosen}) != 1:
        raise ValueError(
            f"{table} has the columns {listing(header)}, and it is unclear which holds the "
            "labels. Name it with --label-column (in Python, `label_column`)."
        )
    return chosen


def named_column(table: Path, header: list[str] | None, name: str) -> int:
    if header is None or name not in header:
        raise ValueError(f"{table} has no column {name!r}. Its header: {listing(header or [])}")
    return header.index(name)
