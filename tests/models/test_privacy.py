"""A model file or an export holds nothing about the samples or groups that it was trained on."""

import base64
import json
import re
import shutil
import zipfile

import keras
import numpy as np
import pytest
from helpers import ROOT, TINY, needs_tensorflow, separable

import keras_capsules as kc
from keras_capsules import training

OF_0_3 = ROOT / "tests/released/0.3"


def marks_in(path, run):
    """Those of the run's marks that a file or a folder holds, plain or in base 64."""
    marks = b"".join(map(base64.b64decode, np.load(run / "seen.npz")["marks"].tolist()))
    files = [file for file in (path, *path.rglob("*")) if file.is_file()]
    blobs = [file.read_bytes() for file in files]
    for file in filter(zipfile.is_zipfile, files):
        blobs += map(zipfile.ZipFile(file).read, zipfile.ZipFile(file).namelist())
    texts = re.findall(rb"[A-Za-z0-9+/]{40,}", held := b"".join(blobs))
    held += b"".join(base64.b64decode(text[: len(text) // 4 * 4]) for text in texts)
    assert marks
    return [marks[k : k + 5] for k in range(0, len(marks), 5) if marks[k : k + 5] in held]


@needs_tensorflow
@pytest.mark.slow
def test_a_run_and_one_that_starts_from_it(tmp_path, cli):
    x, y = separable(60, (8, 8, 1), 2)
    np.savez(tmp_path / "a.npz", x=x, y=y, patient=[f"MRN{k // 2}" for k in range(60)])
    images, first, second = kc.data.load(tmp_path / "a.npz"), tmp_path / "1", tmp_path / "2"
    training.train(images, first, recipe=training.Recipe(epochs=1, arguments=TINY))
    training.train(
        images, second, recipe=training.Recipe(model="cnn", backbone=str(first), epochs=1)
    )
    for name in ("m.tflite", "m.onnx"):
        cli("export", first, tmp_path / "exports" / name)
    published = [run / name for run in (first, second) for name in ("model.keras", "saved_model")]
    for path in (*published, tmp_path / "exports"):
        assert not marks_in(path, first)


@pytest.mark.parametrize("run", ["search/best", "patients-study/seed-0"], ids=["capsules", "cnn"])
def test_files_of_0_3_lose_their_marks_when_they_are_written_again(run, tmp_path, cli):
    old = shutil.copy(OF_0_3 / run / "model.keras", tmp_path / "old.keras")
    assert marks_in(old, OF_0_3 / run)
    keras.saving.load_model(old).save(tmp_path / "saved.keras")
    cli("export", old, tmp_path / "exported.keras")
    for name in ("saved.keras", "exported.keras"):
        assert not marks_in(tmp_path / name, OF_0_3 / run)
    before, after = (kc.models.load_model(x) for x in (old, tmp_path / "exported.keras"))
    assert kc.task.task_of(after) == kc.task.task_of(before)
    assert "never replaced" in cli("export", old, old, "--overwrite", status=1)


def test_so_does_a_backbone_of_0_3():
    network = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Conv2D(2, 1)])
    kind = kc.models.backbones._layer.Backbone
    config = {**kind(network, [[1.0]], [0.0]).get_config(), "seen": ["bWFya3M=", ""]}
    assert "seen" not in json.dumps(kind.from_config(config).get_config())
