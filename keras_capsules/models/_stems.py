"""The convolutions that come before the capsules, for signals, images and volumes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import keras

from keras_capsules import _checks
from keras_capsules._backend import Tensor
from keras_capsules.models._stem_layers import Conv2D, FusedBatchNormalization
from keras_capsules.models.backbones._raw import warn_if_unprepared
from keras_capsules.task import AXES, format_shape, sample_kind_of

Stem: TypeAlias = str | keras.layers.Layer
"""The name of one of ours, or a backbone."""

SMALL_STEMS = ("compact", "pooled", "residual")
VECTOR_STEMS = ("paper", *SMALL_STEMS)
MATRIX_STEMS = ("auto", "paper", "compact")

PAPER_DECODER: dict[str, Any] = {"decoder_units": (512, 1024), "reconstruction_size": None}
SMALLEST_MATRIX_GRID = 7  # that two unpadded capsule layers leave something of

_PAPER_SIDES = range(17, 49)
_MATRIX_GRID = {"signal": 16, "image": 14, "volume": 8}
_VECTOR_GRID = {"signal": 32, "image": 8, "volume": 4}
_RESIDUAL_GRID = {"signal": 16, "image": 4, "volume": 4}
_RESIDUAL_WIDTHS = (2, 4, 6)
_KERNEL_SIZE = {"signal": 9, "image": 3, "volume": 3}


def pixel_scale(stem: Stem, names: tuple[str, ...], standardize: bool, **unused: object) -> float:
    """Check a stem, and give the top of the range that it takes pixels in.

    `unused` are the model's arguments that a backbone leaves without effect, if they are set.
    """
    if isinstance(stem, keras.layers.Layer):
        for name, value in unused.items():
            if value:
                _checks.warn(f"`{name}` has no effect with a backbone as the stem. Leave it out.")
        if standardize:
            raise ValueError(
                "A backbone receives pixels in 0..255 and scales them itself, so `standardize` "
                "does not apply. Leave it off, or standardise inside the backbone."
            )
        warn_if_unprepared(stem)
        return 255.0
    if stem not in names:
        raise ValueError(
            f"`stem` must be a Keras model or one of {', '.join(map(repr, names))}. "
            f"Received: {stem!r}"
        )
    return 1.0


def pretrained(stem: Stem) -> list[keras.layers.Layer]:
    return [] if isinstance(stem, str) else [stem]


def require_size(x: Tensor, least: int, remedy: str) -> None:
    sides = x.shape[1:-1]
    if min(sides) < least:
        raise ValueError(
            f"{sample_kind_of(x.shape[1:]).capitalize()}s of {format_shape(sides)} are too "
            f"small for this "
            f"stem, which needs at least {format_shape([least] * len(sides))}. {remedy}"
        )


def convolution(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Keras's convolution over as many axes as `x` has."""
    images = keras.layers.Conv2D if kwargs.get("use_bias", True) else Conv2D
    kinds = (keras.layers.Conv1D, images, keras.layers.Conv3D)
    return kinds[len(x.shape) - 3](*args, data_format="channels_last", **kwargs)(x)


def normalization(x: Tensor, name: str) -> Tensor:
    """The usual momentum of 0.99 leaves the statistics far behind in a short run."""
    return FusedBatchNormalization(momentum=0.9, name=name)(x)


def _max_pooling(x: Tensor, factors: tuple[int, ...], name: str) -> Tensor:
    kinds = (keras.layers.MaxPooling1D, keras.layers.MaxPooling2D, keras.layers.MaxPooling3D)
    kind = kinds[len(factors) - 1]
    lacks_kernel = len(factors) == 3 and x.dtype == "float16"  # TensorFlow has none for a CPU
    dtype = "float32" if lacks_kernel else None
    return kind(factors, padding="same", data_format="channels_last", dtype=dtype, name=name)(x)


def vector_stem(
    x: Tensor, stem: Stem, filters: int | None, regularizer: keras.Regularizer | None = None
) -> Tensor:
    """The features on which the vector models and the plain CNN build."""
    if filters is not None:
        _checks.integer("stem_filters", filters)
    if stem == "paper":
        require_size(x, 17, 'Enlarge them, or use stem="compact".')
        return relu_convolution(x, filters or 256, 9, regularizer=regularizer)
    if stem == "residual":
        return residual_stem(x, filters or 24, regularizer)
    if stem in SMALL_STEMS:
        grid = _VECTOR_GRID[sample_kind_of(x.shape[1:])]
        return compact_stem(x, grid, filters or 24, stem == "pooled", regularizer)
    return backbone_features(stem, x)


def resolved(stem: Stem, shape: Sequence[int]) -> Stem:
    """`"auto"` is the paper's stem for images of about the paper's size."""
    as_in_paper = len(shape) == 3 and all(side in _PAPER_SIDES for side in shape[:-1])
    return ("paper" if as_in_paper else "compact") if stem == "auto" else stem


def matrix_stem(x: Tensor, stem: Stem, filters: int, normalized: bool = False) -> Tensor:
    """The features under matrix capsules. `normalized` adds batch normalisation to the paper's."""
    stem, kind = resolved(stem, x.shape[1:]), sample_kind_of(x.shape[1:])
    if stem == "paper":
        require_size(x, _PAPER_SIDES.start, 'Enlarge them, or use stem="compact".')
        if not normalized:
            return relu_convolution(x, filters, 5, strides=2)
        x = convolution(x, filters, 5, strides=2, use_bias=False, name="stem_conv")
        return keras.layers.ReLU(name="stem_relu")(normalization(x, "stem_norm"))
    if isinstance(stem, str):
        if kind == "image":
            require_size(x, SMALLEST_MATRIX_GRID, "Enlarge them.")
        return compact_stem(x, _MATRIX_GRID[kind], filters)
    return backbone_features(stem, x)


def relu_convolution(
    x: Tensor,
    filters: int,
    size: int,
    strides: int = 1,
    regularizer: keras.Regularizer | None = None,
) -> Tensor:
    """The single convolution with which both papers begin."""
    return convolution(
        x,
        filters,
        size,
        strides=strides,
        activation="relu",
        kernel_initializer="he_normal",
        kernel_regularizer=regularizer,
        name="stem_conv",
    )


def compact_stem(
    x: Tensor,
    largest_grid: int,
    width: int,
    pooled: bool = False,
    regularizer: keras.Regularizer | None = None,
) -> Tensor:
    """Batch-normalised small convolutions that halve each side until it fits `largest_grid`.

    With `pooled`, the last two halvings are max pooling, in place of strides.
    """
    halvings = _halvings(x, largest_grid)
    extra = max(max(halvings) - 2, 0)
    widths = [width * factor for factor in (1,) * extra + (1, 2, 2, 4, 4)]
    may_halve = [*range(extra), extra + 1, extra + (2 if pooled else 3)]
    for index, filters in enumerate(widths):
        factors = tuple(2 if index in may_halve[:count] else 1 for count in halvings)
        x = _unit(x, index, filters, regularizer, factors, pooled=pooled and index >= extra)
    return x


def residual_stem(x: Tensor, width: int, regularizer: keras.Regularizer | None = None) -> Tensor:
    """A convolution, then three stages that each widen, pool, and add a residual convolution.

    Strides first take larger samples down to where three halvings suffice.
    """
    halvings = _halvings(x, _RESIDUAL_GRID[sample_kind_of(x.shape[1:])])
    extra, indices = max(max(halvings) - len(_RESIDUAL_WIDTHS), 0), itertools.count()

    def unit(x: Tensor, filters: int, halving: int | None = None, pooled: bool = False) -> Tensor:
        factors = tuple(2 if halving in range(count) else 1 for count in halvings)
        return _unit(x, next(indices), filters, regularizer, factors, pooled)

    for halving in range(extra) or [None]:
        x = unit(x, width, halving)
    for stage, factor in enumerate(_RESIDUAL_WIDTHS):
        x = unit(x, width * factor, extra + stage, pooled=True)
        x = keras.layers.Add(name=f"stem_sum_{stage}")([x, unit(x, width * factor)])
    return x


def _halvings(x: Tensor, largest_grid: int) -> list[int]:
    return [max(math.ceil(math.log2(side / largest_grid)), 0) for side in x.shape[1:-1]]


def _unit(
    x: Tensor,
    index: int,
    filters: int,
    regularizer: keras.Regularizer | None,
    factors: tuple[int, ...],
    pooled: bool,
) -> Tensor:
    """A normalised, rectified convolution that divides the sides, by pooling or by strides."""
    pools = pooled and 2 in factors
    x = convolution(
        x,
        filters,
        _KERNEL_SIZE[sample_kind_of(x.shape[1:])],
        strides=1 if pools else factors,
        padding="same",
        use_bias=False,
        kernel_initializer="he_normal",
        kernel_regularizer=regularizer,
        name=f"stem_conv_{index}",
    )
    if pools:
        x = _max_pooling(x, factors, f"stem_pool_{index}")
    return keras.layers.ReLU(name=f"stem_relu_{index}")(normalization(x, f"stem_norm_{index}"))


def backbone_features(backbone: keras.layers.Layer, x: Tensor) -> Tensor:
    """A backbone's feature map, normalised because its scale is unknown."""
    features = backbone(x)
    if not isinstance(features, keras.KerasTensor) or len(features.shape) != len(x.shape):
        shapes = keras.tree.map_structure(lambda tensor: tensor.shape, features)
        raise ValueError(
            f"A backbone must return one feature map (batch, "
            f"{AXES[sample_kind_of(x.shape[1:])]}), but "
            f"`{backbone.name}` returns {shapes}. Build it with include_top=False and no pooling."
        )
    _checks.positive_integers("the backbone's output shape", features.shape[1:])
    return keras.layers.LayerNormalization(epsilon=1e-6, name="stem_norm")(features)
