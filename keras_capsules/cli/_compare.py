"""The `compare` command."""

from argparse import Namespace
from typing import Any

from keras_capsules._files import printable
from keras_capsules.cli import _pictures
from keras_capsules.evaluation import aligned_table, metric_cell, metric_label
from keras_capsules.training import RunFolder, Settings, finished_run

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
    differences = [None, *(other.difference(found[0], metric) for other in found[1:])]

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


def _signed(difference: tuple[float, list[float]] | None) -> str:
    if difference is None:
        return "other test samples"
    value, (low, high) = difference
    return f"{value:+.3f} ({low:+.3f} to {high:+.3f})"
