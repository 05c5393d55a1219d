"""What the exports share: the graph to serve, and its comparison with Keras."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from keras_capsules._backend import Tensor, exporting, is_quantizing_to_int8, tensorflow
from keras_capsules.export._image_input import LUMA, prepare_images, takes_photos
from keras_capsules.export._portable import in_float32, portable_recurrence
from keras_capsules.metrics import CapsuleAccuracy
from keras_capsules.models import (
    CapsuleClassifier,
    decision_values,
    familiarity,
    feature_model,
    float_array,
    probabilities_in_graph,
    random_images,
    to_probabilities,
)
from keras_capsules.ops import pose_angles
from keras_capsules.task import Samples, Task, rescale, task_config, task_of

TOLERANCE = 1e-4
SCORING_BATCH = 32
_RANDOM_SAMPLES = 5
_ROUNDING = 0.1  # of an output's scale: half precision moves a typical sample by far less
_OUTPUTS = (
    "scores",
    "poses",
    "probabilities",
    "predicted",
    "angles",
    "angle_certainty",
    "familiarity",
)
# MediaPipe takes each output for a classification. The first gives the predicted class.
MEDIAPIPE_OUTPUTS = ("predicted", "scores", "probabilities", "familiarity")
_FAMILIARITY_TOLERANCE = 0.02  # it is steep, and magnifies rounding

Outputs = dict[str, np.ndarray]
Runner = Callable[[np.ndarray], Mapping[str, Tensor]]  # a model in any form, on one batch


class ServedClassifier:
    """A classifier as a function from images to those of `_OUTPUTS` that it has.

    With `for_export` it computes in float32 and without transformed weights, which a converter
    would store at several times the size. It then also guards its input. The model itself is left
    as it is.

    Its `input_form` is `"samples"` (float32, in the model's shape and range), `"any_size"` (uint8
    RGB images) or `"mediapipe"` (one float32 RGB image of the model's size).
    """

    remark = ""

    def __init__(
        self,
        model: keras.Model,
        *,
        for_export: bool,
        task: Task | None = None,
        for_tflite: bool = False,
        input_form: str = "samples",
    ) -> None:
        self.task, self.input_form = task or task_of(model), input_form
        if self.task.familiarity_statistics:
            self.network = feature_model(model)
        else:
            is_ours = isinstance(model, CapsuleClassifier)
            self.network = model.scores_and_poses() if is_ours else model
        self.image_shape = self.task.image_shape
        self._model, self._for_export, self._for_tflite = model, for_export, for_tflite
        self._has_angles = isinstance(model, CapsuleClassifier) and model.has_angles

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        if self.input_form == "any_size":
            size_dtype = "float32" if self._for_tflite else "float64"
            return self._outputs(prepare_images(images, self.task, size_dtype))
        if self.input_form == "mediapipe":
            if self.image_shape[-1] == 1:
                images = keras.ops.sum(images * np.array(LUMA, "float32"), axis=-1, keepdims=True)
            outputs = self._outputs(images).items()
            return {k: keras.ops.reshape(x, (1, -1)) for k, x in outputs if k in MEDIAPIPE_OUTPUTS}
        return self._outputs(images)

    def _outputs(self, images: Tensor) -> dict[str, Tensor]:
        precision = in_float32(self.network) if self._for_export else contextlib.nullcontext()
        with (
            exporting(self._for_export),
            precision,
            portable_recurrence(self.network, self._for_tflite),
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
        tf, (*sides, channels) = tensorflow(), self.image_shape
        if self.input_form == "any_size":
            return [tf.TensorSpec((None, None, None, 3), "uint8", name="image")]
        if self.input_form == "mediapipe":
            return [tf.TensorSpec((1, *sides, 3), "float32", name="image")]
        batch = 1 if is_quantizing_to_int8() else None  # devices for integers need fixed shapes
        return [tf.TensorSpec((batch, *sides, channels), "float32", name="image")]

    @property
    def description(self) -> dict[str, Any]:
        """What a user of the export needs to know besides its signature."""
        config = task_config(dataclasses.replace(self.task, familiarity_statistics=None))
        if takes_photos(self.task):
            is_grey = self.image_shape[-1] == 1 and self.input_form == "samples"
            config["channel_order"] = "grey" if is_grey else "RGB"
            config["filter"] = "bilinear, antialiased"
        return {**config, "input": self.input_form}

    def difference(self, run: Callable[..., Mapping[str, Tensor]]) -> float:
        """Return the largest difference in scores from the user's model, on random samples.

        Raises if the export cannot be trusted.
        """
        images = random_images(self._model, _RANDOM_SAMPLES)
        if self.input_form == "any_size":
            images = rescale(_to_pixels(images, self.task), self.task.pixel_range).astype("float32")
        with true_float32():
            exported = in_batches(as_runner(run, self.task, self.input_form), images)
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
            return tf.function(self._outputs, autograph=False, input_signature=[any_batch])
        predict = self.network.predict_on_batch
        return lambda images: keras.tree.map_structure(float_array, self._named(predict(images)))

    def _named(self, outputs: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
        everything = outputs if isinstance(outputs, dict) else {"scores": outputs}
        named = {name: value for name, value in everything.items() if name in _OUTPUTS}
        if statistics := self.task.familiarity_statistics:
            named["familiarity"] = familiarity(everything, statistics)
        if self._has_angles:
            named["angles"], named["angle_certainty"] = pose_angles(named["poses"])
        return named


def to_input_form(samples: np.ndarray, task: Task, input_form: str) -> np.ndarray:
    """Return samples in the model's shape and range as an export of this form takes them."""
    if input_form == "samples":
        return samples
    rgb = samples.repeat(3 // samples.shape[-1], axis=-1)
    return _to_pixels(rgb, task) if input_form == "any_size" else rgb


def _to_pixels(samples: np.ndarray, task: Task) -> np.ndarray:
    low, high = task.pixel_range
    return np.asarray(np.rint((samples - low) * 255 / (high - low)).clip(0, 255), "uint8")


def as_runner(run: Callable[..., Mapping[str, Tensor]], task: Task, input_form: str) -> Runner:
    """Return an export's function of `image` as a function of samples, as the model takes them."""

    def runner(samples: np.ndarray) -> Mapping[str, Tensor]:
        outputs = run(image=to_input_form(samples, task, input_form))
        return {k: np.ravel(x) if k == "familiarity" else x for k, x in outputs.items()}

    return runner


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
    expected = {name: values for name, values in expected.items() if name in exported}
    if "angles" in expected:  # so does a short pose, and 360 degrees are the same as 0
        derived, certainty = map(float_array, pose_angles(exported["poses"]))
        derived = derived + 360 * np.round((exported["angles"] - derived) / 360)
        expected = {**expected, "angles": derived, "angle_certainty": certainty}
    for name, values in expected.items():
        error = np.abs(exported[name] - values).max() / max(np.abs(values).max(), 1)
        if not error <= (_FAMILIARITY_TOLERANCE if name == "familiarity" else TOLERANCE):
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
