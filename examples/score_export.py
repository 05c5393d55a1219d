"""Score a SavedModel or a .tflite file on MNIST's or Fashion-MNIST's test set.

Needs NumPy, and TensorFlow or ai-edge-litert. The model must take pixels in 0..255.
"""

import argparse
import gzip
from pathlib import Path
from typing import Any

import numpy as np


def read_test_set(source: Path) -> tuple[np.ndarray, np.ndarray]:
    if source.suffix == ".npz":
        arrays = np.load(source)
        return arrays["x_test"], arrays["y_test"]
    images, labels = (
        np.frombuffer(gzip.decompress((source / name).read_bytes()), "uint8", offset=header)
        for name, header in (("t10k-images-idx3-ubyte.gz", 16), ("t10k-labels-idx1-ubyte.gz", 8))
    )
    return images, labels


def open_model(path: Path) -> Any:
    if path.suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter

        return Interpreter(str(path)).get_signature_runner()
    import tensorflow as tf

    return tf.saved_model.load(str(path)).signatures["serving_default"]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("data", type=Path, help="the folder of the official .gz files, or mnist.npz")
args = parser.parse_args()

images, labels = read_test_set(args.data)
images = images.reshape(-1, 28, 28, 1).astype("float32")
run = open_model(args.model)
scores = [run(image=images[start : start + 100])["scores"] for start in range(0, len(images), 100)]
print(f"{np.mean(np.concatenate(scores).argmax(axis=1) == labels):.2%} of {len(labels):,} images")
