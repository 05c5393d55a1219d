"""One process at a time in a run's or a search's folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from keras_capsules._files import LOCK_NAME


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
