"""One way to score images with a model in any of its stored forms."""

from collections.abc import Callable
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
    Samples,
    Task,
    rescale,
    task_from_config,
    task_of,
)


@dataclass(frozen=True, kw_only=True)
class Predictor(Task):
    """A classifier's task, together with a function that scores a batch."""

    run: _serving.Runner

    def outputs(self, images: Samples) -> _serving.Outputs:
        """Return the outputs for raw values, or for 8-bit pixels whatever the model's range is."""
        return _serving.in_batches(self.run, images, lambda x: rescale(x, self.pixel_range))

    def scores(self, images: Samples) -> np.ndarray:
        return self.outputs(images)["scores"]

    def answers(self, images: Samples) -> _serving.Outputs:
        """Return the `outputs` with exact `probabilities`, and any `thresholds` in each row."""
        outputs = self.outputs(images)
        outputs["probabilities"] = to_probabilities(
            outputs["scores"], self.calibration, self.multi_label
        )
        if self.thresholds:
            outputs["thresholds"] = np.tile(np.array(self.thresholds, "float64"), (len(images), 1))
        return outputs


def predictor_of(model: keras.Model, task: Task | None = None) -> Predictor:
    task = task or task_of(model)
    run = _serving.ServedClassifier(model, for_export=False, task=task).traced()
    return Predictor(**vars(task), run=run)


def load_predictor(path: Path) -> Predictor:
    """Open a run folder, a `.keras` file, a SavedModel, or a `.tflite` or `.onnx` file."""
    if path.suffix.lower() == ".onnx" and path.is_file():
        return _of_export(*_onnx.open_onnx(path))
    if path.suffix.lower() == ".tflite" and path.is_file():
        try:
            runner, shapes = open_tflite(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is truncated or not a TFLite file ({error}).") from None
        shape = shapes.get("image", ())
        return _of_export(runner, shape, _read_description(_tflite.description_path(path)))
    is_run = any((path / name).exists() for name in ("run.json", "model.keras"))
    if (path / "saved_model.pb").is_file() and not is_run:
        loaded = _saved_model.open_saved_model(path)
        shape = tuple(loaded.signatures["serving_default"].inputs[0].shape[1:])
        description = _read_description(path / _saved_model.DESCRIPTION)
        return _of_export(lambda image: loaded.serve(image), shape, description)
    return predictor_of(load_model(path))


def _read_description(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise FileNotFoundError(
            f"{file}, which holds the class names, is missing. Copy it along with the model. "
            "A model that was exported with `example=` has none, and is not for the commands."
        )
    return read_json(file)


def _of_export(
    run: Callable[..., _serving.Outputs], input_shape: tuple[int, ...], description: dict[str, Any]
) -> Predictor:
    task = task_from_config({"image_shape": input_shape, **description})
    runner = _serving.as_runner(run, task, description.get("input", "samples"))
    return Predictor(**vars(task), run=runner)
