"""A classifier's arguments and frozen layers: into its config, and back."""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from keras_capsules import _checks, _config
from keras_capsules._backend import dtype_policy

_LABELLING = ("class_names", "multi_label")  # a run gives a model those of its data
_SCALE = ("raw_values", "pixel_range")  # and these, if its data is not 8-bit pixels


class ConstructorCall:
    """How a constructor was called. Not a dict, which Keras would search for layers."""

    def __init__(
        self, cls: type[keras.Model], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        parameters = inspect.signature(cls.__init__).parameters.values()
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
        names += [name for name in ("input_shape", "num_classes") if name not in names]  # *args
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.arguments = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}


def keras_keywords(cls: type[keras.Model], kwargs: dict[str, Any]) -> dict[str, Any]:
    """What a constructor's `**kwargs` may hold. Anything else would be missing from the config."""
    _config.check_known_arguments(
        cls, kwargs, [*_config.named_parameters(cls.__init__), "name", "trainable"]
    )
    return kwargs


def config_of(model: keras.Model, call: ConstructorCall) -> dict[str, Any]:
    """The `stored_arguments` that the constructor's own class lists, or else those of its call."""
    owner = next(cls for cls in type(model).__mro__ if "__init__" in vars(cls))
    arguments = dict(call.arguments)
    if (names := vars(owner).get("stored_arguments")) is not None:
        arguments = {"input_shape": model.image_shape, "num_classes": model.num_classes}
        arguments |= {name: getattr(model, name) for name in names}
    for name in _LABELLING + _SCALE * getattr(model, "raw_values", False):
        arguments[name] = getattr(model, name)
    config = {name: _config.serialize(value) for name, value in arguments.items()}
    return {**config, "dtype": model.dtype_policy.name, "name": model.name}


def rebuild(
    cls: type[keras.Model], config: Mapping[str, Any], custom_objects: Mapping[str, object] | None
) -> keras.Model:
    """The inverse of `config_of`."""
    arguments = {name: _config.deserialize(value, custom_objects) for name, value in config.items()}
    # A subclass may set these itself, or not pass them on.
    named = _config.named_parameters(cls.__init__)
    given = (*_LABELLING, "name", *_SCALE * ("raw_values" in arguments))
    later = {n: arguments.pop(n) for n in given if n in arguments.keys() - named}
    policy = arguments.get("dtype")
    if "dtype" not in named:
        arguments.pop("dtype", None)
    with warnings.catch_warnings(), dtype_policy(policy):
        warnings.simplefilter("ignore", _checks.ArgumentWarning)
        model = cls(**arguments)
    for name, value in later.items():
        setattr(model, name, value)
    return model


def _places(parts: Sequence[keras.layers.Layer]) -> Iterator[tuple[list[int], keras.layers.Layer]]:
    """Each layer with its path of positions. Automatic names differ from one build to the next."""
    for position, part in enumerate(parts):
        yield [position], part
        for place, inner in _places(part.layers if isinstance(part, keras.Model) else []):
            yield [position, *place], inner


def frozen_places(parts: Sequence[keras.layers.Layer]) -> list[list[int]]:
    return [place for place, layer in _places(parts) if not layer.trainable]


def freeze(parts: Sequence[keras.layers.Layer], frozen: Sequence[list[int]]) -> None:
    """The inverse of `frozen_places`."""
    for place, layer in _places(parts) if frozen else ():
        if layer.trainable == (place in frozen):
            layer.trainable = place not in frozen
