"""Checks of `fit`'s arguments other than the data, which Keras would ignore or fail on later."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import keras

from keras_capsules import _checks

_OPTIONAL_COUNTS = ("batch_size", "validation_batch_size", "steps_per_epoch", "validation_steps")


def check(given: Mapping[str, Any]) -> None:
    """Raise a `ValueError` for the first of `fit`'s arguments that has a wrong type or value."""
    for name in ("epochs", "initial_epoch"):
        _checks.integer(name, given[name], minimum=0)
    for name in _OPTIONAL_COUNTS:
        if given[name] is not None:
            _checks.integer(name, given[name])
    if isinstance(frequency := given["validation_freq"], list):
        _checks.positive_integers("validation_freq", frequency)
    else:
        _checks.integer("validation_freq", frequency)
    if (share := given["validation_split"]) and _checks.number(
        "validation_split", share, high=1
    ) == 1:
        raise ValueError("`validation_split` must be below 1, or nothing is left to train on.")
    _checks.one_of("shuffle", given["shuffle"], (True, False, None, "batch"))
    if not isinstance(given["verbose"], Integral):
        _checks.one_of("verbose", given["verbose"], ("auto", None, 0, 1, 2))


def listed_callbacks(callbacks: object) -> list[keras.callbacks.Callback]:
    """Return one callback, a list of them or a `CallbackList` as a list."""
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return list(callbacks.callbacks)
    listed = keras.tree.flatten([] if callbacks is None else callbacks)
    if not all(isinstance(callback, keras.callbacks.Callback) for callback in listed):
        raise ValueError(f"`callbacks` must hold Keras callback objects. Received: {callbacks!r}")
    return listed


def check_class_weight(weights: object, classes: int, multi_label: bool) -> None:
    if weights is None:
        return
    if multi_label:
        raise ValueError(
            "Keras applies `class_weight` to a sample's first label alone, so it does not suit a "
            "multi-label model. Pass `sample_weight`, such as the mean of the weights of each "
            "sample's labels."
        )
    if not isinstance(weights, dict) or any(key not in range(classes) for key in weights):
        raise ValueError(
            f"`class_weight` must be a dict from class numbers, 0 to {classes - 1}, to weights, "
            f"such as {{0: 1.0, 1: 5.0}}. Received: {weights!r:.200}"
        )
    for key, weight in weights.items():
        _checks.number(f"class_weight[{key}]", weight)
