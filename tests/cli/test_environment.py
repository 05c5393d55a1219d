"""The environment that the commands set, a lack of memory, resuming, and the console's encoding."""

import io
import json
import os
import re
import sys

import numpy as np
import own_code
import pytest
from helpers import ROOT, run, save_npz
from PIL import Image

from _keras_capsules_cli import main
from keras_capsules import data, training
from keras_capsules.cli import _train

PLAIN = ["--model", f"{own_code.__file__}:build_plain", "--learning-rate", 0.02]


def in_tensorflow(kind, message):
    import tensorflow as tf

    return getattr(tf.errors, kind)(None, None, message)


@pytest.mark.parametrize(
    "error",
    [
        lambda: MemoryError(),
        lambda: MemoryError("std::bad_alloc"),
        lambda: in_tensorflow("UnknownError", "MemoryError: Unable to allocate 9 GiB"),
        lambda: in_tensorflow("ResourceExhaustedError", "OOM when allocating tensor"),
        lambda: RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate"),
        lambda: RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        lambda: RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_a_full_gpu_and_a_full_host_get_the_same_advice(error, cli, monkeypatch):
    def train(args):
        raise error()

    monkeypatch.setattr(_train, "train", train)
    message = cli("train", status=1)
    assert "lower --batch-size" in message
    assert len(message.splitlines()) == 1


def test_gpu_memory_is_taken_as_needed_unless_the_user_says(cli):
    os.environ.pop("TF_FORCE_GPU_ALLOW_GROWTH", None)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    assert "lower --batch-size" not in cli("train", "--resume", status=1)
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "true"
    del os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]
    cli("train", "--resume", status=1)
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


@pytest.mark.parametrize(("command", "expected"), [("train", "1"), ("report", None)])
def test_only_training_turns_onednn_on(cli, monkeypatch, tmp_path, command, expected):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    os.environ.pop("TF_ENABLE_ONEDNN_OPTS", None)
    cli(command, tmp_path / "missing", status=1)
    assert os.environ.get("TF_ENABLE_ONEDNN_OPTS") == expected


# Runs a script as far as its first import of TensorFlow or Keras, and prints the environment.
UNTIL_TENSORFLOW = """
import json, os, platform, runpy, sys
class Watch:
    def find_spec(name, *rest):
        if name in ("keras", "tensorflow"):
            print(json.dumps(dict(os.environ)), flush=True)
            os._exit(0)
platform.machine = lambda: "x86_64"
sys.meta_path.insert(0, Watch)
sys.path.insert(0, os.path.dirname(sys.argv[1]))
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""


def test_the_scripts_that_train_set_what_the_commands_do_before_tensorflow_loads(
    cli, monkeypatch, tmp_path
):
    names = ("TF_CPU_ALLOCATOR_USE_BFC", "TF_ENABLE_ONEDNN_OPTS")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    for name in names:
        os.environ.pop(name, None)
    cli("train", tmp_path / "missing", status=1)
    expected = {name: os.environ.pop(name) for name in names}

    scripts = [*ROOT.glob("examples/*.py"), *ROOT.glob("tuning/*.py")]
    scripts = [
        s for s in scripts if re.search(r"(?<!Ops)\.(fit|train|search)\(", s.read_text("utf-8"))
    ]
    assert len(scripts) >= 9
    for script in scripts:
        environment = json.loads(run(sys.executable, "-c", UNTIL_TENSORFLOW, script).stdout)
        assert {name: environment.get(name) for name in names} == expected, script.name


@pytest.mark.eager
def test_resuming_needs_data_or_a_run_and_follows_the_recipe(cli, tmp_path, no_export):
    source, recipe = save_npz(tmp_path / "data.npz"), tmp_path / "recipe.json"
    resume = ["train", "--resume", "--output-dir", tmp_path / "run", "--import", own_code.__file__]
    assert "holds no run to resume" in cli(*resume, status=1)
    assert not (tmp_path / "run").exists()
    assert "from the start" in cli(*resume, source, "--epochs", 1, *PLAIN)

    recipe.write_text(json.dumps({"settings": {"batch_size": 8}}))
    assert "batch_size=64, not 8" in cli(*resume, "--recipe", recipe, status=1)
    recipe.write_text(json.dumps({"settings": {"epochs": 2}}))
    assert "Epoch 2/2" in cli(*resume, "--recipe", recipe)


@pytest.mark.eager
def test_predictions_are_utf_8_on_any_console(tmp_path, monkeypatch, no_export):
    np.savez(
        source := tmp_path / "data.npz",
        **{**np.load(save_npz(source)), "class_names": list("猫犬鳥")},
    )
    recipe = training.Recipe(epochs=1, learning_rate=0.05)
    training.train(data.load(source), tmp_path / "run", model=own_code.build_plain, recipe=recipe)
    Image.new("L", (10, 12)).save(tmp_path / "é.png")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["predict", str(tmp_path / "run"), str(tmp_path / "é.png"), "--scores"]) == 0
    heading, row = console.buffer.getvalue().decode("utf-8").splitlines()
    assert heading == "file,class_name,score,probability,猫,犬,鳥"
    assert "é.png" in row
