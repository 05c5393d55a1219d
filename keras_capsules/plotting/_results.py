"""Pictures of the data, of how training went, and of where any classifier is wrong."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from keras_capsules import _checks, evaluation
from keras_capsules.evaluation import Predictions, calibration_error, reliability_bins
from keras_capsules.models import checked_input, to_probabilities
from keras_capsules.plotting._panels import caption, grid, new_figure, overlay, show
from keras_capsules.task import Samples, task_of, to_targets

_MAX_CLASSES_ON_AXIS, _MAX_CLASSES_IN_LEGEND, _MAX_CLASSES_ON_SHEET = 30, 10, 20
_SAMPLES_PER_ROW = 8
_CHUNK_SIZE = 1024
_GUIDE_LINE: dict[str, Any] = {"color": "grey", "linestyle": ":", "linewidth": 1}


def learning_curves(history: Mapping[str, Sequence[float]]) -> Figure:
    """Draw a panel for each metric, with its training and its validation values.

    Args:
        history: `model.fit(...).history`, or the columns of a run's `history.csv`.
    """
    history = getattr(history, "history", history)
    names = [name for name in history if name != "epoch" and not name.startswith("val_")]
    if not names:
        raise ValueError("`history` holds no metric. Pass `model.fit(...).history`.")
    columns = min(len(names), 3)
    rows = -(-len(names) // columns)
    figure = new_figure(3.4 * columns, 2.5 * rows)
    for index, name in enumerate(names):
        panel = figure.add_subplot(rows, columns, index + 1, title=name, xlabel="epoch")
        for key, label in ((name, "training"), (f"val_{name}", "validation")):
            if key in history:
                panel.plot(np.arange(len(history[key])) + 1, history[key], ".-", label=label)
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    figure.axes[0].legend()
    return figure


def confusion_matrix(model: keras.Model, images: Samples, labels: np.ndarray) -> Figure:
    """Draw how many images of each true class went to each predicted class.

    Args:
        model: A classifier of one label for each image.
        images, labels: Arrays of the same length, as `fit` takes them.
    """
    if task_of(model).multi_label:
        raise ValueError("A multi-label model has no confusion matrix. Use `worst_mistakes`.")
    return draw_confusion_matrix(_predict(model, images, labels))


def draw_confusion_matrix(predictions: Predictions) -> Figure:
    counts, classes = predictions.confusion_matrix, len(predictions.class_names)
    side = min(2.5 + 0.42 * classes, 12)
    figure = new_figure(side, side)
    panel = figure.add_subplot(xlabel="predicted", ylabel="label")
    shades = np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    panel.imshow(shades, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    if classes <= _MAX_CLASSES_ON_AXIS:
        names = [caption(name) for name in predictions.class_names]
        panel.set_xticks(range(classes), names, rotation=45, ha="right", rotation_mode="anchor")
        panel.set_yticks(range(classes), names)
        for row, column in np.argwhere(counts):
            color = "white" if shades[row, column] > 0.6 else "black"
            text = str(counts[row, column])
            panel.text(column, row, text, ha="center", va="center", color=color, size=8)
    return figure


def worst_mistakes(
    model: keras.Model, images: Samples, labels: np.ndarray, *, count: int = 16
) -> Figure:
    """Draw wrongly classified images, the most confident first.

    Args:
        model: A classifier.
        images, labels: Arrays of the same length, as `fit` takes them.
        count: The most to show.
    """
    _checks.integer("count", count)
    task, predictions = task_of(model), _predict(model, images, labels)
    rows = mistakes_by_confidence(predictions)[:count]
    samples = [np.reshape(images[row : row + 1], task.image_shape) for row in rows]
    return draw_mistakes(predictions, rows, samples, task.pixel_range)


def mistakes_by_confidence(predictions: Predictions) -> np.ndarray:
    """Return the rows of all wrong predictions, the most confident first."""
    truth, predicted, values = predictions.truth, predictions.predicted, predictions.decision_values
    if predictions.multi_label:
        error = np.abs(values - truth).max(axis=1)
    else:
        error = values[predicted] - values[truth]
    wrong = np.flatnonzero((truth != predicted).any(axis=1))
    return wrong[np.argsort(-error[wrong], kind="stable")]


def draw_mistakes(
    predictions: Predictions,
    rows: np.ndarray,
    samples: Sequence[np.ndarray],
    pixel_range: Sequence[float],
) -> Figure:
    """Draw and number the samples, which belong to these rows of the predictions."""
    truth, predicted = predictions.truth[rows], predictions.predicted[rows]
    scores = predictions.scores[rows, predictions.decision_values[rows].argmax(axis=1)]

    def names(mask: np.ndarray) -> str:
        return caption(", ".join(predictions.class_names[mask]) or "nothing", 12)

    columns = min(max(len(rows), 2), _SAMPLES_PER_ROW)
    figure, panels = grid(max(-(-len(rows) // columns), 1), columns, height=1.8)
    for k, panel in enumerate(panels.flat[: len(rows)]):
        show(panel, samples[k], pixel_range)
        panel.set_title(f"label: {names(truth[k])}\npredicted: {names(predicted[k])}", size=7)
        panel.set_xlabel(f"{k + 1}: score {scores[k]:.2f}", size=7)
    if not len(rows):
        figure.text(0.5, 0.5, "No mistakes", ha="center")
    return figure


def _predict(model: keras.Model, images: Samples, labels: np.ndarray) -> Predictions:
    if not hasattr(images, "shape") or len(images) != len(labels):
        raise ValueError("`images` and `labels` must be arrays of the same length.")
    checked_input(task := task_of(model), images, labels)
    chunks = (images[start : start + _CHUNK_SIZE] for start in range(0, len(images), _CHUNK_SIZE))
    scores = np.concatenate(
        [model.predict(np.reshape(chunk, (-1, *task.image_shape)), verbose=0) for chunk in chunks]
    )
    targets = to_targets(ops.convert_to_tensor(np.asarray(labels)), (None, task.num_classes))
    return Predictions(  # with hard labels, also where they were smoothed
        np.array(task.class_names),
        task.multi_label,
        np.arange(len(images)),
        evaluation.predicted_rows(ops.convert_to_numpy(targets), task.multi_label),
        scores,
        to_probabilities(scores, task.calibration, task.multi_label),
        thresholds=None if task.thresholds is None else np.array([task.thresholds], "float64"),
    )


def roc_curves(predictions: Predictions) -> Figure:
    """Draw each class against the rest, with a curve for each fold."""
    from sklearn import metrics

    figure = new_figure(6.6, 4.2)
    panel = figure.add_subplot(xlabel="1 - specificity", ylabel="recall", aspect=1)
    panel.plot((0, 1), (0, 1), **_GUIDE_LINE)
    has_legend = len(predictions.class_names) <= _MAX_CLASSES_IN_LEGEND
    faint: dict[str, Any] = {"color": "tab:blue", "alpha": 0.3, "linewidth": 0.7}
    folds = np.ones(len(predictions.labels)) if predictions.folds is None else predictions.folds
    for k, truth in enumerate(predictions.truth.T):
        curves = [
            metrics.roc_curve(truth[rows], predictions.probabilities[rows, k])[:2]
            for rows in (folds == fold for fold in np.unique(folds))
            if 0 < truth[rows].mean() < 1
        ]
        style = {"color": f"C{k}"} if has_legend else faint
        if lines := [panel.plot(*curve, **style)[0] for curve in curves]:
            auc = np.mean([metrics.auc(*curve) for curve in curves])
            lines[0].set_label(f"AUC {auc:.3f}: {caption(predictions.class_names[k])}")
    if has_legend and len(panel.lines) > 1:
        figure.legend(loc="outside right upper")
    return figure


def reliability_curves(predictions: Predictions) -> Figure:
    """Draw the accuracy against the confidence, above the count of each bin."""
    figure = new_figure(5, 5.4)
    panel, below = figure.subplots(2, sharex=True, height_ratios=(4, 1))
    panel.plot((0, 1), (0, 1), **_GUIDE_LINE)
    truth, multi_label = predictions.truth, predictions.multi_label
    curves = {"scores": predictions.uncalibrated, "probabilities": predictions.probabilities}
    for name, values in curves.items():
        counts, confidence, accuracy = reliability_bins(values, truth, multi_label)
        label = f"{name}: error {calibration_error(values, truth, multi_label):.3f}"
        panel.scatter(confidence, accuracy, 8 + 150 * counts / counts.max(), alpha=0.8, label=label)
        panel.plot(confidence, accuracy, linewidth=0.7)
        below.plot(confidence, counts, ".-", linewidth=0.7)
    panel.set(ylabel="share that is right")
    figure.legend(loc="outside upper center", ncols=2)
    below.set(xlabel="confidence", ylabel="count", ylim=(0, None))
    return figure


def comparison(
    names: Sequence[str], columns: dict[str, list[tuple[float, list[float] | None] | None]]
) -> Figure:
    """Draw a panel for each column, with each run's value and interval.

    The columns after the first hold differences, and get a line at zero.
    """
    figure = new_figure(2 + 3.6 * len(columns), 1 + 0.45 * len(names))
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    for panel, (title, entries) in zip(panels, columns.items(), strict=True):
        for row, entry in enumerate(entries):
            if entry is not None:
                value, interval = entry
                panel.plot(value, row, "o", color="tab:blue")
                panel.plot(interval or [], [row, row] if interval else [], color="tab:blue")
        panel.set_xlabel(title)
    for panel in panels[1:]:
        panel.axvline(0, **_GUIDE_LINE)
    panels[0].set_yticks(np.arange(len(names)), [caption(name, 32, tail=True) for name in names])
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    return figure


def saliency_maps(
    samples: Sequence[np.ndarray],
    maps: Sequence[np.ndarray],
    pixel_range: Sequence[float],
    titles: Sequence[str] = (),
) -> Figure:
    """Draw each sample above its saliency map. A volume is shown by its strongest slice."""
    figure, (above, below) = grid(2, len(samples), height=1.45)
    for k, (sample, values) in enumerate(zip(samples, maps, strict=True)):
        limit = max(float(np.abs(values).max()), 1e-9)
        if sample.ndim == 4:
            strengths = values.max(axis=(1, 2))
            strongest = np.flatnonzero(strengths == strengths.max())
            depth = strongest[len(strongest) // 2]
            sample, values = sample[depth], values[depth]
            above[k].set_xlabel(f"slice {depth + 1}", size=8)
        show(above[k], sample, pixel_range)
        overlay(below[k], sample, pixel_range, values, cmap="RdBu_r", vmin=-limit, vmax=limit)
        below[k].set_xlabel(f"scale ±{limit:.2g}", size=8)
    for panel, title in zip(above, titles, strict=False):
        panel.set_title(caption(title), size=9)
    return figure


def contact_sheet(
    samples: Samples, labels: np.ndarray, class_names: Sequence[str], pixel_range: Sequence[float]
) -> Figure:
    """Draw a row of evenly spaced samples for each class."""
    shown = class_names[:_MAX_CLASSES_ON_SHEET]
    figure, panels = grid(len(shown), _SAMPLES_PER_ROW, height=1.2)
    for k, name in enumerate(shown):
        members = np.flatnonzero(labels == k if labels.ndim == 1 else labels[:, k])
        step = max(len(members) // _SAMPLES_PER_ROW, 1)
        for panel, row in zip(panels[k], members[::step], strict=False):
            show(panel, samples[row], pixel_range)
        panels[k, 0].set_ylabel(caption(name), size=9)
    if len(shown) < len(class_names):
        figure.suptitle(f"The first {len(shown)} of {len(class_names)} classes")
    return figure


def class_map(classes: np.ndarray, class_names: Sequence[str]) -> Figure:
    """Draw each pixel's class number in a colour, with a legend."""
    if (count := len(class_names)) <= 20:
        colours = colormaps["tab20"](np.r_[0:20:2, 1:20:2])
    else:
        colours = colormaps["turbo"](np.linspace(0, 1, count))
    figure = new_figure(8, 6)
    figure.subplots().imshow(colours[classes], interpolation="nearest")
    keys = [Patch(color=colours[k], label=caption(name)) for k, name in enumerate(class_names)]
    figure.legend(handles=keys, loc="outside right upper", title="class", ncols=-(-count // 20))
    return figure
