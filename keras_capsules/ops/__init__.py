"""Capsule maths as pure functions on `keras.ops`."""

from keras_capsules.ops._dynamic_routing import dynamic_routing
from keras_capsules.ops._em_routing import (
    INVERSE_TEMPERATURE,
    LARGEST_POSE,
    LEAST_MASS,
    RESOLUTION,
    TEMPERATURE,
    VARIANCE_FLOOR,
    EMSettings,
    em_routing,
)
from keras_capsules.ops._inverted_attention_routing import (
    NORMALIZATION_EPSILON,
    inverted_attention_routing,
)
from keras_capsules.ops._regions import split_grid
from keras_capsules.ops._self_attention_routing import self_attention_routing
from keras_capsules.ops._sharing import Sharing
from keras_capsules.ops._softmax import softmax
from keras_capsules.ops._squash import (
    ACTIVATIONS,
    SATURATED,
    SHORTEST,
    Activation,
    activation_name,
    clip_sample_norms,
    e_squash,
    length,
    normalize_samples,
    squash,
    upcast,
)
from keras_capsules.ops._turns import Rotations, downsample_by_half, pose_angles, rotated_filters
from keras_capsules.ops._variational_bayes_routing import (
    LOG_2_PI_E,
    digamma,
    variational_bayes_routing,
)
from keras_capsules.ops._votes import apply_mask, matrix_votes, vector_votes
from keras_capsules.ops._windows import Windows, output_size, subsample, window_child_weights

__all__ = [
    "dynamic_routing",
    "e_squash",
    "em_routing",
    "inverted_attention_routing",
    "pose_angles",
    "self_attention_routing",
    "squash",
    "variational_bayes_routing",
]
