"""The settings that a search varies, and the model at each point."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Generic, TypeVar

import keras
import keras_tuner

from keras_capsules import _checks, _config
from keras_capsules.losses import MarginLoss
from keras_capsules.models import CapsuleClassifier, NamedModel, SearchRanges, inner_optimizer
from keras_capsules.task import Task
from keras_capsules.training import ModelSettings, build_model, check_argument_names
from keras_capsules.tuning._hyperparameter import Hyperparameter

S = TypeVar("S", bound=ModelSettings)

_RATE = "learning_rate"
_ORDERED = (("negative_margin", "positive_margin"), ("margin_start", "margin_end"))


class SearchSpace(Generic[S]):
    """The learning rate, the model's registered space, and the user's `changes`.

    `only` names what a stored search varied. It keeps to that, if more is registered today.
    """

    def __init__(
        self,
        settings: S,
        builder: NamedModel,
        task: Task,
        changes: SearchRanges,
        only: Collection[str] | None = None,
    ) -> None:
        self.settings, self.builder, self._task = settings, builder, task
        self.parameters = self._hyperparameters(changes, only)
        optimizer = self.first_model().optimizer
        rate = float(f"{float(inner_optimizer(optimizer).learning_rate):.6g}")
        usual = (rate / 5, rate * 4) if settings.learning_rate is None else [settings.learning_rate]
        self.parameters[_RATE] = Hyperparameter.checked(_RATE, changes.get(_RATE, usual), rate)
        for name in changes:  # the constructors know what is valid
            for value in self.parameters[name].rule:
                self.first_model(**{name: value})

    def _hyperparameters(
        self, changes: SearchRanges, only: Collection[str] | None
    ) -> dict[str, Hyperparameter]:
        """A registered one that the recipe states is fixed at that value."""
        registered, fixed = self.builder.space, self.settings.arguments
        if callable(registered):
            registered = registered(lambda **given: self.model(self.settings.with_values(given)))
        registered = {k: rule for k, rule in registered.items() if only is None or k in only}
        try:
            check_argument_names(self.builder, set(changes) - {_RATE})
        except ValueError as error:
            unknown = str(error).partition("no setting ")[2]
            raise ValueError(f"The search has no {unknown}") from None

        found = {}
        for name, rule in {**registered, **changes}.items():
            if name == _RATE:
                continue
            if name in fixed and name not in changes:
                if isinstance(fixed[name], list | tuple) and isinstance(rule, tuple):
                    raise ValueError(f"To be searched, `{name}` must be one number.")
                usual = Hyperparameter.checked(name, [fixed[name]], self._default_of(name))
                found[name] = dataclasses.replace(usual, rule=[fixed[name]])
            else:
                found[name] = Hyperparameter.checked(
                    name, self._as_choices(name, rule), self._default_of(name)
                )
        for lower, upper in _ORDERED:
            if {lower, upper} <= found.keys() and max(found[lower].rule) > min(found[upper].rule):
                raise ValueError(
                    f"`{lower}` may exceed `{upper}` in this space: {found[lower].rule} and "
                    f"{found[upper].rule}. Narrow one of them."
                )
        return found

    def _as_choices(self, name: str, rule: object) -> object:
        """A switch has no range."""
        parameter = _config.named_parameters(self.builder.build).get(name)
        if parameter is None or not _config.is_flag(parameter):
            return rule
        values = rule if isinstance(rule, list | tuple) else [rule]
        return [None if value is None else _checks.boolean(name, value) for value in values]

    def _default_of(self, name: str) -> object:
        """The value of a setting where the search leaves it alone, as far as that is known."""
        sources = (CapsuleClassifier, MarginLoss, self.builder.build)
        defaults = {
            key: parameter.default
            for source in sources
            for key, parameter in _config.named_parameters(source).items()
            if parameter.default is not parameter.empty
        }
        usual = {**defaults, **self.settings.model_defaults}.get(name)
        value = self.settings.arguments.get(name, usual)
        if isinstance(usual, float) and isinstance(value, int):
            return float(value)
        return usual if value is None else value

    def declare(self, hp: keras_tuner.HyperParameters) -> None:
        for parameter in self.parameters.values():
            parameter.declare(hp)

    def decoded(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A trial's values, as KerasTuner holds them, as the arguments that they set."""
        return {name: p.decode(values[name]) for name, p in self.parameters.items()}

    def settings_at(self, values: Mapping[str, Any]) -> S:
        return self.settings.with_values(self.decoded(values))

    def model(self, settings: ModelSettings) -> keras.Model:
        return build_model(settings, self.builder, self._task)

    def first_model(self, **instead: object) -> keras.Model:
        """That of the first trial, which has the default setting."""
        values = {k: p.encode(instead.get(k, p.start())) for k, p in self.parameters.items()}
        return self.model(self.settings_at(values))
