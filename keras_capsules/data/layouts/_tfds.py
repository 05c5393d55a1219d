"""Image-classification sets from tensorflow-datasets."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_capsules import _compat
from keras_capsules._backend import import_tensorflow
from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import SPLIT_NAMES
from keras_capsules.data.formats import read_image
from keras_capsules.data.layouts import _idx, _known, _smallnorb

if TYPE_CHECKING:
    import tensorflow_datasets as tfds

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
            _idx.turn_emnist(contents)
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
        return _smallnorb.prepare(splits, options.viewpoints)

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
    return _known.apply_defaults(Contents(parts, names, standardize=svhn), builder.name)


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
