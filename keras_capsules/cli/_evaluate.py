"""The `evaluate` command."""

from argparse import Namespace

from keras_capsules import data
from keras_capsules._files import read_json
from keras_capsules.cli import _use
from keras_capsules.cli._options import given
from keras_capsules.data import Seen, load_for_scoring, part_of, without_seen
from keras_capsules.evaluation import Predictions, aligned_table, class_table, overall_table
from keras_capsules.export import Predictor, accuracy_of, load_predictor
from keras_capsules.task import kind_of
from keras_capsules.training import RunFolder, finished_run, seen_by, study_table

Scored = tuple[data.Split, str, str]
"""The samples, what to call them, and a remark on those that were left out."""


def evaluate(args: Namespace) -> None:
    stored, name = RunFolder(args.model), args.split or "test"
    as_it_ran = name == "test" and not given(args, data.load) and stored.results.is_file()
    if as_it_ran and "folds" in read_json(stored.results):
        results, found = finished_run(stored)
        print(aligned_table(study_table(results, found.summary(results["seed"]))))
        return
    model = load_predictor(args.model)
    split, what, remark = _samples(args, model, name)
    found = Predictions.of(model, split)
    accuracy = accuracy_of(found.scores, split.labels, model.multi_label)
    print(*filter(None, [f"Accuracy: {accuracy:.2%} on {len(split):,} {what}", remark]), sep="\n")
    if not model.multi_label and (found.truth.sum(axis=1) != 1).any():
        return  # the other metrics need one label for each sample, as the model gives one
    summary = found.summary(
        read_json(stored.plan)["settings"]["seed"] if stored.plan.is_file() else 0
    )
    for table in (overall_table(summary), class_table(summary, intervals=False)):
        print(f"\n{aligned_table(table)}")
    if model.calibration is None:
        print(f"\n{_use.UNCALIBRATED}")


def _samples(args: Namespace, model: Predictor, name: str) -> Scored:
    """The run's own split, or else those samples of other or changed data that are new."""
    options = given(args, data.load)
    if folder := _use.own_run(args):
        try:
            own = _use.own_data(args, folder)
        except ValueError:
            if not (args.source and model.seen):
                raise
            options = {**read_json(folder.plan)["data"], **options}
        else:
            return _of_its_run(args, model, own, name)
    elif args.source is None:
        raise ValueError(f"{args.model} is not in a run folder, so name the DATA to score.")
    split, is_split = load_for_scoring(
        options, _use.form_for(model), model.class_names, args.split, args.class_map
    )
    _use.check_scale(args, model, split.images, args.source)
    samples = f"{kind_of(model.image_shape)}s"
    kept, remark = _unseen(args, seen_by(model, args.model, args.source), split, name)
    share = "all of the data" if len(kept) == len(split) else "the rest of the data"
    what = f"{name} {samples}" if is_split else f"{samples} ({share}, as it has no test split)"
    return kept, what, remark


def _of_its_run(args: Namespace, model: Predictor, own: data.ImageData, name: str) -> Scored:
    loaded = without_seen(own, Seen()) if name == "test" else own
    split, left = getattr(loaded, name), len(own.test) - len(loaded.test)
    if not len(split):
        raise ValueError(f"{args.model} was trained without {name} data. Leave out --split.")
    split.labels = _use.labels_for(split, loaded, model.class_names, args.class_map, own=True)
    remark = f"Left out: {left:,} sample(s) that copy one that the model has learned from."
    return split, f"{name} {kind_of(model.image_shape)}s", remark if left else ""


def _unseen(args: Namespace, seen: Seen, split: data.Split, name: str) -> tuple[data.Split, str]:
    if not seen:
        return split, "The model has no record of its training samples, so none were left out."
    copied, grouped = seen.among(split, name)
    if name == "train":
        return split, f"The model has learned from {copied.sum():,} of them, so this is no test."
    remark = f"Left out: {copied.sum():,} sample(s) that the model has trained or validated on."
    if grouped.any() and split.groups is not None:
        remark += (
            f" Also {grouped.sum():,} from groups that it has, such as "
            f"{str(split.groups[grouped][0])!r}. If only their names are the same, pass "
            "--group-pattern none."
        )
    if (copied | grouped).all():
        raise ValueError(
            f"Nothing in {args.source} is new to the model, so it is no test. {remark}"
        )
    return part_of(split, ~(copied | grouped)), remark
