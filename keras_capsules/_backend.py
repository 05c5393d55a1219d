"""What `keras.ops` cannot express: device queries, run-time checks and TensorFlow's kernels."""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import keras

if TYPE_CHECKING:
    import tensorflow as tf

Tensor: TypeAlias = Any
Shape: TypeAlias = tuple[Any, ...]
WeightStore: TypeAlias = Mapping[str, Tensor]  # a layer's part of a weights file, by position
# The base of a model's mixins, which tells mypy that they use the model's attributes. They cannot
# derive from `keras.Model` themselves: Keras fails on a functional model that does so twice.
Mixin: Any = object

register = keras.saving.register_keras_serializable(package="keras_capsules")

_exporting: contextvars.ContextVar[bool | None] = contextvars.ContextVar("exporting", default=None)
_in_integers = contextvars.ContextVar("quantizing_to_int8", default=False)


@contextlib.contextmanager
def exporting(whether: bool = True) -> Iterator[None]:
    """Say whether this thread's layer calls are traced for a file, or to run in this process.

    A file must get no CPU kernel, and no transformed weights, which a converter would store.
    """
    token = _exporting.set(whether)
    try:
        yield
    finally:
        _exporting.reset(token)


@contextlib.contextmanager
def quantizing_to_int8(whether: bool = True) -> Iterator[None]:
    """Say that what this thread traces is to be computed in 8 bits, which cannot hold a square."""
    token = _in_integers.set(whether)
    try:
        yield
    finally:
        _in_integers.reset(token)


def is_quantizing_to_int8() -> bool:
    return _in_integers.get()


def is_exporting() -> bool | None:
    """Return whether this thread traces for a file, or None if nobody has said."""
    return _exporting.get()


@contextlib.contextmanager
def dtype_policy(policy: keras.DTypePolicy | str | None) -> Iterator[None]:
    """Build layers under `policy`, or under the global one if it is None."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(before if policy is None else keras.dtype_policies.get(policy))
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def shapes_match(actual: Shape, wanted: Shape) -> bool:
    """Return whether two shapes agree wherever both are known."""
    known = [(a, b) for a, b in zip(actual, wanted, strict=False) if isinstance(a, int)]
    return len(actual) == len(wanted) and all(a == b for a, b in known if isinstance(b, int))


def tensorflow() -> Any:
    """Return the `tensorflow` module when it is Keras's backend, and otherwise None."""
    if keras.config.backend() != "tensorflow":
        return None
    import tensorflow as tf

    return tf


def import_tensorflow(purpose: str, remedy: str) -> ModuleType:
    """Import TensorFlow, for something that needs it on any backend."""
    try:
        import tensorflow as tf
    except ImportError as error:
        raise RuntimeError(
            f"{purpose} needs TensorFlow, which cannot be imported ({error}). {remedy}"
        ) from None
    return tf


def compile_function(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make a function of tensors take arrays, and run as one graph where the backend can."""
    if tf := tensorflow():
        xla = sys.platform == "linux"  # elsewhere a build or a device may lack it
        function = tf.function(function, autograph=False, jit_compile=xla)
    elif keras.config.backend() == "jax":
        import jax

        function = jax.jit(function)
    return lambda *arrays: function(*map(keras.ops.convert_to_tensor, arrays))


def dataset_options() -> tf.data.Options:
    """Return the options of our `tf.data` datasets, which turn autotuning off.

    They have nothing to tune. And in TensorFlow 2.22, closing an autotuned iterator can miss the
    tuner's thread, and then waits up to as long as the epoch took.
    """
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return options


def max_keepdims(x: Tensor, axis: int | tuple[int, ...]) -> Tensor:
    """Return the maximum with the axes kept. Eager Keras's refuses an empty batch on TensorFlow."""
    if (tf := tensorflow()) and tf.is_tensor(x):
        return tf.reduce_max(x, axis, keepdims=True)
    return keras.ops.max(x, axis=axis, keepdims=True)


def on_cpu() -> bool:
    """Return whether the backend sees no accelerator."""
    if tf := tensorflow():
        return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())
    return all(name.startswith("cpu") for name in keras.distribution.list_devices())


def runtime_assert(condition: Tensor, message: str) -> None:
    """Raise `message` at run time unless `condition` holds. Only TensorFlow without XLA can.

    With an accelerator it checks nothing, because the host would wait for the condition.
    """
    if (tf := tensorflow()) and on_cpu():
        tf.debugging.Assert(condition, [message])


def call_if(condition: Tensor, function: Callable[[], None]) -> None:
    """Call a Python function at run time if `condition` holds. Not in TensorFlow's XLA.

    A graph for an accelerator leaves the call out, because the host would wait for the condition.
    """
    if keras.config.backend() == "jax":
        import jax

        def checked(holds: Tensor) -> None:  # under `vmap`, both branches run
            if holds:
                function()

        if on_cpu() or not isinstance(condition, jax.core.Tracer):
            jax.lax.cond(condition, lambda: jax.debug.callback(checked, condition), lambda: None)
    elif (tf := tensorflow()) and not tf.executing_eagerly():
        if on_cpu():
            tf.cond(condition, lambda: tf.group(tf.numpy_function(function, [], [])), tf.no_op)
    elif condition:
        function()


def custom_gradient(
    forward: Callable[..., Tensor],
    backward: Callable[..., Sequence[Tensor]],
) -> Callable[..., Tensor]:
    """Join `forward(*inputs)` and `backward(inputs, upstream)`; all three are tuples."""

    def function(*inputs: Tensor) -> tuple[Tensor, Callable[..., Sequence[Tensor]]]:
        def gradient(*args: Tensor, upstream: Tensor = None) -> Sequence[Tensor]:
            # PyTorch repeats the inputs in `args`, and JAX packs the upstream values in a tuple.
            return backward(inputs, keras.tree.flatten(args if upstream is None else upstream))

        return forward(*inputs), gradient

    return keras.ops.custom_gradient(function)
