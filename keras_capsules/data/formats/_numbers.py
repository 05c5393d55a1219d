"""Files of plain numbers: `.npy`, `.mat`, `.wav` and text."""

import math
import re
from pathlib import Path

import numpy as np

from keras_capsules.data import _values
from keras_capsules.data._values import value_range
from keras_capsules.data.formats._scan import Scan, unclear_kind, valid_spacing
from keras_capsules.data.tables import _value_rows

TEXT_SUFFIXES = (".txt", ".csv", ".tsv")

_RATE = re.compile("fs|sr|s?rate|sfreq|sampl(e|ing)_?(rate|freq(uency)?)", re.I)
_TIME = re.compile(r"t|time\w*", re.I)


def _as_scan(array: np.ndarray, kind: str, spacing: tuple[float, ...] = ()) -> Scan:
    shape = _values.with_channels(array.shape, kind, "it")
    if array.dtype.kind == "c":  # the real parts, and then the imaginary ones
        array = np.concatenate([array.real.reshape(shape), array.imag.reshape(shape)], axis=-1)
        shape = array.shape
    spacing = spacing if kind == "signal" else ()
    deep = array.dtype != np.uint8
    return Scan(shape, deep, lambda: np.array(array).reshape(shape), array.itemsize, spacing)


def _kind_of(array: np.ndarray, name: str) -> str:
    values = value_range(array.real, "it")
    with unclear_kind():
        return "signal" if array.ndim == 1 else _values.kind_of_array(array.shape, values, name)


def open_npy(name: str, kind: str | None) -> Scan:
    array = np.lib.format.open_memmap(name, "r")
    if array.size > (unread := Scan(array.shape, True, array.copy, array.itemsize)).max_values:
        return unread  # which the caller refuses
    return _as_scan(array, kind or _kind_of(array, name))


def open_wav(name: str) -> Scan:
    """Open a sound, whose values run from -1 to 1 whatever its number of bits."""
    from scipy.io import wavfile

    rate, stored = wavfile.read(name)
    x = stored.astype("float32")
    if stored.dtype.kind != "f":
        x = x / 2 ** (8 * stored.itemsize - 1) - (stored.dtype.kind == "u")
    return _as_scan(x, "signal", valid_spacing(1 / rate))._replace(is_sound=True)


def open_text(name: str, kind: str | None) -> Scan:
    values, step = _value_rows.read_recording(Path(name), as_signal=kind in (None, "signal"))
    return _as_scan(values, kind or "signal", valid_spacing(step))


def _holds_more(nested: np.ndarray, count: int) -> bool:
    """Return whether a struct or cell holds an array of more than `count` values."""
    fields = [nested[name] for name in nested.dtype.names] if nested.dtype.names else [nested]
    inner = [np.asarray(x) for field in fields for x in np.ravel(field)]
    return any(_holds_more(x, count) if x.dtype.kind in "OV" else x.size > count for x in inner)


def open_mat(name: str, kind: str | None) -> Scan:
    """Open a file's largest array, or its longest vectors as the channels of a signal."""
    import scipy.io

    try:
        size = sum(math.prod(shape) for _, shape, _ in scipy.io.whosmat(name))
    except NotImplementedError:
        raise ValueError("it is in MATLAB's format 7.3; save it with -v7") from None
    if size > (unread := Scan((size, 1), True, lambda: np.empty(0), 8)).max_values:
        return unread
    content = {k: np.asarray(v) for k, v in scipy.io.loadmat(name, squeeze_me=True).items()}
    numbers = {k: v for k, v in content.items() if v.dtype.kind in "biufc" and v.size}
    step = next((1 / float(v) for k, v in numbers.items() if _RATE.fullmatch(k) and not v.ndim), 0)
    for key in [k for k, v in numbers.items() if _TIME.fullmatch(k) and v.ndim == 1]:
        step = _value_rows.even_step(numbers.pop(key)) or step
    longest = max((array.size for array in numbers.values()), default=0)
    largest = {key: numbers[key] for key in sorted(numbers) if numbers[key].size == longest}
    if longest < 2:
        raise ValueError("it holds no array of numbers outside structs and cells")
    for key, value in content.items():
        if value.dtype.kind in "OV" and _holds_more(value, longest):
            raise ValueError(f"its largest array is within the struct or cell {key}; save it apart")
    if all(array.ndim == 1 for array in largest.values()):
        return _as_scan(np.stack(list(largest.values()), 1), "signal", valid_spacing(step))
    if len(largest) > 1:
        raise ValueError(f"it holds {' and '.join(largest)}, and each could be the sample")
    (array,) = largest.values()
    if array.ndim == 2 and kind in (None, "signal") and max(array.shape) > 4 * min(array.shape):
        array, kind = array if len(array) == max(array.shape) else array.T, "signal"
    return _as_scan(array, kind or _kind_of(array, name), valid_spacing(step))
