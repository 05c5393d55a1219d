"""STM-CapsNet."""

from collections.abc import Sequence
from typing import Any

from keras_capsules import _checks
from keras_capsules._backend import register
from keras_capsules.models import _stems
from keras_capsules.models._classifier import CapsuleClassifier, Policy
from keras_capsules.models._serialization import keras_keywords
from keras_capsules.models.networks._capsnet import CapsNet, VectorEncoder
from keras_capsules.ops import Activation, checked_activation


@register
class STMCapsNet(CapsuleClassifier):
    """The shared-transformation-matrix network (Wen, Xue and Ji, 2023), as this project reads it.

    It is `CapsNet` with four changes: attention, shared matrices, e-squash and L2.

    Input: images `(batch, *input_shape)`. Output: capsule lengths `(batch, num_classes)`.

    Args:
        input_shape: Of one sample, with its channels: an image, a signal or a volume.
        num_classes: At least 2.
        stem: The name of a stem, or a backbone, as in `CapsNet`.
        routing_iterations: Iterations of dynamic routing. 1 is no routing.
        reconstruction_weight: The weight of the summed squared pixel error. 0 builds no decoder.
        num_shared_matrices: Regions of the grid that each share a matrix. None shares nothing.
        attention: Put `layers.SAttention` before the primary capsules.
        activation: `"e_squash"`, `"squash"` as in 2017, or your own function.
        l2_weight: The weight of the summed squares of the encoder's kernels. 0 turns it off.
        per_type: Give each primary type its own matrix in each region. By default this is off
            for the paper stem and on for the others.
        stem_filters, primary_types, primary_dim, class_dim, leaky, learn_prior, sharpness, anneal,
            vote_scale, algorithm, multi_label, class_names, pixel_range, standardize,
            flip_average, dtype: As in `CapsNet`.

    >>> STMCapsNet((32, 32, 3), 10, stem="compact").output_shape
    (None, 10)
    """

    stored_arguments = (
        *CapsNet.stored_arguments,
        *("attention", "num_shared_matrices", "per_type", "activation", "l2_weight"),
    )

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        *,
        stem: _stems.Stem = "paper",
        routing_iterations: int = 3,
        reconstruction_weight: float = 0.0005,
        num_shared_matrices: int | None = 5,
        attention: bool = True,
        activation: str | Activation | None = "e_squash",
        l2_weight: float = 1e-4,
        per_type: bool | None = None,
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
        attention, activation = (
            _checks.boolean("attention", attention),
            checked_activation(activation),
        )
        if per_type is None:
            per_type = stem != "paper"
        elif _checks.boolean("per_type", per_type) and num_shared_matrices is None:
            _checks.warn("`per_type` has no effect without shared matrices. Leave it out.")
        encoder = VectorEncoder(
            num_classes=num_classes,
            attention=attention,
            num_shared_matrices=num_shared_matrices,
            per_type=per_type,
            activation=activation,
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
            l2_weight=l2_weight,
            flip_average=flip_average,
            multi_label=multi_label,
            class_names=class_names,
            pixel_range=pixel_range,
            dtype=dtype,
            **keras_keywords(STMCapsNet, kwargs),
        )
        self.attention = attention
        self.num_shared_matrices = num_shared_matrices
        self.per_type = per_type
        self.activation = activation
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
