"""The callbacks of a run. They act in this order, with the user's before `Checkpointer`."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

import keras
import numpy as np

from keras_capsules import _compat, _signals
from keras_capsules._backend import Tensor
from keras_capsules.data import Split
from keras_capsules.export import Predictor, predictor_of
from keras_capsules.training._run import Run
from keras_capsules.training._run_folder import Progress
from keras_capsules.training._scoring import monitored_value

Logs: TypeAlias = dict[str, float]

_STEPS_BETWEEN_NAN_CHECKS = 32
_SETTLED_STEPS = 40  # after which a momentum of 0.9 has left 1% of the initial statistics
_MEASURED_BATCHES = 3
_REFRESH_SECONDS = 0.25
_LINE_WIDTH = 79


class TensorCallback(keras.callbacks.Callback):
    """A callback that can take a step's logs as tensors, which the device may still compute."""


def has_diverged(batch: int, logs: dict[str, Tensor]) -> bool:
    """Check the loss now and then. It is the epoch's mean so far, so a NaN stays in it."""
    return (batch + 1) % _STEPS_BETWEEN_NAN_CHECKS == 0 and not math.isfinite(logs["loss"])


class NormalizationRefresh(TensorCallback):
    """After an early epoch, measures the statistics of batch normalization on training batches.

    Until then its moving averages are mostly their initial values, and a model that has learned
    would score little better than chance.
    """

    def __init__(self, progress: Progress, batches: keras.utils.PyDataset, validates: bool) -> None:
        super().__init__()
        self._progress, self._batches, self._validates = progress, batches, validates

    def on_test_begin(self, logs: Logs | None = None) -> None:
        self._refresh()

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if not self._validates:
            self._refresh()

    def _refresh(self) -> None:
        if self._progress.step >= _SETTLED_STEPS:
            return
        model = self.model
        momenta = {
            layer: layer.momentum
            for layer in _compat.all_layers(model)
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        }
        measured = {id(weight) for layer in momenta for weight in layer.weights}
        others = [x for x in model.non_trainable_variables if id(x) not in measured]
        before = [keras.ops.convert_to_numpy(x).copy() for x in others]  # counters and seeds
        try:
            for number in range(_MEASURED_BATCHES if momenta else 0):
                for layer in momenta:
                    layer.momentum = number / (number + 1)
                model(self._batches[number][0], training=True)
        finally:
            for layer, momentum in momenta.items():
                layer.momentum = momentum
            for variable, value in zip(others, before, strict=True):
                variable.assign(value)


class Monitor(TensorCallback):
    """Adds `val_NAME` to the logs. Accuracy needs none, as Keras logs it."""

    def __init__(self, name: str, validation: Split) -> None:
        super().__init__()
        self._name, self._validation = name, validation
        self._predictor: Predictor | None = None

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self._predictor = predictor = self._predictor or predictor_of(self.model)
        scores, labels = predictor.scores(self._validation.images), self._validation.labels
        logs[f"val_{self._name}"] = monitored_value(
            self._name, scores, labels, predictor.multi_label
        )


class Checkpointer(TensorCallback):
    """Saves checkpoints, stops early, and stops cleanly on NaN or a signal. Only a chief writes.

    `whole_model` returns the model to save, given the one that is being fitted.
    """

    def __init__(
        self, run: Run, progress: Progress, whole_model: Callable[[keras.Model], keras.Model]
    ) -> None:
        super().__init__()
        self._run, self._folder = run, run.folder
        self._progress, self._whole_model = progress, whole_model
        self._saved_at = time.monotonic()
        self._interrupted = False

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Delay Ctrl-C and SIGTERM to the end of the step. A second one acts at once."""

        def on_signal() -> None:
            if self._interrupted:
                state = "Stopped at the last checkpoint."
                raise KeyboardInterrupt(self._folder.how_to_resume(state))
            self._interrupted = True

        with _signals.on_signals(_signals.STOPPING, on_signal):
            yield
        self._stop_if_interrupted()

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        self._progress.step += 1
        self._require_finite(not has_diverged(batch, logs))
        if batch + 1 == self.params["steps"]:
            return  # saved with the epoch's history row, so that neither is without the other
        is_due = time.monotonic() - self._saved_at >= 60 * self._run.checkpoint_minutes
        if is_due or self._interrupted:
            self._require_finite(math.isfinite(logs["loss"]))
            self._save()
        self._stop_if_interrupted()

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self._require_finite(math.isfinite(logs["loss"] + logs.get("val_loss", 0)))
        self._progress.history.append({"epoch": epoch + 1, **_history_row(logs)})
        self._save()
        if self._run.is_chief:
            self._folder.write_best_and_history(self._progress)
        self._stop_if_interrupted()
        if self._progress.is_out_of_patience(self._run.settings.patience):
            self.model.stop_training = True

    def _save(self) -> None:
        now = time.monotonic()
        self._progress.seconds += now - self._saved_at
        self._saved_at = now
        self._require_finite(all(np.isfinite(weight).all() for weight in self.model.get_weights()))
        model = self._whole_model(self.model)
        if self._run.is_chief:
            try:
                self._folder.write_model(model, self._progress, self._folder.checkpoint)
            except OSError as error:
                cause = f"Cannot write a checkpoint ({error}). The last one is whole."
                raise OSError(self._folder.how_to_resume(f"{cause} Free some space.")) from None

    def _require_finite(self, finite: bool) -> None:
        if not finite:
            kept = (
                self._folder.model if self._folder.model.exists() else self._folder.latest_model()
            )
            raise FloatingPointError(
                f"Training diverged to NaN or infinity by step {self._progress.step}. "
                + (f"The last good model is {kept}. " if kept else "")
                + "Start a new run with a lower learning rate, or without mixed_float16."
            )

    def _stop_if_interrupted(self) -> None:
        if self._interrupted:
            saved = f"Saved at step {self._progress.step}."
            raise KeyboardInterrupt(self._folder.how_to_resume(saved))


def _history_row(logs: Logs) -> dict[str, float]:
    """Return a column for each number in the logs. A metric may give one for each class."""
    row: dict[str, float] = {}
    for name, value in logs.items():
        values = keras.ops.convert_to_numpy(value)
        names = [f"{name}_{k}" for k in range(values.size)] if values.ndim else [name]
        row |= {key: round(float(x), 6) for key, x in zip(names, values.flat, strict=True)}
    return row


class ProgressPrinter(TensorCallback):
    """Prints a line for each epoch. On a terminal, it also counts the steps within the epoch."""

    def __init__(self, progress: Progress, steps: int, epochs: int, frozen: int = 0) -> None:
        super().__init__()
        self._progress, self._steps, self._epochs = progress, steps, epochs
        self._frozen = frozen
        self._on_terminal = sys.stdout.isatty()
        self._start: tuple[float, int] | None = None
        self._shown_at = 0.0

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._title = f"Epoch {epoch + 1:>{len(str(self._epochs))}}/{self._epochs}"
        self._is_frozen = epoch < self._frozen
        if self._frozen and epoch == self._frozen:
            print("Fine-tuning the backbone", flush=True)
            self._start = None

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        now = time.monotonic()
        self._start = self._start or (now, self._progress.step)  # the first step also compiles
        if self._on_terminal and now - self._shown_at >= _REFRESH_SECONDS:
            self._shown_at, step = now, (self._progress.step - 1) % self._steps + 1
            self._show(f"step {step}/{self._steps}  loss {float(logs['loss']):.4g}", end="\r")

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        name = self._progress.monitor
        line = f"loss {logs['loss']:<#7.3g} accuracy {logs['accuracy']:.1%}"
        if "val_accuracy" in logs:
            monitored = "" if name == "accuracy" else f"  {name} {logs[f'val_{name}']:.3f}"
            line += f"  validation {logs['val_accuracy']:.2%}{monitored}"
        self._show(line, end="\n")

    def _show(self, text: str, end: str) -> None:
        line = f"{self._title}  {text}{self._time_left()}"
        print(line.ljust(_LINE_WIDTH) if self._on_terminal else line, end=end, flush=True)

    def _time_left(self) -> str:
        step = self._progress.step
        remaining = self._steps * self._epochs - step
        if self._start is None or step == self._start[1] or not remaining:
            return ""
        if self._is_frozen and self._frozen < self._epochs:  # fine-tuning steps take longer
            return ""
        since, first = self._start
        return f"  {_format_duration((time.monotonic() - since) / (step - first) * remaining)} left"


def _format_duration(seconds: float) -> str:
    if seconds < 99.5:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
