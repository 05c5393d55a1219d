"""The one place where a recipe's open settings are decided, for the model and the data.

The loss and the rate are the model's own, unless the recipe or the model's registered defaults
state others.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_capsules import _checks, _config
from keras_capsules.data import (
    ImageData,
    default_augmentations,
    has_harmless_shifts,
    looks_like_photos,
    needs_standardizing,
)
from keras_capsules.evaluation import is_unbalanced
from keras_capsules.models import NamedModel
from keras_capsules.training import _fine_tuning, _sensitivity
from keras_capsules.training._recipe import Recipe, check_recipe, is_open
from keras_capsules.training._settings import (
    ModelSettings,
    Settings,
    model_defaults_in,
    usual_recipe,
)
from keras_capsules.training._validation import truth_of

_EPOCHS = (10, 100)
_WANTED_STEPS = {"signal": 1500, "image": 1000, "volume": 1000}
# Steps and epochs where Muon is the default. A few small images are learned soonest.
_WITH_MUON, _WITH_MUON_IF_SMALL = (600, (6, 100)), (333, (4, 100))
_FEW_SAMPLES, _SMALL_SIDE = 10_000, 32
_BATCH_SIZE = {"signal": 16, "image": 64, "volume": 32}
_SHORTEST_SIGNAL_EPOCH = 100  # steps

_BACKBONE_BATCH_SIZE = 32
_FROZEN_EPOCHS, _STAGE_STEPS = (2, 20), 400
_PHOTO_AUGMENTATIONS = ("flip", "warp", "shift")


def complete_settings(
    recipe: Recipe, builder: NamedModel, data: ImageData, stored: Settings | None = None
) -> Settings:
    """`stored` are the settings of a run or a search that goes on.

    It keeps its model's defaults, its optimiser, at least its length, and what was chosen by
    examining the data. The rest is completed as for a new run, so that the folder can refuse a
    recipe that means another run.
    """
    if stored is not None:
        chosen = ["augment", "timed", "monitor", "muon"]
        chosen += ["fine_tuning_rate"] * bool(recipe.backbone)
        kept = (name for name in chosen if is_open(getattr(recipe, name)))
        recipe = dataclasses.replace(recipe, **{name: getattr(stored, name) for name in kept})
    kind, samples, timed = data.sample_kind, len(data.train), recipe.timed
    if timed is None:  # a shift erases the class where its place in time tells it
        timed = kind == "signal" and not has_harmless_shifts(data)
    model = complete_model_settings(recipe, builder, kind, timed)
    defaults = stored.model_defaults if stored else model.model_defaults
    arguments = _arguments(recipe, builder, data, defaults)
    model = dataclasses.replace(model, arguments=arguments, model_defaults=defaults)
    usual = usual_recipe(builder, vars(recipe), kind, timed)

    usual_size = _BACKBONE_BATCH_SIZE if recipe.backbone else _BATCH_SIZE[kind]
    batch_size = min(recipe.batch_size or usual.get("batch_size") or usual_size, samples)
    batches = -(-samples // batch_size)
    passes = recipe.passes or (-(-_SHORTEST_SIGNAL_EPOCH // batches) if kind == "signal" else 1)
    epochs, frozen = _epochs(recipe, usual, batches * passes, data, stored)
    augment = usual.get("augment") if recipe.augment is None else recipe.augment
    if augment is None or callable(augment):
        if frozen == epochs:
            augment = ()
        else:
            names = _augment(data, recipe.backbone is not None, timed)
            augment = names if augment is None else augment(names, model.model_arguments)
    elif frozen == epochs and augment:
        _checks.warn("`augment` has no effect, as only fine-tuning epochs are augmented.")
    if isinstance(augment, str):
        raise ValueError(f"`augment` must be a list of names, such as [{augment!r}].")
    fine_tuning_rate = recipe.fine_tuning_rate
    if recipe.backbone and fine_tuning_rate is None:
        fine_tuning_rate = _fine_tuning.usual_for(recipe.backbone).rate

    return Settings(
        **vars(model),
        epochs=epochs,
        passes=passes,
        batch_size=batch_size,
        augment=tuple(augment),
        class_weights=recipe.class_weights,
        patience=recipe.patience or usual.get("patience"),
        seed=recipe.seed,
        monitor=_monitor(data) if is_open(recipe.monitor) else recipe.monitor,
        folds=recipe.folds,
        fold_seed=recipe.fold_seed if recipe.folds else None,
        seeds=None if recipe.seeds == 1 else recipe.seeds,
        sensitivity=recipe.sensitivity,
        positive_class=_sensitivity.positive_class(recipe, data),
        frozen_epochs=frozen,
        fine_tuning_rate=fine_tuning_rate,
    )


def complete_model_settings(
    recipe: Recipe, builder: NamedModel, kind: str, timed: bool
) -> ModelSettings:
    """The part that needs no data."""
    check_recipe(recipe, builder)
    backbone = recipe.backbone
    if backbone and Path(backbone).exists():
        backbone = str(Path(backbone).resolve())
    usual = usual_recipe(builder, vars(recipe), kind, timed)
    return ModelSettings(
        model=str(recipe.model),
        arguments=recipe.arguments,
        model_defaults=model_defaults_in(usual),
        learning_rate=recipe.learning_rate,
        muon=bool(recipe.muon or usual.get("muon_rate")),
        precision=recipe.precision,
        sample_kind=kind,
        timed=timed,
        backbone=backbone,
        backbone_size=recipe.backbone_size,
    )


def _arguments(
    recipe: Recipe, builder: NamedModel, data: ImageData, defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """The recipe's, and those that follow from the data and a backbone."""
    parameters, arguments = _config.named_parameters(builder.build), dict(recipe.arguments)
    if "standardize" in parameters:
        own = defaults.get("standardize", parameters["standardize"].default) is True
        wanted = (own or needs_standardizing(data)) and not recipe.backbone
        arguments = {"standardize": wanted, **arguments}
    if recipe.backbone and "reconstruction_weight" in parameters:
        arguments.setdefault("reconstruction_weight", 0.0)  # a decoder makes only blobs of photos
    return arguments


def _epochs(
    recipe: Recipe, usual: Mapping[str, Any], steps: int, data: ImageData, stored: Settings | None
) -> tuple[int, int | None]:
    """All of them, and with a backbone the frozen ones. An epoch has `steps`."""

    def enough(wanted: int, limits: tuple[int, int]) -> int:
        return min(max(-(-wanted // steps), limits[0]), limits[1])

    stated = recipe.epochs or usual.get("epochs")
    if not recipe.backbone:
        wanted, limits = _WANTED_STEPS[data.sample_kind], _EPOCHS
        if usual.get("muon_rate"):
            small = len(data.train) <= _FEW_SAMPLES and max(data.image_shape[:-1]) <= _SMALL_SIDE
            wanted, limits = _WITH_MUON_IF_SMALL if small else _WITH_MUON
        return stated or max(enough(wanted, limits), stored.epochs if stored else 0), None
    if (frozen := recipe.frozen_epochs) is None:
        frozen = enough(_STAGE_STEPS, _FROZEN_EPOCHS)
        frozen = min(frozen, -(-stated // 2)) if stated else frozen
    if stated and frozen > stated:
        raise ValueError(f"`frozen_epochs` are among the {stated} `epochs`. Raise `epochs`.")
    if stated:
        return stated, frozen
    if stored is not None and stored.backbone:  # which may be out of reach by now
        return stored.epochs, frozen
    more = enough(_STAGE_STEPS, _fine_tuning.usual_for(recipe.backbone).epochs)
    fine_tunes = not frozen or _fine_tuning.is_worth_it(recipe, data, frozen, more)
    return frozen + more * fine_tunes, frozen


def _augment(data: ImageData, backbone: bool, timed: bool) -> tuple[str, ...]:
    if backbone and looks_like_photos(data):
        return default_augmentations(data, _PHOTO_AUGMENTATIONS)
    spared = ["shift"] if timed and data.sample_kind == "signal" else []
    return tuple(name for name in default_augmentations(data) if name not in spared)


def _monitor(data: ImageData) -> str:
    """Where a class is rare, the most accurate epoch may be one that ignores it."""
    return "balanced_accuracy" if is_unbalanced(truth_of(data.train, data)) else "accuracy"
