"""Capsule layers, for the ready-made models and for your own."""

from keras_capsules.layers._attention import SAttention
from keras_capsules.layers._base import Call, Layer, recorded_calls
from keras_capsules.layers._equivariant import EquivariantCapsule, EquivariantConv
from keras_capsules.layers._heads import (
    CapsuleDecoder,
    CapsuleLength,
    CapsuleMask,
    follows_a_stack,
    mask_capsules,
)
from keras_capsules.layers._matrix import (
    ClassMatrixCapsule,
    ConvMatrixCapsule,
    PrimaryMatrixCapsule,
)
from keras_capsules.layers._normalization import CapsuleNormalization
from keras_capsules.layers._primary import PrimaryCapsule
from keras_capsules.layers._routed import MAX_ROUTING_WEIGHTS, RoutedLayer, count_couplings
from keras_capsules.layers._routing_3d import ConvCapsule3D
from keras_capsules.layers._vector import (
    ConvCapsule,
    ConvCapsuleTranspose,
    DenseCapsule,
    SharedCapsule,
    vote_scale_for,
)

__all__ = [
    "CapsuleDecoder",
    "CapsuleLength",
    "CapsuleMask",
    "CapsuleNormalization",
    "ClassMatrixCapsule",
    "ConvCapsule",
    "ConvCapsule3D",
    "ConvCapsuleTranspose",
    "ConvMatrixCapsule",
    "DenseCapsule",
    "EquivariantCapsule",
    "EquivariantConv",
    "PrimaryCapsule",
    "PrimaryMatrixCapsule",
    "SAttention",
    "SharedCapsule",
    "vote_scale_for",
]
