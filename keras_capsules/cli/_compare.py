"""The `compare` command."""

import dataclasses
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from keras_capsules._files import printable, write_csv, write_text
from keras_capsules.cli import _pictures, _table_files
from keras_capsules.cli._options import checked_file
from keras_capsules.data import read_sample_table
from keras_capsules.evaluation import Findings, aligned_table, metric_cell, metric_label
from keras_capsules.training import Results, RunFolder, Settings, finished_run

_Difference: TypeAlias = tuple[float, list[float]] | None

_ALWAYS = ("accuracy", "balanced_accuracy", "macro_f1", "auc", "calibration_error")
_MARKUPS = {".md": _table_files.markdown, ".tex": _table_files.latex}


class _Entry(NamedTuple):
    folder: RunFolder
    results: Results
    findings: Findings

    @property
    def facts(self) -> dict[str, Any]:
        """An export that was evaluated outside its run has no settings."""
        return {
            "run": printable(self.folder.path),
            "model": self.results.get("settings", {}).get("model"),
            "parameters": self.results.get("parameters"),
            "samples": len(self.findings.seeds[0].labels),
        }

    @property
    def spread(self) -> dict[str, float]:
        return self.findings.spread if len(self.findings.seeds) > 1 else {}


def compare(args: Namespace) -> None:
    from keras_capsules.plotting import comparison

    output = _pictures.target(args, "comparison")
    if args.table:
        checked_file(args.table, "--table", (".csv", *_MARKUPS), args.overwrite)
    runs = [_Entry(folder, *finished_run(folder)) for folder in map(RunFolder, args.runs)]
    first, names = runs[0].results, [run.facts["run"] for run in runs]
    metric = args.metric or (
        Settings.stored_in(first).monitor if "settings" in first else "accuracy"
    )
    summaries = [run.findings.summary for run in runs]
    for name, summary in zip(names, summaries, strict=True):
        if metric not in summary["metrics"]:
            raise ValueError(f"{metric} is not defined on {name}'s test labels. Choose a --metric.")
    differences = [None, *(_difference(other, runs[0], metric) for other in runs[1:])]

    rows, note = _as_text(runs, metric, differences), _note(runs, metric)
    print(*filter(None, [aligned_table(rows), note]), sep="\n")
    if args.table:
        if markup := _MARKUPS.get(args.table.suffix.lower()):
            write_text(args.table, markup(rows, note))
        else:
            _write_numbers(args.table, runs, metric, differences)
        print(f"Wrote {printable(args.table)}")
    columns: dict[str, Any] = {
        metric_label(metric): [
            (x["metrics"][metric], x["intervals"].get(metric)) for x in summaries
        ]
    }
    if any(differences):
        columns["difference from the first"] = differences
    _pictures.write(comparison(names, columns), output)


def _as_text(runs: list[_Entry], metric: str, differences: list[_Difference]) -> list[list[str]]:
    others, seeded = [name for name in _ALWAYS if name != metric], any(x.spread for x in runs)
    titles = [*["seeds"] * seeded, f"{metric_label(metric)} (95% interval)", *["SD"] * seeded]
    rows = [[*runs[0].facts, *titles, "difference", *map(metric_label, others)]]
    for k, run in enumerate(runs):
        summary, spread = run.findings.summary, run.spread
        row = [f"{x:,}" if isinstance(x, int) else x or "-" for x in run.facts.values()]
        row += [*[str(len(run.findings.seeds))] * seeded, metric_cell(summary, metric)]
        row += [f"{spread[metric]:.3f}" if spread else "-"] * seeded
        row.append(_signed(differences[k]) if k else "")
        rows.append(row + [metric_cell({**summary, "intervals": {}}, name) for name in others])
    return rows


def _note(runs: list[_Entry], metric: str) -> str:
    seeded, first = any(run.spread for run in runs), runs[0].facts["run"]
    means = "Each figure is the mean over the seeds, and SD is their standard deviation."
    paired = f"A difference is in {metric_label(metric)}, from {first}, with a paired 95% interval"
    paired += " that allows for the luck of the seeds." if seeded else "."
    return " ".join([means] * seeded + [paired] * (len(runs) > 1))


def _write_numbers(
    file: Path, runs: list[_Entry], metric: str, differences: list[_Difference]
) -> None:
    """Each in a cell of its own, without rounding."""
    rows = []
    for run, difference in zip(runs, differences, strict=True):
        summary, row = run.findings.summary, {**run.facts, "seeds": len(run.findings.seeds)}
        value, (low, high) = difference or (None, (None, None))
        name = f"{metric}_difference"
        row |= {name: value, f"{name}_low": low, f"{name}_high": high}
        for name, value in summary["metrics"].items():
            row[name] = value
            row |= zip(
                (f"{name}_low", f"{name}_high"), summary["intervals"].get(name, ()), strict=False
            )
            row |= {f"{name}_sd": run.spread[name]} if run.spread else {}
        rows.append(row)
    write_csv(file, rows)


def _difference(other: _Entry, first: _Entry, metric: str) -> _Difference:
    """Samples are paired by their content, and by their names only if a run keeps no record."""
    ours, theirs = _by_content(other), _by_content(first)
    if ours is None or theirs is None:
        ours, theirs = other.findings, first.findings
    return ours.difference(theirs, metric)


def _by_content(run: _Entry) -> Findings | None:
    if not run.folder.record.is_file():
        return None
    record = read_sample_table(run.folder.record)
    keys = dict(zip(record["name"], record["hash"] + record["label"], strict=True))
    named = [keys.get(printable(name).strip()) for name in run.findings.seeds[0].samples]
    if None in named:
        return None
    return Findings([dataclasses.replace(x, samples=np.array(named)) for x in run.findings.seeds])


def _signed(difference: _Difference) -> str:
    if difference is None:
        return "other test samples"
    value, (low, high) = difference
    return f"{value:+.3f} ({low:+.3f} to {high:+.3f})"
