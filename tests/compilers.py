"""For the tests' tiny tensors, XLA takes far longer to compile than to run."""

import importlib.metadata


def quick_xla_flags(backend, level=0):
    """XLA aborts at an unknown flag, so the second is kept to the version known to have it."""
    flags = f"--xla_backend_optimization_level={level}"
    if backend == "jax" and importlib.metadata.version("jaxlib").startswith("0.10."):
        flags += " --xla_cpu_use_fusion_emitters=false"
    return flags
