"""Grids of small images, with captions that stay text."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from keras_capsules.models import checked_input
from keras_capsules.task import Samples, Task

_MOST_IMAGES = 64
_MOST_TRACES = 8
_LONGEST_NAME = 16


class Described(Protocol):
    """A `Task`, or an `export.Predictor`, whose package lies beside this one."""

    @property
    def image_shape(self) -> tuple[int, ...]: ...

    @property
    def class_names(self) -> list[str]: ...

    @property
    def pixel_range(self) -> Sequence[float]: ...

    @property
    def multi_label(self) -> bool: ...


def few_images(task: Task, images: Samples) -> np.ndarray:
    """`images` as a checked array that is small enough to draw whole."""
    if not hasattr(images, "shape"):
        raise ValueError(f"`images` must be an array, not {type(images).__name__}.")
    checked_input(task, images)
    if len(images) > _MOST_IMAGES:
        raise ValueError(
            f"{len(images)} images are too many to draw. Pass at most {_MOST_IMAGES}, "
            "as in `images[:8]`."
        )
    return np.reshape(images[:], (-1, *task.image_shape))


def grid(rows: int, columns: int, *, height: float = 1.3) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(1.2 * columns + 0.9, height * rows + 0.2), layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False)
    for panel in panels.flat:
        panel.set(xticks=[], yticks=[], frame_on=False)
    return figure, panels


def below_inputs(
    task: Task, images: np.ndarray, chosen: np.ndarray, label: str
) -> tuple[Figure, np.ndarray]:
    """A row of images titled with their predicted classes, and the empty panels below."""
    figure, (inputs, below) = grid(2, len(images), height=1.4)
    for panel, image, k in zip(inputs, images, chosen, strict=True):
        show(panel, image, task.pixel_range)
        panel.set_title(f"predicted:\n{caption(task.class_names[k])}", size=9)
    inputs[0].set_ylabel("input")
    below[0].set_ylabel(label)
    return figure, below


def middle_slice(sample: np.ndarray) -> np.ndarray:
    """Of a volume. Any other sample is returned as it is."""
    return sample[len(sample) // 2] if sample.ndim == 4 else sample


def show(panel: Axes, sample: np.ndarray, pixel_range: Sequence[float]) -> None:
    """Draw a signal's traces, RGB in colour, and the first channel of anything else in grey."""
    sample = middle_slice(np.asarray(sample, "float32"))
    if sample.ndim == 2:
        panel.plot(sample[:, :_MOST_TRACES], linewidth=0.7)
        panel.set_xlim(0, max(len(sample) - 1, 1))
        return
    low, high = pixel_range
    unit = np.clip((sample - low) / (high - low), 0, 1)
    pixels = unit if unit.shape[-1] == 3 else unit[..., 0]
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


def caption(name: str, longest: int = _LONGEST_NAME, *, tail: bool = False) -> str:
    """A name that fits, by its start or its `tail`, and that Matplotlib reads as no formula."""
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    if len(name) > longest:
        name = f"…{name[1 - longest :]}" if tail else f"{name[: longest - 1]}…"
    return name.replace("$", r"\$")
