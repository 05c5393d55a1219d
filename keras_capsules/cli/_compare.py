"""The `compare` command, and its table in text, CSV, Markdown and LaTeX."""

import dataclasses
import re
from argparse import Namespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import keras_capsules as kc
from keras_capsules._files import printable, write_csv, write_text
from keras_capsules.cli._options import output_file, picture_path, write_picture
from keras_capsules.data import read_sample_table
from keras_capsules.evaluation import Findings, aligned_table, metric_cell, metric_label
from keras_capsules.training import RunFolder, Settings, finished_run

Table: TypeAlias = list[list[str]]

_SHOWN_METRICS = ("accuracy", "balanced_accuracy", "macro_f1", "auc", "calibration_error")
_LATEX_ESCAPES = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    **{letter: f"{{{letter}}}" for letter in "[]*"},  # which would extend the `\\` before them
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
}


class _Run(NamedTuple):
    facts: dict[str, Any]  # the first columns of its row
    findings: Findings
    difference: tuple[float, list[float]] | None  # from the first run, with its interval


def compare(args: Namespace) -> None:
    output = picture_path(args, "comparison")
    if args.table:
        output_file(args.table, "--table", (".csv", ".md", ".tex"), args.overwrite)
    folders = [RunFolder(path) for path in args.runs]
    finished = [finished_run(folder) for folder in folders]
    first_results, first_findings = finished[0]
    # An export that was evaluated outside its run has no settings.
    metric = args.metric or (
        Settings.stored_in(first_results).monitor if "settings" in first_results else "accuracy"
    )
    first_by_hash = _name_by_hash(folders[0], first_findings) if folders[1:] else None
    runs: list[_Run] = []
    for folder, (results, findings) in zip(folders, finished, strict=True):
        name, difference = printable(folder.path), None
        if metric not in findings.summary["metrics"]:
            raise ValueError(f"{metric} is not defined on {name}'s test labels. Choose a --metric.")
        if runs:  # samples are paired by content, and by name only if a run keeps no list of them
            if first_by_hash and (by_hash := _name_by_hash(folder, findings)):
                difference = by_hash.difference(first_by_hash, metric)
            else:
                difference = findings.difference(first_findings, metric)
        facts = {
            "run": name,
            "model": results.get("settings", {}).get("model"),
            "parameters": results.get("parameters"),
            "samples": len(findings.seeds[0].labels),
            "seeds": len(findings.seeds),
        }
        runs.append(_Run(facts, findings, difference))

    table, note = _text_table(runs, metric)
    print(*filter(None, [aligned_table(table), note]), sep="\n")
    if args.table:
        if (suffix := args.table.suffix.lower()) == ".csv":
            write_csv(args.table, [_csv_row(run, metric) for run in runs])
        else:
            write_text(args.table, (_markdown if suffix == ".md" else _latex)(table, note))
        print(f"Wrote {printable(args.table)}")
    summaries = [run.findings.summary for run in runs]
    values = [(x["metrics"][metric], x["intervals"].get(metric)) for x in summaries]
    columns: dict[str, Any] = {metric_label(metric): values}
    if any(differences := [run.difference for run in runs]):
        columns["difference from the first"] = differences
    write_picture(kc.plotting.comparison([run.facts["run"] for run in runs], columns), output)


def _name_by_hash(folder: RunFolder, findings: Findings) -> Findings | None:
    """Return the findings with each sample named by its hash and its label, if those are known."""
    if not folder.record.is_file():
        return None
    table = read_sample_table(folder.record)
    keys = dict(zip(table["name"], table["hash"] + table["label"], strict=True))
    names = [keys.get(printable(name).strip()) for name in findings.seeds[0].samples]
    if None in names:
        return None
    return Findings([dataclasses.replace(x, samples=np.array(names)) for x in findings.seeds])


def _text_table(runs: list[_Run], metric: str) -> tuple[Table, str]:
    """Return the table with its figures rounded, and a note that explains it."""
    has_seeds, label, rows = any(run.findings.spread for run in runs), metric_label(metric), []
    for k, (facts, findings, difference) in enumerate(runs):
        row = {name: f"{x:,}" if isinstance(x, int) else x or "-" for name, x in facts.items()}
        row[f"{label} (95% interval)"] = metric_cell(findings.summary, metric)
        row["SD"] = f"{findings.spread[metric]:.3f}" if findings.spread else "-"
        row["difference"] = "other test samples" if k else ""
        if difference:
            value, (low, high) = difference
            row["difference"] = f"{value:+.3f} ({low:+.3f} to {high:+.3f})"
        for name in (name for name in _SHOWN_METRICS if name != metric):
            row[metric_label(name)] = metric_cell(findings.summary, name, interval=False)
        if not has_seeds:
            del row["seeds"], row["SD"]
        rows.append(row)
    means = "Each figure is the mean over the seeds, and SD is their standard deviation."
    paired = f"A difference is in {label}, from {runs[0].facts['run']}, with a paired 95% interval"
    paired += " that allows for the variation between seeds." if has_seeds else "."
    note = " ".join([means] * has_seeds + [paired] * (len(runs) > 1))
    return [list(rows[0]), *(list(row.values()) for row in rows)], note


def _csv_row(run: _Run, metric: str) -> dict[str, Any]:
    """Return each figure in a cell of its own, without rounding."""
    value, (low, high) = run.difference or (None, (None, None))
    name, summary = f"{metric}_difference", run.findings.summary
    row = {**run.facts, name: value, f"{name}_low": low, f"{name}_high": high}
    for name, value in summary["metrics"].items():
        row[name] = value
        if name in summary["intervals"]:
            row[f"{name}_low"], row[f"{name}_high"] = summary["intervals"][name]
        if run.findings.spread:
            row[f"{name}_sd"] = run.findings.spread[name]
    return row


def _markdown(table: Table, note: str) -> str:
    """Return a Markdown table in which no cell is read as markup."""

    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$!#@:]", r"\\\g<0>", _one_line(text))

    header, *rows = ([escape(cell) for cell in row] for row in table)
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([*lines, *(["", escape(note)] if note else []), ""])


def _latex(table: Table, note: str) -> str:
    """Return a `tabular` that needs no package. The note is a comment, for the caption."""

    def line(row: list[str]) -> str:
        cells = (_one_line(cell).translate(str.maketrans(_LATEX_ESCAPES)) for cell in row)
        return re.sub("-(?=-)", "-{}", " & ".join(cells)) + r" \\"

    body = [r"\hline", line(table[0]), r"\hline", *map(line, table[1:]), r"\hline"]
    lines = [rf"\begin{{tabular}}{{{'l' * len(table[0])}}}", *body, r"\end{tabular}"]
    return "\n".join([*([f"% {_one_line(note)}"] if note else []), *lines, ""])


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
