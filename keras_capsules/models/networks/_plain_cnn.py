"""A plain convolutional network, to show whether capsules earn their place."""

import math
from collections.abc import Sequence

import keras

from keras_capsules import _checks
from keras_capsules._backend import Tensor
from keras_capsules.models import _stems
from keras_capsules.models._scaling import scaling_for
from keras_capsules.task import checked_task

# The default STM-CapsNet's head: 16 types of 8, and for each type and region a matrix to 16.
_PRIMARY_FILTERS = 16 * 8
_WEIGHTS_PER_CLASS = _PRIMARY_FILTERS * 16
_PAPER_FILTERS = 32 * 8


def plain_cnn(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    stem: _stems.Stem = "compact",
    stem_filters: int | None = None,
    head_filters: int | None = None,
    average_over_time: bool = True,
    dropout: float = 0.0,
    l2_weight: float = 1e-4,
    multi_label: bool = False,
    pixel_range: tuple[float, float] = (0, 255),
    standardize: bool = False,
) -> keras.Model:
    """STM-CapsNet's stem, with a strided convolution and a dense layer in place of capsules.

    It is a plain, uncompiled Keras model from pixels to probabilities: a softmax, or
    with `multi_label` a sigmoid for each class.

    Args:
        input_shape, num_classes, stem, stem_filters, multi_label, pixel_range, standardize: As in
            `CapsNet`.
        head_filters: The last convolution's width. By default, that which gives about as many
            parameters as `STMCapsNet` has without its decoder.
        average_over_time: Average a signal's features, as STM-CapsNet's one region does.
        dropout: The share of features that training drops before the dense layer.
        l2_weight: The weight of the summed squares of the kernels, except a backbone's.

    >>> plain_cnn((32, 32, 3), 10).output_shape
    (None, 10)
    """
    task = checked_task(input_shape, num_classes, None, pixel_range, multi_label)
    standardize = _checks.flag("standardize", standardize)
    scale = _stems.pixel_scale(stem, _stems.VECTOR_STEMS, standardize, stem_filters=stem_filters)
    l2 = keras.regularizers.L2(l2_weight) if _checks.number("l2_weight", l2_weight) else None

    image = keras.Input(task.image_shape, dtype="float32", name="image")
    x = scaling_for(task.image_shape, task.pixel_range, standardize, scale)(image)
    x = _stems.vector_stem(x, stem, stem_filters, l2)
    paper = stem == "paper"
    if head_filters is None:
        head_filters = _PAPER_FILTERS if paper else _matching_filters(x, task.num_classes)
    x = _stems.convolution(
        x,
        _checks.whole("head_filters", head_filters),
        9 if paper else 3,
        strides=2,
        padding="valid" if paper else "same",
        use_bias=False,
        kernel_regularizer=l2,
        name="head_conv",
    )
    x = keras.layers.ReLU()(_stems.FusedBatchNormalization(momentum=0.9, name="head_norm")(x))
    averaged = _checks.flag("average_over_time", average_over_time) and len(task.image_shape) == 2
    gather = keras.layers.GlobalAveragePooling1D if averaged else keras.layers.Flatten
    x = gather("channels_last")(x)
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


def _matching_filters(features: Tensor, classes: int) -> int:
    *grid, channels = features.shape[1:]
    attention = channels * channels // 4
    regions, places = (1, 1) if len(grid) == 1 else (5, math.prod(-(-side // 2) for side in grid))
    wanted = attention + channels * _PRIMARY_FILTERS + classes * regions * _WEIGHTS_PER_CLASS
    for_each_filter = 3 ** len(grid) * channels + classes * places
    return 8 * max(round(wanted / for_each_filter / 8), 1)
