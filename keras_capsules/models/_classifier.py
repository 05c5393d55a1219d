"""The classifier around any capsule encoder: one input, one output, Keras's own training step.

In order: the constructor, `compile`, `fit`, and one step (`call`, then `compute_loss`). `_inputs`
checks the data for `fit`, and `_schedules` times what changes during it.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks, _compat, kernels
from keras_capsules._backend import Tensor, dtype_policy, on_cpu, register, tensorflow
from keras_capsules.layers import follows_a_stack, mask_capsules
from keras_capsules.losses import MarginLoss, SpreadLoss
from keras_capsules.metrics import CapsuleAccuracy
from keras_capsules.models import (
    _inputs,
    _inspection,
    _optimization,
    _replicas,
    _schedules,
    _serialization,
)
from keras_capsules.models._metric_labels import Metrics, for_any_labels
from keras_capsules.models._poses import (
    ClassActivations,
    ClassScores,
    checked_decoder,
    dense_decoder,
    poses_of,
    reconstruction_pooling,
    split_encoder_output,
    with_poses,
)
from keras_capsules.models._scaling import scaling_for
from keras_capsules.models._schedules import SchedulePlan
from keras_capsules.routing import Routing
from keras_capsules.task import (
    FamiliarityStatistics,
    Preprocessing,
    checked_task,
    forget_measurements,
    task_of,
    to_targets,
)

Encoder: TypeAlias = Callable[[Tensor], Tensor | tuple[Tensor, Tensor]]
Policy: TypeAlias = str | keras.DTypePolicy | None

MARGIN_START, MARGIN_END = 0.2, 0.9
DECODER_UNITS, RECONSTRUCTION_SIZE = (128, 128), 32


@register
class CapsuleClassifier(
    _inputs.InputChecksMixin,
    _inspection.InspectionMixin,
    _serialization.SerializationMixin,
    _compat.Model,
):
    """Your encoder, with input checks, losses, a decoder, pictures, runs and exports.

    Input: images `(batch, *input_shape)`. Output: scores `(batch, num_classes)`.

    A subclass passes its encoder to this constructor, and is saved as the arguments that it was
    itself given. If it lists their names in `stored_arguments`, it is saved as its present
    attributes of those names instead.

    Args:
        input_shape: `(height, width, channels)`; for signals `(steps, channels)`, and for volumes
            `(depth, height, width, channels)`.
        num_classes: At least 2.
        encoder: A Keras model or layer, or a function that applies layers, from pixels in 0..1 to
            the class capsules. It returns poses `(batch, classes, dim)`, whose lengths are the
            scores, or `(activations, poses)`, with activations `(batch, classes)`.
        reconstruction_weight: The weight of the summed squared pixel error. 0 builds no decoder.
        decoder: A Keras model or layer in place of the dense decoder. It maps the class capsules
            `(batch, classes, dim)`, of which all but the sample's own are zero, to pixels in 0..1
            of the `input_shape`.
        decoder_units: The sizes of the dense decoder's hidden layers.
        reconstruction_size: Longer sides are reconstructed at this size or less, and signals and
            volumes at about as many values. None keeps them.
        l2_weight: The weight of the summed squares of the encoder's kernels. A kernel with a
            regulariser of its own keeps that instead.
        pretrained: Layers or models within the encoder that L2 and Muon leave alone.
        margin_start, margin_end: With activations, a `SpreadLoss`'s margin rises between these
            in training. Validation and `evaluate` use `margin_end`.
        default_learning_rate: The peak rate of `compile(optimizer="auto")`.
        multi_label: Whether an image may belong to several classes.
        class_names: Kept with the model and its exports.
        pixel_range: The lowest and highest pixel value of the input. Signals need none: the
            encoder gets each channel at zero mean and unit variance, as measured in training.
        pixel_scale: The encoder gets pixels from 0 to this. Many pretrained networks want 255.
        standardize: Give each image zero mean and unit variance, inside the model.
        flip_average: Outside training, the scores are the mean of the sample's and its mirror
            image's, at twice the cost. Train with the `flip` augmentation. Poses and couplings
            stay the sample's own.
        dtype: A Keras dtype policy, by default the global one. Layers that already exist keep
            their own.

    >>> from keras_capsules import layers
    >>> encoder = keras.Sequential([layers.PrimaryCapsule(4, 8, 5), layers.DenseCapsule(10, 16)])
    >>> CapsuleClassifier((8, 8, 1), 10, encoder=encoder).output_shape
    (None, 10)
    """

    stored_arguments: ClassVar[tuple[str, ...]] = (
        *("encoder", "reconstruction_weight", "decoder_units", "reconstruction_size", "l2_weight"),
        *("pretrained", "margin_start", "margin_end", "default_learning_rate"),
        *("pixel_range", "pixel_scale", "standardize", "flip_average"),
    )

    default_muon: bool = False  # for `compile`
    # The length of the schedules, if `compile` or a run has fixed it, and their pace.
    schedule_steps: int | None = None
    schedule_pace: int | None = None
    # What was measured on the present weights, and real samples to check a lossy export on.
    calibration: tuple[float, ...] | None = None
    thresholds: tuple[float | None, ...] | None = None
    value_scale: Sequence[float] | None = None
    familiarity_statistics: FamiliarityStatistics | None = None
    check_samples: np.ndarray | None = None
    # How a sample of another size is brought to the model's shape.
    reading: Preprocessing | None = None

    # Building. Weights files name the attributes that hold layers and metrics, so those must stay.

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        encoder: Encoder,
        reconstruction_weight: float = 0.0005,
        decoder: keras.layers.Layer | None = None,
        decoder_units: Sequence[int] = DECODER_UNITS,
        reconstruction_size: int | None = RECONSTRUCTION_SIZE,
        l2_weight: float = 0.0,
        pretrained: Sequence[keras.layers.Layer | str] = (),
        margin_start: float = MARGIN_START,
        margin_end: float = MARGIN_END,
        default_learning_rate: float = 5e-3,
        multi_label: bool = False,
        class_names: Sequence[str] | None = None,
        pixel_range: tuple[float, float] = (0, 255),
        pixel_scale: float = 1.0,
        standardize: bool = False,
        flip_average: bool = False,
        dtype: Policy = None,
        **kwargs: Any,
    ) -> None:
        kwargs = _serialization.keras_keywords(CapsuleClassifier, kwargs)
        task = checked_task(input_shape, num_classes, class_names, pixel_range, multi_label)
        reconstruction_weight = _checks.number("reconstruction_weight", reconstruction_weight)
        pixel_scale = _checks.positive("pixel_scale", pixel_scale)
        standardize = _checks.boolean("standardize", standardize)

        with dtype_policy(dtype):
            image = keras.Input(task.image_shape, dtype="float32", name="image")
            scaling = scaling_for(task.image_shape, task.pixel_range, standardize, pixel_scale)
            encoder = self._saveable_encoder(encoder, task.image_shape)
            activations, poses = split_encoder_output(encoder(scaling(image)), task.num_classes)
            head = ClassScores(name="scores")
            if activations is None:
                scores = head(poses)
            elif reconstruction_weight:
                scores = ClassActivations(name="scores")([activations, poses])
            else:
                scores = activations
            super().__init__(image, scores, **kwargs)

        self.encoder = encoder if isinstance(encoder, keras.layers.Layer) else None
        self.image_shape, self.reading = task.image_shape, task.reading
        self.num_classes = task.num_classes
        self.class_names = task.class_names
        self.multi_label = task.multi_label
        self.pixel_scale = pixel_scale
        self.standardize = standardize
        self.flip_average = _checks.boolean("flip_average", flip_average)
        self.default_learning_rate = _checks.positive(
            "default_learning_rate", default_learning_rate
        )
        self.pretrained = _optimization.pretrained_names(self, pretrained)
        self._scaling, self._poses = scaling, poses
        object.__setattr__(self, "_traced_ranks", {})  # Keras would track a dict
        self._stack_head = head if activations is None and follows_a_stack(head) else None

        self._penalty = _optimization.EncoderL2(_checks.number("l2_weight", l2_weight))
        if l2_weight:
            _optimization.penalize_kernels(_optimization.trained_layers(self), self._penalty)
        self._add_margins(margin_start, margin_end, rising=activations is not None)
        self._add_decoder(decoder, reconstruction_weight, decoder_units, reconstruction_size)
        self._add_loss_terms()

    def _add_margins(self, start: float, end: float, rising: bool) -> None:
        self.margin_start = _checks.number("margin_start", start, high=1)
        self.margin_end = _checks.number("margin_end", end, low=self.margin_start, high=1)
        self.margin_schedule: keras.layers.Layer = (
            _schedules.MarginSchedule(name="margin_schedule") if rising else None
        )
        if not rising and (start, end) != (MARGIN_START, MARGIN_END):
            _checks.warn(
                "`margin_start` and `margin_end` have no effect, as the encoder returns no "
                "activations. Set margins on the loss: compile(loss=MarginLoss(...))."
            )

    def _add_decoder(
        self, own: keras.layers.Layer | None, weight: float, units: Sequence[int], size: int | None
    ) -> None:
        self.reconstruction_weight = weight
        self.decoder_units = _checks.positive_integers("decoder_units", units)
        self.reconstruction_size = size and _checks.integer("reconstruction_size", size)
        self._has_own_decoder = own is not None
        self._pooling = reconstruction_pooling(self.image_shape, size if own is None else None)
        shapes = (self._poses.shape, self.image_shape)
        self.decoder = None if own is None else checked_decoder(own, weight, *shapes)
        if weight and own is None:
            self.decoder = dense_decoder(*shapes, self._pooling, units, self.dtype_policy)
        elif (self.decoder_units, self.reconstruction_size) != (DECODER_UNITS, RECONSTRUCTION_SIZE):
            _checks.warn(
                "`decoder_units` and `reconstruction_size` have no effect with "
                "reconstruction_weight=0 or a `decoder` of your own, which build no dense decoder."
            )

    def _add_loss_terms(self) -> None:
        """Add a metric for each term of the loss, and name those that a wrapping model loses."""
        weights = {"reconstruction": self.reconstruction_weight, "l2": self.l2_weight}
        terms = [term for term, weight in weights.items() if weight]
        if self.margin_schedule is None or terms:
            terms.insert(0, "margin" if self.margin_schedule is None else "spread")
        self._terms = {term: keras.metrics.Mean(name=f"{term}_loss") for term in terms}
        parts = {"reconstruction loss": self.decoder, "rising margin": self.margin_schedule}
        if missing := [name for name, part in parts.items() if part is not None]:
            self._scaling.warning_if_wrapped = (
                f"This {type(self).__name__} is being trained inside another model, which goes "
                f"without its {' and '.join(missing)}. To keep all, train the classifier itself, "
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
        """Return the spread loss's margin at this point of training."""
        if self.margin_schedule is None:
            raise AttributeError("Only a classifier with activations has a rising `margin`.")
        return float(ops.convert_to_numpy(self._margin()))

    # Compiling.

    def compile(
        self,
        optimizer: str | keras.optimizers.Optimizer = "auto",
        loss: str | Callable[[Tensor, Tensor], Tensor] = "auto",
        *,
        metrics: Metrics = "auto",
        learning_rate: float | None = None,
        schedule_steps: int | None = None,
        muon: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """Configure training. Other arguments are those of `keras.Model.compile`.

        Args:
            optimizer: `"auto"` is Adam, with a warm-up and a cosine decay over each `fit`.
            loss: `"auto"` is the model's `default_loss`.
            metrics: `"auto"` is `accuracy`. Keras's metrics take integer and one-hot labels alike.
            learning_rate: The peak rate of the `"auto"` optimiser.
            schedule_steps: The length of the schedules in batches, counted over all calls to
                `fit`. By default each `fit` works out its own length. It takes more than 20 epochs
                for a ceiling: only the decay of the learning rate is then spread over them all.
            muon: Have the `"auto"` optimiser train the inner convolutions with Muon. That is
                the default for `CapsNet` and `STMCapsNet` with the paper's stem.
        """
        if muon is None:
            muon = self.default_muon and optimizer == "auto"
        muon = _checks.boolean("muon", muon)
        if optimizer == "auto":
            rate = self.default_learning_rate if learning_rate is None else learning_rate
            optimizer = _optimization.scheduled_optimizer(rate, muon)
        elif muon:
            raise ValueError('`muon` belongs to optimizer="auto". Leave out one of the two.')
        elif learning_rate is not None:
            raise ValueError(
                '`learning_rate` belongs to optimizer="auto". Set the rate on your own optimiser.'
            )
        if schedule_steps is not None:
            schedule_steps = _checks.integer("schedule_steps", schedule_steps)
        _optimization.select_for_muon(optimizer, self, _optimization.trained_layers(self))
        accuracy = [CapsuleAccuracy(multi_label=self.multi_label)]
        super().compile(
            optimizer=optimizer,
            loss=self.default_loss() if loss == "auto" else loss,
            metrics=accuracy if metrics == "auto" else for_any_labels(metrics, self.multi_label),
            weighted_metrics=for_any_labels(kwargs.pop("weighted_metrics", None), self.multi_label),
            **kwargs,
        )
        _replicas.prepare_replicas(self)
        self._traced_ranks.clear()
        self._requested_jit = kwargs.get("jit_compile", "auto")
        self.schedule_steps, self.schedule_pace = schedule_steps, None
        if schedule_steps:
            self._plan_schedules(SchedulePlan(0, schedule_steps, schedule_steps))

    def default_loss(self) -> keras.losses.Loss:
        """Return the loss of `compile(loss="auto")`. A subclass may give another.

        Here it is `MarginLoss`, or `SpreadLoss` where the capsules have activations.
        """
        return MarginLoss() if self.margin_schedule is None else SpreadLoss()

    # Training. Each method checks its data, and then calls Keras's own.
    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Check the data, plan the schedules for this run, and call `keras.Model.fit`."""
        arguments = _inputs.bind_arguments(super().fit, args, kwargs)
        _inputs.check_fit_arguments(arguments)
        callbacks = _inputs.listed_callbacks(arguments["callbacks"])
        task = task_of(self)
        training, validation, scale = _inputs.check_fit_data(task, arguments)
        steps = _inputs.steps_per_epoch(arguments)
        self.reading = getattr(arguments["x"], "reading", None) or self.reading  # of loaded data
        arguments |= {"x": training.x, "validation_data": validation and validation.x}
        self._retrace_if_ranks_change("train", training.ranks)
        if validation or arguments["validation_split"]:
            self._retrace_if_ranks_change("test", (validation or training).ranks)

        def plan_from(epoch: int) -> None:
            plan = _schedules.plan_of_fit(epoch, arguments["epochs"], steps)
            if total := self.schedule_steps:
                done = _schedules.batches_taken(self.optimizer)
                plan = SchedulePlan(done, total, self.schedule_pace or total)
            self._plan_schedules(plan, callbacks)

        if not self.compiled:
            return super().fit(**arguments)  # which refuses, and so leaves the calibration alone
        plan_from(arguments["initial_epoch"])
        if callbacks and not isinstance(arguments["callbacks"], keras.callbacks.CallbackList):
            arguments["callbacks"] = [_schedules.ReplanOnFirstEpoch(plan_from), *callbacks]
        forget_measurements(self)
        self.value_scale = scale
        self.check_samples = _inputs.spread_samples(task, arguments["x"])
        try:
            return super().fit(**_inputs.batched(arguments))
        finally:
            self.value_scale = scale  # a callback may have restored an earlier epoch

    def _plan_schedules(
        self, plan: SchedulePlan, callbacks: Sequence[keras.callbacks.Callback] = ()
    ) -> None:
        """Time the learning rate, the routings and the margin for a run of this length."""
        _schedules.plan_optimizer(self, plan, callbacks)
        for layer in _compat.all_layers(self):
            if isinstance(layer, Routing) and plan.pace:
                layer.plan(math.ceil(plan.pace / 2))
        if self.margin_schedule is not None:
            self.margin_schedule.plan(plan.pace and plan.pace - plan.done)
            self._warn_of_unused_margins()
        if self._stack_head is not None and (not on_cpu() or (tensorflow() and self.jit_compile)):
            # There, the step holds no check for vanished capsules.
            self._stack_head(self.poses(_inspection.random_images(self, 4)), training=True)

    def _warn_of_unused_margins(self) -> None:
        loss = self._scheduled_loss()
        if loss is None and (self.margin_start, self.margin_end) != (MARGIN_START, MARGIN_END):
            _checks.warn("`margin_start` and `margin_end` have no effect without a SpreadLoss.")
        if loss is not None and loss.margin not in (MARGIN_START, self.margin_start):
            warnings.warn(
                f"{type(self).__name__} sets the margin itself, so SpreadLoss(margin={loss.margin})"
                " has no effect. Give the model `margin_start` and `margin_end`.",
                stacklevel=3,
            )

    def train_on_batch(self, *args: Any, **kwargs: Any) -> float | list[float] | dict[str, float]:
        arguments = _inputs.bind_arguments(super().train_on_batch, args, kwargs)
        self._prepare_batch("train", arguments["x"], arguments["y"], arguments["sample_weight"])
        _inputs.check_class_weight(arguments["class_weight"], self.num_classes, self.multi_label)
        if self.compiled and not self.schedule_steps and _schedules.has_ended(self.optimizer):
            # Or it would go on at the last fit's final rate.
            _schedules.plan_optimizer(self, SchedulePlan())
        logs = super().train_on_batch(**arguments)
        forget_measurements(self)
        return logs

    # One step. Keras's `train_step` calls `call`, and hands its scores to `compute_loss`.

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        """Return the scores, with the class capsules attached for the decoder (see `_poses`)."""
        min_batch_size = 2 if kernels.single_sample_is_slow(bool(training)) else 1
        if not _replicas.may_hold_fewer(inputs, min_batch_size):
            return self._scores(inputs, training, mask)
        inputs = ops.convert_to_tensor(inputs)
        scores = self._scores(kernels.pad_batch(inputs, min_batch_size), training, mask)
        count, poses = ops.shape(inputs)[0], poses_of(scores)
        return with_poses(scores[:count], None if poses is None else poses[:count])

    def _scores(self, inputs: Tensor, training: bool | None, mask: Tensor) -> Tensor:
        if training or not self.flip_average:
            return super().call(inputs, training=training, mask=mask)
        flipped = keras.tree.map_structure(lambda x: ops.flip(x, len(self.image_shape) - 1), inputs)
        mirrored = super().call(flipped, training=training, mask=mask)
        # The unflipped sample comes last, because inspection reads the latest call.
        unflipped = super().call(inputs, training=training, mask=mask)
        return with_poses((unflipped + mirrored) / 2, poses_of(unflipped))

    def compute_loss(
        self,
        x: Tensor = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        """Return the compiled loss plus reconstruction and L2, which are also logged apart.

        Outside training the margin is `margin_end`, so that the losses of all epochs compare.
        """
        scores, count = self._apply_margin(y, y_pred, training), ops.shape(y_pred)[0]
        if training and self.margin_schedule is not None:
            self.margin_schedule.advance()
        compiled = super().compute_loss(x, y, scores, sample_weight, training)  # L2 is in it
        decoding = 0.0
        if self.decoder is not None:
            decoding = self._reconstruction_loss(x, y, poses_of(y_pred), sample_weight, training)
        if self._terms:
            self._log_terms(compiled, decoding, count)
        loss = compiled + decoding
        return _replicas.weighted_by_share(loss, count) if training else loss

    def _apply_margin(self, y: Tensor, scores: Tensor, training: bool) -> Tensor:
        """Lower the true classes' scores, which is the same as widening a spread loss's margin.

        That keeps state out of the loss, where it would be neither saved nor updated on JAX.
        """
        if (spread := self._scheduled_loss()) is None:
            return scores
        present = ops.cast(to_targets(keras.tree.flatten(y)[0], scores.shape) > 0.5, "float32")
        margin = self._margin() if training else self.margin_end
        return ops.cast(scores, "float32") - (margin - spread.margin) * present

    def _margin(self) -> Tensor:
        rise = self.margin_end - self.margin_start
        return self.margin_start + rise * self.margin_schedule.progress()

    def _scheduled_loss(self) -> SpreadLoss | None:
        """Return the compiled `SpreadLoss`, alone or in a list or dict, if its margin rises."""
        losses = (x for x in keras.tree.flatten(self.loss) if isinstance(x, SpreadLoss))
        return None if self.margin_schedule is None else next(losses, None)

    def _reconstruction_loss(
        self, x: Tensor, y: Tensor, poses: Tensor, sample_weight: Tensor, training: bool
    ) -> Tensor:
        x = ops.reshape(ops.cast(x, "float32"), (-1, *self.image_shape))
        if poses is None:  # called by hand, with scores from elsewhere
            poses = self.scores_and_poses()(x)["poses"]
        target = self._scaling.to_unit(x)
        if max(self._pooling) > 1:
            target = ops.average_pool(target, self._pooling, None, "same", "channels_last")
        axes = tuple(range(1, len(target.shape)))
        errors = ops.sum(ops.square(self._decode(poses, y, training) - target), axis=axes)
        return self.reconstruction_weight * _replicas.sample_mean(errors, sample_weight)

    def _decode(self, poses: Tensor, labels: Tensor, training: bool = False) -> Tensor:
        if self.decoder is None:
            raise ValueError(
                "This model has no decoder. Build it with a `reconstruction_weight` above 0."
            )
        masked = mask_capsules(poses, labels)
        if self._has_own_decoder:
            masked = ops.reshape(masked, (-1, *self._poses.shape[1:]))
        return ops.cast(self.decoder(masked, training=training), "float32")

    def _log_terms(self, compiled: Tensor, decoding: Tensor, count: Tensor) -> None:
        share = _replicas.sample_mean(ops.ones((1,)))  # one over the number of replicas
        penalized = (w for w in self.trainable_weights if w.regularizer is self._penalty)
        l2 = share * sum(self._penalty(weight) for weight in penalized)
        values = {"reconstruction": decoding, "l2": l2}
        for term, metric in self._terms.items():
            metric.update_state(values.get(term, compiled - l2) / share, sample_weight=count)
