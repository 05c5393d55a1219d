"""Routing by agreement."""

from typing import Any

import keras
from keras import ops

from keras_capsules import _checks, kernels
from keras_capsules._backend import Shape, Tensor, register
from keras_capsules.ops import (
    Activation,
    activation_function,
    checked_activation,
    children_per_window,
    dynamic_routing,
    fast,
)
from keras_capsules.routing._base import RoutingWithConfig, plain_call
from keras_capsules.routing._votes import Votes, route_by_kernel_or

_FACTORED_FROM_BATCH = 8
_LARGEST_FACTORED_CHILD = 16
_DEFAULT_WARM_UP = 500


@register
class Dynamic(RoutingWithConfig):
    """Dynamic routing between vector capsules (Sabour, Frosst and Hinton, 2017).

        c_i = softmax over parents of b_i;   v_j = squash(Σ_i c_ij û_ij);   b_ij += û_ij · v_j

    Input: votes `(batch, children, parents, dim)`. Output: `(batch, parents, dim)`.

    Args:
        iterations, activation, leaky, sharpness, stop_gradient: As in `ops.dynamic_routing`.
        learn_prior: Learn the initial logits, one for each of the layer's matrices.
        use_bias: Learn a vector for each parent, which is added before the squash. In a
            convolutional layer, there is one for each type.
        anneal: Raise a `sharpness` from 0 in training, as sharp routing of untrained votes does
            harm. A `CapsuleClassifier` spreads the rise over the first half of its first `fit`,
            or over 10 epochs of a long one. Elsewhere it takes 500 steps, or those given to
            `plan`. The progress is saved.

    >>> Dynamic(iterations=2)(keras.ops.ones((1, 7, 3, 5))).shape
    TensorShape([1, 3, 5])
    """

    def __init__(
        self,
        *,
        iterations: int = 3,
        activation: str | Activation | None = "squash",
        leaky: bool = False,
        learn_prior: bool = False,
        sharpness: float | None = None,
        anneal: bool = True,
        stop_gradient: bool = False,
        use_bias: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.iterations = _checks.integer("iterations", iterations)
        self.activation = checked_activation(activation)
        self.leaky = _checks.boolean("leaky", leaky)
        self.learn_prior = _checks.boolean("learn_prior", learn_prior)
        self.sharpness = None if sharpness is None else _checks.positive("sharpness", sharpness)
        self.anneal = _checks.boolean("anneal", anneal)
        self.stop_gradient = _checks.boolean("stop_gradient", stop_gradient)
        self.use_bias = _checks.boolean("use_bias", use_bias)
        self.bias: keras.Variable | None = None
        self.prior: keras.Variable | None = None
        self.steps: keras.Variable | None = None

    def compute_output_shape(self, votes_shape: Shape) -> Shape:
        return (votes_shape[0], *votes_shape[2:])

    def build(self, votes_shape: Shape) -> None:
        if self.learn_prior:
            shape = (self.num_matrices(votes_shape), votes_shape[2])
            self.prior = self.add_weight(name="prior", shape=shape, initializer="zeros")
        if self.use_bias:
            self.bias = self.add_weight(name="bias", shape=votes_shape[2:], initializer="zeros")
        if self.sharpness is not None and self.anneal:
            self.steps = self.add_weight(
                name="steps",
                shape=(2,),  # those taken, and those over which the sharpness rises
                initializer="zeros",
                trainable=False,
                aggregation="only_first_replica",
            )

    def plan(self, steps: int) -> None:
        """Set how long the sharpness takes to rise, unless it has begun to.

        Args:
            steps: How many training steps the rise takes.
        """
        if self.steps is not None and not ops.convert_to_numpy(self.steps)[0]:
            self.steps.assign([0.0, float(_checks.integer("steps", steps))])

    def _current_sharpness(self, training: bool) -> float | Tensor | None:
        """Return the sharpness for this step. A call in training counts as one more step."""
        if self.steps is None:
            return self.sharpness
        taken, planned = ops.unstack(ops.convert_to_tensor(self.steps))
        if training and self.trainable:
            taken = taken + 1
            self.steps.assign(ops.stack([taken, planned]))
        warm_up = ops.where(planned > 0, planned, float(_DEFAULT_WARM_UP))
        return ops.minimum(taken / warm_up, 1.0) * self.sharpness

    def call(self, votes: Tensor, mask: Tensor = None, training: bool = False) -> Tensor:
        return self._route(votes, mask, training)[0]

    def couplings(self, votes: Tensor, mask: Tensor = None) -> Tensor:
        return self._route(votes, mask, False)[1]

    def _route(self, votes: Tensor, mask: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        return dynamic_routing(
            votes,
            iterations=self.iterations,
            activation=self.activation,
            leaky=self.leaky,
            prior=None if self.prior is None else self.per_child(self.prior, votes),
            bias=self.bias,
            sharpness=self._current_sharpness(training),
            stop_gradient=self.stop_gradient,
            mask=mask,
            softmax=self.softmax,
            return_couplings=True,
        )

    def fast_call(self, votes: Votes, training: bool = False) -> Tensor:
        if self.stop_gradient:
            return plain_call(self, votes, training)
        gains = None
        if self.sharpness is not None:
            if votes.mask is not None or votes.children.shape[1] is None:
                return plain_call(self, votes, training)  # the number of children varies
            counts = children_per_window(votes.children.shape[1], votes.windows)
            sharpness = ops.cast(self._current_sharpness(training), self.variable_dtype)
            gains = (counts / votes.kernel.shape[1], sharpness)
        if self.learn_prior or self.use_bias or callable(self.activation):
            return self._in_ordinary_ops(votes, gains, training)
        settings = (self.iterations, self.activation, self.leaky, gains)
        return route_by_kernel_or(
            lambda children: kernels.dynamic(children, *settings),
            lambda: self._in_ordinary_ops(votes, gains, training),
            votes,
            training,
        )

    def _in_ordinary_ops(self, votes: Votes, gains: fast.Gains, training: bool) -> Tensor:
        prior = None if self.prior is None else self.per_matrix(self.prior)
        squash = activation_function(self.activation)
        settings = fast.DynamicSettings(
            self.iterations, squash, self.leaky, prior, self.bias, gains, training
        )
        if votes.sharing is not None:
            return fast.route_groups(votes.groups(), votes.kernel, settings)
        if votes.algorithm == "factored" or _is_factoring_faster(votes):
            return fast.route_children(votes.children, votes.kernel, settings)
        return fast.route_votes(votes.by_parent(), settings, votes.windows)


def _is_factoring_faster(votes: Votes) -> bool:
    batch, _, dim = votes.children.shape
    tiny_batch = isinstance(batch, int) and batch < _FACTORED_FROM_BATCH
    small_children = dim <= min(votes.kernel.shape[-1], _LARGEST_FACTORED_CHILD)
    return votes.algorithm == "auto" and votes.windows is None and small_children and not tiny_batch
