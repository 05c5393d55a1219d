"""What the layouts share: the data files at a path, and errors that name a damaged one."""

import contextlib
import gzip
import io
import os
import re
import struct
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from keras_capsules.data._names import is_storage, option, split_in_name
from keras_capsules.data._sample_files import holds_samples, in_order, kinds_of, subfolders

MAX_BYTES = 2**35  # of one array that is read whole
DATA_FILES = r"\.(csv|tsv|xlsx|npz|npy|mat|mat\.gz)$|idx\d-ubyte(\.gz)?$|_TRAIN\.txt$"

_NO_CLASS = ("unknown", "unlabeled", "unlabelled")


class TooLargeError(ValueError):
    pass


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
