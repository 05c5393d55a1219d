"""From a cell to the file that it names."""

import functools
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from keras_capsules.data._names import (
    MEDIA,
    SUFFIXES,
    is_storage,
    is_stray,
    listing,
    split_in_name,
    words,
)
from keras_capsules.data._sample_files import subfolders, suffix_of
from keras_capsules.data.formats import is_dicom

_DEEPEST = 6
_ANNOTATIONS = {"annotations", "annotation", "labels", "meta", "metadata", "csv", "csvs", "splits"}


def holds_only_tables(folder: Path) -> bool:
    return not _ANNOTATIONS.isdisjoint(words(folder.name))


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _keys(folder: str, name: str, suffixes: tuple[str, ...]) -> Iterator[str]:
    """The ways to write a file's name, if it is a sample's."""
    folded = _fold(name)
    if folded.endswith(suffixes):
        yield folded
        yield (stem := folded.removesuffix(".gz").rpartition(".")[0])
        if stem.isascii() and stem.isdigit():  # spreadsheets drop leading zeros
            yield f"/{int(stem)}"
    elif not suffix_of(name)[1:2].isalpha() and is_dicom(os.path.join(folder, name)):
        yield folded


def _best(paths: list[str], name: str) -> str:
    """Of files in one folder: the one in the same letter case, and then the usual format."""

    def rank(path: str) -> tuple[bool, int]:
        own = unicodedata.normalize("NFC", os.path.basename(path))
        endings = (k for k, suffix in enumerate(SUFFIXES) if own.lower().endswith(suffix))
        return not own.startswith(unicodedata.normalize("NFC", name)), next(endings, 0)

    return paths[0] if len(paths) == 1 else min(sorted(paths), key=rank)


class Finder:
    def __init__(self, table: Path, suffixes: tuple[str, ...] = MEDIA) -> None:
        self._table, self._root, self._suffixes = table, table.parent, suffixes
        self._is_cut_short = False
        self._usual = ["", table.stem, "images"]
        if holds_only_tables(table.parent.resolve()):
            self._root = Path(os.path.normpath(table.parent / os.pardir))
            self._usual += [os.pardir, os.path.join(os.pardir, "images")]
        self._listings: dict[str, dict[str, list[str]]] = {}

    def check_depth(self) -> None:
        """For when files were not found."""
        if self._is_cut_short:
            raise ValueError(
                f"Files that {self._table} names were not found. They are looked for at most six "
                "folder levels below it, and some folders lie deeper. Move the table nearer to the "
                "files, or put the folders before each name."
            )

    def knows(self, cell: str, deep: bool) -> bool:
        """Whether a cell names a file in a usual place, or with `deep` anywhere below the table."""
        try:
            return (
                len(cell) < 1024 and "\0" not in cell and bool(self.find(cell, "train", (), deep))
            )
        except AmbiguousFileError:
            return True

    def find(
        self, cell: str, split: str = "train", row: Sequence[str] = (), deep: bool = True
    ) -> str | None:
        """The split and the row's other cells settle between files of one name."""
        path = re.sub(r"^(\d+)\.0$", r"\1", cell.replace("\\", "/"))
        if not os.path.basename(path):
            return None
        for folder in self._usual + self._split_folders.get(split, []):
            if found := self._in(os.path.join(self._table.parent, folder, path)):
                return found
        parts = [part for part in path.split("/") if part not in ("", ".")]
        if re.match(r"/|[A-Za-z]:/|\.\./", path) or parts[:1] == [self._root.resolve().name]:
            for start in range(1, len(parts)):  # written somewhere else
                if found := self._in(os.path.join(self._root, *parts[start:])):
                    return found
        return self._anywhere(parts, split, row) if parts and deep else None

    def _in(self, path: str) -> str | None:
        folder, name = os.path.split(os.path.normpath(path))
        if folder not in self._listings:
            known = self._listings[folder] = {}
            for entry in os.scandir(folder or ".") if os.path.isdir(folder or ".") else ():
                for key in _keys(folder, entry.name, self._suffixes) if not entry.is_dir() else ():
                    known.setdefault(key, []).append(os.path.join(folder, entry.name))
        found = self._lookup(self._listings[folder], name)
        return _best(found, name) if found else None

    @staticmethod
    def _lookup(known: dict[str, list[str]], name: str, above: str = "") -> list[str]:
        number = f"/{int(name)}" if name.isascii() and name.isdigit() and len(name) < 20 else "/"
        return known.get(above + _fold(name)) or known.get(above + number, [])

    @functools.cached_property
    def _split_folders(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for folder in subfolders(self._root):
            rest = [word for word in words(folder.name) if not split_in_name(word)]
            plain = all(is_storage(word) and "mask" not in word for word in rest)
            if (split := split_in_name(folder.name)) and plain:
                found.setdefault(split, []).append(os.path.relpath(folder, self._table.parent))
        return found

    @functools.cached_property
    def _everything(self) -> dict[str, list[str]]:
        """Each file by its name, after none, one or more of its folders' names."""
        known: dict[str, list[str]] = {}
        seen = set()
        for folder, inner, files in os.walk(self._root, followlinks=True):
            above = [_fold(name) + "/" for name in Path(folder).relative_to(self._root).parts]
            again = (real := os.path.realpath(folder)) in seen
            seen.add(real)
            self._is_cut_short |= len(above) == _DEEPEST and bool(inner)
            inner[:] = (
                []
                if again or len(above) == _DEEPEST
                else sorted(n for n in inner if not is_stray(n))
            )
            ways = ["".join(above[start:]) for start in range(len(above) + 1)]
            for name in () if again else (n for n in files if not is_stray(n)):
                for key in _keys(folder, name, self._suffixes):
                    for way in ways:
                        known.setdefault(way + key, []).append(os.path.join(folder, name))
        return known

    def _anywhere(self, parts: list[str], split: str, row: Sequence[str]) -> str | None:
        above = "".join(_fold(part) + "/" for part in parts[:-1])
        hinted = (
            self._lookup(self._everything, parts[-1], f"{_fold(c)}/{above}") for c in row if c
        )
        found = next(filter(None, hinted), None) or self._lookup(self._everything, parts[-1], above)

        def folders(path: str) -> tuple[str, ...]:
            return Path(path).relative_to(self._root).parts[:-1]

        for keep in (
            lambda names: split in map(split_in_name, names),
            lambda names: not any("mask" in name.lower() for name in names),
        ):
            if len(found) > 1:
                found = [path for path in found if keep(folders(path))] or found
        if len({os.path.dirname(path) for path in found}) > 1:
            raise AmbiguousFileError(
                f"{self._table} names {'/'.join(parts)!r}, which may be {listing(found, 3)}. Put "
                "the folder before each name, or remove the copies."
            )
        return os.path.normpath(_best(found, parts[-1])) if found else None


class AmbiguousFileError(ValueError):
    pass
