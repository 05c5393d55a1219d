"""A classifier's constructor arguments: taken in, kept, and stored as its config."""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from keras_capsules import _checks, _config
from keras_capsules._backend import dtype_policy

KERAS_KEYWORDS = ("name", "trainable")
_LABELLING = ("class_names", "multi_label")  # a run gives a model those of its data
_SCALE = ("raw_values", "pixel_range")  # and these, if its data is not 8-bit pixels


def given(cls: Any, scope: Mapping[str, Any]) -> dict[str, Any]:
    """The named arguments of `cls.__init__`, from its `locals()`. Other keywords are refused."""
    parameters = _config.named_parameters(cls.__init__)
    _config.refuse_unknown(cls, scope["kwargs"], [*parameters, *KERAS_KEYWORDS])
    arguments = {name: scope[name] for name in parameters}
    for name, parameter in parameters.items():
        if _config.is_flag(parameter) and arguments[name] is not parameter.default:
            arguments[name] = _checks.flag(name, arguments[name])
    return arguments


def taken_by(cls: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    names = _config.named_parameters(cls.__init__)
    return {name: value for name, value in arguments.items() if name in names}


def keep(model: Any, arguments: Mapping[str, Any]) -> None:
    """Store under its name each argument that the base class has not."""
    for name, value in arguments.items():
        if not hasattr(model, name):
            setattr(model, name, value)


class Call:
    """How a constructor was called. Not a dict, which Keras would search for layers."""

    def __init__(self, cls: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        parameters = inspect.signature(cls.__init__).parameters.values()
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
        names += [name for name in ("input_shape", "num_classes") if name not in names]  # *args
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.arguments = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}


def config_of(model: Any, call: Call) -> dict[str, Any]:
    """Our classes keep their arguments as attributes. A user's is rebuilt as it was called."""
    cls, arguments = type(model), dict(call.arguments)
    if _config.is_ours(cls.__init__):
        names = set(_config.named_parameters(cls.__init__)) - {"input_shape", "dtype"}
        arguments = {name: getattr(model, name) for name in sorted(names)}
        arguments["input_shape"] = model.image_shape
    config = {name: _config.stored(value) for name, value in arguments.items()}
    given = _LABELLING + _SCALE * getattr(model, "raw_values", False)
    return {
        **config,
        **{name: _config.stored(getattr(model, name)) for name in given},
        "dtype": model.dtype_policy.name,
        "name": model.name,
    }


def rebuild(cls: Any, config: Mapping[str, Any], custom_objects: Any) -> Any:
    """The inverse of `config_of`."""
    arguments = {name: _config.restored(value, custom_objects) for name, value in config.items()}
    if _config.is_ours(cls.__init__):
        arguments = as_release_0_1_read(cls.__init__, arguments)
    # A user's class may set these itself, or not pass them on.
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


def as_release_0_1_read(build: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Release 0.1 took any word for True, even "no", and stored the word. Later ones store none."""
    flags = {name for name, p in _config.named_parameters(build).items() if _config.is_flag(p)}
    return {k: bool(v) if k in flags and isinstance(v, str) else v for k, v in stored.items()}


def _places(parts: Sequence[Any]) -> Iterator[tuple[list[int], Any]]:
    """Each layer with its path of positions. Automatic names differ from one build to the next."""
    for position, part in enumerate(parts):
        yield [position], part
        for place, inner in _places(part.layers if isinstance(part, keras.Model) else []):
            yield [position, *place], inner


def frozen_places(parts: Sequence[Any]) -> list[list[int]]:
    return [place for place, layer in _places(parts) if not layer.trainable]


def freeze(parts: Sequence[Any], frozen: Sequence[Any]) -> None:
    """The inverse of `frozen_places`. Release 0.1 stored the outer layers' names."""
    if any(isinstance(entry, str) for entry in frozen):
        for layer in parts:
            if layer.name in frozen and layer.trainable:
                layer.trainable = False
    elif frozen:
        for place, layer in _places(parts):
            if layer.trainable == (place in frozen):
                layer.trainable = place not in frozen
