"""The commands and the device check where TensorFlow cannot be imported."""

import importlib.util
import json
import shlex
import sys

import pytest
from compilers import quick_xla_flags
from helpers import (
    COMMAND,
    ROOT,
    TINY_OPTIONS,
    run,
    save_npz,
    start,
    without_tensorflow,
)
from PIL import Image

pytestmark = pytest.mark.slow

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
BACKENDS = ["jax", pytest.param("torch", marks=needs_torch)]
PLAIN = f"{ROOT}/tests/own_code.py:build_plain"
COMMANDS = """
import json, sys
from _keras_capsules_cli import main
for words in json.loads(sys.argv[1]):
    assert main(words) == 0, words
"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_command_and_a_killed_run(backend, tmp_path, cli):
    env, folder = without_tensorflow(backend), tmp_path / "killed"
    source = save_npz(tmp_path / "data.npz")
    small = [source, "--batch-size", 16, "--set", "routing_iterations=1", *TINY_OPTIONS]
    train = ["train", *small, "--epochs", 12, "--augment", "shift,warp", "--output-dir"]
    with start(*COMMAND, *train, folder, "--checkpoint-minutes", 0, env=env) as process:
        assert any(line.startswith("Epoch  2") for line in process.stdout)
        process.kill()
    assert not (folder / "results.json").exists()

    Image.new("L", (10, 12)).save(tmp_path / "image.png")
    commands = [
        ["train", "--resume", "--output-dir", folder],
        [*train, tmp_path / "unbroken"],
        ["evaluate", folder],
        ["predict", folder, tmp_path / "image.png"],
        ["report", folder],
        ["tune", source, "--model", PLAIN, "--epochs", 1, "--max-trials", 2],
    ]
    words = json.dumps([list(map(str, command)) for command in commands])
    output = run(sys.executable, "-c", COMMANDS, words, env=env, cwd=tmp_path).stdout
    assert "from step" in output
    assert "image.png," in output
    assert (folder / "report.html").is_file()
    assert (tmp_path / "searches/data-own_code-build_plain/best/results.json").is_file()
    results = json.loads((folder / "results.json").read_text())
    assert backend in results["versions"]
    assert results["test_accuracy"] > 0.9
    resumed, unbroken = (
        (path / "history.csv").read_text().splitlines() for path in (folder, tmp_path / "unbroken")
    )
    assert (len(resumed), resumed[-1]) == (13, unbroken[-1])

    advice = next(line for line in output.splitlines() if line.startswith("Exports need"))
    cli(*shlex.split(advice.split("keras-capsules ")[1]))
    score = f"Accuracy: {results['test_accuracy']:.2%} on 12 test images\n"
    assert score in output
    assert cli("evaluate", folder / "saved_model").startswith(score)


def test_the_quick_device_check():
    script, env = ROOT / "benchmarks/device_check.py", without_tensorflow("jax")
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "0"  # it trains, which is then several times slower
    env["XLA_FLAGS"] = quick_xla_flags("jax", level=1)
    output = run(sys.executable, script, "--quick", env=env).stdout
    rows = [line.strip("| ").split(" | ") for line in output.splitlines() if "| stm" in line]
    assert [(row[1], row[-1]) for row in rows] == [("textbook", "ok"), ("float32", "ok")]
