"""What the layers share: configs, shape checks and the routing arguments."""

import inspect
import math
from typing import Any

import keras
from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Shape, Tensor
from keras_capsules.ops._routing import Routing
from keras_capsules.ops._squash import ACTIVATIONS, activation_name
from keras_capsules.ops._windows import Windows, output_size

MAX_ROUTING_WEIGHTS = 2**28  # 1 GiB, which gradients and Adam make 4 GiB


def constructor_arguments(subclass: type) -> list[str]:
    """The named arguments of this package's constructors, which are stored under those names."""
    return [
        name
        for cls in subclass.__mro__
        if cls.__module__.startswith("keras_capsules.") and "__init__" in vars(cls)
        for name, parameter in inspect.signature(vars(cls)["__init__"]).parameters.items()
        if name != "self"
        and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]


class Layer(keras.layers.Layer):
    """A layer whose config is its constructor's arguments."""

    def get_config(self) -> dict[str, Any]:
        arguments = {name: getattr(self, name) for name in constructor_arguments(type(self))}
        return {**super().get_config(), **arguments}

    def _shape_error(self, rule: str, shape: Shape) -> ValueError:
        return ValueError(f"{type(self).__name__} `{self.name}` {rule}. Received shape: {shape}")

    def _output_grid(
        self, grid: Shape, kernel_size: Any, strides: Any, padding: str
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

    def _make_windows(self, shape: Shape, kernel_size: Any, strides: Any, padding: str) -> Windows:
        """The windows over `(batch, *grid, types, dim)`."""
        if not 4 <= len(shape) <= 6 or None in shape[1:]:
            raise self._shape_error(
                "takes capsules (batch, *grid, types, dim) on a fixed grid of 1 to 3 axes: "
                "put a primary capsule layer before it, and give the model a full input shape",
                shape,
            )
        grid = shape[1:-2]
        self._output_grid(grid, kernel_size, strides, padding)
        kernel = _checks.per_axis("kernel_size", kernel_size, len(grid))
        steps = _checks.per_axis("strides", strides, len(grid))
        return Windows(grid, shape[-2], kernel, steps, padding)

    def _add_matrices(self, shape: tuple[int, ...], initializer: Any, regularizer: Any) -> Any:
        count = math.prod(shape)
        if count > MAX_ROUTING_WEIGHTS:
            raise ValueError(
                f"{type(self).__name__} `{self.name}` would need {count / 1e6:.0f}M routing "
                f"weights of shape {shape}, about {count * 16 / 1e9:.0f} GB in training. Use "
                'smaller images, stem="compact", or shared matrices (STMCapsNet, SharedCapsule).'
            )
        return self.add_weight(
            name="kernel",
            shape=shape,
            initializer=initializer,
            regularizer=regularizer,
            autocast=False,
        )


class KernelLayer(Layer):
    """A layer with one kernel, whose initial scale by default follows the layer's size."""

    def __init__(
        self, *, kernel_initializer: Any = None, kernel_regularizer: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)

    def _initializer(self, deviation: float) -> Any:
        return self.kernel_initializer or keras.initializers.RandomNormal(stddev=deviation)


class RoutingLayer(KernelLayer):
    """A layer that routes by agreement. Routing runs in float32 under mixed precision."""

    def __init__(
        self,
        *,
        routing_iterations: int = 3,
        activation: Any = "squash",
        leaky: bool = False,
        learn_prior: bool = False,
        vote_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.routing_iterations = _checks.whole("routing_iterations", routing_iterations)
        self.activation = activation_name(activation)
        self.leaky = bool(leaky)
        self.learn_prior = bool(learn_prior)
        self.vote_scale = _checks.positive("vote_scale", vote_scale)

    def _add_routing_weights(
        self, shape: tuple[int, ...], terms: float, rivals: float, length: float = 0.4
    ) -> None:
        """Add `kernel`, and `prior` if learned.

        A parent starts as a sum of `terms` independent votes, each divided among `rivals`
        parents. The scale gives that sum about `length` for unit children. Past ten rivals it
        grows more slowly: votes large enough to make up for them would make routing run away.
        """
        gain = length * min(rivals, math.sqrt(10 * rivals)) / self.vote_scale
        deviation = gain / math.sqrt(terms * shape[-1])
        self.kernel = self._add_matrices(
            shape, self._initializer(deviation), self.kernel_regularizer
        )
        self.prior = None
        if self.learn_prior:
            self.prior = self.add_weight(
                name="prior", shape=shape[:2], initializer="zeros", autocast=False
            )

    def _matrices(self) -> Tensor:
        kernel = ops.convert_to_tensor(self.kernel)
        return kernel if self.vote_scale == 1 else kernel * self.vote_scale

    def _routing(self, training: bool) -> Routing:
        prior: Tensor = None if self.prior is None else ops.convert_to_tensor(self.prior)
        return Routing(
            self.routing_iterations, ACTIVATIONS[self.activation], self.leaky, prior, training
        )
