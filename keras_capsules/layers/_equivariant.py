"""Layers whose output rotates with the image."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks, _compat, kernels
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.layers._base import KernelLayer
from keras_capsules.layers._routed import fixed_shape_spec
from keras_capsules.layers._vector import FullyRoutedLayer
from keras_capsules.ops import Rotations, Sharing, downsample_by_half, rotated_filters
from keras_capsules.routing import is_rotation_equivariant

_ORIENTATIONS = (4, 8, 16)
# A loss on lengths grows whichever part of a pose is largest. With this head start that is the
# angle's pair, unless the class is symmetric. Otherwise the angle might stay as noise.
_ANGLE_GAIN = 4.0


@register
class EquivariantConv(KernelLayer):
    """A convolution with each filter at several orientations (Weiler, Hamprecht and Storath, 2018).

        y[k] = Σ_l x[l] ⋆ ψ_k^(l - k)

    Rotating the input by one orientation rotates the output's maps, and moves each one step along
    the axis of orientations. That holds exactly for quarter turns, and with `mirror` for
    reflections. It holds only nearly for the angles in between, as those do not map pixels onto
    pixels. Layers that treat all orientations alike keep the property. Keras's activations, `Dense`
    and `BatchNormalization` do, and its strides and pooling do not.

    Input: images `(batch, height, width, channels)`, or features
    `(batch, height, width, orientations, channels)`.
    Output: `(batch, height, width, orientations, filters)`. An image is padded with its mean
    colour, and features with zeros.

    Args:
        filters: The number of filters at each orientation.
        kernel_size: An odd number.
        orientations: 4, 8 or 16.
        mirror: Also reflect each filter, which doubles the axis of orientations.
        strides: 2 halves each side, rounded up. Features are averaged down before the convolution.
        activation, use_bias, kernel_initializer, kernel_regularizer: As in Keras.

    >>> EquivariantConv(6, 5, orientations=8)(keras.ops.ones((1, 12, 10, 3))).shape
    TensorShape([1, 12, 10, 8, 6])
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int,
        *,
        orientations: int = 8,
        mirror: bool = False,
        strides: int = 1,
        activation: str | Callable[[Tensor], Tensor] | None = None,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filters = _checks.integer("filters", filters)
        self.kernel_size = _checks.integer("kernel_size", kernel_size)
        if self.kernel_size % 2 == 0:
            raise ValueError(
                "`kernel_size` must be odd, so that a filter rotates about a pixel. "
                f"Received: {kernel_size!r}"
            )
        self.orientations = int(_checks.one_of("orientations", orientations, _ORIENTATIONS))
        self.mirror = _checks.boolean("mirror", mirror)
        self.strides = int(_checks.one_of("strides", strides, (1, 2)))
        if self.strides == 2 and self.kernel_size == 1:
            raise ValueError("`strides=2` needs a `kernel_size` of at least 3. Received: 1")
        self.activation = keras.activations.get(activation)
        self.use_bias = _checks.boolean("use_bias", use_bias)
        self._rotations = Rotations(self.orientations, self.mirror)

    def __call__(self, inputs: Tensor, *args: object, **kwargs: Any) -> Tensor:
        _check_mirror(self, inputs)
        return super().__call__(inputs, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "activation": keras.activations.serialize(self.activation)}

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        count = len(self._rotations)
        if len(input_shape) < 4 or tuple(input_shape[3:-1]) not in ((), (count,)):
            raise self._shape_error(
                "takes images (batch, height, width, channels), or features (batch, height, width, "
                f"{count}, channels) from a layer with the same `orientations` and `mirror`",
                input_shape,
            )
        if None in input_shape[1:]:
            raise self._shape_error("needs a fixed size: give the model a full shape", input_shape)
        sides = (-(-side // self.strides) for side in input_shape[1:3])
        return (input_shape[0], *sides, count, self.filters)

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)
        channels = (math.prod(input_shape[3:-1]), input_shape[-1])
        terms = (self._rotations.basis(self.kernel_size, self.kernel_size).shape[-1], *channels)
        self.input_spec = fixed_shape_spec(input_shape, 3)
        deviation = math.sqrt(2 / math.prod(terms))
        self.kernel = self._add_kernel((*terms, self.filters), deviation, autocast=True)
        if self.use_bias:
            self.bias = self._add_bias(self.filters, autocast=True)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        convolve = self._convolve_images if len(inputs.shape) == 4 else self._convolve_features
        maps = kernels.convolve_padding_batch(lambda x: convolve(x, training), inputs, training)
        features = ops.reshape(maps, (-1, *maps.shape[1:3], len(self._rotations), self.filters))
        return self.activation(features + self.bias if self.use_bias else features)

    def _filters(self, size: Sequence[int]) -> Tensor:
        return rotated_filters(ops.convert_to_tensor(self.kernel), self._rotations, size)

    def _convolve_images(self, images: Tensor, training: bool) -> Tensor:
        # On an even side, a stride keeps the image's centre only if filters lie between the pixels.
        size = [self.kernel_size + (self.strides == 2 and n % 2 == 0) for n in images.shape[1:3]]
        mean, margin = ops.mean(images, axis=(1, 2), keepdims=True), (self.kernel_size // 2,) * 2
        padded = ops.pad(images - mean, [(0, 0), margin, margin, (0, 0)]) + mean
        return ops.conv(padded, self._filters(size), self.strides, "valid", "channels_last")

    def _convolve_features(self, features: Tensor, training: bool) -> Tensor:
        maps = ops.reshape(features, (-1, *features.shape[1:3], math.prod(features.shape[3:])))
        maps = downsample_by_half(maps) if self.strides == 2 else maps
        arguments = (maps, self._filters([self.kernel_size] * 2), (1, 1), "same")
        if training and kernels.is_convolution_faster(*arguments):
            return kernels.convolve(*arguments, training=True)
        return ops.conv(*arguments, "channels_last")


@register
class EquivariantCapsule(FullyRoutedLayer):
    """Capsules whose poses rotate with the image (after Lenssen, Fey and Libuschewski, 2018).

        v = routing(û),   û_ij = u_i · kernel[type(i), j] · R(orientation(i))

    A child votes in its own frame, and the vote is then rotated by the child's orientation.
    Rotating the image by one orientation keeps each parent's length, and rotates its pose by R.
    This layer is exact in that, so the whole network is as exact as its `EquivariantConv` layers.
    `ops.pose_angles` reads the angle from a pose.

    Input: `(batch, height, width, orientations, types, dim)`, or with one type
    `(batch, height, width, orientations, dim)`.
    Output: `(batch, num_capsules, capsule_dim)`.

    Args:
        num_capsules: The number of parents.
        capsule_dim: Numbers in each parent, at least 2.
        mirror: As in the `EquivariantConv` layers before it.
        routing: A `routing.Routing` object. By default `routing.Dynamic`. The layer tries it on
            rotated votes, and refuses one whose result depends on the axes of a pose.
        routing_iterations, activation, leaky, learn_prior, sharpness, anneal, algorithm,
            vote_scale, normalize, kernel_initializer, kernel_regularizer: As in `SharedCapsule`.

    >>> EquivariantCapsule(10, 16)(keras.ops.ones((1, 4, 4, 8, 3, 6))).shape
    TensorShape([1, 10, 16])
    """

    def __init__(
        self, num_capsules: int, capsule_dim: int, *, mirror: bool = False, **kwargs: Any
    ) -> None:
        _checks.integer("capsule_dim", capsule_dim, minimum=2)
        super().__init__(num_capsules, capsule_dim, **kwargs)
        self.mirror = _checks.boolean("mirror", mirror)
        self.supports_masking = False
        self._check_routing_fits()
        is_built_in = self._has_default_routing and not callable(self.routing.activation)
        if not (is_built_in or is_rotation_equivariant(self.routing, capsule_dim)):
            raise ValueError(
                f"{type(self.routing).__name__} cannot route in EquivariantCapsule `{self.name}`: "
                "its result depends on the axes of a pose or on the order of the children, so it "
                "would not rotate with the image. Use a routing and a squash that look only at "
                "lengths and dot products, such as routing.Dynamic() or routing.SelfAttention()."
            )

    def __call__(self, inputs: Tensor, *args: object, **kwargs: Any) -> Tensor:
        _check_mirror(self, inputs)
        return super().__call__(inputs, *args, **kwargs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        counts = [len(Rotations(n, self.mirror)) for n in _ORIENTATIONS]
        has_orientations = len(input_shape) in (5, 6) and input_shape[3] in counts
        if not has_orientations or None in input_shape[1:]:
            raise self._shape_error(
                "takes capsules (batch, height, width, orientations, types, dim) of a fixed size, "
                "with or without the axis of types: put an EquivariantConv before it",
                input_shape,
            )
        return super().compute_output_shape(input_shape)

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)
        positions, types = math.prod(input_shape[1:4]), math.prod(input_shape[4:-1])
        self._rotations = Rotations(input_shape[3] // (2 if self.mirror else 1), self.mirror)
        self.input_spec = fixed_shape_spec(input_shape, 3)
        shape = (types, self.num_capsules, input_shape[-1], self.capsule_dim)
        # Neighbours are alike and share a matrix, so their votes add up almost in step.
        self._add_scaled_matrices(shape, types * positions**1.5, self.num_capsules)
        count = len(self._rotations)
        sharing = Sharing(tuple(input_shape[1:3]), count * types, 1, per_type=True, copies=count)
        self._build_routing((positions * types, *shape[1::2]), sharing=sharing)

    def _vote_parts(self, inputs: Tensor, mask: Tensor, training: bool) -> dict[str, Tensor]:
        # Rotating the few matrices costs less than rotating the many votes.
        _, parents, inner, dim = self.kernel.shape
        children = ops.reshape(inputs, (-1, math.prod(inputs.shape[1:-1]), inner))
        rows = ops.reshape(self._matrices(), (1, -1, dim))
        gains = np.where(np.arange(dim) < 2, _ANGLE_GAIN, 1).astype("float32")
        rotated = ops.matmul(rows, self._rotations.pose_matrices(dim) * gains)
        return {
            "children": self._children(children, None),
            "kernel": ops.reshape(rotated, (-1, parents, inner, dim)),
        }


def _check_mirror(layer: EquivariantConv | EquivariantCapsule, inputs: Tensor) -> None:
    """Refuse a `mirror` that differs. Shapes cannot tell 16 orientations from 8 mirrored ones."""
    for earlier in _compat.layers_behind(inputs) or []:
        if isinstance(earlier, EquivariantConv) and earlier.mirror != layer.mirror:
            raise ValueError(
                f"`{layer.name}` has mirror={layer.mirror}, but `{earlier.name}` before it has "
                f"mirror={earlier.mirror}. Give both the same."
            )
