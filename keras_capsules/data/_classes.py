"""From a layout's labels to class numbers, or to a multi-hot row for each sample."""

import dataclasses
import warnings
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from keras_capsules.data._contract import Contents
from keras_capsules.data._names import class_name, listing, loosely, option, sorted_names

Numbered = tuple[dict[str, np.ndarray], list[str]]

_SLIPS, _ENOUGH_TO_TELL = 0.01, 30  # a share of the samples, and samples
_ALPHABET = 10  # letters that occur in both cases


def numbered(contents: Contents, origin: str) -> Contents:
    given = {split: part.labels for split, part in contents.parts.items()}
    for split, part in contents.parts.items():
        count = len(part.labels) if callable(part.samples) else len(part.samples)
        if not count:
            raise ValueError(f"{origin} holds no {split} sample. Add some, or remove the split.")
        for what, values in (("labels", part.labels), ("groups", part.groups)):
            if values is not None and len(values) != count:
                raise ValueError(
                    f"{origin} ({split}) holds {count} images but {what} for {len(values)}. "
                    "Give one for each."
                )
    if any(not isinstance(y, np.ndarray) and isinstance(y[0], list) for y in given.values()):
        labels, names = _from_lists(given)
    else:
        arrays = {split: _checked(y, f"{origin} ({split})") for split, y in given.items()}
        labels, names = _from_arrays(arrays, contents.class_names, origin)
    notes = list(contents.notes)
    if len(merged := _usual_spellings(names, labels)) < len(names) and not contents.class_names:
        spellings = listing([name for name in names if name not in merged])
        notes.append(
            f"These spellings are merged with a class that has nearly the same name: {spellings}."
        )
        labels = {
            split: renumber_labels(y, names, merged, _spelled_as(names, merged))
            for split, y in labels.items()
        }
        names = merged
    parts = {s: dataclasses.replace(part, labels=labels[s]) for s, part in contents.parts.items()}
    return dataclasses.replace(contents, parts=parts, class_names=names, notes=notes)


def _checked(labels: ArrayLike, where: str) -> np.ndarray:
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


def _from_lists(labels: Mapping[str, Sequence[Sequence[Hashable]]]) -> Numbered:
    rows = [row for part in labels.values() for row in part]
    written = {label: class_name(label) for label in {label for row in rows for label in row}}
    names = sorted_names(written.values())
    place = {name: index for index, name in enumerate(names)}
    number = {label: place[name] for label, name in written.items()}
    single = all(len(row) == 1 for row in rows)
    encoded = {}
    for split, part in labels.items():
        if single:
            encoded[split] = np.array([number[row[0]] for row in part], "int32")
        else:
            encoded[split] = np.zeros((len(part), len(names)), "uint8")
            for index, row in enumerate(part):
                encoded[split][index, [number[label] for label in row]] = 1
    return encoded, names


def _from_arrays(
    labels: dict[str, np.ndarray], names: Sequence[str] | None, origin: str
) -> Numbered:
    if len({y.shape[1:] for y in labels.values()}) > 1:
        raise ValueError(f"The splits of {origin} hold labels of different forms. Use one form.")
    first = next(iter(labels.values()))
    if first.ndim == 1 and (names is None or first.dtype.kind in "SUO"):
        if any(y.dtype.kind == "O" for y in labels.values()):  # which may not sort
            return _from_lists({split: y[:, None].tolist() for split, y in labels.items()})
        kinds = {split: np.unique(y, return_inverse=True) for split, y in labels.items()}
        numbers, found = _from_lists({s: kind[:, None].tolist() for s, (kind, _) in kinds.items()})
        return {split: numbers[split][which] for split, (_, which) in kinds.items()}, found
    names = [str(n) for n in range(first.shape[1])] if names is None else list(names)
    for y in labels.values():
        if (y.shape[1] != len(names)) if y.ndim == 2 else not 0 <= y.min() <= y.max() < len(names):
            raise ValueError(
                f"{origin} holds labels out of range for its {len(names)} classes. Count from 0."
            )
    if first.ndim == 2 and all((y.sum(axis=1) == 1).all() for y in labels.values()):
        labels = {split: y.argmax(axis=1) for split, y in labels.items()}
    return {split: y.astype("int32") for split, y in labels.items()}, names


def _usual_spellings(names: Sequence[str], labels: Mapping[str, np.ndarray]) -> list[str]:
    """Each class in its most frequent spelling. In an alphabet, `a` and `A` are two classes."""
    counts = sum(class_counts(y, len(names)) for y in labels.values())
    usual: dict[str, str] = {}
    for place in np.argsort(np.negative(counts), kind="stable"):
        usual.setdefault(loosely(names[place]), names[place])
    letters = [name for name in names if len(name) == 1 and name not in usual.values()]
    return sorted_names([*usual.values(), *(letters if len(letters) >= _ALPHABET else ())])


def _spelled_as(names: Sequence[str], merged: Sequence[str]) -> dict[str, str]:
    usual = {loosely(name): name for name in merged}
    return {name: usual[loosely(name)] for name in names if name not in merged}


def warn_of_contradictions(table: pd.DataFrame) -> None:
    """For a table in the source's order."""
    labels = table["label"].to_numpy()
    if len(rows := np.flatnonzero(labels != labels[table["copy"]])):
        pair = (rows[0], table["copy"][rows[0]])
        shown = " and ".join(f"{table['name'][k]} ({labels[k]})" for k in pair)
        warnings.warn(
            f"{len(rows):,} sample(s) are copies of one with a different label, such as {shown}. "
            "A run names them all in samples.csv. Check their labels.",
            stacklevel=4,
        )


def refuse_stray_labels(table: pd.DataFrame, labels: np.ndarray) -> None:
    """A few slips must not make all of the data multi-label."""
    odd = np.flatnonzero(labels.sum(axis=1) != 1) if labels.ndim == 2 else labels[:0]
    if 0 < len(odd) <= max(_SLIPS * len(labels), len(labels) >= _ENOUGH_TO_TELL):
        shown = [f"{table['name'][k]} ({table['label'][k] or 'no label'})" for k in odd]
        raise ValueError(
            f"Only {len(odd):,} of {len(labels):,} samples have several labels or none: "
            f"{listing(shown, 5)}. Give each of them one. If the data is meant to be multi-label, "
            f"state {option('multi_label')}."
        )


def spelled(labels: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return each sample's class, or its several, as text."""
    texts = np.array(names, object)
    return (
        texts[labels]
        if labels.ndim == 1
        else np.array(["|".join(texts[x > 0]) for x in labels], object)
    )


def strata_of(labels: np.ndarray) -> np.ndarray:
    """Each sample's class, or the rarest of its classes."""
    if labels.ndim == 1:
        return labels
    return np.argmax(labels / np.maximum(labels.sum(axis=0), 1), axis=1)


def class_counts(labels: np.ndarray, classes: int) -> np.ndarray:
    if labels.ndim == 2:
        return labels.sum(axis=0, dtype=int)
    return np.bincount(labels, minlength=classes)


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
    """Labels of the classes `names`, as numbers of the classes `wanted`. Only names can match."""
    renamed = {}
    for old, new in (class_map or {}).items():
        for name, known, owner in ((old, names, "data"), (new, wanted, "model")):
            if _place(name, known) is None:
                raise ValueError(
                    f"--class-map names {name!r}, but the {owner}'s classes are {listing(known)}."
                )
        renamed[_place(old, names)] = new
    places = [_place(renamed.get(number, name), wanted) for number, name in enumerate(names)]
    if unknown := [name for name, place in zip(names, places, strict=True) if place is None]:
        raise ValueError(
            f"The model does not know the classes {listing(unknown)}. It knows {listing(wanted)}. "
            "Say which is which with --class-map, as in "
            f"--class-map {','.join(f'{name}=NAME' for name in unknown[:2])}."
        )
    if labels.ndim == 1:
        return np.array(places, "int32")[labels]
    rows = np.zeros((len(labels), len(wanted)), labels.dtype)
    for column, place in zip(labels.T, places, strict=True):
        rows[:, place] |= column
    return rows


def _place(name: str, names: Sequence[str]) -> int | None:
    """Letter case does not matter, unless it tells two of the `names` apart."""
    if name in names:
        return list(names).index(name)
    alike = [place for place, other in enumerate(names) if other.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 and len(name) > 1 else None
