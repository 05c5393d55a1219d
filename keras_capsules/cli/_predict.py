"""The `predict` command."""

import itertools
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator

import numpy as np

from keras_capsules._files import csv_line
from keras_capsules.cli._use import UNCALIBRATED, check_scale, form_for
from keras_capsules.data import UnreadableImageError, files_at, samples_in
from keras_capsules.export import SCORING_BATCH, load_predictor
from keras_capsules.models import to_probabilities
from keras_capsules.task import rescale

_CHECKED_TOGETHER = 256
_COLUMNS = ("file", "class_name", "score")
_ANGLE_COLUMNS = {"angles": "angle", "angle_certainty": "angle_certainty"}


def predict(args: Namespace) -> None:
    model = load_predictor(args.model)
    form = form_for(model)
    files = [file for path in args.images for file in files_at(path, form)]
    unreadable = []

    def images() -> Iterator[tuple[str, np.ndarray]]:
        for file in files:
            try:
                found = samples_in(file, form, model.pixel_range)
                while some := list(itertools.islice(found, _CHECKED_TOGETHER)):
                    if some[0][1].dtype != np.uint8:  # one dark photo among others is no mistake
                        check_scale(args, model, np.stack([x for _, x in some]), str(file))
                    yield from some
            except UnreadableImageError as error:
                unreadable.append(f"  {error}")

    extra = list(model.class_names) if args.scores else []
    if args.probabilities:
        if model.calibration is None:
            warnings.warn(UNCALIBRATED, stacklevel=1)
        extra += [f"probability_{name}" for name in model.class_names]
    remaining, is_first = images(), True
    while batch := list(itertools.islice(remaining, SCORING_BATCH)):
        names, samples = zip(*batch, strict=True)
        values = np.stack([rescale(x, model.pixel_range).astype("float32") for x in samples])
        if is_first or len(batch) == SCORING_BATCH:  # a few last photos may all be dark
            check_scale(args, model, values, names[0] + " and what follows" * (len(names) > 1))
        outputs = model.outputs(values)
        angles = {column: outputs[k] for k, column in _ANGLE_COLUMNS.items() if k in outputs}
        if is_first:
            sys.stdout.write(csv_line([*_COLUMNS, *angles, *extra]))
        found, is_first = outputs["scores"], False
        calibrated = to_probabilities(found, model.calibration, model.multi_label)
        for row, (file, scores) in enumerate(zip(names, found, strict=True)):
            chosen = np.flatnonzero(scores > 0.5) if model.multi_label else [scores.argmax()]
            numbers = [scores.max(), *(each[row, scores.argmax()] for each in angles.values())]
            numbers += list(scores) if args.scores else []
            numbers += list(calibrated[row]) if args.probabilities else []
            label = "|".join(model.class_names[k] for k in chosen)
            sys.stdout.write(csv_line([file, label, *(round(float(x), 4) for x in numbers)]))
    if is_first:
        sys.stdout.write(csv_line([*_COLUMNS, *extra]))
    if unreadable:
        message = "\n".join([f"{len(unreadable)} image(s) cannot be read:", *unreadable])
        if not args.skip_unreadable:
            raise ValueError(f"{message}\nMend or remove them, or pass --skip-unreadable.")
        warnings.warn(message, stacklevel=1)
