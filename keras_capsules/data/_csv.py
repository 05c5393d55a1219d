"""CSV files: the rows of a table, and which of the two kinds of table it is."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from keras_capsules.data import _csv_files, _csv_pixels
from keras_capsules.data._source import Source, split_in_name

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 60
_MISSING = re.compile(r"nan|#?n/a|null|-?inf(inity)?|#[a-z/0]+[!?]", re.I)


def _rows(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and trimmed cells, without blank rows or empty cells at the end."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            for row in reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells and not (len(cells) == 1 and cells[0].startswith("#")):
                    yield reader.line_num, cells
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f'{path} is not CSV in UTF-8 ({error}). Save it as "CSV UTF-8".') from None


def _sniff(path: Path) -> tuple[Any, str]:
    """The reader and the delimiter that make most sense of the first rows."""
    samples = {}
    for delimiter in _DELIMITERS:
        try:
            rows = itertools.islice(_rows(path, delimiter), _SAMPLE_ROWS)
            samples[delimiter] = [cells for _, cells in rows]
        except ValueError:  # under the wrong delimiter, a long line is one oversized cell
            if delimiter == _DELIMITERS[-1] and not samples:
                raise
    for reader in (_csv_files, _csv_pixels):
        scores = {mark: reader.score(path, rows) for mark, rows in samples.items()}
        best = max(scores, key=scores.__getitem__)
        if scores[best]:
            return reader, best
    raise ValueError(
        f"{path} holds neither image file names with labels, nor rows of a label and pixels."
    )


def read_csv(
    files: Sequence[Path], label_column: str | None, image_size: tuple[int, ...] | None
) -> Source:
    """One table, or one for each split."""
    tables: dict[str, Iterator[tuple[int, list[str]]]] = {}
    paths: dict[str, Path] = {}
    readers = set()
    for path in files:
        split = split_in_name(path.stem) if len(files) > 1 else "train"
        if split is None:
            continue
        if split in tables:
            raise ValueError(f"{paths[split]} and {path} are both {split} data. Name one of them.")
        reader, delimiter = _sniff(path)
        readers.add(reader)
        tables[split], paths[split] = _rows(path, delimiter), path
    if len(readers) != 1:
        raise ValueError(
            f"{files[0].parent} holds several CSV files, but not train, validation and test "
            "tables of one kind. Name the file to use."
        )
    if _csv_pixels in readers:
        source = _csv_pixels.read(tables, paths, label_column, image_size)
    else:
        source = _csv_files.read(tables, paths, label_column)
    if gaps := list(filter(_MISSING.fullmatch, source.class_names)):
        raise ValueError(
            f"{files[0]} has the label {gaps[0]!r}, which marks a missing value. Label or remove "
            "those rows, or give the class another name."
        )
    return source
