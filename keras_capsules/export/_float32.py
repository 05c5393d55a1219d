"""A float32 twin of a mixed-precision model."""

import keras

from keras_capsules import _compat
from keras_capsules._backend import dtype_policy
from keras_capsules.models import plain_graph

_MIXED = ("mixed_float16", "mixed_bfloat16")


def in_float32(model: keras.Model, inputs: object) -> keras.Model:
    """The model itself if it has no mixed-precision layer, and otherwise a copy for such inputs."""
    if not _is_mixed(model):
        return model
    classes = {
        keras.saving.get_registered_name(type(layer)): type(layer)
        for layer in _compat.all_layers(model)
        if not type(layer).__module__.startswith("keras.")
    }
    with dtype_policy("float32"), keras.saving.custom_object_scope(classes):
        twin = _twin(model)
        if not twin.built:
            twin(keras.tree.map_structure(_input_like, inputs))
    for ours, theirs in zip(twin.weights, model.weights, strict=True):
        if ours is not theirs:
            ours.assign(theirs)
    return twin


def _is_mixed(layer: keras.layers.Layer) -> bool:
    return any("mixed" in part.dtype_policy.name for part in _compat.all_layers(layer))


def _twin(step: keras.Operation) -> keras.Operation:
    if not isinstance(step, keras.layers.Layer) or not _is_mixed(step):
        return step
    if isinstance(step, keras.Model) and getattr(step, "inputs", None):
        given = step.inputs[0] if isinstance(step, keras.Sequential) else step.input
        inputs = keras.tree.map_structure(_input_like, given)
        return keras.models.clone_model(
            plain_graph(step), input_tensors=inputs, clone_function=_twin
        )
    if isinstance(step, keras.layers.Lambda):  # its config would lose the function's globals
        shape = step.output.shape[1:]
        return keras.layers.Lambda(step.function, shape, arguments=step.arguments, name=step.name)
    return type(step).from_config(_without_mixed(step.get_config()))


def _input_like(tensor: keras.KerasTensor) -> keras.KerasTensor:
    dtype = "float32" if "float" in tensor.dtype else tensor.dtype
    return keras.Input(batch_shape=tensor.shape, dtype=dtype, name=tensor.name)


def _without_mixed(config: object) -> object:
    if isinstance(config, dict):
        return {key: _without_mixed(value) for key, value in config.items()}
    if isinstance(config, list):
        return [_without_mixed(item) for item in config]
    return "float32" if isinstance(config, str) and config in _MIXED else config
