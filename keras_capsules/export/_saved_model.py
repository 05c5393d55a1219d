"""The SavedModel export.

TensorFlow reads a path as a pattern, and only in UTF-8. So it is given temporary folders alone.
"""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import keras

from keras_capsules._backend import Tensor, import_tensorflow, tensorflow
from keras_capsules._files import PathLike, is_occupied, printable, staged, write_json
from keras_capsules._signals import interruptible
from keras_capsules.export import _serving
from keras_capsules.models import random_images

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


def export_saved_model(
    model: keras.Model, path: PathLike, *, overwrite: bool = False, verbose: bool = True
) -> dict[str, float]:
    """Write a SavedModel, which is loaded back and compared with Keras before it takes its name.

    Its `serving_default` signature takes `image` (float32, in the model's pixel range) and returns
    `scores`, `poses`, `class_id`, `class_name` and, from a calibrated model, `probabilities`. An
    equivariant model adds `angles` and `angle_certainty`. A model with thresholds adds `predicted`,
    which is 1 for each class that they give. It computes in float32, and holds no decoder.

    Args:
        model: A `CapsuleClassifier`, or a plain Keras classifier, which gives no `poses`. Its
            attributes `class_names`, `pixel_range` and `multi_label` are used if it has them.
        path: The folder to write.
        overwrite: Replace a SavedModel at `path`. Other folders are never replaced.
        verbose: Print the size and the agreement.

    Returns:
        A dict with `bytes` and `max_difference` (in scores, from Keras).
    """
    path = Path(path)
    if is_occupied(path) and not _is_only_a_saved_model(path):
        raise FileExistsError(
            f"{path} exists and is not a SavedModel, or holds other files too. Choose another name."
        )
    task = _serving.check_request(model, [path], overwrite)
    tf, served = tensorflow(), _serving.Served(model, for_export=True)
    names = task.class_names

    def with_classes(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        best = tf.argmax(served.deciding(outputs), axis=-1)
        return {**outputs, "class_id": best, "class_name": tf.gather(tf.constant(names), best)}

    with interruptible(), tempfile.TemporaryDirectory() as scratch:
        folder, images = Path(scratch, "model"), random_images(model, 3)
        with interruptible():  # so that an interruption has ended the export before it is kept
            _serving.save_signature(served, folder, with_classes)
            write_json(folder / DESCRIPTION, _serving.description(task))
            with _serving.true_float32():
                loaded = tf.saved_model.load(str(folder))  # its variables last only as it does
                exported = _serving.in_batches(loaded.serve, images)
                expected = _serving.in_batches(served, images)
        difference = _serving.compare(exported, expected, task, exact=True)
        with staged(path) as draft:
            shutil.move(folder, draft)
    size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    if verbose:
        print(
            f"Wrote {printable(path)}: {size / 1e6:.2f} MB, scores within {difference:.1e} of "
            "Keras's."
        )
    return {"bytes": size, "max_difference": difference}
