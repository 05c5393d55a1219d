"""The steps of a vision transformer that Keras has no layer for."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsules._backend import Shape, Tensor, register


@register
class Tokens(keras.layers.Layer):
    """From a map of patches to a sequence: the leading tokens, then each patch with its position.

    Args:
        grid: The side of the table of positions, which is resampled to the map's size.
        leading: The number of tokens that are no patch. The class token is the first.
        antialias: As in `cubic_weights`.
        patch_size: The side of a patch, in pixels.
    """

    def __init__(
        self, grid: int, leading: int, antialias: bool, patch_size: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.grid, self.leading = grid, leading
        self.antialias, self.patch_size = antialias, patch_size

    def build(self, input_shape: Shape) -> None:
        shapes = (1, self.leading, input_shape[-1]), (self.grid, self.grid, input_shape[-1])
        self.tokens = self.add_weight(shapes[0], "zeros", name="tokens")
        self.positions = self.add_weight(shapes[1], "zeros", name="positions")

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, height, width, channels = input_shape
        return batch, height and width and self.leading + height * width, channels

    def call(self, patches: Tensor) -> Tensor:
        _, height, width, channels = patches.shape
        rows, columns = (cubic_weights(self.grid, side, self.antialias) for side in (height, width))
        resampling = ops.cast(np.kron(rows, columns).astype("float32"), patches.dtype)
        positions = ops.matmul(resampling, ops.reshape(self.positions, (-1, channels)))
        x = ops.reshape(patches, (-1, height * width, channels)) + positions
        return ops.concatenate([ops.zeros_like(x[:, :1]) + self.tokens, x], axis=1)


def cubic_weights(old: int, new: int, antialias: bool) -> np.ndarray:
    """`(new, old)`, for PyTorch's bicubic resampling, with which these networks were published.

    Keras's is another on each backend. With `antialias`, PyTorch takes a softer curve, widens it
    when shrinking, and drops what lies past the edge. Without, it repeats the edge.
    """
    slope, width = (-0.5, max(old / new, 1)) if antialias else (-0.75, 1)
    taps = np.arange(old) if antialias else np.arange(-2, old + 2)
    x = np.abs(taps + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new) / width
    near, far = ((slope + 2) * x - (slope + 3)) * x**2 + 1, slope * (((x - 5) * x + 8) * x - 4)
    weights = np.select([x < 1, x < 2], [near, far]) @ np.eye(old)[taps.clip(0, old - 1)]
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


@register
class LayerScale(keras.layers.Layer):
    """A learned factor for each channel."""

    def build(self, input_shape: Shape) -> None:
        self.factors = self.add_weight(input_shape[-1:], "ones", name="factors")

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def call(self, inputs: Tensor) -> Tensor:
        return inputs * self.factors


@register
class TokenGrid(keras.layers.Layer):
    """From `[tokens, patches]` back to the patches' map. Each place also gets the class token."""

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        *grid, channels = input_shape[1]
        return *grid, 2 * channels

    def call(self, inputs: list[Tensor]) -> Tensor:
        tokens, (_, height, width, channels) = inputs[0], inputs[1].shape
        own = tokens[:, -height * width :]
        both = ops.concatenate([own, ops.zeros_like(own) + tokens[:, :1]], axis=-1)
        return ops.reshape(both, (-1, height, width, 2 * channels))
