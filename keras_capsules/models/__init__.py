"""The ready-made classifiers."""

from keras_capsules.models._capsnet import CapsNet
from keras_capsules.models._matrix import MatrixCapsNet
from keras_capsules.models._stm import STMCapsNet

__all__ = ["CapsNet", "MatrixCapsNet", "STMCapsNet"]
