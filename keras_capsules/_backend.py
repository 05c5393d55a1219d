"""What `keras.ops` cannot express: device queries, run-time checks and TensorFlow's kernels."""

from typing import Any, TypeAlias

import keras

Tensor: TypeAlias = Any
Shape: TypeAlias = tuple[Any, ...]

register = keras.saving.register_keras_serializable(package="keras_capsules")


def tensorflow() -> Any:
    """The `tensorflow` module when it is Keras's backend, and otherwise None."""
    if keras.config.backend() != "tensorflow":
        return None
    import tensorflow as tf

    return tf


def dataset_options() -> Any:
    """For our `tf.data` datasets, on any backend.

    They have nothing to tune. And in TensorFlow 2.22, closing an autotuned iterator can miss the
    tuner's thread, and then waits up to as long as the epoch took.
    """
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return options


def on_cpu() -> bool:
    """Whether the backend sees no accelerator."""
    if tf := tensorflow():
        return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())
    return all(name.startswith("cpu") for name in keras.distribution.list_devices())


def require(condition: Tensor, message: str) -> None:
    """Raise `message` at run time unless `condition` holds. Only TensorFlow without XLA can."""
    if tf := tensorflow():
        tf.debugging.Assert(condition, [message])


def custom_gradient(forward: Any, backward: Any) -> Any:
    """Join `forward(*inputs)` and `backward(inputs, upstream)`; all three are tuples."""

    def function(*inputs: Tensor) -> Any:
        def gradient(*args: Any, upstream: Any = None) -> Any:
            # PyTorch repeats the inputs in `args`, and JAX packs the upstream values in a tuple.
            return backward(inputs, keras.tree.flatten(args if upstream is None else upstream))

        return forward(*inputs), gradient

    return keras.ops.custom_gradient(function)
