"""The layers that route vector capsules: from all children, or within sliding windows."""

import math
import operator
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks, _compat, _migrate
from keras_capsules._backend import Shape, Tensor, WeightStore, register
from keras_capsules.layers._base import SlidingWindowLayer
from keras_capsules.layers._normalization import CapsuleNormalization
from keras_capsules.layers._routed import RoutedLayer, fixed_shape_spec
from keras_capsules.ops import (
    Activation,
    Sharing,
    Windows,
    apply_mask,
    clip_sample_norms,
    mask_per_capsule,
    normalize_samples,
    split_grid,
)
from keras_capsules.routing import Dynamic, InvertedAttention, Routing

# The default initial scale has to keep short children from vanishing. Normalised ones do not need
# that, and with matrices this much smaller a deep stack learns several points more in few epochs.
_AFTER_NORMALIZATION = 0.3
_TYPICAL_LENGTH = 32  # assumed for an unknown axis when the initial scale is chosen
_ROUTED_BY = "_capsules_routed_by"
_NORMALIZATIONS = (
    CapsuleNormalization,
    keras.layers.BatchNormalization,
    keras.layers.LayerNormalization,
)


def vote_scale_for(children: int, parents: int, *, gain: float = 6.0) -> float:
    """Return a `vote_scale` at which a step of Adam moves a parent alike in a layer of any size.

    Adam moves all matrices by the same amount, so a parent moves in proportion to the children that
    it attracts. If it moves too far, its squash saturates and it stops learning.

    Args:
        children, parents: How many capsules the layer takes and gives.
        gain: 6 suits learning rates of about 0.01, and 24 suits 0.001.

    >>> vote_scale_for(1024, 10)
    0.05859375
    """
    return min(gain * _dilution(parents) / children, 1.0)


def _dilution(competitors: float) -> float:
    """Return the ratio of all children to those that one parent attracts.

    Uniform couplings would make it the number of competitors. But agreement sends most children to
    a few parents, so past ten competitors it grows more slowly.
    """
    return min(competitors, math.sqrt(10 * competitors))


class VectorRoutedLayer(RoutedLayer):
    """The base of the layers that route vector capsules."""

    _default_routing = Dynamic
    _has_activations = False
    _has_long_outputs: ClassVar[bool] = False  # long enough for one more routed layer
    unstated_vote_scale: float | None = None  # for weights files without one, if not `vote_scale`

    def __init__(
        self,
        *,
        activation: str | Activation | None = "squash",
        leaky: bool = False,
        learn_prior: bool = False,
        sharpness: float | None = None,
        anneal: bool = True,
        vote_scale: float = 1.0,
        normalize: bool | None = None,
        **kwargs: Any,
    ) -> None:
        shorthand = {
            "activation": activation,
            "leaky": leaky,
            "learn_prior": learn_prior,
            "sharpness": sharpness,
            "anneal": anneal,
        }
        super().__init__(shorthand, **kwargs)
        self.vote_scale = _checks.positive("vote_scale", vote_scale)
        self.normalize = None if normalize is None else _checks.boolean("normalize", normalize)
        self._after_normalization = False

    def __call__(self, inputs: Tensor, *args: object, **kwargs: Any) -> Tensor:
        earlier = _layers_since_normalization(inputs)
        if not self.built:
            self._after_normalization = isinstance(_compat.source_of(inputs), CapsuleNormalization)
            if self.normalize is None:
                self.normalize = _leave_short_capsules(earlier)
        outputs = super().__call__(inputs, *args, **kwargs)
        if not isinstance(outputs, keras.KerasTensor):
            _compat.attach(outputs, _ROUTED_BY, (*earlier, self))
        return outputs

    def save_own_variables(self, store: dict[str, Tensor]) -> None:
        super().save_own_variables(store)
        if self.built:
            store["vote_scale"] = np.float64(self.vote_scale)

    def load_own_variables(self, store: WeightStore) -> None:
        """Load the weights, so that the layer computes what the stored one did.

        They decide whether it normalises, and the kernel makes up for another `vote_scale`.
        """
        weights = {name: store[name] for name in store.keys()}  # noqa: SIM118
        scale = np.asarray(weights.pop("vote_scale", self.unstated_vote_scale or self.vote_scale))
        weights = dict(_migrate.routed_layer_weights(weights, self.routing))
        if weights:
            weights["0"] = np.asarray(weights["0"]) * float(scale / self.vote_scale)
        if self.built and "1" in weights and not self.normalize:
            self.normalize = True
            _compat.add_late_weight(self, self._add_normalization_switch)
        if weights and self.normalize:
            weights.setdefault("1", 0.0)
        keras.layers.Layer.load_own_variables(self, weights)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        return {k: v for k, v in config.items() if k != "normalize" or v is not False}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        layer = super().from_config(config)
        if "normalize" not in config:
            layer.normalize = False
        return layer

    def _add_scaled_matrices(
        self, shape: tuple[int, ...], terms: float, competitors: float, length: float = 0.4
    ) -> None:
        """Add `kernel`, at a scale that suits the number of votes.

        A parent starts as a sum of `terms` independent votes, each divided among `competitors`
        parents. The scale gives that sum about `length` for unit children.
        """
        gain = length * _dilution(competitors) / self.vote_scale
        self.normalize = bool(self.normalize)
        if self.normalize or self._after_normalization:
            gain *= _AFTER_NORMALIZATION
        self._add_matrices(shape, gain / math.sqrt(terms * shape[-1]))
        if self.normalize:
            self._add_normalization_switch()

    def _add_normalization_switch(self) -> None:
        self.normalization_on = self.add_weight(
            name="normalization_on", shape=(), initializer="ones", trainable=False, autocast=False
        )

    def _children(self, inputs: Tensor, mask: Tensor) -> Tensor:
        """Return the bounded children. A masked one becomes zero, and so adds to no parent."""
        children = ops.cast(clip_sample_norms(apply_mask(inputs, mask)), self.variable_dtype)
        if not self.normalize:
            return children
        on = ops.convert_to_tensor(self.normalization_on)
        return on * normalize_samples(children, mask) + (1 - on) * children

    def _matrices(self) -> Tensor:
        kernel = ops.convert_to_tensor(self.kernel)
        return kernel if self.vote_scale == 1 else kernel * self.vote_scale


def _layers_since_normalization(inputs: Tensor) -> Sequence[keras.layers.Layer]:
    """Return the layers that these capsules have come through since they were last normalised.

    A subclassed model has no graph. There, a routed layer's output carries that list itself.
    """
    earlier = _compat.layers_behind(inputs, since=_NORMALIZATIONS)
    return _compat.attached(inputs, _ROUTED_BY) or () if earlier is None else earlier


def _leave_short_capsules(earlier: Sequence[keras.layers.Layer]) -> bool:
    """Return whether these layers leave capsules too short to learn from."""
    routed = [x for x in earlier if isinstance(x, VectorRoutedLayer) and _squashes(x.routing)]
    return len(routed) > 1 or any(not layer._has_long_outputs for layer in routed)


def _squashes(routing: Routing) -> bool:
    """Return whether a routing squashes. A user's own does, unless its `activation` is None."""
    return bool(getattr(routing, "activation", True)) and not isinstance(routing, InvertedAttention)


class FullyRoutedLayer(VectorRoutedLayer):
    """The base of the layers in which every child may route to every parent."""

    def __init__(self, num_capsules: int, capsule_dim: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_capsules = _checks.integer("num_capsules", num_capsules)
        self.capsule_dim = _checks.integer("capsule_dim", capsule_dim)
        self.supports_masking = True

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) < 3 or input_shape[-1] is None:
            raise self._shape_error(
                "takes capsules (batch, *grid, types, dim) or (batch, steps, dim): put a "
                "PrimaryCapsule, or a recurrent layer with return_sequences=True, before it",
                input_shape,
            )
        return (input_shape[0], self.num_capsules, self.capsule_dim)

    def compute_output_spec(self, inputs: Tensor, *args: object, **kwargs: Any) -> Tensor:
        _compat.keep_recurrent_mask(inputs)
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), self.compute_dtype)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor = None) -> None:
        return None

    def call(self, inputs: Tensor, mask: Tensor = None, training: bool = False) -> Tensor:
        return ops.cast(self._route(inputs, mask, training), self.compute_dtype)

    def _vote_parts(self, inputs: Tensor, mask: Tensor, training: bool) -> dict[str, Tensor]:
        children = self._children(inputs, mask)
        shape = ops.shape(children)
        count = math.prod(shape[1:-1])
        children = ops.reshape(children, (-1, count, shape[-1]))
        if mask is not None:
            mask = ops.reshape(mask_per_capsule(mask, inputs), (-1, count))
        return {"children": children, "kernel": self._matrices(), "mask": mask}


@register
class DenseCapsule(FullyRoutedLayer):
    """Capsules with one matrix for each child and parent (Sabour, Frosst and Hinton, 2017).

        v = routing(û),   û_ij = u_i · kernel[i, j]

    Input: `(batch, *grid, types, dim)` or `(batch, steps, dim)`, of fixed size. Masks are honoured.
    Output: `(batch, num_capsules, capsule_dim)`.

    Args:
        num_capsules: The number of parents.
        capsule_dim: Numbers in each parent.
        routing: A `routing.Routing` object. By default `routing.Dynamic`.
        routing_iterations, activation, leaky, learn_prior, sharpness, anneal:
            Shorthand for `routing.Dynamic`'s.
        algorithm: `"direct"` is the routing's plain `call`, and `"auto"` its fast form.
            `"factored"` has `routing.Dynamic` do without votes whatever the shape and batch size.
        vote_scale: A constant factor on the kernel, whose initial values make up for it. Below 1
            it slows the kernel's learning, which keeps a sum of many children from saturating.
        normalize: Scale the children as `CapsuleNormalization` does. By default a layer does so
            if the routed layers before it would leave them too short to learn from.
        kernel_initializer, kernel_regularizer: As in Keras.

    >>> DenseCapsule(10, 16)(keras.ops.ones((1, 6, 6, 4, 8))).shape
    TensorShape([1, 10, 16])
    """

    _algorithms = ("auto", "direct", "factored")

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)
        if None in input_shape[1:]:
            raise self._shape_error(
                "needs a fixed number of children: fix the input's size, or use "
                "SharedCapsule(num_shared_matrices=1), which takes any",
                input_shape,
            )
        children = math.prod(input_shape[1:-1])
        shape = (children, self.num_capsules, input_shape[-1], self.capsule_dim)
        self.input_spec = fixed_shape_spec(input_shape)
        self._add_scaled_matrices(shape, children, self.num_capsules)
        self._build_routing((children, self.num_capsules, self.capsule_dim))


@register
class SharedCapsule(FullyRoutedLayer):
    """Capsules whose neighbouring children share matrices (Wen, Xue and Ji, 2023).

        v = routing(û),   û_ij = u_i · kernel[region(i), j]

    The grid is split into compact, connected regions of nearly equal size. `routing.Dynamic`
    then needs no votes.

    Input: `(batch, *grid, types, dim)` or `(batch, steps, dim)`. Masks are honoured. With one
    shared matrix the grid may have any size, and may vary from batch to batch.
    Output: `(batch, num_capsules, capsule_dim)`.

    Args:
        num_capsules: The number of parents.
        capsule_dim: Numbers in each parent.
        num_shared_matrices: The number of regions.
        per_type: Give each child type its own matrix in each region.
        share_parents: Use the same matrix for all parents. The routing must then tell them apart,
            for example by its initial logits.
        algorithm: `"auto"` takes the routing's fast form, and `"direct"` its plain `call`.
        routing, routing_iterations, activation, leaky, learn_prior, sharpness, anneal, vote_scale,
            normalize, kernel_initializer, kernel_regularizer: As in `DenseCapsule`.

    >>> SharedCapsule(10, 16)(keras.ops.ones((1, 6, 6, 4, 8))).shape
    TensorShape([1, 10, 16])
    """

    _sharing: Sharing

    def __init__(
        self,
        num_capsules: int,
        capsule_dim: int,
        *,
        num_shared_matrices: int = 5,
        per_type: bool = False,
        share_parents: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_capsules, capsule_dim, **kwargs)
        self.num_shared_matrices = _checks.integer("num_shared_matrices", num_shared_matrices)
        self.per_type = _checks.boolean("per_type", per_type)
        self.share_parents = _checks.boolean("share_parents", share_parents)
        if self.share_parents and type(self.routing) is Dynamic and not self.routing.learn_prior:
            raise ValueError(
                "With `share_parents`, dynamic routing would give equal parents. Pass a `routing` "
                "whose initial logits differ between parents, or learn_prior=True."
            )

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)
        grid = tuple(input_shape[1:2] if len(input_shape) == 3 else input_shape[1:-2])
        types = 1 if len(input_shape) == 3 else input_shape[-2]
        regions = self.num_shared_matrices
        if regions > 1 and (None in grid or math.prod(grid) < regions):
            raise self._shape_error(
                f"needs a fixed grid of at least {regions} positions for {regions} shared "
                "matrices: use a larger input or a lower `num_shared_matrices` (1 takes any size)",
                input_shape,
            )
        first_fixed = -2 if self.per_type and len(input_shape) > 3 else -1
        self.input_spec = fixed_shape_spec(input_shape, 1 if regions > 1 else first_fixed)
        shared_types = types if self.per_type or regions > 1 else 1
        sharing = Sharing(grid, shared_types, regions, self.per_type)
        positions = math.prod(size or _TYPICAL_LENGTH for size in grid)
        # Neighbours are alike and share a matrix, so their votes add up almost in step.
        terms = positions * types * (positions / regions) ** 0.75
        parents = 1 if self.share_parents else self.num_capsules
        shape = (sharing.num_matrices, parents, input_shape[-1], self.capsule_dim)
        self._add_scaled_matrices(shape, terms, self.num_capsules)
        children = None if None in grid else positions * types
        self._build_routing((children, self.num_capsules, self.capsule_dim), sharing=sharing)

    def _matrices(self) -> Tensor:
        matrices = super()._matrices()
        return ops.tile(matrices, (1, self.num_capsules, 1, 1)) if self.share_parents else matrices

    @property
    def regions(self) -> np.ndarray:
        """The region of each grid position, for a layer built on a fixed grid."""
        if not self.built or None in self._sharing.grid:
            raise ValueError("`regions` needs a layer that was built on a grid of fixed size.")
        return split_grid(self._sharing.grid, self.num_shared_matrices).copy()


class _ConvRoutedLayer(SlidingWindowLayer, VectorRoutedLayer):
    """The base of the layers whose parents lie on a grid, and route within windows."""

    _has_long_outputs = True
    _windows: Windows

    def __init__(self, num_types: int, capsule_dim: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_types = _checks.integer("num_types", num_types)
        self.capsule_dim = _checks.integer("capsule_dim", capsule_dim)


@register
class ConvCapsule(_ConvRoutedLayer):
    """Routing within sliding windows, with matrices shared over positions.

    Under `routing.Dynamic`, a child's couplings sum to 1 over every window and type that sees it.
    Implementations that normalise inside each window count a child once for each window.

    Input: `(batch, *grid, types, dim)`, with 1 to 3 grid axes, whose size may be None.
    Output: `(batch, *new_grid, num_types, capsule_dim)`.

    Args:
        num_types: Parents at each position.
        capsule_dim: Numbers in each parent.
        kernel_size, strides, padding, dilation_rate: As in a Keras convolution.
        algorithm: `"auto"` takes the routing's fast form, and `"direct"` its plain `call`.
        routing, routing_iterations, activation, leaky, learn_prior, sharpness, anneal, vote_scale,
            normalize, kernel_initializer, kernel_regularizer: As in `DenseCapsule`.

    >>> ConvCapsule(6, 12, 3, strides=2)(keras.ops.ones((1, 7, 9, 4, 8))).shape
    TensorShape([1, 3, 4, 6, 12])
    """

    def __init__(
        self,
        num_types: int,
        capsule_dim: int,
        kernel_size: int | tuple[int, ...],
        *,
        strides: int | tuple[int, ...] = 1,
        padding: str = "valid",
        dilation_rate: int | tuple[int, ...] = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_types, capsule_dim, **kwargs)
        self._set_window(kernel_size, strides, padding, dilation_rate)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        grid = self._output_grid(input_shape[1:-2])
        return (input_shape[0], *grid, self.num_types, self.capsule_dim)

    def build(self, input_shape: Shape) -> None:
        windows = self._make_windows(input_shape)
        self.input_spec = fixed_shape_spec(input_shape)
        shape = (windows.size, self.num_types, input_shape[-1], self.capsule_dim)
        competitors = self.num_types / float((windows.share**2).mean()) ** 0.5
        # These capsules start longer, as they are the next layer's input and must not vanish.
        self._add_scaled_matrices(shape, windows.size, competitors, length=2.5)
        self._build_routing((windows.size, self.num_types, self.capsule_dim), windows=windows)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        shape = (-1, *self._output_grid(ops.shape(inputs)[1:-2]), self.num_types, self.capsule_dim)
        return ops.cast(ops.reshape(self._route(inputs, None, training), shape), self.compute_dtype)

    def _vote_parts(self, inputs: Tensor, mask: Tensor, training: bool) -> dict[str, Tensor]:
        return {"children": self._children(inputs, None), "kernel": self._matrices()}


@register
class ConvCapsuleTranspose(_ConvRoutedLayer):
    """The transpose of `ConvCapsule`, which enlarges the grid (LaLonde and Bagci, 2018).

        v = routing(û),   û = u[p, i] · kernel[t, i, j]  for the parent j at p · strides + t

    Under `routing.Dynamic`, a child's couplings sum to 1 over every parent that it votes for. That
    includes those that `padding="same"` then cuts off. The parents within one stride have the same
    children, so a routing gets them as the types of one window.

    Input: `(batch, *grid, types, dim)`, with 1 to 3 grid axes, whose size may be None.
    Output: `(batch, *new_grid, num_types, capsule_dim)`.

    Args:
        num_types: Parents at each position.
        capsule_dim: Numbers in each parent.
        kernel_size: Best a multiple of the strides, so that all parents have equally many children.
            Any other is padded to one with matrices of zeros.
        strides, padding: As in a Keras transposed convolution. With `"same"`, each side is
            multiplied by its stride.
        routing, routing_iterations, activation, leaky, learn_prior, sharpness, anneal, algorithm,
            vote_scale, normalize, kernel_initializer, kernel_regularizer: As in `ConvCapsule`.

    >>> ConvCapsuleTranspose(4, 8, 4, strides=2)(keras.ops.ones((1, 3, 5, 2, 6))).shape
    TensorShape([1, 8, 12, 4, 8])
    """

    def __init__(
        self,
        num_types: int,
        capsule_dim: int,
        kernel_size: int | tuple[int, ...],
        *,
        strides: int | tuple[int, ...] = 1,
        padding: str = "valid",
        **kwargs: Any,
    ) -> None:
        super().__init__(num_types, capsule_dim, **kwargs)
        self._set_window(kernel_size, strides, padding)

    def _sizes(self, input_shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        """Return the kernel's size and the stride along each axis, as arrays."""
        self._check_grid(input_shape)
        taps, steps = np.array(self._window(len(input_shape) - 3))
        if (taps < steps).any():
            raise ValueError(
                f"`kernel_size` must be at least the `strides` {self.strides}, or some parents "
                f"would have no children. Received: {self.kernel_size}"
            )
        return taps, steps

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        taps, steps = self._sizes(input_shape)
        overhangs = (taps - steps) * (self.padding == "valid")
        axes = zip(input_shape[1:-2], steps.tolist(), overhangs.tolist(), strict=True)
        grid = (side and side * step + overhang for side, step, overhang in axes)
        return (input_shape[0], *grid, self.num_types, self.capsule_dim)

    def build(self, input_shape: Shape) -> None:
        (taps, steps), (types, dim) = self._sizes(input_shape), input_shape[-2:]
        self.input_spec = fixed_shape_spec(input_shape)
        cells = -(-taps // steps)  # along each side of a window
        self._steps, self._margins = tuple(steps.tolist()), tuple((cells - 1).tolist())
        starts = (taps - steps) // 2 * (self.padding == "same")
        spare = (cells - 1) * steps - starts - (taps - steps) * (self.padding == "valid")
        self._crop = tuple(map(slice, starts.tolist(), (-n or None for n in spare.tolist())))
        self._taps = _taps_of_windows(taps, steps, cells)

        padded = [n and n + 2 * m for n, m in zip(input_shape[1:-2], self._margins, strict=True)]
        windows = Windows(padded, types, cells.tolist(), [1] * len(padded), "valid")
        shape = (int(taps.prod()) * types, self.num_types, dim, self.capsule_dim)
        competitors = self._taps.size * self.num_types
        self._add_scaled_matrices(shape, shape[0] / int(steps.prod()), competitors, length=2.5)
        parents = int(steps.prod()) * self.num_types
        self._build_routing((windows.size, parents, self.capsule_dim), windows=windows)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        x, steps = self._route(inputs, None, training), self._steps
        grid = [n + m for n, m in zip(ops.shape(inputs)[1:-2], self._margins, strict=True)]
        depth = self.num_types * self.capsule_dim
        for axis in range(len(grid) - 1):  # one at a time, as TFLite transposes few axes
            later = math.prod(grid[axis + 1 :]), steps[axis], math.prod(steps[axis + 1 :]) * depth
            x = ops.swapaxes(ops.reshape(x, (-1, *later)), 1, 2)
        x = ops.reshape(x, (-1, *map(operator.mul, grid, steps), depth))[:, *self._crop]
        shape = (-1, *ops.shape(x)[1:-1], self.num_types, self.capsule_dim)
        return ops.cast(ops.reshape(x, shape), self.compute_dtype)

    def _vote_parts(self, inputs: Tensor, mask: Tensor, training: bool) -> dict[str, Tensor]:
        children = self._children(inputs, None)
        *grid, types, dim = ops.shape(children)[1:]
        margins = [(0, 0), *((margin, margin) for margin in self._margins), (0, 0)]
        padded = ops.pad(ops.reshape(children, (-1, *grid, types * dim)), margins)
        by_tap = ops.reshape(self._matrices(), (-1, types, math.prod(self.kernel.shape[1:])))
        matrices = ops.take(ops.pad(by_tap, [(0, 1), (0, 0), (0, 0)]), self._taps, axis=0)
        shape = (self._windows.size, -1, dim, self.capsule_dim)
        return {
            "children": ops.reshape(padded, (-1, *ops.shape(padded)[1:-1], types, dim)),
            "kernel": ops.reshape(ops.swapaxes(matrices, 1, 2), shape),
        }


def _taps_of_windows(taps: np.ndarray, steps: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Return the kernel's tap for each cell of a window and each position within a stride.

    Where the kernel has none, it is one past the last.
    """
    behind = cells - 1 - np.array(list(np.ndindex(*cells)))
    offsets = behind[:, None] * steps + np.array(list(np.ndindex(*steps)))
    numbers = np.ravel_multi_index(tuple(np.moveaxis(offsets, -1, 0)), taps.tolist(), mode="clip")
    return np.where((offsets < taps).all(axis=-1), numbers, taps.prod()).astype("int32")
