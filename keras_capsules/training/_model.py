"""A run's model: built from its settings and fitted to its task, or restored from its folder."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras

from keras_capsules import _compat, _config
from keras_capsules._backend import dtype_policy
from keras_capsules.models import (
    NamedModel,
    PixelScaling,
    assign_task,
    checked_copy,
    load_backbone,
    read_model,
    same_network,
)
from keras_capsules.task import (
    UINT8_RANGE,
    Task,
    count_classes,
    numbered_classes,
    sample_kind_of,
    takes_integers,
)
from keras_capsules.training import _devices
from keras_capsules.training._compilation import compile_for_run
from keras_capsules.training._devices import Strategy
from keras_capsules.training._recipe import LOSS_ARGUMENTS
from keras_capsules.training._reopening import copy_of
from keras_capsules.training._run_folder import Progress, RunFolder
from keras_capsules.training._settings import ModelSettings


def starting_model(
    settings: ModelSettings,
    builder: NamedModel,
    task: Task,
    strategy: Strategy,
    *,
    given: keras.Model | None = None,
    resumed: RunFolder | None = None,
) -> tuple[keras.Model, Progress]:
    """The compiled model to train, in the state that the run has reached.

    `given` is the user's own model object, which `builder` then returns.
    """
    stored, progress = None, Progress()
    if given is not None and _devices.replicas(strategy) > 1:
        # Its variables were not made for the replicas, so a copy trains in its place.
        original = build_model(settings, builder, task)
        original.optimizer.build(original.trainable_variables)  # outside the scope, as they are
        builder = NamedModel(builder.name, lambda input_shape, num_classes: copy_of(original))
    with strategy.scope():
        if resumed is not None and (latest := resumed.latest()):
            progress = resumed.progress(latest)
            stored = read_model(latest, compile=True)
            if given is None:
                return stored, progress
        model = build_model(settings, builder, task)
        model.optimizer.build(model.trainable_variables)
    copy = checked_copy(model)
    if resumed is not None and stored is not None:
        if not same_network(copy, stored):
            raise ValueError(
                f"{resumed.path} was started with another network than this `model`. Resume it "
                "with that network or without `model`, or start a new run."
            )
        with strategy.scope():
            model.compile_from_config(stored.get_compile_config())
            model.load_weights(latest)
    return model, progress


def build_model(
    settings: ModelSettings, builder: NamedModel, task: Task, stem: keras.layers.Layer | None = None
) -> keras.Model:
    """A new compiled model, with the task's classes. `stem` stands in for the backbone."""
    named, arguments = _config.named_parameters(builder.build), settings.model_arguments
    of_loss = {k: arguments.pop(k) for k in LOSS_ARGUMENTS if k in arguments and k not in named}
    facts: dict[str, Any] = {"class_names": task.class_names, "multi_label": task.multi_label}
    if task.raw_values:
        facts["pixel_range"] = task.pixel_range
    arguments |= {name: value for name, value in facts.items() if name in named}
    with dtype_policy(settings.precision):
        if settings.backbone and "stem" in named:
            size = settings.backbone_size
            arguments["stem"] = stem or load_backbone(
                settings.backbone, task.image_shape, size=size
            )
        model = builder.build(task.image_shape, task.num_classes, **arguments)
    if not isinstance(model, keras.Model):
        raise ValueError(
            f"The builder of {builder.name} must return a Keras model, but returned {model!r}."
        )
    _refuse_tokens(model, task)
    _label(model, task)
    policies = {layer.dtype_policy.name for layer in _compat.all_layers(model)}
    if settings.precision not in {"float32", *policies}:
        raise ValueError(
            f"precision={settings.precision!r} cannot change a model that is built already. Call "
            f"keras.config.set_dtype_policy({settings.precision!r}) before you build it."
        )
    compile_for_run(model, settings.peak_rate, settings.muon, of_loss, task.multi_label)
    return model


def _refuse_tokens(model: keras.Model, task: Task) -> None:
    """An embedding with a row for each of the data's values looks them up, unlike one of places."""
    low, high = task.pixel_range
    tables = [x for x in _compat.all_layers(model) if isinstance(x, keras.layers.Embedding)]
    looks_up = sample_kind_of(task.image_shape) == "signal" and any(
        0 <= low < high < x.input_dim and high == int(high) for x in tables
    )
    if looks_up or takes_integers(model):
        raise ValueError(
            f"`{model.name}` takes token numbers, which a run would rescale and augment as if they "
            "were a signal. Train it with `model.fit`, and export it with `example=`."
        )


def _label(model: keras.Model, task: Task) -> None:
    """Give the model the data's classes, if it fits the data."""
    shape = getattr(model, "input_shape", (None, *task.image_shape))
    sizes = zip(shape[1:], task.image_shape, strict=False)
    ranked = isinstance(shape, tuple) and len(shape) == len(task.image_shape) + 1
    if not ranked or any(a not in (None, b) for a, b in sizes):
        raise ValueError(
            f"The model takes {shape}, but the data's {sample_kind_of(task.image_shape)}s are "
            f"{task.image_shape}. Build it with `data.image_shape`, or load the data with another "
            "`image_size` or `channels`."
        )
    if (classes := count_classes(model, task.image_shape)) != task.num_classes:
        raise ValueError(
            f"The model scores {classes} classes, but the data has {task.num_classes}. Build it "
            "with `len(data.class_names)`."
        )
    names: Sequence[str] = list(getattr(model, "class_names", None) or numbered_classes(classes))
    if task.class_names != numbered_classes(classes) and names not in (
        task.class_names,
        numbered_classes(classes),
    ):
        raise ValueError(
            f"The model's `class_names` are {names}, but the data's are {task.class_names}. "
            "To train it on these classes, set `model.class_names = data.class_names`."
        )
    own: dict[str, Any] = {"pixel_range": _settled_range(model, task)}
    if task.class_names == numbered_classes(classes):
        own["class_names"] = names
    assign_task(model, dataclasses.replace(task, **own))


def _settled_range(model: keras.Model, task: Task) -> tuple[float, float]:
    """8-bit pixels are brought to the model's range. Raw values are not, so it takes theirs."""
    low, high = getattr(model, "pixel_range", UINT8_RANGE)
    if not task.raw_values:
        return low, high
    if (low, high) == UINT8_RANGE or sample_kind_of(task.image_shape) == "signal":
        for layer in _compat.all_layers(model):
            if isinstance(layer, PixelScaling) and tuple(layer.pixel_range) == UINT8_RANGE:
                layer.pixel_range = task.pixel_range
        return task.pixel_range
    if task.pixel_range[0] < low - (high - low) or task.pixel_range[1] > high + (high - low):
        raise ValueError(
            f"The model's `pixel_range` is {(low, high)}, but the data keeps its values, which "
            f"span {task.pixel_range}. Build it with pixel_range=data.pixel_range."
        )
    return low, high
