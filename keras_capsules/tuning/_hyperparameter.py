"""One hyperparameter: the values that a user allows, and KerasTuner's form of them."""

import json
from dataclasses import dataclass
from typing import Any

import keras_tuner

_LINEAR = {"absent_weight", "positive_margin", "negative_margin", "margin_start", "margin_end"}
_ZERO_IS_NONE = ("num_shared_matrices", "sharpness")  # KerasTuner's choices cannot hold None
_MOST_LISTED = 32


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass(frozen=True)
class Hyperparameter:
    """`rule` is a tuple for a range, and a list for choices. `kind` is int, float or None."""

    name: str
    rule: list[Any] | tuple[Any, ...]
    kind: Any
    default: Any

    @classmethod
    def checked(cls, name: str, rule: object, default: object) -> "Hyperparameter":
        """From a value, a list or a range. The model's `default` tells what kind it takes."""
        values: list[Any] = list(rule) if isinstance(rule, list | tuple) else [rule]
        if name in _ZERO_IS_NONE:
            values = [0 if value is None else value for value in values]
        numeric = all(map(_is_number, values))
        whole = numeric and all(isinstance(value, int) for value in values)
        kind: Any = type(default) if _is_number(default) else int if whole else float
        if (
            not numeric
            and not isinstance(rule, tuple)
            and (None in values or not _is_number(default))
        ):
            kind = None
        if not values or (kind is int and not whole) or (kind is float and not numeric):
            raise ValueError(
                f"`{name}` takes a {'whole ' * (kind is int)}number, a list of them or a range. "
                f"Received: {rule!r}"
            )
        if not isinstance(rule, tuple):
            return cls(
                name, [v for i, v in enumerate(values) if v not in values[:i]], kind, default
            )
        if len(values) != 2 or values[0] >= values[1]:
            raise ValueError(f"A range for `{name}` must be (low, high). Received: {rule!r}")
        if kind is int and values[1] - values[0] < _MOST_LISTED:
            return cls(name, list(range(values[0], values[1] + 1)), kind, default)
        return cls(name, tuple(values), kind, default)

    def start(self) -> Any:
        """The model's default, or the nearest value that the rule allows."""
        if self.kind is None:
            default = json.loads(json.dumps(self.default, default=str))
            return default if default in self.rule else self.rule[0]
        if not _is_number(self.default):
            return self.rule[0]
        if isinstance(self.rule, tuple):
            return min(max(self.default, self.rule[0]), self.rule[1])
        return min(self.rule, key=lambda value: abs((value or 0) - self.default))

    def declare(self, hp: keras_tuner.HyperParameters) -> None:
        values, start = [self.encode(value) for value in self.rule], self.encode(self.start())
        if isinstance(self.rule, tuple):
            sampling = "linear" if self.name in _LINEAR or values[0] <= 0 else "log"
            make = hp.Int if self.kind is int else hp.Float
            make(self.name, *values, sampling=sampling, default=start)
        elif len(values) > 1:
            hp.Choice(self.name, values, default=start)
        else:
            hp.Fixed(self.name, start)

    def encode(self, value: Any) -> Any:
        return json.dumps(value) if self.kind is None else self.kind(value or 0)

    def decode(self, value: Any) -> Any:
        """The argument for one of KerasTuner's values."""
        if self.kind is None:
            return json.loads(value)
        return None if self.name in _ZERO_IS_NONE and not value else value
