"""The built-in models' names, with the commands' defaults and the search space of each."""

import math
from collections.abc import Callable, Mapping, Sequence

import keras

from keras_capsules import layers
from keras_capsules.layers import MAX_ROUTING_WEIGHTS
from keras_capsules.losses import MarginLoss
from keras_capsules.models._registry import SearchRanges, register_model
from keras_capsules.models.networks._capsnet import CapsNet
from keras_capsules.models.networks._deepcaps import DeepCaps
from keras_capsules.models.networks._efficient_capsnet import EfficientCapsNet
from keras_capsules.models.networks._equivariant_capsnet import EquivariantCapsNet
from keras_capsules.models.networks._inverted_capsnet import InvertedCapsNet
from keras_capsules.models.networks._matrix_capsnet import MatrixCapsNet
from keras_capsules.models.networks._plain_cnn import plain_cnn
from keras_capsules.models.networks._stm_capsnet import STMCapsNet
from keras_capsules.models.networks._variational_capsnet import VariationalCapsNet

# A tuple is a range, and a list holds choices.
_MARGINS = {
    "absent_weight": (0.1, 1.0),
    "positive_margin": (0.7, 0.99),
    "negative_margin": (0.01, 0.3),
}
_VECTOR_SPACE = {
    **_MARGINS,
    "routing_iterations": [1, 2, 3, 4, 5],
    "reconstruction_weight": (1e-5, 1e-2),
    "sharpness": [None, 0.25, 0.5, 1.0, 2.0],
}


def _stm_space(build: Callable[..., keras.Model]) -> SearchRanges:
    model = build(num_shared_matrices=1)  # one fits any grid, which the default number may not
    (head,) = (layer for layer in model.layers if isinstance(layer, layers.SharedCapsule))
    *grid, types, dim = head.input.shape[1:]
    counts: list[int | None] = [n for n in (1, 2, 3, 5, 8, 12, 16) if n <= math.prod(grid)]
    if math.prod((*grid, types, dim, *head.output.shape[1:])) <= MAX_ROUTING_WEIGHTS:
        counts.insert(0, None)
    space = {"num_shared_matrices": counts, **_VECTOR_SPACE, "l2_weight": (1e-7, 1e-3)}
    has_margins = isinstance(model.loss, MarginLoss)
    return {name: rule for name, rule in space.items() if has_margins or name not in _MARGINS}


def _with_jitter(defaults: Sequence[str], arguments: Mapping[str, object]) -> Sequence[str]:
    """Add rotations up to halfway to the next orientation, or any rotation if there are four."""
    return ("turn" if arguments.get("orientations", 4) == 4 else "jitter", *defaults)


def _augment_for_stem(defaults: Sequence[str], arguments: Mapping[str, object]) -> Sequence[str]:
    return _with_jitter(defaults, arguments) if arguments.get("stem") == "equivariant" else defaults


_MATRIX_SPACE = {
    "inverse_temperature": (0.25, 4.0),
    "temperature": (2.0, 64.0),
    "margin_start": (0.05, 0.5),
    "margin_end": (0.5, 1.0),
}
_COMPACT = {"stem": "compact", "sharpness": None, "vote_scale": None}
_WHITENED, _SHARP = {"stem": "whitened"}, {"sharpness": 1.0}
_L2, _L2_ON_IMAGES = {"l2_weight": 1e-4}, {"l2_weight": 3e-5}
_MUON = {"muon_rate": 0.0125}
# An event counts wherever it comes.
_ONE_REGION = {"arguments": {"num_shared_matrices": 1}}
_NO_REGIONS = {"arguments": {"num_shared_matrices": None}}
_PER_POSITION = {"average_over_places": False}
_FEW_TYPES = {"arguments": {"capsule_types": (8, 8, 8)}, "batch_size": 16, "learning_rate": 1e-2}

register_model(
    "capsnet",
    CapsNet,
    recipe={"arguments": _COMPACT, "image": {**_MUON, "arguments": _WHITENED | _SHARP}},
    space=_VECTOR_SPACE,
)
register_model(
    "stm",
    STMCapsNet,
    recipe={
        "arguments": {**_COMPACT, **_L2, "loss": "auto"},
        "image": {**_MUON, "arguments": _WHITENED | _SHARP | _L2_ON_IMAGES},
        "signal": _ONE_REGION,
        "timed": _NO_REGIONS,
    },
    space=_stm_space,
)
register_model(
    "matrix",
    MatrixCapsNet,
    recipe={"batch_size": 32, "signal": _FEW_TYPES, "volume": _FEW_TYPES},
    space=_MATRIX_SPACE,
)
register_model(
    "cnn",
    plain_cnn,
    recipe={
        # It averages over the positions, as STM-CapsNet shares its matrices.
        "arguments": {"stem": "compact", "average_over_places": True, **_L2},
        "learning_rate": 1e-2,
        "augment": _augment_for_stem,
        "image": {**_MUON, "arguments": _WHITENED | _L2_ON_IMAGES},
        **{case: {"arguments": _PER_POSITION} for case in ("signal", "volume")},
        "timed": {"arguments": {**_PER_POSITION, "average_over_time": False}},
    },
    space={"dropout": (0.0, 0.5), "l2_weight": (1e-6, 3e-3)},
)
register_model(
    "efficient",
    EfficientCapsNet,
    space={**_MARGINS, "reconstruction_weight": (1e-5, 1e-2)},
)
register_model(
    "inverted",
    InvertedCapsNet,
    recipe={"arguments": {"stem": "compact", "capsule_types": (16, 16, 16)}},
    space={"routing_iterations": [1, 2, 3, 4]},
)
register_model(
    "variational",
    VariationalCapsNet,
    recipe={
        "arguments": {"capsule_types": (8, 8, 8)},
        "batch_size": 32,
        "signal": {"arguments": {"conv_filters": 32}},
        "volume": {"arguments": {"conv_filters": 32}},
    },
    space={"routing_iterations": [1, 2, 3, 4]},
)
register_model(
    "equivariant",
    EquivariantCapsNet,
    recipe={
        "arguments": {"orientations": 8, "sharpness": 1.0, "vote_scale": None, "loss": "auto"},
        "augment": _with_jitter,
    },
    space={"routing_iterations": [1, 2, 3], "l2_weight": (1e-6, 3e-3)},
)
register_model(
    "deepcaps",
    DeepCaps,
    recipe={"arguments": {"num_types": 8, "class_dim": 16}, "image": {"muon_rate": 5e-3}},
    space={**_MARGINS, "routing_iterations": [1, 2, 3], "num_types": [8, 16, 32]},
)
