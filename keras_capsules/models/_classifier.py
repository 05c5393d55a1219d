"""The classifier around any capsule encoder: one input, one output, Keras's own training step."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks, _compat, layers
from keras_capsules._backend import Tensor, dtype_policy, register, tensorflow
from keras_capsules._labels import to_targets
from keras_capsules.layers._heads import follows_a_stack, mask_capsules
from keras_capsules.losses import MarginLoss, SpreadLoss
from keras_capsules.models import _arguments, _inside, _objective
from keras_capsules.models._fitting import ScheduledModel
from keras_capsules.models._stems import PixelScaling, unit_pixels
from keras_capsules.models._task import checked_task

MARGIN_START, MARGIN_END = 0.2, 0.9
_DECODER_UNITS, _RECONSTRUCTION_SIZE = (128, 128), 32

_NO_H5 = (
    "A capsule classifier cannot be saved in the legacy .h5 format, which would lose its decoder "
    'and schedules. Use a name that ends in ".keras", or `save_weights("NAME.weights.h5")`.'
)


@register
class CapsuleClassifier(ScheduledModel):
    """Your encoder, with input checks, losses, a decoder, pictures, runs and exports.

    Input: images `(batch, *input_shape)`. Output: scores `(batch, num_classes)`.

    A subclass passes its encoder to this constructor, and is saved as the arguments that it was
    itself given.

    Args:
        input_shape: `(height, width, channels)`.
        num_classes: At least 2.
        encoder: A Keras model or layer, or a function that applies layers, from pixels in 0..1 to
            the class capsules. It returns poses `(batch, classes, dim)`, whose lengths are the
            scores, or `(activations, poses)`, with activations `(batch, classes)`.
        reconstruction_weight: The weight of the summed squared pixel error. 0 builds no decoder.
        decoder_units: The sizes of the decoder's hidden layers.
        reconstruction_size: Longer sides are reconstructed at this size or less. None keeps them.
        l2_weight: The weight of the summed squares of the encoder's kernels. A kernel with a
            regulariser of its own keeps that instead.
        pretrained: Layers or models within the encoder that L2 and Muon leave alone.
        margin_start, margin_end: With activations, a `SpreadLoss`'s margin rises between these
            over the run.
        default_learning_rate: The peak rate of `compile(optimizer="auto")`.
        multi_label: Whether an image may belong to several classes.
        class_names: Kept with the model and its exports.
        pixel_range: The lowest and highest pixel value of the input.
        pixel_scale: The encoder gets pixels from 0 to this. Many pretrained networks want 255.
        standardize: Give each image zero mean and unit variance, inside the model.
        dtype: A Keras dtype policy, by default the global one. Layers that already exist keep
            their own.

    >>> from keras_capsules import layers
    >>> encoder = keras.Sequential([layers.PrimaryCapsule(4, 8, 5), layers.DenseCapsule(10, 16)])
    >>> CapsuleClassifier((8, 8, 1), 10, encoder=encoder).output_shape
    (None, 10)
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls, *args, **kwargs)
        object.__setattr__(model, "_constructed_as", _arguments.Call(cls, args, kwargs))
        return model

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        encoder: Any,
        reconstruction_weight: float = 0.0005,
        decoder_units: Sequence[int] = _DECODER_UNITS,
        reconstruction_size: int | None = _RECONSTRUCTION_SIZE,
        l2_weight: float = 0.0,
        pretrained: Sequence[Any] = (),
        margin_start: float = MARGIN_START,
        margin_end: float = MARGIN_END,
        default_learning_rate: float = 5e-3,
        multi_label: bool = False,
        class_names: Sequence[str] | None = None,
        pixel_range: tuple[float, float] = (0, 255),
        pixel_scale: float = 1.0,
        standardize: bool = False,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        standardize = _arguments.given(CapsuleClassifier, locals())["standardize"]
        task = checked_task(input_shape, num_classes, class_names, pixel_range, multi_label)
        reconstruction_weight = _checks.number("reconstruction_weight", reconstruction_weight)
        pixel_scale = _checks.positive("pixel_scale", pixel_scale)

        with dtype_policy(dtype):
            image = keras.Input(task.image_shape, dtype="float32", name="image")
            scaling = PixelScaling(
                pixel_range=task.pixel_range,
                standardize=standardize,
                scale=pixel_scale,
                name="pixel_scaling",
            )
            encoder = self._storable(encoder, task.image_shape)
            activations, poses = _class_capsules(encoder(scaling(image)), task.num_classes)
            head = _objective.ClassScores(name="scores")
            if activations is None:
                scores = head(poses)
            elif reconstruction_weight:
                scores = _objective.ClassActivations(name="scores")([activations, poses])
            else:
                scores = activations
            super().__init__(image, scores, **kwargs)

        self.encoder = encoder if isinstance(encoder, keras.layers.Layer) else None
        self.image_shape = task.image_shape
        self.num_classes = task.num_classes
        self.class_names = task.class_names
        self.pixel_range = task.pixel_range
        self.multi_label = task.multi_label
        self.pixel_scale = pixel_scale
        self.standardize = standardize
        self.default_learning_rate = _checks.positive(
            "default_learning_rate", default_learning_rate
        )
        self._scaling, self._poses = scaling, poses
        self._stack_head = head if activations is None and follows_a_stack(head) else None

        self.pretrained = _names_within(self, pretrained)
        self._penalty = _objective.EncoderL2(_checks.number("l2_weight", l2_weight))
        self._add_margins(margin_start, margin_end, rising=activations is not None)
        self._add_decoder(reconstruction_weight, decoder_units, reconstruction_size)
        self._add_terms()
        if l2_weight:
            _objective.penalize_kernels(self._own_layers(), self._penalty)

    def _storable(self, encoder: Any, image_shape: tuple[int, ...]) -> Any:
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
        elif (self.decoder_units, size) != (_DECODER_UNITS, _RECONSTRUCTION_SIZE):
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

    def _own_layers(self) -> list[Any]:
        found = [inner for layer in self.layers for inner in _compat.all_layers(layer)]
        outside = (_compat.all_layers(layer) for layer in found if layer.name in self.pretrained)
        left_out = {id(layer) for part in outside for layer in part}
        return [layer for layer in found if id(layer) not in left_out]

    # The loss.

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
        """The loss of `compile(loss="auto")`. A subclass may give another."""
        return MarginLoss() if self.margin_schedule is None else SpreadLoss()

    def _scheduled_loss(self) -> SpreadLoss | None:
        """The compiled `SpreadLoss`, alone or in a list or dict, if its margin is to rise."""
        found = (x for x in keras.tree.flatten(self.loss) if isinstance(x, SpreadLoss))
        return None if self.margin_schedule is None else next(found, None)

    def _plan_run(self, done: int, total: int | None) -> None:
        super()._plan_run(done, total)
        if self._stack_head is not None and self.jit_compile and tensorflow():
            # XLA silences the layer's own check.
            self._stack_head(self.poses(_inside.random_images(self, 4)), training=True)
        if self.margin_schedule is None:
            return
        self.margin_schedule.plan(None if total is None else total - done)
        loss = self._scheduled_loss()
        if loss is None and (self.margin_start, self.margin_end) != (MARGIN_START, MARGIN_END):
            _checks.doubt("`margin_start` and `margin_end` have no effect without a SpreadLoss.")
        if loss is not None and loss.margin not in (MARGIN_START, self.margin_start):
            warnings.warn(
                f"{type(self).__name__} sets the margin itself, so SpreadLoss(margin={loss.margin})"
                " has no effect. Give the model `margin_start` and `margin_end`.",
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
        """The compiled loss, at the current margin, plus reconstruction and L2, logged apart."""
        poses, scores = _objective.poses_behind(y_pred), y_pred
        if (spread := self._scheduled_loss()) is not None:
            # Lowering the present classes' scores is the same as widening the margin. That keeps
            # state out of the loss, where it would be neither saved nor updated on JAX.
            present = ops.cast(to_targets(keras.tree.flatten(y)[0], y_pred.shape) > 0.5, "float32")
            scores = ops.cast(y_pred, "float32") - (self._margin() - spread.margin) * present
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
        target = unit_pixels(x, self.pixel_range)
        if self._pooling != (1, 1):
            target = ops.average_pool(target, self._pooling, None, "same", "channels_last")
        errors = ops.sum(ops.square(self._decode(poses, y) - target), axis=(1, 2, 3))
        return self.reconstruction_weight * _objective.sample_mean(errors, sample_weight)

    def _decode(self, poses: Tensor, labels: Tensor) -> Tensor:
        if self.decoder is None:
            raise ValueError(
                "This model has no decoder. Build it with a `reconstruction_weight` above 0."
            )
        return ops.cast(self.decoder(mask_capsules(poses, labels)), "float32")

    # Looking inside.

    def scores_and_poses(self) -> keras.Model:
        """A plain model of the same layers, without the decoder, that returns both in a dict."""
        return keras.Model(self.input, {"scores": self.output, "poses": self._poses})

    def poses(self, images: Any, *, batch_size: int = 32) -> np.ndarray:
        """The class capsules, `(batch, classes, dim)`."""
        both = self.scores_and_poses()
        return _inside.in_batches(self, lambda x: both(x)["poses"], images, batch_size)

    def couplings(self, images: Any, *, batch_size: int = 32) -> np.ndarray:
        """How the last routed layer's children chose: `(batch, *grid, types, classes)`."""
        return _inside.couplings(self, images, batch_size)

    def decode(self, poses: Any, *, labels: Any = None) -> np.ndarray:
        """The decoder's images for class capsules `(batch, classes, dim)`, in the model's range.

        Args:
            poses: As `poses` gives them, perhaps changed.
            labels: The classes to decode. By default those with the longest pose.
        """
        low, high = self.pixel_range
        return low + (high - low) * ops.convert_to_numpy(self._decode(poses, labels))

    def reconstruct(self, images: Any, *, labels: Any = None, batch_size: int = 32) -> np.ndarray:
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

        capsules = _inside.in_batches(self, joined, images, batch_size)
        scores, poses = capsules[:, :, 0], capsules[:, :, 1:]
        if labels is None:
            labels = scores > 0.5 if self.multi_label else scores.argmax(axis=1)
        return self.decode(poses, labels=labels)

    # Saving.

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        if str(filepath).endswith((".h5", ".hdf5")):
            raise ValueError(_NO_H5)
        return super().save(filepath, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        if _compat.is_saving_legacy_h5():
            raise ValueError(_NO_H5)
        frozen = [place for place, layer in _places(self._parts()) if not layer.trainable]
        return {**_arguments.config_of(self, self._constructed_as), "frozen_layers": frozen}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        frozen = config.pop("frozen_layers", [])
        model = _arguments.rebuild(cls, config, custom_objects)
        if any(isinstance(entry, str) for entry in frozen):  # release 0.1 stored the outer names
            for layer in model._parts():
                if layer.name in frozen and layer.trainable:
                    layer.trainable = False
        elif frozen:
            for place, layer in _places(model._parts()):
                if layer.trainable == (place in frozen):
                    layer.trainable = place not in frozen
        return model

    def _parts(self) -> list[keras.layers.Layer]:
        return self.layers if self.decoder is None else [*self.layers, self.decoder]


def _places(parts: Sequence[Any]) -> Iterator[tuple[list[int], Any]]:
    """Each layer with its path of positions. Automatic names differ from one build to the next."""
    for position, part in enumerate(parts):
        yield [position], part
        for place, inner in _places(part.layers if isinstance(part, keras.Model) else []):
            yield [position, *place], inner


def _names_within(model: keras.Model, parts: Sequence[Any]) -> tuple[str, ...]:
    """Layers as their names, which is how a config refers to them."""
    listed = parts if isinstance(parts, list | tuple) else [parts]
    names = tuple(str(getattr(part, "name", part)) for part in listed)
    if unknown := set(names) - {layer.name for layer in _compat.all_layers(model)}:
        raise ValueError(f"`pretrained` holds {unknown.pop()!r}, which is not in the encoder.")
    return names


def _class_capsules(result: Any, classes: int) -> tuple[Tensor, Tensor]:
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
