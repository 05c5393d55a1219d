"""A report: the tables and pictures that suit a model, on an HTML page that needs no other file."""

import base64
import html
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import keras
import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from keras_capsules import evaluation
from keras_capsules.evaluation import Findings, Predictions, ScoreFunction
from keras_capsules.plotting import _capsules, _results
from keras_capsules.plotting._panels import render
from keras_capsules.task import Samples, rank_within_class, rescale, task_of

Table: TypeAlias = list[list[str]]

_NUM_EXAMPLES, _NUM_MISTAKES, _NUM_MAPS, _NUM_ANGLE_CLASSES = 8, 16, 4, 3
_MIN_DETAIL = 0.05  # reconstructions with less are only blobs
_STRETCHED = "The grid is stretched over the image, so places are approximate."
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h1, p, body > table td { overflow-wrap: anywhere }
h2 { margin: 2.5rem 0 0 }
th { text-align: left; vertical-align: top; padding-right: 2rem }
img { max-width: 100% }
div { overflow-x: auto; margin: 1rem 0 }
div table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
div th, div td { padding: .2rem .8rem .2rem 0; border-bottom: 1px solid #ddd; white-space: nowrap }
"""


class Report:
    """A page with a table of `facts` at its top, to which the `add` methods append sections."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.facts: dict[str, str] = {}
        self.sections: dict[str, tuple[str, Sequence[Figure | Table]]] = {}

    def add(self, heading: str, note: str, *contents: Figure | Table) -> None:
        self.sections[heading] = note, contents

    def to_html(self) -> str:
        title = html.escape(self.title)
        lines = [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title>\n<style>{_STYLE}</style>\n<h1>{title}</h1>\n<table>",
            *(f"<tr><th>{html.escape(k)}<td>{html.escape(v)}" for k, v in self.facts.items()),
            "</table>",
        ]
        for heading, (note, contents) in self.sections.items():
            lines.append(f"<h2>{heading}</h2>\n<p>{html.escape(note)}</p>")
            lines += [_img(x, heading) if isinstance(x, Figure) else _table(x) for x in contents]
        return "\n".join([*lines, "</html>\n"])

    def add_metrics(self, findings: Findings, samples: str, table: Table | None = None) -> None:
        """Add the metrics and their curves. `table` replaces the table of overall metrics."""
        first, pooled = findings.seeds[0], findings.pooled
        units = "samples" if first.groups is None else "sets of overlapping or copied samples"
        note = (
            f"On the {len(first.labels):,} {samples}. The 95% intervals come from resampling "
            f"{'whole groups' if first.has_groups else units}."
        )
        if first.folds is not None:
            note += (
                " The AUC and the average precision are taken within each fold, and then averaged."
            )
        if findings.by_group and len(findings.by_group.seeds[0].labels) > findings.group_count:
            note += " A group whose samples have different labels counts once for each label."
        per_class = evaluation.class_table(findings.summary, intervals=True)
        self.add("Metrics", note, table or evaluation.overall_table(findings), per_class)
        if point := findings.operating_point:
            note = (
                "The threshold on the probability was chosen on validation data. It decides every "
                "predicted class on this page. With several models, the table has the mean of "
                "theirs."
            )
            self.add("Operating point", note, evaluation.operating_table(point))
        curves = "." if pooled.folds is None else ", with a curve for each model."
        self.add("ROC curves", f"Each class against the rest{curves}", _results.roc_curves(pooled))
        note = (
            "On the diagonal, a confidence of 0.8 is right 80% of the time. Small dots hold few "
            "samples, and stray by chance." + " This is the first seed." * (len(findings.seeds) > 1)
        )
        self.add("Reliability", note, _results.reliability_curves(first))

    def add_routing_effect(self, effect: Mapping[str, float]) -> None:
        """Add a table of what `models.routing_effect` has measured."""
        accuracies = (f"{effect[key]:.2%}" for key in ("accuracy", "accuracy_without_routing"))
        table = [["", "with routing", "switched off"], ["accuracy", *accuracies]]
        if "largest_coupling" in effect:
            largest = (f"{effect[key]:.3f}" for key in ("largest_coupling", "uniform_coupling"))
            distance = f"{effect['distance_from_uniform']:.3f}"
            table.append(["a child's largest coupling, on average", *largest])
            table.append(["distance from uniform couplings", distance, "0"])
        note = (
            f"On {effect['samples']:,} validation samples. Switched off, each child shares its "
            "votes out evenly. The distance is the share of the couplings that routing moves. A "
            "drop shows that this model relies on routing, and not that one trained without it "
            "would do worse."
        )
        self.add("What routing does", note, table)

    def add_learning_curves(self, history: Mapping[str, Sequence[float]], note: str = "") -> None:
        self.add("Learning curves", note, _results.learning_curves(history))

    def add_confusion_matrix(self, predictions: Predictions, samples: str) -> None:
        if not predictions.multi_label:
            note = f"Of the {samples}. Right answers are diagonal."
            self.add("Confusion matrix", note, _results.draw_confusion_matrix(predictions))

    def add_mistakes(
        self, predictions: Predictions, images: Samples, pixel_range: Sequence[float]
    ) -> None:
        """Add the worst mistakes. Here and below, `images` are as they were loaded."""
        rows = _results.mistakes_by_confidence(predictions)
        rows = _first_of_each_group(predictions, rows)[:_NUM_MISTAKES]
        samples = list(rescale(images[rows], pixel_range)) if len(rows) else []
        figure = _results.draw_mistakes(predictions, rows, samples, pixel_range)
        note = "The most confident come first. Wrong labels often show up here."
        if predictions.groups is not None:
            unit = "group" if predictions.has_groups else "set of overlapping or copied samples"
            note += f" Each {unit} shows only its worst."

        def describe(row: int, mask: np.ndarray) -> str:
            scores, probabilities = predictions.scores[row], predictions.probabilities[row]
            return ", ".join(
                f"{predictions.class_names[k]} ({scores[k]:.2f}, {probabilities[k]:.0%})"
                for k in np.flatnonzero(mask[row])
            )

        table = [["", "sample", "label (score, probability)", "predicted (score, probability)"]]
        masks = predictions.truth, predictions.predicted
        for number, row in enumerate(rows, start=1):
            table.append(
                [str(number), predictions.samples[row], *(describe(row, x) for x in masks)]
            )
        self.add("Worst mistakes", note, figure, *([table] if len(rows) else []))

    def add_saliency_maps(
        self,
        predictions: Predictions,
        images: Samples,
        pixel_range: Sequence[float],
        scorer_for_row: Callable[[int], ScoreFunction],
        model_name: str = "the model",
    ) -> None:
        """Add maps of each class's first sample, from different groups. None is picked by merit."""
        rows = np.argsort(rank_within_class(predictions.labels), kind="stable")
        rows = _first_of_each_group(predictions, rows)[:_NUM_MAPS]
        samples, names = list(rescale(images[rows], pixel_range)), predictions.class_names
        maps, titles, table = [], [], [["", "sample", "label"]]
        for number, (row, sample) in enumerate(zip(rows, samples, strict=True), start=1):
            k = predictions.decision_values[row].argmax()
            maps.append(
                evaluation.occlusion(scorer_for_row(row), sample, k, predictions.multi_label)
            )
            titles.append(f"{number}: {names[k]}")
            labels = ", ".join(names[predictions.truth[row]])
            table.append([str(number), predictions.samples[row], labels])
        note = (
            f"What made {model_name} predict the class above each sample. Hiding a red part lowers "
            "that class's log-odds, and hiding a blue part raises them. Each map has its own "
            "scale, and a small scale means that no single part matters much."
        )
        figure = _results.saliency_maps(samples, maps, pixel_range, titles)
        self.add("Saliency maps", note, figure, table)

    def add_capsules(self, model: keras.Model, predictions: Predictions, images: Samples) -> None:
        """Add a picture of each capsule part that the model has."""
        first_of_each_label = np.unique(predictions.labels, axis=0, return_index=True)[1]
        rows = np.sort(first_of_each_label[:_NUM_EXAMPLES])
        examples = rescale(images[rows], task_of(model).pixel_range)
        if getattr(model, "has_angles", False):
            self._add_angles(model, predictions, images)
        has_decoder = _capsules.has_decoder(model)
        if has_decoder and _capsules.reconstruction_detail(model, examples) >= _MIN_DETAIL:
            note = "What the decoder recovers from the predicted class's capsule alone."
            self.add("Reconstructions", note, _capsules.reconstructions(model, examples))
            note = "The first image above, decoded with one dimension of its capsule changed."
            self.add("Pose perturbations", note, _capsules.pose_perturbations(model, examples[0]))
        if _capsules.has_couplings(model):
            note = (
                "The share that each position's capsules send to the predicted class, or without a "
                "grid, that each child sends to each parent. The scale starts at 0, and marks the "
                f"share that each parent would get without routing. {_STRETCHED}"
            )
            self.add("Routing couplings", note, _capsules.couplings(model, examples))
        if _capsules.has_attention(model):
            note = "The gate, averaged over channels: 0 keeps a feature, 1 doubles it."
            self.add("S-Attention", f"{note} {_STRETCHED}", _capsules.attention(model, examples))
        if _capsules.region_numbers(model) is not None:
            note = "Positions with the same number use the same matrices."
            self.add("Shared-matrix regions", note, _capsules.shared_regions(model))

    def _add_angles(self, model: keras.Model, predictions: Predictions, images: Samples) -> None:
        """Add a picture for each of the commonest classes, as angles compare only within one."""
        predicted, figures = predictions.scores.argmax(axis=1), []
        classes, counts = np.unique(predicted, return_counts=True)
        for k in classes[np.argsort(-counts, kind="stable")[:_NUM_ANGLE_CLASSES]]:
            rows = np.flatnonzero(predicted == k)[:_NUM_EXAMPLES]
            figures.append(_capsules.angles(model, rescale(images[rows], model.pixel_range)))
        note = (
            "Each picture has samples with one predicted class. The arrow shows the angle, and its "
            "length the certainty. Below, each sample is turned back by its angle. The model chose "
            "which way is 0° for each class. The angle of a symmetric object means nothing."
        )
        self.add("Angles", note, *figures)


def _first_of_each_group(predictions: Predictions, rows: np.ndarray) -> np.ndarray:
    if predictions.groups is None:
        return rows
    return rows[np.sort(np.unique(predictions.groups[rows], return_index=True)[1])]


def _table(rows: Table) -> str:
    # As objects, since pandas's own type for text may refuse a file name that is not UTF-8.
    frame = pd.DataFrame(rows[1:], columns=pd.Index(rows[0], dtype=object), dtype=object)
    return f"<div>{frame.to_html(index=False, border=0, escape=True)}</div>"


def _img(figure: Figure, description: str) -> str:
    """Embed SVG whose text the browser sets, as it has fonts for more scripts than Matplotlib."""
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        svg = render(figure, format="svg", bbox_inches="tight", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return f'<img alt="{description}" src="{source}">'
