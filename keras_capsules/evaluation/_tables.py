"""A summary as rows of text, for the screen and for the report."""

from collections.abc import Mapping, Sequence
from typing import Any

from keras_capsules.evaluation._metrics import OF_A_CLASS


def label(metric: str) -> str:
    return metric.replace("_", " ").replace("auc", "ROC AUC").replace("f1", "F1")


def cell(entry: Mapping[str, Any], metric: str) -> str:
    """A value with its interval."""
    if metric not in entry["metrics"]:
        return "-"
    bounds = entry["intervals"].get(metric)
    return f"{entry['metrics'][metric]:.3f}" + (
        " ({:.3f}-{:.3f})".format(*bounds) if bounds else ""
    )


def overall(summary: Mapping[str, Any]) -> list[list[str]]:
    rows = ([label(name), cell(summary, name)] for name in summary["metrics"])
    return [["metric", "value (95% interval)"], *rows]


def by_class(summary: Mapping[str, Any], *, intervals: bool) -> list[list[str]]:
    entries = [x if intervals else {**x, "intervals": {}} for x in summary["classes"]]
    rows = ([x["name"], f"{x['count']:,}", *(cell(x, m) for m in OF_A_CLASS)] for x in entries)
    return [["class", "count", *map(label, OF_A_CLASS)], *rows]


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
