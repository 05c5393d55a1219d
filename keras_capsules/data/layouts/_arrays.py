"""Named arrays of many samples: in NumPy's files, in MATLAB's, or in memory."""

import contextlib
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import (
    class_name,
    group_rank,
    listing,
    option,
    split_in_name,
    warn,
    words,
    words_without_splits,
)
from keras_capsules.data._paths import data_files, holds_data_files
from keras_capsules.data._store import MappedArray
from keras_capsules.task import Samples

MAX_BYTES = 2**35  # of one array that is read whole

_SAMPLE_WORDS = {"x", "image", "images", "data"}
_RARER_SAMPLE_WORDS = {"signal", "signals", "volume", "volumes", "samples", "inputs", "imgs"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
_CLASS_NAMES = "class_names"
_MAX_OTHER_ARRAYS = 16


class TooLargeError(ValueError):
    """An array is too large to be read into memory."""


class NoDataSetError(ValueError):
    """The files are intact, but hold no samples with labels."""


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise TooLargeError(
            f"{path} holds {size / 2**30:,.0f} GiB in one array, and at most {MAX_BYTES >> 30} are "
            "read into memory. Save it as an .npy file, which is read from the disk as needed."
        )


@contextlib.contextmanager
def naming_damage(path: Path, kind: str, *others: type[Exception]) -> Iterator[None]:
    """Turn a parser's many errors into one that names the file."""
    errors: tuple[type[Exception], ...] = (OSError, EOFError, ValueError, zlib.error, struct.error)
    try:
        yield
    except (PermissionError, FileNotFoundError, TooLargeError):
        raise
    except errors + others as error:
        if "allow_pickle" in str(error) or "Python objects" in str(error):
            raise ValueError(
                f"{path} holds pickled objects, which are never loaded because they can run code. "
                "Save plain arrays of numbers or strings."
            ) from None
        raise ValueError(
            f"{path} is truncated, damaged or not {kind} ({error}). Copy or download it again."
        ) from None


def npz_names(path: Path) -> list[str]:
    with naming_damage(path, "an .npz file", zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        check_size(path, max((member.file_size for member in archive.infolist()), default=0))
        return [name.removesuffix(".npy") for name in archive.namelist()]


def npz_array(path: Path, name: str) -> np.ndarray:
    with naming_damage(path, "an .npz file", zipfile.BadZipFile), np.load(path) as archive:
        return np.asarray(archive[name])


def npy_array(path: Path) -> MappedArray:
    with naming_damage(path, "an .npy file"):
        return MappedArray.open(path)


def _by_split(names: Sequence[str], matches: Callable[[set[str]], object]) -> dict[str, list[str]]:
    """Return for each split the names whose words match."""
    splits: dict[str, list[str]] = {}
    for name in names:
        if matches(set(words(name))) and "names" not in words(name):
            splits.setdefault(split_in_name(name) or "train", []).append(name)
    return splits


def _named_by(names: Sequence[str], column: str | Sequence[str] | None) -> dict[str, list[str]]:
    """Return the arrays that an option names. `patient` names `train_patient` too."""
    return _by_split(names, set(words(column)).issubset) if isinstance(column, str) else {}


def _without(names: Sequence[str], taken: Mapping[str, list[str]]) -> list[str]:
    return [name for name in names if not any(name in some for some in taken.values())]


def sample_arrays(names: Sequence[str]) -> dict[str, list[str]]:
    others = [name for name in names if not _LABEL_WORDS & set(words(name))]
    common = _by_split(others, _SAMPLE_WORDS.intersection)
    return common or _by_split(others, _RARER_SAMPLE_WORDS.intersection)


def read_named_arrays(
    names: Sequence[str], get: Callable[[str], Samples], origin: Path | str, options: Options
) -> Contents:
    """Pair each split's samples with its labels and groups, by the arrays' names."""

    def load(name: str) -> Any:
        return array[:] if isinstance(array := get(name), MappedArray) and array.shape else array

    groups, labels = _named_by(names, options.group_column), _named_by(names, options.label_column)
    if options.label_column is not None and not labels:
        raise ValueError(
            f"{origin} has no array {options.label_column!r}. It holds {listing(names)}. Name one "
            f"of them with {option('label_column')}, or leave it out."
        )
    rest = _without(names, groups)
    labels = labels or _by_split(rest, _LABEL_WORDS.intersection)
    samples = sample_arrays(rest := _without(rest, labels))
    if "train" in labels and "test" in samples.keys() - labels.keys():
        warn(f"Not used, as it has no labels: {samples.pop('test')[0]}")
    counts = {len(some) for some in (*samples.values(), *labels.values())}
    if counts != {1} or samples.keys() != labels.keys():
        raise NoDataSetError(
            f"{origin} holds {listing(names)}. Each split needs one set of samples and one of "
            "labels, named like x_train and y_train, test-images and test-labels, or x and y. If "
            "a file holds one sample, put it with the others in a folder for its class."
        )
    if options.group_column and any(len(groups.get(split, ())) != 1 for split in samples):
        raise ValueError(
            f"{origin} holds {listing(names)}, but {option('group_column')} needs one array named "
            f"{options.group_column!r} for each split. Add them, or correct the name."
        )
    contents, others = Contents({}), _by_split(_without(rest, samples), bool)
    for split, (name,) in samples.items():
        part = contents.parts[split] = Part(get(name), load(labels[split][0]))
        if not part.samples.shape or not part.labels.shape or 0 in part.samples.shape[1:]:
            raise ValueError(f"{origin} holds no row for each sample in {name!r} and its labels.")
        if part.samples.dtype.kind in "OUS":
            raise ValueError(f"{origin} holds no numbers in {name!r}. Save the samples as numbers.")
        if split in groups:
            part.groups = _as_column(get(groups[split][0]))
        elif len(others.get(split, ())) <= _MAX_OTHER_ARRAYS:
            count = part.labels.size if 1 in part.labels.shape else len(part.labels)
            part.columns = dict(_other_columns(others.get(split, ()), get, count))
        contents.notes.append(f"Arrays for {split}: {name}, with the labels {labels[split][0]}.")
    if _CLASS_NAMES in names:
        contents.class_names = [class_name(name) for name in load(_CLASS_NAMES).ravel()]
    return contents


def _other_columns(
    names: Sequence[str], get: Callable[[str], Samples], count: int
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the arrays that hold a value for each sample. `mrn_test in b.npz` is headed `mrn`."""
    for name in names:
        with contextlib.suppress(ValueError):  # it is pickled, or damaged
            if math.prod((array := get(name)).shape) == count:
                pieces = re.split(r"([\W_]+)", name.partition(" in ")[0])
                title = "".join(piece for piece in pieces if not split_in_name(piece))
                yield title.strip("_- "), _as_column(array)


def _as_column(array: Any) -> np.ndarray:
    values = np.ravel(array[:] if array.shape else array)
    if values.dtype == object:  # MATLAB's cells
        return np.array(["".join(map(str, np.ravel(cell)[:1])) for cell in values])
    return values


def read_arrays_in_memory(source: object, options: Options) -> Contents:
    """Read `(x, y)`, or a dict of arrays that are named as in an `.npz` file."""
    if isinstance(source, tuple) and len(source) == 2 and not isinstance(source[0], tuple):
        source = {"x": source[0], "y": source[1]}
    if not isinstance(source, Mapping):
        raise ValueError(
            "`source` must be a path, a DataFrame of paths and labels, a dict of arrays, or "
            '(x, y). For splits of your own, name the arrays "x_train", "y_test" and so on. '
            f"Received: {type(source).__name__}"
        )
    arrays = {str(name): np.asarray(array) for name, array in source.items()}
    contents = read_named_arrays(list(arrays), arrays.__getitem__, "The data", options)
    for part in contents.parts.values():
        if part.labels.dtype == object and pd.isna(part.labels).any():
            raise ValueError("The labels hold missing values. Label or remove those samples.")
        if part.columns and "groups" in part.columns:
            part.groups = part.columns["groups"]
    return contents


def files_of_set(files: dict[str, Path], name: str) -> dict[str, Path]:
    """Return the files whose names differ from `name` only in split and role, or else all."""

    def set_name(name: str) -> list[str]:
        roles = _SAMPLE_WORDS | _RARER_SAMPLE_WORDS | _LABEL_WORDS
        return [w for w in words_without_splits(re.sub(r"idx\d", "", name)) if w not in roles]

    chosen = {other: file for other, file in files.items() if set_name(other) == set_name(name)}
    return chosen if len(chosen) > 1 else files


class ArrayFiles(Layout):
    """A layout whose files are known by a `pattern` in their names."""

    pattern: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ("label_column", "group_column")

    def claims(self, path: Path, options: Options) -> bool:
        return holds_data_files(path, self.pattern)

    def files_beside(self, path: Path) -> list[Path]:
        return data_files(path if path.is_dir() else path.parent, self.pattern)


class Npz(ArrayFiles):
    name = "npz"
    pattern = r"\.npz$"

    def read(self, path: Path, options: Options) -> Contents:
        files = data_files(path, self.pattern)
        splits = [split_in_name(file.stem) for file in files]
        if len(files) != 1 and not (files and all(splits) and len(set(splits)) == len(files)):
            raise NoDataSetError(f"{path} holds {len(files)} .npz files. Name the one to use.")
        arrays = {
            f"{name} in {file.name}" if files[1:] and name != _CLASS_NAMES else name: (file, name)
            for file in files
            for name in npz_names(file)
        }
        return read_named_arrays(list(arrays), lambda key: npz_array(*arrays[key]), path, options)


class Npy(ArrayFiles):
    name = "npy"
    pattern = r"\.npy$"

    def read(self, path: Path, options: Options) -> Contents:
        files = {file.stem: file for file in self.files_beside(path)}
        if path.is_file():  # the folder may hold several data sets
            groups = _named_by(list(files), options.group_column)
            named = [name for names in groups.values() for name in names]
            shared = [_CLASS_NAMES, *(named or (n for n in files if group_rank(n) is not None))]
            files = files_of_set(files, path.stem) | {n: files[n] for n in shared if n in files}
        return read_named_arrays(list(files), lambda name: npy_array(files[name]), path, options)


class Matlab(ArrayFiles):
    """MATLAB's `.mat` files, among them SVHN's."""

    name = "matlab"
    pattern = r"\.mat$"

    def read(self, path: Path, options: Options) -> Contents:
        files = data_files(path, self.pattern)
        if len(files) != 1:
            files = [file for file in files if split_in_name(file.stem)]  # not extra_32x32.mat
        if not files:
            raise NoDataSetError(
                f"{path} has no .mat file with train in its name. Name one to use. If each holds "
                "one sample, put each class's files in a folder of its own."
            )
        arrays = {
            f"{name} in {file.name}" if files[1:] else name: array
            for file in files
            for name, array in _mat_variables(file).items()
        }
        contents = read_named_arrays(list(arrays), arrays.__getitem__, path, options)
        parts = contents.parts.values()
        were_last = [_move_samples_first(part) for part in parts]
        labels = {label for part in parts for label in np.unique(part.labels).tolist()}
        are_small = all(part.samples.shape[1:] == (32, 32, 3) for part in parts)
        if is_svhn := are_small and labels == set(range(1, 11)):
            contents.digits = contents.standardize = True
            contents.notes.append("This is SVHN by its content, so label 10 is the digit 0.")
        for part in parts:
            if is_svhn:
                part.labels = np.where(part.labels == 10, 0, part.labels)
            if is_svhn or (all(were_last) and 10 not in labels and _are_mixed(part.labels)):
                part.order = np.arange(len(part.labels))  # neighbours may overlap, as in SVHN
        return contents


def _mat_variables(file: Path) -> dict[str, np.ndarray]:
    from scipy.io import loadmat, matlab, whosmat

    try:
        with naming_damage(file, "a MATLAB file", matlab.MatReadError, TypeError, IndexError):
            check_size(file, max((math.prod(shape) for _, shape, _ in whosmat(file)), default=0))
            return {name: x for name, x in loadmat(file).items() if not name.startswith("__")}
    except NotImplementedError:
        raise ValueError(f"{file} is in MATLAB's format 7.3. Save it with -v7.") from None


def _move_samples_first(part: Part) -> bool:
    """Put the samples on the first axis. Return whether they were images on the last."""
    if part.labels.dtype == object:  # a cell array of words
        part.labels = np.array([str(np.ravel(cell)[0]) for cell in part.labels.ravel()])
    part.labels = part.labels.ravel() if 1 in part.labels.shape else part.labels
    shape: Sequence[int] = part.samples.shape
    if were_last := shape[-1] == len(part.labels) and (len(shape) == 4 or shape[0] != shape[-1]):
        part.samples = np.moveaxis(part.samples, -1, 0)
    return were_last and len(shape) == 4


def _are_mixed(labels: np.ndarray) -> bool:
    """Return whether the classes are spread over the file, and not stored one after another."""
    return labels.ndim == 1 and (labels[1:] != labels[:-1]).sum() >= len(np.unique(labels))
