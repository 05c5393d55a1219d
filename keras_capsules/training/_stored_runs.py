"""Reading a stored run again: its data, its predictions, and the samples its model has seen."""

import contextlib
import warnings
import weakref
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import keras

from keras_capsules import _compat, _migrate
from keras_capsules._files import read_json
from keras_capsules.data import (
    IN_MEMORY,
    ImageData,
    SampleSpec,
    SeenSamples,
    checked_load_arguments,
    fingerprint,
    load_arguments,
    reload,
    with_recorded_splits,
)
from keras_capsules.evaluation import Findings, Predictions
from keras_capsules.export import load_predictor
from keras_capsules.models import saved_and_loaded
from keras_capsules.task import preprocessing_from_config
from keras_capsules.training._run_folder import SAMPLES, Results, RunFolder


class DataMismatchError(ValueError):
    """The data of a stored run or search is there, but gives other samples today."""

    def __init__(self, source: str, why: str) -> None:
        lead = f"{source} does not give the samples that were trained on."
        lead = "The data was passed in Python." if source == IN_MEMORY else lead
        super().__init__(f"{lead} {why}")
        self.source = source


def reload_run_data(
    stored: Mapping[str, Any], arguments: Mapping[str, Any], folder: Path
) -> ImageData:
    """Load the data of the run or search in a folder. The caller checks the `fingerprint`.

    Unless the arguments ask for other samples than the stored ones, they are preprocessed as they
    were, and split as `samples.csv` says.
    """
    source, why = arguments.get("source") or "The sample", _migrate.explain_other_samples(stored)
    if source == IN_MEMORY:
        raise DataMismatchError(
            source,
            "No command can read that again. To resume, pass the same data to `training.train` "
            "with resume=True. To score other data, name it.",
        )
    if not why:
        if not _has_record(stored, arguments, folder):
            return reload(arguments)
        return reload({**stored["data"], **arguments}, _sample_spec_in(stored), folder / SAMPLES)

    def is_same(data: ImageData) -> bool:
        return bool(fingerprint(data) == stored["fingerprint"])

    try:
        data = _migrate.load_data(reload, arguments, is_same)
    except ValueError as error:
        if Path(source).exists():
            raise DataMismatchError(source, f"{why} Reading it fails: {error}") from error
        raise
    if not is_same(data):
        raise DataMismatchError(source, why)
    return data


def _sample_spec_in(stored: Mapping[str, Any]) -> SampleSpec:
    form = stored["form"]
    return SampleSpec.of(
        form["shape"], form["raw_values"], preprocessing_from_config(form.get("reading"))
    )


def _has_record(stored: Mapping[str, Any], arguments: Mapping[str, Any], folder: Path) -> bool:
    """Return whether the folder's `samples.csv` lists the samples that these arguments ask for."""
    if "form" not in stored:
        return False
    before, now = (
        {name: list(x) if isinstance(x, tuple) else x for name, x in checked.items()}
        for checked in map(checked_load_arguments, (stored["data"], arguments))
    )
    compared = now.keys() - {"source", "skip_unreadable", "multi_label"}  # the data may have moved
    return all(before.get(name) == now[name] for name in compared) and (folder / SAMPLES).is_file()


def with_stored_splits(stored: Mapping[str, Any], data: ImageData, folder: Path) -> ImageData:
    """Give newly loaded data the splits of the run or search in a folder, where it can."""
    arguments = load_arguments(data)
    if _has_record(stored, arguments, folder) and not _migrate.lacks_arguments(stored, arguments):
        return with_recorded_splits(data, _sample_spec_in(stored), folder / SAMPLES)
    if arguments["source"] == IN_MEMORY or ("form" in stored and not (folder / SAMPLES).is_file()):
        return data
    return reload_run_data(stored, arguments, folder)


def verified_run_data(folder: RunFolder, options: Mapping[str, Any], remedy: str) -> ImageData:
    """Return a run's data, split as it was, or refuse. `options` say where it is now."""
    plan = read_json(folder.plan)
    arguments = {**plan["data"], **options}
    try:
        data = reload_run_data(plan, arguments, folder.path)
    except DataMismatchError:
        raise
    except (OSError, ValueError) as error:
        raise ValueError(f"{error} If the run's data has moved: {remedy}") from error
    if fingerprint(data) != plan["fingerprint"]:
        raise ValueError(
            f"{arguments['source']} is not the data that this run was trained on, so its splits "
            f"cannot be found. {remedy}"
        )
    return data


def find_run_folder(model: Path) -> RunFolder | None:
    """Return the run folder that is at this path, or that holds this model or export."""
    folders = map(RunFolder, (model, model.parent))
    return next((folder for folder in folders if folder.plan.is_file()), None)


def load_seen_samples(path: Path, source: str | None = None) -> SeenSamples:
    """Return what the model at `path` has learned from. Only its run folder can tell.

    A run without `seen.npz` has its data read again: at the stored path, or else at `source`.
    """
    if (folder := find_run_folder(path)) is None:
        return SeenSamples()
    if folder.seen.is_file():
        return SeenSamples.load(folder.seen)
    with warnings.catch_warnings(action="ignore"):
        for options in [{}, {"source": source}] if source else [{}]:
            with contextlib.suppress(ValueError, OSError):
                return SeenSamples.of(verified_run_data(folder, options, ""))
        if folder.record.is_file():
            return SeenSamples.listed_in(folder.record)
        with contextlib.suppress(ValueError, OSError):  # its splits are lost
            return SeenSamples.of_all(reload(read_json(folder.plan)["data"]))
    return SeenSamples()


# What the model objects in this process have learned from. This is kept outside them, so that no
# way of saving one can include it.
seen_in_this_process: MutableMapping[keras.Model, SeenSamples] = weakref.WeakKeyDictionary()


def samples_seen_by(model: keras.Model) -> SeenSamples:
    """Return the samples that a model, or any layer or model inside it, has learned from."""
    inherited = SeenSamples()
    for part in _compat.all_layers(model):
        path = getattr(part, "loaded_from", None)
        seen = seen_in_this_process.get(part) or (
            load_seen_samples(path) if path else SeenSamples()
        )
        if not seen and (path or getattr(part, "value_scale", None)):
            warnings.warn(
                f"It is not known which samples {path or part.name} was trained on. If they are "
                "among this run's test samples, the score will be too high. To have that "
                "checked, load the model from its run folder, with `models.load_model` or "
                "--backbone.",
                stacklevel=2,
            )
        inherited |= seen
    return inherited


def copy_model(model: keras.Model) -> keras.Model:
    """Return a saved and loaded copy, which is known to have learned from the same samples."""
    copy = saved_and_loaded(model)
    for original, part in zip(*map(_compat.all_layers, (model, copy)), strict=True):
        if path := getattr(original, "loaded_from", None):
            part.loaded_from = path
        if original in seen_in_this_process:
            seen_in_this_process[part] = seen_in_this_process[original]
    return copy


def predictions_of(folder: RunFolder, data: ImageData) -> Predictions:
    """Return the test predictions that the run stored, or else compute them."""
    if folder.predictions.is_file():
        return Predictions.load(folder.predictions)
    return Predictions.of(load_predictor(folder.path), data.test)


def finished_run(folder: RunFolder) -> tuple[Results, Findings]:
    """Return the results and the test predictions of a run, a study or an evaluation."""
    if not folder.results.is_file():
        raise ValueError(
            f"{folder.path} is not a finished run. Name a folder that `keras-capsules train` or "
            "`evaluate --output-dir` wrote, and finish it with --resume if it was stopped."
        )
    results = read_json(folder.results)
    if folder.predictions.is_file():
        predictions = [Predictions.load(folder.predictions)]
    elif parts := folder.parts():
        predictions = [x for part in parts for x in finished_run(part)[1].seeds]
        predictions = predictions if "seeds" in results else [Predictions.joined(predictions)]
    else:
        remedy = f"{folder.path} stores no predictions, so put it back."
        predictions = [predictions_of(folder, verified_run_data(folder, {}, remedy))]
    return results, Findings(predictions, results["seed"])
