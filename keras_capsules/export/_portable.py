"""Temporary changes to a model's layers, so that a graph traced from it runs anywhere."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_capsules import _compat
from keras_capsules._backend import Tensor


def is_mixed(model: keras.Model) -> bool:
    return any("mixed" in layer.dtype_policy.name for layer in _compat.all_layers(model))


@contextlib.contextmanager
def in_float32(model: keras.Model) -> Iterator[None]:
    """Have a mixed-precision model compute in float32. A copy would lack any state but weights."""
    with contextlib.ExitStack() as restoring:

        def change(holder: object, name: str, value: object) -> None:
            restoring.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)

        for layer in _compat.all_layers(model):
            if "mixed" in layer.dtype_policy.name:
                change(layer, "dtype_policy", "float32")
            for holder, name in _compat.declared_types(layer):
                if "float16" in getattr(holder, name):
                    change(holder, name, "float32")
            if isinstance(layer, keras.layers.Normalization):
                # It keeps these as tensors in its own precision, which ONNX would take for inputs.
                for name in ("mean", "variance"):
                    change(layer, name, np.asarray(getattr(layer, name), "float32"))
        yield


@contextlib.contextmanager
def portable_recurrence(model: keras.Model, unrolled: bool) -> Iterator[None]:
    """Turn off cuDNN, which needs a GPU. `unrolled` removes the loop, which TFLite lacks."""
    layers = [x for x in _compat.all_layers(model) if isinstance(x, keras.layers.RNN)]
    before = [(x.unroll, getattr(x, "use_cudnn", False)) for x in layers]
    # In unrolling a layer that goes backwards, Keras zeroes outputs by a mask that goes forwards.
    backward = [x for x in layers if unrolled and x.go_backwards and not x.unroll]
    try:
        for layer in layers:
            layer.unroll, layer.use_cudnn = layer.unroll or unrolled, False
        for layer in backward:
            layer.go_backwards, layer.inner_loop = False, functools.partial(_loop_reversed, layer)
        yield
    finally:
        for layer, settings in zip(layers, before, strict=True):
            layer.unroll, layer.use_cudnn = settings
        for layer in backward:
            layer.go_backwards = True
            del layer.inner_loop


def _loop_reversed(
    layer: keras.layers.RNN, sequences: Tensor, mask: Tensor, **others: Any
) -> Tensor:
    flipped = None if mask is None else keras.ops.flip(keras.tree.flatten(mask)[0], 1)
    return type(layer).inner_loop(layer, keras.ops.flip(sequences, 1), mask=flipped, **others)
