"""The whitened and the wide stem, whose first layer is fixed."""

import itertools

import keras
import numpy as np
import pytest
from helpers import ROOT, assert_close, compute, numpy, separable, tiny_model

import keras_capsules as kc


def first_kernel(model):
    return numpy(model.get_layer("stem_conv_0").kernel)


@pytest.mark.parametrize(("channels", "bands"), [(1, 8), (2, 16), (3, 16), (4, 16)])
def test_the_filters_are_distinct_cosines_and_their_negatives(channels, bands):
    kernel = first_kernel(tiny_model("stm", (9, 7, channels), stem="whitened"))
    assert kernel.shape == (3, 3, channels, 2 * bands)
    np.testing.assert_array_equal(kernel[..., :bands], -kernel[..., bands:])
    frequencies = []
    for frequency in itertools.product(*map(range, kernel.shape[:3])):
        wave = np.ones(kernel.shape[:3])
        for place in np.ndindex(wave.shape):
            for at, cycles, size in zip(place, frequency, wave.shape, strict=True):
                wave[place] *= np.cos(np.pi * (at + 0.5) * cycles / size)
        for band in range(bands):
            if np.allclose(kernel[..., band], 3 * wave / np.linalg.norm(wave), atol=1e-6):
                frequencies.append(frequency)
    assert len(set(frequencies)) == bands
    assert {(0, 1, 0), (1, 0, 0), *((0, 0, k) for k in range(channels))} <= set(frequencies)


def test_the_bands_of_real_images_are_nearly_uncorrelated():
    images = np.load(ROOT / "keras_capsules/data/sample/fashion_mnist.npz")["x_train"][:50]
    windows = np.lib.stride_tricks.sliding_window_view(images.reshape(-1, 28, 28), (3, 3), (1, 2))
    pixels = windows.reshape(-1, 9).astype(float)
    bands = pixels @ first_kernel(tiny_model("stm", (28, 28, 1), stem="whitened")).reshape(9, -1)

    def correlation(x):
        return np.abs(np.corrcoef(x.T))[np.triu_indices(x.shape[1], 1)].mean()

    assert correlation(bands[:, :8]) < 0.1 < 0.7 < correlation(pixels)


@pytest.mark.parametrize(
    ("shape", "grid", "is_fixed"),
    [
        ((5, 7, 1), (5, 7), True),
        ((28, 12, 3), (7, 6), True),
        ((200, 60, 3), (7, 8), True),
        ((9, 9, 30), (5, 5), False),
        ((300, 2), (19,), False),
        ((20, 9, 4, 1), (3, 3, 4), False),
    ],
)
def test_any_sample_gets_a_small_grid_and_only_plain_images_a_fixed_layer(shape, grid, is_fixed):
    model = tiny_model("stm", shape, stem="whitened")
    assert model.get_layer("attention").output.shape[1:-1] == grid
    assert model.get_layer("stem_conv_0").trainable != is_fixed


@pytest.mark.parametrize("shape", [(28, 12, 3), (200, 60, 1), (300, 2)])
def test_the_wide_stem_begins_as_the_whitened_one_and_ends_on_the_residual_ones_grid(shape):
    wide, whitened, residual = (
        kc.models.plain_cnn(shape, 3, stem=stem, stem_filters=2)
        for stem in ("wide", "whitened", "residual")
    )
    assert first_kernel(wide).shape == first_kernel(whitened).shape
    assert wide.get_layer("stem_conv_0").trainable == (len(shape) == 2)
    grid = residual.get_layer("stem_sum_2").output.shape[:-1]
    assert wide.get_layer("stem_sum_2").output.shape == (*grid, 16)


@pytest.mark.eager
@pytest.mark.parametrize("build", [kc.STMCapsNet, kc.models.plain_cnn])
def test_the_first_layer_stays_fixed_through_saving_and_training(build, tmp_path):
    x, y = separable(6, (12, 10, 3), 3)
    model = build(x.shape[1:], 3, stem="whitened", stem_filters=2)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(compute(loaded, x), compute(model, x), 1e-6)
    loaded.compile("sgd", kc.losses.MarginLoss())
    loaded.train_on_batch(x, y)
    np.testing.assert_array_equal(first_kernel(loaded), first_kernel(model))
    assert np.abs(compute(loaded, x) - compute(model, x)).max() > 1e-6
