"""The settings of a run: its recipe with every default filled in. The run stores them."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any, Self

from keras_capsules import _migrate
from keras_capsules.data import ImageData
from keras_capsules.models import NamedModel, named_model
from keras_capsules.training import _defaults
from keras_capsules.training._recipe import Recipe


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The settings that build and compile the model. `Recipe` explains the fields.

    None never means "decide later". Here it is the model's own learning rate, no backbone, or the
    backbone's own size.

    Attributes:
        model_defaults: The named model's default arguments, and perhaps its `learning_rate`, for
            this kind of sample. They are kept apart from what the user chose, so that a search
            may vary them, and another model may take the same recipe.
    """

    model: str
    arguments: Mapping[str, Any]
    model_defaults: Mapping[str, Any]
    learning_rate: float | None
    muon: bool
    precision: str
    sample_kind: str
    timed: bool
    backbone: str | None
    backbone_size: int | None

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls)})

    @property
    def model_arguments(self) -> dict[str, Any]:
        defaults = {k: v for k, v in self.model_defaults.items() if k != "learning_rate"}
        return {**defaults, **self.arguments}

    @property
    def peak_rate(self) -> float | None:
        return self.learning_rate or self.model_defaults.get("learning_rate")

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with these arguments of the model, and perhaps its `learning_rate`."""
        arguments = {**self.arguments, **values}
        rate = arguments.pop("learning_rate", self.learning_rate)
        return dataclasses.replace(self, arguments=arguments, learning_rate=rate)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    """The settings of a whole run. None means no early stopping, no folds, and so on."""

    epochs: int
    passes: int
    batch_size: int
    augment: tuple[str, ...]
    class_weights: bool
    patience: int | None
    seed: int
    monitor: str
    folds: int | None
    fold_seed: int | None
    seeds: int | None
    sensitivity: float | None
    positive_class: str | None
    frozen_epochs: int | None
    fine_tuning_rate: float | None

    @classmethod
    def stored_in(cls, content: Mapping[str, Any], sample_kind: str = "image") -> Self:
        """Read a run's or a search's JSON content. `sample_kind` is for a file that lacks it."""
        try:
            fields = _migrate.settings(content["settings"], sample_kind)
            if "model_defaults" not in fields:
                fields["model_defaults"] = _current_model_defaults(fields)
            return cls(**{**fields, "augment": tuple(fields["augment"])})
        except (TypeError, KeyError) as error:
            raise ValueError(
                f"The stored settings are incomplete or damaged ({error!r}). Restore the run's "
                "or the search's JSON files, or start a new run."
            ) from None

    @property
    def is_study(self) -> bool:
        return bool(self.folds or self.seeds)

    def as_json(self) -> dict[str, Any]:
        return _as_json(vars(self))

    def as_recipe_fields(self) -> dict[str, Any]:
        """Return the fields of a recipe that repeats this run, even if defaults have changed."""
        fields = self.as_json()
        now, then = _as_json(_current_model_defaults(fields)), fields.pop("model_defaults")
        del fields["sample_kind"]
        changed = {name: value for name, value in then.items() if (name, value) not in now.items()}
        rate = changed.pop("learning_rate", None)
        fields["model_defaults"] = {name: changed.pop(name) for name in now if name in changed}
        arguments = {**changed, **fields["arguments"]}
        return {**fields, "arguments": arguments, "learning_rate": self.learning_rate or rate}

    def differences(self, other: Self) -> dict[str, tuple[Any, Any]]:
        """Return this value and the other's, for each setting in which the runs would differ."""
        first, second = self._in_effect(), other._in_effect()
        return {name: (first[name], second[name]) for name in first if first[name] != second[name]}

    def _in_effect(self) -> dict[str, Any]:
        merged = {"arguments": self.model_arguments, "learning_rate": self.peak_rate}
        return _as_json({**vars(self), **merged, "model_defaults": None, "sample_kind": None})

    def steps_per_epoch(self, samples: int) -> int:
        return math.ceil(samples / self.batch_size) * self.passes

    def with_epochs(self, epochs: int) -> Self:
        """Return a copy of another length. A run that fine-tunes still does, if there is room."""
        frozen = self.frozen_epochs
        if frozen == self.epochs:
            frozen = epochs
        elif frozen is not None and frozen >= epochs:
            frozen = math.ceil(epochs / 2)
        augment = () if frozen == epochs else self.augment
        return dataclasses.replace(self, epochs=epochs, frozen_epochs=frozen, augment=augment)


def complete_settings(
    recipe: Recipe, builder: NamedModel, data: ImageData, stored: Settings | None = None
) -> Settings:
    """Fill in the recipe's defaults. `stored` are the settings of a run that is resumed."""
    return Settings.from_fields(_defaults.decide_for_run(recipe, builder, data, stored))


def complete_model_settings(
    recipe: Recipe, builder: NamedModel, kind: str, timed: bool
) -> ModelSettings:
    """Fill in the defaults that need no data, for a `kind` of sample such as `"image"`."""
    return ModelSettings.from_fields(_defaults.decide_for_model(recipe, builder, kind, timed))


def _current_model_defaults(fields: Mapping[str, Any]) -> dict[str, Any]:
    builder = named_model(fields["model"])
    return _defaults.registered_defaults(builder, fields)["model_defaults"] if builder else {}


def _as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(values)))
