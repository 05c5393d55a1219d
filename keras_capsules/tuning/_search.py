"""A whole search: its folder, its trials, and the retrained best setting."""

import dataclasses
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_capsules import _checks
from keras_capsules._files import (
    PathLike,
    printable,
    write_json,
)
from keras_capsules.data import ImageData, _runs
from keras_capsules.evaluation._tables import label
from keras_capsules.models import _storage
from keras_capsules.training import Recipe, _batches, _defaults, _memory, _monitor, _recipes, train
from keras_capsules.training._choosing import choose
from keras_capsules.training._starting import as_builder, check_fresh_layers
from keras_capsules.tuning import _engine, _folder, _report
from keras_capsules.tuning._hypermodels import CapsuleHyperModel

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
    """Search for the best validation score, then train the best setting as an ordinary run.

    The first trial is the default setting. Called again on its folder, a search goes on without
    repeating a finished trial, but tries again those that ran out of memory. KerasTuner's
    `KERASTUNER_*` variables make it a chief or a worker.

    Args:
        data: From `keras_capsules.data.load`. No trial sees its test split.
        output_dir: The search folder.
        model: In place of the recipe's: a function `build(input_shape, num_classes, **arguments)`,
            whose arguments `space` may vary; or a model, of which each trial trains a copy. The
            learning rate is always searched.
        recipe: The model, and the settings that are not searched. Its `epochs` (by default 4) are
            those of one trial, or for Hyperband the most. Its `monitor` is the score.
        space: Changes to the space, by name: a value fixes it, a list gives choices, and a tuple
            `(low, high)` gives a range.
        algorithm: `"bayesian"`, `"hyperband"` or `"random"`.
        max_trials: By default 10; for Hyperband, one whole pass.
        final_epochs: For the retraining. By default as many as in a trial.
        verbose: Show each trial and the ranked table.

    Returns:
        The content of `best.json`. Workers get an empty dict.

    Raises:
        FileExistsError: If another search is using the folder, or it holds something else.
    """
    _checks.choice("algorithm", algorithm, _engine.ALGORITHMS)
    if max_trials is None and algorithm != "hyperband":
        max_trials = _DEFAULT_TRIALS
    for name, value in (("max_trials", max_trials), ("final_epochs", final_epochs)):
        if value is not None:
            _checks.whole(name, value)
    build = as_builder(model, data.image_shape)
    recipe, entry = choose(recipe or Recipe(), build)
    if recipe.folds:
        raise ValueError(
            "A search has no `folds`. Search first, then train its best.json in folds."
        )
    recipe = _recipes.going_on_from(recipe, Path(output_dir, _folder.IDENTITY))
    batch_is_stated = recipe.batch_size is not None
    epochs = recipe.epochs or max(_DEFAULT_EPOCHS, (recipe.frozen_epochs or 0) + 1)
    recipe = _defaults.completed(dataclasses.replace(recipe, epochs=epochs), entry, data)
    _batches.check(recipe, data)
    _monitor.check(recipe.monitor, data.validation)
    score = _engine.objective(recipe)
    hypermodel = CapsuleHyperModel(
        data.image_shape,
        len(data.class_names),
        model=build,
        space=space,
        recipe=recipe,
        multi_label=data.multi_label,
        pixel_range=data.pixel_range if _batches.task_of(data).raw_values else None,
    )

    default = hypermodel._default_model(_batches.task_of(data))
    _memory.check_step(default, recipe.batch_size or 1, batch_is_stated)
    del default

    folder, say = Path(output_dir), print if verbose else lambda *lines, **kwargs: None
    with _folder.held(folder):
        data = _runs.as_stored(data, _folder.stored_fingerprint(folder))
        _folder.claim(folder, _identity(data, hypermodel, recipe, entry, algorithm))
        start = f"Searching in {printable(folder)}. Repeat the command to resume."
        say(data, start, sep="\n", flush=True)

        state = folder / "oracle.json"
        oracle = _engine.make_oracle(algorithm, state, max_trials, recipe)
        with tempfile.TemporaryDirectory() as scratch:  # for the files that KerasTuner insists on
            tuner = _engine.Tuner(oracle, hypermodel, directory=scratch)
            if state.exists() and not _folder.is_worker():
                oracle.reload()
            tuner.search(data, {}, verbose)
        if _folder.is_worker():
            return {}

        rows = _report.ranked(oracle, hypermodel)
        say(_report.table(rows))
        _report.write(rows, oracle, folder, score)
        best, content = _best(rows, hypermodel, data, final_epochs or epochs)
        write_json(folder / "best.json", content)
        first, top = content[f"default_{score}"], content[score]
        before = "failed" if first is None else f"{first:.2%}"
        say(f"Validation {label(recipe.monitor)}: default {before}, best {top:.2%}. Retraining.")
        run = _folder.for_best(folder, content["settings"])
        train(data, run, model=build, recipe=best, resume=True, verbose=verbose)
    return content


def _identity(
    data: ImageData, hypermodel: CapsuleHyperModel, recipe: Recipe, entry: Any, algorithm: str
) -> dict[str, Any]:
    """What a search must share with a stored one in order to go on from it."""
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
    return identity


def _best(
    rows: list[dict[str, Any]], hypermodel: CapsuleHyperModel, data: ImageData, epochs: int
) -> tuple[Recipe, dict[str, Any]]:
    """The best trial's recipe, and the content of `best.json`."""
    chosen = {name: rows[0][name] for name in hypermodel._space}
    best = _defaults.with_epochs(hypermodel._with(chosen), epochs)
    score = _engine.objective(best)
    first = next(row for row in rows if row["trial"] == 0)[score]
    content = {
        "trial": rows[0]["trial"],
        score: rows[0][score],
        f"default_{score}": first,
        "hyperparameters": chosen,
        "settings": _recipes.as_json(best),
        "data": _runs.load_arguments(data),
    }
    return best, content


def _checked_network(hypermodel: CapsuleHyperModel, data: ImageData) -> list[list[int]]:
    """The shapes of a user's model, which is refused if it cannot give fair trials and a run."""
    first, second = (hypermodel._default_model(_batches.task_of(data)) for _ in range(2))
    check_fresh_layers(first, second, "trial")
    _batches.for_fit(first, hypermodel._recipe, data)  # refuses a loss that the labels do not suit
    return _storage.weight_shapes(_storage.checked_copy(first))
