"""Batches of one sample or none.

Without AVX-512, oneDNN convolves a batch of one with its reference code, hundreds of times more
slowly than a batch of two. A sample and its copy give the same answers, statistics and gradients.
"""

from collections.abc import Callable

from keras import ops

from keras_capsules import _compat
from keras_capsules._backend import Tensor
from keras_capsules.kernels._bridge import may_run


def single_sample_is_slow(training: bool) -> bool:
    """Return whether oneDNN will run this call. A graph that may be exported stays plain."""
    return may_run(training) and _compat.uses_onednn()


def pad_batch(x: Tensor, least: int) -> Tensor:
    """Pad a batch to `least` samples with copies of its first, or with zeros if it is empty."""
    count, rest = ops.shape(x)[0], [(0, 0)] * (len(x.shape) - 1)
    first = ops.pad(x[:1], [(0, ops.maximum(1 - count, 0)), *rest])
    return ops.concatenate([x, ops.repeat(first, ops.maximum(least - count, 0), axis=0)])


def convolve_padding_batch(
    convolve: Callable[[Tensor], Tensor], x: Tensor, training: bool
) -> Tensor:
    """Return `convolve(x)`, computed on a batch of two if `x` is known to be one sample."""
    if x.shape[0] == 1 and single_sample_is_slow(training):
        return convolve(ops.concatenate([x, x]))[:1]
    return convolve(x)
