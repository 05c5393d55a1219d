"""Data that is passed in Python."""

import numpy as np
import pandas as pd
import pytest
from helpers import linear, needs_tensorflow, separable
from layouts import NAMES, SPLITS, X, Y, pictures

from keras_capsules import data, training


def frame_of(folder, file=lambda i: f"{i}.png"):
    pictures(folder, lambda i: f"{i}.png")
    paths = [(folder / f"{i}.png").rename(folder / file(i)) for i in range(len(X))]
    return pd.DataFrame({"path": paths, "label": NAMES[Y]})


def assert_right(loaded):
    labels = {x.tobytes(): label for x, label in zip(X, NAMES[Y], strict=True)}
    for split in (loaded.train, loaded.validation, loaded.test):
        for x, y in zip(split.images, split.labels, strict=True):
            assert labels.pop(x.tobytes()) == loaded.class_names[y]
    assert not labels


@pytest.mark.parametrize("file", ["{}.png", "{}_mask.png", ".{}", "scan {}.0", "{}.dat"])
def test_exact_paths_are_accepted_whatever_the_files_are_called(tmp_path, file):
    assert_right(data.load(frame := frame_of(tmp_path, file.format)))
    frame.to_csv(tmp_path / "labels.csv", index=False)
    assert_right(data.load(tmp_path / "labels.csv"))


def test_a_frames_groups_and_splits(tmp_path):
    frame = frame_of(tmp_path).assign(Split=SPLITS, group=np.arange(48) // 3)
    assert_right(loaded := data.load(frame.set_axis(np.arange(48)[::-1] // 2)))
    assert list(loaded.test.groups) == [str(i // 3) for i in range(39, 48)]


def test_arrays():
    assert_right(data.load((X, NAMES[Y])))
    assert_right(data.load((list(X), pd.Series(NAMES[Y]))))
    named = {"x_train": X[:40], "y_train": Y[:40], "x_test": X[40:], "y_test": Y[40:]}
    assert_right(loaded := data.load({**named, "class_names": NAMES}))
    assert (loaded.test.images == X[40:]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.rename(columns={"path": "where"}), "no column 'path'"),
        (lambda frame: frame.assign(label=frame["label"].mask(frame.index == 7)), "7 has no label"),
        (lambda frame: frame.assign(split="fold 1"), "must be train, validation or test"),
        (lambda frame: frame[:0], "a row for each sample"),
        (lambda frame: pd.concat([frame, frame[:1].assign(label="cat")]), "--multi-label"),
        (lambda frame: X, "must be a path, a DataFrame"),
        (lambda frame: (X, Y[1:]), "48 images but labels for 47"),
        (lambda frame: (X, np.where(np.arange(48) == 3, np.nan, Y)), "NaN|missing"),
    ],
)
def test_mistakes_are_named(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        data.load(change(frame_of(tmp_path)))


def test_the_lines_that_a_refusal_offers_load_the_folder(tmp_path, monkeypatch):
    pictures(tmp_path / "scans", lambda i: f"patient{i // 4}/{NAMES[Y[i]]}/{i}.png")
    with pytest.raises(ValueError, match="always accepted") as error:
        data.load(tmp_path / "scans")
    monkeypatch.chdir(tmp_path)
    lines = [line.strip() for line in str(error.value).splitlines()[-3:]]
    exec("\n".join(["import pandas, pathlib", *lines]), {})
    assert_right(data.load("labels.csv"))


@needs_tensorflow
def test_a_run_is_resumed_with_the_same_data(tmp_path):
    x, y = separable(90, (8, 7, 1), 3)
    arguments = {"model": linear, "recipe": training.Recipe(epochs=1, passes=1)}
    first = training.train(data.load((x, y)), tmp_path / "run", **arguments)
    again = training.train(data.load((x.copy(), y)), tmp_path / "run", resume=True, **arguments)
    assert again["test_metrics"] == first["test_metrics"]
    with pytest.raises(ValueError, match="other data"):
        training.train(data.load((255 - x, y)), tmp_path / "run", resume=True, **arguments)
