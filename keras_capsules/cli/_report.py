"""The `report` command."""

import csv
from argparse import Namespace
from typing import Any

from keras_capsules import data
from keras_capsules._files import read_json, write_text
from keras_capsules.cli._fitting import given
from keras_capsules.data._runs import fingerprint, reload
from keras_capsules.export import _predictor
from keras_capsules.models import _storage
from keras_capsules.models._task import describe, rescale
from keras_capsules.training._recipes import stored_settings
from keras_capsules.training._run_folder import RunFolder


def report(args: Namespace) -> None:
    from keras_capsules.plotting._page import page

    folder = RunFolder(args.run)
    if not (folder.plan.is_file() and folder.history.is_file()):
        raise ValueError(
            f"{args.run} is not a run folder with a finished epoch. Name the folder that "
            "`keras-capsules train` wrote."
        )
    output = args.output or folder.report
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise ValueError(f"--output must name an .html file, not {output}.")
    if output.exists() and not args.overwrite:
        raise FileExistsError(f"{output} exists. Choose another --output, or pass --overwrite.")
    plan, model = read_json(folder.plan), _predictor.load_keras(args.run)
    loading = {**plan["data"], **given(args, data.load)}
    try:
        loaded = reload(loading, plan["fingerprint"])
    except (OSError, ValueError) as error:
        raise ValueError(f"{error} If the run's data has moved, name it with --data.") from error
    if fingerprint(loaded) != plan["fingerprint"]:
        raise ValueError(
            f"{loading['source']} is not the data that this run was trained on, so its validation "
            "images cannot be found. Name the unchanged data with --data."
        )
    rows = list(csv.DictReader(folder.history.read_text("utf-8-sig").splitlines()))
    history = {name: [float(row[name] or "nan") for row in rows] for name in rows[0]}
    facts = _facts(folder, plan, model, loaded, history)
    title, split = args.run.resolve().name, loaded.validation
    images = rescale(split.images, describe(model).pixel_range)
    write_text(output, page(title, facts, model, history, images, split.labels))
    print(f"Wrote {output}")


def _facts(
    folder: RunFolder,
    plan: dict[str, Any],
    model: Any,
    loaded: data.ImageData,
    history: dict[str, list[float]],
) -> dict[str, str]:
    settings = {
        k: v for k, v in stored_settings(plan["settings"]).items() if k != "model" and v is not None
    }
    settings.update(settings.pop("arguments"))
    test, samples = "not scored, as the run is unfinished", f"{loaded.sample_kind}s"
    if folder.results.is_file():
        test = f"{read_json(folder.results)['test_accuracy']:.2%} on {len(loaded.test):,} {samples}"
    return {
        "Model": _storage.title(model),
        "Data": f"{len(loaded.train):,} training {str(loaded).splitlines()[0]}",
        "Settings": ", ".join(f"{k}={v}" for k, v in settings.items()),
        "Validation accuracy": (
            f"{max(history['val_accuracy']):.2%} on {len(loaded.validation):,} {samples}"
        ),
        "Test accuracy": test,
    }
