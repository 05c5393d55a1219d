"""CPU kernels, which LLVM compiles for this processor when they are first needed.

Each entry point gives the result of a function in `ops`. The kernels are written in the small
language of `_language`. `_runtime` compiles them and shares their work among threads. `_bridge`
decides whether they may run, checks their shapes and joins them to TensorFlow. Nothing is public.
"""

from keras_capsules.kernels._convolution import convolve, is_convolution_faster
from keras_capsules.kernels._elementwise import can_gate, clip, gated, squash
from keras_capsules.kernels._fused_routing import Children, route_where_faster
from keras_capsules.kernels._routing_formulas import (
    dynamic,
    em,
    inverted_attention,
    self_attention,
    variational_bayes,
)
from keras_capsules.kernels._single_sample_batches import (
    convolve_padding_batch,
    pad_batch,
    single_sample_is_slow,
)
