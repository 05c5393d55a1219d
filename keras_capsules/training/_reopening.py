"""The data and the test predictions of a stored run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_capsules import _migrate
from keras_capsules._files import read_json
from keras_capsules.data import ImageData, fingerprint, reload
from keras_capsules.evaluation import Predictions
from keras_capsules.export import load_predictor
from keras_capsules.training._run_folder import Results, RunFolder


class OtherReadingError(ValueError):
    """The data of a stored run or search is there, but gives other samples today."""

    def __init__(self, source: str, why: str) -> None:
        super().__init__(f"{source} does not give the samples that were trained on. {why}")
        self.source = source


def data_of(stored: Mapping[str, Any], arguments: dict[str, Any]) -> ImageData:
    """`data.load` for a stored run or search. The caller checks that the data is unchanged."""
    source, why = arguments.get("source") or "The sample", _migrate.other_reading(stored)

    def is_same(data: ImageData) -> bool:
        return bool(fingerprint(data) == stored["fingerprint"])

    try:
        data = _migrate.load_data(reload, arguments, is_same)
    except ValueError as error:
        if why and Path(source).exists():
            raise OtherReadingError(source, f"{why} Reading it fails: {error}") from error
        raise
    if why and not is_same(data):
        raise OtherReadingError(source, why)
    return data


def unchanged_data(folder: RunFolder, options: Mapping[str, Any], remedy: str) -> ImageData:
    """A run's data, split as it was. `options` say where it is now."""
    plan = read_json(folder.plan)
    arguments = {**plan["data"], **options}
    try:
        data = data_of(plan, arguments)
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


def predictions_of(folder: RunFolder, data: ImageData) -> Predictions:
    """Those that the run stored, or else its model's."""
    if folder.predictions.is_file():
        return Predictions.load(folder.predictions)
    return Predictions.of(load_predictor(folder.path), data.test)


def finished_run(folder: RunFolder) -> tuple[Results, Predictions]:
    """A run's results and its test predictions; for a cross-validation, those out of fold."""
    if not folder.results.is_file():
        raise ValueError(
            f"{folder.path} is not a finished run. Name a folder that `keras-capsules train` "
            "wrote, and finish it with --resume if it was stopped."
        )
    results = read_json(folder.results)
    if folder.predictions.is_file():
        return results, Predictions.load(folder.predictions)
    if "folds" in results:
        folds = [finished_run(folder.fold(k + 1))[1] for k in range(len(results["folds"]))]
        return results, Predictions.out_of_fold(folds)
    data = unchanged_data(folder, {}, f"{folder.path} stores no predictions, so put it back.")
    return results, predictions_of(folder, data)
