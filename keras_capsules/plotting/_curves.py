"""How well probabilities rank, how far they can be believed, and how runs differ."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from keras_capsules.evaluation import (
    Predictions,
    calibration_error,
    confidence_and_correctness,
    reliability_bins,
)
from keras_capsules.plotting._panels import caption

_MOST_NAMED_CLASSES = 10
_DIAGONAL: dict[str, Any] = {"color": "grey", "linestyle": ":", "linewidth": 1}


def roc_curves(found: Predictions) -> Figure:
    from sklearn import metrics

    figure = Figure(figsize=(6.6, 4.2), layout="constrained")
    panel = figure.add_subplot(xlabel="1 - specificity", ylabel="recall", aspect=1)
    panel.plot((0, 1), (0, 1), **_DIAGONAL)
    few, lines, names = len(found.class_names) <= _MOST_NAMED_CLASSES, [], []
    style: dict[str, Any] = {} if few else {"color": "tab:blue", "alpha": 0.3, "linewidth": 0.7}
    folds = np.ones(len(found.labels)) if found.folds is None else found.folds
    columns = zip(found.class_names, found.truth.T, found.probabilities.T, strict=True)
    for number, (name, truth, values) in enumerate(columns):
        own = (folds == fold for fold in np.unique(folds))
        curves = [
            metrics.roc_curve(truth[x], values[x])[:2] for x in own if 0 < truth[x].mean() < 1
        ]
        drawn = [panel.plot(*curve, **{"color": f"C{number}", **style})[0] for curve in curves]
        if curves:
            lines.append(drawn[0])
            names.append(f"AUC {np.mean([metrics.auc(*x) for x in curves]):.3f}: {caption(name)}")
    if few and lines:
        figure.legend(lines, names, loc="outside right upper")
    return figure


def reliability(found: Predictions) -> Figure:
    """The share of right answers against the confidence, over the counts of each bin."""
    figure = Figure(figsize=(5, 5.4), layout="constrained")
    panel, below = figure.subplots(2, sharex=True, height_ratios=(4, 1))
    panel.plot((0, 1), (0, 1), **_DIAGONAL)
    for name, values in (("scores", found.uncalibrated), ("probabilities", found.probabilities)):
        made = confidence_and_correctness(values, found.truth, found.multi_label)
        counts, confidence, accuracy = reliability_bins(*made)
        error = calibration_error(values, found.truth, found.multi_label)
        sizes = 8 + 150 * counts / counts.max()
        panel.scatter(confidence, accuracy, sizes, alpha=0.8, label=f"{name}: error {error:.3f}")
        panel.plot(confidence, accuracy, linewidth=0.7)
        below.plot(confidence, counts, ".-", linewidth=0.7)
    panel.set(ylabel="share that is right")
    figure.legend(loc="outside upper center", ncols=2)
    below.set(xlabel="confidence", ylabel="count", ylim=(0, None))
    return figure


def comparison(
    names: Sequence[str], columns: dict[str, list[tuple[float, list[float] | None] | None]]
) -> Figure:
    """A panel for each column, with each run's value and interval. A difference has a zero line."""
    figure = Figure(figsize=(2 + 3.6 * len(columns), 1 + 0.45 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    for panel, (title, entries) in zip(panels, columns.items(), strict=True):
        for row, entry in enumerate(entries):
            if entry is not None:
                panel.plot(entry[0], row, "o", color="tab:blue")
                panel.plot(entry[1] or [], [row, row] if entry[1] else [], color="tab:blue")
        panel.set_xlabel(title)
    for panel in panels[1:]:
        panel.axvline(0, **_DIAGONAL)
    panels[0].set_yticks(np.arange(len(names)), [caption(name, 32, tail=True) for name in names])
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    return figure
