"""What every layer must do."""

import json
import sys

import keras
import numpy as np
import pytest
from helpers import (
    assert_close,
    build,
    compute,
    normal,
    randomize,
    run,
    tensorflow_only,
    value_and_gradients,
)

from keras_capsules import layers, losses

# JAX compiles each case anew, which is slow, so it leaves some to the other backends.
skip_on_jax = pytest.mark.skipif(keras.config.backend() == "jax", reason="slow to compile")

ROUTING = {"routing_iterations": 2, "activation": "e_squash", "leaky": True, "learn_prior": True}
EM = {
    "routing_iterations": 2,
    "inverse_temperature": [0.5, 2],
    "temperature": 8,
    "variance_floor": 0.01,
}
CASES = {
    "primary": ("PrimaryCapsule", (3, 4, (3, 2)), {"strides": 2, "padding": "same"}, (7, 6, 5)),
    "transform": (
        "PrimaryCapsule",
        (3, 4, 3),
        {"algorithm": "transform", "use_bias": False},
        (7, 6, 5),
    ),
    "dense": ("DenseCapsule", (3, 7), {**ROUTING, "kernel_regularizer": "l2"}, (6, 5, 4)),
    "factored": ("DenseCapsule", (3, 7), {"algorithm": "factored"}, (6, 4)),
    "shared": ("SharedCapsule", (3, 7), {**ROUTING, "num_shared_matrices": 4}, (6, 5, 2, 4)),
    "per_type": ("SharedCapsule", (3, 7), {"per_type": True}, (6, 5, 2, 4)),
    "conv": ("ConvCapsule", (3, 7, 3), {**ROUTING, "strides": (2, 1)}, (6, 5, 2, 4)),
    "transposed": ("ConvCapsuleTranspose", (3, 7, 3), {**ROUTING, "strides": (2, 1)}, (3, 5, 2, 4)),
    "routing_3d": ("ConvCapsule3D", (3, 7, 3), {"strides": (2, 1)}, (6, 5, 2, 4)),
    "equivariant_conv": (
        "EquivariantConv",
        (3, 3),
        {"strides": 2, "activation": "tanh"},
        (7, 6, 2),
    ),
    "equivariant": ("EquivariantCapsule", (3, 7), {**ROUTING, "mirror": True}, (2, 3, 8, 2, 4)),
    "attention": ("SAttention", (), {"reduction": 2, "kernel_initializer": "he_normal"}, (3, 5, 6)),
    "length": ("CapsuleLength", (), {}, (3, 5)),
    "normalization": ("CapsuleNormalization", (), {}, (3, 2, 5)),
    "mask": ("CapsuleMask", (), {}, (3, 5)),
    "decoder": ("CapsuleDecoder", ((4, 3, 2),), {"hidden_units": (5,)}, (6,)),
    "primary_matrix": ("PrimaryMatrixCapsule", (3,), {}, (4, 5, 6)),
    "conv_matrix": ("ConvMatrixCapsule", (3, 2), {**EM, "padding": "same"}, (4, 5, 2, 17)),
    "class_matrix": (
        "ClassMatrixCapsule",
        (3,),
        {**EM, "coordinate_addition": False},
        (4, 5, 2, 17),
    ),
}


def make(case, **extra):
    name, arguments, options, shape = CASES[case]
    return getattr(layers, name)(*arguments, **options, **extra), normal(3, *shape)


def test_every_layer_has_a_case():
    assert {case[0] for case in CASES.values()} == set(layers.__all__) - {"vote_scale_for"}


@pytest.mark.parametrize("case", CASES)
def test_shape_config_and_independent_samples(case):
    layer, x = make(case)
    symbolic, y = layer(keras.Input(x.shape[1:])), compute(layer, x)
    assert symbolic.shape == (None, *y.shape[1:])
    assert_close(compute(layer, x[1:2]), y[1:2])
    twin = type(layer).from_config(json.loads(json.dumps(layer.get_config())))
    build(x, twin)
    twin.set_weights(layer.get_weights())
    assert_close(compute(twin, x), y)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("dtype", "xla"),
    [
        ("float32", False),
        pytest.param("mixed_float16", False, marks=skip_on_jax),
        ("mixed_bfloat16", False),
        tensorflow_only("float32", True),
    ],
)
def test_zero_and_huge_input_stay_finite(case, dtype, xla):
    layer, x = make(case, dtype=dtype)
    # These do not bound their values, and so cannot go past float16's range.
    unbounded = case in ("mask", "decoder", "equivariant_conv")
    huge = 1e3 if unbounded and dtype == "mixed_float16" else 1e30
    x *= np.array([0, 1e3, huge], "float32").reshape(3, *[1] * (x.ndim - 1))
    assert all(np.isfinite(a).all() for a in value_and_gradients(layer, x, xla=xla, training=True))


@pytest.mark.parametrize("case", ["dense", "shared", "conv", "conv_matrix"])
def test_another_grid_of_the_same_size_is_refused(case):
    layer, x = make(case)
    build(x, layer)
    for call in (layer, layer.couplings):
        with pytest.raises(ValueError, match="incompatible with the layer"):
            call(x.swapaxes(1, 2))


RELOAD = """
import sys, keras, numpy as np, keras_capsules
stored = np.load(sys.argv[2])
model = keras.saving.load_model(sys.argv[1])
model.run_eagerly = True
inputs = [stored[f"x{i}"] for i in range(len(model.inputs))]
for i, y in enumerate(model.predict_on_batch(inputs)):
    np.testing.assert_allclose(y, stored[f"y{i}"], rtol=1e-4, atol=1e-6)
print([loss.get_config() for loss in model.loss[:2]])
before = model.get_weights()
model.train_on_batch(inputs, [np.array([0, 1, 2])] * len(inputs))
assert all((a != b).any() for a, b in zip(before, model.get_weights()))
"""


@pytest.mark.slow
@pytest.mark.eager
def test_layers_and_losses_load_in_a_new_process_and_train(tmp_path):
    made = [make(case) for case in CASES]
    inputs = [keras.Input(x.shape[1:]) for _, x in made]
    outputs = [keras.layers.Flatten()(layer(x)) for (layer, _), x in zip(made, inputs, strict=True)]
    model = keras.Model(inputs, outputs)
    randomize(model)
    margin = losses.MarginLoss(positive_margin=0.8, negative_margin=0.2, absent_weight=0.3)
    both = [margin, losses.SpreadLoss(margin=0.6)]
    model.compile("sgd", [both[i % 2] for i in range(len(made))])
    model.optimizer.learning_rate = 1.0
    model.save(tmp_path / "model.keras")
    arrays = {f"x{i}": x for i, (_, x) in enumerate(made)}
    arrays |= {f"y{i}": y for i, y in enumerate(model.predict_on_batch(list(arrays.values())))}
    np.savez(tmp_path / "arrays.npz", **arrays)
    result = run(sys.executable, "-c", RELOAD, tmp_path / "model.keras", tmp_path / "arrays.npz")
    assert str([loss.get_config() for loss in both]) in result.stdout


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: layers.DenseCapsule(0, 4), "`num_capsules`.*Received: 0"),
        (lambda: layers.DenseCapsule(3, 4, activation="relu"), "`activation` must be one of"),
        (lambda: layers.DenseCapsule(3, 4)(keras.Input((8,))), "put a PrimaryCapsule"),
        (lambda: layers.DenseCapsule(3, 4)(keras.Input((None, 8))), "num_shared_matrices=1"),
        (lambda: layers.SharedCapsule(3, 4)(keras.Input((2, 2, 3, 8))), "at least 5 positions"),
        (lambda: layers.PrimaryCapsule(3, 4, 9)(keras.Input((8, 12, 3))), "kernel size"),
        (lambda: layers.ConvCapsule(3, 4, 3)(keras.Input((8, 3))), "1 to 3 axes"),
        (lambda: layers.ConvCapsuleTranspose(3, 4, 1, strides=2)(keras.Input((8, 3, 2))), "least"),
        (lambda: layers.ConvMatrixCapsule(3, 3)(keras.Input((8, 8, 3, 8))), "PrimaryMatrixCapsule"),
        (lambda: layers.ClassMatrixCapsule(3, temperature=0), "`temperature` must be above 0"),
    ],
)
def test_errors_name_the_mistake(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
