"""Training settings as plain data."""

import copy
import dataclasses
import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from keras_capsules import _checks, _config
from keras_capsules._files import PathLike, read_json
from keras_capsules._samples import kind_of
from keras_capsules.data import ImageData, _runs
from keras_capsules.models._arguments import as_release_0_1_read
from keras_capsules.models._registry import UNNAMED, NamedModel, model_names, named_model

LOSS_ARGUMENTS = ("positive_margin", "negative_margin", "absent_weight")

_FROM_DATA = {"input_shape", "num_classes", "class_names", "multi_label", "pixel_range", "dtype"}
_FEWEST_EPOCHS, _MOST_EPOCHS = 10, 100
_WANTED_STEPS = {"signal": 1500, "image": 1000, "volume": 1000}
_BATCH_SIZE = {"signal": 16, "image": 64, "volume": 32}
_SHORTEST_SIGNAL_EPOCH = 100  # steps


class _Default(str):
    """A name that was not chosen. `model=` may yet replace it, so arguments are checked later."""


DEFAULT_MODEL = _Default("stm")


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
        augment: As in `Split.dataset`. By default `("shift",)`; for smallNORB, `("light",)`.
        class_weights: Give each class the same total weight.
        patience: Stop after this many epochs without a better validation accuracy.
        precision: `"float32"`, `"mixed_float16"` or `"mixed_bfloat16"`.
        seed: For the weights, the order of the images and their augmentation.
    """

    model: str = DEFAULT_MODEL
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    epochs: int | None = None
    passes: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    muon: bool = False
    augment: Sequence[str] | None = None
    class_weights: bool = False
    patience: int | None = None
    precision: str = "float32"
    seed: int = 0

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
        _checks.choice("precision", self.precision, ("float32", "mixed_float16", "mixed_bfloat16"))
        _checks.whole("seed", self.seed, minimum=0)
        for name in ("epochs", "passes", "batch_size", "patience"):
            if getattr(self, name) is not None:
                _checks.whole(name, getattr(self, name))
        if self.learning_rate is not None:
            _checks.positive("learning_rate", self.learning_rate)
        try:
            json.dumps(dict(self.arguments))
        except TypeError as error:
            raise ValueError(
                f"A recipe holds JSON values only ({error}). To use a backbone, build the model "
                "yourself and pass it as `model=`."
            ) from None
        object.__setattr__(self, "arguments", copy.deepcopy(dict(self.arguments)))
        if not isinstance(self.model, _Default) and (entry := named_model(self.model)):
            check_settings(entry, self.arguments)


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


def _pooled_stm(**settings: Any) -> Recipe:
    return Recipe(
        arguments={"stem": "pooled", "stem_filters": 32, "primary_types": 8, "l2_weight": 2e-5},
        batch_size=128,
        muon=True,
        **settings,
    )


_PAPER_2017: dict[str, Any] = {
    "arguments": {"stem": "paper"},
    "epochs": 640,
    "batch_size": 128,
    "augment": ("shift",),
}

PRESETS = {
    "svhn": Recipe(epochs=30, augment=("shift", "light", "cutout")),
    "fashion-mnist": _pooled_stm(epochs=24, augment=("shift", "flip")),
    "cifar10": _pooled_stm(epochs=15, augment=("shift", "flip")),
    "mnist": _pooled_stm(epochs=14, augment=("warp", "shift")),
    "matrix-mnist": Recipe(
        model="matrix", arguments={"conv_filters": 64, "capsule_types": (8, 8, 8)}, epochs=4
    ),
    "paper-capsnet": Recipe(model="capsnet", **_PAPER_2017),
    "paper-stm": Recipe(**_PAPER_2017),
    "paper-matrix": Recipe(model="matrix", arguments={"stem": "paper"}, epochs=300),
}


def load_recipe(name: PathLike) -> Recipe:
    """A named recipe, or the one in a JSON file: a search's `best.json`, a run's `results.json`."""
    return read_recipe(name)[0]


def read_recipe(name: PathLike) -> tuple[Recipe, dict[str, Any]]:
    """The recipe, and the arguments of `data.load` that are stored with it."""
    settings, loading = stated_settings(name)
    return Recipe(**settings), loading


def stated_settings(name: PathLike) -> tuple[dict[str, Any], dict[str, Any]]:
    """As `read_recipe`, but only the settings that the recipe does not leave open."""
    if isinstance(name, str) and name in PRESETS:
        preset, usual = dataclasses.asdict(PRESETS[name]), dataclasses.asdict(Recipe())
        return {key: value for key, value in preset.items() if value != usual[key]}, {}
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
    if "arguments" in settings and (entry := named_model(settings.get("model", DEFAULT_MODEL))):
        settings["arguments"] = as_release_0_1_read(entry.build, settings["arguments"])
    return settings


def as_json(recipe: Recipe) -> dict[str, Any]:
    return dict(json.loads(json.dumps(dataclasses.asdict(recipe))))


def completed(recipe: Recipe, entry: NamedModel, data: ImageData) -> Recipe:
    """The recipe with the defaults that follow the model and the data filled in.

    The model's default arguments and rate apply when it is built, so that a search may vary them.
    """
    check_settings(entry, recipe.arguments)
    entry, kind = entry.for_shape(data.image_shape), kind_of(data.image_shape)
    parameters, usual = _config.named_parameters(entry.build), _runs.preparation(data)
    arguments = dict(recipe.arguments)
    if "standardize" in parameters:
        own = entry.recipe.get("arguments", {}).get(
            "standardize", parameters["standardize"].default
        )
        arguments = {"standardize": usual.standardize or own is True, **arguments}
    for name, value in arguments.items():
        if isinstance(value, str) and name in parameters and _config.is_flag(parameters[name]):
            arguments[name] = _checks.flag(name, value)

    def setting(name: str, default: Any) -> Any:
        return entry.recipe.get(name, default) if (own := getattr(recipe, name)) is None else own

    batch_size = min(setting("batch_size", _BATCH_SIZE[kind]), len(data.train))
    recipe = dataclasses.replace(recipe, batch_size=batch_size)
    if kind == "signal" and recipe.passes is None:
        passes = -(-_SHORTEST_SIGNAL_EPOCH // steps_per_epoch(data, recipe))
        recipe = dataclasses.replace(recipe, passes=passes)
    wanted = -(-_WANTED_STEPS[kind] // steps_per_epoch(data, recipe))
    return dataclasses.replace(
        recipe,
        arguments=arguments,
        epochs=setting("epochs", min(max(wanted, _FEWEST_EPOCHS), _MOST_EPOCHS)),
        augment=setting("augment", usual.augment),
        patience=setting("patience", None),
    )


def steps_per_epoch(data: ImageData, recipe: Any) -> int:
    return -(-len(data.train) // recipe.batch_size) * (recipe.passes or 1)
