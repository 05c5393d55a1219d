"""The default optimiser, and the kernels that Muon and the L2 term apply to."""

from collections.abc import Sequence

import keras

from keras_capsules import _checks, _compat, layers
from keras_capsules.optimizers import ScheduledAdam, ScheduledMuon

_CONVOLUTIONS = (
    keras.layers.Conv1D,
    keras.layers.Conv2D,
    keras.layers.Conv3D,
    layers.EquivariantConv,
)
_PRIMARY = (layers.PrimaryCapsule, layers.PrimaryMatrixCapsule)


def scheduled_optimizer(learning_rate: float, muon: bool) -> ScheduledAdam:
    kind = ScheduledMuon if muon else ScheduledAdam
    return kind(learning_rate=_checks.positive("learning_rate", learning_rate))


def inner_optimizer(optimizer: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
    """Return the optimiser within a loss scaler, or else the optimiser itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def own_kernels(layer: keras.layers.Layer) -> list[keras.Variable]:
    """Return a layer's kernels, without those of the layers within it."""
    inner = {id(weight) for part in _compat.all_layers(layer)[1:] for weight in part.weights}
    return [w for w in layer.weights if w.name.endswith("kernel") and id(w) not in inner]


def select_for_muon(
    optimizer: keras.optimizers.Optimizer, model: keras.Model, candidates: list[keras.layers.Layer]
) -> None:
    """Have Muon train the primary capsules, and the convolutions that do not read pixels."""
    muon = inner_optimizer(optimizer)
    if not isinstance(muon, ScheduledMuon) or muon.has_selection:
        return
    first = next(x for x in _compat.all_layers(model) if own_kernels(x))
    chosen = [
        layer.kernel
        for layer in candidates
        if isinstance(layer, _PRIMARY) or (isinstance(layer, _CONVOLUTIONS) and layer is not first)
    ]
    if not chosen:
        _checks.warn("`muon` has no effect: the model has no inner convolution. Leave it out.")
    muon.select(chosen)


class EncoderL2(keras.regularizers.L2):
    """The classifier's L2 term. As a regulariser it holds in any model that wraps the layers."""


def penalize_kernels(candidates: list[keras.layers.Layer], penalty: EncoderL2) -> None:
    """Put `penalty` on each kernel that has no regulariser of its own."""
    for layer in candidates:
        for weight in own_kernels(layer):
            if weight.regularizer is None or isinstance(weight.regularizer, EncoderL2):
                weight.regularizer = penalty


def pretrained_names(
    model: keras.Model, parts: Sequence[keras.layers.Layer | str]
) -> tuple[str, ...]:
    """Return the names of these layers, which is how a config refers to them."""
    listed = parts if isinstance(parts, list | tuple) else [parts]
    names = tuple(str(getattr(part, "name", part)) for part in listed)
    if unknown := set(names) - {layer.name for layer in _compat.all_layers(model)}:
        raise ValueError(f"`pretrained` holds {unknown.pop()!r}, which is not in the encoder.")
    return names


def trained_layers(model: keras.Model) -> list[keras.layers.Layer]:
    """Return the layers that L2 and Muon apply to: all but the model's `pretrained` ones."""
    every = [inner for layer in model.layers for inner in _compat.all_layers(layer)]
    pretrained = (_compat.all_layers(layer) for layer in every if layer.name in model.pretrained)
    excluded = {id(layer) for part in pretrained for layer in part}
    return [layer for layer in every if id(layer) not in excluded]
