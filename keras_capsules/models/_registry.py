"""The named models: what `--model` and `Recipe(model=...)` can stand for."""

import copy
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import keras

ModelBuilder: TypeAlias = Callable[..., keras.Model]
"""`build(input_shape, num_classes, **arguments)`."""

SearchRanges: TypeAlias = Mapping[str, object]
"""For each setting to search: a value, a list of choices, or a tuple `(low, high)`."""

UNNAMED = "custom"  # what a run records of a model that was handed to it

_CASES = ("image", "signal", "timed", "volume", "backbone")  # that may have defaults of their own
_RECIPE_KEYS = (
    *("arguments", "augment", "batch_size", "epochs"),
    *("learning_rate", "muon_rate", "patience"),
)


@dataclass(frozen=True)
class NamedModel:
    name: str
    build: ModelBuilder
    recipe: Mapping[str, Any] = field(default_factory=dict)
    space: SearchRanges | Callable[[ModelBuilder], SearchRanges] = field(default_factory=dict)
    absent: bool = False  # a stored run's own builder, which was not imported

    def recipe_for(self, kind: str, *, backbone: bool, timed: bool) -> dict[str, Any]:
        """Return the general defaults, updated for this kind of sample or for a backbone."""
        kinds = ["timed"] * (timed and kind == "signal") + [kind] + ["backbone"] * backbone
        if backbone and kind == "image":
            kinds.remove(kind)
        specific: Mapping[str, Any] = next(filter(None, map(self.recipe.get, kinds)), {})
        arguments = {**self.recipe.get("arguments", {}), **specific.get("arguments", {})}
        general = {key: value for key, value in self.recipe.items() if key not in _CASES}
        return {**general, **specific, "arguments": arguments}


_models: dict[str, NamedModel] = {}


def register_model(
    name: str,
    build: ModelBuilder,
    *,
    recipe: Mapping[str, Any] | None = None,
    space: SearchRanges | Callable[[ModelBuilder], SearchRanges] | None = None,
) -> None:
    """Give a model a name, under which the commands, recipes and searches take it.

    Args:
        name: Letters, digits, `-` and `_`. Only the same function may register it again.
        build: `build(input_shape, num_classes, **arguments)` returns a `CapsuleClassifier` or a
            plain Keras classifier. It also gets `class_names`, `multi_label` and `standardize`
            from the data, `pixel_range` where that is not 8-bit, and a recipe's backbone as
            `stem`, if it names them.
        recipe: Its defaults for any of a `Recipe`'s `arguments`, `augment`, `batch_size`,
            `epochs`, `learning_rate` and `patience`. A `muon_rate` makes Muon the default, at that
            rate and for fewer steps. Under `"image"`, `"signal"` and `"volume"`, a dict of those
            that differ for such samples; under `"backbone"`, for images with a backbone; under
            `"timed"`, for signals whose timing tells their class. `augment` may be a function of
            the default augmentations and the model's arguments, which returns names.
        space: What a search varies besides the learning rate, as `tuning.search` takes it. Or a
            function that returns that, given a function that builds the model from arguments.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name) or name == UNNAMED:
        raise ValueError(
            f"`name` must be letters, digits, - and _, and not {UNNAMED!r}. Received: {name!r}"
        )
    if not callable(build) or (hasattr(build, "trainable_weights") and not isinstance(build, type)):
        raise ValueError(
            "`build` must be a function build(input_shape, num_classes, **arguments) that returns "
            f"a model. Received: {build!r}"
        )
    if name in _models and _origin(_models[name].build) != _origin(build):
        raise ValueError(f"There is a model named {name!r} already. Choose another name.")
    _check_recipe({} if recipe is None else recipe, _RECIPE_KEYS + _CASES)
    _models[name] = NamedModel(name, build, copy.deepcopy(recipe or {}), space or {})


def _check_recipe(recipe: object, keys: tuple[str, ...]) -> None:
    if not isinstance(recipe, Mapping) or set(recipe) - set(keys):
        raise ValueError(
            f"`recipe` must be a dict with any of {', '.join(keys)}. Received: {recipe!r}"
        )
    try:
        json.dumps(dict(recipe.get("arguments", {})))
    except TypeError as error:
        raise ValueError(
            f"A run stores its model's default `arguments`, so they must be JSON values ({error}). "
            "Make any other a default of the builder itself."
        ) from None
    for kind in recipe.keys() & _CASES:
        _check_recipe(recipe[kind], _RECIPE_KEYS)


def model_names() -> list[str]:
    """Return the names that are registered, the built-in ones first."""
    return list(_models)


def named_model(name: str) -> NamedModel | None:
    return _models.get(name)


def _origin(build: ModelBuilder) -> tuple[str | None, str | None]:
    """Return a builder's identity, which stays the same when a notebook's cell is run again."""
    return getattr(build, "__module__", None), getattr(build, "__qualname__", None)
