"""No sample in two splits, under whatever name and at whatever size."""

import numpy as np
import pytest
from layouts import X, Y, pictures
from PIL import Image

from keras_capsules import data
from keras_capsules.data import _copies

RNG = np.random.default_rng(0)


def contents(loaded):
    splits = (loaded.train, loaded.validation, loaded.test)
    return [[x.tobytes() for x in split.images[:]] for split in splits]


def are_apart(splits):
    return sum(len(set(split)) for split in splits) == len(set().union(*splits))


@pytest.mark.parametrize("copied", [2, 48])
@pytest.mark.parametrize("seed", range(3))
def test_copies_stay_in_one_split_and_in_one_fold(tmp_path, copied, seed):
    rows = [*range(48), *range(copied), *range(copied)]
    np.savez(tmp_path / "a.npz", x=X[rows], y=Y[rows])
    loaded = data.load(tmp_path / "a.npz", seed=seed, test_fraction=0.3)
    assert loaded.train.groups is None
    assert len(loaded.test) == pytest.approx(0.3 * len(rows), abs=3 + copied / 16)
    folds = [data.fold_of(loaded, k + 1, 3, seed) for k in range(3)]
    for found in map(contents, (loaded, *folds)):
        assert are_apart(found)
        assert sum(map(len, found)) == len(rows)
    assert sum(len(fold.test) for fold in folds) == len(rows)
    limited = data.load(tmp_path / "a.npz", seed=seed, test_fraction=0.3, limit=9)
    assert contents(limited)[1:] == contents(loaded)[1:]
    if copied == 48:  # an interval must not take them for three times the evidence
        assert len(set(loaded.test.units)) * 3 == len(loaded.test)


def test_a_given_test_split_stays_whole_and_its_copies_leave(tmp_path):
    arrays = {"train": range(38), "val": range(34, 44), "test": range(34, 44)}
    named = {
        f"{k}_{split}": v[rows] for split, rows in arrays.items() for k, v in (("x", X), ("y", Y))
    }
    np.savez(tmp_path / "a.npz", **{**named, "x_test": np.float32(X[34:44])})
    train, validation, test = contents(loaded := data.load(tmp_path / "a.npz"))
    assert test == [x.tobytes() for x in X[34:44]]
    assert sorted(train + validation) == sorted(x.tobytes() for x in X[:34])
    assert "14 sample(s) are dropped" in str(loaded)
    assert sum(len(data.fold_of(loaded, k, 2, 0).test) for k in (1, 2)) == 58


def test_copies_with_different_labels_are_reported(tmp_path):
    pictures(tmp_path, lambda i: f"{'ab'[i % 2]}/{i}.png", X[[*range(47), 0]])
    with pytest.warns(UserWarning, match=r"different label, such as b/47.png \(b\) and a/0.png"):
        assert are_apart(contents(data.load(tmp_path)))


def test_a_blank_slice_does_not_make_all_patients_one(tmp_path):
    x = np.where(np.arange(48)[:, None, None, None] % 4, X, 0)
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(48) % 4 > 1, patient=np.arange(48) // 4)
    assert are_apart(contents(loaded := data.load(tmp_path / "a.npz")))
    assert set(loaded.test.groups).isdisjoint(loaded.train.groups)


def photos(count, size):
    coarse = RNG.integers(256, size=(count, 7, 9, 3), dtype="uint8")
    return [Image.fromarray(x).resize(size) for x in coarse]


@pytest.mark.parametrize("size", [(40, 32), (300, 200)])
def test_resaved_and_resized_images_are_copies(tmp_path, size):
    for folder in ("train/a", "train/b", "test/a", "test/b"):
        (tmp_path / folder).mkdir(parents=True)
    for i, photo in enumerate(photos(30, size)):
        photo.save(tmp_path / f"train/{'ab'[i % 2]}/{i}.png")
        if i < 12:
            sides = [size, (224, 224), (size[0] * 3 // 4, size[1] * 3 // 4)][i % 3]
            photo.resize(sides).save(tmp_path / f"test/{'ab'[i % 2]}/{i}.jpg", quality=90)
    loaded = data.load(tmp_path)
    kept = {int(name[8:-4]) for name in (*loaded.train.names, *loaded.validation.names)}
    assert kept == set(range(12, 30))


def copies_among(images, labels=None):
    """By default, among many other images of their class."""
    images = np.concatenate([np.asarray(images, "uint8"), photos(60, (32, 32))])
    labels = np.r_[labels or [0] * (len(images) - 60), [0] * 60]
    found = _copies.first_copies(np.array(_copies.hashes(images)), _copies.sketches(images), labels)
    return len(images) - len(set(found))


def test_what_only_looks_alike_is_no_copy():
    (photo,) = np.array(photos(1, (32, 32))) // 2
    noisy = photo + RNG.integers(5, size=(90, *photo.shape))
    assert copies_among(noisy[:30]) == 29
    assert copies_among(noisy) == 0  # most of their class, as parts on a belt are
    assert copies_among([photo, photo[..., ::-1]]) == 0
    assert copies_among([np.full((32, 32, 3), level) for level in (7, 8, 9)]) == 0


def test_mirrored_rotated_and_brightened_images_are_copies_unless_that_is_their_class():
    (photo,) = np.array(photos(1, (32, 32))) // 2
    turned = [np.rot90(x, k) for x in (photo, photo[:, ::-1]) for k in range(4)]
    changed = [*turned, photo + 40, photo * 1.7, turned[5] * 0.6]
    assert copies_among(changed) == len(changed) - 1
    assert copies_among(changed, list(range(len(changed)))) == 0


def test_the_sketch_is_the_cosine_transform():
    x = RNG.integers(256, size=(2, 17, 19, 3), dtype="uint8")
    grey, expected = x @ [0.299, 0.587, 0.114], np.zeros((2, 10, 10))
    for u, v, row, column in np.ndindex(10, 10, 19, 17):
        waves = np.cos(np.pi * u * (row + 0.5) / 19) * np.cos(np.pi * v * (column + 0.5) / 17)
        expected[:, u, v] += grey[:, column, row] * waves * np.sqrt(2) ** (bool(u) + bool(v))
    wanted = np.hstack([expected.reshape(2, -1)[:, 1:] / (17 * 19), x.mean(axis=(1, 2))])
    np.testing.assert_allclose(_copies.sketches(x), wanted, atol=1e-3)


def test_hashes_stay_what_runs_have_stored():
    x = np.arange(6).reshape(1, 2, 3, 1)
    assert (
        _copies.hashes(x.astype("uint8"))
        == _copies.hashes(x / 1)
        == ["d55b8b9d251b16d56ef6251995858c32"]
    )
    assert _copies.hashes(x / 2) == ["1a29f03f7dfab72e73f40e6fc6917dd4"]
    assert _copies.hashes(x.reshape(1, 3, 2, 1)) != _copies.hashes(x)


def test_files_to_classify_get_no_hashes(tmp_path, monkeypatch):
    loaded = data.load(pictures(tmp_path, lambda i: f"{Y[i]}/{i}.png"))
    np.save(tmp_path / "x.npy", X)
    monkeypatch.delattr(_copies, "_hashes")
    for file, count in ((loaded.test.names[0], 1), ("x.npy", len(X))):
        assert (
            len(list(data.read_unlabelled(tmp_path / file, data.sample_spec_of(loaded), (0, 255))))
            == count
        )
