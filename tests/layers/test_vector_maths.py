import keras
import numpy as np
import pytest
import reference
from helpers import (
    assert_close,
    build,
    compute,
    needs_tensorflow,
    normal,
    numpy,
    randomize,
    value_and_gradients,
)

from keras_capsules import layers, ops, routing
from keras_capsules.layers import _primary

OPTIONS = [
    {},
    {"leaky": True, "learn_prior": True, "routing_iterations": 2, "activation": "e_squash"},
]


def expected_routing(layer, sample, pairs):
    kernel = numpy(layer.kernel)
    return reference.dynamic_routing(
        {(child, parent): sample[child] @ kernel[matrix] for child, parent, matrix in pairs},
        layer.routing.iterations,
        getattr(reference, layer.routing.activation),
        layer.routing.leaky,
        layer.routing.learn_prior
        and {(c, p): numpy(layer.routing.prior)[matrix] for c, p, matrix in pairs},
    )


def matrix_indices(layer, grid, types):
    if isinstance(layer, layers.DenseCapsule):
        return np.arange(np.prod(grid) * types).reshape(*grid, types)
    regions = layer.regions[..., None]
    return regions * types + np.arange(types) if layer.per_type else regions.repeat(types, -1)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    ("cls", "arguments"),
    [
        (layers.DenseCapsule, {"algorithm": "direct"}),
        (layers.DenseCapsule, {"algorithm": "factored"}),
        (layers.SharedCapsule, {}),
        (layers.SharedCapsule, {"per_type": True}),
        (layers.SharedCapsule, {"num_shared_matrices": 1}),
        (layers.SharedCapsule, {"num_shared_matrices": 1, "per_type": True}),
    ],
)
def test_full_routing_matches_the_loop(cls, arguments, options):
    x, layer = normal(2, 3, 7, 4, 6), cls(8, 9, **arguments, **options)
    build(x, layer)
    randomize(layer)
    matrices = matrix_indices(layer, (3, 7), 4)
    pairs = [(i, (j,), (matrices[i], j)) for i in np.ndindex(3, 7, 4) for j in range(8)]
    outputs = compute(lambda x: (layer(x), layer.couplings(x)), x)
    for n, sample in enumerate(x):
        parents, couplings = expected_routing(layer, sample, pairs)
        assert_close(outputs[0][n], reference.as_array(parents))
        assert_close(outputs[1][n], np.reshape(list(couplings.values()), (3, 7, 4, 8)))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    ("grid", "kernel", "strides"),
    [((9,), (3,), (1,)), ((8, 7), (3, 2), (2, 1)), ((3, 4, 5), (2, 1, 2), (1, 2, 2))],
)
def test_conv_capsule_matches_the_loop(grid, kernel, strides, options):
    x, layer = normal(2, *grid, 3, 4), layers.ConvCapsule(5, 6, kernel, strides=strides, **options)
    build(x, layer)
    randomize(layer)
    pairs = list(reference.window_pairs(grid, 3, kernel, strides, 5))
    parents, couplings = expected_routing(layer, x[1], pairs)
    assert_close(compute(layer, x)[1], reference.as_array(parents))
    by_slot = {(*parent[:-1], *matrix): couplings[child, parent] for child, parent, matrix in pairs}
    assert_close(compute(layer.couplings, x)[1], reference.as_array(by_slot))


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize(
    ("grid", "kernel", "strides"),
    [((7,), (6,), (3,)), ((5, 3), (4, 3), (2, 1)), ((2, 3, 4), (2, 3, 4), (2, 3, 2))],
)
def test_conv_capsule_transpose_matches_the_loop(grid, kernel, strides, padding):
    """Its pairs are those of the `ConvCapsule` that goes the other way, with the roles swapped."""
    options = {"strides": strides, "padding": padding, "leaky": padding == "same"}
    x, layer = normal(2, *grid, 2, 4), layers.ConvCapsuleTranspose(3, 5, kernel, **options)
    build(x, layer)
    pairs = [
        ((*p, i), (*(np.multiply(p, strides) + tap).tolist(), j), (slot, j))
        for p in np.ndindex(*grid)
        for slot, (*tap, i) in enumerate(np.ndindex(*kernel, 2))
        for j in range(3)
    ]
    parents = reference.as_array(expected_routing(layer, x[1], pairs)[0])
    if padding == "same":
        starts = np.subtract(kernel, strides) // 2
        parents = parents[tuple(map(slice, starts, starts + np.multiply(grid, strides)))]
    assert_close(compute(layer, x)[1], parents, 5e-5)


class Sum(routing.Routing):
    def call(self, votes):
        return keras.ops.sum(votes, axis=1)


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize(("kernel", "strides"), [((3, 5), (2, 3)), ((4, 2), (2, 1))])
def test_summed_votes_are_kerass_transposed_convolution(kernel, strides, padding):
    x, options = normal(2, 7, 6, 2, 4), {"strides": strides, "padding": padding}
    layer = layers.ConvCapsuleTranspose(3, 5, kernel, routing=Sum(), **options)
    build(x, layer)
    filters = numpy(layer.kernel).reshape(*kernel, 2, 3, 4, 5).transpose(0, 1, 3, 5, 2, 4)
    expected = keras.ops.conv_transpose(
        x.reshape(2, 7, 6, 8), filters.reshape(*kernel, 15, 8), **options
    )
    assert_close(compute(layer, x), numpy(expected).reshape(layer.compute_output_shape(x.shape)))


def test_same_padding_adds_zero_children():
    x, same = normal(2, 6, 5, 3, 4), layers.ConvCapsule(2, 7, 3, strides=2, padding="same")
    padded, valid = (
        np.pad(x, [(0, 0), (0, 1), (1, 1), (0, 0), (0, 0)]),
        layers.ConvCapsule(2, 7, 3, strides=2),
    )
    same(x), valid(padded)
    valid.set_weights(same.get_weights())
    assert_close(same(x), numpy(valid(padded)))


class PlainRouting(keras.layers.Layer):
    """The same layer through explicit votes and automatic gradients."""

    def __init__(self, twin, matrices):
        super().__init__()
        self.twin, self.matrices = twin, matrices.ravel()

    def call(self, x):
        twin, k = self.twin, keras.ops
        children = k.reshape(x, (-1, len(self.matrices), x.shape[-1]))
        return ops.dynamic_routing(
            k.einsum("bid,ijde->bije", children, k.take(twin.kernel, self.matrices, axis=0)),
            iterations=twin.routing.iterations,
            leaky=twin.routing.leaky,
            prior=k.take(twin.routing.prior, self.matrices, axis=0)
            if twin.routing.learn_prior
            else None,
        )


@pytest.mark.parametrize("seed", range(8))
def test_vote_free_routing_has_the_plain_gradients(seed):
    rng = np.random.default_rng(seed)
    batch, rows, columns, types, dim, parents, out = rng.permutation(np.arange(2, 9)).tolist()
    options = {
        "routing_iterations": int(rng.integers(1, 5)),
        "leaky": seed > 4,
        "learn_prior": seed > 2,
    }
    if seed % 2:
        layer = layers.DenseCapsule(parents, out, algorithm="factored", **options)
    else:
        layer = layers.SharedCapsule(parents, out, per_type=seed % 4, **options)
    x = normal(batch, rows, columns, types, dim, seed=seed) / 3
    build(x, layer)
    randomize(layer)
    plain = PlainRouting(layer, matrix_indices(layer, (rows, columns), types))
    fast = value_and_gradients(layer, x, training=True)
    for actual, expected in zip(fast, value_and_gradients(plain, x), strict=True):
        assert_close(actual, expected)


def assert_forms_agree(x, *arguments, **options):
    direct, fast = (
        layers.PrimaryCapsule(*arguments, algorithm=algorithm, activation=None, **options)
        for algorithm in ("direct", "transform")
    )
    build(x, direct, fast)
    randomize(direct)
    fast.set_weights(direct.get_weights())
    for pair in zip(value_and_gradients(fast, x), value_and_gradients(direct, x), strict=True):
        assert_close(*pair, tolerance=2e-5)


@pytest.mark.parametrize("seed", range(16))
def test_transform_convolution_equals_the_direct_one(seed):
    rng = np.random.default_rng(seed)
    kernel, strides = rng.integers(1, 12, 2), rng.integers(1, 4, 2)
    x = normal(2, *(kernel + rng.integers(0, 36, 2)), 3, seed=seed)
    options = {"strides": strides.tolist(), "padding": ("valid", "same")[seed % 2]}
    assert_forms_agree(x, 4, 5, kernel.tolist(), **options)


@pytest.mark.skipif(keras.config.backend() == "jax", reason="slow to compile")
def test_transform_convolution_at_the_papers_size():
    assert_forms_agree(np.maximum(normal(2, 20, 20, 256), 0), 32, 8, 9, strides=2)


@pytest.mark.parametrize(
    ("batch", "kernel", "cpu", "wanted"),
    [(64, 9, True, True), (1, 9, True, False), (64, 1, True, False), (64, 9, False, False)],
)
def test_auto_chooses_from_shape_batch_and_device(monkeypatch, batch, kernel, cpu, wanted):
    calls, original = [], _primary.kernels.convolve
    monkeypatch.setattr(_primary.kernels, "convolve", lambda *a: calls.append(a) or original(*a))
    monkeypatch.setattr(_primary, "on_cpu", lambda: cpu)
    layers.PrimaryCapsule(16, 8, kernel, strides=2)(normal(batch, 20, 20, 128))
    assert bool(calls) == wanted


@needs_tensorflow
@pytest.mark.parametrize("xla", [False, True])
def test_auto_serves_any_batch_from_one_trace(xla):
    import tensorflow as tf

    x, layer = normal(24, 20, 20, 128), layers.PrimaryCapsule(16, 8, 9, strides=2)
    first = numpy(layer(x[:1]))
    spec = [tf.TensorSpec((None, *x.shape[1:]))]
    traced = tf.function(lambda x: layer(x), input_signature=spec, jit_compile=xla, autograph=False)
    assert_close(traced(x[:1]), first, 2e-5)
    assert_close(traced(x)[:1], first, 2e-5)


@pytest.mark.parametrize("grid", [(7,), (7, 6), (7, 6, 5)])
def test_primary_capsule_matches_the_loop(grid):
    x, layer = normal(2, *grid, 4), layers.PrimaryCapsule(8, 9, 3, strides=2)
    build(x, layer)
    randomize(layer)
    (kernel, bias), y = layer.get_weights(), compute(layer, x)
    for position in np.ndindex(y.shape[1:-2]):
        patch = x[(1, *(slice(2 * p, 2 * p + 3) for p in position))]
        capsules = (np.tensordot(patch, kernel, patch.ndim) + bias).reshape(8, 9)
        assert_close(y[(1, *position)], np.array([reference.squash(s) for s in capsules]))


def test_attention_follows_its_formula():
    x, layer = normal(2, 3, 5, 12), layers.SAttention(reduction=3)
    build(x, layer)
    randomize(layer)
    squeeze, squeeze_bias, excite, excite_bias, spatial = layer.get_weights()
    channel = np.maximum(x[1].mean((0, 1)) @ squeeze + squeeze_bias, 0) @ excite + excite_bias
    gate = 1 / (1 + np.exp(-(channel + x[1] @ spatial)))
    assert_close(layer.gate(x)[1], gate)
    assert_close(compute(layer, x)[1], x[1] + x[1] * gate)


def test_mask_keeps_the_labelled_or_the_longest_capsule():
    x = np.array([[[1, 0], [0, 3], [2, 0]]], "float32")
    mask = layers.CapsuleMask()
    assert numpy(mask(x)).tolist() == [[0, 0, 0, 3, 0, 0]]
    assert numpy(mask([x, np.array([2])])).tolist() == [[0, 0, 0, 0, 2, 0]]
    assert numpy(mask([x, np.array([[1, 0, 1]])])).tolist() == [[1, 0, 0, 0, 2, 0]]
    assert numpy(layers.CapsuleLength()(x)).tolist() == [[1, 3, 2]]
