"""Recipes that are built in, or stored in a file."""

import dataclasses
from pathlib import Path
from typing import Any

from keras_capsules._files import PathLike, read_json
from keras_capsules.training._recipe import Recipe
from keras_capsules.training._settings import Settings

# These tell a run's settings from a file that a person wrote, which may hold only a few.
_IN_EVERY_RUN = {"model", "arguments", "epochs", "batch_size", "augment", "patience", "seed"}

# A named recipe keeps the defaults with which its result was measured. Most have these.
_MODEL_DEFAULTS = {"vote_scale": "linear", "l2_weight": 1e-4}

_WIDE = {"stem": "residual", "stem_filters": 32, "l2_weight": 2e-5}
_WIDE_STM = {"stem": "residual", "primary_types": 8, **_WIDE}
_COMPACT_MATRIX = {
    "stem": "compact",
    "conv_filters": 16,
    "capsule_types": (8, 8, 8),
    "temperature": 8,
}
_MUON = {"muon": True, "learning_rate": 5e-3}
_FASHION = {**_MUON, "epochs": 56, "batch_size": 256, "augment": ("shift", "flip", "cutout")}
_CIFAR = {
    "model_defaults": {},
    "muon": True,
    "batch_size": 256,
    "augment": ("shift", "flip", "cutout"),
}
_CIFAR100 = {**_CIFAR, "epochs": 6, "augment": ("shift", "flip")}
_CIFAR_STEM = {"stem": "wide", "l2_weight": 1e-5}
_CIFAR_STM = {**_CIFAR_STEM, "reconstruction_weight": 0}
_SMALLNORB = {**_MUON, "epochs": 16, "batch_size": 64, "augment": ("light", "cutout")}
_PAPER_2017 = {
    "model_defaults": {},
    "arguments": {"stem": "paper", "sharpness": None},
    "epochs": 640,
    "batch_size": 128,
    "augment": ("shift",),
}
_PAPER_FASHION = {**_PAPER_2017, "epochs": 14, "learning_rate": 2e-3, "augment": ("shift", "flip")}

PRESETS: dict[str, dict[str, Any]] = {
    "svhn": {
        "arguments": {"stem": "compact"},
        "epochs": 30,
        "muon": False,
        "augment": ("shift", "light", "cutout"),
        "monitor": "accuracy",
    },
    "svhn-residual": {
        **_MUON,
        "arguments": {"stem": "residual"},
        "epochs": 36,
        "augment": ("warp", "shift", "light", "cutout"),
        "monitor": "accuracy",
    },
    "svhn-deepcaps": {
        "model": "deepcaps",
        "model_defaults": {},
        "arguments": {"num_types": 16, "standardize": True},
        "epochs": 18,
        "augment": ("warp", "shift", "light", "cutout"),
        "monitor": "accuracy",
    },
    "fashion-mnist": {**_FASHION, "arguments": {**_WIDE_STM, "flip_average": True}},
    "fashion-mnist-cnn": {**_FASHION, "model": "cnn", "arguments": _WIDE},
    "cifar10": {
        **_CIFAR,
        "epochs": 7,
        "passes": 4,
        "arguments": {**_CIFAR_STM, "flip_average": True},
    },
    "cifar100": {**_CIFAR100, "arguments": _CIFAR_STM},
    "cifar100-cnn": {**_CIFAR100, "model": "cnn", "arguments": _CIFAR_STEM},
    "mnist": {
        **_MUON,
        "arguments": {**_WIDE_STM, "stem": "pooled", "sharpness": None},
        "epochs": 14,
        "batch_size": 128,
        "augment": ("warp", "shift"),
    },
    "matrix-mnist": {
        "model": "matrix",
        "arguments": {"conv_filters": 64, "capsule_types": (8, 8, 8)},
        "epochs": 4,
    },
    "matrix-mnist-compact": {
        "model": "matrix",
        "arguments": _COMPACT_MATRIX,
        "epochs": 5,
        "batch_size": 64,
        "learning_rate": 0.015,
        "muon": True,
        "augment": ("warp", "shift"),
    },
    "smallnorb": {**_SMALLNORB, "arguments": {"stem": "compact", "reconstruction_weight": 0}},
    "smallnorb-matrix": {
        **_SMALLNORB,
        "model": "matrix",
        "arguments": {**_COMPACT_MATRIX, "routing_iterations": 2},
        "learning_rate": 0.015,
    },
    "smallnorb-cnn": {
        **_SMALLNORB,
        "model": "cnn",
        "arguments": {"stem": "compact", "dropout": 0.3, "average_over_places": False},
        "learning_rate": 1e-2,
    },
    "paper-capsnet": {**_PAPER_2017, "model": "capsnet", "muon": False},
    "paper-mnist": {**_PAPER_2017, "model": "capsnet", "epochs": 11, "augment": ("warp", "shift")},
    "paper-stm": _PAPER_2017,
    "paper-fashion-stm": _PAPER_FASHION,
    "paper-fashion-capsnet": {**_PAPER_FASHION, "model": "capsnet"},
    "paper-smallnorb": {
        "model": "matrix",
        "arguments": {"stem": "paper", "conv_filters": 64, "capsule_types": (8, 16, 16)},
        "epochs": 20,
        "muon": True,
        "learning_rate": 0.015,
        "augment": ("warp", "light"),
    },
    "paper-matrix": {"model": "matrix", "arguments": {"stem": "paper"}, "epochs": 300},
}


def load_recipe(name: PathLike) -> Recipe:
    """Return a recipe that is built in, or stored in a file.

    Args:
        name: A named recipe such as `"cifar10"`, or a JSON file such as a search's `best.json` or a
            run's `results.json`.
    """
    return Recipe(**read_recipe_fields(name)[0])


def read_recipe_fields(name: PathLike) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the fields that a recipe sets, and any arguments of `data.load` stored with it."""
    if isinstance(name, str) and name in PRESETS:
        return {"model_defaults": _MODEL_DEFAULTS, **PRESETS[name]}, {}
    if not Path(name).is_file():
        raise FileNotFoundError(
            f"{name} is neither a JSON file nor a named recipe ({', '.join(PRESETS)})."
        )
    content, defaults = read_json(Path(name)), dataclasses.asdict(Recipe())
    fields = content.get("settings", content)
    if "settings" in content and fields.keys() >= _IN_EVERY_RUN:
        fields = Settings.stored_in(content).as_recipe_fields()
    if unknown := sorted(set(fields) - set(defaults)):
        raise ValueError(f"{name} holds {unknown[0]!r}, but a recipe has: {', '.join(defaults)}.")
    fields = {k: v for k, v in fields.items() if v is not None or defaults[k] is not None}
    return fields, content.get("data", {})
