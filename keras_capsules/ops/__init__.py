"""Capsule maths as pure functions on `keras.ops`."""

from keras_capsules.ops._matrix_routing import (
    INVERSE_TEMPERATURE,
    LARGEST_POSE,
    LEAST_MASS,
    LOG_2_PI_E,
    RESOLUTION,
    TEMPERATURE,
    VARIANCE_FLOOR,
    EMSettings,
    digamma,
    em_routing,
    variational_bayes_routing,
)
from keras_capsules.ops._rotations import (
    Rotations,
    downsample_by_half,
    pose_angles,
    rotated_filters,
)
from keras_capsules.ops._sharing import Sharing, split_grid
from keras_capsules.ops._squash import (
    SATURATED,
    SHORTEST,
    Activation,
    activation_function,
    checked_activation,
    clip_sample_norms,
    e_squash,
    length,
    normalize_samples,
    squash,
    upcast,
)
from keras_capsules.ops._vector_routing import (
    NORMALIZATION_EPSILON,
    dynamic_routing,
    inverted_attention_routing,
    self_attention_routing,
)
from keras_capsules.ops._votes import (
    apply_mask,
    mask_per_capsule,
    matrix_votes,
    softmax,
    vector_votes,
)
from keras_capsules.ops._windows import (
    Windows,
    children_per_window,
    direct_conv,
    output_size,
    subsample,
)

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
