"""A completed recipe: all that a run stores, and all that it reads."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Self

from keras_capsules import _migrate
from keras_capsules.models import SMALL_STEMS, NamedModel, named_model


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """What it takes to build and compile the model. The fields are those of `Recipe`.

    None never means "decide later". Here it is the model's own rate, no backbone, or the
    backbone's own size.

    Attributes:
        model_defaults: The named model's default arguments, and perhaps its `learning_rate`, for
            this kind of sample. They are kept apart from what the user stated, so that a search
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

    @property
    def model_arguments(self) -> dict[str, Any]:
        defaults = {k: v for k, v in self.model_defaults.items() if k != "learning_rate"}
        return {**defaults, **self.arguments}

    @property
    def peak_rate(self) -> float | None:
        return self.learning_rate or self.model_defaults.get("learning_rate")

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """With these arguments of the model, and perhaps its `learning_rate`."""
        arguments = {**self.arguments, **values}
        rate = arguments.pop("learning_rate", self.learning_rate)
        return dataclasses.replace(self, arguments=arguments, learning_rate=rate)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    """Those of a whole run. None is no early stopping, no folds, no threshold, and so on."""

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
        """From a run's or a search's JSON file. `sample_kind` is for one that states none."""
        try:
            fields = _migrate.settings(content["settings"], sample_kind)
            if "model_defaults" not in fields:
                fields["model_defaults"] = _defaults_today(fields)
            return cls(**{**fields, "augment": tuple(fields["augment"])})
        except (TypeError, KeyError) as error:
            raise ValueError(
                f"The stored settings are incomplete or damaged ({error!r}). Restore the run's "
                "or the search's JSON files, or start anew."
            ) from None

    @property
    def is_study(self) -> bool:
        return bool(self.folds or self.seeds)

    def as_json(self) -> dict[str, Any]:
        return _as_json(vars(self))

    def as_recipe_fields(self) -> dict[str, Any]:
        """Those of a recipe that repeats this run. It states the defaults that have changed."""
        fields = self.as_json()
        now, then = _as_json(_defaults_today(fields)), fields.pop("model_defaults")
        del fields["sample_kind"]
        changed = {name: value for name, value in then.items() if (name, value) not in now.items()}
        rate = changed.pop("learning_rate", None)
        arguments = {**changed, **fields["arguments"]}
        return {**fields, "arguments": arguments, "learning_rate": self.learning_rate or rate}

    def differences(self, other: Self) -> dict[str, tuple[Any, Any]]:
        """This one's value and the other's, for each setting in which they train differently."""
        first, second = self._in_effect(), other._in_effect()
        return {name: (first[name], second[name]) for name in first if first[name] != second[name]}

    def _in_effect(self) -> dict[str, Any]:
        merged = {"arguments": self.model_arguments, "learning_rate": self.peak_rate}
        return _as_json({**vars(self), **merged, "model_defaults": None, "sample_kind": None})

    def steps_per_epoch(self, samples: int) -> int:
        return -(-samples // self.batch_size) * self.passes

    def with_epochs(self, epochs: int) -> Self:
        """Of another length. A run that fine-tunes still does, if there is room."""
        frozen = self.frozen_epochs
        if frozen == self.epochs:
            frozen = epochs
        elif frozen is not None and frozen >= epochs:
            frozen = -(-epochs // 2)
        augment = () if frozen == epochs else self.augment
        return dataclasses.replace(self, epochs=epochs, frozen_epochs=frozen, augment=augment)


def usual_recipe(
    builder: NamedModel, stated: Mapping[str, Any], kind: str, timed: bool
) -> dict[str, Any]:
    """The builder's defaults for the `stated` fields of a recipe, with a `muon_rate` if it applies.

    That rate was chosen on the small stems, so no other stem gets it.
    """
    usual = builder.recipe_for(kind, backbone=stated["backbone"] is not None, timed=timed)
    is_small = stated["arguments"].get("stem", SMALL_STEMS[0]) in SMALL_STEMS
    if stated["muon"] is False or not is_small:
        usual.pop("muon_rate", None)
    return usual


def model_defaults_in(usual: Mapping[str, Any]) -> dict[str, Any]:
    rate = usual.get("muon_rate") or usual.get("learning_rate")
    return {**usual["arguments"], **({"learning_rate": rate} if rate else {})}


def _defaults_today(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The `model_defaults` that a run with these settings would get now."""
    if (builder := named_model(fields["model"])) is None:
        return {}
    return model_defaults_in(usual_recipe(builder, fields, fields["sample_kind"], fields["timed"]))


def _as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(values)))
