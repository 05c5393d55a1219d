"""What the layers share: configs, shape checks, and a record of their calls."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_capsules import _checks, _config
from keras_capsules._backend import Shape, Tensor
from keras_capsules.ops import Windows, output_size


class Call(NamedTuple):
    """What a layer received in one call."""

    layer: keras.layers.Layer
    inputs: Tensor
    mask: Tensor


_calls = contextvars.ContextVar[list[Call] | None]("calls", default=None)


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


class KernelLayer(Layer):
    """A layer with kernels, whose initial scale by default follows the layer's size."""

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

    def _add_kernel(
        self, shape: Shape, deviation: float, name: str = "kernel", autocast: bool = False
    ) -> keras.Variable:
        initializer = self.kernel_initializer or keras.initializers.RandomNormal(stddev=deviation)
        return self.add_weight(
            shape, initializer, name=name, regularizer=self.kernel_regularizer, autocast=autocast
        )

    def _add_bias(self, size: int, name: str = "bias", autocast: bool = False) -> keras.Variable:
        return self.add_weight((size,), "zeros", name=name, autocast=autocast)


class SlidingWindowLayer(Layer):
    """A layer with the `kernel_size`, `strides` and `padding` of a convolution."""

    def _set_window(
        self, kernel_size: object, strides: object, padding: str, dilation_rate: object = 1
    ) -> None:
        self.kernel_size = _checks.integer_or_tuple("kernel_size", kernel_size)
        self.strides = _checks.integer_or_tuple("strides", strides)
        self.padding = _checks.one_of("padding", padding, ("valid", "same"))
        self.dilation_rate = _checks.integer_or_tuple("dilation_rate", dilation_rate)
        if np.max(self.strides) > 1 < np.max(self.dilation_rate):
            raise ValueError(
                f"`strides` and `dilation_rate` cannot both be above 1, as in Keras. Set one of "
                f"them to 1. Received: {self.strides} and {self.dilation_rate}"
            )

    def _window(self, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the kernel's size and the stride along each of `rank` axes."""
        kernel = _checks.per_axis("kernel_size", self.kernel_size, rank)
        return kernel, _checks.per_axis("strides", self.strides, rank)

    def _dilation(self, rank: int) -> tuple[int, ...]:
        return _checks.per_axis("dilation_rate", self.dilation_rate, rank)

    def _output_grid(self, grid: Shape) -> Shape:
        """Return the new grid for one whose sides are numbers, tensors or None."""
        taps, steps = self._window(len(grid))
        rates = self._dilation(len(grid))
        kernel = tuple((size - 1) * rate + 1 for size, rate in zip(taps, rates, strict=True))
        result = tuple(
            None if size is None else output_size(size, taps, step, self.padding)
            for size, taps, step in zip(grid, kernel, steps, strict=True)
        )
        if any(isinstance(size, int) and size < 1 for size in result):
            raise self._shape_error(
                f"needs a grid of at least its kernel size {kernel}: use a larger input, "
                'a smaller kernel or padding="same"',
                tuple(grid),
            )
        return result

    def _check_grid(self, shape: Shape) -> None:
        if not 4 <= len(shape) <= 6 or None in shape[-2:]:
            raise self._shape_error(
                "takes capsules (batch, *grid, types, dim) on a grid of 1 to 3 axes: "
                "put a primary capsule layer before it",
                shape,
            )

    def _make_windows(self, shape: Shape) -> Windows:
        """Return the windows over capsules `(batch, *grid, types, dim)`."""
        self._check_grid(shape)
        grid = shape[1:-2]
        self._output_grid(grid)
        rank = len(grid)
        return Windows(grid, shape[-2], *self._window(rank), self.padding, self._dilation(rank))
