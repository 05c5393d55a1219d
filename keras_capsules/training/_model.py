"""A run's model: which one is meant, and how it is built, compiled or restored."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import keras

from keras_capsules import _checks, _compat, _config, layers, models
from keras_capsules._backend import dtype_policy
from keras_capsules.losses import CrossEntropyLoss, MarginLoss, SpreadLoss
from keras_capsules.metrics import CapsuleAccuracy
from keras_capsules.models import CapsuleClassifier, ModelBuilder, NamedModel
from keras_capsules.optimizers import ScheduledAdam, ScheduledMuon
from keras_capsules.task import (
    UINT8_RANGE,
    Task,
    count_classes,
    numbered_classes,
    sample_kind_of,
    takes_integers,
)
from keras_capsules.training import _defaults, _devices
from keras_capsules.training._batches import fit_arguments, task_for_data
from keras_capsules.training._recipe import DEFAULT_MODEL, LOSS_ARGUMENTS, Recipe, is_label
from keras_capsules.training._run import Run
from keras_capsules.training._run_folder import Progress
from keras_capsules.training._settings import ModelSettings
from keras_capsules.training._stored_runs import copy_model

ModelSource: TypeAlias = str | keras.Model | ModelBuilder | None
"""What users pass as `model=`."""

_LENGTH_SCALE = 10.0  # from capsule lengths to the logits of cross-entropy


# A name, a function and a model object all become a builder.


def resolve_model(recipe: Recipe, model: ModelSource = None) -> tuple[Recipe, NamedModel]:
    """Return the recipe with the model's name or label in it, and the model's builder."""
    if model is None:
        return recipe, models.named_model(recipe.model) or _missing_builder(recipe.model)
    if isinstance(model, str):
        builder = models.named_model(model) or _missing_builder(model)
    elif isinstance(model, keras.Model):
        builder = NamedModel(models.UNNAMED, lambda input_shape, num_classes: model)
    elif callable(model) and not isinstance(model, keras.layers.Layer):
        registered = filter(None, map(models.named_model, models.model_names()))
        unregistered = NamedModel(_label_of(model), model)
        builder = next((x for x in registered if x.build is model), unregistered)
    else:
        raise ValueError(
            "`model` must be a Keras model, a function build(input_shape, num_classes, "
            f"**arguments), or one of {', '.join(models.model_names())}. Received: {model!r}"
        )
    # A stored recipe keeps its label.
    name = recipe.model if is_label(recipe.model) and is_label(builder.name) else builder.name
    if recipe.model not in (name, DEFAULT_MODEL):
        raise ValueError(
            f"The recipe is for the model {recipe.model!r}, but `model` is {name!r}. Leave out "
            "one of the two."
        )
    return dataclasses.replace(recipe, model=name), dataclasses.replace(builder, name=name)


def _label_of(build: ModelBuilder) -> str:
    file = inspect.getfile(build) if inspect.isfunction(build) else ""
    named = file.endswith(".py") and build.__name__.isidentifier()
    return f"{Path(file).name}:{build.__name__}" if named else models.UNNAMED


def _missing_builder(label: str) -> NamedModel:
    """Return a builder that refuses. Importing what a stored label names would run code unasked."""

    def build(input_shape: Sequence[int], num_classes: int, **arguments: object) -> keras.Model:
        option = "FILE.py:FUNCTION" if label == models.UNNAMED else label
        raise ValueError(
            f"The model {label!r} is your own, and a stored recipe imports no code. Name it with "
            f"--model {option} (in Python, pass the model or its builder as `model=`)."
        )

    return NamedModel(label, build, absent=True)


def as_builder(model: ModelSource, image_shape: Sequence[int]) -> ModelSource:
    """Turn a model object into a builder of its copies. Return anything else as it is."""
    if not isinstance(model, keras.Model):
        return model
    count_classes(model, image_shape)  # only a built model can be copied
    model.image_shape = getattr(model, "image_shape", tuple(image_shape))
    return lambda input_shape, num_classes: copy_model(model)


def check_fresh_layers(first: keras.Model, second: keras.Model, unit: str) -> None:
    """Refuse a builder whose models share weights. `unit` is "fold", "seed" or "trial"."""
    if set(map(id, first.trainable_weights)) & set(map(id, second.trainable_weights)):
        raise ValueError(
            f"The builder gives each model the same trainable layers, so each {unit} would "
            "continue from the last. Make the layers inside the builder, or pass a model instead."
        )


# Building and restoring.


def build_or_restore_model(run: Run) -> tuple[keras.Model, Progress]:
    """Return the compiled model to train, in the state that the run has reached.

    Refuse one that does not survive saving, does not fit in memory, or has an unsuitable loss.
    """
    stored, progress = None, Progress()
    builder, task = run.builder, task_for_data(run.data)
    if run.user_model is not None and _devices.count_replicas(run.strategy) > 1:
        # Its variables were not made for the replicas, so a copy trains in its place.
        original = build_model(run.settings, builder, task)
        original.optimizer.build(original.trainable_variables)  # outside the scope, as they are
        builder = NamedModel(builder.name, lambda input_shape, num_classes: copy_model(original))
    if latest := run.folder.latest_model() if run.resume else None:
        progress = run.folder.progress(latest)
        with run.strategy.scope():
            stored = models.read_model(latest, compile=True)
    if stored is not None and run.user_model is None:
        model = stored
    else:
        with run.strategy.scope():
            model = build_model(run.settings, builder, task)
            model.optimizer.build(model.trainable_variables)
        copy = models.checked_copy(model)
        if stored is not None:
            if not models.same_network(copy, stored):
                raise ValueError(
                    f"{run.folder.path} was started with another network than this `model`. Resume "
                    "it with that network or without `model`, or start a new run."
                )
            with run.strategy.scope():
                model.compile_from_config(stored.get_compile_config())
                model.load_weights(latest)
    _devices.check_step(model, run.settings.batch_size, run.user_chose_batch_size)
    fit_arguments(model, run.settings, run.data)
    return model, progress


def build_model(
    settings: ModelSettings, builder: NamedModel, task: Task, stem: keras.layers.Layer | None = None
) -> keras.Model:
    """Return a new compiled model for the task. `stem` replaces the settings' backbone."""
    parameters, arguments = _config.named_parameters(builder.build), settings.model_arguments
    loss_arguments = {
        k: arguments.pop(k) for k in LOSS_ARGUMENTS if k in arguments and k not in parameters
    }
    from_data: dict[str, Any] = {"class_names": task.class_names, "multi_label": task.multi_label}
    if task.raw_values:
        from_data["pixel_range"] = task.pixel_range
    arguments |= {name: value for name, value in from_data.items() if name in parameters}
    with dtype_policy(settings.precision):
        if settings.backbone and "stem" in parameters:
            backbone, size = settings.backbone, settings.backbone_size
            arguments["stem"] = stem or models.load_backbone(backbone, task.image_shape, size=size)
        model = builder.build(task.image_shape, task.num_classes, **arguments)
    if not isinstance(model, keras.Model):
        raise ValueError(
            f"The builder of {builder.name} must return a Keras model, but returned {model!r}."
        )
    _refuse_tokens(model, task)
    _match_task(model, task)
    policies = {layer.dtype_policy.name for layer in _compat.all_layers(model)}
    if settings.precision not in {"float32", *policies}:
        raise ValueError(
            f"precision={settings.precision!r} cannot change a model that is built already. Call "
            f"keras.config.set_dtype_policy({settings.precision!r}) before you build it."
        )
    _compile(model, settings.peak_rate, settings.muon, loss_arguments, task.multi_label)
    return model


def _refuse_tokens(model: keras.Model, task: Task) -> None:
    """Refuse a model that takes integers, or has an embedding with a row for each data value."""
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


def _match_task(model: keras.Model, task: Task) -> None:
    """Give the model the data's classes and pixel range. Refuse one that does not fit the data."""
    shape = getattr(model, "input_shape", (None, *task.image_shape))
    sizes = zip(shape[1:], task.image_shape, strict=False)
    has_rank = isinstance(shape, tuple) and len(shape) == len(task.image_shape) + 1
    if not has_rank or any(a not in (None, b) for a, b in sizes):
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
    numbers = numbered_classes(classes)
    names = list(getattr(model, "class_names", None) or numbers)
    if task.class_names != numbers and names not in (task.class_names, numbers):
        raise ValueError(
            f"The model's `class_names` are {names}, but the data's are {task.class_names}. "
            "To train it on these classes, set `model.class_names = data.class_names`."
        )
    names = names if task.class_names == numbers else task.class_names
    pixel_range = _match_pixel_range(model, task)
    models.assign_task(model, dataclasses.replace(task, class_names=names, pixel_range=pixel_range))


def _match_pixel_range(model: keras.Model, task: Task) -> tuple[float, float]:
    """Return the model's range. 8-bit pixels are rescaled to it, but raw values give it theirs."""
    low, high = getattr(model, "pixel_range", UINT8_RANGE)
    if not task.raw_values:
        return low, high
    if (low, high) == UINT8_RANGE or sample_kind_of(task.image_shape) == "signal":
        for layer in _compat.all_layers(model):
            if isinstance(layer, models.PixelScaling) and tuple(layer.pixel_range) == UINT8_RANGE:
                layer.pixel_range = task.pixel_range
        return task.pixel_range
    if task.pixel_range[0] < low - (high - low) or task.pixel_range[1] > high + (high - low):
        raise ValueError(
            f"The model's `pixel_range` is {(low, high)}, but the data keeps its values, which "
            f"span {task.pixel_range}. Build it with pixel_range=data.pixel_range."
        )
    return low, high


# Compiling any classifier, with what the user has compiled it with already.


def _compile(
    model: keras.Model,
    rate: float | None,
    muon: bool,
    loss_arguments: Mapping[str, Any],
    multi_label: bool,
) -> None:
    """Compile the model. A compiled one keeps its loss, its metrics and its kind of optimizer."""
    options: dict[str, Any] = {}
    if model.compiled:
        with models.explaining_save_errors():
            options = keras.saving.deserialize_keras_object(model.get_compile_config())
    options["optimizer"] = _choose_optimizer(model, options.get("optimizer"), rate, muon)
    options["loss"] = _choose_loss(model, options.get("loss"), loss_arguments, multi_label)
    # Runs are judged by one definition of accuracy.
    metrics = keras.tree.flatten(options.get("metrics") or [])
    metrics = [m for m in metrics if getattr(m, "name", m) not in ("accuracy", "acc")]
    options["metrics"] = [CapsuleAccuracy(multi_label=multi_label), *metrics]
    for key in ("metrics", "weighted_metrics"):
        options[key] = models.for_any_labels(options.get(key), multi_label)
    if options.get("steps_per_execution", 1) != 1:
        raise ValueError("A run counts single steps. Compile without `steps_per_execution`.")
    if not isinstance(model, CapsuleClassifier):
        models.select_for_muon(options["optimizer"], model, _compat.all_layers(model))
        # Keras would wrap it here but not on loading, and then drop the optimizer's stored state.
        scaler = keras.optimizers.LossScaleOptimizer
        if model.dtype_policy.name == "mixed_float16" and type(options["optimizer"]) is not scaler:
            options["optimizer"] = scaler(options["optimizer"])
    model.compile(**options)
    if options.get("jit_compile", "auto") == "auto":
        model.jit_compile = _compat.auto_jit(model)
    models.prepare_replicas(model)


def compile_for_fine_tuning(model: keras.Model, rate: float | None, multi_label: bool) -> None:
    """Compile with a new optimizer. Muon's steps would be too large, so Adam replaces it."""
    options = keras.saving.deserialize_keras_object(model.get_compile_config())
    if isinstance(models.inner_optimizer(options["optimizer"]), ScheduledMuon):
        model.compile(**{**options, "optimizer": ScheduledAdam()})
    _compile(model, rate, False, {}, multi_label)


def _choose_optimizer(
    model: keras.Model, compiled: keras.optimizers.Optimizer | None, rate: float | None, muon: bool
) -> keras.optimizers.Optimizer:
    """Return the optimizer that the model is `compiled` with at this rate, or else a new one."""
    if compiled is None:
        default = getattr(model, "default_learning_rate", _defaults.PLAIN_LEARNING_RATE)
        return models.scheduled_optimizer(rate or default, muon)
    optimizer = models.inner_optimizer(compiled)
    if muon and type(optimizer) is ScheduledAdam:  # as `compile()` or an earlier run left it
        compiled = optimizer = ScheduledMuon.from_config(optimizer.get_config())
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
    return compiled


def _choose_loss(
    model: keras.Model, compiled: object, arguments: Mapping[str, Any], multi_label: bool
) -> object:
    """Return the model's loss, as changed by the settings `loss` and those of `MarginLoss`."""
    loss = _default_loss(model, multi_label) if compiled is None else compiled
    margins = dict(arguments)
    if (name := margins.pop("loss", None)) == "auto":
        has_many_classes = model.output_shape[-1] > _defaults.MOST_CLASSES_FOR_MARGIN_LOSS
        name = "cross_entropy" if has_many_classes and not (margins or multi_label) else None
    if name is not None:
        _checks.one_of("loss", name, ("auto", "margin", "cross_entropy"))
        if not isinstance(loss, MarginLoss):
            raise ValueError(
                "The setting `loss` is for models whose scores are capsule lengths, and whose own "
                "loss is MarginLoss. Leave it out."
            )
    if name == "cross_entropy":
        if multi_label:
            raise ValueError(
                "Cross-entropy on capsule lengths picks one class, but the data has several labels "
                "for a sample. Set loss=margin."
            )
        loss = CrossEntropyLoss(from_logits=True, scale=_LENGTH_SCALE, mean_weight=_LENGTH_SCALE)
    return _with_margins(loss, margins) if margins else loss


def _default_loss(model: keras.Model, multi_label: bool) -> keras.losses.Loss:
    """Return the loss that suits the model's last layer."""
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


def _with_margins(loss: object, margins: Mapping[str, float]) -> MarginLoss:
    first = keras.tree.flatten(loss)[0]
    if not isinstance(first, MarginLoss):
        name = getattr(first, "__name__", first if isinstance(first, str) else type(first).__name__)
        raise ValueError(
            f"This model has no setting {next(iter(margins))!r}, which belongs to MarginLoss: "
            f"its loss is {name}."
        )
    return type(first).from_config({**first.get_config(), **margins})
