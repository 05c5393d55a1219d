"""Name a TFLite file's tensors, and add the standard metadata that apps and MediaPipe read.

The metadata is a FlatBuffer in TensorFlow Lite's `metadata_schema.fbs`. Here a table is a dict from
the position of each field in that schema to its value. The labels follow the model, as a zip file.
"""

import io
import zipfile
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from keras_capsules.export._image_input import takes_photos
from keras_capsules.task import Task

Table: TypeAlias = dict[int, Any]

_LABELS, _FAMILIARITY_LABEL = "labels.txt", "familiarity.txt"
_PER_CLASS = ("predicted", "scores", "probabilities", "angles", "angle_certainty")
# Values of the schema's enums and unions.
_FEATURE_CONTENT, _IMAGE_CONTENT, _RGB, _GREY, _NORMALIZATION, _AXIS_LABELS = 1, 2, 1, 2, 1, 2


def with_metadata(content: bytes, task: Task | None, output_order: Sequence[str] = ()) -> bytes:
    """Return the file with named tensors and metadata. Only a classifier has a `task`."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(content)
    (signature,) = model.signatureDefs
    graph = model.subgraphs[signature.subgraphIndex]
    for entry in (*signature.outputs, *signature.inputs):
        graph.tensors[entry.tensorIndex].name = entry.name
    if output_order:
        indices = {entry.name.decode(): entry.tensorIndex for entry in signature.outputs}
        graph.outputs = [indices[name] for name in output_order if name in indices]
    inputs = [_input_table(graph.tensors[index], task) for index in graph.inputs]
    outputs = [_output_table(graph.tensors[index], task) for index in graph.outputs]
    metadata = _flatbuffer({0: "keras-capsules model", 3: [{2: inputs, 3: outputs}], 7: "1.0.0"})

    buffer, entry = schema.BufferT(), schema.MetadataT()
    buffer.data = np.frombuffer(metadata, "uint8")
    entry.name, entry.buffer = "TFLITE_METADATA", len(model.buffers)
    model.buffers.append(buffer)
    model.metadata = [*(model.metadata or ()), entry]
    builder = flatbuffers.Builder(len(content))
    builder.Finish(model.Pack(builder), b"TFL3")
    file = io.BytesIO(builder.Output())
    if task:
        with zipfile.ZipFile(file, "a") as archive:
            labels = "".join(" ".join(name.splitlines()) + "\n" for name in task.class_names)
            archive.writestr(zipfile.ZipInfo(_LABELS), labels.encode(errors="backslashreplace"))
            archive.writestr(zipfile.ZipInfo(_FAMILIARITY_LABEL), "familiarity\n")
    return file.getvalue()


def _input_table(tensor: Any, task: Task | None) -> Table:
    if not (task and takes_photos(task)):
        return {0: tensor.name.decode(), 3: {0: _FEATURE_CONTENT, 1: {}}}
    from ai_edge_litert.schema_py_generated import TensorType

    # An app computes (pixel - mean) / deviation.
    low, high = (0, 255) if tensor.type == TensorType.UINT8 else task.pixel_range
    deviation = 255 / (high - low)
    normalization = {
        0: np.array([-low * deviation], "float32"),
        1: np.array([deviation], "float32"),
    }
    return {
        0: tensor.name.decode(),
        3: {0: _IMAGE_CONTENT, 1: {0: _RGB if tensor.shape[-1] == 3 else _GREY}},
        4: [{0: _NORMALIZATION, 1: normalization}],
        5: {0: np.array([high], "float32"), 1: np.array([low], "float32")},
    }


def _output_table(tensor: Any, task: Task | None) -> Table:
    name = tensor.name.decode()
    table: Table = {0: name, 3: {0: _FEATURE_CONTENT, 1: {}}}
    if task and len(tensor.shape) == 2 and name in (*_PER_CLASS, "familiarity"):
        table[6] = [{0: _LABELS if name in _PER_CLASS else _FAMILIARITY_LABEL, 2: _AXIS_LABELS}]
    return table


def _flatbuffer(root: Table) -> bytes:
    """Serialise tables whose fields are bytes-sized integers, strings, arrays, tables or lists."""
    import flatbuffers

    builder = flatbuffers.Builder()

    def write(value: Any) -> int:
        if isinstance(value, str):
            return int(builder.CreateString(value))
        if isinstance(value, np.ndarray):
            return int(builder.CreateNumpyVector(value))
        if isinstance(value, list):
            items = [write(item) for item in value]
            builder.StartVector(4, len(items), 4)
            for item in reversed(items):
                builder.PrependUOffsetTRelative(item)
            return int(builder.EndVector())
        offsets = {slot: write(x) for slot, x in value.items() if not isinstance(x, int)}
        builder.StartObject(max(value, default=-1) + 1)
        for slot, field in value.items():
            if slot in offsets:
                builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
            else:
                builder.PrependUint8Slot(slot, field, 0)
        return int(builder.EndObject())

    builder.Finish(write(root), b"M001")
    return bytes(builder.Output())
