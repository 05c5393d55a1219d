"""Whole training runs: from data and a recipe to a run folder. Start reading in `_train.py`."""

from keras_capsules.training._batches import fit_arguments, task_for_data
from keras_capsules.training._callbacks import TensorCallback, has_diverged
from keras_capsules.training._devices import (
    check_size,
    check_step,
    checked_strategy,
    distribution_strategy,
    is_chief,
)
from keras_capsules.training._ensemble import Ensemble
from keras_capsules.training._model import (
    ModelSource,
    as_builder,
    build_model,
    check_fresh_layers,
    resolve_model,
)
from keras_capsules.training._presets import load_recipe, read_recipe_fields
from keras_capsules.training._recipe import Recipe, check_argument_names, check_recipe, is_built_in
from keras_capsules.training._run import Run, check_data, check_validation, lock_folder
from keras_capsules.training._run_folder import (
    SAMPLES,
    Progress,
    Results,
    RunFolder,
    data_description,
)
from keras_capsules.training._settings import (
    ModelSettings,
    Settings,
    complete_model_settings,
    complete_settings,
)
from keras_capsules.training._stored_runs import (
    DataMismatchError,
    find_run_folder,
    finished_run,
    predictions_of,
    reload_run_data,
    samples_seen_by,
    verified_run_data,
    with_stored_splits,
)
from keras_capsules.training._studies import study_table
from keras_capsules.training._train import execute_run, train
from keras_capsules.training._trainer import Trainer

__all__ = ["Recipe", "distribution_strategy", "load_recipe", "train"]
