"""What the readers of measured values return, and the errors of all readers."""

import contextlib
import importlib
import logging
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple, TypeAlias

import numpy as np

from keras_capsules._files import PathLike

MAX_BYTES = 3 * 2**30  # to decode one file
_WORKING_BYTES = 12  # for each value: three copies in float32, as it is converted and resized

SampleFile: TypeAlias = PathLike | bytes


class Scan(NamedTuple):
    """An open file, whose `values` are decoded only when they are asked for."""

    shape: tuple[int, ...]  # with the channel axis
    deep: bool  # it has more than 8 bits
    values: Callable[[], np.ndarray]
    value_bytes: int  # as they are decoded
    spacing: tuple[float, ...] = ()  # for each side, in seconds or millimetres
    as_pixels: Callable[[np.ndarray], np.ndarray] | None = None  # if it says how it is shown
    patient: str = ""
    series: str = ""
    is_sound: bool = False

    @property
    def max_values(self) -> int:
        return MAX_BYTES // (self.value_bytes + _WORKING_BYTES)


def reorient(scan: Scan, directions: np.ndarray) -> Scan:
    """Return a scan with the axes of an axial DICOM series: up, to the back, and to the left.

    `directions` has a row for each side, in DICOM's coordinates. In an image, the head is on top.
    """
    from scipy.optimize import linear_sum_assignment

    wanted = np.asarray(directions, float)[:, ::-1] * [1 if len(directions) == 3 else -1, 1, 1]
    sides, axes = linear_sum_assignment(-np.abs(wanted))
    order, backwards = np.argsort(axes).tolist(), tuple(sides[wanted[sides, axes] < 0].tolist())
    return scan._replace(
        shape=(*(scan.shape[k] for k in order), scan.shape[-1]),
        values=lambda: np.flip(scan.values(), backwards).transpose(*order, -1),
        spacing=scan.spacing and tuple(scan.spacing[k] for k in order),
    )


class UnreadableImageError(ValueError):
    """A sample's file that cannot be decoded. `reason` leaves out its name."""

    def __init__(self, file: SampleFile, reason: str) -> None:
        super().__init__(f"{'an image' if isinstance(file, bytes) else file}: {reason}")
        self.reason = reason


class UnclearKindError(ValueError):
    """A question about the whole data set, which skipping the file would not answer."""


@contextlib.contextmanager
def silence_libraries() -> Iterator[None]:
    """Hide the libraries' remarks on odd metadata."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def unclear_kind() -> Iterator[None]:
    """Turn an error about the kind of sample into one that no option can skip."""
    try:
        yield
    except ValueError as error:
        raise UnclearKindError(str(error)) from None


def import_medical(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UnclearKindError(
            f"DICOM and NIfTI files need {module}. Install the medical extra: "
            'pip install "keras-capsules[medical]"'
        ) from None


def valid_spacing(*sizes: float) -> tuple[float, ...]:
    """Return the sizes, or none if the file holds 0 or NaN for an unknown spacing."""
    return tuple(map(float, sizes)) if all(0 < size < np.inf for size in sizes) else ()
