"""The network that CapsNet and STM-CapsNet share."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from keras_capsules import _checks, layers
from keras_capsules._backend import Tensor
from keras_capsules.models import _arguments, _stems
from keras_capsules.models._classifier import CapsuleClassifier

# Adam moves all matrices in step, so one update changes a class capsule in proportion to the
# children for each class. With many, it saturates the squash for good; past this, votes shrink.
_CHILDREN_PER_CLASS = 24

_WITHOUT_STM = {"attention": False, "num_shared_matrices": None, "activation": "squash"}


def classifier_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `CapsuleClassifier` for those of either model."""
    stem = given["stem"]
    return {
        **_arguments.taken_by(CapsuleClassifier, given),
        **(_stems.PAPER_DECODER if stem == "paper" and given["reconstruction_weight"] else {}),
        "pixel_scale": _stems.pixel_scale(
            stem, _stems.VECTOR_STEMS, given["standardize"], stem_filters=given["stem_filters"]
        ),
        "pretrained": [] if isinstance(stem, str) else [stem],
        "encoder": lambda pixels: _encode(pixels, {**_WITHOUT_STM, **given}),
        "default_learning_rate": 5e-3 if stem in _stems.SMALL_STEMS else 1e-3,
    }


def _encode(x: Tensor, given: Mapping[str, Any]) -> Tensor:
    paper, classes, types = given["stem"] == "paper", given["num_classes"], given["primary_types"]
    x = _stems.vector_stem(x, given["stem"], given["stem_filters"])
    algorithm = "direct" if given["algorithm"] == "direct" else "auto"
    if given["attention"]:
        x = layers.SAttention(algorithm=algorithm, name="attention")(x)
    x = layers.PrimaryCapsule(
        (32 if paper else 16) if types is None else _checks.whole("primary_types", types),
        _checks.whole("primary_dim", given["primary_dim"]),
        9 if paper else 1,
        strides=2 if paper else 1,
        activation=given["activation"],
        algorithm=given["algorithm"],
        name="primary_capsules",
    )(x)
    make_head: Any = layers.DenseCapsule
    if given["num_shared_matrices"] is not None:
        make_head = functools.partial(
            layers.SharedCapsule,
            num_shared_matrices=given["num_shared_matrices"],
            per_type=given["per_type"],
        )
    return make_head(
        classes,
        _checks.whole("class_dim", given["class_dim"]),
        routing_iterations=given["routing_iterations"],
        activation=given["activation"],
        leaky=given["leaky"],
        learn_prior=given["learn_prior"],
        sharpness=given["sharpness"],
        anneal=given["anneal"],
        vote_scale=min(_CHILDREN_PER_CLASS * classes / math.prod(x.shape[1:-1]), 1.0),
        algorithm=algorithm,
        name="class_capsules",
    )(x)
