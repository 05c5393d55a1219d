"""A whole search: its folder, its trials, and the retrained best setting."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_capsules import _checks
from keras_capsules._files import (
    PathLike,
    is_occupied,
    read_json,
    unused_path,
    write_csv,
    write_json,
)
from keras_capsules.data import ImageData
from keras_capsules.training import Recipe, _recipes, train
from keras_capsules.training._run_folder import RunFolder
from keras_capsules.tuning import _engine, _report
from keras_capsules.tuning._hypermodels import HYPERMODELS

_DEFAULT_TRIALS = 10
_DEFAULT_EPOCHS = 4


def search(
    data: ImageData,
    output_dir: PathLike,
    *,
    recipe: Recipe | None = None,
    space: Mapping[str, Any] | None = None,
    algorithm: str = "bayesian",
    max_trials: int | None = None,
    final_epochs: int | None = None,
    verbose: bool = True,
) -> dict[str, Any]:
    """Search for the best validation accuracy, then train the best setting as an ordinary run.

    The first trial is the default setting. Called again on its folder, a search goes on without
    repeating a finished trial. KerasTuner's `KERASTUNER_*` variables make it a chief or a worker.

    Args:
        data: From `keras_capsules.data.load`. No trial sees its test split.
        output_dir: The search folder.
        recipe: The model, and the settings that are not searched. Its `epochs` (by default 4) are
            those of one trial, or for Hyperband the most.
        space: Changes to the space, by name: a value fixes it, a list gives choices, and a tuple
            `(low, high)` gives a range.
        algorithm: `"bayesian"`, `"hyperband"` or `"random"`.
        max_trials: By default 10; for Hyperband, one whole pass.
        final_epochs: For the retraining. By default as many as in a trial.
        verbose: Show each trial and the ranked table.

    Returns:
        The content of `best.json`. Workers get an empty dict.
    """
    _checks.choice("algorithm", algorithm, _engine.ALGORITHMS)
    if max_trials is None and algorithm != "hyperband":
        max_trials = _DEFAULT_TRIALS
    for name, value in (("max_trials", max_trials), ("final_epochs", final_epochs)):
        if value is not None:
            _checks.whole(name, value)
    recipe = recipe or Recipe()
    epochs = recipe.epochs or _DEFAULT_EPOCHS
    recipe = _recipes.completed(dataclasses.replace(recipe, epochs=epochs), data)
    _recipes.training_batches(recipe, data)  # refuses a bad recipe before anything is written
    hypermodel = HYPERMODELS[recipe.model](
        data.image_shape,
        len(data.class_names),
        space=space,
        recipe=recipe,
        multi_label=data.multi_label,
    )

    folder, state = Path(output_dir), Path(output_dir, "oracle.json")
    distributed = "KERASTUNER_ORACLE_IP" in os.environ
    worker = distributed and "chief" not in os.environ.get("KERASTUNER_TUNER_ID", "")
    rules = {
        name: {"range" if isinstance(rule, tuple) else "values": rule}
        for name, rule in hypermodel._space.items()
    }
    identity = {
        "fingerprint": data._fingerprint,
        "space": json.loads(json.dumps(rules)),
        "algorithm": algorithm,
        "settings": _recipes.as_json(recipe),
    }
    _claim(folder, identity, worker)
    say = print if verbose else lambda *lines, **kwargs: None
    say(data, f"Searching in {folder}. Repeat the command to resume.", sep="\n", flush=True)

    oracle = _engine.make_oracle(algorithm, state, max_trials, epochs, recipe.seed)
    with tempfile.TemporaryDirectory() as scratch:  # for the files that KerasTuner insists on
        tuner = _engine.Tuner(oracle, hypermodel, directory=scratch)
        if state.exists() and not worker:
            oracle.reload()
        tuner.search(data, verbose)
    if worker:
        return {}

    rows = _report.ranked(oracle, hypermodel)
    write_csv(folder / "trials.csv", rows)
    say(_report.table(rows))
    if rows[0]["status"] != "completed":
        raise RuntimeError(
            f"All {len(rows)} trials failed. Narrow the space, such as to lower learning rates."
        )
    _report.plot(rows, oracle.hyperparameters.space, folder / "trials.png")
    best = dataclasses.replace(hypermodel._recipe_for(rows[0]), epochs=final_epochs or epochs)
    default = next(row for row in rows if row["trial"] == 0)[_engine.OBJECTIVE]
    content = {
        "trial": rows[0]["trial"],
        "val_accuracy": rows[0][_engine.OBJECTIVE],
        "default_val_accuracy": default,
        "hyperparameters": hypermodel._arguments(rows[0]),
        "settings": _recipes.as_json(best),
        "data": data._arguments,
    }
    write_json(folder / "best.json", content)
    before = "failed" if default is None else f"{default:.2%}"
    say(f"Validation accuracy: default {before}, best {content['val_accuracy']:.2%}. Retraining.")

    run = RunFolder(folder / "best")
    if (
        run.plan.exists()
        and _recipes.as_json(_recipes.load_recipe(run.plan)) != content["settings"]
    ):
        run.path.rename(unused_path(folder / "earlier-best"))
    train(data, run.path, recipe=best, resume=True, verbose=verbose)
    return content


def _claim(folder: Path, identity: dict[str, Any], worker: bool) -> None:
    """Mark a new folder as this search's, or check that an old one is."""
    file = folder / "search.json"
    if is_occupied(folder) and not file.is_file():
        raise FileExistsError(
            f"{folder} exists and is not a search folder. Choose a new or empty folder."
        )
    if not file.is_file():
        if not worker:
            write_json(file, identity)
        return
    for key, stored in read_json(file).items():
        if isinstance(stored, dict):  # a later release may add settings
            changed = [name for name in stored if stored[name] != identity[key].get(name)]
            difference = changed and f"other {key} ({', '.join(changed)})"
        else:
            what = "other data" if key == "fingerprint" else f"the {stored} algorithm"
            difference = stored != identity[key] and what
        if difference:
            raise ValueError(
                f"{folder} holds a search made with {difference}. It was left as it is. "
                "Repeat that search's options to resume it, or choose another folder."
            )
