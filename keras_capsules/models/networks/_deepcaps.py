"""DeepCaps. Its encoder and decoder use only public parts, as a user's own network would."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras

from keras_capsules import _checks, layers, routing
from keras_capsules._backend import Tensor, dtype_policy, register
from keras_capsules.models._classifier import CapsuleClassifier, Policy
from keras_capsules.models._serialization import keras_keywords
from keras_capsules.task import checked_task

_CELL_DIMS = (4, 8, 8, 8)  # numbers in the capsules of each cell
# This variance keeps capsules about 0.8 long. With Keras's default, twelve squashes leave nothing.
_KERNEL_VARIANCE = 6.25
_MEAN_SQUARED_ERROR_WEIGHT = 0.4
_DECODER_LAYERS = ((64, 1), (32, 2), (16, 2), (8, 2))  # filters and strides
_DECODER_CHANNELS = 16


@register
class DeepCaps(CapsuleClassifier):
    """The network of "DeepCaps" (Rajasegaran and others, 2019).

    Each of four cells halves the grid, and has four capsule layers and a shortcut. Only the last
    shortcut routes, as a `layers.ConvCapsule3D`. The last two cells feed the class capsules. The
    decoder is convolutional, and sees one capsule without its class.

    Input: images `(batch, *input_shape)`. Output: capsule lengths `(batch, num_classes)`.

    Args:
        input_shape, num_classes, l2_weight, multi_label, class_names, pixel_range, standardize,
            flip_average, dtype: As in `CapsuleClassifier`.
        num_types: Capsules at each position, in every cell. The first convolution has four filters
            for each.
        class_dim: Numbers in a class capsule.
        routing_iterations: For the 3-D routing and for the class capsules.
        reconstruction_weight: The weight of the summed squared pixel error. 0 builds no decoder.
            By default the mean squared error has the published weight of 0.4.

    >>> DeepCaps((64, 64, 3), 10).count_params()
    13427283
    """

    stored_arguments = (
        *("num_types", "class_dim", "routing_iterations", "reconstruction_weight", "l2_weight"),
        *("pixel_range", "standardize", "flip_average"),
    )

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        num_types: int = 32,
        class_dim: int = 32,
        routing_iterations: int = 3,
        reconstruction_weight: float | None = None,
        l2_weight: float = 0.0,
        multi_label: bool = False,
        class_names: Sequence[str] | None = None,
        pixel_range: tuple[float, float] = (0, 255),
        standardize: bool = False,
        flip_average: bool = False,
        dtype: Policy = None,
        **kwargs: Any,
    ) -> None:
        task = checked_task(input_shape, num_classes, class_names, pixel_range, multi_label)
        shape = task.image_shape
        sizes = {"classes": task.num_classes, "dim": _checks.integer("class_dim", class_dim)}
        num_types = _checks.integer("num_types", num_types)
        if reconstruction_weight is None:
            reconstruction_weight = _MEAN_SQUARED_ERROR_WEIGHT / math.prod(shape)
        with dtype_policy(dtype):
            decoder = _decoder(shape, **sizes) if reconstruction_weight else None
        super().__init__(
            input_shape,
            num_classes,
            encoder=lambda pixels: _encode(pixels, num_types, routing_iterations, **sizes),
            decoder=decoder,
            reconstruction_weight=reconstruction_weight,
            l2_weight=l2_weight,
            default_learning_rate=1e-3,
            multi_label=multi_label,
            class_names=class_names,
            pixel_range=pixel_range,
            standardize=standardize,
            flip_average=flip_average,
            dtype=dtype,
            **keras_keywords(DeepCaps, kwargs),
        )
        self.num_types = num_types
        self.class_dim = class_dim
        self.routing_iterations = routing_iterations


def _keras_layer(name: str, rank: int) -> functools.partial[keras.layers.Layer]:
    """Return one of Keras's convolutions for signals, images or volumes, with padding."""
    kind = getattr(keras.layers, name.format(rank))
    return functools.partial(kind, kernel_size=3, padding="same", data_format="channels_last")


def _encode(x: Tensor, types: int, iterations: int, classes: int, dim: int) -> Tensor:
    convolution = _keras_layer("Conv{}D", len(x.shape) - 2)
    x = convolution(types * _CELL_DIMS[0], activation="relu", name="stem_conv")(x)
    x = keras.layers.BatchNormalization(momentum=0.9, name="stem_norm")(x)
    x = keras.layers.Reshape((*x.shape[1:], 1))(x)  # each channel is a capsule of one number
    cells = []
    for cell, capsule_dim in enumerate(_CELL_DIMS, 1):
        name = f"cell_{cell}"
        capsules = functools.partial(_unrouted_capsules, types=types, dim=capsule_dim)
        x = capsules(x, f"{name}_entry", strides=2)
        if cell < len(_CELL_DIMS):
            shortcut = capsules(x, f"{name}_shortcut")
        else:
            shortcut = layers.ConvCapsule3D(
                types, capsule_dim, 3, padding="same", routing_iterations=iterations, name="routed"
            )(x)
        x = capsules(capsules(x, f"{name}_first"), f"{name}_second")
        x = keras.layers.Add(name=name)([x, shortcut])
        cells.append(x)
    children = [keras.layers.Reshape((-1, _CELL_DIMS[-1]))(x) for x in (cells[-1], cells[-2])]
    x = keras.layers.Concatenate(axis=1, name="children")(children)
    return layers.DenseCapsule(
        classes,
        dim,
        routing=routing.Dynamic(iterations=iterations, use_bias=True),
        vote_scale=layers.vote_scale_for(x.shape[1], classes, gain=24),
        name="class_capsules",
    )(x)


def _unrouted_capsules(x: Tensor, name: str, types: int, dim: int, strides: int = 1) -> Tensor:
    """Apply a capsule layer with one iteration, which is a convolution and a squash."""
    channels = keras.layers.Reshape((*x.shape[1:-2], -1))(x)
    return layers.PrimaryCapsule(
        types,
        dim,
        3,
        strides=strides,
        padding="same",
        use_bias=False,
        kernel_initializer=keras.initializers.VarianceScaling(_KERNEL_VARIANCE),
        name=name,
    )(channels)


def _decoder(shape: Sequence[int], classes: int, dim: int) -> keras.Model:
    *sides, channels = shape
    growth = math.prod(strides for _, strides in _DECODER_LAYERS)
    start = (*(math.ceil(side / growth) for side in sides), _DECODER_CHANNELS)
    transposed = _keras_layer("Conv{}DTranspose", len(sides))
    capsules = keras.Input((classes, dim))
    # All capsules but one are zero, so their sum is that one.
    x = keras.layers.Dense(math.prod(start), "relu")(keras.ops.sum(capsules, axis=1))
    x = keras.layers.BatchNormalization(momentum=0.8)(keras.layers.Reshape(start)(x))
    for filters, strides in (*_DECODER_LAYERS, (channels, 1)):
        x = transposed(filters, strides=strides)(x)
    pixels = keras.layers.ReLU(max_value=1)(x)[:, *map(slice, sides)]
    return keras.Model(capsules, pixels, name="decoder")
