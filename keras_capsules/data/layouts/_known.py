"""Public data sets that need other augmentations, known by their content."""

import numpy as np

from keras_capsules.data._contract import Contents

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
