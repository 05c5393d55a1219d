"""The matrix-capsule network."""

from collections.abc import Callable, Sequence
from typing import Any

from keras_capsules import _checks, layers
from keras_capsules._backend import Tensor, register
from keras_capsules.models import _arguments, _stems
from keras_capsules.models._classifier import CapsuleClassifier
from keras_capsules.models._loss import MARGIN_END, MARGIN_START
from keras_capsules.ops import _em

_CONV_FILTERS = 32
_ROUTING = (
    "routing_iterations",
    "inverse_temperature",
    "temperature",
    "variance_floor",
    "normalize_cost",
)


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

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        conv_filters: int = _CONV_FILTERS,
        capsule_types: Sequence[int] = (32, 32, 32),
        stem: Any = "auto",
        routing_iterations: int = 3,
        inverse_temperature: float | Sequence[float] = _em.INVERSE_TEMPERATURE,
        temperature: float = _em.TEMPERATURE,
        variance_floor: float = _em.VARIANCE_FLOOR,
        normalize_cost: bool = True,
        coordinate_addition: bool = True,
        margin_start: float = MARGIN_START,
        margin_end: float = MARGIN_END,
        multi_label: bool = False,
        class_names: Sequence[str] | None = None,
        pixel_range: tuple[float, float] = (0, 255),
        standardize: bool = False,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        given = _arguments.given(MatrixCapsNet, locals())
        super().__init__(**classifier_arguments(given, _encode, _CONV_FILTERS, 3e-2), **kwargs)
        _arguments.keep(self, given)


def classifier_arguments(
    given: dict[str, Any], encode: Callable[..., Any], usual_filters: int, learning_rate: float
) -> dict[str, Any]:
    """The arguments of `CapsuleClassifier` for a network with these stems and capsule layers."""
    stem, filters_set = given["stem"], given["conv_filters"] != usual_filters
    names = ("auto", "paper", "compact")
    scale = _stems.pixel_scale(stem, names, given["standardize"], conv_filters=filters_set)
    given["capsule_types"] = _checks.wholes("capsule_types", given["capsule_types"], length=3)
    return {
        **_arguments.taken_by(CapsuleClassifier, given),
        "encoder": lambda pixels: encode(pixels, given),
        "pretrained": [] if isinstance(stem, str) else [stem],
        "pixel_scale": scale,
        "reconstruction_weight": 0,
        "default_learning_rate": learning_rate if isinstance(stem, str) else 1e-3,
    }


def _encode(x: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    x = _stems.matrix_stem(x, given["stem"], _checks.whole("conv_filters", given["conv_filters"]))
    types, routing = given["capsule_types"], {name: given[name] for name in _ROUTING}
    thin = min(x.shape[1:-1]) < _stems.SMALLEST_MATRIX_GRID
    windows = {"padding": "same" if thin else "valid", **routing}
    x = layers.PrimaryMatrixCapsule(types[0], name="primary_capsules")(x)
    x = layers.ConvMatrixCapsule(types[1], 3, strides=2, name="capsules_1", **windows)(x)
    x = layers.ConvMatrixCapsule(types[2], 3, name="capsules_2", **windows)(x)
    return layers.ClassMatrixCapsule(
        given["num_classes"],
        coordinate_addition=given["coordinate_addition"],
        return_poses=True,
        name="class_capsules",
        **routing,
    )(x)
