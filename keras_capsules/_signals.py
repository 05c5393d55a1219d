"""Ctrl-C and SIGTERM."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

STOPPING = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def on_signals(numbers: tuple[int, ...], action: Callable[[], None]) -> Iterator[None]:
    """Call `action` on these signals. Only the main thread gets any."""

    def handler(number: int, frame: FrameType | None) -> None:
        action()

    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                undo.callback(
                    signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL
                )
        yield


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Have Ctrl-C end the block, even where its exception is dropped or turned into another.

    Python drops it in a finaliser, and TensorFlow runs thousands of those in an export. SIGTERM
    ends the process as it would have, but only after the block's temporary files are removed.
    """
    previous_handler = signal.getsignal(signal.SIGINT)
    fatal = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    raised: list[BaseException] = []

    def terminate() -> None:
        raised.append(SystemExit(128 + signal.SIGTERM))
        raise raised[-1]

    def note() -> None:
        try:
            previous_handler(signal.SIGINT, None)  # type: ignore[misc, operator]
        except KeyboardInterrupt as interruption:
            raised.append(interruption)
            raise

    try:
        with (
            on_signals((signal.SIGINT,) if callable(previous_handler) else (), note),
            on_signals((signal.SIGTERM,) if fatal else (), terminate),
        ):
            yield
    finally:
        if raised:
            raise raised[0] from None
