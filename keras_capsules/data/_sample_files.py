"""Finding the files that hold one sample each."""

import collections
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from keras_capsules._files import PathLike
from keras_capsules.data._names import FAMILIES, MEDIA, PICTURES, SUFFIXES, is_stray, stem_of
from keras_capsules.data.formats import is_dicom

_RANKS = {suffix: rank for rank, family in enumerate(FAMILIES) for suffix in family}
_FEW_NOTES = 4  # a folder of no more text or MATLAB files may hold anything


def in_order(folder: Path) -> list[Path]:
    """A folder's entries by code point. Paths themselves sort without case on Windows."""
    return [folder / entry.name for entry in _entries(folder)]


def _entries(folder: PathLike) -> list[os.DirEntry[str]]:
    entries = (entry for entry in os.scandir(folder) if not is_stray(entry.name))
    return sorted(entries, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _entries(folder) if entry.is_dir()]


def all_files(folder: Path) -> Iterator[str]:
    """Those in and below `folder`, in a fixed order."""
    above = "" if folder == Path() else os.path.join(folder, "")
    for entry in _entries(folder):
        if not entry.is_dir():
            yield above + entry.name
        elif not (entry.is_symlink() and folder.resolve().is_relative_to(Path(entry).resolve())):
            yield from all_files(folder / entry.name)


def suffix_of(file: str) -> str:
    name = file.lower()
    return ".nii.gz" if name.endswith(".nii.gz") else os.path.splitext(name)[1]


def _rank(file: str) -> int | None:
    """Its place in `FAMILIES`."""
    rank = _RANKS.get(suffix_of(file))
    return FAMILIES.index(PICTURES) if rank is None and is_dicom(file) else rank


def samples_among(files: Sequence[str]) -> list[str]:
    """The files of the first family that is not far outnumbered. The others are someone's notes."""
    ranks = list(map(_rank, files))
    counts = collections.Counter(rank for rank in ranks if rank is not None)
    best = min((r for r, count in counts.items() if 4 * count >= max(counts.values())), default=-1)
    return [file for file, rank in zip(files, ranks, strict=True) if rank == best]


def refuse_if_mostly_unread(folder: Path, files: Sequence[str], samples: Sequence[str]) -> None:
    """One stray picture among files of another format must not pass for the data."""
    if len(files) > 2 * len(samples):
        named = {stem_of(file) for file in samples}  # an annotation is named for its sample
        unread = [x for x in files if stem_of(x) not in named and _rank(x) is None]
        if len(unread) > 4 * len(samples):
            raise ValueError(no_samples(folder, unread))


def holds_samples(folder: Path) -> bool:
    notes = 0
    for file in all_files(folder):
        if (rank := _rank(file)) is not None:
            notes += 1
            if notes > _FEW_NOTES or FAMILIES[rank][0] in MEDIA:
                return True
    return False


def kinds_of(files: Sequence[str]) -> str:
    """As in `12 .png and 3 .txt files`."""
    suffixes = (suffix if suffix[1:2].isalpha() else "other" for suffix in map(suffix_of, files))
    counts = [f"{n:,} {suffix}" for suffix, n in collections.Counter(suffixes).most_common(4)]
    return f"{' and '.join(counts)} file{'s' * (len(files) > 1)}"


def no_samples(folder: Path, files: Sequence[str]) -> str:
    """Why these files, which are all in a folder, give no samples."""
    if not files:
        return f"{folder} is empty."
    if samples_among(files):
        return f"{folder} holds {kinds_of(files)}, but the other samples are of another kind."
    return (
        f"{folder} holds {kinds_of(files)}, such as {os.path.basename(files[0])}, which cannot be "
        f"read as samples. Unpack archives, and "
        f"convert other files to one of {', '.join(SUFFIXES)}."
    )
