"""The `evaluate` command. It never passes off a sample that the model has seen as a test."""

import functools
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import keras_capsules as kc
from keras_capsules import data, evaluation
from keras_capsules._files import is_occupied, printable, read_json, write_text
from keras_capsules.cli import _methods, _model_data
from keras_capsules.cli._options import options_for
from keras_capsules.data import SeenSamples
from keras_capsules.evaluation import Findings, Predictions
from keras_capsules.export import accuracy_of
from keras_capsules.models import UNFAMILIAR_BELOW
from keras_capsules.task import sample_kind_of
from keras_capsules.training import Ensemble, RunFolder, find_run_folder, finished_run, study_table


class _Selection(NamedTuple):
    """The samples to score."""

    split: data.Split
    allowed: np.ndarray  # which models may predict each sample, as from `Ensemble.allowed`
    description: str  # such as "test images"
    remark: str  # on the samples that were left out


def is_evaluation(folder: RunFolder) -> bool:
    """Return whether `evaluate --output-dir` wrote the folder."""
    return folder.results.is_file() and "evaluated" in read_json(folder.results)


def evaluate(args: Namespace) -> None:
    run, split_name = RunFolder(args.model), args.split or "test"
    if run.parts() and args.source is None:
        if split_name != "test" or args.output_dir or options_for(data.load, args):
            raise ValueError(
                f"{args.model} is a study, which holds its own test results. For these options, "
                "name the DATA to score, or one of the study's runs."
            )
        results, findings = finished_run(run)
        _print_tables(study_table(results, findings), findings)
        return
    if args.output_dir:
        _check_output_dir(args.output_dir, split_name, args.overwrite)
    ensemble = Ensemble(args.model, args.source)
    model, selection = ensemble.model, _select_samples(args, ensemble, split_name)
    split = selection.split
    outputs = ensemble.answers(split.images, selection.allowed)
    predictions = Predictions.of(model, split, outputs)
    accuracy = accuracy_of(predictions.decision_values, split.labels, model.multi_label)
    print(f"Accuracy: {accuracy:.2%} on {len(split):,} {selection.description}")
    if selection.remark:
        print(selection.remark)
    if "familiarity" in outputs:
        share = (outputs["familiarity"] < UNFAMILIAR_BELOW).mean()
        print(f"Unfamiliar: {share:.1%} (data like the validation data gives about 5%)")
    if not model.multi_label and (predictions.truth.sum(axis=1) != 1).any():
        if args.output_dir:
            raise ValueError(
                "The other results need one label for each sample, as the model gives one. Correct "
                "the labels, or leave out --output-dir."
            )
        return
    seed = read_json(run.plan)["settings"]["seed"] if run.plan.is_file() else 0
    findings = Findings([predictions], seed)
    print()
    _print_tables(evaluation.overall_table(findings), findings)
    if model.calibration is None:
        print(f"\n{_model_data.UNCALIBRATED}")
    if args.output_dir:
        _write_output_dir(args, ensemble, selection, findings)


def _print_tables(overall: list[list[str]], findings: Findings) -> None:
    tables = [overall, evaluation.class_table(findings.summary, intervals=False)]
    if point := findings.operating_point:
        tables.append(evaluation.operating_table(point))
    remark = evaluation.untested_classes(findings.summary["classes"])
    print(*map(evaluation.aligned_table, tables), *filter(None, [remark]), sep="\n\n")


def _select_samples(args: Namespace, ensemble: Ensemble, split_name: str) -> _Selection:
    """Return the run's own split, or else the samples of other or changed data that are new."""
    options, model = options_for(data.load, args), ensemble.model
    if folder := _model_data.matching_run(args):
        try:
            run_data = None if ensemble.is_study else _model_data.load_run_data(args, folder)
        except ValueError:
            if not (args.source and folder.record.is_file()):
                raise
            run_data = None
        if run_data is not None:
            return _select_run_split(args, run_data, model.class_names, split_name)
        options = read_json(folder.plan)["data"] | options
    elif args.source is None:
        raise ValueError(f"{args.model} is not in a run folder, so name the DATA to score.")
    split, has_split = data.load_for_scoring(
        options, _model_data.sample_spec(model), model.class_names, args.split, args.class_map
    )
    _model_data.check_scale(args, model, split.images, args.source)
    allowed, remark = _allowed_models(ensemble.seen, split, split_name)
    if not (kept := np.asarray(allowed.any(axis=1))).any():
        raise ValueError(
            f"Nothing in {args.source} is new to the model, so it is no test. {remark}"
        )
    kind, share = sample_kind_of(model.image_shape), "all" if kept.all() else "the rest"
    unsplit = f"{kind}s ({share} of the data, as it has no test split)"
    description = f"{split_name} {kind}s" if has_split else unsplit
    if ensemble.is_study:
        remark = f"Each answer is the mean of the study's {len(ensemble.members)} models. {remark}"
    return _Selection(data.part_of(split, kept), allowed[kept], description, remark)


def _select_run_split(
    args: Namespace, run_data: data.ImageData, class_names: list[str], split_name: str
) -> _Selection:
    loaded = data.without_seen(run_data, SeenSamples()) if split_name == "test" else run_data
    split, copies = getattr(loaded, split_name), len(run_data.test) - len(loaded.test)
    if not len(split):
        raise ValueError(f"{args.model} was trained without {split_name} data. Leave out --split.")
    split.labels = _model_data.renumbered_labels(args, loaded, split_name, class_names, True)
    remark = f"Left out: {copies:,} sample(s) that copy one that the model has learned from."
    description = f"{split_name} {loaded.sample_kind}s"
    return _Selection(split, np.ones((len(split), 1), bool), description, remark if copies else "")


def _allowed_models(
    seen: list[SeenSamples], split: data.Split, split_name: str
) -> tuple[np.ndarray, str]:
    """Return which models may predict each sample, and a remark on the samples that none may."""
    all_allowed = np.ones((len(split), len(seen)), bool)
    if not all(seen):
        return all_allowed, (
            "This command cannot tell which samples the model has seen, as only a run folder "
            "records that. If it was trained on some of these, the scores are too high."
        )
    is_copy, shares_group = np.stack([x.among(split, split_name) for x in seen], axis=-1)
    if split_name == "train":
        learned = is_copy.any(axis=1).sum()
        return all_allowed, f"The model has learned from {learned:,} of them, so this is no test."
    allowed = ~(is_copy | shares_group)
    left_out = ~allowed.any(axis=1)
    copies = left_out & is_copy.any(axis=1)
    related, subject = left_out & ~copies, "every model" if len(seen) > 1 else "the model"
    remark = f"Left out: {copies.sum():,} sample(s) that {subject} has trained or validated on."
    if related.any() and split.groups is not None:
        remark += (
            f" Also {related.sum():,} from groups that it has, such as "
            f"{str(split.groups[related][0])!r}. If only their names are the same, pass "
            "--group-pattern none."
        )
    if partly := (~left_out & ~allowed.all(axis=1)).sum():
        remark += f" {partly:,} got only the models that have seen neither them nor their group."
    return allowed, remark


def _check_output_dir(folder: Path, split_name: str, overwrite: bool) -> None:
    if split_name != "test":
        raise ValueError(
            f"--output-dir holds test results, and the {split_name} split is no test. Leave out "
            "one of --output-dir and --split."
        )
    if is_occupied(folder) and not is_evaluation(RunFolder(folder)):
        raise FileExistsError(f"{folder} exists and holds no evaluation. Choose a new folder.")
    if is_occupied(folder) and not overwrite:
        raise FileExistsError(
            f"{folder} holds an evaluation. Choose another folder, or pass --overwrite."
        )


def _write_output_dir(
    args: Namespace, ensemble: Ensemble, selection: _Selection, findings: Findings
) -> None:
    """Write the results, the predictions and a report, as a run has them."""
    folder, run, model = RunFolder(args.output_dir), find_run_folder(args.model), ensemble.model
    run_results = read_json(run.results) if run and run.results.is_file() else {}
    source = args.source or (run and read_json(run.plan)["data"]["source"]) or "The sample"
    evaluated = {
        "model": printable(args.model.resolve()),
        "models": len(ensemble.members),
        "data": printable(Path(source).resolve() if Path(source).exists() else source),
        "remark": selection.remark,
    }
    results = {
        "evaluated": evaluated,
        **{key: run_results[key] for key in ("settings", "parameters") if run_results},
        "seed": findings.seed,
        "class_names": model.class_names,
        **findings.stored(),
    }
    predictions, images = findings.seeds[0], selection.split.images
    accuracy = results["test_accuracy"]
    page = kc.plotting.Report(folder.path.resolve().name)
    page.facts["Model"] = printable(args.model.resolve())
    page.facts["Data"] = f"{evaluated['data']}. {selection.remark}"
    page.facts["Test accuracy"] = f"{accuracy:.2%} on {len(images):,} {selection.description}"
    finished = run if run_results else None
    page.add("Methods", _methods.describe_evaluation(finished, len(ensemble.members), findings))
    page.add_metrics(findings, "test samples")
    page.add_confusion_matrix(predictions, "test samples")
    page.add_mistakes(predictions, images, model.pixel_range)
    page.add_saliency_maps(
        predictions,
        images,
        model.pixel_range,
        lambda row: functools.partial(ensemble.probabilities, allowed=selection.allowed[row]),
    )
    html = page.to_html()  # before anything is written, as drawing takes longest
    folder.write_results(results)  # first, as it marks the folder as an evaluation
    folder.write_predictions(predictions)
    data.write_sample_table(selection.split, folder.record)
    write_text(folder.report, html)
    print(f"\nWrote the results, the predictions and {printable(folder.report)}")
