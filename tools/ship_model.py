"""Write a run's best model in every form, in float32 and without its optimiser."""

import argparse
from pathlib import Path

import keras

from keras_capsules import export_saved_model, export_tflite
from keras_capsules._files import atomic_path
from keras_capsules.task import MEASURED

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path)
parser.add_argument("folder", type=Path, help="a new folder")
args = parser.parse_args()
if args.folder.exists():
    parser.error(f"{args.folder} exists. Name a new folder.")

trained = keras.saving.load_model(args.run / "model.keras", compile=False)
model = type(trained).from_config({**trained.get_config(), "dtype": "float32"})
model.set_weights(trained.get_weights())
for name in MEASURED:  # which new weights have dropped
    setattr(model, name, getattr(trained, name))
with atomic_path(args.folder) as draft:
    draft.mkdir()
    model.save(draft / "model.keras")
    export_saved_model(model, draft / "saved_model")
    export_tflite(model, draft / "model.tflite")
