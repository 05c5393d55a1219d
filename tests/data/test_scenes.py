"""A cube of bands with a map of labels."""

import itertools

import numpy as np
import pytest
import scipy.io
import tifffile

from keras_capsules import data

CUBE = np.random.default_rng(0).integers(9000, size=(41, 52, 7)).astype("uint16")
LABELS = np.zeros((41, 52), "uint8")
LABELS[:20, :25], LABELS[22:, :25], LABELS[:, 30:] = 1, 2, 5


def pixels(split):
    return np.array([name.split()[1::2] for name in split.names], int)


def scene(folder, form="npy", labels=LABELS):
    if form == "one mat":
        scipy.io.savemat(folder / "both.mat", {"a": CUBE, "b": labels})
        return folder / "both.mat"
    for name, array in (("field", CUBE), ("field_gt", labels)):
        if form == "npy":
            np.save(folder / name, array)
        elif form == "mat":
            scipy.io.savemat(folder / f"{name}.mat", {name: array})
        else:
            pages = np.moveaxis(array, 2, 0) if array.ndim == 3 else array
            tifffile.imwrite(folder / f"{name}.tif", pages, photometric="minisblack")
    return folder


@pytest.mark.parametrize("form", ["npy", "mat", "one mat", "tif"])
def test_each_labelled_pixel_gives_its_patch(tmp_path, form):
    loaded = data.load(scene(tmp_path, form), patch_size=5)
    assert (loaded.class_names, loaded.image_shape) == (["1", "2", "5"], (5, 5, 7))
    assert len(loaded.samples) == np.count_nonzero(LABELS)
    padded = np.pad(CUBE, [(2, 2), (2, 2), (0, 0)], "reflect")
    for split in (loaded.train, loaded.validation, loaded.test):
        for (row, column), x, y in zip(pixels(split), split.images[:], split.labels, strict=True):
            assert (x == padded[row : row + 5, column : column + 5]).all()
            assert loaded.class_names[y] == str(LABELS[row, column])


@pytest.mark.parametrize(("side", "seed"), [(1, 0), (3, 1), (5, 2), (7, 3)])
def test_no_pixel_lies_in_patches_of_two_splits(tmp_path, side, seed):
    whole = data.load(scene(tmp_path), patch_size=side, seed=seed)
    for loaded in (whole, data.fold_of(whole, 1, 3, seed)):
        splits = (loaded.train, loaded.validation, loaded.test)
        assert all(set(split.labels) == {0, 1, 2} for split in splits[::2])
        for a, b in itertools.combinations(map(pixels, splits), 2):
            assert np.abs(a[:, None] - b).max(axis=2).min() >= side


def test_a_small_field_is_trained_on_and_named(tmp_path):
    labels = LABELS.copy()
    labels[20:22, 26:29] = 9
    loaded = data.load(scene(tmp_path, labels=labels))
    assert 3 in loaded.train.labels
    assert "test split has no sample of '9'" in str(loaded)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (LABELS, {"patch_size": 4}, "must be odd"),
        (LABELS, {"patch_size": 43}, "too few for patches of 43"),
        (LABELS / 2, {}, "whole numbers"),
        (LABELS[1:], {"patch_size": 3}, "same height and width"),
    ],
)
def test_mistakes_are_named(tmp_path, labels, options, message):
    with pytest.raises(ValueError, match=message):
        data.load(scene(tmp_path, labels=labels), **options)


def test_an_interval_does_not_count_overlapping_patches_apart(tmp_path):
    test = data.load(scene(tmp_path), patch_size=3).test
    assert 3 <= len(set(test.units)) < len(test) / 5
