"""Convert a served model to the bytes of a TFLite file, and open those as a function."""

import contextlib
import io
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from keras_capsules._backend import quantizing_to_int8, tensorflow
from keras_capsules.export._request import Exported, unsupported_ops_error
from keras_capsules.export._saved_model import save_signature
from keras_capsules.export._serving import MEDIAPIPE_OUTPUTS, Outputs, ServedClassifier
from keras_capsules.export._tflite_metadata import with_metadata

_INTEGER_OPS = {"CONV_2D", "DEPTHWISE_CONV_2D"}


def open_tflite(content: bytes) -> tuple[Callable[..., Outputs], dict[str, tuple[int, ...]]]:
    """Return a function of named inputs, and their shapes. It takes and gives int8 as floats."""
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(model_content=content).get_signature_runner()
    takes, gives = runner.get_input_details(), runner.get_output_details()
    takes_one = all(x["shape_signature"][0] == 1 for x in takes.values())

    def encoded(name: str, x: np.ndarray) -> np.ndarray:
        scale, zero = takes[name]["quantization"]
        return np.clip(np.rint(x / scale + zero), -128, 127).astype("int8") if scale else x

    def decoded(name: str, x: np.ndarray) -> np.ndarray:
        scale, zero = gives[name]["quantization"]
        return (x.astype("float32") - zero) * scale if scale else x

    def run(**inputs: np.ndarray) -> Outputs:
        if takes_one and len(first := next(iter(inputs.values()))) > 1:
            each = [run(**{k: x[[row]] for k, x in inputs.items()}) for row in range(len(first))]
            return {name: np.concatenate([x[name] for x in each]) for name in each[0]}
        try:
            outputs = runner(**{name: encoded(name, x) for name, x in inputs.items()})
        except RuntimeError as error:  # the converter may have fixed the size of a batch
            raise RuntimeError(
                f"The TFLite file does not run ({error}). Export a SavedModel or an ONNX file."
            ) from None
        return {name: decoded(name, x) for name, x in outputs.items()}

    return run, {name: tuple(x["shape"][1:].tolist()) for name, x in takes.items()}


def convert_to_tflite(served: Exported, quantization: str | None, calibration: Outputs) -> bytes:
    """Return the file's bytes. `calibration` holds an array for each input."""
    content = _convert(served, quantization, calibration)
    if not isinstance(served, ServedClassifier):
        return with_metadata(content, None)
    order = MEDIAPIPE_OUTPUTS if served.input_form == "mediapipe" else ()
    return with_metadata(content, served.task, order)


def _convert(served: Exported, quantization: str | None, calibration: Outputs) -> bytes:
    tf, all_integer = tensorflow(), quantization == "integer"

    def samples() -> Iterator[Outputs]:
        for rows in zip(*calibration.values(), strict=True):
            yield {name: row[None] for name, row in zip(calibration, rows, strict=True)}

    with tempfile.TemporaryDirectory() as folder, _quiet(), _naming_unsupported_ops(served):
        with quantizing_to_int8(all_integer):
            save_signature(served, Path(folder))
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        if quantization is not None:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if quantization == "float16":
            converter.target_spec.supported_types = [tf.float16]
        if all_integer:
            converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
            converter.inference_input_type = converter.inference_output_type = tf.int8
        if all_integer or quantization == "int8":
            converter.representative_dataset = samples
        if quantization != "int8":
            return (
                _check_all_integer(converter.convert())
                if all_integer
                else bytes(converter.convert())
            )

        from ai_edge_litert.schema_py_generated import BuiltinOperator

        # The debugger is TensorFlow's only public way to keep chosen ops in float.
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


def _check_all_integer(content: bytes) -> bytes:
    """Refuse any op that the converter has silently kept in floats."""
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(content)
    names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    floating = {
        names[model.operatorCodes[op.opcodeIndex].builtinCode]
        for graph in model.subgraphs
        for op in graph.operators
        if any(graph.tensors[k].type == schema.TensorType.FLOAT32 for k in op.outputs)
    }
    if floating:
        raise ValueError(
            f"TFLite has no int8 form of {', '.join(sorted(floating - {'DEQUANTIZE'}))}. "
            'The "integer" form is for vector capsules with one routed layer and dynamic routing, '
            'and for plain CNNs. Use "int8" or "dynamic".'
        )
    return bytes(content)


@contextlib.contextmanager
def _naming_unsupported_ops(served: Exported) -> Iterator[None]:
    """Name the unsupported ops, which the converter's error buries in pages of its own code."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ != "ConverterError":
            raise
        listed = re.findall(r"^(?:TF Select|Custom) ops: (.+)", str(error), re.M)
        ops = (
            ", ".join(listed).split(", ") if listed else re.findall(r'"(\w+):", "', str(error))[:1]
        )
        raise unsupported_ops_error(
            served, "TFLite has no builtin form of", ops or ["a step"]
        ) from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide the converter's remarks on its own internals."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield
