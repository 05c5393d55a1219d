"""The defaults of a run: every setting that the user's recipe leaves open is decided here.

The recipe comes first, then the defaults that the model is registered with (for the built-in ones,
in `models/networks/_catalog.py`), and then the tables below.
"""

import dataclasses
import math
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import keras
import psutil

from keras_capsules import _checks, _config
from keras_capsules._backend import Tensor, on_cpu
from keras_capsules.data import (
    ImageData,
    default_augmentations,
    has_harmless_shifts,
    looks_like_photos,
    needs_standardizing,
)
from keras_capsules.evaluation import is_unbalanced
from keras_capsules.models import MUON_RATES, SMALL_STEMS, NamedModel, find_backbone, load_backbone
from keras_capsules.training._batches import label_matrix
from keras_capsules.training._recipe import Recipe, check_recipe, is_open

if TYPE_CHECKING:
    from keras_capsules.training._settings import Settings

Fields: TypeAlias = dict[str, Any]


class Length(NamedTuple):
    """A run trains for as many epochs as make `steps`, within these limits."""

    steps: int
    fewest_epochs: int
    most_epochs: int

    def epochs(self, steps_per_epoch: int) -> int:
        enough = math.ceil(self.steps / steps_per_epoch)
        return min(max(enough, self.fewest_epochs), self.most_epochs)


LENGTHS = {
    # Where Muon is the model's default optimizer. A few small images are learned soonest.
    "muon on few small images": Length(333, 4, 100),
    "muon": Length(600, 6, 100),
    # Any other run without a backbone.
    "image": Length(1000, 10, 100),
    "volume": Length(1000, 10, 100),
    "signal": Length(1500, 10, 100),
    # With a backbone, which is first frozen and then fine-tuned.
    "frozen": Length(400, 2, 20),
    "fine-tuning": Length(400, 3, 10),
    "fine-tuning a transformer": Length(400, 3, 3),
}
FEW_IMAGES, SMALL_IMAGE_SIDE = 10_000, 32
LEAST_STEPS_PER_EPOCH = {"image": 1, "volume": 1, "signal": 100}
BATCH_SIZES = {"image": 64, "volume": 32, "signal": 16, "backbone": 32}

PLAIN_LEARNING_RATE = 1e-3  # for a model that has no `default_learning_rate`
MOST_CLASSES_FOR_MARGIN_LOSS = 20  # with more, loss="auto" is cross-entropy, which does better

# A transformer's features are good already, and are easily spoiled.
FINE_TUNING_RATES = {"fine-tuning": 2e-4, "fine-tuning a transformer": 1e-5}
MOST_FINE_TUNING_HOURS = 1  # on a CPU
PHOTO_AUGMENTATIONS = ("flip", "warp", "shift")  # with a backbone

_NEGATIVE_CLASS = re.compile(
    r"(0|false|no|none|neg|negative|normal|healthy|benign|controls?|(no|non|not)[\W_].+)", re.I
)
_MULTIPLICATIONS_PER_SECOND = 1.5e10  # on one core


def decide_for_run(
    recipe: Recipe, builder: NamedModel, data: ImageData, stored: "Settings | None"
) -> Fields:
    """Return the recipe's fields, with a value for each one that it leaves open.

    `stored` are the settings of a run or a search that is resumed. It keeps its model's defaults,
    its optimizer, at least its length, and what was chosen by examining the data. The rest is
    decided as for a new run, so that its folder can refuse a recipe that means another run.
    """
    if stored is not None:
        names = ["augment", "timed", "monitor", "muon"]
        names += ["fine_tuning_rate"] if recipe.backbone else []
        kept = {name: getattr(stored, name) for name in names if is_open(getattr(recipe, name))}
        recipe = dataclasses.replace(recipe, **kept)
    kind, samples, timed = data.sample_kind, len(data.train), recipe.timed
    if timed is None:  # where the class is the time of an event, a shift erases it
        timed = kind == "signal" and not has_harmless_shifts(data)

    fields = decide_for_model(recipe, builder, kind, timed)
    if stored is not None:
        fields["model_defaults"] = stored.model_defaults
    fields["arguments"] = _arguments(fields, builder, data)

    batch_size = fields["batch_size"] or BATCH_SIZES["backbone" if recipe.backbone else kind]
    fields["batch_size"] = min(batch_size, samples)
    batches = math.ceil(samples / fields["batch_size"])
    fields["passes"] = recipe.passes or math.ceil(LEAST_STEPS_PER_EPOCH[kind] / batches)
    steps = batches * fields["passes"]
    if recipe.backbone:
        fields["frozen_epochs"], fields["epochs"] = _backbone_epochs(fields, steps, data, stored)
        if recipe.fine_tuning_rate is None:
            fields["fine_tuning_rate"] = FINE_TUNING_RATES[_fine_tuning_case(recipe.backbone)]
    elif not fields["epochs"]:
        epochs = LENGTHS[_length_case(fields, data)].epochs(steps)
        fields["epochs"] = max(epochs, stored.epochs if stored else 0)
    fields["augment"] = _augmentations(fields, data)

    if is_open(recipe.monitor):  # the most accurate epoch may be one that ignores a rare class
        unbalanced = is_unbalanced(label_matrix(data.train, data))
        fields["monitor"] = "balanced_accuracy" if unbalanced else "accuracy"
    fields["positive_class"] = positive_class(recipe, data)
    fields["fold_seed"] = recipe.fold_seed if recipe.folds else None
    fields["seeds"] = None if recipe.seeds == 1 else recipe.seeds
    return fields


def decide_for_model(recipe: Recipe, builder: NamedModel, kind: str, timed: bool) -> Fields:
    """Return the recipe's fields, with the model's registered defaults. This needs no data."""
    check_recipe(recipe, builder)
    fields = {**vars(recipe), "model": str(recipe.model), "sample_kind": kind, "timed": timed}
    defaults = registered_defaults(builder, fields)
    fields |= {name: value for name, value in defaults.items() if fields.get(name) is None}
    fields["model_defaults"] = {
        name: recipe.model_defaults.get(name, value)
        for name, value in defaults["model_defaults"].items()
    }
    fields["muon"] = bool(recipe.muon or fields["muon_rate"])
    if recipe.backbone and Path(recipe.backbone).exists():
        fields["backbone"] = str(Path(recipe.backbone).resolve())
    return fields


def registered_defaults(builder: NamedModel, fields: Mapping[str, Any]) -> Fields:
    """Return the model's defaults for such a run. `model_defaults` are its arguments and rate."""
    defaults = builder.recipe_for(
        fields["sample_kind"], backbone=fields["backbone"] is not None, timed=fields["timed"]
    )
    stem = fields["arguments"].get("stem", SMALL_STEMS[0])
    if "muon_rate" not in defaults or fields["muon"] is False:
        defaults["muon_rate"] = None
    elif stem not in SMALL_STEMS:  # on which the registered rate was chosen
        defaults["muon_rate"] = MUON_RATES.get(str(stem))  # the model refuses a bad one
    arguments, rate = defaults.pop("arguments"), defaults.pop("learning_rate", None)
    if rate := defaults["muon_rate"] or rate:
        arguments = {**arguments, "learning_rate": rate}
    return {**defaults, "model_defaults": arguments}


def _arguments(fields: Fields, builder: NamedModel, data: ImageData) -> Fields:
    """Return the recipe's model arguments, and those that follow from the data and a backbone."""
    parameters, arguments = _config.named_parameters(builder.build), dict(fields["arguments"])
    if "standardize" in parameters:
        default = fields["model_defaults"].get("standardize", parameters["standardize"].default)
        standardize = (default is True or needs_standardizing(data)) and not fields["backbone"]
        arguments = {"standardize": standardize, **arguments}
    if fields["backbone"] and "reconstruction_weight" in parameters:
        arguments.setdefault("reconstruction_weight", 0.0)  # a decoder makes only blobs of photos
    return arguments


def _length_case(fields: Fields, data: ImageData) -> str:
    if not fields["muon_rate"]:
        return data.sample_kind
    if len(data.train) <= FEW_IMAGES and max(data.image_shape[:-1]) <= SMALL_IMAGE_SIDE:
        return "muon on few small images"
    return "muon"


def _fine_tuning_case(backbone: str) -> str:
    return "fine-tuning a transformer" if find_backbone(backbone).patch_size else "fine-tuning"


def _backbone_epochs(
    fields: Fields, steps_per_epoch: int, data: ImageData, stored: "Settings | None"
) -> tuple[int, int]:
    """Return the number of frozen epochs, and the number of all epochs."""
    frozen, epochs = fields["frozen_epochs"], fields["epochs"]
    if frozen is None:
        frozen = LENGTHS["frozen"].epochs(steps_per_epoch)
        frozen = min(frozen, math.ceil(epochs / 2)) if epochs else frozen
    if epochs and frozen > epochs:
        raise ValueError(f"`frozen_epochs` are among the {epochs} `epochs`. Raise `epochs`.")
    if epochs:
        return frozen, epochs
    if stored is not None and stored.backbone:  # whose files may be gone by now
        return frozen, stored.epochs

    more = LENGTHS[_fine_tuning_case(fields["backbone"])].epochs(steps_per_epoch)
    if frozen and (reason := _why_not_to_fine_tune(fields, data, more)):
        warnings.warn(
            f"The backbone is not fine-tuned, as {reason}. To fine-tune it, pass --frozen-epochs "
            f"{frozen} --epochs {frozen + more} (in Python, `frozen_epochs` and `epochs`).",
            stacklevel=1,
        )
        return frozen, frozen
    return frozen, frozen + more


def _why_not_to_fine_tune(fields: Fields, data: ImageData, epochs: int) -> str | None:
    if not len(data.validation):
        return "without validation data, nothing would show if it did harm"
    if not on_cpu():
        return None
    # The time is computed and not measured, so that a command always gives the same run.
    stem = load_backbone(fields["backbone"], data.image_shape, size=fields["backbone_size"])
    models = (fields["folds"] or 1) * (fields["seeds"] or 1)
    samples = len(data.train) * fields["passes"] * epochs * models
    per_hour = _MULTIPLICATIONS_PER_SECOND * (psutil.cpu_count() or 1) * 3600
    hours = 3 * _count_multiplications(stem.network) * samples / per_hour  # forward and backward
    if hours > MOST_FINE_TUNING_HOURS:
        return f"on this processor it would take about {hours:.2g} hours"
    return None


def _count_multiplications(network: keras.Model) -> int:
    """Estimate the multiplications for one sample: each weight, once for each output position."""
    total = 0

    def count(layer: keras.Operation, *args: Any, **kwargs: Any) -> Tensor:
        nonlocal total
        output = layer(*args, **kwargs)
        if getattr(layer, "weights", None):
            total += layer.count_params() * math.prod(keras.tree.flatten(output)[0].shape[1:-1])
        return output

    graph = keras.Model(network.inputs[0], network.outputs[0])
    keras.models.clone_model(graph, clone_function=lambda layer: layer, call_function=count)
    return total


def _augmentations(fields: Fields, data: ImageData) -> tuple[str, ...]:
    """Return the augmentations. A model may register a function that changes the default ones."""
    augment, stays_frozen = fields["augment"], fields["frozen_epochs"] == fields["epochs"]
    if augment is None or callable(augment):
        if stays_frozen:
            return ()
        if fields["backbone"] and looks_like_photos(data):
            names = default_augmentations(data, PHOTO_AUGMENTATIONS)
        else:
            names = default_augmentations(data)
        if fields["timed"] and data.sample_kind == "signal":
            names = tuple(name for name in names if name != "shift")
        arguments = {**fields["model_defaults"], **fields["arguments"]}
        arguments.pop("learning_rate", None)
        augment = names if augment is None else augment(names, arguments)
    elif stays_frozen and augment:
        _checks.warn("`augment` has no effect, as only fine-tuning epochs are augmented.")
    if isinstance(augment, str):
        raise ValueError(f"`augment` must be a list of names, such as [{augment!r}].")
    return tuple(augment)


def positive_class(recipe: Recipe, data: ImageData) -> str | None:
    """Return the class that `sensitivity` is to find. Multi-label data has none."""
    names = data.class_names
    if recipe.sensitivity is None:
        return None
    if data.multi_label:
        if recipe.positive_class is not None:
            raise ValueError("Each label gets its own threshold here. Leave out --positive-class.")
        return None
    if len(names) != 2:
        raise ValueError(
            f"--sensitivity is for two classes or for multi-label data, but there are {len(names)} "
            "classes. Leave it out. Each class's sensitivity is reported as its recall."
        )
    if recipe.positive_class is None:
        candidates = [name for name in names if not _NEGATIVE_CLASS.fullmatch(name)]
    else:
        candidates = [name for name in names if name == str(recipe.positive_class)]
    if len(candidates) != 1:
        raise ValueError(
            f"Say which class --sensitivity is to find, {names[0]!r} or {names[1]!r}, with "
            "--positive-class (in Python, `positive_class`)."
        )
    return candidates[0]
