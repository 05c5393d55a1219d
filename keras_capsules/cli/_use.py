"""The `predict`, `evaluate` and `export` commands."""

import itertools
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_capsules import data, export_onnx, export_saved_model, export_tflite
from keras_capsules._files import csv_line, read_json
from keras_capsules.cli._options import given
from keras_capsules.data import (
    Form,
    UnreadableImageError,
    blocks,
    files_at,
    fingerprint,
    load_for_scoring,
    renumber,
    samples_in,
)
from keras_capsules.evaluation import Predictions, aligned_table, class_table, overall_table
from keras_capsules.export import SCORING_BATCH, Predictor, accuracy_of, load_predictor
from keras_capsules.models import load_model, to_probabilities
from keras_capsules.task import (
    Samples,
    assumed_scale,
    describe,
    extremes,
    kind_of,
    numbered,
    rescale,
    scale_mismatch,
)
from keras_capsules.training import OtherReadingError, RunFolder, data_of, finished_run, study_table

_UNCALIBRATED = "This model has no calibration, so its probabilities are its normalised scores."
_CHECKED_TOGETHER = 256


def _form(model: Predictor) -> Form:
    return Form(model.image_shape, model.raw_values or kind_of(model.image_shape) == "signal")


def _check_scale(args: Namespace, model: Predictor, samples: Samples, source: str | Path) -> None:
    unknown = kind_of(model.image_shape) == "signal" and not (model.value_scale or model.raw_values)
    if args.any_scale or unknown:  # a signal model that was trained by hand has no range
        return
    scale = model.value_scale or assumed_scale(model.pixel_range)
    values = (rescale(block, model.pixel_range) for block in blocks(samples))
    if words := scale_mismatch(scale, extremes(values)):
        raise ValueError(f"In {source}, the {words} If they are meant to differ, pass --any-scale.")


def predict(args: Namespace) -> None:
    files = [file for path in args.images for file in files_at(path)]
    model = load_predictor(args.model)
    unreadable = []

    def images() -> Iterator[tuple[str, np.ndarray]]:
        for file in files:
            try:
                found = samples_in(file, _form(model), model.pixel_range)
                while some := list(itertools.islice(found, _CHECKED_TOGETHER)):
                    if some[0][1].dtype != np.uint8:  # one dark photo among others is no mistake
                        _check_scale(args, model, np.stack([x for _, x in some]), file)
                    yield from some
            except UnreadableImageError as error:
                unreadable.append(f"  {error}")

    extra = list(model.class_names) if args.scores else []
    if args.probabilities:
        if model.calibration is None:
            warnings.warn(_UNCALIBRATED, stacklevel=1)
        extra += [f"probability_{name}" for name in model.class_names]
    sys.stdout.write(csv_line(["file", "class_name", "score", *extra]))
    remaining, is_first = images(), True
    while batch := list(itertools.islice(remaining, SCORING_BATCH)):
        names, samples = zip(*batch, strict=True)
        values = np.stack([rescale(x, model.pixel_range).astype("float32") for x in samples])
        if is_first or len(batch) == SCORING_BATCH:  # a few last photos may all be dark
            _check_scale(args, model, values, names[0] + " and what follows" * (len(names) > 1))
        found, is_first = model.scores(values), False
        calibrated = to_probabilities(found, model.calibration, model.multi_label)
        for file, scores, probabilities in zip(names, found, calibrated, strict=True):
            chosen = np.flatnonzero(scores > 0.5) if model.multi_label else [scores.argmax()]
            numbers = [scores.max(), *(scores if args.scores else [])]
            numbers += list(probabilities) if args.probabilities else []
            label = "|".join(model.class_names[k] for k in chosen)
            sys.stdout.write(csv_line([file, label, *(round(float(x), 4) for x in numbers)]))
    if unreadable:
        message = "\n".join([f"{len(unreadable)} image(s) cannot be read:", *unreadable])
        if not args.skip_unreadable:
            raise ValueError(f"{message}\nMend or remove them, or pass --skip-unreadable.")
        warnings.warn(message, stacklevel=1)


def _own_data(args: Namespace) -> data.ImageData | None:
    """The data of the run that holds the model, split as it was, unless other data is named."""
    plans = (RunFolder(folder).plan for folder in (args.model, args.model.parent))
    plan = next((read_json(path) for path in plans if path.is_file()), None)
    named = args.source
    if plan is None or (named and plan["data"]["source"] not in (named, os.path.realpath(named))):
        return None
    loaded = data_of(plan, {**plan["data"], **given(args, data.load)})
    if fingerprint(loaded) != plan["fingerprint"]:
        raise ValueError(
            f"{plan['data']['source']} has changed since this run, or is read with other options, "
            "so the samples that the model trained on can no longer be told from the rest. Put the "
            "data back as it was, or name a folder or file that holds only new samples."
        )
    return loaded


def _labels_for(
    split: data.Split,
    loaded: data.ImageData,
    wanted: list[str],
    class_map: dict[str, str] | None,
    own: bool,
) -> np.ndarray:
    """A run on numbered classes may have been handed a model with names for those numbers."""
    if own and not class_map and loaded.class_names == numbered(len(wanted)):
        return split.labels
    return renumber(split.labels, loaded.class_names, wanted, class_map)


def evaluate(args: Namespace) -> None:
    stored, name = RunFolder(args.model), args.split or "test"
    as_it_ran = name == "test" and not given(args, data.load) and stored.results.is_file()
    if as_it_ran and "folds" in read_json(stored.results):
        results, found = finished_run(stored)
        print(aligned_table(study_table(results, found.summary(results["seed"]))))
        return
    model = load_predictor(args.model)
    samples = f"{kind_of(model.image_shape)}s"
    if (loaded := _own_data(args)) is not None:
        split, what = getattr(loaded, name), f"{name} {samples}"
        split.labels = _labels_for(split, loaded, model.class_names, args.class_map, own=True)
    elif args.source is None:
        raise ValueError(f"{args.model} is not in a run folder, so name the DATA to score.")
    else:
        split, is_test = load_for_scoring(
            given(args, data.load), _form(model), model.class_names, args.split, args.class_map
        )
        _check_scale(args, model, split.images, args.source)
        what = (
            f"{name} {samples}"
            if is_test
            else f"{samples} (all of the data, as it has no test split)"
        )
    found = Predictions.of(model, split)
    accuracy = accuracy_of(found.scores, split.labels, model.multi_label)
    print(f"Accuracy: {accuracy:.2%} on {len(split):,} {what}")
    if not model.multi_label and (found.truth.sum(axis=1) != 1).any():
        return  # the other metrics need one label for each sample, as the model gives one
    summary = found.summary(
        read_json(stored.plan)["settings"]["seed"] if stored.plan.is_file() else 0
    )
    for table in (overall_table(summary), class_table(summary, intervals=False)):
        print(f"\n{aligned_table(table)}")
    if model.calibration is None:
        print(f"\n{_UNCALIBRATED}")


def _samples_to_check_on(args: Namespace, model: keras.Model) -> dict[str, Any]:
    """As `export_tflite` takes them.

    The samples that a run kept spare the load, but int8 is calibrated on more if it can be.
    """
    task, has_samples = describe(model), model.check_samples is not None
    if not args.source and (not args.quantization or (has_samples and args.quantization != "int8")):
        return {}
    options, labelled = given(args, data.load), True
    try:
        own = _own_data(args)
    except OtherReadingError as error:  # its samples are still typical, but its classes may differ
        own, options, labelled = None, {"source": error.source, **options}, False
    except (OSError, ValueError) as error:
        if args.source:
            raise
        if has_samples:
            return {}
        raise ValueError(f"{error} Name data to check the export on with --data.") from error
    if own is None and "source" not in options:
        return {}
    *size, channels = task.image_shape
    shape: dict[str, Any] = {"image_size": size, "channels": channels}
    loading = shape if channels in (1, 3) else {"sample_kind": kind_of(task.image_shape)}
    loaded = own or data.load(**{**loading, **options})
    typical, _ = next(loaded.train.dataset(batch_size=256, shuffle=True).as_numpy_iterator())
    samples = {"representative_images": rescale(typical, task.pixel_range)}
    if labelled:
        held_out = loaded.validation
        labels = _labels_for(held_out, loaded, task.class_names, args.class_map, own is not None)
        samples["validation_data"] = rescale(held_out.images, task.pixel_range), labels
    return samples


def export(args: Namespace) -> None:
    model = load_model(args.model)
    if (suffix := args.output.suffix.lower()) != ".tflite":
        if args.quantization or args.source:
            raise ValueError("--quantization and --data apply to an OUTPUT that ends in .tflite.")
        write = export_onnx if suffix == ".onnx" else export_saved_model
        write(model, args.output, overwrite=args.overwrite)
        return
    export_tflite(
        model,
        args.output,
        quantization=args.quantization,
        max_accuracy_loss=args.max_accuracy_loss,
        overwrite=args.overwrite,
        **_samples_to_check_on(args, model),
    )
