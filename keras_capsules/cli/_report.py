"""The `report` command."""

import csv
from argparse import Namespace
from typing import Any

from keras_capsules import data
from keras_capsules._files import read_json, write_text
from keras_capsules.cli import _stored
from keras_capsules.cli._fitting import given
from keras_capsules.evaluation._predictions import Predictions
from keras_capsules.export import _predictor
from keras_capsules.models import _compiling, _storage
from keras_capsules.models._effect import routing_effect
from keras_capsules.models._registry import named_model
from keras_capsules.training import _folds, _results
from keras_capsules.training._recipes import stored_settings
from keras_capsules.training._run_folder import RunFolder


def report(args: Namespace) -> None:
    from keras_capsules.plotting._page import page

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
    write_text(output, page(args.run.resolve().name, facts, sections))
    print(f"Wrote {output}")


def _of_run(folder: RunFolder, options: dict[str, Any]) -> tuple[dict[str, str], list[Any]]:
    from keras_capsules.plotting import _sections

    model = _storage.load_keras(folder.path)
    loaded = _stored.unchanged_data(folder, options, "Name the unchanged data with --data.")
    settings = stored_settings(read_json(folder.plan)["settings"])
    history = _history(folder, settings["monitor"])
    watched = history[f"val_{settings['monitor']}"]
    best = max(reversed(range(len(watched))), key=watched.__getitem__)

    samples = f"{loaded.sample_kind}s"
    scored = validation = Predictions.of(_predictor.from_keras(model), loaded.validation)
    test, what = "not scored, as the run is unfinished", f"validation {samples}"
    effect = None
    if folder.results.is_file():
        effect = read_json(folder.results).get("routing")
        test = f"{read_json(folder.results)['test_accuracy']:.2%} on {len(loaded.test):,} {samples}"
        scored, what = _results.test_predictions(folder, loaded), f"test {samples}"
    effect = effect or routing_effect(model, loaded.validation.images, loaded.validation.labels)
    facts = {
        "Model": _storage.title(model),
        "Data": f"{len(loaded.train):,} training {str(loaded).splitlines()[0]}",
        "Settings": _settings(settings, folder, model),
        "Validation accuracy": (
            f"{history['val_accuracy'][best]:.2%} on {len(loaded.validation):,} {samples}"
        ),
        "Test accuracy": test,
    }
    return facts, [
        *_sections.of_metrics(scored, scored.summary(settings["seed"]), what),
        *_sections.of_routing(effect),
        *_sections.of_model(model, history, loaded.validation.images, validation),
    ]


def _history(folder: RunFolder, monitor: str) -> dict[str, list[float]]:
    import pandas as pd

    try:
        table = pd.read_csv(folder.history, sep=None, engine="python", encoding="utf-8-sig")
        table = table.rename(columns=lambda name: name.strip().lower()).dropna(how="all")
        table = table.select_dtypes("number").dropna(axis=1, how="all")
        if lacking := {"val_accuracy", f"val_{monitor}"} - set(table):
            raise ValueError(f"it has no column {min(lacking)} of numbers")
    except (ValueError, csv.Error) as error:
        damage = f"{folder.history} is empty or damaged ({error}). Resuming writes it again."
        raise ValueError(folder.how_to_resume(damage)) from None
    return dict(table.to_dict("list"))


def _of_folds(folder: RunFolder) -> tuple[dict[str, str], list[Any]]:
    from keras_capsules.plotting import _sections

    results, found = _stored.finished(folder)
    model, count = _storage.load_keras(folder.fold(1).path), len(results["folds"])
    facts = {
        "Model": _storage.title(model),
        "Data": f"{len(found.labels):,} samples in {count} folds",
        "Settings": _settings(stored_settings(results["settings"]), folder.fold(1), model),
        "Test accuracy": f"{results['test_accuracy']:.2%}, the mean of the folds",
    }
    facts["Folds"] = "Each fold's own folder can be reported too, with its curves and its mistakes."
    summary = found.summary(results["seed"])
    return facts, [
        *_sections.of_metrics(found, summary, "out-of-fold samples", _folds.rows(results, summary)),
        *_sections.of_confusion(found, "out-of-fold samples"),
    ]


def _settings(stored: dict[str, Any], folder: RunFolder, model: Any) -> str:
    """With the stem and the learning rate, also where the run left them to the model."""
    settings = {k: v for k, v in stored.items() if k not in ("model", "defaults") and v is not None}
    if not settings.get("timed"):
        settings.pop("timed", None)
    usual: Any = {}
    if entry := named_model(stored["model"]):
        entry = entry.as_of(stored["defaults"])
        usual = entry.for_shape(
            model.input_shape[1:], backbone="backbone" in settings, timed=stored["timed"]
        ).recipe
    settings |= {**usual.get("arguments", {}), **settings.pop("arguments")}
    if "backbone" in settings:
        settings["stem"] = settings.pop("backbone")
    elif isinstance(stem := getattr(model, "stem", None), str):
        settings["stem"] = stem
    if "learning_rate" not in settings:
        settings["learning_rate"] = _first_rate(stored, usual, folder, model)
    return ", ".join(f"{k}={v}" for k, v in settings.items())


def _first_rate(stored: dict[str, Any], usual: Any, folder: RunFolder, model: Any) -> str:
    """Fine-tuning has replaced the first optimiser, whose rate was then the model's default."""
    if stored["backbone"]:
        rate = usual.get("learning_rate") or getattr(model, "default_learning_rate", "default")
        return str(rate)
    optimizer = _compiling.unwrapped(_storage.load_model(folder.model, compile=True).optimizer)
    rate = optimizer.get_config()["learning_rate"]
    return rate["class_name"] if isinstance(rate, dict) else f"{rate:.6g}"
