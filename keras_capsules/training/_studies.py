"""A study: a run for each fold, or a run or a study for each seed, and what they add up to."""

import dataclasses

import numpy as np

from keras_capsules._files import write_json
from keras_capsules.data import fold_of, without_seen
from keras_capsules.evaluation import (
    Findings,
    Predictions,
    aligned_table,
    operating_table,
    overall_table,
)
from keras_capsules.training._batches import check_data
from keras_capsules.training._builders import check_fresh_layers
from keras_capsules.training._recipe import is_built_in
from keras_capsules.training._reopening import finished_run, samples_seen_by
from keras_capsules.training._run import Run, check, checked_model, execute_run, folder_lock
from keras_capsules.training._run_folder import Results, plan_of
from keras_capsules.training._validation import check_validation


def run_or_study(run: Run) -> Results:
    """The caller holds the `folder_lock`."""
    return _study(run) if run.settings.is_study else execute_run(run)


def _study(study: Run) -> Results:
    check(study)
    folder, parts = study.folder, _parts_of(study)
    results = folder.finished(study.settings) if study.resume else None
    if not (study.resume and folder.plan.exists()):
        _rehearse(study, _parts_of(parts[0]) or parts)
    if study.chief and results is None:
        folder.begin(study.settings, study.data, study.overwrite)
        if study.overwrite:
            _claim_what_remains(parts)

    found = []
    for number, part in enumerate(parts, start=1):
        name = f"Seed {part.settings.seed}" if study.settings.seeds else f"Fold {number}"
        study.say(f"\n{name} ({number} of {len(parts)})")
        try:
            with folder_lock(part.folder, part.strategy):
                found.append(run_or_study(part))
        except KeyboardInterrupt as stop:
            state = str(stop).partition(" To go on: ")[0] or "Interrupted."
            raise KeyboardInterrupt(folder.how_to_resume(f"{name}: {state}")) from None
    if not study.chief:
        return {}
    each = [finished_run(part.folder)[1].seeds[0] for part in parts]
    seeds = each if study.settings.seeds else [Predictions.joined(each)]
    findings = Findings(seeds, study.settings.seed)
    if results is None:
        results = {**plan_of(study.settings, study.data), **_summed_up(found, findings)}
        if not study.settings.seeds:
            folder.write_predictions(seeds[0])
        folder.write_results(results)
    study.say(f"\n{aligned_table(study_table(results, findings))}")
    if point := findings.operating_point:
        study.say(f"\n{aligned_table(operating_table(point))}")
    return results


def _parts_of(study: Run) -> list[Run]:
    """Each starts or goes on. A plain run has none."""
    settings, part = study.settings, dataclasses.replace(study, resume=True, overwrite=False)
    if not settings.seeds:
        return _folds_of(part) if settings.folds else []
    if not settings.folds:
        check_validation(settings, study.data)
    fold_seed = _fold_seed(study) if settings.folds else None
    shared = dataclasses.replace(settings, seeds=None, fold_seed=fold_seed)
    return [
        dataclasses.replace(
            part, settings=dataclasses.replace(shared, seed=seed), folder=study.folder.seed(seed)
        )
        for seed in range(settings.seed, settings.seed + settings.seeds)
    ]


def _fold_seed(study: Run) -> int:
    return study.settings.seed if study.settings.fold_seed is None else study.settings.fold_seed


def _folds_of(study: Run) -> list[Run]:
    """All are checked before the first begins."""
    count = study.settings.folds or 0
    parts = [fold_of(study.data, k + 1, count, _fold_seed(study)) for k in range(count)]
    size = min(study.settings.batch_size, *(len(data.train) for data in parts))
    settings = dataclasses.replace(study.settings, folds=None, fold_seed=None, batch_size=size)
    for data in parts:
        check_data(settings, data)
        check_validation(settings, data)
    run = dataclasses.replace(study, settings=settings, batch_is_stated=True)
    return [
        dataclasses.replace(run, data=data, folder=study.folder.fold(k + 1))
        for k, data in enumerate(parts)
    ]


def _rehearse(study: Run, runs: list[Run]) -> None:
    """Refuse a model that could not be trained afresh for each run, not be saved, or not be
    tested because it knows the samples."""
    first = dataclasses.replace(runs[0], resume=False, batch_is_stated=study.batch_is_stated)
    model, _ = checked_model(first)
    if not is_built_in(first.builder):
        check_fresh_layers(
            model, checked_model(first)[0], "fold" if study.settings.folds else "seed"
        )
    earlier = samples_seen_by(model)
    for run in runs if earlier else ():
        without_seen(run.data, earlier)


def _claim_what_remains(parts: list[Run]) -> None:
    """Overwriting leaves the user's own files, whose folder must still count as a run's."""
    for part in parts:
        if part.folder.path.is_dir() and not part.folder.plan.exists():
            write_json(part.folder.plan, plan_of(part.settings, part.data))
            _claim_what_remains(_parts_of(part))


def _summed_up(parts: list[Results], findings: Findings) -> Results:
    """A metric counts in the parts where it is defined, if those are at least two."""
    each, summary = [part["test_metrics"] for part in parts], findings.summary
    values = {name: [x[name] for x in each if name in x] for name in summary["metrics"]}
    values = {name: found for name, found in values.items() if len(found) > 1}
    return {
        **{
            key: parts[0][key]
            for key in ("seed", "device", "versions", "class_names", "parameters")
        },
        "training_seconds": round(sum(part["training_seconds"] for part in parts), 1),
        **findings.stored(),
        **{
            key: None
            if parts[0][key] is None
            else round(float(np.mean([part[key] for part in parts])), 6)
            for key in ("validation_accuracy", "test_accuracy")
        },
        "test_metrics": {name: float(np.mean(found)) for name, found in values.items()},
        "test_spread": {name: float(np.std(found, ddof=1)) for name, found in values.items()},
        **({} if findings.seeds[0].folds is None else {"out_of_fold": summary}),
        "seeds" if len(findings.seeds) > 1 else "folds": parts,
    }


def study_table(results: Results, findings: Findings) -> list[list[str]]:
    """The overall table of any results. A cross-validation's gains the spread over its folds."""
    table = overall_table(findings)
    if "folds" in results:
        table[0] += [f"mean of {len(results['folds'])} folds", "SD"]
        over_folds = results["test_metrics"], results["test_spread"]
        for row, name in zip(table[1:], findings.summary["metrics"], strict=True):
            row += [f"{x[name]:.3f}" if name in x else "-" for x in over_folds]
    return table
