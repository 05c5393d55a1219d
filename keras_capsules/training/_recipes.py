"""Training settings as plain data."""

import copy
import dataclasses
import inspect
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from keras_capsules import _checks, _config
from keras_capsules._files import PathLike, read_json
from keras_capsules.data import ImageData
from keras_capsules.evaluation._metrics import OVERALL
from keras_capsules.models._arguments import as_release_0_1_read
from keras_capsules.models._registry import DEFAULTS, UNNAMED, NamedModel, model_names, named_model

LOSS_ARGUMENTS = ("positive_margin", "negative_margin", "absent_weight")

_FROM_DATA = {"input_shape", "num_classes", "class_names", "multi_label", "pixel_range", "dtype"}
_COUNTS = {
    **dict.fromkeys(("epochs", "passes", "batch_size", "patience", "backbone_size"), 1),
    "folds": 2,
    "frozen_epochs": 0,
}
# As they were before they were stored.
_LATER = {"monitor": "accuracy", "folds": None, "backbone": None, "defaults": 1, "timed": False}


class _Default(str):
    """A name that was not chosen, and that a run may yet replace."""


DEFAULT_MODEL = _Default("stm")  # `model=` may replace it, so its arguments are checked later
_DEFAULT_MONITOR = _Default("accuracy")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. None stands for a default that follows the model and the data.

    Attributes:
        model: One of `models.model_names()`. `"stm"` and `"capsnet"` default to the compact stem.
            For a model that was handed to a run, the run records `"custom"` or `"file.py:build"`.
        arguments: For the model's builder and for its `MarginLoss`, as JSON values.
        epochs: By default enough for 1,000 steps (signals: 1,500), but from 10 to 100.
        passes: Over the training data in each epoch. By default 1, and for signals, which often
            come in dozens, enough for 100 steps.
        batch_size: Over all devices. By default 64 for images, 32 for volumes and 16 for
            signals. Matrix capsules take 32 images, or 16 of the others.
        learning_rate: The peak rate.
        muon: As in `compile`.
        augment: As in `Split.dataset`. By default `("shift",)`, unless that makes the classes
            look alike. Standardised signals also get `"light"`, and smallNORB gets only that.
        timed: Whether it matters when something happens in a signal. If not, the default models
            count an event wherever it comes. By default true if shifts make the classes look alike.
        class_weights: Give each class the same total weight.
        patience: Stop after this many epochs without a better validation score.
        precision: `"float32"`, `"mixed_float16"` or `"mixed_bfloat16"`.
        seed: For the weights, the order of the images and their augmentation.
        monitor: The validation metric that picks the best epoch and drives a search: `"accuracy"`,
            `"balanced_accuracy"`, `"macro_f1"`, `"macro_precision"`, `"macro_recall"`,
            `"macro_specificity"`, `"auc"` or `"average_precision"`. If it is left out and the
            classes are unbalanced, a run takes balanced accuracy.
        folds: Cross-validate over all the samples, with this many folds.
        backbone: A pretrained network in place of the stem, as `models.load_backbone` names it.
            The defaults are then batches of 32, no decoder, and for photos also flips and warps.
        backbone_size: As `size` in `models.load_backbone`.
        frozen_epochs: How many of the `epochs` train only the head, without augmentation. By
            default enough for 400 steps, from 2 to 20, and at most half of any stated `epochs`.
            The rest fine-tune; by default for 400 steps too, from 3 to 10 epochs.
        fine_tuning_rate: The peak rate of those. By default 2e-4.
        defaults: The edition of the built-in models' default arguments and search spaces: 1 has
            the published dynamic routing, and 2 a `sharpness`. By default the latest, or that of
            the run or search that is resumed.
    """

    model: str = DEFAULT_MODEL
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    epochs: int | None = None
    passes: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    muon: bool = False
    augment: Sequence[str] | None = None
    timed: bool | None = None
    class_weights: bool = False
    patience: int | None = None
    precision: str = "float32"
    seed: int = 0
    monitor: str = _DEFAULT_MONITOR
    folds: int | None = None
    backbone: str | None = None
    backbone_size: int | None = None
    frozen_epochs: int | None = None
    fine_tuning_rate: float | None = None
    defaults: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, str) or not (named_model(self.model) or is_label(self.model)):
            hint = _config.suggestion(str(self.model), model_names())
            raise ValueError(
                f"`model` must be one of {', '.join(map(repr, model_names()))}. "
                f"Received: {self.model!r}.{hint} For a name of your own, pass --import with the "
                "file that registers it (in Python, import that module first)."
            )
        for name in ("muon", "class_weights"):
            object.__setattr__(self, name, _checks.flag(name, getattr(self, name)))
        if self.timed is not None:
            object.__setattr__(self, "timed", _checks.flag("timed", self.timed))
        _checks.choice("precision", self.precision, ("float32", "mixed_float16", "mixed_bfloat16"))
        _checks.whole("seed", self.seed, minimum=0)
        _checks.choice("monitor", self.monitor, OVERALL)
        for name, least in _COUNTS.items():
            if getattr(self, name) is not None:
                _checks.whole(name, getattr(self, name), minimum=least)
        for name in ("learning_rate", "fine_tuning_rate"):
            if getattr(self, name) is not None:
                _checks.positive(name, getattr(self, name))
        if self.defaults is not None:
            _checks.choice("defaults", self.defaults, tuple(range(1, DEFAULTS + 1)))
        self._check_backbone()
        try:
            json.dumps(dict(self.arguments))
        except TypeError as error:
            raise ValueError(
                f"A recipe holds JSON values only ({error}). Name a backbone with `backbone=`, or "
                "build the model yourself and pass it as `model=`."
            ) from None
        object.__setattr__(self, "arguments", copy.deepcopy(dict(self.arguments)))
        if not isinstance(self.model, _Default) and (entry := named_model(self.model)):
            check_settings(entry, self.arguments)

    def _check_backbone(self) -> None:
        if self.backbone is None:
            for name in ("backbone_size", "frozen_epochs", "fine_tuning_rate"):
                if getattr(self, name) is not None:
                    raise ValueError(f"`{name}` applies to a backbone. Name one, or leave it out.")
            return
        if not isinstance(self.backbone, str | os.PathLike) or not self.backbone:
            raise ValueError(
                "`backbone` must be a name or a path. Save a model of your own as a .keras file. "
                f"Received: {self.backbone!r}"
            )
        object.__setattr__(self, "backbone", os.fspath(self.backbone))
        if self.epochs and (self.frozen_epochs or 0) > self.epochs:
            raise ValueError(
                f"`frozen_epochs` are among the {self.epochs} `epochs`, so they cannot be "
                f"{self.frozen_epochs}. Raise `epochs`, or leave it out."
            )


def is_open(name: str) -> bool:
    return isinstance(name, _Default)


def is_label(name: str) -> bool:
    """Whether `name` records a model that was handed over, and is in no registry."""
    return name == UNNAMED or ":" in name


def is_built_in(entry: NamedModel) -> bool:
    """These are known to survive saving, whatever JSON values they are given."""
    return not is_label(entry.name) and _config.is_ours(entry.build)


def check_settings(entry: NamedModel, names: Iterable[str]) -> None:
    """Refuse an argument that neither the model's builder nor its loss takes."""
    parameters = list(_config.named_parameters(entry.build))
    known = {*parameters[2:], *LOSS_ARGUMENTS} - _FROM_DATA
    unknown = set(names) - known
    if _config.takes_any_keyword(entry.build) and not is_built_in(entry):
        unknown &= _FROM_DATA
    if unknown:
        own = ", ".join(sorted(known - set(LOSS_ARGUMENTS)))
        listed = f"It has: {own}." if own else "A model that is built already takes none."
        raise ValueError(
            f"The {entry.name} model has no setting {min(unknown)!r}."
            f"{_config.suggestion(min(unknown), known)} {listed}"
        )


def _wide_stm(stem: str, arguments: Mapping[str, Any], **settings: Any) -> Recipe:
    shared = {"stem": stem, "stem_filters": 32, "primary_types": 8, "l2_weight": 2e-5}
    return Recipe(arguments={**shared, **arguments}, muon=True, **settings)


_PAPER_2017: dict[str, Any] = {
    "arguments": {"stem": "paper", "sharpness": None},
    "epochs": 640,
    "batch_size": 128,
    "augment": ("shift",),
}

PRESETS = {
    "svhn": Recipe(epochs=30, augment=("shift", "light", "cutout"), monitor="accuracy"),
    "svhn-residual": Recipe(
        arguments={"stem": "residual"},
        epochs=36,
        muon=True,
        augment=("warp", "shift", "light", "cutout"),
        monitor="accuracy",
    ),
    "fashion-mnist": _wide_stm(
        "residual",
        {"flip_average": True},
        epochs=56,
        batch_size=256,
        augment=("shift", "flip", "cutout"),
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
        arguments={
            "stem": "compact",
            "conv_filters": 16,
            "capsule_types": (8, 8, 8),
            "temperature": 8,
        },
        epochs=5,
        batch_size=64,
        learning_rate=0.015,
        muon=True,
        augment=("warp", "shift"),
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
    return read_recipe(name)[0]


def read_recipe(name: PathLike) -> tuple[Recipe, dict[str, Any]]:
    """The recipe, and the arguments of `data.load` that are stored with it."""
    settings, loading = stated_settings(name)
    return Recipe(**settings), loading


def stated_settings(name: PathLike) -> tuple[dict[str, Any], dict[str, Any]]:
    """As `read_recipe`, but only the settings that the recipe does not leave open."""
    if isinstance(name, str) and name in PRESETS:
        preset, usual = dataclasses.asdict(PRESETS[name]), dataclasses.asdict(Recipe())
        stated = {key: value for key, value in preset.items() if value != usual[key]}
        return stated | ({} if is_open(preset["monitor"]) else {"monitor": preset["monitor"]}), {}
    if not Path(name).is_file():
        raise FileNotFoundError(
            f"{name} is neither a JSON file nor a named recipe ({', '.join(PRESETS)})."
        )
    content = read_json(Path(name))
    settings = stored_settings(content["settings"]) if "settings" in content else content
    fields = inspect.signature(Recipe).parameters
    if unknown := sorted(set(settings) - set(fields)):
        raise ValueError(f"{name} holds {unknown[0]!r}, but a recipe has: {', '.join(fields)}.")
    stated = {k: v for k, v in settings.items() if v is not None or fields[k].default is not None}
    return stated, content.get("data", {})


def stored_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a run or a search wrote, in the words of today that mean the same."""
    settings = as_release_0_1_read(Recipe, settings)
    settings |= {name: value for name, value in _LATER.items() if name not in settings}
    if "arguments" in settings and (entry := named_model(settings.get("model", DEFAULT_MODEL))):
        settings["arguments"] = as_release_0_1_read(entry.build, settings["arguments"])
    return settings


def going_on_from(recipe: Recipe, file: Path) -> Recipe:
    """With the defaults that a stored run or search had, unless the recipe names others."""
    if not file.is_file():
        return recipe
    stored = stored_settings(read_json(file)["settings"])
    left_open = [name for name in ("defaults", "augment", "timed") if getattr(recipe, name) is None]
    left_open += ["monitor"] * is_open(recipe.monitor)
    return dataclasses.replace(recipe, **{name: stored[name] for name in left_open})


def as_json(recipe: Recipe) -> dict[str, Any]:
    return dict(json.loads(json.dumps(dataclasses.asdict(recipe))))


def steps_per_epoch(data: ImageData, recipe: Any) -> int:
    return -(-len(data.train) // recipe.batch_size) * (recipe.passes or 1)
