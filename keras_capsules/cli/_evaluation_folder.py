"""What `evaluate --output-dir` writes: a run's results, predictions and report, for other data."""

import functools
from argparse import Namespace
from pathlib import Path

from keras_capsules._files import is_occupied, printable, read_json, write_text
from keras_capsules.cli import _methods
from keras_capsules.cli._use import Scored
from keras_capsules.data import write_sample_table
from keras_capsules.evaluation import Findings, ScoreFunction
from keras_capsules.training import Ensemble, Results, RunFolder, find_run_folder

EVALUATED = "evaluated"
"""The key in `results.json` that tells such a folder from a run's."""


def is_evaluation(folder: RunFolder) -> bool:
    return folder.results.is_file() and EVALUATED in read_json(folder.results)


def check_free(args: Namespace, split: str) -> None:
    folder: Path = args.output_dir
    if split != "test":
        raise ValueError(
            f"--output-dir holds test results, and the {split} split is no test. Leave out one of "
            "--output-dir and --split."
        )
    if is_occupied(folder) and not is_evaluation(RunFolder(folder)):
        raise FileExistsError(f"{folder} exists and holds no evaluation. Choose a new folder.")
    if is_occupied(folder) and not args.overwrite:
        raise FileExistsError(
            f"{folder} holds an evaluation. Choose another folder, or pass --overwrite."
        )


def write(args: Namespace, models: Ensemble, scored: Scored, findings: Findings) -> None:
    """The page is drawn before anything is written, as that takes longest."""
    folder, run, model = RunFolder(args.output_dir), find_run_folder(args.model), models.model
    trained = read_json(run.results) if run and run.results.is_file() else {}
    source = args.source or (run and read_json(run.plan)["data"]["source"]) or "The sample"
    results: Results = {
        EVALUATED: {
            "model": printable(args.model.resolve()),
            "models": len(models.members),
            "data": printable(Path(source).resolve() if Path(source).exists() else source),
            "remark": scored.remark,
        },
        **{key: trained[key] for key in ("settings", "parameters") if trained},
        "seed": findings.seed,
        "class_names": model.class_names,
        **findings.stored(),
    }
    page = _page(folder, run if trained else None, results, models, scored, findings)
    folder.write_results(results)  # first, as it marks the folder as ours
    folder.write_predictions(findings.seeds[0])
    write_sample_table(scored.split, folder.record)
    write_text(folder.report, page)
    print(f"\nWrote the results, the predictions and {printable(folder.report)}")


def _page(
    folder: RunFolder,
    run: RunFolder | None,
    results: Results,
    models: Ensemble,
    scored: Scored,
    findings: Findings,
) -> str:
    from keras_capsules import plotting

    about, (found,), images = results[EVALUATED], findings.seeds, scored.split.images
    facts = {
        "Model": about["model"],
        "Data": f"{about['data']}. {scored.remark}",
        "Test accuracy": f"{results['test_accuracy']:.2%} on {len(images):,} {scored.what}",
    }

    def asking(row: int) -> ScoreFunction:
        return functools.partial(models.probabilities, allowed=scored.allowed[row])

    methods = _methods.of_evaluation(run, len(models.members), findings)
    sections = [
        plotting.Section("Methods", methods, None),
        *plotting.metrics_sections(findings, "test samples"),
        *plotting.confusion_sections(found, "test samples"),
        *plotting.mistake_sections(models.model, images, found),
        *plotting.map_sections(models.model, images, found, asking),
    ]
    return plotting.report_page(folder.path.resolve().name, facts, sections)
