"""The ONNX export."""

from __future__ import annotations

import importlib
import json
import logging
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import keras

from keras_capsules._backend import tensorflow
from keras_capsules._files import PathLike, printable, staged
from keras_capsules._signals import interruptible
from keras_capsules.export import _serving
from keras_capsules.models import random_images

if TYPE_CHECKING:
    from onnx import ModelProto

_OPSET = 18
_DESCRIPTION = "keras_capsules"  # the key in the file's metadata


def _extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise RuntimeError(
            f"ONNX needs {name}, which cannot be imported ({error}). Install the onnx extra: "
            'pip install "keras-capsules[onnx]"'
        ) from None


def open_onnx(
    path: Path, content: bytes | None = None
) -> tuple[_serving.Runner, tuple[int, ...], dict[str, Any]]:
    """The file, or its future `content`, as a function; a sample's shape; and its description."""
    runtime, content = _extra("onnxruntime"), content or path.read_bytes()
    try:
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise ValueError(f"ONNX Runtime cannot open {path.name} ({str(error)[:400]}).") from None
    metadata = session.get_modelmeta().custom_metadata_map
    if _DESCRIPTION not in metadata:
        raise ValueError(f"{path} holds no class names. Write it with `keras-capsules export`.")
    names = [output.name for output in session.get_outputs()]
    return (
        lambda images: dict(zip(names, session.run(names, {"image": images}), strict=True)),
        tuple(session.get_inputs()[0].shape[1:]),
        json.loads(metadata[_DESCRIPTION]),
    )


def export_onnx(
    model: keras.Model, path: PathLike, *, overwrite: bool = False, verbose: bool = True
) -> dict[str, float]:
    """Write an ONNX file, which ONNX Runtime must show to agree with Keras. Needs the onnx extra.

    It takes `image` (float32, any batch size) and returns the outputs of a SavedModel, without
    `class_id` and `class_name`. Its metadata `keras_capsules` holds the class names, as JSON.

    Args:
        model: As for `export_saved_model`.
        path: The file to write.
        overwrite: Replace an existing file.
        verbose: Print the size and the agreement.

    Returns:
        A dict with `bytes` and `max_difference` (in scores, from Keras).
    """
    path = Path(path)
    task = _serving.check_request(model, [path], overwrite)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as {path}/model.onnx.")
    served, images = _serving.Served(model, for_export=True), random_images(model, 3)
    with interruptible():
        converted = _convert(served)
        converted.metadata_props.add(key=_DESCRIPTION, value=json.dumps(_serving.description(task)))
        content = converted.SerializeToString()
        exported = _serving.in_batches(open_onnx(path, content)[0], images)
        with _serving.true_float32():
            expected = _serving.in_batches(served.traced(), images)
        difference = _serving.compare(exported, expected, task, exact=True)
    with interruptible(), staged(path) as draft:
        draft.write_bytes(content)
    size = path.stat().st_size
    if verbose:
        print(
            f"Wrote {printable(path)}: {size / 1e6:.2f} MB, scores within {difference:.1e} of "
            "Keras's."
        )
    return {"bytes": size, "max_difference": difference}


def _convert(served: _serving.Served) -> ModelProto:
    tf, converter, onnx = tensorflow(), _extra("tf2onnx"), _extra("onnx")
    signature = [tf.TensorSpec((None, *served.image_shape), tf.float32, name="image")]
    function = tf.function(served.__call__, input_signature=signature, autograph=False)
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)  # what matters is raised below
    converted, _ = converter.convert.from_function(function, signature, opset=_OPSET)
    _spell_out_erfc(converted)
    if unknown := {n.op_type for n in converted.graph.node if not onnx.defs.has(n.op_type)}:
        raise ValueError(
            f"ONNX has no form of {', '.join(sorted(unknown))} as this model uses it. Write that "
            "step with other ops, or export a SavedModel."
        )
    return converted


def _spell_out_erfc(model: ModelProto) -> None:
    """TensorFlow's exact GELU uses it, and ONNX has only `1 - Erf`."""
    make, nodes = _extra("onnx").helper.make_node, []
    for node in model.graph.node:
        if node.op_type != "Erfc":
            nodes.append(node)
            continue
        one, erf = f"{node.name}/one", f"{node.name}/erf"
        nodes += [make("Constant", [], [one], value_float=1.0), make("Erf", node.input, [erf])]
        nodes.append(make("Sub", [one, erf], node.output))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
