"""KerasHub's ViT and DINOv2, rebuilt to take any size and to return a feature map.

The result holds none of KerasHub's own layers, so a stored run opens without that library.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from keras_capsules._backend import Tensor
from keras_capsules.models.backbones._tokens import LayerScale, TokenGrid, Tokens


class _Block(NamedTuple):
    attention_norm: layers.Layer
    attention: layers.Layer
    dense_norm: layers.Layer
    widening: layers.Layer
    narrowing: layers.Layer
    scales: Sequence[layers.Layer | None] = (None, None)


def with_feature_map(network: Any) -> keras.Model:
    """Any other network is returned as it is."""
    rebuild = {"ViTBackbone": _of_vit, "DINOV2Backbone": _of_dinov2}.get(type(network).__name__)
    return rebuild(network) if rebuild else network


def _of_vit(network: Any) -> keras.Model:
    _, start, encoder = network.layers
    if not start.use_class_token or len({*start.patch_size}) > 1 or len({*start.image_size}) > 1:
        raise ValueError("This ViT has no class token, or is not square. Choose another preset.")
    blocks = [
        _Block(x.layer_norm_1, x.mha, x.layer_norm_2, x.mlp.dense_1, x.mlp.dense_2)
        for x in encoder.encoder_layers
    ]
    (positions,), leading = start.position_embedding.get_weights(), [start.class_token]
    return _rebuilt(start.patch_embedding, leading, positions, False, blocks, encoder.layer_norm)


def _of_dinov2(network: Any) -> keras.Model:
    start, blocks = network.embeddings, []
    for x in network.encoder.layers:
        dense = (
            (x.mlp.weights_in, x.mlp.weights_out) if x.use_swiglu_ffn else (x.mlp.fc1, x.mlp.fc2)
        )
        scales = x.layer_scale1, x.layer_scale2
        blocks.append(_Block(x.norm1, x.attention.attention, x.norm2, *dense, scales))
    return _rebuilt(
        start.patch_embeddings.projection,
        [start.cls_token, *([start.register_tokens] if start.num_register_tokens else [])],
        start.position_embeddings.numpy()[0],
        start.antialias_in_interpolation,
        blocks,
        network.layernorm,
    )


def _rebuilt(
    projection: layers.Layer,
    leading: Sequence[keras.Variable],
    positions: np.ndarray,
    antialias: bool,
    blocks: Sequence[_Block],
    last_norm: layers.Layer,
) -> keras.Model:
    """The first of the `positions` is the class token's."""
    image = keras.Input((None, None, projection.kernel.shape[2]))
    patches, side = _applied(projection, image), math.isqrt(len(positions) - 1)
    tokens = np.concatenate([token.numpy() for token in leading], axis=1)
    tokens[0, 0] += positions[0]
    x = (start := Tokens(side, tokens.shape[1], antialias, projection.strides[0]))(patches)
    start.set_weights([tokens, positions[1:].reshape(side, side, -1)])
    for block in blocks:
        y = _applied(block.attention_norm, x)
        x = _added(x, _applied(block.attention, y, y), block.scales[0])
        y = _applied(block.widening, _applied(block.dense_norm, x))
        if (width := block.narrowing.kernel.shape[0]) < y.shape[-1]:  # one half gates the other
            y = keras.ops.silu(y[:, :, :width]) * y[:, :, width:]
        x = _added(x, _applied(block.narrowing, y), block.scales[1])
    return keras.Model(image, TokenGrid()([_applied(last_norm, x), patches]), name="transformer")


def _applied(layer: layers.Layer, *inputs: Tensor) -> Tensor:
    """By a copy, as the layers of all blocks have the same names."""
    twin = type(layer).from_config({**layer.get_config(), "name": None})
    outputs = twin(*inputs)
    twin.set_weights(layer.get_weights())
    return outputs


def _added(x: Tensor, branch: Tensor, scale: layers.Layer | None) -> Tensor:
    if scale is not None:
        branch = (twin := LayerScale())(branch)
        twin.set_weights(scale.get_weights())
    return layers.Add()([x, branch])
