"""The `evaluate` command."""

from argparse import Namespace

import numpy as np

from keras_capsules import data
from keras_capsules._files import read_json
from keras_capsules.cli import _evaluation_folder, _use
from keras_capsules.cli._options import given
from keras_capsules.cli._use import Scored
from keras_capsules.data import SeenSamples, load_for_scoring, part_of, without_seen
from keras_capsules.evaluation import (
    Findings,
    Predictions,
    aligned_table,
    class_table,
    operating_table,
    untested_classes,
)
from keras_capsules.export import accuracy_of
from keras_capsules.task import sample_kind_of
from keras_capsules.training import Ensemble, Results, RunFolder, finished_run, study_table


def evaluate(args: Namespace) -> None:
    stored, name = RunFolder(args.model), args.split or "test"
    if stored.parts() and args.source is None:
        if name != "test" or args.output_dir or given(args, data.load):
            raise ValueError(
                f"{args.model} is a study, which holds its own test results. For these options, "
                "name the DATA to score, or one of the study's runs."
            )
        _show(*finished_run(stored))
        return
    if args.output_dir:
        _evaluation_folder.check_free(args, name)
    models = Ensemble(args.model, args.source)
    model, scored = models.model, _samples(args, models, name)
    split = scored.split
    found = Predictions.of(model, split, models.answers(split.images, scored.allowed))
    accuracy = accuracy_of(found.deciding, split.labels, model.multi_label)
    headline = f"Accuracy: {accuracy:.2%} on {len(split):,} {scored.what}"
    print(*filter(None, [headline, scored.remark]), sep="\n")
    if not model.multi_label and (found.truth.sum(axis=1) != 1).any():
        if args.output_dir:
            raise ValueError(
                "The other results need one label for each sample, as the model gives one. Mend "
                "the labels, or leave out --output-dir."
            )
        return
    seed = read_json(stored.plan)["settings"]["seed"] if stored.plan.is_file() else 0
    print()
    _show({}, findings := Findings([found], seed))
    if model.calibration is None:
        print(f"\n{_use.UNCALIBRATED}")
    if args.output_dir:
        _evaluation_folder.write(args, models, scored, findings)


def _show(results: Results, findings: Findings) -> None:
    tables = [study_table(results, findings), class_table(findings.summary, intervals=False)]
    tables += [operating_table(point)] if (point := findings.operating_point) else []
    remark = untested_classes(findings.summary["classes"])
    print(*map(aligned_table, tables), *filter(None, [remark]), sep="\n\n")


def _samples(args: Namespace, models: Ensemble, name: str) -> Scored:
    """The run's own split, or else those samples of other or changed data that are new."""
    options, model = given(args, data.load), models.model
    if folder := _use.own_run(args):
        try:
            own = None if models.is_study else _use.own_data(args, folder)
        except ValueError:
            if not (args.source and folder.record.is_file()):
                raise
        else:
            if own is not None:
                return _of_its_run(args, models, own, name)
        options = {**read_json(folder.plan)["data"], **options}
    elif args.source is None:
        raise ValueError(f"{args.model} is not in a run folder, so name the DATA to score.")
    split, is_split = load_for_scoring(
        options, _use.form_for(model), model.class_names, args.split, args.class_map
    )
    _use.check_scale(args, model, split.images, args.source)
    allowed, remark = _unseen(args, models.seen, split, name)
    samples, kept = f"{sample_kind_of(model.image_shape)}s", np.asarray(allowed.any(axis=1))
    share = "all of the data" if kept.all() else "the rest of the data"
    what = f"{name} {samples}" if is_split else f"{samples} ({share}, as it has no test split)"
    if models.is_study:
        remark = f"Each answer is the mean of the study's {len(models.members)} models. {remark}"
    return Scored(part_of(split, kept), allowed[kept], what, remark)


def _of_its_run(args: Namespace, models: Ensemble, own: data.ImageData, name: str) -> Scored:
    loaded, model = without_seen(own, SeenSamples()) if name == "test" else own, models.model
    split, left = getattr(loaded, name), len(own.test) - len(loaded.test)
    if not len(split):
        raise ValueError(f"{args.model} was trained without {name} data. Leave out --split.")
    split.labels = _use.labels_for(split, loaded, model.class_names, args.class_map, own=True)
    remark = f"Left out: {left:,} sample(s) that copy one that the model has learned from."
    what = f"{name} {sample_kind_of(model.image_shape)}s"
    return Scored(split, np.ones((len(split), 1), bool), what, remark if left else "")


def _unseen(
    args: Namespace, seen: list[SeenSamples], split: data.Split, name: str
) -> tuple[np.ndarray, str]:
    """Which models may answer on each sample, and a remark on the samples that none may."""
    everything = np.ones((len(split), len(seen)), bool)
    if not all(seen):
        return everything, (
            "This command cannot tell which samples the model has seen, as only a run folder "
            "records that. If it was trained on some of these, the scores are too high."
        )
    copies, groups = np.stack([x.among(split, name) for x in seen], axis=-1)
    if name == "train":
        learned = copies.any(axis=1).sum()
        return everything, f"The model has learned from {learned:,} of them, so this is no test."
    allowed = ~(copies | groups)
    left = ~allowed.any(axis=1)
    copied = left & copies.any(axis=1)
    grouped, who = left & ~copied, "every model" if len(seen) > 1 else "the model"
    remark = f"Left out: {copied.sum():,} sample(s) that {who} has trained or validated on."
    if grouped.any() and split.groups is not None:
        remark += (
            f" Also {grouped.sum():,} from groups that it has, such as "
            f"{str(split.groups[grouped][0])!r}. If only their names are the same, pass "
            "--group-pattern none."
        )
    if partly := (~left & ~allowed.all(axis=1)).sum():
        remark += f" {partly:,} got only the models that have seen neither them nor their group."
    if left.all():
        raise ValueError(
            f"Nothing in {args.source} is new to the model, so it is no test. {remark}"
        )
    return allowed, remark
