"""The UCR archive's signals: NAME_TRAIN.tsv and NAME_TEST.tsv, with the class first in each row."""

import re
import warnings
from pathlib import Path

import numpy as np

from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import split_in_name
from keras_capsules.data.layouts import _opening
from keras_capsules.data.tables import _columns, _value_rows
from keras_capsules.data.tables._text import Table

_FILES = r"_(?-i:TRAIN|TEST)\.(tsv|txt)$"
_LABEL_FIRST = Options(label_column="first")


class Ucr(Layout):
    name = "ucr"

    def claims(self, path: Path, options: Options) -> bool:
        if not _opening.holds(path, _FILES) or options.label_column or options.group_column:
            return False
        table = Table(_opening.data_files(path, _FILES)[0])
        first = _value_rows.first_row(table, options)
        if first is None or any(len(r.cells) >= len(first.cells) for r in table.head if r < first):
            return False
        return not all(re.fullmatch(r"1?\d?\d|2[0-5]\d", cell) for cell in first.cells[1:])

    def read(self, path: Path, options: Options) -> Contents:
        files = _opening.data_files(path, _FILES)
        if len({file.stem.rpartition("_")[0] for file in files}) != 1:
            raise ValueError(f"{path} holds no UCR data set, or several. Give each its own folder.")
        by_split = {split_in_name(file.stem): file for file in reversed(files)}  # .tsv before .txt
        contents = Contents({}, sample_kind="signal")
        for split, file in ({"train": path} if path.is_file() else by_split).items():
            rows = _value_rows.read(file, _LABEL_FIRST, gaps=True)
            labels = _columns.Columns(file, None, rows.text, Options()).labels(rows.stated)
            contents.parts[str(split)] = Part(_filled(rows.values, file), labels)
            contents.notes.append(f"Rows for {split}: {file.name}, with the labels first.")
        return contents


def _filled(values: np.ndarray, file: Path) -> np.ndarray:
    """The archive pads short signals with NaN, and marks gaps with it."""
    gaps = np.isnan(values)
    rows = np.flatnonzero(gaps.any(axis=1) & ~gaps.all(axis=1))
    for row in rows:
        known = np.flatnonzero(~gaps[row])
        values[row] = np.interp(np.arange(values.shape[1]), known, values[row, known])
    if rows.size:
        warnings.warn(
            f"{rows.size} signal(s) in {file} hold NaN. Gaps are bridged by a line, and an end "
            "keeps its last value.",
            stacklevel=2,
        )
    return values
