"""What to tell a user whose hardware or data will not be used well."""

import importlib.metadata
import os
import re
import shutil
import sys
from pathlib import Path

import keras

from keras_capsules._backend import on_cpu
from keras_capsules.data import ImageData, looks_like_photos

_FEW_PHOTOS = 10_000
_CPU_INFO = Path("/proc/cpuinfo")
_INSTRUCTIONS = {  # Linux's names for them, on x86 and on Arm
    "mixed_bfloat16": {"avx512_bf16", "amx_bf16", "avx_ne_convert", "bf16"},
    "mixed_float16": {"avx512_fp16", "amx_fp16", "avx_ne_convert", "asimdhp"},
}
_INSTALL = {
    "tensorflow": 'Install the cuda extra: pip install "keras-capsules[cuda]"',
    "jax": 'Install its CUDA build: pip install "jax[cuda12]"',
    "torch": "This is its build for CPUs. Install one with CUDA.",
}


def unused_gpu() -> str | None:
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
        remedy = _INSTALL[backend]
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
    rules = [rule for name in providers for rule in importlib.metadata.requires(name) or []]
    wanted = {re.split(r"[^\w-]", rule)[0] for rule in rules if "and-cuda" in rule}
    return bool(wanted) and wanted <= installed


def slow_precision(precision: str) -> str | None:
    if precision not in _INSTRUCTIONS or not on_cpu():
        return None
    if not _CPU_INFO.exists() or _INSTRUCTIONS[precision] & set(_CPU_INFO.read_text().split()):
        return None
    return (
        f"This processor has no instructions for {precision}, so training will be several times "
        "slower than in float32. For speed, start a new run with --precision float32."
    )


def few_photos(data: ImageData) -> str | None:
    if len(data.train) >= _FEW_PHOTOS or not looks_like_photos(data):
        return None
    return (
        "On so few photos, a pretrained network usually does far better. Try --backbone "
        "hf://facebook/dinov2-small, which downloads 88 MB."
    )
