"""A summary as rows of text, for the screen and for the report."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from keras_capsules.evaluation._findings import Findings
from keras_capsules.evaluation._metrics import OF_A_CLASS
from keras_capsules.evaluation._summary import ClassSummary, Summary


def metric_label(metric: str) -> str:
    return metric.replace("_", " ").replace("auc", "ROC AUC").replace("f1", "F1")


def metric_cell(entry: Mapping[str, Any], metric: str) -> str:
    """A value with its interval, from a summary or a class's part of one, perhaps as stored."""
    if metric not in entry["metrics"]:
        return "-"
    bounds = entry["intervals"].get(metric)
    return f"{entry['metrics'][metric]:.3f}" + (
        " ({:.3f}-{:.3f})".format(*bounds) if bounds else ""
    )


def overall_table(findings: Findings) -> list[list[str]]:
    summary, seeds = findings.summary, len(findings.seeds)
    names = list(summary["metrics"])
    what = f"mean of {seeds} seeds" if seeds > 1 else "value"
    columns = [
        ["metric", *map(metric_label, names)],
        [f"{what} (95% interval)", *(metric_cell(summary, name) for name in names)],
    ]
    if seeds > 1:
        columns.append(["SD over seeds", *(f"{findings.spread[name]:.3f}" for name in names)])
    if groups := findings.by_group:
        title = f"one answer for each of {findings.group_count:,} groups"
        columns.append([title, *(metric_cell(groups.summary, name) for name in names)])
    return [list(row) for row in zip(*columns, strict=True)]


def untested_classes(classes: Sequence[Mapping[str, Any]]) -> str:
    """Return a sentence on the classes of a summary that have no sample, or else an empty one."""
    names = [repr(entry["name"]) for entry in classes if not entry["count"]]
    if not names:
        return ""
    listed = ", ".join(names[:10]) + f" and {len(names) - 10} more" * (len(names) > 10)
    return (
        f"No scored sample belongs to {listed}. The balanced accuracy, the AUC and the average "
        "precision therefore leave out each such class. So do the other means over classes, "
        "unless the model predicted it."
    )


def operating_table(point: Mapping[str, Any]) -> list[list[str]]:
    """From an `operating_point`, as it is stored."""
    several = isinstance(point["class"], list)
    keys = ("class", "threshold", "sensitivity", "specificity", "intervals")
    rows = [["positive class", "threshold", "sensitivity (95% interval)", "specificity"]]
    for name, threshold, *rates, intervals in zip(
        *(point[key] if several else [point[key]] for key in keys), strict=True
    ):
        metrics = {key: x for key, x in zip(keys[2:4], rates, strict=True) if x is not None}
        entry = {"metrics": metrics, "intervals": intervals}
        rows.append([name, f"{threshold:.3g}", *(metric_cell(entry, key) for key in keys[2:4])])
    return rows


def class_table(summary: Summary, *, intervals: bool) -> list[list[str]]:
    entries: list[ClassSummary] = [
        x if intervals else {**x, "intervals": {}} for x in summary["classes"]
    ]
    rows = (
        [x["name"], f"{x['count']:,}", *(metric_cell(x, m) for m in OF_A_CLASS)] for x in entries
    )
    return [["class", "count", *map(metric_label, OF_A_CLASS)], *rows]


def aligned_table(rows: Sequence[Sequence[str]]) -> str:
    """Padded to the width that a terminal gives each cell. No cell is changed, wrapped or cut."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    padded = ([c + " " * (widths[k] - cell_len(c)) for k, c in enumerate(row)] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in padded)
