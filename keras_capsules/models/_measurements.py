"""Give any classifier its task, and what is measured on its weights after training."""

import copy
import functools
import math
from collections.abc import Callable, Sequence

import keras
import numpy as np

from keras_capsules import _compat
from keras_capsules.models import _familiarity, _probabilities
from keras_capsules.models._inspection import (
    InspectionMixin,
    feature_model,
    in_batches,
    predict_familiarity,
)
from keras_capsules.task import Samples, Task, forget_measurements

_MAX_SAMPLES, _BATCH_SIZE = 2000, 32


def assign_task(model: keras.Model, task: Task) -> None:
    """Give a model the attributes from which `task_of` reads `task`."""
    for name, value in vars(task).items():
        setattr(model, name, copy.copy(value))
    model.image_shape = tuple(task.image_shape)
    set_calibration(model, task.calibration, task.thresholds)


def set_calibration(
    model: keras.Model,
    calibration: Sequence[float] | None,
    thresholds: Sequence[float | None] | None = None,
) -> None:
    model.calibration = calibration and tuple(calibration)
    model.thresholds = thresholds and tuple(thresholds)  # they hold for one calibration alone
    _add_methods(model)


def _add_methods(model: keras.Model) -> None:
    """Give a plain classifier the methods that use measurements, which training then drops."""
    if not hasattr(model, "probabilities"):
        model.familiarity = functools.partial(predict_familiarity, model)
        model.probabilities = functools.partial(_probabilities.predict_probabilities, model)
        _compat.before_weights_change(model, lambda: forget_measurements(model))


def fit_familiarity(model: keras.Model, images: Samples) -> None:
    """Fit `model.familiarity` on samples that the model was not trained on. A run does this itself.

    The model keeps averages and quantiles, but no sample. Its exports then give `familiarity` too.

    Args:
        model: A `CapsuleClassifier`, or a Sequential or Functional Keras classifier.
        images: An array of at least 40 ordinary samples, as `predict` takes them. Up to 2,000 are
            used. They need no labels.
    """
    if not hasattr(images, "shape"):
        raise ValueError(f"`images` must be an array of samples. Received: {type(images).__name__}")
    if reason := why_no_familiarity(model, len(images)):
        raise ValueError(f"Familiarity cannot be fitted: {reason}.")
    measure_familiarity(model, np.asarray(images), np.asarray)


def measure_familiarity(
    model: keras.Model, images: Samples, prepare: Callable[[np.ndarray], np.ndarray]
) -> None:
    """Fit the model's familiarity on `prepare` of each batch of these samples."""
    rows = np.linspace(0, len(images) - 1, min(len(images), _MAX_SAMPLES), dtype=int)
    batches = (
        prepare(images[part]) for part in np.array_split(rows, math.ceil(len(rows) / _BATCH_SIZE))
    )
    outputs = in_batches(model, feature_model(model), batches, _BATCH_SIZE)
    model.familiarity_statistics = _familiarity.fit_statistics(outputs)
    _add_methods(model)


def why_no_familiarity(model: keras.Model, num_samples: int) -> str | None:
    """Return the reason why familiarity cannot be fitted on so many samples, if there is one."""
    if not (isinstance(model, InspectionMixin) or _familiarity.has_graph(model)):
        return "it needs a model's inner layers, which only a Sequential or Functional model shows"
    if num_samples < _familiarity.MIN_SAMPLES:
        return f"it needs {_familiarity.MIN_SAMPLES} validation samples, but has {num_samples}"
    return None
