"""Recurrent layers in the form that an export can hold."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras

from keras_capsules import _compat
from keras_capsules._backend import Tensor


@contextlib.contextmanager
def portable_recurrence(model: keras.Model, unrolled: bool) -> Iterator[None]:
    """Without cuDNN, which only a GPU has. TFLite also has no loop for any batch size."""
    layers = [x for x in _compat.all_layers(model) if isinstance(x, keras.layers.RNN)]
    before = [(x.unroll, getattr(x, "use_cudnn", False)) for x in layers]
    # In unrolling a layer that goes backwards, Keras zeroes outputs by a mask that goes forwards.
    turned = [x for x in layers if unrolled and x.go_backwards and not x.unroll]
    try:
        for layer in layers:
            layer.unroll, layer.use_cudnn = layer.unroll or unrolled, False
        for layer in turned:
            layer.go_backwards, layer.inner_loop = False, functools.partial(_from_the_end, layer)
        yield
    finally:
        for layer, own in zip(layers, before, strict=True):
            layer.unroll, layer.use_cudnn = own
        for layer in turned:
            layer.go_backwards = True
            del layer.inner_loop


def _from_the_end(
    layer: keras.layers.RNN, sequences: Tensor, mask: Tensor, **others: Any
) -> Tensor:
    flipped = None if mask is None else keras.ops.flip(keras.tree.flatten(mask)[0], 1)
    return type(layer).inner_loop(layer, keras.ops.flip(sequences, 1), mask=flipped, **others)
