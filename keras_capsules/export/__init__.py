"""SavedModel, TFLite and ONNX files that need nothing from this package."""

from keras_capsules.export._onnx import export_onnx
from keras_capsules.export._predictor import Predictor, load_predictor, predictor_of
from keras_capsules.export._saved_model import export_saved_model
from keras_capsules.export._serving import SCORING_BATCH, Outputs, accuracy_of
from keras_capsules.export._tflite import CALIBRATED, export_tflite

__all__ = ["export_onnx", "export_saved_model", "export_tflite"]
