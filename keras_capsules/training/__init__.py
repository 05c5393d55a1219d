"""Whole training runs: from data and a recipe to a run folder."""

from keras_capsules.training._devices import distribution_strategy
from keras_capsules.training._recipes import Recipe, load_recipe
from keras_capsules.training._train import train

__all__ = ["Recipe", "distribution_strategy", "load_recipe", "train"]
