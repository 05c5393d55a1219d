"""Where samples lie: in memory, in a temporary file, or in the user's own `.npy` file."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from keras_capsules.task import Samples

MEMORY_LIMIT = 2**29  # bytes for the samples of one source
MAPPING_FROM = 2**24  # values: a smaller `.npy` file is simply read
_BLOCK = 2**21  # values

_Index = int | slice | np.ndarray


def in_chunks(samples: Samples) -> Iterator[np.ndarray]:
    """All rows, a few at a time."""
    step = max(_BLOCK // math.prod(samples.shape[1:]), 1)
    return (samples[start : start + step] for start in range(0, len(samples), step))


class LazyArray:
    """Samples that are read by index, like an array's rows."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: _Index | tuple[_Index, ...]) -> np.ndarray:
        index, *within = index if isinstance(index, tuple) else (index,)
        rows = np.asarray(range(len(self))[index] if isinstance(index, slice) else index)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(int)
        if rows.size and not -len(self) <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"An index is out of range for {len(self)} samples.")
        found = self._read(rows.ravel() % max(len(self), 1)).reshape(*rows.shape, *self.shape[1:])
        return found[(*[slice(None)] * rows.ndim, *within)]

    def _read(self, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class DiskImages(LazyArray):
    """In a nameless temporary file, which is read as a `MappedArray` is."""

    def __init__(self, rows: Iterable[np.ndarray], shape: tuple[int, ...], dtype: str) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as this object)
        weakref.finalize(self, self._file.close)
        self.dtype = np.dtype(dtype)
        for row in rows:
            try:
                self._file.write(row.tobytes())
                self._file.flush()
            except OSError as error:
                raise OSError(
                    f"The decoded images do not fit in {tempfile.gettempdir()} ({error}). "
                    "Set TMPDIR to a larger disk, or use a smaller image size."
                ) from None
        self.shape = (self._file.tell() // (math.prod(shape) * self.dtype.itemsize), *shape)

    def _read(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(np.memmap(self._file, self.dtype, "r", shape=self.shape)[rows])


class MappedArray(LazyArray):
    """An `.npy` file. It is mapped anew for each read, so that its pages do not pile up."""

    def __init__(self, path: Path) -> None:
        mapped = np.lib.format.open_memmap(path, "r")
        self.shape, self.dtype = mapped.shape, mapped.dtype
        self._path, self._offset = path.resolve(), mapped.offset
        self._order: Literal["C", "F"] = "F" if np.isfortran(mapped) else "C"

    def _read(self, rows: np.ndarray) -> np.ndarray:
        mapped = np.memmap(self._path, self.dtype, "r", self._offset, self.shape, self._order)
        if 2 * len(rows) * math.prod(self.shape[1:]) > _BLOCK and (np.diff(rows) == 1).all():
            return np.asarray(mapped[rows[0] : rows[-1] + 1])  # a whole block needs no copy
        return np.asarray(mapped[rows])


class Rows(LazyArray):
    """Some rows of an array, converted as they are read."""

    def __init__(
        self, array: Samples, rows: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self._array, self._rows, self._convert = array, rows, convert
        first = convert(array[:1])
        self.shape, self.dtype = (len(rows), *first.shape[1:]), first.dtype

    def _read(self, rows: np.ndarray) -> np.ndarray:
        return self._convert(self._array[self._rows[rows]])


class Joined(LazyArray):
    """Several arrays, end to end."""

    def __init__(self, arrays: Sequence[Samples]) -> None:
        self._arrays, self._starts = arrays, np.cumsum([0, *map(len, arrays)])
        self.shape, self.dtype = (int(self._starts[-1]), *arrays[0].shape[1:]), arrays[0].dtype

    def _read(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for array, start in zip(self._arrays, self._starts, strict=False):
            if (within := (start <= rows) & (rows < start + len(array))).any():
                result[within] = array[rows[within] - start]
        return result


class Arranged(Rows):
    """Samples in memory, in an order in which each split is one slice."""

    def __init__(self, samples: Samples, order: np.ndarray) -> None:
        super().__init__(in_memory(Rows(samples, order, np.asarray)), np.argsort(order), np.asarray)

    def view(self, rows: np.ndarray) -> np.ndarray | None:
        places = self._rows[rows]
        start = places[0] if len(places) else 0
        return self._array[start : start + len(places)] if (np.diff(places) == 1).all() else None


def rows_of(samples: Samples, rows: np.ndarray) -> Samples:
    """Without a copy."""
    view = samples.view(rows) if isinstance(samples, Arranged) else None
    return Rows(samples, rows, np.asarray) if view is None else view


def in_memory(samples: Samples) -> np.ndarray:
    result, start = np.empty(samples.shape, samples.dtype), 0
    for block in in_chunks(samples):
        result[start : start + len(block)] = block
        start += len(block)
    return result


def store(
    rows: Iterable[np.ndarray], at_most: int, shape: tuple[int, ...], dtype: str
) -> np.ndarray | DiskImages:
    if (size := at_most * math.prod(shape) * np.dtype(dtype).itemsize) > MEMORY_LIMIT:
        if size > (free := shutil.disk_usage(tempfile.gettempdir()).free):
            raise OSError(
                f"The decoded samples need {size / 1e9:.1f} GB, and {tempfile.gettempdir()} has "
                f"{free / 1e9:.1f} GB free. Set TMPDIR to a larger disk, or use a smaller size."
            )
        return DiskImages(rows, shape, dtype)
    images = np.empty((at_most, *shape), dtype)
    count = 0
    for count, row in enumerate(rows, start=1):
        images[count - 1] = row
    return images[:count]
