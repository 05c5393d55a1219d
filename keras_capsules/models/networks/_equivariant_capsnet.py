"""Capsules that rotate with the image."""

import functools
from collections.abc import Sequence
from typing import Any

import keras

from keras_capsules import _checks, layers, ops
from keras_capsules._backend import Tensor, register
from keras_capsules.models._classifier import CapsuleClassifier, Policy
from keras_capsules.models._serialization import keras_keywords
from keras_capsules.models._stems import equivariant_stem
from keras_capsules.models.networks._capsnet import route_to_classes

# See `layers.vote_scale_for`. It is low, as all positions and orientations share their matrices.
_VOTE_GAIN = 2


@register
class EquivariantCapsNet(CapsuleClassifier):
    """A network whose scores stay the same, and whose poses rotate, when the image rotates.

    That holds exactly for multiples of 90 degrees, before training too. For the angles in between,
    train it with the `jitter` augmentation, or with 4 orientations with `turn`. `angles` tells how
    each image is rotated.

    Input: images `(batch, height, width, channels)` of any size. Output: capsule lengths
    `(batch, num_classes)`.

    Args:
        input_shape, num_classes, reconstruction_weight, l2_weight, multi_label, class_names,
            pixel_range, standardize, dtype: As in `CapsuleClassifier`.
        orientations: 4, 8 or 16. With 4, an angle between multiples of 90 degrees may be far off.
        mirror: Give a mirror image the same scores too. It doubles the orientations.
        stem_filters: The first convolution's filters at each orientation. The others grow with it.
            By default all orientations together have 48, but each has at least 4.
        primary_types, primary_dim: Primary capsules per position and orientation, and their size.
        class_dim: Numbers in a class capsule.
        routing_iterations, sharpness: As in `routing.Dynamic`.
        vote_scale: As in `CapsNet`.

    >>> EquivariantCapsNet((64, 48, 3), 10).angles(keras.ops.ones((2, 64, 48, 3)) * 9).shape
    (2, 10)
    """

    stored_arguments = (
        *("orientations", "mirror", "stem_filters", "primary_types", "primary_dim", "class_dim"),
        *("routing_iterations", "sharpness", "reconstruction_weight", "l2_weight"),
        *("vote_scale", "pixel_range", "standardize"),
    )

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        orientations: int = 8,
        mirror: bool = False,
        stem_filters: int | None = None,
        primary_types: int = 4,
        primary_dim: int = 8,
        class_dim: int = 16,
        routing_iterations: int = 3,
        sharpness: float | None = None,
        vote_scale: float | str | None = None,
        reconstruction_weight: float = 0.0,
        l2_weight: float = 1e-4,
        multi_label: bool = False,
        class_names: Sequence[str] | None = None,
        pixel_range: tuple[float, float] = (0, 255),
        standardize: bool = False,
        dtype: Policy = None,
        **kwargs: Any,
    ) -> None:
        types = _checks.integer("primary_types", primary_types)
        dim = _checks.integer("primary_dim", primary_dim)
        _checks.integer("class_dim", class_dim, minimum=2)

        def encode(pixels: Tensor) -> Tensor:
            x = equivariant_stem(pixels, stem_filters, orientations, mirror)
            x = keras.layers.Dense(types * dim, name="primary_projection")(x)
            grid = x.shape[1:-1]
            x = keras.layers.Reshape((-1, dim))(x)  # TFLite broadcasts over few axes
            x = keras.layers.Activation(ops.squash, name="primary_capsules")(x)
            make_head = functools.partial(
                layers.EquivariantCapsule,
                capsule_dim=class_dim,
                mirror=mirror,
                routing_iterations=routing_iterations,
                sharpness=sharpness,
            )
            x = keras.layers.Reshape((*grid, types, dim))(x)
            return route_to_classes(x, make_head, num_classes, vote_scale, _VOTE_GAIN, _VOTE_GAIN)

        super().__init__(
            input_shape,
            num_classes,
            encoder=encode,
            reconstruction_weight=reconstruction_weight,
            l2_weight=l2_weight,
            multi_label=multi_label,
            class_names=class_names,
            pixel_range=pixel_range,
            standardize=standardize,
            dtype=dtype,
            **keras_keywords(EquivariantCapsNet, kwargs),
        )
        self.orientations = orientations
        self.mirror = mirror
        self.stem_filters = stem_filters
        self.primary_types = primary_types
        self.primary_dim = primary_dim
        self.class_dim = class_dim
        self.routing_iterations = routing_iterations
        self.sharpness = sharpness
        self.vote_scale = vote_scale
