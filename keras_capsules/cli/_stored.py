"""The data and the test predictions of a stored run."""

from typing import Any

from keras_capsules._files import read_json
from keras_capsules.data import ImageData
from keras_capsules.data._runs import fingerprint, reload
from keras_capsules.evaluation._predictions import Predictions
from keras_capsules.training import _results
from keras_capsules.training._run_folder import RunFolder


def unchanged_data(folder: RunFolder, options: dict[str, Any], remedy: str) -> ImageData:
    plan = read_json(folder.plan)
    loading = {**plan["data"], **options}
    try:
        loaded = reload(loading, plan["fingerprint"])
    except (OSError, ValueError) as error:
        raise ValueError(f"{error} If the run's data has moved: {remedy}") from error
    if fingerprint(loaded) != plan["fingerprint"]:
        raise ValueError(
            f"{loading['source']} is not the data that this run was trained on, so its splits "
            f"cannot be found. {remedy}"
        )
    return loaded


def finished(folder: RunFolder) -> tuple[dict[str, Any], Predictions]:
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
        folds = [finished(folder.fold(k + 1))[1] for k in range(len(results["folds"]))]
        return results, Predictions.out_of_fold(folds)
    loaded = unchanged_data(folder, {}, f"{folder.path} stores no predictions, so put it back.")
    return results, _results.test_predictions(folder, loaded)
