"""Programs and files of each release keep working. `tools/make_released.py` wrote the files."""

import csv
import dataclasses
import importlib
import inspect
import json
import re
import shutil

import keras
import layouts
import numpy as np
import pytest
import stored
import stored_0_2
import stored_0_3
import stored_0_4
from helpers import ROOT, assert_close, compute, needs_tensorflow, numpy

import keras_capsules as kc
from keras_capsules import data, training, tuning

FOLDER, SECOND, THIRD, FOURTH = (ROOT / f"tests/released/0.{n}" for n in (1, 2, 3, 4))
RELEASES = {FOLDER: stored, SECOND: stored_0_2, THIRD: stored_0_3, FOURTH: stored_0_4}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def rows(file):
    return list(csv.DictReader(file.read_text().splitlines()))


# They are shown as what a function returns, and nobody is told to build one.
NOT_BUILT_BY_USERS = ("keras_capsules.data.ImageData", "keras_capsules.data.Split")
# The changelog gives the upgrade step.
CHANGED_IN_0_3 = {("keras_capsules.training.Recipe", name) for name in ("defaults", "muon")}
DEFAULTS_CHANGED_IN_0_4 = {("compile", "muon"): stored.shown(None)}
MANUAL = "".join(page.read_text("utf-8") for page in (ROOT / "docs").rglob("*.md"))


def parameters(thing, method):
    """By name. A constructor also takes those of its base classes, through its keywords."""
    functions = [getattr(thing, method) if method else thing]
    if not method and inspect.isclass(thing):
        functions = [vars(c)["__init__"] for c in thing.__mro__[::-1] if "__init__" in vars(c)]
    found = {}
    for function in functions:
        own = inspect.signature(function).parameters
        found = {k: p for k, p in found.items() if k not in own} | dict(own)
    return found


@each_release
def test_the_documented_names_keep_their_arguments_and_defaults(release):
    """Those of the manual's table of public names, and the methods that the manual calls."""
    before, checked = json.loads((release / "surface.json").read_text()), 0
    changed = CHANGED_IN_0_3 if release in (FOLDER, SECOND) else ()
    for name, methods in before["names"].items():
        module, _, member = name.rpartition(".")
        assert f"`{member}`" in (ROOT / "docs/api.md").read_text("utf-8")
        thing = getattr(importlib.import_module(module), member)
        for method, arguments in methods.items():
            if not (
                re.search(rf"[.`]{method}[(`]", MANUAL)
                if method
                else name not in NOT_BUILT_BY_USERS
            ):
                continue
            found = parameters(thing, method)
            for argument, (kind, default) in arguments.items():
                default = DEFAULTS_CHANGED_IN_0_4.get((method, argument), default)
                if kind != "POSITIONAL_ONLY" and (name, argument) not in changed:
                    now = found[argument]
                    shown = None if now.default is now.empty else stored.shown(now.default)
                    assert (now.kind.name, shown) == (kind, default), (name, method, argument)
                    checked += 1
            then = [k for k, v in arguments.items() if v[0] == "POSITIONAL_OR_KEYWORD"]
            assert [k for k in found if k in then] == then, (name, method)
    assert checked > 200
    for command, options in before["options"].items():
        assert set(options) <= set(stored.options()[command])


@pytest.mark.filterwarnings("ignore:Layer 'gru.*does not support masking")
@pytest.mark.parametrize("name", [name for kept in RELEASES.values() for name in kept.MODELS])
@pytest.mark.eager
def test_models_and_weights_files_give_the_same_answers(name):
    ((release, kept),) = (pair for pair in RELEASES.items() if name in pair[1].MODELS)
    x, expected = kept.inputs(name), dict(np.load(release / "models/outputs.npz"))
    loaded, rebuilt = (
        keras.saving.load_model(release / f"models/{name}.keras"),
        kept.MODELS[name](),
    )
    rebuilt.optimizer.build(rebuilt.trainable_variables)
    rebuilt.load_weights(release / f"models/{name}.weights.h5")
    heads = [
        m.get_layer("class_capsules") if hasattr(m, "vote_scale") else None
        for m in (loaded, rebuilt)
    ]
    for a, b in zip(*(m.weights + m.optimizer.variables for m in (loaded, rebuilt)), strict=True):
        if a is not getattr(heads[0], "kernel", None):
            np.testing.assert_array_equal(numpy(a), numpy(b))
    if heads[0]:  # a new model may have another vote scale, for which its kernel makes up
        assert_close(*(numpy(head.kernel) * head.vote_scale for head in heads), 1e-6)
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
    assert_close(rebuilt.predict(stored.X, verbose=0), expected, 1e-4)
    for model in (loaded, again, copy):
        assert_close(compute(model, stored.X), expected, 1e-4)


@needs_tensorflow
@each_release
@pytest.mark.eager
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
        (FOURTH / "search", "wide.npz", {"arguments": stored_0_2.NO_DECODER}),
        (THIRD / "search", "wide.npz", {"arguments": stored_0_2.NO_DECODER}),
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
@pytest.mark.eager
def test_a_stored_run_keeps_the_defaults_that_it_had(tmp_path, no_export):
    """Release 0.1 had the published routing, without a sharpness."""
    images, stored_best = data.load(FOLDER / "data.npz"), FOLDER / "words-search/best.json"
    repeated = training.load_recipe(stored_best)
    assert repeated.model_defaults["sharpness"] is None
    assert ({**repeated.model_defaults, **repeated.arguments}["stem"], repeated.muon) == (
        "compact",
        False,
    )
    stated = json.loads(stored_best.read_text())["settings"]["arguments"].keys()
    arguments = {name: repeated.arguments[name] for name in stated}
    as_a_program_has_it = dataclasses.replace(
        repeated, arguments=arguments, model_defaults={}, epochs=2
    )
    new = training.complete_settings(*training.resolve_model(as_a_program_has_it), images)
    assert new.model_arguments["sharpness"] == 1

    folder = shutil.copytree(FOLDER / "words-search/best", tmp_path / "run")
    results = training.train(images, folder, recipe=as_a_program_has_it, resume=True)
    assert (results["epochs_run"], results["settings"]["model_defaults"]["sharpness"]) == (2, None)
    assert kc.models.load_model(folder).sharpness is None


@pytest.mark.parametrize("kind", ["signal", "image", "volume"])
@pytest.mark.parametrize("backbone", [None, "b"])
def test_the_second_releases_defaults_are_recovered(kind, backbone):
    """`defaults.json` holds what that release gave each of its models."""
    plan = json.loads((SECOND / "stopped-run/run.json").read_text())
    added_since = {
        "stm": {"loss": None, "l2_weight": 1e-4, "vote_scale": "linear"},
        "capsnet": {"vote_scale": "linear"},
        "cnn": {"average_over_places": False, "stem": "compact", "l2_weight": 1e-4},
    }
    for model, cases in json.loads((SECOND / "defaults.json").read_text()).items():
        settings = {**plan["settings"], "model": model, "backbone": backbone, "defaults": 2}
        found = training.Settings.stored_in({"settings": settings}, kind).model_defaults
        then = cases[f"{kind}{' with a backbone' * bool(backbone)}"]
        assert found == {**added_since.get(model, {}), **then}, model


def test_a_stored_word_for_a_switch_keeps_the_meaning_that_it_had():
    """Release 0.1 read `attention=no` as True."""
    arguments = training.load_recipe(FOLDER / "words-search/best.json").arguments
    model = keras.saving.load_model(FOLDER / "words-search/best/model.keras")
    assert [arguments["attention"], arguments["leaky"], model.attention, model.leaky] == [True] * 4


@pytest.mark.eager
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


READINGS, LATER_READINGS, THIRD_READINGS = (
    json.loads((folder / "readings.json").read_text()) for folder in (FOLDER, SECOND, THIRD)
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted({*READINGS, *LATER_READINGS, *THIRD_READINGS}))
def test_data_is_read_as_it_was_unless_that_was_wrong(name, tmp_path):
    source = layouts.WRITERS[name](tmp_path).source
    try:
        found = data.fingerprint(data.reload({"source": source, "copies": "ignored"}))
    except ValueError:
        found = None
    assert found == LATER_READINGS.get(name) == THIRD_READINGS.get(name)
    if name in READINGS:
        assert (found != READINGS[name]) == (name in layouts.MISREAD)


@pytest.mark.eager
def test_a_run_on_arrays_keeps_its_familiarity_and_its_calibration():
    model = kc.load_model(FOURTH / "familiar-run")
    for method, wanted in np.load(FOURTH / "familiar-run-answers.npz").items():
        assert np.ptp(wanted) > 0.1
        assert_close(getattr(model, method)(stored_0_4.QUERIES), wanted, 1e-3)


def test_a_stored_label_column_that_had_no_effect_is_dropped():
    plan = json.loads((SECOND / "stopped-run/run.json").read_text())
    arguments = {**plan["data"], "source": str(SECOND / "wide.npz"), "label_column": "dx"}
    assert (
        data.fingerprint(training.reload_run_data(plan, arguments, SECOND)) == plan["fingerprint"]
    )
    with pytest.raises(ValueError, match="no array 'dx'"):
        training.reload_run_data({**plan, "fingerprint": "of other data"}, arguments, SECOND)


@needs_tensorflow
def test_a_run_on_misread_data_opens_but_cannot_go_on(tmp_path, monkeypatch, cli):
    folder = shutil.copytree(FOLDER / "misread-run", tmp_path / "run")
    source = layouts.table_over_storage_folders(tmp_path / "lesions").source
    monkeypatch.chdir(tmp_path)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    results = json.loads((folder / "results.json").read_text())

    why = "release 0.1.*start a new run"
    assert re.search(why, cli("train", "--resume", "--output-dir", folder, "--epochs", 2, status=1))
    assert re.search(why, cli("evaluate", folder, status=1))
    with pytest.raises(ValueError, match=why):
        training.train(data.load(source, label_column="dx"), folder, resume=True)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before

    assert kc.models.load_model(folder).class_names == results["class_names"]
    cli("report", folder)
    page = (folder / "report.html").read_text("utf-8")
    assert all(x in page for x in (f"{results['test_accuracy']:.2%}", "Learning curves", "<img"))
    quantised = ["--quantization", "float16", "--data", "lesions", "--label-column", "dx"]
    assert "classes agree" in cli("export", folder, "small.tflite", *quantised)


@pytest.fixture
def patients(tmp_path, monkeypatch):
    """Release 0.2 stretched these images, and divided their patients and their copies."""
    monkeypatch.chdir(tmp_path)
    return stored_0_2.patients(tmp_path / "scans")


@needs_tensorflow
@pytest.mark.parametrize("by_command", [False, True])
@pytest.mark.eager
def test_a_run_on_stretched_images_keeps_its_splits_and_its_answers(
    patients, tmp_path, cli, no_export, by_command
):
    folder = shutil.copytree(SECOND / "patients-run", tmp_path / "run")
    before = {row["sample"]: row for row in rows(folder / "predictions.csv")}
    shown = cli("predict", folder, *(patients / name for name in before), "--probabilities")
    for row, wanted in zip(csv.DictReader(shown.splitlines()), before.values(), strict=True):
        assert float(row["probability_a"]) == pytest.approx(
            float(wanted["probability_a"]), abs=1e-4
        )
    content = {name: (patients / name).read_bytes() for name in map(str, _files_in(patients))}
    trained = {content[name] for name in content.keys() - before.keys()}
    new = {name for name in before if content[name] not in trained}
    assert 0 < len(new) < len(before)
    assert f"on {len(new)} test images" in cli("evaluate", folder)
    assert f"on {len(new)} images" in cli("evaluate", folder, shutil.copytree(patients, "moved"))

    if by_command:
        cli("train", "--resume", "--epochs", 2, "--output-dir", folder)
    else:
        recipe = dataclasses.replace(training.load_recipe(folder / "run.json"), epochs=2)
        training.train(data.load(patients), folder, recipe=recipe, resume=True)
    cli("train", "--resume", "--epochs", 3, "--output-dir", folder)
    assert len(rows(folder / "history.csv")) == 3
    listed = {row["name"]: row["split"] for row in rows(folder / "samples.csv")}
    assert {name for name, split in listed.items() if split == "test"} == new
    assert {name for name, split in listed.items() if split == "dropped"} == before.keys() - new
    assert kc.models.load_model(folder).reading is None


def _files_in(folder):
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*.png")]


@needs_tensorflow
@pytest.mark.eager
@pytest.mark.parametrize("release", [SECOND, FOURTH], ids=lambda folder: folder.name)
def test_a_study_goes_on_with_its_own_folds(release, patients, tmp_path, no_export):
    folder = shutil.copytree(release / "patients-study", tmp_path / "study")
    before = {row["sample"] for row in rows(folder / "fold-2/predictions.csv")}
    shutil.rmtree(folder / "fold-2")
    for name in ("results.json", "predictions.npz"):
        (folder / name).unlink()
    training.train(data.load(patients), folder, resume=True)
    listed = rows(folder / "fold-2/samples.csv")
    assert {row["name"] for row in listed if row["split"] in ("test", "dropped")} == before


@needs_tensorflow
@pytest.mark.eager
def test_a_study_of_seeds_keeps_its_thresholds_and_its_splits(patients, tmp_path, no_export):
    before = THIRD / "patients-study"
    folder = shutil.copytree(before, tmp_path / "study")
    results = json.loads((before / "seed-0/results.json").read_text())
    threshold = results["operating_point"]["threshold"]
    assert kc.models.load_model(folder / "seed-0").thresholds == (None, pytest.approx(threshold))
    recipe = dataclasses.replace(training.load_recipe(folder / "run.json"), seeds=3)
    found = training.train(data.load(patients), folder, recipe=recipe, resume=True)
    assert found["seeds"][0]["test_metrics"] == results["test_metrics"]
    assert rows(folder / "seed-2/samples.csv") == rows(before / "seed-0/samples.csv")


@pytest.mark.parametrize(("model", "rate"), [("stm", 5e-3), ("capsnet", 5e-3), ("cnn", 1e-2)])
def test_a_stored_run_with_muon_keeps_its_stem_its_rate_and_its_length(model, rate):
    plan = json.loads((SECOND / "stopped-run/run.json").read_text())
    fields = {**plan["settings"], "model": model, "arguments": {}, "muon": True, "epochs": 120}
    then, images = training.Settings.stored_in({"settings": fields}), data.load(SECOND / "wide.npz")
    in_a_program = training.Recipe(model=model, muon=True, batch_size=16)
    for recipe, resumed in (in_a_program, then), (training.Recipe(**then.as_recipe_fields()), None):
        now = training.complete_settings(*training.resolve_model(recipe), images, resumed)
        assert (now.model_arguments["stem"], now.peak_rate, now.epochs) == ("compact", rate, 120)


@needs_tensorflow
def test_a_stored_run_as_a_backbone_is_not_tested_on_its_training_data(patients, cli):
    options = ["--backbone", SECOND / "patients-run", "--output-dir", "new"]
    assert "has learned from" in cli("train", patients, *options, status=1)


def test_the_folds_that_a_stored_study_has_not_begun_are_its_own(patients):
    """`patients-fold.csv` is the second of three folds, as release 0.3 cut it with seed 0."""
    folder = THIRD / "patients-study"
    plan = json.loads((folder / "run.json").read_text())
    stored = training.reload_run_data(plan, {**plan["data"], "source": str(patients)}, folder)
    found = data.fold_of(stored, 2, 3, 0).samples
    wanted = [(row["name"], row["split"]) for row in rows(THIRD / "patients-fold.csv")]
    assert list(zip(found["name"], found["split"], strict=True)) == wanted
