"""Matrix capsules (Hinton, Sabour and Frosst, 2018).

They travel between layers as one tensor, so that they also fit a `Sequential` model. Its last
axis holds 17 numbers: the 4 by 4 pose, row by row, and then the activation.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.layers._base import KernelLayer
from keras_capsules.ops import _em
from keras_capsules.ops._squash import widen
from keras_capsules.ops._windows import Windows

POSE = 16
_MAX_VOTE_VALUES = 2**27  # for one image: 0.5 GiB, which training makes about 2 GiB


def _bounded(x: Tensor, dtype: str) -> Tensor:
    return ops.clip(ops.cast(widen(x), dtype), -_em.LARGEST_POSE, _em.LARGEST_POSE)


@register
class PrimaryMatrixCapsule(KernelLayer):
    """A 1 by 1 convolution that gives each capsule a linear pose and a sigmoid activation.

    Input: `(batch, *grid, channels)`.
    Output: `(batch, *grid, num_types, 17)`: 16 pose entries, then the activation.

    Args:
        num_types: Capsules at each position.
        kernel_initializer, kernel_regularizer: As in Keras.

    >>> PrimaryMatrixCapsule(8)(keras.ops.ones((1, 6, 5, 32))).shape
    TensorShape([1, 6, 5, 8, 17])
    """

    def __init__(self, num_types: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.num_types = _checks.whole("num_types", num_types)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.num_types, POSE + 1)

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) < 3 or input_shape[-1] is None:
            raise self._shape_error("takes features (batch, *grid, channels)", input_shape)
        filters = self.num_types * (POSE + 1)
        self.kernel = self.add_weight(
            name="kernel",
            shape=(input_shape[-1], filters),
            initializer=self._initializer(input_shape[-1] ** -0.5),
            regularizer=self.kernel_regularizer,
            autocast=False,
        )
        self.bias = self.add_weight(
            name="bias", shape=(filters,), initializer="zeros", autocast=False
        )

    def call(self, inputs: Tensor) -> Tensor:
        x = ops.reshape(_bounded(inputs, self.variable_dtype), (-1, inputs.shape[-1]))
        x = ops.reshape(ops.matmul(x, self.kernel) + self.bias, (-1, POSE + 1))
        x = ops.concatenate([_bounded(x[:, :POSE], x.dtype), ops.sigmoid(x[:, POSE:])], axis=-1)
        shape = (-1, *ops.shape(inputs)[1:-1], self.num_types, POSE + 1)
        return ops.cast(ops.reshape(x, shape), self.compute_dtype)


class _EMLayer(KernelLayer):
    def __init__(
        self,
        *,
        routing_iterations: int = 3,
        inverse_temperature: float | Sequence[float] = _em.INVERSE_TEMPERATURE,
        temperature: float = _em.TEMPERATURE,
        variance_floor: float = _em.VARIANCE_FLOOR,
        normalize_cost: bool = True,
        algorithm: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.routing_iterations = routing_iterations
        self.inverse_temperature = inverse_temperature
        self.temperature = temperature
        self.variance_floor = variance_floor
        self.normalize_cost = bool(normalize_cost)
        self.algorithm = _checks.choice("algorithm", algorithm, ("auto", "direct"))
        self._settings()

    def _settings(self) -> _em.EM:
        return _em.EM(
            self.routing_iterations,
            self.inverse_temperature,
            self.temperature,
            self.variance_floor,
            self.normalize_cost,
        )

    def _check_capsules(self, shape: Shape) -> None:
        if len(shape) < 4 or shape[-1] != POSE + 1 or None in shape[1:]:
            raise self._shape_error(
                "takes matrix capsules (batch, *grid, types, 17) of fixed size: "
                "put a PrimaryMatrixCapsule before it",
                shape,
            )

    def _add_routing_weights(self, matrices: int, parents: int, uses: int) -> None:
        values = matrices * parents * uses * POSE
        if values > _MAX_VOTE_VALUES:
            raise ValueError(
                f"{type(self).__name__} `{self.name}` would need {values / 1e6:.0f}M vote values, "
                f"about {values * 16 / 1e9:.0f} GB for each image in training. Use smaller "
                'images, fewer capsule types, or stem="compact".'
            )
        self.kernel = self._add_matrices(
            (matrices, parents, 4, 4), self._initializer(1.0), self.kernel_regularizer
        )
        self.beta_u, self.beta_a = (
            self.add_weight(name=name, shape=(parents,), initializer="zeros", autocast=False)
            for name in ("beta_u", "beta_a")
        )

    def _votes(self, poses: Tensor) -> Tensor:
        multiply = _em.block_votes if self.algorithm == "auto" else _em.matrix_votes
        return multiply(poses, ops.convert_to_tensor(self.kernel))

    def _route(
        self, votes: Tensor, activations: Tensor, training: bool, windows: Windows | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        poses, presence, assignments = _em.route_em(
            votes,
            ops.clip(activations, 0.0, 1.0),
            self.beta_u,
            self.beta_a,
            self._settings(),
            windows=windows,
            training=bool(training) and self.algorithm == "auto",
        )
        return _bounded(poses, poses.dtype), presence, ops.swapaxes(assignments, 1, 2)


@register
class ConvMatrixCapsule(_EMLayer):
    """EM routing within sliding windows, with 4 by 4 matrices shared over positions.

    A child's assignments sum to 1 over every window and type that sees it.

    Input: `(batch, *grid, types, 17)`, with 1 to 3 grid axes of fixed size.
    Output: `(batch, *new_grid, num_types, 17)`.

    Args:
        num_types: Parents at each position.
        kernel_size, strides, padding: As in a Keras convolution.
        routing_iterations, inverse_temperature, temperature, variance_floor, normalize_cost:
            As in `ops.em_routing`.
        algorithm: `"direct"` computes the same function more slowly, with plain 4 by 4 products
            and automatic gradients. Use it for second derivatives and for your own exports.
        kernel_initializer, kernel_regularizer: As in Keras.

    >>> ConvMatrixCapsule(6, 3, strides=2)(keras.ops.ones((1, 7, 9, 4, 17))).shape
    TensorShape([1, 3, 4, 6, 17])
    """

    def __init__(
        self,
        num_types: int,
        kernel_size: int | tuple[int, ...],
        *,
        strides: int | tuple[int, ...] = 1,
        padding: str = "valid",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_types = _checks.whole("num_types", num_types)
        self.kernel_size = _checks.extent("kernel_size", kernel_size)
        self.strides = _checks.extent("strides", strides)
        self.padding = _checks.choice("padding", padding, ("valid", "same"))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        grid = self._output_grid(input_shape[1:-2], self.kernel_size, self.strides, self.padding)
        return (input_shape[0], *grid, self.num_types, POSE + 1)

    def build(self, input_shape: Shape) -> None:
        self._check_capsules(input_shape)
        self._windows = self._make_windows(
            input_shape, self.kernel_size, self.strides, self.padding
        )
        self._add_routing_weights(self._windows.size, self.num_types, self._windows.count)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        poses, activations, _ = self._parents(inputs, training)
        capsules = ops.concatenate([poses, ops.expand_dims(activations, -1)], axis=-1)
        shape = (-1, *self._windows.grid, self.num_types, POSE + 1)
        return ops.cast(ops.reshape(capsules, shape), self.compute_dtype)

    def couplings(self, inputs: Tensor) -> Tensor:
        """The last assignments, `(batch, *new_grid, window positions · types, num_types)`."""
        inputs = ops.convert_to_tensor(inputs)
        if not self.built:
            self.build(tuple(inputs.shape))
        shape = (-1, *self._windows.grid, self._windows.size, self.num_types)
        return ops.reshape(self._parents(inputs, False)[2], shape)

    def _parents(self, inputs: Tensor, training: bool) -> tuple[Tensor, Tensor, Tensor]:
        windows = self._windows
        inputs = _bounded(inputs, self.variable_dtype)
        cells = ops.reshape(inputs, (-1, POSE + 1))
        poses, activations = (
            windows.gather(ops.reshape(part, (-1, *inputs.shape[1:-1], part.shape[-1])))
            for part in (cells[:, :POSE], cells[:, POSE:])
        )
        poses = ops.reshape(poses, (-1, windows.size, POSE))
        votes = self._votes(poses)
        return self._route(ops.transpose(votes, (1, 2, 0, 3)), activations, training, windows)


@register
class ClassMatrixCapsule(_EMLayer):
    """EM routing from a whole grid to one capsule for each class.

    Children of one type share their matrices over positions.

    Input: `(batch, *grid, types, 17)`, of fixed size.
    Output: activations `(batch, num_capsules)`, in float32 under mixed precision; with
    `return_poses`, also poses `(batch, num_capsules, 16)`.

    Args:
        num_capsules: The number of parents.
        coordinate_addition: Add each child's place, `(index + 0.5) / size` on each grid axis,
            to the first entries of its votes.
        return_poses: Return `(activations, poses)`.
        routing_iterations, inverse_temperature, temperature, variance_floor, normalize_cost:
            As in `ops.em_routing`.
        algorithm: `"direct"` computes the same function more slowly, with plain 4 by 4 products
            and automatic gradients. Use it for second derivatives and for your own exports.
        kernel_initializer, kernel_regularizer: As in Keras.

    >>> ClassMatrixCapsule(5)(keras.ops.ones((1, 4, 3, 8, 17))).shape
    TensorShape([1, 5])
    """

    def __init__(
        self,
        num_capsules: int,
        *,
        coordinate_addition: bool = True,
        return_poses: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_capsules = _checks.whole("num_capsules", num_capsules)
        self.coordinate_addition = bool(coordinate_addition)
        self.return_poses = bool(return_poses)

    def compute_output_shape(self, input_shape: Shape) -> Any:
        shape = (input_shape[0], self.num_capsules)
        return (shape, (*shape, POSE)) if self.return_poses else shape

    def compute_output_spec(self, inputs: Tensor, training: bool = False) -> Any:
        specs = super().compute_output_spec(inputs)
        return keras.tree.map_structure(
            lambda spec: keras.KerasTensor(spec.shape, self.variable_dtype), specs
        )

    def build(self, input_shape: Shape) -> None:
        self._check_capsules(input_shape)
        self._add_routing_weights(input_shape[-2], self.num_capsules, math.prod(input_shape[1:-2]))

    def call(self, inputs: Tensor, training: bool = False) -> Any:
        poses, activations, _ = self._parents(inputs, training)
        return (activations, poses) if self.return_poses else activations

    def couplings(self, inputs: Tensor) -> Tensor:
        """The last assignments, `(batch, *grid, types, num_capsules)`."""
        inputs = ops.convert_to_tensor(inputs)
        if not self.built:
            self.build(tuple(inputs.shape))
        shape = (-1, *inputs.shape[1:-1], self.num_capsules)
        return ops.reshape(self._parents(inputs, False)[2], shape)

    def _parents(self, inputs: Tensor, training: bool) -> tuple[Tensor, Tensor, Tensor]:
        *grid, types, _ = inputs.shape[1:]
        cells = math.prod(grid)
        children = ops.reshape(_bounded(inputs, self.variable_dtype), (-1, types, POSE + 1))
        votes = self._votes(children[:, :, :POSE])
        votes = ops.reshape(votes, (types, -1, cells, self.num_capsules, POSE))
        votes = ops.transpose(votes, (1, 3, 2, 0, 4))
        votes = ops.reshape(votes, (-1, self.num_capsules, cells * types, POSE))
        if self.coordinate_addition:
            places = np.zeros((cells, POSE), "float32")
            places[:, : len(grid)] = (np.indices(grid).reshape(len(grid), -1).T + 0.5) / grid
            votes = ops.add(votes, np.repeat(places, types, axis=0))
        return self._route(votes, children[:, :, POSE], training)
