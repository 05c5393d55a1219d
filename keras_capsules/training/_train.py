"""What a run does. `train` completes the recipe, and `execute_run` takes the steps in order."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import keras

from keras_capsules import _checks, _compat, _signals, evaluation, models
from keras_capsules._files import PathLike, read_json
from keras_capsules.data import ImageData, SeenSamples, looks_like_photos, without_seen
from keras_capsules.models import CapsuleClassifier
from keras_capsules.task import MEASURED
from keras_capsules.training import _devices, _scoring, _stored_runs
from keras_capsules.training._callbacks import Checkpointer, ProgressPrinter
from keras_capsules.training._devices import Strategy
from keras_capsules.training._model import (
    ModelSource,
    as_builder,
    build_or_restore_model,
    resolve_model,
)
from keras_capsules.training._presets import load_recipe
from keras_capsules.training._recipe import Recipe, is_built_in
from keras_capsules.training._run import Run, check_run, check_test, check_validation, lock_folder
from keras_capsules.training._run_folder import Progress, Results, RunFolder
from keras_capsules.training._settings import Settings, complete_settings
from keras_capsules.training._studies import execute_study
from keras_capsules.training._trainer import Trainer

_FEW_PHOTOS = 10_000


def train(
    data: ImageData,
    output_dir: PathLike,
    *,
    model: ModelSource = None,
    recipe: Recipe | None = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    tensorboard: bool = False,
    checkpoint_minutes: float = 3.0,
    strategy: Strategy | None = None,
    verbose: bool = True,
) -> Results:
    """Train, keep the best epoch, calibrate it, score it once, and export it.

    On JAX and PyTorch it does all but the export. With the recipe's `folds`, it does so for each
    fold, and a model that is given stays as it is: each fold trains a copy. With `seeds`, it does
    all of that for each seed.

    Args:
        data: From `keras_capsules.data.load`.
        output_dir: The run folder.
        model: In place of the recipe's: a `CapsuleClassifier`, a plain Keras classifier, or a
            function `build(input_shape, num_classes, **arguments)` that returns one. A model
            takes the data's class names, and ends with the best epoch's weights. If it is
            compiled, it keeps its loss, its metrics and its kind of optimizer.
        recipe: By default an STM-CapsNet; when resuming, the run's own.
        callbacks: Keras callbacks. One that stops the training ends the run. Their state is not
            in the checkpoint.
        resume: Continue from the folder's checkpoint, or start if it has none.
        overwrite: Replace a run in the folder.
        tensorboard: Write TensorBoard logs into the folder.
        checkpoint_minutes: How often to save within an epoch.
        strategy: A `tf.distribute` strategy, or on JAX a `keras.distribution.DataParallel`. By
            default `distribution_strategy()`.
        verbose: Show the data, the device and the progress.

    Returns:
        The content of `results.json`. Workers other than the chief get an empty dict.

    Raises:
        ValueError: Before anything is written, if the model could not be saved and loaded again.
        FileExistsError: If another process is using the folder, or it may not be replaced.
        FloatingPointError: If training diverges. The last good model stays in the folder.
        KeyboardInterrupt: On Ctrl-C or SIGTERM, after saving.
    """
    if not isinstance(data, ImageData):
        raise TypeError(f"`data` must come from `data.load`. Received: {type(data).__name__}")
    if resume and overwrite:
        raise ValueError("Choose either to resume or to overwrite.")
    folder, strategy = RunFolder(Path(output_dir)), _devices.checked_strategy(strategy)
    with lock_folder(folder, strategy):
        stored = None
        if resume and folder.plan.exists():
            plan = read_json(folder.plan)
            data = _stored_runs.with_stored_splits(plan, data, folder.path)
            stored = Settings.stored_in(plan, data.sample_kind)
        recipe = recipe or (load_recipe(folder.plan) if stored else Recipe())
        if (recipe.seeds or 1) > 1 and isinstance(model, keras.Model):
            raise ValueError(
                "A model that is built already would start each of the `seeds` from the same "
                "weights, and so understate their spread. Pass a function that builds it."
            )
        if recipe.folds:
            model = as_builder(model, data.image_shape)
        recipe, builder = resolve_model(recipe, model)
        run = Run(
            data=data,
            folder=folder,
            settings=complete_settings(recipe, builder, data, stored),
            builder=builder,
            strategy=strategy,
            user_model=model if isinstance(model, keras.Model) else None,
            callbacks=models.listed_callbacks(callbacks),
            resume=resume,
            overwrite=overwrite,
            tensorboard=tensorboard,
            checkpoint_minutes=_checks.number("checkpoint_minutes", checkpoint_minutes),
            user_chose_batch_size=recipe.batch_size is not None or stored is not None,
            verbose=verbose,
        )
        return execute_run(run)


def execute_run(run: Run) -> Results:
    """Take a run from its checks to its export. The caller holds the folder's lock."""
    folder, settings = run.folder, run.settings
    if settings.is_study:
        return execute_study(run, execute_run)
    if run.resume and folder.plan.is_file():  # a fold, too, keeps the splits that it began with
        data = _stored_runs.with_stored_splits(read_json(folder.plan), run.data, folder.path)
        run = dataclasses.replace(run, data=data)

    # Check everything, and build the model, before anything is written.
    check_run(run)
    if run.resume and (results := folder.finished_results(settings)):
        _complete_finished_run(run, results)
        return results
    keras.utils.set_random_seed(settings.seed)
    model, progress = build_or_restore_model(run)
    run, seen = _leave_out_seen_samples(run, model, progress)
    check_validation(settings, run.data)
    if not progress.step:
        check_test(run.data)

    _print_header(run, model, progress)
    if run.is_chief:
        folder.begin(settings, run.data, run.overwrite)
        seen.save(folder.seen)
        if progress.step and progress.step % run.steps_per_epoch == 0:
            folder.write_best_and_history(progress)  # a crash may have cut that short
    _fit(run, model, progress)
    if not run.is_chief:
        return {}

    with _stopping_on_signals(run, "The training is saved."):
        results = _scoring.score_best_epoch(run, progress)  # before the export, which may fail
    _update_user_model(run)
    _export(run)
    _print_results(run, results)
    _scoring.warn_if_at_chance(progress, run.data)
    return results


def _leave_out_seen_samples(
    run: Run, model: keras.Model, progress: Progress
) -> tuple[Run, SeenSamples]:
    """Drop the validation and test samples that a pretrained model has learned from.

    Return the run without them, and all the samples that the model will have seen after it.
    """
    earlier = SeenSamples() if progress.step else _stored_runs.samples_seen_by(model)
    run = dataclasses.replace(run, data=without_seen(run.data, earlier))
    if progress.step and run.folder.seen.is_file():
        return run, SeenSamples.load(run.folder.seen)
    return run, earlier | SeenSamples.of(run.data)


def _print_header(run: Run, model: keras.Model, progress: Progress) -> None:
    settings = run.settings
    kept = f"Best epoch: by validation {evaluation.metric_label(settings.monitor)} (--monitor)."
    if not len(run.data.validation):
        kept = "Without validation data, the last epoch is kept, and is not calibrated."
    since = f"from step {progress.step}" if progress.step else "from the start"
    run.print(
        run.data,
        f"Device: {_devices.describe(run.strategy)}, with {keras.config.backend()}",
        _devices.advice_on_unused_gpu(),
        _devices.advice_on_slow_precision(settings.precision),
        not settings.backbone and is_built_in(run.builder) and _advice_on_few_photos(run.data),
        f"Augmentation: {','.join(settings.augment) or 'none'} (--augment). {kept}",
        settings.timed and "The timing of events counts (--no-timed).",
        settings.positive_class and f"Positive: {settings.positive_class} (--positive-class).",
        f"{models.model_title(model)}, {since}, in {run.folder.path}",
    )


def _advice_on_few_photos(data: ImageData) -> str | None:
    if len(data.train) >= _FEW_PHOTOS or not looks_like_photos(data):
        return None
    return (
        "On so few photos, a pretrained network usually does far better. Try --backbone "
        "hf://facebook/dinov2-small, which downloads 88 MB."
    )


def _fit(run: Run, model: keras.Model, progress: Progress) -> None:
    settings, frozen = run.settings, run.settings.frozen_epochs or 0
    trainer = Trainer(settings, run.builder, run.data, run.strategy)
    checkpointer = Checkpointer(run, progress, trainer.whole_model)
    run_callbacks: list[keras.callbacks.Callback] = [checkpointer]
    user_callbacks = list(run.callbacks)
    if run.verbose and run.is_chief:
        run_callbacks += [ProgressPrinter(progress, run.steps_per_epoch, settings.epochs, frozen)]
    if run.tensorboard and run.is_chief:
        user_callbacks += [keras.callbacks.TensorBoard(run.folder.tensorboard, write_graph=False)]
    if progress.step < frozen * run.steps_per_epoch:
        run.print("Training the head on the frozen backbone")
    with checkpointer.catching_signals(), _devices.fit_scope(run.strategy):
        trainer.fit(model, progress, run_callbacks, user_callbacks)


def _update_user_model(run: Run) -> None:
    """Put the best epoch into the model object that the user passed, if there is one."""
    if (model := run.user_model) is None:
        return
    best = models.load_model(run.folder.model)
    model.set_weights(best.get_weights())
    _compat.refresh_normalizations(model)
    models.set_calibration(model, best.calibration, best.thresholds)
    for name in (*MEASURED, "check_samples"):
        setattr(model, name, getattr(best, name))
    _stored_runs.seen_in_this_process[model] = _stored_runs.load_seen_samples(run.folder.path)
    if isinstance(model, CapsuleClassifier):
        model.schedule_steps = None  # a later `fit` plans its own schedules


def _export(run: Run) -> None:
    with _stopping_on_signals(run, "The results are written, but not the export."):
        _scoring.export(run.folder, run.verbose)


def _print_results(run: Run, results: Results) -> None:
    def headline(unit: str) -> str:
        summary = {key: results[f"{unit}_{key}"] for key in ("metrics", "intervals")}
        shown = ("balanced_accuracy", "macro_f1", "auc")
        return ", ".join(
            f"{evaluation.metric_label(name)} {evaluation.metric_cell(summary, name)}"
            for name in shown
        )

    accuracy = results["validation_accuracy"]
    validation = "" if accuracy is None else f", validation {accuracy:.2%}"
    run.print(
        headline("test"),
        evaluation.untested_classes(results["test_classes"]),
        results.get("group_metrics") and f"With one answer for each group: {headline('group')}",
        "operating_point" in results
        and evaluation.aligned_table(evaluation.operating_table(results["operating_point"])),
        f"Test accuracy: {results['test_accuracy']:.2%} on {len(run.data.test):,} "
        f"{run.data.sample_kind}s (epoch {results['best_epoch']}{validation})",
    )


def _complete_finished_run(run: Run, results: Results) -> None:
    """Supply what a finished run may still lack: its whole history, and its export."""
    run.print(f"{run.folder.path} is finished. Test accuracy: {results['test_accuracy']:.2%}")
    if run.user_model is not None:
        build_or_restore_model(run)  # refuses another network
    _update_user_model(run)
    if run.is_chief:
        if run.folder.checkpoint.exists():
            run.folder.write_history(run.folder.progress())
        _export(run)


@contextlib.contextmanager
def _stopping_on_signals(run: Run, state: str) -> Iterator[None]:
    def stop() -> None:
        raise KeyboardInterrupt(run.folder.how_to_resume(state))

    with _signals.on_signals(_signals.STOPPING, stop), _signals.interruptible():
        yield
