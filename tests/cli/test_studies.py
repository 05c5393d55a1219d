"""A study over folds and seeds with a threshold, and what the commands make of it."""

import io
import json
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import needs_tensorflow, save_npz
from PIL import Image
from sklearn import metrics

import keras_capsules as kc
from keras_capsules import training
from keras_capsules.cli import _compare
from keras_capsules.export import load_predictor
from keras_capsules.training import Recipe, _callbacks, _defaults, _scoring

NAMES = ["normal", "病变<b>"]
RECIPE = {"epochs": 1, "passes": 4, "batch_size": 16, "learning_rate": 0.03, "augment": ()}


def linear(input_shape, num_classes):
    stack = [keras.layers.Rescaling(1 / 64, -2), keras.layers.Flatten()]
    last = keras.layers.Dense(num_classes, "softmax")
    return keras.Sequential([keras.Input(input_shape), *stack, last])


def save_scans(folder, patients, seed):
    """Three each, with a faint sign of the class."""
    rng, rows = np.random.default_rng(seed), ["file,diagnosis,patient"]
    folder.mkdir()
    for patient in patients:
        tissue = rng.normal(128, 20, (5, 4))
        tissue[1, 2] += 50 * (patient % 2)
        for name in (f"{patient}-{visit}.png" for visit in range(3)):
            scan = (tissue + rng.normal(0, 20, (5, 4))).clip(0, 255).astype("uint8")
            Image.fromarray(scan).save(folder / name)
            rows.append(f"{name},{NAMES[patient % 2]},P{patient}")
    (folder / "labels.csv").write_text("\n".join(rows), "utf-8")
    return folder


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("study")
    data = kc.data.load(save_scans(home / "scans", range(40), 0), validation_fraction=0.25)
    save_scans(home / "outside", range(100, 112), 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_scoring, "export", lambda *args: None)
        recipe = Recipe(folds=2, seeds=2, seed=3, sensitivity=0.9, **RECIPE)
        training.train(data, home / "study", model=linear, recipe=recipe, verbose=False)
    return home


def results_in(folder):
    return json.loads((folder / "results.json").read_text("utf-8"))


def table(file):
    file = io.StringIO(file) if isinstance(file, str) else file / "predictions.csv"
    return pd.read_csv(file, float_precision="round_trip")


POSITIVE = f"probability_{NAMES[1]}"


def test_seeds_share_their_folds_and_are_summed_up(home, cli):
    results, seeds = results_in(home / "study"), [home / f"study/seed-{k}" for k in (3, 4)]
    for fold in ("fold-1", "fold-2"):
        assert len({(seed / fold / "samples.csv").read_bytes() for seed in seeds}) == 1
    first, second = tables = [table(seed) for seed in seeds]
    assert not np.allclose(first[POSITIVE], second[POSITIVE])
    assert [x["seed"] for x in results["seeds"]] == [3, 4]
    each = [x["test_metrics"]["auc"] for x in results["seeds"]]
    assert results["test_metrics"]["auc"] == pytest.approx(np.mean(each))
    assert results["test_spread"]["auc"] == pytest.approx(np.std(each, ddof=1))
    pairs = [(x["label"], x["predicted"]) for x in tables]
    assert results["confusion_matrix"] == sum(metrics.confusion_matrix(*x) for x in pairs).tolist()
    sensitivity = np.mean([metrics.recall_score(*x, pos_label=NAMES[1]) for x in pairs])
    assert results["operating_point"]["sensitivity"] == pytest.approx(sensitivity)

    first_seed = results["seeds"][0]
    limits = [fold["operating_point"]["threshold"] for fold in first_seed["folds"]]
    assert (
        (first[POSITIVE] > np.take(limits, first["fold"] - 1)) == (first["predicted"] == NAMES[1])
    ).all()
    patients = first.groupby("group").agg({POSITIVE: "mean", "label": "first", "fold": "first"})
    predicted = patients[POSITIVE] > np.take(limits, patients["fold"] - 1)
    assert first_seed["group_metrics"]["accuracy"] == pytest.approx(
        np.mean(predicted == (patients["label"] == NAMES[1]))
    )
    shown = cli("evaluate", home / "study")
    assert all(words in shown for words in ("mean of 2 seeds", "each of 40 groups", "threshold"))


def test_the_threshold_reaches_the_sensitivity_on_validation_data(home, cli):
    run = home / "study/seed-3/fold-1"
    record = pd.read_csv(run / "samples.csv").query("split == 'validation' and label != 'normal'")
    predicted = table(cli("predict", run, *(home / "scans" / name for name in record["name"])))
    assert (predicted["class_name"] == NAMES[1]).mean() >= 0.9


@needs_tensorflow
@pytest.mark.slow
def test_every_export_uses_the_threshold(home, cli, tmp_path):
    model = kc.models.load_model(home / "study/seed-3/fold-1")
    images = kc.data.load(home / "outside").train.images.astype("float32")
    p = model.probabilities(images)[:, 1]
    model.thresholds = None, float(np.sort(p)[3:5].mean())
    expected = p > model.thresholds[1]
    assert (expected != (p > 0.5)).any()
    writers = {"m": kc.export_saved_model, "m.tflite": kc.export_tflite, "m.onnx": kc.export_onnx}
    for name, write in writers.items():
        write(model, tmp_path / name)
        exported = load_predictor(tmp_path / name)
        assert np.array_equal(
            exported.outputs(images)["predicted"], np.eye(2)[expected.astype(int)]
        )
        assert exported.thresholds == tuple(model.thresholds)
    assert np.array_equal(load_predictor(tmp_path / "m").run(images)["class_id"], expected)
    cli("evaluate", tmp_path / "m.onnx", home / "outside", "--output-dir", tmp_path / "e")
    assert results_in(tmp_path / "e")["operating_point"]["threshold"] == model.thresholds[1]
    assert "accuracy" in cli("compare", tmp_path / "e", "--output", tmp_path / "c.png")


def test_a_studys_own_samples_get_only_the_models_that_have_not_seen_them(home, cli, tmp_path):
    renamed = shutil.copy(home / "scans/7-1.png", tmp_path / "new.png")
    files = [*sorted((home / "scans").glob("*.png")), renamed, home / "outside/100-0.png"]
    probabilities = table(cli("predict", home / "study", *files, "--probabilities"))
    assert probabilities["models"].tolist() == [2] * 121 + [4]
    stored = pd.concat(table(home / f"study/seed-{k}") for k in (3, 4))
    expected = stored.groupby("sample")[POSITIVE].mean()
    names = [file.name for file in files[:120]] + ["7-1.png"]
    np.testing.assert_allclose(probabilities[POSITIVE][:121], expected[names], atol=1e-4)

    for fold in ("fold-1", "fold-2"):  # a study whose models have all seen the same
        shutil.copytree(home / "study/seed-3/fold-1", tmp_path / "s" / fold)
    for name in ("run.json", "results.json", "samples.csv"):
        shutil.copy(home / "study/seed-3" / name, tmp_path / "s")
    tested = (tmp_path / "s/fold-1/samples.csv").read_text().count(",test,")
    with pytest.warns(UserWarning, match="got no answer"):
        some = table(cli("predict", tmp_path / "s", *files[:120], "--debug"))
    assert some["class_name"].isna().sum() == (some["models"] == 0).sum() == 120 - tested


@pytest.mark.slow
def test_an_outside_set_gets_results_a_report_and_a_comparison(home, cli, tmp_path):
    mixed, out = shutil.copytree(home / "outside", tmp_path / "mixed"), tmp_path / "a_b&c"
    shutil.copy(home / "scans/7-1.png", mixed)
    with (mixed / "labels.csv").open("a", encoding="utf-8") as rows:
        rows.write(f"\n7-1.png,{NAMES[1]},P7")
    assert "1 got only the models" in cli("evaluate", home / "study", mixed, "--output-dir", out)
    predictions, results = table(out).set_index("sample"), results_in(out)
    runs, file = sorted((home / "study").glob("seed-*/fold-*")), mixed / "103-2.png"
    each = [table(cli("predict", run, file, "--probabilities"))[POSITIVE][0] for run in runs]
    assert predictions[POSITIVE]["103-2.png"] == pytest.approx(np.mean(each), abs=1e-4)
    truth = predictions["label"] == NAMES[1]
    assert results["test_metrics"]["auc"] == pytest.approx(
        metrics.roc_auc_score(truth, predictions[POSITIVE])
    )
    assert (
        results["confusion_matrix"]
        == metrics.confusion_matrix(predictions["label"], predictions["predicted"]).tolist()
    )
    assert {"group_metrics", "operating_point", "test_intervals"} <= results.keys()
    page = (out / "report.html").read_text("utf-8")
    assert all(
        words in page for words in ("mean of the 4 models", "Saliency maps", "病变&lt;b&gt;")
    )
    assert "<b>" not in page
    assert str(out / "report.html") in cli("report", out)

    assert "--overwrite" in cli("evaluate", runs[0], mixed, "--output-dir", out, status=1)
    over_a_run = ["--output-dir", runs[1], "--overwrite"]
    assert "holds no evaluation" in cli("evaluate", runs[0], mixed, *over_a_run, status=1)
    cli("evaluate", home / "study/seed-3", mixed, "--output-dir", tmp_path / "one")
    options = ["--output", tmp_path / "c.png", "--overwrite", "--table"]
    for ending in ("csv", "md", "tex"):
        cli("compare", out, tmp_path / "one", *options, tmp_path / f"t.{ending}")
    written = pd.read_csv(tmp_path / "t.csv")
    assert written["auc"][0] == pytest.approx(results["test_metrics"]["auc"])
    assert written["accuracy_difference"][1] == pytest.approx(written["accuracy"].diff()[1])
    assert all(r"a\_b\&c" in (tmp_path / name).read_text() for name in ("t.md", "t.tex"))
    assert "must name a .csv or .md or .tex" in cli("compare", out, "--table", "t.xls", status=1)


def test_the_report_of_a_study_says_how_it_was_made(home, cli):
    cli("report", home / "study")
    page = (home / "study/report.html").read_text("utf-8")
    sizes = pd.read_csv(home / "study/seed-3/fold-1/samples.csv")["split"].value_counts()
    for words in (
        "120 images from 40 groups in 2 classes",
        f"in 2 folds. The first fold had {sizes['train']} samples for training, "
        f"{sizes['validation']} for validation and {sizes['test']} for testing",
        "The loss was the sparse categorical crossentropy",
        "at a peak learning rate of 0.03",
        "sensitivity of at least 0.9",
        "seeds 3 to 4",
        "resamples of the groups",
    ):
        assert words in page
    mistakes = page.partition("Worst mistakes")[2].partition("Saliency maps")[0]
    patients = [cell.split("-")[0] for cell in mistakes.split("<td>") if ".png<" in cell]
    assert len(patients) == len(set(patients)) > 5


def test_explain_writes_a_map_for_each_sample(home, cli, tmp_path):
    run, files = home / "study/seed-3/fold-1", [home / f"outside/10{k}-0.png" for k in (1, 3)]
    options = [*files, "--output-dir", tmp_path / "maps"]
    cli("explain", run, *options, "--class", NAMES[1])
    index, model = pd.read_csv(tmp_path / "maps/maps.csv"), kc.models.load_model(run)
    images = np.stack([kc.data.read_image(file, model) for file in files])
    maps = [np.load(tmp_path / "maps" / name) for name in index["values"]]
    np.testing.assert_allclose(maps, kc.evaluation.saliency(model, images, [1, 1]), atol=1e-4)
    assert Image.open(tmp_path / "maps" / index["picture"][0]).width > 100
    assert "--overwrite" in cli("explain", run, *options, status=1)
    (tmp_path / "maps/mine.png").touch()
    assert "no class 'x'" in cli("explain", run, *options, "--overwrite", "--class", "x", status=1)
    cli("explain", home / "study/seed-3", *options[1:], "--overwrite")
    left = {file.name for file in (tmp_path / "maps").iterdir()}
    assert left == {"maps.csv", "mine.png", "0001-103-0.png", "0001-103-0.npy"}


@pytest.mark.eager
def test_seeds_resume_grow_and_are_overwritten(tmp_path, monkeypatch, no_export):
    data, run = kc.data.load(save_npz(tmp_path / "d.npz", 40)), tmp_path / "run"
    saves, save = [], _callbacks.Checkpointer._save

    def train(seeds, **options):
        recipe = Recipe(seeds=seeds, epochs=1, batch_size=32, augment=())
        return training.train(data, run, model=linear, recipe=recipe, verbose=False, **options)

    monkeypatch.setattr(_callbacks.Checkpointer, "_save", lambda x: saves.append(save(x)))
    two = train(2)
    assert train(3, resume=True)["seeds"][:2] == two["seeds"]
    assert len(saves) == 3
    with pytest.raises(ValueError, match="seeds=3, not 2"):
        train(2, resume=True)
    assert "seeds" not in train(1, overwrite=True)
    assert not list(run.glob("seed-*"))
    with pytest.raises(ValueError, match="same weights"):
        training.train(data, run, model=linear((12, 10, 1), 3), recipe=Recipe(seeds=2))


def test_the_positive_class_is_never_guessed(tmp_path):
    data = kc.data.load(save_npz(tmp_path / "d.npz", 40, classes=2))

    def positive(*names, **chosen):
        data.class_names = list(names)
        return _defaults.positive_class(Recipe(sensitivity=0.9, **chosen), data)

    for names in (("0", "1"), ("Normal", "abnormal"), ("no_tumor", "glioma"), ("benign", "nodule")):
        assert positive(*names) == positive(*names[::-1]) == names[1]
    assert positive("0", "1", positive_class="0") == "0"
    for names, chosen in ((("cat", "dog"), None), (("benign", "normal"), None), (("0", "1"), "2")):
        with pytest.raises(ValueError, match="--positive-class"):
            positive(*names, positive_class=chosen)
    with pytest.raises(ValueError, match="there are 3 classes"):
        positive("a", "b", "c")
    with pytest.raises(ValueError, match="sensitivity"):
        Recipe(sensitivity=90)
    unvalidated = kc.data.load(tmp_path / "d.npz", validation_fraction=0)
    recipe = Recipe(sensitivity=0.9, positive_class="bee")
    with pytest.raises(ValueError, match="No validation sample is 'bee'"):
        training.train(unvalidated, tmp_path / "run", recipe=recipe)
    assert not (tmp_path / "run").exists()


def test_text_stays_text_in_tables():
    rows = [["run"], ["[a]\\input{x}--50%\n|<i>$_"]]
    latex = r"{[}a{]}\textbackslash{}input\{x\}-{}-50\% \textbar{}\textless{}i\textgreater{}\$\_ \\"
    assert latex in _compare._latex(rows, "a\n\\b").splitlines()
    assert _compare._latex(rows, "a\n\\b").startswith("% a \\b\n")
    assert r"| \[a\]\\input{x}--50% \|\<i\>\$\_ |" in _compare._markdown(rows, "")
