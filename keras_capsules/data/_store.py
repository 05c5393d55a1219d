"""Decoding each image once, into memory or, when there are many, into a temporary file."""

import math
import tempfile
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

MEMORY_LIMIT = 2**29  # bytes for one split


class DiskImages:
    """uint8 images in a nameless temporary file, read by index like an array.

    A memory map would count against the process's memory, so rows are read one by one.
    """

    def __init__(self, rows: Iterable[np.ndarray], image_shape: tuple[int, ...]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as this object)
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._row_bytes = math.prod(image_shape)
        for row in rows:
            try:
                self._file.write(row.tobytes())
            except OSError as error:
                raise OSError(
                    f"The decoded images do not fit in {tempfile.gettempdir()} ({error}). "
                    "Set TMPDIR to a larger disk, or use a smaller image size."
                ) from None
        self.shape = (self._file.tell() // self._row_bytes, *image_shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = np.asarray(range(len(self))[index] if isinstance(index, slice) else index, int)
        if rows.size and not -len(self) <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"An index is out of range for {len(self)} images.")
        result = np.empty((rows.size, self._row_bytes), "uint8")
        with self._lock:
            for target, row in zip(result, (rows.ravel() % len(self)).tolist(), strict=True):
                self._file.seek(row * self._row_bytes)
                self._file.readinto(target.data)
        return result.reshape(*rows.shape, *self.shape[1:])


def store(
    rows: Iterable[np.ndarray], at_most: int, image_shape: tuple[int, ...]
) -> np.ndarray | DiskImages:
    if at_most * math.prod(image_shape) > MEMORY_LIMIT:
        return DiskImages(rows, image_shape)
    images = np.empty((at_most, *image_shape), "uint8")
    count = 0
    for count, row in enumerate(rows, start=1):
        images[count - 1] = row
    return images[:count]
