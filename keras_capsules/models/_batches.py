"""Batches from arrays, in place of Keras's autotuned ones (see `dataset_options`)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_capsules import _checks
from keras_capsules._backend import dataset_options, tensorflow

_KERAS_BATCH_SIZE = 32


def _is_plain(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.ndim > 0 and x.dtype.kind in "biuf" and x.dtype.isnative


def from_arrays(arrays: Sequence[Any], batch_size: int | None, shuffle: Any = False) -> Any:
    """Images, labels and weights as a dataset; None for input that is left to Keras."""
    tf, parts = tensorflow(), list(arrays)
    while parts and parts[-1] is None:
        parts.pop()
    plain = all(map(_is_plain, parts))
    if not (tf and plain and isinstance(shuffle, bool) and len({len(p) for p in parts}) == 1):
        return None
    count = len(parts[0])
    size = _KERAS_BATCH_SIZE if batch_size is None else _checks.whole("batch_size", batch_size)
    with tf.device("CPU"):
        tensors = tuple(
            tf.constant(p.astype("float32", copy=False) if p.dtype.kind in "bf" else p)
            for p in parts
        )

    @tf.autograph.experimental.do_not_convert
    def rows(indices: Any) -> Any:
        batch = tuple(tf.gather(tensor, indices) for tensor in tensors)
        return batch if len(batch) > 1 else batch[0]

    order = tf.data.Dataset.range(count)
    if shuffle:
        order = order.shuffle(count)
    options = dataset_options()
    options.experimental_optimization.apply_default_optimizations = False
    batches = order.batch(size, drop_remainder=count % size == 0)  # a fixed size where it can be
    return batches.map(rows).prefetch(1).with_options(options)
