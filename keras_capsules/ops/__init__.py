"""Capsule maths as pure functions on `keras.ops`."""

from keras_capsules.ops._dynamic import dynamic_routing
from keras_capsules.ops._em import em_routing
from keras_capsules.ops._squash import e_squash, squash

__all__ = ["dynamic_routing", "e_squash", "em_routing", "squash"]
