"""From a recipe and a model's builder to a model that is compiled for a run."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras

from keras_capsules import _compat, _config, layers
from keras_capsules._backend import dtype_policy
from keras_capsules._samples import EIGHT_BITS, kind_of
from keras_capsules.losses import MarginLoss, SpreadLoss
from keras_capsules.metrics import CapsuleAccuracy
from keras_capsules.models import CapsuleClassifier, _compiling, _replicas, _storage, load_backbone
from keras_capsules.models._label_forms import for_any_labels
from keras_capsules.models._registry import NamedModel
from keras_capsules.models._scaling import PixelScaling
from keras_capsules.models._task import Task, count_classes, numbered
from keras_capsules.optimizers import ScheduledAdam, ScheduledMuon
from keras_capsules.training._recipes import LOSS_ARGUMENTS, Recipe

_PLAIN_LEARNING_RATE = 1e-3


def build_model(recipe: Recipe, entry: NamedModel, task: Task, stem: Any = None) -> Any:
    """The compiled model, with the task's classes. `stem` stands in for the recipe's backbone."""
    named = _config.named_parameters(entry.build)
    entry = entry.as_of(recipe.defaults).for_shape(
        task.image_shape, backbone=recipe.backbone is not None, timed=recipe.timed
    )
    arguments = {**entry.recipe.get("arguments", {}), **recipe.arguments}
    margins = {k: arguments.pop(k) for k in LOSS_ARGUMENTS if k in arguments and k not in named}
    facts: dict[str, Any] = {"class_names": task.class_names, "multi_label": task.multi_label}
    if task.raw_values:
        facts["pixel_range"] = task.pixel_range
    arguments |= {name: value for name, value in facts.items() if name in named}
    with dtype_policy(recipe.precision):
        if recipe.backbone and "stem" in named:
            size = recipe.backbone_size
            arguments["stem"] = stem or load_backbone(recipe.backbone, task.image_shape, size=size)
        model = entry.build(task.image_shape, task.num_classes, **arguments)
    if not isinstance(model, keras.Model):
        raise ValueError(
            f"The builder of {entry.name} must return a Keras model, but returned {model!r}."
        )
    _label(model, task)
    policies = {layer.dtype_policy.name for layer in _compat.all_layers(model)}
    if recipe.precision not in {"float32", *policies}:
        raise ValueError(
            f"precision={recipe.precision!r} cannot change a model that is built already. Call "
            f"keras.config.set_dtype_policy({recipe.precision!r}) before you build it."
        )
    rate = recipe.learning_rate or entry.recipe.get("learning_rate")
    _compile(model, rate, recipe.muon, margins, task.multi_label)
    return model


def _label(model: Any, task: Task) -> None:
    """Give the model the data's classes, if it fits the data."""
    shape = getattr(model, "input_shape", (None, *task.image_shape))
    sizes = zip(shape[1:], task.image_shape, strict=False)
    ranked = isinstance(shape, tuple) and len(shape) == len(task.image_shape) + 1
    if not ranked or any(a not in (None, b) for a, b in sizes):
        raise ValueError(
            f"The model takes {shape}, but the data's {kind_of(task.image_shape)}s are "
            f"{task.image_shape}. Build it with `data.image_shape`, or load the data with another "
            "`image_size` or `channels`."
        )
    if (classes := count_classes(model, task.image_shape)) != task.num_classes:
        raise ValueError(
            f"The model scores {classes} classes, but the data has {task.num_classes}. Build it "
            "with `len(data.class_names)`."
        )
    names: Sequence[str] = list(getattr(model, "class_names", None) or numbered(classes))
    if task.class_names != numbered(classes) and names not in (task.class_names, numbered(classes)):
        raise ValueError(
            f"The model's `class_names` are {names}, but the data's are {task.class_names}. "
            "To train it on these classes, set `model.class_names = data.class_names`."
        )
    own: dict[str, Any] = {"pixel_range": _settled_range(model, task)}
    if task.class_names == numbered(classes):
        own["class_names"] = names
    _storage.label(model, dataclasses.replace(task, **own))


def _settled_range(model: Any, task: Task) -> tuple[float, float]:
    """8-bit pixels are brought to the model's range. Raw values are not, so it takes theirs."""
    low, high = getattr(model, "pixel_range", EIGHT_BITS)
    if not task.raw_values:
        return low, high
    if (low, high) == EIGHT_BITS or kind_of(task.image_shape) == "signal":
        for layer in _compat.all_layers(model):
            if isinstance(layer, PixelScaling) and tuple(layer.pixel_range) == EIGHT_BITS:
                layer.pixel_range = task.pixel_range
        return task.pixel_range
    if task.pixel_range[0] < low - (high - low) or task.pixel_range[1] > high + (high - low):
        raise ValueError(
            f"The model's `pixel_range` is {(low, high)}, but the data keeps its values, which "
            f"span {task.pixel_range}. Build it with pixel_range=data.pixel_range."
        )
    return low, high


def recompile(model: Any, rate: float, multi_label: bool) -> None:
    """For fine-tuning, with a new optimiser. Muon's steps would be too bold, so Adam takes over."""
    settings = keras.saving.deserialize_keras_object(model.get_compile_config())
    if isinstance(_compiling.unwrapped(settings["optimizer"]), ScheduledMuon):
        model.compile(**{**settings, "optimizer": ScheduledAdam()})
    _compile(model, rate, False, {}, multi_label)


def _compile(
    model: Any, rate: float | None, muon: bool, margins: dict[str, Any], multi_label: bool
) -> None:
    """A compiled model keeps its loss, metrics and kind of optimiser, whose state starts anew."""
    settings: dict[str, Any] = {}
    if model.compiled:
        with _storage.refusing_unsaveable():
            settings = keras.saving.deserialize_keras_object(model.get_compile_config())
    own = _compiling.unwrapped(settings.get("optimizer"))
    if own is None:
        default = getattr(model, "default_learning_rate", _PLAIN_LEARNING_RATE)
        settings["optimizer"] = _compiling.scheduled_optimizer(rate or default, muon)
    elif muon and type(own) is ScheduledAdam:  # as `compile()` or an earlier run left it
        settings["optimizer"] = ScheduledMuon.from_config(own.get_config())
        _adjust(settings["optimizer"], rate, muon)
    else:
        _adjust(own, rate, muon)
    if settings.get("loss") is None:
        settings["loss"] = _default_loss(model, multi_label)
    if margins:
        settings["loss"] = _with_margins(settings["loss"], margins)

    # Runs are judged by one definition of accuracy.
    given = keras.tree.flatten(settings.get("metrics") or [])
    others = [m for m in given if getattr(m, "name", m) not in ("accuracy", "acc")]
    settings["metrics"] = [CapsuleAccuracy(multi_label=multi_label), *for_any_labels(others)]
    if settings.get("steps_per_execution", 1) != 1:
        raise ValueError("A run counts single steps. Compile without `steps_per_execution`.")
    settings["weighted_metrics"] = for_any_labels(settings.get("weighted_metrics"))
    if not isinstance(model, CapsuleClassifier):
        _compiling.select_for_muon(settings["optimizer"], model, _compat.all_layers(model))
        # Keras would wrap it here but not on loading, and then drop the optimiser's stored state.
        scaler = keras.optimizers.LossScaleOptimizer
        if model.dtype_policy.name == "mixed_float16" and type(settings["optimizer"]) is not scaler:
            settings["optimizer"] = scaler(settings["optimizer"])
    model.compile(**settings)
    _replicas.prepare(model)


def _adjust(optimizer: Any, rate: float | None, muon: bool) -> None:
    if muon and not isinstance(optimizer, ScheduledMuon):
        raise ValueError(
            "`muon` does not apply to a model that is compiled with its own optimiser. Leave out "
            "one of the two."
        )
    if rate is not None:
        try:
            optimizer.learning_rate = rate
        except TypeError:
            raise ValueError(
                "`learning_rate` does not apply to an optimiser with a schedule of its own. "
                "Compile the model with a plain rate, or not at all."
            ) from None


def _default_loss(model: Any, multi_label: bool) -> Any:
    """The loss that suits the model's last layer."""
    if isinstance(model, CapsuleClassifier):
        return model.default_loss()
    last = model
    while getattr(last, "outputs", None):
        last = _compat.source_of(last.outputs[0])
    activation = getattr(getattr(last, "activation", None), "__name__", None)
    if isinstance(last, layers.CapsuleLength):
        return MarginLoss()
    if isinstance(last, layers.ClassMatrixCapsule):
        return SpreadLoss()
    if activation == "sigmoid":
        return keras.losses.BinaryCrossentropy()
    if not multi_label and (activation == "softmax" or isinstance(last, keras.layers.Softmax)):
        return keras.losses.SparseCategoricalCrossentropy()
    if not multi_label and activation == "linear":
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    ending = (
        "a sigmoid, as the data has several labels for an image" if multi_label else "a softmax"
    )
    raise ValueError(
        f"No default loss suits the last layer of `{model.name}`. End it with {ending}, or compile "
        "it with its loss."
    )


def _with_margins(loss: Any, margins: dict[str, Any]) -> MarginLoss:
    first = keras.tree.flatten(loss)[0]
    if not isinstance(first, MarginLoss):
        name = getattr(first, "__name__", first if isinstance(first, str) else type(first).__name__)
        raise ValueError(
            f"This model has no setting {next(iter(margins))!r}, which belongs to MarginLoss: "
            f"its loss is {name}."
        )
    return type(first).from_config({**first.get_config(), **margins})
