"""Loaded data, and its batches."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from keras import ops

from keras_capsules import _checks, _migrate
from keras_capsules._backend import Shape, Tensor, dataset_options, import_tensorflow, tensorflow
from keras_capsules.data import _record, _values
from keras_capsules.data._augment import AUGMENTATIONS, TURNS, augmented, crop
from keras_capsules.data._classes import class_counts
from keras_capsules.data._decode import Decoded
from keras_capsules.data._names import listing
from keras_capsules.data._record import SPLITS
from keras_capsules.data._store import Arranged, in_chunks, rows_of
from keras_capsules.evaluation import aligned_table
from keras_capsules.task import UINT8_RANGE, format_shape, sample_kind_of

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

    def __init__(self, table: pd.DataFrame, decoded: Decoded, centred: bool = True) -> None:
        """`centred` takes the middle of samples that training crops at random."""
        rows, side = table.index.to_numpy(), decoded.source.crop
        self.images = rows_of(decoded.images, rows)
        if centred and side:
            middle = slice(start := (self.images.shape[1] - side) // 2, start + side)
            self.images = self.images[:][:, middle, middle]
        self.labels = decoded.labels[rows]
        self.groups = _record.groups_in(table)
        self.names = table["name"].to_numpy(object)
        self._table, self._decoded = table, decoded

    @property
    def _size(self) -> tuple[int, ...]:
        side = self._decoded.source.crop
        return (side, side) if side else self.images.shape[1:-1]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def units(self) -> np.ndarray | None:
        """What an interval draws as one: each sample's group, or else its copies or its area."""
        overlaps = self._decoded.overlaps
        keys = self._table["copy"] if overlaps is None else overlaps.tiles[self._table.index]
        _, first, which = np.unique(keys, return_index=True, return_inverse=True)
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
        dataset.reading = self._decoded.form.reading  # for a classifier's `fit`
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
        rarity = 1 / np.maximum(class_counts(self.labels, 0), 1)
        if self.labels.ndim == 1:
            weights = rarity[self.labels]
        else:  # an image counts as much as its rarest class
            weights = np.maximum((self.labels * rarity).max(axis=1), 1 / len(self))
        return (weights / weights.mean()).astype("float32")

    def _check(self, batch_size: int, augment: Sequence[str]) -> None:
        _checks.integer("batch_size", batch_size)
        if isinstance(augment, str):
            raise ValueError(f"`augment` must be a list of names, such as [{augment!r}].")
        for name in augment:
            _checks.one_of("augment", name, AUGMENTATIONS)
            if name in TURNS and len(self._size) == 1:
                raise ValueError(f"A signal cannot be turned. Leave {name!r} out of `augment`.")
        if self._decoded.source.digits and (mirroring := {"flip", "mirror"} & set(augment)):
            raise ValueError(
                f"These images are digits, which mirroring spoils. Leave out `{min(mirroring)}`."
            )

    def _batch(
        self, indices: np.ndarray, augment: Sequence[str], rng: np.random.Generator
    ) -> tuple[Tensor, np.ndarray]:
        images = self.images[indices]
        if images.shape[1:-1] != self._size:
            images = crop(images, self._size, rng)
        sideways = _migrate.has_transposed_axes(self.names[0], self._decoded.form.reading)
        return augmented(images, augment, rng, sideways), self.labels[indices].astype("int32")


def as_dataset(
    batches: Callable[[], Iterator[Sequence[Tensor]]],
    parts: Sequence[tuple[Shape, str]],
    count: int,
) -> tf.data.Dataset:
    """`parts` gives the shape and the type of each part of a batch."""
    import tensorflow as tf

    signature = tuple(tf.TensorSpec(*part) for part in parts)
    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(count))
    options = dataset_options()
    # Augmentation needs TensorFlow's shared threads, so the generator must not occupy them.
    options.threading.private_threadpool_size = 1
    return dataset.prefetch(2).with_options(options)


def _remarks(table: pd.DataFrame, counts: np.ndarray, class_names: Sequence[str]) -> Iterator[str]:
    """`counts` are `(classes, splits)`."""
    if len(later := table[table["copy"] != table.index].sort_index()):
        copy, original = later["name"].iloc[0], table["name"][later["copy"].iloc[0]]
        yield f"{len(later):,} sample(s) are copies of others, as {copy} is of {original}."
    dropped = table[(table["split"] == "dropped") & (table["hash"] != "")]
    if len(leaks := dropped[dropped["note"] != _record.BEYOND_THE_LIMIT]):
        yield (
            f"{len(leaks):,} sample(s) are dropped to keep the splits apart. For example, "
            f"{leaks['name'].iloc[0]} is {leaks['note'].iloc[0]}. A run lists them in samples.csv."
        )
    for split, own in zip(SPLITS[1:], counts.T[1:], strict=True):
        if own.any() and (lacking := [class_names[k] for k in np.flatnonzero(own == 0).tolist()]):
            yield (
                f"The {split} split has no sample of {listing(lacking)}. Its balanced accuracy and "
                "its other means over the classes leave that out."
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
        pixel_range: `(0, 255)` for 8-bit pixels, and otherwise the training values' own range,
            without stray values that lie far outside the rest.
        layout: The name of the reader that was used.
        notes: Sentences that say which reading was taken.
        multi_label: Whether an image may have several labels.
    """

    def __init__(self, table: pd.DataFrame, decoded: Decoded, about_groups: Sequence[str]) -> None:
        if decoded.resident:
            images = Arranged(decoded.images, table.index.to_numpy())
            decoded = dataclasses.replace(decoded, images=images)
        self.train, self.validation, self.test = (
            Split(table[table["split"] == name], decoded, name != "train") for name in SPLITS
        )
        self.class_names = list(decoded.source.class_names or ())
        self.image_shape = tuple(self.test.images.shape[1:])
        self.reading = decoded.form.reading
        self.multi_label: bool = self.train.labels.ndim == 2
        self.sample_kind = sample_kind_of(self.image_shape)
        self.pixel_range = UINT8_RANGE
        if self.train.images.dtype != np.uint8:
            span = _values.span_of(self.train.images, "The training data").without_strays(2)
            self.pixel_range = (span.low, span.high if span.high > span.low else span.low + 1)
        self.layout = decoded.layout
        remarks = _remarks(table, self._counts(), self.class_names)
        self.notes = [*decoded.source.notes, *about_groups, *remarks]
        self._table, self._decoded, self._about_groups = table, decoded, about_groups

    @property
    def samples(self) -> pd.DataFrame:
        """A table with a row for each sample, as a run stores it in `samples.csv`."""
        return _record.public(self._table).reset_index(drop=True)

    def _counts(self) -> np.ndarray:
        splits = (self.train, self.validation, self.test)
        return np.stack([class_counts(x.labels, len(self.class_names)) for x in splits], axis=1)

    @functools.cached_property
    def _fingerprint(self) -> str:
        """Tells whether stored runs and searches were made with this data."""
        digest = hashlib.sha256(ascii((self.class_names, self.image_shape)).encode())
        for split in (self.train, self.validation, self.test):
            digest.update(split.labels.astype("<i4").tobytes())
            for block in in_chunks(split.images):
                digest.update(block.tobytes())
        return digest.hexdigest()

    def __str__(self) -> str:
        splits = (self.train, self.validation, self.test)
        rows = [
            ("class", "train", "validation", "test"),
            *(
                (name, *row)
                for name, row in zip(self.class_names, self._counts().tolist(), strict=True)
            ),
            (f"{self.sample_kind}s", *map(len, splits)),
        ]
        kind = "classes, several for each image" if self.multi_label else "classes"
        title = (
            f"{format_shape(self.image_shape)} {self.sample_kind}s, {len(self.class_names)} {kind}"
        )
        table = aligned_table([(f"  {name}", f"{a:>7} {b:>10} {c:>8}") for name, a, b, c in rows])
        return "\n".join([title, table, *self.notes])
