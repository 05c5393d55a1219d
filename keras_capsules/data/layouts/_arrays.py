"""Files of whole arrays: NumPy's, MATLAB's and IDX."""

import contextlib
import math
import re
import struct
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import class_name, group_rank, listing, option, split_in_name, words
from keras_capsules.data._store import MappedArray
from keras_capsules.data.layouts import _opening
from keras_capsules.data.layouts._opening import (
    NoDataSetError,
    data_files,
    holds,
    reading,
    require_room,
)
from keras_capsules.data.layouts._public_sets import FASHION_CLASSES
from keras_capsules.task import Samples

_SAMPLE_WORDS = {"x", "image", "images", "data"}
_RARER_SAMPLE_WORDS = {"signal", "signals", "volume", "volumes", "samples", "inputs", "imgs"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
_NAMES = "class_names"
_MOST_OTHERS = 16


def _by_split(names: Sequence[str], wanted: Callable[[set[str]], object]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in names:
        if wanted(set(words(name))) and "names" not in words(name):
            found.setdefault(split_in_name(name) or "train", []).append(name)
    return found


def _stated(names: Sequence[str], column: str | Sequence[str] | None) -> dict[str, list[str]]:
    """`patient` stands for `train_patient` and `patient_test` too."""
    return _by_split(names, set(words(column)).issubset) if isinstance(column, str) else {}


def _columns(
    names: Sequence[str], get: Callable[[str], Samples], count: int
) -> dict[str, np.ndarray]:
    """Return the arrays that hold a value for each sample. `mrn_test in b.npz` is headed `mrn`."""
    columns = {}
    for name in names:
        with contextlib.suppress(ValueError):  # it is pickled, or damaged
            if math.prod((array := get(name)).shape) == count:
                title = re.sub(
                    r"[^\W_]+",
                    lambda word: word[0] * (not split_in_name(word[0])),
                    name.partition(" in ")[0],
                )
                columns[title.strip("_- ")] = _group_names(_whole(array))
    return columns


def sample_arrays(names: Sequence[str]) -> dict[str, list[str]]:
    others = [name for name in names if not _LABEL_WORDS & set(words(name))]
    usual = _by_split(others, _SAMPLE_WORDS.intersection)
    return usual or _by_split(others, _RARER_SAMPLE_WORDS.intersection)


def from_named(
    names: Sequence[str], get: Callable[[str], Samples], origin: Path | str, options: Options
) -> Contents:
    """Pair each split's samples with its labels and groups, by the arrays' names."""
    groups, labels = _stated(names, options.group_column), _stated(names, options.label_column)
    if options.label_column is not None and not labels:
        raise ValueError(
            f"{origin} has no array {options.label_column!r}. It holds {listing(names)}. Name one "
            f"of them with {option('label_column')}, or leave it out."
        )
    rest = [n for n in names if not any(n in found for found in groups.values())]
    labels = labels or _by_split(rest, _LABEL_WORDS.intersection)
    samples = sample_arrays([n for n in rest if not any(n in found for found in labels.values())])
    if "train" in labels and "test" in samples.keys() - labels.keys():
        warnings.warn(f"Not used, as it has no labels: {samples.pop('test')[0]}", stacklevel=2)
    pairs = [*samples.values(), *labels.values()]
    if not pairs or samples.keys() != labels.keys() or any(len(found) > 1 for found in pairs):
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
    contents = Contents({})
    others = _by_split([n for n in rest if [n] not in pairs], bool)
    for split, (name,) in samples.items():
        part = contents.parts[split] = Part(get(name), _whole(get(labels[split][0])))
        if not part.samples.shape or not part.labels.shape or 0 in part.samples.shape[1:]:
            raise ValueError(f"{origin} holds no row for each sample in {name!r} and its labels.")
        if part.samples.dtype.kind in "OUS":
            raise ValueError(f"{origin} holds no numbers in {name!r}. Save the samples as numbers.")
        if split in groups:
            part.groups = _group_names(_whole(get(groups[split][0])))
        elif len(others.get(split, ())) <= _MOST_OTHERS:
            part.columns = _columns(
                others.get(split, ()),
                get,
                part.labels.size if 1 in part.labels.shape else len(part.labels),
            )
        contents.notes.append(f"Arrays for {split}: {name}, with the labels {labels[split][0]}.")
    if _NAMES in names:
        contents.class_names = [class_name(name) for name in _whole(get(_NAMES)).ravel()]
    return contents


def _group_names(array: np.ndarray) -> np.ndarray:
    if array.dtype == object:  # MATLAB's cells
        return np.array(["".join(map(str, np.ravel(cell)[:1])) for cell in array.ravel()])
    return array.ravel()


def _whole(array: Any) -> np.ndarray:
    return array[:] if isinstance(array, MappedArray) and array.shape else array


def _pickled(path: Path, what: str) -> ValueError:
    return ValueError(
        f"{path} holds pickled objects{what}, which are never loaded because they can run code. "
        "Save plain arrays of numbers or strings."
    )


def npz_names(path: Path) -> list[str]:
    with reading(path, "an .npz file", zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        require_room(path, max((member.file_size for member in archive.infolist()), default=0))
        return [name.removesuffix(".npy") for name in archive.namelist()]


def npz_array(path: Path, name: str) -> np.ndarray:
    with reading(path, "an .npz file", zipfile.BadZipFile), np.load(path) as archive:
        try:
            return np.asarray(archive[name])
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
    raise _pickled(path, f" in {name!r}")


def npy_array(path: Path) -> MappedArray:
    with reading(path, "an .npy file"):
        try:
            return MappedArray(path)
        except ValueError as error:
            if "Python objects" not in str(error):
                raise
    raise _pickled(path, "")


class Npz(Layout):
    name = "npz"
    options = ("label_column", "group_column")

    def claims(self, path: Path, options: Options) -> bool:
        return holds(path, r"\.npz$")

    def read(self, path: Path, options: Options) -> Contents:
        files = data_files(path, r"\.npz$")
        splits = [split_in_name(file.stem) for file in files]
        if len(files) != 1 and not (files and all(splits) and len(set(splits)) == len(files)):
            raise NoDataSetError(f"{path} holds {len(files)} .npz files. Name the one to use.")
        places = {
            f"{name} in {file.name}" if len(files) > 1 and name != _NAMES else name: (file, name)
            for file in files
            for name in npz_names(file)
        }
        return from_named(list(places), lambda key: npz_array(*places[key]), path, options)


class Npy(Layout):
    name = "npy"
    options = ("label_column", "group_column")

    def claims(self, path: Path, options: Options) -> bool:
        return holds(path, r"\.npy$")

    def read(self, path: Path, options: Options) -> Contents:
        files = {f.stem: f for f in data_files(path if path.is_dir() else path.parent, r"\.npy$")}
        if path.is_file():  # of several sets in one folder, the one that is named
            kin = {name: file for name, file in files.items() if same_set(name, path.stem)}
            stated = _stated(list(files), options.group_column)
            likely = [name for name in files if group_rank(name) is not None]
            wanted = [_NAMES, *([x for found in stated.values() for x in found] or likely)]
            files = kin | {n: files[n] for n in wanted if n in files} if len(kin) > 1 else files
        return from_named(list(files), lambda name: npy_array(files[name]), path, options)


def _set_name(name: str) -> list[str]:
    roles = _SAMPLE_WORDS | _RARER_SAMPLE_WORDS | _LABEL_WORDS
    return [w for w in words(re.sub(r"idx\d", "", name)) if w not in roles and not split_in_name(w)]


def same_set(name: str, other: str) -> bool:
    """Whether two files' names differ only in their split and their role."""
    return _set_name(name) == _set_name(other)


# MATLAB's `.mat` files, among them SVHN's.

_MAT_FILES = r"\.mat$"


class Matlab(Layout):
    name = "matlab"
    options = ("label_column", "group_column")

    def claims(self, path: Path, options: Options) -> bool:
        return _opening.holds(path, _MAT_FILES)

    def read(self, path: Path, options: Options) -> Contents:
        files = _opening.data_files(path, _MAT_FILES)
        if len(files) != 1:
            files = [file for file in files if split_in_name(file.stem)]  # not extra_32x32.mat
        if not files:
            raise _opening.NoDataSetError(
                f"{path} has no .mat file with train in its name. Name one to use. If each holds "
                "one sample, put each class's files in a folder of its own."
            )
        arrays = {
            f"{name} in {file.name}" if len(files) > 1 else name: array
            for file in files
            for name, array in _variables(file).items()
        }
        contents = from_named(list(arrays), arrays.__getitem__, path, options)
        last = [_samples_first(part) for part in contents.parts.values()]
        labels = np.concatenate([np.unique(part.labels) for part in contents.parts.values()])
        small = all(part.samples.shape[1:] == (32, 32, 3) for part in contents.parts.values())
        svhn = small and set(labels.tolist()) == set(range(1, 11))
        if svhn:
            contents.digits = contents.standardize = True
            contents.notes.append("This is SVHN by its content, so label 10 is the digit 0.")
        for part in contents.parts.values():
            if svhn:
                part.labels = np.where(part.labels == 10, 0, part.labels)
            if svhn or (all(last) and 10 not in labels and _is_mixed(part.labels)):
                part.order = np.arange(len(part.labels))  # neighbours may overlap, as in SVHN
        return contents


def _variables(file: Path) -> dict[str, np.ndarray]:
    import scipy.io

    errors = (scipy.io.matlab.MatReadError, TypeError, IndexError)
    try:
        with _opening.reading(file, "a MATLAB file", *errors):
            for _, shape, _ in scipy.io.whosmat(file):
                _opening.require_room(file, math.prod(shape))
            content = scipy.io.loadmat(file)
    except NotImplementedError:
        raise ValueError(f"{file} is in MATLAB's format 7.3. Save it with -v7.") from None
    return {name: value for name, value in content.items() if not name.startswith("__")}


def _samples_first(part: Part) -> bool:
    """Put the samples on the first axis. Returns whether they were images on the last."""
    if part.labels.dtype == object:  # a cell array of words
        part.labels = np.array([str(np.ravel(cell)[0]) for cell in part.labels.ravel()])
    part.labels = part.labels.ravel() if 1 in part.labels.shape else part.labels
    shape: Sequence[int] = part.samples.shape
    last = shape[-1] == len(part.labels) and (len(shape) == 4 or shape[0] != shape[-1])
    if last:
        part.samples = np.moveaxis(part.samples, -1, 0)
    return last and len(shape) == 4


def _is_mixed(labels: np.ndarray) -> bool:
    """Whether the classes are spread over the file, and not stored one after another."""
    return labels.ndim == 1 and (labels[1:] != labels[:-1]).sum() >= len(np.unique(labels))


# MNIST's format, plain or gzipped.

_IDX_FILES = r"idx\d-ubyte(\.gz)?$"


class Idx(Layout):
    name = "idx"

    def claims(self, path: Path, options: Options) -> bool:
        return _opening.holds(path, _IDX_FILES)

    def read(self, path: Path, options: Options) -> Contents:
        files, folder = _by_name(path), path if path.is_dir() else path.parent
        contents = from_named(list(files), lambda n: _array(files[n]), folder, Options())
        if "fashion" in folder.resolve().name.lower():
            contents.class_names = FASHION_CLASSES
        if any(name.lower().startswith("emnist") for name in files):
            turn_emnist(contents)
        return contents


def turn_emnist(contents: Contents) -> None:
    for part in contents.parts.values():
        part.samples = part.samples.swapaxes(1, 2)
    contents.notes.append("EMNIST is stored transposed, and was turned upright.")


def _by_name(path: Path) -> dict[str, Path]:
    """Where a file lies both plain and gzipped, either will do. A file stands for its set."""
    found = _opening.data_files(path if path.is_dir() else path.parent, _IDX_FILES)
    files = {file.name.removesuffix(".gz"): file for file in found}
    kin = {n: f for n, f in files.items() if same_set(n, path.name.removesuffix(".gz"))}
    return kin if path.is_file() and len(kin) > 1 else files


def _array(path: Path) -> np.ndarray:
    with _opening.reading(path, "an IDX file"), _opening.unzipped(path) as file:
        if file.read(3) != b"\0\0\x08":
            raise ValueError("it does not start as IDX bytes do")
        rank = int.from_bytes(file.read(1))
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        _opening.require_room(path, math.prod(shape))
        return np.frombuffer(file.read(math.prod(shape)), "uint8").reshape(shape)
