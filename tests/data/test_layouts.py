"""The contract of a data layout, which every built-in one and a user's own must keep."""

import layouts
import numpy as np
import pandas as pd
import pytest
import scipy.io
from formats import write_idx, write_smallnorb
from layouts import NAMES, X, Y, pictures, table

from keras_capsules import data
from keras_capsules.data import layouts as registry


def rows_of(samples, labels):
    return sorted(zip((np.float32(x).tobytes() for x in samples), map(str, labels), strict=True))


def contents(loaded, *splits):
    parts = [getattr(loaded, name) for name in splits or ("train", "validation", "test")]
    names = np.array(loaded.class_names)
    return sorted(row for part in parts for row in rows_of(part.images[:], names[part.labels]))


@pytest.mark.parametrize("name", layouts.WRITERS)
def test_each_sample_arrives_once_with_its_label_and_split(name, tmp_path):
    case = layouts.WRITERS[name](tmp_path)
    loaded = data.load(case.source, **(case.options or {}))
    assert (loaded.layout, loaded.image_shape) == (case.layout, case.samples.shape[1:])
    assert contents(loaded) == rows_of(case.samples, case.labels)
    if case.test:
        assert contents(loaded, "test") == rows_of(case.samples[case.test], case.labels[case.test])
    assert loaded.notes
    stated = data.load(**data.load_arguments(loaded), layout=case.layout)
    assert data.fingerprint(stated) == data.fingerprint(loaded)


def test_every_built_in_layout_claims_its_own_kind(tmp_path):
    write_idx(tmp_path / "train-images-idx3-ubyte", X[..., 0])
    (tmp_path / "norb").mkdir()
    write_smallnorb(tmp_path / "norb")
    sources = {
        "idx": tmp_path,
        "smallnorb": tmp_path / "norb",
        "tensorflow-datasets": tmp_path / "?",
    }
    for name in ("class_folders", "npz_of_images", "npy_files", "mat_file", "ucr_folder"):
        (folder := tmp_path / ".cases" / name).mkdir(parents=True)
        case = layouts.WRITERS[name](folder)
        sources[case.layout] = case.source
    sources["file-table"] = layouts.table_beside_its_images(tmp_path / ".files").source
    sources["value-table"] = layouts.pixel_table(tmp_path / ".values").source
    sources["file-names"], sources["scene"] = tmp_path, tmp_path / ".scene.mat"
    scipy.io.savemat(sources["scene"], {"cube": np.ones((4, 5, 6)), "gt": np.full((4, 5), 2)})
    for layout in registry.BUILT_IN:
        options = data.Options(label_pattern="(.)" if layout.name == "file-names" else None)
        first = next(x for x in registry.BUILT_IN if x.claims(sources[layout.name], options))
        assert first is layout


class Prefixed(data.Layout):
    name = "prefixed"

    def claims(self, path, options):
        return (path / "PREFIXED").exists()

    def read(self, path, options):
        files = sorted(path.glob("*.png"))
        labels, groups, _ = zip(*(file.stem.split("_") for file in files), strict=True)
        return data.Contents({"train": data.Part(files, labels, groups)})


def test_a_custom_layout_gets_checks_and_splits(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    pictures(tmp_path, lambda i: f"{NAMES[Y[i]]}_p{i // 3}_{i}.png")
    (tmp_path / "PREFIXED").touch()
    data.register_layout(Prefixed())
    loaded = data.load(tmp_path)
    assert (loaded.layout, contents(loaded)) == ("prefixed", rows_of(X, NAMES[Y]))
    assert not set(loaded.test.groups) & set(loaded.train.groups)
    with pytest.raises(ValueError, match=r"--file-column.* does not apply.*'prefixed'"):
        data.load(tmp_path, file_column="a")
    with pytest.raises(ValueError, match="an instance"):
        data.register_layout(Prefixed)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("class_folders", {"group_column": "patient"}, "--group-column.* does not apply"),
        ("class_folders", {"sample_kind": "volume"}, "holds images.*cannot apply"),
        ("class_folders", {"image_size": [9]}, "holds images.*cannot apply"),
        ("class_folders", {"layout": "foldrs"}, "must be one of.*'folders'"),
        ("npz_of_images", {"split_column": "a"}, "--split-column.* does not apply"),
        ("npz_of_images", {"group_column": "patient"}, "one array named 'patient'"),
        ("npy_files", {"channels": 3}, "cannot be converted.*--channels"),
        ("pixel_table", {"file_column": "a"}, "no column 'a'"),
        ("pixel_table", {"label_separator": "+"}, "No label.* holds '\\+'"),
        ("table_with_one_hot_columns", {"label_separator": " "}, "does not apply"),
        ("table_over_storage_folders", {}, "unclear which holds the labels.*--label-column"),
        ("table_over_storage_folders", {"label_column": "dxx"}, "no column 'dxx'.*'dx'"),
        ("pixel_table_without_a_heading", {"group_column": "a"}, "no heading row"),
        ("class_folders", {"label_column": "dx"}, "`label_column`.* does not apply"),
        ("npz_of_images", {"label_column": "dx"}, "no array 'dx'.*--label-column"),
    ],
)
def test_an_option_that_cannot_apply_is_an_error(name, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        data.load(layouts.WRITERS[name](tmp_path).source, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("npz_of_images", {"skip_unreadable": True}),
        ("split_folders", {"test_fraction": 0.3}),
    ],
)
def test_an_unused_option_that_leaves_the_data_right_is_a_warning(name, options, tmp_path):
    case = layouts.WRITERS[name](tmp_path)
    with pytest.warns(UserWarning, match=f"`{next(iter(options))}`"):
        assert contents(data.load(case.source, **options)) == rows_of(X, NAMES[Y])


def test_folders_and_a_table_that_disagree_need_an_option(tmp_path):
    pictures(tmp_path, lambda i: f"{('north', 'south')[i % 2]}/s{i}.png")
    table(tmp_path / "meta.csv", ("image", "dx"), lambda i: (f"s{i}", NAMES[Y[i]]))
    with pytest.raises(ValueError, match=r"disagree.*--label-column.*--layout"):
        data.load(tmp_path)
    assert data.load(tmp_path, layout="folders").class_names == ["north", "south"]
    assert contents(data.load(tmp_path, label_column="dx")) == rows_of(X, NAMES[Y])


def test_folders_and_a_table_that_agree_give_the_same_splits(tmp_path):
    alone = data.load(layouts.class_folders(tmp_path).source)
    table(tmp_path / "meta.csv", ("image", "label"), lambda i: (f"{i}.png", NAMES[Y[i]]))
    with pytest.warns(UserWarning, match="come from the folders"):
        beside = data.load(tmp_path)
    stated = data.load(tmp_path, label_column="label")
    assert len({data.fingerprint(loaded) for loaded in (alone, beside, stated)}) == 1


def test_a_warning_points_to_the_line_that_called_load(tmp_path):
    with pytest.warns(UserWarning, match="has no effect") as warnings:
        data.load(layouts.npz_of_images(tmp_path).source, skip_unreadable=True)
    assert warnings[0].filename == __file__


@pytest.mark.parametrize("missing", [None, float("nan"), pd.NA, [None]], ids=repr)
def test_a_missing_label_of_a_custom_layout_is_no_class(missing, tmp_path, monkeypatch):
    class Gaps(Prefixed):
        def read(self, path, options):
            labels = [[name] if isinstance(missing, list) else name for name in NAMES[Y].tolist()]
            return data.Contents({"train": data.Part(X, [*labels[:-4], *[missing] * 4])})

    monkeypatch.setattr(registry, "_registered", {})
    (tmp_path / "PREFIXED").touch()
    data.register_layout(Gaps())
    with pytest.raises(ValueError, match=r"4 label\(s\) that are None or NaN"):
        data.load(tmp_path)
