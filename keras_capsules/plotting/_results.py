"""How training went, and where the model is wrong."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np
from keras import ops
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from keras_capsules import _checks
from keras_capsules.evaluation import predicted_rows
from keras_capsules.models import checked_input, decision_values, to_probabilities
from keras_capsules.plotting._panels import Described, caption, grid, show
from keras_capsules.task import Samples, task_of, to_targets

_MOST_NAMED_CLASSES = 30
_IMAGES_AT_ONCE = 1024


def learning_curves(history: Mapping[str, Sequence[float]]) -> Figure:
    """A panel for each metric, in training and in validation.

    Args:
        history: `model.fit(...).history`, or the columns of a run's `history.csv`.
    """
    history = getattr(history, "history", history)
    names = [name for name in history if name != "epoch" and not name.startswith("val_")]
    if not names:
        raise ValueError("`history` holds no metric. Pass `model.fit(...).history`.")
    columns = min(len(names), 3)
    rows = -(-len(names) // columns)
    figure = Figure(figsize=(3.4 * columns, 2.5 * rows), layout="constrained")
    for index, name in enumerate(names):
        panel = figure.add_subplot(rows, columns, index + 1, title=name, xlabel="epoch")
        for key, label in ((name, "training"), (f"val_{name}", "validation")):
            if key in history:
                panel.plot(np.arange(len(history[key])) + 1, history[key], ".-", label=label)
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    figure.axes[0].legend()
    return figure


def confusion_matrix(model: keras.Model, images: Samples, labels: np.ndarray) -> Figure:
    """How many images of each true class went to each predicted class.

    Args:
        model: A classifier of one label for each image.
        images, labels: Arrays of the same length, as `fit` takes them.
    """
    task = task_of(model)
    if task.multi_label:
        raise ValueError("A multi-label model has no confusion matrix. Use `worst_mistakes`.")
    _, ranks, targets = _answers(model, images, labels)
    return draw_confusion(task.class_names, ranks, targets)


def draw_confusion(class_names: Sequence[str], ranks: np.ndarray, targets: np.ndarray) -> Figure:
    classes = len(class_names)
    counts = np.zeros((classes, classes), int)
    np.add.at(counts, (targets.argmax(axis=1), ranks.argmax(axis=1)), 1)

    side = min(2.5 + 0.42 * classes, 12)
    figure = Figure(figsize=(side, side), layout="constrained")
    panel = figure.add_subplot(xlabel="predicted", ylabel="label")
    shades = np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    panel.imshow(shades, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    if classes <= _MOST_NAMED_CLASSES:
        names = [caption(name) for name in class_names]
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
    """Wrongly classified images, the most confident first.

    Args:
        model: A classifier.
        images, labels: Arrays of the same length, as `fit` takes them.
        count: The most to show.
    """
    _checks.integer("count", count)
    task, (scores, ranks, targets) = task_of(model), _answers(model, images, labels)
    worst = worst_rows(ranks, targets, task.multi_label)[:count]
    shown = [images[row : row + 1] for row in worst]
    return draw_mistakes(task, shown, scores[worst], ranks[worst], targets[worst])


def worst_rows(ranks: np.ndarray, targets: np.ndarray, multi_label: bool) -> np.ndarray:
    """All the mistakes, the most confident first. `ranks` are as from `models.deciding`."""
    present, said = (predicted_rows(x, multi_label) for x in (targets, ranks))
    error = np.abs(ranks - present).max(axis=1) if multi_label else ranks[said] - ranks[present]
    wrong = np.flatnonzero((present != said).any(axis=1))
    return wrong[np.argsort(-error[wrong], kind="stable")]


def draw_mistakes(
    task: Described,
    images: Sequence[np.ndarray],
    scores: np.ndarray,
    ranks: np.ndarray,
    targets: np.ndarray,
) -> Figure:
    """Each of the images, numbered."""
    present, said = (predicted_rows(x, task.multi_label) for x in (targets, ranks))

    def names(row: np.ndarray) -> str:
        return caption(", ".join(task.class_names[k] for k in np.flatnonzero(row)) or "nothing", 12)

    count = len(scores)
    figure, panels = grid(max(-(-count // 8), 1), min(max(count, 2), 8), height=1.8)
    for index, panel in zip(range(count), panels.flat, strict=False):
        show(panel, np.reshape(images[index], task.image_shape), task.pixel_range)
        panel.set_title(f"label: {names(present[index])}\npredicted: {names(said[index])}", size=7)
        panel.set_xlabel(f"{index + 1}: score {scores[index, ranks[index].argmax()]:.2f}", size=7)
    if not count:
        figure.text(0.5, 0.5, "No mistakes", ha="center")
    return figure


def _answers(
    model: keras.Model, images: Samples, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The scores, the values that decide the classes, and the labels as rows."""
    if not hasattr(images, "shape") or len(images) != len(labels):
        raise ValueError("`images` and `labels` must be arrays of the same length.")
    task = task_of(model)
    checked_input(task, images, labels)
    scores = [
        model.predict(
            np.reshape(images[start : start + _IMAGES_AT_ONCE], (-1, *task.image_shape)), verbose=0
        )
        for start in range(0, len(images), _IMAGES_AT_ONCE)
    ]
    targets = to_targets(ops.convert_to_tensor(np.asarray(labels)), (None, task.num_classes))
    found = np.concatenate(scores)
    probabilities = to_probabilities(found, task.calibration, task.multi_label)
    return (
        found,
        decision_values(found, probabilities, task.thresholds),
        ops.convert_to_numpy(targets),
    )
