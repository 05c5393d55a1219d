"""`train`: it completes the recipe, and hands the run to `_run`, or a study to `_studies`."""

from collections.abc import Sequence
from pathlib import Path

import keras

from keras_capsules import _checks
from keras_capsules._files import PathLike, read_json
from keras_capsules.data import ImageData
from keras_capsules.models import listed_callbacks
from keras_capsules.training import _devices
from keras_capsules.training._builders import ModelSource, as_builder, resolve_model
from keras_capsules.training._completion import complete_settings
from keras_capsules.training._devices import Strategy
from keras_capsules.training._presets import load_recipe
from keras_capsules.training._recipe import Recipe
from keras_capsules.training._reopening import with_stored_splits
from keras_capsules.training._run import Run, folder_lock
from keras_capsules.training._run_folder import Results, RunFolder
from keras_capsules.training._settings import Settings
from keras_capsules.training._studies import run_or_study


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
            compiled, it keeps its loss, its metrics and its kind of optimiser.
        recipe: By default an STM-CapsNet; when resuming, the run's own.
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
    folder, strategy = RunFolder(Path(output_dir)), _devices.checked_strategy(strategy)
    with folder_lock(folder, strategy):
        stored = None
        if resume and folder.plan.exists():
            data = with_stored_splits(plan := read_json(folder.plan), data, folder.path)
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
            users_model=model if isinstance(model, keras.Model) else None,
            callbacks=listed_callbacks(callbacks),
            resume=resume,
            overwrite=overwrite,
            tensorboard=tensorboard,
            checkpoint_minutes=_checks.number("checkpoint_minutes", checkpoint_minutes),
            batch_is_stated=recipe.batch_size is not None or stored is not None,
            verbose=verbose,
        )
        return run_or_study(run)
