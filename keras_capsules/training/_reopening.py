"""The data and the test predictions of a stored run, and the samples that its model knows."""

import contextlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from keras_capsules import _compat, _migrate
from keras_capsules._files import read_json
from keras_capsules.data import (
    Form,
    ImageData,
    Seen,
    completed,
    fingerprint,
    load_arguments,
    reload,
)
from keras_capsules.evaluation import Findings, Predictions
from keras_capsules.export import load_predictor
from keras_capsules.task import restored_provenance
from keras_capsules.training._run_folder import SAMPLES, Results, RunFolder


class OtherReadingError(ValueError):
    """The data of a stored run or search is there, but gives other samples today."""

    def __init__(self, source: str, why: str) -> None:
        super().__init__(f"{source} does not give the samples that were trained on. {why}")
        self.source = source


def data_of(stored: Mapping[str, Any], arguments: Mapping[str, Any], folder: Path) -> ImageData:
    """`data.load` for the run or search in a folder. The caller checks the `fingerprint`.

    Unless the arguments ask for other samples than the stored ones, it is read in the stored form,
    and divided as `samples.csv` says.
    """
    source, why = arguments.get("source") or "The sample", _migrate.other_reading(stored)
    if not why:
        if not (_ask_alike(stored["data"], arguments) and (folder / SAMPLES).is_file()):
            return reload(arguments)
        form = stored["form"]
        reading = restored_provenance(form)["reading"]
        found = Form.of(form["shape"], form["raw_values"], reading)
        return reload({**stored["data"], **arguments}, found, folder / SAMPLES)

    def is_same(data: ImageData) -> bool:
        return bool(fingerprint(data) == stored["fingerprint"])

    try:
        data = _migrate.load_data(reload, arguments, is_same)
    except ValueError as error:
        if Path(source).exists():
            raise OtherReadingError(source, f"{why} Reading it fails: {error}") from error
        raise
    if not is_same(data):
        raise OtherReadingError(source, why)
    return data


def _ask_alike(stored: Mapping[str, Any], arguments: Mapping[str, Any]) -> bool:
    """Whether they differ in nothing but the data's place, and in what `arguments` leave open."""
    before, now = completed(stored), completed(arguments)
    ignored = {"source", "skip_unreadable"}
    return all(_as_json(before.get(key)) == _as_json(now[key]) for key in now.keys() - ignored)


def _as_json(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def as_stored(stored: Mapping[str, Any], data: ImageData, folder: Path) -> ImageData:
    """The run's or search's own splits of data that was loaded anew. Or else that data."""
    arguments = load_arguments(data)
    if fingerprint(data) == stored["fingerprint"] and _migrate.gives_its_folds(stored, arguments):
        return data
    return data_of(stored, arguments, folder)


def unchanged_data(folder: RunFolder, options: Mapping[str, Any], remedy: str) -> ImageData:
    """A run's data, split as it was. `options` say where it is now."""
    plan = read_json(folder.plan)
    arguments = {**plan["data"], **options}
    try:
        data = data_of(plan, arguments, folder.path)
    except OtherReadingError:
        raise
    except (OSError, ValueError) as error:
        raise ValueError(f"{error} If the run's data has moved: {remedy}") from error
    if fingerprint(data) != plan["fingerprint"]:
        raise ValueError(
            f"{arguments['source']} is not the data that this run was trained on, so its splits "
            f"cannot be found. {remedy}"
        )
    return data


def run_around(model: Path) -> RunFolder | None:
    """The run that this is the folder of, or whose folder holds this model or export."""
    folders = map(RunFolder, (model, model.parent))
    return next((folder for folder in folders if folder.plan.is_file()), None)


def seen_by(model: object, place: Path | None, source: str | None = None) -> Seen:
    """What a model that was loaded from `place` has learned from, as far as that is known.

    A run that kept no record has its data read again: at its own place, or else at `source`.
    """
    marked, folder = Seen.marked(getattr(model, "seen", None)), place and run_around(place)
    if folder and folder.seen.is_file():
        return Seen.load(folder.seen) | marked
    if marked or not folder:
        return marked
    with warnings.catch_warnings(action="ignore"):
        for options in ({}, {"source": source})[: 2 if source else 1]:
            with contextlib.suppress(ValueError, OSError):
                return Seen.of(unchanged_data(folder, options, ""))
        with contextlib.suppress(ValueError, OSError):  # its splits are lost
            return Seen.of_all(reload(read_json(folder.plan)["data"]))
    return marked


def inherited_by(model: keras.Model) -> Seen:
    """What a model that is about to be trained knows already, itself or through its parts."""
    found = Seen()
    for part in _compat.all_layers(model):
        place = getattr(part, "loaded_from", None)
        found |= (own := seen_by(part, place))
        if place and not own and run_around(place):
            warnings.warn(
                f"It is not known which samples {place} was trained on, as its run's data is gone. "
                "If they are among this run's test samples, the score will be too high.",
                stacklevel=2,
            )
    return found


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
        data = unchanged_data(folder, {}, f"{folder.path} stores no predictions, so put it back.")
        found = [predictions_of(folder, data)]
    return results, Findings(found, results["seed"])
