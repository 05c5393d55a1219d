"""Readers for files that hold all images in one array: `.npz`, IDX and SVHN's `.mat`."""

import contextlib
import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from keras_capsules.data._images import to_uint8
from keras_capsules.data._source import (
    Part,
    Source,
    class_name,
    listing,
    named_source,
    split_in_name,
)

_IMAGE_WORDS = {"x", "image", "images", "data"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}


@contextlib.contextmanager
def reading(path: Path, kind: str, *others: type[Exception]) -> Iterator[None]:
    """Turn a parser's many errors into one that names the file."""
    errors: tuple[type[Exception], ...] = (OSError, EOFError, ValueError, zlib.error, struct.error)
    try:
        yield
    except errors + others as error:
        if isinstance(error, PermissionError | FileNotFoundError):
            raise
        raise ValueError(
            f"{path} is truncated, damaged or not {kind} ({error}). Copy or download it again."
        ) from None


def read_bytes(path: Path) -> bytes:
    content = path.read_bytes()
    return gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content


def array_source(
    arrays: Mapping[str, tuple[np.ndarray, np.ndarray]],
    origin: Path,
    names: Sequence[str] | None = None,
) -> Source:
    """Check `(images, labels)` for each split. `names` are indexed by the labels."""
    images, labels = {}, {}
    for split, (x, y) in arrays.items():
        where = f"{origin} ({split})"
        x = x[..., None] if x.ndim == 3 else x
        if x.ndim != 4 or not x.size:
            raise ValueError(
                f"{where} holds images of shape {x.shape}. Reshape them to "
                "(count, height, width) or (count, height, width, channels)."
            )
        if x.shape[1] in (1, 3) and x.shape[3] > 4:
            raise ValueError(
                f"{where} seems to hold channels first, {x.shape}. "
                "Save images.transpose(0, 2, 3, 1) instead."
            )
        y = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
        if y.ndim not in (1, 2) or len(y) != len(x):
            raise ValueError(f"{where} holds {len(x)} images but labels of shape {y.shape}.")
        if y.ndim == 2 and not np.isin(y, (0, 1)).all():
            raise ValueError(f"{where} holds rows of labels with values other than 0 and 1.")
        if y.dtype.kind == "f" and not (y == np.round(y)).all():
            raise ValueError(f"{where} holds labels that are NaN or not whole numbers.")
        images[split], labels[split] = to_uint8(x, where), y
    if len({y.shape[1:] for y in labels.values()}) > 1:
        raise ValueError(f"The splits of {origin} hold labels of different forms. Use one form.")

    first = next(iter(labels.values()))
    if first.ndim == 1 and (names is None or first.dtype.kind in "SU"):
        rows = {split: [[class_name(v)] for v in y.tolist()] for split, y in labels.items()}
        return named_source(images, rows)
    names = [str(n) for n in range(first.shape[1])] if names is None else list(names)
    for y in labels.values():
        if (y.shape[1] != len(names)) if y.ndim == 2 else not 0 <= y.min() <= y.max() < len(names):
            raise ValueError(f"{origin} holds labels out of range for its {len(names)} classes.")
    if first.ndim == 2 and all((y.sum(axis=1) == 1).all() for y in labels.values()):
        labels = {split: y.argmax(axis=1) for split, y in labels.items()}
    return Source({s: Part(images[s], y.astype("int32")) for s, y in labels.items()}, names)


def _pair_up(names: Sequence[str], origin: Path) -> dict[str, tuple[str, str]]:
    """For each split, the name that holds its images and the one that holds its labels."""
    found: dict[str, tuple[list[str], list[str]]] = {}
    for name in names:
        words = set(re.split(r"[^a-z0-9]+", name.lower()))
        if words & (_IMAGE_WORDS | _LABEL_WORDS) and "names" not in words:
            pair = found.setdefault(split_in_name(name) or "train", ([], []))
            pair[bool(words & _LABEL_WORDS)].append(name)
    if not found or any(len(x) != 1 or len(y) != 1 for x, y in found.values()):
        raise ValueError(
            f"{origin} holds {listing(names)}. Each split needs one set of images and one of "
            "labels, named like x_train and y_train, test-images and test-labels, or x and y."
        )
    return {split: (x[0], y[0]) for split, (x, y) in found.items()}


def read_npz(path: Path) -> Source:
    with reading(path, "an .npz file", zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
    pairs = _pair_up(keys, path)
    wanted = {key for pair in pairs.values() for key in pair} | ({"class_names"} & set(keys))
    arrays = {}
    with reading(path, "an .npz file", zipfile.BadZipFile), np.load(path) as archive:
        for key in wanted:
            try:
                arrays[key] = archive[key]
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
    if pickled := sorted(wanted - set(arrays)):
        raise ValueError(
            f"{path} holds pickled objects in {listing(pickled)}, which are never loaded because "
            "they can run code. Save plain arrays of numbers or strings."
        )
    names = [class_name(n) for n in arrays["class_names"]] if "class_names" in arrays else None
    return array_source({s: (arrays[x], arrays[y]) for s, (x, y) in pairs.items()}, path, names)


def read_idx(files: Sequence[Path], names: Sequence[str] | None) -> Source:
    # Where a file lies both plain and gzipped, either will do.
    by_name = {file.name.removesuffix(".gz"): file for file in files}
    pairs = _pair_up(list(by_name), files[0].parent)
    arrays = {s: (_idx(by_name[x]), _idx(by_name[y])) for s, (x, y) in pairs.items()}
    return array_source(arrays, files[0].parent, names)


def _idx(path: Path) -> np.ndarray:
    with reading(path, "an IDX file"):
        content = read_bytes(path)
        if content[:3] != b"\0\0\x08":
            raise ValueError("it does not start as IDX bytes do")
        shape = struct.unpack_from(f">{int.from_bytes(content[3:4])}I", content, 4)
        return np.frombuffer(content, "uint8", math.prod(shape), 4 + 4 * len(shape)).reshape(shape)


def read_svhn(files: Sequence[Path]) -> Source:
    import scipy.io

    arrays = {}
    for file in files:
        split = split_in_name(file.stem) or ("train" if len(files) == 1 else None)
        if split is None:  # extra_32x32.mat
            continue
        errors = (scipy.io.matlab.MatReadError, TypeError, IndexError, NotImplementedError)
        with reading(file, "a MATLAB 5 file", *errors):
            content = scipy.io.loadmat(file, variable_names=("X", "y"))
        if "X" not in content or "y" not in content or content["X"].ndim != 4:
            raise ValueError(f"{file} needs `X` (height, width, channels, count) and `y`.")
        labels = content["y"].ravel()
        arrays[split] = (np.moveaxis(content["X"], 3, 0), np.where(labels == 10, 0, labels))
    if not arrays:
        raise ValueError(f"{files[0].parent} has no train_32x32.mat.")
    source = array_source(arrays, files[0].parent)
    for part in source.parts.values():
        part.order = np.arange(len(part.labels))
    return as_svhn(source)


def as_svhn(source: Source) -> Source:
    source.digits = source.standardize = True
    return source
