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

from keras_capsules import _checks, kernels
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.layers._base import KernelLayer, SlidingWindowLayer
from keras_capsules.layers._routed import RoutedLayer, fixed_shape_spec
from keras_capsules.ops import (
    INVERSE_TEMPERATURE,
    LARGEST_POSE,
    TEMPERATURE,
    VARIANCE_FLOOR,
    Sharing,
    Windows,
    upcast,
)
from keras_capsules.routing import EM, Parents

POSE = 16
_MAX_VOTE_VALUES = 2**27  # for one image: 0.5 GiB, which training makes about 2 GiB


def _clip(x: Tensor, dtype: str, training: bool = False) -> Tensor:
    return kernels.clip(ops.cast(upcast(x), dtype), LARGEST_POSE, training)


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
        self.num_types = _checks.integer("num_types", num_types)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.num_types, POSE + 1)

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) < 3 or input_shape[-1] is None:
            raise self._shape_error("takes features (batch, *grid, channels)", input_shape)
        filters = self.num_types * (POSE + 1)
        self.kernel = self._add_kernel((input_shape[-1], filters), input_shape[-1] ** -0.5)
        self.bias = self._add_bias(filters)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        x = ops.reshape(_clip(inputs, self.variable_dtype, training), (-1, inputs.shape[-1]))
        x = ops.reshape(ops.matmul(x, self.kernel) + self.bias, (-1, POSE + 1))
        poses, logits = ops.split(x, [POSE], axis=1)  # the gradient of two slices is far slower
        x = ops.concatenate([_clip(poses, x.dtype, training), ops.sigmoid(logits)], axis=-1)
        shape = (-1, *ops.shape(inputs)[1:-1], self.num_types, POSE + 1)
        return ops.cast(ops.reshape(x, shape), self.compute_dtype)


class MatrixRoutedLayer(RoutedLayer):
    """The base of the layers that route matrix capsules."""

    _default_routing = EM
    _has_activations = True

    def __init__(
        self,
        *,
        inverse_temperature: float | Sequence[float] = INVERSE_TEMPERATURE,
        temperature: float = TEMPERATURE,
        variance_floor: float = VARIANCE_FLOOR,
        normalize_cost: bool = True,
        **kwargs: Any,
    ) -> None:
        shorthand = {
            "inverse_temperature": inverse_temperature,
            "temperature": temperature,
            "variance_floor": variance_floor,
            "normalize_cost": normalize_cost,
        }
        super().__init__(shorthand, **kwargs)

    def _check_capsules(self, shape: Shape, first_fixed: int = 1) -> None:
        if len(shape) < 4 or shape[-1] != POSE + 1 or None in shape[first_fixed:]:
            raise self._shape_error(
                "takes matrix capsules (batch, *grid, types, 17) of fixed size: "
                "put a PrimaryMatrixCapsule before it",
                shape,
            )

    def _add_pose_matrices(self, matrices: int, parents: int, uses: int) -> None:
        values = matrices * parents * uses * POSE
        if values > _MAX_VOTE_VALUES:
            raise ValueError(
                f"{type(self).__name__} `{self.name}` would need {values / 1e6:.0f}M vote values, "
                f"about {values * 16 / 1e9:.0f} GB for each image in training. Use smaller "
                'images, fewer capsule types, or stem="compact".'
            )
        self._add_matrices((matrices, parents, 4, 4), 1.0)

    def _parts(self, inputs: Tensor, axes: Shape, training: bool) -> dict[str, Tensor]:
        """Return the parts of the votes, with a sample's children along these `axes`."""
        capsules = ops.reshape(ops.cast(upcast(inputs), self.variable_dtype), (-1, POSE + 1))
        poses, activations = ops.split(capsules, [POSE], axis=1)
        return {
            "children": ops.reshape(_clip(poses, self.variable_dtype, training), (-1, *axes, POSE)),
            "activations": ops.clip(ops.reshape(activations, (-1, *axes)), 0.0, 1.0),
            "kernel": ops.convert_to_tensor(self.kernel),
        }

    def _parents(self, inputs: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        poses, activations = self._route(inputs, None, training)
        poses = _clip(poses, self.variable_dtype, training)
        return poses, ops.cast(activations, self.variable_dtype)


@register
class ConvMatrixCapsule(SlidingWindowLayer, MatrixRoutedLayer):
    """Routing within sliding windows, with 4 by 4 matrices shared over positions.

    Under `routing.EM`, a child's assignments sum to 1 over every window and type that sees it.

    Input: `(batch, *grid, types, 17)`, with 1 to 3 grid axes, whose size may be None.
    Output: `(batch, *new_grid, num_types, 17)`.

    Args:
        num_types: Parents at each position.
        kernel_size, strides, padding, dilation_rate: As in a Keras convolution.
        routing: A `routing.Routing` object that reads activations. By default `routing.EM`.
        routing_iterations, inverse_temperature, temperature, variance_floor, normalize_cost:
            Shorthand for `routing.EM`'s.
        algorithm: `"direct"` computes the same function more slowly, through the routing's plain
            `call`. Use it for second derivatives and for your own exports.
        kernel_initializer, kernel_regularizer: As in Keras.

    >>> ConvMatrixCapsule(6, 3, strides=2)(keras.ops.ones((1, 7, 9, 4, 17))).shape
    TensorShape([1, 3, 4, 6, 17])
    """

    _windows: Windows

    def __init__(
        self,
        num_types: int,
        kernel_size: int | tuple[int, ...],
        *,
        strides: int | tuple[int, ...] = 1,
        padding: str = "valid",
        dilation_rate: int | tuple[int, ...] = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_types = _checks.integer("num_types", num_types)
        self._set_window(kernel_size, strides, padding, dilation_rate)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        grid = self._output_grid(input_shape[1:-2])
        return (input_shape[0], *grid, self.num_types, POSE + 1)

    def build(self, input_shape: Shape) -> None:
        self._check_capsules(input_shape, -2)
        windows = self._make_windows(input_shape)
        self.input_spec = fixed_shape_spec(input_shape)
        self._add_pose_matrices(windows.size, self.num_types, windows.count)
        self._build_routing((windows.size, self.num_types, POSE), windows=windows)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        poses, activations = self._parents(inputs, training)
        capsules = ops.concatenate([poses, ops.expand_dims(activations, -1)], axis=-1)
        shape = (-1, *self._output_grid(ops.shape(inputs)[1:-2]), self.num_types, POSE + 1)
        return ops.cast(ops.reshape(capsules, shape), self.compute_dtype)

    def _vote_parts(self, inputs: Tensor, mask: Tensor, training: bool) -> dict[str, Tensor]:
        return self._parts(inputs, ops.shape(inputs)[1:-1], training)


@register
class ClassMatrixCapsule(MatrixRoutedLayer):
    """Routing from a whole grid to one capsule for each class.

    Children of one type share their matrices over positions.

    Input: `(batch, *grid, types, 17)`, of fixed size.
    Output: activations `(batch, num_capsules)`, in float32 under mixed precision; with
    `return_poses`, also poses `(batch, num_capsules, 16)`.

    Args:
        num_capsules: The number of parents.
        coordinate_addition: Add each child's position, `(index + 0.5) / size` on each grid axis,
            to the first entries of its votes.
        return_poses: Return `(activations, poses)`.
        routing, routing_iterations, inverse_temperature, temperature, variance_floor,
            normalize_cost, algorithm, kernel_initializer, kernel_regularizer:
            As in `ConvMatrixCapsule`.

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
        self.num_capsules = _checks.integer("num_capsules", num_capsules)
        self.coordinate_addition = _checks.boolean("coordinate_addition", coordinate_addition)
        self.return_poses = _checks.boolean("return_poses", return_poses)

    def compute_output_shape(self, input_shape: Shape) -> Shape | tuple[Shape, Shape]:
        shape = (input_shape[0], self.num_capsules)
        return (shape, (*shape, POSE)) if self.return_poses else shape

    def compute_output_spec(self, inputs: Tensor, training: bool = False) -> Parents:
        specs = super().compute_output_spec(inputs)
        return keras.tree.map_structure(
            lambda spec: keras.KerasTensor(spec.shape, self.variable_dtype), specs
        )

    def build(self, input_shape: Shape) -> None:
        self._check_capsules(input_shape)
        if not self.routing.gives_activations:
            raise ValueError(
                f"{type(self.routing).__name__} cannot route in ClassMatrixCapsule `{self.name}`: "
                "it gives no activations. Use a ConvMatrixCapsule whose kernel covers the grid, "
                "and score its poses with a dense layer."
            )
        self.input_spec = fixed_shape_spec(input_shape, -2)
        grid, types = tuple(input_shape[1:-2]), input_shape[-2]
        self._add_pose_matrices(types, self.num_capsules, math.prod(grid))
        votes_shape = (math.prod(grid) * types, self.num_capsules, POSE)
        self._build_routing(votes_shape, sharing=Sharing(grid, types, regions=1, per_type=True))

    def call(self, inputs: Tensor, training: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        poses, activations = self._parents(inputs, training)
        return (activations, poses) if self.return_poses else activations

    def _vote_parts(self, inputs: Tensor, mask: Tensor, training: bool) -> dict[str, Tensor]:
        *grid, types, _ = inputs.shape[1:]
        parts = self._parts(inputs, (math.prod(grid) * types,), training)
        if self.coordinate_addition:
            positions = np.zeros((math.prod(grid), POSE), "float32")
            positions[:, : len(grid)] = (np.indices(grid).reshape(len(grid), -1).T + 0.5) / grid
            parts["offsets"] = np.repeat(positions, types, axis=0)
        return parts
