"""MNIST's format, plain or gzipped."""

import math
import struct
from pathlib import Path

import numpy as np

from keras_capsules.data._contract import Contents, Layout, Options
from keras_capsules.data.layouts import _arrays, _opening
from keras_capsules.data.layouts._known import FASHION_CLASSES

_FILES = r"idx\d-ubyte(\.gz)?$"


class Idx(Layout):
    name = "idx"

    def claims(self, path: Path, options: Options) -> bool:
        return _opening.holds(path, _FILES)

    def read(self, path: Path, options: Options) -> Contents:
        files, folder = _by_name(path), path if path.is_dir() else path.parent
        contents = _arrays.from_named(list(files), lambda n: _array(files[n]), folder, Options())
        if "fashion" in folder.resolve().name.lower():
            contents.class_names = FASHION_CLASSES
        if any(name.lower().startswith("emnist") for name in files):
            turn_emnist(contents)
        return contents


def turn_emnist(contents: Contents) -> None:
    for part in contents.parts.values():
        part.samples = part.samples.swapaxes(1, 2)
    contents.notes.append("EMNIST is stored transposed, and was turned upright.")


def _by_name(path: Path) -> dict[str, Path]:
    """Where a file lies both plain and gzipped, either will do. A file stands for its set."""
    found = _opening.data_files(path if path.is_dir() else path.parent, _FILES)
    files = {file.name.removesuffix(".gz"): file for file in found}
    kin = {n: f for n, f in files.items() if _arrays.same_set(n, path.name.removesuffix(".gz"))}
    return kin if path.is_file() and len(kin) > 1 else files


def _array(path: Path) -> np.ndarray:
    with _opening.reading(path, "an IDX file"), _opening.unzipped(path) as file:
        if file.read(3) != b"\0\0\x08":
            raise ValueError("it does not start as IDX bytes do")
        rank = int.from_bytes(file.read(1))
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        _opening.require_room(path, math.prod(shape))
        return np.frombuffer(file.read(math.prod(shape)), "uint8").reshape(shape)
