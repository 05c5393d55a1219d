"""CapsNet, and the encoder that it shares with STM-CapsNet."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_capsules import _checks, _migrate, layers
from keras_capsules._backend import Tensor, register
from keras_capsules.models import _stems
from keras_capsules.models._classifier import CapsuleClassifier, Policy
from keras_capsules.models._serialization import keras_keywords

# For `layers.vote_scale_for`. The small stems train at five or more times the others' rate.
_VOTE_GAIN, _VOTE_GAIN_WITH_SMALL_STEMS = 24.0, 6.0


def route_to_classes(
    x: Tensor,
    make_head: Callable[..., keras.layers.Layer],
    classes: int,
    vote_scale: float | str | None,
    gain: float,
    linear_gain: float,
) -> Tensor:
    """Apply a network's last capsule layer, with the scale that its `vote_scale` stands for."""
    children = math.prod(x.shape[1:-1])
    linear = _migrate.linear_vote_scale(linear_gain, classes, children)
    if vote_scale is None:
        vote_scale = layers.vote_scale_for(children, classes, gain=gain)
    scale = linear if vote_scale == "linear" else vote_scale
    head = make_head(classes, vote_scale=scale, name="class_capsules")
    head.unstated_vote_scale = linear
    return head(x)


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
    vote_scale: float | str | None
    algorithm: str
    attention: bool = False
    num_shared_matrices: int | None = None
    per_type: bool = False
    activation: Any = "squash"

    def __call__(self, pixels: Tensor) -> Tensor:
        paper, types = self.stem == "paper", self.primary_types
        if types is None:
            types = _stems.primary_types(self.stem)
        algorithm = "direct" if self.algorithm == "direct" else "auto"
        x = _stems.vector_stem(pixels, self.stem, self.stem_filters)
        if self.attention:
            x = layers.SAttention(algorithm=algorithm, name="attention")(x)
        x = layers.PrimaryCapsule(
            _checks.integer("primary_types", types),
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
        make_head = functools.partial(
            make_head,
            capsule_dim=_checks.integer("class_dim", self.class_dim),
            routing_iterations=self.routing_iterations,
            activation=self.activation,
            leaky=self.leaky,
            learn_prior=self.learn_prior,
            sharpness=self.sharpness,
            anneal=self.anneal,
            algorithm=algorithm,
        )
        gain = _VOTE_GAIN_WITH_SMALL_STEMS if self.stem in _stems.SMALL_STEMS else _VOTE_GAIN
        if self.num_shared_matrices is not None and not self.per_type:
            gain *= math.sqrt(types)  # the types that share a matrix partly cancel in its sum
        return route_to_classes(x, make_head, self.num_classes, self.vote_scale, gain, _VOTE_GAIN)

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
            any image size), `"pooled"` (the same with max pooling), `"whitened"` (a fixed first
            layer, and the quickest), `"residual"` (deeper, down to 4 by 4), `"wide"` (both, with
            more filters), or a Keras model from pixels in 0..255 to a feature map.
        routing_iterations: Iterations of dynamic routing.
        reconstruction_weight: The weight of the summed squared pixel error. 0 builds no decoder.
        multi_label: Whether an image may belong to several classes.
        class_names: Kept with the model and its exports.
        pixel_range: The lowest and highest pixel value of the input.
        standardize: Give each image zero mean and unit variance, inside the model.
        flip_average: Also score the mirror image, as in `CapsuleClassifier`.
        stem_filters: The first learned convolution's width: 256 for the paper stem, 32 for the
            whitened and the wide one, and 24 for the others. The later layers grow with it.
        primary_types: Primary capsules at each position: 32 for the paper stem, 8 for the
            whitened and the wide one, and otherwise 16.
        primary_dim, class_dim: Numbers in a primary and in a class capsule.
        leaky, learn_prior: As in `layers.DenseCapsule`.
        sharpness: As in `routing.Dynamic`. None is the published routing, which does next to
            nothing with the compact stems. The commands use 1 on images.
        anneal: Raise the sharpness from 0 in training.
        vote_scale: As in `layers.DenseCapsule`. By default that of `layers.vote_scale_for`.
            Models of 0.3 and earlier load with `"linear"`, which grows with the classes.
        algorithm: As in `layers.PrimaryCapsule`. `"direct"` also routes through plain votes.
        dtype: A Keras dtype policy. By default the global one.

    >>> CapsNet((28, 28, 1), 10).count_params()
    8215568
    """

    stored_arguments = (
        *("stem", "stem_filters", "primary_types", "primary_dim", "class_dim"),
        *("routing_iterations", "leaky", "learn_prior", "sharpness", "anneal", "algorithm"),
        "vote_scale",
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
        vote_scale: float | str | None = None,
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
            vote_scale=vote_scale,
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
        self.default_muon = stem in _stems.MUON_RATES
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
        self.vote_scale = vote_scale
        self.algorithm = algorithm
