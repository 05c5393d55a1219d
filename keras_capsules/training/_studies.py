"""A study: a run for each fold, or a run or a study for each seed, and their summary."""

import dataclasses
from collections.abc import Callable

import numpy as np

from keras_capsules import evaluation
from keras_capsules._files import write_json
from keras_capsules.data import fold_of, without_seen
from keras_capsules.evaluation import Findings, Predictions
from keras_capsules.training._model import build_or_restore_model, check_fresh_layers
from keras_capsules.training._recipe import is_built_in
from keras_capsules.training._run import Run, check_data, check_run, check_validation, lock_folder
from keras_capsules.training._run_folder import Results, plan_of
from keras_capsules.training._stored_runs import finished_run, samples_seen_by


def execute_study(study: Run, execute_part: Callable[[Run], Results]) -> Results:
    """Check all the seeds or folds, execute each in its own folder, and summarize them."""
    check_run(study)
    folder, settings, parts = study.folder, study.settings, _parts_of(study)
    results = folder.finished_results(settings) if study.resume else None
    if not (study.resume and folder.plan.exists()):
        _check_model(study, _parts_of(parts[0]) or parts)
    if study.is_chief and results is None:
        folder.begin(settings, study.data, study.overwrite)
        if study.overwrite:
            _mark_remaining_folders(parts)

    part_results = []
    for number, part in enumerate(parts, start=1):
        name = f"Seed {part.settings.seed}" if settings.seeds else f"Fold {number}"
        study.print(f"\n{name} ({number} of {len(parts)})")
        try:
            with lock_folder(part.folder, part.strategy):
                part_results.append(execute_part(part))
        except KeyboardInterrupt as stop:
            state = str(stop).partition(" To resume: ")[0] or "Interrupted."
            raise KeyboardInterrupt(folder.how_to_resume(f"{name}: {state}")) from None
    if not study.is_chief:
        return {}

    predictions = [finished_run(part.folder)[1].seeds[0] for part in parts]
    by_seed = predictions if settings.seeds else [Predictions.joined(predictions)]
    findings = Findings(by_seed, settings.seed)
    if results is None:
        results = {**plan_of(settings, study.data), **_summarize(part_results, findings)}
        if not settings.seeds:
            folder.write_predictions(by_seed[0])
        folder.write_results(results)
    study.print(f"\n{evaluation.aligned_table(study_table(results, findings))}")
    if point := findings.operating_point:
        study.print(f"\n{evaluation.aligned_table(evaluation.operating_table(point))}")
    return results


def _parts_of(study: Run) -> list[Run]:
    """Return a run for each seed, or else for each fold, with its data checked. Each resumes."""
    settings, part = study.settings, dataclasses.replace(study, resume=True, overwrite=False)
    fold_seed = settings.seed if settings.fold_seed is None else settings.fold_seed
    if settings.seeds:
        if not settings.folds:
            check_validation(settings, study.data)
        shared = dataclasses.replace(
            settings, seeds=None, fold_seed=fold_seed if settings.folds else None
        )
        return [
            dataclasses.replace(
                part,
                settings=dataclasses.replace(shared, seed=seed),
                folder=study.folder.seed(seed),
            )
            for seed in range(settings.seed, settings.seed + settings.seeds)
        ]
    if not settings.folds:
        return []
    folds = [fold_of(study.data, k + 1, settings.folds, fold_seed) for k in range(settings.folds)]
    batch_size = min(settings.batch_size, *(len(data.train) for data in folds))
    shared = dataclasses.replace(settings, folds=None, fold_seed=None, batch_size=batch_size)
    for data in folds:
        check_data(shared, data)
        check_validation(shared, data)
    part = dataclasses.replace(part, settings=shared, user_chose_batch_size=True)
    return [
        dataclasses.replace(part, data=data, folder=study.folder.fold(number))
        for number, data in enumerate(folds, start=1)
    ]


def _check_model(study: Run, runs: list[Run]) -> None:
    """Refuse a model that cannot be saved, cannot start afresh, or has seen the test samples."""
    chose_size = study.user_chose_batch_size
    first = dataclasses.replace(runs[0], resume=False, user_chose_batch_size=chose_size)
    model, _ = build_or_restore_model(first)
    if not is_built_in(first.builder):
        second, _ = build_or_restore_model(first)
        check_fresh_layers(model, second, "fold" if study.settings.folds else "seed")
    if seen := samples_seen_by(model):
        for run in runs:
            without_seen(run.data, seen)


def _mark_remaining_folders(parts: list[Run]) -> None:
    """Write `run.json` where overwriting has left a user's files, so the folder is accepted."""
    for part in parts:
        if part.folder.path.is_dir() and not part.folder.plan.exists():
            write_json(part.folder.plan, plan_of(part.settings, part.data))
            _mark_remaining_folders(_parts_of(part))


def _summarize(parts: list[Results], findings: Findings) -> Results:
    """Average each metric over the parts in which it is defined, if those are at least two."""
    first, metrics = parts[0], [part["test_metrics"] for part in parts]
    values = {name: [x[name] for x in metrics if name in x] for name in findings.summary["metrics"]}
    values = {name: x for name, x in values.items() if len(x) > 1}

    def mean(key: str) -> float | None:
        return None if first[key] is None else round(float(np.mean([x[key] for x in parts])), 6)

    return {
        **{key: first[key] for key in ("seed", "device", "versions", "class_names", "parameters")},
        "training_seconds": round(sum(part["training_seconds"] for part in parts), 1),
        **findings.stored(),
        "validation_accuracy": mean("validation_accuracy"),
        "test_accuracy": mean("test_accuracy"),
        "test_metrics": {name: float(np.mean(x)) for name, x in values.items()},
        "test_spread": {name: float(np.std(x, ddof=1)) for name, x in values.items()},
        **({} if findings.seeds[0].folds is None else {"out_of_fold": findings.summary}),
        "seeds" if len(findings.seeds) > 1 else "folds": parts,
    }


def study_table(results: Results, findings: Findings) -> list[list[str]]:
    """Return the table of overall metrics. For a cross-validation, add the folds' mean and SD."""
    table = evaluation.overall_table(findings)
    if "folds" in results:
        table[0] += [f"mean of {len(results['folds'])} folds", "SD"]
        over_folds = results["test_metrics"], results["test_spread"]
        for row, name in zip(table[1:], findings.summary["metrics"], strict=True):
            row += [f"{x[name]:.3f}" if name in x else "-" for x in over_folds]
    return table
