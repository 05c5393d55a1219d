"""One run, from its checks to its export. `execute_run` is its whole course."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from keras_capsules import _compat, _signals
from keras_capsules._backend import import_tensorflow
from keras_capsules._files import printable, read_json
from keras_capsules._locking import locked
from keras_capsules.data import ImageData, SeenSamples, without_seen
from keras_capsules.evaluation import (
    aligned_table,
    metric_cell,
    metric_label,
    operating_table,
    untested_classes,
)
from keras_capsules.models import (
    CapsuleClassifier,
    NamedModel,
    load_model,
    model_title,
    set_calibration,
)
from keras_capsules.training import _advice, _devices, _memory, _scoring
from keras_capsules.training._batches import check_data, fit_arguments, task_for_data
from keras_capsules.training._callbacks import Checkpointer, Display
from keras_capsules.training._devices import Strategy
from keras_capsules.training._epochs import Epochs
from keras_capsules.training._model import starting_model
from keras_capsules.training._recipe import is_built_in
from keras_capsules.training._reopening import (
    remember,
    samples_seen_by,
    seen_by,
    with_stored_splits,
)
from keras_capsules.training._run_folder import Progress, Results, RunFolder, plan_of
from keras_capsules.training._settings import Settings
from keras_capsules.training._validation import check_test, check_validation, warn_of_collapse


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """What is to be done. `settings` are stored with the run, and the options after them are not.

    Attributes:
        users_model: The user's own model object, which ends with the best epoch's weights.
        batch_is_stated: Whether the user chose the batch size, which may then take more memory.
    """

    data: ImageData
    folder: RunFolder
    settings: Settings
    builder: NamedModel
    strategy: Strategy
    users_model: keras.Model | None = None
    callbacks: Sequence[keras.callbacks.Callback] = ()
    resume: bool = False
    overwrite: bool = False
    tensorboard: bool = False
    checkpoint_minutes: float = 3.0
    batch_is_stated: bool = True
    verbose: bool = True

    @property
    def chief(self) -> bool:
        return _devices.is_chief(self.strategy)

    def say(self, *lines: object) -> None:
        if self.verbose and self.chief:
            print(*map(printable, filter(None, lines)), sep="\n")


def folder_lock(folder: RunFolder, strategy: Strategy) -> contextlib.AbstractContextManager[None]:
    """Only the chief takes it."""
    return locked(folder.path) if _devices.is_chief(strategy) else contextlib.nullcontext()


def execute_run(run: Run) -> Results:
    """The caller holds the `folder_lock`. Workers other than the chief get no results."""
    if run.resume and run.folder.plan.is_file():
        own = with_stored_splits(read_json(run.folder.plan), run.data, run.folder.path)
        run = dataclasses.replace(run, data=own)
    check(run)
    check_validation(run.settings, run.data)
    if run.resume and (results := run.folder.finished(run.settings)):
        return _revisit(run, results)
    run, model, progress = _start(run)
    _fit(run, model, progress)
    if not run.chief:
        return {}
    results = _score(run, progress)  # before the export, which may fail
    _hand_over(run)
    _conclude(run, results, progress)
    return results


def check(run: Run) -> None:
    """Refuse what would fail later, before anything is written."""
    if run.resume:
        run.folder.check_resumable(run.settings, run.data)
    elif run.chief:
        run.folder.check_free(run.overwrite, run.settings.backbone)
    check_data(run.settings, run.data)
    _memory.check_classes(len(run.data.class_names), len(run.data.test))
    if run.tensorboard and run.chief:
        import_tensorflow("Writing TensorBoard logs", "Leave out --tensorboard.")
        if printable(run.folder.path) != str(run.folder.path):
            raise ValueError(
                f"TensorBoard cannot write to {printable(run.folder.path)}, whose name is not "
                "valid UTF-8. Choose another folder, or leave out --tensorboard."
            )


def _introduce(run: Run) -> None:
    settings, device = run.settings, _devices.describe(run.strategy)
    advice = [_advice.unused_gpu(), _advice.slow_precision(settings.precision)]
    if not settings.backbone and is_built_in(run.builder):
        advice.append(_advice.few_photos(run.data))
    kept = f"Best epoch: by validation {metric_label(settings.monitor)} (--monitor)."
    if not len(run.data.validation):
        kept = "Without validation data, the last epoch is kept, and is not calibrated."
    run.say(
        run.data,
        f"Device: {device}, with {keras.config.backend()}",
        *advice,
        f"Augmentation: {','.join(settings.augment) or 'none'} (--augment). {kept}",
        settings.timed and "The timing of events counts (--no-timed).",
        settings.positive_class and f"Positive: {settings.positive_class} (--positive-class).",
    )


def checked_model(run: Run) -> tuple[keras.Model, Progress]:
    """The model to train, if it fits in memory and its loss suits the labels."""
    model, progress = starting_model(
        run.settings,
        run.builder,
        task_for_data(run.data),
        run.strategy,
        given=run.users_model,
        resumed=run.folder if run.resume else None,
    )
    _memory.check_step(model, run.settings.batch_size, run.batch_is_stated)
    fit_arguments(model, run.settings, run.data)
    return model, progress


def _start(run: Run) -> tuple[Run, keras.Model, Progress]:
    """Build or restore the model, leave out what it knows, and only then write to the folder."""
    settings, folder = run.settings, run.folder
    keras.utils.set_random_seed(settings.seed)
    model, progress = checked_model(run)
    earlier = SeenSamples() if progress.step else samples_seen_by(model)
    run = dataclasses.replace(run, data=without_seen(run.data, earlier))
    kept = progress.step and folder.seen.is_file()
    seen = SeenSamples.load(folder.seen) if kept else earlier | SeenSamples.of(run.data)
    check_validation(settings, run.data)  # some samples may have gone
    if not progress.step:
        check_test(run.data)
    _introduce(run)
    since = f"from step {progress.step}" if progress.step else "from the start"
    run.say(f"{model_title(model)}, {since}, in {folder.path}")
    if run.chief:
        folder.begin(settings, run.data, run.overwrite)
        seen.save(folder.seen)
        if progress.step and progress.step % settings.steps_per_epoch(len(run.data.train)) == 0:
            folder.publish(progress)
    return run, model, progress


def _fit(run: Run, model: keras.Model, progress: Progress) -> None:
    settings, frozen = run.settings, run.settings.frozen_epochs or 0
    steps = settings.steps_per_epoch(len(run.data.train))
    epochs = Epochs(settings, run.builder, run.data, run.strategy)
    checkpointer = Checkpointer(
        run.folder,
        progress,
        chief=run.chief,
        patience=settings.patience,
        checkpoint_seconds=60 * run.checkpoint_minutes,
        whole=epochs.whole,
    )
    own: list[keras.callbacks.Callback] = [checkpointer]
    users = list(run.callbacks)
    if run.verbose and run.chief:
        own.append(Display(progress, steps, settings.epochs, frozen))
    if run.tensorboard and run.chief:
        users.append(keras.callbacks.TensorBoard(run.folder.tensorboard, write_graph=False))
    if progress.step < frozen * steps:
        run.say("Training the head on the frozen backbone")
    with checkpointer.catching_signals(), _devices.fitting(run.strategy):
        epochs.fit(model, progress, own, users)


def _score(run: Run, progress: Progress) -> Results:
    """Calibrate the best epoch, score it on the test split, and write the results."""
    with _stoppable(run, "The training is saved."):
        results = {
            **plan_of(run.settings, run.data),
            "seed": run.settings.seed,
            "device": _devices.describe(run.strategy),
            **_scoring.scored(run.folder, run.data, progress, run.settings),
        }
        if run.folder.saved_model.exists():  # of a shorter run
            shutil.rmtree(run.folder.saved_model)
        run.folder.write_results(results)
    return results


def _hand_over(run: Run) -> None:
    """Put the best epoch into the model that was given, and export it."""
    if (given := run.users_model) is not None:
        best = load_model(run.folder.model)
        given.set_weights(best.get_weights())
        _compat.refresh_normalizations(given)
        set_calibration(given, best.calibration, best.thresholds)
        given.value_scale, given.check_samples = best.value_scale, best.check_samples
        remember(given, seen_by(run.folder.path))
        if isinstance(given, CapsuleClassifier):
            given.schedule_steps = None  # a later `fit` is a run of its own
    if run.chief:
        with _stoppable(run, "The results are written, but not the export."):
            _scoring.export(run.folder, run.verbose)


def _conclude(run: Run, results: Results, progress: Progress) -> None:
    summary = {key: results[f"test_{key}"] for key in ("metrics", "intervals")}
    by_group = {key: results.get(f"group_{key}") for key in summary}
    held_out = results["validation_accuracy"]
    validated = "" if held_out is None else f", validation {held_out:.2%}"
    run.say(
        _headline(summary),
        untested_classes(results["test_classes"]),
        by_group["metrics"] and f"With one answer for each group: {_headline(by_group)}",
        "operating_point" in results and aligned_table(operating_table(results["operating_point"])),
        f"Test accuracy: {results['test_accuracy']:.2%} on {len(run.data.test):,} "
        f"{run.data.sample_kind}s (epoch {results['best_epoch']}{validated})",
    )
    warn_of_collapse(progress, run.data)


def _headline(summary: Mapping[str, Any]) -> str:
    shown = ("balanced_accuracy", "macro_f1", "auc")
    return ", ".join(f"{metric_label(name)} {metric_cell(summary, name)}" for name in shown)


def _revisit(run: Run, results: Results) -> Results:
    """Supply what a finished run still lacks."""
    run.say(f"{run.folder.path} is finished. Test accuracy: {results['test_accuracy']:.2%}")
    if run.users_model is not None:
        checked_model(run)  # refuses another network
    if run.chief and run.folder.checkpoint.exists():
        run.folder.write_history(run.folder.progress())
    _hand_over(run)
    return results


@contextlib.contextmanager
def _stoppable(run: Run, state: str) -> Iterator[None]:
    def stop() -> None:
        raise KeyboardInterrupt(run.folder.how_to_resume(state))

    with _signals.on_signals(_signals.STOPPING, stop), _signals.interruptible():
        yield
