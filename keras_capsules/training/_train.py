"""One run, from the first batch to the results file."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_capsules import _checks
from keras_capsules._backend import import_tensorflow
from keras_capsules._files import PathLike, printable, read_json
from keras_capsules._locking import locked
from keras_capsules.data import ImageData, _runs
from keras_capsules.training import (
    _batches,
    _defaults,
    _devices,
    _folds,
    _memory,
    _monitor,
    _recipes,
)
from keras_capsules.training._choosing import choose
from keras_capsules.training._recipes import Recipe
from keras_capsules.training._run_folder import RunFolder
from keras_capsules.training._stages import Run
from keras_capsules.training._starting import as_builder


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
    """Train, keep the best epoch, calibrate it, score it once, and export it.

    On JAX and PyTorch it does all but the export. With the recipe's `folds`, it does so for each
    fold, and a model that is given stays as it is: each fold trains a copy.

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
    if resume and overwrite:
        raise ValueError("Choose either to resume or to overwrite.")
    _checks.number("checkpoint_minutes", checkpoint_minutes)
    callbacks = _checked_callbacks(callbacks)
    folder, strategy = RunFolder(Path(output_dir)), _devices.checked(strategy)
    chief = _devices.is_chief(strategy)
    logs = [_tensorboard(folder)] if tensorboard and chief else []
    with locked(folder.path) if chief else contextlib.nullcontext():
        if resume and folder.plan.exists():
            recipe = _recipes.going_on_from(
                recipe or _recipes.load_recipe(folder.plan), folder.plan
            )
            data = _runs.as_stored(data, read_json(folder.plan)["fingerprint"])
        if recipe is not None and recipe.folds:
            model = as_builder(model, data.image_shape)
        recipe, entry = choose(recipe or Recipe(), model)
        given = model if isinstance(model, keras.Model) else None
        run = Run(data, folder, _defaults.completed(recipe, entry, data), entry, given, strategy)
        if chief or resume:
            folder.check(run.plan, resume, overwrite)
        _batches.check(run.recipe, data)
        _memory.check_classes(len(data.class_names), len(data.test))
        run.verbose, run.batch_is_stated = verbose and chief, recipe.batch_size is not None
        run.batch_is_stated |= resume and folder.plan.exists()
        if recipe.folds:

            def train_fold(data: ImageData, path: Path, recipe: Recipe) -> dict[str, Any]:
                return train(
                    data,
                    path,
                    model=model,
                    recipe=recipe,
                    callbacks=callbacks,
                    resume=True,
                    tensorboard=tensorboard,
                    checkpoint_minutes=checkpoint_minutes,
                    strategy=strategy,
                    verbose=verbose,
                )

            return _folds.cross_validate(run, train_fold, resume, overwrite)

        _monitor.check(run.recipe.monitor, data.validation)
        results = read_json(folder.results) if resume and folder.results.exists() else None
        if results and results["settings"]["epochs"] == run.recipe.epochs:
            return run.revisit(results)
        progress = run.fit(resume, overwrite, [*callbacks, *logs], 60 * checkpoint_minutes)
        return run.finish(progress) if chief else {}


def _checked_callbacks(callbacks: Any) -> list[Any]:
    listed = keras.tree.flatten([] if callbacks is None else callbacks)
    if not all(isinstance(callback, keras.callbacks.Callback) for callback in listed):
        raise ValueError(f"`callbacks` must hold Keras callback objects. Received: {callbacks!r}")
    return listed


def _tensorboard(folder: RunFolder) -> keras.callbacks.Callback:
    import_tensorflow("Writing TensorBoard logs", "Leave out --tensorboard.")
    if printable(folder.path) != str(folder.path):
        raise ValueError(
            f"TensorBoard cannot write to {printable(folder.path)}, whose name is not valid UTF-8. "
            "Choose another folder, or leave out --tensorboard."
        )
    return keras.callbacks.TensorBoard(folder.tensorboard, write_graph=False)
