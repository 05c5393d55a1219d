"""Release 0.1's reading of tables."""

import csv
import itertools
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules.data._contract import Contents, Part
from keras_capsules.data._names import SPLIT_NAMES, class_name

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff")

_LABEL = re.compile(r"(label|class|classe|categor(y|ie)|target|tag)s?[ _]?(\d*|name)|y", re.I)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.I)

Cells = list[str]


def split_in_name(name: str) -> str | None:
    words = re.split(r"[^a-z0-9]+", name.lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None)


def read(files: Sequence[Path], label: str | None, size: Sequence[int] | None) -> Contents:
    parts: dict[str, Part] = {}
    named: dict[str, tuple[str, set[str]]] = {}
    for table in files:
        if (split := split_in_name(table.stem) if len(files) > 1 else "train") is None:
            continue
        heads = {mark: _head(table, mark) for mark in ",;\t|"}
        mark = max(heads, key=lambda m: _files_score(table, heads[m]))
        if _files_score(table, heads[mark]):
            for file, own, names in _entries(table, list(_rows(table, mark)), label):
                named.setdefault(file, (own or split, set()))[1].update(names)
            continue
        mark = max(heads, key=lambda m: sum(n for n in map(_numbers, heads[m]) if n >= 9))
        if part := _pixels(_rows(table, mark), label, size):
            parts[split] = part
    for file, (split, classes) in named.items():
        part = parts.setdefault(split, Part([], []))
        part.samples.append(file)
        part.labels.append(sorted(classes))
    return Contents(parts)


def _rows(table: Path, mark: str) -> Iterator[Cells]:
    with table.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.reader(file, delimiter=mark, skipinitialspace=True):
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not (len(cells) == 1 and cells[0].startswith("#")):
                yield cells


def _head(table: Path, mark: str) -> list[Cells]:
    try:
        return list(itertools.islice(_rows(table, mark), 60))
    except csv.Error:
        return []


def _find(table: Path, cell: str) -> str | None:
    name = cell.replace("\\", "/")
    spellings = name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    endings = ("",) if name.lower().endswith(SUFFIXES) else SUFFIXES
    ways = itertools.product(("", table.stem, "images", "train"), spellings, endings)
    paths = (os.path.join(table.parent, folder, stem + ending) for folder, stem, ending in ways)
    return next((os.path.normpath(path) for path in paths if os.path.isfile(path)), None)


def _file_score(table: Path, cell: str) -> int:
    return (2 * bool(_find(table, cell)) + cell.lower().endswith(SUFFIXES)) if cell else 0


def _files_score(table: Path, rows: list[Cells]) -> int:
    if any(sum(cell.isdigit() and int(cell) > 1 for cell in row) > 8 for row in rows):
        rows = [[cell for cell in row if not cell.isdigit()] for row in rows]
    return sum(max(_file_score(table, c) for c in r[:3] + r[-2:]) for r in rows if len(r) > 1)


def _entries(table: Path, short: list[Cells], label: str | None) -> Iterator[Any]:
    width = max(map(len, short))
    rows = [cells + [""] * (width - len(cells)) for cells in short]
    column = max(range(width), key=lambda c: sum(_file_score(table, r[c]) for r in rows[:60]))
    start = next(i for i, cells in enumerate(rows) if _file_score(table, cells[column]))
    header = rows[start - 1] if start and len(short[start - 1]) > 1 else []
    rows = [cells for cells in rows[start:] if cells != header]

    chosen = [c for c in range(width) if c != column and (not header or header[c])]
    if header:
        splits = [c for c in chosen if header[c].lower() in ("split", "set", "subset", "usage")]
    else:
        worded = (c for c in chosen if all(r[c].lower() in SPLIT_NAMES for r in rows))
        splits = list(worded) if len(chosen) > 1 else []
    chosen = [c for c in chosen if [c] != splits[:1]]
    binary = all(class_name(cells[c]) in ("0", "1") for cells in rows for c in chosen)
    flags = header and len(chosen) > 1 and binary and label is None
    if label is not None:
        chosen = [header.index(label)]
    elif header and len(chosen) > 1 and not flags:
        chosen = [c for c in chosen if _LABEL.fullmatch(header[c])]

    for cells in rows:
        if flags:
            names = [header[c] for c in chosen if class_name(cells[c]) == "1"]
        else:
            names = [n for c in chosen for n in re.split("[|;,]", cells[c]) if n.strip()]
        file = _find(table, cells[column]) or str(table.parent / cells[column].replace("\\", "/"))
        yield file, splits and SPLIT_NAMES[cells[splits[0]].lower()], map(class_name, names)


def _numbers(cells: Cells) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _pixels(rows: Iterator[Cells], label: str | None, size: Sequence[int] | None) -> Part | None:
    header: Cells = []
    for cells in rows:
        heading = any(cell == label or (len(cell) > 1 and _LABEL.fullmatch(cell)) for cell in cells)
        if _numbers(cells) >= 9 and not heading and cells != [str(n) for n in range(len(cells))]:
            break
        header = cells if len(cells) >= 9 else header
    titles = header or ["?"] * len(cells)
    place = next((c for c, name in enumerate(titles) if _LABEL.fullmatch(name)), 0)
    if label is not None:
        place = header.index(label)
    elif titles[place].lower().startswith("pixel"):
        return None
    matches = {c: re.fullmatch(r"pixel\W?_?(\d+)", name, re.I) for c, name in enumerate(titles)}
    numbers = {c: int(match[1]) for c, match in matches.items() if match}
    others = [c for c, n in enumerate(titles) if n.lower() not in ("", "id", "index", "unnamed: 0")]
    columns = [c for c in sorted(numbers, key=numbers.__getitem__) or others if c != place]

    images, labels = [], []
    for row in itertools.chain([cells], rows):
        if row != header:
            images.append(np.array([row[c].replace(",", ".") for c in columns], "float32"))
            labels.append(row[place])
    count = len(columns)
    if not size or count not in (math.prod(size), 3 * math.prod(size)):
        size = [math.isqrt(count if math.isqrt(count) ** 2 == count else count // 3)] * 2
    return Part(np.stack(images).reshape(len(images), *size, -1), np.array(labels))
