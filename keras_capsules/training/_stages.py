"""The stages of a run whose folder is held."""

import contextlib
import shutil
from collections.abc import Iterator
from typing import Any

import keras

from keras_capsules import _signals
from keras_capsules._files import printable, write_json
from keras_capsules.data import ImageData, _runs
from keras_capsules.evaluation import _tables
from keras_capsules.models import CapsuleClassifier, _storage
from keras_capsules.models._registry import NamedModel
from keras_capsules.training import (
    _advice,
    _batches,
    _devices,
    _memory,
    _monitor,
    _recipes,
    _results,
)
from keras_capsules.training._display import Display
from keras_capsules.training._epochs import Epochs
from keras_capsules.training._guardian import Guardian
from keras_capsules.training._run_folder import Progress, RunFolder
from keras_capsules.training._starting import check_fresh_layers, start


def plan_of(recipe: Any, data: ImageData) -> dict[str, Any]:
    return {
        "settings": _recipes.as_json(recipe),
        "data": _runs.load_arguments(data),
        "fingerprint": _runs.fingerprint(data),
    }


class Run:
    verbose = False
    batch_is_stated = True

    def __init__(
        self,
        data: ImageData,
        folder: RunFolder,
        recipe: Any,
        entry: NamedModel,
        given: Any,
        strategy: Any,
    ) -> None:
        self.data, self.folder, self.recipe = data, folder, recipe
        self.entry, self.given, self.strategy = entry, given, strategy
        self.chief = _devices.is_chief(strategy)
        self.steps = _recipes.steps_per_epoch(data, recipe)
        self.plan = plan_of(recipe, data)

    def _say(self, *lines: Any) -> None:
        if self.verbose:
            print(*map(printable, filter(None, lines)), sep="\n")

    def _start(self, resumed: RunFolder | None) -> tuple[Any, Progress]:
        return start(self.recipe, self.entry, self.given, self.data, resumed, self.strategy)

    def rehearse(self, recipe: Any, data: ImageData) -> None:
        """Refuse a model that could not be trained afresh for each fold, or not be saved."""
        model, _ = start(recipe, self.entry, None, data, None, self.strategy)
        _memory.check_step(model, recipe.batch_size, self.batch_is_stated)
        _batches.for_fit(model, recipe, data)
        if not _recipes.is_built_in(self.entry):
            check_fresh_layers(
                model, start(recipe, self.entry, None, data, None, self.strategy)[0], "fold"
            )

    def fit(
        self, resume: bool, overwrite: bool, callbacks: list[Any], checkpoint_seconds: float
    ) -> Progress:
        folder, recipe, device = self.folder, self.recipe, _devices.describe(self.strategy)
        advice = [_advice.unused_gpu(), _advice.slow_precision(recipe.precision)]
        if not recipe.backbone and _recipes.is_built_in(self.entry):
            advice.append(_advice.few_photos(self.data))
        self._say(self.data, f"Device: {device}, with {keras.config.backend()}", *advice)
        self._say(
            f"Augmentation: {','.join(recipe.augment) or 'none'} (--augment). "
            f"Best epoch: by validation {_tables.label(recipe.monitor)} (--monitor).",
            recipe.timed and "The timing of events counts (--no-timed).",
        )
        keras.utils.set_random_seed(recipe.seed)
        model, progress = self._start(folder if resume else None)
        _memory.check_step(model, recipe.batch_size, self.batch_is_stated)
        _batches.for_fit(model, recipe, self.data)  # refuses a loss that does not suit the labels
        since = f"from step {progress.step}" if progress.step else "from the start"
        self._say(f"{_storage.title(model)}, {since}, in {folder.path}")
        if self.chief:
            folder.begin(self.plan, overwrite)
            if progress.step and progress.step % self.steps == 0:
                folder.publish(progress)
        epochs, frozen = (
            Epochs(recipe, self.entry, self.data, self.strategy),
            recipe.frozen_epochs or 0,
        )
        progress.monitor, progress.grace = recipe.monitor, frozen if frozen < recipe.epochs else 0
        guardian = Guardian(
            folder,
            progress,
            chief=self.chief,
            patience=recipe.patience,
            checkpoint_seconds=checkpoint_seconds,
            whole=epochs.whole,
        )
        shown = [Display(progress, self.steps, recipe.epochs, frozen)] if self.verbose else []
        if progress.step < frozen * self.steps:
            self._say("Training the head on the frozen backbone")
        with guardian.catching_signals(), _devices.fitting(self.strategy):
            epochs.run(model, progress, [guardian, *shown], callbacks)
        return progress

    def finish(self, progress: Progress) -> dict[str, Any]:
        """The results come before the export, which may fail."""
        with self._stoppable("The training is saved."):
            results = {
                **self.plan,
                "seed": self.recipe.seed,
                "device": _devices.describe(self.strategy),
                **_results.scored(self.folder, self.data, progress, self.recipe.seed),
            }
            if self.folder.saved_model.exists():  # of a shorter run
                shutil.rmtree(self.folder.saved_model)
            write_json(self.folder.results, results)
        self._hand_over()
        summary = {key: results[f"test_{key}"] for key in ("metrics", "intervals")}
        headline = ("balanced_accuracy", "macro_f1", "auc")
        self._say(
            ", ".join(f"{_tables.label(name)} {_tables.cell(summary, name)}" for name in headline),
            f"Test accuracy: {results['test_accuracy']:.2%} on {len(self.data.test):,} "
            f"{self.data.sample_kind}s "
            f"(epoch {results['best_epoch']}, validation {results['validation_accuracy']:.2%})",
        )
        _monitor.warn_of_collapse(progress, self.data)
        return results

    def revisit(self, results: dict[str, Any]) -> dict[str, Any]:
        """Supply what a finished run still lacks."""
        self._say(f"{self.folder.path} is finished. Test accuracy: {results['test_accuracy']:.2%}")
        if self.given is not None:
            self._start(self.folder)  # refuses another network
        if self.chief and self.folder.checkpoint.exists():
            self.folder.write_history(self.folder.progress())
        self._hand_over()
        return results

    def _hand_over(self) -> None:
        """Put the best epoch into the model that was given, and export it."""
        if self.given is not None:
            best = _storage.load_keras(self.folder.model)
            self.given.set_weights(best.get_weights())
            _storage.set_calibration(self.given, best.calibration)
            self.given.value_scale, self.given.check_samples = best.value_scale, best.check_samples
            if isinstance(self.given, CapsuleClassifier):
                self.given.schedule_steps = None  # a later `fit` is a run of its own
        if self.chief:
            with self._stoppable("The results are written, but not the export."):
                _results.export(self.folder, self.verbose)

    @contextlib.contextmanager
    def _stoppable(self, state: str) -> Iterator[None]:
        def stop() -> None:
            raise KeyboardInterrupt(self.folder.how_to_resume(state))

        with _signals.handled(_signals.STOPPING, stop), _signals.interruptible():
            yield
