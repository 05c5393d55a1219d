"""What the benchmarks ask of a device, on any backend. Importing this loads none."""

import sys


def peak_bytes() -> float:
    """The most that this process has held: on the card if it has one. NaN if that is unknown."""
    import keras

    from keras_capsules._backend import on_cpu

    if on_cpu():
        if sys.platform == "win32":
            return float("nan")
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        return tf.config.experimental.get_memory_info("GPU:0")["peak"]
    if keras.config.backend() == "jax":
        import jax

        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", float("nan"))
    import torch

    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else float("nan")


def forbid_tensor_float() -> None:
    """Have a card compute float32 in full. From Ampere on, it rounds products to 10 bits."""
    import keras

    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        tf.config.experimental.enable_tensor_float_32_execution(False)
    elif keras.config.backend() == "jax":
        import jax

        jax.config.update("jax_default_matmul_precision", "highest")
    else:
        import torch

        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
