"""What CapsNet and STM-CapsNet share: stem, primary capsules, decoder and loss terms."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_capsules import _checks, layers
from keras_capsules._backend import Tensor, register
from keras_capsules.layers._heads import mask_capsules
from keras_capsules.losses import MarginLoss
from keras_capsules.models import _stems
from keras_capsules.models._classifier import CapsuleClassifier, sample_mean

_OWN_STEMS = ("compact", "pooled")
_COMPACT_GRID = 8
# Adam moves all matrices in step, so one update changes a class capsule in proportion to the
# children for each class. With many, it saturates the squash for good; past this, votes shrink.
_CHILDREN_PER_CLASS = 24
_LARGEST_RECONSTRUCTION = 32

# The latest scores and their poses, on their way from `call` to `compute_loss`. Replicas are
# traced in separate threads.
_latest = threading.local()


@register
class ClassScores(layers.CapsuleLength):
    """Capsule lengths that leave the poses where `compute_loss` finds them."""

    def call(self, inputs: Tensor) -> Tensor:
        scores = super().call(inputs)
        _latest.pair = (scores, inputs)
        return scores


class Changes(NamedTuple):
    """STM-CapsNet's changes. The defaults are the 2017 network."""

    attention: bool = False
    num_shared_matrices: int | None = None
    per_type: bool = False
    activation: Any = "squash"
    l2_weight: float = 0.0


class VectorClassifier(CapsuleClassifier):
    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        changes: Changes,
        /,
        *,
        stem: Any,
        routing_iterations: int,
        reconstruction_weight: float,
        stem_filters: int | None = None,
        primary_types: int | None = None,
        primary_dim: int = 8,
        class_dim: int = 16,
        leaky: bool = False,
        learn_prior: bool = False,
        algorithm: str = "auto",
        **kwargs: Any,
    ) -> None:
        _stems.check_stem(stem, ("paper", *_OWN_STEMS), kwargs.get("standardize", False))
        reconstruction_weight = _checks.number("reconstruction_weight", reconstruction_weight)
        l2_weight = _checks.number("l2_weight", changes.l2_weight)
        paper = stem == "paper"
        for name, value in (("stem_filters", stem_filters), ("primary_types", primary_types)):
            if value is not None:
                _checks.whole(name, value)

        def encode(x: Tensor) -> Tensor:
            if paper:
                _stems.require_size(x, 17, 'Enlarge them, or use stem="compact".')
                x = _stems.relu_convolution(x, stem_filters or 256, 9)
            elif stem in _OWN_STEMS:
                x = _stems.compact_stem(x, _COMPACT_GRID, stem_filters or 24, stem == "pooled")
            else:
                x = _stems.backbone_features(stem, x)
            if changes.attention:
                x = layers.SAttention(name="attention")(x)
            x = layers.PrimaryCapsule(
                primary_types or (32 if paper else 16),
                _checks.whole("primary_dim", primary_dim),
                9 if paper else 1,
                strides=2 if paper else 1,
                activation=changes.activation,
                algorithm=algorithm,
                name="primary_capsules",
            )(x)
            make_head: Any = functools.partial(
                layers.DenseCapsule, algorithm="direct" if algorithm == "direct" else "auto"
            )
            if changes.num_shared_matrices is not None:
                make_head = functools.partial(
                    layers.SharedCapsule,
                    num_shared_matrices=changes.num_shared_matrices,
                    per_type=changes.per_type,
                )
            head = make_head(
                num_classes,
                _checks.whole("class_dim", class_dim),
                routing_iterations=routing_iterations,
                activation=changes.activation,
                leaky=leaky,
                learn_prior=learn_prior,
                vote_scale=min(_CHILDREN_PER_CLASS * num_classes / math.prod(x.shape[1:-1]), 1.0),
                name="class_capsules",
            )
            return ClassScores(name="scores")(head(x))

        super().__init__(input_shape, num_classes, encode, stem=stem, **kwargs)
        self.routing_iterations = routing_iterations
        self.reconstruction_weight = reconstruction_weight
        self.stem_filters = stem_filters
        self.primary_types = primary_types
        self.primary_dim = primary_dim
        self.class_dim = class_dim
        self.leaky = leaky
        self.learn_prior = learn_prior
        self.algorithm = algorithm
        self.l2_weight = l2_weight

        height, width, channels = self.image_shape
        self._pooling = tuple(
            1 if paper else math.ceil(side / _LARGEST_RECONSTRUCTION) for side in (height, width)
        )
        self.decoder = None
        if reconstruction_weight:
            self.decoder = layers.CapsuleDecoder(
                (-(-height // self._pooling[0]), -(-width // self._pooling[1]), channels),
                hidden_units=(512, 1024) if paper else (128, 128),
                dtype=self.dtype_policy,
                name="decoder",
            )
            self.decoder.build((None, self.num_classes * class_dim))
        terms = {"margin": 1, "reconstruction": reconstruction_weight, "l2": l2_weight}
        self._terms = {
            term: keras.metrics.Mean(name=f"{term}_loss") for term in terms if terms[term]
        }

    def _parts(self) -> list[keras.layers.Layer]:
        return self.layers if self.decoder is None else [*self.layers, self.decoder]

    def _default_loss(self) -> keras.losses.Loss:
        return MarginLoss()

    def _default_learning_rate(self) -> float:
        return 5e-3 if self.stem in _OWN_STEMS else 1e-3

    def compute_loss(
        self,
        x: Tensor = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        """The compiled loss plus the weighted reconstruction and L2 terms, each logged apart."""
        scores, poses = vars(_latest).pop("pair", (None, None))
        share = sample_mean(ops.ones((1,)))  # one over the number of replicas
        terms = {"margin": super().compute_loss(x, y, y_pred, sample_weight, training)}
        if self.decoder is not None:
            x = ops.reshape(ops.cast(x, "float32"), (-1, *self.image_shape))
            if scores is not y_pred:  # called by hand, with scores from elsewhere
                poses = keras.Model(self.input, self._symbolic_poses())(x)
            target = _stems.unit_pixels(x, self.pixel_range)
            if self._pooling != (1, 1):
                target = ops.average_pool(target, self._pooling, None, "same", "channels_last")
            errors = ops.sum(ops.square(self._decode(poses, y) - target), axis=(1, 2, 3))
            terms["reconstruction"] = self.reconstruction_weight * sample_mean(
                errors, sample_weight
            )
        if self.l2_weight:
            squares = sum(ops.sum(ops.square(kernel)) for kernel in self._own_kernels())
            terms["l2"] = self.l2_weight * share * squares
        for name, value in terms.items():
            self._terms[name].update_state(value / share, sample_weight=ops.shape(y_pred)[0])
        return sum(terms.values())

    def _own_kernels(self) -> list[Any]:
        """The encoder's trainable kernels. A backbone keeps its own regularisers."""
        return [
            weight
            for layer in self.layers
            if layer is not self.stem
            for weight in layer.trainable_weights
            if weight.name.endswith("kernel")
        ]

    def _decode(self, poses: Tensor, labels: Tensor) -> Tensor:
        if self.decoder is None:
            raise ValueError(
                "This model has no decoder. Build it with a `reconstruction_weight` above 0."
            )
        return ops.cast(self.decoder(mask_capsules(poses, labels)), "float32")

    def reconstruct(self, images: Any, *, labels: Any = None, batch_size: int = 32) -> np.ndarray:
        """Decode each image's class capsule, to pixels in the model's range.

        With any stem but `"paper"`, sides above 32 pixels come back reduced.

        Args:
            images: As for `predict`.
            labels: The classes to decode. By default the predicted ones.
            batch_size: Images to encode at once.
        """
        poses = self.poses(images, batch_size=batch_size)
        if labels is None and self.multi_label:
            labels = np.linalg.norm(poses, axis=-1) > 0.5
        low, high = self.pixel_range
        return low + (high - low) * ops.convert_to_numpy(self._decode(poses, labels))
