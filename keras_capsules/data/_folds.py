"""All the samples, divided anew for each fold of a cross-validation."""

import numpy as np

from keras_capsules.data import _classes, _dividing
from keras_capsules.data._contract import Part
from keras_capsules.data._names import option
from keras_capsules.data._split import ImageData, Split
from keras_capsules.data._store import Joined, Rows

_STRETCHES_IN_A_FOLD = 4


def fold_of(data: ImageData, number: int, folds: int, seed: int) -> ImageData:
    """With fold `number`, from 1, as the test split, and validation data taken from the rest."""
    if data._source.crop:
        raise ValueError("This data's splits are cropped differently, so it cannot have folds.")
    splits = (data.train, data.validation, data.test)
    images = Joined([split.images for split in splits])
    labels, names = (
        np.concatenate([getattr(s, key) for s in splits]) for key in ("labels", "names")
    )
    groups = units = None
    if data.train.groups is not None:
        groups = units = np.concatenate([split.groups for split in splits])
    elif data._neighbours_overlap:
        units = np.arange(len(labels)) * _STRETCHES_IN_A_FOLD * folds // len(labels)

    rest, test = _dividing.folds(labels, units, folds, seed)[number - 1]
    part = Part(None, labels[rest], None if units is None else units[rest])
    fraction = {"validation": data._arguments["validation_fraction"]}
    chosen = _dividing.select({"train": part}, len(data.class_names), fraction, None, seed)
    rows = {**{name: rest[indices] for name, (_, indices) in chosen.items()}, "test": test}
    try:
        _classes.check_classes(data.class_names, labels[rows["train"]])
    except ValueError as error:
        whole = f" A {option('group_column')} keeps its groups whole." if groups is not None else ""
        raise ValueError(f"In fold {number} of {folds}: {error}{whole}") from None

    def split(at: np.ndarray) -> Split:
        own = None if groups is None else groups[at]
        return Split(Rows(images, at, np.asarray), labels[at], data._source, own, names=names[at])

    arguments = {**data._arguments, "fold": [number, folds, seed]}
    parts = {name: split(at) for name, at in rows.items()}
    return ImageData(parts, data._source, arguments, layout=data.layout)
