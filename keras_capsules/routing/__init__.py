"""How a layer turns its children's votes into parents. Subclass `Routing` for a way of your own."""

from keras_capsules.routing._axes import is_rotation_equivariant
from keras_capsules.routing._dynamic import Dynamic
from keras_capsules.routing._em import EM
from keras_capsules.routing._inverted_attention import InvertedAttention
from keras_capsules.routing._lazy_votes import Parents, Votes, layer_votes
from keras_capsules.routing._routing import (
    Routing,
    connect_routing,
    is_switched_off,
    optional_arguments_of,
    plain_call,
    reports_couplings,
    routing_for_layer,
    switched_off,
)
from keras_capsules.routing._self_attention import SelfAttention
from keras_capsules.routing._variational_bayes import VariationalBayes

__all__ = [
    "EM",
    "Dynamic",
    "InvertedAttention",
    "Routing",
    "SelfAttention",
    "VariationalBayes",
    "Votes",
]
