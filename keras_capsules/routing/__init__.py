"""How a layer turns its children's votes into parents. Subclass `Routing` for a way of your own."""

from keras_capsules.routing._base import Routing
from keras_capsules.routing._dynamic import Dynamic
from keras_capsules.routing._em import EM
from keras_capsules.routing._votes import Votes

__all__ = ["EM", "Dynamic", "Routing", "Votes"]
