"""What the axes of a stored array mean: signals, images or volumes."""

import math
import warnings
from collections.abc import Sequence

from keras_capsules.data._names import option
from keras_capsules.data._values import Span
from keras_capsules.task import AXES, rank_of, spelled

_COLOURS = 4
_MOST_BANDS = 16
_KIND = option("sample_kind")


def with_channels(shape: Sequence[int], kind: str, name: str) -> tuple[int, ...]:
    """One sample's shape as that kind, with the channel axis that it may lack."""
    if len(shape) - rank_of(kind) not in (-1, 0):
        raise ValueError(
            f"{name} holds samples of shape {tuple(shape)}, but a {kind} is ({AXES[kind]}), with "
            "or without the channels. Reshape them, or state another kind."
        )
    return (*shape, 1)[: rank_of(kind)]


def kind_of_array(shape: tuple[int, ...], span: Span, name: str) -> str:
    """For samples of two or more axes."""
    if len(shape) == 2:
        return _signal_or_image(shape, span, name)
    if len(shape) > 4:
        raise ValueError(
            f"{name} holds samples of shape {shape}. Reshape them to at most ({AXES['volume']})."
        )
    if shape[0] in (1, 3) and shape[-1] > _COLOURS:
        raise ValueError(
            f"{name} seems to hold channels first, {shape} for each sample. Save "
            f"array.transpose{(0, *range(2, len(shape) + 1), 1)} instead, or keep the order by "
            f"stating {_KIND}."
        )
    return "volume" if len(shape) == 4 else image_or_volume(shape, name)


def _signal_or_image(shape: tuple[int, ...], span: Span, name: str) -> str:
    first, second = shape
    if span.can_be_pixels and (second > 1 or span.whole):
        if not span.whole and max(shape) > 8 * min(shape):
            _doubt(name, shape, "grey images, as their values can be pixels", "signal")
        return "image"
    if second > 4 * first:
        raise ValueError(
            f"{name} seems to hold signals with the channels first, {shape} for each. Save "
            f"array.transpose(0, 2, 1) instead, or keep the order by stating {_KIND}."
        )
    if first == second:
        _doubt(name, shape, f"signals, as values from {span} are no pixels", "image")
    return "signal"


def image_or_volume(shape: tuple[int, ...], name: str) -> str:
    if shape[2] <= _COLOURS:
        return "image"
    if shape[0] == shape[1] == shape[2]:
        return "volume"
    if shape[1] == shape[2]:
        raise ValueError(
            f"{name} holds samples of {spelled(shape)}, which may be volumes of {shape[0]} slices "
            f"or images of many bands. Say which with {_KIND}."
        )
    if shape[2] > _MOST_BANDS:
        _doubt(name, shape, f"images of {shape[2]} bands", "volume")
    return "image"


def _doubt(name: str, shape: tuple[int, ...], reading: str, other: str) -> None:
    warnings.warn(
        f"The samples of {spelled(shape)} in {name} are read as {reading}. If they are {other}s, "
        f"or to silence this, state {_KIND}.",
        stacklevel=2,
    )


def unflattened(
    count: int, span: Span, kind: str | None, size: Sequence[int] | None, name: str
) -> tuple[int, ...]:
    """The shape of a sample that is stored as one row of `count` values."""
    if size and len(size) > 1 and kind != "signal":
        for channels in (1, 3):
            if count == channels * math.prod(size):
                return (*size, channels)
    if kind == "signal" or (kind is None and not span.can_be_pixels):
        return (count, 1)
    axes = 3 if kind == "volume" else 2
    for channels in (1, 3):
        side = round((count / channels) ** (1 / axes))
        if side**axes * channels == count:
            if kind is None and not span.whole:
                _doubt(name, (count,), f"images of {side}x{side}", "signal")
            return (*[side] * axes, channels)
    if kind is None and not span.whole:
        return (count, 1)
    raise ValueError(
        f"{name} has {count} pixels in each row, which is no {'cube' if axes == 3 else 'square'}. "
        f"Give the sides with {option('image_size')}, or remove other columns. For signals, state "
        f"{_KIND}."
    )
