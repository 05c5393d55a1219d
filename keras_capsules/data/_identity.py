"""What tells one sample from another, whatever its name and whatever size it is read at.

A *hash* is that of the decoded values, so it finds exact copies. A *sketch* holds an image's
coarsest cosine waves and its mean colour, which saving it again or resizing it hardly changes.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from PIL import Image

from keras_capsules.data._resizing import GREY

_WAVES = 10  # along each side
SKETCH = _WAVES**2 - 1 + 3
_SMALLEST_SIDE, _ENOUGH = 16, 64


class Identity(NamedTuple):
    hash: str
    sketch: np.ndarray  # empty for a sample that has none


UNREAD = Identity("", np.zeros(0, "float32"))


def _hashes(shape: tuple[int, ...], contents: Iterable[Any]) -> list[str]:
    seed = xxhash.xxh3_64_intdigest(str(shape).encode())
    return [xxhash.xxh3_128_hexdigest(content, seed) for content in contents]


def hashes(block: np.ndarray) -> list[str]:
    """Equal values give equal hashes, in whatever type they are stored."""
    if block.dtype == np.uint8:
        return _hashes(block.shape[1:], np.ascontiguousarray(block))
    block = np.ascontiguousarray(block, "<f4")
    with np.errstate(invalid="ignore"):
        small = block.astype("uint8")
    whole = (small == block).reshape(len(block), -1).all(axis=1)
    return _hashes(block.shape[1:], ((small if fits else block)[k] for k, fits in enumerate(whole)))


@functools.lru_cache(maxsize=512)
def _waves(side: int) -> np.ndarray:
    """Each gives the same sum for one picture at any size."""
    waves = np.cos(np.pi * (np.arange(side)[:, None] + 0.5) / side * np.arange(_WAVES)) / side
    return np.asarray(waves * np.where(np.arange(_WAVES), np.sqrt(2), 1), "float32")


@functools.lru_cache(maxsize=512)
def _along_rows(width: int, channels: int) -> np.ndarray:
    grey, colours = (GREY, np.eye(3)) if channels == 3 else (np.ones((1, 1)), np.ones((1, 3)))
    waves = np.kron(_waves(width), grey)
    return np.hstack([waves, np.tile(colours, (width, 1)) / width]).astype("float32")


def sketches(block: np.ndarray) -> np.ndarray:
    """Only grey and RGB images have one, unless they are tiny."""
    if block.ndim != 4 or block.shape[3] not in (1, 3) or min(block.shape[1:3]) < _SMALLEST_SIDE:
        return np.zeros((len(block), 0), "float32")
    count, height, width, channels = block.shape
    rows = block.reshape(count * height, -1).astype("float32") @ _along_rows(width, channels)
    columns = rows.reshape(count, height, -1).transpose(0, 2, 1).reshape(-1, height)
    both = (columns @ _waves(height)).reshape(count, -1)
    return np.hstack([both[:, 1 : _WAVES**2], both[:, _WAVES**2 :: _WAVES]])


def joined(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Beside samples that have a sketch, the others get one of zeros."""
    width = max(block.shape[1] for block in blocks)
    return np.concatenate(
        [x if x.shape[1] == width else np.zeros((len(x), width), "f") for x in blocks]
    )


def of_sample(values: np.ndarray) -> Identity:
    return Identity(hashes(values[None])[0], sketches(values[None])[0])


def of_image(image: Image.Image, scaled: np.ndarray) -> Identity:
    """A large one is sketched from `scaled`, its resized pixels, if they have kept enough."""
    if image.mode not in ("L", "RGB") or max(image.size) <= _ENOUGH:
        return of_sample(np.atleast_3d(np.asarray(image)))
    shape = (image.height, image.width, len(image.mode))
    size = (min(image.width, _ENOUGH), min(image.height, _ENOUGH))
    if scaled.shape[2] < shape[2] or scaled.shape[0] < size[1] or scaled.shape[1] < size[0]:
        small = image.resize(size, Image.Resampling.BILINEAR, reducing_gap=1.0)
        scaled = np.atleast_3d(np.asarray(small))
    return Identity(_hashes(shape, [image.tobytes()])[0], sketches(scaled[None])[0])
