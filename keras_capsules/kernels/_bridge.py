"""When a kernel may run, and how TensorFlow calls it and takes its gradients."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from keras_capsules import _compat
from keras_capsules._backend import Shape, Tensor, is_exporting, on_cpu, shapes_match, tensorflow
from keras_capsules.kernels._runtime import Parallel, Program, Stage

Tensors = Sequence[Tensor]
OutputsAndBackward = tuple[Tensors, Callable[..., Tensors]]

_HAS_COMPILER = importlib.util.find_spec("llvmlite") is not None


def may_run(training: bool, *tensors: Tensor) -> bool:
    """Return whether this call runs in this process, on the CPU, in float32 and without XLA.

    A kernel cannot be saved. So a graph gets one only if it trains, is a replica's step (as those
    of `evaluate` and `predict` are) or is known to be no export. Any other graph may be on its way
    into a file. Each kernel adds only its own conditions on shapes and sizes.
    """
    tf, exporting = tensorflow(), is_exporting()  # None if nobody has said
    if not tf or not _HAS_COMPILER or exporting or not on_cpu():
        return False
    if not all(tf.is_tensor(x) and x.dtype == tf.float32 for x in tensors):
        return False
    if tf.executing_eagerly():
        return True
    if not tf.inside_function() or _compat.in_xla() or _compat.is_saving_model():
        return False
    return bool(training) or exporting is not None or _compat.in_replica_step()


def _check_shapes(expected: Mapping[str, Shape], shapes: Sequence[Shape]) -> None:
    """Refuse other shapes. A kernel checks no index, and would read outside its memory."""
    for (name, shape), actual in zip(expected.items(), shapes, strict=False):
        shape = tuple(shapes[0][0] if size is None else size for size in shape)
        if not shapes_match(actual, shape):
            raise ValueError(f"The CPU kernel needs {name} of shape {shape}. Received: {actual}")


def call_kernels(
    stages: Callable[..., Iterable[Stage | Parallel]],
    inputs: Mapping[str, tuple[Tensor, Shape]],
    shapes: Sequence[Shape],
    zeros: int = 0,
) -> list[Tensor]:
    """Return new tensors of `shapes`, filled by the kernels of `stages(*inputs, *outputs)`.

    Each input has a name, and the shape that the kernels rely on. None in a shape is the first
    input's length, the only size that may vary. The first `zeros` outputs start at zero.
    `stages` gets NumPy views of TensorFlow's own memory, so nothing is copied.
    """
    tf, count = tensorflow(), len(inputs)
    tensors = [tensor for tensor, _ in inputs.values()]
    expected = {name: shape for name, (_, shape) in inputs.items()}  # `run` outlives the trace
    _check_shapes(expected, [tuple(tensor.shape) for tensor in tensors])
    programs: dict[tuple[Shape, ...], Program] = {}

    def run(*tensors: Tensor) -> Tensors:
        views = [memoryview(tensor) for tensor in tensors]
        arrays = [np.frombuffer(view, np.float32).reshape(view.shape or ()) for view in views]
        if (key := tuple(array.shape for array in arrays)) not in programs:
            _check_shapes(expected, key)
            programs[key] = Program(stages(*arrays), arrays)
        programs[key].run(arrays)
        return tensors[count:]

    with _compat.unrecorded():  # or the op would keep its last tensors for a gradient of its own
        length = tf.shape(tensors[0])[0]
        outputs = [
            tf.raw_ops.Empty(
                shape=[length if n is None else n for n in shape], dtype="float32", init=at < zeros
            )
            for at, shape in enumerate(shapes)
        ]
        if tf.executing_eagerly():
            return list(run(*tensors, *outputs))
        outputs = tf.py_function(run, [*tensors, *outputs], [tf.float32] * len(shapes))
    for output, shape in zip(outputs, shapes, strict=True):
        output.set_shape(shape)
    return list(outputs)


def _input_gradients(
    function: Callable[..., Tensors], inputs: Tensors, upstream: Tensors
) -> list[Tensor]:
    """Return the gradients of `function`'s inputs, given those of its outputs."""
    tf = tensorflow()
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        inputs = [tf.identity(x) for x in inputs]
        tape.watch(inputs)
        outputs = list(function(*inputs))
    gradients = tape.gradient(outputs, inputs, list(upstream), unconnected_gradients="zero")
    return [tf.convert_to_tensor(gradient) for gradient in gradients]


def differentiable(
    forward: Callable[..., OutputsAndBackward], plain: Callable[..., Tensors], inputs: Tensors
) -> list[Tensor]:
    """Return the outputs of `forward(*inputs)`, which also gives its `backward(*upstream)`.

    Second derivatives and forward mode go through `plain`, the same function in ordinary ops.
    """
    tf, count = tensorflow(), len(inputs)

    def plain_backward(*both: Tensor) -> list[Tensor]:
        return _input_gradients(plain, both[:count], both[count:])

    @tf.custom_gradient
    def function(*inputs: Tensor) -> OutputsAndBackward:
        with _compat.unrecorded():
            outputs, backward = forward(*inputs)

        @tf.custom_gradient
        def gradient(*both: Tensor) -> OutputsAndBackward:
            gradients = list(backward(*both[count:]))
            return gradients, lambda *upstream: _input_gradients(plain_backward, both, upstream)

        return list(outputs), lambda *up: gradient(*inputs, *map(tf.convert_to_tensor, up))

    return tf.nest.flatten(function(*map(tf.convert_to_tensor, inputs)))
