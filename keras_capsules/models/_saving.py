"""Write and read the `.keras` file of any classifier, and check that it survives both."""

import contextlib
import json
import re
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
from keras import ops

from keras_capsules import _compat, _migrate
from keras_capsules._files import PathLike
from keras_capsules.models._classifier import CapsuleClassifier
from keras_capsules.models._inspection import random_images
from keras_capsules.models._measurements import assign_task
from keras_capsules.task import (
    MEASURED,
    task_config,
    task_from_config,
    task_of,
)

_TASK_MEMBER = "task.json"  # inside a plain classifier's file, where Keras ignores it
CHECK_SAMPLES = "check_samples.npz"  # beside a run's model, which itself holds none of the data
_TOLERANCE = 1e-3
# What differs between two copies of one network, in a config.
_IGNORED_CONFIG_KEYS = {
    *("name", "keras_history", "input_layers", "output_layers", "pretrained"),
    *("module", "shared_object_id", "build_config", "compile_config", *MEASURED, "reading"),
}


def save_model(model: keras.Model, file: Path) -> None:
    if model.compiled and not isinstance(model, CapsuleClassifier):
        _compat.store_jit_as_auto(model)
    model.save(file)
    if not isinstance(model, CapsuleClassifier):  # ours keep this in their config
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr(_TASK_MEMBER, json.dumps(task_config(task_of(model))))


def load_model(path: PathLike) -> keras.Model:
    """Load a model, uncompiled.

    Unlike `keras.saving.load_model`, it gives a plain classifier from a run its `class_names`,
    `probabilities` and `familiarity` too.

    Args:
        path: A run folder, a `.keras` file, a folder that holds such a file unzipped, or
            `"hf://user/repository"` for such a folder on Hugging Face.
    """
    is_remote, name = str(path).startswith("hf://"), str(path)
    path = Path(path)
    if is_remote or ((path / "model.weights.h5").is_file() and (path / "config.json").is_file()):
        with _explaining_load_errors(name):
            model = keras.saving.load_model(name, compile=False)
        task_file = _downloaded_task_file(name) if is_remote else path / _TASK_MEMBER
        if task_file and task_file.is_file():
            _restore_task(model, task_file.read_bytes())
        model.check_samples, model.loaded_from = None, None if is_remote else path.resolve()
        return model
    file = path / "model.keras" if path.is_dir() else path
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if not file.exists() and (path / "run.json").is_file() and (inner := _models_within(path)):
        raise ValueError(
            f"{path} is a study, with a model for each fold or seed. Name one, such as "
            f"{inner[0].parent}, or train one without --folds and --seeds."
        )
    if file.suffix != ".keras" or not file.exists():
        raise ValueError(f"{path} is neither a .keras file nor a run folder with a finished epoch.")
    model = read_model(file, compile=False)
    model.check_samples, model.loaded_from = _samples_beside(file), file.resolve()
    return model


def _downloaded_task_file(name: str) -> Path | None:
    import huggingface_hub

    file = huggingface_hub.try_to_load_from_cache(name.removeprefix("hf://"), _TASK_MEMBER)
    return Path(file) if isinstance(file, str) else None


def _models_within(study: Path) -> list[Path]:
    return sorted([*study.glob("fold-*/model.keras"), *study.glob("seed-*/**/model.keras")])


def _samples_beside(file: Path) -> np.ndarray | None:
    samples_file = file.with_name(CHECK_SAMPLES)
    if file.name not in ("model.keras", "checkpoint.keras"):
        return None
    try:
        with np.load(samples_file) as stored:
            return np.asarray(stored["samples"])
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None  # only a lossy export needs them, and it then asks for data


def read_model(file: Path, *, compile: bool) -> keras.Model:
    """Load a `.keras` file in Keras's safe mode, which imports no module that the file names."""
    if not _has_valid_checksums(file):
        raise ValueError(f"{file} is truncated or damaged. Copy it again.")
    with _explaining_load_errors(file):
        return _load(file, compile)


@contextlib.contextmanager
def _explaining_load_errors(file: PathLike) -> Iterator[None]:
    try:
        yield
    except (TypeError, KeyError, zipfile.BadZipFile) as error:
        if missing := _missing_object(error):
            raise ValueError(
                f"{file} needs `{missing}`, which is not defined here. Name the file that "
                "registers it with --import my_file.py (in Python, import that module first)."
            ) from None
        raise ValueError(f"{file} cannot be loaded: {str(error)[:500]}") from None


def _has_valid_checksums(file: Path) -> bool:
    """Test the archive. Keras ignores the checksum of the weights, and would load damaged ones."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, NotImplementedError):
        return False


def _load(file: Path, compile: bool) -> keras.Model:
    model = keras.saving.load_model(file, compile=compile)
    with zipfile.ZipFile(file) as archive:
        if _TASK_MEMBER in archive.namelist():
            _restore_task(model, archive.read(_TASK_MEMBER))
    return model


def _restore_task(model: keras.Model, stored: bytes) -> None:
    config = json.loads(stored)
    assign_task(model, task_from_config(config))
    _migrate.plain_model(model, config)


def _missing_object(error: BaseException) -> str | None:
    match = re.search(r"Could not locate (?:class|function) '(.+?)'", str(error))
    return match and match[1].rpartition(">")[2]


@contextlib.contextmanager
def explaining_save_errors() -> Iterator[None]:
    """Turn an error in saving or loading a model into advice on its custom objects."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # from the user's own `get_config` and constructors too
        if missing := _missing_object(error):
            cause = (
                f"`{missing}` is not registered. Put "
                "@keras.saving.register_keras_serializable() above it."
            )
        else:
            detail = str(error).rpartition("Exception encountered:")[2].strip()
            cause = (
                "give each class of your own a `get_config` that returns its constructor's "
                "arguments, and use a layer in place of a Python lambda. "
                f"Keras said: {detail[:400]}"
            )
        raise ValueError(f"This model could not be saved and loaded again: {cause}") from error


def saved_and_loaded(model: keras.Model) -> keras.Model:
    """Return a copy that has been through a file. Refuse a model that does not survive that."""
    if model.compiled and model.optimizer is not None and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    with tempfile.TemporaryDirectory() as folder, explaining_save_errors():
        save_model(model, file := Path(folder, "model.keras"))
        return _load(file, compile=True)


def checked_copy(model: keras.Model) -> keras.Model:
    """Return a `saved_and_loaded` copy, after checking that it gives the model's answers."""
    clone, images = saved_and_loaded(model), random_images(model, 2)
    before, after = (ops.convert_to_numpy(ops.cast(m(images), "float32")) for m in (model, clone))
    if not np.allclose(
        after, before, rtol=_TOLERANCE, atol=_TOLERANCE * np.abs(before).max(), equal_nan=True
    ):
        raise ValueError(
            "This model gives other answers after it is saved and loaded again. Check that each "
            "`get_config` returns all of its constructor's arguments, that all state is in "
            "weights, and that inference is not random."
        )
    return clone


def same_network(first: keras.Model, second: keras.Model) -> bool:
    """Return whether two loaded models differ only in their names and their weights' values."""

    def architecture(config: object) -> object:
        if isinstance(config, dict):
            return {
                key: architecture(value)
                for key, value in config.items()
                if key not in _IGNORED_CONFIG_KEYS
            }
        return (
            [architecture(item) for item in config] if isinstance(config, list | tuple) else config
        )

    configs = [
        architecture(keras.saving.serialize_keras_object(model)) for model in (first, second)
    ]
    return configs[0] == configs[1] and weight_shapes(first) == weight_shapes(second)


def weight_shapes(model: keras.Model) -> list[list[int]]:
    return [list(weight.shape) for weight in model.weights]


def model_title(model: keras.Model) -> str:
    kind = type(model).__name__
    name = model.name if kind in ("Functional", "Sequential") else kind
    return f"{name}, {model.count_params():,} parameters"
