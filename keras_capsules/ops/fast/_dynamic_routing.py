"""Dynamic routing in the layouts that are fastest, and mostly without votes.

A logit is `û_ij · (sum of the earlier v_j)`, so a form of routing needs only two products:
children weighted by couplings, and children against that sum. Neither needs the votes:

    s_j = Σ_i W_ij (c_ij u_i)          b_ij = u_i · (W_ijᵀ Σ v_j)

Each form returns the parents of `ops.dynamic_routing`.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from keras import ops

from keras_capsules._backend import Tensor, tensorflow
from keras_capsules.ops._squash import Activation
from keras_capsules.ops._votes import softmax, weighted_rows
from keras_capsules.ops._windows import Windows

Gains = tuple[np.ndarray, Tensor] | None
"""The factors on an agreement: one for each window, and the sharpness."""


@dataclass(frozen=True)
class DynamicSettings:
    """The settings and steps that all forms share. `prior` is `(matrices, parents)`."""

    iterations: int
    activation: Activation
    leaky: bool
    prior: Tensor
    bias: Tensor
    gains: Gains
    training: bool

    def softmax(self, logits: Tensor, axis: int) -> Tensor:
        def with_gradient(logits: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            y = softmax(logits, axis=axis, leaky=self.leaky)
            return y, lambda upstream: y * (upstream - ops.sum(upstream * y, axis, keepdims=True))

        # TensorFlow does not fuse the automatic gradient, which takes half as many passes again.
        # Inference stays plain, because a SavedModel does not carry a custom gradient well.
        if self.training and (tf := tensorflow()):
            return tf.custom_gradient(with_gradient)(tf.identity(logits))
        return softmax(logits, axis=axis, leaky=self.leaky)

    def first_couplings(self, kernel: Tensor) -> Tensor:
        """Return the first couplings, `(matrices or 1, parents)`, which ignore the input."""
        logits = ops.zeros((1, kernel.shape[1]), kernel.dtype) if self.prior is None else self.prior
        return self.softmax(logits, 1)

    def iterate(
        self,
        first_sum: Tensor,
        couple: Callable[[Tensor], Tensor],
        combine: Callable[[Tensor], Tensor],
        batch_axis: int = 1,
    ) -> Tensor:
        """Alternate `couple` (summed parents to couplings) and `combine` (couplings to sums)."""

        def squash(total: Tensor) -> Tensor:
            if self.bias is not None:
                total = total + ops.expand_dims(self.bias, batch_axis)
            return self.activation(total)

        parents = squash(first_sum)
        summed = None
        for _ in range(self.iterations - 1):
            summed = parents if summed is None else summed + parents
            parents = squash(combine(couple(self._apply_gains(summed))))
        return parents

    def _apply_gains(self, parents: Tensor) -> Tensor:
        if self.gains is None:
            return parents
        by_window, sharpness = self.gains
        gains = ops.cast(by_window, parents.dtype) * sharpness
        if len(by_window) > 1:
            gains = ops.tile(gains, [ops.shape(parents)[0] // len(by_window)])
        return parents * gains[:, None, None]


def route_votes(votes: Tensor, settings: DynamicSettings, windows: Windows | None) -> Tensor:
    """Route `(batch, parents, children, dim)`; with windows, `batch` is `batch · windows`."""

    def normalize(logits: Tensor) -> Tensor:
        if settings.prior is not None:
            logits = logits + ops.transpose(settings.prior)
        if windows is None:
            return settings.softmax(logits, 1)
        return windows.softmax(logits, settings.leaky)

    def couple(parents: Tensor) -> Tensor:
        return normalize(ops.squeeze(ops.matmul(votes, ops.expand_dims(parents, -1)), -1))

    def combine(couplings: Tensor) -> Tensor:
        return weighted_rows(couplings, votes)

    logits = ops.zeros(ops.shape(votes)[:-1], votes.dtype)
    return settings.iterate(combine(normalize(logits)), couple, combine, batch_axis=0)


def route_children(children: Tensor, kernel: Tensor, settings: DynamicSettings) -> Tensor:
    """Route `(batch, children, in)` one input dimension at a time, to stay in cache."""
    count, parent_count, in_dim, out_dim = kernel.shape
    values = ops.unstack(ops.transpose(children, (2, 0, 1)))  # each (batch, children)
    matrices = ops.unstack(ops.transpose(kernel, (2, 1, 0, 3)))  # each (parents, children, out)
    pairs = list(zip(values, matrices, strict=True))

    def couple(parents: Tensor) -> Tensor:
        logits = _add_all(ops.matmul(parents, ops.swapaxes(w, 1, 2)) * u for u, w in pairs)
        if settings.prior is not None:
            logits = logits + ops.transpose(settings.prior)[:, None, :]
        return settings.softmax(logits, 0)

    def combine(couplings: Tensor) -> Tensor:
        return _add_all(ops.matmul(couplings * u, w) for u, w in pairs)

    coupled = ops.transpose(
        kernel * settings.first_couplings(kernel)[:, :, None, None], (0, 2, 1, 3)
    )
    first = ops.matmul(
        ops.reshape(children, (-1, count * in_dim)), ops.reshape(coupled, (count * in_dim, -1))
    )
    first = ops.transpose(ops.reshape(first, (-1, parent_count, out_dim)), (1, 0, 2))
    return ops.transpose(settings.iterate(first, couple, combine), (1, 0, 2))


def route_groups(groups: Tensor, kernel: Tensor, settings: DynamicSettings) -> Tensor:
    """Route `(batch, groups, members, in)` through `(groups, parents, in, out)`."""
    count, parent_count, in_dim, out_dim = kernel.shape
    matrices = ops.reshape(ops.transpose(kernel, (1, 0, 2, 3)), (parent_count, -1, out_dim))

    def couple(parents: Tensor) -> Tensor:
        if settings.training and (tf := tensorflow()):
            # With one sample, both gradients of `matrices` are outer products: see `weighted_rows`.
            projected = tf.matmul(parents, matrices, adjoint_b=True)
            projected = ops.reshape(projected, (parent_count, -1, count, in_dim))
            projected = ops.transpose(projected, (1, 2, 0, 3))
        else:  # Transposing the matrices instead would make an export store them twice.
            projected = ops.matmul(matrices, ops.swapaxes(parents, 1, 2))
            projected = ops.reshape(projected, (parent_count, count, in_dim, -1))
            projected = ops.transpose(projected, (3, 1, 0, 2))
        logits = ops.matmul(projected, ops.swapaxes(groups, 2, 3))
        if settings.prior is not None:
            logits = logits + settings.prior[:, :, None]
        return settings.softmax(logits, 2)  # (batch, groups, parents, members)

    def combine(couplings: Tensor) -> Tensor:
        return transform(ops.transpose(ops.matmul(couplings, groups), (2, 0, 1, 3)))

    def transform(pooled: Tensor) -> Tensor:
        return ops.matmul(ops.reshape(pooled, (parent_count, -1, count * in_dim)), matrices)

    first = ops.transpose(settings.first_couplings(kernel))[:, None, :, None]
    parents = settings.iterate(transform(first * ops.sum(groups, axis=2)), couple, combine)
    return ops.transpose(parents, (1, 0, 2))


def _add_all(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)
