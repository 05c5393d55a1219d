"""The classifier around any capsule encoder: one input, one output, Keras's own training step."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks, _compat
from keras_capsules._backend import Tensor, dtype_policy, register, tensorflow
from keras_capsules.layers._heads import follows_a_stack
from keras_capsules.models import _arguments, _inside, _objective, _probabilities
from keras_capsules.models._loss import (
    DECODER_UNITS,
    MARGIN_END,
    MARGIN_START,
    RECONSTRUCTION_SIZE,
    ModelWithLoss,
)
from keras_capsules.models._planning import Plan
from keras_capsules.models._scaling import scaling_for
from keras_capsules.models._task import MEASURED, checked_task
from keras_capsules.routing import Dynamic

_NO_H5 = (
    "A capsule classifier cannot be saved in the legacy .h5 format, which would lose its decoder "
    'and schedules. Use a name that ends in ".keras", or `save_weights("NAME.weights.h5")`.'
)


@register
class CapsuleClassifier(ModelWithLoss):
    """Your encoder, with input checks, losses, a decoder, pictures, runs and exports.

    Input: images `(batch, *input_shape)`. Output: scores `(batch, num_classes)`.

    A subclass passes its encoder to this constructor, and is saved as the arguments that it was
    itself given.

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
        decoder_units: Sequence[int] = DECODER_UNITS,
        reconstruction_size: int | None = RECONSTRUCTION_SIZE,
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
        flip_average: bool = False,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        given = _arguments.given(CapsuleClassifier, locals())
        standardize = given["standardize"]
        task = checked_task(input_shape, num_classes, class_names, pixel_range, multi_label)
        reconstruction_weight = _checks.number("reconstruction_weight", reconstruction_weight)
        pixel_scale = _checks.positive("pixel_scale", pixel_scale)

        with dtype_policy(dtype):
            image = keras.Input(task.image_shape, dtype="float32", name="image")
            scaling = scaling_for(
                task.image_shape,
                pixel_range=task.pixel_range,
                standardize=standardize,
                scale=pixel_scale,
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
        self.multi_label = task.multi_label
        self.pixel_scale = pixel_scale
        self.standardize = standardize
        self.flip_average = given["flip_average"]
        self.default_learning_rate = _checks.positive(
            "default_learning_rate", default_learning_rate
        )
        self._scaling, self._poses = scaling, poses
        self._stack_head = head if activations is None and follows_a_stack(head) else None

        self.pretrained = _names_within(self, pretrained)
        self._add_l2(l2_weight)
        self._add_margins(margin_start, margin_end, rising=activations is not None)
        self._add_decoder(reconstruction_weight, decoder_units, reconstruction_size)
        self._add_terms()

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

    def _own_layers(self) -> list[Any]:
        found = [inner for layer in self.layers for inner in _compat.all_layers(layer)]
        outside = (_compat.all_layers(layer) for layer in found if layer.name in self.pretrained)
        left_out = {id(layer) for part in outside for layer in part}
        return [layer for layer in found if id(layer) not in left_out]

    def _plan_run(self, plan: Plan) -> None:
        super()._plan_run(plan)
        for layer in _compat.all_layers(self):
            if isinstance(layer, Dynamic) and plan.pace:
                layer.plan(-(-plan.pace // 2))
        if self._stack_head is not None and self.jit_compile and tensorflow():
            # XLA silences the layer's own check.
            self._stack_head(self.poses(_inside.random_images(self, 4)), training=True)

    def probabilities(self, images: Any, *, batch_size: int = 32) -> np.ndarray:
        """Calibrated probabilities `(batch, classes)`. They allow for how common each class is.

        Each row sums to 1, unless the model is multi-label. A run fits the calibration, and so does
        `evaluation.calibrate`. Training or loading other weights drops it.

        Args:
            images: An array, or a dataset of batches.
            batch_size: How many of an array's images to take at once.
        """
        return _probabilities.of_model(self, images, batch_size=batch_size)

    # Looking inside.

    def poses(self, images: Any, *, batch_size: int = 32) -> np.ndarray:
        """The class capsules, `(batch, classes, dim)`.

        Args:
            images: An array, or a dataset of batches.
            batch_size: How many of an array's images to take at once.
        """
        both = self.scores_and_poses()
        return _inside.in_batches(self, lambda x: both(x)["poses"], images, batch_size)

    def couplings(self, images: Any, *, batch_size: int = 32) -> np.ndarray:
        """How the last routed layer's children chose: `(batch, *grid, types, classes)`.

        Args:
            images: An array, or a dataset of batches.
            batch_size: How many of an array's images to take at once.
        """
        return _inside.couplings(self, images, batch_size)

    def decode(self, poses: Any, *, labels: Any = None) -> np.ndarray:
        """The decoder's images for class capsules `(batch, classes, dim)`, in the model's range.

        Args:
            poses: As `poses` gives them, perhaps changed.
            labels: The classes to decode. By default those with the longest pose.
        """
        return ops.convert_to_numpy(self._scaling.from_unit(self._decode(poses, labels)))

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
        frozen = _arguments.frozen_places(self._parts())
        config = {**_arguments.config_of(self, self._constructed_as), "frozen_layers": frozen}
        return config | {name: list(value) for name in MEASURED if (value := getattr(self, name))}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        frozen = config.pop("frozen_layers", [])
        measured = {name: tuple(config.pop(name)) for name in MEASURED if name in config}
        model = _arguments.rebuild(cls, config, custom_objects)
        for name, value in measured.items():
            setattr(model, name, value)
        _arguments.freeze(model._parts(), frozen)
        return model

    def _parts(self) -> list[keras.layers.Layer]:
        return self.layers if self.decoder is None else [*self.layers, self.decoder]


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
