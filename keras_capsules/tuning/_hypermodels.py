"""The three models' search spaces."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import keras_tuner

from keras_capsules.layers._base import MAX_ROUTING_WEIGHTS
from keras_capsules.models._stm import DEFAULT_SHARED_MATRICES
from keras_capsules.training._recipes import LOSS_ARGUMENTS, Recipe, build_model

NO_SHARING = 0  # KerasTuner's choices cannot hold None

# A tuple is a range, and a list holds choices.
_VECTOR_SPACE = {
    "absent_weight": (0.1, 1.0),
    "positive_margin": (0.7, 0.99),
    "negative_margin": (0.01, 0.3),
    "routing_iterations": [1, 2, 3, 4, 5],
    "reconstruction_weight": (1e-5, 1e-2),
}
_LINEAR = {"absent_weight", "positive_margin", "negative_margin", "margin_start", "margin_end"}
_WHOLE = {"routing_iterations", "num_shared_matrices"}
_ORDERED = (("negative_margin", "positive_margin"), ("margin_start", "margin_end"))


class CapsuleHyperModel(keras_tuner.HyperModel):
    _model: ClassVar[str]

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        space: Mapping[str, Any] | None = None,
        recipe: Recipe | None = None,
        multi_label: bool = False,
    ) -> None:
        super().__init__()
        self._recipe = recipe or Recipe(model=self._model)
        if self._recipe.model != self._model:
            raise ValueError(
                f"{type(self).__name__} needs a recipe with model={self._model!r}. "
                f"Received: {self._recipe.model!r}"
            )
        self._task = (input_shape, num_classes)
        self._multi_label = multi_label
        # One shared matrix fits any grid, which the default number may not.
        probe = {"num_shared_matrices": 1} if self._model == "stm" else {}
        default = self._make(
            dataclasses.replace(self._recipe, arguments={**self._recipe.arguments, **probe})
        )
        rate = float(f"{float(default.optimizer.learning_rate):.6g}")
        self._space = {**self._default_space(default), "learning_rate": (rate / 5, rate * 4)}
        self._defaults = {
            name: getattr(default.loss if name in LOSS_ARGUMENTS else default, name, rate)
            for name in self._space
        }
        self._defaults.update(dict.fromkeys(probe, DEFAULT_SHARED_MATRICES))
        # What the recipe sets is not searched, unless `space` says otherwise.
        given = {**self._recipe.arguments, "learning_rate": self._recipe.learning_rate}
        for name in set(self._space) & set(given):
            if name != "learning_rate" or given[name] is not None:
                self._space[name] = [given[name]]
        for name, rule in (space or {}).items():
            self._space[name] = self._checked_rule(name, rule)
        for lower, upper in _ORDERED:
            if lower in self._space and max(self._space[lower]) > min(self._space[upper]):
                raise ValueError(
                    f"`{lower}` may exceed `{upper}` in this space: {self._space[lower]} and "
                    f"{self._space[upper]}. Narrow one of them."
                )
        start = {name: self._start(name) for name in self._space}
        for name in space or {}:  # the constructors know what is valid
            for value in self._space[name]:
                self._make(self._recipe_for({**start, name: value}))

    def _default_space(self, model: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _make(self, recipe: Recipe) -> Any:
        return build_model(recipe, *self._task, multi_label=self._multi_label)

    def _checked_rule(self, name: str, rule: Any) -> Any:
        if name not in self._space:
            raise ValueError(f"The search has no {name!r}. It has: {', '.join(self._space)}.")
        values = list(rule) if isinstance(rule, list | tuple) else [rule]
        kinds = int if name in _WHOLE else int | float
        numeric = [NO_SHARING if v is None and name == "num_shared_matrices" else v for v in values]
        if not values or not all(isinstance(value, kinds) for value in numeric):
            raise ValueError(
                f"`{name}` takes a {'whole ' * (name in _WHOLE)}number, a list of them or a range. "
                f"Received: {rule!r}"
            )
        if not isinstance(rule, tuple):
            return list(dict.fromkeys(numeric))
        if len(rule) != 2 or numeric[0] >= numeric[1]:
            raise ValueError(f"A range for `{name}` must be (low, high). Received: {rule!r}")
        return list(range(numeric[0], numeric[1] + 1)) if name in _WHOLE else rule

    def _start(self, name: str) -> Any:
        """The model's default, or the nearest value that the space allows."""
        rule, default = self._space[name], self._defaults[name] or 0
        if isinstance(rule, tuple):
            return min(max(default, rule[0]), rule[1])
        return min(rule, key=lambda value: abs((value or 0) - default))

    def declare_hyperparameters(self, hp: keras_tuner.HyperParameters) -> None:
        for name, rule in self._space.items():
            kind = int if name in _WHOLE else float
            values, start = [kind(value or 0) for value in rule], kind(self._start(name) or 0)
            if isinstance(rule, tuple):
                sampling = "linear" if name in _LINEAR or values[0] <= 0 else "log"
                hp.Float(name, *values, sampling=sampling, default=start)
            elif len(values) > 1:
                hp.Choice(name, values, default=start)
            else:
                hp.Fixed(name, start)

    def _arguments(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A trial's values as the arguments that they set."""
        chosen = {name: values[name] for name in self._space}
        if chosen.get("num_shared_matrices") == NO_SHARING:
            chosen["num_shared_matrices"] = None
        return chosen

    def _recipe_for(self, values: Mapping[str, Any]) -> Recipe:
        chosen = self._arguments(values)
        rate = chosen.pop("learning_rate")
        arguments = {**self._recipe.arguments, **chosen}
        return dataclasses.replace(self._recipe, arguments=arguments, learning_rate=rate)

    def build(self, hp: keras_tuner.HyperParameters) -> Any:
        """The compiled model for one trial."""
        self.declare_hyperparameters(hp)
        return self._make(self._recipe_for(hp.values))


class CapsNetHyperModel(CapsuleHyperModel):
    """Searches `CapsNet`'s margins, routing iterations, reconstruction weight and learning rate.

    Args:
        input_shape, num_classes, multi_label: As for the model.
        space: Changes to the space, by name: a value fixes it, a list gives choices, and a tuple
            `(low, high)` gives a range.
        recipe: The other settings. By default, the compact stem.
    """

    _model = "capsnet"

    def _default_space(self, model: Any) -> dict[str, Any]:
        return dict(_VECTOR_SPACE)


class STMHyperModel(CapsuleHyperModel):
    """As `CapsNetHyperModel`, and also `STMCapsNet`'s shared matrices and L2 weight.

    In KerasTuner's own records, a `num_shared_matrices` of 0 stands for no sharing.
    """

    _model = "stm"

    def _default_space(self, model: Any) -> dict[str, Any]:
        *grid, types, dim = model.get_layer("primary_capsules").output.shape[1:]
        counts = [n for n in (1, 2, 3, 5, 8, 12, 16) if n <= math.prod(grid)]
        if (
            math.prod((*grid, types, dim, model.num_classes, model.class_dim))
            <= MAX_ROUTING_WEIGHTS
        ):
            counts.insert(0, NO_SHARING)
        return {"num_shared_matrices": counts, **_VECTOR_SPACE, "l2_weight": (1e-7, 1e-3)}


class MatrixHyperModel(CapsuleHyperModel):
    """Searches `MatrixCapsNet`'s λ, E-step temperature, spread margins and learning rate.

    It takes the arguments of `CapsNetHyperModel`.
    """

    _model = "matrix"

    def _default_space(self, model: Any) -> dict[str, Any]:
        if isinstance(model.inverse_temperature, Sequence):
            raise ValueError("To be searched, `inverse_temperature` must be one number.")
        return {
            "inverse_temperature": (0.25, 4.0),
            "temperature": (2.0, 64.0),
            "margin_start": (0.05, 0.5),
            "margin_end": (0.5, 1.0),
        }


HYPERMODELS = {cls._model: cls for cls in (CapsNetHyperModel, STMHyperModel, MatrixHyperModel)}
