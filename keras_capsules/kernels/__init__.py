"""CPU kernels, compiled by LLVM for the processor at hand when they are first needed.

Each entry point gives the result of a function in `ops`. `_permission` decides whether a kernel may
run, `_code` is the small language that they are written in, `_running` compiles them and shares
their work among threads, and `_bridge` checks their shapes and joins them to TensorFlow. The other
files are the kernels. Nothing here is public.
"""

from keras_capsules.kernels._elementwise import can_gate, clip, gated
from keras_capsules.kernels._formulas import dynamic, em, inverted, self_attention, variational
from keras_capsules.kernels._route import Children, route_or
from keras_capsules.kernels._single_sample_batches import (
    convolve_padding_batch,
    pad_batch,
    single_sample_is_slow,
)
from keras_capsules.kernels._squashing import squash
from keras_capsules.kernels._transform import convolve, is_convolution_faster
