"""Capsule networks for Keras 3. Importing the package registers every class for `load_model`."""

from keras_capsules import (
    data,
    evaluation,
    layers,
    losses,
    metrics,
    models,
    ops,
    optimizers,
    routing,
)
from keras_capsules.export import export_onnx, export_saved_model, export_tflite
from keras_capsules.models import (
    CapsNet,
    CapsuleClassifier,
    EfficientCapsNet,
    EquivariantCapsNet,
    MatrixCapsNet,
    STMCapsNet,
)

__version__ = "0.3.0"

__all__ = [
    "CapsNet",
    "CapsuleClassifier",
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
    "losses",
    "metrics",
    "models",
    "ops",
    "optimizers",
    "routing",
]
