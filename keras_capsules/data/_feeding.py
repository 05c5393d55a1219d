"""Batches from Python, as a `tf.data` dataset."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras_capsules._backend import dataset_options


def as_dataset(
    batches: Callable[[], Iterator[Any]], parts: Sequence[tuple[Any, str]], count: int | None
) -> Any:
    """`parts` gives the shape and the type of each part of a batch. None counts without end."""
    import tensorflow as tf

    signature = tuple(tf.TensorSpec(*part) for part in parts)
    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
    if count is not None:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(count))
    options = dataset_options()
    # Augmentation needs TensorFlow's shared threads, so the generator must not occupy them.
    options.threading.private_threadpool_size = 1
    return dataset.prefetch(2).with_options(options)
