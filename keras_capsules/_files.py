"""Write files so that a crash or a full disk leaves the old version whole, and lock folders."""

import contextlib
import csv
import itertools
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
import types
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

FORMAT_VERSION = 1
STAGING_PREFIX = ".staging-"
LOCK_NAME = ".keras-capsules.lock"

_FORMULA = tuple("=+-@\t\r")


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        yield draft
        for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        if not (draft.is_dir() and path.is_dir()):
            draft.replace(path)
            return
        # Folders cannot be swapped in one step. The old one waits where no clean-up removes it.
        old = path.rename(path.with_name(f"{path.name}.old-{os.getpid()}"))
        try:
            draft.rename(path)
        except BaseException:
            old.rename(path)
            raise
        shutil.rmtree(old)


@contextlib.contextmanager
def warn_if_locked(path: Path, remedy: str) -> Iterator[None]:
    """Only warn if a derived file cannot be written, as when a spreadsheet holds it on Windows."""
    try:
        yield
    except PermissionError:
        warnings.warn(
            f"{path} was not updated. If it is open in another program, close it. {remedy}",
            RuntimeWarning,
            stacklevel=1,
        )


def printable(text: object) -> str:
    """Return text with escapes for the bytes of a file name that is not UTF-8."""
    return str(text).encode(errors="backslashreplace").decode()


def shell_quote(path: Path) -> str:
    """Return a path as it is typed in this platform's shell."""
    text = printable(path)
    if sys.platform != "win32":
        return shlex.quote(text)
    return text if re.fullmatch(r"[\w.:\\/-]+", text) else f'"{text}"'


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as draft:
        draft.write_text(printable(text), encoding="utf-8", newline="")


def write_json(path: Path, content: Mapping[str, object]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read what `write_json` wrote."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Restore or correct it.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    if content.pop("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(f"{path} comes from a newer keras-capsules. Upgrade to read it.")
    return content


def _csv(rows: Iterable[Iterable[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    lines: list[str] = []
    csv.writer(types.SimpleNamespace(write=lines.append)).writerows(
        [f"'{x}" if isinstance(x, str) and x.startswith(_FORMULA) else x for x in row]
        for row in rows
    )
    return "".join(line.removesuffix("\r\n") + "\n" for line in lines)


def csv_line(cells: Iterable[object]) -> str:
    return _csv([cells])


def write_rows(path: Path, rows: Iterable[Iterable[object]]) -> None:
    write_text(path, _csv(rows))


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    write_rows(path, [columns, *([row.get(name) for name in columns] for row in rows)])


def is_occupied(path: Path) -> bool:
    """Return whether `path` is a file, or a folder with more than a lock and scratch folders."""
    if path.is_dir():
        return any(not x.name.startswith((STAGING_PREFIX, LOCK_NAME)) for x in path.iterdir())
    return path.exists()


def unused_paths(path: Path) -> Iterator[Path]:
    """Yield those of `path`, `path-2`, `path-3` and so on that are free."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return (p for p in itertools.chain([path], numbered) if not is_occupied(p))


class FolderInUseError(FileExistsError):
    pass


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The operating system holds the lock, so it ends with the process, however that ends.

    A folder that is made for the lock is removed again if nothing was written to it.
    """
    import filelock

    if folder.is_file():
        raise FileExistsError(f"{folder} is a file. Choose a new or empty folder.")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = filelock.FileLock(folder / LOCK_NAME, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise FolderInUseError(
            f"{folder} is in use by another run or search. Wait for it to end, stop it, or "
            "choose another folder."
        ) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # on Windows, releasing it removes it
            (folder / LOCK_NAME).unlink()
        lock.release()
        with contextlib.suppress(OSError):
            for path in made:
                path.rmdir()
