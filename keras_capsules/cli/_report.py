"""The `report` command."""

import csv
from argparse import Namespace
from typing import TYPE_CHECKING, Any, TypeAlias

import keras

from keras_capsules import data
from keras_capsules._files import read_json, write_text
from keras_capsules.cli._options import given
from keras_capsules.evaluation import Predictions
from keras_capsules.export import predictor_of
from keras_capsules.models import load_model, model_title, read_model, routing_effect, unwrapped
from keras_capsules.task import describe, kind_of
from keras_capsules.training import (
    OtherReadingError,
    RunFolder,
    Settings,
    finished_run,
    predictions_of,
    study_table,
    unchanged_data,
)

if TYPE_CHECKING:
    from keras_capsules.plotting import Section

Page: TypeAlias = tuple[dict[str, str], list["Section"]]
"""The facts at its top, and its sections."""

_UNVALIDATED = "none, so the last epoch is kept, and its probabilities are not calibrated"


def report(args: Namespace) -> None:
    from keras_capsules.plotting import report_page

    folder = RunFolder(args.run)
    in_folds = folder.fold(1).plan.is_file()
    if not (folder.plan.is_file() and (folder.history.is_file() or in_folds)):
        raise ValueError(
            f"{args.run} is not a run folder with a finished epoch. Name the folder that "
            "`keras-capsules train` wrote."
        )
    output = args.output or folder.report
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise ValueError(f"--output must name an .html file, not {output}.")
    if output.exists() and not args.overwrite:
        raise FileExistsError(f"{output} exists. Choose another --output, or pass --overwrite.")
    facts, sections = _of_folds(folder) if in_folds else _of_run(folder, given(args, data.load))
    write_text(output, report_page(args.run.resolve().name, facts, sections))
    print(f"Wrote {output}")


def _of_run(folder: RunFolder, options: dict[str, Any]) -> Page:
    from keras_capsules import plotting

    model = load_model(folder.path)
    kind = kind_of(describe(model).image_shape)
    settings, samples = Settings.stored_in(plan := read_json(folder.plan), kind), f"{kind}s"
    results = read_json(folder.results) if folder.results.is_file() else None
    validates = plan["data"].get("validation_fraction") != 0
    history = _history(folder, ["val_accuracy", f"val_{settings.monitor}"] if validates else [])
    facts = {
        "Model": model_title(model),
        "Data": "",
        "Settings": _settings(settings, folder, model),
        "Validation accuracy": _validated(history, settings.monitor) if validates else _UNVALIDATED,
        "Test accuracy": f"{results['test_accuracy']:.2%}"
        if results
        else "not scored, as the run is unfinished",
    }
    try:
        loaded = unchanged_data(folder, options, "Name the unchanged data with --data.")
    except OtherReadingError as error:
        facts["Data"] = f"No samples are shown. {error}"
        curves = plotting.Section("Learning curves", "", plotting.learning_curves(history))
        return facts, [*_stored_metrics(folder, settings), curves]

    facts["Data"] = f"{len(loaded.train):,} training {str(loaded).splitlines()[0]}"
    if not (validates or results):  # the test split waits for the end of the run
        return facts, [plotting.Section("Learning curves", "", plotting.learning_curves(history))]
    name = "validation" if validates else "test"
    shown = getattr(loaded, name)
    facts["Validation accuracy"] += f" on {len(shown):,} {samples}" if validates else ""
    scored = answers = Predictions.of(predictor_of(model), shown)
    what, effect = f"validation {samples}", None
    if results:
        facts["Test accuracy"] += f" on {len(loaded.test):,} {samples}"
        scored, what = predictions_of(folder, loaded), f"test {samples}"
        effect = results.get("routing")
    effect = effect or routing_effect(model, loaded.validation.images, loaded.validation.labels)
    return facts, [
        *plotting.metrics_sections(scored, scored.summary(settings.seed), what),
        *plotting.routing_sections(effect),
        *plotting.model_sections(model, history, shown.images, answers, name),
    ]


def _validated(history: dict[str, list[float]], monitor: str) -> str:
    watched = history[f"val_{monitor}"]
    best = max(reversed(range(len(watched))), key=watched.__getitem__)
    return f"{history['val_accuracy'][best]:.2%}"


def _stored_metrics(folder: RunFolder, settings: Settings) -> list["Section"]:
    from keras_capsules import plotting

    if not folder.predictions.is_file():
        return []
    found = Predictions.load(folder.predictions)
    return [*plotting.metrics_sections(found, found.summary(settings.seed), "test samples")]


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


def _of_folds(folder: RunFolder) -> Page:
    from keras_capsules.plotting import (
        confusion_sections,
        metrics_sections,
    )

    results, found = finished_run(folder)
    model, count = load_model(folder.fold(1).path), len(results["folds"])
    settings = Settings.stored_in(results, kind_of(describe(model).image_shape))
    facts = {
        "Model": model_title(model),
        "Data": f"{len(found.labels):,} samples in {count} folds",
        "Settings": _settings(settings, folder.fold(1), model),
        "Test accuracy": f"{results['test_accuracy']:.2%}, the mean of the folds",
    }
    facts["Folds"] = "Each fold's own folder can be reported too, with its curves and its mistakes."
    summary = found.summary(results["seed"])
    return facts, [
        *metrics_sections(found, summary, "out-of-fold samples", study_table(results, summary)),
        *confusion_sections(found, "out-of-fold samples"),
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
    rate = unwrapped(read_model(folder.model, compile=True).optimizer).get_config()["learning_rate"]
    return rate["class_name"] if isinstance(rate, dict) else f"{rate:.6g}"
