"""How the class capsules get from a classifier's `call` to its decoder, and how that is built.

Keras hands the loss only the model's one output, the scores. So the last layer attaches the poses
to that tensor, as Keras attaches a mask, and `compute_loss` reads them with `poses_of(y_pred)`.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_capsules import _compat
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.layers import CapsuleDecoder, CapsuleLength, Layer


def with_poses(scores: Tensor, poses: Tensor) -> Tensor:
    _compat.attach(scores, "capsule_poses", poses)
    return scores


def poses_of(scores: Tensor) -> Tensor:
    """Return the attached poses, or None if the scores did not come straight from a classifier."""
    return _compat.attached(scores, "capsule_poses")


@register
class ClassScores(CapsuleLength):
    """The lengths of the poses, with the poses attached."""

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        return with_poses(super().call(inputs, training), inputs)


@register
class ClassActivations(Layer):
    """The first of `[activations, poses]`, with the poses attached."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False, "dtype": "float32"})

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]

    def call(self, inputs: list[Tensor]) -> Tensor:
        return with_poses(ops.cast(inputs[0], "float32"), inputs[1])


def split_encoder_output(result: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Return an encoder's activations, or None if it has none, and its poses."""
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
    received = keras.tree.map_structure(lambda x: str(getattr(x, "shape", x)), result)
    raise ValueError(
        f"The encoder must return poses (batch, {classes}, dim), or activations (batch, {classes}) "
        f"and poses, but returns {received}. {remedy}"
    )


def reconstruction_pooling(image_shape: Shape, size: int | None) -> tuple[int, ...]:
    """Return the factor by which each side shrinks, for a `reconstruction_size`."""
    sides = image_shape[:-1]
    if size and len(sides) != 2:  # about as many values as an image has
        size = round(size ** (2 / len(sides)))
    return tuple(math.ceil(side / (size or side)) for side in sides)


def dense_decoder(
    poses_shape: Shape,
    image_shape: Shape,
    pooling: Shape,
    units: Sequence[int],
    policy: keras.DTypePolicy,
) -> CapsuleDecoder:
    sides = (-(-side // factor) for side, factor in zip(image_shape[:-1], pooling, strict=True))
    decoder = CapsuleDecoder(
        (*sides, image_shape[-1]), hidden_units=tuple(units), dtype=policy, name="decoder"
    )
    decoder.build((None, math.prod(poses_shape[1:])))
    return decoder


def checked_decoder(
    decoder: object, weight: float, poses_shape: Shape, image_shape: Shape
) -> keras.layers.Layer:
    """Build a user's decoder for class capsules of this shape, if it gives images from them."""
    if not isinstance(decoder, keras.layers.Layer):
        raise ValueError(f"`decoder` must be a Keras model or layer. Received: {decoder!r}")
    if not weight:
        raise ValueError("A `decoder` needs a `reconstruction_weight` above 0. Raise that weight.")
    shape = getattr(decoder(keras.KerasTensor(poses_shape)), "shape", None)
    if shape != (None, *image_shape):
        raise ValueError(
            f"The `decoder` must map capsules {poses_shape} to {(None, *image_shape)}, but gives "
            f"{shape}. End it with a layer that reshapes, crops or resizes."
        )
    return decoder
