"""The recipe: what a user chooses for a run. `_defaults.py` decides what it leaves open."""

import copy
import dataclasses
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from keras_capsules import _checks, _config
from keras_capsules.evaluation import OVERALL_METRICS
from keras_capsules.models import UNNAMED, NamedModel, model_names, named_model

LOSS_ARGUMENTS = ("loss", "positive_margin", "negative_margin", "absent_weight")

_SET_BY_THE_RUN = {
    "input_shape",
    "num_classes",
    "class_names",
    "multi_label",
    "pixel_range",
    "dtype",
}
_MINIMUMS = {
    **dict.fromkeys(("epochs", "passes", "batch_size", "patience", "backbone_size", "seeds"), 1),
    "folds": 2,
    **dict.fromkeys(("frozen_epochs", "fold_seed"), 0),
}


class _Default(str):
    """A default name, which a run can tell from the same name chosen by the user."""


DEFAULT_MODEL = _Default("stm")  # `model=` may replace it, so its arguments are checked later
_DEFAULT_MONITOR = _Default("accuracy")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """A recipe says how to train. None stands for a default that depends on model and data.

    Attributes:
        model: One of `models.model_names()`. `"stm"`, `"capsnet"` and `"cnn"` default to the
            whitened stem on images, and otherwise to the compact one. For a model that was passed
            to a run, the run records `"custom"` or `"file.py:build"`.
        arguments: For the model's builder and for its `MarginLoss`, as JSON values. Where the
            scores are capsule lengths, `loss` may be `"margin"`, `"cross_entropy"` or `"auto"`,
            which is cross-entropy for more than 20 classes.
        model_defaults: Earlier values of the model's default arguments, with which a stored or
            named recipe repeats its run. Another model takes those for which it has a default.
        epochs: By default enough for 1,000 steps (signals: 1,500), but from 10 to 100. Where Muon
            is the default, it is 600 steps and at least 6 epochs, or for up to 10,000 images of up
            to 32 px, 333 steps and at least 4 epochs.
        passes: The passes over the training data in each epoch. By default 1. Sets of signals are
            often small, so they get enough passes for 100 steps.
        batch_size: Over all devices. By default 64 for images, 32 for volumes and 16 for
            signals. Matrix capsules take 32 images, or 16 of the others.
        learning_rate: The peak learning rate.
        muon: As in `compile`. By default true for `"stm"`, `"capsnet"` and `"cnn"` on images, at a
            rate of 0.0125, or 0.001 with the paper's stem, and for `"deepcaps"` at 0.005.
        augment: As in `Split.dataset`. By default `("shift",)`, unless that makes the classes
            look alike. Standardised signals also get `"light"`, and smallNORB gets only that.
        timed: Whether it matters when something happens in a signal. If not, the default models
            count an event wherever it comes. By default true if shifts make the classes look alike.
        class_weights: Give each class the same total weight.
        patience: Stop after this many epochs without a better validation score.
        precision: `"float32"`, `"mixed_float16"` or `"mixed_bfloat16"`.
        seed: For the weights, the order of the images and their augmentation.
        monitor: The validation metric that picks the best epoch and drives a search: `"accuracy"`,
            `"balanced_accuracy"`, `"macro_f1"`, `"macro_precision"`, `"macro_recall"`,
            `"macro_specificity"`, `"auc"` or `"average_precision"`. If it is left out and the
            classes are unbalanced, a run takes balanced accuracy.
        folds: Cross-validate over all the samples, with this many folds.
        fold_seed: For the folds alone. By default `seed` divides them.
        seeds: Repeat the run or the cross-validation on the same splits, with this many seeds from
            `seed` upwards.
        sensitivity: Choose the threshold that finds this share of the positive validation samples.
            It is for two classes, or for each label of multi-label data.
        positive_class: Which of two classes `sensitivity` is to find. It may be left out if the
            other has a name such as `normal`, `benign` or `0`.
        backbone: A pretrained network in place of the stem, as `models.load_backbone` names it.
            The defaults are then batches of 32, no decoder, and for photos also flips and warps.
        backbone_size: As `size` in `models.load_backbone`.
        frozen_epochs: How many of the `epochs` train only the head, without augmentation. By
            default enough for 400 steps, from 2 to 20, and at most half of a given `epochs`.
            The rest fine-tune; by default for 400 steps too, from 3 to 10 epochs, and for a
            transformer 3. Unless `epochs` is given, they are left out if a CPU would need over an
            hour for them, or if there is no validation data.
        fine_tuning_rate: The peak learning rate of fine-tuning. By default 2e-4, and for a
            transformer 1e-5.
    """

    model: str = DEFAULT_MODEL
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    model_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    epochs: int | None = None
    passes: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    muon: bool | None = None
    augment: Sequence[str] | None = None
    timed: bool | None = None
    class_weights: bool = False
    patience: int | None = None
    precision: str = "float32"
    seed: int = 0
    monitor: str = _DEFAULT_MONITOR
    folds: int | None = None
    fold_seed: int | None = None
    seeds: int | None = None
    sensitivity: float | None = None
    positive_class: str | None = None
    backbone: str | None = None
    backbone_size: int | None = None
    frozen_epochs: int | None = None
    fine_tuning_rate: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, str) or not (named_model(self.model) or is_label(self.model)):
            hint = _config.suggestion(str(self.model), model_names())
            raise ValueError(
                f"`model` must be one of {', '.join(map(repr, model_names()))}. "
                f"Received: {self.model!r}.{hint} For a name of your own, pass --import with the "
                "file that registers it (in Python, import that module first)."
            )
        for name in ("muon", "timed", "class_weights"):
            if (value := getattr(self, name)) is not None or name == "class_weights":
                object.__setattr__(self, name, _checks.boolean(name, value))
        _checks.one_of("precision", self.precision, ("float32", "mixed_float16", "mixed_bfloat16"))
        _checks.integer("seed", self.seed, minimum=0)
        _checks.one_of("monitor", self.monitor, OVERALL_METRICS)
        for name, minimum in _MINIMUMS.items():
            if getattr(self, name) is not None:
                _checks.integer(name, getattr(self, name), minimum=minimum)
        for name in ("learning_rate", "fine_tuning_rate"):
            if getattr(self, name) is not None:
                _checks.positive(name, getattr(self, name))
        if self.sensitivity is not None:
            _checks.number("sensitivity", _checks.positive("sensitivity", self.sensitivity), high=1)
        elif self.positive_class is not None:
            raise ValueError("`positive_class` applies to a `sensitivity`. State one, such as 0.9.")
        self._check_backbone()
        try:
            json.dumps([dict(self.arguments), dict(self.model_defaults)])
        except TypeError as error:
            raise ValueError(
                f"A recipe holds JSON values only ({error}). Name a backbone with `backbone=`, or "
                "build the model yourself and pass it as `model=`."
            ) from None
        for name in ("arguments", "model_defaults"):
            object.__setattr__(self, name, copy.deepcopy(dict(getattr(self, name))))
        if not isinstance(self.model, _Default) and (builder := named_model(self.model)):
            check_argument_names(builder, self.arguments)

    def _check_backbone(self) -> None:
        if self.backbone is None:
            for name in ("backbone_size", "frozen_epochs", "fine_tuning_rate"):
                if getattr(self, name) is not None:
                    raise ValueError(f"`{name}` applies to a backbone. Name one, or leave it out.")
            return
        if not isinstance(self.backbone, str | os.PathLike) or not self.backbone:
            raise ValueError(
                "`backbone` must be a name or a path. Save a model of your own as a .keras file. "
                f"Received: {self.backbone!r}"
            )
        object.__setattr__(self, "backbone", os.fspath(self.backbone))
        if self.epochs and (self.frozen_epochs or 0) > self.epochs:
            raise ValueError(
                f"`frozen_epochs` are among the {self.epochs} `epochs`, so they cannot be "
                f"{self.frozen_epochs}. Raise `epochs`, or leave it out."
            )


def is_open(value: object) -> bool:
    """Return whether a recipe's field leaves the choice to the run."""
    return value is None or isinstance(value, _Default)


def is_label(name: str) -> bool:
    """Return whether `name` only records a model that the user passed, and is not registered."""
    return name == UNNAMED or ":" in name


def is_built_in(builder: NamedModel) -> bool:
    """Return whether the model is one of this package, and so needs fewer checks."""
    return not is_label(builder.name) and _config.is_from_this_package(builder.build)


def check_argument_names(builder: NamedModel, names: Iterable[str]) -> None:
    """Refuse an argument that neither the model's builder nor its loss takes."""
    parameters = list(_config.named_parameters(builder.build))
    known = {*parameters[2:], *LOSS_ARGUMENTS} - _SET_BY_THE_RUN
    unknown = set(names) - known
    if _config.takes_any_keyword(builder.build) and not is_built_in(builder):
        unknown &= _SET_BY_THE_RUN
    if unknown:
        of_model = ", ".join(sorted(known - set(LOSS_ARGUMENTS)))
        listed = f"It has: {of_model}." if of_model else "A model that is built already takes none."
        raise ValueError(
            f"The {builder.name} model has no setting {min(unknown)!r}."
            f"{_config.suggestion(min(unknown), known)} {listed}"
        )


def check_recipe(recipe: Recipe, builder: NamedModel) -> None:
    """Refuse a recipe that does not suit the model. This needs no data."""
    check_argument_names(builder, recipe.arguments)
    parameters = _config.named_parameters(builder.build)
    for name in recipe.arguments.keys() & parameters.keys():
        if _config.is_flag(parameters[name]):  # a user's builder would take "no" for True
            _checks.boolean(name, recipe.arguments[name])
    if recipe.backbone and not builder.absent and "stem" not in parameters:
        raise ValueError(
            f"The {builder.name} model has no argument `stem`, so it cannot be given a backbone. "
            "Add one to its builder, or build the model with `models.load_backbone`."
        )
    if recipe.backbone and "stem" in recipe.arguments:
        raise ValueError(
            f"A backbone takes the place of stem={recipe.arguments['stem']!r}. Leave out one of "
            "the two, or the recipe that sets the stem."
        )
