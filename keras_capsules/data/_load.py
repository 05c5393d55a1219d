"""Loading a source and dividing it into training, validation and test data."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from keras_capsules import _checks
from keras_capsules._files import PathLike
from keras_capsules.data._formats import read_source
from keras_capsules.data._pixels import Selection, decode, infer_shape
from keras_capsules.data._smallnorb import VIEWPOINTS
from keras_capsules.data._source import Part, Source, listing
from keras_capsules.data._split import ImageData, Split, class_counts


def load(
    source: PathLike | None = None,
    *,
    image_size: Sequence[int] | None = None,
    channels: int | None = None,
    validation_fraction: float = 0.1,
    test_fraction: float = 0.1,
    limit: int | None = None,
    seed: int = 0,
    skip_unreadable: bool = False,
    label_column: str | None = None,
    viewpoints: str = "all",
) -> ImageData:
    """Read labelled images, and set validation and test data aside where the source has none.

    Args:
        source: A folder of class folders; a CSV, `.npz` or `.mat` file; a folder of IDX, SVHN or
            smallNORB files; or a name in tensorflow-datasets. None is the Fashion-MNIST sample.
        image_size: `(height, width)`. By default arrays keep their size, and files get their
            median size, scaled down to at most 128 a side.
        channels: 1 or 3. By default 3 if any training image has colour.
        validation_fraction, test_fraction: The shares of the training data to set aside.
        limit: The most training images to use.
        seed: For the splits, which are stratified (for SVHN, contiguous).
        skip_unreadable: Warn of unreadable images and go on without them.
        label_column: The heading of a CSV file's labels, where it is unclear.
        viewpoints: For smallNORB: `"all"`, `"novel-azimuth"` or `"novel-elevation"`.
    """
    size = None if image_size is None else _checks.wholes("image_size", image_size, length=2)
    name = None if source is None else os.fspath(source)
    arguments = {
        "source": str(Path(name).resolve()) if name and Path(name).exists() else name,
        "image_size": size and list(size),
        "channels": _checks.choice("channels", channels, (None, 1, 3)),
        "validation_fraction": _fraction("validation_fraction", validation_fraction),
        "test_fraction": _fraction("test_fraction", test_fraction),
        "limit": None if limit is None else _checks.whole("limit", limit),
        "seed": _checks.whole("seed", seed, minimum=0),
        "skip_unreadable": bool(skip_unreadable),
        "label_column": label_column,
        "viewpoints": _checks.choice("viewpoints", viewpoints, VIEWPOINTS),
    }
    found = read_source(name, viewpoints, label_column, size)
    if found.crop and (size or channels):
        raise ValueError(
            "smallNORB is always prepared as 32x32x2. Leave out its size and channels."
        )
    if "train" not in found.parts:
        raise ValueError(f"{name} holds {listing(list(found.parts))} data, but no training data.")
    _check_classes(found.class_names, found.parts["train"].labels)
    selection = _select(found, test_fraction, validation_fraction, limit, seed)
    splits = decode(found, selection, infer_shape(selection, size, channels), skip_unreadable)
    if limit is None:
        _check_classes(found.class_names, splits["train"].labels)
    return ImageData(splits, found, arguments)


def load_for_scoring(
    name: str,
    image_shape: tuple[int, ...],
    class_names: Sequence[str],
    *,
    skip_unreadable: bool,
    label_column: str | None,
    viewpoints: str,
) -> tuple[Split, bool]:
    """A source's test split, or else all of it, numbered as a model's classes; and which it is."""
    found = read_source(name, viewpoints, label_column, image_shape[:2])
    key = next(key for key in ("test", "train", "validation") if key in found.parts)
    part = found.parts[key]
    selection = {"test": (part, np.arange(len(part.labels)))}
    split = decode(found, selection, image_shape, skip_unreadable)["test"]
    split.labels = renumber(split.labels, found.class_names, class_names)
    return split, key == "test"


def renumber(labels: np.ndarray, names: Sequence[str], wanted: Sequence[str]) -> np.ndarray:
    """Labels of the classes `names`, as numbers of the classes `wanted`."""
    numbers = [str(n) for n in range(len(wanted))]
    if set(names) <= set(wanted):
        places = [list(wanted).index(name) for name in names]
    elif set(names) <= set(numbers) and not any(name.isdigit() for name in wanted):
        places = [int(name) for name in names]
    elif list(wanted) == numbers and len(names) == len(wanted) and not any(map(str.isdigit, names)):
        places = list(range(len(names)))
    else:
        unknown = [name for name in names if name not in wanted]
        raise ValueError(
            f"The model does not know the classes {listing(unknown)}. It knows {listing(wanted)}."
        )
    if labels.ndim == 1:
        return np.array(places, "int32")[labels]
    rows = np.zeros((len(labels), len(wanted)), labels.dtype)
    rows[:, places] = labels
    return rows


def _fraction(name: str, value: float) -> float:
    return _checks.number(name, _checks.positive(name, value), high=0.9)


def _check_classes(names: list[str], labels: np.ndarray) -> None:
    if len(names) < 2:
        raise ValueError(
            f"The data has a single class, {listing(names)}. A classifier needs at least two."
        )
    counts = class_counts(labels, len(names))
    if missing := [name for name, count in zip(names, counts, strict=True) if not count]:
        raise ValueError(
            f"The training data has no image of {listing(missing)}. Add some, correct the "
            "class's spelling, or remove the class."
        )


def _select(
    source: Source, test_fraction: float, validation_fraction: float, limit: int | None, seed: int
) -> Selection:
    """Take the test, validation and training rows in turn from one shuffled order."""
    train = source.parts["train"]
    order = _spread_order(train, seed) if train.order is None else train.order
    selection = {name: (part, np.arange(len(part.labels))) for name, part in source.parts.items()}
    total = len(order)
    for name, fraction in (("test", test_fraction), ("validation", validation_fraction)):
        if name not in source.parts:
            keep = len(order) - max(round(total * fraction), 1)
            if keep < (len(source.class_names) if train.labels.ndim == 1 else 1):
                raise ValueError(
                    f"{total} images are too few to set {name} data aside and keep one of each "
                    "class for training. Add images, or lower the fraction."
                )
            order, selection[name] = order[:keep], (train, np.sort(order[keep:]))
    selection["train"] = (train, np.sort(order[:limit]))
    return selection


def _spread_order(part: Part, seed: int) -> np.ndarray:
    """A random order in which every stretch is stratified, and every class comes at the start."""
    labels = part.labels
    if labels.ndim == 2:  # stratify by each image's rarest class
        labels = np.argmax(labels / np.maximum(labels.sum(axis=0), 1), axis=1)
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    of_row = labels[by_class]
    rank = np.arange(len(labels)) - (np.cumsum(counts) - counts)[of_row]
    place = np.where(rank == 0, 0, (rank + 0.5) / counts[of_row])
    return by_class[np.lexsort((rng.random(len(labels)), place))]
