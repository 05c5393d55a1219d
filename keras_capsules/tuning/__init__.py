"""Hyperparameter search with KerasTuner."""

from keras_capsules.tuning._hypermodels import (
    CapsNetHyperModel,
    CapsuleHyperModel,
    MatrixHyperModel,
    STMHyperModel,
)
from keras_capsules.tuning._search import search
from keras_capsules.tuning._search_folder import held, stored_search

__all__ = ["CapsNetHyperModel", "CapsuleHyperModel", "MatrixHyperModel", "STMHyperModel", "search"]
