"""The SavedModel export.

TensorFlow reads a path as a pattern, and only in UTF-8. So it is given temporary folders alone.
"""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from keras_capsules._backend import Tensor, import_tensorflow, tensorflow
from keras_capsules._files import PathLike, atomic_path, is_occupied, write_json
from keras_capsules._signals import interruptible
from keras_capsules.export._image_input import prepare_files, prepare_images, takes_photos
from keras_capsules.export._request import (
    Exported,
    check_no_python_ops,
    prepare_export,
    report_export,
)
from keras_capsules.export._serving import ServedClassifier, true_float32
from keras_capsules.task import Task

DESCRIPTION = Path("assets.extra", "classes.json")
_PARTS = {
    *("saved_model.pb", "fingerprint.pb", "keras_metadata.pb"),
    *("variables", "assets", "assets.extra"),
}


def open_saved_model(path: Path) -> Any:
    tf = import_tensorflow("A SavedModel", "Name the run folder or its model.keras.")
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(path, Path(scratch, "model"))
        try:
            return tf.saved_model.load(str(copy))
        except Exception as error:  # protobuf, checkpoint and TensorFlow errors alike
            raise ValueError(f"{path} is a damaged SavedModel ({error}). Copy it again.") from None


def _is_only_a_saved_model(path: Path) -> bool:
    names = {entry.name for entry in path.glob("[!.]*")}
    return "saved_model.pb" in names and names <= _PARTS


def save_signature(
    served: Exported,
    path: Path,
    extend: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None = None,
) -> None:
    """Save the function. With `extend`, which adds outputs, it is the user's own SavedModel."""
    tf = tensorflow()

    def serve(image: Tensor, *others: Tensor) -> dict[str, Tensor]:  # a classifier's keyword
        if extend is None:
            return served(image, *others)
        shapes = (spec.shape for spec in served.specs)  # which a loaded signature does not check
        return extend(served(*map(tf.ensure_shape, (image, *others), shapes)))

    module = tf.Module()
    module.weights = [variable.value for variable in served.network.variables]
    module.serve = tf.function(serve, input_signature=served.specs, autograph=False)
    check_no_python_ops(served, module.serve.get_concrete_function().graph)
    signatures = {"serving_default": module.serve}
    if extend and isinstance(served, ServedClassifier) and takes_photos(served.task):
        signatures |= _photo_signatures(module.serve, served.task)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(path), signatures, options)


def _photo_signatures(serve: Callable[[Tensor], dict[str, Tensor]], task: Task) -> dict[str, Any]:
    tf = tensorflow()

    @tf.function(input_signature=[tf.TensorSpec([None] * 4, "uint8", "image")], autograph=False)
    def from_image(image: Tensor) -> dict[str, Tensor]:
        return serve(prepare_images(image, task))

    @tf.function(input_signature=[tf.TensorSpec([None], "string", "data")], autograph=False)
    def from_bytes(data: Tensor) -> dict[str, Tensor]:
        return serve(prepare_files(data, task))

    return {"from_image": from_image, "from_bytes": from_bytes}


def export_saved_model(
    model: keras.Model,
    path: PathLike,
    *,
    example: Any = None,
    overwrite: bool = False,
    verbose: bool = True,
) -> dict[str, float]:
    """Write a SavedModel, which is loaded back and compared with Keras before it takes its name.

    Its `serving_default` signature takes `image` (float32, in the model's shape and pixel range).
    A model of 8-bit images also has `from_image`, which takes uint8 images of any size as `image`,
    and `from_bytes`, which takes JPEG or PNG files as `data`.

    Each returns `scores`, `poses`, `class_id` and `class_name`, and if the model has them,
    `probabilities`, `familiarity`, `angles`, `angle_certainty` and `predicted`, which is 1 for each
    class that its thresholds give. It computes in float32, and holds no decoder.

    Args:
        model: A `CapsuleClassifier`, or a plain Keras classifier, which gives no `poses`. Its
            attributes `class_names`, `pixel_range` and `multi_label` are used if it has them.
        path: The folder to write.
        example: A batch of the model's input, with which any Keras model is exported as it is: an
            array, or for several inputs a list or a dict of arrays. The inputs and outputs keep
            their names and types. The file is checked on this batch.
        overwrite: Replace a SavedModel at `path`. Other folders are never replaced.
        verbose: Print the size and the agreement.

    Returns:
        A dict with `bytes` and `max_difference` (from Keras; of a classifier, in its scores).
    """
    path = Path(path)
    if is_occupied(path) and not _is_only_a_saved_model(path):
        raise FileExistsError(
            f"{path} exists and is not a SavedModel, or holds other files too. Choose another name."
        )
    served, tf = prepare_export(model, example, [path], overwrite), tensorflow()

    def with_classes(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if not isinstance(served, ServedClassifier):
            return outputs
        values, names = served.deciding(outputs), tf.constant(["", *served.task.class_names])
        best = tf.where(
            tf.math.is_nan(values[:, 0]), tf.constant(-1, "int64"), tf.argmax(values, -1)
        )
        return {**outputs, "class_id": best, "class_name": tf.gather(names, best + 1)}

    with interruptible(), tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        with interruptible():  # so that an interruption has ended the export before it is kept
            save_signature(served, folder, with_classes)
            if served.description:
                write_json(folder / DESCRIPTION, served.description)
            with true_float32():
                loaded = tf.saved_model.load(str(folder))  # its variables last only as it does
            difference = served.difference(loaded.signatures["serving_default"])
        with atomic_path(path) as draft:
            shutil.move(folder, draft)
    size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    return report_export(path, size, difference, served, verbose)
