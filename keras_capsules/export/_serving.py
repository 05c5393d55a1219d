"""What the exports share: the graph to serve, and its comparison with Keras."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_capsules._backend import Tensor, exporting, is_quantizing_to_int8, tensorflow
from keras_capsules.export._portable import in_float32, portable_recurrence
from keras_capsules.metrics import CapsuleAccuracy
from keras_capsules.models import (
    CapsuleClassifier,
    decision_values,
    float_array,
    probabilities_in_graph,
    random_images,
    to_probabilities,
)
from keras_capsules.ops import pose_angles
from keras_capsules.task import Samples, Task, preprocessing_config, task_of

TOLERANCE = 1e-4
SCORING_BATCH = 32
_RANDOM_SAMPLES = 5
_ROUNDING = 0.1  # of an output's scale: half precision moves a typical sample by far less
_OUTPUTS = ("scores", "poses", "probabilities", "predicted", "angles", "angle_certainty")

Outputs = dict[str, np.ndarray]
Runner = Callable[[np.ndarray], Mapping[str, Tensor]]  # a model in any form, on one batch


class ServedClassifier:
    """A classifier as a function from images to those of `_OUTPUTS` that it has.

    With `for_export` it computes in float32 and without transformed weights, which a converter
    would store at several times the size. It then also guards its input. The model itself is left
    as it is.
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
        self.network = model.scores_and_poses() if isinstance(model, CapsuleClassifier) else model
        self.task = task or task_of(model)
        self.image_shape = self.task.image_shape
        self._model, self._for_export, self._unrolled = model, for_export, unrolled
        self._has_angles = isinstance(model, CapsuleClassifier) and model.has_angles

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        precision = in_float32(self.network) if self._for_export else contextlib.nullcontext()
        with (
            exporting(self._for_export),
            precision,
            portable_recurrence(self.network, self._unrolled),
        ):
            outputs = self._named(self.network(images, training=False))
        outputs = {name: keras.ops.cast(value, "float32") for name, value in outputs.items()}
        if calibration := self.task.calibration:
            scores, several = outputs["scores"], self.task.multi_label
            outputs["probabilities"] = probabilities_in_graph(scores, calibration, several)
        if self.task.thresholds:
            values = self.deciding(outputs)
            least = 0.5 if self.task.multi_label else keras.ops.flip(values, 1)
            outputs["predicted"] = keras.ops.cast(values > least, "float32")
            if is_quantizing_to_int8():  # a cast would not be of int8
                outputs["predicted"] = keras.ops.where(values > least, values * 0 + 1, values * 0)
        if not self._for_export or is_quantizing_to_int8():  # int8 has no NaN
            return outputs
        valid = _are_valid(images, self.image_shape)
        return {
            name: keras.ops.where(
                keras.ops.reshape(valid, (-1, *[1] * (len(x.shape) - 1))), x, np.nan
            )
            for name, x in outputs.items()
        }

    @property
    def specs(self) -> list[Any]:
        batch = (
            1 if is_quantizing_to_int8() else None
        )  # the devices that need integers need fixed shapes
        return [tensorflow().TensorSpec((batch, *self.image_shape), "float32", name="image")]

    @property
    def description(self) -> dict[str, Any]:
        return description(self.task)

    def difference(self, run: Callable[..., Mapping[str, Tensor]]) -> float:
        """Return the largest difference in scores from the user's model, on random samples.

        Raises if the export cannot be trusted.
        """
        images = random_images(self._model, _RANDOM_SAMPLES)
        with true_float32():
            exported = in_batches(lambda batch: run(image=batch), images)
            check_outputs_match(exported, in_batches(self.traced(), images), self.task)
        with true_float32(on_cpu=False):
            native = float_array(self._model(images, training=False))
        return difference_from_model("scores", exported["scores"], native)

    def native_runner(self) -> Runner:
        """Return the model as a function, in its own precision and with its fast forms."""
        return ServedClassifier(self._model, for_export=False, task=self.task).traced()

    def deciding(self, outputs: Mapping[str, Tensor]) -> Tensor:
        values = outputs["scores"], outputs.get("probabilities")
        return decision_values(*values, self.task.thresholds, keras.ops)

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


def _are_valid(images: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return whether each sample is finite. Pooling and rectifying would hide a NaN.

    TensorFlow and TFLite run a graph on whatever size they are given. So each side is compared
    with a constant of its own length, which fails for another size.
    """
    tf, axes = tensorflow(), range(1, len(shape) + 1)
    magnitudes, checks = tf.abs(images), []
    for axis, size in zip(axes, shape, strict=True):
        sums = tf.reduce_sum(magnitudes, [other for other in axes if other != axis])
        limits = np.linspace(2, 3, size, dtype="float32")  # equal ones would become a scalar
        finite = tf.less(sums / (sums + 1), limits, name="input_must_have_its_shape")
        checks.append(tf.reduce_all(finite, axis=1))
    return functools.reduce(tf.logical_and, checks)


@contextlib.contextmanager
def true_float32(*, on_cpu: bool = True) -> Iterator[None]:
    """Turn off TensorFloat-32, with which a GPU moves scores by up to 4e-3, for a comparison.

    A model in half precision may need its own device, and is then not `on_cpu`.
    """
    tf = tensorflow()
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)  # for what stays on the card
    try:
        with tf.device("CPU") if on_cpu else contextlib.nullcontext():
            yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def description(task: Task) -> dict[str, Any]:
    """Return what a user of an export needs to know besides its signature."""
    return {
        "class_names": task.class_names,
        "pixel_range": list(task.pixel_range),
        "multi_label": task.multi_label,
        **({"raw_values": True} if task.raw_values else {}),
        **({"value_scale": list(task.value_scale)} if task.value_scale else {}),
        **({"calibration": list(task.calibration)} if task.calibration else {}),
        **({"thresholds": list(task.thresholds)} if task.thresholds else {}),
        **preprocessing_config(task.reading),
    }


def in_batches(
    run: Runner, images: Samples, prepare: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> Outputs:
    """Call `run` on prepared float32 batches, and join its numeric outputs."""
    batches = (
        np.asarray(prepare(images[start : start + SCORING_BATCH]), "float32")
        for start in range(0, len(images), SCORING_BATCH)
    )
    # oneDNN is very slow on a batch of one, so a single sample goes with its copy.
    results = [run(batch if len(batch) > 1 else batch.repeat(2, axis=0)) for batch in batches]
    return {
        name: np.concatenate([np.asarray(x[name], "float32") for x in results])[: len(images)]
        for name in _OUTPUTS
        if name in results[0]
    }


def check_outputs_match(exported: Outputs, expected: Outputs, task: Task) -> None:
    """Raise unless an export gives the outputs of the function that it was made from."""
    if "probabilities" in expected:  # a steep calibration magnifies what the scores may differ by
        derived = to_probabilities(exported["scores"], task.calibration, task.multi_label)
        expected = {**expected, "probabilities": derived}
    if "predicted" in expected:  # a probability at its threshold may fall on either side
        values = decision_values(None, exported["probabilities"], task.thresholds)
        derived = np.where(np.abs(values - 0.5) < TOLERANCE, exported["predicted"], values > 0.5)
        expected = {**expected, "predicted": derived}
    if "angles" in expected:  # so does a short pose, and 360 degrees are the same as 0
        derived, certainty = map(float_array, pose_angles(exported["poses"]))
        derived = derived + 360 * np.round((exported["angles"] - derived) / 360)
        expected = {**expected, "angles": derived, "angle_certainty": certainty}
    for name, values in expected.items():
        error = np.abs(exported[name] - values).max() / max(np.abs(values).max(), 1)
        if not error <= TOLERANCE:
            raise RuntimeError(
                f"The export's {name} differ from Keras's by {error:.2g}, so it was not kept. "
                "If it has parts of your own, check that they are deterministic in inference."
            )


def difference_from_model(name: str, exported: np.ndarray, native: np.ndarray) -> float:
    """Return the largest difference from the user's model. Raise if rounding cannot explain it."""
    errors = np.atleast_1d(np.abs(exported.astype(float) - native.astype(float)))
    typical = np.median(errors.reshape(len(errors), -1).max(axis=1))
    if not typical <= _ROUNDING * max(np.abs(native.astype(float)).max(), 1):
        raise RuntimeError(
            f"The export's `{name}` typically differs from the model's own by {typical:.2g}, so it "
            "was not kept. An export computes in float32. Check whether a layer overflows or "
            'loses its values in half precision, and give that layer dtype="float32".'
        )
    return float(errors.max())


def accuracy_of(scores: np.ndarray, labels: np.ndarray, multi_label: bool) -> float:
    return round(float(CapsuleAccuracy(multi_label=multi_label)(labels, scores)), 6)
