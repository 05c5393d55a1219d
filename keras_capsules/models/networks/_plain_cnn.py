"""A plain convolutional network, to show whether capsules help."""

import math
from collections.abc import Sequence

import keras

from keras_capsules import _checks
from keras_capsules._backend import Tensor
from keras_capsules.models import _stems
from keras_capsules.models._scaling import scaling_for
from keras_capsules.models._stems import equivariant_stem
from keras_capsules.task import checked_task

_PRIMARY_DIM, _CLASS_DIM = 8, 16  # of the default STM-CapsNet
_EQUIVARIANT_FILTERS = 64
_AVERAGES = (
    keras.layers.GlobalAveragePooling1D,
    keras.layers.GlobalAveragePooling2D,
    keras.layers.GlobalAveragePooling3D,
)
_STEMS = (*_stems.VECTOR_STEMS, "equivariant")


def plain_cnn(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    stem: _stems.Stem = "compact",
    stem_filters: int | None = None,
    orientations: int = 4,
    mirror: bool = False,
    head_filters: int | None = None,
    average_over_time: bool = True,
    average_over_places: bool = False,
    dropout: float = 0.0,
    l2_weight: float = 1e-4,
    multi_label: bool = False,
    pixel_range: tuple[float, float] = (0, 255),
    standardize: bool = False,
) -> keras.Model:
    """Return STM-CapsNet's stem, with a convolution and a dense layer in place of capsules.

    It is a plain, uncompiled Keras model from pixels to probabilities: a softmax, or
    with `multi_label` a sigmoid for each class.

    With `stem="equivariant"` it has the stem of `EquivariantCapsNet`. It then keeps each feature's
    best orientation and averages over the positions, so a rotation does not change its answer.

    Args:
        input_shape, num_classes, stem, stem_filters, multi_label, pixel_range, standardize: As in
            `CapsNet`.
        orientations, mirror: For the equivariant stem, as in `EquivariantCapsNet`.
        head_filters: The last convolution's width. By default, that which gives about as many
            parameters as `STMCapsNet` has without its decoder.
        average_over_time: Average a signal's features, as STM-CapsNet's one region does.
        average_over_places: Average an image's or a volume's features. Otherwise each position has
            weights of its own, and a feature must be learned anew wherever it lies.
        dropout: The share of features that training drops before the dense layer.
        l2_weight: The weight of the summed squares of the kernels, except a backbone's.

    >>> plain_cnn((32, 32, 3), 10).output_shape
    (None, 10)
    """
    task = checked_task(input_shape, num_classes, None, pixel_range, multi_label)
    standardize = _checks.boolean("standardize", standardize)
    scale = _stems.pixel_scale(stem, _STEMS, standardize, stem_filters=stem_filters)
    l2 = keras.regularizers.L2(l2_weight) if _checks.number("l2_weight", l2_weight) else None

    image = keras.Input(task.image_shape, dtype="float32", name="image")
    x = scaling_for(task.image_shape, task.pixel_range, standardize, scale)(image)
    if head_filters is not None:
        _checks.integer("head_filters", head_filters)
    over_time = _checks.boolean("average_over_time", average_over_time)
    over_places = _checks.boolean("average_over_places", average_over_places)
    averaged = over_time if len(task.image_shape) == 2 else over_places
    if stem == "equivariant":
        x = equivariant_stem(x, stem_filters, orientations, mirror, l2)
        x = _invariant_head(x, head_filters or _EQUIVARIANT_FILTERS, l2)
    else:
        if (orientations, mirror) != (4, False):
            raise ValueError('`orientations` and `mirror` need stem="equivariant". Set that too.')
        x = _stems.vector_stem(x, stem, stem_filters, l2)
        paper = stem == "paper"
        filters = _stems.primary_types(stem) * _PRIMARY_DIM
        if not paper:
            filters = _matching_filters(x, filters, task.num_classes, over_places)
        x = _strided_head(x, head_filters or filters, paper, l2)
        x = (_AVERAGES[len(x.shape) - 3] if averaged else keras.layers.Flatten)("channels_last")(x)
    x = keras.layers.Dropout(_checks.number("dropout", dropout, high=0.95))(x)
    scores = keras.layers.Dense(
        task.num_classes,
        "sigmoid" if task.multi_label else "softmax",
        kernel_regularizer=l2,
        dtype="float32",
        name="scores",
    )(x)
    model = keras.Model(image, scores, name="plain_cnn")
    model.multi_label, model.pixel_range = task.multi_label, task.pixel_range
    model.reading = task.reading
    return model


def _strided_head(x: Tensor, filters: int, paper: bool, l2: keras.Regularizer | None) -> Tensor:
    x = _stems.convolution(
        x,
        filters,
        9 if paper else 3,
        strides=2,
        padding="valid" if paper else "same",
        use_bias=False,
        kernel_regularizer=l2,
        name="head_conv",
    )
    return keras.layers.ReLU()(_stems.normalization(x, "head_norm"))


def _invariant_head(x: Tensor, filters: int, l2: keras.Regularizer | None) -> Tensor:
    x = keras.layers.Dense(filters, use_bias=False, kernel_regularizer=l2, name="head_conv")(x)
    x = keras.layers.ReLU()(_stems.normalization(x, "head_norm"))
    return keras.layers.GlobalAveragePooling2D("channels_last")(keras.ops.max(x, axis=3))


def _matching_filters(features: Tensor, primary: int, classes: int, averaged: bool) -> int:
    """Return a width that gives as many weights as a capsule head with `primary` filters has."""
    *grid, channels = features.shape[1:]
    attention = channels * channels // 4
    regions, positions = (
        (1, 1) if len(grid) == 1 else (5, math.prod(-(-side // 2) for side in grid))
    )
    wanted = attention + primary * (channels + classes * regions * _CLASS_DIM)
    for_each_filter = 3 ** len(grid) * channels + classes * (1 if averaged else positions)
    return 8 * max(round(wanted / for_each_filter / 8), 1)
