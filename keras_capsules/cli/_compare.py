"""The `compare` command."""

import dataclasses
from argparse import Namespace
from typing import Any

import numpy as np

from keras_capsules._files import printable
from keras_capsules.cli import _pictures
from keras_capsules.data import read_record
from keras_capsules.evaluation import Predictions, aligned_table, metric_cell, metric_label
from keras_capsules.training import RunFolder, Settings, finished_run

_Run = tuple[RunFolder, Predictions]

_ALWAYS = ("accuracy", "balanced_accuracy", "macro_f1", "auc", "calibration_error")


def compare(args: Namespace) -> None:
    from keras_capsules.plotting import comparison

    output, names = _pictures.target(args, "comparison"), [printable(run) for run in args.runs]
    results, found = zip(*(finished_run(RunFolder(run)) for run in args.runs), strict=True)
    metric = args.metric or Settings.stored_in(results[0]).monitor
    summaries = [x.summary(r["seed"]) for x, r in zip(found, results, strict=True)]
    for name, summary in zip(names, summaries, strict=True):
        if metric not in summary["metrics"]:
            raise ValueError(f"{metric} is not defined on {name}'s test labels. Choose a --metric.")
    runs = [(RunFolder(run), x) for run, x in zip(args.runs, found, strict=True)]
    differences = [None, *(_difference(other, runs[0], metric) for other in runs[1:])]

    others, title = [name for name in _ALWAYS if name != metric], metric_label(metric)
    rows = [["run", "model", "parameters", "samples", f"{title} (95% interval)", "difference"]]
    rows[0] += map(metric_label, others)
    for k, (result, summary) in enumerate(zip(results, summaries, strict=True)):
        facts = [result["settings"]["model"], f"{result['parameters']:,}"]
        own = [metric_cell(summary, metric), _signed(differences[k]) if k else ""]
        rest = [metric_cell({**summary, "intervals": {}}, name) for name in others]
        rows.append([names[k], *facts, f"{len(found[k].labels):,}", *own, *rest])
    print(aligned_table(rows))
    if len(found) > 1:
        print(f"A difference is in {title}, from {names[0]}, with a paired 95% interval.")

    columns: dict[str, Any] = {
        title: [(x["metrics"][metric], x["intervals"].get(metric)) for x in summaries]
    }
    if any(differences):
        columns["difference from the first"] = differences
    _pictures.write(comparison(names, columns), output)


def _difference(other: _Run, first: _Run, metric: str) -> tuple[float, list[float]] | None:
    """Samples are paired by their content, and by their names only if a run keeps no record."""
    pair = [_by_content(*run) for run in (other, first)]
    if pair[0] is None or pair[1] is None:
        return other[1].difference(first[1], metric)
    return pair[0].difference(pair[1], metric)


def _by_content(folder: RunFolder, found: Predictions) -> Predictions | None:
    if not folder.record.is_file():
        return None
    record = read_record(folder.record)
    keys = dict(zip(record["name"], record["hash"] + record["label"], strict=True))
    named = [keys.get(printable(name).strip()) for name in found.samples]
    return None if None in named else dataclasses.replace(found, samples=np.array(named))


def _signed(difference: tuple[float, list[float]] | None) -> str:
    if difference is None:
        return "other test samples"
    value, (low, high) = difference
    return f"{value:+.3f} ({low:+.3f} to {high:+.3f})"
