"""Loading a source and dividing it into training, validation and test data."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules import _checks
from keras_capsules._files import PathLike
from keras_capsules.data import _classes, _decoding, _dividing, layouts
from keras_capsules.data._contract import Contents, Options
from keras_capsules.data._decoding import Form
from keras_capsules.data._names import listing, option
from keras_capsules.data._split import ImageData, Split
from keras_capsules.data.layouts._smallnorb import VIEWPOINTS
from keras_capsules.task import AXES, kind_of, spelled

_USUAL_FRACTION = 0.1
_MOST_PLACES = 2**24  # 4,096 by 4,096, or 256 cubed


def load(
    source: PathLike | None = None,
    *,
    image_size: Sequence[int] | None = None,
    channels: int | None = None,
    validation_fraction: float = _USUAL_FRACTION,
    test_fraction: float = _USUAL_FRACTION,
    limit: int | None = None,
    seed: int = 0,
    skip_unreadable: bool = False,
    label_column: str | Sequence[str] | None = None,
    viewpoints: str = "all",
    file_column: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    label_separator: str | None = None,
    sample_kind: str | None = None,
    layout: str | None = None,
    large_image_size: Sequence[int] | None = None,
) -> ImageData:
    """Read labelled samples, and set validation and test data aside where the source has none.

    Args:
        source: A folder of class folders; a table; an `.npz`, `.npy` or `.mat` file; a folder of
            such files, or of UCR, IDX or smallNORB files; or a name in tensorflow-datasets. None
            is the Fashion-MNIST sample.
        image_size: `(height, width)`, `(steps,)` or `(depth, height, width)`. By default arrays
            keep their size, and files get their median size, scaled down to at most 128 a side
            for images and 64 for volumes.
        channels: 1 or 3. By default 3 if any training image has colour.
        validation_fraction, test_fraction: The shares of the training data to set aside.
        limit: The most training samples to use.
        seed: For the splits, which are stratified (for SVHN, contiguous).
        skip_unreadable: Warn of unreadable files and go on without them.
        label_column: The heading of a table's labels, or several headings, or without a heading
            row `"first"` or `"last"`. Or the name of an array.
        viewpoints: For smallNORB: `"all"`, `"novel-azimuth"` or `"novel-elevation"`.
        file_column: The heading of a table's file names.
        split_column: The heading of each sample's split, or `"none"` to use no such column.
        group_column: The heading or array of each sample's patient, lesion or the like. Each
            group stays within one split.
        label_separator: What parts several labels in one cell, or `"none"`.
        sample_kind: `"signal"`, `"image"` or `"volume"`, where the axes leave that open.
        layout: The name of the reader to use, where several could apply.
        large_image_size: `(height, width)` in place of the default size, only where the images are
            files of over 128 a side. --backbone sets it.
    """
    name = None if source is None else os.fspath(source)
    stated = {
        "file_column": file_column,
        "split_column": split_column,
        "group_column": group_column,
        "label_separator": label_separator,
        "sample_kind": sample_kind,
        "layout": layout,
        "large_image_size": large_image_size
        and list(_checks.wholes("large_image_size", large_image_size, length=2)),
    }
    arguments = {
        "source": str(Path(name).resolve()) if name and Path(name).exists() else name,
        "image_size": image_size and list(_checks.wholes("image_size", image_size)),
        "channels": _checks.choice("channels", channels, (None, 1, 3)),
        "validation_fraction": _fraction("validation_fraction", validation_fraction),
        "test_fraction": _fraction("test_fraction", test_fraction),
        "limit": None if limit is None else _checks.whole("limit", limit),
        "seed": _checks.whole("seed", seed, minimum=0),
        "skip_unreadable": bool(skip_unreadable),
        "label_column": label_column,
        "viewpoints": viewpoints,
        **{key: value for key, value in stated.items() if value is not None},
    }
    for size in (image_size, large_image_size):
        if size and math.prod(size) > _MOST_PLACES:
            raise ValueError(
                f"Samples of {spelled(size)} would take too much memory. The sides of "
                f"{option('image_size')} may multiply to at most {_MOST_PLACES:,}."
            )
    reader, contents = layouts.read(name, _options_in(arguments))
    _warn_of_idle_options(contents, arguments)
    data = _assemble(contents, reader, arguments, name)
    _dividing.warn_of_leaks(vars(data))
    return data


def _options_in(arguments: dict[str, Any]) -> Options:
    """Those arguments of `load` that concern a layout, checked."""
    given = {name: arguments.get(name) for name in Options.__dataclass_fields__}
    for name in ("file_column", "label_column", "split_column", "group_column", "label_separator"):
        several = name == "label_column" and isinstance(given[name], list | tuple)
        if given[name] is not None and not (several or isinstance(given[name], str)):
            raise ValueError(f"`{name}` must be text. Received: {given[name]!r}")
    _checks.choice("sample_kind", given["sample_kind"], (None, *AXES))
    if _checks.choice("viewpoints", given["viewpoints"] or "all", VIEWPOINTS) == "all":
        given["viewpoints"] = None
    if (size := given["image_size"]) is not None:
        if len(_checks.wholes("image_size", size)) > 3:
            raise ValueError(f"`image_size` must hold 1 to 3 whole numbers. Received: {size!r}")
        given["image_size"] = tuple(size)
    return Options(**given)


def _assemble(
    contents: Contents, reader: str, arguments: dict[str, Any], as_read: str | None
) -> ImageData:
    """Check, divide and decode what a layout found."""
    origin, options = arguments["source"] or "The sample", _options_in(arguments)
    size, channels, limit = options.image_size, arguments["channels"], arguments["limit"]
    if contents.crop and (size or channels):
        raise ValueError(
            "smallNORB is always prepared as 32x32x2. Leave out its size and channels."
        )
    if "train" not in contents.parts:
        raise ValueError(
            f"{origin} holds {listing(list(contents.parts))} data, but no training data."
        )
    contents = _classes.numbered(contents, origin)
    names = list(contents.class_names or ())
    _classes.check_classes(names, contents.parts["train"].labels)
    fractions = {split: arguments[f"{split}_fraction"] for split in ("test", "validation")}
    selection = _dividing.select(contents.parts, len(names), fractions, limit, arguments["seed"])
    kind = options.sample_kind or contents.sample_kind
    large_size = arguments.get("large_image_size")
    form = _decoding.settle(selection, kind, size, channels, origin, large_size)
    splits = _decoding.decode(
        contents,
        selection,
        form,
        origin,
        skip_unreadable=arguments["skip_unreadable"],
        stretch=size is not None,
        as_read=as_read,
    )
    if limit is None:
        _classes.check_classes(names, splits["train"].labels)
    return ImageData(splits, contents, arguments, layout=reader)


def _warn_of_idle_options(contents: Contents, arguments: dict[str, Any]) -> None:
    reasons = {
        f"{split}_fraction": f"the data has its own {split} split"
        for split in ("validation", "test")
        if split in contents.parts and arguments[f"{split}_fraction"] != _USUAL_FRACTION
    }
    arrays = all(_decoding.is_array(part.samples) for part in contents.parts.values())
    if arguments["skip_unreadable"] and arrays:
        reasons["skip_unreadable"] = "the samples have no files of their own"
    for name, reason in reasons.items():
        warnings.warn(f"{option(name)} has no effect, as {reason}. Leave it out.", stacklevel=3)


def load_for_scoring(
    arguments: dict[str, Any],
    form: Form,
    class_names: Sequence[str],
    wanted: str | None = None,
    class_map: Mapping[str, str] | None = None,
) -> tuple[Split, bool]:
    """A split of a source, numbered as a model's classes, and whether the source has that split.

    By default it is the test split, or else all of the data.
    """
    name = arguments["source"]
    hints = {"image_size": form.shape[:-1], "sample_kind": kind_of(form.shape)}
    contents = layouts.read(name, _options_in({**arguments, **hints}))[1]
    contents = _classes.numbered(contents, name)
    if wanted not in (None, *contents.parts):
        raise ValueError(
            f"{name} has no {wanted} split of its own, only {listing(list(contents.parts))}. Leave "
            "out --split, or name the run folder that divided it."
        )
    key = wanted or next(key for key in ("test", "train", "validation") if key in contents.parts)
    part, skip = contents.parts[key], bool(arguments.get("skip_unreadable"))
    part.labels = _classes.renumber(part.labels, contents.class_names or (), class_names, class_map)
    selection = {"test": (part, np.arange(len(part.labels)))}
    splits = _decoding.decode(contents, selection, form, name, skip_unreadable=skip, stretch=False)
    return splits["test"], key == (wanted or "test")


def _fraction(name: str, value: float) -> float:
    return _checks.number(name, _checks.positive(name, value), high=0.9)
