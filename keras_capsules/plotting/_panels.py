"""Figures, grids of samples, and captions that stay text."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

_MAX_TRACES = 8


class NotebookFigure(Figure):
    """A figure that a notebook shows as a cell's result, without pyplot or a magic command.

    After `%matplotlib inline`, IPython uses its own printer in place of `_repr_png_`. As pyplot
    does not know the figure, it is not shown a second time at the end of the cell.
    """

    def _repr_png_(self) -> bytes:
        return render(self, format="png", bbox_inches="tight")


def new_figure(width: float, height: float) -> Figure:
    return NotebookFigure(figsize=(width, height), layout="constrained")


def render(figure: Figure, **options: Any) -> bytes:
    """Return what `savefig` writes, without its warnings about letters that the font lacks."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(buffer, **options)
    return buffer.getvalue()


def grid(rows: int, columns: int, *, height: float = 1.3) -> tuple[Figure, np.ndarray]:
    """Return a figure and its `(rows, columns)` panels, which have no ticks and no frames."""
    figure = new_figure(1.2 * columns + 0.9, height * rows + 0.2)
    bare = {"xticks": [], "yticks": [], "frame_on": False}
    return figure, figure.subplots(rows, columns, squeeze=False, subplot_kw=bare)


def middle_slice(sample: np.ndarray) -> np.ndarray:
    """Return a volume's middle slice, and any other sample as it is."""
    return sample[len(sample) // 2] if sample.ndim == 4 else sample


def show(panel: Axes, sample: np.ndarray, pixel_range: Sequence[float]) -> None:
    """Draw a signal's traces, RGB in colour, and the first channel of anything else in grey."""
    sample = middle_slice(np.asarray(sample, "float32"))
    if sample.ndim == 2:
        panel.plot(sample[:, :_MAX_TRACES], linewidth=0.7)
        panel.set_xlim(0, max(len(sample) - 1, 1))
        return
    low, high = pixel_range
    scaled = np.clip((sample - low) / (high - low), 0, 1)
    pixels = scaled if scaled.shape[-1] == 3 else scaled[..., 0]
    panel.imshow(pixels, cmap="gray", vmin=0, vmax=1, interpolation="none")


def overlay(
    panel: Axes, sample: np.ndarray, pixel_range: Sequence[float], values: np.ndarray, **style: Any
) -> AxesImage:
    """Stretch a grid of values behind a signal, or over an image or a middle slice in grey."""
    style |= {"alpha": 0.7, "interpolation": "none"}
    if sample.ndim == 2:
        show(panel, sample, pixel_range)
        extent = (*panel.get_xlim(), *panel.get_ylim())
        return panel.imshow(values[None], extent=extent, aspect="auto", **style)
    show(panel, sample.mean(axis=-1, keepdims=True), pixel_range)
    extent = panel.images[0].get_extent()
    return panel.imshow(middle_slice(values[..., None])[..., 0], extent=extent, **style)


def caption(name: str, max_length: int = 16, *, tail: bool = False) -> str:
    """Shorten a name to its start or its `tail`, and keep Matplotlib from reading it as maths."""
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    if len(name) > max_length:
        name = f"…{name[1 - max_length :]}" if tail else f"{name[: max_length - 1]}…"
    return name.replace("$", r"\$")
