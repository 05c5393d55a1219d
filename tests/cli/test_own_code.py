"""The commands with a user's own file. Each that must not know its classes gets a new process."""

import csv
import json
import re
import shutil
import sys

import pytest
from helpers import COMMAND, ROOT, run, save_npz

OWN = ROOT / "tests/own_code.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run of `own_code.build`, with a copy of the file beside it that tells if it is imported."""
    root = tmp_path_factory.mktemp("own")
    options = [
        "--epochs",
        2,
        "--set",
        "width=4",
        "--set",
        "decode=true",
        "--output-dir",
        root / "run",
    ]
    save_npz(root / "data.npz")
    shutil.copy(OWN, root)
    result = run(*COMMAND, "train", "data.npz", "--model", "own_code.py:build", *options, cwd=root)
    assert result.stderr == ""
    (root / "own_code.py").write_text("open('imported', 'w')")
    shutil.copy(root / "own_code.py", root / "run")
    return root


@pytest.mark.slow
def test_a_run_folder_imports_nothing(folder):
    advice = {
        "evaluate run": "needs `Mean`.*--import my_file.py",
        "report run": "needs `Mean`.*--import",
        "train --resume --output-dir run --epochs 3": "needs `Mean`.*--import",
        "train --recipe run/results.json": "imports no code.*--model own_code.py:build",
    }
    script = (
        "import sys, _keras_capsules_cli as c; print(*(c.main(a.split()) for a in sys.argv[1:]))"
    )
    result = run(sys.executable, "-c", script, *advice, cwd=folder)
    assert result.stdout.splitlines()[-1] == "1 1 1 1"
    for line, pattern in zip(result.stderr.splitlines(), advice.values(), strict=True):
        assert re.fullmatch(f"keras-capsules: error: .*{pattern}.*", line)
    assert not (folder / "imported").exists()
    assert (folder / "run/results.json").exists()


@pytest.mark.slow
def test_with_import_a_run_resumes_reports_and_exports(folder, cli, tmp_path, with_blobs):
    copy = shutil.copytree(folder / "run", tmp_path / "run")
    resume = ["train", "--resume", "--output-dir", copy, "--epochs", 3, "--import", OWN]
    assert "from step 4" in run(*COMMAND, *resume).stdout
    cli("report", copy, "--import", OWN)
    assert re.findall("<h2>(.*)</h2>", (copy / "report.html").read_text("utf-8"))[8:] == [
        "Saliency maps",
        "Reconstructions",
        "Pose perturbations",
        "Routing couplings",
    ]
    cli("export", copy, copy / "model.tflite", "--import", OWN)
    accuracy = json.loads((copy / "results.json").read_text())["test_accuracy"]
    assert f"{accuracy:.2%}" in run(*COMMAND, "evaluate", copy / "model.tflite").stdout


@pytest.mark.eager
def test_a_plain_classifier_is_tuned_reported_and_exported(cli, tmp_path):
    search, source = tmp_path / "search", save_npz(tmp_path / "data.npz")
    options = ["--epochs", 1, "--max-trials", 3, "--algorithm", "random", "--output-dir", search]
    space = ["--space", "activation=softmax,sigmoid,linear", "--space", "learning_rate=0.01"]
    cli("tune", source, "--model", f"{OWN}:build_plain", *options, *space)
    trials = list(csv.DictReader((search / "trials.csv").read_text().splitlines()))
    tried = [row["activation"] for row in sorted(trials, key=lambda row: row["trial"])]
    assert (tried[0], sorted(tried)) == ("softmax", ["linear", "sigmoid", "softmax"])

    again = tmp_path / "again"
    cli("train", "--recipe", search / "best.json", "--import", OWN, "--output-dir", again)
    results = json.loads((again / "results.json").read_text())
    assert results["validation_accuracy"] == float(trials[0]["val_accuracy"])
    cli("report", again)
    headings = re.findall("<h2>(.*)</h2>", (again / "report.html").read_text("utf-8"))
    assert headings[:4] == ["Methods", "Metrics", "ROC curves", "Reliability"]
    assert headings[4:] == [
        "Learning curves",
        "Confusion matrix",
        "Worst mistakes",
        "Saliency maps",
    ]
    export = ["export", again, again / "model.tflite", "--quantization"]
    assert "this model has none" in cli(*export, "int8", status=1)
    cli(*export, "dynamic")
    names = json.loads((again / "model.classes.json").read_text())["class_names"]
    assert names == results["class_names"] == ["ant", "bee", "=cow"]


def test_mistakes_give_a_message(cli, tmp_path):
    (broken := tmp_path / "broken.py").write_text("import nothing_of_the_kind")
    for options, message in [
        (["--import", tmp_path / "none.py"], "not a Python file"),
        (["--import", broken], "broken.py cannot be imported: ModuleNotFoundError"),
        (["--model", OWN], "own_code.py:build"),
        (["--model", f"{OWN}:biuld"], "no function 'biuld'. It defines: Mean"),
        (["--model", "matrx"], "Did you mean `matrix`"),
        (["--set", "routings=1"], "Did you mean `routing_iterations`"),
        (["--set", "attention=maybe"], "must be true or false"),
    ]:
        assert message in cli("train", *options, "--output-dir", tmp_path / "run", status=1)
    assert not (tmp_path / "run").exists()
