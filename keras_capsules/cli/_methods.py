"""A report's paragraph on its methods, made from what the run has stored."""

import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from keras_capsules._files import read_json
from keras_capsules.data import read_sample_table
from keras_capsules.evaluation import RESAMPLES, Findings, metric_label, untested_classes
from keras_capsules.models import resolved_stem
from keras_capsules.task import format_shape, sample_kind_of
from keras_capsules.training import Results, RunFolder, Settings

if TYPE_CHECKING:
    import pandas as pd

_PAPERS = {
    "stm": "STM-CapsNet (Wen, Xue and Ji, 2023)",
    "capsnet": "CapsNet (Sabour, Frosst and Hinton, 2017)",
    "matrix": "matrix capsules with EM routing (Hinton, Sabour and Frosst, 2018)",
}
_OPTIMISERS = {"ScheduledAdam": "Adam", "ScheduledMuon": "Muon and Adam"}


def of_run(folder: RunFolder, findings: Findings) -> str:
    return " ".join([*_of_training(folder), *_of_scoring(findings)])


def of_evaluation(run: RunFolder | None, models: int, findings: Findings) -> str:
    """`run` is that of the model, if it is known."""
    who = f"The mean of the {models} models" if models > 1 else "The model"
    scored = (
        f"{who} was then scored on the {len(findings.seeds[0].labels):,} samples of this report, "
        "without further training."
    )
    if run is None:
        scored += " It was not checked whether the model had been trained on any of them."
    return " ".join([*(_of_training(run) if run else ()), scored, *_of_scoring(findings)])


def _of_training(folder: RunFolder) -> Iterator[str]:
    results, first = read_json(folder.results), folder.plain_runs()[0]
    shape = results.get("form", {}).get("shape")
    settings = Settings.stored_in(results, sample_kind_of(shape) if shape else "image")
    yield from _of_data(folder, results, settings)
    yield from _of_model(first, settings, results["parameters"])
    yield from _of_epochs(first, settings)
    if settings.seeds:
        last = settings.seed + settings.seeds - 1
        yield f"Training was repeated on the same splits with the seeds {settings.seed} to {last}."
    else:
        yield f"The seed was {settings.seed}."
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    yield f"The software was {versions}."


def _of_model(run: RunFolder, settings: Settings, parameters: int) -> Iterator[str]:
    """A paper is named only as what the network is based on, with what the run changed."""
    name = f"the network {settings.model!r}"
    if settings.model in _PAPERS:
        name = f"keras-capsules' variant of {_PAPERS[settings.model]}"
    elif settings.model == "cnn":
        name = "a plain convolutional network"
    yield f"The model was {name}, with {parameters:,} parameters."
    arguments = dict(settings.model_arguments)
    stem = _config_of(run)["config"].get("stem", arguments.get("stem"))
    if "form" in (plan := read_json(run.plan)):
        stem = resolved_stem(stem, plan["form"]["shape"])
    if settings.backbone:
        yield f"Its first layers were the pretrained network {settings.backbone}."
    elif settings.model in _PAPERS and stem not in ("paper", "auto"):
        yield f"The paper's convolutions were replaced by the library's own {stem!r} stem."
    if stated := [f"{k}={v}" for k, v in arguments.items() if v is not None and k != "loss"]:
        yield f"Its arguments were {', '.join(stated)}."


def _of_data(folder: RunFolder, results: Results, settings: Settings) -> Iterator[str]:
    classes = f"{len(results['class_names'])} classes"
    if not folder.record.is_file():
        yield f"The data had {classes}."
        return
    record = read_sample_table(folder.record)
    runs = folder.plain_runs()[: settings.folds or 1]
    own = [read_sample_table(run.record) for run in runs if run.record.is_file()] or [record]
    used = record[record["name"].isin({n for x in own for n in x["name"][x["split"] != "dropped"]})]
    groups = used["group"][used["group"] != ""].nunique()
    within = f" from {groups:,} groups" if groups else ""
    shape = f", read at {format_shape(results['form']['shape'])}" if "form" in results else ""
    yield f"We used {len(used):,} {settings.sample_kind}s{within} in {classes}{shape}."
    counts = own[0]["split"].value_counts()
    train, validation, test = (f"{counts.get(x, 0):,}" for x in ("train", "validation", "test"))
    sizes = f"{train} samples for training, {validation} for validation and {test} for testing"
    if settings.folds:
        yield f"They were cross-validated in {settings.folds} folds. The first fold had {sizes}."
    else:
        yield f"There were {sizes}."
    yield from _of_overlap(own)


def _of_overlap(records: Sequence["pd.DataFrame"]) -> Iterator[str]:
    """Only what the runs' own lists of samples prove."""

    def divided(column: str) -> int:
        used = (x[(x["split"] != "dropped") & (x[column] != "")] for x in records)
        return max(int((x.groupby(column)["split"].nunique() > 1).sum()) for x in used)

    if count := divided("hash"):
        yield f"{count:,} sample(s) had an identical copy in another split."
    else:
        yield "A comparison of hashes found no identical samples in different splits."
    if not any((x["group"] != "").any() for x in records):
        yield (
            "No groups, such as patients, were known, so related samples and altered copies may "
            "have been in different splits."
        )
    elif count := divided("group"):
        yield f"{count:,} group(s) had samples in more than one split."
    else:
        yield (
            "Each group was within one split. Related samples and altered copies that the groups "
            "do not cover may have been in different splits."
        )


def _of_epochs(run: RunFolder, settings: Settings) -> Iterator[str]:
    loss, optimiser = _compiled_with(run)
    rate = settings.peak_rate or (not settings.backbone and optimiser["config"]["learning_rate"])
    name = "ScheduledMuon" if settings.muon else optimiser["class_name"]
    at = f", at a learning rate of {rate:.3g}" if isinstance(rate, float) else ""
    if "learning_rate" in run.progress(run.model).history[-1]:
        at = ", with a learning rate that a callback set"
    elif name in _OPTIMISERS:
        at = f" with a warm-up and a cosine decay{at.replace('a learning', 'a peak learning')}"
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


def _config_of(run: RunFolder) -> dict[str, Any]:
    """The model as it is stored. Loading it might need the user's code."""
    with zipfile.ZipFile(run.model) as archive:
        return dict(json.loads(archive.read("config.json")))


def _compiled_with(run: RunFolder) -> tuple[str, dict[str, Any]]:
    """The loss in words, and the optimiser's config."""
    config = _config_of(run)["compile_config"]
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
    if untested := untested_classes(findings.summary["classes"]):
        yield untested
    if findings.by_group:
        yield "A group's answer is the mean of its samples' outputs."
    yield (
        f"The 95% intervals come from {RESAMPLES:,} Bayesian bootstrap resamples of the "
        f"{'test samples' if first.groups is None else 'groups'}, widened to allow for one more "
        "that is wholly right or wrong."
    )
