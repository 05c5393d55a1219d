"""Finding the devices to train on, and saying which they are."""

import functools
import os
import platform
import shutil
from pathlib import Path
from typing import Any

_CPU_INFO = Path("/proc/cpuinfo")
_INSTRUCTIONS = {  # Linux's names for them, on x86 and on Arm
    "mixed_bfloat16": {"avx512_bf16", "amx_bf16", "avx_ne_convert", "bf16"},
    "mixed_float16": {"avx512_fp16", "amx_fp16", "avx_ne_convert", "asimdhp"},
}


@functools.cache
def distribution_strategy() -> Any:
    """The `tf.distribute` strategy for this process. Call it before any other use of TensorFlow.

    With a cluster in `TF_CONFIG`, it is a `MultiWorkerMirroredStrategy` under which Keras's `fit`
    works. With several GPUs it is a `MirroredStrategy`, and otherwise the default strategy.
    """
    import tensorflow as tf

    class Workers(tf.distribute.MultiWorkerMirroredStrategy):
        def reduce(self, reduce_op: Any, value: Any, axis: Any) -> Any:
            """Accept the two calls from Keras 3 that the base class refuses."""
            if tf.nest.is_nested(value):  # a whole batch, of which Keras only reads the shapes
                return self.experimental_local_results(value)[0]
            scalar = self.experimental_local_results(value)[0].shape.rank == 0
            return super().reduce(reduce_op, value, None if scalar else axis)

    if tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec():
        return Workers()
    if len(tf.config.get_visible_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


def is_chief(strategy: Any) -> bool:
    return strategy.cluster_resolver is None or bool(strategy.extended.should_checkpoint)


def describe(strategy: Any) -> str:
    import tensorflow as tf

    if gpus := tf.config.get_visible_devices("GPU"):
        details = tf.config.experimental.get_device_details(gpus[0])
        name = f"GPU ({details.get('device_name', gpus[0].name)})"
    else:
        name = f"CPU ({platform.machine()}, {os.cpu_count()} cores)"
    replicas = strategy.num_replicas_in_sync
    return name if replicas == 1 else f"{replicas} replicas on {name}"


def unused_gpu_advice() -> str | None:
    import tensorflow as tf

    present = shutil.which("nvidia-smi") or Path("/proc/driver/nvidia/gpus").exists()
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not present or hidden or tf.config.list_physical_devices("GPU"):
        return None
    return (
        "An NVIDIA card is present, but TensorFlow cannot use it. On Linux or WSL, install the "
        'cuda extra from the checkout: pip install ".[cuda]"'
    )


def slow_precision_advice(precision: str) -> str | None:
    import tensorflow as tf

    if precision not in _INSTRUCTIONS or tf.config.get_visible_devices("GPU"):
        return None
    if not _CPU_INFO.exists() or _INSTRUCTIONS[precision] & set(_CPU_INFO.read_text().split()):
        return None
    return (
        f"This processor has no instructions for {precision}, so training will be several times "
        "slower than in float32. For speed, start a new run with --precision float32."
    )
