"""Random changes to a batch of uint8 images `(batch, height, width, channels)`."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage


def crop(images: np.ndarray, size: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    views = np.lib.stride_tricks.sliding_window_view(images, (*size, images.shape[3]), (1, 2, 3))
    rows, columns = (rng.integers(places, size=len(images)) for places in views.shape[1:3])
    return views[np.arange(len(images)), rows, columns, 0]


def _shift(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    size = images.shape[1:3]
    reach = [(max(side // 10, 1),) * 2 for side in size]
    return crop(np.pad(images, [(0, 0), *reach, (0, 0)], "edge"), size, rng)


def _flip(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.where(rng.random((len(images), 1, 1, 1)) < 0.5, images[:, :, ::-1], images)


def _warp(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    centre = (np.array(images.shape[1:3]) - 1) / 2
    warped = np.empty(images.shape, "float32")
    for image, output in zip(images, warped, strict=True):
        angle = np.radians(rng.uniform(-12, 12))
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        matrix = turn / rng.uniform(0.9, 1.1, 2)
        offset = centre - matrix @ centre
        for k in range(images.shape[3]):
            ndimage.affine_transform(
                image[..., k], matrix, offset, output=output[..., k], order=1, mode="nearest"
            )
    return np.rint(warped).astype("uint8")


def _light(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    each = (len(images), 1, 1, 1)
    mean = images.mean(axis=(1, 2, 3), keepdims=True)
    changed = (images - mean) * rng.uniform(0.5, 1.5, each) + mean + rng.uniform(-32, 32, each)
    return np.rint(changed.clip(0, 255)).astype("uint8")


def _cutout(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    rows, columns = (
        np.abs(np.arange(side) - rng.uniform(0, side, (len(images), 1))) < side / 6
        for side in images.shape[1:3]
    )
    mean = images.mean(axis=(1, 2), keepdims=True).astype("uint8")
    return np.where(rows[:, :, None, None] & columns[:, None, :, None], mean, images)


AUGMENTATIONS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "shift": _shift,
    "flip": _flip,
    "warp": _warp,
    "light": _light,
    "cutout": _cutout,
}
