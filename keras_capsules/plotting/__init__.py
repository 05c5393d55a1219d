"""Pictures of a model's results, and of what its capsules see.

Each function returns a Matplotlib `Figure`. A notebook shows it, and `savefig` writes it to a file.
"""

from keras_capsules.plotting._capsules import (
    angles,
    attention,
    couplings,
    pose_perturbations,
    reconstructions,
    shared_regions,
)
from keras_capsules.plotting._panels import caption, render
from keras_capsules.plotting._report import Report
from keras_capsules.plotting._results import (
    class_map,
    comparison,
    confusion_matrix,
    contact_sheet,
    learning_curves,
    saliency_maps,
    worst_mistakes,
)

__all__ = [
    "angles",
    "attention",
    "confusion_matrix",
    "couplings",
    "learning_curves",
    "pose_perturbations",
    "reconstructions",
    "shared_regions",
    "worst_mistakes",
]
