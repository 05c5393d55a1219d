"""Capsule maths as pure functions on `keras.ops`."""

from keras_capsules.ops._dynamic import dynamic_routing
from keras_capsules.ops._em import em_routing
from keras_capsules.ops._inverted import inverted_attention_routing
from keras_capsules.ops._self_attention import self_attention_routing
from keras_capsules.ops._squash import e_squash, squash
from keras_capsules.ops._variational import variational_bayes_routing

__all__ = [
    "dynamic_routing",
    "e_squash",
    "em_routing",
    "inverted_attention_routing",
    "self_attention_routing",
    "squash",
    "variational_bayes_routing",
]
