"""The length of a run, which the learning rate, the margin and the sharpness follow."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_capsules.models._compiling import unwrapped
from keras_capsules.optimizers import ScheduledAdam

_PACE_EPOCHS, _LEAST_PACE = 20, 200


class Plan(NamedTuple):
    """Counted in batches. A run of unknown length has no `total` and no `pace`.

    Attributes:
        done: Those that lie behind.
        total: Those of the whole run, over which the learning rate decays.
        pace: The length of run that the warm-up, the margin and the sharpness rise for.
    """

    done: int = 0
    total: int | None = None
    pace: int | None = None


def pace_under_ceiling(total: int, steps_per_epoch: int) -> int:
    """For a run that a callback may stop long before its `total`."""
    return min(total, max(_PACE_EPOCHS * steps_per_epoch, _LEAST_PACE))


def plan_optimizer(model: keras.Model, plan: Plan) -> None:
    if not isinstance(optimizer := unwrapped(model.optimizer), ScheduledAdam):
        return
    before = optimizer.pace
    optimizer.plan(plan.done, plan.total, pace=plan.pace)
    if optimizer.pace != before and model.train_function is not None:
        model.make_train_function(force=True)  # the pace is a constant in its graph


def has_ended(optimizer: keras.optimizers.Optimizer) -> bool:
    if not isinstance(optimizer := unwrapped(optimizer), ScheduledAdam):
        return False
    start, total = keras.ops.convert_to_numpy(optimizer.run)
    return bool(0 < total <= keras.ops.convert_to_numpy(optimizer.iterations) - start)


class Replanning(keras.callbacks.Callback):
    """Plans again as the first epoch begins. `BackupAndRestore` has by then loaded another plan."""

    def __init__(self, plan_from: Callable[[int], None]) -> None:
        super().__init__()
        self._plan_from, self._begun = plan_from, False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self._begun:
            self._begun = True
            self._plan_from(epoch)
