"""The optimiser that `compile` gives a classifier, and the kernels that it treats apart."""

from typing import Any

import keras

from keras_capsules import _checks, _compat, layers
from keras_capsules.optimizers import ScheduledAdam, ScheduledMuon

_CONVOLUTIONS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
_PRIMARY = (layers.PrimaryCapsule, layers.PrimaryMatrixCapsule)


def scheduled_optimizer(learning_rate: float, muon: bool) -> ScheduledAdam:
    kind = ScheduledMuon if muon else ScheduledAdam
    return kind(learning_rate=_checks.positive("learning_rate", learning_rate))


def unwrapped(optimizer: Any) -> Any:
    """The optimiser within a loss scaler."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def own_kernels(layer: Any) -> list[Any]:
    """A layer's kernels, without those of the layers within it."""
    inner = {id(weight) for part in _compat.all_layers(layer)[1:] for weight in part.weights}
    return [w for w in layer.weights if w.name.endswith("kernel") and id(w) not in inner]


def select_for_muon(optimizer: Any, model: keras.Model, candidates: list[Any]) -> None:
    """The primary capsules, and the convolutions that read features and not pixels."""
    muon = unwrapped(optimizer)
    if not isinstance(muon, ScheduledMuon) or muon.has_selection:
        return
    first = next(x for x in _compat.all_layers(model) if own_kernels(x))
    chosen = [
        layer.kernel
        for layer in candidates
        if isinstance(layer, _PRIMARY) or (isinstance(layer, _CONVOLUTIONS) and layer is not first)
    ]
    if not chosen:
        _checks.doubt("`muon` has no effect: the model has no inner convolution. Leave it out.")
    muon.select(chosen)
