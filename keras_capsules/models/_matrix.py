"""The matrix-capsule network."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_capsules import _checks, layers
from keras_capsules._backend import Tensor, register
from keras_capsules._labels import to_targets
from keras_capsules.losses import SpreadLoss
from keras_capsules.models import _stems
from keras_capsules.models._classifier import CapsuleClassifier
from keras_capsules.ops import _em

_LARGEST_PAPER_SIDE = 48
_COMPACT_GRID = 14
_RISE_WITHOUT_END = 2000  # steps over which the margin rises when the run's length is unknown


@register
class MatrixCapsNet(CapsuleClassifier):
    """The network of "Matrix Capsules with EM Routing" (Hinton, Sabour and Frosst, 2018).

    Input: images `(batch, *input_shape)`. Output: class activations `(batch, num_classes)`.

    Args:
        input_shape, num_classes, multi_label, class_names, pixel_range, standardize:
            As in `CapsNet`.
        conv_filters: The first convolution's width (the paper's A).
        capsule_types: Types in the primary and the two convolutional capsule layers (B, C, D).
        stem: `"paper"` (one 5 by 5 convolution of stride 2), `"compact"` (reduces any image to
            at most 14 by 14), or a Keras model. `"auto"` is the paper's up to 48 pixels a side.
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
        conv_filters: int = 32,
        capsule_types: Sequence[int] = (32, 32, 32),
        stem: Any = "auto",
        routing_iterations: int = 3,
        inverse_temperature: float | Sequence[float] = _em.INVERSE_TEMPERATURE,
        temperature: float = _em.TEMPERATURE,
        variance_floor: float = _em.VARIANCE_FLOOR,
        normalize_cost: bool = True,
        coordinate_addition: bool = True,
        margin_start: float = 0.2,
        margin_end: float = 0.9,
        **kwargs: Any,
    ) -> None:
        _stems.check_stem(stem, ("auto", "paper", "compact"), kwargs.get("standardize", False))
        conv_filters = _checks.whole("conv_filters", conv_filters)
        types = _checks.wholes("capsule_types", capsule_types, length=3)
        margin_start = _checks.number("margin_start", margin_start, high=1)
        margin_end = _checks.number("margin_end", margin_end, low=margin_start, high=1)
        routing: dict[str, Any] = {
            "routing_iterations": routing_iterations,
            "inverse_temperature": inverse_temperature,
            "temperature": temperature,
            "variance_floor": variance_floor,
            "normalize_cost": normalize_cost,
        }

        def encode(x: Tensor) -> Tensor:
            if stem == "paper" or (stem == "auto" and max(x.shape[1:3]) <= _LARGEST_PAPER_SIDE):
                _stems.require_size(x, 17, 'Enlarge them, or use stem="compact".')
                x = _stems.relu_convolution(x, conv_filters, 5, strides=2)
            elif isinstance(stem, str):
                _stems.require_size(x, 7, "Enlarge them.")
                x = _stems.compact_stem(x, _COMPACT_GRID, conv_filters)
            else:
                x = _stems.backbone_features(stem, x)
            x = layers.PrimaryMatrixCapsule(types[0], name="primary_capsules")(x)
            x = layers.ConvMatrixCapsule(types[1], 3, strides=2, name="capsules_1", **routing)(x)
            x = layers.ConvMatrixCapsule(types[2], 3, name="capsules_2", **routing)(x)
            return layers.ClassMatrixCapsule(
                num_classes,
                coordinate_addition=coordinate_addition,
                return_poses=True,
                name="class_capsules",
                **routing,
            )(x)[0]

        super().__init__(input_shape, num_classes, encode, stem=stem, **kwargs)
        self.conv_filters = conv_filters
        self.capsule_types = types
        self.coordinate_addition = coordinate_addition
        self.margin_start = margin_start
        self.margin_end = margin_end
        for name, value in routing.items():
            setattr(self, name, value)
        self.margin_schedule = MarginSchedule(name="margin_schedule")

    @property
    def margin(self) -> float:
        """The spread loss's margin at this point of training."""
        return float(ops.convert_to_numpy(self._margin()))

    def _margin(self) -> Tensor:
        rise = self.margin_end - self.margin_start
        return self.margin_start + rise * self.margin_schedule.progress()

    def _default_loss(self) -> keras.losses.Loss:
        return SpreadLoss()

    def _default_learning_rate(self) -> float:
        return 3e-2 if isinstance(self.stem, str) else 1e-3

    def _plan_run(self, done: int, total: int | None) -> None:
        super()._plan_run(done, total)
        self.margin_schedule.plan(None if total is None else total - done)
        if isinstance(self.loss, SpreadLoss) and self.loss.margin not in (0.2, self.margin_start):
            warnings.warn(
                f"MatrixCapsNet sets the margin itself, so SpreadLoss(margin={self.loss.margin}) "
                "has no effect. Give the model `margin_start` and `margin_end`.",
                stacklevel=3,
            )

    def compute_loss(
        self,
        x: Tensor = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        """The compiled loss; a `SpreadLoss` is taken at the current margin."""
        if isinstance(self.loss, SpreadLoss):
            # Lowering the present classes' scores is the same as widening the margin. That keeps
            # state out of the loss, where it would be neither saved nor updated on JAX.
            present = ops.cast(to_targets(y, self.num_classes) > 0.5, "float32")
            y_pred = y_pred - (self._margin() - self.loss.margin) * present
        if training:
            self.margin_schedule.advance()
        return super().compute_loss(x, y, y_pred, sample_weight, training)


class MarginSchedule(keras.layers.Layer):
    """Progress from 0 to 1, which never falls back. It is a layer so that it is saved."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        # Progress at the last plan, the steps planned, and the steps taken since.
        self.state = self.add_weight(
            name="state",
            shape=(3,),
            initializer="zeros",
            trainable=False,
            aggregation="only_first_replica",
        )
        self.state.assign([0.0, float(_RISE_WITHOUT_END), 0.0])
        self.built = True

    def progress(self) -> Tensor:
        start, planned, taken = ops.unstack(ops.convert_to_tensor(self.state))
        return start + (1 - start) * ops.minimum(taken / planned, 1.0)

    def plan(self, remaining: int | None) -> None:
        """Reach 1 in `remaining` steps; None keeps the present pace."""
        if remaining is not None and remaining > 0:
            progress = float(ops.convert_to_numpy(self.progress()))
            self.state.assign([progress, float(remaining), 0.0])

    def advance(self) -> None:
        self.state.assign(self.state + ops.convert_to_tensor([0.0, 0.0, 1.0]))
