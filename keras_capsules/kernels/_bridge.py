"""How TensorFlow calls and differentiates the kernels, and the check of their shapes."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from keras_capsules import _compat
from keras_capsules._backend import Shape, Tensor, shapes_match, tensorflow
from keras_capsules.kernels._running import Apart, Program, Stage

Tensors = Sequence[Tensor]
Differentiated = tuple[Tensors, Callable[..., Tensors]]  # outputs, and their `backward(*upstream)`


class Buffer(NamedTuple):
    """A kernel's input, with the shape that the kernel relies on. None stands for the batch."""

    name: str
    tensor: Tensor
    shape: Shape


def _check(inputs: Sequence[Buffer], shapes: Sequence[Shape]) -> None:
    """A kernel checks no index, so any other shape would take it outside its memory."""
    for (name, _, wanted), found in zip(inputs, shapes, strict=False):
        wanted = tuple(shapes[0][0] if size is None else size for size in wanted)
        if not shapes_match(found, wanted):
            raise ValueError(f"The CPU kernel needs {name} of shape {wanted}. Received: {found}")


def call(
    stages: Callable[..., Iterable[Stage | Apart]],
    inputs: Sequence[Buffer],
    shapes: Sequence[Shape],
    zeros: int = 0,
) -> list[Tensor]:
    """New tensors of `shapes`, filled by the kernels of `stages(*inputs, *outputs)`.

    That gets NumPy's views of TensorFlow's own memory, so nothing is copied. None in a shape stands
    for the first input's length, the only size that may vary.
    The first `zeros` outputs start at zero.
    """
    tf, count = tensorflow(), len(inputs)
    tensors = [buffer.tensor for buffer in inputs]
    expected = [Buffer(name, None, shape) for name, _, shape in inputs]  # `run` outlives the trace
    _check(expected, [tuple(tensor.shape) for tensor in tensors])
    programs: dict[tuple[Shape, ...], Program] = {}

    def run(*tensors: Tensor) -> Tensors:
        views = [memoryview(tensor) for tensor in tensors]
        arrays = [np.frombuffer(view, np.float32).reshape(view.shape or ()) for view in views]
        if (key := tuple(array.shape for array in arrays)) not in programs:
            _check(expected, key)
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


def pull_back(function: Callable[..., Tensors], inputs: Tensors, upstream: Tensors) -> list[Tensor]:
    """The gradients of `function`'s inputs, from those of its outputs."""
    tf = tensorflow()
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        inputs = [tf.identity(x) for x in inputs]
        tape.watch(inputs)
        outputs = list(function(*inputs))
    gradients = tape.gradient(outputs, inputs, list(upstream), unconnected_gradients="zero")
    return [tf.convert_to_tensor(gradient) for gradient in gradients]


def differentiable(
    forward: Callable[..., Differentiated],
    plain: Callable[..., Tensors],
    inputs: Tensors,
) -> list[Tensor]:
    """The outputs of `forward(*inputs)`, which also returns its `backward(*upstream)`.

    Second derivatives and forward mode go through `plain`, the same function in ordinary ops.
    """
    tf, count = tensorflow(), len(inputs)

    def plain_backward(*both: Tensor) -> list[Tensor]:
        return pull_back(plain, both[:count], both[count:])

    @tf.custom_gradient
    def function(*inputs: Tensor) -> Differentiated:
        with _compat.unrecorded():
            outputs, backward = forward(*inputs)

        @tf.custom_gradient
        def gradient(*both: Tensor) -> Differentiated:
            gradients = list(backward(*both[count:]))
            return gradients, lambda *upstream: pull_back(plain_backward, both, upstream)

        return list(outputs), lambda *up: gradient(*inputs, *map(tf.convert_to_tensor, up))

    return tf.nest.flatten(function(*map(tf.convert_to_tensor, inputs)))
