"""The callback that keeps a run's progress safe."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_capsules import _signals
from keras_capsules.training._run_folder import Progress, RunFolder


class Guardian(keras.callbacks.Callback):
    """Checkpoints, early stopping, and a clean stop on NaN or a signal. Only a chief writes."""

    def __init__(
        self,
        folder: RunFolder,
        progress: Progress,
        *,
        chief: bool,
        patience: int | None,
        checkpoint_seconds: float,
        whole: Callable[[Any], Any],
    ) -> None:
        super().__init__()
        self._folder = folder
        self._progress = progress
        self._chief = chief
        self._patience = patience
        self._checkpoint_seconds = checkpoint_seconds
        self._whole = whole
        self._saved_at = time.monotonic()
        self._interrupted = False

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Put off Ctrl-C and SIGTERM to the end of the step. A second one acts at once."""

        def note() -> None:
            if self._interrupted:
                raise KeyboardInterrupt(
                    self._folder.how_to_resume("Stopped at the last checkpoint.")
                )
            self._interrupted = True

        with _signals.handled(_signals.STOPPING, note):
            yield
        self._stop_if_interrupted()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._require(math.isfinite(logs["loss"]))
        self._progress.step += 1
        if batch + 1 == self.params["steps"]:
            return  # saved with the epoch's history row, so that neither is without the other
        if self._interrupted or time.monotonic() - self._saved_at >= self._checkpoint_seconds:
            self._save()
        self._stop_if_interrupted()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._require(math.isfinite(logs["val_loss"]))
        self._progress.history.append({"epoch": epoch + 1, **_numbers(logs)})
        self._save()
        if self._chief:
            self._folder.publish(self._progress)
        self._stop_if_interrupted()
        if self._progress.is_out_of(self._patience):
            self.model.stop_training = True

    def _save(self) -> None:
        now = time.monotonic()
        self._progress.seconds += now - self._saved_at
        self._saved_at = now
        self._require(all(np.isfinite(weight).all() for weight in self.model.get_weights()))
        model = self._whole(self.model)
        if self._chief:
            try:
                self._folder.save(model, self._progress)
            except OSError as error:
                cause = f"Cannot write a checkpoint ({error}). The last one is whole."
                raise OSError(self._folder.how_to_resume(f"{cause} Free some space.")) from None

    def _require(self, finite: bool) -> None:
        if not finite:
            kept = next(
                filter(lambda p: p.exists(), (self._folder.model, self._folder.checkpoint)), None
            )
            raise FloatingPointError(
                f"Training diverged to NaN or infinity after step {self._progress.step}. "
                + (f"The last good model is {kept}. " if kept else "")
                + "Start a new run with a lower learning rate, or without mixed_float16."
            )

    def _stop_if_interrupted(self) -> None:
        if self._interrupted:
            saved = f"Saved at step {self._progress.step}."
            raise KeyboardInterrupt(self._folder.how_to_resume(saved))


def _numbers(logs: dict[str, Any]) -> dict[str, float]:
    """A column for each number. A metric may give one for each class."""
    row: dict[str, float] = {}
    for name, value in logs.items():
        values = keras.ops.convert_to_numpy(value)
        names = [f"{name}_{k}" for k in range(values.size)] if values.ndim else [name]
        row |= {key: round(float(x), 6) for key, x in zip(names, values.flat, strict=True)}
    return row
