"""Own squashes, stopped gradients, one matrix for all parents, dilation and grids of open size."""

import keras
import numpy as np
import pytest
import reference
from helpers import assert_close, build, compute, needs_tensorflow, normal, numpy, randomize
from helpers import value_and_gradients as gradients

import keras_capsules as kc
from keras_capsules import layers, routing


@keras.saving.register_keras_serializable("tests")
def gentle(x):
    return x / keras.ops.sqrt(0.5 + keras.ops.sum(x * x, axis=-1, keepdims=True))


def gentle_loop(s):
    return s / np.sqrt(0.5 + s @ s)


@pytest.mark.parametrize("kind", ["dense", "shared", "all parents"])
def test_an_own_squash_matches_the_loop(kind):
    shared = {"num_shared_matrices": 1, "share_parents": kind == "all parents", "learn_prior": True}
    cls, options = (layers.DenseCapsule, {}) if kind == "dense" else (layers.SharedCapsule, shared)
    x, layer = normal(8, 7, 6), cls(3, 5, activation=gentle, **options)
    build(x, layer)
    randomize(layer)
    assert (layer.kernel.shape[1] == 1) == (kind == "all parents")
    kernel = np.broadcast_to(numpy(layer.kernel), (7, 3, 6, 5))
    votes = {(i, (j,)): x[1, i] @ kernel[i, j] for i, j in np.ndindex(7, 3)}
    prior = options and {(i, j): numpy(layer.routing.prior)[0][j] for i, j in votes}
    parents = reference.dynamic_routing(votes, activation=gentle_loop, prior=prior)[0]
    assert_close(gradients(layer, x, training=True)[0][1], reference.as_array(parents))


def test_a_dilated_primary_layer_with_an_own_squash_matches_the_loop():
    x = normal(2, 9, 11, 5)
    layer = layers.PrimaryCapsule(4, 8, (3, 2), dilation_rate=(2, 3), activation=gentle)
    outputs, kernel = gradients(layer, x, training=True)[0], numpy(layer.kernel)
    assert outputs.shape == layer.compute_output_shape(x.shape) == (2, 5, 8, 4, 8)
    for row, column in np.ndindex(5, 8):
        total = sum(x[1, row + 2 * a, column + 3 * b] @ kernel[a, b] for a, b in np.ndindex(3, 2))
        assert_close(outputs[1, row, column], np.array([*map(gentle_loop, total.reshape(4, 8))]))


def test_a_dilated_conv_capsule_matches_the_loop():
    x, layer = normal(2, 8, 7, 3, 4), layers.ConvCapsule(5, 6, (3, 2), dilation_rate=(2, 3))
    outputs, kernel = gradients(layer, x, training=True)[0], numpy(layer.kernel)
    votes = {
        ((*cell, i), (*p, j)): x[1][cell][i] @ kernel[3 * slot + i, j]
        for p in np.ndindex(4, 4)
        for slot, (a, b) in enumerate(np.ndindex(3, 2))
        for cell in [(p[0] + 2 * a, p[1] + 3 * b)]
        for i, j in np.ndindex(3, 5)
    }
    assert_close(outputs[1], reference.as_array(reference.dynamic_routing(votes)[0]), 5e-5)


def test_dilated_matrix_capsules_route_each_coarser_grid_alone():
    x = np.abs(normal(2, 10, 3, 17)) / 3
    dilated, plain = (layers.ConvMatrixCapsule(4, 3, dilation_rate=rate) for rate in (2, 1))
    build(x, dilated)
    build(x[:, ::2], plain)
    plain.set_weights(dilated.get_weights())
    for start in (0, 1):
        assert_close(compute(dilated, x)[:, start::2], compute(plain, x[:, start::2]), 5e-5)


class FixedCouplings(routing.Routing):
    def call(self, votes):
        return kc.ops.squash(keras.ops.sum(keras.ops.multiply(votes, self.fixed[..., None]), 1))


def test_stopped_gradients_are_those_of_constant_couplings():
    x = 3 * normal(8, 7, 6)
    routings = routing.Dynamic(stop_gradient=True), routing.Dynamic(), FixedCouplings()
    routings[2].fixed = np.zeros((7, 3), "float32")
    stopped, flowing, constant = (layers.DenseCapsule(3, 5, routing=r) for r in routings)
    build(x, stopped, flowing, constant)
    for layer in (flowing, constant):
        layer.set_weights(stopped.get_weights())
    constant.routing.fixed = compute(stopped.couplings, x)
    found, whole, expected = (gradients(f, x, training=True) for f in (stopped, flowing, constant))
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted)
    assert np.abs(whole[1] - found[1]).max() > 1e-3 * np.abs(found[1]).max()


SAME = {"padding": "same"}
OPEN = {
    "strided": ((7, 8), lambda: layers.ConvCapsule(2, 5, (3, 4), strides=(2, 3), **SAME)),
    "dilated": ((9,), lambda: layers.ConvCapsule(2, 5, 3, dilation_rate=2, leaky=True, **SAME)),
    "volume": ((4, 6, 5), lambda: layers.ConvCapsule(2, 5, 2, strides=(1, 3, 2), sharpness=1)),
    "transposed": ((4, 5), lambda: layers.ConvCapsuleTranspose(2, 5, (3, 4), strides=2, **SAME)),
    "matrix": ((6, 7), lambda: layers.ConvMatrixCapsule(2, 3, strides=2, **SAME)),
}


@pytest.mark.parametrize("name", OPEN)
def test_an_open_grid_gives_what_a_fixed_one_does(name):
    grid, make = OPEN[name]
    x = np.abs(normal(2, *grid, 3, 17)) / 3 if name == "matrix" else normal(2, *grid, 3, 4)
    fixed, layer, shape = make(), make(), (*[None] * len(grid), *x.shape[-2:])
    build(x, fixed)
    assert layer(keras.Input(shape)).shape[:-2] == (None, *shape[:-2])
    layer.set_weights(fixed.get_weights())
    expected = gradients(fixed, x, training=True)
    for actual, wanted in zip(gradients(layer, x, training=True), expected, strict=True):
        assert_close(actual, wanted, 2e-4)
    assert_close(compute(layer.couplings, x), compute(fixed.couplings, x), 2e-4)
    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        graph = tf.function(layer, [tf.TensorSpec((None, *shape))], autograph=False)
        assert_close(graph(x), expected[0], 2e-4)


def ported():
    stopped = routing.Dynamic(iterations=2, activation=gentle, stop_gradient=True)
    shared = {"num_shared_matrices": 1, "share_parents": True}
    attention = routing.SelfAttention(activation=gentle)
    stack = [
        keras.Input((None, None, 1), name="image"),
        layers.PrimaryCapsule(2, 4, 2, dilation_rate=2, activation=gentle),
        layers.ConvCapsule(2, 4, 3, strides=2, routing=stopped, **SAME),
        layers.ConvCapsuleTranspose(2, 4, 2, strides=2, routing_iterations=1, activation=gentle),
        layers.SharedCapsule(3, 5, routing=attention, name="poses", **shared),
    ]
    return keras.Sequential(stack)


def test_they_are_saved(tmp_path):
    model, x = ported(), normal(2, 7, 9, 1)
    model.save(tmp_path / "m.keras")
    assert_close(compute(keras.saving.load_model(tmp_path / "m.keras"), x), compute(model, x))


@pytest.mark.slow
@needs_tensorflow
def test_they_train_and_are_exported_for_any_size(tmp_path):
    import onnxruntime
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter

    model, example, other = ported(), normal(2, 7, 9, 1), normal(3, 10, 6, 1)
    model.compile("adam", "mse")
    batches = [(x, normal(len(x), 3, 5)) for x in (example, other, example[:, 1:])]
    assert np.isfinite(
        model.fit((x for x in batches), steps_per_epoch=3, shuffle=False, verbose=0).history[
            "loss"
        ][0]
    )
    writers = {
        "saved": kc.export_saved_model,
        "m.tflite": kc.export_tflite,
        "m.onnx": kc.export_onnx,
    }
    for name, write in writers.items():
        write(model, tmp_path / name, example=example, verbose=False)
    saved, expected = tf.saved_model.load(str(tmp_path / "saved")), compute(model, other)
    lite = Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert_close(saved.signatures["serving_default"](image=other)["poses"], expected, 1e-4)
    assert_close(lite(image=other)["poses"], expected, 1e-4)
    assert_close(session.run(None, {"image": other})[0], expected, 1e-4)


def clipped(x):
    return keras.ops.clip(x, -0.1, 0.1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.SharedCapsule(3, 4, share_parents=True), "equal parents"),
        (lambda: layers.ConvCapsule(3, 4, 3, strides=2, dilation_rate=2), "both be above 1"),
        (lambda: layers.ConvCapsule(3, 4, 3, dilation_rate=4)(keras.Input((8, 2, 3))), r"\(9,\)"),
        (lambda: layers.ConvCapsule(3, 4, 3)(keras.Input((None, None, 3))), "1 to 3 axes"),
        (lambda: layers.PrimaryCapsule(3, 4, 1, activation=keras.layers.ReLU()), "a function"),
        (lambda: layers.EquivariantCapsule(3, 4, activation=clipped), "would not rotate"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
