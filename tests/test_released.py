"""Programs and files of each release keep working. `tools/make_released.py` wrote the files."""

import csv
import dataclasses
import importlib
import json
import shutil

import keras
import layouts
import numpy as np
import pytest
import stored
import stored_0_2
from helpers import ROOT, assert_close, compute, needs_tensorflow, numpy

import keras_capsules as kc
from keras_capsules import data, training, tuning
from keras_capsules.data import _runs

FOLDER, SECOND = ROOT / "tests/released/0.1", ROOT / "tests/released/0.2"
RELEASES = {FOLDER: stored, SECOND: stored_0_2}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def rows(file):
    return list(csv.DictReader(file.read_text().splitlines()))


@each_release
def test_every_name_argument_default_and_option_is_still_there(release):
    before = json.loads((release / "surface.json").read_text())
    now = json.loads(json.dumps(stored.public_surface()))
    for name, methods in before["names"].items():
        module, _, member = name.rpartition(".")
        thing = getattr(importlib.import_module(module), member)
        for method, arguments in methods.items():
            found = now["names"][name][method]
            # Positional-only ones are those of a private base class's constructor.
            public = {k: v for k, v in arguments.items() if v[0] != "POSITIONAL_ONLY"}
            assert {k: found.get(k) for k in public} == public, (name, method)
            by_position = [
                [k for k, v in a.items() if v[0] == "POSITIONAL_OR_KEYWORD"]
                for a in (arguments, found)
            ]
            assert by_position[0] == by_position[1][: len(by_position[0])], (thing, method)
    for command, options in before["options"].items():
        assert set(options) <= set(now["options"][command])


@pytest.mark.filterwarnings("ignore:Layer 'gru.*does not support masking")
@pytest.mark.parametrize("name", [name for kept in RELEASES.values() for name in kept.MODELS])
def test_models_and_weights_files_give_the_same_answers(name):
    ((release, kept),) = (pair for pair in RELEASES.items() if name in pair[1].MODELS)
    x, expected = kept.inputs(name), dict(np.load(release / "models/outputs.npz"))
    loaded, rebuilt = (
        keras.saving.load_model(release / f"models/{name}.keras"),
        kept.MODELS[name](),
    )
    rebuilt.optimizer.build(rebuilt.trainable_variables)
    rebuilt.load_weights(release / f"models/{name}.weights.h5")
    for a, b in zip(*(m.weights + m.optimizer.variables for m in (loaded, rebuilt)), strict=True):
        np.testing.assert_array_equal(numpy(a), numpy(b))
    assert_close(compute(rebuilt, x), expected[name], 1e-4)
    if f"{name}_poses" in expected:
        assert_close(loaded.poses(x[:2]), expected[f"{name}_poses"], 1e-4)
        assert_close(loaded.couplings(x[:2]), expected[f"{name}_couplings"], 1e-4)

    logs = loaded.fit(x, stored.Y, shuffle=False, verbose=0).history
    wanted = {
        k.split("_log_")[1]: float(v) for k, v in expected.items() if k.startswith(f"{name}_log_")
    }
    assert {key: values[0] for key, values in logs.items()} == pytest.approx(wanted, rel=1e-3)
    assert_close(compute(loaded, x), expected[f"{name}_next"], 2e-3)


@pytest.mark.parametrize("name", stored_0_2.UNTRAINED)
def test_networks_that_are_built_otherwise_today_compute_what_they_did(name, tmp_path):
    folder = SECOND / "untrained-models"
    expected, rebuilt = np.load(folder / "outputs.npz")[name], stored_0_2.UNTRAINED[name]()
    rebuilt.predict(stored.X, verbose=0)  # its graph must follow the weights too
    rebuilt.load_weights(folder / f"{name}.weights.h5")
    rebuilt.save(tmp_path / "again.keras")
    loaded, again = map(
        keras.saving.load_model, (folder / f"{name}.keras", tmp_path / "again.keras")
    )
    copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(loaded))
    copy.set_weights(loaded.get_weights())
    assert np.ptp(expected) > 0.01
    for model in (rebuilt, loaded, again, copy):
        assert_close(model.predict(stored.X, verbose=0), expected, 1e-4)


@needs_tensorflow
@each_release
def test_a_stopped_run_goes_on_as_it_would_have(release, tmp_path, no_export):
    folder = shutil.copytree(release / "stopped-run", tmp_path / "run")
    training.train(data.load(release / "wide.npz"), folder, resume=True)
    histories = rows(folder / "history.csv"), rows(release / "stopped-run-history.csv")
    for row, wanted in zip(*histories, strict=True):
        assert {k: float(v) for k, v in row.items()} == pytest.approx(
            {k: float(v) for k, v in wanted.items()}, rel=1e-3
        )


@needs_tensorflow
@pytest.mark.parametrize(
    ("search", "source", "settings"),
    [
        (SECOND / "search", "wide.npz", {"arguments": stored_0_2.NO_DECODER, "monitor": "auc"}),
        (FOLDER / "matrix-search", "wide.npz", {"model": "matrix", "arguments": stored.MATRIX}),
        (
            FOLDER / "words-search",
            "data.npz",
            {"arguments": {**stored.WORDS, "attention": True, "leaky": True}},
        ),
    ],
)
def test_searches_give_the_same_best_setting(search, source, settings, tmp_path):
    folder = shutil.copytree(search, tmp_path / "search")
    (folder / "best/saved_model").mkdir()  # left out of the stored files for its size
    recipe = training.Recipe(**settings, epochs=1)
    best = tuning.search(data.load(search.parent / source), folder, recipe=recipe, max_trials=2)
    before = json.loads((search / "best.json").read_text())
    assert (best["trial"], best["hyperparameters"]) == (before["trial"], before["hyperparameters"])
    assert rows(folder / "trials.csv") == rows(search / "trials.csv")
    assert not (folder / "earlier-best").exists()


@needs_tensorflow
def test_stored_settings_mean_the_published_routing_and_new_ones_do_not(tmp_path, no_export):
    images, old = (
        data.load(FOLDER / "data.npz"),
        training.load_recipe(FOLDER / "words-search/best.json"),
    )
    again = shutil.copytree(FOLDER / "words-search/best", tmp_path / "again")
    written_anew = dataclasses.replace(old, defaults=None, epochs=2)  # as a program has it
    training.train(images, again, recipe=written_anew, resume=True)
    training.train(images, tmp_path / "old", recipe=old)
    training.train(images, tmp_path / "new", recipe=written_anew)
    found = [keras.saving.load_model(tmp_path / n / "model.keras") for n in ("again", "old", "new")]
    assert [model.sharpness for model in found] == [None, None, 1]
    for recipe, searched in ((old, False), (written_anew, True)):
        space = tuning.CapsuleHyperModel(images.image_shape, 3, recipe=recipe)._space
        assert ("sharpness" in space) == searched


@needs_tensorflow
def test_a_stored_word_for_a_switch_keeps_the_meaning_that_it_had(tmp_path):
    """Release 0.1 read `attention=no` as True."""
    folder = shutil.copytree(FOLDER / "words-search", tmp_path / "search")
    arguments = training.load_recipe(folder / "best.json").arguments
    model = keras.saving.load_model(folder / "best/model.keras")
    assert [arguments["attention"], arguments["leaky"], model.attention, model.leaky] == [True] * 4
    recipe = training.Recipe(arguments=stored.WORDS, epochs=1)
    with pytest.raises(ValueError, match=r'other settings.*"attention": true'):
        tuning.search(data.load(FOLDER / "data.npz"), folder, recipe=recipe, max_trials=2)


def test_a_study_opens_with_its_calibrated_models(tmp_path, cli, monkeypatch):
    folder, before = shutil.copytree(SECOND / "study", tmp_path / "study"), SECOND / "study"
    monkeypatch.chdir(SECOND)
    assert "+0.000" in cli("compare", folder, folder, "--output", tmp_path / "compared.png")
    model = kc.models.load_model(folder / "fold-1")
    scored = rows(before / "fold-1/predictions.csv")
    with np.load(SECOND / "wide.npz") as arrays:
        images = arrays["x"][[int(row["sample"].split(":")[1]) - 1 for row in scored]]
    wanted = [[float(value) for value in list(row.values())[-3:]] for row in scored]
    assert_close(model.probabilities(images), np.array(wanted), 1e-4)


READINGS, LATER_READINGS = (json.loads((f / "readings.json").read_text()) for f in RELEASES)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(dict(LATER_READINGS.items() - READINGS.items())))
def test_runs_of_the_second_release_find_their_data(name, tmp_path):
    found = _runs.reload(
        {"source": str(layouts.WRITERS[name](tmp_path).source)}, LATER_READINGS[name]
    )
    assert _runs.fingerprint(found) == LATER_READINGS[name]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", READINGS)
def test_stored_runs_find_their_data_as_it_was_read(name, tmp_path):
    """And a new run reads the same, unless that was wrong."""
    case = layouts.WRITERS[name](tmp_path)
    found = _runs.reload({"source": str(case.source)}, READINGS[name])
    assert _runs.fingerprint(found) == READINGS[name]
    assert (found.layout == "0.1") == (name in layouts.MISREAD)


@needs_tensorflow
def test_a_run_on_misread_data_goes_on(tmp_path, monkeypatch, cli, no_export):
    folder = shutil.copytree(FOLDER / "misread-run", tmp_path / "run")
    layouts.table_over_storage_folders(tmp_path / "lesions")
    monkeypatch.chdir(tmp_path)
    before = json.loads((folder / "results.json").read_text())
    assert f"{before['test_accuracy']:.2%}" in cli("evaluate", folder)
    assert "+0.000" in cli("compare", folder, folder)
    cli("train", "--resume", "--output-dir", folder, "--epochs", 2)
    after = json.loads((folder / "results.json").read_text())
    assert (after["epochs_run"], after["class_names"]) == (2, before["class_names"])
    assert after["fingerprint"] == before["fingerprint"]
