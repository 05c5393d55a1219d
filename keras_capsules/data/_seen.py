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

from keras_capsules._files import staged
from keras_capsules.data import _copies, _dividing
from keras_capsules.data._contract import Contents
from keras_capsules.data._identity import SKETCH, joined
from keras_capsules.data._pool import Division, Roster
from keras_capsules.data._record import read_record
from keras_capsules.data._split import ImageData, Split
from keras_capsules.data._store import rows_of
from keras_capsules.data._unlabelled import Unlabelled

_MARK = 5  # bytes
_KNOWN = "known to the model that this run starts from"


@dataclasses.dataclass(frozen=True)
class _Use:
    """The samples that a model used in one way."""

    marks: frozenset[bytes] = frozenset()
    sketches: np.ndarray = dataclasses.field(default_factory=lambda: np.empty((0, SKETCH), "f"))

    @classmethod
    def of(cls, roster: Roster) -> Self:
        distinct = roster.sketches[np.unique(roster.hashes, return_index=True)[1]]
        marks = frozenset([*_sample_marks(roster), *_group_marks(roster)])
        return cls(marks, distinct[distinct.any(axis=1)].reshape(-1, SKETCH))

    def __or__(self, other: Self) -> Self:
        if other.marks <= self.marks and len(other.sketches) <= len(self.sketches):
            return self
        return type(self)(self.marks | other.marks, np.vstack([self.sketches, other.sketches]))

    def copied_in(self, roster: Roster) -> np.ndarray:
        found = np.array([mark in self.marks for mark in _sample_marks(roster)], bool)
        if (known := len(self.sketches)) and roster.sketches.size:
            _, first, which = np.unique(roster.hashes, return_index=True, return_inverse=True)
            alike = _copies.alike(np.vstack([self.sketches, roster.sketches[first]]))
            found |= (alike[known:] < known)[which]
        return found

    def grouped_in(self, roster: Roster) -> np.ndarray:
        return np.array([mark in self.marks for mark in _group_marks(roster)] or [False])


def _sample_marks(roster: Roster) -> list[bytes]:
    return [bytes.fromhex(key[: 2 * _MARK]) for key in roster.hashes.tolist()]


def _group_marks(roster: Roster) -> list[bytes]:
    """A sample that is a group of its own is named for its file, which says nothing elsewhere."""
    if roster.groups is None:
        return []
    keys = zip(map(str, roster.groups.tolist()), roster.names, roster.hashes.tolist(), strict=True)
    texts = (own if group == name else group.casefold() for group, name, own in keys)
    return [hashlib.sha256(ascii(text).encode()).digest()[:_MARK] for text in texts]


@dataclasses.dataclass(frozen=True)
class Seen:
    trained: _Use = dataclasses.field(default_factory=_Use)
    validated: _Use = dataclasses.field(default_factory=_Use)

    @classmethod
    def of(cls, data: ImageData) -> Self:
        return cls(_Use.of(data.train._roster), _Use.of(data.validation._roster))

    @classmethod
    def of_all(cls, data: ImageData) -> Self:
        """For a model of which only the source is known, and not the splits."""
        roster = data._pool.roster
        return cls(_Use.of(roster[roster.hashes != ""]))

    @classmethod
    def listed_in(cls, file: Path) -> Self:
        """From a run's `samples.csv`, which holds no sketches."""
        record, uses = read_record(file), []
        for split in ("train", "validation"):
            own = record[record["split"] == split]
            names, groups, hashes = (own[key].to_numpy() for key in ("name", "group", "hash"))
            rows = np.arange(len(own))
            groups = np.where(groups == "", names, groups)
            uses.append(_Use.of(Roster(names, rows, groups, hashes, np.empty((len(own), 0)), rows)))
        return cls(*uses)

    @classmethod
    def _marked(cls, marks: Sequence[str]) -> Self:
        contents = [base64.b64decode(text) for text in marks]
        sets = (frozenset(x[k : k + _MARK] for k in range(0, len(x), _MARK)) for x in contents)
        return cls(*map(_Use, sets))

    @classmethod
    def load(cls, file: Path) -> Self:
        try:
            with np.load(file) as kept:
                found = cls._marked([text.decode() for text in kept["marks"].tolist()])
                first, second = (_unpacked(kept[f"waves{k}"], kept[f"shades{k}"]) for k in (0, 1))
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{file} is damaged ({error}). Copy it again, or remove it.") from None
        return cls(_Use(found.trained.marks, first), _Use(found.validated.marks, second))

    def __bool__(self) -> bool:
        return bool(self.trained.marks)

    def __or__(self, other: Self) -> Self:
        return type(self)(self.trained | other.trained, self.validated | other.validated)

    @property
    def marks(self) -> tuple[str, ...]:
        uses = (self.trained, self.validated)
        return tuple(base64.b64encode(b"".join(sorted(use.marks))).decode() for use in uses)

    def save(self, file: Path) -> None:
        arrays: dict[str, Any] = {"marks": np.array(self.marks, "S")}
        for k, use in enumerate((self.trained, self.validated)):
            arrays[f"waves{k}"], arrays[f"shades{k}"] = _packed(use.sketches)
        with staged(file) as draft:
            np.savez_compressed(draft, **arrays)

    def among(self, split: Split, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Which samples are copies of seen ones, and which others share a group with one.

        Samples that were only validated on may be the split called `"validation"` again.
        """
        use = self.trained if name == "validation" else self.trained | self.validated
        copied = use.copied_in(split._roster)
        return copied, use.grouped_in(split._roster) & ~copied

    def knows(self, samples: Sequence[Unlabelled], groups: Mapping[str, str]) -> np.ndarray:
        """Which samples it has seen, themselves or by their group. `groups` are by hash."""
        names = np.array([x.name for x in samples], object)
        hashes, sketches = zip(*(x.identity for x in samples), strict=True)
        own = np.array([groups.get(key) or name for key, name in zip(hashes, names, strict=True)])
        rows = np.arange(len(names))
        roster = Roster(
            names, rows, own, np.array(hashes), joined([x[None] for x in sketches]), rows
        )
        use = self.trained | self.validated
        return np.asarray(use.copied_in(roster) | use.grouped_in(roster))


def _packed(sketches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A byte for each wave, with finer steps for the weak ones."""
    waves, contrast = sketches[:, :-3], np.linalg.norm(sketches[:, :-3], axis=1, keepdims=True)
    roots = np.sign(waves) * np.sqrt(np.abs(waves) / np.maximum(contrast, 1e-30))
    return np.rint(127 * roots).astype("int8"), np.hstack([contrast, sketches[:, -3:]])


def _unpacked(waves: np.ndarray, shades: np.ndarray) -> np.ndarray:
    roots = waves.astype("float32") / 127
    return np.hstack([roots * np.abs(roots) * shades[:, :1], shades[:, 1:]])


def part_of(split: Split, kept: np.ndarray) -> Split:
    rows = np.flatnonzero(kept)
    return Split(rows_of(split.images, rows), split._roster[rows], Contents({}))


def without_seen(data: ImageData, earlier: Seen) -> ImageData:
    """Without the validation and test samples that the model to be trained knows already, and
    without any copies of training samples that a stored run had in its test split."""
    roster, before = data._pool.roster, data._division.rows
    rows, dropped = dict(before), dict[int, str]()
    # Any two hospitals have a patient 7, so groups count only where the data sets share a sample.
    related = bool(earlier) and earlier.trained.copied_in(roster).any()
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
            known |= _dividing.shared_with(roster, rows[name], before[other], other)
        rows[name], dropped = rows[name][~np.isin(rows[name], list(known))], dropped | known
    if not len(rows["test"]):
        raise ValueError("Each test sample of this run is a copy of a training one. Start anew.")
    if not dropped:
        return data
    return ImageData(data._pool, Division(rows, {**data._division.dropped, **dropped}))
