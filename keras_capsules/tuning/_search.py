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
from keras_capsules.data import ImageData, _runs
from keras_capsules.models import _storage
from keras_capsules.training import Recipe, _batches, _recipes, train
from keras_capsules.training._choosing import choose
from keras_capsules.training._run_folder import RunFolder
from keras_capsules.tuning import _engine, _report
from keras_capsules.tuning._hypermodels import CapsuleHyperModel, as_builder

_DEFAULT_TRIALS = 10
_DEFAULT_EPOCHS = 4


def search(
    data: ImageData,
    output_dir: PathLike,
    *,
    model: Any = None,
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
        model: In place of the recipe's: a function `build(input_shape, num_classes, **arguments)`,
            whose arguments `space` may vary; or a model, of which each trial trains a copy. The
            learning rate is always searched.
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
    build = as_builder(model, data.image_shape)
    recipe, entry = choose(recipe or Recipe(), build)
    epochs = recipe.epochs or _DEFAULT_EPOCHS
    recipe = _recipes.completed(dataclasses.replace(recipe, epochs=epochs), entry, data)
    _batches.training_batches(recipe, data)  # refuses a bad recipe before anything is written
    hypermodel = CapsuleHyperModel(
        data.image_shape,
        len(data.class_names),
        model=build,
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
    identity: dict[str, Any] = {
        "fingerprint": _runs.fingerprint(data),
        "space": json.loads(json.dumps(rules)),
        "algorithm": algorithm,
        "settings": _recipes.as_json(recipe),
    }
    if not _recipes.is_built_in(entry):
        identity["network"] = _checked_network(hypermodel, data)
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
    chosen = {name: rows[0][name] for name in hypermodel._space}
    best = dataclasses.replace(hypermodel._with(chosen), epochs=final_epochs or epochs)
    first = next(row for row in rows if row["trial"] == 0)[_engine.OBJECTIVE]
    content = {
        "trial": rows[0]["trial"],
        "val_accuracy": rows[0][_engine.OBJECTIVE],
        "default_val_accuracy": first,
        "hyperparameters": chosen,
        "settings": _recipes.as_json(best),
        "data": _runs.load_arguments(data),
    }
    write_json(folder / "best.json", content)
    before = "failed" if first is None else f"{first:.2%}"
    say(f"Validation accuracy: default {before}, best {content['val_accuracy']:.2%}. Retraining.")

    run = RunFolder(folder / "best")
    if (
        run.plan.exists()
        and _recipes.as_json(_recipes.load_recipe(run.plan)) != content["settings"]
    ):
        run.path.rename(unused_path(folder / "earlier-best"))
    train(data, run.path, model=build, recipe=best, resume=True, verbose=verbose)
    return content


def _checked_network(hypermodel: CapsuleHyperModel, data: ImageData) -> list[list[int]]:
    """The shapes of a user's model, which is refused if it cannot give fair trials and a run."""
    first, second = (hypermodel._default_model(_batches.task_of(data)) for _ in range(2))
    if set(map(id, first.trainable_weights)) & set(map(id, second.trainable_weights)):
        raise ValueError(
            "The builder gives each model the same trainable layers, so each trial would go on "
            "from the last. Make the layers inside the builder, or pass a model instead."
        )
    _batches.for_fit(first, hypermodel._recipe, data)  # refuses a loss that the labels do not suit
    return _storage.weight_shapes(_storage.checked_copy(first))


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
    content = read_json(file)
    content["settings"] = _recipes.stored_settings(content["settings"])
    for key, stored in content.items():
        if isinstance(stored, dict):  # a later release may add settings
            changed = {k: value for k, value in stored.items() if value != identity[key].get(k)}
            difference = changed and f"other {key} ({json.dumps(changed)})"
        else:
            what = {"fingerprint": "other data", "network": "another network"}
            difference = stored != identity.get(key) and what.get(key, f"the {stored} algorithm")
        if difference:
            raise ValueError(
                f"{folder} holds a search made with {difference}. It was left as it is. "
                "Repeat that search's options to resume it, or choose another folder."
            )
