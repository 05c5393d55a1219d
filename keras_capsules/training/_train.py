"""One run, from the first batch to the results file."""

import platform
import sys
from pathlib import Path
from typing import Any

import keras

import keras_capsules
from keras_capsules import _checks
from keras_capsules._backend import tensorflow
from keras_capsules._files import PathLike, read_json, write_json
from keras_capsules.data import ImageData
from keras_capsules.export import _predictor, _serving, export_saved_model
from keras_capsules.training import _devices, _recipes
from keras_capsules.training._guardian import Guardian
from keras_capsules.training._recipes import Recipe
from keras_capsules.training._run_folder import Progress, RunFolder


def train(
    data: ImageData,
    output_dir: PathLike,
    *,
    recipe: Recipe | None = None,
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
        recipe: By default the compact STM-CapsNet; when resuming, the run's own.
        resume: Go on from the folder's checkpoint, or start if it has none.
        overwrite: Replace a run in the folder.
        tensorboard: Write TensorBoard logs into the folder.
        checkpoint_minutes: How often to save within an epoch.
        strategy: A `tf.distribute` strategy. By default `distribution_strategy()`.
        verbose: Show the data, the device and the progress.

    Returns:
        The content of `results.json`. Workers other than the chief get an empty dict.

    Raises:
        FloatingPointError: If training diverges. The last good model stays in the folder.
        KeyboardInterrupt: On Ctrl-C or SIGTERM, after saving.
    """
    if tensorflow() is None:
        raise RuntimeError("`train` needs the TensorFlow backend. Elsewhere, call `model.fit`.")
    if resume and overwrite:
        raise ValueError("Choose either to resume or to overwrite.")
    _checks.number("checkpoint_minutes", checkpoint_minutes)
    folder = RunFolder(Path(output_dir))
    if recipe is None:
        recipe = _recipes.load_recipe(folder.plan) if resume and folder.plan.exists() else Recipe()
    recipe = _recipes.completed(recipe, data)
    plan: dict[str, Any] = {
        "settings": _recipes.as_json(recipe),
        "data": data._arguments,
        "fingerprint": data._fingerprint,
    }
    strategy = strategy or _devices.distribution_strategy()
    chief = _devices.is_chief(strategy)
    if chief or resume:
        folder.check(plan, resume, overwrite)
    _recipes.training_batches(recipe, data)  # refuses a bad recipe before anything is written

    say = print if verbose and chief else lambda *lines, **kwargs: None
    if resume and folder.results.exists():
        results = read_json(folder.results)
        if results["settings"]["epochs"] == recipe.epochs:
            say(f"{folder.path} is finished. Test accuracy: {results['test_accuracy']:.2%}")
            return results
    device = _devices.describe(strategy)
    advice = _devices.unused_gpu_advice(), _devices.slow_precision_advice(recipe.precision)
    say(data, f"Device: {device}", *filter(None, advice), sep="\n")

    keras.utils.set_random_seed(recipe.seed)
    with strategy.scope():
        if resume and folder.checkpoint.exists():
            model, progress = folder.restore()
        else:
            labelling = {"class_names": data.class_names, "multi_label": data.multi_label}
            shape, classes = data.image_shape, len(data.class_names)
            model, progress = _recipes.build_model(recipe, shape, classes, **labelling), Progress()
    start = f"from step {progress.step}" if progress.step else "from the start"
    say(f"{type(model).__name__}, {model.count_params():,} parameters, {start}, in {folder.path}")
    if chief:
        folder.begin(plan, overwrite)
    callbacks: list[Any] = [
        Guardian(
            folder,
            progress,
            chief=chief,
            patience=recipe.patience,
            checkpoint_seconds=60 * checkpoint_minutes,
        )
    ]
    if tensorboard and chief:
        callbacks.insert(0, keras.callbacks.TensorBoard(folder.tensorboard, write_graph=False))
    steps = _recipes.steps_per_epoch(data, plan["settings"]["batch_size"])
    if chief and progress.step and progress.step % steps == 0:
        folder.publish(progress)
    with callbacks[-1].catching_signals():
        _fit(model, data, recipe, progress, callbacks, verbose and chief)
    if not chief:
        return {}

    best = _predictor.load_keras(folder.model)
    export_saved_model(best, folder.saved_model, overwrite=True, verbose=verbose)
    scores = _predictor.from_keras(best).scores(data.test.images)
    results = {
        **plan,
        "seed": recipe.seed,
        "versions": _versions(),
        "device": device,
        "class_names": data.class_names,
        "parameters": best.count_params(),
        "epochs_run": len(progress.history),
        "best_epoch": progress.best()["epoch"],
        "training_seconds": round(progress.seconds, 1),
        "validation_accuracy": progress.best()["val_accuracy"],
        "test_accuracy": _serving.accuracy(scores, data.test.labels, data.multi_label),
    }
    write_json(folder.results, results)
    say(
        f"Test accuracy: {results['test_accuracy']:.2%} on {len(data.test):,} images "
        f"(epoch {results['best_epoch']}, validation {results['validation_accuracy']:.2%})"
    )
    return results


def _fit(
    model: Any, data: ImageData, recipe: Any, progress: Progress, callbacks: list[Any], show: bool
) -> None:
    """Finish a broken-off epoch, then run the remaining ones."""
    steps = _recipes.steps_per_epoch(data, recipe.batch_size)
    model.schedule_steps = steps * recipe.epochs
    while progress.step < model.schedule_steps and not progress.is_out_of(recipe.patience):
        epoch, done = divmod(progress.step, steps)
        model.fit(
            _recipes.training_batches(recipe, data, progress.step),
            validation_data=data.validation.dataset(batch_size=recipe.batch_size),
            initial_epoch=epoch,
            epochs=epoch + 1 if done else recipe.epochs,
            steps_per_epoch=steps - done,
            shuffle=False,
            callbacks=callbacks,
            verbose=(1 if sys.stdout.isatty() else 2) if show else 0,
        )


def _versions() -> dict[str, str]:
    return {
        "keras_capsules": keras_capsules.__version__,
        "keras": keras.__version__,
        "tensorflow": tensorflow().__version__,
        "python": platform.python_version(),
    }
