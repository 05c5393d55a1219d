"""The TFLite export, in float32 or quantised."""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_capsules import _checks
from keras_capsules._files import PathLike, atomic_path, printable, write_json
from keras_capsules._signals import interruptible
from keras_capsules.export import _serving
from keras_capsules.export._any_model import ServedModel
from keras_capsules.export._request import prepare_export, report_export
from keras_capsules.export._tflite_conversion import convert_to_tflite, open_tflite
from keras_capsules.models import checked_input, random_images
from keras_capsules.task import Samples, Task

# The accuracy that each form may lose by default, in percentage points.
ALLOWED_LOSS = {None: 0.5, "float16": 0.5, "dynamic": 0.5, "int8": 1.0, "integer": 1.0}

_CALIBRATION_IMAGES = 256
_SCORE_TOLERANCE = 0.05  # two scores that differ by no more
CALIBRATED = ("int8", "integer")


def description_path(path: Path) -> Path:
    return path.with_suffix(".classes.json")


def export_tflite(
    model: keras.Model,
    path: PathLike,
    *,
    example: Any = None,
    any_size: bool = False,
    target: str | None = None,
    quantization: str | None = None,
    representative_images: Samples | None = None,
    validation_data: tuple[Samples, np.ndarray] | None = None,
    max_accuracy_loss: float | None = None,
    overwrite: bool = False,
    verbose: bool = True,
) -> dict[str, float]:
    """Write a TFLite file, which is loaded back and compared with Keras before it takes its name.

    It uses builtin ops only. A classifier's takes `image` (float32, any batch size) and returns the
    outputs of a SavedModel, without `class_id` and `class_name`. The class names go beside it:
    `model.tflite` gets `model.classes.json`. Recurrent layers take only the example's length.

    Args:
        model, example: As for `export_saved_model`.
        path: The file to write.
        any_size: Take uint8 RGB images of any size as `image`, and resize them in the file.
        target: `"mediapipe"` writes a file for MediaPipe's `ImageClassifier`.
        quantization: None (float32), `"float16"`, `"dynamic"` (int8 weights), `"int8"` (int8
            convolutions, calibrated; attention, squash and routing stay float) or `"integer"`
            (every op, the input and the outputs in int8; for classifiers of vector capsules).
        representative_images: Typical inputs, of which up to 256 are used. They calibrate `"int8"`,
            and without `validation_data` a quantised file must give Keras's answers on them. By
            default, the few dozen that the model kept from its run or its last `fit` on arrays.
        validation_data: `(images, labels)`. An export that loses too much on them is refused.
        max_accuracy_loss: In percentage points. By default 0.5, and 1 for the last two forms.
            Without labels, each answer that changes counts as lost, unless it was nearly a tie.
        overwrite: Replace existing files.
        verbose: Print the size and the agreement.

    Returns:
        A dict with `bytes`, `max_difference` (in scores) and `agreement` (the share of equal best
        classes); given `validation_data`, also `accuracy` and `keras_accuracy`.
    """
    path = Path(path)
    _checks.one_of("quantization", quantization, ALLOWED_LOSS)
    allowed = ALLOWED_LOSS[quantization] if max_accuracy_loss is None else max_accuracy_loss
    _checks.number("max_accuracy_loss", allowed)
    paths = [path, description_path(path)]
    input_form = _checks.one_of("target", target, (None, "mediapipe")) or "samples"
    if bool(any_size) + bool(target) + (quantization == "integer") > 1:
        raise ValueError(
            "--any-size, --target and --quantization integer each decide the file's input. Choose "
            "one of them."
        )
    input_form = "any_size" if any_size else input_form
    served = prepare_export(
        model, example, paths, overwrite, for_tflite=True, input_form=input_form
    )
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as {path}/model.tflite.")
    if isinstance(served, ServedModel):
        checks = (representative_images, validation_data, max_accuracy_loss)
        if quantization == "integer" or any(x is not None for x in checks):
            raise ValueError(
                'quantization="integer", `representative_images`, `validation_data` and '
                "`max_accuracy_loss` are for classifiers. Leave them out, or leave out `example`."
            )
        return _export_any_model(served, path, quantization, verbose)
    if quantization == "integer":  # 8 bits cannot hold its distances
        served.task = dataclasses.replace(served.task, familiarity_statistics=None)
    task = served.task
    if representative_images is None and quantization is not None:
        representative_images = getattr(model, "check_samples", None)
        if representative_images is None and (
            validation_data is None or quantization in CALIBRATED
        ):
            raise ValueError(
                f"A {quantization} file must be checked on typical samples, and this model comes "
                "with none. Pass --data (in Python, `representative_images`)."
            )
    images: Samples = random_images(model, 3)
    calibration = {}
    if representative_images is not None:
        images = _checked_samples(task, "representative_images", representative_images)
        chosen = np.linspace(0, len(images) - 1, min(len(images), _CALIBRATION_IMAGES))
        images = np.asarray(images[chosen.astype(int)], "float32")
        calibration = {"image": _serving.to_input_form(images, task, input_form)}
    if validation_data is not None:
        if not isinstance(validation_data, tuple | list) or len(validation_data) != 2:
            raise ValueError("`validation_data` must be a pair of arrays, (images, labels).")
        images = _checked_samples(task, "validation_data", *validation_data)

    with interruptible():
        content = convert_to_tflite(served, quantization, calibration)
        runner, _ = open_tflite(content)
        if quantization is None:
            served.difference(runner)
        exported = _serving.in_batches(_serving.as_runner(runner, task, input_form), images)
        if not all(np.isfinite(x).all() for x in exported.values()):
            raise RuntimeError(
                "The export gives NaN or infinity, so it was not kept. Use a milder quantization."
            )
        with _serving.true_float32(on_cpu=False):
            expected = _serving.in_batches(served.native_runner(), images)
        answers = [served.deciding(outputs) for outputs in (exported, expected)]
        same = answers[0].argmax(axis=1) == answers[1].argmax(axis=1)
        report = {
            "bytes": len(content),
            "max_difference": float(np.abs(exported["scores"] - expected["scores"]).max()),
            "agreement": float(same.mean()),
        }
        accuracies = ""
        if validation_data is not None:
            accuracy, original = (
                _serving.accuracy_of(x, validation_data[1], task.multi_label) for x in answers
            )
            report.update(accuracy=accuracy, keras_accuracy=original)
            accuracies = f" Accuracy {accuracy:.2%}, against {original:.2%} in Keras."
            if (loss := round(100 * (original - accuracy), 3)) > allowed:
                raise ValueError(
                    f"The export was not kept: it loses {loss:.2f} points, and {allowed:g} are "
                    f"allowed.{accuracies} Use a milder quantization, or raise "
                    "--max-accuracy-loss (in Python, `max_accuracy_loss`)."
                )
        if quantization is not None:
            if max_accuracy_loss is None:
                _check_close("scores", exported, expected, 2 if quantization == "integer" else 1)
                if task.familiarity_statistics:
                    _check_close("familiarity", exported, expected, 2)
            if validation_data is None:
                _check_answers(answers[0], answers[1], task.multi_label, allowed)
    with interruptible(), atomic_path(path) as draft:
        draft.write_bytes(content)
        write_json(description_path(path), served.description)
    if verbose:
        are_real = validation_data is not None or calibration
        print(
            f"Wrote {printable(path)}: {report['bytes'] / 1e6:.2f} MB. On {len(images)} "
            f"{'' if are_real else 'random '}images, scores are within "
            f"{report['max_difference']:.1e} of Keras's and {report['agreement']:.1%} of the "
            f"classes agree.{accuracies}"
        )
    return report


def _export_any_model(
    served: ServedModel, path: Path, quantization: str | None, verbose: bool
) -> dict[str, float]:
    with interruptible():
        typical = {name: x[:_CALIBRATION_IMAGES] for name, x in served.example.items()}
        content = convert_to_tflite(served, quantization, typical)
        difference = served.difference(open_tflite(content)[0], exact=quantization is None)
    with interruptible(), atomic_path(path) as draft:
        draft.write_bytes(content)
        description_path(path).unlink(missing_ok=True)  # of a classifier that it replaces
    return report_export(path, len(content), difference, served, verbose)


def _check_close(
    name: str, exported: _serving.Outputs, expected: _serving.Outputs, leeway: int
) -> None:
    """Equal answers do not prove equal probabilities, nor does accuracy show a rare class."""
    errors = np.abs(exported[name] - expected[name])
    typical = np.median(errors.reshape(len(errors), -1).max(axis=1))
    if typical > _SCORE_TOLERANCE * leeway * max(np.abs(expected[name]).max(), 1):
        raise ValueError(
            f"The export was not kept: its values of `{name}` typically differ from Keras's by "
            f"{typical:.2g}. Use a milder quantization, or state --max-accuracy-loss to judge it "
            "by its answers alone (in Python, `max_accuracy_loss`)."
        )


def _check_answers(
    exported: np.ndarray, expected: np.ndarray, several: bool, allowed: float
) -> None:
    if several:
        gaps = (np.abs(expected - 0.5) * ((exported > 0.5) != (expected > 0.5))).max(axis=1)
    else:
        gaps = expected.max(axis=1) - expected[np.arange(len(expected)), exported.argmax(axis=1)]
    changed = gaps > _SCORE_TOLERANCE * max(np.abs(expected).max(), 1)
    if 100 * changed.mean() > allowed:
        raise ValueError(
            f"The export was not kept: it changes {changed.sum()} of Keras's {len(changed)} "
            "answers. Use a milder quantization, measure its accuracy with --data, or raise "
            "--max-accuracy-loss (in Python, `validation_data` and `max_accuracy_loss`)."
        )


def _checked_samples(
    task: Task, name: str, images: Samples, labels: np.ndarray | None = None
) -> Samples:
    if not hasattr(images, "shape"):
        raise ValueError(f"`{name}` must hold an array of images, not {type(images).__name__}.")
    if labels is not None and len(labels) != len(images):
        raise ValueError(f"`{name}` holds {len(images)} images but {len(labels)} labels.")
    checked_input(task, images, labels)
    in_memory = hasattr(images, "__array__")
    return np.asarray(images).reshape(-1, *task.image_shape) if in_memory else images
