"""`load` finds, decodes, relates and splits. These steps pass along one table: see `_record`."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_capsules import _checks, _migrate
from keras_capsules._files import PathLike
from keras_capsules.data import _classes, _copies, _decode, _groups, _record, _splits, layouts
from keras_capsules.data._contract import COLUMN_PREFIX, Contents, Options, Part
from keras_capsules.data._dataset import ImageData, Split
from keras_capsules.data._decode import Decoded, is_array, source_name
from keras_capsules.data._names import listing, option, warn
from keras_capsules.data._resizing import SampleSpec
from keras_capsules.data.formats import group_into_series
from keras_capsules.data.layouts import IN_MEMORY, VIEWPOINTS, InMemory
from keras_capsules.task import AXES, DECODER_VERSION, format_shape, sample_kind_of

_DEFAULT_FRACTION = 0.1
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("source", "image_size", "channels", "limit", "label_column")),
    **dict.fromkeys(("validation_fraction", "test_fraction"), _DEFAULT_FRACTION),
    **{"seed": 0, "skip_unreadable": False, "viewpoints": "all"},
}
_MAX_POSITIONS = 2**24  # 4,096 by 4,096, or 256 cubed


def load(
    source: PathLike | InMemory | None = None,
    *,
    image_size: Sequence[int] | None = None,
    channels: int | None = None,
    validation_fraction: float = _DEFAULT_FRACTION,
    test_fraction: float = _DEFAULT_FRACTION,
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
        label_separator: What separates several labels in one cell, or `"none"`.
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


@_record.allow_any_file_names()
def reload(
    given: Mapping[str, Any], spec: SampleSpec | None = None, record: Path | None = None
) -> ImageData:
    """Return `load` of these arguments, or a stored run's data with its `spec` and its splits."""
    arguments, source = checked_load_arguments(given), given.get("source")
    layout, contents = _find(source, arguments, spec)
    table, labels = _sample_table(contents, source)
    training, version = _record.rows_in(table, "train"), DECODER_VERSION
    if not len(training):
        held = listing(list(contents.parts))
        raise ValueError(f"{arguments['source']} holds {held} data, but no training data.")
    if _migrate.splits_at_random(arguments):
        training, version = _random_training_rows(table, labels, contents, arguments), 1
    elif not (spec or arguments.get("multi_label")):
        _classes.refuse_stray_labels(table, labels)
    _classes.check_classes(contents.class_names or (), contents.parts["train"].labels)

    spec_or_request = spec or _decode.Request.of(arguments, contents, training, version)
    table, decoded = _decode.decode(table, labels, contents, arguments, spec_or_request)
    decoded = dataclasses.replace(decoded, layout=layout, source=source)
    if record is not None:
        return restore(table, decoded, record)
    table, notes = _relate(table, decoded)
    _classes.warn_of_contradictions(table)
    table = _splits.split(table, labels, arguments, decoded.order, decoded.overlaps)
    data = ImageData(table, decoded, notes)
    return fold_of(data, *arguments["fold"]) if "fold" in arguments else data


@_record.allow_any_file_names()
def restore(table: pd.DataFrame, decoded: Decoded, record: Path) -> ImageData:
    """Return the samples with the groups and splits that a run's `samples.csv` lists."""
    table, notes = _record.apply_record(table, record, source_name(decoded.arguments))
    return ImageData(table, decoded, notes)


def fold_of(data: ImageData, number: int, folds: int, seed: int) -> ImageData:
    """Return the data with fold `number`, from 1, as its test split."""
    decoded = data._decoded
    if decoded.contents.crop:
        raise ValueError("This data's splits are cropped differently, so it cannot have folds.")
    try:
        table = _splits.fold(data._table, decoded, number, folds, seed)
        _classes.check_classes(data.class_names, decoded.labels[_record.rows_in(table, "train")])
    except ValueError as error:
        remark = " Groups are kept whole." if data.train.groups is not None else ""
        raise ValueError(f"In fold {number} of {folds}: {error}{remark}") from None
    arguments = {**decoded.arguments, "fold": [number, folds, seed]}
    decoded = dataclasses.replace(decoded, arguments=arguments, copy_to_memory=False)
    return ImageData(table, decoded, data._group_notes)


@_record.allow_any_file_names()
def load_for_scoring(
    arguments: dict[str, Any],
    spec: SampleSpec,
    class_names: Sequence[str],
    wanted: str | None = None,
    class_map: Mapping[str, str] | None = None,
) -> tuple[Split, bool]:
    """Return a split with a model's class numbers, and whether the source has that split.

    By default it is the test split, or else all of the data.
    """
    source = arguments["source"]
    arguments = checked_load_arguments({**arguments, "image_size": None})
    kind = sample_kind_of(spec.shape)
    hints: dict[str, Any] = {"image_size": spec.shape[:-1], "sample_kind": kind}
    if spec.reading.resize == "patch":
        hints = {"patch_size": spec.shape[0]}
    _, contents = _find(source, arguments, spec, hints)
    if wanted not in (None, *contents.parts):
        raise ValueError(
            f"{source} has no {wanted} split of its own, only {listing(list(contents.parts))}. "
            "Leave out --split, or name the run folder that divided it."
        )
    name = wanted or next(x for x in ("test", "train", "validation") if x in contents.parts)
    contents.parts = {name: contents.parts[name]}
    table, decoded = _decode.decode(*_sample_table(contents, source), contents, arguments, spec)
    table, _ = _relate(table, decoded)
    names = contents.class_names or ()
    labels = _classes.renumber_labels(decoded.labels, names, class_names, class_map)
    table = table.assign(label=_classes.labels_as_text(labels, class_names), split="test")
    if not len(table := table[table["hash"] != ""]):
        raise ValueError(f"No readable image is left in {source}. Add more images.")
    return Split(table, dataclasses.replace(decoded, labels=labels)), name == (wanted or "test")


def _find(
    source: Any, arguments: dict[str, Any], spec: SampleSpec | None, hints: Mapping[str, Any] = {}
) -> tuple[str, Contents]:
    """Return the layout's name, and the source's contents with numbered classes."""
    options = _layout_options({**arguments, **hints})
    layout, contents = layouts.read(source, options, stored=spec is not None)
    _check_unused_arguments(contents, arguments)
    contents = _classes.number_classes(contents, source_name(arguments))
    kind = sample_kind_of(spec.shape) if spec else options.sample_kind or contents.sample_kind
    return layout, dataclasses.replace(contents, sample_kind=kind)


def _sample_table(contents: Contents, source: Any) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the table of what the source says about each sample, and the labels as numbers."""
    if contents.sample_kind == "volume":
        contents.parts = {split: _join_series(part) for split, part in contents.parts.items()}
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    folder = os.path.join(path if path.is_dir() else path.parent, "") if path else ""
    frames = []
    for split, part in contents.parts.items():
        if is_array(part.samples):
            numbered = [f"{split}:{k + 1}" for k in range(len(part.labels))]
            names = getattr(part.samples, "names", numbered)
        else:
            files = _decode.named_files([part])
            names = [name.removeprefix(folder).replace(os.sep, "/") for name, _ in files]
        columns, groups = dict(part.columns or {}), part.groups
        if contents.group_heading and groups is not None:
            columns, groups = {contents.group_heading: groups, **columns}, None
        labels = _classes.labels_as_text(part.labels, contents.class_names or ())
        frame = {"name": names, "label": labels, "split": split, "note": ""}
        frame["group"] = "" if groups is None else np.asarray(groups).tolist()
        frame |= {COLUMN_PREFIX + title: list(map(str, x)) for title, x in columns.items()}
        frames.append(pd.DataFrame(frame, dtype=object))
    labels = np.concatenate([part.labels for part in contents.parts.values()])
    return pd.concat(frames, ignore_index=True).fillna(""), labels


def _join_series(part: Part) -> Part:
    """Make one sample of the DICOM slices of each series."""
    if callable(part.samples) or is_array(part.samples):
        return part
    volumes = group_into_series([os.fspath(file) for file in part.samples])
    for series, rows in volumes.items():
        if (part.labels[rows] != part.labels[rows[0]]).any():
            raise ValueError(
                f"The slices of {series} have different labels, so they cannot be one volume. "
                "Label them alike, or leave out --sample-kind to classify slices."
            )
    first = [rows[0] for rows in volumes.values()]
    groups = None if part.groups is None else np.asarray(part.groups)[first]
    columns = {title: np.asarray(x)[first] for title, x in (part.columns or {}).items()}
    return Part(list(volumes), part.labels[first], groups, columns=columns)


def _relate(table: pd.DataFrame, decoded: Decoded) -> tuple[pd.DataFrame, list[str]]:
    """Add the copies and the groups to the table, and return it with notes on the groups."""
    classes = _classes.strata_of(decoded.labels)
    table = table.assign(copy=_copies.first_copies(table["hash"], decoded.sketches, classes))
    if not _migrate.splits_at_random(decoded.arguments):
        return _groups.find_groups(table, decoded)
    groups, origins = _groups.explicit_groups(table, decoded)  # such runs looked for no others
    are_off = "none" in map(decoded.arguments.get, ("group_column", "group_pattern"))
    return table.assign(group=groups if origins and not are_off else ""), []


def _random_training_rows(
    table: pd.DataFrame, labels: np.ndarray, contents: Contents, arguments: dict[str, Any]
) -> np.ndarray:
    """Return the files that decided the shape in a run that split at random before it decoded."""
    if not is_array(contents.parts["train"].samples):
        groups = "" if arguments.get("group_column") == "none" else table["group"]
        table = table.assign(hash="?", copy=table.index, group=groups)
        table = _splits.split(table, labels, arguments)
    return _record.rows_in(table, "train")


def checked_load_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `load`, checked, as a run stores them."""
    arguments = _DEFAULTS | {name: value for name, value in given.items() if value is not None}
    if not isinstance(source := arguments["source"], str | os.PathLike | None):
        arguments["source"] = IN_MEMORY
    elif source:
        arguments["source"] = os.fspath(Path(source).resolve() if Path(source).exists() else source)
    for name, length in (("image_size", None), ("large_image_size", 2)):
        if size := arguments.get(name):
            size = arguments[name] = list(_checks.positive_integers(name, size, length=length))
            if math.prod(size) > _MAX_POSITIONS:
                raise ValueError(
                    f"Samples of {format_shape(size)} would take too much memory. The sides of "
                    f"{option('image_size')} may multiply to at most {_MAX_POSITIONS:,}."
                )
    if arguments["limit"] is not None:
        arguments["limit"] = _checks.integer("limit", arguments["limit"])
    arguments["channels"] = _checks.one_of("channels", arguments["channels"], (None, 1, 3))
    arguments["seed"] = _checks.integer("seed", arguments["seed"], minimum=0)
    arguments["skip_unreadable"] = bool(arguments["skip_unreadable"])
    _checks.positive("test_fraction", arguments["test_fraction"])
    for name in ("validation_fraction", "test_fraction"):
        arguments[name] = _checks.number(name, arguments[name], high=0.9)
    _checks.one_of("resize", arguments.get("resize", "pad"), ("pad", "crop", "stretch"))
    for name in arguments.keys() & {"group_pattern", "label_pattern"}:
        try:
            re.compile(arguments[name])
        except (re.error, TypeError) as error:
            raise ValueError(f"{option(name)} is no regular expression ({error}).") from None
    if not {arguments.get("group_column"), arguments.get("group_pattern")} & {None, "none"}:
        raise ValueError(f"State either {option('group_column')} or {option('group_pattern')}.")
    return arguments


def _layout_options(arguments: dict[str, Any]) -> Options:
    """Return those arguments of `load` that concern a layout, checked."""
    given = {name: arguments.get(name) for name in Options.__dataclass_fields__}
    for name in layouts.FileTable.options:
        is_list = name == "label_column" and isinstance(given[name], list | tuple)
        if not (is_list or isinstance(given[name], str | None)):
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


def _check_unused_arguments(contents: Contents, arguments: dict[str, Any]) -> None:
    if contents.crop and (arguments["image_size"] or arguments["channels"]):
        raise ValueError(
            "smallNORB is always prepared as 32x32x2. Leave out its size and channels."
        )
    reasons = {
        f"{split}_fraction": f"the data has its own {split} split"
        for split in ("validation", "test")
        if split in contents.parts and arguments[f"{split}_fraction"] not in (_DEFAULT_FRACTION, 0)
    }
    if arguments["skip_unreadable"] and all(is_array(x.samples) for x in contents.parts.values()):
        reasons["skip_unreadable"] = "the samples have no files of their own"
    for name, reason in reasons.items():
        warn(f"{option(name)} has no effect, as {reason}. Leave it out.")
