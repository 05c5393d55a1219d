"""Image-classification sets from tensorflow-datasets."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_capsules import _compat
from keras_capsules._backend import import_tensorflow
from keras_capsules.data import _smallnorb
from keras_capsules.data._arrays import as_svhn
from keras_capsules.data._source import SPLIT_NAMES, Fetch, Part, Source

_TIMEOUT_SECONDS = 15


def read_tfds(name: str, viewpoints: str) -> Source:
    import_tensorflow(
        f"{name!r} is neither a file nor a folder, and tensorflow-datasets",
        "Give the path of local files.",
    )
    import tensorflow_datasets as tfds

    builder = _prepared_builder(tfds, name)
    if builder.name == "smallnorb":
        splits = {split: _smallnorb_split(builder, split) for split in ("train", "test")}
        return _smallnorb.prepare(splits, viewpoints)

    image_key, label_key = _keys(tfds, builder)
    parts = {}
    for split in builder.info.splits:
        if split not in SPLIT_NAMES:
            continue
        dataset = builder.as_dataset(split, decoders={image_key: tfds.decode.SkipDecoding()})
        labels = _column(dataset, label_key).astype("int32")
        if (labels < 0).all():  # a competition's test set
            continue
        part = parts[SPLIT_NAMES[split]] = Part(_fetch(dataset, image_key, split), labels)
        if builder.name == "svhn_cropped":  # its ids undo the library's shuffle
            part.order = np.argsort(_column(dataset, "id"))
    source = Source(parts, list(builder.info.features[label_key].names))
    return as_svhn(source) if builder.name == "svhn_cropped" else source


def _prepared_builder(tfds: Any, name: str) -> Any:
    if name.split("/")[0].split(":")[0] not in tfds.list_builders(with_community_datasets=False):
        raise FileNotFoundError(
            f"{name!r} is neither a file, nor a folder, nor a name in tensorflow-datasets "
            "(such as mnist, fashion_mnist, cifar10, svhn_cropped or smallnorb)."
        )
    builder = tfds.builder(name)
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


def _keys(tfds: Any, builder: Any) -> tuple[str, str]:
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


def _column(dataset: Any, key: str) -> np.ndarray:
    return np.concatenate([batch[key] for batch in dataset.batch(256).as_numpy_iterator()])


def _fetch(dataset: Any, key: str, split: str) -> Fetch:
    def fetch(indices: np.ndarray) -> Iterator[tuple[str, bytes]]:
        wanted = set(indices.tolist())
        batches = dataset.take(int(indices.max()) + 1).batch(256).as_numpy_iterator()
        for index, file in enumerate(file for batch in batches for file in batch[key]):
            if index in wanted:
                yield f"{split} image {index}", file

    return fetch


def _smallnorb_split(builder: Any, split: str) -> dict[str, np.ndarray]:
    columns = next(builder.as_dataset(split).batch(100_000).as_numpy_iterator())
    return {
        "pairs": np.concatenate([columns["image"], columns["image2"]], axis=3),
        "category": columns["label_category"],
        "instance": columns["instance"],
        "elevation": columns["label_elevation"],
        "azimuth": columns["label_azimuth"] * 20,
    }
