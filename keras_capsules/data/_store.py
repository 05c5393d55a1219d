"""Where samples lie: in memory, in a temporary file, or in the user's own `.npy` file."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from keras_capsules.task import Samples

MEMORY_LIMIT = 2**29  # bytes for the decoded samples of one source
MIN_MAPPED_VALUES = 2**24  # a smaller `.npy` file is simply read
_CHUNK = 2**21  # values

_Index = int | slice | np.ndarray


def in_chunks(samples: Samples) -> Iterator[np.ndarray]:
    """Yield all rows, a few at a time."""
    step = max(_CHUNK // math.prod(samples.shape[1:]), 1)
    return (samples[start : start + step] for start in range(0, len(samples), step))


def fits_in_memory(array: Samples) -> bool:
    return type(array) is np.ndarray or math.prod(array.shape) < MIN_MAPPED_VALUES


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
        values = self._read(rows.ravel() % max(len(self), 1)).reshape(*rows.shape, *self.shape[1:])
        return values[(*[slice(None)] * rows.ndim, *within)]

    def _read(self, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class MappedArray(LazyArray):
    """An array in a file. It is mapped anew for each read, so that its pages do not pile up."""

    def __init__(
        self, file: Path | IO[bytes], shape: tuple[int, ...], dtype: np.dtype, **layout: Any
    ) -> None:
        self._file, self.shape, self.dtype, self._layout = file, shape, dtype, layout

    @classmethod
    def open(cls, npy_file: Path) -> Self:
        array = np.lib.format.open_memmap(npy_file, "r")
        order = "F" if np.isfortran(array) else "C"
        return cls(npy_file.resolve(), array.shape, array.dtype, offset=array.offset, order=order)

    def _read(self, rows: np.ndarray) -> np.ndarray:
        mapped = np.memmap(self._file, self.dtype, "r", shape=self.shape, **self._layout)
        if 2 * len(rows) * math.prod(self.shape[1:]) > _CHUNK and (np.diff(rows) == 1).all():
            return np.asarray(mapped[rows[0] : rows[-1] + 1])  # a whole chunk needs no copy
        return np.asarray(mapped[rows])


class Rows(LazyArray):
    """Some rows of an array, converted as they are read."""

    def __init__(
        self,
        array: Samples,
        rows: np.ndarray,
        convert: Callable[[np.ndarray], np.ndarray] = np.asarray,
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


class Reordered(Rows):
    """A copy of the samples in memory, laid out in an `order` in which each split is one slice."""

    def __init__(self, samples: Samples, order: np.ndarray) -> None:
        copy, start = np.empty(samples.shape, samples.dtype), 0
        for chunk in in_chunks(Rows(samples, order)):
            copy[start : start + len(chunk)] = chunk
            start += len(chunk)
        super().__init__(copy, np.argsort(order))


def select_rows(samples: Samples, rows: np.ndarray) -> Samples:
    """Return these rows without copying them, as a plain array if they are one slice in memory."""
    if isinstance(samples, Reordered) and (np.diff(indices := samples._rows[rows]) == 1).all():
        start = indices[0] if len(rows) else 0
        return samples._array[start : start + len(rows)]
    return Rows(samples, rows)


def store(rows: Iterable[np.ndarray], count: int, shape: tuple[int, ...], dtype: str) -> Samples:
    """Collect `count` samples in memory, or in a nameless temporary file if they are too many."""
    if (size := count * math.prod(shape) * np.dtype(dtype).itemsize) <= MEMORY_LIMIT:
        return np.fromiter(rows, np.dtype((dtype, shape)), count)
    folder, remedy = tempfile.gettempdir(), "Set TMPDIR to a larger disk, or use a smaller size."
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"The decoded samples need {size / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} GB "
            f"free. {remedy}"
        )
    file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the array)
    weakref.finalize(array := MappedArray(file, (count, *shape), np.dtype(dtype)), file.close)
    for row in rows:
        try:
            file.write(np.asarray(row, dtype).tobytes())
            file.flush()
        except OSError as error:
            raise OSError(
                f"The decoded samples do not fit in {folder} ({error}). {remedy}"
            ) from None
    return array
