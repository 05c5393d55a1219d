"""One way to score images with a model in any of its stored forms."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_capsules._files import read_json
from keras_capsules.export import _onnx, _saved_model, _serving, _tflite
from keras_capsules.export._tflite_conversion import open_tflite
from keras_capsules.models import load_model, to_probabilities
from keras_capsules.task import (
    Preprocessing,
    Samples,
    Task,
    preprocessing_from_config,
    rescale,
    task_of,
)


@dataclass
class Predictor:
    run: _serving.Runner
    image_shape: tuple[int, ...]
    class_names: list[str]
    pixel_range: list[float]
    multi_label: bool
    raw_values: bool = False
    calibration: list[float] | None = None
    value_scale: list[float] | None = None
    reading: Preprocessing | None = None
    thresholds: list[float | None] | None = None

    def outputs(self, images: Samples) -> _serving.Outputs:
        """For raw values, or for 8-bit pixels whatever range the model takes."""
        return _serving.in_batches(self.run, images, lambda x: rescale(x, self.pixel_range))

    def scores(self, images: Samples) -> np.ndarray:
        return self.outputs(images)["scores"]

    def answers(self, images: Samples) -> _serving.Outputs:
        """The `outputs` with exact `probabilities`, and any `thresholds` as a row for each."""
        found = self.outputs(images)
        found["probabilities"] = to_probabilities(
            found["scores"], self.calibration, self.multi_label
        )
        if self.thresholds:
            found["thresholds"] = np.tile(np.array(self.thresholds, "float64"), (len(images), 1))
        return found


def predictor_of(model: keras.Model, task: Task | None = None) -> Predictor:
    task = task or task_of(model)
    run = _serving.ServedClassifier(model, for_export=False, task=task).traced()
    return _with(run, task.image_shape, _serving.description(task))


def load_predictor(path: Path) -> Predictor:
    """For a run folder, a `.keras` file, a SavedModel, or a `.tflite` or `.onnx` file."""
    if path.suffix.lower() == ".onnx" and path.is_file():
        return _with(*_onnx.open_onnx(path))
    if path.suffix.lower() == ".tflite" and path.is_file():
        try:
            runner, shapes = open_tflite(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is truncated or not a TFLite file ({error}).") from None
        shape = shapes.get("image", ())
        return _described(lambda x: runner(image=x), shape, _tflite.description_path(path))
    is_run = any((path / name).exists() for name in ("run.json", "model.keras"))
    if (path / "saved_model.pb").is_file() and not is_run:
        loaded = _saved_model.open_saved_model(path)
        shape = tuple(loaded.signatures["serving_default"].inputs[0].shape[1:])
        return _described(lambda x: loaded.serve(x), shape, path / _saved_model.DESCRIPTION)
    return predictor_of(load_model(path))


def _described(run: _serving.Runner, shape: tuple[int, ...], file: Path) -> Predictor:
    if not file.is_file():
        raise FileNotFoundError(
            f"{file}, which holds the class names, is missing. Copy it along with the model. "
            "A model that was exported with `example=` has none, and is not for the commands."
        )
    return _with(run, shape, read_json(file))


def _with(run: _serving.Runner, shape: tuple[int, ...], content: dict[str, Any]) -> Predictor:
    fields = {key: content[key] for key in ("class_names", "pixel_range", "multi_label")}
    optional = content.keys() & {"raw_values", "calibration", "value_scale", "thresholds"}
    fields |= {key: content[key] for key in optional}
    return Predictor(
        run, shape, reading=preprocessing_from_config(content.get("reading")), **fields
    )
