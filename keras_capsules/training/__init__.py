"""Whole training runs: from data and a recipe to a run folder."""

from keras_capsules.training._batches import check_data, fit_arguments, task_for_data
from keras_capsules.training._builders import (
    ModelSource,
    as_builder,
    check_fresh_layers,
    resolve_model,
)
from keras_capsules.training._completion import complete_model_settings, complete_settings
from keras_capsules.training._devices import checked_strategy, distribution_strategy, is_chief
from keras_capsules.training._ensemble import Ensemble
from keras_capsules.training._epochs import Epochs
from keras_capsules.training._memory import check_size, check_step
from keras_capsules.training._model import build_model
from keras_capsules.training._presets import load_recipe, stated_recipe_fields
from keras_capsules.training._recipe import Recipe, check_argument_names, check_recipe, is_built_in
from keras_capsules.training._reopening import (
    DataMismatchError,
    find_run_folder,
    finished_run,
    predictions_of,
    reload_run_data,
    samples_seen_by,
    seen_by,
    verified_run_data,
    with_stored_splits,
)
from keras_capsules.training._run import Run, execute_run, folder_lock
from keras_capsules.training._run_folder import (
    SAMPLES,
    Progress,
    Results,
    RunFolder,
    data_description,
)
from keras_capsules.training._settings import ModelSettings, Settings
from keras_capsules.training._steps import TensorCallback, has_diverged
from keras_capsules.training._studies import study_table
from keras_capsules.training._training import train
from keras_capsules.training._validation import check_validation

__all__ = ["Recipe", "distribution_strategy", "load_recipe", "train"]
