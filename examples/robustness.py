"""Unseen affine transforms, for vector capsules, matrix capsules and a CNN of like size.

Each trains for one pass on upright MNIST digits, placed at random on 40 by 40 pixels.
"""

import argparse
import os
import platform
from functools import partial
from pathlib import Path
from typing import Any

# As the commands do: TensorFlow's faster allocator and kernels, chosen before it loads.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import quiet_start  # noqa: F401

# isort: split

import numpy as np
import scipy.ndimage
from experiment import Results, accuracy, load, pooled_cnn

import keras_capsules as kc

SIDE, BATCH = 40, 32
SHAPE = (SIDE, SIDE, 1)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="mnist")
parser.add_argument("--limit", type=int, default=30_000, help="training images")
parser.add_argument("--test-images", type=int, default=2000)
parser.add_argument("--output", type=Path, default=Path("runs/robustness.json"))


def placed(digits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    canvas, size = np.zeros((len(digits), *SHAPE), "uint8"), digits.shape[1]
    for target, digit in zip(canvas, digits, strict=True):
        row, column = rng.integers(SIDE - size + 1, size=2)
        target[row : row + size, column : column + size] = digit
    return canvas


def warped(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Turn by up to 20 degrees, shear by up to 0.2, and stretch each axis by 0.8 to 1.2."""
    angle = np.radians(rng.uniform(-20, 20))
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    shear = np.array([[1, 0], [rng.uniform(-0.2, 0.2), 1]])
    inverse = np.linalg.inv(turn @ shear @ np.diag(rng.uniform(0.8, 1.2, 2)))
    centre = np.array(scipy.ndimage.center_of_mass(image[..., 0]))
    offset = centre - inverse @ centre
    return scipy.ndimage.affine_transform(image[..., 0], inverse, offset, order=1)[..., None]


def build(name: str, classes: int, steps: int) -> Any:
    if name == "CNN":
        return pooled_cnn(SHAPE, classes, steps, stem_filters=10)
    model: Any = (
        kc.MatrixCapsNet(SHAPE, classes, conv_filters=64, capsule_types=(8, 8, 8))
        if name == "matrix capsules"
        else kc.STMCapsNet(SHAPE, classes, stem="compact", stem_filters=8, primary_types=2)
    )
    model.compile()
    return model


def measure(name: str, data: kc.data.ImageData, count: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    model = build(name, len(data.class_names), -(-len(data.train) // BATCH))
    model.fit(placed(data.train.images, rng), data.train.labels, batch_size=BATCH, verbose=0)
    images, labels = placed(data.test.images[:count], rng), data.test.labels[:count]
    sets = {
        "upright": images,
        "affine": np.stack([warped(image, rng) for image in images]),
    }
    scores = {key: accuracy(model, x, labels) for key, x in sets.items()}
    return {"parameters": int(model.count_params()), "accuracy": scores}


def main() -> None:
    args = parser.parse_args()
    results, data = Results(args), load(args.data, limit=args.limit)
    for name in ("vector capsules", "CNN", "matrix capsules"):
        row = results.row(name, partial(measure, name, data, args.test_images))
        scores = ", ".join(f"{key} {value:.1%}" for key, value in row["accuracy"].items())
        print(f"{name} ({row['parameters']:,} parameters): {scores}", flush=True)


if __name__ == "__main__":
    main()
