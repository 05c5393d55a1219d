"""What comes before the capsules: pixel scaling and convolutional stems."""

import math
import warnings
from typing import Any

import keras
from keras import ops

from keras_capsules import _checks, _compat
from keras_capsules._backend import Shape, Tensor, on_cpu, register, tensorflow
from keras_capsules.layers._base import Layer

SMALL_STEMS = ("compact", "pooled")
VECTOR_STEMS = ("paper", *SMALL_STEMS)

_VECTOR_GRID = 8
_FURTHEST_PIXEL = 32.0  # in pixel ranges: no image lies beyond, and float16 cannot overflow


@register
class PixelScaling(Layer):
    """Bring pixels from `pixel_range` to 0..`scale`, or standardise each image.

    Every use of a classifier's layers passes through here, so this is also where a classifier
    learns that it is trained as part of another model.
    """

    def __init__(
        self,
        *,
        pixel_range: tuple[float, float],
        standardize: bool = False,
        scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.pixel_range = pixel_range
        self.standardize = standardize
        self.scale = scale
        self.warning_if_wrapped: str | None = None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if training and self.trainable and self.warning_if_wrapped:
            outermost = _compat.outermost_layer()
            if self not in (outermost, getattr(outermost, "_scaling", None)):
                warnings.warn(self.warning_if_wrapped, stacklevel=1)
        x = unit_pixels(inputs, self.pixel_range)
        if self.standardize:
            x = x - ops.mean(x, axis=(1, 2, 3), keepdims=True)
            x = x * ops.rsqrt(ops.mean(ops.square(x), axis=(1, 2, 3), keepdims=True) + 1e-4)
        return x if self.scale == 1 else x * self.scale


def unit_pixels(images: Tensor, pixel_range: tuple[float, float]) -> Tensor:
    low, high = pixel_range
    x = (ops.cast(images, "float32") - low) * (1 / (high - low))
    return ops.clip(x, -_FURTHEST_PIXEL, _FURTHEST_PIXEL)


@register
class FusedBatchNormalization(keras.layers.BatchNormalization):
    """Batch normalisation that trains through TensorFlow's single CPU kernel where it can."""

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        tf = tensorflow()
        if not (tf and training and self.trainable and on_cpu()) or self.compute_dtype == "float16":
            return super().call(inputs, training=training, mask=mask)
        y, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            ops.cast(inputs, self.compute_dtype), self.gamma, self.beta, epsilon=self.epsilon
        )
        count = ops.cast(ops.size(inputs) // inputs.shape[-1], "float32")
        variance = variance * (count - 1) / count  # Keras tracks the biased estimate
        for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving.assign(moving * self.momentum + value * (1 - self.momentum))
        return y


def pixel_scale(stem: Any, names: tuple[str, ...], standardize: bool, **unused: Any) -> float:
    """Check a stem, and give the top of the range that it takes pixels in.

    `unused` are the model's arguments that a backbone leaves without effect, if they are set.
    """
    if isinstance(stem, keras.layers.Layer):
        for name, value in unused.items():
            if value:
                _checks.doubt(f"`{name}` has no effect with a backbone as the stem. Leave it out.")
        if standardize:
            raise ValueError(
                "A backbone receives pixels in 0..255 and scales them itself, so `standardize` "
                "does not apply. Leave it off, or standardise inside the backbone."
            )
        return 255.0
    if stem not in names:
        raise ValueError(
            f"`stem` must be a Keras model or one of {', '.join(map(repr, names))}. "
            f"Received: {stem!r}"
        )
    return 1.0


def require_size(x: Tensor, least: int, remedy: str) -> None:
    height, width = x.shape[1:3]
    if min(height, width) < least:
        raise ValueError(
            f"Images of {height}x{width} are too small for this stem, which needs at least "
            f"{least}x{least}. {remedy}"
        )


def vector_stem(x: Tensor, stem: Any, filters: int | None, regularizer: Any = None) -> Tensor:
    """The features on which the vector models and the plain CNN build."""
    if filters is not None:
        _checks.whole("stem_filters", filters)
    if stem == "paper":
        require_size(x, 17, 'Enlarge them, or use stem="compact".')
        return relu_convolution(x, filters or 256, 9, regularizer=regularizer)
    if stem in SMALL_STEMS:
        return compact_stem(x, _VECTOR_GRID, filters or 24, stem == "pooled", regularizer)
    return backbone_features(stem, x)


def relu_convolution(
    x: Tensor, filters: int, size: int, strides: int = 1, regularizer: Any = None
) -> Tensor:
    """The single convolution with which both papers begin."""
    return keras.layers.Conv2D(
        filters,
        size,
        strides=strides,
        activation="relu",
        kernel_initializer="he_normal",
        kernel_regularizer=regularizer,
        data_format="channels_last",
        name="stem_conv",
    )(x)


def compact_stem(
    x: Tensor, largest_grid: int, width: int, pooled: bool = False, regularizer: Any = None
) -> Tensor:
    """Batch-normalised 3 by 3 convolutions that halve each side until it fits `largest_grid`.

    With `pooled`, the last two halvings are max pooling, in place of strides.
    """
    halvings = [max(math.ceil(math.log2(side / largest_grid)), 0) for side in x.shape[1:3]]
    extra = max(max(halvings) - 2, 0)
    widths = [width * factor for factor in (1,) * extra + (1, 2, 2, 4, 4)]
    may_halve = [*range(extra), extra + 1, extra + (2 if pooled else 3)]
    for index, filters in enumerate(widths):
        factors = tuple(2 if index in may_halve[:count] else 1 for count in halvings)
        pools = pooled and index >= extra and 2 in factors
        x = keras.layers.Conv2D(
            filters,
            3,
            strides=1 if pools else factors,
            padding="same",
            use_bias=False,
            kernel_initializer="he_normal",
            kernel_regularizer=regularizer,
            data_format="channels_last",
            name=f"stem_conv_{index}",
        )(x)
        if pools:
            x = keras.layers.MaxPooling2D(
                factors, padding="same", data_format="channels_last", name=f"stem_pool_{index}"
            )(x)
        # The usual momentum of 0.99 leaves the statistics far behind in a short run.
        x = FusedBatchNormalization(momentum=0.9, name=f"stem_norm_{index}")(x)
        x = keras.layers.ReLU(name=f"stem_relu_{index}")(x)
    return x


def backbone_features(backbone: Any, x: Tensor) -> Tensor:
    """A backbone's feature map, normalised because its scale is unknown."""
    features = backbone(x)
    if not isinstance(features, keras.KerasTensor) or len(features.shape) != 4:
        shapes = keras.tree.map_structure(lambda tensor: tensor.shape, features)
        raise ValueError(
            "A backbone must return one feature map (batch, height, width, channels), but "
            f"`{backbone.name}` returns {shapes}. Build it with include_top=False and no pooling."
        )
    _checks.wholes("the backbone's output shape", features.shape[1:])
    return keras.layers.LayerNormalization(epsilon=1e-6, name="stem_norm")(features)
