"""Batches from Python, as a `tf.data` dataset."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from keras_capsules._backend import Shape, Tensor, dataset_options

if TYPE_CHECKING:
    import tensorflow as tf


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
