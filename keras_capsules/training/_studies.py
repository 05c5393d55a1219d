"""A cross-validation: an ordinary run for each fold, and what they add up to."""

import dataclasses

import numpy as np

from keras_capsules._files import write_json
from keras_capsules.data import fold_of, without_seen
from keras_capsules.evaluation import Predictions, Summary, aligned_table, metric_cell, metric_label
from keras_capsules.training._batches import check_data
from keras_capsules.training._builders import check_fresh_layers
from keras_capsules.training._recipe import is_built_in
from keras_capsules.training._reopening import inherited_by, predictions_of
from keras_capsules.training._run import Run, carry_out, check, checked_model, folder_lock
from keras_capsules.training._run_folder import Results, plan_of
from keras_capsules.training._validation import check_monitor


def cross_validate(study: Run) -> Results:
    check(study)
    folder, folds = study.folder, _folds_of(study)
    results = folder.finished(study.settings) if study.resume else None
    if not (study.resume and folder.plan.exists()):
        _rehearse(study, folds)
    if study.chief and results is None:
        folder.begin(study.settings, study.data, study.overwrite)
        for fold in folds if study.overwrite else ():
            # The user's files remain.
            if fold.folder.path.is_dir() and not fold.folder.plan.exists():
                write_json(fold.folder.plan, plan_of(fold.settings, fold.data))

    found = []
    for number, fold in enumerate(folds, start=1):
        study.say(f"\nFold {number} of {len(folds)}")
        try:
            with folder_lock(fold.folder, fold.strategy):
                found.append(carry_out(fold))
        except KeyboardInterrupt as stop:
            state = str(stop).partition(" To go on: ")[0] or "Interrupted."
            raise KeyboardInterrupt(folder.how_to_resume(f"Fold {number}: {state}")) from None
    if not study.chief:
        return {}
    if results is None:
        pooled = Predictions.out_of_fold([predictions_of(x.folder, x.data) for x in folds])
        summed = _summed_up(found, pooled.summary(study.settings.seed))
        results = {**plan_of(study.settings, study.data), **summed}
        folder.write_predictions(pooled)
        write_json(folder.results, results)
    study.say(f"\n{aligned_table(study_table(results, results['out_of_fold']))}")
    return results


def _folds_of(study: Run) -> list[Run]:
    """A run for each fold, which starts or goes on. All are checked before the first begins."""
    count = study.settings.folds or 0
    parts = [fold_of(study.data, k + 1, count, study.settings.seed) for k in range(count)]
    size = min(study.settings.batch_size, *(len(data.train) for data in parts))
    settings = dataclasses.replace(study.settings, folds=None, batch_size=size)
    for data in parts:
        check_data(settings, data)
        check_monitor(settings.monitor, data.validation)
    run = dataclasses.replace(
        study, settings=settings, resume=True, overwrite=False, batch_is_stated=True
    )
    return [
        dataclasses.replace(run, data=data, folder=study.folder.fold(k + 1))
        for k, data in enumerate(parts)
    ]


def _rehearse(study: Run, folds: list[Run]) -> None:
    """Refuse a model that could not be trained afresh for each fold, not be saved, or not be
    tested because it knows the samples."""
    first = dataclasses.replace(folds[0], resume=False, batch_is_stated=study.batch_is_stated)
    model, _ = checked_model(first)
    if not is_built_in(first.builder):
        check_fresh_layers(model, checked_model(first)[0], "fold")
    earlier = inherited_by(model)
    for fold in folds if earlier else ():
        without_seen(fold.data, earlier)


def _summed_up(folds: list[Results], out_of_fold: Summary) -> Results:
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
            key: None
            if folds[0][key] is None
            else round(float(np.mean([fold[key] for fold in folds])), 6)
            for key in ("validation_accuracy", "test_accuracy")
        },
        "test_metrics": {name: float(np.mean(found)) for name, found in values.items()},
        "test_spread": {name: float(np.std(found, ddof=1)) for name, found in values.items()},
        "test_intervals": out_of_fold["intervals"],
        "out_of_fold": out_of_fold,
        "folds": folds,
    }


def study_table(results: Results, summary: Summary) -> list[list[str]]:
    """`summary` is that of all out-of-fold predictions."""
    count, means, spread = len(results["folds"]), results["test_metrics"], results["test_spread"]
    table = [["metric", "value (95% interval)", f"mean of {count} folds", "SD"]]
    for name in summary["metrics"]:
        over_folds = [f"{x[name]:.3f}" if name in x else "-" for x in (means, spread)]
        table.append([metric_label(name), metric_cell(summary, name), *over_folds])
    return table
