"""What a report says: the tables and pictures that suit a model, each with a note."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
from matplotlib.figure import Figure

from keras_capsules.evaluation import (
    Findings,
    Predictions,
    ScoreFunction,
    class_table,
    occlusion,
    operating_table,
    overall_table,
    predicted_rows,
    score_function,
)
from keras_capsules.plotting import _angles, _curves, _inside, _results
from keras_capsules.plotting._maps import saliency_maps
from keras_capsules.plotting._panels import Described
from keras_capsules.task import Samples, rank_within_class, rescale, task_of

_EXAMPLES, _MISTAKES, _MAPS, _TURNED_CLASSES = 8, 16, 4, 3
_LEAST_DETAIL = 0.05
_STRETCHED = "The grid is stretched over the image, so places are approximate."


class Section(NamedTuple):
    heading: str | None  # None goes on with the section before
    note: str
    content: Figure | list[list[str]] | None


def metrics_sections(
    findings: Findings, what: str, table: list[list[str]] | None = None
) -> Iterator[Section]:
    """`table` takes the place of the overall metrics'."""
    first, found = findings.seeds[0], findings.together
    drawn = "samples" if first.groups is None else "whole groups"
    note = f"On the {len(first.labels):,} {what}. The 95% intervals come from resampling {drawn}."
    if first.folds is not None:
        note += " The AUC and the average precision are taken within each fold, and then averaged."
    if findings.by_group and len(findings.by_group.seeds[0].labels) > findings.group_count:
        note += " A group whose samples have different labels counts once for each label."
    yield Section("Metrics", note, table or overall_table(findings))
    yield Section(None, "", class_table(findings.summary, intervals=True))
    if point := findings.operating_point:
        note = (
            "The threshold on the probability was chosen on validation data. It decides every "
            "predicted class on this page. With several models, the table has the mean of theirs."
        )
        yield Section("Operating point", note, operating_table(point))
    curves = "." if found.folds is None else ", with a curve for each model."
    yield Section("ROC curves", f"Each class against the rest{curves}", _curves.roc_curves(found))
    yield Section(
        "Reliability",
        "On the diagonal, a confidence of 0.8 is right 80% of the time. Small dots hold few "
        "samples, and stray by chance." + " This is the first seed." * (len(findings.seeds) > 1),
        _curves.reliability(first),
    )


def routing_sections(effect: Mapping[str, float] | None) -> Iterator[Section]:
    if effect is None:
        return
    table = [["", "with routing", "switched off"]]
    table.append(
        ["accuracy", *(f"{effect[k]:.2%}" for k in ("accuracy", "accuracy_without_routing"))]
    )
    if "largest_coupling" in effect:
        largest = (f"{effect[key]:.3f}" for key in ("largest_coupling", "uniform_coupling"))
        table.append(["a child's largest coupling, on average", *largest])
        table.append(
            ["distance from uniform couplings", f"{effect['distance_from_uniform']:.3f}", "0"]
        )
    note = (
        f"On {effect['samples']:,} validation samples. Switched off, each child shares its votes "
        "out evenly. The distance is the share of the couplings that routing moves. A drop shows "
        "that this model relies on routing, and not that one trained without it would do worse."
    )
    yield Section("What routing does", note, table)


def confusion_sections(found: Predictions, what: str) -> Iterator[Section]:
    if not found.multi_label:
        figure = _results.draw_confusion(found.class_names.tolist(), found.deciding, found.truth)
        yield Section("Confusion matrix", f"Of the {what}. Right answers are diagonal.", figure)


def model_sections(
    model: keras.Model,
    history: Mapping[str, Sequence[float]],
    images: Samples,
    found: Predictions,
    split: str = "validation",
) -> Iterator[Section]:
    """`images` are that split's data as they were loaded, and `found` the answers on them."""
    task = task_of(model)
    first_of_each_kind = np.unique(found.labels, axis=0, return_index=True)[1]
    examples = rescale(images[np.sort(first_of_each_kind[:_EXAMPLES])], task.pixel_range)
    yield Section(
        "Learning curves",
        f"Training figures include augmentation. The pictures below use the {split} data. "
        "Volumes are shown by their middle slice, and signals by their first channels.",
        _results.learning_curves(history),
    )
    yield from confusion_sections(found, f"{split} data")
    yield from mistake_sections(task, images, found)
    yield from map_sections(task, images, found, lambda row: score_function(model))
    if getattr(model, "has_angles", False):
        yield from _of_angles(model, images, found)
    if _inside.has_decoder(model) and _inside.detail(model, examples) >= _LEAST_DETAIL:
        yield Section(
            "Reconstructions",
            "What the decoder recovers from the predicted class's capsule alone.",
            _inside.reconstructions(model, examples),
        )
        yield Section(
            "Pose perturbations",
            "The first image above, decoded with one dimension of its capsule changed.",
            _inside.pose_perturbations(model, examples[0]),
        )
    if _inside.has_couplings(model):
        yield Section(
            "Routing couplings",
            "The share that each position's capsules send to the predicted class, or without a "
            "grid, that each child sends to each parent. The scale starts at 0, and marks the "
            f"share that each parent would get without routing. {_STRETCHED}",
            _inside.couplings(model, examples),
        )
    if _inside.has_attention(model):
        yield Section(
            "S-Attention",
            f"The gate, averaged over channels: 0 keeps a feature, 1 doubles it. {_STRETCHED}",
            _inside.attention(model, examples),
        )
    if _inside.has_regions(model):
        yield Section(
            "Shared-matrix regions",
            "Positions with the same number use the same matrices.",
            _inside.shared_regions(model),
        )


def _of_angles(model: keras.Model, images: Samples, found: Predictions) -> Iterator[Section]:
    """Angles compare only within a class, so each picture has the samples of one."""
    predicted = found.scores.argmax(axis=1)
    classes, counts = np.unique(predicted, return_counts=True)
    heading: str | None = "Angles"
    note = (
        "Each picture has samples with one predicted class. The arrow shows the angle, and its "
        "length the certainty. Below, each sample is turned back by its angle. The model chose "
        "which way is 0° for each class. The angle of a symmetric object means nothing."
    )
    for chosen_class in classes[np.argsort(-counts, kind="stable")[:_TURNED_CLASSES]]:
        rows = np.flatnonzero(predicted == chosen_class)[:_EXAMPLES]
        shown = rescale(images[rows], task_of(model).pixel_range)
        yield Section(heading, note, _angles.angles(model, shown))
        heading, note = None, ""


def map_sections(
    task: Described,
    images: Samples,
    found: Predictions,
    asking_for: Callable[[int], ScoreFunction],
    whose: str = "the model",
) -> Iterator[Section]:
    """Of the first sample of each class in turn, from different groups. None is picked by merit."""
    rows = _of_different_groups(found, np.argsort(rank_within_class(found.labels), kind="stable"))[
        :_MAPS
    ]
    samples = list(rescale(images[rows], task.pixel_range))
    classes = found.deciding[rows].argmax(axis=1)
    maps = [
        occlusion(asking_for(row), sample, label, task.multi_label)
        for row, sample, label in zip(rows, samples, classes, strict=True)
    ]
    titles = [f"{k + 1}: {task.class_names[label]}" for k, label in enumerate(classes)]
    note = (
        f"What made {whose} predict the class above each sample. Hiding a red part lowers that "
        "class's log-odds, and hiding a blue part raises them. Each map has its own scale, and a "
        "small scale means that no single part matters much."
    )
    yield Section("Saliency maps", note, saliency_maps(samples, maps, task.pixel_range, titles))
    labels = (", ".join(found.class_names[found.truth[row]]) for row in rows)
    table = zip(map(str, range(1, _MAPS + 1)), found.samples[rows], labels, strict=False)
    yield Section(None, "", [["", "sample", "label"], *map(list, table)])


def _of_different_groups(found: Predictions, rows: np.ndarray) -> np.ndarray:
    """The first of each group's."""
    if found.groups is None:
        return rows
    return rows[np.sort(np.unique(found.groups[rows], return_index=True)[1])]


def mistake_sections(task: Described, images: Samples, found: Predictions) -> Iterator[Section]:
    truth, ranks = found.truth, found.deciding
    worst = _results.worst_rows(ranks, truth, task.multi_label)
    worst = _of_different_groups(found, worst)[:_MISTAKES]
    shown = list(rescale(images[worst], task.pixel_range)) if len(worst) else []
    grouped = " Each group shows only its worst." * (found.groups is not None)
    yield Section(
        "Worst mistakes",
        f"The most confident come first. Wrong labels often show up here.{grouped}",
        _results.draw_mistakes(task, shown, found.scores[worst], ranks[worst], truth[worst]),
    )
    said, table = predicted_rows(ranks, task.multi_label), []

    def listed(row: int, classes: np.ndarray) -> str:
        return ", ".join(
            f"{task.class_names[k]} ({found.scores[row, k]:.2f}, {found.probabilities[row, k]:.0%})"
            for k in np.flatnonzero(classes[row])
        )

    for number, row in enumerate(worst, start=1):
        table.append([str(number), found.samples[row], listed(row, truth), listed(row, said)])
    if table:
        heading = ["", "sample", "label (score, probability)", "predicted (score, probability)"]
        yield Section(None, "", [heading, *table])
