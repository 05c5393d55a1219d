"""Every picture that suits a model, on one HTML page that needs no other file."""

import base64
import html
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from keras_capsules.models._task import describe
from keras_capsules.plotting import _inside, _results

_EXAMPLES = 8
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1, td { overflow-wrap: anywhere }
h2 { margin: 2.5rem 0 0 }
th { text-align: left; vertical-align: top; padding-right: 2rem }
img { max-width: 100% }
"""
_STRETCHED = "The grid is stretched over the image, so places are approximate."


def page(
    title: str,
    facts: Mapping[str, str],
    model: Any,
    history: Mapping[str, Sequence[float]],
    images: Any,
    labels: np.ndarray,
) -> str:
    """`images` and `labels` are the validation data."""
    lines = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{html.escape(title)}</title>\n<style>{_STYLE}</style>",
        f"<h1>{html.escape(title)}</h1>\n<table>",
        *(f"<tr><th>{html.escape(k)}<td>{html.escape(v)}" for k, v in facts.items()),
        "</table>",
    ]
    for heading, note, figure in _sections(model, history, images, labels):
        lines.append(
            f'<h2>{heading}</h2>\n<p>{note}</p>\n<img alt="{heading}" src="{_uri(figure)}">'
        )
    return "\n".join([*lines, "</html>\n"])


def _sections(
    model: Any, history: Mapping[str, Sequence[float]], images: Any, labels: np.ndarray
) -> Iterator[tuple[str, str, Figure]]:
    first_of_each_kind = np.unique(labels, axis=0, return_index=True)[1]
    examples = images[np.sort(first_of_each_kind[:_EXAMPLES])]
    yield (
        "Learning curves",
        "Training figures include augmentation. The pictures below use the validation data. "
        "Volumes are shown by their middle slice, and signals by their first channels.",
        _results.learning_curves(history),
    )
    task, scored = describe(model), _results.scores_and_targets(model, images, labels)
    if not task.multi_label:
        yield (
            "Confusion matrix",
            "The diagonal holds the right answers.",
            _results.draw_confusion(task, *scored),
        )
    yield (
        "Worst mistakes",
        "The most confident come first. Wrong labels often show up here.",
        _results.draw_mistakes(task, images, *scored),
    )
    if _inside.has_decoder(model):
        yield (
            "Reconstructions",
            "What the decoder recovers from the predicted class's capsule alone.",
            _inside.reconstructions(model, examples),
        )
        yield (
            "Pose perturbations",
            "The first image above, decoded with one dimension of its capsule changed.",
            _inside.pose_perturbations(model, examples[0]),
        )
    if _inside.has_couplings(model):
        yield (
            "Routing couplings",
            "The share that each position's capsules send to the predicted class, or without a "
            f"grid, that each child sends to each parent. {_STRETCHED}",
            _inside.couplings(model, examples),
        )
    if _inside.has_attention(model):
        yield (
            "S-Attention",
            f"The gate, averaged over channels: 0 keeps a feature, 1 doubles it. {_STRETCHED}",
            _inside.attention(model, examples),
        )
    if _inside.has_regions(model):
        yield (
            "Shared-matrix regions",
            "Positions with the same number use the same matrices.",
            _inside.shared_regions(model),
        )


def _uri(figure: Figure) -> str:
    """SVG whose text the browser sets, as it has fonts for more scripts than Matplotlib."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
