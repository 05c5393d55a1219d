"""smallNORB (LeCun, Huang and Bottou, 2004), prepared as in the matrix-capsule paper."""

import math
import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import option
from keras_capsules.data.layouts._opening import data_files, holds, reading, unzipped

VIEWPOINTS = ("all", "novel-azimuth", "novel-elevation")

Images = Mapping[str, np.ndarray]
"""One split's `pairs`, `category`, `instance`, `elevation` and `azimuth`."""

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
        splits = {split: read_split(folder, split) for split in ("train", "test")}
        return prepare(splits, options.viewpoints)


def read_split(folder: Path, split: str) -> dict[str, np.ndarray]:
    files = data_files(folder, _FILES)

    def matrix(kind: str) -> np.ndarray:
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

    info = matrix("info")
    return {
        "pairs": np.moveaxis(matrix("dat"), 1, 3),
        "category": matrix("cat"),
        "instance": info[:, 0],
        "elevation": info[:, 1],
        "azimuth": info[:, 2] * 10,
    }


def are_familiar(images: Images, viewpoints: str) -> np.ndarray:
    angles = images[viewpoints.removeprefix("novel-")]
    if (angles < 0).any():
        raise ValueError(
            "This copy of smallNORB does not state the viewpoints of all its images, so "
            f"{option('viewpoints')} cannot choose among them. Use the official files."
        )
    if viewpoints == "novel-azimuth":
        return np.isin(angles, _FAMILIAR_AZIMUTHS)
    return angles < _FAMILIAR_ELEVATIONS


def part(images: Images, rows: np.ndarray) -> Part:
    """The stereo pairs are halved."""
    pairs = images["pairs"][rows]
    corners = sum(pairs[:, i::2, j::2].astype("uint16") for i in (0, 1) for j in (0, 1))
    return Part(np.asarray((corners + 2) // 4, "uint8"), images["category"][rows].astype("int32"))


def contents_of(parts: dict[str, Part]) -> Contents:
    return Contents(
        parts, _CLASSES, sample_kind="image", augment=("light",), standardize=True, crop=32
    )


def prepare(splits: Mapping[str, Images], viewpoints: str | None) -> Contents:
    """Choose the viewpoints, and hold out one instance of each class."""
    train, test = splits["train"], splits["test"]
    seen = are_familiar(train, viewpoints) if viewpoints else np.True_
    unseen = ~are_familiar(test, viewpoints) if viewpoints else np.ones(len(test["pairs"]), bool)
    held_out = train["instance"] == train["instance"].max()
    chosen = {
        "train": (train, seen & ~held_out),
        "validation": (train, seen & held_out),
        "test": (test, unseen),
    }
    parts = {name: part(*choice) for name, choice in chosen.items()}
    for name, (images, rows) in chosen.items():  # an interval counts toys, and not their views
        toys = zip(parts[name].labels, images["instance"][rows], strict=True)
        parts[name].groups = [f"{_CLASSES[category]} {instance}" for category, instance in toys]
    return contents_of(parts)
