"""A run's folder among other processes, other programs and other platforms."""

import os
import signal
import sys
from pathlib import Path, PureWindowsPath

import keras
import own_code
import pytest
from helpers import needs_linux, save_npz, separable, start
from PIL import Image

from keras_capsules import data, training
from keras_capsules._files import LOCK_NAME
from keras_capsules.data import _runs
from keras_capsules.export import _saved_model
from keras_capsules.training._run_folder import RunFolder

pytestmark = pytest.mark.eager

PLAIN = {"model": own_code.build_plain, "recipe": training.Recipe(epochs=2, learning_rate=0.02)}
HOLD = """
import filelock, sys, time
with filelock.FileLock(sys.argv[1]):
    print("held", flush=True)
    time.sleep(300)
"""


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return data.load(save_npz(tmp_path_factory.mktemp("data") / "data.npz"))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def save_photos(folder, names):
    images, _ = separable(len(names), (6, 5, 3), 2)
    for name, image in zip(names, images, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / name)
    return folder


def test_a_running_run_keeps_others_out(images, tmp_path, no_export):
    def start_another_run(epoch, logs):
        before = contents(tmp_path)
        for options in ({}, {"resume": True}, {"overwrite": True}):
            with pytest.raises(FileExistsError, match="in use by another run"):
                training.train(images, tmp_path, **PLAIN, **options)
        unharmed.append(contents(tmp_path) == before)

    unharmed, callback = [], keras.callbacks.LambdaCallback(on_epoch_end=start_another_run)
    training.train(images, tmp_path, callbacks=[callback], **PLAIN)
    assert unharmed == [True, True]
    assert not (tmp_path / LOCK_NAME).exists()


def test_another_process_holds_a_folder_only_while_it_lives(images, tmp_path, cli, no_export):
    with start(sys.executable, "-c", HOLD, tmp_path / LOCK_NAME) as holder:
        try:
            assert holder.stdout.readline() == "held\n"
            for command in (["train"], ["train", "--resume"], ["train", "--overwrite"], ["tune"]):
                assert "in use" in cli(*command, "--output-dir", tmp_path, status=1)
        finally:
            holder.kill()
    assert training.train(images, tmp_path, **PLAIN)["epochs_run"] == 2


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_in_the_export_stops_it_and_keeps_the_results(images, tmp_path, monkeypatch):
    class Swallowing:
        def __del__(self):  # Python drops what a finaliser raises
            os.kill(os.getpid(), signal.SIGINT)
            sum(range(9))

    def interrupted(*arguments, save=_saved_model.save_signature):
        Swallowing()
        save(*arguments)

    monkeypatch.setattr(_saved_model, "save_signature", interrupted)
    with pytest.raises(KeyboardInterrupt, match=r"results are written.*--resume"):
        training.train(images, tmp_path, **PLAIN)
    assert (tmp_path / "results.json").is_file()
    assert not (tmp_path / "saved_model").exists()


@needs_linux
def test_names_that_are_not_utf_8_work_or_are_refused_at_the_start(images, tmp_path):
    folder = tmp_path / "caf\udce9 [2]"
    with pytest.raises(ValueError, match="TensorBoard cannot write"):
        training.train(images, folder, tensorboard=True, **PLAIN)
    photos = save_photos(
        tmp_path / "photos", [f"{c}/{i}.png" for c in "a\udce9" for i in range(10)]
    )
    with pytest.raises(ValueError, match=r"'\\udce9' is not valid UTF-8"):
        training.train(data.load(photos), folder, **PLAIN)
    assert not folder.exists()
    training.train(images, folder, **PLAIN)
    assert (folder / "saved_model/saved_model.pb").is_file()


def test_a_history_that_is_open_in_a_spreadsheet_stops_nothing(
    images, tmp_path, monkeypatch, no_export
):
    def replace(self, target, original=Path.replace):
        if target.name == "history.csv":
            raise PermissionError(13, "Access is denied")
        return original(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        with pytest.warns(RuntimeWarning, match="history.csv was not updated"):
            assert training.train(images, tmp_path, **PLAIN)["epochs_run"] == 2
    training.train(images, tmp_path, resume=True)
    assert len((tmp_path / "history.csv").read_text().splitlines()) == 3


@pytest.mark.parametrize(
    ("platform", "path", "typed"),
    [
        ("linux", Path("my runs/a"), "'my runs/a'"),
        ("win32", PureWindowsPath("C:/my runs/a"), r'"C:\my runs\a"'),
        ("win32", PureWindowsPath("runs/a"), r"runs\a"),
    ],
)
def test_the_resume_command_suits_the_shell(platform, path, typed, monkeypatch):
    monkeypatch.setattr(sys, "platform", platform)
    assert RunFolder(path).how_to_resume("").endswith(f"--output-dir {typed}")


def test_files_sort_alike_everywhere(tmp_path, monkeypatch):
    save_photos(tmp_path, [f"{c}/{n}.png" for c in "xy" for n in "aBcDeFgHiJ"])
    expected = data.load(tmp_path)
    monkeypatch.setattr(Path, "__lt__", lambda a, b: str(a).lower() < str(b).lower())
    monkeypatch.setattr(sys, "platform", "win32")
    assert _runs.fingerprint(data.load(tmp_path)) == _runs.fingerprint(expected)
