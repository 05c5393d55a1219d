"""What the layers share: configs, shape checks, and a record of their calls."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras

from keras_capsules import _checks, _config
from keras_capsules._backend import Shape, Tensor
from keras_capsules.ops import output_size


class Call(NamedTuple):
    layer: keras.layers.Layer
    inputs: Tensor
    mask: Tensor


_calls: contextvars.ContextVar[list[Call] | None] = contextvars.ContextVar("calls", default=None)


@contextlib.contextmanager
def recorded_calls() -> Iterator[list[Call]]:
    """Collect what the routed and attention layers receive, however deep in a model they lie."""
    calls: list[Call] = []
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)


class Layer(keras.layers.Layer):
    """A layer whose config is its constructor's arguments."""

    def __init__(self, **kwargs: Any) -> None:
        _config.check_layer_keywords(type(self), kwargs)
        super().__init__(**kwargs)

    def get_config(self) -> dict[str, Any]:
        arguments = {name: _config.serialize(value) for name, value in self._arguments().items()}
        return {**super().get_config(), **arguments}

    def _arguments(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in _config.constructor_arguments(type(self))}

    def _record(self, inputs: Tensor, mask: Tensor = None) -> None:
        if (calls := _calls.get()) is not None:
            calls.append(Call(self, inputs, mask))

    def _shape_error(self, rule: str, shape: Shape) -> ValueError:
        return ValueError(f"{type(self).__name__} `{self.name}` {rule}. Received shape: {shape}")

    def _output_grid(
        self,
        grid: Shape,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int],
        padding: str,
    ) -> tuple[int | None, ...]:
        kernel = _checks.per_axis("kernel_size", kernel_size, len(grid))
        steps = _checks.per_axis("strides", strides, len(grid))
        result = tuple(
            None if size is None else output_size(size, taps, step, padding)
            for size, taps, step in zip(grid, kernel, steps, strict=True)
        )
        if any(size is not None and size < 1 for size in result):
            raise self._shape_error(
                f"needs a grid of at least its kernel size {kernel}: use a larger input, "
                'a smaller kernel or padding="same"',
                tuple(grid),
            )
        return result


class KernelLayer(Layer):
    """A layer with one kernel, whose initial scale by default follows the layer's size."""

    def __init__(
        self,
        *,
        kernel_initializer: str | keras.Initializer | None = None,
        kernel_regularizer: str | keras.Regularizer | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)

    def _initializer(self, deviation: float) -> keras.Initializer:
        return self.kernel_initializer or keras.initializers.RandomNormal(stddev=deviation)
