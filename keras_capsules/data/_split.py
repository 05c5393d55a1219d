"""Loaded data, and its batches."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from keras import ops

from keras_capsules import _checks
from keras_capsules._backend import Tensor, import_tensorflow, tensorflow
from keras_capsules.data._augment import AUGMENTATIONS, TURNS, augmented, crop
from keras_capsules.data._classes import class_counts
from keras_capsules.data._contract import Contents
from keras_capsules.data._feeding import as_dataset
from keras_capsules.data._pool import SPLITS, Division, Pool, Roster
from keras_capsules.data._store import blocks, rows_of
from keras_capsules.data._values import span_of
from keras_capsules.evaluation import aligned_table
from keras_capsules.task import EIGHT_BITS, Reading, Samples, kind_of, spelled

if TYPE_CHECKING:
    import tensorflow as tf


class Split:
    """The training, validation or test part of `ImageData`.

    Attributes:
        images: `(count, *image_shape)`: uint8 pixels, or float32 values as they were stored.
            Above 512 MB, and for a large `.npy` file, this is not an array but an object on disk
            that can be indexed like one.
        labels: Class numbers `(count,)`, or multi-hot rows `(count, classes)`.
        groups: Each sample's patient, lesion or the like, or None if none were found.
        names: Each sample's file within the source, or its array and its row from 1, as `test:7`.
    """

    def __init__(
        self,
        images: Samples,
        roster: Roster,
        source: Contents,
    ) -> None:
        self.images = images
        self.labels = roster.labels
        self.groups = roster.groups
        self.names = roster.names
        self._roster = roster
        self._digits = source.digits
        self._size = (source.crop,) * 2 if source.crop else images.shape[1:-1]
        self._reading: Reading | None = None
        self._classes = len(source.class_names or ())

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def units(self) -> np.ndarray | None:
        """What an interval draws as one: each sample's group, or without groups its copies."""
        _, first, which = np.unique(self._roster.copies, return_index=True, return_inverse=True)
        plain = self.groups is not None or len(first) == len(self)
        return self.groups if plain else self.names[first[which]]

    def dataset(
        self,
        *,
        batch_size: int = 64,
        shuffle: bool = False,
        augment: Sequence[str] = (),
        seed: int = 0,
    ) -> tf.data.Dataset:
        """A `tf.data.Dataset` of `(images, labels)` batches, of known length.

        Args:
            batch_size: Images in each batch. The last may be short.
            shuffle: Use a new order on each pass.
            augment: Any of `"shift"` (up to a tenth of each side), `"flip"` (left to right),
                `"mirror"` (along any axis), `"warp"` (turn and stretch a little), `"turn"` (by any
                angle), `"jitter"` (turn by up to 22.5°), `"light"` (brightness and contrast) and
                `"cutout"` (blank a third of each side).
            seed: For the order and the augmentation.
        """
        import_tensorflow(
            "`dataset`", "Pass `images` and `labels` to `fit`, or use `training.train`."
        )
        self._check(batch_size, augment)
        passes = itertools.count()

        def batches() -> Iterator[tuple[np.ndarray, ...]]:
            rng = np.random.default_rng([seed, next(passes)])
            order = rng.permutation(len(self)) if shuffle else np.arange(len(self))
            for start in range(0, len(self), batch_size):
                images, labels = self._batch(order[start : start + batch_size], augment, rng)
                yield (images if tensorflow() else ops.convert_to_numpy(images)), labels

        shapes = (*self._size, self.images.shape[-1]), self.labels.shape[1:]
        parts = [((None, *shapes[0]), self.images.dtype.name), ((None, *shapes[1]), "int32")]
        dataset = as_dataset(batches, parts, -(-len(self) // batch_size))
        dataset.reading = self._reading  # for a classifier's `fit`
        return dataset

    def _by_step(
        self, batch_size: int, augment: Sequence[str], seed: int, balance: bool
    ) -> Callable[[int], tuple[Tensor, ...]]:
        """Full training batches that depend only on the seed and the step, so a run can resume.

        An epoch's last batch is filled up from its first images. `balance` adds sample weights
        that give each class the same total weight.
        """
        self._check(batch_size, augment)
        steps = -(-len(self) // batch_size)
        weights = self._balancing_weights() if balance else None

        @functools.lru_cache(maxsize=1)
        def order(epoch: int) -> np.ndarray:
            shuffled = np.random.default_rng([seed, epoch]).permutation(len(self))
            return np.resize(shuffled, (steps, batch_size))

        def at_step(step: int) -> tuple[Tensor, ...]:
            epoch, place = divmod(step, steps)
            rows, rng = order(epoch)[place], np.random.default_rng([seed, epoch, place + 1])
            batch = self._batch(rows, augment, rng)
            return batch if weights is None else (*batch, weights[rows])

        return at_step

    def _balancing_weights(self) -> np.ndarray:
        rarity = 1 / np.maximum(class_counts(self.labels, self._classes), 1)
        if self.labels.ndim == 1:
            weights = rarity[self.labels]
        else:  # an image counts as much as its rarest class
            weights = np.maximum((self.labels * rarity).max(axis=1), 1 / len(self))
        return (weights / weights.mean()).astype("float32")

    def _check(self, batch_size: int, augment: Sequence[str]) -> None:
        _checks.whole("batch_size", batch_size)
        if isinstance(augment, str):
            raise ValueError(f"`augment` must be a list of names, such as [{augment!r}].")
        for name in augment:
            _checks.choice("augment", name, AUGMENTATIONS)
            if name in TURNS and len(self._size) == 1:
                raise ValueError(f"A signal cannot be turned. Leave {name!r} out of `augment`.")
        if self._digits and (mirroring := {"flip", "mirror"} & set(augment)):
            raise ValueError(
                f"These images are digits, which mirroring spoils. Leave out `{min(mirroring)}`."
            )

    def _batch(
        self, indices: np.ndarray, augment: Sequence[str], rng: np.random.Generator
    ) -> tuple[Tensor, np.ndarray]:
        images = self.images[indices]
        if images.shape[1:-1] != self._size:
            images = crop(images, self._size, rng)
        return augmented(images, augment, rng, is_sideways(self)), self.labels[indices].astype(
            "int32"
        )


def is_sideways(split: Split) -> bool:
    """Whether its samples' first side runs from left to right, as NIfTI files are read."""
    return str(split.names[0]).lower().endswith((".nii", ".nii.gz"))


def split_of(pool: Pool, rows: np.ndarray, centred: bool = True) -> Split:
    """`centred` takes the middle of samples that training crops at random."""
    images = rows_of(pool.images, rows)
    if centred and (side := pool.source.crop):
        middle = slice(start := (images.shape[1] - side) // 2, start + side)
        images = images[:][:, middle, middle]
    split = Split(images, pool.roster[rows], pool.source)
    split._reading = pool.form.reading
    return split


def _remarks(roster: Roster, division: Division) -> Iterator[str]:
    if len(later := np.flatnonzero(roster.copies != np.arange(len(roster)))):
        copy, original = roster.names[[later[0], roster.copies[later[0]]]]
        yield f"{len(later):,} sample(s) are copies of others, as {copy} is of {original}."
    if leaks := [row for row in sorted(division.dropped) if roster.hashes[row]]:
        yield (
            f"{len(leaks):,} sample(s) are dropped to keep the splits apart. For example, "
            f"{roster.names[leaks[0]]} is {division.dropped[leaks[0]]}. A run lists them in "
            "samples.csv."
        )


class ImageData:
    """What `load` returns. `print` it to see the shape, and each class's counts.

    Attributes:
        train, validation, test: A `Split` each. With a `validation_fraction` of 0, one is empty.
        class_names: In the order of the class numbers.
        image_shape: Of one sample in a batch, with its channel axis.
        reading: How the samples were brought to that shape. A model takes it from a run, or
            from `fit` on a split's `dataset`. Otherwise set `model.reading = data.reading`.
        sample_kind: `"signal"`, `"image"` or `"volume"`.
        pixel_range: `(0, 255)` for 8-bit pixels, and otherwise the training values' own range.
        layout: The name of the reader that was used.
        notes: Sentences that say which reading was taken.
        multi_label: Whether an image may have several labels.
    """

    def __init__(self, pool: Pool, division: Division) -> None:
        self.train, self.validation, self.test = (
            split_of(pool, division.rows[name], centred=name != "train") for name in SPLITS
        )
        self.class_names = list(pool.source.class_names or ())
        self.image_shape = tuple(self.test.images.shape[1:])
        self.reading = pool.form.reading
        self.multi_label: bool = self.train.labels.ndim == 2
        self.sample_kind = kind_of(self.image_shape)
        self.pixel_range = EIGHT_BITS
        if self.train.images.dtype != np.uint8:
            span = span_of(self.train.images, "The training data")
            self.pixel_range = (span.low, span.high if span.high > span.low else span.low + 1)
        self.layout = pool.layout
        self.notes = [*pool.source.notes, *_remarks(pool.roster, division)]
        self._pool, self._division, self._source = pool, division, pool.source
        self._arguments = pool.arguments

    @functools.cached_property
    def _fingerprint(self) -> str:
        """Tells whether stored runs and searches were made with this data."""
        digest = hashlib.sha256(ascii((self.class_names, self.image_shape)).encode())
        for split in (self.train, self.validation, self.test):
            digest.update(split.labels.astype("<i4").tobytes())
            for block in blocks(split.images):
                digest.update(block.tobytes())
        return digest.hexdigest()

    def __str__(self) -> str:
        splits = (self.train, self.validation, self.test)
        counts = np.stack([class_counts(s.labels, len(self.class_names)) for s in splits], axis=1)
        rows = [
            ("class", "train", "validation", "test"),
            *((name, *row) for name, row in zip(self.class_names, counts.tolist(), strict=True)),
            (f"{self.sample_kind}s", *map(len, splits)),
        ]
        kind = "classes, several for each image" if self.multi_label else "classes"
        title = f"{spelled(self.image_shape)} {self.sample_kind}s, {len(self.class_names)} {kind}"
        table = aligned_table([(f"  {name}", f"{a:>7} {b:>10} {c:>8}") for name, a, b, c in rows])
        return "\n".join([title, table, *self.notes])
