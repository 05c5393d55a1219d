"""Recipes that are built in, or stored in a file."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_capsules._files import PathLike, read_json
from keras_capsules.training._recipe import Recipe, is_open
from keras_capsules.training._settings import Settings

# A file that a person wrote may state only a few settings.
_IN_EVERY_RUN = {"model", "arguments", "epochs", "batch_size", "augment", "patience", "seed"}


_WIDE = {"stem_filters": 32, "l2_weight": 2e-5}
_FASHION: dict[str, Any] = {"epochs": 56, "batch_size": 256, "augment": ("shift", "flip", "cutout")}


def _wide_stm(stem: str, arguments: Mapping[str, Any], **settings: Any) -> Recipe:
    shared = {"stem": stem, "primary_types": 8, **_WIDE}
    return Recipe(arguments={**shared, **arguments}, learning_rate=5e-3, muon=True, **settings)


_PAPER_2017: dict[str, Any] = {
    "arguments": {"stem": "paper", "sharpness": None},
    "epochs": 640,
    "batch_size": 128,
    "augment": ("shift",),
}

_COMPACT_MATRIX = {
    "stem": "compact",
    "conv_filters": 16,
    "capsule_types": (8, 8, 8),
    "temperature": 8,
}
_SMALLNORB: dict[str, Any] = {
    "epochs": 16,
    "batch_size": 64,
    "muon": True,
    "augment": ("light", "cutout"),
}

PRESETS = {
    "svhn": Recipe(
        arguments={"stem": "compact"},
        epochs=30,
        muon=False,
        augment=("shift", "light", "cutout"),
        monitor="accuracy",
    ),
    "svhn-residual": Recipe(
        arguments={"stem": "residual"},
        epochs=36,
        learning_rate=5e-3,
        muon=True,
        augment=("warp", "shift", "light", "cutout"),
        monitor="accuracy",
    ),
    "fashion-mnist": _wide_stm("residual", {"flip_average": True}, **_FASHION),
    "fashion-mnist-cnn": Recipe(
        model="cnn",
        arguments={"stem": "residual", **_WIDE},
        learning_rate=5e-3,
        muon=True,
        **_FASHION,
    ),
    "cifar10": _wide_stm(
        "residual",
        {"flip_average": True, "l2_weight": 1e-5, "reconstruction_weight": 0},
        epochs=40,
        batch_size=256,
        augment=("shift", "flip", "cutout"),
    ),
    "mnist": _wide_stm(
        "pooled", {"sharpness": None}, epochs=14, batch_size=128, augment=("warp", "shift")
    ),
    "matrix-mnist": Recipe(
        model="matrix", arguments={"conv_filters": 64, "capsule_types": (8, 8, 8)}, epochs=4
    ),
    "matrix-mnist-compact": Recipe(
        model="matrix",
        arguments=_COMPACT_MATRIX,
        epochs=5,
        batch_size=64,
        learning_rate=0.015,
        muon=True,
        augment=("warp", "shift"),
    ),
    "smallnorb": Recipe(
        arguments={"stem": "compact", "reconstruction_weight": 0}, learning_rate=5e-3, **_SMALLNORB
    ),
    "smallnorb-matrix": Recipe(
        model="matrix",
        arguments={**_COMPACT_MATRIX, "routing_iterations": 2},
        learning_rate=0.015,
        **_SMALLNORB,
    ),
    "smallnorb-cnn": Recipe(
        model="cnn",
        arguments={"stem": "compact", "dropout": 0.3, "average_over_places": False},
        learning_rate=1e-2,
        **_SMALLNORB,
    ),
    "paper-capsnet": Recipe(model="capsnet", **_PAPER_2017),
    "paper-stm": Recipe(**_PAPER_2017),
    "paper-matrix": Recipe(model="matrix", arguments={"stem": "paper"}, epochs=300),
}


def load_recipe(name: PathLike) -> Recipe:
    """A recipe that is built in, or stored.

    Args:
        name: A named recipe such as `"cifar10"`, or a JSON file such as a search's `best.json` or a
            run's `results.json`.
    """
    return Recipe(**stated_recipe_fields(name)[0])


def stated_recipe_fields(name: PathLike) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields that a recipe does not leave open, and any arguments of `data.load` with it."""
    usual = dataclasses.asdict(Recipe())
    if isinstance(name, str) and name in PRESETS:
        preset = dataclasses.asdict(PRESETS[name])
        stated = {key: value for key, value in preset.items() if value != usual[key]}
        return stated | ({} if is_open(preset["monitor"]) else {"monitor": preset["monitor"]}), {}
    if not Path(name).is_file():
        raise FileNotFoundError(
            f"{name} is neither a JSON file nor a named recipe ({', '.join(PRESETS)})."
        )
    content = read_json(Path(name))
    fields = content.get("settings", content)
    if "settings" in content and fields.keys() >= _IN_EVERY_RUN:
        fields = Settings.stored_in(content).as_recipe_fields()
    if unknown := sorted(set(fields) - set(usual)):
        raise ValueError(f"{name} holds {unknown[0]!r}, but a recipe has: {', '.join(usual)}.")
    stated = {k: v for k, v in fields.items() if v is not None or usual[k] is not None}
    return stated, content.get("data", {})
