import base64
import csv
import json
import re
import runpy
import shutil
import sys
import time
from xml.etree import ElementTree

import keras
import numpy as np
import pytest
from formats import serve_downloads, write_smallnorb, write_svhn
from helpers import COMMAND, ROOT, TINY_OPTIONS, run, save_npz, separable, start
from PIL import Image

NAMES = ["=1+1", "bee, <b>big", "猫"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder of photos, and a run trained on it."""
    root = tmp_path_factory.mktemp("project")
    for i, (image, k) in enumerate(zip(*separable(90, (12, 10, 3), 3), strict=True)):
        (root / "photos" / NAMES[k]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / "photos" / NAMES[k] / f"{i}.png")
    result = run(
        *COMMAND,
        "train",
        "photos",
        "--epochs",
        5,
        "--passes",
        3,
        "--batch-size",
        16,
        *TINY_OPTIONS,
        cwd=root,
    )
    assert result.stderr == ""
    assert "Device: " in result.stdout
    return root / "photos", root / "runs/photos-stm"


def test_help_loads_no_heavy_library():
    imports = run(sys.executable, "-X", "importtime", *COMMAND[1:], "train", "--help").stderr
    assert not {"keras", "tensorflow", "numpy"} & {
        line.split("|")[-1].strip() for line in imports.splitlines()
    }


@pytest.mark.slow
def test_every_form_of_a_model_predicts_and_evaluates_alike(project, cli):
    photos, folder = project
    assert "agree" in cli("export", folder, folder / "model.tflite")
    assert "against" in cli("export", folder, folder / "int8.tflite", "--quantization", "int8")
    assert "within" in cli("export", folder, folder / "model.onnx")
    results = json.loads((folder / "results.json").read_text())
    assert "on 9 validation images" in cli("evaluate", folder, "--split", "validation")
    scores = []
    for name in ("", "model.keras", "saved_model", "model.tflite", "model.onnx"):
        shown = cli("evaluate", folder / name, photos)
        assert shown.startswith(f"Accuracy: {results['test_accuracy']:.2%} on 9 test images\n")
        assert re.search(
            rf"calibration error +{results['test_metrics']['calibration_error']:.3f}", shown
        )
        table = cli("predict", folder / name, photos, "--scores", "--probabilities")
        rows = list(csv.DictReader(table.splitlines()))
        assert sum(float(rows[0][f"probability_{k}"]) for k in NAMES) == pytest.approx(1, abs=2e-4)
        assert [row["class_name"] for row in rows] == ["'=1+1"] * 30 + [NAMES[1]] * 30 + [
            NAMES[2]
        ] * 30
        scores.append([[float(row["猫"]), float(row["probability_猫"])] for row in rows])
    assert np.ptp(scores, axis=0).max() <= 2e-4


@pytest.mark.slow
def test_other_data_is_resized_and_matched_by_class_name(project, cli, tmp_path):
    x, y = separable(30, (24, 20, 3), 3)
    np.savez(tmp_path / "more.npz", x=x, y=2 - y, class_names=NAMES[::-1])
    assert "100.00% on 30 images" in cli("evaluate", project[1], tmp_path / "more.npz")
    refused = cli("evaluate", project[1], tmp_path / "more.npz", "--split", "validation", status=1)
    assert "no validation split of its own" in refused


@pytest.mark.slow
def test_the_report_is_one_page_in_which_names_stay_text(project, cli, tmp_path, with_blobs):
    folder = shutil.copytree(project[1], tmp_path / "<i>run")
    cli("report", folder)
    page = (folder / "report.html").read_text("utf-8")
    assert "&lt;i&gt;run" in page
    assert "<i>" not in page
    sources = re.findall(r'(?:src|href)="(.*?)"', page)
    assert len(sources) == 11
    assert re.search(r"<td>bee, &lt;b&gt;big</td>\s*<td>3</td>", page)
    assert "stem=whitened" in page
    assert "learning_rate=0.0125" in page
    pictures = [base64.b64decode(s.removeprefix("data:image/svg+xml;base64,")) for s in sources]
    assert set(NAMES) <= set(ElementTree.fromstring(pictures[3]).itertext())

    assert "--overwrite" in cli("report", folder, status=1)
    assert "not a run folder" in cli("report", tmp_path, status=1)
    other = save_npz(tmp_path / "other.npz")
    assert "is other data" in cli("report", folder, "--overwrite", "--data", other, status=1)
    assert (folder / "report.html").read_text("utf-8") == page


@pytest.mark.slow
def test_mistakes_give_a_message(project, cli, tmp_path):
    photos, folder = project
    for name in ("bad.png", "bad.keras", "bad.tflite"):
        (tmp_path / name).write_text("junk")
    for arguments, message in [
        (["train", photos, "--output-dir", folder], "holds a run"),
        (["train", photos, "--epochs", 0], "`epochs` must be"),
        (["train", photos, "--resume"], "need --output-dir"),
        (["train", photos, "--set", "stem=paper", "--output-dir", tmp_path / "new"], "too small"),
        (["train", photos, "--augment", "spin", "--output-dir", tmp_path / "new"], "'shift'"),
        (["predict", folder, tmp_path / "bad.png"], "bad.png: not a JPEG"),
        (["predict", folder, tmp_path / "none.png"], "does not exist"),
        (["predict", tmp_path / "bad.keras", photos], "damaged"),
        (["predict", tmp_path / "bad.tflite", photos], "not a TFLite file"),
        (["export", folder, folder / "saved_model"], "--overwrite"),
    ]:
        assert message in cli(*arguments, status=1)
    assert not (tmp_path / "new").exists()
    result = run(*COMMAND, "train", tmp_path / "bad.png", check=False)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)


@pytest.mark.slow
def test_a_killed_run_resumes(tmp_path, cli, no_export):
    options = [
        save_npz(tmp_path / "data.npz"),
        "--epochs",
        4,
        "--passes",
        3,
        "--batch-size",
        16,
        "--model",
        "capsnet",
        "--set",
        "leaky=false",
        *TINY_OPTIONS,
    ]
    folder = tmp_path / "run"
    process = start(*COMMAND, "train", *options, "--output-dir", folder, "--checkpoint-minutes", 0)
    while not (folder / "history.csv").exists() and process.poll() is None:
        time.sleep(0.05)
    process.kill()
    process.communicate()
    assert "from step" in cli("train", "--resume", "--output-dir", folder)
    rows = list(csv.DictReader((folder / "history.csv").read_text().splitlines()))
    assert [int(row["epoch"]) for row in rows] == list(range(1, 5))
    assert float(rows[-1]["val_accuracy"]) > 0.9
    assert json.loads((folder / "run.json").read_text())["settings"]["arguments"]["leaky"] is False
    assert keras.saving.load_model(folder / "model.keras").leaky is False


def run_example(monkeypatch, name, folder, *options):
    monkeypatch.setattr(sys, "argv", [name, "--epochs", "1", "--output-dir", str(folder), *options])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return json.loads((folder / "results.json").read_text())


@pytest.mark.slow
@pytest.mark.eager
def test_the_svhn_example_runs_the_real_builder(tmp_path, monkeypatch, offline_tfds, no_export):
    write_svhn(tmp_path)
    serve_downloads(offline_tfds, monkeypatch, tmp_path)
    assert (
        run_example(monkeypatch, "train_svhn.py", tmp_path / "run")["data"]["source"]
        == "svhn_cropped"
    )


@pytest.mark.slow
@pytest.mark.eager
def test_the_smallnorb_example(tmp_path, monkeypatch, cli, no_export):
    write_smallnorb(tmp_path)
    options = ["--data", str(tmp_path), "--limit", "5", "--viewpoints", "novel-azimuth"]
    results = run_example(monkeypatch, "train_smallnorb.py", tmp_path / "run", *options)
    assert results["settings"]["arguments"]["standardize"]
    assert "on 20 test images" in cli("evaluate", tmp_path / "run")
    cli("report", tmp_path / "run")
    assert re.findall("<h2>(.*)</h2>", (tmp_path / "run/report.html").read_text("utf-8")) == [
        "Methods",
        "Metrics",
        "ROC curves",
        "Reliability",
        "Learning curves",
        "Confusion matrix",
        "Worst mistakes",
        "Saliency maps",
        "Routing couplings",
    ]


@pytest.mark.slow
def test_an_example_without_its_data_names_the_option_and_nothing_else(tmp_path):
    script = ROOT / "examples/train_svhn.py"
    done = run(sys.executable, script, "--data", tmp_path, check=False)
    assert done.stderr.startswith("error: ")
    assert done.stderr.endswith("Name the data with --data.\n")
