"""The tutorials' commands and code run as written, but for fewer epochs and without downloads."""

import json
import re
import shlex
import shutil

import backbones
import jupytext
import numpy as np
import pytest
from formats import write_svhn
from helpers import ROOT, needs_tensorflow, separable
from PIL import Image

DOCS = ROOT / "docs"


@pytest.fixture
def follow(cli, tmp_path, monkeypatch, no_export):
    """Run a page's blocks in order, and return the names that its Python has made."""
    monkeypatch.chdir(tmp_path)

    def run(page, **replaced):
        text, names = (DOCS / page).read_text("utf-8"), {"__name__": "tutorial"}
        for old, new in replaced.items():
            assert old in text
            text = text.replace(old, new)
        for language, code in re.findall(r"```(sh|python)\n(.*?)```", text, re.S):
            if language == "python":
                exec(code, names)
                continue
            for program, *arguments in map(shlex.split, code.replace("\\\n", "").splitlines()):
                assert program in ("keras-capsules", "pip")
                if program != "pip":
                    cli(*arguments)
        return names

    return run


def save_photos(folder):
    images, labels = separable(60, (32, 32, 3), 2)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{label}/{index}.png")


@pytest.mark.slow
@needs_tensorflow
def test_photos(follow, tmp_path):
    save_photos(tmp_path / "my_photos")
    backbones.save_network(tmp_path / "tiny.keras")
    tiny = "tiny.keras --backbone-size 32 --epochs 8 --frozen-epochs 7 --batch-size 8"
    names = follow("tutorials/photos.md", **{"hf://timm/resnet18.a1_in1k": tiny})
    assert names["about"]["class_names"] == ["0", "1"]
    assert names["probabilities"].sum() == pytest.approx(1, abs=1e-4)
    assert (tmp_path / "runs/photos/report.html").exists()


@pytest.mark.slow
@needs_tensorflow
@pytest.mark.eager
def test_study(follow, tmp_path):
    fewer = {"--epochs 20": "--epochs 1", "--folds 3": "--folds 2", "--seeds 3": "--seeds 2"}
    small = "--batch-size 128 --set stem_filters=4"
    follow("tutorials/study.md", **fewer, **{"--batch-size 32": small})
    study = json.loads((tmp_path / "runs/cnn/results.json").read_text())
    assert [len(seed["folds"]) for seed in study["seeds"]] == [2, 2]
    assert sum(x["count"] for x in study["group_classes"]) == 90
    for name in ("results.tex", "outside.tex"):
        assert " to " in (tmp_path / name).read_text()  # a paired difference
    assert all((tmp_path / f"runs/{x}/report.html").exists() for x in ("capsules", "cnn-outside"))
    assert len(list(tmp_path.glob("maps/*.png"))) == 2


@pytest.mark.slow
@needs_tensorflow
def test_turning(follow, tmp_path):
    names = follow("tutorials/turning.md")
    assert (names["model"].predict(names["images"]).argmax(axis=1) == names["hook"]).all()
    assert names["turns"] == pytest.approx([0, 50, 170, 290], abs=10)
    assert (tmp_path / "runs/parts/report.html").exists()


@pytest.mark.slow
@needs_tensorflow
def test_scene(follow, tmp_path):
    names = follow("tutorials/scene.md", **{"--epochs 10": "--epochs 3"})
    assert (np.load("cube-classes.npy") == names["crops"]).mean() > 0.8


@pytest.mark.slow
@needs_tensorflow
def test_routing(follow, tmp_path):
    results = follow("tutorials/routing.md", **{"epochs=5": "epochs=1"})["results"]
    assert results["test_accuracy"] > 0.5
    assert results["routing"]["largest_coupling"] > 0.11
    assert (tmp_path / "out/cosine.tflite").exists()


@pytest.mark.slow
@needs_tensorflow
@pytest.mark.eager
@pytest.mark.filterwarnings("ignore:It is not known which samples")  # it has no run folder
def test_fine_tuning_a_shipped_model(follow, tmp_path):
    shutil.copytree(ROOT / "exported_models", tmp_path / "exported_models")
    save_photos(tmp_path / "my_photos")
    shutil.copytree(tmp_path / "my_photos/0", tmp_path / "new_photos")
    follow("trained.md", **{"runs/tuned": "runs/tuned --epochs 2"})
    assert json.loads((tmp_path / "runs/tuned/results.json").read_text())["class_names"] == [
        "0",
        "1",
    ]


@pytest.mark.slow
@needs_tensorflow
def test_gpu(follow, tmp_path):
    """CI has installed the package already."""
    (tmp_path / "keras-capsules").symlink_to(ROOT)
    (tmp_path / "svhn").mkdir()
    write_svhn(tmp_path / "svhn")
    smaller = {
        '"install", "--quiet", f"{repository}[cuda]"': '"show", "keras-capsules"',
        'device_check.py"': 'device_check.py", "--quick", "--models", "cnn"',
        'train_svhn.py"': 'train_svhn.py", "--data", "svhn", "--recipe", "svhn", "--epochs", 1',
    }
    report = follow("tutorials/gpu.md", **smaller)["report"]
    assert "All passed" in report
    assert re.search(r"\| SVHN \| 1 \| \d+ \| [\d.]+% \|$", report)


@pytest.mark.parametrize("name", ["routing", "gpu"])
def test_a_notebook_is_its_page(name):
    """To remake one: jupytext --to ipynb --update docs/tutorials/NAME.md"""
    page, notebook = (jupytext.read(DOCS / f"tutorials/{name}.{end}") for end in ("md", "ipynb"))
    cells = [[(cell.cell_type, cell.source) for cell in form.cells] for form in (page, notebook)]
    assert cells[0] == cells[1]
    assert sum(kind == "code" for kind, _ in cells[1]) == 5
