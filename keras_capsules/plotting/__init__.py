"""Pictures of a model's results, and of what its capsules see.

Each function returns a Matplotlib `Figure`, to show in a notebook or to write with `savefig`.
"""

from keras_capsules.plotting._angles import angles
from keras_capsules.plotting._curves import comparison
from keras_capsules.plotting._inside import (
    attention,
    couplings,
    pose_perturbations,
    reconstructions,
    shared_regions,
)
from keras_capsules.plotting._maps import saliency_maps
from keras_capsules.plotting._page import report_page
from keras_capsules.plotting._panels import caption
from keras_capsules.plotting._results import confusion_matrix, learning_curves, worst_mistakes
from keras_capsules.plotting._sections import (
    Section,
    confusion_sections,
    map_sections,
    metrics_sections,
    mistake_sections,
    model_sections,
    routing_sections,
)
from keras_capsules.plotting._sheet import class_map, contact_sheet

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
