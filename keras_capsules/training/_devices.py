"""The hardware of a run, on any backend: its devices, advice on them, and its memory."""

import contextlib
import functools
import importlib.metadata
import math
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

import keras
import psutil

from keras_capsules import _compat
from keras_capsules._backend import Shape, Tensor, on_cpu, tensorflow
from keras_capsules.layers import RoutedLayer, count_couplings
from keras_capsules.models import backbone_of
from keras_capsules.task import sample_kind_of
from keras_capsules.training._defaults import BATCH_SIZES

_CPU_INFO = Path("/proc/cpuinfo")
_HALF_PRECISION_FLAGS = {  # Linux's names for them, on x86 and on Arm
    "mixed_bfloat16": {"avx512_bf16", "amx_bf16", "avx_ne_convert", "bf16"},
    "mixed_float16": {"avx512_fp16", "amx_fp16", "avx_ne_convert", "asimdhp"},
}
_HOW_TO_INSTALL_CUDA = {
    "tensorflow": 'Install the cuda extra: pip install "keras-capsules[cuda]"',
    "jax": 'Install its CUDA build: pip install "jax[cuda12]"',
    "torch": "This is its build for CPUs. Install one with CUDA.",
}

_MOST_BYTES_BY_DEFAULT = 4e9  # for a step, if the user has not chosen the batch size
_BYTES_PER_FLOAT = 6  # of a layer's output, with the gradients that are alive beside it
_BYTES_PER_PARAMETER = 16  # with its gradient and the optimizer's state
_LEAST_FLOATS_PER_POSITION = {"signal": 24, "image": 24, "volume": 8}  # in the built-in stems


class Strategy(Protocol):
    """A `tf.distribute.Strategy`, a `keras.distribution.DataParallel`, or one device."""

    def scope(self) -> contextlib.AbstractContextManager[None]: ...


class OneDevice:
    """The strategy that JAX and PyTorch have in place of TensorFlow's default strategy."""

    def scope(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class _DataParallel(keras.distribution.DataParallel):
    def get_data_layout(self, data_shape: Shape) -> keras.distribution.TensorLayout:
        """Send a batch that does not divide evenly to every device. JAX would refuse it."""
        if data_shape[0] % count_replicas(self):
            return keras.distribution.TensorLayout([None] * len(data_shape), self.device_mesh)
        return super().get_data_layout(data_shape)


def distribution_strategy() -> Strategy:
    """Return the strategy with which this process trains. Build and compile in its `scope()`.

    On TensorFlow, call it before any other use of TensorFlow. With a cluster in `TF_CONFIG`, it is
    a `MultiWorkerMirroredStrategy` under which Keras's `fit` works. With several GPUs it is a
    `MirroredStrategy`, and otherwise the default strategy.

    On JAX it is the `keras.distribution` that is set, or with several GPUs a `DataParallel` that
    takes batches of any size. PyTorch uses one device.
    """
    if tensorflow():
        return _tensorflow_strategy()
    if keras.config.backend() == "jax":
        if (chosen := keras.distribution.distribution()) is not None:
            return chosen
        if not on_cpu() and len(keras.distribution.list_devices()) > 1:
            return _DataParallel()
    return OneDevice()


@functools.cache
def _tensorflow_strategy() -> Strategy:
    tf = tensorflow()

    class Workers(tf.distribute.MultiWorkerMirroredStrategy):  # type: ignore[name-defined]
        def reduce(self, reduce_op: str, value: Tensor, axis: int | None) -> Tensor:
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


def checked_strategy(strategy: Strategy | None) -> Strategy:
    """Return the strategy to use, or refuse one that does not suit the backend."""
    strategy, backend = strategy or distribution_strategy(), keras.config.backend()
    if backend == "jax" and isinstance(strategy, keras.distribution.DataParallel):
        import jax

        if jax.process_count() == 1:
            return _DataParallel(strategy.device_mesh)
    elif isinstance(strategy, tf.distribute.Strategy if (tf := tensorflow()) else OneDevice):
        return strategy
    raise ValueError(
        "A run takes a `tf.distribute` strategy on TensorFlow, a `keras.distribution.DataParallel` "
        f"of one machine on JAX, and no strategy on PyTorch. Received on {backend}: {strategy!r}"
    )


def fit_scope(strategy: Strategy) -> contextlib.AbstractContextManager[None]:
    """Return the scope for `fit`. A TensorFlow model knows its strategy, but a JAX one does not."""
    return contextlib.nullcontext() if tensorflow() else strategy.scope()


def count_replicas(strategy: Strategy | None) -> int:
    if isinstance(strategy, keras.distribution.DataParallel):
        return int(strategy.device_mesh.shape[0])
    return int(getattr(strategy, "num_replicas_in_sync", 1))


def is_chief(strategy: Strategy) -> bool:
    """Return whether this process writes files. Of several workers, only the chief does."""
    alone = getattr(strategy, "cluster_resolver", None) is None
    return alone or bool(cast(Any, strategy).extended.should_checkpoint)


def describe(strategy: Strategy | None) -> str:
    name = f"CPU ({platform.machine()}, {os.cpu_count()} cores)" if on_cpu() else _gpu_name()
    count = count_replicas(strategy)
    return name if count == 1 else f"{count} replicas on {name}"


def _gpu_name() -> str:
    if tf := tensorflow():
        device = next(d for d in tf.config.get_visible_devices() if d.device_type != "CPU")
        details = tf.config.experimental.get_device_details(device)
        return f"{device.device_type} ({details.get('device_name', device.name)})"
    if keras.config.backend() == "jax":
        import jax

        return f"{jax.default_backend().upper()} ({jax.devices()[0].device_kind})"
    import torch

    device = keras.ops.zeros(()).device
    return f"GPU ({torch.cuda.get_device_name(device) if device.type == 'cuda' else device.type})"


def advice_on_unused_gpu() -> str | None:
    present = shutil.which("nvidia-smi") or Path("/proc/driver/nvidia/gpus").exists()
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not present or hidden or not on_cpu():
        return None
    backend = keras.config.backend()
    if sys.platform == "win32" and backend != "torch":
        remedy = "It has no GPU support on native Windows. Set KERAS_BACKEND=torch, or use WSL."
    elif _has_cuda_build(backend):
        remedy = (
            "Its CUDA packages are installed. Unless your program hides the card, the driver is "
            "too old or not loaded, or a library does not load. Check `nvidia-smi`, and run with "
            "--debug to see the library's own reason."
        )
    else:
        remedy = _HOW_TO_INSTALL_CUDA[backend]
    return f"An NVIDIA card is present, but the {backend} backend does not use it. {remedy}"


def _has_cuda_build(backend: str) -> bool:
    if backend == "torch":
        import torch

        return torch.version.cuda is not None
    installed = {
        re.sub("[_.]", "-", str(d.name).lower()) for d in importlib.metadata.distributions()
    }
    if backend == "jax":
        return any(name.startswith("jax-cuda") for name in installed)
    providers = importlib.metadata.packages_distributions()["tensorflow"]
    requirements = [line for name in providers for line in importlib.metadata.requires(name) or []]
    wanted = {re.split(r"[^\w-]", line)[0] for line in requirements if "and-cuda" in line}
    return bool(wanted) and wanted <= installed


def advice_on_slow_precision(precision: str) -> str | None:
    if precision not in _HALF_PRECISION_FLAGS or not on_cpu() or not _CPU_INFO.exists():
        return None
    if _HALF_PRECISION_FLAGS[precision] & set(_CPU_INFO.read_text().split()):
        return None
    return (
        f"This processor has no instructions for {precision}, so training will be several times "
        "slower than in float32. For speed, start a new run with --precision float32."
    )


def check_size(sides: Sequence[int], batch_size: int | None) -> None:
    """Refuse an image size at which no built-in model fits in memory. This needs no data."""
    kind = sample_kind_of((*sides, 1))
    floats = _LEAST_FLOATS_PER_POSITION[kind] * math.prod(sides)
    _check_memory(0, floats, batch_size or BATCH_SIZES[kind], batch_size is not None)


def check_step(model: keras.Model, batch_size: int, user_chose_size: bool) -> None:
    """Refuse a training step that would not fit in memory, before it has taken any."""
    # Whoever names a large backbone expects it to take memory.
    may_take_all = user_chose_size or backbone_of(model) is not None
    _check_memory(model.count_params(), sum(_floats_per_sample(model)), batch_size, may_take_all)


def _check_memory(parameters: int, floats: int, batch_size: int, may_take_all: bool) -> None:
    """Check a run on the CPU. A GPU that is full reports that itself, and at once."""
    fixed, per_sample = _BYTES_PER_PARAMETER * parameters, _BYTES_PER_FLOAT * floats
    needed, total = fixed + batch_size * per_sample, psutil.virtual_memory().total
    limit = total if may_take_all else min(total, _MOST_BYTES_BY_DEFAULT)
    if needed <= limit or not on_cpu():
        return
    bound = f"This machine has {total / 1e9:.0f} GB"
    if limit < total:
        bound += f", and without --batch-size a run takes at most {limit / 1e9:.0f} GB"
    remedy = "Take a smaller model"
    if (largest := int((limit - fixed) // max(per_sample, 1))) > 0:
        remedy = f"Pass --batch-size {largest} or less"
    raise ValueError(
        f"A training step on {batch_size} samples would need about {needed / 1e9:.1f} GB of "
        f"memory. {bound}. {remedy}, or a smaller --image-size."
    )


def _floats_per_sample(model: keras.Model) -> Iterator[int]:
    """Yield the sizes of what the backward pass reads: layers' outputs, and routings' couplings."""
    for layer in _compat.all_layers(model):
        if isinstance(layer, keras.Model) or not hasattr(layer, "output"):
            continue
        for output in keras.tree.flatten(layer.output):
            yield math.prod(size or 1 for size in output.shape[1:])
        if isinstance(layer, RoutedLayer):
            yield 4 * count_couplings(layer)
