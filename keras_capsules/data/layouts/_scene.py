"""A hyperspectral scene: a cube of bands, and a map with a label for each pixel."""

import contextlib
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_capsules import _checks
from keras_capsules.data import _paths
from keras_capsules.data._contract import Contents, Layout, Options, Part
from keras_capsules.data._names import listing, option
from keras_capsules.data._store import LazyArray
from keras_capsules.data._values import value_range
from keras_capsules.data.layouts._arrays import check_size, naming_damage

_FILES = r"\.(mat|npy|tiff?)$"
_DEFAULT_PATCH_SIZE, _MAX_FILES = 9, 8


class Patches(LazyArray):
    """The patches around some pixels, cut when they are read. The scene's edges are mirrors.

    `pixels` is `(2, count)`, their rows and their columns. The class also provides `Overlaps`.
    """

    def __init__(self, cube: np.ndarray, pixels: np.ndarray, side: int) -> None:
        if side > min(sides := cube.shape[:2]):
            raise ValueError(f"The scene has {sides} pixels, too few for patches of {side}.")
        self._cube, self._pixels = cube, pixels
        self._padded = [np.pad(np.arange(size), side // 2, "reflect") for size in sides]
        self.shape, self.dtype = (pixels.shape[1], side, side, cube.shape[2]), np.dtype("float32")

    def _read(self, rows: np.ndarray) -> np.ndarray:
        windows = self._pixels[:, rows, None] + np.arange(self.shape[1])
        down, across = self._padded[0][windows[0]], self._padded[1][windows[1]]
        return self._cube[down[:, :, None], across[:, None]].astype("float32", copy=False)

    @property
    def names(self) -> list[str]:
        return [f"row {row} column {column}" for row, column in self._pixels.T.tolist()]

    @property
    def orders(self) -> list[np.ndarray]:
        """The pixels' ranks down, across, and along the two diagonals."""
        row, column = self._pixels
        directions = ((column, row), (row, column), (row, row + column), (row, row - column))
        return [np.argsort(np.lexsort(keys)) for keys in directions]

    @property
    def tiles(self) -> np.ndarray:
        row, column = self._pixels // (2 * self.shape[1] - 1)
        return np.asarray(row * self._cube.shape[1] + column)

    def near(self, chosen: np.ndarray) -> np.ndarray:
        from scipy import ndimage

        marked = np.zeros(self._cube.shape[:2], bool)
        marked[*self._pixels[:, chosen]] = True
        reached = ndimage.maximum_filter(marked, 2 * self.shape[1] - 1, mode="constant")
        return np.asarray(reached[*self._pixels])


class _StoredArray(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]

    def load(self) -> np.ndarray:
        import tifffile
        from scipy.io import loadmat

        check_size(self.file, 4 * math.prod(self.shape))
        with naming_damage(self.file, "an array", Exception):
            if (suffix := self.file.suffix.lower()) == ".mat":
                return np.asarray(loadmat(self.file, variable_names=[self.name])[self.name])
            return np.asarray((np.load if suffix == ".npy" else tifffile.imread)(self.file))

    def load_cube(self, bands_last: bool) -> np.ndarray:
        value_range(values := self.load(), self.name)  # which refuses NaN
        return np.ascontiguousarray(values if bands_last else np.moveaxis(values, 0, -1))


def _arrays_in(file: Path) -> list[_StoredArray]:
    """List a file's arrays from its header alone."""
    import tifffile
    from scipy.io import whosmat

    with naming_damage(file, "an array", Exception):
        if file.suffix.lower() == ".npy":
            return [_StoredArray(file, file.stem, np.load(file, "r").shape)]
        if file.suffix.lower() == ".mat":
            return [_StoredArray(file, name, shape) for name, shape, _ in whosmat(file)]
        with tifffile.TiffFile(file) as tiff:
            return [_StoredArray(file, file.stem, tiff.series[0].shape)]


def read_scene(file: Path, bands: int) -> np.ndarray:
    """Return the one cube of so many bands that a file holds."""
    arrays = _arrays_in(file) if _paths.matching_files(file, _FILES) == [file] else []
    cubes = [x for x in arrays if len(x.shape) == 3 and bands in x.shape[::2]]
    if len(cubes) != 1:
        raise ValueError(
            f"The model classifies the pixels of a scene with {bands} bands, but {file} holds "
            f"{listing([x.shape for x in arrays]) or 'no array'}. Name a .mat, .npy or TIFF "
            "file with one such cube."
        )
    return cubes[0].load_cube(bands_last=cubes[0].shape[2] == bands)


def _cubes_with_maps(path: Path, options: Options) -> list[tuple[_StoredArray, _StoredArray]]:
    """Return each cube with each map of its size."""
    arrays = [x for file in _paths.data_files(path, _FILES)[:_MAX_FILES] for x in _arrays_in(file)]
    maps = [x for x in arrays if len(x.shape) == 2 and options.label_column in (None, x.name)]
    cubes = [x for x in arrays if len(x.shape) == 3]
    return [(x, y) for x in cubes for y in maps if y.shape in (x.shape[:2], x.shape[1:])]


class Scene(Layout):
    name = "scene"
    options = ("patch_size", "label_column")

    def claims(self, path: Path, options: Options) -> bool:
        if options.patch_size is not None:
            return path.exists()
        are_few = len(_paths.data_files(path, _FILES)) <= _MAX_FILES
        if are_few and _paths.holds_data_files(path, _FILES):
            with contextlib.suppress(ValueError):
                # Rows of 0 and 1 are the labels of ordinary samples.
                return any(labels.load().max() > 1 for _, labels in _cubes_with_maps(path, options))
        return False

    def read(self, path: Path, options: Options) -> Contents:
        side = _DEFAULT_PATCH_SIZE if options.patch_size is None else options.patch_size
        if _checks.integer("patch_size", side) % 2 == 0 or options.image_size:
            raise ValueError(
                f"A scene's patches get their size from {option('patch_size')} alone. It must be "
                f"odd, so that a pixel lies in the middle. Received: {side}"
            )
        if len(pairs := _cubes_with_maps(path, options)) != 1:
            held = listing([f"{cube.name} with {labels.name}" for cube, labels in pairs]) or "none"
            raise ValueError(
                f"A scene is one cube of bands and one map of labels of the same height and width, "
                f"as .mat, .npy or TIFF, but {path} holds {held}. Give a folder with just those "
                f"two, or name the map with {option('label_column')}."
            )
        ((cube, label_map),) = pairs
        labels = label_map.load()
        if not ((labels >= 0) & (labels == np.rint(labels))).all() or not labels.any():
            raise ValueError(
                f"{label_map.name} must hold whole numbers from 1, and 0 for unlabelled pixels."
            )
        pixels = np.array(np.nonzero(labels))
        patches = Patches(cube.load_cube(cube.shape[:2] == labels.shape), pixels, int(side))
        note = (
            f"The scene {cube.name} has the labels {label_map.name}. Each split is made of areas "
            "of it, and no pixel lies in patches of two splits."
        )
        part = Part(patches, labels[*pixels].astype("int64"))
        # A shift would move another pixel into the middle.
        return Contents({"train": part}, notes=[note], sample_kind="image", augment=("mirror",))
