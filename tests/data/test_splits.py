"""Where no column names a group, neighbours and overlapping samples still stay together."""

import numpy as np
import pytest
from layouts import pictures

from keras_capsules import data

RNG = np.random.default_rng(0)


def noise(count, *shape):
    return RNG.normal(size=(count, *(shape or (9, 1)))).astype("float32")


def splits_by_row(loaded):
    return loaded._table["split"].sort_index().to_numpy()


@pytest.mark.parametrize("seed", range(3))
def test_splits_and_folds_are_stretches_of_each_class(seed):
    y = np.random.default_rng(seed).permutation(3000) % 3
    loaded = data.load((noise(3000), y), seed=seed)
    for parted, share in ((loaded, 0.1), (data.fold_of(loaded, 2, 4, seed), 0.25)):
        for own in (splits_by_row(parted)[y == k] for k in range(3)):
            assert (own == "test").mean() == pytest.approx(share, abs=0.01)
            assert (own[1:] != own[:-1]).sum() <= 25


def test_a_stretch_ends_where_the_first_word_of_the_names_changes(tmp_path):
    names = [f"{c}/{p}_{k}.png" for c in "ab" for p in range(30) for k in range(14)]
    pictures(tmp_path, names.__getitem__, RNG.integers(256, size=(840, 6, 6, 1), dtype="uint8"))
    samples = data.load(tmp_path).samples
    assert (samples["group"] == "").all()
    assert samples.groupby(samples["name"].str.split("_").str[0])["split"].nunique().max() == 1


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_class_of_three_is_in_every_split_and_a_smaller_one_is_named(seed, grouped):
    y = np.repeat(range(4), [40, 30, 3, 1]).repeat(1 + grouped)
    groups = {"patient": np.arange(len(y)) // 2} if grouped else {}
    loaded = data.load({"x": noise(len(y)), "y": y, **groups}, seed=seed)
    assert set(loaded.train.labels) == {0, 1, 2, 3}
    assert set(loaded.validation.labels) == set(loaded.test.labels) == {0, 1, 2}
    assert "test split has no sample of '3'" in str(loaded)


def test_a_test_split_of_one_class_is_refused():
    with pytest.raises(ValueError, match="--folds"):
        data.load((noise(41), np.arange(41) // 40))


def shares_values(loaded, a, b):
    return bool(np.isin(getattr(loaded, a).images[:], getattr(loaded, b).images[:]).mean() > 0.01)


@pytest.mark.parametrize(("recordings", "hop"), [(40, 8), (40, 30), (2, 8)])
@pytest.mark.parametrize("shuffled", [False, True])
def test_overlapping_windows_share_no_values_across_splits(recordings, hop, shuffled):
    waves = noise(recordings, 12_000 // recordings, 2)
    windows = np.lib.stride_tricks.sliding_window_view(waves, 48, axis=1)[:, ::hop]
    x = windows.reshape(-1, 2, 48).transpose(0, 2, 1)
    y = np.arange(len(x)) // windows.shape[1] % 2
    order = RNG.permutation(len(x)) if shuffled else slice(None)
    loaded = data.load((x[order], y[order]))
    assert len(loaded.train) > 0.7 * len(x)
    assert min(len(loaded.test), len(loaded.validation)) > 0.05 * len(x)
    for pair in (("test", "train"), ("validation", "train"), ("test", "validation")):
        assert not shares_values(loaded, *pair)


def test_patches_that_were_cut_beforehand_share_no_values_across_splits():
    patches = np.lib.stride_tricks.sliding_window_view(noise(44, 44, 13), (5, 5), axis=(0, 1))
    x = patches.transpose(0, 1, 3, 4, 2).reshape(-1, 5, 5, 13)
    row, column = np.divmod(order := RNG.permutation(1600), 40)
    loaded = data.load((x[order], row // 20 * 2 + column // 20), sample_kind="image")
    assert len(loaded.train) > 400
    assert not shares_values(loaded, "test", "train")


def test_one_stray_pixel_does_not_set_the_range():
    x = RNG.integers(100, 900, (60, 8, 7, 1)).astype("uint16")
    x[7, 2, 3] = 65535
    for seed in range(3):
        loaded = data.load((x, np.arange(60) % 2), seed=seed)
        assert loaded.train.images.dtype == "float32"
        assert loaded.pixel_range[1] < 1000
