"""The console entry point. It lives outside `keras_capsules` so that `--help` need not load it."""

import contextlib
import faulthandler
import logging
import os
import platform
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from _keras_capsules_cli.parser import make_parser

_USER_ERRORS = (ValueError, OSError, RuntimeError, FloatingPointError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    if platform.machine() in ("x86_64", "AMD64"):
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if hasattr(sys.stdout, "reconfigure"):  # file and class names may hold any character
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        with _without_native_noise(args.debug), warnings.catch_warnings():
            import tensorflow as tf

            from keras_capsules.cli import _fitting, _importing, _report, _using

            if not args.debug:
                warnings.showwarning = _show_warning
                for name in ("tensorflow", "absl"):
                    logging.getLogger(name).setLevel(logging.ERROR)
            for file in args.imports:
                _importing.import_file(file)
            modules = {"train": _fitting, "tune": _fitting, "report": _report}
            try:
                getattr(modules.get(args.command, _using), args.command)(args)
            except tf.errors.ResourceExhaustedError as error:
                raise MemoryError(
                    "Out of memory or disk space. Free some, or lower --batch-size or "
                    f"--image-size. ({error.message.strip()[-200:]})"
                ) from error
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


def _show_warning(message: Any, *details: Any, **more: Any) -> None:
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
