"""The TFLite export, in float32 or quantised."""

from __future__ import annotations

import contextlib
import io
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import keras
import numpy as np

from keras_capsules import _checks
from keras_capsules._backend import tensorflow
from keras_capsules._files import PathLike, printable, staged, write_json
from keras_capsules._signals import interruptible
from keras_capsules.export import _serving
from keras_capsules.models import checked_input, random_images
from keras_capsules.task import Samples, Task

if TYPE_CHECKING:
    from ai_edge_litert.interpreter import SignatureRunner

# The accuracy that each form may lose by default, in percentage points.
ALLOWED_LOSS = {None: 0.5, "float16": 0.5, "dynamic": 0.5, "int8": 1.0}

_CALIBRATION_IMAGES = 256
_NEAR = 0.05  # two scores that differ by no more
_INTEGER_OPS = {"CONV_2D", "DEPTHWISE_CONV_2D"}


def description_path(path: Path) -> Path:
    return path.with_suffix(".classes.json")


def open_tflite(content: bytes) -> SignatureRunner:
    """A file's signature, as a function."""
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(model_content=content).get_signature_runner()


def export_tflite(
    model: keras.Model,
    path: PathLike,
    *,
    quantization: str | None = None,
    representative_images: Samples | None = None,
    validation_data: tuple[Samples, np.ndarray] | None = None,
    max_accuracy_loss: float | None = None,
    overwrite: bool = False,
    verbose: bool = True,
) -> dict[str, float]:
    """Write a TFLite file, which is loaded back and compared with Keras before it takes its name.

    It uses builtin ops only, takes `image` (float32, any batch size) and returns the outputs of
    a SavedModel, without `class_id` and `class_name`. The class names go beside it:
    `model.tflite` gets `model.classes.json`.

    Args:
        model: As for `export_saved_model`.
        path: The file to write.
        quantization: None (float32), `"float16"`, `"dynamic"` (int8 weights) or `"int8"` (int8
            convolutions, calibrated; attention, squash and routing stay float).
        representative_images: Typical inputs, of which up to 256 are used. They calibrate `"int8"`,
            and without `validation_data` a quantised file must give Keras's answers on them. By
            default, the few dozen that the model kept from its run or its last `fit` on arrays.
        validation_data: `(images, labels)`. An export that loses too much on them is refused.
        max_accuracy_loss: In percentage points. By default 0.5, and 1 for `"int8"`. Without labels,
            each answer that changes counts as lost, unless Keras's was nearly a tie.
        overwrite: Replace existing files.
        verbose: Print the size and the agreement.

    Returns:
        A dict with `bytes`, `max_difference` (in scores) and `agreement` (the share of equal best
        classes); given `validation_data`, also `accuracy` and `keras_accuracy`.
    """
    path = Path(path)
    _checks.choice("quantization", quantization, ALLOWED_LOSS)
    allowed = ALLOWED_LOSS[quantization] if max_accuracy_loss is None else max_accuracy_loss
    _checks.number("max_accuracy_loss", allowed)
    task = _serving.check_request(model, [path, description_path(path)], overwrite)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as {path}/model.tflite.")
    if representative_images is None and quantization is not None:
        representative_images = getattr(model, "check_samples", None)
        if representative_images is None and (validation_data is None or quantization == "int8"):
            raise ValueError(
                f"A {quantization} file must be checked on typical samples, and this model comes "
                "with none. Pass --data (in Python, `representative_images`)."
            )
    images: Samples = random_images(model, 3)
    calibration = None
    if representative_images is not None:
        images = _sliceable(task, "representative_images", representative_images)
        chosen = np.linspace(0, len(images) - 1, min(len(images), _CALIBRATION_IMAGES))
        images = calibration = np.asarray(images[chosen.astype(int)], "float32")
    if validation_data is not None:
        if not isinstance(validation_data, tuple | list) or len(validation_data) != 2:
            raise ValueError("`validation_data` must be a pair of arrays, (images, labels).")
        images = _sliceable(task, "validation_data", *validation_data)

    served = _serving.Served(model, for_export=True)
    with interruptible():
        with _naming_unsupported_ops():
            content = _convert(served, quantization, calibration)
        runner = open_tflite(content)
        with _serving.true_float32():
            expected = _serving.in_batches(served.traced(), images)
        exported = _serving.in_batches(lambda batch: runner(image=batch), images)
        answers = [served.deciding(outputs) for outputs in (exported, expected)]
        same = answers[0].argmax(axis=1) == answers[1].argmax(axis=1)
        report = {
            "bytes": len(content),
            "max_difference": _serving.compare(
                exported, expected, task, exact=quantization is None
            ),
            "agreement": float(same.mean()),
        }
        accuracies = ""
        if validation_data is not None:
            own, original = (
                _serving.accuracy_of(x, validation_data[1], task.multi_label) for x in answers
            )
            report.update(accuracy=own, keras_accuracy=original)
            accuracies = f" Accuracy {own:.2%}, against {original:.2%} in Keras."
            if (loss := round(100 * (original - own), 3)) > allowed:
                raise ValueError(
                    f"The export was not kept: it loses {loss:.2f} points, and {allowed:g} are "
                    f"allowed.{accuracies} Use a milder quantization, or raise "
                    "--max-accuracy-loss (in Python, `max_accuracy_loss`)."
                )
        if quantization is not None:
            if max_accuracy_loss is None:
                _check_scores(exported["scores"], expected["scores"])
            if validation_data is None:
                _check_answers(answers[0], answers[1], task.multi_label, allowed)
    with interruptible(), staged(path) as draft:
        draft.write_bytes(content)
        write_json(description_path(path), _serving.description(task))
    if verbose:
        given = validation_data is not None or calibration is not None
        print(
            f"Wrote {printable(path)}: {report['bytes'] / 1e6:.2f} MB. On {len(images)} "
            f"{'' if given else 'random '}images, scores are within {report['max_difference']:.1e} "
            f"of Keras's and {report['agreement']:.1%} of the classes agree.{accuracies}"
        )
    return report


def _check_scores(exported: np.ndarray, expected: np.ndarray) -> None:
    """Equal answers do not prove equal probabilities, nor does accuracy show a rare class."""
    typical = np.median(np.abs(exported - expected).max(axis=1))
    if typical > _NEAR * max(np.abs(expected).max(), 1):
        raise ValueError(
            f"The export was not kept: its scores typically differ from Keras's by {typical:.2g}. "
            "Use a milder quantization, or state --max-accuracy-loss to judge it by its answers "
            "alone (in Python, `max_accuracy_loss`)."
        )


def _check_answers(
    exported: np.ndarray, expected: np.ndarray, several: bool, allowed: float
) -> None:
    if several:
        gaps = (np.abs(expected - 0.5) * ((exported > 0.5) != (expected > 0.5))).max(axis=1)
    else:
        gaps = expected.max(axis=1) - expected[np.arange(len(expected)), exported.argmax(axis=1)]
    changed = gaps > _NEAR * max(np.abs(expected).max(), 1)
    if 100 * changed.mean() > allowed:
        raise ValueError(
            f"The export was not kept: it changes {changed.sum()} of Keras's {len(changed)} "
            "answers. Use a milder quantization, measure its accuracy with --data, or raise "
            "--max-accuracy-loss (in Python, `validation_data` and `max_accuracy_loss`)."
        )


def _sliceable(task: Task, name: str, images: Samples, labels: np.ndarray | None = None) -> Samples:
    if not hasattr(images, "shape"):
        raise ValueError(f"`{name}` must hold an array of images, not {type(images).__name__}.")
    if labels is not None and len(labels) != len(images):
        raise ValueError(f"`{name}` holds {len(images)} images but {len(labels)} labels.")
    checked_input(task, images, labels)
    in_memory = hasattr(images, "__array__")
    return np.asarray(images).reshape(-1, *task.image_shape) if in_memory else images


def _convert(
    served: _serving.Served, quantization: str | None, calibration: np.ndarray | None
) -> bytes:
    tf = tensorflow()
    with tempfile.TemporaryDirectory() as folder, _quiet():
        _serving.save_signature(served, Path(folder))
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        if quantization is not None:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if quantization == "float16":
            converter.target_spec.supported_types = [tf.float16]
        if quantization != "int8":
            return bytes(converter.convert())

        def samples() -> Iterator[list[np.ndarray]]:
            return ([image[None]] for image in (() if calibration is None else calibration))

        from ai_edge_litert.schema_py_generated import BuiltinOperator

        # The debugger is TensorFlow's only public way to keep chosen ops in float.
        converter.representative_dataset = samples
        floating = [op for op in vars(BuiltinOperator) if op.isupper() and op not in _INTEGER_OPS]
        options = tf.lite.experimental.QuantizationDebugOptions(denylisted_ops=floating)
        try:
            debugger = tf.lite.experimental.QuantizationDebugger(
                converter=converter, debug_dataset=samples, debug_options=options
            )
        except ValueError as error:
            if "debug mode" not in str(error):  # its words for a model with nothing quantised
                raise
            raise ValueError(
                'int8 applies to 2-D convolutions, and this model has none. Use "dynamic".'
            ) from None
        return bytes(debugger.get_nondebug_quantized_model())


@contextlib.contextmanager
def _naming_unsupported_ops() -> Iterator[None]:
    """The converter buries them in pages of its own code, and its error's class is private."""
    try:
        yield
    except Exception as error:
        found = re.findall(r"'tf\.(\w+)' op is neither a custom op nor a flex op", str(error))
        if not found:
            raise
        raise ValueError(
            f"TFLite has no builtin form of {', '.join(sorted(set(found)))} as this model uses it. "
            "Write that step with other ops, or export a SavedModel."
        ) from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The converter remarks on its own internals."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield
