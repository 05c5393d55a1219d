"""The samples to classify at a path: files, the rows of a table, or the rows of an array."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from keras_capsules.data import _decoding, _sample_files, _store
from keras_capsules.data._contract import Options
from keras_capsules.data._decoding import Form
from keras_capsules.data._names import listing
from keras_capsules.data.layouts import _arrays, _value_table
from keras_capsules.data.layouts.tables import _choosing, _value_rows
from keras_capsules.task import Samples


def files_at(path: Path) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    if found := list(_sample_files.sample_files(path, _sample_files.suffixes_in(path))):
        return found
    raise ValueError(f"{path} holds no {', '.join(_sample_files.SUFFIXES)} file.")


def samples_in(
    file: Path, form: Form, pixel_range: Sequence[float]
) -> Iterator[tuple[str, np.ndarray]]:
    """Each sample's name, which for a row ends in its number, and its values."""
    if arrays := _arrays_in(file, form.shape):
        for name, array in arrays.items():
            if not array.shape or not math.prod(array.shape):
                raise ValueError(f"{name} is empty. Give an array with a row for each sample.")
            one = array.shape in (form.shape, form.shape[:-1]) or len(array.shape) == 1
            array = array[:][None] if one else array
            own = _form_for(form, pixel_range, array.dtype != np.uint8)
            rows = _decoding.fitted_rows(array, np.arange(len(array)), own, name, stretch=False)
            samples = (row for block in _store.blocks(rows) for row in block)
            for number, sample in enumerate(samples, start=1):
                yield name if one else f"{name}:{number}", sample
        return
    own = _form_for(form, pixel_range, not form.raw and _sample_files.header(file).deep)
    yield str(file), _sample_files.read_image(file, own.shape, raw_values=own.raw)


def _form_for(form: Form, pixel_range: Sequence[float], deep: bool) -> Form:
    """A model that was built by hand with a range beyond 8 bits takes deep values as they are."""
    return Form(form.shape, form.raw or (deep and pixel_range[1] > 255))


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
    if not _choosing.tables_at(file):
        return {}
    rows = _value_rows.read(file, Options())
    values = rows.values.reshape(len(rows.values), -1)
    if values.shape[1] == math.prod(shape) + 1:  # it has labels after all
        values = values[:, :-1] if _value_table.end_with_labels(rows, file) else values[:, 1:]
    return {str(file): values}
