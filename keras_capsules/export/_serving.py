"""What the exports share: the graph to serve, and its comparison with Keras."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_capsules._backend import Tensor, exporting, is_in_integers, tensorflow
from keras_capsules.export._float32 import in_float32
from keras_capsules.export._recurrence import portable_recurrence
from keras_capsules.metrics import CapsuleAccuracy
from keras_capsules.models import (
    CapsuleClassifier,
    deciding,
    float_array,
    probabilities_in_graph,
    random_images,
    to_probabilities,
)
from keras_capsules.ops import pose_angles
from keras_capsules.task import Samples, Task, describe, stored_provenance

TOLERANCE = 1e-4
SCORING_BATCH = 32
_OUTPUTS = ("scores", "poses", "probabilities", "predicted", "angles", "angle_certainty")

Outputs = dict[str, np.ndarray]
Runner = Callable[[np.ndarray], Mapping[str, Tensor]]  # a model in any form, on one batch


class Served:
    """A classifier as a function from images to those of `_OUTPUTS` that it has.

    With `for_export` it computes in float32 and without transformed weights, which a converter
    would store at several times the size. The model itself is left as it is.
    """

    remark = ""

    def __init__(
        self,
        model: keras.Model,
        *,
        for_export: bool,
        task: Task | None = None,
        unrolled: bool = False,
    ) -> None:
        network = model.scores_and_poses() if isinstance(model, CapsuleClassifier) else model
        self.task = task or describe(model)
        self.image_shape = self.task.image_shape
        self.network = in_float32(network, keras.Input(self.image_shape)) if for_export else network
        self._model, self._for_export, self._unrolled = model, for_export, unrolled
        self._has_angles = isinstance(model, CapsuleClassifier) and model.has_angles

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        with exporting(self._for_export), portable_recurrence(self.network, self._unrolled):
            outputs = self._named(self.network(images, training=False))
        outputs = {name: keras.ops.cast(value, "float32") for name, value in outputs.items()}
        if calibration := self.task.calibration:
            scores, several = outputs["scores"], self.task.multi_label
            outputs["probabilities"] = probabilities_in_graph(scores, calibration, several)
        if self.task.thresholds:
            values = self.deciding(outputs)
            least = 0.5 if self.task.multi_label else keras.ops.flip(values, 1)
            outputs["predicted"] = keras.ops.cast(values > least, "float32")
            if is_in_integers():  # a cast would not be of int8
                outputs["predicted"] = keras.ops.where(values > least, values * 0 + 1, values * 0)
        return outputs

    @property
    def specs(self) -> list[Any]:
        batch = 1 if is_in_integers() else None  # the devices that need integers need fixed shapes
        return [tensorflow().TensorSpec((batch, *self.image_shape), "float32", name="image")]

    @property
    def description(self) -> dict[str, Any]:
        return description(self.task)

    def difference(self, run: Callable[..., Mapping[str, Tensor]]) -> float:
        """The largest in scores, on random samples. Raises if the export cannot be trusted."""
        images = random_images(self._model, 3)
        with true_float32():
            exported = in_batches(lambda batch: run(image=batch), images)
            expected = in_batches(self.traced(), images)
        return compare(exported, expected, self.task, exact=True)

    def deciding(self, outputs: Mapping[str, Tensor]) -> Tensor:
        found = outputs["scores"], outputs.get("probabilities")
        return deciding(*found, self.task.thresholds, keras.ops)

    def traced(self) -> Runner:
        if tf := tensorflow():
            any_batch = tf.TensorSpec((None, *self.image_shape), "float32")
            return tf.function(self.__call__, autograph=False, input_signature=[any_batch])
        predict = self.network.predict_on_batch
        return lambda images: keras.tree.map_structure(float_array, self._named(predict(images)))

    def _named(self, outputs: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
        named = outputs if isinstance(outputs, dict) else {"scores": outputs}
        if not self._has_angles:
            return named
        angles, certainty = pose_angles(named["poses"])
        return {**named, "angles": angles, "angle_certainty": certainty}


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """For comparing. A GPU rounds float32 products to 10 bits, which moves scores by up to 4e-3."""
    tf = tensorflow()
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)  # for what stays on the card
    try:
        with tf.device("CPU"):
            yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def description(task: Task) -> dict[str, Any]:
    """What a user of an export needs to know besides its signature."""
    return {
        "class_names": task.class_names,
        "pixel_range": list(task.pixel_range),
        "multi_label": task.multi_label,
        **({"raw_values": True} if task.raw_values else {}),
        **({"value_scale": list(task.value_scale)} if task.value_scale else {}),
        **({"calibration": list(task.calibration)} if task.calibration else {}),
        **({"thresholds": list(task.thresholds)} if task.thresholds else {}),
        **stored_provenance(task),
    }


def in_batches(
    run: Runner, images: Samples, prepare: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> Outputs:
    """Call `run` on prepared float32 batches, and join its numeric outputs."""
    batches = (
        np.asarray(prepare(images[start : start + SCORING_BATCH]), "float32")
        for start in range(0, len(images), SCORING_BATCH)
    )
    # A lone sample goes with its copy: see `kernels._lone`.
    results = [run(batch if len(batch) > 1 else batch.repeat(2, axis=0)) for batch in batches]
    return {
        name: np.concatenate([np.asarray(x[name], "float32") for x in results])[: len(images)]
        for name in _OUTPUTS
        if name in results[0]
    }


def compare(exported: Outputs, expected: Outputs, task: Task, *, exact: bool) -> float:
    """The largest difference in scores. Raises if the export cannot be trusted."""
    if "probabilities" in expected:  # a steep calibration magnifies what the scores may differ by
        own = to_probabilities(exported["scores"], task.calibration, task.multi_label)
        expected = {**expected, "probabilities": own}
    if "predicted" in expected:  # a probability at its threshold may fall on either side
        values = deciding(None, exported["probabilities"], task.thresholds)
        own = np.where(np.abs(values - 0.5) < TOLERANCE, exported["predicted"], values > 0.5)
        expected = {**expected, "predicted": own}
    if "angles" in expected:  # so does a short pose, and 360 degrees are the same as 0
        own, certainty = map(float_array, pose_angles(exported["poses"]))
        own = own + 360 * np.round((exported["angles"] - own) / 360)
        expected = {**expected, "angles": own, "angle_certainty": certainty}
    for name, values in expected.items():
        error = np.abs(exported[name] - values).max() / max(np.abs(values).max(), 1)
        if not np.isfinite(error) or (exact and error > TOLERANCE):
            raise RuntimeError(
                f"The export's {name} differ from Keras's by {error:.2g}, so it was not kept. "
                "If it has parts of your own, check that they are deterministic in inference."
            )
    return float(np.abs(exported["scores"] - expected["scores"]).max())


def accuracy_of(scores: np.ndarray, labels: np.ndarray, multi_label: bool) -> float:
    return round(float(CapsuleAccuracy(multi_label=multi_label)(labels, scores)), 6)
