"""A report's paragraph on its methods, made from what the run has stored."""

import json
import re
import zipfile
from collections.abc import Iterator
from typing import Any

from keras_capsules._files import read_json
from keras_capsules.data import read_record
from keras_capsules.evaluation import RESAMPLES, Findings, metric_label
from keras_capsules.task import kind_of, spelled
from keras_capsules.training import Results, RunFolder, Settings

_NETWORKS = {
    "stm": "STM-CapsNet (Wen, Xue and Ji, 2023)",
    "capsnet": "CapsNet (Sabour, Frosst and Hinton, 2017)",
    "matrix": "a network of matrix capsules with EM routing (Hinton, Sabour and Frosst, 2018)",
    "cnn": "a plain convolutional network",
}
_SCHEDULE = "with a warm-up and a cosine decay"
_OPTIMISERS = {"ScheduledAdam": f"Adam {_SCHEDULE}", "ScheduledMuon": f"Muon and Adam {_SCHEDULE}"}


def of_run(folder: RunFolder, findings: Findings) -> str:
    return " ".join([*_of_training(folder), *_of_scoring(findings)])


def of_evaluation(run: RunFolder | None, models: int, findings: Findings) -> str:
    """`run` is that of the model, if it is known."""
    who = f"The mean of the {models} models" if models > 1 else "The model"
    scored = (
        f"{who} was then scored on the {len(findings.seeds[0].labels):,} samples of this report, "
        "without further training."
    )
    return " ".join([*(_of_training(run) if run else ()), scored, *_of_scoring(findings)])


def _of_training(folder: RunFolder) -> Iterator[str]:
    results, first = read_json(folder.results), folder.plain_runs()[0]
    shape = results.get("form", {}).get("shape")
    settings = Settings.stored_in(results, kind_of(shape) if shape else "image")
    yield from _of_data(folder, results, settings)
    name = _NETWORKS.get(settings.model, f"the network {settings.model!r}")
    base = f", on the pretrained network {settings.backbone}" if settings.backbone else ""
    yield f"The model was {name}{base}, with {results['parameters']:,} parameters."
    yield from _of_epochs(first, settings)
    if settings.seeds:
        last = settings.seed + settings.seeds - 1
        yield f"Training was repeated on the same splits with the seeds {settings.seed} to {last}."
    else:
        yield f"The seed was {settings.seed}."
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    yield f"The software was {versions}."


def _of_data(folder: RunFolder, results: Results, settings: Settings) -> Iterator[str]:
    classes = f"{len(results['class_names'])} classes"
    if not folder.record.is_file():
        yield f"The data had {classes}."
        return
    record = read_record(folder.record)
    runs = folder.plain_runs()[: settings.folds or 1]
    own = [read_record(run.record) for run in runs if run.record.is_file()] or [record]
    used = record[record["name"].isin({n for x in own for n in x["name"][x["split"] != "dropped"]})]
    groups = used["group"][used["group"] != ""].nunique()
    within = f" from {groups:,} groups" if groups else ""
    shape = f", read at {spelled(results['form']['shape'])}" if "form" in results else ""
    yield f"We used {len(used):,} {settings.sample_kind}s{within} in {classes}{shape}."
    counts = own[0]["split"].value_counts()
    train, validation, test = (f"{counts.get(x, 0):,}" for x in ("train", "validation", "test"))
    sizes = f"{train} samples for training, {validation} for validation and {test} for testing"
    if settings.folds:
        yield f"They were cross-validated in {settings.folds} folds. The first fold had {sizes}."
    else:
        yield f"There were {sizes}."
    yield f"No {'group and no ' if groups else ''}copy of a sample was in two splits."


def _of_epochs(run: RunFolder, settings: Settings) -> Iterator[str]:
    loss, optimiser = _compiled_with(run)
    rate = settings.peak_rate or (not settings.backbone and optimiser["config"]["learning_rate"])
    name = "ScheduledMuon" if settings.muon else optimiser["class_name"]
    at = f", at a peak learning rate of {rate:.3g}" if isinstance(rate, float) else ""
    limit = "at most " if settings.patience else ""
    passes = f" of {settings.passes} passes" if settings.passes > 1 else ""
    weights = ", with equal weight for each class" if settings.class_weights else ""
    yield (
        f"It was trained for {limit}{settings.epochs} epoch(s){passes} in batches of "
        f"{settings.batch_size}. The loss was {loss}{weights}. The optimiser was "
        f"{_OPTIMISERS.get(name, name)}{at}."
    )
    if settings.frozen_epochs == settings.epochs:
        yield "The pretrained network stayed frozen."
    elif settings.backbone:
        yield (
            f"The pretrained network was frozen for {settings.frozen_epochs} of those epochs, and "
            f"then fine-tuned at a peak rate of {settings.fine_tuning_rate:g}."
        )
    if settings.augment:
        yield f"The augmentations were: {', '.join(settings.augment)}."
    if read_json(run.results)["validation_accuracy"] is None:
        yield "The last epoch was kept, and its probabilities were not calibrated."
        return
    yield f"The epoch was chosen by the {metric_label(settings.monitor)} on the validation data."
    if read_json(run.results).get("calibration"):
        yield "The probabilities were calibrated on that data."
    if settings.sensitivity:
        which = settings.positive_class or "each label"
        yield (
            f"The threshold for {which} was chosen there too, for a sensitivity of at least "
            f"{settings.sensitivity:g}."
        )


def _compiled_with(run: RunFolder) -> tuple[str, dict[str, Any]]:
    """The loss in words, and the optimiser's config. Loading them might need the user's code."""
    with zipfile.ZipFile(run.model) as archive:
        config = json.loads(archive.read("config.json"))["compile_config"]
    loss, optimiser = config["loss"], config["optimizer"]
    if isinstance(loss, dict) and "class_name" in loss:
        loss = loss["config"] if loss["class_name"] == "function" else loss["class_name"]
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", loss).lower() if isinstance(loss, str) else ""
    inner = optimiser["config"].get("inner_optimizer", optimiser)
    return f"the {words}" if words else "the model's own", inner


def _of_scoring(findings: Findings) -> Iterator[str]:
    first = findings.seeds[0]
    if len(findings.seeds) > 1:
        yield "Each figure is the mean over the seeds."
    if first.folds is not None:
        yield (
            "The folds' test predictions were pooled, but the AUC and the average precision are "
            "means over the folds."
        )
    if findings.by_group:
        yield "A group's answer is the mean of its samples' outputs."
    yield (
        f"The 95% intervals come from {RESAMPLES:,} Bayesian bootstrap resamples of the "
        f"{'test samples' if first.groups is None else 'groups'}, widened to allow for one more "
        "that is wholly right or wrong."
    )
