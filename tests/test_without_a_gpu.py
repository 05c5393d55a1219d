"""What can be checked for a GPU on a machine that has none."""

import functools
import sys
from types import SimpleNamespace

import device_check
import keras
import pytest
from helpers import ROOT, least_model, needs_linux, needs_tensorflow, run, without_tensorflow
from steps import PRECISIONS, compiled, traced_steps

import keras_capsules as kc
from keras_capsules import layers, training

pytestmark = [needs_tensorflow, needs_linux]  # only that wheel registers GPU kernels

CARD = SimpleNamespace(device_type="GPU", name="/physical_device:GPU:0")
# The runtime expands these, or never runs them.
NO_KERNEL = {"Placeholder", "PartitionedCall", "StatefulPartitionedCall", "Const", "NoOp"}
NO_KERNEL |= {"If", "StatelessIf", "While", "StatelessWhile"}
ON_THE_HOST = {"Assert", "PyFunc", "PyFuncStateless", "EagerPyFunc"}


def add_card(monkeypatch, query):
    import tensorflow as tf

    devices = [*getattr(tf.config, query)(), CARD]
    monkeypatch.setattr(
        tf.config, query, lambda kind=None: [d for d in devices if kind in (None, d.device_type)]
    )


@functools.cache
def kernels_of(op):
    import tensorflow as tf
    from tensorflow.python.framework import kernels

    if op == "Add":  # XLA registers its kernels on first use
        tf.function(tf.add, jit_compile=True)(1.0, 1.0)
    else:
        kernels_of("Add")
    return [k for k in kernels.get_registered_kernels_for_op(op).kernel if not k.label]


def takes(kernel, node):
    return all(
        set(node.attr[rule.name].list.type or [node.attr[rule.name].type]) <= set(allowed)
        for rule in kernel.constraint
        if (allowed := rule.allowed_values.list.type) and rule.name in node.attr
    )


def nodes_of(function):
    graph = function.graph.as_graph_def()
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]


def without_a_kernel(nodes, *devices):
    return {
        f"{node.op} {[a.type for a in node.attr.values() if a.type]}"
        for node in nodes
        if node.op not in NO_KERNEL
        and not any(k.device_type in devices and takes(k, node) for k in kernels_of(node.op))
    }


def test_the_search_finds_a_missing_op_and_a_missing_type():
    import tensorflow as tf

    def odd(x):
        return tf.raw_ops.ResizeBicubicGrad(grads=x, original_image=x), tf.math.cumsum(
            tf.cast(x, "int8")
        )

    nodes = nodes_of(tf.function(odd).get_concrete_function(tf.TensorSpec((1, 4, 4, 1))))
    assert {x.split()[0] for x in without_a_kernel(nodes, "GPU")} >= {"ResizeBicubicGrad", "Cumsum"}
    assert not without_a_kernel(nodes, "CPU")


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", device_check.MODELS)
def test_every_op_has_a_kernel_and_none_waits_for_the_host(name, precision, monkeypatch):
    """The CPU gets these ops too, unless its own fast forms apply, which other tests run."""
    add_card(monkeypatch, "get_visible_devices")
    nodes = [node for step in traced_steps(compiled(name, precision)) for node in nodes_of(step)]
    assert len(nodes) > 100
    assert not {node.op for node in nodes} & ON_THE_HOST
    assert not without_a_kernel(nodes, "GPU", "DEFAULT")
    assert not without_a_kernel(nodes, "XLA_GPU_JIT")
    assert not without_a_kernel(nodes, "CPU", "DEFAULT")


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
def test_jax_lowers_every_step_for_cuda(precision):
    env = {
        **without_tensorflow("jax"),
        "PYTHONPATH": f"{ROOT}:{ROOT}/benchmarks:{ROOT}/tests/startup",
    }
    output = run(sys.executable, ROOT / "tests/steps.py", precision, env=env).stdout
    assert output.split() == list(device_check.MODELS)


def test_a_hidden_gpu_does_not_turn_xla_on(monkeypatch):
    add_card(monkeypatch, "list_physical_devices")

    def compile_both():
        recipe, builder = training.resolve_model(training.Recipe(model="cnn"))
        data = kc.data.load(limit=64)
        settings = training.complete_settings(recipe, builder, data)
        plain = training.build_model(settings, builder, training.task_for_data(data))
        capsules = least_model("stm", (8, 8, 1))
        capsules.compile()
        return plain.jit_compile, capsules.jit_compile

    assert compile_both() == (False, False)
    add_card(monkeypatch, "get_visible_devices")
    assert compile_both() == (True, True)


@pytest.mark.parametrize("card", [False, True])
def test_only_a_cpu_routes_in_serial_blocks(card, monkeypatch):
    import tensorflow as tf

    monkeypatch.setattr("keras_capsules.kernels._bridge.on_cpu", lambda: False)
    monkeypatch.setattr("keras_capsules.routing._mixture._BLOCKS_FROM_VALUES", 0)
    if card:
        add_card(monkeypatch, "get_visible_devices")
    layer = layers.ClassMatrixCapsule(2, routing_iterations=1)
    layer(keras.Input((3, 2, 17)))
    step = tf.function(lambda x: layer(x, training=True), autograph=False)
    nodes = nodes_of(step.get_concrete_function(tf.TensorSpec((8, 3, 2, 17))))
    assert any("While" in node.op for node in nodes) != card
