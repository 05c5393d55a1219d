"""smallNORB (LeCun, Huang and Bottou, 2004), prepared as in the matrix-capsule paper."""

import math
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import option
from keras_capsules.data.layouts._opening import data_files, holds, reading, unzipped

VIEWPOINTS = ("all", "novel-azimuth", "novel-elevation")

_FILES = r"(training|testing)-(dat|cat|info)\.mat(\.gz)?$"
_CLASSES = ["animal", "human", "airplane", "truck", "car"]
_DTYPES = {0x1E3D4C55: "uint8", 0x1E3D4C54: "<i4"}
_FAMILIAR_AZIMUTHS = (300, 320, 340, 0, 20, 40)
_FAMILIAR_ELEVATIONS = 3


class SmallNorb(Layout):
    name = "smallnorb"
    options = ("viewpoints",)

    def claims(self, path: Path, options: Options) -> bool:
        return holds(path, _FILES)

    def read(self, path: Path, options: Options) -> Contents:
        folder = path if path.is_dir() else path.parent
        return prepare(_read(folder, data_files(folder, _FILES)), options.viewpoints)


def _read(folder: Path, files: Sequence[Path]) -> dict[str, dict[str, np.ndarray]]:
    def matrix(split: str, kind: str) -> np.ndarray:
        ending = f"{split}ing-{kind}.mat"
        path = next((f for f in files if f.name.removesuffix(".gz").endswith(ending)), None)
        if path is None:
            raise ValueError(f"{folder} lacks smallNORB's file *-{ending}[.gz].")
        with reading(path, "a smallNORB file", KeyError), unzipped(path) as file:
            content = file.read()
            magic, rank = struct.unpack_from("<2i", content)
            shape = struct.unpack_from(f"<{rank}i", content, 8)
            start = 8 + 4 * max(rank, 3)
            return np.frombuffer(content, _DTYPES[magic], math.prod(shape), start).reshape(shape)

    splits = {}
    for split in ("train", "test"):
        info = matrix(split, "info")
        splits[split] = {
            "pairs": np.moveaxis(matrix(split, "dat"), 1, 3),
            "category": matrix(split, "cat"),
            "instance": info[:, 0],
            "elevation": info[:, 1],
            "azimuth": info[:, 2] * 10,
        }
    return splits


def prepare(splits: Mapping[str, Mapping[str, np.ndarray]], viewpoints: str | None) -> Contents:
    """Halve the stereo pairs, choose the viewpoints, and hold out one instance of each class."""
    for split, columns in splits.items():
        if viewpoints is not None and (columns[viewpoints.removeprefix("novel-")] < 0).any():
            raise ValueError(
                f"This copy of smallNORB does not state the viewpoints of its {split} images, so "
                f"{option('viewpoints')} cannot choose among them. Use the official files."
            )

    def familiar(split: str) -> np.ndarray:
        if viewpoints == "novel-azimuth":
            return np.isin(splits[split]["azimuth"], _FAMILIAR_AZIMUTHS)
        return splits[split]["elevation"] < _FAMILIAR_ELEVATIONS

    def part(split: str, keep: np.ndarray) -> Part:
        if viewpoints is not None:
            keep = keep & (familiar(split) if split == "train" else ~familiar(split))
        pairs = splits[split]["pairs"][keep]
        corners = sum(pairs[:, i::2, j::2].astype("uint16") for i in (0, 1) for j in (0, 1))
        halved = np.asarray((corners + 2) // 4, "uint8")
        return Part(halved, splits[split]["category"][keep].astype("int32"))

    held_out = splits["train"]["instance"] == splits["train"]["instance"].max()
    parts = {
        "train": part("train", ~held_out),
        "validation": part("train", held_out),
        "test": part("test", np.ones(len(splits["test"]["category"]), bool)),
    }
    return Contents(
        parts, _CLASSES, sample_kind="image", augment=("light",), standardize=True, crop=32
    )
