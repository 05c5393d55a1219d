"""What every reader returns: labelled parts whose images need not be decoded yet."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from keras_capsules.data._images import Encoded

Fetch: TypeAlias = Callable[[np.ndarray], Iterator[tuple[str, Encoded]]]
"""Yields the name and the file of each image, for ascending indices."""

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}


@dataclass
class Part:
    images: np.ndarray | Fetch
    labels: np.ndarray  # class numbers, or a multi-hot row for each image
    order: np.ndarray | None = None  # if neighbours overlap: the indices in their original order


@dataclass
class Source:
    parts: dict[str, Part]  # "train", and perhaps "validation" and "test"
    class_names: list[str]
    digits: bool = False
    augment: tuple[str, ...] = ("shift",)
    standardize: bool = False
    crop: int | None = None


def from_files(paths: Sequence[Path | str]) -> Fetch:
    return lambda indices: ((str(paths[i]), paths[i]) for i in indices)


def split_in_name(name: str) -> str | None:
    """The split that a word in a file name or key stands for."""
    words = re.split(r"[^a-z0-9]+", name.lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), None)


def class_name(label: Any) -> str:
    """One spelling for each class: 3, 3.0 and "3" are the same, and so are Unicode's forms."""
    text = label.decode() if isinstance(label, bytes) else str(label)
    text = unicodedata.normalize("NFC", text).strip()
    spelled_out = re.fullmatch(r"-?\d+(\.\d+|(\.\d+)?[eE][-+]\d\d)", text)
    return str(int(float(text))) if spelled_out and float(text).is_integer() else text


def sorted_names(names: Iterable[str]) -> list[str]:
    """Numbers by value, and otherwise by code point."""
    unique = sorted(set(names))
    return sorted(unique, key=int) if all(re.fullmatch(r"-?\d+", n) for n in unique) else unique


def named_source(
    images: Mapping[str, np.ndarray | Fetch], labels: Mapping[str, Sequence[Sequence[str]]]
) -> Source:
    """Number the classes, given each image's class names in each part."""
    rows = [row for part in labels.values() for row in part]
    names = sorted_names(name for row in rows for name in row)
    number = {name: index for index, name in enumerate(names)}
    single = all(len(row) == 1 for row in rows)
    parts = {}
    for split, part in labels.items():
        if single:
            encoded = np.array([number[row[0]] for row in part], "int32")
        else:
            encoded = np.zeros((len(part), len(names)), "uint8")
            for index, row in enumerate(part):
                encoded[index, [number[name] for name in row]] = 1
        parts[split] = Part(images[split], encoded)
    return Source(parts, names)


def listing(items: Sequence[Any], limit: int = 8) -> str:
    shown = ", ".join(map(repr, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"
