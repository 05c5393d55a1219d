"""The samples that a model has learned from, which can never be its test.

A run folder keeps a *mark* of each such sample and group, which is five bytes of a hash. It also
keeps the images' sketches, which find copies that were saved again or resized. Both can reveal who
was in the data, so neither may enter a model file or an export.
"""

import base64
import dataclasses
import hashlib
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from keras_capsules._files import atomic_path
from keras_capsules.data import _copies, _record, _splits
from keras_capsules.data._copies import SKETCH_SIZE
from keras_capsules.data._dataset import ImageData, Split
from keras_capsules.data._unlabelled import Unlabelled

_MARK_BYTES = 5
_KNOWN = "known to the model that this run starts from"


@dataclasses.dataclass(frozen=True)
class _Memory:
    """The marks and the sketches of the samples that a model used in one way."""

    marks: frozenset[bytes] = frozenset()
    sketches: np.ndarray = dataclasses.field(
        default_factory=lambda: np.empty((0, SKETCH_SIZE), "f")
    )

    @classmethod
    def of(cls, table: pd.DataFrame, sketches: np.ndarray) -> Self:
        """Remember a table's samples. The `sketches` are those of its rows."""
        distinct = sketches[~table["hash"].duplicated().to_numpy()]
        marks = frozenset([*_sample_marks(table), *_group_marks(table)])
        return cls(marks, distinct[distinct.any(axis=1)].reshape(-1, SKETCH_SIZE))

    def __or__(self, other: Self) -> Self:
        if other.marks <= self.marks and len(other.sketches) <= len(self.sketches):
            return self
        return type(self)(self.marks | other.marks, np.vstack([self.sketches, other.sketches]))

    def are_copies(self, table: pd.DataFrame, sketches: np.ndarray) -> np.ndarray:
        copied = np.array([mark in self.marks for mark in _sample_marks(table)], bool)
        if (known := len(self.sketches)) and sketches.size:
            _, first, which = np.unique(table["hash"], return_index=True, return_inverse=True)
            alike = _copies.near_copies(np.vstack([self.sketches, sketches[first]]))
            copied |= (alike[known:] < known)[which]
        return copied

    def share_groups(self, table: pd.DataFrame) -> np.ndarray:
        return np.array([mark in self.marks for mark in _group_marks(table)] or [False])


def _sample_marks(table: pd.DataFrame) -> list[bytes]:
    return [bytes.fromhex(key[: 2 * _MARK_BYTES]) for key in table["hash"]]


def _group_marks(table: pd.DataFrame) -> list[bytes]:
    """Return each row's mark. A group that is named after a sample is marked by that one's hash."""
    if (table["group"] == "").all():
        return []
    hashes = dict(zip(table["name"], table["hash"], strict=True))
    texts = (hashes.get(group) or group.casefold() for group in map(str, table["group"]))
    return [hashlib.sha256(ascii(text).encode()).digest()[:_MARK_BYTES] for text in texts]


def _readable(samples: ImageData | Split) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the rows of the readable samples, and their sketches."""
    table = samples._table[samples._table["hash"] != ""]
    return table, samples._decoded.sketches[table.index]


@dataclasses.dataclass(frozen=True)
class SeenSamples:
    """The samples that a model was trained on, and those that it was validated on."""

    trained: _Memory = dataclasses.field(default_factory=_Memory)
    validated: _Memory = dataclasses.field(default_factory=_Memory)

    @classmethod
    def of(cls, data: ImageData) -> Self:
        return cls(_Memory.of(*_readable(data.train)), _Memory.of(*_readable(data.validation)))

    @classmethod
    def of_all(cls, data: ImageData) -> Self:
        """Count every sample as seen, for a model of which only the source is known."""
        return cls(_Memory.of(*_readable(data)))

    @classmethod
    def listed_in(cls, file: Path) -> Self:
        """Read a run's `samples.csv`, which holds no sketches."""
        record = _record.read_sample_table(file)
        tables = (record[record["split"] == split] for split in ("train", "validation"))
        return cls(*(_Memory.of(table, np.empty((len(table), 0))) for table in tables))

    @classmethod
    def load(cls, file: Path) -> Self:
        memories = []
        try:
            with np.load(file) as arrays:
                for k, text in enumerate(arrays["marks"].tolist()):
                    marks = np.frombuffer(base64.b64decode(text), f"V{_MARK_BYTES}").tolist()
                    sketches = _unpack(arrays[f"waves{k}"], arrays[f"shades{k}"])
                    memories.append(_Memory(frozenset(marks), sketches))
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{file} is damaged ({error}). Copy it again, or remove it.") from None
        return cls(*memories)

    def __bool__(self) -> bool:
        return bool(self.trained.marks)

    def __or__(self, other: Self) -> Self:
        return type(self)(self.trained | other.trained, self.validated | other.validated)

    def save(self, file: Path) -> None:
        memories = (self.trained, self.validated)
        marks = [base64.b64encode(b"".join(sorted(memory.marks))) for memory in memories]
        arrays: dict[str, Any] = {"marks": np.array(marks, "S")}
        for k, memory in enumerate(memories):
            arrays[f"waves{k}"], arrays[f"shades{k}"] = _pack(memory.sketches)
        with atomic_path(file) as draft:
            np.savez_compressed(draft, **arrays)

    def among(self, split: Split, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the copies of seen samples, and of others that share a group or values.

        Samples that were only validated on may be the split called `"validation"` again.
        """
        memory = self.trained if name == "validation" else self.trained | self.validated
        copied = memory.are_copies(*_readable(split))
        related, rows = memory.share_groups(split._table), split._table.index
        if overlaps := split._decoded.overlaps:
            chosen = np.isin(np.arange(len(split._decoded.labels)), rows[copied])
            related = related | overlaps.near(chosen)[rows]
        return copied, related & ~copied

    def knows(self, samples: Sequence[Unlabelled], groups: Mapping[str, str]) -> np.ndarray:
        """Return a mask of the samples that were seen, or whose group was. `groups` are by hash."""
        table = pd.DataFrame([(x.name, x.identity.hash) for x in samples], columns=["name", "hash"])
        table["group"] = [groups.get(x.identity.hash) or x.name for x in samples]
        sketches = _copies.stack_sketches([x.identity.sketch[None] for x in samples])
        memory = self.trained | self.validated
        return np.asarray(memory.are_copies(table, sketches) | memory.share_groups(table))


def _pack(sketches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Store each wave in a byte, with finer steps for the weak ones."""
    waves, contrast = sketches[:, :-3], np.linalg.norm(sketches[:, :-3], axis=1, keepdims=True)
    roots = np.sign(waves) * np.sqrt(np.abs(waves) / np.maximum(contrast, 1e-30))
    return np.rint(127 * roots).astype("int8"), np.hstack([contrast, sketches[:, -3:]])


def _unpack(waves: np.ndarray, shades: np.ndarray) -> np.ndarray:
    roots = waves.astype("float32") / 127
    return np.hstack([roots * np.abs(roots) * shades[:, :1], shades[:, 1:]])


def part_of(split: Split, kept: np.ndarray) -> Split:
    part = Split(split._table[kept], split._decoded)
    part.labels = split.labels[kept]
    return part


def without_seen(data: ImageData, earlier: SeenSamples) -> ImageData:
    """Drop the validation and test samples that the model to be trained knows already.

    Also drop any copies of training samples that a stored run had in its test split.
    """
    table = data._table
    before = {name: _record.rows_in(table, name) for name in _record.SPLITS}
    rows, dropped = dict(before), dict[int, str]()
    # Any two hospitals have a patient 7, so groups count only where the data sets share a sample.
    related = bool(earlier) and earlier.trained.are_copies(*_readable(data)).any()
    for name in ("validation", "test"):
        known = {}
        if earlier:
            copied, grouped = earlier.among(getattr(data, name), name)
            known = dict.fromkeys(rows[name][copied | (grouped & related)].tolist(), _KNOWN)
        if 2 * len(known) > len(rows[name]):
            raise ValueError(
                f"The model that this run starts from has learned from {len(known):,} of the "
                f"{len(rows[name]):,} {name} samples or their groups, so the scores would be too "
                "high. Use the splits of its own run (the same --seed and fractions, and no "
                "--folds), or start from a model that has not seen this data."
            )
        for other in ("train", "validation") if name == "test" else ():
            known |= _splits.related_rows(table, rows[name], before[other], other)
        rows[name], dropped = rows[name][~np.isin(rows[name], list(known))], dropped | known
    if not len(rows["test"]):
        raise ValueError("Each test sample of this run is a copy of a training one. Start anew.")
    if not dropped:
        return data
    return ImageData(_record.with_splits(table, rows, dropped), data._decoded, data._group_notes)
