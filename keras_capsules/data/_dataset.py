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
from keras_capsules.data._augment import AUGMENTATIONS, ROTATIONS, augmented, crop
from keras_capsules.data._classes import class_counts
from keras_capsules.data._copies import first_of
from keras_capsules.data._decode import Decoded
from keras_capsules.data._names import listing
from keras_capsules.data._record import SPLITS
from keras_capsules.data._store import Reordered, in_chunks, select_rows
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
        """Select a table's samples. `centred` crops the centre of those that training crops."""
        rows, side = table.index.to_numpy(), decoded.contents.crop
        self.images = select_rows(decoded.images, rows)
        if centred and side:
            middle = slice(start := (self.images.shape[1] - side) // 2, start + side)
            self.images = self.images[:][:, middle, middle]
        self.labels = decoded.labels[rows]
        self.groups = _record.groups_in(table)
        self.names = table["name"].to_numpy(object)
        self._table, self._decoded = table, decoded

    @property
    def _size(self) -> tuple[int, ...]:
        side = self._decoded.contents.crop
        return (side, side) if side else self.images.shape[1:-1]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def units(self) -> np.ndarray | None:
        """What an interval draws as one: each sample's group, or else its copies or its area."""
        overlaps = self._decoded.overlaps
        keys = self._table["copy"] if overlaps is None else overlaps.tiles[self._table.index]
        if self.groups is not None or pd.Index(keys).is_unique:
            return self.groups
        return np.asarray(self.names[first_of(keys)])

    def dataset(
        self,
        *,
        batch_size: int = 64,
        shuffle: bool = False,
        augment: Sequence[str] = (),
        seed: int = 0,
    ) -> tf.data.Dataset:
        """Return a `tf.data.Dataset` of `(images, labels)` batches, of known length.

        Args:
            batch_size: Images in each batch. The last may be short.
            shuffle: Use a new order on each pass.
            augment: Any of `"shift"` (up to a tenth of each side), `"flip"` (left to right),
                `"mirror"` (along any axis), `"warp"` (rotate and stretch a little), `"turn"` (by
                any angle), `"jitter"` (rotate by up to 22.5°), `"light"` (brightness and contrast)
                and `"cutout"` (blank a third of each side).
            seed: For the order and the augmentation.
        """
        remedy = "Pass `images` and `labels` to `fit`, or use `training.train`."
        import_tensorflow("`dataset`", remedy)
        self._check_batching(batch_size, augment)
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
        dataset.reading = self._decoded.spec.reading  # for a classifier's `fit`
        return dataset

    def _check_batching(self, batch_size: int, augment: Sequence[str]) -> None:
        _checks.integer("batch_size", batch_size)
        if isinstance(augment, str):
            raise ValueError(f"`augment` must be a list of names, such as [{augment!r}].")
        for name in augment:
            _checks.one_of("augment", name, AUGMENTATIONS)
            if name in ROTATIONS and len(self._size) == 1:
                raise ValueError(f"A signal cannot be turned. Leave {name!r} out of `augment`.")
        if self._decoded.contents.digits and (mirroring := {"flip", "mirror"} & set(augment)):
            raise ValueError(
                f"These images are digits, which mirroring spoils. Leave out `{min(mirroring)}`."
            )

    def _batch(
        self, indices: np.ndarray, augment: Sequence[str], rng: np.random.Generator
    ) -> tuple[Tensor, np.ndarray]:
        images = self.images[indices]
        if images.shape[1:-1] != self._size:
            images = crop(images, self._size, rng)
        transposed = _migrate.has_transposed_axes(self.names[0], self._decoded.spec.reading)
        return augmented(images, augment, rng, transposed), self.labels[indices].astype("int32")


def as_dataset(
    batches: Callable[[], Iterator[Sequence[Tensor]]],
    parts: Sequence[tuple[Shape, str]],
    count: int,
) -> tf.data.Dataset:
    """Wrap a generator of `count` batches. `parts` gives the shape and type of each part."""
    import tensorflow as tf

    signature = tuple(tf.TensorSpec(*part) for part in parts)
    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(count))
    options = dataset_options()
    # Augmentation needs TensorFlow's shared threads, so the generator must not occupy them.
    options.threading.private_threadpool_size = 1
    return dataset.prefetch(2).with_options(options)


def _notes_on_splits(
    table: pd.DataFrame, counts: np.ndarray, class_names: Sequence[str]
) -> Iterator[str]:
    """Describe copies, dropped samples and missing classes. `counts` is `(classes, splits)`."""
    if len(later := table[table["copy"] != table.index].sort_index()):
        copy, original = later["name"].iloc[0], table["name"][later["copy"].iloc[0]]
        yield f"{len(later):,} sample(s) are copies of others, as {copy} is of {original}."
    dropped = table[(table["split"] == "dropped") & (table["hash"] != "")]
    if len(leaks := dropped[dropped["note"] != _record.BEYOND_THE_LIMIT]):
        yield (
            f"{len(leaks):,} sample(s) are dropped to keep the splits apart. For example, "
            f"{leaks['name'].iloc[0]} is {leaks['note'].iloc[0]}. A run lists them in samples.csv."
        )
    for split, column in zip(SPLITS[1:], counts.T[1:], strict=True):
        missing = [class_names[k] for k in np.flatnonzero(column == 0).tolist()]
        if column.any() and missing:
            yield (
                f"The {split} split has no sample of {listing(missing)}. Its balanced accuracy and "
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

    def __init__(self, table: pd.DataFrame, decoded: Decoded, group_notes: Sequence[str]) -> None:
        if decoded.copy_to_memory:
            images = Reordered(decoded.images, table.index.to_numpy())
            decoded = dataclasses.replace(decoded, images=images)
        self.train, self.validation, self.test = (
            Split(table[table["split"] == name], decoded, name != "train") for name in SPLITS
        )
        self.class_names = list(decoded.contents.class_names or ())
        self.image_shape = tuple(self.test.images.shape[1:])
        self.reading = decoded.spec.reading
        self.multi_label: bool = self.train.labels.ndim == 2
        self.sample_kind = sample_kind_of(self.image_shape)
        self.pixel_range = UINT8_RANGE
        if self.train.images.dtype != np.uint8:
            span = _values.value_range(self.train.images, "The training data").without_outliers(2)
            self.pixel_range = (span.low, span.high if span.high > span.low else span.low + 1)
        self.layout = decoded.layout
        notes = _notes_on_splits(table, self._counts(), self.class_names)
        self.notes = [*decoded.contents.notes, *group_notes, *notes]
        self._table, self._decoded, self._group_notes = table, decoded, group_notes

    @property
    def samples(self) -> pd.DataFrame:
        """A table with a row for each sample, as a run stores it in `samples.csv`."""
        return _record.public_columns(self._table).reset_index(drop=True)

    @property
    def _splits(self) -> tuple[Split, Split, Split]:
        return self.train, self.validation, self.test

    def _counts(self) -> np.ndarray:
        return np.stack([class_counts(x.labels, len(self.class_names)) for x in self._splits], 1)

    @functools.cached_property
    def _fingerprint(self) -> str:
        """A hash that tells whether a stored run or search was made with this data."""
        digest = hashlib.sha256(ascii((self.class_names, self.image_shape)).encode())
        for split in self._splits:
            digest.update(split.labels.astype("<i4").tobytes())
            for chunk in in_chunks(split.images):
                digest.update(chunk.tobytes())
        return digest.hexdigest()

    def __str__(self) -> str:
        counts: list[tuple[object, ...]] = [("class", *SPLITS)]
        counts += zip(self.class_names, *self._counts().T.tolist(), strict=True)
        counts.append((f"{self.sample_kind}s", *map(len, self._splits)))
        rows = [(f"  {name}", f"{a:>7} {b:>10} {c:>8}") for name, a, b, c in counts]
        shape, several = (
            format_shape(self.image_shape),
            ", several for each image" * self.multi_label,
        )
        title = f"{shape} {self.sample_kind}s, {len(self.class_names)} classes{several}"
        return "\n".join([title, aligned_table(rows), *self.notes])
