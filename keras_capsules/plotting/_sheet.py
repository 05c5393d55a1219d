"""Pictures of the classes: a few samples of each, and their map in a scene."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from keras_capsules.plotting._panels import caption, grid, show
from keras_capsules.task import Samples

_MOST_CLASSES, _EXAMPLES = 20, 8


def contact_sheet(
    samples: Samples, labels: np.ndarray, class_names: Sequence[str], pixel_range: Sequence[float]
) -> Figure:
    shown = class_names[:_MOST_CLASSES]
    figure, rows = grid(len(shown), _EXAMPLES, height=1.2)
    for number, (name, panels) in enumerate(zip(shown, rows, strict=True)):
        members = np.flatnonzero(labels == number if labels.ndim == 1 else labels[:, number])
        spread = members[:: max(len(members) // _EXAMPLES, 1)]
        for panel, index in zip(panels, spread, strict=False):
            show(panel, samples[index], pixel_range)
        panels[0].set_ylabel(caption(name), size=9)
    if len(shown) < len(class_names):
        figure.suptitle(f"The first {len(shown)} of {len(class_names)} classes")
    return figure


def class_map(classes: np.ndarray, class_names: Sequence[str]) -> Figure:
    """Draw each pixel's class number in a colour, with a legend."""
    count = len(class_names)
    colours = (
        colormaps["tab20"](np.r_[0:20:2, 1:20:2])
        if count <= 20
        else colormaps["turbo"](np.linspace(0, 1, count))
    )
    figure = Figure(figsize=(8, 6), layout="constrained")
    panel = figure.subplots()
    panel.imshow(colours[classes], interpolation="nearest")
    keys = [Patch(color=colours[k], label=caption(name)) for k, name in enumerate(class_names)]
    figure.legend(handles=keys, loc="outside right upper", title="class", ncols=-(-count // 20))
    return figure
