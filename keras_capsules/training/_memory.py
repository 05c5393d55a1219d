"""Refusing a run that would not fit in memory, before it has taken any."""

import math
from collections.abc import Iterator, Sequence

import keras
import psutil

from keras_capsules import _compat
from keras_capsules._backend import on_cpu
from keras_capsules.layers import RoutedLayer, count_couplings
from keras_capsules.models import backbone_of

_MOST_CLASSES = 5000
_MOST_SCORES = 2**26  # of one split, which scoring holds several times over
_UNASKED_BYTES = 4e9  # for a step at a batch size that nobody chose
_BYTES_FOR_A_FLOAT = 6  # of a layer's output, with the gradients that are alive beside it
_LEAST_FLOATS_FOR_A_PLACE = {1: 24, 2: 24, 3: 8}  # by the number of sides
_USUAL_BATCH = {1: 16, 2: 64, 3: 32}


def check_classes(classes: int, scored: int) -> None:
    """`scored` is the number of samples in a split that will be scored."""
    if classes > _MOST_CLASSES:
        raise ValueError(
            f"The data has {classes:,} classes, and a run takes at most {_MOST_CLASSES:,}. Check "
            "that the labels are not the samples' names or numbers (--label-column), or merge "
            "classes."
        )
    if classes * scored > _MOST_SCORES:
        raise ValueError(
            f"Scoring {scored:,} samples in {classes:,} classes would take too much memory. Keep "
            f"the validation and test splits to {_MOST_SCORES // classes:,} samples each."
        )


def check_size(sides: Sequence[int], batch_size: int | None) -> None:
    """Before any data is loaded, from what the leanest built-in stem takes."""
    each = _BYTES_FOR_A_FLOAT * _LEAST_FLOATS_FOR_A_PLACE[len(sides)] * math.prod(sides)
    _check(0, each, batch_size or _USUAL_BATCH[len(sides)], batch_size is not None)


def check_step(model: keras.Model, batch_size: int, is_stated: bool) -> None:
    """A backbone counts as stated: whoever names a large one expects it to take memory."""
    each = _BYTES_FOR_A_FLOAT * sum(_floats_for_a_sample(model))
    _check(16 * model.count_params(), each, batch_size, is_stated or backbone_of(model) is not None)


def _check(fixed: int, each: int, batch_size: int, is_stated: bool) -> None:
    """For a run on the CPU. A card that is full says so itself, and at once."""
    needed, present = fixed + batch_size * each, psutil.virtual_memory().total
    limit = present if is_stated else min(present, _UNASKED_BYTES)
    if needed <= limit or not on_cpu():
        return
    bound = f"This machine has {present / 1e9:.0f} GB"
    if limit < present:
        bound += f", and without --batch-size a run takes at most {limit / 1e9:.0f} GB"
    remedy = "Take a smaller model"
    if (fitting := int((limit - fixed) // max(each, 1))) > 0:
        remedy = f"Pass --batch-size {fitting} or less"
    raise ValueError(
        f"A training step on {batch_size} samples would need about {needed / 1e9:.1f} GB of "
        f"memory. {bound}. {remedy}, or a smaller --image-size."
    )


def _floats_for_a_sample(model: keras.Model) -> Iterator[int]:
    """Each layer's output, which the backward pass reads, and each routing's couplings."""
    for layer in _compat.all_layers(model):
        if isinstance(layer, keras.Model) or not hasattr(layer, "output"):
            continue
        for output in keras.tree.flatten(layer.output):
            yield math.prod(size or 1 for size in output.shape[1:])
        if isinstance(layer, RoutedLayer):
            yield 4 * count_couplings(layer)
