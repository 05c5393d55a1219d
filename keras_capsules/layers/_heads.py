"""Layers that read class capsules: their lengths, a mask, and a decoder."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_capsules import _checks, _compat
from keras_capsules._backend import Shape, Tensor, call_if, register, tensorflow
from keras_capsules.layers._base import Layer
from keras_capsules.layers._primary import PrimaryCapsule
from keras_capsules.layers._vector import VectorRoutedLayer
from keras_capsules.ops import SHORTEST, length, upcast
from keras_capsules.task import to_targets


class _VanishingCheck:
    """Warn once, of a batch in which no length is long enough to have a gradient."""

    def __init__(self) -> None:
        self.stack: list[str] | None = None  # the capsule layers' names, or None if unknown
        self.warned = False

    def __call__(self, lengths: Tensor) -> None:
        if self.stack != [] and not (tensorflow() and _compat.in_xla()):
            vanished = ops.stop_gradient(lengths) < 1.01 * SHORTEST
            call_if(ops.logical_and(ops.any(vanished), ops.all(vanished)), self._warn)

    def _warn(self) -> None:
        if self.warned:
            return
        self.warned = True
        names = f" after the layers {', '.join(self.stack)}" if self.stack else ""
        warnings.warn(
            f"The capsules' lengths have vanished{names}, so the model gets no gradient from this "
            "batch. Each squash makes a short capsule far shorter. Put a "
            "layers.CapsuleNormalization() after each capsule layer that feeds another. A routed "
            "layer also takes normalize=True.",
            stacklevel=1,
        )


@register
class CapsuleLength(Layer):
    """Compute each capsule's length, `(..., dim)` to `(...)`, in float32 under mixed precision.

    In training, it warns if the lengths after a stack of capsule layers have vanished.

    >>> CapsuleLength()(keras.ops.array([[[3.0, 4.0]]])).numpy()
    array([[5.]], dtype=float32)
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self._check = _VanishingCheck()

    def compute_output_spec(self, inputs: Tensor, training: bool = False) -> Tensor:
        if (earlier := _compat.layers_behind(inputs)) is not None:
            routed = {layer.name for layer in earlier if isinstance(layer, VectorRoutedLayer)}
            primary = {layer.name for layer in earlier if isinstance(layer, PrimaryCapsule)}
            is_stack = len(routed) > 1 or len(primary) > 1
            self._check.stack = sorted(routed | primary) if is_stack else []
        return keras.KerasTensor(inputs.shape[:-1], self.variable_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[:-1]

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        lengths = length(inputs)
        if training:
            self._check(lengths)
        return lengths


def follows_a_stack(layer: CapsuleLength) -> bool:
    """Return whether several squashing layers come before this one, or may do so."""
    return layer._check.stack != []


@register
class CapsuleMask(Layer):
    """Zero all capsules but the chosen ones, and flatten them for a decoder.

    Input: capsules `(batch, classes, dim)`, which keeps the longest; or `[capsules, labels]`,
    with integer, one-hot or multi-hot labels.
    Output: `(batch, classes · dim)`.

    >>> CapsuleMask()(keras.ops.array([[[1.0, 1.0], [3.0, 4.0]]])).numpy()
    array([[0., 0., 3., 4.]], dtype=float32)
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        shape = input_shape[0] if isinstance(input_shape[0], list | tuple) else input_shape
        if len(shape) != 3 or None in shape[1:]:
            raise self._shape_error("takes capsules (batch, classes, dim)", tuple(shape))
        return (shape[0], shape[1] * shape[2])

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)

    def call(self, inputs: Tensor | Sequence[Tensor]) -> Tensor:
        capsules, labels = inputs if isinstance(inputs, list | tuple) else (inputs, None)
        return ops.cast(mask_capsules(capsules, labels), self.compute_dtype)


def mask_capsules(capsules: Tensor, labels: Tensor) -> Tensor:
    """Zero all capsules but the labelled ones, or without labels the longest, and flatten them."""
    capsules = upcast(capsules)
    _, classes, dim = capsules.shape
    if labels is None:
        keep = ops.one_hot(ops.argmax(length(capsules), axis=-1), classes)
    else:
        keep = to_targets(labels, (None, classes))
    masked = capsules * ops.expand_dims(ops.cast(keep, capsules.dtype), -1)
    return ops.reshape(masked, (-1, classes * dim))


@register
class CapsuleDecoder(Layer):
    """Dense layers from masked capsules to an image (Sabour, Frosst and Hinton, 2017).

    Input: `(batch, features)`, as `CapsuleMask` gives.
    Output: `(batch, *image_shape)`, with values from 0 to 1.

    Args:
        image_shape: The shape of one reconstruction.
        hidden_units: The sizes of the ReLU layers before the sigmoid one.

    >>> CapsuleDecoder((8, 6, 1), hidden_units=(16,))(keras.ops.ones((1, 20))).shape
    TensorShape([1, 8, 6, 1])
    """

    def __init__(
        self,
        image_shape: tuple[int, ...],
        *,
        hidden_units: tuple[int, ...] = (512, 1024),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.image_shape = _checks.positive_integers("image_shape", image_shape)
        self.hidden_units = _checks.positive_integers("hidden_units", hidden_units)
        sizes = [(units, "relu") for units in self.hidden_units]
        self.dense_layers = [
            keras.layers.Dense(units, activation, dtype=self.dtype_policy)
            for units, activation in [*sizes, (math.prod(self.image_shape), "sigmoid")]
        ]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *self.image_shape)

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) != 2:
            raise self._shape_error(
                "takes (batch, features): put a CapsuleMask before it", input_shape
            )
        for layer in self.dense_layers:
            layer.build(input_shape)
            input_shape = layer.compute_output_shape(input_shape)

    def call(self, inputs: Tensor) -> Tensor:
        for layer in self.dense_layers:
            inputs = layer(inputs)
        return ops.reshape(inputs, (-1, *self.image_shape))
