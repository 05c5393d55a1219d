"""The thresholds that reach a stated sensitivity on the validation data."""

import math
import re

import numpy as np

from keras_capsules.data import ImageData
from keras_capsules.training._recipe import Recipe
from keras_capsules.training._settings import Settings
from keras_capsules.training._validation import truth_of

_NEGATIVE = re.compile(
    r"(0|false|no|none|neg|negative|normal|healthy|benign|controls?|(no|non|not)[\W_].+)", re.I
)


def positive_class(recipe: Recipe, data: ImageData) -> str | None:
    """None without a sensitivity, and where each label has a threshold of its own."""
    names, stated = data.class_names, recipe.positive_class
    if recipe.sensitivity is None:
        return None
    if data.multi_label:
        if stated is not None:
            raise ValueError("Each label gets its own threshold here. Leave out --positive-class.")
        return None
    if len(names) != 2:
        raise ValueError(
            f"--sensitivity is for two classes or for multi-label data, but there are {len(names)} "
            "classes. Leave it out. Each class's sensitivity is reported as its recall."
        )
    if stated is None:
        found = [name for name in names if not _NEGATIVE.fullmatch(name)]
    else:
        found = [name for name in names if name == str(stated)]
    if len(found) != 1:
        raise ValueError(
            f"Say which class --sensitivity is to find, {names[0]!r} or {names[1]!r}, with "
            "--positive-class (in Python, `positive_class`)."
        )
    return found[0]


def thresholds(
    probabilities: np.ndarray, data: ImageData, settings: Settings
) -> list[float | None]:
    """From the validation split's probabilities, as `models.deciding` takes them."""
    columns = zip(data.class_names, probabilities.T, truth_of(data.validation, data).T, strict=True)
    return [
        threshold_for(settings.sensitivity or 0, values, truth)
        if settings.positive_class in (None, name)
        else None
        for name, values, truth in columns
    ]


def threshold_for(sensitivity: float, probabilities: np.ndarray, truth: np.ndarray) -> float:
    """Of those that reach it, the most specific, and of those the most sensitive.

    It lies halfway between two samples, so that rounding moves neither to its other side.
    """
    positives = np.sort(probabilities[truth])[::-1]
    needed = positives[max(math.ceil(round(sensitivity * len(positives), 9)), 1) - 1]
    below = probabilities[~truth & (probabilities < needed)].max(initial=0.0)
    return float((below + positives[positives > below].min(initial=needed)) / 2)
