"""One run, from the first batch to the results file."""

import platform
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

import keras_capsules
from keras_capsules import _checks
from keras_capsules._backend import tensorflow
from keras_capsules._files import PathLike, read_json, write_json
from keras_capsules.data import ImageData, _runs
from keras_capsules.export import _predictor, _serving, export_saved_model
from keras_capsules.models import CapsuleClassifier, _compiling, _storage
from keras_capsules.models._registry import NamedModel
from keras_capsules.training import _batches, _devices, _recipes
from keras_capsules.training._building import build_model
from keras_capsules.training._choosing import choose
from keras_capsules.training._guardian import Guardian
from keras_capsules.training._recipes import Recipe
from keras_capsules.training._run_folder import Progress, RunFolder


def train(
    data: ImageData,
    output_dir: PathLike,
    *,
    model: Any = None,
    recipe: Recipe | None = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    tensorboard: bool = False,
    checkpoint_minutes: float = 3.0,
    strategy: Any = None,
    verbose: bool = True,
) -> dict[str, Any]:
    """Train, keep the epoch with the best validation accuracy, score it once, and export it.

    Args:
        data: From `keras_capsules.data.load`.
        output_dir: The run folder.
        model: In place of the recipe's: a `CapsuleClassifier`, a plain Keras classifier, or a
            function `build(input_shape, num_classes, **arguments)` that returns one. A model
            takes the data's class names, and ends with the best epoch's weights. If it is
            compiled, it keeps its loss, its metrics and its kind of optimiser.
        recipe: By default the compact STM-CapsNet; when resuming, the run's own.
        callbacks: Keras callbacks. One that stops the training ends the run. Their state is not
            in the checkpoint.
        resume: Go on from the folder's checkpoint, or start if it has none.
        overwrite: Replace a run in the folder.
        tensorboard: Write TensorBoard logs into the folder.
        checkpoint_minutes: How often to save within an epoch.
        strategy: A `tf.distribute` strategy. By default `distribution_strategy()`.
        verbose: Show the data, the device and the progress.

    Returns:
        The content of `results.json`. Workers other than the chief get an empty dict.

    Raises:
        ValueError: Before anything is written, if the model could not be saved and loaded again.
        FloatingPointError: If training diverges. The last good model stays in the folder.
        KeyboardInterrupt: On Ctrl-C or SIGTERM, after saving.
    """
    if tensorflow() is None:
        raise RuntimeError("`train` needs the TensorFlow backend. Elsewhere, call `model.fit`.")
    if resume and overwrite:
        raise ValueError("Choose either to resume or to overwrite.")
    _checks.number("checkpoint_minutes", checkpoint_minutes)
    callbacks = _checked_callbacks(callbacks)
    folder = RunFolder(Path(output_dir))
    if recipe is None:
        recipe = _recipes.load_recipe(folder.plan) if resume and folder.plan.exists() else Recipe()
    recipe, entry = choose(recipe, model)
    recipe = _recipes.completed(recipe, entry, data)
    given = model if isinstance(model, keras.Model) else None
    plan: dict[str, Any] = {
        "settings": _recipes.as_json(recipe),
        "data": _runs.load_arguments(data),
        "fingerprint": _runs.fingerprint(data),
    }
    strategy = strategy or _devices.distribution_strategy()
    chief = _devices.is_chief(strategy)
    if chief or resume:
        folder.check(plan, resume, overwrite)
    _batches.training_batches(recipe, data)  # refuses a bad recipe before anything is written

    say = print if verbose and chief else lambda *lines, **kwargs: None
    results = read_json(folder.results) if resume and folder.results.exists() else None
    if results and results["settings"]["epochs"] == recipe.epochs:
        say(f"{folder.path} is finished. Test accuracy: {results['test_accuracy']:.2%}")
        if given is not None:
            _start(recipe, entry, given, data, folder, strategy)  # refuses another network
        if given is not None or (chief and not folder.saved_model.exists()):
            _hand_over(_predictor.load_keras(folder.model), given, folder, chief, verbose)
        return results
    device = _devices.describe(strategy)
    advice = _devices.unused_gpu_advice(), _devices.slow_precision_advice(recipe.precision)
    say(data, f"Device: {device}", *filter(None, advice), sep="\n")

    keras.utils.set_random_seed(recipe.seed)
    model, progress = _start(recipe, entry, given, data, folder if resume else None, strategy)
    _batches.for_fit(model, recipe, data)  # refuses a loss that does not suit the labels
    start = f"from step {progress.step}" if progress.step else "from the start"
    say(f"{_storage.title(model)}, {start}, in {folder.path}")
    if chief:
        folder.begin(plan, overwrite)
    if tensorboard and chief:
        callbacks.append(keras.callbacks.TensorBoard(folder.tensorboard, write_graph=False))
    guardian = Guardian(
        folder,
        progress,
        chief=chief,
        patience=recipe.patience,
        checkpoint_seconds=60 * checkpoint_minutes,
    )
    steps = _recipes.steps_per_epoch(data, plan["settings"]["batch_size"])
    if chief and progress.step and progress.step % steps == 0:
        folder.publish(progress)
    with guardian.catching_signals():
        _fit(model, data, recipe, progress, [*callbacks, guardian], verbose and chief)
    if not chief:
        return {}

    best = _predictor.load_keras(folder.model)
    scores = _predictor.from_keras(best).scores(data.test.images)
    results = {
        **plan,
        "seed": recipe.seed,
        "versions": _versions(),
        "device": device,
        "class_names": list(best.class_names),
        "parameters": best.count_params(),
        "epochs_run": len(progress.history),
        "best_epoch": progress.best()["epoch"],
        "training_seconds": round(progress.seconds, 1),
        "validation_accuracy": progress.best()["val_accuracy"],
        "test_accuracy": _serving.accuracy(scores, data.test.labels, data.multi_label),
    }
    if folder.saved_model.exists():  # of a shorter run: it must not outlive a failed export
        shutil.rmtree(folder.saved_model)
    write_json(folder.results, results)
    _hand_over(best, given, folder, chief, verbose)
    say(
        f"Test accuracy: {results['test_accuracy']:.2%} on {len(data.test):,} images "
        f"(epoch {results['best_epoch']}, validation {results['validation_accuracy']:.2%})"
    )
    return results


def _checked_callbacks(callbacks: Any) -> list[Any]:
    listed = keras.tree.flatten([] if callbacks is None else callbacks)
    if not all(isinstance(callback, keras.callbacks.Callback) for callback in listed):
        raise ValueError(f"`callbacks` must hold Keras callback objects. Received: {callbacks!r}")
    return listed


def _start(
    recipe: Recipe,
    entry: NamedModel,
    given: Any,
    data: ImageData,
    resumed: RunFolder | None,
    strategy: Any,
) -> tuple[Any, Progress]:
    """The compiled model to train, in the state that the run has reached."""
    stored, progress, task = None, Progress(), _batches.task_of(data)
    if given is not None and strategy.num_replicas_in_sync > 1:
        # Its variables were not made for the replicas, so a copy trains in its place.
        original = build_model(recipe, entry, task)
        entry = NamedModel(entry.name, lambda input_shape, num_classes: _storage.reloaded(original))
    with strategy.scope():
        if resumed is not None and resumed.checkpoint.exists():
            stored, progress = resumed.restore()
            if given is None:
                return stored, progress
        model = build_model(recipe, entry, task)
        if _recipes.is_built_in(entry):
            return model, progress
        model.optimizer.build(model.trainable_variables)
    copy = _storage.checked_copy(model)
    if resumed is not None and stored is not None:
        if not _storage.same_network(copy, stored):
            raise ValueError(
                f"{resumed.path} was started with another network than this `model`. Resume it "
                "with that network or without `model`, or start a new run."
            )
        with strategy.scope():
            model.compile_from_config(stored.get_compile_config())
            model.load_weights(resumed.checkpoint)
    return model, progress


def _fit(
    model: Any, data: ImageData, recipe: Any, progress: Progress, callbacks: list[Any], show: bool
) -> None:
    """Finish a broken-off epoch, then run the remaining ones."""
    steps = _recipes.steps_per_epoch(data, recipe.batch_size)
    total = steps * recipe.epochs
    if isinstance(model, CapsuleClassifier):
        model.schedule_steps = total
    _compiling.plan_run(model.optimizer, progress.step, total)
    while progress.step < total and not progress.is_out_of(recipe.patience):
        epoch, done = divmod(progress.step, steps)
        model.fit(
            **_batches.for_fit(model, recipe, data, progress.step),
            initial_epoch=epoch,
            epochs=epoch + 1 if done else recipe.epochs,
            steps_per_epoch=steps - done,
            callbacks=callbacks,
            verbose=(1 if sys.stdout.isatty() else 2) if show else 0,
        )
        if model.stop_training:
            return


def _hand_over(best: Any, given: Any, folder: RunFolder, chief: bool, verbose: bool) -> None:
    """Put the best epoch into the model that was given, and export it."""
    if given is not None:
        given.set_weights(best.get_weights())
        if isinstance(given, CapsuleClassifier):
            given.schedule_steps = None  # a later `fit` is a run of its own
    if chief and not folder.saved_model.exists():
        export_saved_model(best, folder.saved_model, verbose=verbose)


def _versions() -> dict[str, str]:
    return {
        "keras_capsules": keras_capsules.__version__,
        "keras": keras.__version__,
        "tensorflow": tensorflow().__version__,
        "python": platform.python_version(),
    }
