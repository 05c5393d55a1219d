"""The ONNX export."""

from __future__ import annotations

import importlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import keras

from keras_capsules._backend import tensorflow
from keras_capsules._files import PathLike, atomic_path
from keras_capsules._signals import interruptible
from keras_capsules.export import _serving
from keras_capsules.export._request import (
    Exported,
    check_no_python_ops,
    prepare_export,
    report_export,
    unsupported_ops_error,
)

if TYPE_CHECKING:
    from onnx import ModelProto

_OPSET = 18
_DESCRIPTION = "keras_capsules"  # the key in the file's metadata


def _import_extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise RuntimeError(
            f"ONNX needs {name}, which cannot be imported ({error}). Install the onnx extra: "
            'pip install "keras-capsules[onnx]"'
        ) from None


def _session(path: Path, content: bytes) -> tuple[Any, Callable[..., _serving.Outputs]]:
    """Return ONNX Runtime's session, and the same as a function of named inputs."""
    runtime = _import_extra("onnxruntime")
    try:
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise ValueError(f"ONNX Runtime cannot open {path.name} ({str(error)[:400]}).") from None
    names = [output.name for output in session.get_outputs()]
    return session, lambda **inputs: dict(zip(names, session.run(names, inputs), strict=True))


def open_onnx(
    path: Path,
) -> tuple[Callable[..., _serving.Outputs], tuple[int, ...], dict[str, Any]]:
    """Return a classifier's file as a function, a sample's shape, and its description."""
    session, run = _session(path, path.read_bytes())
    metadata = session.get_modelmeta().custom_metadata_map
    if _DESCRIPTION not in metadata:
        raise ValueError(f"{path} holds no class names. Write it with `keras-capsules export`.")
    return (
        run,
        tuple(session.get_inputs()[0].shape[1:]),
        json.loads(metadata[_DESCRIPTION]),
    )


def export_onnx(
    model: keras.Model,
    path: PathLike,
    *,
    example: Any = None,
    any_size: bool = False,
    overwrite: bool = False,
    verbose: bool = True,
) -> dict[str, float]:
    """Write an ONNX file, which ONNX Runtime must show to agree with Keras. Needs the onnx extra.

    A classifier's takes `image` (float32, any batch size) and returns the outputs of a SavedModel,
    without `class_id` and `class_name`. Its metadata `keras_capsules` holds the class names.

    Args:
        model, example: As for `export_saved_model`.
        path: The file to write.
        any_size: Take uint8 RGB images of any size as `image`, and resize them in the file.
        overwrite: Replace an existing file.
        verbose: Print the size and the agreement.

    Returns:
        A dict with `bytes` and `max_difference` (from Keras; of a classifier, in its scores).
    """
    path = Path(path)
    input_form = "any_size" if any_size else "samples"
    served = prepare_export(model, example, [path], overwrite, input_form=input_form)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as {path}/model.onnx.")
    with interruptible():
        converted = _convert(served)
        if served.description:
            converted.metadata_props.add(key=_DESCRIPTION, value=json.dumps(served.description))
        content = converted.SerializeToString()
        difference = served.difference(_session(path, content)[1])
    with interruptible(), atomic_path(path) as draft:
        draft.write_bytes(content)
    return report_export(path, len(content), difference, served, verbose)


def _convert(served: Exported) -> ModelProto:
    tf, converter, onnx = tensorflow(), _import_extra("tf2onnx"), _import_extra("onnx")
    function = tf.function(lambda *x: served(*x), input_signature=served.specs, autograph=False)
    check_no_python_ops(served, function.get_concrete_function().graph)
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)  # what matters is raised below
    converted, _ = converter.convert.from_function(function, served.specs, opset=_OPSET)
    _replace_erfc(converted)
    if unknown := {n.op_type for n in converted.graph.node if not onnx.defs.has(n.op_type)}:
        raise unsupported_ops_error(served, "ONNX has no form of", unknown)
    return converted


def _replace_erfc(model: ModelProto) -> None:
    """Write `Erfc`, which TensorFlow's exact GELU uses and ONNX lacks, as `1 - Erf`."""
    make, nodes = _import_extra("onnx").helper.make_node, []
    for node in model.graph.node:
        if node.op_type != "Erfc":
            nodes.append(node)
            continue
        one, erf = f"{node.name}/one", f"{node.name}/erf"
        nodes += [make("Constant", [], [one], value_float=1.0), make("Erf", node.input, [erf])]
        nodes.append(make("Sub", [one, erf], node.output))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
