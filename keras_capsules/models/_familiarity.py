"""Familiarity: the share of validation samples that look at least as strange as a sample.

Strangeness combines several signals, as none of them catches every kind of foreign input. One is a
low best score. The others are Mahalanobis distances to the nearest class (Lee, Lee, Lee and Shin,
2018), of the first and the widest feature map, each averaged over its positions, and of the poses.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsules._backend import Tensor
from keras_capsules.layers import EquivariantConv, Layer
from keras_capsules.models._probabilities import are_logits
from keras_capsules.models._scaling import PixelScaling
from keras_capsules.task import FamiliarityStatistics, rank_within_class

UNFAMILIAR_BELOW = 0.05
MIN_SAMPLES = 40  # so that two lie below that threshold

FEATURES = ("first_map", "widest_map", "pose_features")
_MAX_FEATURES, _MAX_AXES = 256, 64
# What is stored is always an average over several samples.
_MIN_CLASS_SIZE, _SAMPLES_PER_AXIS = 5, 8
_SHRINKAGE = 0.003  # of the mean variance, added in every direction
_LOG_EPSILON = 1e-3  # keeps the logarithm of a blank sample's first map finite
_FOLDS, _QUANTILES = 10, 41
# The first map only guards against input of another kind, so it counts for less, in deviations.
_HANDICAPS = {"first_map": 1.0}


def with_features(network: keras.Model, *, use_poses: bool) -> keras.Model:
    """Return a model of the same layers, whose dict of outputs also holds some `FEATURES`."""
    sample_shape = network.input_shape[1:]
    image = keras.Input(sample_shape, dtype=network.inputs[0].dtype, name="image")
    calls: list[tuple[keras.Operation, Tensor]] = []
    outputs = _call_inlined(network, image, calls)
    outputs = dict(outputs) if isinstance(outputs, dict) else {"scores": outputs}
    hidden = [x for x in _before_capsules(calls) if x is not outputs["scores"]]
    maps = [
        x for x in hidden if len(x.shape) > len(sample_shape) and x.shape[-1] != sample_shape[-1]
    ]
    # Of the tensors of one width, the last has been normalised and rectified.
    by_width = {x.shape[-1]: x for x in maps or hidden}
    features = {}
    if use_poses:
        poses = outputs["poses"]
        features["pose_features"] = ops.reshape(poses, (-1, math.prod(poses.shape[1:])))
    if by_width:
        first, widest = next(iter(by_width)), max(by_width)
        features["widest_map"] = _average(by_width[widest])
        if first != widest:
            # On a linear scale, a blank sample lies close to the dull ones among real samples.
            features["first_map"] = ops.log(_average(ops.abs(by_width[first])) + _LOG_EPSILON)
    return keras.Model(image, outputs | {name: _fold(x) for name, x in features.items()})


def has_graph(step: keras.Operation) -> bool:
    """Return whether it is a model that does nothing but call its layers."""
    return type(step).__name__ in ("Functional", "Sequential") and hasattr(step, "inputs")


def _call_inlined(
    model: keras.Model, x: Tensor, calls: list[tuple[keras.Operation, Tensor]]
) -> Tensor:
    """Call a model's layers one by one, also those of nested models, and record each result."""

    def call(step: keras.Operation, *args: Any, **kwargs: Any) -> Tensor:
        has_options = any(value is not None and value is not False for value in kwargs.values())
        if has_graph(step) and len(step.inputs) == len(args) == 1 and not has_options:
            return _call_inlined(step, keras.tree.flatten(args[0])[0], calls)
        calls.append((step, result := step(*args, **kwargs)))
        return result

    if isinstance(model, keras.Sequential):
        for layer in model.layers:
            x = call(layer, x)
        return x
    inputs = keras.tree.pack_sequence_as(model.input, [x])
    return keras.models.clone_model(model, inputs, lambda step: step, call_function=call).output


def _before_capsules(calls: list[tuple[keras.Operation, Tensor]]) -> Iterator[Tensor]:
    for step, result in calls:
        if isinstance(step, Layer) and not isinstance(step, PixelScaling | EquivariantConv):
            return
        if isinstance(result, keras.KerasTensor) and "float" in result.dtype:
            yield result


def _average(x: Tensor) -> Tensor:
    x = ops.cast(x, "float32")
    return ops.mean(x, tuple(range(1, len(x.shape) - 1))) if len(x.shape) > 2 else x


def _fold(x: Tensor) -> Tensor:
    """Sum features in groups if there are too many, as there are poses of many classes."""
    x, count = ops.cast(x, "float32"), x.shape[-1]
    if count <= _MAX_FEATURES:
        return x
    groups = math.ceil(count / _MAX_FEATURES)
    size = math.ceil(count / groups)
    return ops.sum(
        ops.reshape(ops.pad(x, [(0, 0), (0, groups * size - count)]), (-1, groups, size)), 1
    )


def familiarity(outputs: Mapping[str, Tensor], statistics: FamiliarityStatistics) -> Tensor:
    """Return the familiarity `(batch,)` of the outputs of a model `with_features`."""
    signals = {"score": _low_score(outputs["scores"], statistics.from_logits)}
    for name, gaussians in statistics.gaussians.items():
        signals[name] = _log_distance(outputs[name], gaussians)
    strangeness = _combine(signals, statistics.signals)
    quantiles = np.array(statistics.quantiles, "float32")
    steps = np.maximum(np.diff(quantiles), np.float32(1e-4))
    return ops.mean(
        ops.clip((_constant(quantiles[1:]) - strangeness[:, None]) / _constant(steps), 0.0, 1.0),
        axis=1,
    )


def _constant(values: Any) -> Tensor:
    return ops.convert_to_tensor(np.asarray(values, "float32"))


def _low_score(scores: Tensor, from_logits: bool) -> Tensor:
    scores = ops.cast(scores, "float32")
    best = ops.max(ops.softmax(scores) if from_logits else scores, axis=1)
    return ops.log(1.001 - ops.minimum(best, 1.0))


def _log_distance(features: Tensor, gaussians: Mapping[str, Any]) -> Tensor:
    """Return the logarithm of the squared Mahalanobis distance to the nearest centre.

    It avoids matrix products, whose constants a TFLite converter would round to 8 bits.
    """
    scale, axes, centres = (_constant(gaussians[key]) for key in ("scale", "axes", "centres"))
    x = ops.multiply(features, scale)
    along = ops.sum(x[:, None, :] * axes, axis=2)
    x = x - ops.sum(along[:, :, None] * axes, axis=1)
    return ops.log(ops.min(ops.sum(ops.square(x[:, None, :] - centres), axis=2), axis=1) + 1e-6)


def _combine(signals: Mapping[str, Tensor], moments: Mapping[str, list[float]]) -> Tensor:
    """Return a soft maximum of the standardised signals."""
    standardized = [
        (signals[name] - mean) / deviation - _HANDICAPS.get(name, 0.0)
        for name, (mean, deviation) in moments.items()
    ]
    return ops.logsumexp(ops.stack(standardized, axis=1), axis=1)


def fit_statistics(outputs: Mapping[str, np.ndarray]) -> FamiliarityStatistics:
    """Measure the outputs of a model `with_features` on samples that it was not trained on.

    Each sample's distance is to Gaussians that were fitted without it, as a new sample's will be.
    """
    scores, from_logits = outputs["scores"], are_logits(outputs["scores"])
    classes = _merge_rare(scores.argmax(axis=1))
    # Neighbouring samples are often related, so a fold is a run of each class's samples.
    folds = rank_within_class(classes) * _FOLDS // np.bincount(classes)[classes]
    signals, gaussians = {"score": ops.convert_to_numpy(_low_score(scores, from_logits))}, {}
    for name in (name for name in FEATURES if name in outputs):
        x, signals[name] = outputs[name], np.zeros(len(scores), "float32")
        gaussians[name] = {k: _rounded(v) for k, v in _fit_gaussians(x, classes).items()}
        for held_out in (folds == fold for fold in np.unique(folds)):
            others = _fit_gaussians(x[~held_out], classes[~held_out])
            signals[name][held_out] = ops.convert_to_numpy(_log_distance(x[held_out], others))
    moments = {name: _rounded([x.mean(), max(x.std(), 0.01)]) for name, x in signals.items()}
    strangeness = ops.convert_to_numpy(_combine(signals, moments))
    quantiles = np.quantile(strangeness, np.linspace(0, 1, _QUANTILES), method="weibull")
    return FamiliarityStatistics(gaussians, from_logits, moments, _rounded(quantiles))


def _merge_rare(classes: np.ndarray) -> np.ndarray:
    """Make one class of those with few samples. If that has few too, it joins the largest."""
    counts = np.bincount(classes)
    rare = counts[classes] < _MIN_CLASS_SIZE
    return np.where(
        rare, len(counts) if rare.sum() >= _MIN_CLASS_SIZE else counts.argmax(), classes
    )


def _fit_gaussians(features: np.ndarray, classes: np.ndarray) -> dict[str, np.ndarray]:
    """Fit a centre for each class, and a shared covariance as in probabilistic PCA.

    With `u = x * scale`, the whitened features are `u - (u @ axes.T) @ axes`. So are the centres.
    """
    x, (names, members) = features.astype("float64"), np.unique(classes, return_inverse=True)
    centres = np.stack([x[classes == name].mean(axis=0) for name in names])
    residuals = x - centres[members]
    deviations = residuals.std(axis=0) + 1e-3 * residuals.std() + 1e-4 * np.abs(x).mean() + 1e-12
    residuals /= deviations
    variances, directions = np.linalg.eigh(residuals.T @ residuals / len(x))  # the largest last
    variances = np.maximum(variances, 0) + _SHRINKAGE
    count = max(min(_MAX_AXES, len(x) // _SAMPLES_PER_AXIS, len(variances) - 1), 1)
    rest = variances[: max(len(variances) - count, 1)].mean()
    axes = (directions * np.sqrt(np.maximum(1 - np.sqrt(rest / variances), 0))).T[-count:]
    scale = 1 / (deviations * np.sqrt(rest))
    centres = centres * scale
    return {"scale": scale, "axes": axes, "centres": centres - centres @ axes.T @ axes}


def _rounded(values: Any) -> list[Any]:
    """Return nested lists of numbers that JSON writes with float32's digits alone."""
    return list(np.asarray(values, "float32").astype(str).astype(float).tolist())
