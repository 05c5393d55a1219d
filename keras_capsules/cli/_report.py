"""The `report` command."""

import csv
from argparse import Namespace
from typing import TYPE_CHECKING, Any, TypeAlias

import keras

from keras_capsules import data
from keras_capsules._files import read_json, write_text
from keras_capsules.cli import _methods
from keras_capsules.cli._evaluation_folder import is_evaluation
from keras_capsules.cli._options import checked_file, given
from keras_capsules.data import samples_named
from keras_capsules.evaluation import Findings, Predictions, score_function
from keras_capsules.export import predictor_of
from keras_capsules.models import (
    inner_optimizer,
    load_model,
    model_title,
    read_model,
    routing_effect,
)
from keras_capsules.task import sample_kind_of, task_of
from keras_capsules.training import (
    DataMismatchError,
    Results,
    RunFolder,
    Settings,
    finished_run,
    predictions_of,
    study_table,
    verified_run_data,
)

if TYPE_CHECKING:
    from keras_capsules.plotting import Section

Page: TypeAlias = tuple[dict[str, str], list["Section"]]
"""The facts at its top, and its sections."""

_ENDINGS = (".html", ".htm")
_MOVED = "Name the unchanged data with --data."
_UNVALIDATED = "none, so the last epoch is kept, and its probabilities are not calibrated"


def report(args: Namespace) -> None:
    from keras_capsules.plotting import report_page

    folder = RunFolder(args.run)
    if is_evaluation(folder) and folder.report.is_file():
        _of_evaluation(args, folder)
        return
    if not (folder.plan.is_file() and (folder.history.is_file() or folder.parts())):
        raise ValueError(
            f"{args.run} is not a run folder with a finished epoch. Name the folder that "
            "`keras-capsules train` wrote."
        )
    output = checked_file(args.output or folder.report, "--output", _ENDINGS, args.overwrite)
    facts, sections = (_of_study if folder.parts() else _of_run)(folder, given(args, data.load))
    write_text(output, report_page(args.run.resolve().name, facts, sections))
    print(f"Wrote {output}")


def _of_evaluation(args: Namespace, folder: RunFolder) -> None:
    """`evaluate` has drawn it already, while it had the samples."""
    if args.output:
        output = checked_file(args.output, "--output", _ENDINGS, args.overwrite)
        write_text(output, folder.report.read_text("utf-8"))
    print(f"The report is {args.output or folder.report}")


def _of_run(folder: RunFolder, options: dict[str, Any]) -> Page:
    from keras_capsules import plotting

    model = load_model(folder.path)
    kind = sample_kind_of(task_of(model).image_shape)
    settings, samples = Settings.stored_in(plan := read_json(folder.plan), kind), f"{kind}s"
    results = read_json(folder.results) if folder.results.is_file() else None
    validates = plan["data"].get("validation_fraction") != 0
    history = _history(folder, ["val_accuracy", f"val_{settings.monitor}"] if validates else [])
    facts = {
        "Model": model_title(model),
        "Data": "",
        "Settings": _settings(settings, folder, model),
        "Validation accuracy": _validated(folder, results) if validates else _UNVALIDATED,
        "Test accuracy": f"{results['test_accuracy']:.2%}"
        if results
        else "not scored, as the run is unfinished",
    }
    try:
        loaded = verified_run_data(folder, options, _MOVED)
    except DataMismatchError as error:
        facts["Data"] = f"No samples are shown. {error}"
        curves = plotting.Section("Learning curves", "", plotting.learning_curves(history))
        return facts, [*_stored_sections(folder, settings), curves]

    facts["Data"] = f"{len(loaded.train):,} training {str(loaded).splitlines()[0]}"
    if not (validates or results):  # the test split waits for the end of the run
        return facts, [plotting.Section("Learning curves", "", plotting.learning_curves(history))]
    name = "validation" if validates else "test"
    shown = getattr(loaded, name)
    facts["Validation accuracy"] += f" on {len(shown):,} {samples}" if validates else ""
    answers = Predictions.of(predictor_of(model), shown)
    findings, what, effect, methods = (
        Findings([answers], settings.seed),
        f"validation {samples}",
        None,
        [],
    )
    if results:
        facts["Test accuracy"] += f" on {len(loaded.test):,} {samples}"
        findings = Findings([predictions_of(folder, loaded)], settings.seed)
        what, effect = f"test {samples}", results.get("routing")
        methods = [plotting.Section("Methods", _methods.of_run(folder, findings), None)]
    effect = effect or routing_effect(model, loaded.validation.images, loaded.validation.labels)
    return facts, [
        *methods,
        *plotting.metrics_sections(findings, what),
        *plotting.routing_sections(effect),
        *plotting.model_sections(model, history, shown.images, answers, name),
    ]


def _validated(folder: RunFolder, results: Results | None) -> str:
    best = results["validation_accuracy"] if results else None
    return f"{folder.progress(folder.model).best()['val_accuracy'] if best is None else best:.2%}"


def _stored_sections(folder: RunFolder, settings: Settings) -> list["Section"]:
    from keras_capsules import plotting

    if not folder.predictions.is_file():
        return []
    findings = Findings([Predictions.load(folder.predictions)], settings.seed)
    methods = plotting.Section("Methods", _methods.of_run(folder, findings), None)
    return [methods, *plotting.metrics_sections(findings, "test samples")]


def _history(folder: RunFolder, needed: list[str]) -> dict[str, list[float]]:
    import pandas as pd

    try:
        table = pd.read_csv(folder.history, sep=None, engine="python", encoding="utf-8-sig")
        table = table.rename(columns=lambda name: name.strip().lower()).dropna(how="all")
        table = table.select_dtypes("number").dropna(axis=1, how="all")
        if lacking := set(needed or ["loss"]) - set(table):
            raise ValueError(f"it has no column {min(lacking)} of numbers")
    except (ValueError, csv.Error) as error:
        damage = f"{folder.history} is empty or damaged ({error}). Resuming writes it again."
        raise ValueError(folder.how_to_resume(damage)) from None
    return dict(table.to_dict("list"))


def _of_study(folder: RunFolder, options: dict[str, Any]) -> Page:
    from keras_capsules import plotting

    (results, findings), first = finished_run(folder), folder.plain_runs()[0]
    model = load_model(first.path)
    settings = Settings.stored_in(results, sample_kind_of(task_of(model).image_shape))
    what = "out-of-fold samples" if settings.folds else "test samples"
    count = f"{len(findings.seeds[0].labels):,}"
    parts = " and ".join(name for name in ("folds", "seeds") if getattr(settings, name))
    facts = {
        "Model": model_title(model),
        "Data": f"{count} samples in {settings.folds} folds"
        if settings.folds
        else f"{count} {what}",
        "Settings": _settings(settings, first, model),
        "Test accuracy": f"{results['test_accuracy']:.2%}, the mean of the {parts}",
        "Runs": "Each run's own folder can be reported too, with its curves and its capsules.",
    }
    summed = f"{what}, summed over the seeds" if settings.seeds else what
    sections = [
        plotting.Section("Methods", _methods.of_run(folder, findings), None),
        *plotting.metrics_sections(findings, what, study_table(results, findings)),
        *plotting.confusion_sections(findings.together, summed),
    ]
    try:
        loaded = verified_run_data(folder, options, _MOVED)
    except ValueError as error:
        if options:
            raise
        facts["Data"] += f". No samples are shown. {error}"
        return facts, sections
    task, found = task_of(model), Predictions.averaged(findings.seeds)
    own = finished_run(first)[1].seeds[0]
    images, own_images = (samples_named(loaded, x.samples) for x in (found, own))
    whose = f"the model in {first.path.relative_to(folder.path).as_posix()}"
    return facts, [
        *sections,
        *plotting.mistake_sections(task, images, found),
        *plotting.map_sections(task, own_images, own, lambda row: score_function(model), whose),
    ]


def _settings(settings: Settings, folder: RunFolder, model: keras.Model) -> str:
    """With the stem and the learning rate, also where the run left them to the model."""
    hidden = ("model", "arguments", "model_defaults", "sample_kind", "backbone")
    shown = {k: v for k, v in settings.as_json().items() if k not in hidden and v is not None}
    if not settings.timed:
        del shown["timed"]
    shown |= settings.model_arguments
    if isinstance(stem := settings.backbone or getattr(model, "stem", None), str):
        shown["stem"] = stem
    shown["learning_rate"] = settings.peak_rate or _own_rate(settings, folder, model)
    return ", ".join(f"{k}={v}" for k, v in shown.items())


def _own_rate(settings: Settings, folder: RunFolder, model: keras.Model) -> str:
    """Fine-tuning has replaced the first optimiser, whose rate was then the model's default."""
    if settings.backbone:
        return str(getattr(model, "default_learning_rate", "default"))
    rate = inner_optimizer(read_model(folder.model, compile=True).optimizer).get_config()[
        "learning_rate"
    ]
    return rate["class_name"] if isinstance(rate, dict) else f"{rate:.6g}"
