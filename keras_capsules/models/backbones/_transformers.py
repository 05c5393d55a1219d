"""KerasHub's ViT and DINOv2, rebuilt to take any size and to return a feature map.

The result holds none of KerasHub's own layers, so a stored run opens without that library.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops

from keras_capsules._backend import Shape, Tensor, register


@register
class Tokens(keras.layers.Layer):
    """Turns a map of patches into the leading tokens, and then each patch with its position.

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
    """Return `(new, old)` weights for PyTorch's bicubic resampling, which these networks use.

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
    """Turns `[tokens, patches]` back into a map. Each position also gets the class token."""

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        *grid, channels = input_shape[1]
        return *grid, 2 * channels

    def call(self, inputs: list[Tensor]) -> Tensor:
        tokens, (_, height, width, channels) = inputs[0], inputs[1].shape
        per_patch = tokens[:, -height * width :]
        both = ops.concatenate([per_patch, ops.zeros_like(per_patch) + tokens[:, :1]], axis=-1)
        return ops.reshape(both, (-1, height, width, 2 * channels))


class _Block(NamedTuple):
    attention_norm: layers.Layer
    attention: layers.Layer
    dense_norm: layers.Layer
    widening: layers.Layer
    narrowing: layers.Layer
    scales: Sequence[layers.Layer | None] = (None, None)


def with_feature_map(network: Any) -> keras.Model:
    """Rebuild a ViT or DINOv2 to return a feature map. Return any other network as it is."""
    rebuild = {"ViTBackbone": _rebuild_vit, "DINOV2Backbone": _rebuild_dinov2}.get(
        type(network).__name__
    )
    return rebuild(network) if rebuild else network


def _rebuild_vit(network: Any) -> keras.Model:
    _, start, encoder = network.layers
    if not start.use_class_token or len({*start.patch_size}) > 1 or len({*start.image_size}) > 1:
        raise ValueError("This ViT has no class token, or is not square. Choose another preset.")
    blocks = [
        _Block(x.layer_norm_1, x.mha, x.layer_norm_2, x.mlp.dense_1, x.mlp.dense_2)
        for x in encoder.encoder_layers
    ]
    (positions,), leading = start.position_embedding.get_weights(), [start.class_token]
    return _build_transformer(
        start.patch_embedding, leading, positions, False, blocks, encoder.layer_norm
    )


def _rebuild_dinov2(network: Any) -> keras.Model:
    start, blocks = network.embeddings, []
    for x in network.encoder.layers:
        dense = (
            (x.mlp.weights_in, x.mlp.weights_out) if x.use_swiglu_ffn else (x.mlp.fc1, x.mlp.fc2)
        )
        scales = x.layer_scale1, x.layer_scale2
        blocks.append(_Block(x.norm1, x.attention.attention, x.norm2, *dense, scales))
    return _build_transformer(
        start.patch_embeddings.projection,
        [start.cls_token, *([start.register_tokens] if start.num_register_tokens else [])],
        start.position_embeddings.numpy()[0],
        start.antialias_in_interpolation,
        blocks,
        network.layernorm,
    )


def _build_transformer(
    projection: layers.Layer,
    leading: Sequence[keras.Variable],
    positions: np.ndarray,
    antialias: bool,
    blocks: Sequence[_Block],
    last_norm: layers.Layer,
) -> keras.Model:
    """Build a transformer from KerasHub's parts. The first of `positions` is the class token's."""
    image = keras.Input((None, None, projection.kernel.shape[2]))
    patches, side = _apply_copy(projection, image), math.isqrt(len(positions) - 1)
    tokens = np.concatenate([token.numpy() for token in leading], axis=1)
    tokens[0, 0] += positions[0]
    x = (start := Tokens(side, tokens.shape[1], antialias, projection.strides[0]))(patches)
    start.set_weights([tokens, positions[1:].reshape(side, side, -1)])
    for block in blocks:
        y = _apply_copy(block.attention_norm, x)
        x = _add_residual(x, _apply_copy(block.attention, y, y), block.scales[0])
        y = _apply_copy(block.widening, _apply_copy(block.dense_norm, x))
        if (width := block.narrowing.kernel.shape[0]) < y.shape[-1]:  # one half gates the other
            y = keras.ops.silu(y[:, :, :width]) * y[:, :, width:]
        x = _add_residual(x, _apply_copy(block.narrowing, y), block.scales[1])
    return keras.Model(image, TokenGrid()([_apply_copy(last_norm, x), patches]), name="transformer")


def _apply_copy(layer: layers.Layer, *inputs: Tensor) -> Tensor:
    """Apply a copy of the layer, because the layers of all blocks have the same names."""
    clone = type(layer).from_config({**layer.get_config(), "name": None})
    outputs = clone(*inputs)
    clone.set_weights(layer.get_weights())
    return outputs


def _add_residual(x: Tensor, branch: Tensor, scale: layers.Layer | None) -> Tensor:
    if scale is not None:
        branch = (clone := LayerScale())(branch)
        clone.set_weights(scale.get_weights())
    return layers.Add()([x, branch])
