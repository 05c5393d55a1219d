"""From chosen rows of a source to pixels of one shape."""

import warnings
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np

from keras_capsules.data import _images
from keras_capsules.data._source import Part, Source
from keras_capsules.data._split import Split
from keras_capsules.data._store import store

_LARGEST_INFERRED_SIDE = 128
_MOST_LISTED = 200

Selection: TypeAlias = Mapping[str, tuple[Part, np.ndarray]]
"""For each split, the part it comes from and its ascending indices there."""


def infer_shape(
    selection: Selection, size: tuple[int, ...] | None, channels: int | None
) -> tuple[int, ...]:
    """Arrays keep their shape. Files get their median size, and colour if any has colour."""
    if size and channels:
        return (*size, channels)
    images = selection["train"][0].images
    if isinstance(images, np.ndarray):
        return (*(size or images.shape[1:3]), channels or images.shape[3])
    shapes = []
    for _, file in images(selection["train"][1]):
        try:
            shapes.append(_images.image_shape(file))
        except _images.UnreadableImageError:
            continue  # `decode` reports it
    found = np.array(shapes or [(1, 1, 1)])
    median = np.median(found[:, :2], axis=0)
    scaled = np.maximum(np.rint(median * min(_LARGEST_INFERRED_SIDE / median.max(), 1)), 1)
    return (*(size or scaled.astype(int).tolist()), channels or int(found[:, 2].max()))


def decode(
    source: Source, selection: Selection, shape: tuple[int, ...], skip_unreadable: bool
) -> dict[str, Split]:
    problems: list[str] = []

    def rows(part: Part, indices: np.ndarray, kept: list[int]) -> Iterator[np.ndarray]:
        if isinstance(part.images, np.ndarray):
            kept.extend(indices)
            yield from (_images.fit_array(part.images[index], shape) for index in indices)
            return
        for index, (name, file) in zip(indices, part.images(indices), strict=True):
            try:
                yield _images.read_image(file, shape)
                kept.append(index)
            except _images.UnreadableImageError as error:
                problems.append(f"  {name}: {error.reason}")

    splits = {}
    for name, (part, indices) in selection.items():
        if isinstance(part.images, np.ndarray) and (source.crop or part.images.shape[1:] == shape):
            images = part.images[indices]
            if source.crop and name != "train":
                start = (images.shape[1] - source.crop) // 2
                images = images[:, start : start + source.crop, start : start + source.crop]
            splits[name] = Split(images, part.labels[indices], source)
        else:
            kept: list[int] = []
            stored = store(rows(part, indices, kept), len(indices), shape)
            splits[name] = Split(stored, part.labels[kept], source)

    if problems:
        more = [f"  and {len(problems) - _MOST_LISTED} more"] * (len(problems) > _MOST_LISTED)
        listed = "\n".join(problems[:_MOST_LISTED] + more)
        if not skip_unreadable:
            raise ValueError(
                f"{len(problems)} image(s) cannot be read:\n{listed}\nMend or remove them, or "
                "pass --skip-unreadable (in Python, skip_unreadable=True)."
            )
        warnings.warn(f"Skipped {len(problems)} unreadable image(s):\n{listed}", stacklevel=3)
    for name, split in splits.items():
        if not len(split):
            raise ValueError(f"No readable image is left for the {name} split. Add more images.")
    return splits
