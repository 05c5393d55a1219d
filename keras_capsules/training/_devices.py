"""The devices that a run trains on, on any backend."""

import contextlib
import functools
import os
import platform
from typing import Any, Protocol, cast

import keras

from keras_capsules._backend import Shape, Tensor, on_cpu, tensorflow


class Strategy(Protocol):
    """A `tf.distribute.Strategy`, a `keras.distribution.DataParallel`, or one device."""

    def scope(self) -> contextlib.AbstractContextManager[None]: ...


class OneDevice:
    """What JAX and PyTorch have in place of TensorFlow's default strategy."""

    def scope(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class _DataParallel(keras.distribution.DataParallel):
    def get_data_layout(self, data_shape: Shape) -> keras.distribution.TensorLayout:
        """A batch that does not divide goes to every device whole. JAX would refuse it."""
        if data_shape[0] % replicas(self):
            return keras.distribution.TensorLayout([None] * len(data_shape), self.device_mesh)
        return super().get_data_layout(data_shape)


def distribution_strategy() -> Strategy:
    """How this process trains. Build and compile a model in its `scope()`.

    On TensorFlow, call it before any other use of TensorFlow. With a cluster in `TF_CONFIG`, it is
    a `MultiWorkerMirroredStrategy` under which Keras's `fit` works. With several GPUs it is a
    `MirroredStrategy`, and otherwise the default strategy.

    On JAX it is the `keras.distribution` that is set, or with several GPUs a `DataParallel` that
    takes batches of any size. PyTorch uses one device.
    """
    if tensorflow():
        return _tensorflow_strategy()
    if keras.config.backend() == "jax":
        if (chosen := keras.distribution.distribution()) is not None:
            return chosen
        if not on_cpu() and len(keras.distribution.list_devices()) > 1:
            return _DataParallel()
    return OneDevice()


@functools.cache
def _tensorflow_strategy() -> Strategy:
    tf = tensorflow()

    class Workers(tf.distribute.MultiWorkerMirroredStrategy):  # type: ignore[name-defined]
        def reduce(self, reduce_op: str, value: Tensor, axis: int | None) -> Tensor:
            """Accept the two calls from Keras 3 that the base class refuses."""
            if tf.nest.is_nested(value):  # a whole batch, of which Keras only reads the shapes
                return self.experimental_local_results(value)[0]
            scalar = self.experimental_local_results(value)[0].shape.rank == 0
            return super().reduce(reduce_op, value, None if scalar else axis)

    if tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec():
        return Workers()
    if len(tf.config.get_visible_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


def checked_strategy(strategy: Strategy | None) -> Strategy:
    """The strategy of a run that is given `strategy`."""
    strategy, backend = strategy or distribution_strategy(), keras.config.backend()
    if backend == "jax" and isinstance(strategy, keras.distribution.DataParallel):
        import jax

        if jax.process_count() == 1:
            return _DataParallel(strategy.device_mesh)
    elif isinstance(strategy, tf.distribute.Strategy if (tf := tensorflow()) else OneDevice):
        return strategy
    raise ValueError(
        "A run takes a `tf.distribute` strategy on TensorFlow, a `keras.distribution.DataParallel` "
        f"of one machine on JAX, and no strategy on PyTorch. Received on {backend}: {strategy!r}"
    )


def fitting(strategy: Strategy) -> contextlib.AbstractContextManager[None]:
    """The scope for `fit`. A TensorFlow model knows its strategy, but a JAX one does not."""
    return contextlib.nullcontext() if tensorflow() else strategy.scope()


def replicas(strategy: Strategy | None) -> int:
    if isinstance(strategy, keras.distribution.DataParallel):
        return int(strategy.device_mesh.shape[0])
    return int(getattr(strategy, "num_replicas_in_sync", 1))


def is_chief(strategy: Strategy) -> bool:
    """Of several workers, only the chief writes."""
    alone = getattr(strategy, "cluster_resolver", None) is None
    return alone or bool(cast(Any, strategy).extended.should_checkpoint)


def describe(strategy: Strategy | None) -> str:
    name = f"CPU ({platform.machine()}, {os.cpu_count()} cores)" if on_cpu() else _accelerator()
    count = replicas(strategy)
    return name if count == 1 else f"{count} replicas on {name}"


def _accelerator() -> str:
    if tf := tensorflow():
        device = next(d for d in tf.config.get_visible_devices() if d.device_type != "CPU")
        details = tf.config.experimental.get_device_details(device)
        return f"{device.device_type} ({details.get('device_name', device.name)})"
    if keras.config.backend() == "jax":
        import jax

        return f"{jax.default_backend().upper()} ({jax.devices()[0].device_kind})"
    import torch

    device = keras.ops.zeros(()).device
    return f"GPU ({torch.cuda.get_device_name(device) if device.type == 'cuda' else device.type})"
