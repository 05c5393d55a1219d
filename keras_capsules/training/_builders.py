"""Which model a run or a search means. A name, a function and a model all become a builder."""

import dataclasses
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import keras

from keras_capsules.models import UNNAMED, ModelBuilder, NamedModel, model_names, named_model
from keras_capsules.task import count_classes
from keras_capsules.training._recipe import DEFAULT_MODEL, Recipe, is_label
from keras_capsules.training._reopening import copy_of

ModelSource: TypeAlias = str | keras.Model | ModelBuilder | None
"""What users pass as `model=`."""


def resolve_model(recipe: Recipe, model: ModelSource = None) -> tuple[Recipe, NamedModel]:
    """The recipe with the model's name or label in it, and the model's builder."""
    if model is None:
        return recipe, named_model(recipe.model) or _absent(recipe.model)
    if isinstance(model, str):
        name, builder = model, named_model(model) or _absent(model)
    elif isinstance(model, keras.Model):
        name, builder = UNNAMED, NamedModel(UNNAMED, lambda input_shape, num_classes: model)
    elif callable(model) and not isinstance(model, keras.layers.Layer):
        registered = (e for e in map(named_model, model_names()) if e and e.build is model)
        builder = next(registered, None) or NamedModel(_label(model), model)
        name = builder.name
    else:
        raise ValueError(
            "`model` must be a Keras model, a function build(input_shape, num_classes, "
            f"**arguments), or one of {', '.join(model_names())}. Received: {model!r}"
        )
    if is_label(recipe.model) and is_label(name):  # a stored recipe keeps its label
        name = recipe.model
    if recipe.model not in (name, DEFAULT_MODEL):
        raise ValueError(
            f"The recipe is for the model {recipe.model!r}, but `model` is {name!r}. Leave out "
            "one of the two."
        )
    return dataclasses.replace(recipe, model=name), dataclasses.replace(builder, name=name)


def _label(build: ModelBuilder) -> str:
    file = inspect.getfile(build) if inspect.isfunction(build) else ""
    named = file.endswith(".py") and build.__name__.isidentifier()
    return f"{Path(file).name}:{build.__name__}" if named else UNNAMED


def _absent(label: str) -> NamedModel:
    """A label only records where a model came from. Following it would run code unasked."""

    def build(input_shape: Sequence[int], num_classes: int, **arguments: object) -> keras.Model:
        option = "FILE.py:FUNCTION" if label == UNNAMED else label
        raise ValueError(
            f"The model {label!r} is your own, and a stored recipe imports no code. Name it with "
            f"--model {option} (in Python, pass the model or its builder as `model=`)."
        )

    return NamedModel(label, build, absent=True)


def as_builder(model: ModelSource, image_shape: Sequence[int]) -> ModelSource:
    """For a model, a builder of its copies. Anything else is returned as it is."""
    if not isinstance(model, keras.Model):
        return model
    count_classes(model, image_shape)  # only a built model can be copied
    model.image_shape = getattr(model, "image_shape", tuple(image_shape))
    return lambda input_shape, num_classes: copy_of(model)


def check_fresh_layers(first: keras.Model, second: keras.Model, turn: str) -> None:
    """For two models from one builder, which is to serve each trial or fold."""
    if set(map(id, first.trainable_weights)) & set(map(id, second.trainable_weights)):
        raise ValueError(
            f"The builder gives each model the same trainable layers, so each {turn} would go on "
            "from the last. Make the layers inside the builder, or pass a model instead."
        )
