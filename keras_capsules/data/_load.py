"""Loading a source and dividing it into training, validation and test data."""

import dataclasses
import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules import _checks
from keras_capsules._files import PathLike
from keras_capsules.data import _classes, _decoding, _dividing, _gathering, layouts
from keras_capsules.data._contract import Contents, Options
from keras_capsules.data._names import listing, option
from keras_capsules.data._pool import SPLITS, Division, Pool
from keras_capsules.data._resizing import Form
from keras_capsules.data._split import ImageData, Split, split_of
from keras_capsules.data._store import Arranged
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
    group_pattern: str | None = None,
    label_separator: str | None = None,
    label_pattern: str | None = None,
    resize: str | None = None,
    sample_kind: str | None = None,
    layout: str | None = None,
    large_image_size: Sequence[int] | None = None,
) -> ImageData:
    """Read labelled samples, and set validation and test data aside where the source has none.

    No group, such as a patient, and no copy of a sample ends up in two splits.

    Args:
        source: A folder of class folders; a table; an `.npz`, `.npy` or `.mat` file; a folder of
            such files, or of UCR, IDX or smallNORB files; or a name in tensorflow-datasets. None
            is the Fashion-MNIST sample.
        image_size: `(height, width)`, `(steps,)` or `(depth, height, width)`. By default arrays
            keep their size. Image files get their median size, with at most 128 a side. Other
            files get that of the largest, for volumes with at most 64 a side.
        channels: 1 or 3. By default 3 if any training image has colour.
        validation_fraction, test_fraction: The shares of the training data to set aside. With a
            `validation_fraction` of 0, the source's own validation data is trained on too.
        limit: The most training samples to use.
        seed: For the splits, which are stratified (for SVHN, contiguous).
        skip_unreadable: Warn of unreadable files and go on without them.
        label_column: The heading of a table's labels, or several headings, or without a heading
            row `"first"` or `"last"`. Or the name of an array.
        viewpoints: For smallNORB: `"all"`, `"novel-azimuth"` or `"novel-elevation"`.
        file_column: The heading of a table's file names.
        split_column: The heading of each sample's split, or `"none"` to use no such column.
        group_column: The heading or array of each sample's patient, lesion or the like, in place
            of the groups that are found by default. Or `"none"` for no groups.
        group_pattern: The same as a regular expression, whose first bracket finds the group in a
            file's name, or else in its path.
        label_separator: What parts several labels in one cell, or `"none"`.
        label_pattern: A regular expression, whose first bracket finds the class in a file's name,
            or else in its path.
        resize: `"pad"`, the default, keeps an image's proportions, a signal's rate and a volume's
            spacing. `"crop"` keeps only the middle of an image, and is the default for colour
            photos at a `large_image_size`. `"stretch"` makes every sample fill the shape.
        sample_kind: `"signal"`, `"image"` or `"volume"`, where the axes leave that open.
        layout: The name of the reader to use, where several could apply.
        large_image_size: `(height, width)` in place of the default size, only where the images are
            files of over 128 a side. --backbone sets it.
    """
    stated = {
        "file_column": file_column,
        "split_column": split_column,
        "group_column": group_column,
        "group_pattern": group_pattern,
        "label_separator": label_separator,
        "label_pattern": label_pattern,
        "resize": resize,
        "sample_kind": sample_kind,
        "layout": layout,
        "large_image_size": large_image_size
        and list(_checks.wholes("large_image_size", large_image_size, length=2)),
    }
    arguments = {
        "source": source,
        "image_size": image_size,
        "channels": channels,
        "validation_fraction": validation_fraction,
        "test_fraction": test_fraction,
        "limit": limit,
        "seed": seed,
        "skip_unreadable": skip_unreadable,
        "label_column": label_column,
        "viewpoints": viewpoints,
    }
    return divided(read(arguments | stated))


_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("source", "image_size", "channels", "limit", "label_column")),
    **dict.fromkeys(("validation_fraction", "test_fraction"), _USUAL_FRACTION),
    **{"seed": 0, "skip_unreadable": False, "viewpoints": "all"},
}


def completed(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `load`, checked, as a run stores them."""
    found = _DEFAULTS | {name: value for name, value in given.items() if value is not None}
    name = found["source"] and os.fspath(found["source"])
    found |= {
        "source": str(Path(name).resolve()) if name and Path(name).exists() else name,
        "image_size": (size := found["image_size"]) and list(_checks.wholes("image_size", size)),
        "channels": _checks.choice("channels", found["channels"], (None, 1, 3)),
        "limit": None if found["limit"] is None else _checks.whole("limit", found["limit"]),
        "seed": _checks.whole("seed", found["seed"], minimum=0),
        "skip_unreadable": bool(found["skip_unreadable"]),
    }
    _checks.positive("test_fraction", found["test_fraction"])
    for key in ("validation_fraction", "test_fraction"):
        found[key] = _checks.number(key, found[key], high=0.9)
    _checks.choice("resize", found.get("resize", "pad"), ("pad", "crop", "stretch"))
    for size in (found["image_size"], found.get("large_image_size")):
        if size and math.prod(size) > _MOST_PLACES:
            raise ValueError(
                f"Samples of {spelled(size)} would take too much memory. The sides of "
                f"{option('image_size')} may multiply to at most {_MOST_PLACES:,}."
            )
    for key in found.keys() & {"group_pattern", "label_pattern"}:
        try:
            re.compile(found[key])
        except (re.error, TypeError) as error:
            raise ValueError(f"{option(key)} is no regular expression ({error}).") from None
    if not {found.get("group_column"), found.get("group_pattern")} & {None, "none"}:
        raise ValueError(f"State either {option('group_column')} or {option('group_pattern')}.")
    return found


def _options_in(arguments: dict[str, Any]) -> Options:
    """Those arguments of `load` that concern a layout, checked."""
    given = {name: arguments.get(name) for name in Options.__dataclass_fields__}
    for name in ("file_column", "label_column", "split_column", "group_column", "label_separator"):
        several = name == "label_column" and isinstance(given[name], list | tuple)
        if given[name] is not None and not (several or isinstance(given[name], str)):
            raise ValueError(f"`{name}` must be text. Received: {given[name]!r}")
    if given["group_column"] == "none":
        given["group_column"] = None
    _checks.choice("sample_kind", given["sample_kind"], (None, *AXES))
    if _checks.choice("viewpoints", given["viewpoints"] or "all", VIEWPOINTS) == "all":
        given["viewpoints"] = None
    if (size := given["image_size"]) is not None:
        if len(_checks.wholes("image_size", size)) > 3:
            raise ValueError(f"`image_size` must hold 1 to 3 whole numbers. Received: {size!r}")
        given["image_size"] = tuple(size)
    return Options(**given)


def read(given: Mapping[str, Any], form: Form | None = None) -> Pool:
    """All the samples that these arguments of `load` name, in a stored `form` or their own."""
    arguments, name = completed(given), given.get("source") and os.fspath(given["source"])
    origin = arguments["source"] or "The sample"
    layout, contents = layouts.read(name, _options_in(arguments))
    _warn_of_idle_options(contents, arguments)
    if contents.crop and (arguments["image_size"] or arguments["channels"]):
        raise ValueError(
            "smallNORB is always prepared as 32x32x2. Leave out its size and channels."
        )
    if "train" not in contents.parts:
        raise ValueError(
            f"{origin} holds {listing(list(contents.parts))} data, but no training data."
        )
    contents = _classes.numbered(contents, origin)
    _classes.check_classes(contents.class_names or (), contents.parts["train"].labels)
    pool = _gathering.gather(contents, layout, arguments, name, form)
    _classes.warn_of_contradictions(pool.roster, contents.class_names or ())
    return pool


def divided(pool: Pool, division: Division | None = None) -> ImageData:
    """By a stored run's `division`, or else as the pool's arguments say."""
    names, arguments = pool.source.class_names or (), pool.arguments
    if division is None:
        division = _dividing.divide(pool.roster, pool.given, arguments, len(names), pool.order)
        if arguments["limit"] is None:
            _classes.check_classes(names, pool.roster.labels[division.rows["train"]])
    if pool.resident:
        images = Arranged(pool.images, [division.rows[name] for name in SPLITS])
        pool = dataclasses.replace(pool, images=images)
    return ImageData(pool, division)


def _warn_of_idle_options(contents: Contents, arguments: dict[str, Any]) -> None:
    reasons = {
        f"{split}_fraction": f"the data has its own {split} split"
        for split in ("validation", "test")
        if split in contents.parts and arguments[f"{split}_fraction"] not in (_USUAL_FRACTION, 0)
    }
    arrays = all(_decoding.is_array(part.samples) for part in contents.parts.values())
    if arguments["skip_unreadable"] and arrays:
        reasons["skip_unreadable"] = "the samples have no files of their own"
    for name, reason in reasons.items():
        warnings.warn(f"{option(name)} has no effect, as {reason}. Leave it out.", stacklevel=4)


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
    name, arguments = arguments["source"], completed({**arguments, "image_size": None})
    hints = {"image_size": form.shape[:-1], "sample_kind": kind_of(form.shape)}
    layout, contents = layouts.read(name, _options_in({**arguments, **hints}))
    contents = _classes.numbered(contents, str(name))
    if wanted not in (None, *contents.parts):
        raise ValueError(
            f"{name} has no {wanted} split of its own, only {listing(list(contents.parts))}. Leave "
            "out --split, or name the run folder that divided it."
        )
    key = wanted or next(key for key in ("test", "train", "validation") if key in contents.parts)
    pool = _gathering.gather(
        dataclasses.replace(contents, parts={key: contents.parts[key]}),
        layout,
        arguments,
        name,
        form,
    )
    own = contents.class_names or ()
    labels = _classes.renumber(pool.roster.labels, own, class_names, class_map)
    pool = dataclasses.replace(pool, roster=dataclasses.replace(pool.roster, labels=labels))
    if not len(rows := np.flatnonzero(pool.roster.hashes != "")):
        raise ValueError(f"No readable image is left in {name}. Add more images.")
    return split_of(pool, rows), key == (wanted or "test")
