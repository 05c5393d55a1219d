"""A cross-validation: an ordinary run for each fold, and what they add up to."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_capsules._files import printable, read_json, write_json
from keras_capsules.data import _runs
from keras_capsules.evaluation import _tables
from keras_capsules.evaluation._predictions import Predictions
from keras_capsules.training import _batches, _monitor, _results
from keras_capsules.training._stages import Run, plan_of


def cross_validate(
    run: Run, train_fold: Callable[..., dict[str, Any]], resume: bool, overwrite: bool
) -> dict[str, Any]:
    """`train_fold(data, folder, recipe)` starts or resumes one fold."""
    folder, count = run.folder, run.recipe.folds
    folds = [_runs.fold_of(run.data, k + 1, count, run.recipe.seed) for k in range(count)]
    size = min(run.recipe.batch_size, *(len(data.train) for data in folds))
    recipe = dataclasses.replace(run.recipe, folds=None, batch_size=size)
    for data in folds:
        _batches.check(recipe, data)
        _monitor.check(recipe.monitor, data.validation)
    stored = read_json(folder.results) if resume and folder.results.exists() else None
    finished = stored is not None and stored["settings"]["epochs"] == recipe.epochs
    if not (resume and folder.plan.exists()):
        run.rehearse(recipe, folds[0])
    if run.chief and not finished:
        folder.begin(run.plan, overwrite)
        for number, data in enumerate(folds, start=1):
            own = folder.fold(number)
            if overwrite and own.path.is_dir() and not own.plan.exists():  # the user's files remain
                write_json(own.plan, plan_of(recipe, data))

    found = []
    for number, data in enumerate(folds, start=1):
        if run.verbose:
            print(f"\nFold {number} of {count}")
        try:
            found.append(train_fold(data, folder.fold(number).path, recipe))
        except KeyboardInterrupt as stop:
            state = str(stop).partition(" To go on: ")[0] or "Interrupted."
            raise KeyboardInterrupt(folder.how_to_resume(f"Fold {number}: {state}")) from None
    if not run.chief:
        return {}
    results: Any = stored
    if not finished:
        pooled = Predictions.out_of_fold(
            [_results.test_predictions(folder.fold(k + 1), folds[k]) for k in range(count)]
        )
        results = {**run.plan, **_summed_up(found, pooled.summary(recipe.seed))}
        folder.write_predictions(pooled)
        write_json(folder.results, results)
    if run.verbose:
        print(printable(f"\n{_tables.aligned(rows(results, results['out_of_fold']))}"))
    return dict(results)


def _summed_up(folds: list[dict[str, Any]], out_of_fold: dict[str, Any]) -> dict[str, Any]:
    """A metric counts in the folds where it is defined, if those are at least two."""
    each = [fold["test_metrics"] for fold in folds]
    values = {name: [x[name] for x in each if name in x] for name in out_of_fold["metrics"]}
    values = {name: found for name, found in values.items() if len(found) > 1}
    return {
        **{
            key: folds[0][key]
            for key in ("seed", "device", "versions", "class_names", "parameters")
        },
        "training_seconds": round(sum(fold["training_seconds"] for fold in folds), 1),
        **{
            key: round(float(np.mean([fold[key] for fold in folds])), 6)
            for key in ("validation_accuracy", "test_accuracy")
        },
        "test_metrics": {name: float(np.mean(found)) for name, found in values.items()},
        "test_spread": {name: float(np.std(found, ddof=1)) for name, found in values.items()},
        "test_intervals": out_of_fold["intervals"],
        "out_of_fold": out_of_fold,
        "folds": folds,
    }


def rows(results: dict[str, Any], summary: dict[str, Any]) -> list[list[str]]:
    """`summary` is that of all out-of-fold predictions."""
    count, means, spread = len(results["folds"]), results["test_metrics"], results["test_spread"]
    table = [["metric", "value (95% interval)", f"mean of {count} folds", "SD"]]
    for name in summary["metrics"]:
        over_folds = [f"{x[name]:.3f}" if name in x else "-" for x in (means, spread)]
        table.append([_tables.label(name), _tables.cell(summary, name), *over_folds])
    return table
