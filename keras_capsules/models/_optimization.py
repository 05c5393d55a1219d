"""The default optimiser, and the kernels that Muon and the L2 term apply to."""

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
    """The optimiser within a loss scaler."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def own_kernels(layer: keras.layers.Layer) -> list[keras.Variable]:
    """A layer's kernels, without those of the layers within it."""
    inner = {id(weight) for part in _compat.all_layers(layer)[1:] for weight in part.weights}
    return [w for w in layer.weights if w.name.endswith("kernel") and id(w) not in inner]


def select_for_muon(
    optimizer: keras.optimizers.Optimizer, model: keras.Model, candidates: list[keras.layers.Layer]
) -> None:
    """The primary capsules, and the convolutions that read features and not pixels."""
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
    """A kernel with a regulariser of its own keeps that."""
    for layer in candidates:
        for weight in own_kernels(layer):
            if weight.regularizer is None or isinstance(weight.regularizer, EncoderL2):
                weight.regularizer = penalty
