"""`load` finds, decodes, relates and splits. These steps pass along one table: see `_record`."""

import dataclasses
import math
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from keras_capsules import _checks, _migrate
from keras_capsules._files import PathLike
from keras_capsules.data import _classes, _decode, _groups, _record, _splits, formats, layouts
from keras_capsules.data._contract import Contents, Options, Part
from keras_capsules.data._dataset import ImageData, Split
from keras_capsules.data._decode import COLUMN, Decoded
from keras_capsules.data._names import listing, option
from keras_capsules.data._resizing import SampleSpec
from keras_capsules.data.layouts import IN_MEMORY, VIEWPOINTS, InMemory
from keras_capsules.task import AXES, format_shape, sample_kind_of

_USUAL_FRACTION = 0.1
_MOST_PLACES = 2**24  # 4,096 by 4,096, or 256 cubed


def load(
    source: PathLike | InMemory | None = None,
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
    patch_size: int | None = None,
    multi_label: bool = False,
) -> ImageData:
    """Read labelled samples, and set validation and test data aside where the source has none.

    The groups, such as patients, and the copies that it finds each stay in one split.

    Args:
        source: A folder of class folders; a table; an `.npz`, `.npy` or `.mat` file; a folder of
            such files, or of UCR, IDX or smallNORB files; a scene; or a name in
            tensorflow-datasets. Or a DataFrame with the columns `path` and `label`, and perhaps
            `group` and `split`; a dict of arrays that are named as in an `.npz` file; or `(x, y)`.
            None is the Fashion-MNIST sample.
        image_size: `(height, width)`, `(steps,)` or `(depth, height, width)`. By default arrays
            keep their size. Image files get their median size, with at most 128 a side. Other
            files get that of the largest, for volumes with at most 64 a side.
        channels: 1 or 3. By default 3 if any training image has colour.
        validation_fraction, test_fraction: The shares of the training data to set aside. With a
            `validation_fraction` of 0, the source's own validation data is trained on too.
        limit: The most training samples to use.
        seed: For the splits, which take stretches of neighbouring samples from each class.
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
        patch_size: For a scene, the odd side of the patch around each labelled pixel. By default 9.
        multi_label: Accept that only a few samples have several labels, or none.
    """
    return reload({**locals(), "multi_label": multi_label or None})


@_record.any_names()
def reload(
    given: Mapping[str, Any], form: SampleSpec | None = None, record: Path | None = None
) -> ImageData:
    """Return `load` of these arguments, or of a stored run's in its `form` and with its splits."""
    arguments = checked_load_arguments(given)
    table, contents, layout = _find(given.get("source"), arguments, form)
    if "train" not in contents.parts:
        held = listing(list(contents.parts))
        raise ValueError(f"{arguments['source']} holds {held} data, but no training data.")
    _classes.check_classes(contents.class_names or (), contents.parts["train"].labels)
    table, decoded = _decode.decode(
        table, contents, layout, arguments, form, _telling_rows(contents, arguments)
    )
    decoded = dataclasses.replace(decoded, given=given.get("source"))
    if record is not None:
        return restored(table, decoded, record)
    table, notes = _groups.relate(table, decoded)
    _classes.warn_of_contradictions(table)
    whole = ImageData(_splits.split(table, decoded), decoded, notes)
    return fold_of(whole, *arguments["fold"]) if "fold" in arguments else whole


@_record.any_names()
def restored(table: pd.DataFrame, decoded: Decoded, record: Path) -> ImageData:
    table, notes = _record.restored(table, record, decoded.arguments["source"] or "The sample")
    return ImageData(table, decoded, notes)


def fold_of(data: ImageData, number: int, folds: int, seed: int) -> ImageData:
    """Return the data with fold `number`, from 1, as its test split."""
    decoded = data._decoded
    if decoded.source.crop:
        raise ValueError("This data's splits are cropped differently, so it cannot have folds.")
    try:
        table = _splits.fold(data._table, decoded, number, folds, seed)
        _classes.check_classes(data.class_names, decoded.labels[_record.rows_in(table, "train")])
    except ValueError as error:
        kept = " Groups are kept whole." if data.train.groups is not None else ""
        raise ValueError(f"In fold {number} of {folds}: {error}{kept}") from None
    arguments = {**decoded.arguments, "fold": [number, folds, seed]}
    decoded = dataclasses.replace(decoded, arguments=arguments, resident=False)
    return ImageData(table, decoded, data._about_groups)


def _find(
    source: Any,
    arguments: dict[str, Any],
    form: SampleSpec | None,
    hints: Mapping[str, Any] = {},
    only: Callable[[Contents], Contents] = lambda x: x,
) -> tuple[pd.DataFrame, Contents, str]:
    """The step `find`. Return the table with what the source states, and the layout's name."""
    layout, contents = layouts.read(
        source, _options_in({**arguments, **hints}), stored=form is not None
    )
    _check_options(contents, arguments)
    contents = only(_classes.numbered(contents, arguments["source"] or "The sample"))
    kind = (
        sample_kind_of(form.shape) if form else arguments.get("sample_kind") or contents.sample_kind
    )
    if kind == "volume":
        contents.parts = {split: _with_series(part) for split, part in contents.parts.items()}
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    home = os.path.join(path if path.is_dir() else path.parent, "") if path else ""
    frames = []
    for split, part in contents.parts.items():
        if _decode.is_array(part.samples):
            names = getattr(
                part.samples, "names", [f"{split}:{k + 1}" for k in range(len(part.labels))]
            )
        else:
            names = [x.removeprefix(home).replace(os.sep, "/") for x, _ in _decode.files_in([part])]
        columns, groups = dict(part.columns or {}), part.groups
        if contents.group_heading and groups is not None:
            columns, groups = {contents.group_heading: groups, **columns}, None
        labels = _classes.spelled(part.labels, contents.class_names or ())
        frame = {"name": names, "label": labels, "split": split, "note": ""}
        frame["group"] = "" if groups is None else np.asarray(groups).tolist()
        frame |= {COLUMN + title: list(map(str, values)) for title, values in columns.items()}
        frames.append(pd.DataFrame(frame, dtype=object))
    table = pd.concat(frames, ignore_index=True).fillna("")
    if not (form or arguments.get("multi_label") or _migrate.splits_at_random(arguments)):
        _classes.refuse_stray_labels(
            table, np.concatenate([x.labels for x in contents.parts.values()])
        )
    return table, contents, layout


def _telling_rows(
    contents: Contents, arguments: dict[str, Any]
) -> Callable[[pd.DataFrame], np.ndarray]:
    """Return a function that picks the rows whose sizes decide the samples' shape."""

    def choose(table: pd.DataFrame) -> np.ndarray:
        if _migrate.splits_at_random(arguments):  # the shape then followed from the split
            labels = np.concatenate([part.labels for part in contents.parts.values()])
            facts: Any = SimpleNamespace(
                arguments=arguments, labels=labels, order=None, overlaps=None
            )
            groups = "" if arguments.get("group_column") == "none" else table["group"]
            table = _splits.split(table.assign(hash="?", copy=table.index, group=groups), facts)
        return _record.rows_in(table, "train")

    return choose


def _with_series(part: Part) -> Part:
    """The DICOM slices of each series become one sample."""
    if callable(part.samples) or _decode.is_array(part.samples):
        return part
    found = formats.series_among([os.fspath(file) for file in part.samples])
    for series, rows in found.items():
        if (part.labels[rows] != part.labels[rows[0]]).any():
            raise ValueError(
                f"The slices of {series} have different labels, so they cannot be one volume. "
                "Label them alike, or leave out --sample-kind to classify slices."
            )
    first = [rows[0] for rows in found.values()]
    return dataclasses.replace(
        layouts.rows_of(part, first), samples=list(found), labels=part.labels[first]
    )


_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("source", "image_size", "channels", "limit", "label_column")),
    **dict.fromkeys(("validation_fraction", "test_fraction"), _USUAL_FRACTION),
    **{"seed": 0, "skip_unreadable": False, "viewpoints": "all"},
}


def checked_load_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `load`, checked, as a run stores them."""
    found = _DEFAULTS | {name: value for name, value in given.items() if value is not None}
    source = found["source"]
    name = (
        source and os.fspath(source) if isinstance(source, str | os.PathLike | None) else IN_MEMORY
    )
    if size := found.get("large_image_size"):
        found["large_image_size"] = list(
            _checks.positive_integers("large_image_size", size, length=2)
        )
    found |= {
        "source": str(Path(name).resolve()) if name and Path(name).exists() else name,
        "image_size": (size := found["image_size"])
        and list(_checks.positive_integers("image_size", size)),
        "channels": _checks.one_of("channels", found["channels"], (None, 1, 3)),
        "limit": None if found["limit"] is None else _checks.integer("limit", found["limit"]),
        "seed": _checks.integer("seed", found["seed"], minimum=0),
        "skip_unreadable": bool(found["skip_unreadable"]),
    }
    _checks.positive("test_fraction", found["test_fraction"])
    for key in ("validation_fraction", "test_fraction"):
        found[key] = _checks.number(key, found[key], high=0.9)
    _checks.one_of("resize", found.get("resize", "pad"), ("pad", "crop", "stretch"))
    for size in (found["image_size"], found.get("large_image_size")):
        if size and math.prod(size) > _MOST_PLACES:
            raise ValueError(
                f"Samples of {format_shape(size)} would take too much memory. The sides of "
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
    _checks.one_of("sample_kind", given["sample_kind"], (None, *AXES))
    if _checks.one_of("viewpoints", given["viewpoints"] or "all", VIEWPOINTS) == "all":
        given["viewpoints"] = None
    if (size := given["image_size"]) is not None:
        if len(_checks.positive_integers("image_size", size)) > 3:
            raise ValueError(f"`image_size` must hold 1 to 3 whole numbers. Received: {size!r}")
        given["image_size"] = tuple(size)
    return Options(**given)


def _check_options(contents: Contents, arguments: dict[str, Any]) -> None:
    if contents.crop and (arguments["image_size"] or arguments["channels"]):
        raise ValueError(
            "smallNORB is always prepared as 32x32x2. Leave out its size and channels."
        )
    reasons = {
        f"{split}_fraction": f"the data has its own {split} split"
        for split in ("validation", "test")
        if split in contents.parts and arguments[f"{split}_fraction"] not in (_USUAL_FRACTION, 0)
    }
    arrays = all(_decode.is_array(part.samples) for part in contents.parts.values())
    if arguments["skip_unreadable"] and arrays:
        reasons["skip_unreadable"] = "the samples have no files of their own"
    for name, reason in reasons.items():
        warnings.warn(f"{option(name)} has no effect, as {reason}. Leave it out.", stacklevel=4)


@_record.any_names()
def load_for_scoring(
    arguments: dict[str, Any],
    form: SampleSpec,
    class_names: Sequence[str],
    wanted: str | None = None,
    class_map: Mapping[str, str] | None = None,
) -> tuple[Split, bool]:
    """A split of a source, numbered as a model's classes, and whether the source has that split.

    By default it is the test split, or else all of the data.
    """
    name, arguments = arguments["source"], checked_load_arguments({**arguments, "image_size": None})

    def only(contents: Contents) -> Contents:
        if wanted not in (None, *contents.parts):
            raise ValueError(
                f"{name} has no {wanted} split of its own, only {listing(list(contents.parts))}. "
                "Leave out --split, or name the run folder that divided it."
            )
        key = wanted or next(x for x in ("test", "train", "validation") if x in contents.parts)
        return dataclasses.replace(contents, parts={key: contents.parts[key]})

    hints: dict[str, Any] = {
        "image_size": form.shape[:-1],
        "sample_kind": sample_kind_of(form.shape),
    }
    if form.reading.resize == "patch":
        hints = {"patch_size": form.shape[0]}
    table, contents, layout = _find(name, arguments, form, hints, only)
    table, decoded = _decode.decode(table, contents, layout, arguments, form, np.asarray)
    table, _ = _groups.relate(table, decoded)
    labels = _classes.renumber_labels(
        decoded.labels, contents.class_names or (), class_names, class_map
    )
    table = table.assign(label=_classes.spelled(labels, class_names))[table["hash"] != ""]
    if not len(table):
        raise ValueError(f"No readable image is left in {name}. Add more images.")
    scored = Split(table.assign(split="test"), dataclasses.replace(decoded, labels=labels))
    return scored, (wanted or "test") in contents.parts
