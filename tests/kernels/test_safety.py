"""What keeps the kernels and oneDNN within their memory, and right at the extremes."""

import os
import sys
import threading
import time

import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    build,
    compute,
    needs_linux,
    needs_tensorflow,
    normal,
    numpy,
    run,
    tiny_model,
    value_and_gradients,
)

import keras_capsules as kc
from keras_capsules import _compat, layers, routing
from keras_capsules.kernels import (
    _convolution,
    _elementwise,
    _fused_routing,
    _routing_formulas,
    _runtime,
)
from keras_capsules.ops._windows import Windows
from keras_capsules.ops.fast import plan_axes

VECTORS, MATRICES = (4, 5, 2, 3), (4, 5, 2, 17)
LAYERS = {
    "dense": (lambda **k: layers.DenseCapsule(3, 6, **k), VECTORS),
    "shared": (lambda **k: layers.SharedCapsule(3, 6, learn_prior=True, **k), VECTORS),
    "conv": (lambda **k: layers.ConvCapsule(3, 6, 2, **k), VECTORS),
    "attention": (
        lambda **k: layers.DenseCapsule(3, 6, routing=routing.SelfAttention(), **k),
        VECTORS,
    ),
    "inverted": (
        lambda **k: layers.ConvCapsule(3, 6, 2, routing=routing.InvertedAttention(), **k),
        VECTORS,
    ),
    "em": (lambda **k: layers.ConvMatrixCapsule(3, 2, **k), MATRICES),
    "bayes": (
        lambda **k: layers.ConvMatrixCapsule(3, 2, routing=routing.VariationalBayes(), **k),
        MATRICES,
    ),
}


def tensors(*shapes):
    return [keras.ops.convert_to_tensor(normal(*shape)) for shape in shapes]


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"kernel": (5, 3, 8, 6)}, r"`kernel` must have shape \(20, 3, 8, 6\)"),
        ({"kernel": (1, 3, 8, 6)}, "`kernel` must"),
        ({"kernel": (20, 3, 4, 6)}, "`children` must have shape"),
        ({"kernel": (20, 8, 6)}, r"\(matrices, parents, in, dim\)"),
        ({"mask": (7, 19)}, "`mask` must"),
        ({"offsets": (19, 6)}, "`offsets` must"),
        (
            {"children": (7, 20, 16), "kernel": (20, 3, 4, 4), "activations": (6, 20)},
            "`activations`",
        ),
    ],
)
def test_votes_whose_parts_do_not_fit_are_refused(wrong, words):
    shapes = {"children": (7, 20, 8), "kernel": (20, 3, 8, 6), **wrong}
    with pytest.raises(ValueError, match=words):
        routing.Votes(**dict(zip(shapes, tensors(*shapes.values()), strict=True)))


@needs_tensorflow
@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"kernel": (5, 3, 4, 4)}, "a kernel"),
        ({"activations": (7, 19)}, "activations"),
        ({"activations": (40, 20)}, "activations"),
        ({"betas": (2,)}, "routing weights"),
        ({"offsets": (19, 16)}, "offsets"),
    ],
)
def test_the_routing_kernel_checks_each_buffer_itself(wrong, words):
    shapes = {"activations": (7, 20), "kernel": (20, 3, 4, 4), "betas": (3,), "offsets": (20, 16)}
    poses, activations, kernel, betas, offsets = tensors((7, 20, 16), *{**shapes, **wrong}.values())
    children = _fused_routing.Children(poses, activations, kernel, numpy(offsets), None, None)
    with pytest.raises(ValueError, match=f"needs {words} of shape"):
        _routing_formulas.em(children, betas, betas, routing.EM()._settings())


@needs_tensorflow
def test_the_other_kernels_check_their_buffers_also_if_the_batch_size_is_unknown():
    import tensorflow as tf

    x, by_channel, weights = tensors((3, 5, 32), (3, 32), (32, 1))
    with pytest.raises(ValueError, match="needs spatial weights"):
        _elementwise.gated(x, by_channel, weights[:16])
    convolution = _convolution._Convolution(plan_axes((6, 7), (3, 3), (1, 1), "same"), 16, 16)
    for features, kernel, words in [
        ((2, 6, 7, 32), (3, 3, 16, 16), "features"),
        ((2, 6, 7, 16), (3, 2, 16, 16), "a kernel"),
    ]:
        with pytest.raises(ValueError, match=f"needs {words}"):
            convolution.forward(*tensors(features, kernel))
    spec = [tf.TensorSpec((None, 5, 32)), tf.TensorSpec((None, 32))]
    graph = tf.function(lambda a, b: _elementwise.gated(a, b, weights), spec)
    assert graph(x, by_channel).shape == x.shape
    with pytest.raises(tf.errors.InvalidArgumentError, match="needs channel logits"):
        graph(x, by_channel[:2])


@needs_tensorflow
def test_a_gaussian_pass_within_windows_gives_each_child_to_one_thread(monkeypatch):
    import tensorflow as tf

    windows = Windows((9, 8), 2, (3, 3), (1, 1), "valid")
    poses, activations, kernel = tensors((5, 144, 16), (5, 144), (windows.size, 3, 4, 4))
    method = (_routing_formulas._bayes_step, np.full((2, 1, 1), 3))

    def gradient():
        with tf.GradientTape() as tape:
            tape.watch(activations)
            children = _fused_routing.Children(
                poses, tf.sigmoid(activations), kernel, None, None, windows
            )
            parents = _fused_routing.route(children, *method, gaussian=True, across_windows=False)
            loss = tf.nn.l2_loss(parents)
        return numpy(tape.gradient(loss, activations))

    alone = gradient()
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "4")
    for _ in range(20):
        np.testing.assert_array_equal(gradient(), alone)
    monkeypatch.setattr(_fused_routing, "differentiable", lambda _, plain, inputs: plain(*inputs))
    assert_close(alone, gradient(), 1e-4)


@needs_tensorflow
@needs_linux
def test_a_fork_waits_for_a_compilation_and_leaves_the_lock_free():
    held = threading.Event()

    def compile_for_a_while():
        with _runtime._compiling:
            held.set()
            time.sleep(0.2)

    threading.Thread(target=compile_for_a_while).start()
    held.wait()
    if not (child := os.fork()):
        os._exit(int(_runtime._compiling.locked()))
    assert os.waitpid(child, 0)[1] == 0
    assert not _runtime._compiling.locked()


@pytest.mark.parametrize("name", LAYERS)
def test_large_capsules_give_the_plain_answer(name):
    make, shape = LAYERS[name]
    fast, plain = make(), make(algorithm="direct")
    batches = [normal(5, *shape) * np.float32(size) for size in (3e3, 1e5, 1e20)]
    for x in batches if shape == MATRICES else ():
        x[..., 16] = np.random.default_rng(0).uniform(0.1, 1, x.shape[:-1])
    build(batches[0], fast, plain)
    plain.set_weights(fast.get_weights())
    for x in batches:
        assert_close(compute(fast, x), compute(plain, x), 1e-3)


@needs_tensorflow
@pytest.mark.parametrize("algorithm", ["auto", "direct"])
@pytest.mark.parametrize("name", LAYERS)
def test_an_empty_batch_gives_empty_results(name, algorithm):
    make, shape = LAYERS[name]
    layer, x = make(algorithm=algorithm), normal(0, *shape)
    expected = (0, *layer(keras.Input(shape)).shape[1:])
    assert layer(x).shape == value_and_gradients(layer, x, training=True)[0].shape == expected


@needs_tensorflow
@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("kind", ["stm", "matrix"])
def test_an_empty_batch_leaves_a_model_finite(kind, onednn, monkeypatch):
    monkeypatch.setattr(_compat, "uses_onednn", lambda: onednn)
    model = tiny_model(kind, stem="compact")
    for training in (False, True):
        assert model(normal(0, 20, 19, 3), training=training).shape == (0, 4)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


@needs_tensorflow
def test_a_single_sample_is_convolved_with_a_copy_and_trains_as_it_would_alone(monkeypatch):
    import tensorflow as tf

    sizes, convolve, results = [], tf.nn.convolution, []
    monkeypatch.setattr(
        tf.nn, "convolution", lambda x, *a, **k: sizes.append(x.shape[0]) or convolve(x, *a, **k)
    )
    x = np.abs(normal(1, 20, 19, 3)) * 80
    for onednn in (False, True):
        monkeypatch.setattr(_compat, "uses_onednn", lambda onednn=onednn: onednn)
        keras.utils.set_random_seed(0)
        model = tiny_model("stm")
        model.compile(keras.optimizers.SGD(0.01), run_eagerly=True)
        sizes.clear()
        loss = model.train_on_batch(x, np.array([2]))[0]
        results.append([loss, model.predict_on_batch(x), model.couplings(x), *model.get_weights()])
        assert set(sizes) == {1 + onednn}
    for with_copy, alone in zip(*results, strict=True):
        np.testing.assert_allclose(with_copy, alone, rtol=1e-3, atol=1e-5)


def test_no_network_has_a_strided_one_by_one_convolution():
    model = kc.models.InvertedCapsNet((18, 17, 1), 3, stem_filters=2, capsule_types=(2, 2, 2))
    strides = {x.strides for x in model.layers if getattr(x, "kernel_size", None) == (1, 1)}
    assert strides == {(1, 1)}


@pytest.mark.parametrize("padding", ["valid", "same"])
def test_a_primary_capsule_runs_no_strided_one_by_one_convolution(padding, monkeypatch):
    x, layer = (
        normal(2, 7, 6, 3),
        layers.PrimaryCapsule(2, 4, 1, strides=(3, 2), padding=padding, activation=None),
    )
    build(x, layer)
    expected = keras.ops.conv(x, layer.kernel, (3, 2), padding)
    seen, conv = [], keras.ops.conv
    monkeypatch.setattr(keras.ops, "conv", lambda *a: seen.append(a[2]) or conv(*a))
    assert_close(layer(x), numpy(expected).reshape(2, 3, 3, 2, 4))
    assert seen == [(1, 1)]


OUTER_PRODUCTS = """
import numpy as np, tensorflow as tf
from keras_capsules import layers, routing
for layer, batch in (
    (layers.DenseCapsule(3, 6, algorithm="direct"), 2),
    (layers.ConvCapsule(3, 6, 2, learn_prior=True), 2),
    (layers.SharedCapsule(3, 6, learn_prior=True), 1),
    (layers.DenseCapsule(3, 7, routing=routing.SelfAttention(), algorithm="direct"), 2),
):
    print("LAYER", flush=True)
    x = tf.random.normal((batch, 4, 5, 2, 3))
    with tf.GradientTape() as tape:
        loss = tf.nn.l2_loss(layer(x, training=True))
    tape.gradient(loss, layer.trainable_weights)
"""


@needs_tensorflow
@needs_linux
@pytest.mark.slow
def test_onednn_never_gets_one_outer_product_in_two_forms():
    """It would cache both under one key, and two threads that meet them together corrupt memory."""
    switches = {
        "TF_ENABLE_ONEDNN_OPTS": "1",
        "ONEDNN_VERBOSE": "1",
        "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0",
    }
    log = run(sys.executable, "-c", OUTER_PRODUCTS, env=switches).stdout
    for part in log.split("LAYER")[1:]:
        forms = set()
        for fields in (
            line.split(",") for line in part.splitlines() if ",exec,cpu,matmul," in line
        ):
            left = fields[-2].split(":")[0].split("x")
            if left[-1] == "1" and left[-2] != "1":
                order = fields[8].split()[0].split(":")[4]
                forms.add(
                    (
                        fields[-2],
                        order.index(chr(96 + len(left))) < order.index(chr(95 + len(left))),
                    )
                )
        assert len(forms) == len(dict(forms)) > 0
