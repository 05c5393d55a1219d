"""Draw the manual's pictures from a Fashion-MNIST run: python tools/make_pictures.py RUN"""

import json
import sys
from pathlib import Path

import keras

from keras_capsules import data, plotting

run, folder = Path(sys.argv[1]), Path(__file__).parent.parent / "docs" / "images"
model = keras.saving.load_model(run / "model.keras")
images = data.load(**json.loads((run / "run.json").read_text())["data"]).validation.images[:8]
folder.mkdir(exist_ok=True)
for draw in (plotting.reconstructions, plotting.attention):
    draw(model, images).savefig(folder / f"{draw.__name__}.png", dpi=80)
