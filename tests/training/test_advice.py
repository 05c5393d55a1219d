"""What a run says about its hardware and its progress."""

import importlib.metadata
import shutil
import sys
import types
import warnings

import numpy as np
import pytest

from keras_capsules.training import _callbacks, _devices, _scoring
from keras_capsules.training._run_folder import Progress


@pytest.fixture
def idle_gpu(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(_devices, "on_cpu", lambda: True)
    monkeypatch.setattr(sys, "platform", "linux")


def test_an_unused_gpu_gets_the_advice_that_fits(idle_gpu, monkeypatch):
    def installed(*names):
        packages = [types.SimpleNamespace(name=name) for name in names]
        monkeypatch.setattr(importlib.metadata, "distributions", lambda: packages)

    rules = ["numpy", *(f'nvidia-{n}-cu12>=9; extra == "and-cuda"' for n in ("cudnn", "cublas"))]
    monkeypatch.setattr(importlib.metadata, "requires", lambda name: rules)
    monkeypatch.setattr(importlib.metadata, "packages_distributions", lambda: {"tensorflow": "t"})
    installed("nvidia_cudnn_cu12")
    assert "[cuda]" in _devices.advice_on_unused_gpu()
    installed("nvidia_cudnn_cu12", "nvidia-cublas-cu12")
    assert "driver" in _devices.advice_on_unused_gpu()
    assert "[cuda]" not in _devices.advice_on_unused_gpu()
    monkeypatch.setattr(sys, "platform", "win32")
    assert "KERAS_BACKEND=torch" in _devices.advice_on_unused_gpu()


def test_a_gpu_that_is_used_or_hidden_gets_no_advice(idle_gpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "-1")
        assert _devices.advice_on_unused_gpu() is None
    monkeypatch.setattr(_devices, "on_cpu", lambda: False)
    assert _devices.advice_on_unused_gpu() is None


@pytest.mark.parametrize(
    ("precision", "flags", "slow"),
    [
        ("float32", "avx2", False),
        ("mixed_bfloat16", "avx2 avx512f", True),
        ("mixed_bfloat16", "avx2 avx512_bf16", False),
        ("mixed_float16", "avx2 avx512_bf16", True),
        ("mixed_float16", "avx2 avx512_fp16", False),
        ("mixed_bfloat16", None, False),
    ],
)
def test_emulated_half_precision_gets_advice(precision, flags, slow, tmp_path, monkeypatch):
    monkeypatch.setattr(_devices, "on_cpu", lambda: True)
    monkeypatch.setattr(_devices, "_CPU_INFO", tmp_path / "cpuinfo")
    if flags:
        _devices._CPU_INFO.write_text(f"flags\t: fpu {flags}\n")
    assert ("--precision float32" in (_devices.advice_on_slow_precision(precision) or "")) == slow


@pytest.mark.parametrize(
    ("accuracies", "counts", "words"),
    [
        ([0.8, 0.9, 0.11], [100] * 10, "collapsed.*90.00% to 11.00%"),
        ([0.1, 0.09], [100] * 10, "at chance"),
        ([0.9, 0.9], [900, 100], "at chance.*scores 90.00%"),
        ([0.1, 0.2], [100] * 10, None),
        ([0.9, 0.95], [900, 100], None),
        ([0.5, 1.0], [1, 1], None),
    ],
)
def test_a_run_that_ends_at_chance_says_so(accuracies, counts, words):
    assert_warns_of("accuracy", accuracies, counts, words)


@pytest.mark.parametrize(
    ("monitor", "scores", "words"),
    [
        ("auc", [0.7, 0.85], None),  # its accuracy is below that of a constant answer
        ("balanced_accuracy", [0.7, 0.8], None),
        ("auc", [0.5, 0.52], "at chance.*ROC AUC is 52.00%.*scores 50.00%.*--class-weights"),
        ("balanced_accuracy", [0.8, 0.5], "collapsed: validation balanced accuracy"),
        ("macro_f1", [0.49, 0.51], "at chance"),
        ("average_precision", [0.5, 0.5], "at chance"),
    ],
)
def test_chance_is_that_of_the_monitored_metric(monitor, scores, words):
    assert_warns_of(monitor, scores, [900, 100], words)


def assert_warns_of(monitor, scores, counts, words):
    history = [{"val_accuracy": 0.7, f"val_{monitor}": score} for score in scores]
    validation = types.SimpleNamespace(labels=np.repeat(np.arange(len(counts)), counts))
    data = types.SimpleNamespace(validation=validation, class_names=counts, multi_label=False)
    expected = pytest.warns(RuntimeWarning, match=words)
    with expected if words else warnings.catch_warnings(action="error"):
        _scoring.warn_if_at_chance(Progress(history=history, monitor=monitor), data)


def test_an_epoch_is_one_short_line_with_the_time_left(monkeypatch, capsys):
    progress = Progress()
    clock = types.SimpleNamespace(monotonic=lambda: 1000 + 60 * progress.step)
    monkeypatch.setattr(_callbacks, "time", clock)
    printer = _callbacks.ProgressPrinter(progress, steps=5, epochs=100)
    logs = {"loss": 0.25, "accuracy": 0.5, "val_accuracy": 0.75, "reconstruction_loss": 1.0}
    printer.on_epoch_begin(0)
    for batch in range(5):
        progress.step += 1
        printer.on_train_batch_end(batch, logs)
    printer.on_epoch_end(0, logs)
    assert capsys.readouterr().out == (
        "Epoch   1/100  loss 0.250   accuracy 50.0%  validation 75.00%  8 h 15 min left\n"
    )
