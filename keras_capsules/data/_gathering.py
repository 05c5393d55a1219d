"""From what a layout found to a pool of decoded samples, with their groups and their copies."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules.data import _copies, _decoding, _dividing, _forms, _groups, _values, formats
from keras_capsules.data._contract import Contents, Part
from keras_capsules.data._pool import Pool, Roster
from keras_capsules.data._resizing import Form, zoom_of
from keras_capsules.data.formats import Encoded, Header
from keras_capsules.task import Reading, kind_of, spelled

_ROUNDING = 1  # values, by which a sample may be too large without being cropped


def gather(
    contents: Contents, layout: str, arguments: dict[str, Any], name: str | None, form: Form | None
) -> Pool:
    """For numbered `contents`. Without a `form`, it takes one that suits the training samples."""
    origin, size = arguments["source"] or "The sample", arguments.get("image_size")
    kind = kind_of(form.shape) if form else arguments.get("sample_kind") or contents.sample_kind
    if kind == "volume":
        parts = {split: _with_series(part) for split, part in contents.parts.items()}
        contents = dataclasses.replace(contents, parts=parts)
    each, given = list(contents.parts.values()), _rows_of_parts(contents)
    arrays = [part.samples for part in each if _decoding.is_array(part.samples)]
    names, files, headers = _named(contents, name, kind, has_files=not arrays)
    labels = np.concatenate([part.labels for part in each])
    stated = {key: arguments.get(f"group_{key}") for key in ("column", "pattern")}
    groups, about_groups = _groups.find(contents, names, labels, headers, **stated)
    blank = np.full(len(labels), "?"), np.empty((len(labels), 0)), np.arange(len(labels))
    roster = Roster(np.array(names, object), labels, groups, *blank)
    order = getattr(contents.parts.get("train"), "order", None)
    order = None if order is None else given["train"][np.asarray(order)]

    spans = [_values.span_of(array, origin) for array in arrays]
    resize, large = arguments.get("resize"), arguments.get("large_image_size")
    wishes = _forms.Wishes(origin, kind, size, arguments.get("channels"), resize, large)
    if contents.crop:
        form = Form(arrays[0].shape[1:], False, Reading())
    elif form is None and arrays:
        stored = contents.parts["train"].samples.shape[1:]
        form = _forms.of_arrays(stored, _values.joint(spans), wishes)
    elif form is None:  # copies are not known yet, and hardly change a median
        classes = len(contents.class_names or ())
        rows = _dividing.divide(roster, given, arguments, classes, order).rows["train"]
        read = [(file, header) for file, header in zip(files, headers, strict=True) if header]
        form = _forms.of_files([x for row in rows if (x := headers[row])], read, wishes)
    if arrays:
        decoded = _decoding.of_arrays(arrays, spans, form, origin, any_length=size is not None)
    else:
        decoded = _decoding.of_files(each, form, bool(arguments.get("skip_unreadable")))

    hashes = np.array(decoded.hashes, object)
    copies = _copies.copy_numbers(hashes, decoded.sketches)
    roster = dataclasses.replace(roster, hashes=hashes, sketches=decoded.sketches, copies=copies)
    notes = [*contents.notes, *_about_reading(form, list(filter(None, headers))), about_groups]
    source = dataclasses.replace(contents, parts={}, notes=notes)
    return Pool(
        decoded.images, roster, given, order, form, source, layout, arguments, decoded.resident
    )


def _rows_of_parts(contents: Contents) -> Mapping[str, np.ndarray]:
    ends = np.cumsum([len(part.labels) for part in contents.parts.values()])
    return dict(zip(contents.parts, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))


def _named(
    contents: Contents, source: str | None, kind: str | None, has_files: bool
) -> tuple[list[str], list[Encoded], list[Header | None]]:
    """Each sample's name within the source, and for files the file and its header."""
    if not has_files:
        counts = {split: len(part.labels) for split, part in contents.parts.items()}
        return [f"{split}:{k + 1}" for split, n in counts.items() for k in range(n)], [], []
    path = Path(source or "")
    home = os.path.join(path if path.is_dir() else path.parent, "")
    names, files, headers = [], [], []
    for name, file in _decoding.files_in(list(contents.parts.values())):
        headers.append(header := _decoding.header_of(file, kind))
        names.append(name.removeprefix(home).replace(os.sep, "/"))
        probed = header and (header.deep or header.alpha)  # bytes are kept only if they may be
        files.append(file if probed or not isinstance(file, bytes) else name)
    return names, files, headers


def _with_series(part: Part) -> Part:
    """The DICOM slices of each series become one sample."""
    if callable(part.samples) or _decoding.is_array(part.samples):
        return part
    found = formats.series_among([os.fspath(file) for file in part.samples])
    for series, rows in found.items():
        if (part.labels[rows] != part.labels[rows[0]]).any():
            raise ValueError(
                f"The slices of {series} have different labels, so they cannot be one volume. "
                "Label them alike, or leave out --sample-kind to classify slices."
            )
    first = [rows[0] for rows in found.values()]
    groups = None if part.groups is None else np.asarray(part.groups)[first]
    return Part(list(found), part.labels[first], groups)


def _about_reading(form: Form, headers: Sequence[Header]) -> list[str]:
    kind, sides = kind_of(form.shape), form.shape[:-1]
    headers = [header for header in headers if len(header.shape) == len(form.shape)]
    notes = []
    if form.shape[-1] == 4 and any(header.alpha for header in headers):
        notes.append(
            "The fourth channel is kept, as it is a band and no transparency (--channels)."
        )
    if kind == "image" and len(set(series := [x.series for x in headers if x.series])) < len(
        series
    ):
        notes.append("Each DICOM slice is a sample (--sample-kind volume makes each series one).")
    if form.reading.resize == "crop":
        return [
            *notes,
            "The images keep their proportions, and their edges are cropped (--resize).",
        ]
    if len({(x.shape[:-1], x.spacing * (kind != "image")) for x in headers}) < 2:
        return notes
    if form.reading.resize == "stretch":
        return [*notes, f"The {kind}s are stretched to {spelled(sides)} (--resize)."]
    if kind == "image":
        return [*notes, "The images keep their proportions, and are padded (--resize)."]
    count = sum(is_cropped(header, form) for header in headers)
    cropped = f". {count:,} are larger, and are cropped" if count else ""
    kept = "rate" if kind == "signal" else "spacing"
    padded = f"The {kind}s keep their {kept}, and are padded to {spelled(sides)}"
    return [*notes, f"{padded}{cropped} (--resize)."]


def is_cropped(header: Header, form: Form) -> bool:
    if form.reading.resize == "stretch" or kind_of(form.shape) == "image":
        return False
    zoomed = np.multiply(header.shape[:-1], zoom_of(form, header.spacing))
    return bool((zoomed > np.add(form.shape[:-1], _ROUNDING)).any())
