"""CapsNet."""

from collections.abc import Sequence
from typing import Any

from keras_capsules._backend import register
from keras_capsules.models import _stems
from keras_capsules.models._classifier import CapsuleClassifier, Policy
from keras_capsules.models._rebuilding import keras_keywords
from keras_capsules.models.networks._vector_encoder import VectorEncoder


@register
class CapsNet(CapsuleClassifier):
    """The network of "Dynamic Routing Between Capsules" (Sabour, Frosst and Hinton, 2017).

    Input: images `(batch, *input_shape)`. Output: capsule lengths `(batch, num_classes)`.

    Args:
        input_shape: Of one image, signal or volume, as in `CapsuleClassifier`.
        num_classes: At least 2.
        stem: `"paper"` (the 9 by 9 layers), `"compact"` (small batch-normalised convolutions, for
            any image size), `"pooled"` (the same with max pooling), `"residual"` (deeper, down to
            4 by 4), or a Keras model from pixels in 0..255 to a feature map.
        routing_iterations: Iterations of dynamic routing.
        reconstruction_weight: The weight of the summed squared pixel error. 0 builds no decoder.
        multi_label: Whether an image may belong to several classes.
        class_names: Kept with the model and its exports.
        pixel_range: The lowest and highest pixel value of the input.
        standardize: Give each image zero mean and unit variance, inside the model.
        flip_average: Also score the mirror image, as in `CapsuleClassifier`.
        stem_filters: The first convolution's width: 256 for the paper stem, 24 for the
            others, whose later layers grow with it.
        primary_types: Primary capsules at each position: 32 for the paper stem, otherwise 16.
        primary_dim, class_dim: Numbers in a primary and in a class capsule.
        leaky, learn_prior: As in `layers.DenseCapsule`.
        sharpness: As in `routing.Dynamic`. None is the published routing, which does next to
            nothing with the compact stems. The commands use 1 on images.
        anneal: Raise the sharpness from 0 in training.
        algorithm: As in `layers.PrimaryCapsule`. `"direct"` also routes through plain votes.
        dtype: A Keras dtype policy. By default the global one.

    >>> CapsNet((28, 28, 1), 10).count_params()
    8215568
    """

    stored_arguments = (
        *("stem", "stem_filters", "primary_types", "primary_dim", "class_dim"),
        *("routing_iterations", "leaky", "learn_prior", "sharpness", "anneal", "algorithm"),
        *("reconstruction_weight", "pixel_range", "standardize", "flip_average"),
    )

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        stem: _stems.Stem = "paper",
        routing_iterations: int = 3,
        reconstruction_weight: float = 0.0005,
        stem_filters: int | None = None,
        primary_types: int | None = None,
        primary_dim: int = 8,
        class_dim: int = 16,
        leaky: bool = False,
        learn_prior: bool = False,
        sharpness: float | None = None,
        anneal: bool = True,
        algorithm: str = "auto",
        multi_label: bool = False,
        class_names: Sequence[str] | None = None,
        pixel_range: tuple[float, float] = (0, 255),
        standardize: bool = False,
        flip_average: bool = False,
        dtype: Policy = None,
        **kwargs: Any,
    ) -> None:
        encoder = VectorEncoder(
            num_classes=num_classes,
            stem=stem,
            stem_filters=stem_filters,
            primary_types=primary_types,
            primary_dim=primary_dim,
            class_dim=class_dim,
            routing_iterations=routing_iterations,
            leaky=leaky,
            learn_prior=learn_prior,
            sharpness=sharpness,
            anneal=anneal,
            algorithm=algorithm,
        )
        super().__init__(
            input_shape,
            num_classes,
            **encoder.classifier_arguments(reconstruction_weight, standardize),
            flip_average=flip_average,
            multi_label=multi_label,
            class_names=class_names,
            pixel_range=pixel_range,
            dtype=dtype,
            **keras_keywords(CapsNet, kwargs),
        )
        self.stem = stem
        self.stem_filters = stem_filters
        self.primary_types = primary_types
        self.primary_dim = primary_dim
        self.class_dim = class_dim
        self.routing_iterations = routing_iterations
        self.leaky = leaky
        self.learn_prior = learn_prior
        self.sharpness = sharpness
        self.anneal = anneal
        self.algorithm = algorithm
