"""Fit a pretrained network to the user's images."""

import os
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_capsules import _checks, _compat
from keras_capsules._backend import Tensor
from keras_capsules._files import PathLike
from keras_capsules.models.backbones._layer import Backbone
from keras_capsules.models.backbones._sources import Source, find_backbone
from keras_capsules.task import AXES, format_shape, sample_kind_of

_LUMA = np.array([[0.299], [0.587], [0.114]])


def load_backbone(
    name: PathLike, input_shape: Sequence[int], *, size: int | None = None
) -> keras.layers.Layer:
    """Return a frozen pretrained network with its preprocessing, for a model's `stem`.

    It takes pixels in 0..255, grey or in colour, and returns a feature map. That of a ViT or of
    DINOv2 holds each patch's token, and beside it the class token. Setting its `trainable` thaws
    all but the batch normalisation.

    Args:
        name: A KerasHub preset or its folder (these need the `hub` extra), a name in
            `keras.applications`, a `.keras` file or a run folder. A classifier is taken up to its
            last feature map before any capsules.
        input_shape: Of the model's samples.
        size: The side of the square to which images are resized. By default the network's own, if
            it takes only one. Otherwise images with a side below 160 become 160 by 160. A
            transformer's sides are rounded up to whole patches.
    """
    shape = _checks.positive_integers("input_shape", input_shape)
    source = find_backbone(os.fspath(name))
    *sides, channels = source.network.inputs[0].shape[1:]
    resizable = len(sides) == 2 and sample_kind_of(shape) == "image"
    if not resizable and (size or len(shape) != len(sides) + 1 or _sides_differ(shape[:-1], sides)):
        raise ValueError(
            f"The backbone {name} takes samples of {(*sides, channels)}, but these are {shape}, "
            "and only images are resized. Leave out the backbone, or load the data in its shape."
        )
    if size is not None:
        sides = [_checks.integer("size", size)] * 2
        if size % (step := source.patch_size or 1):
            raise ValueError(
                f"The backbone {name} cuts images into patches of {step} pixels, so its size must "
                f"be a multiple of {step}, such as {-(-size // step) * step}. Received: {size}"
            )
    else:
        sides = [*source.size_for(shape[:-1])] if resizable else [*shape[:-1]]
    network = _clone_for_shape(source.network, (*sides, channels), name)
    mixing = _to_channels(source, shape[-1], name)
    layer = Backbone(network, mixing.tolist(), source.offset.tolist(), trainable=False)
    layer.loaded_from = source.loaded_from
    return layer


def _sides_differ(sides: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return any(b not in (None, a) for a, b in zip(sides, wanted, strict=True))


def _to_channels(source: Source, channels: int, name: PathLike) -> np.ndarray:
    expected = len(source.mixing)
    if channels == expected:
        return source.mixing
    if {channels, expected} == {1, 3}:
        return (np.ones((1, 3)) if channels == 1 else _LUMA) @ source.mixing
    raise ValueError(
        f"The backbone {name} takes {expected} channel(s), but the samples have {channels}. "
        "Convert them, or leave out the backbone."
    )


def _clone_for_shape(network: keras.Model, shape: tuple[int, ...], name: PathLike) -> keras.Model:
    """Return a plain Keras copy in the global dtype policy, which loads without its library."""

    copies: dict[int, keras.Operation] = {}

    def call_copy(step: keras.Operation, *args: Any, **kwargs: Any) -> Tensor:
        if id(step) not in copies:
            copies[id(step)] = copy(step, args[0] if args else None)
        return copies[id(step)](*args, **kwargs)

    def copy(step: keras.Operation, given: Tensor) -> keras.Operation:
        if not isinstance(step, keras.layers.Layer):
            return step
        if not (isinstance(step, keras.Model) and hasattr(step, "inputs")):
            return type(step).from_config({**step.get_config(), "dtype": None})
        # A nested model must declare the very shape that it gets, or Keras cannot load it.
        inputs = keras.tree.map_structure(lambda x: keras.Input(x.shape[1:]), given)
        if not isinstance(step, keras.Sequential):
            inputs = keras.tree.pack_sequence_as(step.input, keras.tree.flatten(inputs))
            return keras.models.clone_model(step, inputs, lambda x: x, call_function=call_copy)
        x = keras.Input(given.shape[1:])
        for layer in step.layers:
            x = call_copy(layer, x)
        return keras.Sequential([inputs, *(copies[id(x)] for x in step.layers)], name=step.name)

    try:
        clone = copy(network, keras.Input(shape))
        clone.set_weights(network.get_weights())
        _compat.refresh_normalizations(clone)
    except ValueError as error:
        raise ValueError(
            f"The backbone {name} does not take samples of {format_shape(shape)}. Choose "
            f"another size. Keras said: {str(error)[:300]}"
        ) from error
    features = clone.outputs[0].shape
    if len(features) != len(shape) + 1:
        raise ValueError(
            f"A backbone must return a feature map (batch, {AXES[sample_kind_of(shape)]}), "
            f"but {name} returns {features}. Choose a convolutional network, a ViT or DINOv2."
        )
    return clone
