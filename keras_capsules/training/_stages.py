"""The stages of a run whose folder is held."""

import contextlib
import shutil
from collections.abc import Iterator
from typing import Any

import keras

from keras_capsules import _signals
from keras_capsules._files import printable, write_json
from keras_capsules.data import ImageData, _runs
from keras_capsules.export import _predictor
from keras_capsules.models import CapsuleClassifier, _compiling, _storage
from keras_capsules.models._registry import NamedModel
from keras_capsules.training import _advice, _batches, _devices, _recipes, _results
from keras_capsules.training._display import Display
from keras_capsules.training._guardian import Guardian
from keras_capsules.training._run_folder import Progress, RunFolder
from keras_capsules.training._starting import start


class Run:
    verbose = False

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
        self.plan: dict[str, Any] = {
            "settings": _recipes.as_json(recipe),
            "data": _runs.load_arguments(data),
            "fingerprint": _runs.fingerprint(data),
        }

    def _say(self, *lines: Any) -> None:
        if self.verbose:
            print(*map(printable, filter(None, lines)), sep="\n")

    def _start(self, resumed: RunFolder | None) -> tuple[Any, Progress]:
        return start(self.recipe, self.entry, self.given, self.data, resumed, self.strategy)

    def fit(
        self, resume: bool, overwrite: bool, callbacks: list[Any], checkpoint_seconds: float
    ) -> Progress:
        folder, recipe, device = self.folder, self.recipe, _devices.describe(self.strategy)
        advice = _advice.unused_gpu(), _advice.slow_precision(recipe.precision)
        self._say(self.data, f"Device: {device}, with {keras.config.backend()}", *advice)
        keras.utils.set_random_seed(recipe.seed)
        model, progress = self._start(folder if resume else None)
        _batches.for_fit(model, recipe, self.data)  # refuses a loss that does not suit the labels
        since = f"from step {progress.step}" if progress.step else "from the start"
        self._say(f"{_storage.title(model)}, {since}, in {folder.path}")
        if self.chief:
            folder.begin(self.plan, overwrite)
            if progress.step and progress.step % self.steps == 0:
                folder.publish(progress)
        guardian = Guardian(
            folder,
            progress,
            chief=self.chief,
            patience=recipe.patience,
            checkpoint_seconds=checkpoint_seconds,
        )
        shown = [Display(progress, self.steps, recipe.epochs)] if self.verbose else []
        with guardian.catching_signals(), _devices.fitting(self.strategy):
            self._epochs(model, progress, [*callbacks, guardian, *shown])
        return progress

    def _epochs(self, model: Any, progress: Progress, callbacks: list[Any]) -> None:
        """Finish a broken-off epoch, then run the remaining ones."""
        recipe, replicas = self.recipe, _devices.replicas(self.strategy)
        total = self.steps * recipe.epochs
        if isinstance(model, CapsuleClassifier):
            model.schedule_steps = total
        _compiling.plan_run(model.optimizer, progress.step, total)
        while progress.step < total and not progress.is_out_of(recipe.patience):
            epoch, done = divmod(progress.step, self.steps)
            model.fit(
                **_batches.for_fit(model, recipe, self.data, progress.step, replicas),
                initial_epoch=epoch,
                epochs=epoch + 1 if done else recipe.epochs,
                steps_per_epoch=self.steps - done,
                callbacks=callbacks,
                verbose=0,
            )
            if model.stop_training:
                return

    def finish(self, progress: Progress) -> dict[str, Any]:
        """The results come before the export, which may fail."""
        with self._stoppable("The training is saved."):
            results = {
                **self.plan,
                "seed": self.recipe.seed,
                "device": _devices.describe(self.strategy),
                **_results.scored(_predictor.load_keras(self.folder.model), self.data, progress),
            }
            if self.folder.saved_model.exists():  # of a shorter run
                shutil.rmtree(self.folder.saved_model)
            write_json(self.folder.results, results)
        self._hand_over()
        self._say(
            f"Test accuracy: {results['test_accuracy']:.2%} on {len(self.data.test):,} "
            f"{self.data.sample_kind}s "
            f"(epoch {results['best_epoch']}, validation {results['validation_accuracy']:.2%})"
        )
        _results.warn_of_collapse(progress.history, self.data.validation.labels)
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
            self.given.set_weights(_predictor.load_keras(self.folder.model).get_weights())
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
