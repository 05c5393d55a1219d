"""Make several TensorFlow replicas train as one device does, however a batch divides.

Keras takes the mean of the replicas' means, cannot start on unequal shares, and looks for a
float16 overflow on one replica alone.
"""

import math
from typing import Any

import keras
from keras import ops

from keras_capsules import _compat
from keras_capsules._backend import Tensor, tensorflow


def replica_context() -> Any:
    """Return the replica context if this call is one of several replicas, and otherwise None."""
    tf = tensorflow()
    context = tf and tf.distribute.get_replica_context()
    return context if context and context.num_replicas_in_sync > 1 else None


def weighted_by_share(loss: Tensor, count: Tensor) -> Tensor:
    """Scale the gradient of a replica's loss by its `count` images' share of the whole batch."""
    if (context := replica_context()) is None:
        return loss
    count = ops.cast(count, loss.dtype)
    weight = count * context.num_replicas_in_sync / context.all_reduce("sum", count)
    fixed = ops.stop_gradient(loss)  # the logs weigh the value themselves
    return fixed + weight * (loss - fixed)


class _SharedLossScale(keras.optimizers.LossScaleOptimizer):
    """Skips a step on all replicas if it overflows on any."""

    def apply(
        self, grads: list[Tensor], trainable_variables: list[keras.Variable] | None = None
    ) -> None:
        if (context := replica_context()) is not None:
            alarm = context.all_reduce("sum", ops.where(self.check_finite(grads), 0.0, math.nan))
            grads = list(grads)
            last = max(place for place, gradient in enumerate(grads) if gradient is not None)
            grads[last] = ops.add(grads[last], ops.cast(alarm, grads[last].dtype))
        super().apply(grads, trainable_variables)


def prepare_replicas(model: keras.Model) -> None:
    """Mend a model that has just been compiled. Its stored form stays Keras's."""
    if tensorflow() is None or model.distribute_strategy.num_replicas_in_sync == 1:
        return
    _compat.start_from_one_share(model)
    scaler = model.optimizer
    if type(scaler) is keras.optimizers.LossScaleOptimizer and not scaler.built:
        model.optimizer = _SharedLossScale(
            scaler.inner_optimizer, scaler.initial_scale, scaler.dynamic_growth_steps, scaler.name
        )


class _SampleMean(keras.losses.Loss):
    """Averages per-sample values as Keras does a loss: weighted, and shared among replicas."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return y_pred


def sample_mean(values: Tensor, sample_weight: Tensor = None) -> Tensor:
    return _SampleMean(name="sample_mean", dtype="float32")(values, values, sample_weight)


def may_hold_fewer(batch: Tensor, least: int) -> bool:
    """Return whether a batch may be smaller than `least`, as a replica's or a last one can be."""
    if not hasattr(batch, "shape"):
        return False
    if isinstance(batch.shape[0], int):
        return batch.shape[0] < least
    return least > 1 or replica_context() is not None
