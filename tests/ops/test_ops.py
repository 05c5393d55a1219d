import keras
import numpy as np
import pytest
import reference
from helpers import assert_close, normal, numpy, value_and_gradients
from scipy import ndimage

from keras_capsules import ops
from keras_capsules.ops._sharing import split_grid
from keras_capsules.ops.fast._convolution import strided_correlation


def by_pair(array):
    return {((i,), (j,)): array[i, j] for i, j in np.ndindex(array.shape[:2])}


@pytest.mark.parametrize("name", ["squash", "e_squash"])
@pytest.mark.parametrize("scale", [1e-4, 1, 1e3, 1e30])
@pytest.mark.parametrize("axis", [1, -1])
def test_squashes_follow_their_formulas(name, scale, axis):
    x = normal(2, 3, 5) * np.float32(scale)
    expected = np.apply_along_axis(getattr(reference, name), axis, x.astype("float64"))
    assert_close(getattr(ops, name)(x, axis=axis), expected)


def test_squash_works_on_symbolic_tensors_and_keeps_zero():
    x = keras.Input((3, 5))
    assert not numpy(keras.Model(x, ops.e_squash(ops.squash(x)))(np.zeros((2, 3, 5)))).any()


@pytest.mark.parametrize("iterations", [1, 2, 4])
@pytest.mark.parametrize(("leaky", "with_prior"), [(False, False), (True, False), (True, True)])
def test_dynamic_routing_matches_the_loop(iterations, leaky, with_prior):
    votes, prior = normal(2, 7, 3, 5), normal(7, 3, seed=1) if with_prior else None
    parents, couplings = ops.dynamic_routing(
        votes, iterations=iterations, leaky=leaky, prior=prior, return_couplings=True
    )
    for n, sample in enumerate(votes):
        expected, shares = reference.dynamic_routing(
            by_pair(sample), iterations, leaky=leaky, prior=with_prior and by_pair(prior)
        )
        assert_close(parents[n], reference.as_array(expected))
        assert_close(couplings[n], np.reshape(list(shares.values()), (7, 3)))
    totals = numpy(couplings).sum(axis=2)
    assert (totals < 1).all() if leaky else np.allclose(totals, 1)


@pytest.mark.parametrize("iterations", [1, 2, 3])
@pytest.mark.parametrize(("temperature", "normalize"), [(1, False), (16, True)])
def test_em_routing_matches_the_loop(iterations, temperature, normalize):
    votes, beta_u, beta_a = normal(2, 23, 3, 5), normal(3, seed=1), normal(3, seed=2)
    activations = np.random.default_rng(0).random((2, 23), "float32")
    lambdas = [0.1 * (1 - 0.95 ** (t + 1)) for t in range(iterations)]
    poses, present, assignments = ops.em_routing(
        *(votes, activations, beta_u, beta_a),
        iterations=iterations,
        inverse_temperature=lambdas,
        temperature=temperature,
        normalize_cost=normalize,
        return_assignments=True,
    )
    for n, sample in enumerate(votes):
        children = {(i,): a for i, a in enumerate(activations[n])}
        expected = reference.em_routing(
            by_pair(sample), children, beta_u, beta_a, lambdas, 5e-4, temperature, normalize
        )
        assert_close(poses[n], reference.as_array(expected[0]))
        assert_close(present[n], reference.as_array(expected[1]))
    np.testing.assert_allclose(numpy(assignments).sum(axis=2), 1, rtol=1e-5)


def test_routing_works_on_symbolic_tensors_and_can_be_saved(tmp_path):
    def both(votes, activations):
        prior, beta = normal(7, 3, seed=1), normal(3, seed=2)
        return [
            *ops.dynamic_routing(votes, leaky=True, prior=prior, return_couplings=True),
            *ops.em_routing(votes, activations, beta, -beta, return_assignments=True),
        ]

    inputs = [keras.Input((7, 3, 5)), keras.Input((7,))]
    keras.Model(inputs, both(*inputs)).save(tmp_path / "model.keras")
    arrays = [normal(2, 7, 3, 5), np.random.default_rng(0).random((2, 7), "float32")]
    outputs = keras.saving.load_model(tmp_path / "model.keras")(arrays)
    for actual, expected in zip(outputs, both(*arrays), strict=True):
        assert_close(actual, numpy(expected))


def test_wrong_shapes_and_settings_are_named():
    with pytest.raises(ValueError, match=r"batch, children, parents, dim.*\(2, 3, 4\)"):
        ops.dynamic_routing(normal(2, 3, 4))
    with pytest.raises(ValueError, match=r"`iterations`.*Received: 0"):
        ops.dynamic_routing(normal(2, 3, 4, 5), iterations=0)
    with pytest.raises(ValueError, match="one for each of the 3 iterations"):
        ops.em_routing(normal(2, 3, 4, 5), normal(2, 3), 0, 0, inverse_temperature=[1, 2])


@pytest.mark.parametrize("seed", range(40))
def test_regions_are_connected_and_even(seed):
    rng = np.random.default_rng(seed)
    grid = tuple(rng.integers(1, 10, size=1 + seed % 3).tolist())
    count = int(rng.integers(1, min(np.prod(grid), 20) + 1))
    labels = split_grid(grid, count)
    sizes = np.bincount(labels.ravel())
    assert len(sizes) == count
    assert np.ptp(sizes) <= 1
    assert all(ndimage.label(labels == region)[1] == 1 for region in range(count))


def test_regions_stay_as_saved_weights_expect_them():
    rows = {grid: ["".join(map(str, r)) for r in split_grid(grid, 5)] for grid in [(6, 6), (8, 8)]}
    assert rows == {
        (6, 6): ["000111", "001111", "003333", "223334", "224444", "222444"],
        (8, 8): [
            "00001111",
            "00001111",
            "00011111",
            "02233344",
            "22233344",
            "22233444",
            "22233444",
            "22333444",
        ],
    }


@pytest.mark.parametrize(
    ("outputs", "taps", "stride"), [(6, 9, 2), (8, 3, 1), (3, 2, 3), (8, 15, 1)]
)
def test_bilinear_forms_are_correlations(outputs, taps, stride):
    form = strided_correlation(outputs, taps, stride)
    x, w = normal(form.input.shape[1]), normal(taps, seed=1)
    expected = np.correlate(x, w)[::stride]
    assert_close(form.output.T @ ((form.input @ x) * (form.kernel @ w)), expected)


@pytest.mark.parametrize(
    ("grid", "taps", "strides", "dilation"),
    [
        ((2, 7), (3, 4), (1, 2), (1, 1)),
        ((4, 2), (3, 5), (2, 2), (1, 1)),
        ((4, 7), (3, 2), (1, 1), (2, 1)),
        ((4, 7), (1, 1), (2, 3), (1, 1)),
    ],
)
def test_padding_and_striding_by_hand_match_the_plain_convolution(grid, taps, strides, dilation):
    class Direct(keras.layers.Conv2D):
        def convolution_op(self, x, kernel):
            return ops.direct_conv(
                x, keras.ops.convert_to_tensor(kernel), strides, "same", dilation
            )

    options = {"dilation_rate": dilation, "kernel_initializer": keras.initializers.HeNormal(0)}
    found, plain = (
        value_and_gradients(kind(9, taps, strides, "same", **options), normal(8, *grid, 6))
        for kind in (Direct, keras.layers.Conv2D)
    )
    for a, b in zip(found, plain, strict=True):
        assert_close(a, b)
