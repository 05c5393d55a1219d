"""The convolutions that turn with the image, under the equivariant capsules and the plain CNN."""

import math

import keras

from keras_capsules import _checks, layers
from keras_capsules._backend import Tensor
from keras_capsules.models._stems import normalization
from keras_capsules.task import sample_kind_of

_LARGEST_GRID = 5
_CHANNELS, _LEAST_FILTERS = 48, 4  # of the first convolution: at all orientations, and at each
_WIDTHS = (5 / 3, 8 / 3, 4, 4)  # of the last four convolutions, as multiples of the first


def equivariant_stem(
    x: Tensor,
    filters: int | None,
    orientations: int,
    mirror: bool,
    regularizer: keras.Regularizer | None = None,
) -> Tensor:
    """Features `(batch, height, width, orientations, channels)` on a grid of a few places.

    Both sides are halved alike, or a turn would also stretch what the later filters see.
    """
    if (kind := sample_kind_of(x.shape[1:])) != "image":
        raise ValueError(
            f"Equivariant models turn in the plane, so they take images and not {kind}s. Use "
            "another model, or another stem."
        )
    count = _checks.integer("orientations", orientations) * (2 if mirror else 1)
    width = (
        max(_CHANNELS // count, _LEAST_FILTERS)
        if filters is None
        else _checks.integer("stem_filters", filters)
    )
    halvings = max(math.ceil(math.log2(max(x.shape[1:3]) / _LARGEST_GRID)), 0)
    factors = (1,) * max(halvings - 3, 1) + _WIDTHS
    last = len(factors) - 1
    for index, factor in enumerate(factors):
        x = layers.EquivariantConv(
            round(width * factor),
            3 if index else 5,
            orientations=orientations,
            mirror=mirror,
            strides=2 if last - halvings <= index < last else 1,
            use_bias=False,
            kernel_regularizer=regularizer,
            name=f"stem_conv_{index}",
        )(x)
        x = keras.layers.ReLU(name=f"stem_relu_{index}")(normalization(x, f"stem_norm_{index}"))
    return x
