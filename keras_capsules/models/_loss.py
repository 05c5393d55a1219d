"""A classifier's whole loss: the compiled one at a rising margin, reconstruction and L2."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_capsules import _checks, layers
from keras_capsules._backend import Tensor
from keras_capsules._labels import to_targets
from keras_capsules.layers._heads import mask_capsules
from keras_capsules.losses import MarginLoss, SpreadLoss
from keras_capsules.models import _objective, _replicas
from keras_capsules.models._fitting import ScheduledModel
from keras_capsules.models._planning import Plan
from keras_capsules.models._scaling import PixelScaling
from keras_capsules.ops.fast import _lone

MARGIN_START, MARGIN_END = 0.2, 0.9
DECODER_UNITS, RECONSTRUCTION_SIZE = (128, 128), 32


class ModelWithLoss(ScheduledModel):
    """The part of `CapsuleClassifier` that computes and logs its loss."""

    image_shape: tuple[int, ...]
    flip_average: bool
    _scaling: PixelScaling
    _poses: Tensor

    def _add_l2(self, weight: float) -> None:
        self._penalty = _objective.EncoderL2(_checks.number("l2_weight", weight))
        if weight:
            _objective.penalize_kernels(self._own_layers(), self._penalty)

    def _add_margins(self, start: float, end: float, rising: bool) -> None:
        self.margin_start = _checks.number("margin_start", start, high=1)
        self.margin_end = _checks.number("margin_end", end, low=self.margin_start, high=1)
        self.margin_schedule: Any = (
            _objective.MarginSchedule(name="margin_schedule") if rising else None
        )
        if not rising and (start, end) != (MARGIN_START, MARGIN_END):
            _checks.doubt(
                "`margin_start` and `margin_end` have no effect, as the encoder returns no "
                "activations. Set margins on the loss: compile(loss=MarginLoss(...))."
            )

    def _add_decoder(self, weight: float, units: Sequence[int], size: int | None) -> None:
        self.reconstruction_weight = weight
        self.decoder_units = _checks.wholes("decoder_units", units)
        self.reconstruction_size = size and _checks.whole("reconstruction_size", size)
        *sides, channels = self.image_shape
        if size and len(sides) != 2:  # about as many values as an image's
            size = round(size ** (2 / len(sides)))
        self._pooling = tuple(math.ceil(side / (size or side)) for side in sides)
        self.decoder = None
        if weight:
            reduced = (
                -(-side // factor) for side, factor in zip(sides, self._pooling, strict=True)
            )
            self.decoder = layers.CapsuleDecoder(
                (*reduced, channels),
                hidden_units=self.decoder_units,
                dtype=self.dtype_policy,
                name="decoder",
            )
            self.decoder.build((None, math.prod(self._poses.shape[1:])))
        elif (self.decoder_units, self.reconstruction_size) != (DECODER_UNITS, RECONSTRUCTION_SIZE):
            _checks.doubt(
                "`decoder_units` and `reconstruction_size` have no effect with "
                "reconstruction_weight=0, which builds no decoder."
            )

    def _add_terms(self) -> None:
        """The terms that are logged apart, and the warning of those that need `compute_loss`."""
        weights = {"reconstruction": self.reconstruction_weight, "l2": self.l2_weight}
        terms = [term for term, weight in weights.items() if weight]
        if self.margin_schedule is None or terms:
            terms.insert(0, "margin" if self.margin_schedule is None else "spread")
        self._terms = {term: keras.metrics.Mean(name=f"{term}_loss") for term in terms}
        parts = {"reconstruction loss": self.decoder, "rising margin": self.margin_schedule}
        if lost := [name for name, part in parts.items() if part is not None]:
            self._scaling.warning_if_wrapped = (
                f"This {type(self).__name__} is being trained inside another model, which goes "
                f"without its {' and '.join(lost)}. To keep all, train the classifier itself, "
                "with your other layers in the `encoder` of a CapsuleClassifier."
            )

    @property
    def pixel_range(self) -> tuple[float, float]:
        return self._scaling.pixel_range

    @pixel_range.setter
    def pixel_range(self, bounds: Sequence[float]) -> None:
        self._scaling.pixel_range = (bounds[0], bounds[1])

    @property
    def l2_weight(self) -> float:
        return float(self._penalty.l2)

    @l2_weight.setter
    def l2_weight(self, value: float) -> None:
        self._penalty.l2 = _checks.number("l2_weight", value)

    @property
    def margin(self) -> float:
        """The spread loss's margin at this point of training."""
        if self.margin_schedule is None:
            raise AttributeError("Only a classifier with activations has a rising `margin`.")
        return float(ops.convert_to_numpy(self._margin()))

    def _margin(self) -> Tensor:
        rise = self.margin_end - self.margin_start
        return self.margin_start + rise * self.margin_schedule.progress()

    def default_loss(self) -> keras.losses.Loss:
        """The loss of `compile(loss="auto")`. A subclass may give another.

        Here it is `MarginLoss`, or `SpreadLoss` where the capsules have activations.
        """
        return MarginLoss() if self.margin_schedule is None else SpreadLoss()

    def _scheduled_loss(self) -> SpreadLoss | None:
        """The compiled `SpreadLoss`, alone or in a list or dict, if its margin is to rise."""
        found = (x for x in keras.tree.flatten(self.loss) if isinstance(x, SpreadLoss))
        return None if self.margin_schedule is None else next(found, None)

    def _plan_run(self, plan: Plan) -> None:
        super()._plan_run(plan)
        if self.margin_schedule is None:
            return
        self.margin_schedule.plan(plan.pace and plan.pace - plan.done)
        loss = self._scheduled_loss()
        if loss is None and (self.margin_start, self.margin_end) != (MARGIN_START, MARGIN_END):
            _checks.doubt("`margin_start` and `margin_end` have no effect without a SpreadLoss.")
        if loss is not None and loss.margin not in (MARGIN_START, self.margin_start):
            warnings.warn(
                f"{type(self).__name__} sets the margin itself, so SpreadLoss(margin={loss.margin})"
                " has no effect. Give the model `margin_start` and `margin_end`.",
                stacklevel=3,
            )

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        whole = functools.partial(super().call, training=training, mask=mask)
        if self.flip_average and not training:
            whole = functools.partial(_objective.flip_averaged, whole, len(self.image_shape) - 1)
        # A replica's share may be empty, and a last batch may hold one sample.
        least = 2 if _lone.is_slow(bool(training)) else 1
        if not hasattr(inputs, "shape"):
            may_be_short = False
        elif isinstance(inputs.shape[0], int):
            may_be_short = inputs.shape[0] < least
        else:
            may_be_short = least > 1 or _replicas.among_several() is not None
        if not may_be_short:
            return whole(inputs)
        inputs = ops.convert_to_tensor(inputs)
        return _objective.first_of(whole(_lone.filled_up(inputs, least)), ops.shape(inputs)[0])

    def compute_loss(
        self,
        x: Tensor = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        """The compiled loss plus reconstruction and L2, which are logged apart.

        Outside training the margin is `margin_end`, so that the losses of all epochs compare.
        """
        loss = self._whole_loss(x, y, y_pred, sample_weight, training)
        return _replicas.weighted_by_share(loss, ops.shape(y_pred)[0]) if training else loss

    def _whole_loss(
        self, x: Tensor, y: Tensor, y_pred: Tensor, sample_weight: Tensor, training: bool
    ) -> Tensor:
        poses, scores = _objective.poses_behind(y_pred), y_pred
        if (spread := self._scheduled_loss()) is not None:
            # Lowering the present classes' scores is the same as widening the margin. That keeps
            # state out of the loss, where it would be neither saved nor updated on JAX.
            present = ops.cast(to_targets(keras.tree.flatten(y)[0], y_pred.shape) > 0.5, "float32")
            margin = self._margin() if training else self.margin_end
            scores = ops.cast(y_pred, "float32") - (margin - spread.margin) * present
        if training and self.margin_schedule is not None:
            self.margin_schedule.advance()
        compiled = super().compute_loss(x, y, scores, sample_weight, training)  # L2 is in it
        if not self._terms:
            return compiled

        share = _objective.sample_mean(ops.ones((1,)))  # one over the number of replicas
        ours = (w for w in self.trainable_weights if w.regularizer is self._penalty)
        l2 = share * sum(self._penalty(weight) for weight in ours)
        decoding = 0.0 if self.decoder is None else self._decoding_error(x, y, poses, sample_weight)
        values = {"reconstruction": decoding, "l2": l2}
        for term, metric in self._terms.items():
            value = values.get(term, compiled - l2)
            metric.update_state(value / share, sample_weight=ops.shape(y_pred)[0])
        return compiled + decoding

    def _decoding_error(self, x: Tensor, y: Tensor, poses: Tensor, sample_weight: Tensor) -> Tensor:
        x = ops.reshape(ops.cast(x, "float32"), (-1, *self.image_shape))
        if poses is None:  # called by hand, with scores from elsewhere
            poses = self.scores_and_poses()(x)["poses"]
        target = self._scaling.to_unit(x)
        if max(self._pooling) > 1:
            target = ops.average_pool(target, self._pooling, None, "same", "channels_last")
        axes = tuple(range(1, len(target.shape)))
        errors = ops.sum(ops.square(self._decode(poses, y) - target), axis=axes)
        return self.reconstruction_weight * _objective.sample_mean(errors, sample_weight)

    def _decode(self, poses: Tensor, labels: Tensor) -> Tensor:
        if self.decoder is None:
            raise ValueError(
                "This model has no decoder. Build it with a `reconstruction_weight` above 0."
            )
        return ops.cast(self.decoder(mask_capsules(poses, labels)), "float32")

    def scores_and_poses(self) -> keras.Model:
        """A plain model of the same layers, without the decoder, that returns both in a dict."""
        both = keras.Model(self.input, {"scores": self.output, "poses": self._poses})
        if not self.flip_average:
            return both
        image = keras.Input(self.image_shape, dtype="float32", name="image")
        mirrored, own = both(ops.flip(image, len(self.image_shape) - 1)), both(image)
        return keras.Model(image, {**own, "scores": (own["scores"] + mirrored["scores"]) / 2})
