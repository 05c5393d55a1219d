"""Efficient-CapsNet."""

import math
from collections.abc import Sequence
from typing import Any

import keras

from keras_capsules import _checks, layers, ops, routing
from keras_capsules._backend import Tensor, register
from keras_capsules.models import _stems
from keras_capsules.models._classifier import CapsuleClassifier, Policy
from keras_capsules.models._serialization import keras_keywords

_PAPER_LAYERS = ((32, 5, 1), (64, 3, 1), (64, 3, 1), (128, 3, 2))  # filters, size, strides
_SMALLEST_SIDE = 11


@register
class EfficientCapsNet(CapsuleClassifier):
    """The network of "Efficient-CapsNet" (Mazzia, Salvetti and Chiaberge, 2021).

    A depthwise convolution over the whole grid makes a few primary capsules, and
    `routing.SelfAttention` takes them to the classes.

    Input: images `(batch, *input_shape)`. Output: capsule lengths `(batch, num_classes)`.

    Args:
        input_shape, num_classes, reconstruction_weight, l2_weight, multi_label, class_names,
            pixel_range, standardize, dtype: As in `CapsuleClassifier`.
        stem: `"paper"` (four unpadded convolutions), or any other stem of `CapsNet`. `"auto"` is
            the paper's for images with sides of 17 to 48, and otherwise `"compact"`.
        stem_filters: The first convolution's width, with which the others grow: 32 for the paper's
            stem, otherwise 24.
        primary_dim, class_dim: Numbers in a primary and in a class capsule.

    >>> model = EfficientCapsNet((28, 28, 1), 10, reconstruction_weight=0)
    >>> sum(int(keras.ops.size(weight)) for weight in model.trainable_weights)
    161824
    """

    stored_arguments = (
        *("stem", "stem_filters", "primary_dim", "class_dim"),
        *("reconstruction_weight", "l2_weight", "pixel_range", "standardize"),
    )

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        stem: _stems.Stem = "auto",
        stem_filters: int | None = None,
        primary_dim: int = 8,
        class_dim: int = 16,
        reconstruction_weight: float = 0.0005,
        l2_weight: float = 0.0,
        multi_label: bool = False,
        class_names: Sequence[str] | None = None,
        pixel_range: tuple[float, float] = (0, 255),
        standardize: bool = False,
        dtype: Policy = None,
        **kwargs: Any,
    ) -> None:
        names = ("auto", *_stems.VECTOR_STEMS)
        scale = _stems.pixel_scale(stem, names, standardize, stem_filters=stem_filters)
        chosen = _stems.resolve_stem(stem, _checks.positive_integers("input_shape", input_shape))
        sizes = _checks.integer("primary_dim", primary_dim), _checks.integer("class_dim", class_dim)
        super().__init__(
            input_shape,
            num_classes,
            encoder=lambda pixels: _encode(pixels, num_classes, chosen, stem_filters, *sizes),
            reconstruction_weight=reconstruction_weight,
            **(_stems.PAPER_DECODER if chosen == "paper" and reconstruction_weight else {}),
            l2_weight=l2_weight,
            pretrained=_stems.pretrained(stem),
            pixel_scale=scale,
            default_learning_rate=3e-3 if isinstance(stem, str) else 1e-3,
            multi_label=multi_label,
            class_names=class_names,
            pixel_range=pixel_range,
            standardize=standardize,
            dtype=dtype,
            **keras_keywords(EfficientCapsNet, kwargs),
        )
        self.stem = stem
        self.stem_filters = stem_filters
        self.primary_dim = primary_dim
        self.class_dim = class_dim


def _encode(
    x: Tensor, classes: int, stem: _stems.Stem, filters: int | None, dim: int, class_dim: int
) -> Tensor:
    x = _paper_stem(x, filters) if stem == "paper" else _stems.vector_stem(x, stem, filters)
    positions, types = math.prod(x.shape[1:-1]), -(-x.shape[-1] // dim)
    if x.shape[-1] != types * dim:
        x = keras.layers.Dense(types * dim, name="stem_widening")(x)
    x = keras.layers.Reshape((positions, types * dim))(x)
    x = keras.layers.DepthwiseConv1D(positions, data_format="channels_last", name="primary_conv")(x)
    x = keras.layers.Reshape((types, dim))(x)
    x = keras.layers.Activation(ops.e_squash, name="primary_capsules")(x)
    return layers.DenseCapsule(
        classes,
        class_dim,
        routing=routing.SelfAttention(),
        kernel_initializer=keras.initializers.RandomNormal(0, (2 / (dim * types * classes)) ** 0.5),
        name="class_capsules",
    )(x)


def _paper_stem(x: Tensor, width: int | None) -> Tensor:
    _stems.require_size(x, _SMALLEST_SIDE, 'Enlarge them, or use stem="compact".')
    width = 32 if width is None else _checks.integer("stem_filters", width)
    for index, (filters, size, strides) in enumerate(_PAPER_LAYERS):
        x = _stems.convolution(
            x,
            filters * width // 32,
            size,
            strides=strides,
            activation="relu",
            kernel_initializer="he_normal",
            name=f"stem_conv_{index}",
        )
        x = _stems.normalization(x, f"stem_norm_{index}")
    return x
