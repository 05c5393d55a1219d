"""The `predict`, `evaluate` and `export` commands."""

import itertools
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_capsules import data, export_saved_model, export_tflite
from keras_capsules._files import csv_line, read_json
from keras_capsules.cli._fitting import given
from keras_capsules.data._images import UnreadableImageError, image_files
from keras_capsules.data._load import load_for_scoring, renumber
from keras_capsules.data._runs import as_stored, fingerprint
from keras_capsules.export import _predictor, _serving
from keras_capsules.models._task import describe, rescale
from keras_capsules.training._run_folder import RunFolder


def _files(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist.")
        found = list(image_files(path)) if path.is_dir() else [path]
        if not found:
            raise ValueError(f"{path} holds no JPEG, PNG, BMP, WebP or TIFF image.")
        yield from found


def predict(args: Namespace) -> None:
    files = list(_files(args.images))
    model = _predictor.load_predictor(args.model)
    unreadable = []

    def images() -> Iterator[tuple[Path, np.ndarray]]:
        for file in files:
            try:
                yield file, data.read_image(file, model.image_shape)
            except UnreadableImageError as error:
                unreadable.append(f"  {error}")

    extra = model.class_names if args.scores else []
    sys.stdout.write(csv_line(["file", "class_name", "score", *extra]))
    remaining = images()
    while batch := list(itertools.islice(remaining, 256)):
        names, pixels = zip(*batch, strict=True)
        for file, scores in zip(names, model.scores(np.stack(pixels)), strict=True):
            chosen = np.flatnonzero(scores > 0.5) if model.multi_label else [scores.argmax()]
            numbers = [scores.max(), *(scores if args.scores else [])]
            label = "|".join(model.class_names[k] for k in chosen)
            sys.stdout.write(csv_line([str(file), label, *(round(float(x), 4) for x in numbers)]))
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
    loaded = as_stored(data.load(**{**plan["data"], **given(args, data.load)}), plan["fingerprint"])
    if fingerprint(loaded) != plan["fingerprint"]:
        warnings.warn(
            "The data has changed since this run, so its splits may differ, and images that the "
            "model trained on may be scored.",
            stacklevel=1,
        )
    return loaded


def evaluate(args: Namespace) -> None:
    model = _predictor.load_predictor(args.model)
    if (loaded := _own_data(args)) is not None:
        split, what = loaded.test, "test images"
        split.labels = renumber(split.labels, loaded.class_names, model.class_names)
    elif args.source is None:
        raise ValueError(f"{args.model} is not in a run folder, so name the DATA to score.")
    else:
        split, is_test = load_for_scoring(
            args.source,
            model.image_shape,
            model.class_names,
            skip_unreadable=bool(args.skip_unreadable),
            label_column=args.label_column,
            viewpoints=args.viewpoints or "all",
        )
        what = "test images" if is_test else "images (all of the data, as it has no test split)"
    accuracy = _serving.accuracy(model.scores(split.images), split.labels, model.multi_label)
    print(f"Accuracy: {accuracy:.2%} on {len(split):,} {what}")


def export(args: Namespace) -> None:
    model = _predictor.load_keras(args.model)
    if args.output.suffix != ".tflite":
        if args.quantization or args.source:
            raise ValueError("--quantization and --data apply to an OUTPUT that ends in .tflite.")
        export_saved_model(model, args.output, overwrite=args.overwrite)
        return

    task = describe(model)
    samples: dict[str, Any] = {}
    loaded = _own_data(args) if args.source or args.quantization == "int8" else None
    if loaded is None and args.source:
        *size, channels = task.image_shape
        shape: dict[str, Any] = {"image_size": size, "channels": channels}
        loaded = data.load(**given(args, data.load), **(shape if channels in (1, 3) else {}))
    if loaded is not None:
        typical, _ = next(loaded.train.dataset(batch_size=256, shuffle=True).as_numpy_iterator())
        samples = {
            "representative_images": rescale(typical, task.pixel_range),
            "validation_data": (
                rescale(loaded.validation.images, task.pixel_range),
                renumber(loaded.validation.labels, loaded.class_names, task.class_names),
            ),
        }
    export_tflite(
        model,
        args.output,
        quantization=args.quantization,
        max_accuracy_loss=args.max_accuracy_loss,
        overwrite=args.overwrite,
        **samples,
    )
