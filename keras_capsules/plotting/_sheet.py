"""A few samples of each class."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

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
