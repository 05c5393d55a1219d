"""No default augmentation erases the class, and `flip` never turns a scan upside down."""

import nibabel
import numpy as np
import pytest

from keras_capsules import data

LABELS = np.arange(160) % 2
PHOTO = ("flip", "warp", "shift")


def loaded(folder, x):
    np.savez(folder / "d.npz", x=x.astype("float32"), y=LABELS)
    return data.load(folder / "d.npz")


def blobs(sides, centres):
    places = np.stack(np.indices(sides), axis=-1)
    distances = np.square(places - centres.reshape(len(centres), *[1] * len(sides), -1)).sum(
        axis=-1
    )
    noise = np.random.default_rng(0).normal(0, 0.02, distances.shape)
    return (np.exp(-distances / 4) + noise)[..., None] * 1000


@pytest.mark.parametrize("sides", [(60,), (30, 28), (12, 11, 10)])
def test_shifts_are_left_out_where_the_position_is_the_class(sides, tmp_path):
    centres = np.tile(np.array(sides) // 2, (160, 1))
    centres[:, 0] += LABELS
    assert data.default_augmentations(loaded(tmp_path, blobs(sides, centres))) == ()
    anywhere = np.random.default_rng(1).uniform(3, np.array(sides) - 3, (160, len(sides)))
    heights = (1 + LABELS).reshape(-1, *[1] * (len(sides) + 1))
    assert data.default_augmentations(loaded(tmp_path, blobs(sides, anywhere) * heights)) == (
        "shift",
    )


def test_flips_are_left_out_where_the_side_is_the_class(tmp_path):
    centres = np.random.default_rng(0).uniform((8, 5), (22, 8), (160, 2))
    centres[:, 1] = np.where(LABELS, 27 - centres[:, 1], centres[:, 1])
    assert (
        data.default_augmentations(loaded(tmp_path, blobs((30, 28), centres)), PHOTO) == PHOTO[1:]
    )


def test_only_standardised_signals_change_their_amplitude_and_level(tmp_path):
    x = np.random.default_rng(0).normal(size=(160, 50, 2))
    x, classes = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True), LABELS[:, None, None]
    assert data.default_augmentations(loaded(tmp_path, x)) == ("shift", "light")
    for telling in (x * (1 + 0.05 * classes), x + [0, 0.05] * classes):
        assert data.default_augmentations(loaded(tmp_path, telling)) == ("shift",)


def test_ordinary_images_keep_their_augmentations(tmp_path):
    sample = data.load(limit=500).train
    np.savez(tmp_path / "garments.npz", x=sample.images, y=sample.labels)
    assert data.default_augmentations(data.load(tmp_path / "garments.npz"), PHOTO) == PHOTO


def test_flip_swaps_a_nifti_volumes_left_and_right(tmp_path):
    for number in range(20):
        volume = np.zeros((4, 5, 6), "int16")
        volume[0, 0, 5] = 1 + number  # left, back, top
        (folder := tmp_path / "scans" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), folder / f"{number}.nii.gz")
    scans = data.load(tmp_path / "scans")
    batch = np.asarray(data.batches_by_step(scans, 16, ["flip"], 0, False)(0)[0])
    assert set(map(tuple, np.argwhere(batch)[:, 1:4].tolist())) == {(5, 4, 0), (5, 4, 3)}
