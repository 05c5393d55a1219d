"""Check what an export is asked to write, and explain what it cannot."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_capsules import _compat
from keras_capsules._backend import tensorflow
from keras_capsules._files import is_occupied, printable
from keras_capsules.export._any_model import ServedModel
from keras_capsules.export._image_input import takes_photos
from keras_capsules.export._serving import ServedClassifier
from keras_capsules.task import takes_integers, task_of

Exported: TypeAlias = ServedClassifier | ServedModel

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_WITH_AN_EXAMPLE = "To export any other model, pass a batch of its input as `example=` in Python."


def prepare_export(
    model: keras.Model,
    example: Any,
    paths: list[Path],
    overwrite: bool,
    *,
    for_tflite: bool = False,
    input_form: str = "samples",
) -> Exported:
    """Check the model and the paths, and return the function to export."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected a Keras model. Received: {type(model).__name__}")
    if example is None:
        _check_classifier(model)
    if input_form != "samples" and (example is not None or not takes_photos(task_of(model))):
        raise ValueError(
            "An input of any size, and MediaPipe's, are for classifiers of 8-bit grey or RGB "
            "images. Export this model without --any-size and --target (in Python, `any_size` and "
            "`target`)."
        )
    if tensorflow() is None:
        raise RuntimeError(
            "Exports need the TensorFlow backend. Save a .keras file, and export that with "
            "`keras-capsules export`, or from Python on TensorFlow."
        )
    for path in paths:
        if path.suffix.lower() in (".keras", ".h5"):
            raise ValueError(f"{path} is the name of a Keras model. Give the export another name.")
        if is_occupied(path) and not overwrite:
            raise FileExistsError(
                f"{path} exists. Choose another name, or pass --overwrite "
                "(in Python, overwrite=True)."
            )
    if not all(np.isfinite(weight).all() for weight in model.get_weights()):
        raise ValueError("The model holds NaN or infinite weights. Export an earlier checkpoint.")
    if example is None:
        return ServedClassifier(
            model, for_export=True, for_tflite=for_tflite, input_form=input_form
        )
    return ServedModel(model, example, unrolled=for_tflite)


def _check_classifier(model: keras.Model) -> None:
    try:
        task_of(model)
    except ValueError as error:
        raise ValueError(f"{error} {_WITH_AN_EXAMPLE}") from None
    if takes_integers(model):
        raise ValueError(f"`{model.name}` takes whole numbers, and no pixels. {_WITH_AN_EXAMPLE}")


def report_export(
    path: Path, size: int, difference: float, served: Exported, verbose: bool
) -> dict[str, float]:
    if verbose:
        what = "scores" if isinstance(served, ServedClassifier) else "outputs"
        print(
            f"Wrote {printable(path)}: {size / 1e6:.2f} MB, {what} within {difference:.1e} of "
            f"Keras's.{served.remark}"
        )
    return {"bytes": size, "max_difference": difference}


def nodes_of(graph: Any) -> list[tuple[str, str]]:
    """Return the op and the name of each node of a graph, and of the functions that it calls."""
    whole = graph.as_graph_def()
    nodes = [*whole.node, *(node for body in whole.library.function for node in body.node_def)]
    return [(node.op, node.name) for node in nodes]


def check_no_python_ops(served: Exported, graph: Any) -> None:
    """Refuse Python ops. The file would pass its check, and then fail in any other process."""
    if _PYTHON_OPS & {op for op, _ in nodes_of(graph)}:
        raise unsupported_ops_error(
            served, "An export has no form of Python code, which is", _PYTHON_OPS, ""
        )


def unsupported_ops_error(
    served: Exported, lack: str, ops: Collection[str], other: str = ", or export a SavedModel"
) -> ValueError:
    """Return an error that names the layers that use these ops, by the nodes' name scopes."""
    function = tensorflow().function(served.__call__, autograph=False)
    nodes = nodes_of(function.get_concrete_function(*served.specs).graph)
    known = {layer.name for layer in _compat.all_layers(served.network)}
    users: dict[str, None] = {}
    for name in (name for op, name in nodes if op in ops):
        scopes = [s if s in known else s.rpartition("_")[0] for s in name.split("/")[:-1]]
        users |= dict.fromkeys([scope for scope in scopes if scope in known][-1:])
    used = ", ".join(sorted({op for op, _ in nodes if op in ops} or ops))
    where = ", ".join(f"`{name}`" for name in list(users)[:5]) or "this model"
    return ValueError(f"{lack} {used} as used in {where}. Write that step with other ops{other}.")
