"""The console entry point. It lives outside `keras_capsules` so that `--help` need not load it."""

import atexit
import contextlib
import faulthandler
import gc
import importlib
import logging
import os
import platform
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence

from _keras_capsules_cli.parser import make_parser

_USER_ERRORS = (ValueError, OSError, RuntimeError, FloatingPointError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    _set_environment(args.command)
    if hasattr(sys.stdout, "reconfigure"):  # file and class names may hold any character
        encoding = "utf-8" if args.command == "predict" else None  # CSV is data, not display
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace", line_buffering=True)
    try:
        with _without_native_noise(args.debug), warnings.catch_warnings():
            # Garbage collection is changed only in a process that runs nothing but the command.
            with _without_garbage_collection() if argv is None else contextlib.nullcontext():
                _import_backend(os.environ["KERAS_BACKEND"])
            _run(args)
    except KeyboardInterrupt as interruption:
        print(f"\n{str(interruption) or 'Interrupted.'}", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _USER_ERRORS as error:
        if args.debug:
            raise
        print(f"keras-capsules: error: {error}", file=sys.stderr)
        return 1
    return 0


def _set_environment(command: str) -> None:
    if command == "export" or os.environ.get("KERAS_BACKEND") not in ("jax", "torch"):
        os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    # Without AVX-512, oneDNN convolves a batch of one image hundreds of times too slowly.
    if command in ("train", "tune") and platform.machine() in ("x86_64", "AMD64"):
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # Take a GPU's memory as it is needed, and not all at once.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Keep the objects that the block creates from the collector, which takes seconds on them."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)


def _import_backend(backend: str) -> None:
    try:
        importlib.import_module(backend)
    except ImportError as error:
        raise RuntimeError(
            f"The {backend} backend cannot be imported ({error}). Install it, or set KERAS_BACKEND "
            "to one that you have: tensorflow, jax or torch. `export` always needs tensorflow."
        ) from error


def _run(args: Namespace) -> None:
    from keras_capsules.cli import run_command

    if not args.debug:
        warnings.showwarning = _show_warning
        for name in ("tensorflow", "absl"):
            logging.getLogger(name).setLevel(logging.ERROR)
    run_command(args)


def _show_warning(message: Warning | str, *details: object, **more: object) -> None:
    print(f"keras-capsules: warning: {message}", file=sys.stderr)


@contextlib.contextmanager
def _without_native_noise(debug: bool) -> Iterator[None]:
    """Hide what C++ libraries write to standard error, which no setting silences in full.

    Python's own `sys.stderr` still reaches the user, and so does notice of a native crash.
    """
    stream = sys.__stderr__
    if debug or stream is None or sys.stderr is not stream:
        yield
        return
    stream.flush()
    with (
        open(os.dup(2), "w", 1, stream.encoding, "backslashreplace") as visible,
        open(os.devnull, "w") as hidden,
        contextlib.redirect_stderr(visible),
    ):
        os.dup2(hidden.fileno(), 2)
        faulthandler.enable(visible, all_threads=False)
        try:
            yield
        finally:
            faulthandler.disable()
            os.dup2(visible.fileno(), 2)
