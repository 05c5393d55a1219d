"""The `compare` command."""

from argparse import Namespace
from typing import Any

from keras_capsules._files import printable
from keras_capsules.cli import _pictures, _stored
from keras_capsules.evaluation import _tables
from keras_capsules.training._recipes import stored_settings
from keras_capsules.training._run_folder import RunFolder

_ALWAYS = ("accuracy", "balanced_accuracy", "macro_f1", "auc", "calibration_error")


def compare(args: Namespace) -> None:
    from keras_capsules.plotting._curves import comparison

    output, names = _pictures.target(args, "comparison"), [printable(run) for run in args.runs]
    results, found = zip(*(_stored.finished(RunFolder(run)) for run in args.runs), strict=True)
    metric = args.metric or stored_settings(results[0]["settings"])["monitor"]
    summaries = [x.summary(r["seed"]) for x, r in zip(found, results, strict=True)]
    for name, summary in zip(names, summaries, strict=True):
        if metric not in summary["metrics"]:
            raise ValueError(f"{metric} is not defined on {name}'s test labels. Choose a --metric.")
    differences = [None, *(other.difference(found[0], metric) for other in found[1:])]

    others, title = [name for name in _ALWAYS if name != metric], _tables.label(metric)
    rows = [["run", "model", "parameters", "samples", f"{title} (95% interval)", "difference"]]
    rows[0] += map(_tables.label, others)
    for k, (result, summary) in enumerate(zip(results, summaries, strict=True)):
        facts = [result["settings"]["model"], f"{result['parameters']:,}"]
        own = [_tables.cell(summary, metric), _signed(differences[k]) if k else ""]
        rest = [_tables.cell({**summary, "intervals": {}}, name) for name in others]
        rows.append([names[k], *facts, f"{len(found[k].labels):,}", *own, *rest])
    print(_tables.aligned(rows))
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
