"""The samples to classify at a path: files, the rows of a table, or the rows of an array."""

import dataclasses
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_capsules.data import _copies, _decode, _sample_files, _store, _values, formats
from keras_capsules.data._contract import Options
from keras_capsules.data._copies import Identity
from keras_capsules.data._names import listing
from keras_capsules.data._resizing import SampleSpec
from keras_capsules.data.formats import Encoded
from keras_capsules.data.layouts import _arrays, _opening, _value_table
from keras_capsules.data.tables import _value_rows
from keras_capsules.data.tables._text import Table, is_value
from keras_capsules.task import Samples, sample_kind_of

_SPARE = 4  # columns of a recording that hold its times or remarks


class Unlabelled(NamedTuple):
    name: str  # that of a row ends in its number
    values: np.ndarray
    identity: Identity


def find_sample_files(path: Path, form: SampleSpec) -> list[Encoded]:
    """For a model of volumes, the DICOM slices of each series are one."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    files = list(_sample_files.all_files(path))
    if not (found := _sample_files.samples_among(files)):
        raise ValueError(_sample_files.no_samples(path, files))
    return list(formats.series_among(found) if sample_kind_of(form.shape) == "volume" else found)


def read_unlabelled(
    file: Encoded, form: SampleSpec, pixel_range: Sequence[float], identify: bool = False
) -> Iterator[Unlabelled]:
    """Only with `identify` do the samples get their hashes and sketches."""
    if arrays := _arrays_in(Path(str(file)), form.shape):
        for name, array in arrays.items():
            if not array.shape or not math.prod(array.shape):
                raise ValueError(f"{name} is empty. Give an array with a row for each sample.")
            one = array.shape in (form.shape, form.shape[:-1]) or len(array.shape) == 1
            array = array[:][None] if one else array
            own = _form_for(form, pixel_range, array.dtype != np.uint8)
            span = _values.span_of(array, name)
            images, _ = _decode.of_arrays([array], [span], own, name, False)
            if identify:
                stored = _decode.as_stored(array, span, own, name, False)
                hashes, sketches = _decode.identities([stored])
            for k, sample in enumerate(row for block in _store.in_chunks(images) for row in block):
                identity = Identity(hashes[k], sketches[k]) if identify else _copies.UNREAD
                yield Unlabelled(name if one else f"{name}:{k + 1}", sample, identity)
        return
    header = formats.header(file, sample_kind_of(form.shape), form.reading.version)
    own = _form_for(form, pixel_range, header.deep)
    sample, identity = formats.read_sample(file, own, identify=identify)
    if _decode.is_cropped(header, form):
        warnings.warn(f"{file!s} is larger than the model's samples, and is cropped.", stacklevel=2)
    yield Unlabelled(str(file), sample, identity)


def _form_for(form: SampleSpec, pixel_range: Sequence[float], deep: bool) -> SampleSpec:
    """A model that was built by hand with a range beyond 8 bits takes deep values as they are."""
    return dataclasses.replace(form, raw=form.raw or (deep and pixel_range[1] > 255))


def _is_recording(file: Path, shape: tuple[int, ...]) -> bool:
    """Whether a text file is one sample, and no table with a sample in each row."""
    rows = [row for row in Table(file).head if any(map(is_value, row.cells))]
    width = max((len(row.cells) for row in rows), default=0)
    if sample_kind_of(shape) != "signal":
        return len(shape) == 3 and width == shape[1] and len(rows) == min(shape[0], len(rows) or 1)
    one_row = len(rows) <= shape[1] and abs(width - math.prod(shape)) > 1
    return bool(rows) and (one_row or width <= min(shape[1] + _SPARE, math.prod(shape) - 1))


def _arrays_in(file: Path, shape: tuple[int, ...]) -> dict[str, Samples]:
    if file.suffix.lower() == ".npy":
        array = _arrays.npy_array(file)
        bare = len(array.shape) == len(shape) and shape[-1] == 1 and array.shape[-1] > 4
        many = len(array.shape) > len(shape) or array.shape[1:] == shape[:-1] or bare
        flat = array.shape[1:] == (math.prod(shape),)
        return {str(file): array} if many or flat else {}
    if file.suffix.lower() == ".npz":
        names = _arrays.npz_names(file)
        found = [name for some in _arrays.sample_arrays(names).values() for name in some]
        if not found and len(names) != 1:
            raise ValueError(f"{file} holds {listing(names)}. Name the samples x or images.")
        chosen = found or names
        return {
            f"{file}:{name}" if len(chosen) > 1 else str(file): _arrays.npz_array(file, name)
            for name in chosen
        }
    if not file.is_file() or not _opening.tables_at(file) or _is_recording(file, shape):
        return {}
    rows = _value_rows.read(file, Options())
    values = rows.values.reshape(len(rows.values), -1)
    if values.shape[1] == math.prod(shape) + 1:  # it has labels after all
        values = values[:, :-1] if _value_table.end_with_labels(rows, file) else values[:, 1:]
    return {str(file): values}
