"""DICOM files, alone or as the slices of a series."""

import collections
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from keras_capsules.data.formats._scan import Scan, medical, quietly, stated_spacing

SUFFIXES = (".dcm", ".dicom", ".ima")

_DARK = 1 / 16  # of the range: as bright as 12-bit values get in a file that claims 16


@dataclass(frozen=True)
class Series:
    """The files of one volume, a slice in each. `name` is their folder if it holds no others."""

    name: str
    files: tuple[str, ...]

    def __fspath__(self) -> str:
        return self.name

    def __str__(self) -> str:
        return self.name


def has_signature(start: bytes) -> bool:
    return start[128:132] == b"DICM"


def is_dicom(path: str) -> bool:
    """By its content. Scanners write such files under any name."""
    try:
        with open(path, "rb") as file:
            return has_signature(file.read(132)) and os.path.basename(path) != "DICOMDIR"
    except OSError:
        return False


def _tags(source: BinaryIO | str) -> Any:
    tags = medical("pydicom").dcmread(source, stop_before_pixels=True)
    if "Rows" not in tags:
        raise ValueError("a DICOM file without a picture")
    return tags


def _frames(tags: Any) -> int:
    return int(tags.get("NumberOfFrames") or 1)


def _of_frame(tags: Any, frame: int, sequence: str) -> Any:
    """An enhanced file states in a functional group what an ordinary one states at its top."""
    own = tags.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]
    groups = (*own, *tags.get("SharedFunctionalGroupsSequence", []))
    return next((group.get(sequence)[0] for group in groups if group.get(sequence)), tags)


def _is_mapped(scale: Any) -> bool:
    slope, intercept = scale.get("RescaleSlope") or 1, scale.get("RescaleIntercept") or 0
    return (slope, intercept) != (1, 0) or "ModalityLUTSequence" in scale


def _rescaled(x: np.ndarray, scale: Any) -> np.ndarray:
    if scale.get("ModalityLUTSequence"):
        return np.asarray(medical("pydicom").pixels.apply_modality_lut(x, scale))
    return x * float(scale.get("RescaleSlope") or 1) + float(scale.get("RescaleIntercept") or 0)


def _place(tags: Any, frame: int = 0) -> float | None:
    """How far a slice lies along its own normal."""
    position = _of_frame(tags, frame, "PlanePositionSequence").get("ImagePositionPatient")
    axes = _of_frame(tags, frame, "PlaneOrientationSequence").get("ImageOrientationPatient")
    if not position:
        return None
    normal = np.cross(*np.array(axes or [1, 0, 0, 0, 1, 0], float).reshape(2, 3))
    return float(normal @ np.array(position, float))


def _spacing(tags: Any, places: Sequence[float | None]) -> tuple[float, ...]:
    measures = _of_frame(tags, 0, "PixelMeasuresSequence")
    within = [float(size) for size in measures.get("PixelSpacing") or (0, 0)]
    if len(places) == 1:
        return stated_spacing(*within)
    between = 0.0 if None in places else float(np.median(np.abs(np.diff(np.array(places)))))
    stated = measures.get("SpacingBetweenSlices") or measures.get("SliceThickness") or 0
    return stated_spacing(between or abs(float(stated)), *within)


def opened(stream: BinaryIO | str) -> Scan:
    pydicom, tags = medical("pydicom"), _tags(stream)
    frames, meaning = _frames(tags), tags.PhotometricInterpretation
    palette = meaning == "PALETTE COLOR"
    stack = (frames, tags.Rows, tags.Columns, 3 if palette else tags.SamplesPerPixel)
    scales = [_of_frame(tags, k, "PixelValueTransformationSequence") for k in range(frames)]
    mapped, shape = any(map(_is_mapped, scales)), stack[frames == 1 :]
    top = -1 if tags.PixelRepresentation else 2**tags.BitsStored - 1

    def values() -> np.ndarray:
        if not isinstance(stream, str):
            stream.seek(0)
        x = pydicom.dcmread(stream).pixel_array
        if palette:
            x = pydicom.pixels.apply_color_lut(x, tags)[..., :3]
            return (x >> 8 * (x.itemsize - 1)).astype("uint8").reshape(shape)
        if mapped:
            x = np.stack(list(map(_rescaled, x.reshape(stack), scales)))
        return (top - x if meaning == "MONOCHROME1" else x).reshape(shape)

    def as_pixels(x: np.ndarray) -> np.ndarray:
        low, high = _shown_range(tags, x, mapped)
        if meaning == "MONOCHROME1":
            low, high = top - high, top - low
        return np.rint(np.clip((x.astype("float32") - low) / (high - low), 0, 1) * 255).astype("B")

    deep = (tags.BitsAllocated > 8 or mapped or bool(tags.PixelRepresentation)) and not palette
    return Scan(
        shape,
        deep,
        values,
        8 if mapped else -(-tags.BitsAllocated // 8),
        _spacing(tags, [_place(tags, k) for k in range(frames)]),
        as_pixels if deep else None,
        str(tags.get("PatientID") or tags.get("PatientName") or ""),
        str(tags.get("StudyInstanceUID") or tags.get("SeriesInstanceUID") or ""),
    )


def _shown_range(tags: Any, x: np.ndarray, mapped: bool) -> tuple[float, float]:
    """The values that are black and white: by the file's window, or else by its number of bits."""
    window = _of_frame(tags, 0, "FrameVOILUTSequence")
    if window.get("WindowWidth") and window.get("WindowCenter") is not None:
        centre, width = (
            float(np.ravel(window[k].value)[0]) for k in ("WindowCenter", "WindowWidth")
        )
        return centre - width / 2, centre + width / 2
    white = 2 ** (tags.BitsStored - tags.PixelRepresentation) - 1
    if mapped or x.min() < 0 or 0 < x.max() < _DARK * white:
        raise ValueError(
            f"it holds values from {x.min():g} to {x.max():g} and states no window, but 8-bit "
            "pixels are needed; convert it as the model's training images were converted"
        )
    return 0, white


def opened_series(series: Series) -> Scan:
    """The slices are ordered by their places, or else by their numbers."""
    tags = [_tags(file) for file in series.files]
    places = [_place(one) for one in tags]
    keys: list[Any] = places if None not in places else [one.get("InstanceNumber") for one in tags]
    if None in keys or len(set(keys)) < len(keys):
        raise ValueError(
            "the slices of this series do not each state a position or a number of their own"
        )
    order = np.argsort(keys).tolist()
    slices = [opened(series.files[k]) for k in order]
    if len({one.shape for one in slices}) > 1:
        raise ValueError("the slices of this series differ in size")
    return slices[len(slices) // 2]._replace(
        shape=(len(slices), *slices[0].shape),
        values=lambda: np.stack([one.values() for one in slices]),
        spacing=_spacing(tags[0], [places[k] for k in order]),
    )


def series_among(files: Sequence[str]) -> dict[str | Series, list[int]]:
    """Each series in a folder, and each other file, with its places among the `files`."""
    found = collections.defaultdict(list)
    for place, file in enumerate(files):
        found[_series_key(file)].append(place)
    in_folder = collections.Counter(os.path.dirname(files[rows[0]]) for rows in found.values())
    samples: dict[str | Series, list[int]] = {}
    for rows in found.values():
        first, folder = files[rows[0]], os.path.dirname(files[rows[0]])
        series = Series(folder if in_folder[folder] == 1 else first, tuple(files[k] for k in rows))
        samples[series if len(rows) > 1 else first] = rows
    return samples


def _series_key(file: str) -> tuple[str, ...]:
    if not is_dicom(file):
        return (file,)
    medical("pydicom")
    try:
        with quietly():
            tags = _tags(file)
    except Exception:  # reading it as a sample reports the damage
        return (file,)
    own = (str(tags.get(name, "")) for name in ("PatientID", "SeriesInstanceUID"))
    return (file,) if _frames(tags) > 1 else (os.path.dirname(file), *own)
