"""A mixed-precision model that computes in float32 for a while."""

import contextlib
from collections.abc import Iterator

import keras
import numpy as np

from keras_capsules import _compat


def is_mixed(model: keras.Model) -> bool:
    return any("mixed" in layer.dtype_policy.name for layer in _compat.all_layers(model))


@contextlib.contextmanager
def in_float32(model: keras.Model) -> Iterator[None]:
    """The model's own layers change their policy, as a copy would lack any state but weights."""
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
