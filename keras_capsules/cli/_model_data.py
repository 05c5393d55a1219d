"""Find the data of a trained model, and match other data to its shape, scale and classes."""

import os
from argparse import Namespace
from pathlib import Path

import numpy as np

from keras_capsules import data, task
from keras_capsules._files import read_json
from keras_capsules.cli._options import options_for
from keras_capsules.data import ImageData, SampleSpec, in_chunks, renumber_labels
from keras_capsules.export import Predictor
from keras_capsules.task import Samples, Task, min_max_per_sample, numbered_classes, sample_kind_of
from keras_capsules.training import RunFolder, find_run_folder, verified_run_data

UNCALIBRATED = "This model has no calibration, so its probabilities are its normalised scores."


def sample_spec(model: Predictor | Task) -> SampleSpec:
    return SampleSpec.of(model.image_shape, model.raw_values, model.reading)


def check_scale(args: Namespace, model: Predictor, samples: Samples, source: str | Path) -> None:
    """Refuse samples whose values are far from those that the model was trained on."""
    is_signal = sample_kind_of(model.image_shape) == "signal"
    # A model of signals that was trained outside a run has no known range.
    if args.any_scale or (is_signal and not (model.value_scale or model.raw_values)):
        return
    scale = model.value_scale or task.assumed_scale(model.pixel_range)
    chunks = (task.rescale(chunk, model.pixel_range) for chunk in in_chunks(samples))
    if mismatch := task.scale_mismatch(scale, min_max_per_sample(chunks)):
        raise ValueError(
            f"In {source}, the {mismatch} If they are meant to differ, pass --any-scale."
        )


def matching_run(args: Namespace) -> RunFolder | None:
    """Return the run that holds the model, unless the command names other data than that run's."""
    folder = find_run_folder(args.model)
    if folder is None or not args.source:
        return folder
    source = read_json(folder.plan)["data"]["source"]
    return folder if source in (args.source, os.path.realpath(args.source)) else None


def load_run_data(args: Namespace, folder: RunFolder) -> ImageData:
    remedy = "Name it where it is now. Otherwise put it back as it was."
    return verified_run_data(folder, options_for(data.load, args), remedy)


def renumbered_labels(
    args: Namespace, loaded: ImageData, split: str, class_names: list[str], is_run_data: bool
) -> np.ndarray:
    """Return a split's labels as numbers of the model's classes."""
    labels = getattr(loaded, split).labels
    # A run on numbered classes may have been handed a model with names for those numbers.
    is_numbered = loaded.class_names == numbered_classes(len(class_names))
    if is_run_data and is_numbered and not args.class_map:
        return labels
    return renumber_labels(labels, loaded.class_names, class_names, args.class_map)
