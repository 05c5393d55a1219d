"""Release 0.1's reading of a source, mistakes included, for the runs and searches that it stored.

It is used only where today's reading gives another fingerprint, and its result only if that has
the stored one. So it needs no checks and no messages, and it must never change.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules.data import _values
from keras_capsules.data._contract import Contents, Options, Part
from keras_capsules.data._names import SPLIT_NAMES
from keras_capsules.data._release_0_1 import _csv
from keras_capsules.data._release_0_1._csv import SUFFIXES, split_in_name
from keras_capsules.data._sample_files import in_order, sample_files, subfolders
from keras_capsules.data.layouts import _arrays, _idx, _known, _matlab, _tfds

ARGUMENTS = (
    *("source", "image_size", "channels", "validation_fraction", "test_fraction"),
    *("limit", "seed", "skip_unreadable", "label_column", "viewpoints"),
)
_KINDS = {"mat": r"\.mat$", "idx": r"idx\d-ubyte(\.gz)?$", "npz": r"\.npz$", "csv": r"\.(csv|tsv)$"}


def read(arguments: dict[str, Any]) -> Contents:
    path = Path(arguments["source"])
    contents = _path(path, arguments) if path.exists() else _tfds.as_prepared(str(path), Options())
    for part in contents.parts.values():
        if isinstance(part.samples, np.ndarray):
            white = _values.white_of(_values.span_of(part.samples, ""), "")
            part.samples = _values.converted(part.samples, white)
    contents.sample_kind = "image"
    return _known.recognised(contents, path.name)


def _path(path: Path, arguments: dict[str, Any]) -> Contents:
    entries = in_order(path) if path.is_dir() else [path]
    found = {
        kind: [p for p in entries if re.search(rule, p.name, re.I) and p.is_file()]
        for kind, rule in _KINDS.items()
    }
    kind, files = next(((kind, files) for kind, files in found.items() if files), (None, []))
    if path.is_dir():
        splits = {
            SPLIT_NAMES[folder.name.lower()]: folder
            for folder in subfolders(path)
            if folder.name.lower() in SPLIT_NAMES and subfolders(folder)
        }
        names = [folder.name for folder in subfolders(path)]
        classes = [n for n in names if not split_in_name(n) and n.lower() != "images"]
        noted = len(classes) > 1 and not any(split_in_name(file.stem) for file in files)
        if kind is None or splits or noted:
            return _folders(splits or {"train": path})
    if kind == "mat":
        return _as_svhn(files)
    if kind == "idx":
        return _idx.as_stored(path)
    if kind == "npz":
        return _arrays.Npz().read(files[0], Options())
    return _csv.read(files, arguments["label_column"], arguments["image_size"])


def _folders(splits: dict[str, Path]) -> Contents:
    parts = {}
    for split, parent in splits.items():
        rows = [(f, [c.name]) for c in subfolders(parent) for f in sample_files(c, SUFFIXES)]
        if rows:
            parts[split] = Part(*map(list, zip(*rows, strict=True)))
    return Contents(parts)


def _as_svhn(files: list[Path]) -> Contents:
    parts = {}
    for file in files:
        if split := split_in_name(file.stem) or ("train" if len(files) == 1 else None):
            content = _matlab.variables(file)
            y = content["y"].ravel()
            x = np.moveaxis(content["X"], 3, 0)
            parts[split] = Part(x, np.where(y == 10, 0, y), order=np.arange(len(y)))
    return Contents(parts, digits=True, standardize=True)
