"""A run's progress on the screen: one short line for each epoch."""

import sys
import time
from typing import Any

import keras

from keras_capsules.training._run_folder import Progress

_REFRESH_SECONDS = 0.25
_WIDTH = 79


class Display(keras.callbacks.Callback):
    """On a terminal, it also counts the steps of the epoch in place."""

    def __init__(self, progress: Progress, steps: int, epochs: int, frozen: int = 0) -> None:
        super().__init__()
        self._progress, self._steps, self._epochs = progress, steps, epochs
        self._frozen = frozen
        self._live = sys.stdout.isatty()
        self._start: tuple[float, int] | None = None
        self._shown_at = 0.0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._title = f"Epoch {epoch + 1:>{len(str(self._epochs))}}/{self._epochs}"
        self._is_frozen = epoch < self._frozen
        if self._frozen and epoch == self._frozen:
            print("Fine-tuning the backbone", flush=True)
            self._start = None

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        now = time.monotonic()
        self._start = self._start or (now, self._progress.step)  # the first step also compiles
        if self._live and now - self._shown_at >= _REFRESH_SECONDS:
            self._shown_at, step = now, (self._progress.step - 1) % self._steps + 1
            self._show(f"step {step}/{self._steps}  loss {logs['loss']:.4g}", end="\r")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        name = self._progress.monitor
        watched = "" if name == "accuracy" else f"  {name} {logs[f'val_{name}']:.3f}"
        self._show(
            f"loss {logs['loss']:<#7.3g} accuracy {logs['accuracy']:.1%}  "
            f"validation {logs['val_accuracy']:.2%}{watched}",
            end="\n",
        )

    def _show(self, text: str, end: str) -> None:
        line = f"{self._title}  {text}{self._time_left()}"
        print(line.ljust(_WIDTH) if self._live else line, end=end, flush=True)

    def _time_left(self) -> str:
        step = self._progress.step
        remaining = self._steps * self._epochs - step
        if self._start is None or step == self._start[1] or not remaining:
            return ""
        if self._is_frozen and self._frozen < self._epochs:  # fine-tuning has another pace
            return ""
        since, first = self._start
        return f"  {duration((time.monotonic() - since) / (step - first) * remaining)} left"


def duration(seconds: float) -> str:
    if seconds < 99.5:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
