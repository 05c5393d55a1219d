"""A classifier's config, and what saving it and loading weights do to it."""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np

from keras_capsules import _checks, _compat, _config, _migrate
from keras_capsules._backend import Mixin, dtype_policy
from keras_capsules._files import PathLike
from keras_capsules.task import (
    forget_measurements,
    learned_config,
    pop_learned_config,
)

_LABEL_ARGUMENTS = ("class_names", "multi_label")  # a run gives a model those of its data
_SCALE_ARGUMENTS = ("raw_values", "pixel_range")  # and these, if its data is not 8-bit pixels

_NO_H5 = (
    "A capsule classifier cannot be saved in the legacy .h5 format, which would lose its decoder "
    'and schedules. Use a name that ends in ".keras", or `save_weights("NAME.weights.h5")`.'
)


class SerializationMixin(Mixin):
    """Saving and loading for `CapsuleClassifier`. New weights drop what was measured before."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls, *args, **kwargs)
        object.__setattr__(model, "_constructed_as", ConstructorCall(cls, args, kwargs))
        return model

    def _saveable_encoder(self, encoder: Any, image_shape: tuple[int, ...]) -> Any:
        """Wrap a function in a model, which can be saved, unless a subclass rebuilds it."""
        if not callable(encoder) or isinstance(encoder, type):
            raise ValueError(
                "`encoder` must be a Keras model, a layer or a function. For a list of layers, use "
                f"keras.Sequential(layers). Received: {encoder!r}"
            )
        arguments = self._constructed_as.arguments
        if isinstance(encoder, keras.layers.Layer) or arguments.get("encoder") is not encoder:
            return encoder
        pixels = keras.Input(image_shape)
        arguments["encoder"] = keras.Model(pixels, encoder(pixels), name="encoder")
        return arguments["encoder"]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        super().set_weights(weights)
        _compat.refresh_normalizations(self)
        forget_measurements(self)

    def load_weights(self, *args: Any, **kwargs: Any) -> None:
        super().load_weights(*args, **kwargs)
        forget_measurements(self)

    def set_state_tree(self, state_tree: Mapping[str, object]) -> None:
        super().set_state_tree(state_tree)
        _compat.refresh_normalizations(self)
        forget_measurements(self)

    def save(self, filepath: PathLike, *args: Any, **kwargs: Any) -> None:
        if str(filepath).endswith((".h5", ".hdf5")):
            raise ValueError(_NO_H5)
        super().save(filepath, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        if _compat.is_saving_legacy_h5():
            raise ValueError(_NO_H5)
        return {
            **config_of(self, self._constructed_as),
            "frozen_layers": frozen_layer_paths(self._layers_with_decoder()),
            **learned_config(self),
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: Mapping[str, object] | None = None
    ) -> Self:
        config = _migrate.classifier_config(cls, config)
        frozen = config.pop("frozen_layers", [])
        learned = pop_learned_config(config)
        model = rebuild(cls, config, custom_objects)
        for name, value in learned.items():
            setattr(model, name, value)
        layers = model._layers_with_decoder()
        freeze(layers, _migrate.freeze_named_layers(layers, frozen))
        return model

    def _layers_with_decoder(self) -> list[keras.layers.Layer]:
        return self.layers if self.decoder is None else [*self.layers, self.decoder]

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        # Keras would store what "auto" came to here, which is very slow on another backend.
        return config and {
            **config,
            "jit_compile": self._requested_jit,
            "schedule_steps": self.schedule_steps,
        }

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def _about_to_be_cloned(self) -> None:
        raise ValueError(
            "`keras.models.clone_model` would give a plain model, without this classifier's "
            "decoder, L2 term and schedules. For a copy, use "
            "`type(model).from_config(model.get_config())`. To the scikit-learn wrappers, which "
            "clone a model and take only flat samples, pass a function that builds and compiles it."
        )


class ConstructorCall:
    """The arguments of a constructor call. It is no dict, which Keras would search for layers."""

    def __init__(
        self, cls: type[keras.Model], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        parameters = inspect.signature(cls.__init__).parameters.values()
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
        names += [name for name in ("input_shape", "num_classes") if name not in names]  # *args
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.arguments = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}


def keras_keywords(cls: type[keras.Model], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a constructor's `**kwargs`, and refuse any that would be missing from the config."""
    _config.check_known_arguments(
        cls, kwargs, [*_config.named_parameters(cls.__init__), "name", "trainable"]
    )
    return kwargs


def config_of(model: keras.Model, call: ConstructorCall) -> dict[str, Any]:
    """Return the `stored_arguments` of the constructor's class, or else those of its call."""
    owner = next(cls for cls in type(model).__mro__ if "__init__" in vars(cls))
    arguments = dict(call.arguments)
    if (names := vars(owner).get("stored_arguments")) is not None:
        arguments = {"input_shape": model.image_shape, "num_classes": model.num_classes}
        arguments |= {name: getattr(model, name) for name in names}
        if call.arguments.get("decoder") is not None:  # otherwise it is rebuilt from its sizes
            arguments["decoder"] = model.decoder
    for name in _LABEL_ARGUMENTS + _SCALE_ARGUMENTS * getattr(model, "raw_values", False):
        arguments[name] = getattr(model, name)
    config = {name: _config.serialize(value) for name, value in arguments.items()}
    return {**config, "dtype": model.dtype_policy.name, "name": model.name}


def rebuild(
    cls: type[keras.Model], config: Mapping[str, Any], custom_objects: Mapping[str, object] | None
) -> keras.Model:
    """Build a model from what `config_of` returned."""
    arguments = {name: _config.deserialize(value, custom_objects) for name, value in config.items()}
    # A subclass may set these itself, or not pass them on.
    named = _config.named_parameters(cls.__init__)
    settable = (*_LABEL_ARGUMENTS, "name", *_SCALE_ARGUMENTS * ("raw_values" in arguments))
    set_later = {n: arguments.pop(n) for n in settable if n in arguments.keys() - named}
    policy = arguments.get("dtype")
    if "dtype" not in named:
        arguments.pop("dtype", None)
    with warnings.catch_warnings(), dtype_policy(policy):
        warnings.simplefilter("ignore", _checks.ArgumentWarning)
        model = cls(**arguments)
    for name, value in set_later.items():
        setattr(model, name, value)
    return model


def _layer_paths(
    parts: Sequence[keras.layers.Layer],
) -> Iterator[tuple[list[int], keras.layers.Layer]]:
    """Yield each layer with its path of positions. Automatic names differ between builds."""
    for position, part in enumerate(parts):
        yield [position], part
        for path, inner in _layer_paths(part.layers if isinstance(part, keras.Model) else []):
            yield [position, *path], inner


def frozen_layer_paths(parts: Sequence[keras.layers.Layer]) -> list[list[int]]:
    return [path for path, layer in _layer_paths(parts) if not layer.trainable]


def freeze(parts: Sequence[keras.layers.Layer], frozen: Sequence[list[int]]) -> None:
    """Freeze exactly the layers that `frozen_layer_paths` listed."""
    for path, layer in _layer_paths(parts) if frozen else ():
        if layer.trainable == (path in frozen):
            layer.trainable = path not in frozen
