"""The time of a model's exports with and without familiarity, as a ratio to other exports of it.

The forms take turns in one process, on one thread, and each time is the median of its rounds.
"""

import argparse
import functools
import tempfile
import timeit
from pathlib import Path

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import keras_capsules as kc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="a run or a .keras file that has familiarity")
parser.add_argument("against", type=Path, help="a folder with its saved_model/ and model.tflite")
parser.add_argument("--rounds", type=int, default=60)
args = parser.parse_args()
tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)

model = kc.load_model(args.model)
with tempfile.TemporaryDirectory() as scratch:
    folders = [args.against, Path(scratch, "with"), Path(scratch, "without")]
    for folder in folders[1:]:
        kc.export_saved_model(model, folder / "saved_model", verbose=False)
        kc.export_tflite(model, folder / "model.tflite", verbose=False)
        model.familiarity_statistics = None
    saved = [tf.saved_model.load(str(folder / "saved_model")) for folder in folders]
    lite = [Interpreter(str(folder / "model.tflite"), num_threads=1) for folder in folders]
forms = {
    "SavedModel": ([x.signatures["serving_default"] for x in saved], tf.constant),
    "TFLite": ([x.get_signature_runner() for x in lite], np.asarray),
}
for form, (functions, convert) in forms.items():
    for size in (1, 32):
        images = np.random.default_rng(0).uniform(*model.pixel_range, (size, *model.image_shape))
        calls = [functools.partial(f, image=convert(images.astype("float32"))) for f in functions]
        rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(args.rounds)]
        base, with_it, without = np.median(rounds, axis=0)
        print(
            f"{form}, batch of {size}: {base * 1e3:.2f} ms; {without / base:.2f} times that "
            f"without familiarity, and {with_it / base:.2f} with it"
        )
