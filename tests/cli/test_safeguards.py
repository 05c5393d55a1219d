"""With no option set, a command gives a true result or refuses, and loses nothing."""

import json
import os
import shutil
import signal
import sys
import zipfile

import keras
import numpy as np
import pytest
from helpers import TINY_OPTIONS, needs_tensorflow, normal, run, save_npz, separable
from PIL import Image

import keras_capsules as kc
from _keras_capsules_cli import main
from keras_capsules import training
from keras_capsules.models._registry import named_model
from keras_capsules.training import Recipe, _scoring

pytestmark = needs_tensorflow

SMALL_CNN = ("--model", "cnn", "--set", "stem_filters=4", "--set", "head_filters=8")


def pressures(count, seed=0):
    """Two rhythms on a large offset, which float16 cannot hold."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    phases = np.arange(24) / 24 * 2 * np.pi * (2 + 4 * labels[:, None]) + rng.uniform(
        0, 7, (count, 1)
    )
    return (101325 + 50 * np.sin(phases))[..., None].astype("float32"), labels


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder, (x, y) = tmp_path_factory.mktemp("finished"), pressures(100)
    np.savez(folder / "d.npz", x=x, y=np.array(["Normal", "Bleed"])[y])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_scoring, "export_saved_model", lambda *args, **kwargs: None)
        patch.setattr(os, "environ", dict(os.environ))
        options = ["--epochs", "2", "--passes", "10", "--output-dir", str(folder / "run")]
        assert main(["train", str(folder / "d.npz"), *SMALL_CNN, *options]) == 0
    assert json.loads((folder / "run/results.json").read_text())["test_accuracy"] == 1
    return folder / "run"


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_a_lossy_export_is_checked_on_the_samples_that_the_run_kept(folder, cli, tmp_path):
    assert "was not kept" in cli(
        "export", folder, tmp_path / "out/m.tflite", "--quantization", "float16", status=1
    )
    assert not (tmp_path / "out").exists()
    assert "On 48 images" in cli(
        "export", folder, tmp_path / "m.tflite", "--quantization", "dynamic"
    )
    alone = shutil.copy(folder / "model.keras", tmp_path / "alone.keras")
    assert "--data" in cli(
        "export", alone, tmp_path / "n.tflite", "--quantization", "dynamic", status=1
    )


@pytest.mark.eager
def test_labels_are_matched_by_name_alone(folder, cli, tmp_path):
    x, y = pressures(20, seed=1)
    np.savez(coded := tmp_path / "coded.npz", x=x, y=y)
    assert "--class-map 0=NAME,1=NAME" in cli("evaluate", folder, coded, status=1)
    assert "100.00%" in cli("evaluate", folder, coded, "--class-map", "0=Normal, 1=bleed")
    assert "Accuracy: 50.00%" in cli("evaluate", folder, coded, "--class-map", "0=Bleed,1=Bleed")
    assert "names 'Blood'" in cli("evaluate", folder, coded, "--class-map", "1=Blood", status=1)
    np.savez(coded, x=x, y=np.array(["NORMAL", "bleed"])[y])
    assert "100.00%" in cli("evaluate", folder, coded)


@pytest.mark.parametrize("change", [lambda x: x / 100, lambda x: x - 101325, lambda x: x * 10])
@pytest.mark.eager
def test_samples_in_other_units_are_refused(change, folder, cli, tmp_path):
    x, y = pressures(20, seed=1)
    np.savez(other := tmp_path / "other.npz", x=change(x), y=np.array(["Normal", "Bleed"])[y])
    for command in ("predict", "evaluate"):
        assert "trained on values from 101275 to 101375" in cli(command, folder, other, status=1)
    assert len(cli("predict", folder, other, "--any-scale").splitlines()) == 21


def test_a_run_without_its_checkpoint_resumes_from_its_model(folder, cli, no_export):
    resume = ("train", "--resume", "--output-dir", folder, "--epochs")
    (folder / "checkpoint.keras").unlink()
    shown = cli(*resume, 3)
    assert ("Epoch 1/" in shown, "Epoch 3/3" in shown) == (False, True)
    for name in ("checkpoint.keras", "model.keras"):
        (folder / name).unlink()
    assert "was left as it is" in cli(*resume, 4, status=1)
    assert json.loads((folder / "results.json").read_text())["epochs_run"] == 3


def test_no_export_or_new_run_replaces_the_model_and_no_saved_model_hides_it(folder, cli):
    before = (folder / "model.keras").read_bytes()
    (folder / "saved_model.pb").write_text("not the run's model")
    assert "100.00%" in cli("evaluate", folder)
    assert "holds other files" in cli("export", folder, folder, "--overwrite", status=1)
    with pytest.raises(ValueError, match="name of a Keras model"):
        kc.export_tflite(kc.models.load_model(folder), folder / "model.keras", overwrite=True)
    source = json.loads((folder / "run.json").read_text())["data"]["source"]
    again = ("train", source, "--backbone", folder, "--output-dir", folder, "--overwrite")
    assert "would destroy the backbone" in cli(*again, status=1)
    assert (folder / "model.keras").read_bytes() == before


def test_damaged_files_are_named_with_the_remedy(folder, cli):
    for text in ("", "epoch,val_accuracy\n", "epoch,val_accuracy\n1,high\n"):
        (folder / "history.csv").write_text(text)
        assert "history.csv is empty or damaged" in cli("report", folder, status=1)
    whole = (folder / "model.keras").read_bytes()
    middle = len(whole) * 3 // 4
    for content in (whole[:middle], whole[:middle] + b"flipped" + whole[middle + 7 :]):
        (folder / "model.keras").write_bytes(content)
        assert "model.keras is truncated or damaged" in cli("evaluate", folder, status=1)


def test_a_plain_model_stores_no_choice_of_xla(folder):
    for name in ("model.keras", "checkpoint.keras"):
        config = json.loads(zipfile.ZipFile(folder / name).read("config.json"))
        assert config["compile_config"]["jit_compile"] == "auto"


KILLED = """
import os, sys
from _keras_capsules_cli import main
from keras_capsules.export import _serving
_serving.check_outputs_match = lambda *args, **kwargs: os.kill(os.getpid(), int(sys.argv[1]))
main(["export", *sys.argv[2:]])
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "way"), [("saved", "SIGTERM"), ("m.tflite", "SIGKILL")])
def test_a_killed_export_leaves_nothing(name, way, folder, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    number, output = getattr(signal, way, signal.SIGTERM), tmp_path / "out" / name
    command = (sys.executable, "-c", KILLED, int(number), folder, output)
    done = run(*command, check=False, env={"TMPDIR": str(scratch)})
    assert done.returncode in (128 + number, -number)
    assert not output.parent.exists()
    assert not list(scratch.rglob("*.pb"))


@pytest.mark.eager
def test_an_8_bit_model_refuses_12_bit_files_and_its_own_data_once_that_has_changed(
    tmp_path, cli, no_export
):
    source = save_npz(tmp_path / "d.npz", 60, (6, 6, 1))
    cli("train", source, *TINY_OPTIONS, "--epochs", 1, "--output-dir", tmp_path / "run")
    assert keras.saving.load_model(tmp_path / "run/model.keras").schedule_steps is None
    Image.fromarray(separable(1, (6, 6, 1), 3)[0][0, ..., 0] * np.uint16(16)).save(
        deep := tmp_path / "12-bit.png"
    )
    assert "trained on values from" in cli("predict", tmp_path / "run", deep, status=1)
    save_npz(source, 66, (6, 6, 1))
    assert "has changed since this run" in cli("evaluate", tmp_path / "run", status=1)


@pytest.mark.parametrize(
    ("rare", "chosen", "expected"),
    [
        (50, {}, "accuracy"),
        (10, {}, "balanced_accuracy"),
        (10, {"monitor": "accuracy"}, "accuracy"),
    ],
)
def test_the_default_monitor_follows_the_class_shares(rare, chosen, expected, tmp_path):
    np.savez(tmp_path / "d.npz", x=normal(100, 20, 2), y=np.arange(100) < rare)
    signals = kc.data.load(tmp_path / "d.npz")
    recipe = training.complete_settings(Recipe(**chosen), named_model("stm"), signals)
    assert (recipe.monitor, recipe.augment) == (expected, ("shift",))


@pytest.mark.parametrize("name", ["stm", "cnn"])
def test_a_model_keeps_the_timing_where_that_is_the_class(name, tmp_path):
    labels = np.arange(100) % 2
    pulses = np.exp(-np.square(np.arange(256) - 120 - 8 * labels[:, None]) / 18)[..., None]
    np.savez(tmp_path / "d.npz", x=pulses + normal(100, 256, 1) / 20, y=labels)
    signals, changes = kc.data.load(tmp_path / "d.npz"), []
    for chosen in (None, False):
        recipe = training.complete_settings(
            Recipe(model=name, timed=chosen), named_model(name), signals
        )
        assert (recipe.timed, recipe.augment) == (chosen is None, ())
        model = training.build_model(recipe, named_model(name), training.task_for_data(signals))
        changes.append(
            np.abs(np.diff(model(np.stack([pulses[0], np.roll(pulses[0], 16)])), axis=0)).max()
        )
    assert changes[0] > 100 * changes[1]


@pytest.mark.eager
def test_a_resumed_run_keeps_the_defaults_that_it_began_with(tmp_path, no_export):
    x, y = separable(60, (6, 6, 1), 3)
    np.savez(tmp_path / "d.npz", x=x, y=y > 0)
    images, cnn = (
        kc.data.load(tmp_path / "d.npz"),
        {"model": "cnn", "arguments": {"stem_filters": 2}},
    )
    earlier = Recipe(**cnn, epochs=1, monitor="accuracy", augment=["light"])
    training.train(images, tmp_path / "run", recipe=earlier)
    results = training.train(images, tmp_path / "run", recipe=Recipe(**cnn, epochs=2), resume=True)
    assert [results["settings"][name] for name in ("monitor", "augment")] == ["accuracy", ["light"]]


def test_what_would_not_fit_in_memory_is_refused_before_it_is_tried(tmp_path, cli):
    source, into = save_npz(tmp_path / "d.npz", 100, (6, 6, 1)), ("--output-dir", tmp_path / "run")
    assert "at most 16,777,216" in cli("inspect", source, "--image-size", 9000, 9000, status=1)
    assert "about 147.5 GB" in cli("train", "absent", "--image-size", 4000, 4000, *into, status=1)
    for command in ("train", "tune"):
        assert "Pass --batch-size" in cli(
            command, source, "--model", "variational", "--image-size", 600, 600, *into, status=1
        )
    np.savez(source, x=normal(18_000, 9), y=np.arange(18_000) % 6000)
    assert "6,000 classes" in cli("train", source, *into, status=1)
    assert not (tmp_path / "run").exists()
