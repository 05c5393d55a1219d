"""The data and the test predictions of a stored run, and the samples that its model knows."""

import contextlib
import warnings
import weakref
from collections.abc import Mapping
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

_FROM_PYTHON = (
    "No command can read that again. To go on, pass the same data to `training.train` with "
    "resume=True. To score other data, name it."
)


class DataMismatchError(ValueError):
    """The data of a stored run or search is there, but gives other samples today."""

    def __init__(self, source: str, why: str) -> None:
        lead = f"{source} does not give the samples that were trained on."
        super().__init__(
            f"{'The data was passed in Python.' if source == IN_MEMORY else lead} {why}"
        )
        self.source = source


def reload_run_data(
    stored: Mapping[str, Any], arguments: Mapping[str, Any], folder: Path
) -> ImageData:
    """`data.load` for the run or search in a folder. The caller checks the `fingerprint`.

    Unless the arguments ask for other samples than the stored ones, it is read in the stored form,
    and divided as `samples.csv` says.
    """
    source, why = arguments.get("source") or "The sample", _migrate.explain_other_samples(stored)
    if source == IN_MEMORY:
        raise DataMismatchError(source, _FROM_PYTHON)
    if not why:
        if not _has_record(stored, arguments, folder):
            return reload(arguments)
        return reload({**stored["data"], **arguments}, _form_in(stored), folder / SAMPLES)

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


def _form_in(stored: Mapping[str, Any]) -> SampleSpec:
    form = stored["form"]
    return SampleSpec.of(
        form["shape"], form["raw_values"], preprocessing_from_config(form.get("reading"))
    )


def _has_record(stored: Mapping[str, Any], arguments: Mapping[str, Any], folder: Path) -> bool:
    """Whether the folder lists the samples that these arguments ask for."""
    return (
        "form" in stored and _ask_alike(stored["data"], arguments) and (folder / SAMPLES).is_file()
    )


def _ask_alike(stored: Mapping[str, Any], arguments: Mapping[str, Any]) -> bool:
    """Whether they differ in nothing but the data's place, and in what `arguments` leave open."""
    before, now = checked_load_arguments(stored), checked_load_arguments(arguments)
    ignored = {"source", "skip_unreadable", "multi_label"}
    return all(_as_json(before.get(key)) == _as_json(now[key]) for key in now.keys() - ignored)


def _as_json(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def with_stored_splits(stored: Mapping[str, Any], data: ImageData, folder: Path) -> ImageData:
    """The run's or search's own splits of data that was loaded anew. Or else that data."""
    arguments = load_arguments(data)
    if _has_record(stored, arguments, folder) and not _migrate.lacks_arguments(stored, arguments):
        return with_recorded_splits(data, _form_in(stored), folder / SAMPLES)
    if arguments["source"] == IN_MEMORY or ("form" in stored and not (folder / SAMPLES).is_file()):
        return data
    return reload_run_data(stored, arguments, folder)


def verified_run_data(folder: RunFolder, options: Mapping[str, Any], remedy: str) -> ImageData:
    """A run's data, split as it was. `options` say where it is now."""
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
    """The run that this is the folder of, or whose folder holds this model or export."""
    folders = map(RunFolder, (model, model.parent))
    return next((folder for folder in folders if folder.plan.is_file()), None)


def seen_by(place: Path, source: str | None = None) -> SeenSamples:
    """Return what the model at `place` has learned from. Only its run folder can tell.

    A run without `seen.npz` has its data read again: at its own place, or else at `source`.
    """
    if (folder := find_run_folder(place)) is None:
        return SeenSamples()
    if folder.seen.is_file():
        return SeenSamples.load(folder.seen)
    with warnings.catch_warnings(action="ignore"):
        for options in ({}, {"source": source})[: 2 if source else 1]:
            with contextlib.suppress(ValueError, OSError):
                return SeenSamples.of(verified_run_data(folder, options, ""))
        if folder.record.is_file():
            return SeenSamples.listed_in(folder.record)
        with contextlib.suppress(ValueError, OSError):  # its splits are lost
            return SeenSamples.of_all(reload(read_json(folder.plan)["data"]))
    return SeenSamples()


# What the model objects in this process have learned from. It is kept beside them, so that no way
# of saving one can include it.
_remembered: "weakref.WeakKeyDictionary[keras.Model, SeenSamples]" = weakref.WeakKeyDictionary()


def remember(model: keras.Model, seen: SeenSamples) -> None:
    _remembered[model] = seen


def samples_seen_by(model: keras.Model) -> SeenSamples:
    """Return what a model that is about to be trained knows, itself or through its parts."""
    inherited = SeenSamples()
    for part in _compat.all_layers(model):
        place = getattr(part, "loaded_from", None)
        own = _remembered.get(part) or (seen_by(place) if place else SeenSamples())
        if not own and (place or getattr(part, "value_scale", None)):
            warnings.warn(
                f"It is not known which samples {place or part.name} was trained on. If they are "
                "among this run's test samples, the score will be too high. To have that "
                "checked, load the model from its run folder, with `models.load_model` or "
                "--backbone.",
                stacklevel=2,
            )
        inherited |= own
    return inherited


def copy_of(model: keras.Model) -> keras.Model:
    """Return a copy that has been through a file, and is known to have learned from the same."""
    copy = saved_and_loaded(model)
    for original, part in zip(*map(_compat.all_layers, (model, copy)), strict=True):
        if place := getattr(original, "loaded_from", None):
            part.loaded_from = place
        if original in _remembered:
            remember(part, _remembered[original])
    return copy


def predictions_of(folder: RunFolder, data: ImageData) -> Predictions:
    """Those that the run stored, or else its model's."""
    if folder.predictions.is_file():
        return Predictions.load(folder.predictions)
    return Predictions.of(load_predictor(folder.path), data.test)


def finished_run(folder: RunFolder) -> tuple[Results, Findings]:
    """The results and the test predictions of a run, a study or an evaluation."""
    if not folder.results.is_file():
        raise ValueError(
            f"{folder.path} is not a finished run. Name a folder that `keras-capsules train` or "
            "`evaluate --output-dir` wrote, and finish it with --resume if it was stopped."
        )
    results = read_json(folder.results)
    if folder.predictions.is_file():
        found = [Predictions.load(folder.predictions)]
    elif parts := folder.parts():
        found = [x for part in parts for x in finished_run(part)[1].seeds]
        found = found if "seeds" in results else [Predictions.joined(found)]
    else:
        data = verified_run_data(
            folder, {}, f"{folder.path} stores no predictions, so put it back."
        )
        found = [predictions_of(folder, data)]
    return results, Findings(found, results["seed"])
