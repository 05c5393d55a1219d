"""The CPU kernels against the plain forms, and the places where they must stay away."""

import dataclasses
import gc
import platform
import sys
import threading
import weakref

import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    build,
    least_model,
    needs_tensorflow,
    normal,
    numpy,
    randomize,
    run,
    tiny_model,
    value_and_gradients,
)

from keras_capsules import layers, routing
from keras_capsules.kernels import _elementwise, _fused_routing, _runtime

pytestmark = needs_tensorflow


@pytest.fixture
def calls(monkeypatch):
    """Return a list that gets an entry each time that kernels run."""
    seen, original = [], _runtime.Program.run
    monkeypatch.setattr(_runtime.Program, "run", lambda *args: seen.append(1) or original(*args))
    return seen


def matrix_capsules(*shape, seed=0):
    x = normal(*shape, 17, seed=seed)
    x[..., 16] = 1 / (1 + np.exp(-x[..., 16]))
    return x


def random_case(seed):
    """Return a function that makes a layer, and its input. Batches seldom fill a vector."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    grid = tuple(int(n) for n in rng.integers(3, 7, size=pick(1, 2, 2, 3)))
    shape, parents = (pick(1, 3, 17, 35), *grid, pick(1, 2, 5)), pick(2, 3, 7, 19)
    windows = {"strides": pick(1, 2), "padding": pick("valid", "same")}
    options = {"routing_iterations": pick(1, 2, 3, 3, 4)}
    if seed % 5 < 2:
        options["temperature"] = pick(8, 16)
        kind, sizes = ((layers.ClassMatrixCapsule, ()), (layers.ConvMatrixCapsule, (3,)))[seed % 5]
        options |= windows if sizes else {"coordinate_addition": pick(True, False)}
        return lambda **k: kind(parents, *sizes, **options, **k), matrix_capsules(*shape, seed=seed)
    options |= {"activation": pick("squash", "e_squash"), "leaky": pick(True, False)}
    (inner, dim), kind = pick((3, 5), (4, 19)), seed % 5 - 2
    shared = {"num_shared_matrices": pick(1, 3), "per_type": pick(True, False)}
    options |= ({}, shared, {"kernel_size": 3, **windows})[kind]
    kind = (layers.DenseCapsule, layers.SharedCapsule, layers.ConvCapsule)[kind]
    return lambda **k: kind(parents, dim, **options, **k), 0.4 * normal(*shape, inner, seed=seed)


def assert_equals_the_plain_form(make, x, tolerance=1e-5):
    fast, plain = make(), make(algorithm="direct", dtype="float64")
    build(x, fast, plain)
    randomize(fast)
    plain.set_weights(fast.get_weights())
    exact = value_and_gradients(plain, x.astype("float64"), training=True)
    for actual, expected in zip(value_and_gradients(fast, x, training=True), exact, strict=True):
        assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("seed", range(25))
def test_values_and_gradients_equal_the_plain_form(seed, calls):
    assert_equals_the_plain_form(*random_case(seed))
    assert calls


@pytest.mark.parametrize("seed", range(5, 15))
def test_a_layer_that_is_cut_into_blocks_equals_the_plain_form(seed, calls, monkeypatch):
    graphs, original = [], _fused_routing._graph
    monkeypatch.setattr(
        _fused_routing, "_graph", lambda *a, **k: graphs.append(original(*a, **k)) or graphs[-1]
    )
    monkeypatch.setattr(_fused_routing, "_CACHED_POSE_FLOATS", 8 * _runtime.lanes())
    assert_equals_the_plain_form(*random_case(seed))
    assert calls
    assert min(len(graph.blocks) for graph in graphs) > 1


BEFORE_ROUTING = {
    "attention": (layers.SAttention, (3, 5, 7, 48), 1e-5),
    "squash": (lambda **k: layers.PrimaryCapsule(16, 5, 1, **k), (3, 6, 7, 4), 1e-5),
    "e_squash": (
        lambda **k: layers.PrimaryCapsule(8, 8, 1, activation="e_squash", **k),
        (2, 8, 5, 3),
        1e-5,
    ),
    "transform": (
        lambda **k: layers.PrimaryCapsule(
            4, 8, (9, 5), strides=2, **{"algorithm": "transform", **k}
        ),
        (3, 20, 14, 48),
        5e-5,
    ),
    "tiled transform": (
        lambda **k: layers.PrimaryCapsule(
            3, 16, 3, padding="same", **{"algorithm": "transform", **k}
        ),
        (23, 19, 11, 16),
        5e-5,
    ),
}


@pytest.mark.parametrize("name", BEFORE_ROUTING)
def test_the_kernels_before_the_routing_equal_the_plain_form(name, calls):
    make, shape, tolerance = BEFORE_ROUTING[name]
    assert_equals_the_plain_form(make, normal(*shape), tolerance)
    assert len(calls) >= 2


@pytest.mark.parametrize("size", [0, 1e-3, 1e30])
@pytest.mark.parametrize("name", ["attention", "squash", "e_squash"])
def test_the_kernels_before_the_routing_stay_finite(name, size):
    make, shape, _ = BEFORE_ROUTING[name]
    x = min(size, 1e15 if name == "attention" else size) * normal(*shape)
    assert all(np.isfinite(a).all() for a in value_and_gradients(make(), x, training=True))


def test_a_mass_below_the_floor_gives_the_plain_answer():
    x = matrix_capsules(3, 4, 3, 2) * ([1] * 16 + [1e-7])
    assert_equals_the_plain_form(
        lambda **k: layers.ConvMatrixCapsule(3, 3, **k), x.astype("f"), 5e-5
    )


@pytest.mark.parametrize("seed", [0, 2])
def test_nan_is_not_hidden_and_stays_in_its_sample(seed):
    make, x = random_case(seed)
    x, layer = np.concatenate([x] * 4), make()
    x[0].flat[0] = np.nan
    result = numpy(layer(x))
    assert np.isnan(result[0]).any()
    assert np.isfinite(result[1:]).all()


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names x86 processors")
@pytest.mark.parametrize(
    ("processor", "seeds", "names"),
    [
        ("x86-64", (1, 2), ("e_squash", "transform")),
        ("haswell", (8,), ("attention", "squash", "tiled transform")),
    ],
)
def test_older_processors_give_the_same_answers(processor, seeds, names, monkeypatch):
    """Both get the same code, for vectors of 8, so they share the cases."""
    if processor == "haswell" and "+avx2" not in _runtime.target().features:
        pytest.skip("needs AVX2")
    monkeypatch.setattr(_runtime, "target", lambda: _runtime.Target(processor, "", 8))
    for seed in seeds:
        assert_equals_the_plain_form(*random_case(seed))
    for make, shape, tolerance in map(BEFORE_ROUTING.get, names):
        assert_equals_the_plain_form(make, normal(*shape), tolerance)


@pytest.mark.parametrize("seed", [1, 4, 8])
def test_threads_follow_tensorflow_and_change_no_bit(seed, monkeypatch):
    make, x = random_case(seed)
    layer, results, x = make(), [], np.resize(x, (30, *x.shape[1:]))
    for threads in (1, 2, 5):
        monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", str(threads))
        assert _runtime.thread_count() == threads
        results.append(value_and_gradients(layer, x, training=True))
    assert any(thread.name.startswith("keras_capsules") for thread in threading.enumerate())
    for alone, *shared in zip(*results, strict=True):
        np.testing.assert_array_equal([alone, alone], shared)


@pytest.mark.parametrize("batch", [0, 2, 23])
def test_threads_share_a_convolution(batch, monkeypatch):
    make, shape, _ = BEFORE_ROUTING["tiled transform"]
    layer, x = make(activation=None), normal(batch, *shape[1:])
    alone = value_and_gradients(layer, x, training=True)
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "3")
    for actual, expected in zip(value_and_gradients(layer, x, training=True), alone, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max(initial=0))


@pytest.mark.parametrize("name", ["tiled transform", "attention", "squash", 1, 3])
@pytest.mark.as_installed
def test_one_graph_serves_new_data_and_batch_sizes(name):
    import tensorflow as tf

    make, x = (
        (BEFORE_ROUTING[name][0], normal(*BEFORE_ROUTING[name][1]))
        if name in BEFORE_ROUTING
        else random_case(name)
    )
    layer = make()
    build(x, layer)

    def gradients(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.nn.l2_loss(layer(x, training=True))
        return tape.gradient(loss, [x, layer.trainable_weights[-1].value])

    graph = tf.function(gradients, [tf.TensorSpec((None, *x.shape[1:]))])
    for seed, batch in enumerate((3, 3, 20, 2)):
        data = tf.constant(np.abs(0.3 * normal(batch, *x.shape[1:], seed=seed)))
        for actual, expected in zip(graph(data), gradients(data), strict=True):
            assert_close(actual, numpy(expected))


def test_a_program_does_not_keep_its_arrays():
    x = np.ones(_runtime.lanes() * 2, "float32").reshape(1, -1)
    arrays, alive = [x, x.copy().reshape(1, -1)], weakref.ref(x.base)
    gc.disable()
    try:
        program = _runtime.Program([_elementwise._squash("squash", 2, arrays)], arrays)
        program.run(arrays)
        assert_close(arrays[1], np.full(x.shape, 2**0.5 / 3))
        del x, arrays
        assert alive() is None
    finally:
        gc.enable()


def test_a_kernel_is_compiled_once_for_all_sizes():
    value_and_gradients(layers.ConvMatrixCapsule(3, 3), matrix_capsules(2, 4, 5, 2))
    before = _runtime._compiled.cache_info().misses
    value_and_gradients(layers.ConvMatrixCapsule(5, 2), matrix_capsules(40, 3, 3, 4))
    assert _runtime._compiled.cache_info().misses == before


def test_importing_and_building_load_no_compiler():
    build_only = "import sys, keras_capsules as kc; kc.STMCapsNet((8, 8, 1), 3, stem='compact')"
    run(sys.executable, "-c", f"{build_only}; assert 'llvmlite' not in sys.modules")


def test_an_empty_batch_has_no_gradient():
    layer = layers.ConvMatrixCapsule(3, 3)
    y, d_x, d_kernel, *_ = value_and_gradients(layer, matrix_capsules(0, 4, 5, 2), training=True)
    assert (y.shape, d_x.shape, np.abs(d_kernel).max()) == ((0, 2, 3, 3, 17), (0, 4, 5, 2, 17), 0)


@pytest.mark.parametrize("seed", [0, 1, 3, 4])
def test_second_derivatives_equal_those_of_the_plain_form(seed, calls):
    import tensorflow as tf

    make, x = random_case(seed)
    x, (fast, plain) = tf.constant(np.concatenate([x] * 4)[:4]), (make(), make(algorithm="direct"))
    build(x, fast, plain)
    plain.set_weights(fast.get_weights())

    def penalty_gradient(layer):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                loss = tf.nn.l2_loss(layer(x))
            penalty = tf.nn.l2_loss(inner.gradient(loss, x))
        return numpy(outer.gradient(penalty, layer.kernel.value))

    assert_close(penalty_gradient(fast), penalty_gradient(plain), 2e-4)
    assert calls


def test_votes_that_a_routing_has_changed_are_not_bypassed():
    class Halved(routing.Dynamic):
        def fast_call(self, votes, training=False):
            return super().fast_call(dataclasses.replace(votes, children=votes.children / 2))

    x = normal(2, 5, 4, 2, 3)
    default, halved = (layers.ConvCapsule(3, 5, 3, routing=r) for r in (None, Halved()))
    build(x, default, halved)
    halved.set_weights(default.get_weights())
    assert_close(halved(x), numpy(default(x / 2)))


@pytest.mark.parametrize("kind", ["stm", "matrix"])
@pytest.mark.as_installed
def test_keras_steps_take_the_kernels_and_other_graphs_do_not(kind, calls, tmp_path):
    import tensorflow as tf

    x, routed = np.abs(normal(5, 20, 19, 3)) * 50, {"routing_iterations": 2}
    model = (
        tiny_model(kind, **routed) if kind == "stm" else least_model(kind, x.shape[1:], 4, routed)
    )
    model.compile()
    for step in (
        lambda: model.fit(x, np.arange(5) % 4, verbose=0),
        lambda: model.predict(x, verbose=0),
    ):
        calls.clear()
        expected = step()
        assert calls
    calls.clear()
    assert_close(tf.function(model)(x), expected)
    model.export(tmp_path / "saved", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "saved")
    assert_close(loaded.serve(x), expected)
    model.compile(jit_compile=True)
    assert_close(model.predict(x, verbose=0), expected)
    assert not calls


def test_a_saved_model_holds_no_kernel_even_for_training(tmp_path):
    import tensorflow as tf

    module, layer = tf.Module(), layers.DenseCapsule(3, 5)
    layer(keras.Input((6, 4)))
    module.kernel = layer.kernel.value
    module.call = tf.function(lambda x: layer(x, training=True), [tf.TensorSpec((None, 6, 4))])
    tf.saved_model.save(module, str(tmp_path))
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
