"""A whole search: its folder, its trials, and the retrained best setting."""

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

from keras_capsules import _checks
from keras_capsules._files import PathLike, printable, write_json
from keras_capsules.data import ImageData, load_arguments, without_seen, write_sample_table
from keras_capsules.evaluation import metric_label
from keras_capsules.models import NamedModel, SearchRanges, checked_copy, weight_shapes
from keras_capsules.training import (
    SAMPLES,
    ModelSource,
    Recipe,
    Run,
    Settings,
    as_builder,
    check_data,
    check_fresh_layers,
    check_step,
    check_validation,
    checked_strategy,
    complete_settings,
    data_description,
    execute_run,
    fit_arguments,
    folder_lock,
    is_built_in,
    resolve_model,
    samples_seen_by,
    task_for_data,
    with_stored_splits,
)
from keras_capsules.tuning import _engine, _ranking, _search_folder
from keras_capsules.tuning._search_space import SearchSpace

_DEFAULT_TRIALS = 10
_DEFAULT_EPOCHS = 4


def search(
    data: ImageData,
    output_dir: PathLike,
    *,
    model: ModelSource = None,
    recipe: Recipe | None = None,
    space: SearchRanges | None = None,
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
    _checks.one_of("algorithm", algorithm, _engine.ALGORITHMS)
    if max_trials is None and algorithm != "hyperband":
        max_trials = _DEFAULT_TRIALS
    for name, value in (("max_trials", max_trials), ("final_epochs", final_epochs)):
        if value is not None:
            _checks.integer(name, value)
    folder, say = Path(output_dir), print if verbose else lambda *lines, **kwargs: None
    if earlier := _search_folder.stored_search(folder):
        data = with_stored_splits(earlier, data, folder)
    searched = _checked_space(data, recipe or Recipe(), model, space or {}, earlier)
    if not earlier:
        data = without_seen(data, samples_seen_by(searched.first_model()))
    score = _engine.objective(searched.settings)

    with _search_folder.held(folder):
        _search_folder.claim(folder, searched.settings, _identity(data, searched, algorithm))
        if not (_search_folder.is_worker() or (folder / SAMPLES).exists()):
            write_sample_table(data, folder / SAMPLES)
        start = f"Searching in {printable(folder)}. Repeat the command to resume."
        say(data, start, sep="\n", flush=True)

        state = folder / "oracle.json"
        oracle = _engine.make_oracle(algorithm, state, max_trials, searched)
        with tempfile.TemporaryDirectory() as scratch:  # for the files that KerasTuner insists on
            tuner = _engine.Tuner(oracle, directory=scratch)
            if state.exists() and not _search_folder.is_worker():
                oracle.reload()
            tuner.search(searched, data, {}, verbose)
        if _search_folder.is_worker():
            return {}

        rows = _ranking.ranked(oracle, searched)
        say(_ranking.table(rows))
        _ranking.write(rows, oracle, folder, score)
        best, content = _best(rows, searched, data, final_epochs or searched.settings.epochs)
        write_json(folder / "best.json", content)
        first, top = content[f"default_{score}"], content[score]
        before = "failed" if first is None else f"{first:.2%}"
        metric = metric_label(best.monitor)
        say(f"Validation {metric}: default {before}, best {top:.2%}. Retraining.")
        _retrain(data, folder, best, searched.builder, verbose)
    return content


def _checked_space(
    data: ImageData,
    recipe: Recipe,
    model: ModelSource,
    changes: SearchRanges,
    earlier: dict[str, Any] | None,
) -> SearchSpace[Settings]:
    """Complete the recipe, and refuse what would fail later."""
    recipe, builder = resolve_model(recipe, as_builder(model, data.image_shape))
    if not len(data.validation):
        raise ValueError("A search needs validation data. Raise the validation fraction.")
    if recipe.folds or (recipe.seeds or 1) > 1:
        raise ValueError(
            "A search has no `folds` and no `seeds`. Search first, then train its best.json with "
            "them."
        )
    stored = Settings.stored_in(earlier, data.sample_kind) if earlier else None
    epochs = recipe.epochs or max(_DEFAULT_EPOCHS, (recipe.frozen_epochs or 0) + 1)
    settings = complete_settings(dataclasses.replace(recipe, epochs=epochs), builder, data, stored)
    check_data(settings, data)
    check_validation(settings, data)
    only = earlier["space"] if earlier else None
    space = SearchSpace(settings, builder, task_for_data(data), changes, only)
    check_step(space.first_model(), settings.batch_size, recipe.batch_size is not None)
    return space


def _identity(data: ImageData, space: SearchSpace[Settings], algorithm: str) -> dict[str, Any]:
    """What a search must share with a stored one in order to go on from it, besides settings."""
    rules = {
        name: {"range" if isinstance(p.rule, tuple) else "values": p.rule}
        for name, p in space.parameters.items()
    }
    identity: dict[str, Any] = {
        **data_description(data),
        "space": json.loads(json.dumps(rules)),
        "algorithm": algorithm,
    }
    if not is_built_in(space.builder):
        identity["network"] = _checked_network(space, data)
    return identity


def _checked_network(space: SearchSpace[Settings], data: ImageData) -> list[list[int]]:
    """The shapes of a user's model, which is refused if it cannot give fair trials and a run."""
    first, second = space.first_model(), space.first_model()
    check_fresh_layers(first, second, "trial")
    fit_arguments(first, space.settings, data)  # refuses a loss that the labels do not suit
    return weight_shapes(checked_copy(first))


def _best(
    rows: list[dict[str, Any]], space: SearchSpace[Settings], data: ImageData, epochs: int
) -> tuple[Settings, dict[str, Any]]:
    """The best trial's settings, and the content of `best.json`."""
    chosen = {name: rows[0][name] for name in space.parameters}
    best = space.settings.with_values(chosen).with_epochs(epochs)
    score = _engine.objective(best)
    first = next(row for row in rows if row["trial"] == 0)[score]
    content = {
        "trial": rows[0]["trial"],
        score: rows[0][score],
        f"default_{score}": first,
        "hyperparameters": chosen,
        "settings": best.as_json(),
        "data": load_arguments(data),
    }
    return best, content


def _retrain(
    data: ImageData, folder: Path, best: Settings, builder: NamedModel, verbose: bool
) -> None:
    run = Run(
        data=data,
        folder=_search_folder.for_best(folder, best),
        settings=best,
        builder=builder,
        strategy=checked_strategy(None),
        resume=True,
        verbose=verbose,
    )
    with folder_lock(run.folder, run.strategy):
        execute_run(run)
