"""Any model's search space, as a KerasTuner hypermodel."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import keras_tuner

from keras_capsules import _checks, _config
from keras_capsules._samples import EIGHT_BITS
from keras_capsules.losses import MarginLoss
from keras_capsules.models import CapsuleClassifier, _compiling
from keras_capsules.models._task import Task, numbered
from keras_capsules.training._building import build_model
from keras_capsules.training._choosing import choose
from keras_capsules.training._defaults import check_backbone
from keras_capsules.training._recipes import Recipe, check_settings
from keras_capsules.training._starting import as_builder
from keras_capsules.tuning._space import Hyperparameter

_RATE = "learning_rate"
_ORDERED = (("negative_margin", "positive_margin"), ("margin_start", "margin_end"))


class CapsuleHyperModel(keras_tuner.HyperModel):
    """Searches a model's learning rate, its registered space, and what `space` adds.

    Args:
        input_shape, num_classes, multi_label: As for the model.
        model: As in `search`. By default the recipe's.
        space: Changes to the space, by the name of any setting of the model: a value fixes it, a
            list gives choices, and a tuple `(low, high)` gives a range. In KerasTuner's own
            records, choices that are not numbers appear as JSON.
        recipe: The other settings.
        pixel_range: The data's, if its values are not 8-bit pixels.
    """

    _model: ClassVar[str | None] = None

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        model: Any = None,
        space: Mapping[str, Any] | None = None,
        recipe: Recipe | None = None,
        multi_label: bool = False,
        pixel_range: tuple[float, float] | None = None,
    ) -> None:
        super().__init__()
        recipe = recipe or (Recipe(model=self._model) if self._model else Recipe())
        self._recipe, self._entry = choose(recipe, as_builder(model, input_shape))
        shape = _checks.wholes("input_shape", input_shape)
        self._entry = self._entry.as_of(recipe.defaults).for_shape(
            shape, backbone=recipe.backbone is not None, timed=recipe.timed
        )
        check_backbone(self._recipe, self._entry)
        if self._model not in (None, self._recipe.model):
            raise ValueError(
                f"{type(self).__name__} needs a recipe with model={self._model!r}. "
                f"Received: {self._recipe.model!r}"
            )
        check_settings(self._entry, self._recipe.arguments)
        classes = numbered(_checks.whole("num_classes", num_classes, minimum=2))
        self._task = Task(
            tuple(input_shape), classes, pixel_range or EIGHT_BITS, multi_label, bool(pixel_range)
        )

        space = dict(space or {})
        self._parameters = self._settings(space)
        optimizer = self._make(self._recipe_at(self._start())).optimizer
        rate = float(f"{float(_compiling.unwrapped(optimizer).learning_rate):.6g}")
        usual = (rate / 5, rate * 4) if recipe.learning_rate is None else [recipe.learning_rate]
        self._parameters[_RATE] = Hyperparameter.checked(_RATE, space.get(_RATE, usual), rate)
        for name in space:  # the constructors know what is valid
            for value in self._parameters[name].rule:
                self._make(self._recipe_at({**self._start(), name: value}))

    def _settings(self, space: Mapping[str, Any]) -> dict[str, Hyperparameter]:
        """The registered space, less what the recipe sets, and then the user's changes."""
        registered, fixed = self._entry.space, self._recipe.arguments
        if callable(registered):
            registered = registered(lambda **arguments: self._make(self._with(arguments)))
        try:
            check_settings(self._entry, set(space) - {_RATE})
        except ValueError as error:
            unknown = str(error).partition("no setting ")[2]
            raise ValueError(f"The search has no {unknown}") from None

        found = {}
        for name, rule in {**registered, **space}.items():
            if name == _RATE:
                continue
            if name in fixed and name not in space:
                if isinstance(fixed[name], list | tuple) and isinstance(rule, tuple):
                    raise ValueError(f"To be searched, `{name}` must be one number.")
                usual = Hyperparameter.checked(name, [fixed[name]], self._default_of(name))
                found[name] = dataclasses.replace(usual, rule=[fixed[name]])
            else:
                found[name] = Hyperparameter.checked(
                    name, self._flags(name, rule), self._default_of(name)
                )
        for lower, upper in _ORDERED:
            if {lower, upper} <= found.keys() and max(found[lower].rule) > min(found[upper].rule):
                raise ValueError(
                    f"`{lower}` may exceed `{upper}` in this space: {found[lower].rule} and "
                    f"{found[upper].rule}. Narrow one of them."
                )
        return found

    def _flags(self, name: str, rule: Any) -> Any:
        """A switch's choices, with words such as "no" as what they say."""
        parameter = _config.named_parameters(self._entry.build).get(name)
        if parameter is None or not _config.is_flag(parameter):
            return rule
        values = rule if isinstance(rule, list | tuple) else [rule]
        return [None if value is None else _checks.flag(name, value) for value in values]

    def _default_of(self, name: str) -> Any:
        """The value of a setting where the search leaves it alone, as far as that is known."""
        sources = (CapsuleClassifier, MarginLoss, self._entry.build)
        defaults = {
            key: parameter.default
            for source in sources
            for key, parameter in _config.named_parameters(source).items()
            if parameter.default is not parameter.empty
        }
        usual = {**defaults, **self._entry.recipe.get("arguments", {})}.get(name)
        value = self._recipe.arguments.get(name, usual)
        if isinstance(usual, float) and isinstance(value, int):
            return float(value)
        return usual if value is None else value

    @property
    def _space(self) -> dict[str, Any]:
        return {name: parameter.rule for name, parameter in self._parameters.items()}

    def _start(self) -> dict[str, Any]:
        return {name: parameter.start() for name, parameter in self._parameters.items()}

    def _with(self, arguments: Mapping[str, Any]) -> Recipe:
        arguments = {**self._recipe.arguments, **arguments}
        rate = arguments.pop(_RATE, self._recipe.learning_rate)
        return dataclasses.replace(self._recipe, arguments=arguments, learning_rate=rate)

    def _recipe_at(self, point: Mapping[str, Any]) -> Recipe:
        """For values as the rules hold them."""
        return self._with({k: p.decode(p.encode(point[k])) for k, p in self._parameters.items()})

    def _arguments(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A trial's values as the arguments that they set."""
        return {name: p.decode(values[name]) for name, p in self._parameters.items()}

    def _recipe_for(self, values: Mapping[str, Any]) -> Recipe:
        return self._with(self._arguments(values))

    def _make(self, recipe: Recipe) -> Any:
        return build_model(recipe, self._entry, self._task)

    def _default_model(self, task: Task) -> Any:
        return build_model(self._recipe_at(self._start()), self._entry, task)

    def declare_hyperparameters(self, hp: keras_tuner.HyperParameters) -> None:
        for parameter in self._parameters.values():
            parameter.declare(hp)

    def build(self, hp: keras_tuner.HyperParameters) -> Any:
        """The compiled model for one trial."""
        self.declare_hyperparameters(hp)
        return self._make(self._recipe_for(hp.values))


class CapsNetHyperModel(CapsuleHyperModel):
    """Searches `CapsNet`'s margins, routing iterations, reconstruction weight and learning rate.

    It also searches the sharpness, for which 0 stands for None in KerasTuner's own records. It
    takes the arguments of `CapsuleHyperModel`, and defaults to the compact stem.
    """

    _model = "capsnet"


class STMHyperModel(CapsuleHyperModel):
    """As `CapsNetHyperModel`, and also `STMCapsNet`'s shared matrices and L2 weight.

    In KerasTuner's own records, a `num_shared_matrices` of 0 stands for no sharing.
    """

    _model = "stm"


class MatrixHyperModel(CapsuleHyperModel):
    """Searches `MatrixCapsNet`'s λ, E-step temperature, spread margins and learning rate.

    It takes the arguments of `CapsuleHyperModel`.
    """

    _model = "matrix"
