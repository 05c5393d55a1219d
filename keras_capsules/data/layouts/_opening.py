"""What the layouts share: which files at a path hold the data, and errors for damaged ones."""

import contextlib
import gzip
import io
import os
import re
import struct
import warnings
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_capsules.data._contract import Contents, Options, Part
from keras_capsules.data._names import (
    is_storage,
    listing,
    option,
    split_in_name,
    splits_in_name,
    stem_of,
)
from keras_capsules.data._sample_files import holds_samples, in_order, kinds_of, subfolders
from keras_capsules.data.tables._columns import UnlabelledError
from keras_capsules.data.tables._named_files import holds_only_tables

MAX_BYTES = 2**35  # of one array that is read whole
DATA_FILES = r"\.(csv|tsv|xlsx|npz|npy|mat|mat\.gz)$|idx\d-ubyte(\.gz)?$|_TRAIN\.txt$"

_NO_CLASS = ("unknown", "unlabeled", "unlabelled")


class TooLargeError(ValueError):
    pass


class NoDataSetError(ValueError):
    """The files are whole, but hold no samples with labels."""


def require_room(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise TooLargeError(
            f"{path} holds {size / 2**30:,.0f} GiB in one array, and at most {MAX_BYTES >> 30} are "
            "read into memory. Save it as an .npy file, which is read from the disk as needed."
        )


@contextlib.contextmanager
def reading(path: Path, kind: str, *others: type[Exception]) -> Iterator[None]:
    """Turn a parser's many errors into one that names the file."""
    errors: tuple[type[Exception], ...] = (OSError, EOFError, ValueError, zlib.error, struct.error)
    try:
        yield
    except errors + others as error:
        if isinstance(error, PermissionError | FileNotFoundError | TooLargeError):
            raise
        raise ValueError(
            f"{path} is truncated, damaged or not {kind} ({error}). Copy or download it again."
        ) from None


def unzipped(path: Path) -> io.BufferedIOBase:
    """An open binary file, whether or not it is gzipped."""
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def unwrapped(path: Path) -> Path:
    """Past the folders that hold nothing but one folder of data, as unpacking an archive leaves."""
    while path.is_dir() and len(inner := subfolders(path)) == 1 and not inner[0].is_symlink():
        data = named(path, DATA_FILES) or split_in_name(inner[0].name)
        if data or not (subfolders(inner[0]) or named(inner[0], DATA_FILES)):
            break
        path = inner[0]
    return path


def named(path: Path, pattern: str) -> list[Path]:
    """`path` if it is such a file, or such files in it."""
    entries = in_order(path) if path.is_dir() else [path]
    return [p for p in entries if re.search(pattern, p.name, re.I) and p.is_file()]


def data_files(path: Path, pattern: str) -> list[Path]:
    return named(unwrapped(path), pattern)


def holds(path: Path, pattern: str) -> bool:
    """Whether such files are the data at `path`, and not notes beside folders of classes."""
    files = data_files(path, pattern)
    return bool(files) and not (path.is_dir() and has_class_folders(unwrapped(path), files))


def class_folders(split: Path) -> list[Path]:
    """Past one level or more of the likes of `training_set/training_set` and `train/images`."""
    inner = subfolders(split)
    if len(inner) != 1 or inner[0].is_symlink():
        return inner
    name = inner[0].name
    passing = is_storage(name) or name.lower() in _NO_CLASS or name == split.name
    return class_folders(inner[0]) if passing or split_in_name(name) else inner


def has_class_folders(root: Path, beside: Sequence[Path]) -> bool:
    def classes(folders: list[Path]) -> int:
        plain = (f for f in folders if not split_in_name(f.name) and f.name.lower() != "images")
        names = [folder.name for folder in plain if holds_samples(folder)]
        return 0 if all(map(is_storage, names)) else len(names)

    splits = [folder for folder in subfolders(root) if split_in_name(folder.name)]
    if any(classes(class_folders(folder)) > 1 for folder in splits):
        return True
    return classes(subfolders(root)) > 1 and not any(split_in_name(file.stem) for file in beside)


def passed_over(
    everything: Sequence[str], samples: Sequence[str], masks: Collection[str]
) -> Iterator[str]:
    """Notes on the files that lie among the samples, and are none."""
    if masks:
        example = os.path.basename(min(masks))
        yield f"{len(masks):,} mask(s) of other images, such as {example}, are passed over."
    if len(everything) > len(samples):
        others = sorted(set(everything).difference(samples))
        yield f"Not read as samples: {kinds_of(others)}, such as {os.path.basename(others[0])}."


def without_class_folders(root: Path, files: Sequence[str]) -> ValueError:
    return ValueError(
        f"{root} holds {kinds_of(files)}, such as {os.path.basename(files[0])}, but no class "
        "folders. Put each class's samples in a folder of its own, such as cats/ and dogs/, or "
        "give a table of file names and labels. If the class is in each file's name, state "
        f"{option('label_pattern')}, as in '^([^_]+)_'."
    )


# Telling masks from the images that they belong to.

_WORD = (
    "(?:mask|seg|segmentation|segmented|gt|ground[ _-]?truth|label|map|trimap|anno|annotation"
    "|outline|contour|roi)s?"
)
_HINT = re.compile(_WORD, re.I)
_MASK = re.compile(rf"^{_WORD}(?![a-z])|(?<![a-z]){_WORD}(?:[ _-]?\d\d?)?$", re.I)
_IMAGE = re.compile(r"(?<![a-z])(?:image|img|orig|original|raw|sat)$|^(?:image|img)(?![a-z])", re.I)
_FOLDER = re.compile(rf"(?:.*[ _-])?{_WORD}", re.I)


def is_mask_folder(name: str) -> bool:
    return bool(_FOLDER.fullmatch(name))


def bare_name(file: str) -> str:
    """What an image's name and its mask's have in common."""
    stem = stem_of(os.path.basename(file))
    return _IMAGE.sub("", _MASK.sub("", stem).strip(" _.-")).strip(" _.-").casefold()


def masks_among(files: Sequence[str], folder: str) -> set[str]:
    """Those that are named after another file in or below `folder`, and marked as a mask by their
    own name or by their folder's. In a folder called `masks`, any name will do."""
    start = 0 if folder == os.curdir else len(os.path.join(folder, ""))
    if not (hinted := [file for file in files if _HINT.search(file, start)]):
        return set()
    marked, sure = set(), set()
    for file in hinted:
        *above, name = file[start:].split(os.sep)
        if _MASK.search(stem_of(name)) or any(map(is_mask_folder, above)):
            marked.add(file)
        if "masks" in map(str.lower, above):
            sure.add(file)
    images = {bare_name(file) for file in files if file not in marked}
    return {file for file in marked if images and (file in sure or bare_name(file) in images)}


# Which of a folder's tables hold the data, and joining what they hold.

_LISTS = r"(train|val|test|label|list|annot|truth).*\.txt$"
_TABLES = (r"\.(csv|tsv)$", r"\.xlsx$", _LISTS)


def names_columns(options: Options) -> bool:
    columns = options.file_column, options.label_column, options.split_column, options.group_column
    return any(name is not None for name in (*columns, options.label_separator))


def tables_at(path: Path) -> list[Path]:
    """A file; a folder's tables; or those in its folders for splits or for annotations."""
    if path.is_file():
        return named(path, r"\.(csv|tsv|txt|tab|xlsx)$")
    root = unwrapped(path)
    inner = [f for f in subfolders(root) if split_in_name(f.name) or holds_only_tables(f)]
    found: list[Path] = []
    for kind in _TABLES:  # a later kind counts only for a split that has no table yet
        own = named(root, kind)
        own += [t for f in inner if not own or kind == _LISTS for t in named(f, kind)]
        covered = {None, *(split_of(table, path) for table in found)} if found else set()
        if not found or any(covered):
            own = [table for table in own if "submission" not in table.name.lower()]
            found += [table for table in own if split_of(table, path) not in covered]
    return found


def split_of(table: Path, root: Path) -> str | None:
    named = set(splits_in_name(table.stem))
    if not named and table.parent != unwrapped(root):
        return split_in_name(table.parent.name)
    return None if named >= {"train", "test"} else split_in_name(table.stem)


def leading(path: Path) -> list[Path]:
    """The tables that could hold the training data."""
    tables = tables_at(path)
    train = [table for table in tables if split_of(table, path) == "train"]
    return [table for table in train if "trainval" not in table.name.lower()] or train or tables


def by_split(path: Path, suits: Callable[[Path], bool], kind: str) -> dict[str, Path]:
    first = [table for table in leading(path) if suits(table)]
    if not first:
        raise ValueError(f"{path} holds no table of {kind}. Check the path.")
    if len(first) > 1:
        raise ValueError(
            f"{path} holds the tables {listing([t.name for t in first])}, and each could be the "
            "training data. Name the file to use."
        )
    chosen, own = {"train": first[0]}, split_of(first[0], path)
    for table in tables_at(path) if own == "train" else ():
        if (split := split_of(table, path)) in ("validation", "test"):
            if not suits(table):
                warnings.warn(f"Not used, as it has no labels or no {kind}: {table}", stacklevel=2)
            elif split in chosen:
                raise ValueError(f"{chosen[split]} and {table} are both {split} data. Keep one.")
            else:
                chosen[split] = table
    return chosen


class Rows(NamedTuple):
    """What one table holds."""

    part: Part
    splits: np.ndarray | None  # each row's, if it has a column for that
    note: str


def joined(tables: Mapping[str, Any], read: Callable[[Any, str], Rows]) -> Contents:
    pieces: dict[str, list[Part]] = {}
    contents = Contents({})
    for own, table in tables.items():
        try:
            part, splits, note = read(table, own)
        except UnlabelledError:
            if own == "train":
                raise
            warnings.warn(f"Not used, as it has no labels: {table}", stacklevel=2)
            continue
        contents.notes.append(note)
        if splits is None:
            pieces.setdefault(own, []).append(part)
            continue
        for split in dict.fromkeys(splits.tolist()):
            pieces.setdefault(split, []).append(rows_of(part, np.flatnonzero(splits == split)))
    contents.parts = {split: _concatenated(parts) for split, parts in pieces.items()}
    return contents


def rows_of(part: Part, rows: Sequence[int] | np.ndarray) -> Part:
    samples = (
        part.samples[rows] if hasattr(part.samples, "shape") else [part.samples[k] for k in rows]
    )
    groups = None if part.groups is None else np.asarray(part.groups)[rows]
    columns = {title: np.asarray(values)[rows] for title, values in (part.columns or {}).items()}
    return Part(samples, [part.labels[row] for row in rows], groups, columns=columns)


def _concatenated(parts: list[Part]) -> Part:
    def join(columns: Iterable[Any]) -> np.ndarray:
        each = zip(columns, parts, strict=True)
        return np.concatenate([[""] * len(part.labels) if x is None else x for x, part in each])

    if len(parts) == 1:
        return parts[0]
    titles = dict.fromkeys(title for part in parts for title in part.columns or ())
    return Part(
        join(part.samples for part in parts),
        [row for part in parts for row in part.labels],
        None if parts[0].groups is None else join(part.groups for part in parts),
        columns={k: join((part.columns or {}).get(k) for part in parts) for k in titles},
    )
