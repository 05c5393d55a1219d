"""Any model's search space, as a KerasTuner hypermodel."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import keras
import keras_tuner

from keras_capsules import _checks
from keras_capsules.models import SearchRanges
from keras_capsules.task import UINT8_RANGE, Preprocessing, Task, numbered_classes, sample_kind_of
from keras_capsules.training import (
    ModelSource,
    Recipe,
    as_builder,
    complete_model_settings,
    resolve_model,
)
from keras_capsules.tuning._search_space import SearchSpace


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
        model: ModelSource = None,
        space: SearchRanges | None = None,
        recipe: Recipe | None = None,
        multi_label: bool = False,
        pixel_range: tuple[float, float] | None = None,
    ) -> None:
        super().__init__()
        recipe = recipe or (Recipe(model=self._model) if self._model else Recipe())
        recipe, builder = resolve_model(recipe, as_builder(model, input_shape))
        if self._model not in (None, recipe.model):
            raise ValueError(
                f"{type(self).__name__} needs a recipe with model={self._model!r}. "
                f"Received: {recipe.model!r}"
            )
        shape = _checks.positive_integers("input_shape", input_shape)
        kind = sample_kind_of(shape)
        settings = complete_model_settings(recipe, builder, kind, bool(recipe.timed))
        classes = numbered_classes(_checks.integer("num_classes", num_classes, minimum=2))
        task = Task(shape, classes, pixel_range or UINT8_RANGE, multi_label, bool(pixel_range))
        task = dataclasses.replace(task, reading=Preprocessing.usual(shape))
        self._space = SearchSpace(settings, builder, task, space or {})

    def declare_hyperparameters(self, hp: keras_tuner.HyperParameters) -> None:
        self._space.declare(hp)

    def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        """Return the compiled model for one trial."""
        self._space.declare(hp)
        return self._space.build_model(self._space.settings_at(hp.values))


class CapsNetHyperModel(CapsuleHyperModel):
    """Searches `CapsNet`'s margins, routing iterations, reconstruction weight and learning rate.

    It also searches the sharpness, for which 0 stands for None in KerasTuner's own records. It
    takes the arguments of `CapsuleHyperModel`, and has a `Recipe`'s defaults.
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
