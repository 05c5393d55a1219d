"""Tables with a label and all the pixels or samples of one image or signal in each row."""

import math
import re
import warnings
from pathlib import Path

import numpy as np

from keras_capsules.data import _values
from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import class_name, listing, option, split_in_name
from keras_capsules.data._values import joint, span_of
from keras_capsules.data.layouts import _opening
from keras_capsules.data.tables import _columns, _value_rows
from keras_capsules.data.tables._text import table_at
from keras_capsules.data.tables._value_rows import ValueRows

_FEW_CLASSES = 50


class ValueTable(Layout):
    name = "value-table"
    options = ("label_column", "split_column", "group_column", "label_separator")

    def claims(self, path: Path, options: Options) -> bool:
        tables = _opening.leading(path)
        if path.is_dir() and _opening.has_class_folders(_opening.unwrapped(path), tables):
            return False
        arrays = path.is_dir() and _opening.holds(path, r"\.npy$")
        sure = [t for t in tables if t == path or (not arrays and t.suffix.lower() != ".txt")]
        return bool(sure) or any(_holds_values(table, options) for table in tables)

    def read(self, path: Path, options: Options) -> Contents:
        alone = _opening.leading(path)
        tables = _opening.by_split(
            path, lambda t: [t] == alone or _holds_values(t, options), "values"
        )
        training: list[ValueRows] = []

        def rows(table: Path, split: str) -> _opening.Rows:
            found = _value_rows.read(table, options)
            columns = _columns.Columns(table, found.heading, found.text, options)
            groups, splits = columns.groups(), columns.splits(found.stated)
            chosen = found.stated or _label_columns(found, columns, training)
            training.append(found)
            labels = columns.labels(chosen)
            columns.take("values", found.places)
            part = Part(found.values, labels, groups, columns=columns.others())
            return _opening.Rows(part, splits, columns.note())

        contents = _opening.joined(tables, rows)
        contents.sample_kind = _shape(contents, training[0], options, str(tables["train"]))
        return contents


def _holds_values(table: Path, options: Options) -> bool:
    return _value_rows.first_row(table_at(table), options) is not None


def _label_columns(
    found: ValueRows, columns: _columns.Columns, earlier: list[ValueRows]
) -> list[int]:
    """Empty where the headings settle it. An end column is moved out of the values."""
    free = columns.candidates()
    if any(_columns.LABEL_HEADING.fullmatch(columns.title(c)) for c in free):
        return []
    likely = [c for c in free if columns.is_class_like(c)]
    repeating = [c for c in free if columns.frame[c].duplicated().any()]
    if earlier and not free and len(found.places) == len(earlier[0].places):
        raise _columns.UnlabelledError
    if earlier and earlier[0].stated and earlier[0].heading == found.heading:
        label = earlier[0].stated[0]  # the other splits follow the training table
    elif likely or len(repeating) == 1:
        if len(likely) > 1 and (likely[0] != 0 or found.values.dtype != np.uint8):
            return []
        label = (likely or repeating)[0]
        if len(likely) > 1:
            warnings.warn(
                f"The labels of {columns.path} are taken from its first column, and not from "
                f"{listing([columns.title(c) or c + 1 for c in likely[1:]])}. To choose, state "
                f"{option('label_column')}.",
                stacklevel=2,
            )
    else:
        label = found.places[end_with_labels(found, columns.path)]
    if label in found.places:
        end = 0 if label == found.places[0] else -1
        columns.frame[label] = [class_name(value) for value in found.values[:, end].tolist()]
        found.values = found.values[:, :-1] if end else found.values[:, 1:]
        found.places.remove(label)
    found.stated = [label]
    return [label]


def end_with_labels(found: ValueRows, path: Path) -> int:
    """0 or -1: the end column that looks most like classes."""
    values, first, last = found.values, 0, 0
    if values.ndim == 2 and not found.holds_pixels and len(found.places) > 1:
        inner = span_of(values[:, 1:-1], str(path))
        first, last = (
            _likeness(values[:, end], values[:, beside], inner.low, inner.high)
            for end, beside in ((0, 1), (-1, -2))
        )
    choose = f"state {option('label_column')} as first or last, or add a heading `label`."
    if not (first or last):
        raise _columns.UnlabelledError(
            f"{path} has no label column: neither end holds a few whole numbers. Add one, {choose}"
        )
    if first == last:
        doubt, count = f"Both end columns of {path} look like classes.", values.shape[1] - 1
        if count not in (c * math.isqrt(count // c) ** 2 for c in (1, 3)):
            raise ValueError(f"{doubt} To choose, {choose}")
        warnings.warn(
            f"{doubt} The first is used, as is usual for images. Else {choose}", stacklevel=2
        )
    return 0 if first >= last else -1


def _likeness(column: np.ndarray, beside: np.ndarray, low: float, high: float) -> int:
    """The number of signs that a column holds classes, or 0 if it cannot."""
    kinds, counts = np.unique(column.astype("float64"), return_counts=True)
    if (kinds != np.round(kinds)).any() or not 2 <= len(kinds) <= max(len(column) * 0.7, 2):
        return 0
    signs = (
        len(kinds) <= _FEW_CLASSES,
        kinds[-1] - kinds[0] == len(kinds) - 1,
        max(low - kinds[0], kinds[-1] - high) > (high - low) / 10,
        counts.max() < 0.9 * len(column),
        not 0.5 <= len(np.unique(beside)) / len(kinds) <= 2,
    )
    return 1 + sum(map(bool, signs))


def _shape(contents: Contents, found: ValueRows, options: Options, name: str) -> str | None:
    """Give the rows their axes, where the headings say more than the values do."""
    span = joint([span_of(part.samples, name) for part in contents.parts.values()])
    count, *channels = found.values.shape[1:]
    kind = options.sample_kind or ("image" if found.holds_pixels else None)
    if any(part.samples.shape[1:] != (count, *channels) for part in contents.parts.values()):
        raise ValueError(
            f"The other tables' rows are not as long as those of {name}. Make them so."
        )
    if not channels:
        return kind
    square = math.isqrt(count) ** 2 == count and channels == [3] and span.can_be_pixels
    kind = kind or ("image" if square or len(options.image_size or ()) == 2 else "signal")
    sides = _values.unflattened(count, span, kind, options.image_size, name)[:-1]
    for part in contents.parts.values():
        part.samples = part.samples.reshape(len(part.samples), *sides, -1)
    return kind


# The UCR archive's signals: NAME_TRAIN.tsv and NAME_TEST.tsv, with the class first in each row.

_FILES = r"_(?-i:TRAIN|TEST)\.(tsv|txt)$"
_LABEL_FIRST = Options(label_column="first")


class Ucr(Layout):
    name = "ucr"

    def claims(self, path: Path, options: Options) -> bool:
        if not _opening.holds(path, _FILES) or options.label_column or options.group_column:
            return False
        table = table_at(_opening.data_files(path, _FILES)[0])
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
