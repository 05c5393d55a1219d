"""The base class of all routings, and the functions through which a layer uses one."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_capsules import _compat, _config
from keras_capsules._backend import Shape, Tensor
from keras_capsules.ops import Sharing, Windows, softmax
from keras_capsules.routing._votes import Parents, Votes

_switched_off = contextvars.ContextVar[list["Routing"] | None]("switched_off", default=None)
_call_windows = contextvars.ContextVar[Windows | None]("call_windows", default=None)


class Routing(keras.layers.Layer):
    """The base class of the algorithms that turn votes into parents. A subclass needs `call`.

    It is a Keras layer: make weights in `build(votes_shape)`, and register the class so that it
    can be loaded. It computes in float32 under mixed precision. Layers never share a routing:
    a second layer that is given the same object takes a fresh copy.

    `call(votes)` takes `(batch, children, parents, dim)` and returns `(batch, parents, dim)`. It
    may also take `training`, and `mask`: `(batch, children)`, false for padding. To route matrix
    capsules, it takes `activations` `(batch, children)` and returns `(poses, activations)`. If
    `activations` has a default, the routing suits both kinds of capsule.

    In a convolutional layer each window is a sample, and only `softmax` looks beyond it.

    >>> class Mean(Routing):
    ...     def call(self, votes):
    ...         return keras.ops.mean(votes, axis=1)
    >>> Mean()(keras.ops.ones((1, 7, 3, 5))).shape
    TensorShape([1, 3, 5])
    """

    gives_activations = True
    """False if the parents' activations are a constant, and so cannot be class scores."""

    def __init__(self, **kwargs: Any) -> None:
        _config.check_layer_keywords(type(self), kwargs)
        super().__init__(**{"dtype": "float32", **kwargs, "autocast": False})
        self.supports_masking = True
        self._has_layer = False
        self._sharing: Sharing | None = None
        self._windows: Windows | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Keep a subclass that changes the maths from inheriting short cuts to the old maths."""
        super().__init_subclass__(**kwargs)
        outdated = {"call": ("fast_call", "couplings"), "softmax": ("fast_call",)}
        for changed in outdated.keys() & vars(cls).keys():
            for name in set(outdated[changed]) - vars(cls).keys():
                setattr(cls, name, getattr(Routing, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **_compat.with_torch_mode(kwargs))

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor = None) -> None:
        return None  # parents are never padding

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        """Add a weight as Keras does, but keep its type within a mixed-precision layer."""
        return super().add_weight(*args, **{"autocast": False, **kwargs})

    def get_build_config(self) -> dict[str, Any] | None:
        return None if self._has_layer else super().get_build_config()  # its layer builds it

    # Methods that a subclass may override.

    def couplings(self, votes: Tensor) -> Tensor:
        """Return the share that each child sent to each parent, `(batch, children, parents)`.

        Args:
            votes: As for `call`. Like `call`, a subclass's may also take `activations` and `mask`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} does not tell its couplings. Give it a `couplings(votes)` "
            "method that returns (batch, children, parents)."
        )

    def fast_call(self, votes: Votes, training: bool = False) -> Parents:
        """Compute the result of `call`, from votes that need not be multiplied out.

        Layers use it unless their `algorithm` is `"direct"`. Where your form does not apply,
        return `super().fast_call(votes, training)`, which goes through `call`.

        Args:
            votes: The children and the matrices.
            training: As in Keras.
        """
        return plain_call(self, votes, training)

    def plan(self, steps: int) -> None:
        """Set the length of a routing's warm-up. A classifier calls this if it knows the run's.

        Args:
            steps: How many training steps the warm-up should take.
        """

    # Methods that a subclass may call.

    def softmax(
        self, logits: Tensor, *, leaky: bool = False, across_windows: bool = True
    ) -> Tensor:
        """Normalise `(batch, children, parents)` over all parents of a child, in every window.

        Args:
            logits: One for each child and parent.
            leaky: Add a logit fixed at 0, and drop its share.
            across_windows: If false, a child's shares sum to 1 in each window.
        """
        if (softmax_users := _switched_off.get()) is not None:
            softmax_users.append(self)
            logits = ops.zeros_like(logits)
        if self._windows is None or not across_windows:
            return softmax(logits, leaky=leaky)
        windows = _call_windows.get() or self._windows
        return ops.swapaxes(windows.softmax(ops.swapaxes(logits, 1, 2), leaky), 1, 2)

    def num_matrices(self, votes_shape: Shape) -> int:
        """Return the number of matrices for each parent. Unlike that of children, it is fixed.

        Args:
            votes_shape: As `build` receives it.
        """
        sharing = self._sharing
        return votes_shape[1] if sharing is None else sharing.num_matrices // sharing.copies

    def per_matrix(self, values: Tensor) -> Tensor:
        """Return the values for each matrix of `Votes.kernel`, for use in `fast_call`.

        An equivariant layer's kernel holds each of its matrices once for every orientation.

        Args:
            values: `(matrices, ...)`, such as a weight.
        """
        values = ops.convert_to_tensor(values)
        copies = 1 if self._sharing is None else self._sharing.copies
        return values if copies == 1 else ops.concatenate([values] * copies)

    def per_child(self, values: Tensor, votes: Tensor) -> Tensor:
        """Repeat each matrix's values for the children that share it: `(children, ...)`.

        Args:
            values: `(matrices, ...)`, such as a weight.
            votes: As `call` receives them.
        """
        values = self.per_matrix(values)
        if self._sharing is None:
            return values
        return self._sharing.per_child(values, ops.shape(votes)[1])


class RoutingWithConfig(Routing):
    """A routing whose config is its constructor's arguments, a subclass's included."""

    def get_config(self) -> dict[str, Any]:
        names = _config.constructor_arguments(type(self), ours_only=False)
        arguments = {name: getattr(self, name) for name in names if hasattr(self, name)}
        return {**super().get_config(), **{k: _config.serialize(v) for k, v in arguments.items()}}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{name: _config.deserialize(value) for name, value in config.items()})


def _fresh_copy(routing: Routing) -> Routing:
    """Copy a routing through its config, which may name a function that nobody has registered."""
    functions = {x.__name__: x for x in vars(routing).values() if inspect.isfunction(x)}
    with keras.saving.custom_object_scope(functions):
        return type(routing).from_config(routing.get_config())


def routing_for_layer(routing: object, dtype: str) -> Routing:
    """Return a routing that no other layer uses, from an object or its config."""
    routing = _config.deserialize(routing)
    if not isinstance(routing, Routing):
        is_class = inspect.isclass(routing) and issubclass(routing, Routing)
        example = f"{routing.__name__}()" if is_class else "routing.Dynamic()"
        raise ValueError(
            f"`routing` must be a routing object, such as {example}. Received: {routing!r}"
        )
    if routing._has_layer or routing.built:
        routing = _fresh_copy(routing)
    routing._has_layer = True
    routing.dtype_policy = dtype
    return routing


def connect_routing(routing: Routing, sharing: Sharing | None, windows: Windows | None) -> None:
    routing._sharing, routing._windows = sharing, windows


@contextlib.contextmanager
def across(windows: Windows | None) -> Iterator[None]:
    """Have `Routing.softmax` span the windows of this call, as an open grid has others in each."""
    token = _call_windows.set(windows)
    try:
        yield
    finally:
        _call_windows.reset(token)


@contextlib.contextmanager
def switched_off() -> Iterator[list[Routing]]:
    """Make every `Routing.softmax` uniform in eager calls, and list the routings that use one."""
    softmax_users: list[Routing] = []
    token = _switched_off.set(softmax_users)
    try:
        yield softmax_users
    finally:
        _switched_off.reset(token)


def is_switched_off() -> bool:
    """Return whether layers must take the plain form, as a fast one may have its own softmax."""
    return _switched_off.get() is not None


def reports_couplings(routing: Routing) -> bool:
    return type(routing).couplings is not Routing.couplings


def accepted_arguments(method: Callable[..., object], **offered: object) -> dict[str, object]:
    """Return those of the offered arguments that are not None and that `method` takes."""
    names = _config.named_parameters(method)
    return {name: value for name, value in offered.items() if name in names and value is not None}


def plain_call(routing: Routing, votes: Votes, training: bool) -> Parents:
    """Multiply the votes out, and route them through the routing's `call`."""
    extras = {"activations": votes.activations, "mask": votes.mask, "training": training}
    with across(votes.windows):
        return routing(votes.compute(), **accepted_arguments(routing.call, **extras))


def is_rotation_equivariant(routing: Routing, dim: int) -> bool:
    """Return whether rotating all votes, and shifting the children, only rotates the parents.

    A copy is tried with random weights, as initial ones often treat all axes alike.
    """
    positions, types, parents = 3, 2, 4
    rng = np.random.default_rng(0)
    copy = _fresh_copy(routing)
    connect_routing(copy, Sharing((positions,), types, regions=1, per_type=True), None)
    votes = rng.normal(0, 0.5, (2, positions * types, parents, dim))
    rotation = np.linalg.qr(rng.normal(size=(dim, dim)))[0]

    def route(x: np.ndarray) -> np.ndarray:
        return ops.convert_to_numpy(copy(ops.convert_to_tensor(x, "float32")))

    route(votes)
    for weight in copy.trainable_weights:
        weight.assign_add(rng.uniform(0, 0.5, weight.shape).astype("float32"))
    expected, actual = route(votes) @ rotation, route(np.roll(votes, types, axis=1) @ rotation)
    # The tolerance is loose, as a GPU rounds its products to 10 bits.
    return bool(np.abs(actual - expected).max() <= 1e-2 * np.abs(expected).max())
