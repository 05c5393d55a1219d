"""A `fit` in whose steps the device does not wait for the host.

Keras turns each step's logs into numbers, which waits for that step. On TensorFlow it also takes
every batch through `tf.data`, which brings one that was augmented on the device back to the host.
"""

import concurrent.futures
import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_capsules import _compat
from keras_capsules._backend import Tensor, tensorflow

_STEPS_BETWEEN_CHECKS = 32


class TensorCallback(keras.callbacks.Callback):
    """A callback that can take a step's logs as tensors, which may still be under way."""


def has_diverged(batch: int, logs: dict[str, Tensor]) -> bool:
    """It looks only now and then. The loss is the epoch's mean so far, so a NaN stays in it."""
    return (batch + 1) % _STEPS_BETWEEN_CHECKS == 0 and not math.isfinite(logs["loss"])


class _TensorCallbacks(keras.callbacks.CallbackList):
    def on_train_batch_end(self, batch: int, logs: dict[str, Tensor] | None = None) -> None:
        for callback in self.callbacks:
            callback.on_train_batch_end(batch, logs)

    def on_test_batch_end(self, batch: int, logs: dict[str, Tensor] | None = None) -> None:
        for callback in self.callbacks:
            callback.on_test_batch_end(batch, logs)


def fit(
    model: keras.Model,
    callbacks: Sequence[keras.callbacks.Callback],
    epochs: range,
    steps: int,
    **data: Any,
) -> None:
    """`data` are the `fit_arguments`. Any other kind of callback gets numbers, as in Keras."""
    listed: object = list(callbacks)
    if ours := all(isinstance(callback, TensorCallback) for callback in callbacks):
        listed = _TensorCallbacks(
            listed, add_history=True, model=model, verbose=0, epochs=epochs.stop, steps=steps
        )
    with contextlib.ExitStack() as stack:
        if tensorflow():
            stack.enter_context(_fed_directly(model, data["x"]))
        if tensorflow() and ours:  # another callback may evaluate data of another form
            stack.enter_context(_validated_in_one_trace(model, data["validation_data"]))
        model.fit(
            **data,
            initial_epoch=epochs.start,
            epochs=epochs.stop,
            steps_per_epoch=steps,
            callbacks=listed,
            verbose=0,
        )


@contextlib.contextmanager
def _fed_directly(model: keras.Model, batches: keras.utils.PyDataset) -> Iterator[None]:
    """Each step gets its batch as it was made, while a thread makes the next."""

    def made(thread: concurrent.futures.Executor) -> Iterator[Tensor]:
        coming = thread.submit(batches.__getitem__, 0)
        for number in itertools.count(1):
            batch, coming = coming.result(), thread.submit(batches.__getitem__, number)
            yield _divided(batch, model.distribute_strategy)

    with model.distribute_strategy.scope():
        _compat.build_for(model, batches[0])
    model.make_train_function()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        step, ready = model.train_function, made(thread)
        model.train_function = lambda unused_iterator: step([next(ready)])
        try:
            yield
        finally:
            model.train_function = step


@contextlib.contextmanager
def _validated_in_one_trace(model: keras.Model, batches: Any) -> Iterator[None]:
    """Keras traces its step for the first batch's size, and then again for the short last one."""
    model.make_test_function()
    step = model.test_function
    if batches and not model.run_eagerly and model.distribute_strategy.num_replicas_in_sync == 1:
        for_any_size = tensorflow().function(
            lambda batch: step([batch]), [batches.element_spec], autograph=False
        )
        model.test_function = lambda iterator: for_any_size(next(iterator))
    try:
        yield
    finally:
        model.test_function = step


def _divided(batch: tuple[Tensor, ...], strategy: Any) -> object:
    """Among the replicas, of which the last may get fewer samples."""
    if strategy.num_replicas_in_sync == 1:
        return batch
    size = -(-len(batch[0]) // strategy.num_replicas_in_sync)

    def share(replica: Any) -> tuple[Tensor, ...]:
        start = size * replica.replica_id_in_sync_group
        return tuple(keras.ops.convert_to_tensor(part[start : start + size]) for part in batch)

    return strategy.experimental_distribute_values_from_function(share)
