"""The hyperparameters that a search varies, and the model at each point of their space."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any, Generic, Self, TypeVar

import keras
import keras_tuner

from keras_capsules import _checks, _config
from keras_capsules.losses import MarginLoss
from keras_capsules.models import CapsuleClassifier, NamedModel, SearchRanges, inner_optimizer
from keras_capsules.task import Task
from keras_capsules.training import ModelSettings, build_model, check_argument_names

S = TypeVar("S", bound=ModelSettings)

_RATE = "learning_rate"
_ORDERED = (("negative_margin", "positive_margin"), ("margin_start", "margin_end"))
_LINEAR = {"absent_weight", "positive_margin", "negative_margin", "margin_start", "margin_end"}
_ZERO_IS_NONE = ("num_shared_matrices", "sharpness")  # KerasTuner's choices cannot hold None
_MOST_LISTED = 32  # a shorter range of integers becomes a list of choices


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclasses.dataclass(frozen=True)
class Hyperparameter:
    """One hyperparameter, and KerasTuner's form of its values.

    Attributes:
        allowed: A tuple for a range, or a list of choices.
        kind: int or float, or None for other values, which KerasTuner holds as JSON.
    """

    name: str
    allowed: list[Any] | tuple[Any, ...]
    kind: Any
    default: Any

    @classmethod
    def parse(cls, name: str, allowed: object, default: object) -> Self:
        """Make one from a value, a list or a range. The model's `default` decides the kind."""
        values: list[Any] = list(allowed) if isinstance(allowed, list | tuple) else [allowed]
        if name in _ZERO_IS_NONE:
            values = [0 if value is None else value for value in values]
        numeric = all(map(_is_number, values))
        whole = numeric and all(isinstance(value, int) for value in values)
        kind: Any = type(default) if _is_number(default) else int if whole else float
        is_range = isinstance(allowed, tuple)
        if not (numeric or is_range) and (None in values or not _is_number(default)):
            kind = None
        if not values or (kind is int and not whole) or (kind is float and not numeric):
            raise ValueError(
                f"`{name}` takes a {'whole ' * (kind is int)}number, a list of them or a range. "
                f"Received: {allowed!r}"
            )
        if not is_range:
            distinct = [value for i, value in enumerate(values) if value not in values[:i]]
            return cls(name, distinct, kind, default)
        if len(values) != 2 or values[0] >= values[1]:
            raise ValueError(f"A range for `{name}` must be (low, high). Received: {allowed!r}")
        if kind is int and values[1] - values[0] < _MOST_LISTED:
            return cls(name, list(range(values[0], values[1] + 1)), kind, default)
        return cls(name, tuple(values), kind, default)

    def first_value(self) -> Any:
        """Return the first trial's value: the model's default, or the nearest allowed value."""
        if self.kind is None:
            default = json.loads(json.dumps(self.default, default=str))
            return default if default in self.allowed else self.allowed[0]
        if not _is_number(self.default):
            return self.allowed[0]
        if isinstance(self.allowed, tuple):
            return min(max(self.default, self.allowed[0]), self.allowed[1])
        return min(self.allowed, key=lambda value: abs((value or 0) - self.default))

    def declare(self, hp: keras_tuner.HyperParameters) -> None:
        values, first = list(map(self.encode, self.allowed)), self.encode(self.first_value())
        if isinstance(self.allowed, tuple):
            sampling = "linear" if self.name in _LINEAR or values[0] <= 0 else "log"
            make = hp.Int if self.kind is int else hp.Float
            make(self.name, *values, sampling=sampling, default=first)
        elif len(values) > 1:
            hp.Choice(self.name, values, default=first)
        else:
            hp.Fixed(self.name, first)

    def encode(self, value: Any) -> Any:
        return json.dumps(value) if self.kind is None else self.kind(value or 0)

    def decode(self, value: Any) -> Any:
        """Return the model's argument for one of KerasTuner's values."""
        if self.kind is None:
            return json.loads(value)
        return None if self.name in _ZERO_IS_NONE and not value else value


class SearchSpace(Generic[S]):
    """A search varies the learning rate, the model's registered space, and the user's `changes`.

    `only` names what a stored search varied. It varies no more, even if more is registered now.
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
        rates = (rate / 5, rate * 4) if settings.learning_rate is None else [settings.learning_rate]
        self.parameters[_RATE] = Hyperparameter.parse(_RATE, changes.get(_RATE, rates), rate)
        for name in changes:  # the constructors know what is valid
            for value in self.parameters[name].allowed:
                self.first_model(**{name: value})

    def _hyperparameters(
        self, changes: SearchRanges, only: Collection[str] | None
    ) -> dict[str, Hyperparameter]:
        """Return all but the learning rate. A registered one that the recipe sets is fixed."""
        registered, fixed = self.builder.space, self.settings.arguments
        if callable(registered):
            registered = registered(
                lambda **given: self.build_model(self.settings.with_values(given))
            )
        registered = {k: allowed for k, allowed in registered.items() if only is None or k in only}
        try:
            check_argument_names(self.builder, set(changes) - {_RATE})
        except ValueError as error:
            unknown = str(error).partition("no setting ")[2]
            raise ValueError(f"The search has no {unknown}") from None

        space = {}
        for name, allowed in {**registered, **changes}.items():
            if name == _RATE:
                continue
            default = self._default_of(name)
            if name in fixed and name not in changes:
                if isinstance(fixed[name], list | tuple) and isinstance(allowed, tuple):
                    raise ValueError(f"To be searched, `{name}` must be one number.")
                parameter = Hyperparameter.parse(name, [fixed[name]], default)
                space[name] = dataclasses.replace(parameter, allowed=[fixed[name]])
            else:
                space[name] = Hyperparameter.parse(name, self._as_choices(name, allowed), default)
        for pair in _ORDERED:
            lower, upper = map(space.get, pair)
            if lower and upper and max(lower.allowed) > min(upper.allowed):
                raise ValueError(
                    f"`{lower.name}` may exceed `{upper.name}` in this space: {lower.allowed} and "
                    f"{upper.allowed}. Narrow one of them."
                )
        return space

    def _as_choices(self, name: str, allowed: object) -> object:
        """Turn the values of a boolean argument into choices, as it has no range."""
        parameter = _config.named_parameters(self.builder.build).get(name)
        if parameter is None or not _config.is_flag(parameter):
            return allowed
        values = allowed if isinstance(allowed, list | tuple) else [allowed]
        return [None if value is None else _checks.boolean(name, value) for value in values]

    def _default_of(self, name: str) -> object:
        """Return the value that a setting has without a search, as far as that is known."""
        sources = (CapsuleClassifier, MarginLoss, self.builder.build)
        defaults = {
            key: parameter.default
            for source in sources
            for key, parameter in _config.named_parameters(source).items()
            if parameter.default is not parameter.empty
        }
        default = {**defaults, **self.settings.model_defaults}.get(name)
        value = self.settings.arguments.get(name, default)
        if isinstance(default, float) and isinstance(value, int):
            return float(value)
        return default if value is None else value

    def declare(self, hp: keras_tuner.HyperParameters) -> None:
        for parameter in self.parameters.values():
            parameter.declare(hp)

    def decode(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments for a trial's values, which are as KerasTuner holds them."""
        return {name: p.decode(values[name]) for name, p in self.parameters.items()}

    def settings_at(self, values: Mapping[str, Any]) -> S:
        return self.settings.with_values(self.decode(values))

    def build_model(self, settings: ModelSettings) -> keras.Model:
        return build_model(settings, self.builder, self._task)

    def first_model(self, **overrides: object) -> keras.Model:
        """Build the model of the first trial, which has the defaults, apart from `overrides`."""
        values = {
            k: p.encode(overrides.get(k, p.first_value())) for k, p in self.parameters.items()
        }
        return self.build_model(self.settings_at(values))
