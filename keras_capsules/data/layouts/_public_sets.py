"""Public data sets: MNIST and its relatives, smallNORB, and those of tensorflow-datasets."""

from __future__ import annotations

import gzip
import io
import math
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_capsules import _compat
from keras_capsules._backend import import_tensorflow
from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import SPLIT_NAMES, option
from keras_capsules.data._paths import data_files
from keras_capsules.data.formats import read_image
from keras_capsules.data.layouts import _arrays
from keras_capsules.data.layouts._arrays import ArrayFiles, naming_damage, read_named_arrays

if TYPE_CHECKING:
    import tensorflow_datasets as tfds

FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_FIRST_LABELS = {"900302725509": "fashion_mnist", "504192131435": "mnist"}


def apply_defaults(contents: Contents, name: str | None = None) -> Contents:
    """Set what suits a well-known data set. Without its `name`, its first labels give it away."""
    train = contents.parts.get("train")
    if name is None and train and isinstance(train.labels, np.ndarray):
        name = _FIRST_LABELS.get("".join(map(str, train.labels[:12].ravel().tolist())))
    if name == "fashion_mnist":
        contents.augment = ("flip",)  # its images are centred, and shifts only slow a short run
    contents.digits = contents.digits or name in ("mnist", "svhn_cropped")
    return contents


def _open_maybe_gzipped(path: Path) -> io.BufferedIOBase:
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzipped else path.open("rb")


class Idx(ArrayFiles):
    """MNIST's format, plain or gzipped. One file stands for its data set."""

    name = "idx"
    pattern = r"idx\d-ubyte(\.gz)?$"
    options = ()

    def read(self, path: Path, options: Options) -> Contents:
        files = {file.name.removesuffix(".gz"): file for file in self.files_beside(path)}
        if path.is_file():
            files, path = _arrays.files_of_set(files, path.name.removesuffix(".gz")), path.parent
        contents = read_named_arrays(list(files), lambda n: _read_idx(files[n]), path, options)
        if "fashion" in path.resolve().name.lower():
            contents.class_names = FASHION_CLASSES
        if any(name.lower().startswith("emnist") for name in files):
            _transpose_emnist(contents)
        return contents


def _read_idx(path: Path) -> np.ndarray:
    with naming_damage(path, "an IDX file"), _open_maybe_gzipped(path) as file:
        if file.read(3) != b"\0\0\x08":
            raise ValueError("it does not start as IDX bytes do")
        rank = int.from_bytes(file.read(1))
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        _arrays.check_size(path, math.prod(shape))
        return np.frombuffer(file.read(math.prod(shape)), "uint8").reshape(shape)


def _transpose_emnist(contents: Contents) -> None:
    for part in contents.parts.values():
        part.samples = part.samples.swapaxes(1, 2)
    contents.notes.append("EMNIST is stored transposed, and was turned upright.")


# smallNORB (LeCun, Huang and Bottou, 2004), prepared as in the matrix-capsule paper.

VIEWPOINTS = ("all", "novel-azimuth", "novel-elevation")

NorbSplit = Mapping[str, np.ndarray]  # pairs, category, instance, elevation and azimuth

_NORB_CLASSES = ["animal", "human", "airplane", "truck", "car"]
_NORB_DTYPES = {0x1E3D4C55: "uint8", 0x1E3D4C54: "<i4"}
_FAMILIAR_AZIMUTHS = (300, 320, 340, 0, 20, 40)
_FAMILIAR_ELEVATIONS = 3


class SmallNorb(ArrayFiles):
    name = "smallnorb"
    pattern = r"(training|testing)-(dat|cat|info)\.mat(\.gz)?$"
    options = ("viewpoints",)

    def read(self, path: Path, options: Options) -> Contents:
        folder = path if path.is_dir() else path.parent
        return _prepare_norb(read_norb(folder, "train"), read_norb(folder, "test"), options)


def read_norb(folder: Path, split: str) -> NorbSplit:
    def matrix(kind: str) -> np.ndarray:
        if not (files := data_files(folder, rf"{split}ing-{kind}\.mat(\.gz)?$")):
            raise ValueError(f"{folder} lacks smallNORB's file *-{split}ing-{kind}.mat[.gz].")
        path = files[0]
        with naming_damage(path, "a smallNORB file", KeyError), _open_maybe_gzipped(path) as file:
            content = file.read()
            magic, rank = struct.unpack_from("<2i", content)
            shape, start = struct.unpack_from(f"<{rank}i", content, 8), 8 + 4 * max(rank, 3)
            values = np.frombuffer(content, _NORB_DTYPES[magic], math.prod(shape), start)
            return values.reshape(shape)

    info = matrix("info")
    return {
        "pairs": np.moveaxis(matrix("dat"), 1, 3),
        "category": matrix("cat"),
        "instance": info[:, 0],
        "elevation": info[:, 1],
        "azimuth": info[:, 2] * 10,
    }


def are_familiar(images: NorbSplit, viewpoints: str) -> np.ndarray:
    """Return a mask of the images whose viewpoints the experiment trains on."""
    angles = images[viewpoints.removeprefix("novel-")]
    if (angles < 0).any():
        raise ValueError(
            "This copy of smallNORB does not state the viewpoints of all its images, so "
            f"{option('viewpoints')} cannot choose among them. Use the official files."
        )
    if viewpoints == "novel-azimuth":
        return np.isin(angles, _FAMILIAR_AZIMUTHS)
    return angles < _FAMILIAR_ELEVATIONS


def norb_part(images: NorbSplit, rows: np.ndarray) -> Part:
    """Return these stereo pairs at half their size."""
    pairs = images["pairs"][rows]
    sums = sum(pairs[:, i::2, j::2].astype("uint16") for i in (0, 1) for j in (0, 1))
    return Part(np.asarray((sums + 2) // 4, "uint8"), images["category"][rows].astype("int32"))


def norb_contents(parts: dict[str, Part]) -> Contents:
    return Contents(
        parts, _NORB_CLASSES, sample_kind="image", augment=("light",), standardize=True, crop=32
    )


def _prepare_norb(train: NorbSplit, test: NorbSplit, options: Options) -> Contents:
    """Choose the viewpoints, and hold out one instance of each class."""
    viewpoints, parts = options.viewpoints, {}
    familiar = are_familiar(train, viewpoints) if viewpoints else np.True_
    novel = ~are_familiar(test, viewpoints) if viewpoints else np.ones(len(test["pairs"]), bool)
    held_out = train["instance"] == train["instance"].max()
    for name, images, rows in (
        ("train", train, familiar & ~held_out),
        ("validation", train, familiar & held_out),
        ("test", test, novel),
    ):
        part = parts[name] = norb_part(images, rows)
        toys = zip(part.labels, images["instance"][rows], strict=True)
        # An interval counts toys, and not their views.
        part.groups = [f"{_NORB_CLASSES[category]} {instance}" for category, instance in toys]
    return norb_contents(parts)


# Image-classification sets from tensorflow-datasets.

_TIMEOUT_SECONDS = 15
_EMNIST_SHAPE = (28, 28, 1)


class TensorflowDatasets(Layout):
    """This layout takes the names that are no paths."""

    name = "tensorflow-datasets"
    options = ("viewpoints",)

    def claims(self, path: Path, options: Options) -> bool:
        return not path.exists()

    def read(self, path: Path, options: Options) -> Contents:
        builder = _prepared_builder(path.as_posix(), options)
        if builder.name == "smallnorb":
            train, test = _norb_split(builder, "train"), _norb_split(builder, "test")
            return _drop_empty_classes(_prepare_norb(train, test, options))
        image_key, label_key = _feature_keys(builder)
        is_svhn, parts = builder.name == "svhn_cropped", {}
        for split in filter(SPLIT_NAMES.__contains__, builder.info.splits):
            labels = np.array(list(_feature(builder, split, label_key)), "int32")
            if (labels < 0).all():  # a competition's test set
                continue
            part = parts[SPLIT_NAMES[split]] = Part(_image_files(builder, split, image_key), labels)
            if is_svhn:  # its ids undo the library's shuffle
                part.order = np.argsort(list(_feature(builder, split, "id")))
        names = list(builder.info.features[label_key].names)
        contents = _drop_empty_classes(Contents(parts, names, standardize=is_svhn))
        if builder.name == "emnist":
            for part in parts.values():
                files = part.samples(np.arange(len(part.labels)))
                part.samples = np.stack([read_image(file, _EMNIST_SHAPE) for _, file in files])
            _transpose_emnist(contents)
        return apply_defaults(contents, builder.name)


def _drop_empty_classes(contents: Contents) -> Contents:
    """Renumber the classes. `emnist/letters` declares 37, and uses those from 1 to 26."""
    names = contents.class_names or ()
    used = np.unique(np.concatenate([part.labels for part in contents.parts.values()]))
    if len(used) < len(names):
        contents.notes.append(f"{len(names) - len(used)} classes without an image are left out.")
        contents.class_names = [names[number] for number in used]
        for part in contents.parts.values():
            part.labels = np.searchsorted(used, part.labels)
    return contents


def _prepared_builder(name: str, options: Options) -> tfds.core.DatasetBuilder:
    subject = f"{name!r} is neither a file nor a folder, and tensorflow-datasets"
    import_tensorflow(subject, "Give the path of local files.")
    import tensorflow_datasets as tfds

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
    _feature_keys(builder)  # which refuses other kinds of data before they are downloaded
    _compat.limit_download_waits(builder, _TIMEOUT_SECONDS)
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    try:
        builder.download_and_prepare(download_config=config)
    except Exception as error:  # builders raise whatever their download or parser raises
        raise OSError(
            f"tensorflow-datasets could not download or prepare {name!r}: {str(error)[:300]}\n"
            "Without a network, give the path of local files instead: a folder of images for "
            "each class, an .npz or CSV file, or a folder of IDX, SVHN .mat or smallNORB files."
        ) from error
    return builder


def _feature_keys(builder: tfds.core.DatasetBuilder) -> tuple[str, str]:
    """Return the names of the image and of its label."""
    import tensorflow_datasets as tfds

    features, wanted = builder.info.features, (tfds.features.Image, tfds.features.ClassLabel)
    candidates: list[Any] = [builder.info.supervised_keys or (), ("image", "label")]
    for keys in candidates:
        present = [features[key] for key in keys[:2] if isinstance(key, str) and key in features]
        if len(present) == 2 and all(map(isinstance, present, wanted)):
            return keys[:2]
    raise ValueError(
        f"{builder.name!r} is not an image-classification set: it has no image with a class label."
    )


def _feature(builder: tfds.core.DatasetBuilder, split: str, key: str) -> Iterator[Any]:
    """Yield one feature, undecoded. Others, such as masks, differ in shape and do not batch."""
    import tensorflow_datasets as tfds

    only = tfds.decode.PartialDecoding({key: True}, decoders={key: tfds.decode.SkipDecoding()})
    batches = builder.as_dataset(split, decoders=only).batch(256).as_numpy_iterator()
    return (value for batch in batches for value in batch[key])


def _image_files(
    builder: tfds.core.DatasetBuilder, split: str, key: str
) -> Callable[[np.ndarray], Iterator[tuple[str, bytes]]]:
    def fetch(indices: np.ndarray) -> Iterator[tuple[str, bytes]]:
        wanted, files = set(indices.tolist()), enumerate(_feature(builder, split, key))
        return ((f"{split} image {index}", file) for index, file in files if index in wanted)

    return fetch


def _norb_split(builder: tfds.core.DatasetBuilder, split: str) -> NorbSplit:
    columns = next(builder.as_dataset(split).batch(100_000).as_numpy_iterator())
    return {
        "pairs": np.concatenate([columns["image"], columns["image2"]], axis=3),
        "category": columns["label_category"],
        "instance": columns["instance"],
        "elevation": columns["label_elevation"],
        "azimuth": columns["label_azimuth"] * 20,
    }
