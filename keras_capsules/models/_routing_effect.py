"""What a trained model's routing does: how far its couplings move, and what they are worth."""

import math

import keras
import numpy as np

from keras_capsules import _compat
from keras_capsules.layers import RoutedLayer, recorded_calls
from keras_capsules.metrics import CapsuleAccuracy
from keras_capsules.models._inspection import float_array, random_images
from keras_capsules.routing import reports_couplings, switched_off
from keras_capsules.task import Samples, rescale, task_of

_MOST_SAMPLES, _COUPLED_SAMPLES = 1000, 64
_VOTES_IN_A_BATCH = 2**24


def routing_effect(
    model: keras.Model, images: Samples, labels: np.ndarray, scores: np.ndarray | None = None
) -> dict[str, float] | None:
    """On up to 1,000 of the samples, as they were loaded. None if nothing can be switched off.

    Switched off, every softmax of every routing is uniform. The couplings are the last layer's.
    The samples' `scores` save computing them again.
    """
    if not (len(labels) and any(isinstance(x, RoutedLayer) for x in _compat.all_layers(model))):
        return None
    task, count = task_of(model), min(len(labels), _MOST_SAMPLES)
    order = np.random.default_rng(0).permutation(len(labels))[:count]
    batches = [np.sort(part) for part in np.array_split(order, -(-count // _batch_size(model)))]
    on, off = [], []
    shares: list[tuple[np.ndarray, np.ndarray]] = []
    for batch in batches:
        x = rescale(images[batch], task.pixel_range)
        with switched_off() as reached:
            off.append(float_array(model(x)))
        if not reached:
            return None
        coupled = len(shares) * len(x) < _COUPLED_SAMPLES
        if scores is not None and not coupled:
            on.append(scores[batch])
            continue
        with recorded_calls() as calls:
            on.append(float_array(model(x)))
        call = next(call for call in reversed(calls) if isinstance(call.layer, RoutedLayer))
        if coupled and reports_couplings(call.layer.routing):
            found = float_array(call.layer.couplings(call.inputs, mask=call.mask))
            with switched_off():
                shares.append(
                    (found, float_array(call.layer.couplings(call.inputs, mask=call.mask)))
                )

    truth, effect = labels[np.concatenate(batches)], {}
    for name, parts in (("accuracy", on), ("accuracy_without_routing", off)):
        effect[name] = CapsuleAccuracy(multi_label=task.multi_label)(truth, np.concatenate(parts))
    if shares:
        found, uniform = map(np.concatenate, zip(*shares, strict=True))
        effect["largest_coupling"] = found.max(axis=-1).mean()
        effect["uniform_coupling"] = uniform.max(axis=-1).mean()
        effect["distance_from_uniform"] = np.abs(found - uniform).sum() / (2 * uniform.sum())
    return {"samples": count, **{name: round(float(value), 6) for name, value in effect.items()}}


def _batch_size(model: keras.Model) -> int:
    """Plain routing holds all votes, of which a layer has about this many for each sample."""
    with recorded_calls() as calls:
        model(random_images(model, 4))
    routed = (call for call in calls if isinstance(call.layer, RoutedLayer))
    sizes = (math.prod(call.inputs.shape[1:]) * call.layer.kernel.shape[1] * 4 for call in routed)
    return min(max(_VOTES_IN_A_BATCH // max(sizes, default=1), 8), 128)
