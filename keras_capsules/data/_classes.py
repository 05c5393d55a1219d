"""From a layout's labels to class numbers, or to a multi-hot row for each sample."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from keras_capsules.data._contract import Contents
from keras_capsules.data._names import (
    class_name,
    listing,
    normalize_name,
    option,
    sorted_names,
    warn,
)

_Encoded = tuple[dict[str, np.ndarray], list[str]]  # each split's labels, and the class names

_STRAY_SHARE, _MIN_SAMPLES_FOR_A_STRAY = 0.01, 30
_ALPHABET = 10  # letters that occur in both cases


def number_classes(contents: Contents, origin: str) -> Contents:
    """Return the contents with their labels checked and encoded, and with their class names."""
    for split, part in contents.parts.items():
        if not (count := len(part.labels if callable(part.samples) else part.samples)):
            raise ValueError(f"{origin} holds no {split} sample. Add some, or remove the split.")
        for what, values in (("labels", part.labels), ("groups", part.groups)):
            if values is not None and len(values) != count:
                raise ValueError(
                    f"{origin} ({split}) holds {count} images but {what} for {len(values)}. "
                    "Give one for each."
                )
        if missing := _count_missing(part.labels):
            raise ValueError(
                f"{origin} ({split}) holds {missing} label(s) that are None or NaN. Label those "
                "samples, or leave them out."
            )
    given, notes = {split: part.labels for split, part in contents.parts.items()}, contents.notes
    if any(not isinstance(y, np.ndarray) and isinstance(y[0], list) for y in given.values()):
        labels, names = _encode_lists(given)
    else:
        arrays = {split: _checked_array(y, f"{origin} ({split})") for split, y in given.items()}
        labels, names = _encode_arrays(arrays, contents.class_names, origin)
    if not contents.class_names and (variants := _spelling_variants(names, labels)):
        note = "These spellings are merged with a class that has nearly the same name"
        notes = [*notes, f"{note}: {listing(list(variants))}."]
        kept = sorted_names(name for name in names if name not in variants)
        labels = {split: renumber_labels(y, names, kept, variants) for split, y in labels.items()}
        names = kept
    parts = {s: dataclasses.replace(part, labels=labels[s]) for s, part in contents.parts.items()}
    return dataclasses.replace(contents, parts=parts, class_names=names, notes=notes)


def _count_missing(labels: Any) -> int:
    """Count the labels that are None or NaN, which would otherwise become classes of that name."""
    if isinstance(labels, np.ndarray) and labels.dtype != object:
        return 0  # `_checked_array` refuses a NaN among numbers
    rows = (row if isinstance(row, list) else [row] for row in labels)
    return int(pd.isna(pd.Series([label for row in rows for label in row], dtype=object)).sum())


def _checked_array(labels: ArrayLike, where: str) -> np.ndarray:
    y = np.asarray(labels)
    y = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
    if y.ndim > 2 or (y.ndim == 2 and not np.isin(y, (0, 1)).all()):
        raise ValueError(
            f"{where} holds labels of shape {y.shape} that are not rows of 0 and 1. Give each "
            "sample its class, or a 0 or a 1 for each class."
        )
    if y.dtype.kind == "f" and not (np.isfinite(y) & (y == np.round(y))).all():
        raise ValueError(f"{where} holds labels that are NaN or not whole numbers. Correct them.")
    return y


def _encode_lists(labels: Mapping[str, Sequence[Sequence[Hashable]]]) -> _Encoded:
    rows = [row for part in labels.values() for row in part]
    spellings = {label: class_name(label) for label in {label for row in rows for label in row}}
    names = {name: k for k, name in enumerate(sorted_names(spellings.values()))}
    numbers = {label: names[name] for label, name in spellings.items()}
    if all(len(row) == 1 for row in rows):
        encoded = np.array([numbers[label] for (label,) in rows], "int32")
    else:
        encoded = np.zeros((len(rows), len(names)), "uint8")
        for index, row in enumerate(rows):
            encoded[index, [numbers[label] for label in row]] = 1
    parts = np.split(encoded, np.cumsum([len(part) for part in labels.values()])[:-1])
    return dict(zip(labels, parts, strict=True)), list(names)


def _encode_arrays(
    labels: dict[str, np.ndarray], names: Sequence[str] | None, origin: str
) -> _Encoded:
    if len({y.shape[1:] for y in labels.values()}) > 1:
        raise ValueError(f"The splits of {origin} hold labels of different forms. Use one form.")
    first = next(iter(labels.values()))
    if first.ndim == 1 and (names is None or first.dtype.kind in "SUO"):
        if any(y.dtype == object for y in labels.values()):  # which may not sort
            return _encode_lists({split: y[:, None].tolist() for split, y in labels.items()})
        unique = {split: np.unique(y, return_inverse=True) for split, y in labels.items()}
        numbers, names = _encode_lists({s: x[:, None].tolist() for s, (x, _) in unique.items()})
        return {split: numbers[split][inverse] for split, (_, inverse) in unique.items()}, names
    names = [str(n) for n in range(first.shape[1])] if names is None else list(names)
    for y in labels.values():
        if (y.shape[1] != len(names)) if y.ndim == 2 else not 0 <= y.min() <= y.max() < len(names):
            raise ValueError(
                f"{origin} holds labels out of range for its {len(names)} classes. Count from 0."
            )
    if first.ndim == 2 and all((y.sum(axis=1) == 1).all() for y in labels.values()):
        labels = {split: y.argmax(axis=1) for split, y in labels.items()}
    return {split: y.astype("int32") for split, y in labels.items()}, names


def _spelling_variants(names: Sequence[str], labels: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Map each rarer spelling of a class to its most frequent one."""
    counts = sum(class_counts(y, len(names)) for y in labels.values())
    best: dict[str, str] = {}
    for index in np.argsort(np.negative(counts), kind="stable"):
        best.setdefault(normalize_name(names[index]), names[index])
    variants = {name: other for name in names if (other := best[normalize_name(name)]) != name}
    is_alphabet = sum(len(name) == 1 for name in variants) >= _ALPHABET  # `a` is then not `A`
    return {name: other for name, other in variants.items() if len(name) != 1 or not is_alphabet}


def warn_of_contradictions(table: pd.DataFrame) -> None:
    """Warn of copies that have different labels. The table must be in the source's order."""
    labels = table["label"].to_numpy()
    if len(rows := np.flatnonzero(labels != labels[table["copy"]])):
        pair = (f"{table['name'][k]} ({labels[k]})" for k in (rows[0], table["copy"][rows[0]]))
        warn(
            f"{len(rows):,} sample(s) are copies of one with a different label, such as "
            f"{' and '.join(pair)}. A run names them all in samples.csv. Check their labels."
        )


def refuse_stray_labels(table: pd.DataFrame, labels: np.ndarray) -> None:
    """Keep a few mistakes from making all of the data multi-label."""
    odd = np.flatnonzero(labels.sum(axis=1) != 1) if labels.ndim == 2 else labels[:0]
    if 0 < len(odd) <= max(_STRAY_SHARE * len(labels), len(labels) >= _MIN_SAMPLES_FOR_A_STRAY):
        shown = [f"{table['name'][k]} ({table['label'][k] or 'no label'})" for k in odd]
        raise ValueError(
            f"Only {len(odd):,} of {len(labels):,} samples have several labels or none: "
            f"{listing(shown, 5)}. Give each of them one. If the data is meant to be multi-label, "
            f"state {option('multi_label')}."
        )


def labels_as_text(labels: np.ndarray, names: Sequence[str]) -> np.ndarray:
    texts = np.array(names, object)
    if labels.ndim == 1:
        return np.asarray(texts[labels])
    return np.array(["|".join(texts[row > 0]) for row in labels], object)


def strata_of(labels: np.ndarray) -> np.ndarray:
    """Return each sample's class, or the rarest of its classes."""
    return labels if labels.ndim == 1 else np.argmax(labels / np.maximum(labels.sum(axis=0), 1), 1)


def class_counts(labels: np.ndarray, classes: int = 0) -> np.ndarray:
    if labels.ndim == 2:
        return labels.sum(axis=0, dtype=int)
    return np.bincount(labels, minlength=classes)


def num_classes_in(labels: np.ndarray) -> int:
    return int(np.count_nonzero(class_counts(labels)))


def check_classes(names: Sequence[str], labels: np.ndarray) -> None:
    if len(names) < 2:
        raise ValueError(
            f"The data has a single class, {listing(names)}. A classifier needs at least two."
        )
    counts = class_counts(labels, len(names))
    if missing := [name for name, count in zip(names, counts, strict=True) if not count]:
        raise ValueError(
            f"The training data has no image of {listing(missing)}. Add some, correct the "
            "class's spelling, or remove the class."
        )


def renumber_labels(
    labels: np.ndarray,
    names: Sequence[str],
    wanted: Sequence[str],
    class_map: Mapping[str, str] | None = None,
) -> np.ndarray:
    """Turn labels of the classes `names` into numbers of the classes `wanted`, matched by name."""
    renamed = {}
    for old, new in (class_map or {}).items():
        for name, known, owner in ((old, names, "data"), (new, wanted, "model")):
            if _index_of(name, known) is None:
                raise ValueError(
                    f"--class-map names {name!r}, but the {owner}'s classes are {listing(known)}."
                )
        renamed[_index_of(old, names)] = new
    numbers = [_index_of(renamed.get(k, name), wanted) for k, name in enumerate(names)]
    if unknown := [name for name, number in zip(names, numbers, strict=True) if number is None]:
        raise ValueError(
            f"The model does not know the classes {listing(unknown)}. It knows {listing(wanted)}. "
            "Say which is which with --class-map, as in "
            f"--class-map {','.join(f'{name}=NAME' for name in unknown[:2])}."
        )
    if labels.ndim == 1:
        return np.array(numbers, "int32")[labels]
    rows = np.zeros((len(labels), len(wanted)), labels.dtype)
    for column, number in zip(labels.T, numbers, strict=True):
        rows[:, number] |= column
    return rows


def _index_of(name: str, names: Sequence[str]) -> int | None:
    """Find a class. Letter case does not matter, unless it tells two of the `names` apart."""
    if name in names:
        return list(names).index(name)
    matches = [k for k, other in enumerate(names) if other.casefold() == name.casefold()]
    return matches[0] if len(matches) == 1 and len(name) > 1 else None
