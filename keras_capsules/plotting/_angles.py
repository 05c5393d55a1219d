"""How an equivariant model sees each image turned."""

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage

from keras_capsules.models import CapsuleClassifier
from keras_capsules.plotting._panels import below_inputs, few_images, show
from keras_capsules.task import Samples, task_of

_ARROW = {"arrowstyle": "-|>", "color": "tab:red", "linewidth": 2, "shrinkA": 0, "shrinkB": 0}
_SHORTEST_ARROW = 0.4  # of the longest, so that its direction still shows


def angles(model: CapsuleClassifier, images: Samples) -> Figure:
    """Each image with an arrow at its predicted class's angle, above the image turned back to 0°.

    A longer arrow is more certain.

    Args:
        model: A classifier with `angles`, such as an `EquivariantCapsNet`.
        images: Up to 64 images, in the model's pixel range.
    """
    if not getattr(model, "has_angles", False):
        raise ValueError("This model has no angles. That needs an EquivariantCapsNet.")
    task = task_of(model)
    images = few_images(task, images)
    chosen = model.predict(images, verbose=0).argmax(axis=1)
    found = np.array(model.angles(images, return_certainty=True))[:, np.arange(len(images)), chosen]
    figure, panels = below_inputs(task, images, chosen, "turned back")
    centre = (np.array(images.shape[2:0:-1]) - 1) / 2
    for above, below, image, degrees, certainty in zip(
        figure.axes[: len(images)], panels, images, *found, strict=True
    ):
        reach = centre.min() * (_SHORTEST_ARROW + (1 - _SHORTEST_ARROW) * certainty)
        tip = centre + reach * np.array([np.cos(np.radians(degrees)), -np.sin(np.radians(degrees))])
        above.annotate("", tip, centre, arrowprops=_ARROW)
        back = ndimage.rotate(
            image.astype("float32"), -degrees, reshape=False, order=1, mode="nearest"
        )
        show(below, back, task.pixel_range)
        below.set_xlabel(f"{round(degrees) % 360}°, certainty {certainty:.2f}", size=8)
    return figure
