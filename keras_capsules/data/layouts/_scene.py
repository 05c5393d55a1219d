"""A hyperspectral scene: a cube of bands, and a map with a label for each pixel."""

import contextlib
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_capsules import _checks
from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import listing, option
from keras_capsules.data._store import LazyArray
from keras_capsules.data._values import span_of
from keras_capsules.data.layouts import _opening

_FILES = r"\.(mat|npy|tiff?)$"
_USUAL_PATCH, _MOST_FILES = 9, 8


class Patches(LazyArray):
    """The patches around some pixels, cut when they are read. The scene's edges are mirrors."""

    def __init__(self, cube: np.ndarray, pixels: np.ndarray, side: int) -> None:
        """`pixels` is `(2, count)`, their rows and their columns."""
        if side > min(cube.shape[:2]):
            raise ValueError(
                f"The scene has {cube.shape[:2]} pixels, too few for patches of {side}."
            )
        self._cube, self._pixels = cube, pixels
        self._places = [np.pad(np.arange(size), side // 2, "reflect") for size in cube.shape[:2]]
        self.shape, self.dtype = (pixels.shape[1], side, side, cube.shape[2]), np.dtype("float32")

    def _read(self, rows: np.ndarray) -> np.ndarray:
        steps = np.arange(self.shape[1])
        down, across = (
            x[at[rows, None] + steps] for x, at in zip(self._places, self._pixels, strict=True)
        )
        return self._cube[down[:, :, None], across[:, None]].astype("float32", copy=False)

    @property
    def names(self) -> list[str]:
        return [f"row {row} column {column}" for row, column in self._pixels.T.tolist()]

    @property
    def orders(self) -> list[np.ndarray]:
        """Down, across, and along the two diagonals."""
        row, column = self._pixels
        ways = ((column, row), (row, column), (row, row + column), (row, row - column))
        return [np.argsort(np.lexsort(keys)) for keys in ways]

    @property
    def tiles(self) -> np.ndarray:
        row, column = self._pixels // (2 * self.shape[1] - 1)
        return np.asarray(row * self._cube.shape[1] + column)

    def near(self, chosen: np.ndarray) -> np.ndarray:
        from scipy import ndimage

        marked = np.zeros(self._cube.shape[:2], bool)
        marked[*self._pixels[:, chosen]] = True
        return np.asarray(
            ndimage.maximum_filter(marked, 2 * self.shape[1] - 1, mode="constant")[*self._pixels]
        )


class _Array(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]

    def load(self) -> np.ndarray:
        import scipy.io
        import tifffile

        _opening.require_room(self.file, 4 * math.prod(self.shape))
        with _opening.reading(self.file, "an array", Exception):
            if (suffix := self.file.suffix.lower()) == ".mat":
                return np.asarray(
                    scipy.io.loadmat(self.file, variable_names=[self.name])[self.name]
                )
            return np.asarray(
                np.load(self.file) if suffix == ".npy" else tifffile.imread(self.file)
            )


def _arrays_in(file: Path) -> list[_Array]:
    """Only the file's header is read."""
    import scipy.io
    import tifffile

    with _opening.reading(file, "an array", Exception):
        if file.suffix.lower() == ".npy":
            return [_Array(file, file.stem, np.load(file, "r").shape)]
        if file.suffix.lower() == ".mat":
            return [_Array(file, name, shape) for name, shape, _ in scipy.io.whosmat(file)]
        with tifffile.TiffFile(file) as tiff:
            return [_Array(file, file.stem, tiff.series[0].shape)]


def _bands_last(cube: _Array, is_last: bool) -> np.ndarray:
    span_of(values := cube.load(), cube.name)  # which refuses NaN
    return np.ascontiguousarray(values if is_last else np.moveaxis(values, 0, -1))


def read_scene(file: Path, bands: int) -> np.ndarray:
    """Return the one cube of so many bands that a file holds."""
    arrays = _arrays_in(file) if _opening.named(file, _FILES) == [file] else []
    cubes = [x for x in arrays if len(x.shape) == 3 and bands in x.shape[::2]]
    if len(cubes) != 1:
        raise ValueError(
            f"The model classifies the pixels of a scene with {bands} bands, but {file} holds "
            f"{listing([x.shape for x in arrays]) or 'no array'}. Name a .mat, .npy or TIFF "
            "file with one such cube."
        )
    return _bands_last(cubes[0], cubes[0].shape[2] == bands)


def _pairs(path: Path, options: Options) -> list[tuple[_Array, _Array]]:
    """Return each cube with each map of its size."""
    files = _opening.data_files(path, _FILES)
    arrays = [x for file in files[:_MOST_FILES] for x in _arrays_in(file)]
    maps = [x for x in arrays if len(x.shape) == 2 and options.label_column in (None, x.name)]
    cubes = [x for x in arrays if len(x.shape) == 3]
    return [
        (cube, x) for cube in cubes for x in maps if x.shape in (cube.shape[:2], cube.shape[1:])
    ]


class Scene(Layout):
    name = "scene"
    options = ("patch_size", "label_column")

    def claims(self, path: Path, options: Options) -> bool:
        if options.patch_size is not None:
            return path.exists()
        with contextlib.suppress(ValueError):
            if (
                _opening.holds(path, _FILES)
                and len(_opening.data_files(path, _FILES)) <= _MOST_FILES
            ):
                # Rows of 0 and 1 are the labels of ordinary samples.
                return any(labels.load().max() > 1 for _, labels in _pairs(path, options))
        return False

    def read(self, path: Path, options: Options) -> Contents:
        side = _checks.integer(
            "patch_size", _USUAL_PATCH if options.patch_size is None else options.patch_size
        )
        if side % 2 == 0 or options.image_size:
            raise ValueError(
                f"A scene's patches get their size from {option('patch_size')} alone. It must be "
                f"odd, so that a pixel lies in the middle. Received: {side}"
            )
        if len(pairs := _pairs(path, options)) != 1:
            held = listing([f"{cube.name} with {labels.name}" for cube, labels in pairs]) or "none"
            raise ValueError(
                f"A scene is one cube of bands and one map of labels of the same height and width, "
                f"as .mat, .npy or TIFF, but {path} holds {held}. Give a folder with just those "
                f"two, or name the map with {option('label_column')}."
            )
        ((cube, named),) = pairs
        labels = named.load()
        if not ((labels >= 0) & (labels == np.rint(labels))).all() or not labels.any():
            raise ValueError(
                f"{named.name} must hold whole numbers from 1, and 0 for unlabelled pixels."
            )
        pixels = np.array(np.nonzero(labels))
        patches = Patches(_bands_last(cube, cube.shape[:2] == labels.shape), pixels, side)
        note = (
            f"The scene {cube.name} has the labels {named.name}. Each split is made of areas of "
            "it, and no pixel lies in patches of two splits."
        )
        # A shift would move another pixel into the middle.
        part = Part(patches, labels[*pixels].astype("int64"))
        return Contents({"train": part}, notes=[note], sample_kind="image", augment=("mirror",))
