"""Training settings as plain data."""

import dataclasses
import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from keras_capsules import _checks
from keras_capsules._files import PathLike, read_json
from keras_capsules.data import ImageData
from keras_capsules.layers._base import constructor_arguments
from keras_capsules.losses import MarginLoss
from keras_capsules.models import CapsNet, MatrixCapsNet, STMCapsNet

MODELS = {"capsnet": CapsNet, "stm": STMCapsNet, "matrix": MatrixCapsNet}
LOSS_ARGUMENTS = ("positive_margin", "negative_margin", "absent_weight")

_FROM_DATA = {"input_shape", "num_classes", "class_names", "multi_label", "pixel_range", "dtype"}
_FEWEST_EPOCHS, _MOST_EPOCHS, _WANTED_STEPS = 10, 100, 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train. None stands for a default that follows the model and the data.

    Attributes:
        model: `"stm"`, `"capsnet"` or `"matrix"`. The first two default to the compact stem.
        arguments: For the model's constructor and for its `MarginLoss`, as JSON values.
        epochs: By default enough for 1,000 steps, but from 10 to 100.
        batch_size: Over all devices. By default 64, and 32 for matrix capsules.
        learning_rate: The peak rate.
        muon: As in `compile`.
        augment: As in `Split.dataset`. By default `("shift",)`; for smallNORB, `("light",)`.
        class_weights: Give each class the same total weight.
        patience: Stop after this many epochs without a better validation accuracy.
        precision: `"float32"`, `"mixed_float16"` or `"mixed_bfloat16"`.
        seed: For the weights, the order of the images and their augmentation.
    """

    model: str = "stm"
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    muon: bool = False
    augment: Sequence[str] | None = None
    class_weights: bool = False
    patience: int | None = None
    precision: str = "float32"
    seed: int = 0

    def __post_init__(self) -> None:
        _checks.choice("model", self.model, MODELS)
        _checks.choice("precision", self.precision, ("float32", "mixed_float16", "mixed_bfloat16"))
        _checks.whole("seed", self.seed, minimum=0)
        for name in ("epochs", "batch_size", "patience"):
            if getattr(self, name) is not None:
                _checks.whole(name, getattr(self, name))
        if self.learning_rate is not None:
            _checks.positive("learning_rate", self.learning_rate)
        known = set(constructor_arguments(MODELS[self.model])) - _FROM_DATA
        known.update(() if self.model == "matrix" else LOSS_ARGUMENTS)
        if unknown := sorted(set(self.arguments) - known):
            raise ValueError(
                f"The {self.model} model has no setting {unknown[0]!r}. "
                f"It has: {', '.join(sorted(known))}."
            )
        try:
            json.dumps(dict(self.arguments))
        except TypeError as error:
            raise ValueError(
                f"A recipe holds JSON values only ({error}). To use a backbone, build the model "
                "yourself and call `model.fit`."
            ) from None


def _pooled_stm(**settings: Any) -> Recipe:
    return Recipe(
        arguments={"stem": "pooled", "stem_filters": 32, "primary_types": 8, "l2_weight": 2e-5},
        batch_size=128,
        muon=True,
        **settings,
    )


_PAPER_2017: dict[str, Any] = {
    "arguments": {"stem": "paper"},
    "epochs": 640,
    "batch_size": 128,
    "augment": ("shift",),
}

PRESETS = {
    "svhn": Recipe(epochs=30, augment=("shift", "light", "cutout")),
    "fashion-mnist": _pooled_stm(epochs=24, augment=("shift", "flip")),
    "cifar10": _pooled_stm(epochs=15, augment=("shift", "flip")),
    "mnist": _pooled_stm(epochs=14, augment=("warp", "shift")),
    "matrix-mnist": Recipe(
        model="matrix", arguments={"conv_filters": 64, "capsule_types": (8, 8, 8)}, epochs=4
    ),
    "paper-capsnet": Recipe(model="capsnet", **_PAPER_2017),
    "paper-stm": Recipe(**_PAPER_2017),
    "paper-matrix": Recipe(model="matrix", arguments={"stem": "paper"}, epochs=300),
}


def load_recipe(name: PathLike) -> Recipe:
    """A named recipe, or the one in a JSON file: a search's `best.json`, a run's `results.json`."""
    return read_recipe(name)[0]


def read_recipe(name: PathLike) -> tuple[Recipe, dict[str, Any]]:
    """The recipe, and the arguments of `data.load` that are stored with it."""
    if isinstance(name, str) and name in PRESETS:
        return PRESETS[name], {}
    if not Path(name).is_file():
        raise FileNotFoundError(
            f"{name} is neither a JSON file nor a named recipe ({', '.join(PRESETS)})."
        )
    content = read_json(Path(name))
    settings = content.get("settings", content)
    fields = inspect.signature(Recipe).parameters
    if unknown := sorted(set(settings) - set(fields)):
        raise ValueError(f"{name} holds {unknown[0]!r}, but a recipe has: {', '.join(fields)}.")
    return Recipe(**settings), content.get("data", {})


def as_json(recipe: Recipe) -> dict[str, Any]:
    return dict(json.loads(json.dumps(dataclasses.asdict(recipe))))


def completed(recipe: Recipe, data: ImageData) -> Recipe:
    """The recipe with the defaults that follow the data filled in."""
    batch_size = min(recipe.batch_size or (32 if recipe.model == "matrix" else 64), len(data.train))
    wanted = -(-_WANTED_STEPS // steps_per_epoch(data, batch_size))
    return dataclasses.replace(
        recipe,
        arguments={"standardize": data._standardize, **recipe.arguments},
        batch_size=batch_size,
        epochs=recipe.epochs or min(max(wanted, _FEWEST_EPOCHS), _MOST_EPOCHS),
        augment=data._augment if recipe.augment is None else recipe.augment,
    )


def steps_per_epoch(data: ImageData, batch_size: int) -> int:
    return -(-len(data.train) // batch_size)


def training_batches(recipe: Any, data: ImageData, first_step: int = 0) -> Any:
    """For a `completed` recipe."""
    return data.train._endless(
        recipe.batch_size, recipe.augment, recipe.seed, first_step, recipe.class_weights
    )


def build_model(recipe: Recipe, input_shape: Sequence[int], num_classes: int, **kwargs: Any) -> Any:
    """The compiled model."""
    arguments: dict[str, Any] = {} if recipe.model == "matrix" else {"stem": "compact"}
    arguments.update(recipe.arguments)
    margins: dict[str, Any] = {k: arguments.pop(k) for k in LOSS_ARGUMENTS if k in arguments}
    loss = MarginLoss(**margins) if margins else "auto"
    model = MODELS[recipe.model](
        input_shape, num_classes, dtype=recipe.precision, **arguments, **kwargs
    )
    model.compile(loss=loss, learning_rate=recipe.learning_rate, muon=recipe.muon)
    return model
