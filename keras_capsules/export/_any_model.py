"""Any Keras model as a function of named tensors, which an example of its input describes."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_capsules import _compat
from keras_capsules._backend import Tensor, exporting, shapes_match, tensorflow
from keras_capsules.export._portable import in_float32, is_mixed, portable_recurrence
from keras_capsules.export._serving import TOLERANCE, Outputs, difference_from_model, true_float32

_SCORE_TOLERANCE = (
    0.05  # of an output's largest value: what a quantised file's typical sample may be off by
)
_MAX_BATCH_SIZE = 32


class ServedModel:
    """The counterpart of `ServedClassifier`, for a model that need not be a classifier.

    Attributes:
        example: An array for each input, by name.
    """

    description = None

    def __init__(self, model: keras.Model, example: Any, *, unrolled: bool = False) -> None:
        """`unrolled` spells out each step of a recurrent layer, for the example's own length."""
        layers = _compat.all_layers(model)
        self._is_unrolled = unrolled and any(isinstance(x, keras.layers.RNN) for x in layers)
        self._structure, arrays = _inputs_of(model, example)
        self.example = {x.name: a for x, a in zip(self._inputs, arrays, strict=True)}
        self.network, self._output_names = model, _names_of_outputs(model)
        self._as_keras(self.example)  # which builds it, or says why the example does not fit
        shapes = [
            (a if self._is_unrolled else x).shape for x, a in zip(self._inputs, arrays, strict=True)
        ]
        self.specs = [
            tensorflow().TensorSpec((None, *shape[1:]), x.dtype, x.name)
            for x, shape in zip(self._inputs, shapes, strict=True)
        ]

    @property
    def _inputs(self) -> list[keras.KerasTensor]:
        return list(keras.tree.flatten(self._structure))

    @property
    def remark(self) -> str:
        shapes = ", ".join(f"{spec.name} {tuple(spec.shape[1:])}" for spec in self.specs)
        return f" Its recurrent layers take only these sizes: {shapes}." * self._is_unrolled

    def __call__(self, *tensors: Tensor) -> dict[str, Tensor]:
        with (
            exporting(),
            in_float32(self.network),
            portable_recurrence(self.network, self._is_unrolled),
        ):
            return self._named(tensors)

    def _named(self, tensors: tuple[Tensor, ...]) -> dict[str, Tensor]:
        outputs = self.network(
            keras.tree.pack_sequence_as(self._structure, tensors), training=False
        )
        paths, values = zip(*keras.tree.flatten_with_path(outputs), strict=True)
        names = self._output_names or [_name_for(path, "output") for path in paths]
        return dict(zip(names, values, strict=True))

    def _as_keras(self, batch: Outputs) -> Outputs:
        tensors = tuple(map(keras.ops.convert_to_tensor, batch.values()))
        with exporting(False):
            outputs = self._named(tensors)
        return {name: keras.ops.convert_to_numpy(value) for name, value in outputs.items()}

    def difference(self, run: Callable[..., Mapping[str, Tensor]], *, exact: bool = True) -> float:
        """Return the largest difference from Keras on two batch sizes. Raise if it is too large."""
        count, largest = len(next(iter(self.example.values()))), 0.0
        for rows in (np.arange(min(max(count, 2), _MAX_BATCH_SIZE)) % count, np.array([count - 1])):
            batch = {name: array[rows] for name, array in self.example.items()}
            with true_float32(), in_float32(self.network):
                exported, expected = run(**batch), self._as_keras(batch)
            native = self._as_keras(batch) if is_mixed(self.network) else expected
            for name, wanted in expected.items():
                actual = np.asarray(exported[name])
                _check_output(name, actual, wanted, exact, len(rows) > 1)
                difference_from_model(name, wanted, native[name])
                largest = max(
                    largest, float(np.abs(actual.astype(float) - native[name].astype(float)).max())
                )
        return largest


def _check_output(
    name: str, actual: np.ndarray, wanted: np.ndarray, exact: bool, many: bool
) -> None:
    if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
        raise RuntimeError(
            f"The export's `{name}` is {actual.dtype} of shape {actual.shape}, but Keras's is "
            f"{wanted.dtype} of shape {wanted.shape}, so it was not kept. Export a SavedModel."
        )
    errors = np.atleast_1d(np.abs(actual.astype(float) - wanted))
    scale = max(float(np.abs(wanted.astype(float)).max()), 1)
    if not np.isfinite(errors).all() or (exact and errors.max() > TOLERANCE * scale):
        raise RuntimeError(
            f"The export's `{name}` differs from Keras's by {errors.max():.2g}, so it was not "
            "kept. If it has parts of your own, check that they are deterministic in inference."
        )
    typical = np.median(errors.reshape(len(errors), -1).max(axis=1))
    if many and typical > _SCORE_TOLERANCE * np.abs(wanted.astype(float)).max() > 0 and not exact:
        raise ValueError(
            f"The export was not kept: its `{name}` typically differs from Keras's by "
            f"{typical:.2g}. Use a milder quantization."
        )


def _inputs_of(model: keras.Model, example: Any) -> tuple[Any, list[np.ndarray]]:
    """Return the model's symbolic inputs in their structure, and the example's array for each."""
    if isinstance(model, keras.Sequential) and model.built:
        structure = model.inputs[0]
    elif getattr(model, "inputs", None):
        structure = model.input
    else:  # a subclass, of which only the example tells
        pairs = keras.tree.flatten_with_path(example)
        structure = keras.tree.pack_sequence_as(example, [_input_for(*pair) for pair in pairs])
    inputs = keras.tree.flatten(structure)
    if isinstance(structure, Mapping) and len(structure) == len(inputs):  # Keras goes by the keys
        inputs = [
            keras.KerasTensor(x.shape, x.dtype, name=key) for key, x in sorted(structure.items())
        ]
        structure = {x.name: x for x in inputs}
    names = [x.name for x in inputs]
    by_name = isinstance(example, Mapping) and set(example) == set(names)
    arrays = [example[name] for name in names] if by_name else keras.tree.flatten(example)
    shapes = [tuple(getattr(array, "shape", ())) for array in arrays]
    if (
        (isinstance(example, Mapping) and not by_name)
        or len(arrays) != len(inputs)
        or not all(
            map(shapes_match, (x.shape[1:] for x in inputs), (shape[1:] for shape in shapes))
        )
        or len({shape[:1] for shape in shapes}) != 1
        or shapes[0][:1] in ((), (0,))
    ):
        wanted = ", ".join(f"`{x.name}` {x.shape}" for x in inputs)
        raise ValueError(
            f"`example` must be one batch of the model's input, without labels: an array for each "
            f"of {wanted}, alone, in a list or in a dict. Received shapes: {shapes[:8]}"
        )
    for array, x in zip(arrays, inputs, strict=True):
        if "float" not in x.dtype and not np.array_equal(np.asarray(array).astype(x.dtype), array):
            raise ValueError(
                f"`{x.name}` takes whole numbers of {x.dtype}. Give it those in `example`."
            )
    return structure, [np.asarray(a, x.dtype) for a, x in zip(arrays, inputs, strict=True)]


def _input_for(path: tuple[object, ...], array: np.ndarray) -> keras.KerasTensor:
    array = np.asarray(array)
    dtype = "float32" if array.dtype == np.float64 else array.dtype.name
    return keras.Input(array.shape[1:], dtype=dtype, name=_name_for(path, "input"))


def _name_for(path: tuple[object, ...], prefix: str) -> str:
    """Return a dict's key, or else `prefix` and a number."""
    return "_".join(map(str, path if path and isinstance(path[0], str) else (prefix, *path)))


def _names_of_outputs(model: keras.Model) -> list[str] | None:
    """Return the names of the last layers, or None if the outputs have keys or no layers."""
    outputs = getattr(model, "outputs", None)
    if not outputs or (
        not isinstance(model, keras.Sequential) and isinstance(model.output, Mapping)
    ):
        return None
    names = [getattr(_compat.source_of(x), "name", "output") for x in outputs]
    return [f"{name}_{k}" if names.count(name) > 1 else name for k, name in enumerate(names)]
