"""What both exports share: the graph to serve, and its comparison with Keras."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_capsules._backend import tensorflow
from keras_capsules._files import is_occupied
from keras_capsules.layers._base import Layer
from keras_capsules.metrics import CapsuleAccuracy
from keras_capsules.models._classifier import CapsuleClassifier

TOLERANCE = 1e-4
BATCH = 32

Outputs = dict[str, np.ndarray]


def check_request(model: Any, paths: list[Path], overwrite: bool) -> None:
    if not isinstance(model, CapsuleClassifier):
        raise TypeError(
            "Only CapsNet, STMCapsNet and MatrixCapsNet are exported this way. For your own "
            f"model, use Keras's `model.export`. Received: {type(model).__name__}"
        )
    if tensorflow() is None:
        raise RuntimeError(
            "Exports need the TensorFlow backend. Save a .keras file, and export that with "
            "`keras-capsules export`."
        )
    for path in paths:
        if is_occupied(path) and not overwrite:
            raise FileExistsError(
                f"{path} exists. Choose another name, or pass --overwrite "
                "(in Python, overwrite=True)."
            )
    if not all(np.isfinite(weight).all() for weight in model.get_weights()):
        raise ValueError("The model holds NaN or infinite weights. Export an earlier checkpoint.")


def encoder_of(model: CapsuleClassifier) -> keras.Model:
    return keras.Model(model.input, {"scores": model.output, "poses": model._symbolic_poses()})


@contextlib.contextmanager
def plain_encoder(model: CapsuleClassifier) -> Iterator[keras.Model]:
    """The model without its decoder, for the moment in float32 and with plain algorithms.

    A converter would store the fast forms' transformed weights, at several times the size.
    """
    encoder = encoder_of(model)
    with contextlib.ExitStack() as undo:
        for layer in encoder._flatten_layers():
            changes = {"dtype_policy": "float32"} if "mixed" in layer.dtype_policy.name else {}
            if isinstance(layer, Layer) and hasattr(layer, "algorithm"):
                changes["algorithm"] = "direct"
            for name, value in changes.items():
                undo.callback(setattr, layer, name, getattr(layer, name))
                setattr(layer, name, value)
        yield encoder


def save_signature(
    encoder: keras.Model, path: Path, extend: Callable[[Any], Any] = lambda outputs: outputs
) -> None:
    tf = tensorflow()
    module = tf.Module()
    module.weights = [variable.value for variable in encoder.variables]
    module.serve = tf.function(
        lambda image: extend(encoder(image, training=False)),
        input_signature=[tf.TensorSpec(encoder.input_shape, tf.float32, name="image")],
        autograph=False,
    )
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(path), {"serving_default": module.serve}, options)


def description(model: CapsuleClassifier) -> dict[str, Any]:
    """What a user of an export needs to know besides its signature."""
    return {
        "class_names": list(model.class_names),
        "pixel_range": list(model.pixel_range),
        "multi_label": model.multi_label,
    }


def probe_images(model: CapsuleClassifier, count: int) -> np.ndarray:
    size = (count, *model.image_shape)
    return np.random.default_rng(0).uniform(*model.pixel_range, size).astype("float32")


def in_batches(run: Callable[[np.ndarray], Any], images: Any) -> Outputs:
    """Call `run` on float32 batches, and join its `scores` and `poses`."""
    results = [
        run(np.asarray(images[start : start + BATCH], "float32"))
        for start in range(0, len(images), BATCH)
    ]
    return {
        name: np.concatenate([np.asarray(result[name]) for result in results])
        for name in ("scores", "poses")
    }


def compare(exported: Outputs, expected: Outputs, *, exact: bool) -> float:
    """The largest difference in scores. Raises if the export cannot be trusted."""
    for name, values in expected.items():
        error = np.abs(exported[name] - values).max() / max(np.abs(values).max(), 1)
        if not np.isfinite(error) or (exact and error > TOLERANCE):
            raise RuntimeError(
                f"The export's {name} differ from Keras's by {error:.2g}, so it was not kept. "
                "If the model has a backbone, check that it is deterministic in inference."
            )
    return float(np.abs(exported["scores"] - expected["scores"]).max())


def accuracy(scores: np.ndarray, labels: np.ndarray, multi_label: bool) -> float:
    return round(float(CapsuleAccuracy(multi_label=multi_label)(labels, scores)), 6)
