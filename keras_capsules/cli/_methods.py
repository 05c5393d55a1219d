"""A report's paragraph on the methods. It claims only what the run's stored files show."""

import json
import re
import zipfile
from collections.abc import Iterator
from typing import Any

from keras_capsules._files import read_json
from keras_capsules.data import read_sample_table
from keras_capsules.evaluation import RESAMPLES, Findings, metric_label, untested_classes
from keras_capsules.models import resolved_stem
from keras_capsules.task import format_shape, sample_kind_of
from keras_capsules.training import Results, RunFolder, Settings

_PAPERS = {
    "stm": "STM-CapsNet (Wen, Xue and Ji, 2023)",
    "capsnet": "CapsNet (Sabour, Frosst and Hinton, 2017)",
    "matrix": "matrix capsules with EM routing (Hinton, Sabour and Frosst, 2018)",
}
_OPTIMIZERS = {"ScheduledAdam": "Adam", "ScheduledMuon": "Muon and Adam"}


def describe_run(folder: RunFolder, findings: Findings) -> str:
    return " ".join([*_describe_training(folder), *_describe_scoring(findings)])


def describe_evaluation(run: RunFolder | None, num_models: int, findings: Findings) -> str:
    """Return the paragraph for `evaluate`. `run` is the model's run, if that is known."""
    subject = f"The mean of the {num_models} models" if num_models > 1 else "The model"
    scored = (
        f"{subject} was then scored on the {len(findings.seeds[0].labels):,} samples of this "
        "report, without further training."
    )
    if run is None:
        scored += " It was not checked whether the model had been trained on any of them."
    training = _describe_training(run) if run else ()
    return " ".join([*training, scored, *_describe_scoring(findings)])


def stored_optimizer(run: RunFolder) -> dict[str, Any]:
    """Return the class name and the config of the model's optimiser, without any loss scaler."""
    optimizer = _stored_model(run)["compile_config"]["optimizer"]
    return optimizer["config"].get("inner_optimizer", optimizer)


def _stored_model(run: RunFolder) -> dict[str, Any]:
    """Return the model's `config.json`, as loading the model might need the user's code."""
    with zipfile.ZipFile(run.model) as archive:
        return json.loads(archive.read("config.json"))


def _describe_training(folder: RunFolder) -> Iterator[str]:
    results, first = read_json(folder.results), folder.plain_runs()[0]
    shape = results.get("form", {}).get("shape")
    settings = Settings.stored_in(results, sample_kind_of(shape) if shape else "image")
    yield from _describe_data(folder, results, settings)
    yield from _describe_model(first, settings, results["parameters"])
    yield from _describe_epochs(first, settings)
    if settings.seeds:
        last = settings.seed + settings.seeds - 1
        yield f"Training was repeated on the same splits with the seeds {settings.seed} to {last}."
    else:
        yield f"The seed was {settings.seed}."
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    yield f"The software was {versions}."


def _describe_data(folder: RunFolder, results: Results, settings: Settings) -> Iterator[str]:
    classes = f"{len(results['class_names'])} classes"
    if not folder.record.is_file():
        yield f"The data had {classes}."
        return
    samples, runs = read_sample_table(folder.record), folder.plain_runs()[: settings.folds or 1]
    tables = [read_sample_table(run.record) for run in runs if run.record.is_file()] or [samples]
    has_groups = any((table["group"] != "").any() for table in tables)
    tables = [table[table["split"] != "dropped"] for table in tables]
    used = samples[samples["name"].isin({name for table in tables for name in table["name"]})]
    num_groups = used["group"][used["group"] != ""].nunique()
    groups = f" from {num_groups:,} groups" if num_groups else ""
    shape = f", read at {format_shape(results['form']['shape'])}" if "form" in results else ""
    yield f"We used {len(used):,} {settings.sample_kind}s{groups} in {classes}{shape}."
    counts = tables[0]["split"].value_counts()
    train, validation, test = (f"{counts.get(x, 0):,}" for x in ("train", "validation", "test"))
    sizes = f"{train} samples for training, {validation} for validation and {test} for testing"
    if settings.folds:
        yield f"They were cross-validated in {settings.folds} folds. The first fold had {sizes}."
    else:
        yield f"There were {sizes}."

    def count_in_several_splits(column: str) -> int:
        by_value = (table[table[column] != ""].groupby(column) for table in tables)
        return max(int((rows["split"].nunique() > 1).sum()) for rows in by_value)

    if count := count_in_several_splits("hash"):
        yield f"{count:,} sample(s) had an identical copy in another split."
    else:
        yield "A comparison of hashes found no identical samples in different splits."
    if not has_groups:
        yield (
            "No groups, such as patients, were known, so related samples and altered copies may "
            "have been in different splits."
        )
    elif count := count_in_several_splits("group"):
        yield f"{count:,} group(s) had samples in more than one split."
    else:
        yield (
            "Each group was within one split. Related samples and altered copies that the groups "
            "do not cover may have been in different splits."
        )


def _describe_model(run: RunFolder, settings: Settings, parameters: int) -> Iterator[str]:
    """Name a paper only as what the network is based on, and say what the run changed."""
    name = f"the network {settings.model!r}"
    if settings.model in _PAPERS:
        name = f"keras-capsules' variant of {_PAPERS[settings.model]}"
    elif settings.model == "cnn":
        name = "a plain convolutional network"
    yield f"The model was {name}, with {parameters:,} parameters."
    arguments = settings.model_arguments
    stem = _stored_model(run)["config"].get("stem", arguments.get("stem"))
    if "form" in (plan := read_json(run.plan)):
        stem = resolved_stem(stem, plan["form"]["shape"])
    if settings.backbone:
        yield f"Its first layers were the pretrained network {settings.backbone}."
    elif settings.model in _PAPERS and stem not in ("paper", "auto"):
        yield f"The paper's convolutions were replaced by the library's own {stem!r} stem."
    if listed := [f"{k}={v}" for k, v in arguments.items() if v is not None and k != "loss"]:
        yield f"Its arguments were {', '.join(listed)}."


def _describe_epochs(run: RunFolder, settings: Settings) -> Iterator[str]:
    optimizer, results = stored_optimizer(run), read_json(run.results)
    rate = settings.peak_rate or (not settings.backbone and optimizer["config"]["learning_rate"])
    name = "ScheduledMuon" if settings.muon else optimizer["class_name"]
    schedule = f", at a learning rate of {rate:.3g}" if isinstance(rate, float) else ""
    if "learning_rate" in run.progress(run.model).history[-1]:
        schedule = ", with a learning rate that a callback set"
    elif name in _OPTIMIZERS:
        peak = schedule.replace("a learning", "a peak learning")
        schedule = f" with a warm-up and a cosine decay{peak}"
    limit = "at most " if settings.patience else ""
    passes = f" of {settings.passes} passes" if settings.passes > 1 else ""
    weights = ", with equal weight for each class" if settings.class_weights else ""
    yield (
        f"It was trained for {limit}{settings.epochs} epoch(s){passes} in batches of "
        f"{settings.batch_size}. The loss was the {_loss_name(run)}{weights}. The optimiser was "
        f"{_OPTIMIZERS.get(name, name)}{schedule}."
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
    if results["validation_accuracy"] is None:
        yield "The last epoch was kept, and its probabilities were not calibrated."
        return
    metric = f"{metric_label(settings.monitor)} on the validation data"
    if run.progress(run.model).prefers_last:
        yield f"The last epoch within two standard errors of the best {metric} was kept."
    else:
        yield f"The epoch was chosen by the {metric}."
    if results.get("calibration"):
        yield "The probabilities were calibrated on that data."
    if settings.sensitivity:
        yield (
            f"The threshold for {settings.positive_class or 'each label'} was chosen there too, "
            f"for a sensitivity of at least {settings.sensitivity:g}."
        )


def _loss_name(run: RunFolder) -> str:
    loss = _stored_model(run)["compile_config"]["loss"]
    if isinstance(loss, dict) and "class_name" in loss:
        loss = loss["config"] if loss["class_name"] == "function" else loss["class_name"]
    if not isinstance(loss, str):
        return "model's own"
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", loss).lower()


def _describe_scoring(findings: Findings) -> Iterator[str]:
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
    units = "test samples" if first.groups is None else "sets of overlapping or copied samples"
    yield (
        f"The 95% intervals come from {RESAMPLES:,} Bayesian bootstrap resamples of the "
        f"{'groups' if first.has_groups else units}, widened to allow for one more that is wholly "
        "right or wrong."
    )
