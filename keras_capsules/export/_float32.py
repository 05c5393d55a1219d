"""A mixed-precision model that computes in float32 for a while."""

import contextlib
from collections.abc import Iterator

import keras

from keras_capsules import _compat


def is_mixed(model: keras.Model) -> bool:
    return any("mixed" in layer.dtype_policy.name for layer in _compat.all_layers(model))


@contextlib.contextmanager
def in_float32(model: keras.Model) -> Iterator[None]:
    """The model's own layers change their policy, as a copy would lack any state but weights."""
    with contextlib.ExitStack() as restoring:

        def change(layer: keras.layers.Layer, name: str, value: object) -> None:
            restoring.callback(setattr, layer, name, getattr(layer, name))
            setattr(layer, name, value)

        for layer in _compat.all_layers(model):
            if "mixed" not in layer.dtype_policy.name:
                continue
            change(layer, "dtype_policy", "float32")
            if isinstance(layer, keras.layers.Normalization):  # it keeps these in half precision
                for name in ("mean", "variance"):
                    change(layer, name, keras.ops.cast(getattr(layer, name), "float32"))
        yield
