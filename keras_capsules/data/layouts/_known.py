"""What a public data set's name says about it."""

import re

from keras_capsules.data._contract import Contents
from keras_capsules.data._names import class_name

FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def recognised(contents: Contents, name: str) -> Contents:
    if re.search("fashion.?mnist", name.lower()):
        contents.augment = ("flip",)  # its images are centred, and shifts only slow a short run
    elif re.search("mnist|svhn", name.lower()):
        contents.digits = contents.digits or _classes(contents) == set("0123456789")
    return contents


def _classes(contents: Contents) -> set[str]:
    if contents.class_names is not None:
        return set(contents.class_names)
    labels = next(iter(contents.parts.values())).labels
    if getattr(labels, "ndim", 1) == 2 and labels.shape[1] > 1:
        return set(map(str, range(labels.shape[1])))
    rows = labels.ravel().tolist() if hasattr(labels, "ravel") else labels
    found = {label for row in rows for label in (row if isinstance(row, list) else [row])}
    return set(map(class_name, found))
