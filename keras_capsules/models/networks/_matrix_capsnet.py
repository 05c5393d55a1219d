"""The matrix-capsule network."""

from collections.abc import Sequence
from typing import Any

from keras_capsules import _checks, layers
from keras_capsules._backend import Tensor, register
from keras_capsules.models import _stems
from keras_capsules.models._classifier import MARGIN_END, MARGIN_START, CapsuleClassifier, Policy
from keras_capsules.models._serialization import keras_keywords
from keras_capsules.ops import INVERSE_TEMPERATURE, TEMPERATURE, VARIANCE_FLOOR

_CONV_FILTERS = 32


@register
class MatrixCapsNet(CapsuleClassifier):
    """The network of "Matrix Capsules with EM Routing" (Hinton, Sabour and Frosst, 2018).

    Input: images `(batch, *input_shape)`. Output: class activations `(batch, num_classes)`.

    Args:
        input_shape, num_classes, multi_label, class_names, pixel_range, standardize, dtype:
            As in `CapsuleClassifier`.
        conv_filters: The first convolution's width (the paper's A).
        capsule_types: Types in the primary and the two convolutional capsule layers (B, C, D).
        stem: `"paper"` (one 5 by 5 convolution of stride 2), `"compact"` (reduces any image to
            at most 14 by 14), or a Keras model. `"auto"` is the paper's for images with sides of
            17 to 48.
        routing_iterations, inverse_temperature, temperature, variance_floor, normalize_cost:
            As in `ops.em_routing`.
        coordinate_addition: As in `layers.ClassMatrixCapsule`.
        margin_start, margin_end: The margin of a `SpreadLoss` rises between these over the run.

    >>> MatrixCapsNet((32, 32, 2), 5).count_params()
    317197
    """

    stored_arguments = (
        *("stem", "conv_filters", "capsule_types", "coordinate_addition", "routing_iterations"),
        *("inverse_temperature", "temperature", "variance_floor", "normalize_cost"),
        *("margin_start", "margin_end", "pixel_range", "standardize"),
    )

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        conv_filters: int = _CONV_FILTERS,
        capsule_types: Sequence[int] = (32, 32, 32),
        stem: _stems.Stem = "auto",
        routing_iterations: int = 3,
        inverse_temperature: float | Sequence[float] = INVERSE_TEMPERATURE,
        temperature: float = TEMPERATURE,
        variance_floor: float = VARIANCE_FLOOR,
        normalize_cost: bool = True,
        coordinate_addition: bool = True,
        margin_start: float = MARGIN_START,
        margin_end: float = MARGIN_END,
        multi_label: bool = False,
        class_names: Sequence[str] | None = None,
        pixel_range: tuple[float, float] = (0, 255),
        standardize: bool = False,
        dtype: Policy = None,
        **kwargs: Any,
    ) -> None:
        capsule_types = _checks.positive_integers("capsule_types", capsule_types, length=3)
        routing: dict[str, Any] = {
            "routing_iterations": routing_iterations,
            "inverse_temperature": inverse_temperature,
            "temperature": temperature,
            "variance_floor": variance_floor,
            "normalize_cost": normalize_cost,
        }

        def encoder(x: Tensor) -> tuple[Tensor, Tensor]:
            x = _stems.matrix_stem(x, stem, _checks.integer("conv_filters", conv_filters))
            thin = min(x.shape[1:-1]) < _stems.SMALLEST_MATRIX_GRID
            windows = {"padding": "same" if thin else "valid", **routing}
            primary, first, second = capsule_types
            x = layers.PrimaryMatrixCapsule(primary, name="primary_capsules")(x)
            x = layers.ConvMatrixCapsule(first, 3, strides=2, name="capsules_1", **windows)(x)
            x = layers.ConvMatrixCapsule(second, 3, name="capsules_2", **windows)(x)
            return layers.ClassMatrixCapsule(
                num_classes,
                coordinate_addition=coordinate_addition,
                return_poses=True,
                name="class_capsules",
                **routing,
            )(x)

        super().__init__(
            input_shape,
            num_classes,
            encoder=encoder,
            reconstruction_weight=0,
            pretrained=_stems.pretrained(stem),
            pixel_scale=_stems.pixel_scale(
                stem, _stems.MATRIX_STEMS, standardize, conv_filters=conv_filters != _CONV_FILTERS
            ),
            default_learning_rate=3e-2 if isinstance(stem, str) else 1e-3,
            margin_start=margin_start,
            margin_end=margin_end,
            multi_label=multi_label,
            class_names=class_names,
            pixel_range=pixel_range,
            standardize=standardize,
            dtype=dtype,
            **keras_keywords(MatrixCapsNet, kwargs),
        )
        self.stem = stem
        self.conv_filters = conv_filters
        self.capsule_types = capsule_types
        self.coordinate_addition = coordinate_addition
        self.routing_iterations = routing_iterations
        self.inverse_temperature = inverse_temperature
        self.temperature = temperature
        self.variance_floor = variance_floor
        self.normalize_cost = normalize_cost
