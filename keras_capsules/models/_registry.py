"""The named models: what `--model` and `Recipe(model=...)` can stand for."""

import copy
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from keras_capsules import _config, layers
from keras_capsules._samples import kind_of
from keras_capsules.layers._routed import MAX_ROUTING_WEIGHTS
from keras_capsules.models._capsnet import CapsNet
from keras_capsules.models._cnn import plain_cnn
from keras_capsules.models._efficient import EfficientCapsNet
from keras_capsules.models._inverted import InvertedCapsNet
from keras_capsules.models._matrix import MatrixCapsNet
from keras_capsules.models._stm import STMCapsNet
from keras_capsules.models._variational import VariationalCapsNet

UNNAMED = "custom"  # what a run records of a model that was handed to it

_RECIPE_KEYS = ("arguments", "augment", "batch_size", "epochs", "learning_rate", "patience")
DEFAULTS = 2
"""The present edition of the built-in models' default arguments and spaces. 0.1 had the first."""
_SINCE = {"sharpness": 2}
_KINDS = ("signal", "timed", "volume", "backbone")


@dataclass(frozen=True)
class NamedModel:
    name: str
    build: Callable[..., Any]
    recipe: Mapping[str, Any] = field(default_factory=dict)
    space: Any = field(default_factory=dict)
    absent: bool = False  # a stored run's own builder, which was not imported

    def as_of(self, edition: int | None) -> "NamedModel":
        """Without the default arguments and searched settings that came after that edition."""
        if not _config.is_ours(self.build):
            return self

        def earlier(settings: Mapping[str, Any]) -> dict[str, Any]:
            return {k: v for k, v in settings.items() if _SINCE.get(k, 1) <= (edition or DEFAULTS)}

        def pruned(recipe: Mapping[str, Any]) -> dict[str, Any]:
            kinds = {kind: pruned(recipe[kind]) for kind in recipe.keys() & _KINDS}
            return {**recipe, **kinds, "arguments": earlier(recipe.get("arguments", {}))}

        def space(build: Callable[..., Any]) -> dict[str, Any]:
            return earlier(self.space(build) if callable(self.space) else self.space)

        return replace(self, recipe=pruned(self.recipe), space=space)

    def for_shape(
        self, shape: Sequence[int], *, backbone: bool = False, timed: bool | None = False
    ) -> "NamedModel":
        """With the defaults for this kind of sample, or for a backbone, over the general ones."""
        kind = kind_of(shape)
        kinds = ["timed"] * bool(timed and kind == "signal") + [kind] + ["backbone"] * backbone
        own: Mapping[str, Any] = next(filter(None, map(self.recipe.get, kinds)), {})
        arguments = {**self.recipe.get("arguments", {}), **own.get("arguments", {})}
        general = {key: value for key, value in self.recipe.items() if key not in _KINDS}
        return replace(self, recipe={**general, **own, "arguments": arguments})


_models: dict[str, NamedModel] = {}


def register_model(
    name: str,
    build: Callable[..., Any],
    *,
    recipe: Mapping[str, Any] | None = None,
    space: Mapping[str, Any] | Callable[..., Mapping[str, Any]] | None = None,
) -> None:
    """Give a model a name, under which the commands, recipes and searches take it.

    Args:
        name: Letters, digits, `-` and `_`. Only the same function may register it again.
        build: `build(input_shape, num_classes, **arguments)` returns a `CapsuleClassifier` or a
            plain Keras classifier. It also gets `class_names`, `multi_label` and `standardize`
            from the data, `pixel_range` where that is not 8-bit, and a recipe's backbone as
            `stem`, if it names them.
        recipe: Its defaults for any of a `Recipe`'s `arguments`, `augment`, `batch_size`,
            `epochs`, `learning_rate` and `patience`. Under `"signal"` and `"volume"`, a dict of
            those that differ for such samples; under `"backbone"`, for images with a backbone;
            under `"timed"`, for signals whose timing tells their class.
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
    _check_recipe({} if recipe is None else recipe, _RECIPE_KEYS + _KINDS)
    _models[name] = NamedModel(name, build, copy.deepcopy(recipe or {}), space or {})


def _check_recipe(recipe: Any, keys: tuple[str, ...]) -> None:
    if not isinstance(recipe, Mapping) or set(recipe) - set(keys):
        raise ValueError(
            f"`recipe` must be a dict with any of {', '.join(keys)}. Received: {recipe!r}"
        )
    for kind in recipe.keys() & _KINDS:
        _check_recipe(recipe[kind], _RECIPE_KEYS)


def model_names() -> list[str]:
    """The names that are registered, the built-in ones first."""
    return list(_models)


def named_model(name: str) -> NamedModel | None:
    return _models.get(name)


def _origin(build: Any) -> tuple[Any, ...]:
    """Stays the same when a notebook's cell is run again."""
    return getattr(build, "__module__", None), getattr(build, "__qualname__", None)


# A tuple is a range, and a list holds choices.
_MARGINS = {
    "absent_weight": (0.1, 1.0),
    "positive_margin": (0.7, 0.99),
    "negative_margin": (0.01, 0.3),
}
_VECTOR_SPACE = {
    **_MARGINS,
    "routing_iterations": [1, 2, 3, 4, 5],
    "reconstruction_weight": (1e-5, 1e-2),
    "sharpness": [None, 0.25, 0.5, 1.0, 2.0],
}


def _stm_space(build: Callable[..., Any]) -> dict[str, Any]:
    model = build(num_shared_matrices=1)  # one fits any grid, which the default number may not
    (head,) = (layer for layer in model.layers if isinstance(layer, layers.SharedCapsule))
    *grid, types, dim = head.input.shape[1:]
    counts: list[int | None] = [n for n in (1, 2, 3, 5, 8, 12, 16) if n <= math.prod(grid)]
    if math.prod((*grid, types, dim, *head.output.shape[1:])) <= MAX_ROUTING_WEIGHTS:
        counts.insert(0, None)
    return {"num_shared_matrices": counts, **_VECTOR_SPACE, "l2_weight": (1e-7, 1e-3)}


_MATRIX_SPACE = {
    "inverse_temperature": (0.25, 4.0),
    "temperature": (2.0, 64.0),
    "margin_start": (0.05, 0.5),
    "margin_end": (0.5, 1.0),
}
_PUBLISHED = {"arguments": {"sharpness": None}}
_COMPACT = {
    "arguments": {"stem": "compact", "sharpness": 1.0},
    **dict.fromkeys(_KINDS, _PUBLISHED),  # the sharpness was chosen on small images
}
# An event counts wherever it comes.
_ONE_REGION = {"arguments": {"num_shared_matrices": 1, "sharpness": None}}
_NO_REGIONS = {"arguments": {"num_shared_matrices": None, "sharpness": None}}
_FEW_TYPES = {"arguments": {"capsule_types": (8, 8, 8)}, "batch_size": 16, "learning_rate": 1e-2}

register_model("capsnet", CapsNet, recipe=_COMPACT, space=_VECTOR_SPACE)
register_model(
    "stm",
    STMCapsNet,
    recipe={**_COMPACT, "signal": _ONE_REGION, "timed": _NO_REGIONS},
    space=_stm_space,
)
register_model(
    "matrix",
    MatrixCapsNet,
    recipe={"batch_size": 32, "signal": _FEW_TYPES, "volume": _FEW_TYPES},
    space=_MATRIX_SPACE,
)
register_model(
    "cnn",
    plain_cnn,
    recipe={"learning_rate": 1e-2, "timed": {"arguments": {"average_over_time": False}}},
    space={"dropout": (0.0, 0.5), "l2_weight": (1e-6, 3e-3)},
)
register_model(
    "efficient",
    EfficientCapsNet,
    space={**_MARGINS, "reconstruction_weight": (1e-5, 1e-2)},
)
register_model(
    "inverted",
    InvertedCapsNet,
    recipe={"arguments": {"stem": "compact", "capsule_types": (16, 16, 16)}},
    space={"routing_iterations": [1, 2, 3, 4]},
)
register_model(
    "variational",
    VariationalCapsNet,
    recipe={
        "arguments": {"capsule_types": (8, 8, 8)},
        "batch_size": 32,
        "signal": {"arguments": {"conv_filters": 32}},
        "volume": {"arguments": {"conv_filters": 32}},
    },
    space={"routing_iterations": [1, 2, 3, 4]},
)
