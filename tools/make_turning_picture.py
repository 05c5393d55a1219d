"""Draw the concept page's turning digit: python tools/make_turning_picture.py MNIST_RUN"""

import json
import sys
from pathlib import Path

import numpy as np
from scipy import ndimage

from keras_capsules import data, models, plotting

run = Path(sys.argv[1])
held_out = data.load(**json.loads((run / "run.json").read_text())["data"]).validation
digit = held_out.images[np.flatnonzero(held_out.labels == 3)[0]]
turned = np.stack([ndimage.rotate(digit, a, reshape=False, order=1) for a in range(0, 360, 50)])
figure = plotting.angles(models.load_model(run), turned)
figure.savefig(Path(__file__).parent.parent / "docs/images/turning.png", dpi=80)
