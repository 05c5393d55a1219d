"""Hyperparameter search with KerasTuner."""

from keras_capsules.tuning._hypermodels import (
    CapsNetHyperModel,
    CapsuleHyperModel,
    MatrixHyperModel,
    STMHyperModel,
)
from keras_capsules.tuning._search import lock_search_folder, search, stored_search

__all__ = ["CapsNetHyperModel", "CapsuleHyperModel", "MatrixHyperModel", "STMHyperModel", "search"]
