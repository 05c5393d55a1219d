"""The settings that a recipe leaves open, chosen for the model and the data."""

import dataclasses
from pathlib import Path
from typing import Any

from keras_capsules import _checks, _config
from keras_capsules._samples import kind_of
from keras_capsules.data import ImageData, _runs
from keras_capsules.evaluation._labels import is_unbalanced
from keras_capsules.models._registry import DEFAULTS, NamedModel
from keras_capsules.training._monitor import truth_of
from keras_capsules.training._recipes import Recipe, check_settings, is_open, steps_per_epoch

_EPOCHS = (10, 100)
_WANTED_STEPS = {"signal": 1500, "image": 1000, "volume": 1000}
_BATCH_SIZE = {"signal": 16, "image": 64, "volume": 32}
_SHORTEST_SIGNAL_EPOCH = 100  # steps

_BACKBONE_BATCH_SIZE = 32
_FROZEN_EPOCHS, _FINE_TUNING_EPOCHS, _STAGE_STEPS = (2, 20), (3, 10), 400
_FINE_TUNING_RATE = 2e-4
_PHOTO_AUGMENTATIONS = ("flip", "warp", "shift")


def completed(recipe: Recipe, entry: NamedModel, data: ImageData) -> Recipe:
    """The recipe with the defaults that follow the model and the data filled in.

    The model's default arguments and rate apply when it is built, so that a search may vary them.
    """
    check_settings(entry, recipe.arguments)
    check_backbone(recipe, entry)
    kind = kind_of(data.image_shape)
    if recipe.timed is None:  # a shift erases the class where its place in time tells it
        timed = kind == "signal" and not _runs.has_harmless_shifts(data)
        recipe = dataclasses.replace(recipe, timed=timed)
    backbone = recipe.backbone is not None
    entry = entry.for_shape(data.image_shape, backbone=backbone, timed=recipe.timed)

    def setting(name: str, default: Any) -> Any:
        return entry.recipe.get(name, default) if (own := getattr(recipe, name)) is None else own

    usual_size = _BACKBONE_BATCH_SIZE if recipe.backbone else _BATCH_SIZE[kind]
    recipe = dataclasses.replace(
        recipe,
        arguments=_arguments(recipe, entry, data),
        batch_size=min(setting("batch_size", usual_size), len(data.train)),
        epochs=setting("epochs", None),
        augment=setting("augment", None),
        patience=setting("patience", None),
        monitor=_monitor(data) if is_open(recipe.monitor) else recipe.monitor,
        defaults=recipe.defaults or DEFAULTS,
    )
    if kind == "signal" and recipe.passes is None:
        passes = -(-_SHORTEST_SIGNAL_EPOCH // steps_per_epoch(data, recipe))
        recipe = dataclasses.replace(recipe, passes=passes)
    if recipe.backbone:
        recipe = _with_stages(recipe, data)
    augment = recipe.augment
    if augment is None:
        spared = ["shift"] if recipe.timed and kind == "signal" else []
        augment = tuple(name for name in _runs.usual_augment(data) if name not in spared)
    epochs = recipe.epochs or _enough(_WANTED_STEPS[kind], _EPOCHS, recipe, data)
    return dataclasses.replace(recipe, epochs=epochs, augment=augment)


def _monitor(data: ImageData) -> str:
    """Where a class is rare, the most accurate epoch may be one that ignores it."""
    return "balanced_accuracy" if is_unbalanced(truth_of(data.train, data)) else "accuracy"


def _enough(steps: int, limits: tuple[int, int], recipe: Recipe, data: ImageData) -> int:
    return min(max(-(-steps // steps_per_epoch(data, recipe)), limits[0]), limits[1])


def _arguments(recipe: Recipe, entry: NamedModel, data: ImageData) -> dict[str, Any]:
    parameters, arguments = _config.named_parameters(entry.build), dict(recipe.arguments)
    if "standardize" in parameters:
        usual = entry.recipe.get("arguments", {})
        own = usual.get("standardize", parameters["standardize"].default) is True
        wanted = (own or _runs.wants_standardizing(data)) and not recipe.backbone
        arguments = {"standardize": wanted, **arguments}
    if recipe.backbone and "reconstruction_weight" in parameters:
        arguments.setdefault("reconstruction_weight", 0.0)  # a decoder makes only blobs of photos
    for name, value in arguments.items():
        if isinstance(value, str) and name in parameters and _config.is_flag(parameters[name]):
            arguments[name] = _checks.flag(name, value)
    return arguments


def check_backbone(recipe: Recipe, entry: NamedModel) -> None:
    if recipe.backbone and not entry.absent and "stem" not in _config.named_parameters(entry.build):
        raise ValueError(
            f"The {entry.name} model has no argument `stem`, so it cannot be given a backbone. Add "
            "one to its builder, or build the model with `models.load_backbone`."
        )
    if recipe.backbone and "stem" in recipe.arguments:
        raise ValueError(
            f"A backbone takes the place of stem={recipe.arguments['stem']!r}. Leave out one of "
            "the two, or the recipe that sets the stem."
        )


def _with_stages(recipe: Any, data: ImageData) -> Recipe:
    frozen, epochs, augment = recipe.frozen_epochs, recipe.epochs, recipe.augment
    if frozen is None:
        frozen = _enough(_STAGE_STEPS, _FROZEN_EPOCHS, recipe, data)
        frozen = min(frozen, -(-epochs // 2)) if epochs else frozen
    epochs = epochs or frozen + _enough(_STAGE_STEPS, _FINE_TUNING_EPOCHS, recipe, data)
    if frozen == epochs:
        if augment:
            _checks.doubt("`augment` has no effect, as only fine-tuning epochs are augmented.")
        augment = augment or ()
    elif augment is None and _runs.looks_like_photos(data):
        augment = _runs.usual_augment(data, _PHOTO_AUGMENTATIONS)
    path = Path(recipe.backbone)
    return dataclasses.replace(
        recipe,
        backbone=str(path.resolve()) if path.exists() else recipe.backbone,
        frozen_epochs=frozen,
        epochs=epochs,
        augment=augment,
        fine_tuning_rate=recipe.fine_tuning_rate or _FINE_TUNING_RATE,
    )


def with_epochs(recipe: Any, epochs: int) -> Recipe:
    """A completed recipe of another length. One that fine-tunes still does, if there is room."""
    frozen = recipe.frozen_epochs
    if frozen == recipe.epochs:
        frozen = epochs
    elif frozen is not None and frozen >= epochs:
        frozen = -(-epochs // 2)
    augment = () if frozen == epochs else recipe.augment
    return dataclasses.replace(recipe, epochs=epochs, frozen_epochs=frozen, augment=augment)
