"""Finding what a folder holds: files of one sample each, class folders, and files of whole sets."""

import collections
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from keras_capsules._files import PathLike
from keras_capsules.data._names import (
    MEDIA_SUFFIXES,
    SUFFIX_FAMILIES,
    SUFFIXES,
    is_junk,
    is_storage,
    option,
    split_in_name,
    stem_of,
)
from keras_capsules.data.formats import is_dicom

DATA_FILES = r"\.(csv|tsv|xlsx|npz|npy|mat|mat\.gz)$|idx\d-ubyte(\.gz)?$|_TRAIN\.txt$"

_FAMILIES = {suffix: k for k, family in enumerate(SUFFIX_FAMILIES) for suffix in family}
_MAX_NOTES = 4  # a folder with so few text or MATLAB files may hold anything
_NO_CLASS = ("unknown", "unlabeled", "unlabelled")


def _entries(folder: PathLike) -> list[os.DirEntry[str]]:
    """Return a folder's entries by code point. Paths themselves sort without case on Windows."""
    entries = (entry for entry in os.scandir(folder) if not is_junk(entry.name))
    return sorted(entries, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _entries(folder) if entry.is_dir()]


def all_files(folder: Path) -> Iterator[str]:
    """Yield the files in and below a folder, in a fixed order."""
    prefix = "" if folder == Path() else os.path.join(folder, "")
    for entry in _entries(folder):
        if not entry.is_dir():
            yield prefix + entry.name
        elif not (entry.is_symlink() and folder.resolve().is_relative_to(Path(entry).resolve())):
            yield from all_files(folder / entry.name)


def matching_files(path: Path, pattern: str) -> list[Path]:
    """Return the files in a folder whose names match, or `path` itself if it is such a file."""
    entries = [path / entry.name for entry in _entries(path)] if path.is_dir() else [path]
    return [file for file in entries if re.search(pattern, file.name, re.I) and file.is_file()]


def data_root(path: Path) -> Path:
    """Descend through folders that hold only one folder of data, as unpacking an archive leaves."""
    while path.is_dir() and len(inner := subfolders(path)) == 1 and not inner[0].is_symlink():
        holds_data = matching_files(path, DATA_FILES) or split_in_name(inner[0].name)
        if holds_data or not (subfolders(inner[0]) or matching_files(inner[0], DATA_FILES)):
            break
        path = inner[0]
    return path


def data_files(path: Path, pattern: str) -> list[Path]:
    return matching_files(data_root(path), pattern)


def holds_data_files(path: Path, pattern: str) -> bool:
    """Return whether such files are the data at `path`, and not notes beside class folders."""
    files = data_files(path, pattern)
    return bool(files) and not has_class_folders(path, files)


def class_folders(split: Path) -> list[Path]:
    """Return a split's folders, past levels like `training_set/training_set` or `train/images`."""
    inner = subfolders(split)
    if len(inner) != 1 or inner[0].is_symlink():
        return inner
    name = inner[0].name
    is_extra = is_storage(name) or name.lower() in _NO_CLASS or name == split.name
    return class_folders(inner[0]) if is_extra or split_in_name(name) else inner


def has_class_folders(path: Path, files_beside: Sequence[Path]) -> bool:
    def are_classes(folders: list[Path]) -> bool:
        plain = (f for f in folders if not split_in_name(f.name) and f.name.lower() != "images")
        names = [folder.name for folder in plain if holds_samples(folder)]
        return len(names) > 1 and not all(map(is_storage, names))

    folders = subfolders(data_root(path)) if path.is_dir() else []
    if any(are_classes(class_folders(f)) for f in folders if split_in_name(f.name)):
        return True
    return are_classes(folders) and not any(split_in_name(file.stem) for file in files_beside)


def suffix_of(file: str) -> str:
    name = file.lower()
    return ".nii.gz" if name.endswith(".nii.gz") else os.path.splitext(name)[1]


def _family(file: str) -> int | None:
    """Return a file's index in `SUFFIX_FAMILIES`. A DICOM file is an image under any name."""
    family = _FAMILIES.get(suffix_of(file))
    return _FAMILIES[".dcm"] if family is None and is_dicom(file) else family


def samples_among(files: Sequence[str]) -> list[str]:
    """Return the files of the first family that is not far outnumbered. The others are notes."""
    families = list(map(_family, files))
    counts = collections.Counter(family for family in families if family is not None)
    best = min((k for k, count in counts.items() if 4 * count >= max(counts.values())), default=-1)
    return [file for file, family in zip(files, families, strict=True) if family == best]


def require_samples(folder: Path, files: Sequence[str]) -> list[str]:
    """Return the samples among a folder's files, or raise an error that says why there are none."""
    if not (samples := samples_among(files)):
        raise ValueError(explain_no_samples(folder, files))
    return samples


def refuse_if_mostly_unread(folder: Path, files: Sequence[str], samples: Sequence[str]) -> None:
    """Keep one stray picture among files of another format from passing for the data."""
    if len(files) > 2 * len(samples):
        stems = {stem_of(file) for file in samples}  # an annotation is named after its sample
        unread = [file for file in files if stem_of(file) not in stems and _family(file) is None]
        if len(unread) > 4 * len(samples):
            raise ValueError(explain_no_samples(folder, unread))


def holds_samples(folder: Path) -> bool:
    families = (family for family in map(_family, all_files(folder)) if family is not None)
    return any(
        count > _MAX_NOTES or SUFFIX_FAMILIES[family][0] in MEDIA_SUFFIXES
        for count, family in enumerate(families, 1)
    )


def describe_files(files: Sequence[str]) -> str:
    """Return a phrase like `12 .png and 3 .txt files, such as a.png`."""
    suffixes = (suffix if suffix[1:2].isalpha() else "other" for suffix in map(suffix_of, files))
    counts = [f"{n:,} {suffix}" for suffix, n in collections.Counter(suffixes).most_common(4)]
    example = os.path.basename(files[0])
    return f"{' and '.join(counts)} file{'s' * (len(files) > 1)}, such as {example}"


def explain_no_samples(folder: Path, files: Sequence[str]) -> str:
    if not files:
        return f"{folder} is empty."
    if samples_among(files):
        return f"{folder} holds {describe_files(files)}, but the other samples are of another kind."
    return (
        f"{folder} holds {describe_files(files)}, which cannot be read as samples. Unpack "
        f"archives, and convert other files to one of {', '.join(SUFFIXES)}."
    )


def no_class_folders_error(folder: Path, samples: Sequence[str]) -> ValueError:
    return ValueError(
        f"{folder} holds {describe_files(samples)}, but no class folders. Put each class's samples "
        "in a folder of its own, such as cats/ and dogs/, or give a table of file names and "
        f"labels. If the class is in each file's name, state {option('label_pattern')}, as in "
        "'^([^_]+)_'."
    )
