"""Small data, small models and gradients on any backend."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from compilers import quick_xla_flags

import keras_capsules as kc

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "_keras_capsules_cli"]
TINY = {"stem_filters": 4, "primary_types": 2, "primary_dim": 4, "class_dim": 6}
TINY_OPTIONS = [word for name, value in TINY.items() for word in ("--set", f"{name}={value}")]

needs_tensorflow = pytest.mark.skipif(
    keras.config.backend() != "tensorflow", reason="needs the TensorFlow backend"
)
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's file names")


def tensorflow_only(*values):
    """Parameters that JAX, which compiles each case anew, may leave to a neighbouring case."""
    return pytest.param(*values, marks=needs_tensorflow)


def numpy(x):
    return keras.tree.map_structure(lambda t: keras.ops.convert_to_numpy(t).astype("float32"), x)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def assert_close(actual, expected, tolerance=1e-5):
    """Relative to the largest value."""
    actual = np.asarray(numpy(actual))
    assert actual.shape == np.shape(expected)
    error, largest = np.abs(actual - expected).max(), np.abs(expected).max()
    assert error <= tolerance * largest, f"off by {error:.2g} of {largest:.2g}"


def build(x, *layers):
    for layer in layers:
        if not layer.built:
            layer(keras.Input(x.shape[1:]))


def compute(function, x):
    """`function(x)` as NumPy. JAX compiles it whole, which is far quicker than op by op."""
    if keras.config.backend() == "jax":
        import jax

        return numpy(jax.jit(lambda x: function(x))(x))
    return numpy(function(x))


def value_and_gradients(layer, x, *, xla=False, **kwargs):
    """The output, then the gradients of a fixed random projection of it: input first."""
    build(x, layer)
    weights = [w.value for w in layer.trainable_variables]

    def project(y):
        y = keras.ops.cast(y, "float32")
        return keras.ops.sum(keras.ops.multiply(y, normal(*y.shape, seed=9))), y

    if keras.config.backend() == "jax":
        import jax

        def forward(x, weights):
            return project(
                layer.stateless_call(weights, layer.non_trainable_variables, x, **kwargs)[0]
            )

        gradients, y = jax.jit(jax.grad(forward, (0, 1), has_aux=True))(x, weights)
        return numpy([y, gradients[0], *gradients[1]])

    if keras.config.backend() == "torch":
        import torch

        x = torch.tensor(x, requires_grad=True)
        total, y = project(layer(x, **kwargs))
        return numpy([y, *torch.autograd.grad(total, [x, *weights])])

    import tensorflow as tf

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            total, y = project(layer(x, **kwargs))
        return [y, *map(tf.convert_to_tensor, tape.gradient(total, [x, *weights]))]

    step = tf.function(step, jit_compile=True, autograph=False) if xla else step
    return numpy(step(tf.constant(x)))


def randomize(layer, seed=1):
    """Give biases, priors and betas values that a test can notice."""
    for index, weight in enumerate(layer.weights):
        if weight.trainable and "kernel" not in weight.name:
            weight.assign(normal(*weight.shape, seed=seed + index))


def separable(count, shape, classes, seed=0):
    """Noisy copies of one coarse random pattern for each class."""
    rng = np.random.default_rng(seed)
    coarse = np.random.default_rng(99).integers(2, size=(classes, 4, 4, shape[2])) * 180
    rows, columns = (np.arange(side) * 4 // side for side in shape[:2])
    labels = rng.permutation(count) % classes
    images = coarse[labels][:, rows][:, :, columns] + rng.integers(76, size=(count, *shape))
    return images.astype("uint8"), labels


def save_npz(path, count=120, shape=(12, 10, 1), classes=3, seed=0):
    x, y = separable(count, shape, classes, seed)
    np.savez(path, x=x, y=y, class_names=["ant", "bee", "=cow"][:classes])
    return path


def linear(input_shape, num_classes):
    stack = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten()]
    return keras.Sequential([keras.Input(input_shape), *stack, keras.layers.Dense(num_classes)])


def tiny_model(kind, shape=(20, 19, 3), classes=4, **kwargs):
    if kind == "matrix":
        return kc.MatrixCapsNet(
            shape, classes, **{"conv_filters": 5, "capsule_types": (2, 3, 2), **kwargs}
        )
    if kind == "capsnet":
        return kc.CapsNet(shape, classes, **{**TINY, **kwargs})
    return kc.STMCapsNet(shape, classes, **{**TINY, "stem": "compact", **kwargs})


def least_model(kind, shape, classes=4, routing=None, **kwargs):
    """One routed layer and no decoder. Its step is far quicker to trace than a `tiny_model`'s."""
    routing = {"routing_iterations": 1, **(routing or {})}
    if kind == "matrix":
        head = kc.layers.ClassMatrixCapsule(classes, return_poses=True, **routing)
        stack = [kc.layers.PrimaryMatrixCapsule(2), head]
    else:
        stack = [kc.layers.PrimaryCapsule(2, 4, 3), kc.layers.DenseCapsule(classes, 6, **routing)]
    options = {"encoder": keras.Sequential(stack), "reconstruction_weight": 0, **kwargs}
    return kc.CapsuleClassifier(shape, classes, **options)


def run(*command, check=True, env=None, **kwargs):
    result = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=600,
        env={**os.environ, **(env or {})},
        **kwargs,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def start(*command, env=None):
    return subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**os.environ, **(env or {})},
    )


def finish(*processes):
    """The output of processes that must all succeed."""
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return outputs


def without_tensorflow(backend):
    """The environment of processes, and of their children, that cannot import TensorFlow."""
    return {
        "KERAS_BACKEND": backend,
        "HIDDEN_MODULES": "tensorflow",
        "XLA_FLAGS": quick_xla_flags(backend),
    }


def run_without(modules, script, *arguments):
    """Run a script in a process where importing any of `modules` fails."""
    code = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({modules!r})); "
        "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    return run(sys.executable, "-c", code, script, *arguments).stdout


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
