"""MATLAB's `.mat` files, among them SVHN's."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import split_in_name
from keras_capsules.data.layouts import _arrays, _opening

_FILES = r"\.mat$"


class Matlab(Layout):
    name = "matlab"
    options = ("label_column", "group_column")

    def claims(self, path: Path, options: Options) -> bool:
        return _opening.holds(path, _FILES)

    def read(self, path: Path, options: Options) -> Contents:
        files = _opening.data_files(path, _FILES)
        if len(files) != 1:
            files = [file for file in files if split_in_name(file.stem)]  # not extra_32x32.mat
        if not files:
            raise ValueError(
                f"{path} has no .mat file with train in its name. Name one to use. If each holds "
                "one sample, put each class's files in a folder of its own."
            )
        arrays = {
            f"{name} in {file.name}" if len(files) > 1 else name: array
            for file in files
            for name, array in _variables(file).items()
        }
        contents = _arrays.from_named(list(arrays), arrays.__getitem__, path, options)
        last = [_samples_first(part) for part in contents.parts.values()]
        labels = np.concatenate([np.unique(part.labels) for part in contents.parts.values()])
        small = all(part.samples.shape[1:] == (32, 32, 3) for part in contents.parts.values())
        svhn = small and set(labels.tolist()) == set(range(1, 11))
        if svhn:
            contents.digits = contents.standardize = True
            contents.notes.append("This is SVHN by its content, so label 10 is the digit 0.")
        for part in contents.parts.values():
            if svhn:
                part.labels = np.where(part.labels == 10, 0, part.labels)
            if svhn or (all(last) and 10 not in labels and _is_mixed(part.labels)):
                part.order = np.arange(len(part.labels))  # neighbours may overlap, as in SVHN
        return contents


def _variables(file: Path) -> dict[str, np.ndarray]:
    import scipy.io

    errors = (scipy.io.matlab.MatReadError, TypeError, IndexError)
    try:
        with _opening.reading(file, "a MATLAB file", *errors):
            for _, shape, _ in scipy.io.whosmat(file):
                _opening.require_room(file, math.prod(shape))
            content = scipy.io.loadmat(file)
    except NotImplementedError:
        raise ValueError(f"{file} is in MATLAB's format 7.3. Save it with -v7.") from None
    return {name: value for name, value in content.items() if not name.startswith("__")}


def _samples_first(part: Part) -> bool:
    """Put the samples on the first axis. Returns whether they were images on the last."""
    if part.labels.dtype == object:  # a cell array of words
        part.labels = np.array([str(np.ravel(cell)[0]) for cell in part.labels.ravel()])
    part.labels = part.labels.ravel() if 1 in part.labels.shape else part.labels
    shape: Sequence[int] = part.samples.shape
    last = shape[-1] == len(part.labels) and (len(shape) == 4 or shape[0] != shape[-1])
    if last:
        part.samples = np.moveaxis(part.samples, -1, 0)
    return last and len(shape) == 4


def _is_mixed(labels: np.ndarray) -> bool:
    """Whether the classes are spread over the file, and not stored one after another."""
    return labels.ndim == 1 and (labels[1:] != labels[:-1]).sum() >= len(np.unique(labels))
