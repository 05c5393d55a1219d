"""DICOM and NIfTI files."""

import collections
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from keras_capsules.data.formats._scan import (
    Scan,
    import_medical,
    reorient,
    silence_libraries,
    valid_spacing,
)

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")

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


def has_dicom_signature(start: bytes) -> bool:
    return start[128:132] == b"DICM"


def is_dicom(path: str) -> bool:
    """Recognise a DICOM file by its content. Scanners write such files under any name."""
    try:
        with open(path, "rb") as file:
            return has_dicom_signature(file.read(132)) and os.path.basename(path) != "DICOMDIR"
    except OSError:
        return False


def _tags(source: BinaryIO | str) -> Any:
    tags = import_medical("pydicom").dcmread(source, stop_before_pixels=True)
    if "Rows" not in tags:
        raise ValueError("a DICOM file without a picture")
    return tags


def _num_frames(tags: Any) -> int:
    return int(tags.get("NumberOfFrames") or 1)


def _frame_tags(tags: Any, frame: int, sequence: str) -> Any:
    """Return a frame's functional group in an enhanced file, and otherwise the file's own tags."""
    per_frame = tags.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]
    groups = (*per_frame, *tags.get("SharedFunctionalGroupsSequence", []))
    return next((group.get(sequence)[0] for group in groups if group.get(sequence)), tags)


def _is_mapped(scale: Any) -> bool:
    slope, intercept = scale.get("RescaleSlope") or 1, scale.get("RescaleIntercept") or 0
    return (slope, intercept) != (1, 0) or "ModalityLUTSequence" in scale


def _rescaled(x: np.ndarray, scale: Any) -> np.ndarray:
    if scale.get("ModalityLUTSequence"):
        return np.asarray(import_medical("pydicom").pixels.apply_modality_lut(x, scale))
    return x * float(scale.get("RescaleSlope") or 1) + float(scale.get("RescaleIntercept") or 0)


def _directions(tags: Any) -> np.ndarray:
    """Return the directions in which the slices, the rows and the columns follow one another."""
    axes = _frame_tags(tags, 0, "PlaneOrientationSequence").get("ImageOrientationPatient")
    across, down = np.array(axes or [1, 0, 0, 0, 1, 0], float).reshape(2, 3)
    return np.array([np.cross(across, down), down, across])


def _position(tags: Any, frame: int = 0) -> float | None:
    """Return how far a slice lies along its own normal."""
    position = _frame_tags(tags, frame, "PlanePositionSequence").get("ImagePositionPatient")
    return float(_directions(tags)[0] @ np.array(position, float)) if position else None


def _spacing(tags: Any, positions: Sequence[float | None]) -> tuple[float, ...]:
    measures = _frame_tags(tags, 0, "PixelMeasuresSequence")
    within = [float(size) for size in measures.get("PixelSpacing") or (0, 0)]
    if len(positions) == 1:
        return valid_spacing(*within)
    between = 0.0 if None in positions else float(np.median(np.abs(np.diff(np.array(positions)))))
    nominal = measures.get("SpacingBetweenSlices") or measures.get("SliceThickness") or 0
    return valid_spacing(between or abs(float(nominal)), *within)


def open_dicom(stream: BinaryIO | str, version: int) -> Scan:
    scan = _open_unoriented(stream, tags := _tags(stream), version)
    return scan if version == 1 else reorient(scan, _directions(tags)[4 - len(scan.shape) :])


def _open_unoriented(stream: BinaryIO | str, tags: Any, version: int) -> Scan:
    """Open a file with its stored axes. Frames with distinct positions are sorted by them."""
    pydicom = import_medical("pydicom")
    frames, meaning = _num_frames(tags), tags.PhotometricInterpretation
    palette = meaning == "PALETTE COLOR"
    stack = (frames, tags.Rows, tags.Columns, 3 if palette else tags.SamplesPerPixel)
    scales = [_frame_tags(tags, k, "PixelValueTransformationSequence") for k in range(frames)]
    mapped, shape = any(map(_is_mapped, scales)), stack[frames == 1 :]
    top = -1 if tags.PixelRepresentation else 2**tags.BitsStored - 1
    positions: list[Any] = [_position(tags, k) for k in range(frames)]
    has_positions = version > 1 and None not in positions and len(set(positions)) == frames
    order = np.argsort(positions) if has_positions else np.arange(frames)

    def values() -> np.ndarray:
        if not isinstance(stream, str):
            stream.seek(0)
        x = pydicom.dcmread(stream).pixel_array
        if palette:
            x = pydicom.pixels.apply_color_lut(x, tags)[..., :3]
            return (x >> 8 * (x.itemsize - 1)).astype("uint8").reshape(stack)[order].reshape(shape)
        if mapped:
            x = np.stack(list(map(_rescaled, x.reshape(stack), scales)))
        return (top - x if meaning == "MONOCHROME1" else x).reshape(stack)[order].reshape(shape)

    def as_pixels(x: np.ndarray) -> np.ndarray:
        inverted = meaning == "MONOCHROME1"
        shown = _apply_voi_curve(tags, top - x if inverted else x) if version > 1 else None
        if shown is not None:
            return np.rint(255 * (1 - shown if inverted else shown)).astype("B")
        low, high = _shown_range(tags, x, mapped)
        if inverted:
            low, high = top - high, top - low
        return np.rint(np.clip((x.astype("float32") - low) / (high - low), 0, 1) * 255).astype("B")

    deep = (tags.BitsAllocated > 8 or mapped or bool(tags.PixelRepresentation)) and not palette
    return Scan(
        shape,
        deep,
        values,
        8 if mapped else -(-tags.BitsAllocated // 8),
        _spacing(tags, [positions[k] for k in order]),
        as_pixels if deep else None,
        str(tags.get("PatientID") or tags.get("PatientName") or ""),
        str(tags.get("StudyInstanceUID") or tags.get("SeriesInstanceUID") or ""),
    )


def _window(tags: Any) -> tuple[float, float] | None:
    """Return the centre and the width of the first window that the file states."""
    settings = _frame_tags(tags, 0, "FrameVOILUTSequence")
    if not settings.get("WindowWidth") or settings.get("WindowCenter") is None:
        return None
    return float(np.ravel(settings.WindowCenter)[0]), float(np.ravel(settings.WindowWidth)[0])


def _apply_voi_curve(tags: Any, x: np.ndarray) -> np.ndarray | None:
    """Return brightness from 0 to 1, if the file states a sigmoid window or only a VOI LUT."""
    settings, window = _frame_tags(tags, 0, "FrameVOILUTSequence"), _window(tags)
    if window and settings.get("VOILUTFunction") == "SIGMOID":
        return np.asarray(0.5 + 0.5 * np.tanh(2 * (x - window[0]) / window[1]))
    if window or not settings.get("VOILUTSequence"):
        return None
    lut = settings.VOILUTSequence[0]
    (_, first, bits), data = lut.LUTDescriptor, lut.LUTData
    table = np.frombuffer(data, "<u2") if isinstance(data, bytes) else np.ravel(data)
    indices = np.rint(x.astype("float32") - first).clip(0, len(table) - 1).astype(int)
    return np.asarray(np.minimum(table[indices] / (2**bits - 1), 1))


def _shown_range(tags: Any, x: np.ndarray, mapped: bool) -> tuple[float, float]:
    """Return the values of black and white: by the file's window, or else by its bits."""
    if window := _window(tags):
        return window[0] - window[1] / 2, window[0] + window[1] / 2
    white = 2 ** (tags.BitsStored - tags.PixelRepresentation) - 1
    if mapped or x.min() < 0 or 0 < x.max() < _DARK * white:
        raise ValueError(
            f"it holds values from {x.min():g} to {x.max():g} and states no window, but 8-bit "
            "pixels are needed; convert it as the model's training images were converted"
        )
    return 0, white


def open_series(series: Series, version: int) -> Scan:
    """Open slices as one volume, in the order of their positions, or else of their numbers."""
    tags = [_tags(file) for file in series.files]
    positions = [_position(one) for one in tags]
    keys: list[Any] = (
        positions if None not in positions else [one.get("InstanceNumber") for one in tags]
    )
    if None in keys or len(set(keys)) < len(keys):
        raise ValueError(
            "the slices of this series do not each state a position or a number of their own"
        )
    order = np.argsort(keys).tolist()
    slices = [_open_unoriented(series.files[k], tags[k], version) for k in order]
    if len({one.shape for one in slices}) > 1:
        raise ValueError("the slices of this series differ in size")
    scan = slices[len(slices) // 2]._replace(
        shape=(len(slices), *slices[0].shape),
        values=lambda: np.stack([one.values() for one in slices]),
        spacing=_spacing(tags[0], [positions[k] for k in order]),
    )
    return scan if version == 1 else reorient(scan, _directions(tags[0]))


def group_into_series(files: Sequence[str]) -> dict[str | Series, list[int]]:
    """Return each series in a folder, and each other file, with its indices in `files`."""
    series_rows = collections.defaultdict(list)
    for row, file in enumerate(files):
        series_rows[_series_key(file)].append(row)
    in_folder = collections.Counter(os.path.dirname(files[x[0]]) for x in series_rows.values())
    samples: dict[str | Series, list[int]] = {}
    for rows in series_rows.values():
        first, folder = files[rows[0]], os.path.dirname(files[rows[0]])
        series = Series(folder if in_folder[folder] == 1 else first, tuple(files[k] for k in rows))
        samples[series if len(rows) > 1 else first] = rows
    return samples


def _series_key(file: str) -> tuple[str, ...]:
    if not is_dicom(file):
        return (file,)
    import_medical("pydicom")
    try:
        with silence_libraries():
            tags = _tags(file)
    except Exception:  # reading it as a sample reports the damage
        return (file,)
    values = (str(tags.get(name, "")) for name in ("PatientID", "SeriesInstanceUID"))
    return (file,) if _num_frames(tags) > 1 else (os.path.dirname(file), *values)


# NIfTI files. Their axes become those of DICOM, however they are stored.

NIFTI_SUFFIXES = (".nii", ".nii.gz")

_MILLIMETRES = {"meter": 1000.0, "micron": 0.001}


def open_nifti(name: str, version: int) -> Scan:
    nibabel = import_medical("nibabel")
    image = nibabel.load(name, mmap=False)
    if not 2 <= len(image.shape) <= 4:
        raise ValueError(f"its shape is {image.shape}; keep 2 to 4 axes")
    stored = (*image.shape, 1, 1)[:4]
    orientation = nibabel.io_orientation(image.affine)
    axes = np.argsort(orientation[:, 0]).tolist()
    for axis in [axis for axis in axes if stored[axis] == 1][:1]:  # one slice
        axes.remove(axis)
    shape, data = (*(stored[axis] for axis in axes), stored[3]), image.dataobj

    def values() -> np.ndarray:
        oriented = nibabel.apply_orientation(np.asarray(data).reshape(stored), orientation)
        return oriented.reshape(shape)

    unit = _MILLIMETRES.get(image.header.get_xyzt_units()[0], 1.0)
    spacing = valid_spacing(*unit * nibabel.affines.voxel_sizes(image.affine)[axes])
    scaled = (data.slope, data.inter) != (1, 0)
    deep = data.dtype != np.uint8 or scaled
    scan = Scan(shape, deep, values, 8 if scaled else data.dtype.itemsize, spacing)
    right_front_up = np.diag([-1, -1, 1])[orientation[axes, 0].astype(int)]
    return scan if version == 1 else reorient(scan, right_front_up)
