"""Tiny pretrained networks, made on the spot."""

import json

import keras
import numpy as np
from helpers import randomize

SCALE, OFFSET = [1 / 58, 1 / 57, 1 / 56], [-2.1, -2.0, -1.8]


def save_preset(path):
    import keras_hub

    network = keras_hub.models.ResNetBackbone([64], [1], [64, 6], [1, 1], [1, 2], "basic_block")
    for weight in network.weights:
        if weight.name == "moving_mean":
            weight.assign(np.random.default_rng(0).normal(0, 0.1, weight.shape))
    network.save_to_preset(path)
    converter = keras_hub.layers.ResNetImageConverter(
        image_size=(64, 64), scale=SCALE, offset=OFFSET
    )
    converter.save_to_preset(path)
    return network


def save_network(path):
    """It takes 0..255, in colour, at any size."""
    network = keras.Sequential(
        [
            keras.Input((None, None, 3)),
            keras.layers.Rescaling(1 / 64),
            keras.layers.Conv2D(5, 3, strides=4),
            keras.layers.BatchNormalization(scale=False),
            keras.layers.Dropout(0.0),
        ]
    )
    randomize(network.layers[1])
    network.save(path)
    return network


def save_transformer(path, kind, **options):
    """A preset with patches of 4 pixels, whose own size is 12. Returns KerasHub's network."""
    import keras_hub

    if kind == "vit":
        network = keras_hub.models.ViTBackbone((12, 12, 3), 4, 2, 2, 10, 14)
    else:
        sizes = {"image_shape": (12, 12, 3), "position_embedding_shape": (12, 12)}
        network = keras_hub.models.DINOV2Backbone(4, 2, 10, 2, 14, **sizes, **options)
    rng = np.random.default_rng(0)
    for weight in network.weights:
        if "position_embeddings" not in weight.name:  # DINOv2 keeps two tables that must agree
            weight.assign(rng.normal(0, 0.4, weight.shape))
    network.save_to_preset(path)
    stated = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    (path / "preprocessor_config.json").write_text(json.dumps(stated))
    return network
