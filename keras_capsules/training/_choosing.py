"""Which model a run or a search means: a named one, a builder, or one that is handed over."""

import dataclasses
import inspect
from pathlib import Path
from typing import Any

import keras

from keras_capsules.models._registry import UNNAMED, NamedModel, model_names, named_model
from keras_capsules.training._recipes import DEFAULT_MODEL, Recipe, is_label


def choose(recipe: Recipe, model: Any = None) -> tuple[Recipe, NamedModel]:
    """The recipe with the model's name or label in it, and the model's builder."""
    if model is None:
        return recipe, named_model(recipe.model) or _absent(recipe.model)
    if isinstance(model, str):
        name, entry = model, named_model(model) or _absent(model)
    elif isinstance(model, keras.Model):
        name, entry = UNNAMED, NamedModel(UNNAMED, lambda input_shape, num_classes: model)
    elif callable(model) and not isinstance(model, keras.layers.Layer):
        registered = (e for e in map(named_model, model_names()) if e and e.build is model)
        entry = next(registered, None) or NamedModel(_label(model), model)
        name = entry.name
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
    return dataclasses.replace(recipe, model=name), dataclasses.replace(entry, name=name)


def _label(build: Any) -> str:
    file = inspect.getfile(build) if inspect.isfunction(build) else ""
    named = file.endswith(".py") and build.__name__.isidentifier()
    return f"{Path(file).name}:{build.__name__}" if named else UNNAMED


def _absent(label: str) -> NamedModel:
    """A label only records where a model came from. Following it would run code unasked."""

    def build(input_shape: Any, num_classes: int, **arguments: Any) -> Any:
        option = "FILE.py:FUNCTION" if label == UNNAMED else label
        raise ValueError(
            f"The model {label!r} is your own, and a stored recipe imports no code. Name it with "
            f"--model {option} (in Python, pass the model or its builder as `model=`)."
        )

    return NamedModel(label, build, absent=True)
