"""The algorithms that turn a layer's votes into parents. Subclass `Routing` to write your own."""

from keras_capsules.routing._attention import InvertedAttention, SelfAttention
from keras_capsules.routing._base import (
    Routing,
    accepted_arguments,
    across,
    connect_routing,
    is_rotation_equivariant,
    is_switched_off,
    plain_call,
    reports_couplings,
    routing_for_layer,
    switched_off,
)
from keras_capsules.routing._dynamic import Dynamic
from keras_capsules.routing._mixture import EM, VariationalBayes
from keras_capsules.routing._votes import Parents, Votes, layer_votes

__all__ = [
    "EM",
    "Dynamic",
    "InvertedAttention",
    "Routing",
    "SelfAttention",
    "VariationalBayes",
    "Votes",
]
