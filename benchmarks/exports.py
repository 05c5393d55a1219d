"""Size, accuracy and batch-1 latency of each TFLite form, for a run or a .keras file."""

import argparse
import statistics
import tempfile
import timeit
from functools import partial
from pathlib import Path

from ai_edge_litert.interpreter import Interpreter

import keras_capsules as kc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("data")
parser.add_argument("--images", type=int, default=2000, help="test images to score")
args = parser.parse_args()

print("| Model | Form | MB | Accuracy | In Keras | ms, one thread |" + "\n" + "| --- " * 6 + "|")
model, data = kc.models.load_model(args.model), kc.data.load(args.data)
test = data.test.images[: args.images], data.test.labels[: args.images]
for form in (None, "float16", "dynamic", "int8", "integer"):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        samples = {"representative_images": data.train.images, "validation_data": test}
        try:
            report = kc.export_tflite(
                model, path, quantization=form, max_accuracy_loss=100, verbose=False, **samples
            )
        except ValueError as refusal:
            print(f"{form}: {refusal}")
            continue
        runner = Interpreter(str(path), num_threads=1).get_signature_runner()
        call = partial(
            runner, image=test[0][:1].astype(runner.get_input_details()["image"]["dtype"])
        )
        seconds = statistics.median(timeit.repeat(call, number=1, repeat=200))
    print(
        f"| {type(model).__name__} | {form or 'float32'} | {report['bytes'] / 1e6:.2f} "
        f"| {report['accuracy']:.2%} | {report['keras_accuracy']:.2%} | {seconds * 1e3:.2f} |",
        flush=True,
    )
