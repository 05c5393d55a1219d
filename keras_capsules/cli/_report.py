"""The `report` command."""

import csv
from argparse import Namespace
from typing import Any

import keras
import pandas as pd

import keras_capsules as kc
from keras_capsules import data, training
from keras_capsules._files import read_json, write_text
from keras_capsules.cli import _methods
from keras_capsules.cli._evaluate import is_evaluation
from keras_capsules.cli._options import options_for, output_file
from keras_capsules.evaluation import Findings, Predictions, score_function
from keras_capsules.export import predictor_of
from keras_capsules.models import load_model, model_title, routing_effect
from keras_capsules.task import sample_kind_of, task_of
from keras_capsules.training import RunFolder, Settings

_SUFFIXES = (".html", ".htm")
_IF_MOVED = "Name the unchanged data with --data."


def report(args: Namespace) -> None:
    folder = RunFolder(args.run)
    if is_evaluation(folder) and folder.report.is_file():  # drawn while `evaluate` had the samples
        if args.output:
            output = output_file(args.output, "--output", _SUFFIXES, args.overwrite)
            write_text(output, folder.report.read_text("utf-8"))
        print(f"The report is {args.output or folder.report}")
        return
    if not (folder.plan.is_file() and (folder.history.is_file() or folder.parts())):
        raise ValueError(
            f"{args.run} is not a run folder with a finished epoch. Name the folder that "
            "`keras-capsules train` wrote."
        )
    output = output_file(args.output or folder.report, "--output", _SUFFIXES, args.overwrite)
    page = kc.plotting.Report(args.run.resolve().name)
    (_add_study if folder.parts() else _add_run)(page, folder, options_for(data.load, args))
    write_text(output, page.to_html())
    print(f"Wrote {output}")


def _add_run(page: "kc.plotting.Report", folder: RunFolder, options: dict[str, Any]) -> None:
    model, plan, facts = load_model(folder.path), read_json(folder.plan), page.facts
    task = task_of(model)
    settings = Settings.stored_in(plan, kind := sample_kind_of(task.image_shape))
    results = read_json(folder.results) if folder.results.is_file() else {}
    validates = plan["data"].get("validation_fraction") != 0
    required = {"val_accuracy", f"val_{settings.monitor}"} if validates else {"loss"}
    history = _read_history(folder, required)
    facts |= {
        "Model": model_title(model),
        "Data": "",
        "Settings": _describe_settings(settings, folder, model),
        "Validation accuracy": (
            "none, so the last epoch is kept, and its probabilities are not calibrated"
        ),
        "Test accuracy": "not scored, as the run is unfinished",
    }
    if validates:
        best = results.get("validation_accuracy")
        best = folder.progress(folder.model).best()["val_accuracy"] if best is None else best
        facts["Validation accuracy"] = f"{best:.2%}"
    if results:
        facts["Test accuracy"] = f"{results['test_accuracy']:.2%}"
    try:
        loaded = training.verified_run_data(folder, options, _IF_MOVED)
    except training.DataMismatchError as error:
        facts["Data"] = f"No samples are shown. {error}"
        if folder.predictions.is_file():
            findings = Findings([Predictions.load(folder.predictions)], settings.seed)
            page.add("Methods", _methods.describe_run(folder, findings))
            page.add_metrics(findings, "test samples")
        page.add_learning_curves(history)
        return
    facts["Data"] = f"{len(loaded.train):,} training {str(loaded).splitlines()[0]}"
    if not (validates or results):  # the test split waits for the end of the run
        page.add_learning_curves(history)
        return

    split_name, split = ("validation", loaded.validation) if validates else ("test", loaded.test)
    predictions = Predictions.of(predictor_of(model), split)
    if validates:
        facts["Validation accuracy"] += f" on {len(split):,} {kind}s"
    if results:
        facts["Test accuracy"] += f" on {len(loaded.test):,} {kind}s"
        findings = Findings([training.predictions_of(folder, loaded)], settings.seed)
        page.add("Methods", _methods.describe_run(folder, findings))
        page.add_metrics(findings, f"test {kind}s")
    else:
        page.add_metrics(Findings([predictions], settings.seed), f"validation {kind}s")
    images, labels = loaded.validation.images, loaded.validation.labels
    if effect := results.get("routing") or routing_effect(model, images, labels):
        page.add_routing_effect(effect)
    page.add_learning_curves(
        history,
        f"Training figures include augmentation. The pictures below use the {split_name} data. "
        "Volumes are shown by their middle slice, and signals by their first channels.",
    )
    page.add_confusion_matrix(predictions, f"{split_name} data")
    page.add_mistakes(predictions, split.images, task.pixel_range)
    page.add_saliency_maps(
        predictions, split.images, task.pixel_range, lambda row: score_function(model)
    )
    page.add_capsules(model, predictions, split.images)


def _read_history(folder: RunFolder, required: set[str]) -> dict[str, list[float]]:
    """Return the columns of `history.csv`, which may have been through a spreadsheet."""
    try:
        table = pd.read_csv(folder.history, sep=None, engine="python", encoding="utf-8-sig")
        table = table.rename(columns=lambda name: name.strip().lower()).dropna(how="all")
        table = table.select_dtypes("number").dropna(axis=1, how="all")
        if missing := required - set(table):
            raise ValueError(f"it has no column {min(missing)} of numbers")
    except (ValueError, csv.Error) as error:
        message = f"{folder.history} is empty or damaged ({error}). Resuming writes it again."
        raise ValueError(folder.how_to_resume(message)) from None
    return table.to_dict("list")


def _add_study(page: "kc.plotting.Report", folder: RunFolder, options: dict[str, Any]) -> None:
    (results, findings), first = training.finished_run(folder), folder.plain_runs()[0]
    task = task_of(model := load_model(first.path))
    settings = Settings.stored_in(results, sample_kind_of(task.image_shape))
    samples = "out-of-fold samples" if settings.folds else "test samples"
    counted = f"samples in {settings.folds} folds" if settings.folds else samples
    parts = " and ".join(name for name in ("folds", "seeds") if getattr(settings, name))
    page.facts |= {
        "Model": model_title(model),
        "Data": f"{len(findings.seeds[0].labels):,} {counted}",
        "Settings": _describe_settings(settings, first, model),
        "Test accuracy": f"{results['test_accuracy']:.2%}, the mean of the {parts}",
        "Runs": "Each run's own folder can be reported too, with its curves and its capsules.",
    }
    page.add("Methods", _methods.describe_run(folder, findings))
    page.add_metrics(findings, samples, training.study_table(results, findings))
    summed = f"{samples}, summed over the seeds" if settings.seeds else samples
    page.add_confusion_matrix(findings.pooled, summed)
    try:
        loaded = training.verified_run_data(folder, options, _IF_MOVED)
    except ValueError as error:
        if options:
            raise
        page.facts["Data"] += f". No samples are shown. {error}"
        return
    averaged = Predictions.averaged(findings.seeds)
    page.add_mistakes(averaged, data.samples_named(loaded, averaged.samples), task.pixel_range)
    single = training.finished_run(first)[1].seeds[0]
    images = data.samples_named(loaded, single.samples)
    name = f"the model in {first.path.relative_to(folder.path).as_posix()}"
    page.add_saliency_maps(single, images, task.pixel_range, lambda _: score_function(model), name)


def _describe_settings(settings: Settings, folder: RunFolder, model: keras.Model) -> str:
    """List the settings, with the stem and the learning rate even if the model chose them."""
    hidden = ("model", "arguments", "model_defaults", "sample_kind", "backbone")
    shown = {k: v for k, v in settings.as_json().items() if k not in hidden and v is not None}
    if not settings.timed:
        del shown["timed"]
    shown |= settings.model_arguments
    if isinstance(stem := settings.backbone or getattr(model, "stem", None), str):
        shown["stem"] = stem
    if settings.peak_rate:
        shown["learning_rate"] = settings.peak_rate
    elif settings.backbone:  # fine-tuning has replaced the first optimiser, which had the default
        shown["learning_rate"] = getattr(model, "default_learning_rate", "default")
    else:
        rate = _methods.stored_optimizer(folder)["config"]["learning_rate"]
        shown["learning_rate"] = rate["class_name"] if isinstance(rate, dict) else f"{rate:.6g}"
    return ", ".join(f"{name}={value}" for name, value in shown.items())
