"""Whole training runs: from data and a recipe to a run folder."""

from keras_capsules.training._batches import check_data, fit_arguments, task_of
from keras_capsules.training._builders import ModelSource, as_builder, check_fresh_layers, choose
from keras_capsules.training._completion import complete, complete_model
from keras_capsules.training._devices import checked_strategy, distribution_strategy, is_chief
from keras_capsules.training._ensemble import Ensemble
from keras_capsules.training._epochs import Epochs
from keras_capsules.training._memory import check_size, check_step
from keras_capsules.training._model import build_model
from keras_capsules.training._presets import load_recipe, stated_in
from keras_capsules.training._recipe import Recipe, check_argument_names, check_recipe, is_built_in
from keras_capsules.training._reopening import (
    OtherReadingError,
    as_stored,
    data_of,
    finished_run,
    inherited_by,
    predictions_of,
    run_around,
    seen_by,
    unchanged_data,
)
from keras_capsules.training._run import Run, carry_out, folder_lock
from keras_capsules.training._run_folder import SAMPLES, Progress, Results, RunFolder, facts_of
from keras_capsules.training._settings import ModelSettings, Settings
from keras_capsules.training._steps import TensorCallback, has_diverged
from keras_capsules.training._studies import study_table
from keras_capsules.training._training import train
from keras_capsules.training._validation import check_validation

__all__ = ["Recipe", "distribution_strategy", "load_recipe", "train"]
