"""No patient and no sample in two splits."""

import numpy as np
import pytest
from layouts import NAMES, SPLITS, X, Y, name, pictures, table

from keras_capsules import data


def splits(loaded):
    return loaded.train, loaded.validation, loaded.test


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("mixed", [False, True])
def test_groups_stay_whole_and_classes_stay_in_proportion(tmp_path, seed, mixed):
    rng = np.random.default_rng(seed)
    patients = np.repeat(np.arange(300), rng.integers(1, 8, 300))
    y = np.searchsorted([0.7, 0.92], patients / 300)
    y = np.where(rng.random(len(y)) < 0.2, 0, y) if mixed else y
    x = np.float32(np.arange(len(y))[:, None] - np.arange(9) / 2)
    np.savez(tmp_path / "a.npz", x=x, y=y, patient_id=patients)
    loaded = data.load(tmp_path / "a.npz", group_column="patient", test_fraction=0.2, seed=seed)
    rows = [split.images[:, 0, 0].astype(int) for split in splits(loaded)]
    assert sorted(np.concatenate(rows)) == list(range(len(y)))
    assert sum(len(set(patients[found])) for found in rows) == 300
    for split, found, share in zip(splits(loaded), rows, (0.7, 0.1, 0.2), strict=True):
        assert (split.groups == patients[found]).all()
        np.testing.assert_allclose(np.bincount(y[found]) / np.bincount(y), share, atol=0.05)


def test_a_tables_group_column(tmp_path):
    pictures(tmp_path, lambda i: f"{i}.png")
    heading = ("file", "who", "kind")
    file = table(tmp_path / "t.csv", heading, lambda i: (f"{i}.png", f"{Y[i]}-{i % 4}", name(i)))
    loaded = data.load(file, group_column="who", limit=12)
    assert (loaded.class_names, len(loaded.train)) == (list(NAMES), 12)
    groups = [set(split.groups) for split in splits(loaded)]
    assert sum(map(len, groups)) == len(set.union(*groups))
    assert all(set(split.labels) == {0, 1, 2} for split in splits(loaded))

    with pytest.raises(ValueError, match="3 groups are too few"):
        data.load(file, group_column="kind", label_column="kind")
    file.write_text(file.read_text().replace(f"\n5.png,{Y[5]}-1", "\n5.png,"))
    with pytest.raises(ValueError, match="line 7: the row has no group"):
        data.load(file, group_column="who")


def test_given_splits_that_share_a_group_get_a_warning(tmp_path):
    pictures(tmp_path, lambda i: f"{i}.png")
    heading = ("file", "who", "label", "split")
    file = table(tmp_path / "t.csv", heading, lambda i: (f"{i}.png", i // 2, name(i), SPLITS[i]))
    with pytest.warns(UserWarning, match="1 group.*'19'.*--split-column none"):
        data.load(file, group_column="who")
    loaded = data.load(file, group_column="who", split_column="none")
    assert not set(loaded.test.groups) & {*loaded.train.groups, *loaded.validation.groups}


def test_copies_in_the_test_split_are_counted(tmp_path):
    rows = [*range(38), *range(32, 42)]
    pictures(tmp_path, lambda i: f"{'train' if i < 38 else 'test'}/{Y[rows[i]]}/{i}.png", X[rows])
    with pytest.warns(UserWarning, match="6 of the 10 test samples are also in the training"):
        data.load(tmp_path)


@pytest.mark.parametrize("with_table", [False, True])
def test_samples_have_the_same_names_however_the_source_is_spelled(
    tmp_path, monkeypatch, with_table
):
    folder = tmp_path / "scans"
    place = (lambda i: f"{i}.png") if with_table else (lambda i: f"{name(i)}/{i}.png")
    pictures(folder, place)
    if with_table:
        table(folder / "t.csv", ("file", "label"), lambda i: (place(i), name(i)))
    (tmp_path / "link").symlink_to(folder)
    spellings = {tmp_path: (folder, "scans/", "./scans", "link"), folder: (".", "../scans")}
    for here, sources in spellings.items():
        monkeypatch.chdir(here)
        for source in sources:
            found = {found for split in splits(data.load(source)) for found in split.names}
            assert found == {place(i) for i in range(len(Y))}, source
