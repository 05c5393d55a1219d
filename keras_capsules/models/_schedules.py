"""The length of a run, which the learning rate, the margin and the sharpness follow."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_capsules import _compat
from keras_capsules._backend import Tensor
from keras_capsules.models._optimization import inner_optimizer
from keras_capsules.optimizers import ScheduledAdam

_RATE_CALLBACKS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)
_PACE_EPOCHS, _MIN_PACE_STEPS = 20, 200
_DEFAULT_RISE_STEPS = 2000  # steps over which the margin rises when the run's length is unknown


class SchedulePlan(NamedTuple):
    """The length of a run in batches. If it is unknown, there is no `total` and no `pace`.

    Attributes:
        done: The batches that have been trained on.
        total: The batches of the whole run, over which the learning rate decays.
        pace: The length of run for which the warm-up, the margin and the sharpness are timed.
    """

    done: int = 0
    total: int | None = None
    pace: int | None = None


def pace_under_ceiling(total: int, steps_per_epoch: int) -> int:
    """Return the pace of a run that a callback may stop long before its `total`."""
    return min(total, max(_PACE_EPOCHS * steps_per_epoch, _MIN_PACE_STEPS))


def plan_of_fit(epoch: int, epochs: int, steps_per_epoch: int | None) -> SchedulePlan:
    """Return the plan of a `fit` that is a whole run. Its `epochs` may be only an upper limit."""
    if not steps_per_epoch:
        return SchedulePlan()
    total = epochs * steps_per_epoch
    return SchedulePlan(epoch * steps_per_epoch, total, pace_under_ceiling(total, steps_per_epoch))


def batches_taken(optimizer: keras.optimizers.Optimizer) -> int:
    each = inner_optimizer(optimizer).gradient_accumulation_steps or 1
    return each * int(ops.convert_to_numpy(optimizer.iterations))


def plan_optimizer(
    model: keras.Model, plan: SchedulePlan, callbacks: Sequence[keras.callbacks.Callback] = ()
) -> None:
    """Plan the learning rate. A callback that sets the rate replaces the schedule."""
    if not isinstance(optimizer := inner_optimizer(model.optimizer), ScheduledAdam):
        return
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.TensorBoard):
            _compat.log_rate_as(callback, functools.partial(_next_rate, callback))
    if any(isinstance(callback, _RATE_CALLBACKS) for callback in callbacks):
        optimizer.hold()
        return
    before = optimizer.pace
    optimizer.plan(plan.done, plan.total, pace=plan.pace)
    if optimizer.pace != before and model.train_function is not None:
        model.make_train_function(force=True)  # the pace is a constant in its graph


def _next_rate(callback: keras.callbacks.Callback) -> float:
    optimizer = inner_optimizer(callback.model.optimizer)
    factor = optimizer.rate_factor() if isinstance(optimizer, ScheduledAdam) else 1.0
    return float(ops.convert_to_numpy(ops.multiply(optimizer.learning_rate, factor)))


def has_ended(optimizer: keras.optimizers.Optimizer) -> bool:
    if not isinstance(optimizer := inner_optimizer(optimizer), ScheduledAdam):
        return False
    start, total = ops.convert_to_numpy(optimizer.run)
    return bool(0 < total <= ops.convert_to_numpy(optimizer.iterations) - start)


class ReplanOnFirstEpoch(keras.callbacks.Callback):
    """Plans again as the first epoch begins. `BackupAndRestore` has by then loaded another plan."""

    def __init__(self, plan_from: Callable[[int], None]) -> None:
        super().__init__()
        self._plan_from, self._begun = plan_from, False

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        if not self._begun:
            self._begun = True
            self._plan_from(epoch)


class MarginSchedule(keras.layers.Layer):
    """Progress from 0 to 1, which never falls back. It is a layer so that it is saved."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        # Progress at the last plan, the steps planned, and the steps taken since.
        self.state = self.add_weight(
            name="state",
            shape=(3,),
            initializer="zeros",
            trainable=False,
            aggregation="only_first_replica",
        )
        self.state.assign([0.0, float(_DEFAULT_RISE_STEPS), 0.0])
        self.built = True

    def progress(self) -> Tensor:
        start, planned, taken = ops.unstack(ops.convert_to_tensor(self.state))
        return start + (1 - start) * ops.minimum(taken / planned, 1.0)

    def plan(self, remaining: int | None) -> None:
        """Reach 1 in `remaining` steps; None keeps the present pace."""
        if remaining is not None and remaining > 0:
            progress = float(ops.convert_to_numpy(self.progress()))
            self.state.assign([progress, float(remaining), 0.0])

    def advance(self) -> None:
        self.state.assign(self.state + ops.convert_to_tensor([0.0, 0.0, 1.0]))
