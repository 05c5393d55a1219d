"""What a backbone's size and kind decide: whether a run fine-tunes it, and how gently."""

import math
import warnings
from typing import Any, NamedTuple

import keras
import psutil

from keras_capsules._backend import Tensor, on_cpu
from keras_capsules.data import ImageData
from keras_capsules.models import find_backbone, load_backbone
from keras_capsules.training._recipe import Recipe

_PRODUCTS_IN_A_SECOND = 1.5e10  # of one core
_LONGEST_HOURS = 1


class Usual(NamedTuple):
    rate: float
    epochs: tuple[int, int]  # the fewest and the most


def usual_for(backbone: str) -> Usual:
    """A transformer's features are good already, and are easily spoilt."""
    return Usual(1e-5, (3, 3)) if find_backbone(backbone).patch_size else Usual(2e-4, (3, 10))


def is_worth_it(recipe: Recipe, data: ImageData, frozen: int, more: int) -> bool:
    """Whether to fine-tune for `more` epochs, if the user has not said. If not, it says why."""
    if not len(data.validation):
        why = "without validation data, nothing would show if it did harm"
    elif on_cpu() and (hours := more * _hours_for_an_epoch(recipe, data)) > _LONGEST_HOURS:
        why = f"on this processor it would take about {hours:.2g} hours"
    else:
        return True
    warnings.warn(
        f"The backbone is not fine-tuned, as {why}. To fine-tune it, pass --frozen-epochs "
        f"{frozen} --epochs {frozen + more} (in Python, `frozen_epochs` and `epochs`).",
        stacklevel=2,
    )
    return False


def _hours_for_an_epoch(recipe: Recipe, data: ImageData) -> float:
    """Of all the study's models. It is counted and not timed, so that a command repeats."""
    stem = load_backbone(str(recipe.backbone), data.image_shape, size=recipe.backbone_size)
    forward = 0

    def count(step: keras.Operation, *args: Any, **kwargs: Any) -> Tensor:
        nonlocal forward
        result = step(*args, **kwargs)
        if getattr(step, "weights", None):  # each is used once at each place of the result
            forward += step.count_params() * math.prod(keras.tree.flatten(result)[0].shape[1:-1])
        return result

    graph = keras.Model(stem.network.inputs[0], stem.network.outputs[0])
    keras.models.clone_model(graph, clone_function=lambda step: step, call_function=count)
    samples = len(data.train) * (recipe.passes or 1) * (recipe.folds or 1) * (recipe.seeds or 1)
    cores = psutil.cpu_count() or 1
    return 3 * forward * samples / (_PRODUCTS_IN_A_SECOND * cores * 3600)
