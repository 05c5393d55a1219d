"""STM-CapsNet."""

from collections.abc import Sequence
from typing import Any

from keras_capsules._backend import register
from keras_capsules.models._vector import Changes, VectorClassifier

DEFAULT_SHARED_MATRICES = 5


@register
class STMCapsNet(VectorClassifier):
    """The shared-transformation-matrix network (Wen, Xue and Ji, 2023), as this project reads it.

    It is `CapsNet` with four changes, and takes all of its arguments.

    Args:
        num_shared_matrices: Regions of the grid that each share a matrix. None shares nothing.
        attention: Put `layers.SAttention` before the primary capsules.
        activation: `"e_squash"`, or `"squash"` as in 2017.
        l2_weight: The weight of the summed squares of the encoder's kernels. 0 turns it off.
        per_type: Give each primary type its own matrix in each region. By default this is off
            for the paper stem and on for the others.

    >>> STMCapsNet((32, 32, 3), 10, stem="compact").output_shape
    (None, 10)
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        stem: Any = "paper",
        routing_iterations: int = 3,
        reconstruction_weight: float = 0.0005,
        num_shared_matrices: int | None = DEFAULT_SHARED_MATRICES,
        attention: bool = True,
        activation: Any = "e_squash",
        l2_weight: float = 1e-4,
        per_type: bool | None = None,
        **kwargs: Any,
    ) -> None:
        per_type = stem != "paper" if per_type is None else bool(per_type)
        super().__init__(
            input_shape,
            num_classes,
            Changes(attention, num_shared_matrices, per_type, activation, l2_weight),
            stem=stem,
            routing_iterations=routing_iterations,
            reconstruction_weight=reconstruction_weight,
            **kwargs,
        )
        self.num_shared_matrices = num_shared_matrices
        self.attention = bool(attention)
        self.activation = self.get_layer("class_capsules").activation
        self.per_type = per_type
