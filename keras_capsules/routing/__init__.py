"""How a layer turns its children's votes into parents. Subclass `Routing` for a way of your own."""

from keras_capsules.routing._axes import ignores_axes
from keras_capsules.routing._dynamic import Dynamic
from keras_capsules.routing._em import EM
from keras_capsules.routing._inverted_attention import InvertedAttention
from keras_capsules.routing._lazy_votes import Parents, Votes, of_layer
from keras_capsules.routing._routing import (
    Routing,
    connect_routing,
    is_switched_off,
    plain_call,
    switched_off,
    take_routing,
    tells_couplings,
    wanted_by,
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
