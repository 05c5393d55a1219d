"""The classifier for any encoder, the ready-made models, and their names."""

from keras_capsules.models._capsnet import CapsNet
from keras_capsules.models._classifier import CapsuleClassifier
from keras_capsules.models._cnn import plain_cnn
from keras_capsules.models._efficient import EfficientCapsNet
from keras_capsules.models._inverted import InvertedCapsNet
from keras_capsules.models._matrix import MatrixCapsNet
from keras_capsules.models._registry import model_names, register_model
from keras_capsules.models._stm import STMCapsNet
from keras_capsules.models._storage import load_keras as load_model
from keras_capsules.models._variational import VariationalCapsNet
from keras_capsules.models.backbones._loading import load_backbone

__all__ = [
    "CapsNet",
    "CapsuleClassifier",
    "EfficientCapsNet",
    "InvertedCapsNet",
    "MatrixCapsNet",
    "STMCapsNet",
    "VariationalCapsNet",
    "load_backbone",
    "load_model",
    "model_names",
    "plain_cnn",
    "register_model",
]
