"""Public data sets: those that are known by their labels, smallNORB, and tensorflow-datasets."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_capsules import _compat
from keras_capsules._backend import import_tensorflow
from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import SPLIT_NAMES, option
from keras_capsules.data.formats import read_image
from keras_capsules.data.layouts import _arrays
from keras_capsules.data.layouts._opening import data_files, holds, reading, unzipped

if TYPE_CHECKING:
    import tensorflow_datasets as tfds

FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_FIRST_LABELS = {"900302725509": "fashion_mnist", "504192131435": "mnist"}


def name_of(contents: Contents) -> str:
    """Return the name that the first training labels give away, or else an empty one."""
    labels = contents.parts["train"].labels if "train" in contents.parts else None
    first = labels[:12].ravel().tolist() if isinstance(labels, np.ndarray) else []
    return _FIRST_LABELS.get("".join(map(str, first)), "")


def apply_defaults(contents: Contents, name: str) -> Contents:
    """`name` is that of tensorflow-datasets."""
    if name == "fashion_mnist":
        contents.augment = ("flip",)  # its images are centred, and shifts only slow a short run
    contents.digits = contents.digits or name in ("mnist", "svhn_cropped")
    return contents


# smallNORB (LeCun, Huang and Bottou, 2004), prepared as in the matrix-capsule paper.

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


# Image-classification sets from tensorflow-datasets.

_TIMEOUT_SECONDS = 15
_EMNIST_SHAPE = (28, 28, 1)


class TensorflowDatasets(Layout):
    """It takes the names that are no paths."""

    name = "tensorflow-datasets"
    options = ("viewpoints",)

    def claims(self, path: Path, options: Options) -> bool:
        return not path.exists()

    def read(self, path: Path, options: Options) -> Contents:
        contents = _as_prepared(path.as_posix(), options)
        _drop_empty_classes(contents)
        if path.parts[0].split(":")[0] == "emnist":
            for part in contents.parts.values():
                files = part.samples(np.arange(len(part.labels)))
                part.samples = np.stack([read_image(file, _EMNIST_SHAPE) for _, file in files])
            _arrays.turn_emnist(contents)
        return contents


def _as_prepared(name: str, options: Options) -> Contents:
    import_tensorflow(
        f"{name!r} is neither a file nor a folder, and tensorflow-datasets",
        "Give the path of local files.",
    )
    import tensorflow_datasets as tfds

    builder = _prepared_builder(tfds, name, options)
    if builder.name == "smallnorb":
        splits = {split: _smallnorb_split(builder, split) for split in ("train", "test")}
        return prepare(splits, options.viewpoints)

    image_key, label_key = _keys(tfds, builder)
    svhn, parts = builder.name == "svhn_cropped", {}
    for split in filter(SPLIT_NAMES.__contains__, builder.info.splits):
        labels = np.array(list(_column(builder, split, label_key)), "int32")
        if (labels < 0).all():  # a competition's test set
            continue
        part = parts[SPLIT_NAMES[split]] = Part(_fetch(builder, split, image_key), labels)
        if svhn:  # its ids undo the library's shuffle
            part.order = np.argsort(list(_column(builder, split, "id")))
    names = list(builder.info.features[label_key].names)
    return apply_defaults(Contents(parts, names, standardize=svhn), builder.name)


def _drop_empty_classes(contents: Contents) -> None:
    """`emnist/letters` declares 37 classes, and uses those from 1 to 26."""
    names = contents.class_names or ()
    used = np.unique(np.concatenate([part.labels for part in contents.parts.values()]))
    if len(used) < len(names):
        contents.notes.append(f"{len(names) - len(used)} classes without an image are left out.")
        contents.class_names = [names[number] for number in used]
        for part in contents.parts.values():
            part.labels = np.searchsorted(used, part.labels)


def _prepared_builder(tfds: ModuleType, name: str, options: Options) -> tfds.core.DatasetBuilder:
    if name.split("/")[0].split(":")[0] not in tfds.list_builders(with_community_datasets=False):
        raise FileNotFoundError(
            f"{name!r} is neither a file, nor a folder, nor a name in tensorflow-datasets "
            "(such as mnist, fashion_mnist, cifar10, svhn_cropped or smallnorb)."
        )
    try:
        builder = tfds.builder(name)
    except (AssertionError, ValueError) as error:  # an unknown version or configuration
        raise ValueError(
            f"tensorflow-datasets has no {name!r}: {str(error)[:300]} Name one that it has, or "
            "leave out what follows the data set's name."
        ) from None
    if options.viewpoints and builder.name != "smallnorb":
        raise ValueError(f"`viewpoints` applies to smallNORB only, not to {name}.")
    _keys(tfds, builder)
    _compat.limit_download_waits(builder, _TIMEOUT_SECONDS)
    try:
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    except Exception as error:  # builders raise whatever their download or parser raises
        raise OSError(
            f"tensorflow-datasets could not download or prepare {name!r}: {str(error)[:300]}\n"
            "Without a network, give the path of local files instead: a folder of images for "
            "each class, an .npz or CSV file, or a folder of IDX, SVHN .mat or smallNORB files."
        ) from error
    return builder


def _keys(tfds: ModuleType, builder: tfds.core.DatasetBuilder) -> tuple[str, str]:
    features = builder.info.features
    candidates: list[Any] = [builder.info.supervised_keys or (), ("image", "label")]
    for keys in candidates:
        kinds = [features[key] for key in keys[:2] if isinstance(key, str) and key in features]
        if (
            len(kinds) == 2
            and isinstance(kinds[0], tfds.features.Image)
            and isinstance(kinds[1], tfds.features.ClassLabel)
        ):
            return keys[:2]
    raise ValueError(
        f"{builder.name!r} is not an image-classification set: it has no image with a class label."
    )


def _column(builder: tfds.core.DatasetBuilder, split: str, key: str) -> Iterator[Any]:
    """One feature, undecoded. Others, such as masks and boxes, differ in shape and do not batch."""
    import tensorflow_datasets as tfds

    only = tfds.decode.PartialDecoding({key: True}, decoders={key: tfds.decode.SkipDecoding()})
    batches = builder.as_dataset(split, decoders=only).batch(256).as_numpy_iterator()
    return (value for batch in batches for value in batch[key])


def _fetch(
    builder: tfds.core.DatasetBuilder, split: str, key: str
) -> Callable[[np.ndarray], Iterator[tuple[str, bytes]]]:
    def fetch(indices: np.ndarray) -> Iterator[tuple[str, bytes]]:
        wanted = set(indices.tolist())
        for index, file in zip(range(max(wanted) + 1), _column(builder, split, key), strict=False):
            if index in wanted:
                yield f"{split} image {index}", file

    return fetch


def _smallnorb_split(builder: tfds.core.DatasetBuilder, split: str) -> dict[str, np.ndarray]:
    columns = next(builder.as_dataset(split).batch(100_000).as_numpy_iterator())
    return {
        "pairs": np.concatenate([columns["image"], columns["image2"]], axis=3),
        "category": columns["label_category"],
        "instance": columns["instance"],
        "elevation": columns["label_elevation"],
        "azimuth": columns["label_azimuth"] * 20,
    }
