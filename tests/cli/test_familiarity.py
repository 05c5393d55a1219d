"""Runs fit familiarity, and the commands show it."""

import csv

import numpy as np
import pytest
from helpers import linear, save_npz, separable

import keras_capsules as kc

SHAPE = (12, 10, 1)
pytestmark = [pytest.mark.eager, pytest.mark.usefixtures("no_export")]


def train(folder, count, **settings):
    data = kc.data.load(save_npz(folder / "data.npz", count), validation_fraction=0.25)
    recipe = kc.training.Recipe(epochs=1, learning_rate=0.02, augment=(), **settings)
    model = linear if settings else linear(SHAPE, 3)
    kc.training.train(data, folder / "run", model=model, recipe=recipe)
    return model


@pytest.mark.parametrize("settings", [{}, {"seeds": 2}], ids=["run", "study"])
def test_predict_and_evaluate_show_unfamiliar_samples(settings, cli, tmp_path, capsys):
    model = train(tmp_path, 240, **settings)
    capsys.readouterr()
    x, y = separable(30, SHAPE, 3, seed=7)
    x[:15] = np.random.default_rng(0).integers(256, size=x[:15].shape)
    np.savez(tmp_path / "outside.npz", x=x, y=y, class_names=["ant", "bee", "=cow"])
    table = cli("predict", tmp_path / "run", tmp_path / "outside.npz", "--probabilities")
    rows = list(csv.DictReader(table.splitlines()))
    assert list(rows[0])[:6] == [
        "file",
        "class_name",
        "score",
        "probability",
        "familiarity",
        "unfamiliar",
    ]
    marks = [int(row["unfamiliar"]) for row in rows]
    assert marks == [float(row["familiarity"]) < 0.05 for row in rows]
    assert sum(marks[:15]) == 15
    assert sum(marks[15:]) < 4
    assert all(
        row["probability"] == row["probability_" + row["class_name"].lstrip("'")] for row in rows
    )
    assert f"Unfamiliar: {np.mean(marks):.1%}" in cli(
        "evaluate", tmp_path / "run", tmp_path / "outside.npz"
    )
    if not settings:
        np.testing.assert_allclose(
            model.familiarity(x), [float(row["familiarity"]) for row in rows], atol=1e-3
        )


def test_a_run_says_why_it_has_none(cli, tmp_path, capsys):
    train(tmp_path, 120)
    assert "gets no familiarity: it needs 40 validation samples, but has" in capsys.readouterr().out
    table = cli("predict", tmp_path / "run", tmp_path / "data.npz")
    assert table.startswith("file,class_name,score,probability\n")


def test_train_names_the_loader_when_it_gets_a_path(tmp_path):
    with pytest.raises(TypeError, match="must come from"):
        kc.training.train("my_photos", tmp_path)
