"""Which parts of a sample made its class."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from keras_capsules.plotting._panels import caption, grid, overlay, show


def saliency_maps(
    samples: Sequence[np.ndarray],
    maps: Sequence[np.ndarray],
    pixel_range: Sequence[float],
    titles: Sequence[str] = (),
) -> Figure:
    """Each sample over its map from `evaluation.saliency`. A volume shows its strongest slice."""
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
