"""The network of variational Bayes routing."""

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

_CONV_FILTERS = 64
_POSE = 16


@register
class VariationalCapsNet(CapsuleClassifier):
    """The smallNORB network in the code of De Sousa Ribeiro, Leontidis and Kollias (2020).

    It has the layers of `MatrixCapsNet`, with batch normalisation and `routing.VariationalBayes`.
    Its default loss is `losses.CrossEntropyLoss`, with the activations as logits.

    Input: images `(batch, *input_shape)`. Output: class activations `(batch, num_classes)`.

    Args:
        input_shape, num_classes, multi_label, class_names, pixel_range, standardize, dtype:
            As in `CapsuleClassifier`.
        conv_filters, capsule_types, stem, coordinate_addition: As in `MatrixCapsNet`.
        routing_iterations: The number of updates in each routed layer.

    >>> model = VariationalCapsNet((32, 32, 2), 5)
    >>> sum(int(keras.ops.size(weight)) for weight in model.trainable_weights)
    68714
    """

    stored_arguments = (
        *("stem", "conv_filters", "capsule_types", "coordinate_addition", "routing_iterations"),
        *("pixel_range", "standardize"),
    )

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        conv_filters: int = _CONV_FILTERS,
        capsule_types: Sequence[int] = (8, 16, 16),
        stem: _stems.Stem = "auto",
        routing_iterations: int = 3,
        coordinate_addition: bool = True,
        multi_label: bool = False,
        class_names: Sequence[str] | None = None,
        pixel_range: tuple[float, float] = (0, 255),
        standardize: bool = False,
        dtype: Policy = None,
        **kwargs: Any,
    ) -> None:
        capsule_types = _checks.positive_integers("capsule_types", capsule_types, length=3)
        iterations = _checks.integer("routing_iterations", routing_iterations)

        def encoder(x: Tensor) -> tuple[Tensor, Tensor]:
            filters = _checks.integer("conv_filters", conv_filters)
            x = _stems.matrix_stem(x, stem, filters, normalized=True)
            return _capsules(x, num_classes, capsule_types, iterations, coordinate_addition)

        super().__init__(
            input_shape,
            num_classes,
            encoder=encoder,
            reconstruction_weight=0,
            pretrained=_stems.pretrained(stem),
            pixel_scale=_stems.pixel_scale(
                stem, _stems.MATRIX_STEMS, standardize, conv_filters=conv_filters != _CONV_FILTERS
            ),
            default_learning_rate=3e-3 if isinstance(stem, str) else 1e-3,
            multi_label=multi_label,
            class_names=class_names,
            pixel_range=pixel_range,
            standardize=standardize,
            dtype=dtype,
            **keras_keywords(VariationalCapsNet, kwargs),
        )
        self.stem = stem
        self.conv_filters = conv_filters
        self.capsule_types = capsule_types
        self.coordinate_addition = coordinate_addition
        self.routing_iterations = routing_iterations

    def default_loss(self) -> keras.losses.Loss:
        return CrossEntropyLoss(multi_label=self.multi_label, from_logits=not self.multi_label)


def _capsules(
    x: Tensor, classes: int, types: Sequence[int], iterations: int, coordinate_addition: bool
) -> tuple[Tensor, Tensor]:
    grid = x.shape[1:-1]
    padding = "same" if min(grid) < _stems.SMALLEST_MATRIX_GRID else "valid"

    def primary(size: int, name: str) -> Tensor:
        y = keras.layers.Dense(types[0] * size, use_bias=False, name=f"primary_{name}")(x)
        y = keras.layers.Reshape((*grid, types[0], size))(y)
        settings = {"axis": -2, "momentum": 0.9, "epsilon": 1e-5}
        return keras.layers.BatchNormalization(**settings, name=f"primary_{name}_norm")(y)

    def routed(children: int, parents: int, area: int) -> dict[str, Any]:
        limit = math.sqrt(6 / (_POSE * area * (children + parents)))
        return {
            "routing": routing.VariationalBayes(iterations=iterations),
            "kernel_initializer": keras.initializers.RandomUniform(-limit, limit),
        }

    active = keras.layers.Activation("sigmoid")(primary(1, "logits"))
    x = keras.layers.Concatenate(name="primary_capsules")([primary(_POSE, "poses"), active])
    for index, strides in ((1, 2), (2, 1)):
        x = layers.ConvMatrixCapsule(
            types[index],
            3,
            strides=strides,
            padding=padding,
            name=f"capsules_{index}",
            **routed(types[index - 1], types[index], 3 ** len(grid)),
        )(x)
    return layers.ClassMatrixCapsule(
        classes,
        coordinate_addition=coordinate_addition,
        return_poses=True,
        name="class_capsules",
        **routed(types[2], classes, 1),
    )(x)
