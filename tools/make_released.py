"""Write the files that guard a release's formats: python tools/make_released.py tests/released/X

Run it with that release's code on the path. It adds the parts that the folder lacks, and never
rewrites one.
"""

import contextlib
import importlib
import json
import os
import shutil
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import layouts
import stored
from helpers import TINY, numpy, save_npz, separable, tiny_model

from keras_capsules import __version__, data, models, training, tuning


def load(path: Path) -> data.ImageData:
    images = data.load(path)
    data.load_arguments(images)["source"] = path.name  # not this checkout's path
    return images


def three_models(path: Path) -> None:
    x, y = separable(6, (19, 21, 1), 3)
    arrays = {"x": x, "y": y}
    for kind in ("capsnet", "stm", "matrix"):
        # The paper's decoder alone would take 10 MB.
        options = {"reconstruction_weight": 0} if kind == "capsnet" else {}
        model = tiny_model(kind, (19, 21, 1), 3, **options)
        model.compile()
        model.fit(x, y, epochs=3, verbose=0)
        model.save(path.with_name(f"{kind}.keras"))
        arrays[kind] = numpy(model(x))
        arrays[f"{kind}_loss"] = model.fit(x, y, verbose=0).history["loss"][0]
    np.savez_compressed(path, **arrays)


def more_models(folder: Path, release: Any = stored) -> None:
    """Each in both formats, with its scores, and its loss and scores after one more step."""
    folder.mkdir()
    arrays = {}
    for name, make in release.MODELS.items():
        model, x = make(), release.inputs(name)
        model.fit(x, stored.Y, epochs=3, verbose=0)
        model.save(folder / f"{name}.keras")
        model.save_weights(folder / f"{name}.weights.h5")
        arrays[name] = numpy(model(x))
        if hasattr(model, "couplings"):
            arrays[f"{name}_couplings"] = model.couplings(x[:2])
            arrays[f"{name}_poses"] = model.poses(x[:2])
        logs = model.fit(x, stored.Y, shuffle=False, verbose=0).history
        arrays |= {f"{name}_log_{key}": values[0] for key, values in logs.items()}
        arrays[f"{name}_next"] = numpy(model(x))
    np.savez_compressed(folder / "outputs.npz", **arrays)


def untrained_models(folder: Path, release: Any) -> None:
    """Each in both formats, with its scores."""
    folder.mkdir()
    made = {name: make() for name, make in release.UNTRAINED.items()}
    for name, model in made.items():
        model.save(folder / f"{name}.keras")
        model.save_weights(folder / f"{name}.weights.h5")
    arrays: dict[str, Any] = {name: numpy(model(stored.X)) for name, model in made.items()}
    np.savez_compressed(folder / "outputs.npz", **arrays)


def search(folder: Path, source: Path, recipe: training.Recipe) -> None:
    tuning.search(load(source), folder, recipe=recipe, max_trials=2)
    shutil.rmtree(folder / "best/saved_model")
    (folder / "trials.png").unlink()


def stopped_run(folder: Path, recipe: training.Recipe) -> None:
    """A run that is stopped within its second epoch, and the history that it then goes on to."""
    images = load(folder.with_name("wide.npz"))
    original = keras.callbacks.CallbackList.on_train_batch_begin

    def stop(callbacks, batch, logs=None):
        if int(callbacks.model.optimizer.iterations) == 3:  # the run stops when this step ends
            os.kill(os.getpid(), signal.SIGINT)
        original(callbacks, batch, logs)

    with (
        mock.patch.object(keras.callbacks.CallbackList, "on_train_batch_begin", stop),
        contextlib.suppress(KeyboardInterrupt),
    ):
        training.train(images, folder, recipe=recipe)
    resumed = shutil.copytree(folder, folder.with_name("resumed"))
    training.train(images, resumed, resume=True)
    shutil.copy(resumed / "history.csv", folder.with_name("stopped-run-history.csv"))
    shutil.rmtree(resumed)


def readings(path: Path) -> None:
    """The fingerprint of each layout that the release takes, whether or not it reads it right."""
    found = {}
    for name, write in layouts.WRITERS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(ValueError):
            found[name] = data.load(write(Path(folder)).source)._fingerprint
    path.write_text(json.dumps(found, indent=1) + "\n")


def misread_run(folder: Path) -> None:
    """A run on data whose storage folders release 0.1 took for the classes."""
    with tempfile.TemporaryDirectory() as scratch:
        images = load(layouts.table_over_storage_folders(Path(scratch, "lesions")).source)
    training.train(images, folder, recipe=training.Recipe(arguments=TINY, epochs=1))
    shutil.rmtree(folder / "saved_model")


def model_defaults(path: Path) -> None:
    """Each named model's default arguments and rate, which release 0.2 did not store in a run."""
    registry = importlib.import_module("keras_capsules.models._registry")
    found: dict[str, dict[str, Any]] = {name: {} for name in registry.model_names()}
    for name, cases in found.items():
        for kind, shape in {"signal": (9, 1), "image": (9, 9, 1), "volume": (9, 9, 9, 1)}.items():
            for backbone in (False, True):
                usual = registry.named_model(name).for_shape(shape, backbone=backbone).recipe
                rate = {key: usual[key] for key in usual.keys() & {"learning_rate"}}
                cases[kind + " with a backbone" * backbone] = {**usual["arguments"], **rate}
    path.write_text(json.dumps(found) + "\n")


def run_on_patients(folder: Path, release: Any) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        finished_run(folder, release.recipe(folder.name), release.patients(Path(scratch, "scans")))


def finished_run(folder: Path, recipe: training.Recipe, source: Path | None = None) -> None:
    training.train(load(source or folder.with_name("wide.npz")), folder, recipe=recipe)
    for export in list(folder.rglob("saved_model")):
        shutil.rmtree(export)


def parts_of_0_1(folder: Path) -> dict[str, Any]:
    small, wide = folder / "data.npz", folder / "wide.npz"
    matrix = training.Recipe(model="matrix", arguments=stored.MATRIX, epochs=1)
    return {
        "outputs.npz": three_models,
        "models": more_models,
        "data.npz": lambda path: save_npz(path, count=60, shape=(6, 6, 1)),
        "search": lambda path: search(path, small, training.Recipe(arguments=TINY, epochs=1)),
        "matrix-search": lambda path: search(path, wide, matrix),
        "words-search": lambda path: search(
            path, small, training.Recipe(arguments=stored.WORDS, epochs=1)
        ),
        "stopped-run": lambda path: stopped_run(path, replace(matrix, epochs=2, batch_size=16)),
        "readings.json": readings,
        "misread-run": misread_run,
    }


def parts_of_0_2(folder: Path) -> dict[str, Any]:
    import stored_0_2 as release  # which release 0.1's code cannot import

    return {
        "models": lambda path: more_models(path, release),
        "untrained-models": lambda path: untrained_models(path, release),
        "search": lambda path: search(path, folder / "wide.npz", release.recipe("search")),
        "stopped-run": lambda path: stopped_run(path, release.recipe("stopped-run")),
        "study": lambda path: finished_run(path, release.recipe("study")),
        "patients-run": lambda path: run_on_patients(path, release),
        "patients-study": lambda path: run_on_patients(path, release),
        "defaults.json": model_defaults,
        "readings.json": readings,
    }


def usual_parts(folder: Path, release: Any) -> dict[str, Any]:
    return {
        "models": lambda path: more_models(path, release),
        "search": lambda path: search(path, folder / "wide.npz", release.recipe("search")),
        "stopped-run": lambda path: stopped_run(path, release.recipe("stopped-run")),
        "patients-study": lambda path: run_on_patients(path, release),
    }


def parts_of_0_3(folder: Path) -> dict[str, Any]:
    import stored_0_3 as release

    return {**usual_parts(folder, release), "readings.json": readings}


def familiar_run(folder: Path, release: Any) -> None:
    """A run on arrays in memory, with its model's answers for other images."""
    training.train(
        data.load((release.IMAGES, release.LABELS)), folder, recipe=release.recipe(folder.name)
    )
    shutil.rmtree(folder / "saved_model")
    model, x = models.load_model(folder), release.QUERIES
    answers = {"probabilities": model.probabilities(x), "familiarity": model.familiarity(x)}
    np.savez(folder.with_name("familiar-run-answers.npz"), **answers)


def parts_of_0_4(folder: Path) -> dict[str, Any]:
    import stored_0_4 as release

    return {
        **usual_parts(folder, release),
        "familiar-run": lambda path: familiar_run(path, release),
    }


PARTS = {"0.1": parts_of_0_1, "0.2": parts_of_0_2, "0.3": parts_of_0_3, "0.4": parts_of_0_4}


def main() -> None:
    folder, release = Path(sys.argv[1]), __version__.rpartition(".")[0]
    if folder.name != release:
        sys.exit(f"error: this is the code of release {release}. Name a folder of that name.")
    folder.mkdir(parents=True, exist_ok=True)
    parts = {
        "wide.npz": lambda path: save_npz(path, count=60, shape=(8, 9, 1)),
        **PARTS[release](folder),
        "surface.json": lambda path: path.write_text(json.dumps(stored.public_surface()) + "\n"),
    }
    for name, write in parts.items():
        if not (folder / name).exists():
            keras.utils.set_random_seed(0)
            write(folder / name)


if __name__ == "__main__":
    main()
