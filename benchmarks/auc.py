"""The area under the ROC curve of finished runs on two classes."""

import argparse
import json
from pathlib import Path

import keras
from sklearn.metrics import roc_auc_score

import keras_capsules as kc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("runs", type=Path, nargs="+")
parser.add_argument("--split", choices=("validation", "test"), default="validation")
args = parser.parse_args()

for run in args.runs:
    data = kc.data.load(**json.loads((run / "results.json").read_text())["data"])
    if len(data.class_names) != 2 or data.multi_label:
        parser.error(f"{run} does not choose between two classes")
    split = getattr(data, args.split)
    scores = keras.saving.load_model(run / "model.keras").predict(split.images[:], verbose=0)
    print(f"{run}: {args.split} AUC {roc_auc_score(split.labels, scores[:, 1] - scores[:, 0]):.3f}")
