"""A summary as rows of text, for the terminal and for the report."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from keras_capsules.evaluation._metrics import CLASS_METRICS
from keras_capsules.evaluation._summary import OPERATING_RATES, Findings, Summary


def metric_label(metric: str) -> str:
    return metric.replace("_", " ").replace("auc", "ROC AUC").replace("f1", "F1")


def metric_cell(entry: Mapping[str, Any], metric: str, *, interval: bool = True) -> str:
    """Format a metric of a summary, or of one of its classes, with its interval."""
    if (value := entry["metrics"].get(metric)) is None:
        return "-"
    bounds = interval and entry["intervals"].get(metric)
    return f"{value:.3f} ({bounds[0]:.3f}-{bounds[1]:.3f})" if bounds else f"{value:.3f}"


def overall_table(findings: Findings) -> list[list[str]]:
    summary, names = findings.summary, findings.summary["metrics"]
    title = f"mean of {len(findings.seeds)} seeds" if findings.spread else "value"
    columns = [
        ["metric", *map(metric_label, names)],
        [f"{title} (95% interval)", *(metric_cell(summary, name) for name in names)],
    ]
    if findings.spread:
        columns.append(["SD over seeds", *(f"{findings.spread[name]:.3f}" for name in names)])
    if grouped := findings.by_group:
        title = f"one answer for each of {findings.group_count:,} groups"
        columns.append([title, *(metric_cell(grouped.summary, name) for name in names)])
    return [list(row) for row in zip(*columns, strict=True)]


def class_table(summary: Summary, *, intervals: bool) -> list[list[str]]:
    rows = [["class", "count", *map(metric_label, CLASS_METRICS)]]
    for entry in summary["classes"]:
        cells = (metric_cell(entry, name, interval=intervals) for name in CLASS_METRICS)
        rows.append([entry["name"], f"{entry['count']:,}", *cells])
    return rows


def operating_table(point: Mapping[str, Any]) -> list[list[str]]:
    """Return a row for each class of a `Findings.operating_point`."""
    points = [point]
    if isinstance(point["class"], list):
        points = [{key: point[key][k] for key in point} for k in range(len(point["class"]))]
    rows = [["positive class", "threshold", "sensitivity (95% interval)", "specificity"]]
    for entry in points:
        cells = (metric_cell({**entry, "metrics": entry}, rate) for rate in OPERATING_RATES)
        rows.append([entry["class"], f"{entry['threshold']:.3g}", *cells])
    return rows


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


def aligned_table(rows: Sequence[Sequence[str]]) -> str:
    """Pad the cells to their columns' widths in a terminal. No cell is changed, wrapped or cut."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    padded = ([c + " " * (widths[k] - cell_len(c)) for k, c in enumerate(row)] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in padded)
