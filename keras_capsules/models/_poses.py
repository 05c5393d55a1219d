"""How the class capsules get from a classifier's `call` to its reconstruction loss.

Keras hands the loss only the model's one output, the scores. So the last layer attaches the poses
to that tensor, as Keras attaches a mask, and `compute_loss` reads them with `poses_of(y_pred)`.
"""

from typing import Any

from keras import ops

from keras_capsules import _compat
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.layers import CapsuleLength, Layer


def with_poses(scores: Tensor, poses: Tensor) -> Tensor:
    _compat.attach(scores, "capsule_poses", poses)
    return scores


def poses_of(scores: Tensor) -> Tensor:
    """None for scores that did not come straight from a classifier."""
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
