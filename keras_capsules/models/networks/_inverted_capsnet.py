"""The network of inverted dot-product attention routing."""

import math
from collections.abc import Sequence
from typing import Any

import keras

from keras_capsules import _checks, layers, routing
from keras_capsules._backend import Tensor, register
from keras_capsules.losses import CrossEntropyLoss
from keras_capsules.models import _stems
from keras_capsules.models._classifier import CapsuleClassifier, Policy
from keras_capsules.models._serialization import keras_keywords
from keras_capsules.ops import subsample

_POSE = 16
_PAPER_BLOCKS = ((64, 1),) * 3 + ((128, 2),) + ((128, 1),) * 3  # filters, strides
_UNPADDED_FROM = 14


@register
class InvertedCapsNet(CapsuleClassifier):
    """The CIFAR-10 network of Tsai, Srivastava, Goh and Salakhutdinov (2020).

    Three layers of 4 by 4 poses use `routing.InvertedAttention`, and one dense unit scores each
    class's pose. Its default loss is `losses.CrossEntropyLoss`.

    Input: images `(batch, *input_shape)`. Output: a softmax `(batch, num_classes)`, or with
    `multi_label` a sigmoid for each class.

    Args:
        input_shape, num_classes, multi_label, class_names, pixel_range, standardize, dtype:
            As in `CapsuleClassifier`.
        stem: `"paper"` (seven residual blocks that halve the sides once), or any other stem of
            `CapsNet`.
        stem_filters: The first convolution's width, with which the others grow: 64 for the paper's
            stem, otherwise 24.
        capsule_types: Types in the primary and the two convolutional capsule layers.
        routing_iterations: Those of the class layer. Each layer below has one fewer, and at least
            one, as only that many reach the output in the paper's concurrent routing.

    >>> model = InvertedCapsNet((32, 32, 3), 10)
    >>> sum(int(keras.ops.size(weight)) for weight in model.trainable_weights)
    1828817
    """

    stored_arguments = (
        *("stem", "stem_filters", "capsule_types", "routing_iterations"),
        *("pixel_range", "standardize"),
    )

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        stem: _stems.Stem = "paper",
        stem_filters: int | None = None,
        capsule_types: Sequence[int] = (32, 32, 32),
        routing_iterations: int = 2,
        multi_label: bool = False,
        class_names: Sequence[str] | None = None,
        pixel_range: tuple[float, float] = (0, 255),
        standardize: bool = False,
        dtype: Policy = None,
        **kwargs: Any,
    ) -> None:
        scale = _stems.pixel_scale(
            stem, _stems.VECTOR_STEMS, standardize, stem_filters=stem_filters
        )
        capsule_types = _checks.positive_integers("capsule_types", capsule_types, length=3)
        top = _checks.integer("routing_iterations", routing_iterations)

        def encoder(x: Tensor) -> tuple[Tensor, Tensor]:
            paper = stem == "paper"
            x = _paper_stem(x, stem_filters) if paper else _stems.vector_stem(x, stem, stem_filters)
            poses = _class_poses(x, num_classes, capsule_types, top)
            return _scores(poses, multi_label), poses

        super().__init__(
            input_shape,
            num_classes,
            encoder=encoder,
            reconstruction_weight=0,
            pretrained=_stems.pretrained(stem),
            pixel_scale=scale,
            default_learning_rate=5e-3 if stem in _stems.SMALL_STEMS else 1e-3,
            multi_label=multi_label,
            class_names=class_names,
            pixel_range=pixel_range,
            standardize=standardize,
            dtype=dtype,
            **keras_keywords(InvertedCapsNet, kwargs),
        )
        self.stem = stem
        self.stem_filters = stem_filters
        self.capsule_types = capsule_types
        self.routing_iterations = routing_iterations

    def default_loss(self) -> keras.losses.Loss:
        return CrossEntropyLoss(multi_label=self.multi_label)


def _class_poses(x: Tensor, classes: int, types: Sequence[int], top: int) -> Tensor:
    grid = x.shape[1:-1]
    x = keras.layers.Dense(types[0] * _POSE, use_bias=False, name="primary_poses")(x)
    x = keras.layers.Reshape((*grid, types[0], _POSE))(x)
    x = keras.layers.LayerNormalization(epsilon=1e-5, name="primary_norm")(x)
    # Matrix capsules travel with an activation, which this routing ignores.
    x = keras.ops.pad(x, [(0, 0)] * (len(grid) + 2) + [(0, 1)], constant_values=1)

    padding = "valid" if min(grid) >= _UNPADDED_FROM else "same"
    x = _routed(x, types[1], (3,) * len(grid), top - 2, "capsules_1", strides=2, padding=padding)
    x = _routed(x, types[2], (3,) * len(grid), top - 1, "capsules_2", padding=padding)
    x = _routed(x, classes, x.shape[1:-2], top, "class_capsules")  # one window: nothing is shared
    return keras.layers.Reshape((classes, _POSE + 1))(x)[:, :, :_POSE]


def _scores(poses: Tensor, multi_label: bool) -> Tensor:
    logits = keras.layers.Dense(1, dtype="float32", name="class_logits")(poses)
    ending = "sigmoid" if multi_label else "softmax"
    scores = keras.layers.Activation(ending, dtype="float32", name="scores")
    return scores(keras.layers.Reshape((poses.shape[1],), dtype="float32")(logits))


def _routed(
    x: Tensor, types: int, window: tuple[int, ...], iterations: int, name: str, **kwargs: Any
) -> Tensor:
    deviation = math.sqrt(types / (4 * math.prod(window) * x.shape[-2]))
    return layers.ConvMatrixCapsule(
        types,
        window,
        routing=routing.InvertedAttention(iterations=max(iterations, 1)),
        kernel_initializer=keras.initializers.RandomNormal(0, deviation),
        name=name,
        **kwargs,
    )(x)


def _paper_stem(x: Tensor, width: int | None) -> Tensor:
    width = 64 if width is None else _checks.integer("stem_filters", width)

    def normalized(x: Tensor, filters: int, size: int, strides: int, name: str) -> Tensor:
        settings = {"padding": "same", "use_bias": False, "kernel_initializer": "he_normal"}
        x = _stems.convolution(x, filters, size, strides, **settings, name=f"stem_conv_{name}")
        return _stems.normalization(x, f"stem_norm_{name}")

    x = keras.layers.ReLU()(normalized(x, width, 3, 1, "0"))
    for index, (filters, strides) in enumerate(_PAPER_BLOCKS, start=1):
        filters = filters * width // 64
        shortcut = x
        if strides > 1:
            shortcut = subsample(x, [strides] * (len(x.shape) - 2))
            shortcut = normalized(shortcut, filters, 1, 1, f"{index}_shortcut")
        x = keras.layers.ReLU()(normalized(x, filters, 3, strides, f"{index}a"))
        x = keras.layers.ReLU()(normalized(x, filters, 3, 1, f"{index}b") + shortcut)
    return x
