"""Capsule networks for Keras 3.

Importing the package loads the library, which needs only Keras and NumPy, and registers its classes
for `keras.saving.load_model`. Each package of the toolbox is loaded when it is first used.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from keras_capsules import export, layers, losses, metrics, models, ops, optimizers, routing
from keras_capsules.export import export_onnx, export_saved_model, export_tflite
from keras_capsules.models import (
    CapsNet,
    CapsuleClassifier,
    DeepCaps,
    EfficientCapsNet,
    EquivariantCapsNet,
    MatrixCapsNet,
    STMCapsNet,
    load_model,
)

if TYPE_CHECKING:
    from keras_capsules import data, evaluation, plotting, training, tuning
__version__ = "0.4.0"

__all__ = [
    "CapsNet",
    "CapsuleClassifier",
    "DeepCaps",
    "EfficientCapsNet",
    "EquivariantCapsNet",
    "MatrixCapsNet",
    "STMCapsNet",
    "data",
    "evaluation",
    "export_onnx",
    "export_saved_model",
    "export_tflite",
    "layers",
    "load_model",
    "losses",
    "metrics",
    "models",
    "ops",
    "optimizers",
    "plotting",
    "routing",
    "training",
    "tuning",
]

_TOOLBOX = ("data", "evaluation", "plotting", "training", "tuning")


def __getattr__(name: str) -> ModuleType:
    if name not in _TOOLBOX:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_TOOLBOX})
