"""The convolutions that come before the capsules, for signals, images and volumes."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks, kernels, layers
from keras_capsules._backend import Tensor, on_cpu, register, tensorflow
from keras_capsules.models.backbones._layer import warn_if_preprocessing_is_missing
from keras_capsules.task import AXES, format_shape, sample_kind_of

Stem: TypeAlias = str | keras.layers.Layer
"""The name of a built-in stem, or a backbone."""

SMALL_STEMS = ("compact", "pooled", "residual", "whitened", "wide")
VECTOR_STEMS = ("paper", *SMALL_STEMS)
MATRIX_STEMS = ("auto", "paper", "compact")

# These stems train with Muon under a plain `compile()` too, and at a rate of their own.
MUON_RATES: dict[Stem, float] = {"paper": 1e-3}
PAPER_DECODER: dict[str, Any] = {"decoder_units": (512, 1024), "reconstruction_size": None}
SMALLEST_MATRIX_GRID = 7  # that two unpadded capsule layers leave something of

_PAPER_SIDES = range(17, 49)
_MATRIX_GRID = {"signal": 16, "image": 14, "volume": 8}
_VECTOR_GRID = {"signal": 32, "image": 8, "volume": 4}
_RESIDUAL_GRID = {"signal": 16, "image": 4, "volume": 4}
_RESIDUAL_WIDTHS, _WIDE_WIDTHS = (2, 4, 6), (2, 6, 8)  # as multiples of the first layer's
_KERNEL_SIZE = {"signal": 9, "image": 3, "volume": 3}

# The fixed first layer of the whitened and the wide stem.
_BANDS = {1: 8, 2: 16, 3: 16, 4: 16}  # by an image's channels. They fill whole SIMD vectors
_CHANNEL_FREQUENCY = 1.5  # a difference between channels ranks as a spatial frequency this high
_BAND_GAIN = 3.0  # it lifts the faint bands above the epsilon of batch normalisation

# The equivariant stem.
_LARGEST_GRID = 5
_CHANNELS, _MIN_FILTERS = 48, 4  # of the first convolution: at all orientations, and at each
_WIDTHS = (5 / 3, 8 / 3, 4, 4)  # of the last four convolutions, as multiples of the first


@register
class Conv2D(keras.layers.Conv2D):
    """A convolution that trains through the fast transform kernel where that is quicker.

    Weights files find it by its class's name, which must stay that of Keras's.
    """

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        bare = not self.use_bias and self.activation is keras.activations.linear
        if training and bare:
            arguments = (inputs, ops.convert_to_tensor(self.kernel), self.strides, self.padding)
            if kernels.is_convolution_faster(*arguments):
                return kernels.convolve(*arguments, training=True)
        return kernels.convolve_padding_batch(super().call, inputs, training)


@register
class FusedBatchNormalization(keras.layers.BatchNormalization):
    """Batch normalisation that trains through TensorFlow's single CPU kernel where it can."""

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        tf = tensorflow()
        if not (tf and training and self.trainable and on_cpu()) or self.compute_dtype == "float16":
            return super().call(inputs, training=training, mask=mask)
        x, flat = ops.cast(inputs, self.compute_dtype), len(inputs.shape) != 4
        if flat:  # the kernel takes images only
            x = ops.reshape(x, (ops.shape(x)[0], -1, 1, x.shape[-1]))
        y, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            x, self.gamma, self.beta, epsilon=self.epsilon
        )
        count = ops.cast(ops.size(inputs) // inputs.shape[-1], "float32")
        variance = variance * (count - 1) / count  # Keras tracks the biased estimate
        for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving.assign(moving * self.momentum + value * (1 - self.momentum))
        return ops.reshape(y, ops.shape(inputs)) if flat else y


@register
class CosineFilters(keras.initializers.Initializer):
    """The lowest frequencies of the cosine transform over rows, columns and channels.

    The second half of the filters negates the first, so that a ReLU after them loses nothing.
    """

    def __call__(self, shape: Sequence[int], dtype: str | None = None) -> Tensor:
        *patch, filters = shape
        rows, columns, channels = np.indices(patch).reshape(3, -1)
        frequencies = rows + columns + _CHANNEL_FREQUENCY * np.minimum(channels, 1)
        lowest = np.argsort(frequencies, kind="stable")[: filters // 2]
        bands = _BAND_GAIN * functools.reduce(np.kron, map(_cosine_basis, patch))[:, lowest]
        return ops.convert_to_tensor(np.hstack([bands, -bands]).reshape(shape), dtype or "float32")


def _cosine_basis(size: int) -> np.ndarray:
    basis = np.cos(np.pi * np.outer(np.arange(size) + 0.5, np.arange(size)) / size)
    return basis / np.linalg.norm(basis, axis=0)


def pixel_scale(stem: Stem, names: tuple[str, ...], standardize: bool, **unused: object) -> float:
    """Check a stem, and return the top of the range that it takes pixels in.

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
        warn_if_preprocessing_is_missing(stem)
        return 255.0
    if stem not in names:
        raise ValueError(
            f"`stem` must be a Keras model or one of {', '.join(map(repr, names))}. "
            f"Received: {stem!r}"
        )
    return 1.0


def primary_types(stem: Stem) -> int:
    """Return the default number of vector capsules at each position of the stem's features."""
    return 32 if stem == "paper" else 8 if stem in ("whitened", "wide") else 16


def pretrained(stem: Stem) -> list[keras.layers.Layer]:
    return [] if isinstance(stem, str) else [stem]


def require_size(x: Tensor, least: int, remedy: str) -> None:
    sides = x.shape[1:-1]
    if min(sides) < least:
        raise ValueError(
            f"{sample_kind_of(x.shape[1:]).capitalize()}s of {format_shape(sides)} are too small "
            f"for this stem, which needs at least {format_shape([least] * len(sides))}. {remedy}"
        )


def convolution(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Apply Keras's convolution over as many axes as `x` has."""
    images = keras.layers.Conv2D if kwargs.get("use_bias", True) else Conv2D
    kinds = (keras.layers.Conv1D, images, keras.layers.Conv3D)
    return kinds[len(x.shape) - 3](*args, data_format="channels_last", **kwargs)(x)


def normalization(x: Tensor, name: str) -> Tensor:
    """Apply batch normalisation. Keras's momentum of 0.99 would lag far behind in a short run."""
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
    """Return the features on which the vector models and the plain CNN build."""
    if filters is not None:
        _checks.integer("stem_filters", filters)
    if stem == "paper":
        require_size(x, 17, 'Enlarge them, or use stem="compact".')
        return relu_convolution(x, filters or 256, 9, regularizer=regularizer)
    if stem == "residual":
        return residual_stem(x, filters or 24, regularizer)
    if stem == "wide":
        return residual_stem(x, filters or 32, regularizer, wide=True)
    if stem == "whitened":
        return whitened_stem(x, filters or 32, regularizer)
    if stem in SMALL_STEMS:
        grid = _VECTOR_GRID[sample_kind_of(x.shape[1:])]
        return compact_stem(x, grid, filters or 24, stem == "pooled", regularizer)
    return backbone_features(stem, x)


def resolve_stem(stem: Stem, shape: Sequence[int]) -> Stem:
    """Replace `"auto"`: by the paper's stem for images of about the paper's size."""
    as_in_paper = len(shape) == 3 and all(side in _PAPER_SIDES for side in shape[:-1])
    return ("paper" if as_in_paper else "compact") if stem == "auto" else stem


def matrix_stem(x: Tensor, stem: Stem, filters: int, normalized: bool = False) -> Tensor:
    """Return the features for matrix capsules. `normalized` normalises the paper's stem too."""
    stem, kind = resolve_stem(stem, x.shape[1:]), sample_kind_of(x.shape[1:])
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
    """Apply the single convolution with which both papers begin."""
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
    """Apply small normalised convolutions that halve each side until it fits `largest_grid`.

    With `pooled`, the last two halvings are max pooling, in place of strides.
    """
    halvings = _halvings(x, largest_grid)
    extra = max(max(halvings) - 2, 0)
    widths = [width * factor for factor in (1,) * extra + (1, 2, 2, 4, 4)]
    may_halve = [*range(extra), extra + 1, extra + (2 if pooled else 3)]
    for index, filters in enumerate(widths):
        factors = tuple(2 if index in may_halve[:count] else 1 for count in halvings)
        x = _conv_block(x, index, filters, regularizer, factors, pooled=pooled and index >= extra)
    return x


def whitened_stem(x: Tensor, width: int, regularizer: keras.Regularizer | None = None) -> Tensor:
    """Whiten an image's patches, pool twice, and add a residual convolution."""
    halvings = _halvings(x, _VECTOR_GRID[sample_kind_of(x.shape[1:])])
    indices = itertools.count(1)

    def unit(x: Tensor, filters: int, halving: int | None = None, pooled: bool = True) -> Tensor:
        factors = _factors(halvings, halving)
        return _conv_block(x, next(indices), filters, regularizer, factors, pooled)

    x = _whitening_block(x, width, regularizer, _factors(halvings, 2))
    for halving in range(3, max(halvings)):
        x = unit(x, width, halving, pooled=False)
    x = unit(unit(x, width, 1), 2 * width, 0)
    x = keras.layers.Add(name="stem_sum")([x, unit(x, 2 * width)])
    return unit(x, 3 * width)


def residual_stem(
    x: Tensor, width: int, regularizer: keras.Regularizer | None = None, wide: bool = False
) -> Tensor:
    """Apply a convolution, then three stages that widen, pool, and add a residual convolution.

    Strides first take larger samples down to where three halvings suffice. The `wide` stem whitens
    with its first convolution, and has more filters in its last two stages.
    """
    halvings = _halvings(x, _RESIDUAL_GRID[sample_kind_of(x.shape[1:])])
    extra, indices = max(max(halvings) - len(_RESIDUAL_WIDTHS), 0), itertools.count(1)

    def unit(x: Tensor, filters: int, halving: int | None = None, pooled: bool = False) -> Tensor:
        factors = _factors(halvings, halving)
        return _conv_block(x, next(indices), filters, regularizer, factors, pooled)

    strides = _factors(halvings, 0 if extra else None)
    if wide:
        x = _whitening_block(x, width, regularizer, strides)
    else:
        x = _conv_block(x, 0, width, regularizer, strides, pooled=False)
    for halving in range(1, extra):
        x = unit(x, width, halving)
    for stage, factor in enumerate(_WIDE_WIDTHS if wide else _RESIDUAL_WIDTHS):
        x = unit(x, width * factor, extra + stage, pooled=True)
        x = keras.layers.Add(name=f"stem_sum_{stage}")([x, unit(x, width * factor)])
    return x


def _whitening_block(
    x: Tensor, width: int, regularizer: keras.Regularizer | None, strides: tuple[int, ...]
) -> Tensor:
    """Apply a stem's first layer, which is fixed for an ordinary image.

    The cosine transform decorrelates the pixels of a natural image, and batch normalisation then
    gives each band the same variance. So whitening needs no pass over the data. Other samples,
    such as spectra, get `width` learned filters instead.
    """
    if sample_kind_of(x.shape[1:]) != "image" or x.shape[-1] not in _BANDS:
        return _conv_block(x, 0, width, regularizer, strides, pooled=False)
    x = convolution(
        x,
        2 * _BANDS[x.shape[-1]],
        _KERNEL_SIZE["image"],
        strides=strides,
        padding="same",
        use_bias=False,
        kernel_initializer=CosineFilters(),
        trainable=False,
        name="stem_conv_0",
    )
    return keras.layers.ReLU(name="stem_relu_0")(normalization(x, "stem_norm_0"))


def _factors(halvings: Sequence[int], halving: int | None) -> tuple[int, ...]:
    """Return 2 for each side that takes part in this halving, and 1 for the others."""
    return tuple(2 if halving in range(count) else 1 for count in halvings)


def _halvings(x: Tensor, largest_grid: int) -> list[int]:
    return [max(math.ceil(math.log2(side / largest_grid)), 0) for side in x.shape[1:-1]]


def _conv_block(
    x: Tensor,
    index: int,
    filters: int,
    regularizer: keras.Regularizer | None,
    factors: tuple[int, ...],
    pooled: bool,
) -> Tensor:
    """Apply a convolution, normalisation and ReLU, and shrink the sides by pooling or strides."""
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
    """Return a backbone's feature map, normalised because its scale is unknown."""
    features = backbone(x)
    if not isinstance(features, keras.KerasTensor) or len(features.shape) != len(x.shape):
        shapes = keras.tree.map_structure(lambda tensor: tensor.shape, features)
        axes = AXES[sample_kind_of(x.shape[1:])]
        raise ValueError(
            f"A backbone must return one feature map (batch, {axes}), but "
            f"`{backbone.name}` returns {shapes}. Build it with include_top=False and no pooling."
        )
    _checks.positive_integers("the backbone's output shape", features.shape[1:])
    return keras.layers.LayerNormalization(epsilon=1e-6, name="stem_norm")(features)


def equivariant_stem(
    x: Tensor,
    filters: int | None,
    orientations: int,
    mirror: bool,
    regularizer: keras.Regularizer | None = None,
) -> Tensor:
    """Return features `(batch, height, width, orientations, channels)` on a small grid.

    Both sides are halved alike, or a rotation would also stretch what the later filters see.
    """
    if (kind := sample_kind_of(x.shape[1:])) != "image":
        raise ValueError(
            f"Equivariant models rotate in the plane, so they take images and not {kind}s. Use "
            "another model, or another stem."
        )
    count = _checks.integer("orientations", orientations) * (2 if mirror else 1)
    width = (
        max(_CHANNELS // count, _MIN_FILTERS)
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
