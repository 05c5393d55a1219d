"""Constructor arguments: which a class takes, which it does not, and their stored form."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np

_LAYER_KEYWORDS = ("activity_regularizer", "autocast", "dtype", "name", "trainable")
_OLD_LAYER_KEYWORDS = ("input_dim", "input_shape")  # Keras warns of these itself


def named_parameters(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    return {
        name: parameter
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self"
        and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def takes_any_keyword(function: Callable[..., object]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


def is_flag(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.default, bool) or parameter.annotation in (bool, bool | None)


def is_from_this_package(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("keras_capsules.")


def constructor_arguments(subclass: type, *, ours_only: bool = True) -> list[str]:
    """Return the named arguments of a class's constructors, without Keras's own."""
    return [
        name
        for cls in subclass.__mro__[: subclass.__mro__.index(keras.layers.Layer)]
        if "__init__" in vars(cls) and (is_from_this_package(cls) or not ours_only)
        for name in named_parameters(vars(cls)["__init__"])
    ]


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence with the names that `name` may stand for, or an empty string."""
    close = difflib.get_close_matches(name, sorted(set(known)), n=2, cutoff=0.6)
    return f" Did you mean {' or '.join(f'`{match}`' for match in close)}?" if close else ""


def check_known_arguments(cls: type, given: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    if unknown := sorted(set(given) - set(known)):
        hint = suggestion(unknown[0], known) or f" See help({cls.__name__})."
        raise ValueError(f"{cls.__name__} has no argument `{unknown[0]}`.{hint}")


def check_layer_keywords(cls: type, kwargs: Mapping[str, object]) -> None:
    """Refuse what is left over for `keras.layers.Layer`, and unknown to it."""
    unknown = set(kwargs) - set(_OLD_LAYER_KEYWORDS)
    check_known_arguments(
        cls, unknown, [*constructor_arguments(cls, ours_only=False), *_LAYER_KEYWORDS]
    )


def serialize(value: object) -> Any:
    """Return `value` in a form that JSON takes. Keras's objects become their configs."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        items = map(serialize, value)
        return tuple(items) if isinstance(value, tuple) else list(items)
    return keras.saving.serialize_keras_object(value)


def deserialize(value: object, custom_objects: Mapping[str, object] | None = None) -> Any:
    """Return the object that `serialize` made a config of, or `value` itself."""
    if isinstance(value, dict | list | tuple):
        return keras.saving.deserialize_keras_object(value, custom_objects)
    return value
