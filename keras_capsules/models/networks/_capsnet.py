"""CapsNet, and the encoder that it shares with STM-CapsNet."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_capsules import _checks, layers
from keras_capsules._backend import Tensor, register
from keras_capsules.models import _stems
from keras_capsules.models._classifier import CapsuleClassifier, Policy
from keras_capsules.models._serialization import keras_keywords

# Adam moves all matrices in step, so one update changes a class capsule in proportion to the
# children for each class. With many, it saturates the squash for good; past this, votes shrink.
_CHILDREN_PER_CLASS = 24


@dataclasses.dataclass(frozen=True, kw_only=True)
class VectorEncoder:
    """The encoder of both networks. The fields with a default are STM-CapsNet's alone."""

    num_classes: int
    stem: _stems.Stem
    stem_filters: int | None
    primary_types: int | None
    primary_dim: int
    class_dim: int
    routing_iterations: int
    leaky: bool
    learn_prior: bool
    sharpness: float | None
    anneal: bool
    algorithm: str
    attention: bool = False
    num_shared_matrices: int | None = None
    per_type: bool = False
    activation: str | None = "squash"

    def __call__(self, pixels: Tensor) -> Tensor:
        paper, types = self.stem == "paper", self.primary_types
        algorithm = "direct" if self.algorithm == "direct" else "auto"
        x = _stems.vector_stem(pixels, self.stem, self.stem_filters)
        if self.attention:
            x = layers.SAttention(algorithm=algorithm, name="attention")(x)
        x = layers.PrimaryCapsule(
            (32 if paper else 16) if types is None else _checks.integer("primary_types", types),
            _checks.integer("primary_dim", self.primary_dim),
            9 if paper else 1,
            strides=2 if paper else 1,
            activation=self.activation,
            algorithm=self.algorithm,
            name="primary_capsules",
        )(x)
        make_head: Callable[..., keras.layers.Layer] = layers.DenseCapsule
        if self.num_shared_matrices is not None:
            make_head = functools.partial(
                layers.SharedCapsule,
                num_shared_matrices=self.num_shared_matrices,
                per_type=self.per_type,
            )
        return make_head(
            self.num_classes,
            _checks.integer("class_dim", self.class_dim),
            routing_iterations=self.routing_iterations,
            activation=self.activation,
            leaky=self.leaky,
            learn_prior=self.learn_prior,
            sharpness=self.sharpness,
            anneal=self.anneal,
            vote_scale=min(_CHILDREN_PER_CLASS * self.num_classes / math.prod(x.shape[1:-1]), 1.0),
            algorithm=algorithm,
            name="class_capsules",
        )(x)

    def classifier_arguments(
        self, reconstruction_weight: float, standardize: bool
    ) -> dict[str, Any]:
        """Return this encoder, with the arguments of `CapsuleClassifier` that its stem decides."""
        stem, filters = self.stem, self.stem_filters
        return {
            "encoder": self,
            "reconstruction_weight": reconstruction_weight,
            "standardize": standardize,
            "pretrained": _stems.pretrained(stem),
            "pixel_scale": _stems.pixel_scale(
                stem, _stems.VECTOR_STEMS, standardize, stem_filters=filters
            ),
            "default_learning_rate": 5e-3 if stem in _stems.SMALL_STEMS else 1e-3,
            **(_stems.PAPER_DECODER if stem == "paper" and reconstruction_weight else {}),
        }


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
