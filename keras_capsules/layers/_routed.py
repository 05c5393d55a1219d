"""The base of the routed layers. A layer holds the matrices, and its routing does the rest."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import keras
from keras import ops

from keras_capsules import _checks, _compat, _config, _migrate
from keras_capsules._backend import Shape, Tensor, WeightStore, is_exporting
from keras_capsules.layers._base import KernelLayer
from keras_capsules.ops import Sharing, Windows, apply_mask
from keras_capsules.routing import (
    Parents,
    Routing,
    Votes,
    accepted_arguments,
    across,
    connect_routing,
    is_switched_off,
    layer_votes,
    plain_call,
    routing_for_layer,
)

MAX_ROUTING_WEIGHTS = 2**28  # 1 GiB, which gradients and Adam make 4 GiB


class RoutedLayer(KernelLayer):
    """A layer that routes its children's votes, in float32 under mixed precision."""

    _default_routing: ClassVar[type[Routing]]
    _has_activations: ClassVar[bool]
    _algorithms: ClassVar[tuple[str, ...]] = ("auto", "direct")

    _sharing: Sharing | None
    _windows: Windows | None

    def __init__(
        self,
        shorthand: Mapping[str, Any],
        /,
        *,
        routing: Routing | None = None,
        routing_iterations: int = 3,
        algorithm: str = "auto",
        **kwargs: Any,
    ) -> None:
        """`shorthand` holds the layer's arguments that stand for those of its default routing."""
        super().__init__(**{**kwargs, "autocast": False})
        self.algorithm = _checks.one_of("algorithm", algorithm, self._algorithms)
        iterations = _checks.integer("routing_iterations", routing_iterations)
        default = self._default_routing(iterations=iterations, **shorthand, name="routing")
        self._shorthand = {"routing_iterations": "iterations", **{name: name for name in shorthand}}
        self._has_default_routing = routing is None
        if routing is None:
            routing = default
        else:
            self._refuse_shorthand(default)
        self.routing = routing_for_layer(routing, self.variable_dtype)
        if not self.trainable:
            self.routing.trainable = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **_compat.with_torch_mode(kwargs))

    def _refuse_shorthand(self, default: Routing) -> None:
        for name, parameter in _config.named_parameters(self._default_routing).items():
            if getattr(default, name) != parameter.default:
                argument = "routing_iterations" if name == "iterations" else name
                raise ValueError(
                    f"`{argument}` is shorthand for the default routing, and does not reach the "
                    f"`routing` that was given. Set it there, as in "
                    f"routing.{type(default).__name__}({name}=...)."
                )

    def _arguments(self) -> dict[str, object]:
        """Return the constructor's arguments. A default routing is stored as its shorthand."""
        names = _config.constructor_arguments(type(self))
        arguments = {name: getattr(self, name) for name in names if name not in self._shorthand}
        if not self._has_default_routing:
            return arguments
        del arguments["routing"]
        shorthand = {name: getattr(self.routing, key) for name, key in self._shorthand.items()}
        return arguments | shorthand

    def load_own_variables(self, store: WeightStore) -> None:
        super().load_own_variables(_migrate.routed_layer_weights(store, self.routing))

    # Building.

    def _add_matrices(self, shape: tuple[int, ...], deviation: float) -> None:
        count = math.prod(shape)
        if count > MAX_ROUTING_WEIGHTS:
            raise ValueError(
                f"{type(self).__name__} `{self.name}` would need {count / 1e6:.0f}M routing "
                f"weights of shape {shape}, about {count * 16 / 1e9:.0f} GB in training. Use "
                'smaller images, stem="compact", or shared matrices (STMCapsNet, SharedCapsule).'
            )
        self.kernel = self._add_kernel(shape, deviation)

    def _build_routing(
        self, votes_shape: Shape, *, sharing: Sharing | None = None, windows: Windows | None = None
    ) -> None:
        """Build the routing for votes `(children, parents, dim)`, if it can read them."""
        self._sharing, self._windows = sharing, windows
        connect_routing(self.routing, sharing, windows)
        self._check_routing_fits()
        children, parents, dim = votes_shape
        self._couplings = (children or 1) * parents * (1 if windows is None else windows.count)
        batch = None if windows is None else windows.count  # JAX cannot split an unknown one
        inputs = {}
        expected: object = (None, parents, dim)
        if self._has_activations:
            inputs["activations"] = keras.KerasTensor((batch, children), self.variable_dtype)
            expected = [expected, (None, parents)]
        votes = keras.KerasTensor((batch, *votes_shape), self.variable_dtype)
        result = self.routing(votes, **inputs)

        def shape_of(x: object) -> object:
            shape = getattr(x, "shape", None)
            return x if shape is None else (None, *shape[1:]) if shape[:1] == (batch,) else shape

        is_pair = isinstance(result, list | tuple)
        actual = list(map(shape_of, result)) if is_pair else shape_of(result)
        if actual != expected:
            raise ValueError(
                f"{type(self.routing).__name__}.call must return {expected} in `{self.name}`, from "
                f"votes of shape {(None, *votes_shape)}: (batch, children, parents, dim). "
                f"It returned {actual}."
            )

    def _check_routing_fits(self) -> None:
        activations = _config.named_parameters(self.routing.call).get("activations")
        pair = f"{type(self.routing).__name__} cannot route in {type(self).__name__} `{self.name}`"
        if self._has_activations and activations is None:
            raise ValueError(
                f"{pair}: matrix capsules need a routing whose `call` takes `activations` and "
                "returns (poses, activations), such as routing.EM()."
            )
        if not self._has_activations and activations and activations.default is activations.empty:
            raise ValueError(
                f"{pair}: it needs the children's activations, which vector capsules lack. Use "
                "routing.Dynamic() here, or ConvMatrixCapsule and ClassMatrixCapsule."
            )

    # Routing.

    def _vote_parts(self, inputs: Tensor, mask: Tensor, training: bool) -> dict[str, Tensor]:
        """Return the tensors among the fields of `Votes`. For windows, they keep their grid."""
        raise NotImplementedError

    def _votes(self, inputs: Tensor, mask: Tensor, training: bool = False) -> Votes:
        parts = self._vote_parts(inputs, mask, training)
        return layer_votes(
            **parts,
            algorithm="export" if is_exporting() else self.algorithm,
            sharing=self._sharing,
            windows=self._windows and self._windows.over(parts["children"]),
        )

    def _route(self, inputs: Tensor, mask: Tensor, training: bool) -> Parents:
        self._record(inputs, mask)
        votes = self._votes(inputs, mask, training)
        is_open = votes.windows is not None and votes.windows.is_open
        if self.algorithm == "direct" or is_open or is_switched_off():
            return plain_call(self.routing, votes, bool(training))
        return self.routing.fast_call(votes, bool(training))

    def couplings(self, inputs: Tensor, *, mask: Tensor = None) -> Tensor:
        """Return the share that each child sent to each parent, in the last iteration.

        Args:
            inputs: Capsules, as the layer takes them.
            mask: False for padding, whose shares are then 0.

        Returns:
            The input's shape, with the parents in place of its last axis. From a convolutional
            layer, `(batch, *new_grid, window positions · types, num_types)`. A transposed layer has
            a window for each stride, and a type for each parent within it.
        """
        if mask is not None and not self.supports_masking:
            raise ValueError(
                f"{type(self).__name__} takes no `mask`. DenseCapsule and SharedCapsule do."
            )
        inputs = ops.convert_to_tensor(inputs)
        if not self.built:
            self.build(tuple(inputs.shape))
        _compat.check_input(self, inputs)
        votes = self._votes(inputs, mask)
        method = self.routing.couplings
        extras = accepted_arguments(method, activations=votes.activations, mask=votes.mask)
        with across(windows := votes.windows):
            shares = apply_mask(method(votes.compute(), **extras), votes.mask)
        axes = ops.shape(inputs)[1:-1] if windows is None else (*windows.grid, windows.size)
        return ops.reshape(shares, (-1, *axes, votes.kernel.shape[1]))


def count_couplings(layer: RoutedLayer) -> int:
    """Return the number of couplings for one sample, in a layer that is built."""
    return int(layer._couplings)


def fixed_shape_spec(shape: Shape, first_axis: int = 1) -> keras.layers.InputSpec:
    """Return a spec that fixes the axes from `first_axis` on as they are in `shape`."""
    rank = len(shape) if first_axis > 0 else None
    axes = range(first_axis, len(shape) if first_axis > 0 else 0)
    return keras.layers.InputSpec(ndim=rank, axes={axis: shape[axis] for axis in axes})
