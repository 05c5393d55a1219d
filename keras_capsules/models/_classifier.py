"""The classifier around any capsule encoder: one input, one output, Keras's own training step.

In order: building, `compile`, `fit` and its kin, one step (`call`, then `compute_loss`), looking
inside, and saving. `_inputs` checks the data for `fit`, and `_schedules` times what changes in it.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks, _compat, _migrate, kernels
from keras_capsules._backend import Tensor, dtype_policy, register, tensorflow
from keras_capsules._files import PathLike
from keras_capsules.layers import CapsuleDecoder, EquivariantCapsule, follows_a_stack, mask_capsules
from keras_capsules.losses import MarginLoss, SpreadLoss
from keras_capsules.metrics import CapsuleAccuracy
from keras_capsules.models import (
    _batch_checks,
    _fit_arguments,
    _inputs,
    _inspection,
    _optimization,
    _probabilities,
    _rebuilding,
    _replicas,
    _schedules,
)
from keras_capsules.models._inputs import Input
from keras_capsules.models._metric_labels import Metrics, for_any_labels
from keras_capsules.models._poses import ClassActivations, ClassScores, poses_of, with_poses
from keras_capsules.models._scaling import scaling_for
from keras_capsules.models._schedules import SchedulePlan
from keras_capsules.ops import pose_angles
from keras_capsules.routing import Routing
from keras_capsules.task import (
    MEASURED,
    Preprocessing,
    checked_task,
    forget_measurements,
    preprocessing_config,
    preprocessing_from_config,
    task_of,
    to_targets,
)

Encoder: TypeAlias = Callable[[Tensor], Tensor | tuple[Tensor, Tensor]]
Policy: TypeAlias = str | keras.DTypePolicy | None

MARGIN_START, MARGIN_END = 0.2, 0.9
DECODER_UNITS, RECONSTRUCTION_SIZE = (128, 128), 32

_NO_H5 = (
    "A capsule classifier cannot be saved in the legacy .h5 format, which would lose its decoder "
    'and schedules. Use a name that ends in ".keras", or `save_weights("NAME.weights.h5")`.'
)


@register
class CapsuleClassifier(_compat.Model):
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
        decoder_units: The sizes of the decoder's hidden layers.
        reconstruction_size: Longer sides are reconstructed at this size or less, and signals and
            volumes at about as many places. None keeps them.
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

    # The length of the schedules, where `compile` or a run has fixed it, and their `Plan.pace`.
    schedule_steps: int | None = None
    schedule_pace: int | None = None
    # What was measured on the present weights, and real samples to check a lossy export on.
    calibration: tuple[float, ...] | None = None
    thresholds: tuple[float | None, ...] | None = None
    value_scale: Sequence[float] | None = None
    check_samples: np.ndarray | None = None
    # How a sample of another size is brought to the model's shape.
    reading: Preprocessing | None = None

    _traced_ranks: dict[str, tuple[int | None, ...]]

    # Building. Weights files name the attributes that hold layers and metrics, so those must stay.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls, *args, **kwargs)
        object.__setattr__(model, "_constructed_as", _rebuilding.ConstructorCall(cls, args, kwargs))
        return model

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        encoder: Encoder,
        reconstruction_weight: float = 0.0005,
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
        kwargs = _rebuilding.keras_keywords(CapsuleClassifier, kwargs)
        task = checked_task(input_shape, num_classes, class_names, pixel_range, multi_label)
        reconstruction_weight = _checks.number("reconstruction_weight", reconstruction_weight)
        pixel_scale = _checks.positive("pixel_scale", pixel_scale)
        standardize = _checks.boolean("standardize", standardize)

        with dtype_policy(dtype):
            image = keras.Input(task.image_shape, dtype="float32", name="image")
            scaling = scaling_for(task.image_shape, task.pixel_range, standardize, pixel_scale)
            encoder = self._storable(encoder, task.image_shape)
            activations, poses = _class_capsules(encoder(scaling(image)), task.num_classes)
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
        self.pretrained = _names_within(self, pretrained)
        self._scaling, self._poses = scaling, poses
        object.__setattr__(self, "_traced_ranks", {})  # Keras would track a dict
        self._stack_head = head if activations is None and follows_a_stack(head) else None

        self._penalty = _optimization.EncoderL2(_checks.number("l2_weight", l2_weight))
        if l2_weight:
            _optimization.penalize_kernels(self._own_layers(), self._penalty)
        self._add_margins(margin_start, margin_end, rising=activations is not None)
        self._add_decoder(reconstruction_weight, decoder_units, reconstruction_size)
        self._add_terms()

    def _storable(self, encoder: Encoder, image_shape: tuple[int, ...]) -> Encoder:
        """A function cannot be saved, so it becomes a model unless a subclass brings it."""
        if not callable(encoder) or isinstance(encoder, type):
            raise ValueError(
                "`encoder` must be a Keras model, a layer or a function. For a list of layers, use "
                f"keras.Sequential(layers). Received: {encoder!r}"
            )
        arguments = self._constructed_as.arguments
        if isinstance(encoder, keras.layers.Layer) or arguments.get("encoder") is not encoder:
            return encoder
        pixels = keras.Input(image_shape)
        arguments["encoder"] = keras.Model(pixels, encoder(pixels), name="encoder")
        return arguments["encoder"]

    def _own_layers(self) -> list[keras.layers.Layer]:
        """The encoder's layers that L2 and Muon apply to."""
        found = [inner for layer in self.layers for inner in _compat.all_layers(layer)]
        outside = (_compat.all_layers(layer) for layer in found if layer.name in self.pretrained)
        left_out = {id(layer) for part in outside for layer in part}
        return [layer for layer in found if id(layer) not in left_out]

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

    def _add_decoder(self, weight: float, units: Sequence[int], size: int | None) -> None:
        self.reconstruction_weight = weight
        self.decoder_units = _checks.positive_integers("decoder_units", units)
        self.reconstruction_size = size and _checks.integer("reconstruction_size", size)
        *sides, channels = self.image_shape
        if size and len(sides) != 2:  # about as many values as an image's
            size = round(size ** (2 / len(sides)))
        self._pooling = tuple(math.ceil(side / (size or side)) for side in sides)
        self.decoder = None
        if weight:
            reduced = (
                -(-side // factor) for side, factor in zip(sides, self._pooling, strict=True)
            )
            self.decoder = CapsuleDecoder(
                (*reduced, channels),
                hidden_units=self.decoder_units,
                dtype=self.dtype_policy,
                name="decoder",
            )
            self.decoder.build((None, math.prod(self._poses.shape[1:])))
        elif (self.decoder_units, self.reconstruction_size) != (DECODER_UNITS, RECONSTRUCTION_SIZE):
            _checks.warn(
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

    # Compiling.

    def compile(
        self,
        optimizer: str | keras.optimizers.Optimizer = "auto",
        loss: str | Callable[[Tensor, Tensor], Tensor] = "auto",
        *,
        metrics: Metrics = "auto",
        learning_rate: float | None = None,
        schedule_steps: int | None = None,
        muon: bool = False,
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
            muon: Have the `"auto"` optimiser train the inner convolutions with Muon.
        """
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
        _optimization.select_for_muon(optimizer, self, self._own_layers())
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
            self._follow(SchedulePlan(0, schedule_steps, schedule_steps))

    def default_loss(self) -> keras.losses.Loss:
        """The loss of `compile(loss="auto")`. A subclass may give another.

        Here it is `MarginLoss`, or `SpreadLoss` where the capsules have activations.
        """
        return MarginLoss() if self.margin_schedule is None else SpreadLoss()

    # `fit` and its kin. Each checks its data, and then calls Keras's own.

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """`keras.Model.fit`, after checking the data and fitting the schedules to the run."""
        given = _inputs.by_name(super().fit, args, kwargs)
        _fit_arguments.check(given)
        callbacks = _fit_arguments.listed_callbacks(given["callbacks"])
        task = task_of(self)
        training, validation, scale = _inputs.checked_for_fit(task, given)
        steps = _inputs.steps_per_epoch(given)
        self.reading = getattr(given["x"], "reading", None) or self.reading  # of loaded data
        given |= {"x": training.x, "validation_data": validation and validation.x}
        self._trace_for("train", training.ranks)
        if validation or given["validation_split"]:
            self._trace_for("test", (validation or training).ranks)

        def plan_from(epoch: int) -> None:
            plan = _schedules.plan_of_fit(epoch, given["epochs"], steps)
            if total := self.schedule_steps:
                done = _schedules.batches_taken(self.optimizer)
                plan = SchedulePlan(done, total, self.schedule_pace or total)
            self._follow(plan, callbacks)

        if not self.compiled:
            return super().fit(**given)  # which refuses, and so leaves the calibration alone
        plan_from(given["initial_epoch"])
        if callbacks and not isinstance(given["callbacks"], keras.callbacks.CallbackList):
            given["callbacks"] = [_schedules.Replanning(plan_from), *callbacks]
        self.calibration, self.thresholds, self.value_scale = None, None, scale
        self.check_samples = _inputs.few_of(task, given["x"])
        try:
            return super().fit(**_inputs.batched(given))
        finally:
            self.value_scale = scale  # a callback may have restored an earlier epoch

    def _follow(
        self, plan: SchedulePlan, callbacks: Sequence[keras.callbacks.Callback] = ()
    ) -> None:
        """Time the learning rate, the routings and the margin for a run of this length."""
        _schedules.plan_optimizer(self, plan, callbacks)
        for layer in _compat.all_layers(self):
            if isinstance(layer, Routing) and plan.pace:
                layer.plan(math.ceil(plan.pace / 2))
        if self.margin_schedule is not None:
            self.margin_schedule.plan(plan.pace and plan.pace - plan.done)
            self._warn_of_idle_margins()
        if self._stack_head is not None and self.jit_compile and tensorflow():
            # XLA silences the layer's own check for vanished capsules.
            self._stack_head(self.poses(_inspection.random_images(self, 4)), training=True)

    def _warn_of_idle_margins(self) -> None:
        loss = self._scheduled_loss()
        if loss is None and (self.margin_start, self.margin_end) != (MARGIN_START, MARGIN_END):
            _checks.warn("`margin_start` and `margin_end` have no effect without a SpreadLoss.")
        if loss is not None and loss.margin not in (MARGIN_START, self.margin_start):
            warnings.warn(
                f"{type(self).__name__} sets the margin itself, so SpreadLoss(margin={loss.margin})"
                " has no effect. Give the model `margin_start` and `margin_end`.",
                stacklevel=3,
            )

    def evaluate(self, *args: Any, **kwargs: Any) -> float | list[float] | dict[str, float]:
        if _compat.is_validating(kwargs):  # `fit` has checked its validation data
            return super().evaluate(*args, **kwargs)
        given = _inputs.by_name(super().evaluate, args, kwargs)
        arrays = given["x"], given["y"], given["sample_weight"]
        x, ranks = _inputs.checked(task_of(self), *arrays, labelled=True)
        self._trace_for("test", ranks)
        return super().evaluate(**_inputs.batched({**given, "x": x}))

    def predict(self, x: Input, *args: Any, **kwargs: Any) -> np.ndarray:
        """Class scores `(batch, classes)`, each from 0 to 1. They need not sum to 1."""
        x, ranks = _inputs.checked(task_of(self), x)
        self._trace_for("predict", ranks)
        return super().predict(
            **_inputs.batched(_inputs.by_name(super().predict, (x, *args), kwargs))
        )

    def train_on_batch(self, *args: Any, **kwargs: Any) -> float | list[float] | dict[str, float]:
        given = _inputs.by_name(super().train_on_batch, args, kwargs)
        self._check_batch("train", given["x"], given["y"], given["sample_weight"])
        _fit_arguments.check_class_weight(given["class_weight"], self.num_classes, self.multi_label)
        if self.compiled and not self.schedule_steps and _schedules.has_ended(self.optimizer):
            # Or it would go on at the last fit's final rate.
            _schedules.plan_optimizer(self, SchedulePlan())
        logs = super().train_on_batch(**given)
        forget_measurements(self)
        return logs

    def test_on_batch(self, *args: Any, **kwargs: Any) -> float | list[float] | dict[str, float]:
        given = _inputs.by_name(super().test_on_batch, args, kwargs)
        self._check_batch("test", given["x"], given["y"], given["sample_weight"])
        return super().test_on_batch(**given)

    def predict_on_batch(self, x: Input) -> np.ndarray:
        self._check_batch("predict", x)
        return super().predict_on_batch(x)

    def _check_batch(self, step: str, *batch: Input) -> None:
        self._trace_for(step, _inputs.ranks_of(_batch_checks.checked(self.num_classes, batch)))

    def _trace_for(self, step: str, ranks: tuple[int | None, ...]) -> None:
        """TensorFlow cannot adapt a traced step to other ranks, as of grey images or of labels."""
        if self._traced_ranks.setdefault(step, ranks) != ranks:
            self._traced_ranks[step] = ranks
            setattr(self, f"{step}_function", None)

    # One step. Keras's `train_step` calls `call`, and hands its scores to `compute_loss`.

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        """The scores. The class capsules travel with them, for the decoder: see `_poses`."""
        least = 2 if kernels.single_sample_is_slow(bool(training)) else 1
        if not _may_hold_fewer(inputs, least):
            return self._scores(inputs, training, mask)
        inputs = ops.convert_to_tensor(inputs)
        scores = self._scores(kernels.pad_batch(inputs, least), training, mask)
        count, poses = ops.shape(inputs)[0], poses_of(scores)
        return with_poses(scores[:count], None if poses is None else poses[:count])

    def _scores(self, inputs: Tensor, training: bool | None, mask: Tensor) -> Tensor:
        if training or not self.flip_average:
            return super().call(inputs, training=training, mask=mask)
        flipped = keras.tree.map_structure(lambda x: ops.flip(x, len(self.image_shape) - 1), inputs)
        mirrored = super().call(flipped, training=training, mask=mask)
        # The sample's own comes last, as whatever looks inside the model reads the latest call.
        own = super().call(inputs, training=training, mask=mask)
        return with_poses((own + mirrored) / 2, poses_of(own))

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
        scores, count = self._at_margin(y, y_pred, training), ops.shape(y_pred)[0]
        if training and self.margin_schedule is not None:
            self.margin_schedule.advance()
        compiled = super().compute_loss(x, y, scores, sample_weight, training)  # L2 is in it
        decoding = 0.0
        if self.decoder is not None:
            decoding = self._reconstruction_loss(x, y, poses_of(y_pred), sample_weight)
        if self._terms:
            self._log_terms(compiled, decoding, count)
        loss = compiled + decoding
        return _replicas.weighted_by_share(loss, count) if training else loss

    def _at_margin(self, y: Tensor, scores: Tensor, training: bool) -> Tensor:
        """Lowering the present classes' scores is the same as widening a spread loss's margin.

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
        """The compiled `SpreadLoss`, alone or in a list or dict, if its margin is to rise."""
        found = (x for x in keras.tree.flatten(self.loss) if isinstance(x, SpreadLoss))
        return None if self.margin_schedule is None else next(found, None)

    def _reconstruction_loss(
        self, x: Tensor, y: Tensor, poses: Tensor, sample_weight: Tensor
    ) -> Tensor:
        x = ops.reshape(ops.cast(x, "float32"), (-1, *self.image_shape))
        if poses is None:  # called by hand, with scores from elsewhere
            poses = self.scores_and_poses()(x)["poses"]
        target = self._scaling.to_unit(x)
        if max(self._pooling) > 1:
            target = ops.average_pool(target, self._pooling, None, "same", "channels_last")
        axes = tuple(range(1, len(target.shape)))
        errors = ops.sum(ops.square(self._decode(poses, y) - target), axis=axes)
        return self.reconstruction_weight * _replicas.sample_mean(errors, sample_weight)

    def _decode(self, poses: Tensor, labels: Tensor) -> Tensor:
        if self.decoder is None:
            raise ValueError(
                "This model has no decoder. Build it with a `reconstruction_weight` above 0."
            )
        return ops.cast(self.decoder(mask_capsules(poses, labels)), "float32")

    def _log_terms(self, compiled: Tensor, decoding: Tensor, count: Tensor) -> None:
        share = _replicas.sample_mean(ops.ones((1,)))  # one over the number of replicas
        ours = (w for w in self.trainable_weights if w.regularizer is self._penalty)
        l2 = share * sum(self._penalty(weight) for weight in ours)
        values = {"reconstruction": decoding, "l2": l2}
        for term, metric in self._terms.items():
            metric.update_state(values.get(term, compiled - l2) / share, sample_weight=count)

    # Looking inside.

    def probabilities(self, images: Input, *, batch_size: int = 32) -> np.ndarray:
        """Calibrated probabilities `(batch, classes)`. They allow for how common each class is.

        Each row sums to 1, unless the model is multi-label. A run fits the calibration, and so does
        `evaluation.calibrate`. Training or loading other weights drops it.

        Args:
            images: An array, or a dataset of batches.
            batch_size: How many of an array's images to take at once.
        """
        return _probabilities.of_model(self, images, batch_size=batch_size)

    def poses(self, images: Input, *, batch_size: int = 32) -> np.ndarray:
        """The class capsules, `(batch, classes, dim)`.

        Args:
            images: An array, or a dataset of batches.
            batch_size: How many of an array's images to take at once.
        """
        both = self.scores_and_poses()
        return _inspection.in_batches(self, lambda x: both(x)["poses"], images, batch_size)

    def angles(
        self, images: Input, *, batch_size: int = 32, return_certainty: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """How each image is turned, as each class's capsule sees it: `(batch, classes)`.

        The encoder must end in a `layers.EquivariantCapsule`. An angle is in degrees from 0 to 360,
        anticlockwise from a direction that the model chose for the class. So compare angles only
        within a class, and read that of the predicted one.

        Args:
            images: An array, or a dataset of batches.
            batch_size: How many of an array's images to take at once.
            return_certainty: Also return how certain each angle is, as in `ops.pose_angles`.
        """
        if not self.has_angles:
            raise ValueError(
                "This model's poses hold no angle. That needs EquivariantCapsNet, or an encoder "
                "that ends in a layers.EquivariantCapsule."
            )
        poses = self.poses(images, batch_size=batch_size)
        degrees, certainty = map(_inspection.float_array, pose_angles(poses))
        return (degrees, certainty) if return_certainty else degrees

    @property
    def has_angles(self) -> bool:
        """Whether the poses turn with the image, so that `angles` applies."""
        last: Any = _compat.source_of(self._poses)
        while getattr(last, "outputs", None):
            last = _compat.source_of(last.outputs[-1])
        return isinstance(last, EquivariantCapsule)

    def couplings(self, images: Input, *, batch_size: int = 32) -> np.ndarray:
        """How the last routed layer's children chose: `(batch, *grid, types, classes)`.

        Args:
            images: An array, or a dataset of batches.
            batch_size: How many of an array's images to take at once.
        """
        return _inspection.couplings_of(self, images, batch_size)

    def decode(self, poses: Tensor, *, labels: Tensor = None) -> np.ndarray:
        """The decoder's images for class capsules `(batch, classes, dim)`, in the model's range.

        Args:
            poses: As `poses` gives them, perhaps changed.
            labels: The classes to decode. By default those with the longest pose.
        """
        return ops.convert_to_numpy(self._scaling.from_unit(self._decode(poses, labels)))

    def reconstruct(
        self, images: Input, *, labels: Tensor = None, batch_size: int = 32
    ) -> np.ndarray:
        """Decode each image's class capsule. Sides above `reconstruction_size` come back reduced.

        Args:
            images: As for `predict`.
            labels: The classes to decode. By default the predicted ones.
            batch_size: Images to encode at once.
        """
        both = self.scores_and_poses()

        def joined(x: Tensor) -> Tensor:
            outputs = {name: ops.cast(value, "float32") for name, value in both(x).items()}
            return ops.concatenate([outputs["scores"][:, :, None], outputs["poses"]], axis=2)

        capsules = _inspection.in_batches(self, joined, images, batch_size)
        scores, poses = capsules[:, :, 0], capsules[:, :, 1:]
        if labels is None:
            labels = scores > 0.5 if self.multi_label else scores.argmax(axis=1)
        return self.decode(poses, labels=labels)

    def scores_and_poses(self) -> keras.Model:
        """A plain model of the same layers, without the decoder, that returns both in a dict."""
        both = keras.Model(self.input, {"scores": self.output, "poses": self._poses})
        if not self.flip_average:
            return both
        image = keras.Input(self.image_shape, dtype="float32", name="image")
        mirrored, own = both(ops.flip(image, len(self.image_shape) - 1)), both(image)
        return keras.Model(image, {**own, "scores": (own["scores"] + mirrored["scores"]) / 2})

    # Saving and loading. New weights drop what was measured on the old ones.

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        super().set_weights(weights)
        _compat.refresh_normalizations(self)
        forget_measurements(self)

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        super().load_weights(*args, **kwargs)
        forget_measurements(self)

    def set_state_tree(self, state_tree: Mapping[str, object]) -> None:
        super().set_state_tree(state_tree)
        _compat.refresh_normalizations(self)
        forget_measurements(self)

    def save(self, filepath: PathLike, *args: Any, **kwargs: Any) -> None:
        if str(filepath).endswith((".h5", ".hdf5")):
            raise ValueError(_NO_H5)
        super().save(filepath, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        if _compat.is_saving_legacy_h5():
            raise ValueError(_NO_H5)
        return {
            **_rebuilding.config_of(self, self._constructed_as),
            "frozen_layers": _rebuilding.frozen_places(self._parts()),
            **{name: list(value) for name in MEASURED if (value := getattr(self, name))},
            **preprocessing_config(self.reading),
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: Mapping[str, object] | None = None
    ) -> Self:
        config = _migrate.classifier_config(cls, config)
        frozen = config.pop("frozen_layers", [])
        measured = {name: tuple(config.pop(name)) for name in MEASURED if name in config}
        known = {"reading": preprocessing_from_config(config.pop("reading", None))}
        model = _rebuilding.rebuild(cls, config, custom_objects)
        for name, value in (measured | known).items():
            setattr(model, name, value)
        _rebuilding.freeze(model._parts(), _migrate.freeze_named_layers(model._parts(), frozen))
        return model

    def _parts(self) -> list[keras.layers.Layer]:
        return self.layers if self.decoder is None else [*self.layers, self.decoder]

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        # Keras would store what "auto" came to here, which is very slow on another backend.
        return config and {
            **config,
            "jit_compile": self._requested_jit,
            "schedule_steps": self.schedule_steps,
        }

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def _about_to_be_cloned(self) -> None:
        raise ValueError(
            "`keras.models.clone_model` would give a plain model, without this classifier's "
            "decoder, L2 term and schedules. For a copy, use "
            "`type(model).from_config(model.get_config())`. To the scikit-learn wrappers, which "
            "clone a model, pass a function that builds and compiles it."
        )


def _may_hold_fewer(batch: Tensor, least: int) -> bool:
    """A replica's share may be empty, and a last batch may hold one sample."""
    if not hasattr(batch, "shape"):
        return False
    if isinstance(batch.shape[0], int):
        return batch.shape[0] < least
    return least > 1 or _replicas.among_several() is not None


def _names_within(model: keras.Model, parts: Sequence[keras.layers.Layer | str]) -> tuple[str, ...]:
    """Layers as their names, which is how a config refers to them."""
    listed = parts if isinstance(parts, list | tuple) else [parts]
    names = tuple(str(getattr(part, "name", part)) for part in listed)
    if unknown := set(names) - {layer.name for layer in _compat.all_layers(model)}:
        raise ValueError(f"`pretrained` holds {unknown.pop()!r}, which is not in the encoder.")
    return names


def _class_capsules(result: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """An encoder's activations, if it has any, and its poses."""
    outputs = list(result) if isinstance(result, list | tuple) else [result]
    shapes = [tuple(x.shape) if isinstance(x, keras.KerasTensor) else () for x in outputs]
    poses_fit = bool(shapes) and len(shapes[-1]) == 3 and None not in shapes[-1][1:]
    if (
        poses_fit
        and shapes[-1][1] == classes
        and [s[1:] for s in shapes[:-1]] in ([], [(classes,)])
    ):
        return (outputs[0] if len(outputs) == 2 else None), outputs[-1]
    remedy = (
        f"End it with a routed layer of {classes} capsules, such as DenseCapsule({classes}, 16)."
    )
    if [len(shape) for shape in shapes] == [2]:
        remedy = "Leave out a final CapsuleLength, or give ClassMatrixCapsule return_poses=True."
    found = keras.tree.map_structure(lambda x: str(getattr(x, "shape", x)), result)
    raise ValueError(
        f"The encoder must return poses (batch, {classes}, dim), or activations (batch, {classes}) "
        f"and poses, but returns {found}. {remedy}"
    )
