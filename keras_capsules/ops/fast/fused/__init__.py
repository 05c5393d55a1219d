"""CPU kernels, compiled by LLVM for the processor at hand when they are first needed.

`_code` is the small language that they are written in, `_running` compiles them and shares their
work among threads, and `_bridge` joins them to TensorFlow. The other files are the kernels.
"""
