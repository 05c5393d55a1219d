"""NumPy's files: one `.npz`, or `.npy` files side by side."""

import re
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import class_name, group_rank, listing, option, split_in_name, words
from keras_capsules.data._store import MappedArray
from keras_capsules.data.layouts._opening import data_files, holds, reading, require_room
from keras_capsules.task import Samples

_SAMPLE_WORDS = {"x", "image", "images", "data"}
_RARER_SAMPLE_WORDS = {"signal", "signals", "volume", "volumes", "samples", "inputs", "imgs"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
_NAMES = "class_names"


def _by_split(names: Sequence[str], wanted: Callable[[set[str]], object]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in names:
        if wanted(set(words(name))) and "names" not in words(name):
            found.setdefault(split_in_name(name) or "train", []).append(name)
    return found


def _stated(names: Sequence[str], column: str | Sequence[str] | None) -> dict[str, list[str]]:
    """`patient` stands for `train_patient` and `patient_test` too."""
    return _by_split(names, set(words(column)).issubset) if isinstance(column, str) else {}


def _likely_groups(names: Sequence[str]) -> tuple[dict[str, list[str]], str | None]:
    """The arrays that are named like `patient`, and one's name. In `a in b.npz`, it is `a`."""
    ranks = {n: r for n in names if (r := group_rank(n.partition(" in ")[0])) is not None}
    best = [name for name in ranks if ranks[name] == min(ranks.values())]
    return _by_split(best, bool), best[0].partition(" in ")[0] if best else None


def sample_arrays(names: Sequence[str]) -> dict[str, list[str]]:
    others = [name for name in names if not _LABEL_WORDS & set(words(name))]
    usual = _by_split(others, _SAMPLE_WORDS.intersection)
    return usual or _by_split(others, _RARER_SAMPLE_WORDS.intersection)


def from_named(
    names: Sequence[str], get: Callable[[str], Samples], origin: Path, options: Options
) -> Contents:
    """Pair each split's samples with its labels and groups, by the arrays' names."""
    groups, labels = _stated(names, options.group_column), _stated(names, options.label_column)
    if options.label_column is not None and not labels:
        raise ValueError(
            f"{origin} has no array {options.label_column!r}. It holds {listing(names)}. Name one "
            f"of them with {option('label_column')}, or leave it out."
        )
    heading = None
    if options.group_column is None:
        groups, heading = _likely_groups([n for n in names if [n] not in labels.values()])
    rest = [n for n in names if not any(n in found for found in groups.values())]
    labels = labels or _by_split(rest, _LABEL_WORDS.intersection)
    samples = sample_arrays([n for n in rest if not any(n in found for found in labels.values())])
    if "train" in labels and "test" in samples.keys() - labels.keys():
        warnings.warn(f"Not used, as it has no labels: {samples.pop('test')[0]}", stacklevel=2)
    pairs = [*samples.values(), *labels.values()]
    if not pairs or samples.keys() != labels.keys() or any(len(found) > 1 for found in pairs):
        raise ValueError(
            f"{origin} holds {listing(names)}. Each split needs one set of samples and one of "
            "labels, named like x_train and y_train, test-images and test-labels, or x and y. If "
            "a file holds one sample, put it with the others in a folder for its class."
        )
    if options.group_column and any(len(groups.get(split, ())) != 1 for split in samples):
        raise ValueError(
            f"{origin} holds {listing(names)}, but {option('group_column')} needs one array named "
            f"{options.group_column!r} for each split. Add them, or correct the name."
        )
    contents = Contents({}, group_heading=heading)
    for split, (name,) in samples.items():
        part = contents.parts[split] = Part(get(name), _whole(get(labels[split][0])))
        if not part.samples.shape or not part.labels.shape or 0 in part.samples.shape[1:]:
            raise ValueError(f"{origin} holds no row for each sample in {name!r} and its labels.")
        if part.samples.dtype.kind in "OU":
            raise ValueError(f"{origin} holds no numbers in {name!r}. Save the samples as numbers.")
        if split in groups:
            part.groups = _group_names(_whole(get(groups[split][0])))
            if heading and len(part.groups) not in part.samples.shape:  # it is something else
                part.groups = None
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
            raise ValueError(f"{path} holds {len(files)} .npz files. Name the one to use.")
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
            extra = (stated or _likely_groups(list(files))[0]).values()
            wanted = [_NAMES, *(name for found in extra for name in found)]
            files = kin | {n: files[n] for n in wanted if n in files} if len(kin) > 1 else files
        return from_named(list(files), lambda name: npy_array(files[name]), path, options)


def _set_name(name: str) -> list[str]:
    roles = _SAMPLE_WORDS | _RARER_SAMPLE_WORDS | _LABEL_WORDS
    return [w for w in words(re.sub(r"idx\d", "", name)) if w not in roles and not split_in_name(w)]


def same_set(name: str, other: str) -> bool:
    """Whether two files' names differ only in their split and their role."""
    return _set_name(name) == _set_name(other)
