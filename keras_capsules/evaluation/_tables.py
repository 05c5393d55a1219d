"""A summary as rows of text, for the screen and for the report."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len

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


def overall_table(summary: Summary) -> list[list[str]]:
    rows = ([metric_label(name), metric_cell(summary, name)] for name in summary["metrics"])
    return [["metric", "value (95% interval)"], *rows]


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
