"""Masks, examples and storage folders are no classes and no samples."""

import numpy as np
import pytest
from layouts import COUNT, NAMES, X, Y, name, pictures

from keras_capsules import data


def count(loaded):
    return len(loaded.train) + len(loaded.validation) + len(loaded.test)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("x ({})", "x ({})_mask"),
        ("x ({})", "x ({})_mask_1"),
        ("{}", "{}-GT"),
        ("img_{}", "mask_{}"),
        ("{}_image", "{}_Segmentation"),
        ("{}", "maps/{}-map"),
        ("scans/{}", "ground_truth/{}"),
    ],
)
def test_masks_are_skipped(tmp_path, image, mask):
    pictures(tmp_path, lambda i: f"{name(i)}/{mask.format(i)}.png", X // 128)
    loaded = data.load(pictures(tmp_path, lambda i: f"{name(i)}/{image.format(i)}.png"))
    assert (count(loaded), loaded.train.images.max(axis=(1, 2, 3)).min() > 1) == (COUNT, True)
    assert "48 mask(s)" in str(loaded)


def test_masks_are_skipped_in_the_working_folder(tmp_path, monkeypatch):
    pictures(tmp_path, lambda i: f"mask_{name(i)}_{i}.png", X // 128)
    monkeypatch.chdir(pictures(tmp_path, lambda i: f"{name(i)}_{i}.png"))
    loaded = data.load(".", label_pattern="^([a-z]+)_")
    assert (count(loaded), "mask" in loaded.class_names) == (COUNT, False)


def test_faces_with_masks_are_samples(tmp_path):
    pictures(tmp_path, lambda i: f"{('no_mask/{}', 'mask/{}_mask')[i % 2].format(i // 2)}.png")
    assert count(data.load(tmp_path)) == COUNT


@pytest.mark.parametrize(
    ("place", "message"),
    [
        (lambda i: f"images_{i % 2}/{i}", "places where files are kept"),
        (lambda i: f"{('images', 'outlines')[i % 2]}/{i // 2}", "places where files are kept"),
        (lambda i: f"Set/{name(i)}/{i}" if i > 5 else f"Looks/{i}", r"42 of the 48.*give \S*Set\."),
        (lambda i: f"{'again/' * (i % 2)}{name(i)}/{i}", "again holds 24 of the 48"),
        (lambda i: f"{name(i) if i > 5 else 'examples'}/{i}", "examples does not sound like a"),
        (lambda i: f"{name(i) if i % 2 else 'masks'}/{i // 2}", "the others' masks"),
        (lambda i: f"Patient {i % 2}/{i}", "sound like patients"),
    ],
)
def test_folders_that_are_no_classes_are_refused(tmp_path, place, message):
    with pytest.raises(ValueError, match=f"{message}.*--layout"):
        data.load(pictures(tmp_path, lambda i: f"{place(i)}.png"))
    assert count(data.load(tmp_path, layout="folders", group_pattern="none")) == COUNT


def test_splits_without_classes(tmp_path):
    with pytest.raises(ValueError, match="no class folders"):
        data.load(pictures(tmp_path / "b", lambda i: f"{('train', 'test')[i % 2]}_set/{i}.png"))
    pictures(tmp_path / "c", lambda i: f"train/{name(i)}/{i}.png" if i else "test/test/0.png")
    with pytest.warns(UserWarning, match="Not used.*'test'"):
        assert data.load(tmp_path / "c").class_names == list(NAMES)


def test_a_folder_with_files_is_not_called_empty(tmp_path):
    for file in ("a/1.heic", "a/2.HEIC", "b/1.heic"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    for source in (tmp_path, tmp_path / "a"):
        with pytest.raises(ValueError, match=r"holds 2 \.heic files.*convert"):
            data.load(source)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (
            np.array(["no", "yes", "no", "yes", "no.", "\uff59es"])[np.arange(COUNT) % 6],
            ["no", "yes"],
        ),
        (np.array(["Y", "N", "y", "n", "Y", "N"])[np.arange(COUNT) % 6], ["N", "Y"]),
        (np.array(["Cat", "dog", "cat"])[np.minimum(Y + np.arange(COUNT) % 2, 2)], ["cat", "dog"]),
        (
            np.array(list("abcdefghijABCDEFGHIJ"))[np.arange(COUNT) % 20],
            sorted("abcdefghijABCDEFGHIJ"),
        ),
    ],
)
def test_letter_case_makes_no_class_outside_an_alphabet(tmp_path, labels, classes):
    np.savez(tmp_path / "a.npz", x=X, y=labels)
    loaded = data.load(tmp_path / "a.npz")
    assert loaded.class_names == classes
    rows = [int(row[6:]) - 1 for row in loaded.train.names]
    assert [classes[k][-1:].lower() for k in loaded.train.labels] == [
        x.rstrip(".")[-1].lower() for x in labels[rows]
    ]


def test_classes_within_patients_folders(tmp_path):
    pictures(tmp_path, lambda i: f"{9000 + i // 4}/{name(i)}/{i}.png")
    with pytest.raises(ValueError, match="sound like patients") as error:
        data.load(tmp_path)
    loaded = data.load(tmp_path, label_pattern=str(error.value).split(" as '")[1].split("'")[0])
    assert loaded.class_names == list(NAMES)
    assert list(loaded.test.groups) == [file[:4] for file in loaded.test.names]
