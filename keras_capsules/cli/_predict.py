"""The `predict` command."""

import sys
import warnings
from argparse import Namespace

import numpy as np

from keras_capsules._files import csv_line
from keras_capsules.cli._scene_map import predict_scene
from keras_capsules.cli._unlabelled_files import GivenSamples
from keras_capsules.cli._use import UNCALIBRATED
from keras_capsules.evaluation import predicted_rows
from keras_capsules.models import decision_values
from keras_capsules.training import Ensemble

_COLUMNS = ("file", "class_name", "score")
_ANGLE_COLUMNS = {"angles": "angle", "angle_certainty": "angle_certainty"}


def predict(args: Namespace) -> None:
    models = Ensemble(args.model)
    if models.model.reading and models.model.reading.resize == "patch":
        predict_scene(args, models)
        return
    if args.output:
        raise ValueError(
            "--output is for the map of a scene. Redirect the table, as in > file.csv."
        )
    model, samples = models.model, GivenSamples(args, models)
    extra = list(model.class_names) if args.scores else []
    if args.probabilities:
        if model.calibration is None:
            warnings.warn(UNCALIBRATED, stacklevel=1)
        extra += [f"probability_{name}" for name in model.class_names]
    extra += ["models"] * models.is_study
    is_first = True
    for files, values, allowed in samples:
        found = models.answers(values, allowed)
        angles = {column: found[k] for k, column in _ANGLE_COLUMNS.items() if k in found}
        if is_first:
            sys.stdout.write(csv_line([*_COLUMNS, *angles, *extra]))
        scores, probabilities, is_first = found["scores"], found["probabilities"], False
        ranks = decision_values(scores, probabilities, found.get("thresholds"))
        for row, said in enumerate(predicted_rows(ranks, model.multi_label)):
            best, count = ranks[row].argmax(), int(allowed[row].sum())
            numbers = [each[row, best] for each in (scores, *angles.values())]
            numbers += list(scores[row]) if args.scores else []
            numbers += list(probabilities[row]) if args.probabilities else []
            label = "|".join(model.class_names[k] for k in np.flatnonzero(said))
            cells = [label, *(round(float(x), 4) for x in numbers)]
            cells = cells if count else [""] * len(cells)
            sys.stdout.write(csv_line([files[row], *cells, *[count] * models.is_study]))
    if is_first:
        sys.stdout.write(csv_line([*_COLUMNS, *extra]))
    samples.finish()
