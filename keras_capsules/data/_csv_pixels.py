"""Kaggle-style tables: a label and every pixel of one image in each row."""

import itertools
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from keras_capsules.data._arrays import array_source
from keras_capsules.data._csv_files import LABEL_HEADING, named_column
from keras_capsules.data._source import Source

_FEWEST_PIXELS = 9
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.I)
_INDEX_HEADINGS = ("", "id", "index", "unnamed: 0")


class _UnlabelledError(ValueError):
    pass


def _numbers(cells: Sequence[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def score(table: Path, rows: Sequence[list[str]]) -> int:
    """How much the rows look like pixels."""
    return sum(count for count in map(_numbers, rows) if count >= _FEWEST_PIXELS)


def read(
    tables: Mapping[str, Iterator[tuple[int, list[str]]]],
    paths: Mapping[str, Path],
    label_column: str | None,
    image_size: tuple[int, ...] | None,
) -> Source:
    arrays = {}
    for split, rows in tables.items():
        try:
            arrays[split] = _table(paths[split], rows, label_column, image_size)
        except _UnlabelledError:
            if split == "train":
                raise
            warnings.warn(f"Not used, as it has no labels: {paths[split]}", stacklevel=5)
    return array_source(arrays, next(iter(paths.values())))


def _table(
    table: Path,
    rows: Iterator[tuple[int, list[str]]],
    label_column: str | None,
    image_size: tuple[int, ...] | None,
) -> tuple[np.ndarray, np.ndarray]:
    header = None
    for first in rows:
        cells = first[1]
        counting = [str(n) for n in range(len(cells))]
        is_heading = cells == counting or any(
            cell == label_column or (len(cell) > 1 and LABEL_HEADING.fullmatch(cell))
            for cell in cells
        )
        if _numbers(cells) >= _FEWEST_PIXELS and not is_heading:
            break
        header = cells if len(cells) >= _FEWEST_PIXELS else header
    else:
        raise ValueError(f"{table} has a header but no rows of pixels.")

    width = len(header or cells)
    label = 0
    if label_column is not None:
        label = named_column(table, header, label_column)
    elif header:
        label = next((c for c, name in enumerate(header) if LABEL_HEADING.fullmatch(name)), 0)
        if re.match(r"pixel", header[label], re.I):
            raise _UnlabelledError(f"{table} has no label column. Add one named `label`.")
    columns = [c for c in _pixel_columns(header or ["?"] * width) if c != label]
    shape = _image_shape(table, len(columns), image_size)

    images, labels = [], []
    for line, cells in itertools.chain([first], rows):
        if cells == header:
            continue
        if len(cells) != width:
            raise ValueError(
                f"{table}, line {line}: expected {width} cells, but found "
                f"{len(cells)}. The file may be truncated; complete or remove the row."
            )
        if not cells[label]:
            raise ValueError(f"{table}, line {line}: the label is empty. Fill or remove the row.")
        try:
            images.append(np.array([cells[c].replace(",", ".") for c in columns], "float32"))
        except ValueError as error:
            raise ValueError(f"{table}, line {line}: a pixel is no number ({error}).") from None
        labels.append(cells[label])
    if header is None and len(set(labels)) == 1 < len({image[-1] for image in images}):
        raise ValueError(
            f"{table} has no header, and its first column never changes. If the labels come "
            "last, add a header row that names that column `label`."
        )
    return np.stack(images).reshape(-1, *shape), np.array(labels)


def _pixel_columns(header: list[str]) -> list[int]:
    """Columns named pixel0, pixel1 and so on in that order; or else all but an index."""
    matches = {c: re.fullmatch(r"pixel\W?_?(\d+)", name, re.I) for c, name in enumerate(header)}
    numbers = {c: int(match[1]) for c, match in matches.items() if match}
    others = [c for c, name in enumerate(header) if name.lower() not in _INDEX_HEADINGS]
    return sorted(numbers, key=numbers.__getitem__) or others


def _image_shape(table: Path, pixels: int, size: tuple[int, ...] | None) -> tuple[int, ...]:
    if size and pixels in (math.prod(size), 3 * math.prod(size)):
        return (*size, pixels // math.prod(size))
    for channels in (1, 3):
        side = math.isqrt(pixels // channels)
        if side * side * channels == pixels:
            return (side, side, channels)
    raise ValueError(
        f"{table} has a label and {pixels} pixels in each row, which is no square image. Give "
        "its height and width with --image-size (in Python, `image_size`), or remove other columns."
    )
