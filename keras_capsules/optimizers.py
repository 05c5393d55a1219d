"""The optimisers behind `compile(optimizer="auto")`."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import keras
from keras import ops

from keras_capsules import _compat
from keras_capsules._backend import Tensor, register, tensorflow

__all__ = ["ScheduledAdam", "ScheduledMuon"]

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-7
_WARM_UP_SHARE = 0.1
_WARM_UP_WITHOUT_END = 50
_FINAL_SHARE = 0.01

_MUON_DECAY = 0.1
_MUON_STEP = 0.2  # the root mean square of a typical Adam step, so that one rate suits both
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Jordan et al., 2024
_NEWTON_SCHULZ_ROUNDS = (2, 3)  # more steps from one Gram matrix would let its rounding errors grow


@register
class ScheduledAdam(_compat.Optimizer):
    """Adam with a linear warm-up and a cosine decay over a run of known length.

    The peak rate stays a plain variable, `learning_rate`. The run's start and length are variables
    too, so they are saved and can change without a new trace. A `CapsuleClassifier` calls `plan` on
    each `fit`. With another model, call it yourself.

    Args:
        learning_rate: The peak rate.
    """

    def __init__(
        self,
        *,
        learning_rate: float | keras.optimizers.schedules.LearningRateSchedule = 1e-3,
        **kwargs: Any,
    ) -> None:
        pace = kwargs.pop("pace", None)  # from a stored config; `plan` sets it otherwise
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.run = self.add_variable((2,), name="run", aggregation="only_first_replica")
        self.pace: int | None = pace

    def plan(self, done: int, total: int | None, *, pace: int | None = None) -> None:
        """Place the schedule within a run. A step is a batch, also if gradients are accumulated.

        Args:
            done: The steps that have been taken.
            total: The steps of the whole run. With None there is no decay.
            pace: Warm up as in a run of this many steps, as `total` is only a ceiling. A training
                step that is traced already does not see a new value.
        """
        accumulated = self.gradient_accumulation_steps or 1
        start = int(ops.convert_to_numpy(self.iterations)) - done // accumulated if total else 0
        self.run.assign([float(start), float(max(total // accumulated, 1) if total else 0)])
        self.pace = max(pace // accumulated, 1) if pace and total and pace < total else None

    def hold(self) -> None:
        """Apply `learning_rate` as it is, without warm-up or decay, until the next `plan`."""
        self.run.assign([0.0, -1.0])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **({"pace": self.pace} if self.pace else {})}

    def rate_factor(self) -> Tensor:
        """Return the next step's share of the peak learning rate."""
        start, total = ops.unstack(ops.convert_to_tensor(self.run))
        step = ops.cast(self.iterations, "float32") - start
        expected = total if self.pace is None else ops.minimum(total, float(self.pace))
        warm_up = ops.where(total > 0, ops.ceil(_WARM_UP_SHARE * expected), _WARM_UP_WITHOUT_END)
        progress = ops.clip((step - warm_up) / ops.maximum(total - warm_up, 1.0), 0.0, 1.0)
        decay = _FINAL_SHARE + (1 - _FINAL_SHARE) * (1 + ops.cos(math.pi * progress)) / 2
        factor = ops.minimum((step + 1) / warm_up, 1.0) * ops.where(total > 0, decay, 1.0)
        return ops.where(total < 0, 1.0, factor)

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self._momentums, self._velocities = self.add_optimizer_variables(
                variables, ["momentum", "velocity"]
            )

    def _step_size(self, learning_rate: Tensor) -> Tensor:
        return ops.cast(learning_rate, "float32") * self.rate_factor() * self._bias_correction()

    def _bias_correction(self) -> Tensor:
        step = ops.cast(self.iterations + 1, "float32")
        return ops.sqrt(1 - ops.power(_BETA_2, step)) / (1 - ops.power(_BETA_1, step))

    def update_step(
        self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor
    ) -> None:
        index = self._position(variable)
        momentum, velocity = self._momentums[index], self._velocities[index]
        rate = ops.cast(learning_rate, variable.dtype)
        gradient = ops.cast(gradient, variable.dtype)
        if tf := tensorflow():  # one pass over memory where the ops below take a dozen
            constant = functools.partial(tf.constant, dtype=variable.dtype)
            tf.raw_ops.ResourceApplyAdam(
                var=variable.handle,
                m=momentum.handle,
                v=velocity.handle,
                lr=rate,
                grad=tf.convert_to_tensor(gradient),
                beta1=constant(_BETA_1),
                beta2=constant(_BETA_2),
                epsilon=constant(_EPSILON),
                beta1_power=constant(0.0),  # the rate holds the bias correction already
                beta2_power=constant(0.0),
            )
            return
        self.assign_add(momentum, (gradient - momentum) * (1 - _BETA_1))
        self.assign_add(velocity, (ops.square(gradient) - velocity) * (1 - _BETA_2))
        self.assign_sub(variable, rate * momentum / (ops.sqrt(velocity) + _EPSILON))


@register
class ScheduledMuon(ScheduledAdam):
    """`ScheduledAdam`, but the kernels given to `select` follow their orthogonalised momentum.

    Keras's own Muon leaves convolution kernels to Adam.

    Args:
        selected: The kernels' indices among the trainable variables. Saving stores them here.
        learning_rate: As in `ScheduledAdam`.
    """

    def __init__(self, *, selected: Sequence[int] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.selected = None if selected is None else tuple(selected)
        self._selected_ids: frozenset[int] | None = None

    @property
    def has_selection(self) -> bool:
        return self.selected is not None or self._selected_ids is not None

    def select(self, kernels: Iterable[keras.Variable]) -> None:
        """Before the first step, name the kernels that Muon trains.

        Args:
            kernels: Variables. Each is read as a matrix whose columns are its last axis.
        """
        self._selected_ids = frozenset(map(id, kernels))

    def build(self, variables: list[keras.Variable]) -> None:
        if self.built:
            return
        if self._selected_ids is not None:
            self.selected = tuple(i for i, v in enumerate(variables) if id(v) in self._selected_ids)
        if self.selected is None:
            raise ValueError("ScheduledMuon has no kernels. Name them with `select(kernels)`.")
        super().build(variables)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "selected": self.selected}

    def update_step(
        self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor
    ) -> None:
        index = self._position(variable)
        if index not in (self.selected or ()):
            super().update_step(gradient, variable, learning_rate)
            return
        rate = ops.cast(learning_rate / self._bias_correction(), variable.dtype)
        gradient = ops.cast(gradient, variable.dtype)
        momentum = self._momentums[index] * _BETA_1 + gradient
        self.assign(self._momentums[index], momentum)
        matrix = ops.reshape(gradient + _BETA_1 * momentum, (-1, variable.shape[-1]))
        step = _orthogonalize(matrix) * (_MUON_STEP * math.sqrt(max(matrix.shape)))
        step = ops.reshape(step, variable.shape) + ops.multiply(variable, _MUON_DECAY)
        self.assign_sub(variable, rate * step)


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Keep a matrix's singular vectors, and bring its singular values near 1.

    Kernels have many more rows than columns, so the steps work on the small Gram matrix.
    """
    linear, cubic, quintic = _NEWTON_SCHULZ
    x = matrix / (ops.sqrt(ops.sum(ops.square(matrix))) + _EPSILON)
    for steps in _NEWTON_SCHULZ_ROUNDS:
        gram, factors = ops.matmul(ops.transpose(x), x), list[Tensor]()
        for _ in range(steps):
            if factors:
                gram = ops.matmul(factors[-1], ops.matmul(gram, factors[-1]))
            powers = cubic * gram + quintic * ops.matmul(gram, gram)
            factors.append(linear * ops.eye(matrix.shape[-1], dtype=x.dtype) + powers)
        x = ops.matmul(x, functools.reduce(ops.matmul, factors))
    return x
