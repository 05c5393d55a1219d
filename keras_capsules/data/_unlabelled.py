"""The samples to classify at a path: files, the rows of a table, or the rows of an array."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_capsules.data import _copies, _decode, _paths, _store, _values, formats
from keras_capsules.data._contract import Options
from keras_capsules.data._copies import Identity
from keras_capsules.data._names import listing, warn
from keras_capsules.data._resizing import SampleSpec
from keras_capsules.data.formats import SampleFile
from keras_capsules.data.layouts import _arrays, _tables
from keras_capsules.data.tables import Table, is_value
from keras_capsules.data.tables._value_rows import read_value_rows
from keras_capsules.task import Samples, sample_kind_of

_EXTRA_COLUMNS = 4  # of a recording, which hold its times or remarks


class Unlabelled(NamedTuple):
    name: str  # that of a row ends in its number
    values: np.ndarray
    identity: Identity


def find_sample_files(path: Path, spec: SampleSpec) -> list[SampleFile]:
    """Return the files at a path. For a model of volumes, each DICOM series is one."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    files = _paths.require_samples(path, list(_paths.all_files(path)))
    are_volumes = sample_kind_of(spec.shape) == "volume"
    return list(formats.group_into_series(files) if are_volumes else files)


def read_unlabelled(
    file: SampleFile, spec: SampleSpec, pixel_range: Sequence[float], identify: bool = False
) -> Iterator[Unlabelled]:
    """Yield a file's samples. Only with `identify` do they get their hashes and sketches."""
    # A model that was built by hand with a range beyond 8 bits takes deep values as they are.
    deep_spec = dataclasses.replace(spec, raw=spec.raw or pixel_range[1] > 255)
    if arrays := _arrays_in(Path(str(file)), spec.shape):
        for name, array in arrays.items():
            is_deep = array.dtype != np.uint8
            yield from _rows_of(name, array, deep_spec if is_deep else spec, identify)
        return
    header = formats.read_header(file, sample_kind_of(spec.shape), spec.reading.version)
    sample = formats.read_sample(file, deep_spec if header.deep else spec, identify=identify)
    if _decode.is_cropped(header, spec):
        warn(f"{file!s} is larger than the model's samples, and is cropped.")
    yield Unlabelled(str(file), *sample)


def _rows_of(name: str, array: Samples, spec: SampleSpec, identify: bool) -> Iterator[Unlabelled]:
    if not array.shape or not math.prod(array.shape):
        raise ValueError(f"{name} is empty. Give an array with a row for each sample.")
    if is_single := array.shape in (spec.shape, spec.shape[:-1]) or len(array.shape) == 1:
        array = array[:][None]
    stored = _decode.as_samples(array, _values.value_range(array, name), spec, name)
    chunks = _store.in_chunks(_decode.resize_rows(stored, spec, name))
    identities = [_copies.NO_IDENTITY] * len(array)
    if identify:
        identities = list(map(Identity, *_copies.identify_rows([stored])))
    for k, sample in enumerate(sample for chunk in chunks for sample in chunk):
        yield Unlabelled(name if is_single else f"{name}:{k + 1}", sample, identities[k])


def _is_recording(table: Table, shape: tuple[int, ...]) -> bool:
    """Return whether a text file is one sample, and no table with a sample in each row."""
    rows = [row for row in table.head if any(map(is_value, row.cells))]
    width = max((len(row.cells) for row in rows), default=0)
    if sample_kind_of(shape) != "signal":
        return len(shape) == 3 and width == shape[1] and len(rows) <= shape[0]
    is_transposed = len(rows) <= shape[1] and abs(width - math.prod(shape)) > 1
    is_narrow = width <= min(shape[1] + _EXTRA_COLUMNS, math.prod(shape) - 1)
    return bool(rows) and (is_transposed or is_narrow)


def _arrays_in(file: Path, shape: tuple[int, ...]) -> dict[str, Samples]:
    """Return the arrays of a file that holds many samples, and none for a file of one sample."""
    if file.suffix.lower() == ".npy":
        array = _arrays.npy_array(file)
        lacks_channels = len(array.shape) == len(shape) and shape[-1] == 1 and array.shape[-1] > 4
        row_shapes = (shape[:-1], (math.prod(shape),))
        has_rows = len(array.shape) > len(shape) or array.shape[1:] in row_shapes
        return {str(file): array} if has_rows or lacks_channels else {}
    if file.suffix.lower() == ".npz":
        names = _arrays.npz_names(file)
        chosen = [name for some in _arrays.sample_arrays(names).values() for name in some]
        if len(chosen or names) == 1:
            return {str(file): _arrays.npz_array(file, (chosen or names)[0])}
        if not chosen:
            raise ValueError(f"{file} holds {listing(names)}. Name the samples x or images.")
        return {f"{file}:{name}": _arrays.npz_array(file, name) for name in chosen}
    is_table = file.is_file() and _tables.tables_at(file)
    if not is_table or _is_recording(table := Table(file), shape):
        return {}
    rows = read_value_rows(table, Options())
    values = rows.values.reshape(len(rows.values), -1)
    if values.shape[1] == math.prod(shape) + 1:  # it has labels after all
        values = values[:, :-1] if rows.end_with_labels() else values[:, 1:]
    return {str(file): values}
