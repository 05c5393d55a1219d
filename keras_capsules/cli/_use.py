"""What the commands that use a trained model share."""

import os
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_capsules import data
from keras_capsules._files import read_json
from keras_capsules.cli._options import given
from keras_capsules.data import SampleSpec, in_chunks, renumber_labels
from keras_capsules.export import Predictor
from keras_capsules.task import (
    Samples,
    Task,
    assumed_scale,
    min_max_per_sample,
    numbered_classes,
    rescale,
    sample_kind_of,
    scale_mismatch,
)
from keras_capsules.training import RunFolder, find_run_folder, verified_run_data

UNCALIBRATED = "This model has no calibration, so its probabilities are its normalised scores."


class Scored(NamedTuple):
    """The samples that `evaluate` scores."""

    split: data.Split
    allowed: np.ndarray  # as from `Ensemble.allowed`
    what: str  # they are called
    remark: str  # on those that were left out


def form_for(model: Predictor | Task) -> SampleSpec:
    return SampleSpec.of(model.image_shape, model.raw_values, model.reading)


def check_scale(args: Namespace, model: Predictor, samples: Samples, source: str | Path) -> None:
    unknown = sample_kind_of(model.image_shape) == "signal" and not (
        model.value_scale or model.raw_values
    )
    if args.any_scale or unknown:  # a signal model that was trained by hand has no range
        return
    scale = model.value_scale or assumed_scale(model.pixel_range)
    values = (rescale(block, model.pixel_range) for block in in_chunks(samples))
    if words := scale_mismatch(scale, min_max_per_sample(values)):
        raise ValueError(f"In {source}, the {words} If they are meant to differ, pass --any-scale.")


def own_run(args: Namespace) -> RunFolder | None:
    """The run that holds the model, unless other data than its own is named."""
    folder, named = find_run_folder(args.model), args.source
    if folder is None or not named:
        return folder
    source = read_json(folder.plan)["data"]["source"]
    return folder if source in (named, os.path.realpath(named)) else None


def own_data(args: Namespace, folder: RunFolder) -> data.ImageData:
    remedy = "Name it where it is now. Otherwise put it back as it was."
    return verified_run_data(folder, given(args, data.load), remedy)


def labels_for(
    split: data.Split,
    loaded: data.ImageData,
    wanted: list[str],
    class_map: dict[str, str] | None,
    own: bool,
) -> np.ndarray:
    """A run on numbered classes may have been handed a model with names for those numbers."""
    if own and not class_map and loaded.class_names == numbered_classes(len(wanted)):
        return split.labels
    return renumber_labels(split.labels, loaded.class_names, wanted, class_map)
