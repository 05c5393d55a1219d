"""The encoder that CapsNet and STM-CapsNet share."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras

from keras_capsules import _checks, layers
from keras_capsules._backend import Tensor
from keras_capsules.models import _stems

# Adam moves all matrices in step, so one update changes a class capsule in proportion to the
# children for each class. With many, it saturates the squash for good; past this, votes shrink.
_CHILDREN_PER_CLASS = 24


@dataclasses.dataclass(frozen=True, kw_only=True)
class VectorEncoder:
    """The fields are the networks' arguments. Those with a default are STM-CapsNet's alone."""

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
        """This encoder, with the other arguments of `CapsuleClassifier` that its stem decides."""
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
