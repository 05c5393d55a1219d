"""A whole search: its folder, its trials, their ranking, and the run of the best setting."""

import contextlib
import dataclasses
import json
import math
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any, TypeAlias

from keras_tuner import Oracle
from keras_tuner.engine.hyperparameters import Choice, HyperParameter

from keras_capsules import _checks, _migrate, training
from keras_capsules._files import (
    PathLike,
    atomic_path,
    is_occupied,
    locked,
    printable,
    read_json,
    unused_paths,
    warn_if_locked,
    write_csv,
    write_json,
)
from keras_capsules.data import ImageData, load_arguments, without_seen, write_sample_table
from keras_capsules.evaluation import aligned_table, metric_label
from keras_capsules.models import NamedModel, SearchRanges, checked_copy, weight_shapes
from keras_capsules.training import SAMPLES, ModelSource, Recipe, Run, RunFolder, Settings
from keras_capsules.tuning import _engine
from keras_capsules.tuning._search_space import SearchSpace

Rows: TypeAlias = list[dict[str, Any]]

_DEFAULT_TRIALS = 10
_DEFAULT_EPOCHS = 4
_SEARCH_FILE = "search.json"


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

    The first trial is the default setting. Called again on its folder, a search resumes without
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
    folder, show = Path(output_dir), print if verbose else lambda *lines, **kwargs: None
    if stored := stored_search(folder):
        data = training.with_stored_splits(stored, data, folder)
    searched = _build_space(data, recipe or Recipe(), model, space or {}, stored)
    if not stored:
        data = without_seen(data, training.samples_seen_by(searched.first_model()))

    with lock_search_folder(folder):
        _begin_or_check_folder(folder, searched.settings, _describe(data, searched, algorithm))
        if not (_is_worker() or (folder / SAMPLES).exists()):
            write_sample_table(data, folder / SAMPLES)
        start = f"Searching in {printable(folder)}. Repeat the command to resume."
        show(data, start, sep="\n", flush=True)

        state = folder / "oracle.json"
        oracle = _engine.make_oracle(algorithm, state, max_trials, searched)
        with tempfile.TemporaryDirectory() as scratch:  # for the files that KerasTuner insists on
            tuner = _engine.Tuner(searched, data, verbose, oracle=oracle, directory=scratch)
            if state.exists() and not _is_worker():
                oracle.reload()
            tuner.search()
        if _is_worker():
            return {}

        rows, score = _rank_trials(oracle, searched), _engine.objective(searched.settings)
        show(_format_trials(rows))
        _write_trials(rows, oracle, folder, score)

        chosen = {name: rows[0][name] for name in searched.parameters}
        best = searched.settings.with_values(chosen)
        best = best.with_epochs(final_epochs or best.epochs)
        default_score = next(row for row in rows if row["trial"] == 0)[score]
        content = {
            "trial": rows[0]["trial"],
            score: rows[0][score],
            f"default_{score}": default_score,
            "hyperparameters": chosen,
            "settings": best.as_json(),
            "data": load_arguments(data),
        }
        write_json(folder / "best.json", content)
        metric = metric_label(best.monitor)
        before = "failed" if default_score is None else f"{default_score:.2%}"
        show(f"Validation {metric}: default {before}, best {rows[0][score]:.2%}. Retraining.")
        _retrain(data, folder, best, searched.builder, verbose)
    return content


def _build_space(
    data: ImageData,
    recipe: Recipe,
    model: ModelSource,
    changes: SearchRanges,
    stored: dict[str, Any] | None,
) -> SearchSpace[Settings]:
    """Complete the recipe, and refuse what would fail later."""
    recipe, builder = training.resolve_model(recipe, training.as_builder(model, data.image_shape))
    if not len(data.validation):
        raise ValueError("A search needs validation data. Raise the validation fraction.")
    if recipe.folds or (recipe.seeds or 1) > 1:
        raise ValueError(
            "A search has no `folds` and no `seeds`. Search first, then train its best.json with "
            "them."
        )
    resumed = Settings.stored_in(stored, data.sample_kind) if stored else None
    epochs = recipe.epochs or max(_DEFAULT_EPOCHS, (recipe.frozen_epochs or 0) + 1)
    recipe = dataclasses.replace(recipe, epochs=epochs)
    settings = training.complete_settings(recipe, builder, data, resumed)
    training.check_data(settings, data)
    training.check_validation(settings, data)
    only = stored["space"] if stored else None
    space = SearchSpace(settings, builder, training.task_for_data(data), changes, only)
    training.check_step(space.first_model(), settings.batch_size, recipe.batch_size is not None)
    return space


def _describe(data: ImageData, space: SearchSpace[Settings], algorithm: str) -> dict[str, Any]:
    """Return what a search must share with a stored one to resume it, besides its settings."""
    ranges = {
        name: {"range" if isinstance(p.allowed, tuple) else "values": p.allowed}
        for name, p in space.parameters.items()
    }
    description: dict[str, Any] = {
        **training.data_description(data),
        "space": json.loads(json.dumps(ranges)),
        "algorithm": algorithm,
    }
    if not training.is_built_in(space.builder):
        # Refuse a user's model that cannot give fair trials, take the labels, or be saved.
        model = space.first_model()
        training.check_fresh_layers(model, space.first_model(), "trial")
        training.fit_arguments(model, space.settings, data)
        description["network"] = weight_shapes(checked_copy(model))
    return description


def _retrain(
    data: ImageData, folder: Path, best: Settings, builder: NamedModel, verbose: bool
) -> None:
    """Train the best setting in `best/`. A run of another setting is first moved aside."""
    run_folder, strategy = RunFolder(folder / "best"), training.checked_strategy(None)
    with locked(run_folder.path):  # released first, as Windows moves no folder with an open file
        plan = read_json(run_folder.plan) if run_folder.plan.exists() else None
        outdated = plan and Settings.stored_in(plan, best.sample_kind).differences(best)
    if outdated:
        run_folder.path.rename(next(unused_paths(folder / "earlier-best")))
    run = Run(data, run_folder, best, builder, strategy, resume=True, verbose=verbose)
    with training.lock_folder(run_folder, strategy):
        training.execute_run(run)


# The search folder.


def _is_worker() -> bool:
    distributed = "KERASTUNER_ORACLE_IP" in os.environ
    return distributed and "chief" not in os.environ.get("KERASTUNER_TUNER_ID", "")


def lock_search_folder(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Keep other searches out of the folder. Workers write nothing, and share the chief's."""
    return contextlib.nullcontext() if _is_worker() else locked(folder)


def stored_search(folder: Path) -> dict[str, Any] | None:
    """Return the content of `search.json`, if the folder has one."""
    file = folder / _SEARCH_FILE
    return read_json(file) if file.is_file() else None


def _begin_or_check_folder(folder: Path, settings: Settings, description: dict[str, Any]) -> None:
    """Write `search.json` in a new folder. Refuse a folder that holds anything but this search."""
    if (stored := stored_search(folder)) is None:
        if is_occupied(folder):
            raise FileExistsError(
                f"{folder} exists and is not a search folder. Choose a new or empty folder."
            )
        if not _is_worker():
            write_json(folder / _SEARCH_FILE, {**description, "settings": settings.as_json()})
        return
    remedy = "Repeat that search's options to resume it, or choose another folder."
    space = {k: x for k, x in stored["space"].items() if x != description["space"].get(k)}
    changed = Settings.stored_in(stored, settings.sample_kind).differences(settings)
    if stored["fingerprint"] != description["fingerprint"]:
        difference, remedy = "other data", _migrate.explain_other_samples(stored) or remedy
    elif space:
        difference = f"other space ({json.dumps(space)})"
    elif stored["algorithm"] != description["algorithm"]:
        difference = f"the {stored['algorithm']} algorithm"
    elif changed:
        difference = f"other settings ({json.dumps({k: x[0] for k, x in changed.items()})})"
    elif stored.get("network") not in (None, description.get("network")):
        difference = "another network"
    else:
        return
    raise ValueError(
        f"{folder} holds a search made with {difference}. It was left as it is. {remedy}"
    )


# The trials, as a table and as a plot.


def _rank_trials(oracle: Oracle, space: SearchSpace[Settings]) -> Rows:
    """Return a row for each trial, best first. Among equals the longer, then the earlier wins."""
    rows, score = [], _engine.objective(space.settings)
    for trial in oracle.trials.values():
        values, done = trial.hyperparameters.values, trial.status == "COMPLETED"
        rows.append(
            {
                "trial": int(trial.trial_id),
                "status": "completed" if done else "failed",
                score: round(trial.score, 6) if done else None,
                "epochs": values.get("tuner/epochs", space.settings.epochs),
                **space.decode(values),
            }
        )
    return sorted(
        rows, key=lambda r: (r[score] is None, -(r[score] or 0), -r["epochs"], r["trial"])
    )


def _format_trials(rows: Rows) -> str:
    def text(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.4g}"
        return value if isinstance(value, str) else str(value).lower()

    cells = [list(map(text, row.values())) for row in rows]
    return aligned_table([list(rows[0]), *cells])


def _write_trials(rows: Rows, oracle: Oracle, folder: Path, score: str) -> None:
    """Write the table and the plot. Raise an error if no trial has a score."""
    again = "Repeating the command writes it."
    with warn_if_locked(folder / "trials.csv", again):
        write_csv(folder / "trials.csv", rows)
    remedy = "Narrow the space, such as to lower learning rates."
    if count := sum(map(_engine.ran_out_of_memory, oracle.trials.values())):
        remedy = (
            f"{count} trial(s) ran out of memory. Free some and repeat the command, which tries "
            "them again; or search in a new folder with a lower --batch-size or --image-size."
        )
    if rows[0]["status"] != "completed":
        raise RuntimeError(f"All {len(rows)} trials failed. {remedy}")
    if count:
        warnings.warn(remedy, RuntimeWarning, stacklevel=3)
    with warn_if_locked(folder / "trials.png", again):
        _plot_trials(rows, oracle.hyperparameters.space, folder / "trials.png", score)


def _plot_trials(rows: Rows, hyperparameters: list[HyperParameter], path: Path, score: str) -> None:
    """Plot the validation score against each hyperparameter."""
    from matplotlib.figure import Figure

    from keras_capsules.plotting import caption

    rows = [row for row in rows if row[score] is not None]
    lines = math.ceil(len(hyperparameters) / 4)
    figure = Figure(figsize=(13, 3 * lines + 0.4), layout="constrained")
    panels = figure.subplots(lines, 4, sharey=True, squeeze=False)
    groups = (
        ("trials", rows, {"color": "tab:blue", "alpha": 0.6}),
        ("default", [r for r in rows if r["trial"] == 0], {"color": "black", "marker": "s"}),
        ("best", rows[:1], {"color": "tab:red", "marker": "*", "s": 140}),
    )
    for panel, hp in zip(panels.flat, hyperparameters, strict=False):
        choices = sorted(hp.values) if isinstance(hp, Choice) else []  # drawn evenly spaced
        is_json = isinstance(hp.default, str)  # JSON for values that are not numbers
        for name, members, style in groups:
            values = [json.dumps(row[hp.name]) if is_json else row[hp.name] or 0 for row in members]
            positions = [choices.index(value) for value in values] if choices else values
            panel.scatter(positions, [row[score] for row in members], label=name, **style)
        panel.set_xlabel(hp.name)
        if getattr(hp, "sampling", None) == "log":
            panel.set_xscale("log")
            panel.tick_params(axis="x", which="minor", labelbottom=False)
        elif choices:
            zero = "none" if hp.name == "num_shared_matrices" else "0"
            panel.set_xticks(
                range(len(choices)),
                [caption(c.strip('"')) if is_json else f"{c:g}" if c else zero for c in choices],
            )
    for panel in panels.flat[len(hyperparameters) :]:
        panel.remove()
    figure.supylabel(metric_label(score.replace("val_", "validation_")))
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    with atomic_path(path) as draft:
        figure.savefig(draft, dpi=90)
