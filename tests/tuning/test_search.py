"""Search spaces, and searches that are stopped, resumed or shared among workers."""

import csv
import gc
import json
import re
import runpy
import shutil
import sys

import keras_tuner
import numpy as np
import own_code
import pytest
from helpers import COMMAND, ROOT, TINY, finish, free_port, least_model, save_npz, separable, start

from keras_capsules import data, training, tuning
from keras_capsules.tuning import _engine, _search

RECIPE = training.Recipe(arguments=TINY, epochs=1)
PLAIN = f"{own_code.__file__}:build_plain"


def trials(folder):
    rows = csv.DictReader((folder / "trials.csv").read_text().splitlines())
    return sorted(rows, key=lambda row: int(row["trial"]))


def trained(output):
    return [int(number) for number in re.findall(r"Trial (\d+): validation", output)]


def tune(folder, count):
    """The arguments of a search whose trials are quick."""
    source = save_npz(folder / "data.npz")
    options = ["--epochs", 1, "--max-trials", count, "--space", "activation=softmax,sigmoid"]
    return ["tune", source, "--model", PLAIN, "--output-dir", folder / "search", *options]


def routed(input_shape, num_classes):
    """Its routing has a gradient of its own, which TensorFlow would keep with its graph."""
    return least_model(
        "vector", input_shape, num_classes, {"routing_iterations": 2}, l2_weight=0.01
    )


def live_graphs():
    gc.collect()
    return sum(type(thing).__name__ == "FuncGraph" for thing in gc.get_objects())


def declared(hypermodel):
    hypermodel.declare_hyperparameters(hp := keras_tuner.HyperParameters())
    return hp


@pytest.mark.parametrize(
    "cls", [tuning.CapsNetHyperModel, tuning.STMHyperModel, tuning.MatrixHyperModel]
)
def test_hyperparameters_set_the_arguments_of_their_names(cls):
    hypermodel = cls((20, 20, 1), 3)
    hp = declared(hypermodel)
    for seed in range(3):
        hp.values = {p.name: p.random_sample(seed * 50 + i) for i, p in enumerate(hp.space)}
        model = hypermodel.build(hp)
        config = {**model.get_config(), **model.loss.get_config(), **model.optimizer.get_config()}
        assert {name: config[name] or 0 for name in hp.values} == pytest.approx(hp.values)


def test_the_space_follows_the_input_and_the_user():
    def counts(shape, **options):
        return declared(tuning.STMHyperModel(shape, 10, **options)).space[0].values

    paper = training.Recipe(arguments={"stem": "paper", "reconstruction_weight": 0})
    assert counts((28, 28, 1)) == [0, 1, 2, 3, 5, 8, 12, 16]
    assert counts((2, 2, 1)) == [0, 1, 2, 3]
    assert 0 not in counts((224, 224, 3), recipe=paper)
    assert counts((28, 28, 1), space={"num_shared_matrices": [None, 4]}) == [0, 4]
    values = declared(
        tuning.STMHyperModel((8, 8, 1), 3, space={"absent_weight": (0.6, 0.8)})
    ).values
    assert (values["absent_weight"], values["num_shared_matrices"]) == (0.6, 5)
    for space, message in [
        ({"speed": 3}, "has no 'speed'"),
        ({"num_shared_matrices": [1, 99]}, "99 positions"),
        ({"negative_margin": (0.1, 0.8)}, "may exceed"),
        ({"routing_iterations": 1.5}, "whole number"),
    ]:
        with pytest.raises(ValueError, match=message):
            tuning.STMHyperModel((8, 8, 1), 3, space=space)


@pytest.mark.slow
@pytest.mark.eager
def test_a_killed_search_resumes_and_its_best_setting_repeats(tmp_path, cli, no_export):
    process = start(*COMMAND, *tune(tmp_path, 7))
    assert any(line.startswith("Trial 2") for line in process.stdout)
    process.kill()
    process.communicate()
    folder = tmp_path / "search"
    stored = json.loads((folder / "oracle.json").read_text())["trials"]
    finished = {int(t["trial_id"]): t["score"] for t in stored if t["status"] == "COMPLETED"}
    assert {0, 1} <= set(finished)

    assert sorted([*finished, *trained(cli(*tune(tmp_path, 7)))]) == list(range(7))
    rows, best = trials(folder), json.loads((folder / "best.json").read_text())
    assert (rows[0]["activation"], rows[0]["learning_rate"]) == ("softmax", "0.001")  # the defaults
    assert best["val_accuracy"] == max(float(row["val_accuracy"]) for row in rows)
    assert (folder / "trials.png").read_bytes().startswith(b"\x89PNG")
    cli(
        "train",
        "--recipe",
        folder / "best.json",
        "--import",
        own_code.__file__,
        "--output-dir",
        tmp_path / "again",
    )
    first, again = (
        json.loads((f / "results.json").read_text()) for f in (folder / "best", tmp_path / "again")
    )
    assert first["settings"] == again["settings"]
    assert first["validation_accuracy"] == again["validation_accuracy"] == best["val_accuracy"]


# Each worker begins its first trial only when the other has one too, however late that starts.
TOGETHER = """
import os, pathlib, sys, time, types
from keras_tuner.src.distribute import oracle_chief
from _keras_capsules_cli import main
from keras_capsules.tuning import _engine
arrivals, fit = pathlib.Path(sys.argv[1]), _engine.Tuner._fit
def together(*arguments):
    (arrivals / os.environ["KERASTUNER_TUNER_ID"]).touch()
    while len(list(arrivals.iterdir())) < 2:
        time.sleep(0.05)
    return fit(*arguments)
_engine.Tuner._fit = together
oracle_chief.time = types.SimpleNamespace(sleep=lambda seconds: time.sleep(1))  # in place of 20
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.slow
def test_a_chief_with_two_workers(tmp_path):
    address = {"KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": str(free_port())}
    (arrivals := tmp_path / "arrivals").mkdir()
    arguments = [sys.executable, "-c", TOGETHER, arrivals, *tune(tmp_path, 6)]
    chief, *workers = finish(
        *(
            start(*arguments, env={**address, "KERASTUNER_TUNER_ID": name})
            for name in ("chief", "a", "b")
        )
    )
    assert not trained(chief)
    assert all(map(trained, workers))
    assert sorted(trained("".join(workers))) == list(range(6))
    assert [row["status"] for row in trials(tmp_path / "search")] == ["completed"] * 6
    assert (tmp_path / "search/best/results.json").is_file()


@pytest.mark.slow
def test_a_diverged_trial_fails_and_other_searches_are_refused(tmp_path, monkeypatch):
    images, folder = data.load(save_npz(tmp_path / "data.npz")), tmp_path / "search"
    options = {
        "model": routed,
        "recipe": training.Recipe(epochs=1, augment=[]),  # whose one graph is kept on purpose
        "algorithm": "random",
        "space": {"learning_rate": [0.01, 1e30, 0.02]},
    }
    assert images._fingerprint
    images.test = None  # a trial that looked at it would fail
    monkeypatch.setattr(_search, "_retrain", lambda *args, **kwargs: None)
    graphs = live_graphs()
    tuning.search(images, folder, max_trials=3, verbose=False, **options)
    assert live_graphs() <= graphs
    outcomes = {float(row["learning_rate"]): row["status"] for row in trials(folder)}
    assert outcomes == {0.01: "completed", 1e30: "failed", 0.02: "completed"}

    before = {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
    with pytest.raises(ValueError, match="other data"):
        tuning.search(data.load(save_npz(tmp_path / "other.npz", seed=1)), folder, **options)
    with pytest.raises(ValueError, match="other space"):
        tuning.search(images, folder, **{**options, "space": {"learning_rate": [0.01, 0.02]}})
    assert before == {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.slow
@pytest.mark.eager
def test_hyperband_promotes_trials_to_more_epochs(tmp_path, monkeypatch):
    monkeypatch.setattr(_search, "_retrain", lambda *args, **kwargs: None)
    recipe = training.Recipe(model="capsnet", arguments={**TINY, "routing_iterations": 1}, epochs=3)
    images = data.load(save_npz(tmp_path / "data.npz", count=40))
    tuning.search(images, tmp_path / "search", recipe=recipe, algorithm="hyperband", max_trials=5)
    rows = trials(tmp_path / "search")
    assert [row["epochs"] for row in rows] == ["3", "1", "1", "1", "3"]
    assert rows[4]["absent_weight"] in {row["absent_weight"] for row in rows[1:4]}


@pytest.mark.slow
@pytest.mark.eager
def test_a_search_from_release_0_1_resumes(tmp_path, capsys, no_export):
    released = ROOT / "tests/released/0.1"
    folder = shutil.copytree(released / "search", tmp_path / "search")
    images = data.load(released / "data.npz")
    tuning.search(images, folder, recipe=RECIPE, max_trials=2)
    assert not (folder / "earlier-best").exists()  # settings added since are no change
    tuning.search(images, folder, recipe=RECIPE, max_trials=3)
    assert trained(capsys.readouterr().out) == [2]
    assert trials(folder)[:2] == trials(released / "search")


@pytest.mark.parametrize("kind", ["stm", "matrix"])
@pytest.mark.slow
@pytest.mark.eager
def test_the_scripts(kind, tmp_path, monkeypatch, no_export):
    source, folder = (
        save_npz(tmp_path / "data.npz", count=60, shape=(17, 17, 1)),
        tmp_path / "search",
    )
    options = [
        "--data",
        source,
        "--epochs",
        1,
        "--limit",
        9,
        "--max-trials",
        2,
        "--output-dir",
        folder,
    ]
    monkeypatch.setattr(sys, "argv", ["", *map(str, options)])
    runpy.run_path(str(ROOT / f"tuning/search_{kind}.py"), run_name="__main__")
    best, rows = json.loads((folder / "best.json").read_text()), trials(folder)
    assert (best["settings"]["model"], best["settings"]["epochs"]) == (kind, 1)
    assert best["data"]["limit"] == 9
    assert [row["status"] for row in rows] == ["completed"] * 2
    rates = [float(row["learning_rate"]) for row in rows]
    assert rates[0] == {"stm": 0.0125, "matrix": 0.03}[kind] != rates[1]
    scores = [float(row["val_accuracy"]) for row in rows]
    assert (best["default_val_accuracy"], best["val_accuracy"]) == (scores[0], max(scores))
    results = json.loads((folder / "best/results.json").read_text())
    assert results["settings"]["learning_rate"] == rates[scores.index(max(scores))]
    assert results["validation_accuracy"] == best["val_accuracy"]
    defaults = {"num_shared_matrices": "5", "absent_weight": "0.5", "positive_margin": "0.9"}
    assert kind == "matrix" or defaults.items() <= rows[0].items()


def test_a_builders_arguments_can_be_searched():
    space = {"width": (2, 200), "decode": [False, True], "absent_weight": [0.2, 0.4]}
    hypermodel = tuning.CapsuleHyperModel((12, 10, 1), 3, model=own_code.build, space=space)
    hp = declared(hypermodel)
    assert hp.values == {"width": 6, "decode": "true", "absent_weight": 0.4, "learning_rate": 0.005}
    hp.values.update(width=9, decode="false", absent_weight=0.2)
    model = hypermodel.build(hp)
    assert (model.encoder.layers[0].filters, model.decoder) == (9, None)
    assert model.loss.absent_weight == 0.2


@pytest.mark.eager
def test_each_trial_trains_a_copy_of_a_given_model(tmp_path, no_export):
    images, folder = data.load(separable(120, (12, 10, 1), 3)), tmp_path / "search"
    model, recipe = own_code.build_plain((12, 10, 1), 3), training.Recipe(epochs=1, batch_size=8)
    before, space = model.get_weights(), {"learning_rate": [1e-9, 0.05]}
    best = tuning.search(
        images, folder, model=model, recipe=recipe, space=space, algorithm="random"
    )
    untrained = np.mean(
        model.predict(images.validation.images).argmax(1) == images.validation.labels
    )
    assert best["default_val_accuracy"] == pytest.approx(untrained, abs=1e-5)
    assert best["val_accuracy"] > untrained
    np.testing.assert_equal(model.get_weights(), before)
    other = own_code.build((12, 10, 1), 3)
    with pytest.raises(ValueError, match="another network"):
        tuning.search(images, folder, model=other, recipe=recipe, space=space, algorithm="random")


def test_a_builder_that_reuses_its_layers_is_refused(tmp_path):
    images, model = data.load(save_npz(tmp_path / "data.npz")), own_code.build_plain((12, 10, 1), 3)
    with pytest.raises(ValueError, match="same trainable layers"):
        tuning.search(images, tmp_path / "search", model=lambda shape, classes: model)
    assert not (tmp_path / "search").exists()


@pytest.mark.eager
def test_a_trial_that_ran_out_of_memory_is_tried_again(tmp_path, monkeypatch, capsys):
    import tensorflow as tf

    monkeypatch.setattr(_search, "_retrain", lambda *args, **kwargs: None)
    images, folder = data.load(save_npz(tmp_path / "data.npz")), tmp_path / "search"
    options = {"model": own_code.build_plain, "recipe": training.Recipe(epochs=1), "max_trials": 2}
    fit = _engine.Tuner._fit

    def out_of_memory(self, trial):
        with pytest.raises(FileExistsError, match="in use"):
            tuning.search(images, folder, **options)
        if int(trial.trial_id) == 1:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")
        return fit(self, trial)

    with monkeypatch.context() as patch:
        patch.setattr(_engine.Tuner, "_fit", out_of_memory)
        with pytest.warns(RuntimeWarning, match="1 trial.* out of memory"):
            tuning.search(images, folder, **options)
    before = trials(folder)
    assert [row["status"] for row in before] == ["completed", "failed"]
    assert "Trial 1: out of memory" in capsys.readouterr().out

    tuning.search(images, folder, **options)
    assert trained(capsys.readouterr().out) == [1]
    assert [(row["status"], row["learning_rate"]) for row in trials(folder)] == [
        ("completed", row["learning_rate"]) for row in before
    ]


@pytest.mark.parametrize("algorithm", ["bayesian", "random"])
def test_no_setting_is_tried_twice_and_a_small_space_runs_out(algorithm, tmp_path, monkeypatch):
    def scored(tuner, trial):
        settings = tuner._space.settings_at(trial.hyperparameters.values)
        score = settings.arguments["routing_iterations"] / 10 + settings.learning_rate
        return training.Progress(history=[{"val_accuracy": score, "loss": 0, "val_loss": 0}])

    monkeypatch.setattr(_engine.Tuner, "_fit", scored)
    monkeypatch.setattr(_search, "_retrain", lambda *args, **kwargs: None)
    names = tuning.STMHyperModel((12, 10, 1), 3, recipe=RECIPE)._space.parameters
    fixed = {name: parameter.allowed[0] for name, parameter in names.items()}
    space = {**fixed, "routing_iterations": [1, 2, 3, 4, 5], "learning_rate": [0.001, 0.01]}
    images = data.load(save_npz(tmp_path / "data.npz"))
    options = {"recipe": RECIPE, "space": space, "algorithm": algorithm, "verbose": False}
    tuning.search(images, tmp_path / "search", max_trials=12, **options)
    tried = [
        (row["routing_iterations"], row["learning_rate"]) for row in trials(tmp_path / "search")
    ]
    assert len(tried) == len(set(tried)) == 10
