"""The one place that decides whether a call may go through a kernel at all.

Each kernel adds only the shapes that it is written for, and the sizes from which it pays.
"""

import importlib.util

from keras_capsules import _compat
from keras_capsules._backend import Tensor, is_exporting, on_cpu, tensorflow

_HAS_COMPILER = importlib.util.find_spec("llvmlite") is not None


def may_run(training: bool, *tensors: Tensor) -> bool:
    """Whether this call will run in this process, on the CPU, in float32 and without XLA.

    A kernel cannot be saved. So a graph gets one only if it trains, is a replica's step (as those
    of `evaluate` and `predict` are) or is known to be no export. Any other graph may be on its way
    into a file.
    """
    tf, exporting = tensorflow(), is_exporting()  # None if nobody has said
    if not tf or not _HAS_COMPILER or exporting or not on_cpu():
        return False
    if not all(tf.is_tensor(x) and x.dtype == tf.float32 for x in tensors):
        return False
    if tf.executing_eagerly():
        return True
    if not tf.inside_function() or _compat.in_xla() or _compat.is_saving_model():
        return False
    return bool(training) or exporting is not None or _compat.in_replica_step()
