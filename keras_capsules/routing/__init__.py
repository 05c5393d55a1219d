"""How a layer turns its children's votes into parents. Subclass `Routing` for a way of your own."""

from keras_capsules.routing._base import Routing
from keras_capsules.routing._dynamic import Dynamic
from keras_capsules.routing._em import EM
from keras_capsules.routing._inverted import InvertedAttention
from keras_capsules.routing._self_attention import SelfAttention
from keras_capsules.routing._variational import VariationalBayes
from keras_capsules.routing._votes import Votes

__all__ = [
    "EM",
    "Dynamic",
    "InvertedAttention",
    "Routing",
    "SelfAttention",
    "VariationalBayes",
    "Votes",
]
